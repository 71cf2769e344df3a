"""Elementary and special functions, written in the kernel language.

Each family enters its own in the registry. docs/accuracy.md gives the method and the error of each.
"""

from pullback._codegen.math import (  # noqa: F401
    complex,
    error,
    exponential,
    gamma,
    hyperbolic,
    logarithm,
    powers,
    trigonometric,
)
from pullback._codegen.math.registry import COMPLEX, REAL

__all__ = ["COMPLEX", "REAL"]
