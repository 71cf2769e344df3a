"""Elementary and special functions, written in the kernel language, by the primitive's name.

docs/accuracy.md gives the method and the error of each.
"""

from collections.abc import Callable

from pullback._kernel.functions import (
    arithmetic,
    complex,
    error,
    exponential,
    hyperbolic,
    logarithm,
)
from pullback._kernel.language import Value
from pullback._kernel.numbers import Complex

REAL: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "logistic": exponential.logistic,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "pow": logarithm.power,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "hypot": arithmetic.hypot,
    "erf": error.erf,
    "erfc": error.erfc,
}
COMPLEX: dict[str, Callable[..., Complex | Value]] = {
    "divide": complex.divide,
    "abs": complex.magnitude,
}
