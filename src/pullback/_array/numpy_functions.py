"""For each of NumPy's functions, pullback's of the same name."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_MODULES = {"numpy": None, "numpy.linalg": "linalg", "numpy.fft": "fft"}
_RENAMED = {"a_min": "min", "a_max": "max", "newshape": "shape"}
_SYNONYMS = {"rint": "round", "fabs": "abs", "fix": "trunc", "psi": "digamma"}
# These take or give something else than NumPy's do.
_UNLIKE = frozenset(["save", "load"])


def find_function(function: Any, method: str = "__call__") -> Callable[..., Any] | None:
    """For a function, or a ufunc's `method`. SciPy's ufuncs, such as `erf`, go by name too."""
    module = "numpy" if isinstance(function, np.ufunc) else getattr(function, "__module__", None)
    name = _SYNONYMS.get(function.__name__, function.__name__)
    if module not in _MODULES or name in _UNLIKE:
        return None
    namespace = sys.modules["pullback"]
    if inner := _MODULES[module]:
        namespace = getattr(namespace, inner)
    found = getattr(namespace, name) if name in namespace.__all__ else None
    found = found if method == "__call__" else getattr(found, method, None)
    return partial(_call, found) if callable(found) and not isinstance(found, type) else None


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("out", ...) is None:
        del kwargs["out"]
    return function(*args, **{_RENAMED.get(name, name): x for name, x in kwargs.items()})
