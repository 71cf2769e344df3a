"""Comparing values."""

from typing import Any

import numpy as np

from pullback import tree
from pullback._support import dtypes
from pullback._support.dtypes import INEXACT, Array
from pullback._tensor.tensor import Tensor, value_of
from pullback._tensor.trees import is_array, match_leaves

# By the type of the real part: the relative and absolute tolerance, which are PyTorch's.
_CLOSE = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}


def as_array(x: Any) -> Array:
    return value_of(x, "a test") if isinstance(x, Tensor) else np.asarray(x)


def widest(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _place(path: tuple[Any, ...]) -> str:
    return f" at {list(path)}" if path else ""


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    Shapes must be equal.

    Args:
        actual, expected: Tensors, arrays, numbers or trees of them. A list may stand for an
            expected tensor.
        rtol, atol: By default, PyTorch's for the less precise type. Integers must then be equal.
        equal_nan: Count NaN as equal to NaN.
        check_dtype: Two tensors or arrays must have the same type.

    >>> pb.testing.assert_close({"x": pb.ones(2) / 3}, {"x": [0.333333, 0.333333]})
    """
    pairs, treedef = tree.flatten_with_path(actual)
    try:
        wanted = match_leaves(treedef._structure, expected, "assert_close")
    except ValueError as error:
        raise AssertionError(str(error)) from None
    paths = {path for path, _ in pairs}
    for path, _ in tree.leaves_with_path(expected):  # a module's plain attributes match anything
        if not any(path[:length] in paths for length in range(len(path) + 1)):
            raise AssertionError(f"assert_close: only the expected tree has a leaf{_place(path)}")
    for (path, ours), theirs in zip(pairs, wanted, strict=True):
        if problem := _difference(ours, theirs, rtol, atol, equal_nan, check_dtype):
            raise AssertionError(f"assert_close{_place(path)}: {problem}")


def _difference(
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
    check_dtype: bool,
) -> str | None:
    a, b = as_array(actual), as_array(expected)
    if a.shape != b.shape:
        return f"the shapes differ: {a.shape} and {b.shape}"
    if a.dtype.kind in "OSU" or b.dtype.kind in "OSU":
        return None if np.array_equal(a, b) else f"{actual!r} is not {expected!r}"
    types = dtypes.canonical(a.dtype), dtypes.canonical(b.dtype)
    if check_dtype and types[0] != types[1] and is_array(actual) and is_array(expected):
        return f"the types differ: {a.dtype} and {b.dtype}"
    defaults = max(_CLOSE.get(dtypes.real_of(dtype), (0.0, 0.0)) for dtype in types)
    rtol, atol = defaults[0] if rtol is None else rtol, defaults[1] if atol is None else atol
    if INEXACT.isdisjoint(types):  # in Python's integers, since float64 would round them
        close = np.asarray(abs(a.astype(object) - b.astype(object)) <= atol + rtol * abs(widest(b)))
    else:
        close = np.asarray(np.isclose(widest(a), widest(b), rtol, atol, equal_nan))
    if close.all():
        return None
    with np.errstate(invalid="ignore"):
        worst = np.unravel_index(
            np.argmax(np.where(close, -1, abs(widest(a) - widest(b)))), a.shape
        )
    return (
        f"{np.sum(~close)} of {a.size} elements differ by more than rtol={rtol}, atol={atol}; "
        f"the worst, at {tuple(map(int, worst))}, is {a[worst]} and not {b[worst]}"
    )
