"""The special functions on NumPy: SciPy's where they keep their digits, and else the formulas.

A formula is hundreds of NumPy calls, and SciPy's function is one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special as sp

from pullback._primitives.portable.arithmetic import Arithmetic

Range = tuple[float, float]
ANY, MODERATE, WAVES = (-np.inf, np.inf), (-700, 700), (-20, 20)
SHAPE, POSITIVE = (0.01, 20), (1e-300, np.inf)

# By a primitive's name and parameters: the function, and the open range of each operand.
SCIPY: dict[tuple[Any, ...], tuple[Callable[..., Any], list[Range]]] = {
    ("xlogy",): (sp.xlogy, [ANY, ANY]),
    ("erfcx", 0): (sp.erfcx, [(-2, np.inf)]),
    ("ndtr",): (sp.ndtr, [(-3, np.inf)]),
    ("log_ndtr",): (sp.log_ndtr, [(-np.inf, 3)]),
    ("erfcinv",): (lambda y: sp.erfcinv(y) + 0.0, [POSITIVE]),
    ("gamma",): (sp.gamma, [(1e-300, 30)]),
    ("betaln",): (sp.betaln, [SHAPE, SHAPE]),
    ("gammainc", 0): (sp.gammainc, [SHAPE, (1e-300, 40)]),
    ("gammainc", 1): (sp.gammaincc, [SHAPE, (1e-300, 40)]),
    ("betainc",): (sp.betainc, [(1e-3, 100), (1e-3, 100), POSITIVE]),
    ("bessel_i0", 0): (sp.i0, [MODERATE]),
    ("bessel_i0", 1): (lambda x: np.copysign(sp.i1(x), x), [MODERATE]),
    ("scaled_bessel_i", 0, 0): (sp.i0e, [ANY]),
    ("scaled_bessel_i", 1, 0): (lambda x: np.copysign(sp.i1e(x), x), [ANY]),
    ("bessel_j0", 0): (sp.j0, [WAVES]),
    ("bessel_j0", 1): (lambda x: -sp.j1(x), [WAVES]),
}


def evaluate(formula: Callable[..., Any], count: int, *arguments: Any) -> Any:
    """The formula's value. The last `count` arguments are its operands."""
    params, operands = arguments[:-count], np.broadcast_arrays(*arguments[-count:])
    if (known := SCIPY.get((formula.__name__, *params))) is None:
        # NumPy's scalars are many times quicker than its arrays with no axes.
        return np.asarray(formula(Arithmetic(), *params, *(x[()] for x in operands)))
    function, ranges = known
    served: Any = True
    for x, (low, high) in zip(operands, ranges, strict=True):
        served = served & (x > low) & (x < high)
    if served.all():
        return np.asarray(function(*operands))
    result = np.empty_like(operands[0])
    result[served] = function(*(x[served] for x in operands))
    result[~served] = formula(Arithmetic(), *params, *(x[~served] for x in operands))
    return result
