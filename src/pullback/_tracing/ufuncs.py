"""`outer`, `reduce` and `accumulate`, as attributes of the plain binary functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from pullback._array import arithmetic, exchange, joining, mathematics, reductions, shapes
from pullback._array.arguments import axes_of, axis_of, rename_errors
from pullback._primitives.running_extremes import cummax, cummin
from pullback._primitives.views import without
from pullback._support.dtypes import bool_
from pullback._tensor.conversion import SCALAR_KIND, node_of
from pullback._tensor.tensor import Binary, Tensor, wrap
from pullback._tracing.control import scan

F = TypeVar("F", bound=Binary)

_BINARY = """add subtract multiply divide floor_divide remainder pow maximum minimum equal not_equal
    less less_equal greater greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor bitwise_left_shift bitwise_right_shift atan2 hypot copysign nextafter logaddexp"""
# The others run as a loop over the elements.
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
    "logaddexp": reductions.logsumexp,
}
_SCANS: dict[str, Callable[[Any, int], Tensor]] = {
    "add": reductions.cumsum,
    "multiply": reductions.cumprod,
    "maximum": lambda x, axis: wrap(cummax(node_of(x), axis)),
    "minimum": lambda x, axis: wrap(cummin(node_of(x), axis)),
    "logical_and": lambda x, axis: wrap(cummin(node_of(x, bool_), axis)),
    "logical_or": lambda x, axis: wrap(cummax(node_of(x, bool_), axis)),
}
_IDENTITIES = {"logical_xor": 0, "bitwise_or": 0, "bitwise_xor": 0, "bitwise_and": -1, "hypot": 0}
_COMMUTATIVE = {*_REDUCTIONS, *_IDENTITIES, "fmax", "fmin"}


def _outer(f: Binary, a: Any, b: Any, /) -> Tensor:
    if type(a) not in SCALAR_KIND:  # a Python number takes the other's type
        a = shapes.reshape(a, (*shapes.shape(a), *[1] * shapes.ndim(b)))
    return f(a, b)


def _convert(operation: str, f: Binary, x: Any, dtype: Any) -> Tensor:
    """`x` in the type that `f` keeps from step to step."""
    x = exchange.asarray(x, dtype)
    result = f(x, x).dtype
    if result is bool_ and x.dtype is not bool_ and not f.__name__.startswith("logical"):
        raise TypeError(f"{operation}: not defined for {x.dtype}")
    return exchange.astype(x, result)


def _reduce_in_order(operation: str, f: Binary, x: Tensor, axes: Any, initial: Any) -> Tensor:
    if len(axes) > 1 and f.__name__ not in _COMMUTATIVE:
        raise ValueError(f"{operation}: the order matters, so it takes one axis, not {axes}")
    rest, count = without(x.shape, axes), reductions.count_along(node_of(x), axes)
    rows = shapes.reshape(shapes.moveaxis(x, axes, range(len(axes))), (count, *rest))
    if initial is None and f.__name__ in _IDENTITIES:
        initial = node_of(_IDENTITIES[f.__name__])
    if initial is None:
        rows = wrap(reductions.nonempty(operation, 0, node_of(rows))[0])
        initial, rows = rows[0], rows[1:]
    start = shapes.broadcast_to(node_of(initial, x.dtype), rest)
    total: Tensor = scan(lambda total, row: (f(total, row), None), start, rows)[0]
    return total


def _reduce(
    f: Binary,
    x: Any,
    /,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
) -> Tensor:
    operation, along = f"{f.__name__}.reduce", _REDUCTIONS.get(f.__name__)
    x = _convert(operation, f, x, dtype)
    axes = axes_of(operation, axis, x.shape)
    if along is None or (initial is not None and x.size == 0):
        total = _reduce_in_order(operation, f, x, axes, initial)
    else:
        with rename_errors(along.__name__, operation):
            total = along(x, axes)
        total = total if initial is None else f(node_of(initial, total.dtype), total)
    total = total if dtype is None else exchange.astype(total, dtype)
    return shapes.expand_dims(total, axes) if keepdims else total


def _accumulate(f: Binary, x: Any, /, axis: int = 0, dtype: Any = None) -> Tensor:
    operation = f"{f.__name__}.accumulate"
    x = _convert(operation, f, x, dtype)
    axis = axis_of(operation, axis, x.shape)
    if f.__name__ in _SCANS:
        result = _SCANS[f.__name__](x, axis)
        return result if dtype is None else exchange.astype(result, dtype)
    if (rows := shapes.moveaxis(x, axis, 0)).shape[0] == 0:
        return exchange.copy(x)
    later = scan(lambda total, row: (f(total, row),) * 2, rows[0], rows[1:])[1]
    return shapes.moveaxis(joining.concat([rows[:1], later]), 0, axis)


def ufunc(f: F) -> F:
    """Give `f` the methods of NumPy's binary ufuncs. It stays a function, so calls cost no more."""
    vars(f).update(
        outer=partial(_outer, f), reduce=partial(_reduce, f), accumulate=partial(_accumulate, f)
    )
    return f


def bind_ufunc_methods() -> None:
    for name in _BINARY.split():
        ufunc(getattr(arithmetic, name, None) or getattr(mathematics, name))
