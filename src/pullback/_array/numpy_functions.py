"""For each of NumPy's functions, pullback's of the same name."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pullback._array import reductions, shapes
from pullback._tensor.tensor import Tensor

_MODULES = {"numpy": None, "numpy.linalg": "linalg", "numpy.fft": "fft"}
_RENAMED = {"a_min": "min", "a_max": "max", "newshape": "shape"}
_SYNONYMS = {"around": "round", "rint": "round", "fabs": "abs", "radians": "deg2rad"}
_SYNONYMS |= {"degrees": "rad2deg", "fix": "trunc", "psi": "digamma"}
# These take or give something else than NumPy's do.
_UNLIKE = frozenset(["save", "load"])
_REDUCTIONS: dict[Any, Any] = {np.add: reductions.sum, np.multiply: reductions.prod}
_REDUCTIONS |= {np.maximum: reductions.max, np.minimum: reductions.min}
_REDUCTIONS |= {np.logical_and: reductions.all, np.logical_or: reductions.any}
_SCANS: dict[Any, Any] = {np.add: reductions.cumsum, np.multiply: reductions.cumprod}


def find_function(function: Any) -> Callable[..., Any] | None:
    """For a function or a ufunc. SciPy's ufuncs, such as `erf`, go by their names too."""
    module = "numpy" if isinstance(function, np.ufunc) else getattr(function, "__module__", None)
    name = _SYNONYMS.get(function.__name__, function.__name__)
    if module not in _MODULES or name in _UNLIKE:
        return None
    namespace = sys.modules["pullback"]
    if inner := _MODULES[module]:
        namespace = getattr(namespace, inner)
    found = getattr(namespace, name) if name in namespace.__all__ else None
    return partial(_call, found) if callable(found) and not isinstance(found, type) else None


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("out", ...) is None:
        del kwargs["out"]
    return function(*args, **{_RENAMED.get(name, name): x for name, x in kwargs.items()})


def find_method(ufunc: np.ufunc, method: str) -> Callable[..., Any] | None:
    if method == "__call__":
        return find_function(ufunc)
    if method == "outer" and (function := find_function(ufunc)):
        return partial(apply_outer, function)
    along = (_REDUCTIONS if method == "reduce" else _SCANS if method == "accumulate" else {}).get(
        ufunc
    )
    return along and (lambda x, axis=0, **options: along(x, axis, **options))


def apply_outer(function: Callable[..., Any], a: Tensor, b: Tensor) -> Any:
    return function(shapes.reshape(a, (*shapes.shape(a), *[1] * shapes.ndim(b))), b)
