"""Elementary and special functions, written in the kernel language, by the primitive's name.

docs/accuracy.md gives the method and the error of each.
"""

from collections.abc import Callable

from pullback._codegen.language import Value
from pullback._codegen.math import (
    arithmetic,
    complex,
    error,
    exponential,
    gamma,
    hyperbolic,
    logarithm,
    trigonometric,
)
from pullback._codegen.numbers import Complex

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
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "hypot": arithmetic.hypot,
    "erf": error.erf,
    "erfc": error.erfc,
    "erfinv": error.erfinv,
    "gammaln": gamma.gammaln,
    "polygamma": gamma.polygamma,
}
COMPLEX: dict[str, Callable[..., Complex | Value]] = {
    "divide": complex.divide,
    "abs": complex.magnitude,
    "sign": complex.sign,
    "sqrt": complex.sqrt,
    "pow": complex.power,
    "exp": complex.exp,
    "expm1": complex.expm1,
    "log": complex.log,
    "log1p": complex.log1p,
    "log2": complex.log2,
    "log10": complex.log10,
    "sin": complex.sin,
    "cos": complex.cos,
    "tan": complex.tan,
    "sinh": complex.sinh,
    "cosh": complex.cosh,
    "tanh": complex.tanh,
    "asin": complex.asin,
    "acos": complex.acos,
    "atan": complex.atan,
    "asinh": complex.asinh,
    "acosh": complex.acosh,
    "atanh": complex.atanh,
}
