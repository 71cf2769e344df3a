"""Making tensors from shapes, ranges and patterns."""

import math
from typing import Any

from pullback._array.arguments import (
    axis_of,
    check_choice,
    check_ndim,
    dtype_or,
    peek_type,
    rename_errors,
    shape_of,
    size_of,
    tensor_size,
)
from pullback._array.indexing import to_store
from pullback._ir.node import Node, placeholder
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Dim, Size, at_most, larger
from pullback._primitives import arithmetic as ops
from pullback._primitives import elementary, views
from pullback._primitives.arithmetic import cast, where
from pullback._primitives.views import MAX_ELEMENTS, broadcast, iota, iota_along, reshape
from pullback._support import dtypes
from pullback._support.dtypes import KIND, canonical
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import SCALAR_KIND, default_dtype, node_of, promote_operands
from pullback._tensor.placement import creates
from pullback._tensor.symint import unwrap_size
from pullback._tensor.tensor import Tensor, has_value, value_of, wrap


def _fill(operation: str, shape: Any, value: Any, dtype: Any) -> Tensor:
    if dtype is None or type(value) in (int, float):
        fill = node_of(value, None if dtype is None else canonical(dtype))
    else:
        fill = to_store(operation, value, placeholder((), canonical(dtype)), truncates=True)
    with rename_errors("broadcast_to", operation):
        return wrap(broadcast(fill, shape_of(operation, shape)))


def _like(operation: str, x: Any, value: Any, dtype: Any, shape: Any) -> Tensor:
    model = peek_type(x)
    shape = model.shape if shape is None else shape
    filled = _fill(operation, shape, value, dtype_or(dtype, model.dtype))
    device = x._get_device() if isinstance(x, Tensor) else None
    return filled._on(operation, device) if device else filled


@creates
def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of `shape` with `fill_value` everywhere."""
    return _fill("full", shape, fill_value, dtype)


@creates
def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of zeros."""
    return _fill("zeros", shape, 0, dtype_or(dtype, default_dtype("f")))


@creates
def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of ones."""
    return _fill("ones", shape, 1, dtype_or(dtype, default_dtype("f")))


@creates
def empty(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor to be filled in. It starts as zeros, which cost nothing."""
    return _fill("empty", shape, 0, dtype_or(dtype, default_dtype("f")))


@creates
def full_like(
    x: Any, /, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Tensor:
    """`full`, with the shape and type of `x`."""
    return _like("full_like", x, fill_value, dtype, shape)


@creates
def zeros_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """`zeros`, with the shape and type of `x`."""
    return _like("zeros_like", x, 0, dtype, shape)


@creates
def ones_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """`ones`, with the shape and type of `x`."""
    return _like("ones_like", x, 1, dtype, shape)


@creates
def empty_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """`empty`, with the shape and type of `x`."""
    return _like("empty_like", x, 0, dtype, shape)


def _number(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not has_value(value) and KIND[value.dtype] in "iu":
            return tensor_size("arange", node_of(value))
        value = value_of(value, "arange")
    value = unwrap_size(value)
    number = value.item() if hasattr(value, "item") else value
    if SCALAR_KIND.get(type(number), "c") == "c":
        raise TypeError(f"arange: needs real numbers, not {value!r}")
    return number


@creates
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """The numbers from `start` up to but not including `stop`, `step` apart.

    >>> pb.arange(3).tolist(), pb.arange(1, 2, 0.5).tolist()
    ([0, 1, 2], [1.0, 1.5])
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = numbers = [_number(value) for value in given]
    if step == 0:
        raise ZeroDivisionError("arange: the step is zero")
    whole = float not in map(type, numbers)
    if dtype is None:  # NumPy's and our own floats are typed, and keep their precision
        dtype = dtypes.int64 if whole else promote_operands(*given)[0].dtype
    dtype = canonical(dtype)
    count = (
        (stop - start + step - (1 if step > 0 else -1)) // step if whole else (stop - start) / step
    )
    if isinstance(count, Size):
        some = at_most(0, count, likely=True)
        count = larger(count, 0) if some is None else count * some
    else:
        if not count <= MAX_ELEMENTS:
            raise ValueError(f"arange: cannot count from {start} to {stop} in steps of {step}")
        count = math.ceil(max(count, 0))
    if whole and KIND[dtype] in "iu":
        return wrap(_whole_range(count, start, step, dtype))
    steps = ops.multiply(cast(iota(count), dtypes.float64), step)
    return wrap(cast(ops.add(steps, start), dtype))


def _whole_range(count: Dim, start: Dim, step: int, dtype: dtypes.DType) -> Node:
    if isinstance(count + start, Size):
        return cast(iota(count, start, step), dtype)
    low, high = dtypes.extremes(dtype)
    for end in (start, start + (count - 1) * step) if count else ():
        if not low <= end <= high:
            raise OverflowError(f"arange: {end} is out of bounds for {dtype}")
    start, step = ((n + 2**63) % 2**64 - 2**63 for n in (start, step))  # int64 wraps round
    return cast(iota(count, start, step), dtype)


def _space_evenly(
    operation: str, start: Any, stop: Any, num: Any, endpoint: bool
) -> tuple[Node, Any]:
    """Evenly spaced values along a new first axis in double precision, and their usual type."""
    if (num := size_of(operation, num, "num")) < 0:
        raise ValueError(f"{operation}: cannot make {num} values")
    dtype = promote_operands(start, stop, inexact=True)[0].dtype
    wide = dtypes.promote(dtype, dtypes.float64)
    first, last = node_of(start, wide), node_of(stop, wide)
    shape = (num, *broadcast_shapes(operation, first.shape, last.shape))
    index, gaps = iota_along(shape, 0), larger(num - bool(endpoint), 1)
    step = ops.divide(ops.subtract(last, first), gaps)
    values = ops.add(ops.mul_no_nan(cast(index, wide), step), first)
    return where(ops.equal(index, gaps), last, values), dtype


@creates
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    axis: int = 0,
    device: Any = None,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, which may be tensors.

    >>> pb.linspace(0, 1, 5).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    values, usual = _space_evenly("linspace", start, stop, num, endpoint)
    dtype = dtype_or(dtype, usual)
    values = cast(ops.floor(values) if KIND[dtype] in "iu" else values, dtype)
    return wrap(views.move_axis(values, 0, axis_of("linspace", axis, values.shape)))


@creates
def logspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """`base ** linspace(start, stop, num)`."""
    values, usual = _space_evenly("logspace", start, stop, num, endpoint)
    return wrap(cast(elementary.power(node_of(base, values.dtype), values), dtype_or(dtype, usual)))


def _band(operation: str, op: Any, rows: Dim, columns: Dim, k: Any) -> Node:
    """`op(column, row + k)` at each place in a matrix."""
    k = max(-MAX_ELEMENTS, min(size_of(operation, k, "k"), MAX_ELEMENTS))
    with rename_errors("broadcast_to", operation):
        views.zeros((rows, columns), dtypes.bool_)
    band: Node = op(iota(columns), reshape(iota(rows, k), (rows, 1)))
    return band


@creates
def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """A matrix with ones on the diagonal `k` places above the main one, and zeros elsewhere."""
    rows, columns = shape_of("eye", (n_rows, n_rows if n_cols is None else n_cols))
    band = _band("eye", ops.equal, rows, columns, k)
    return wrap(cast(band, dtype_or(dtype, default_dtype("f"))))


@creates
def identity(n: int, dtype: Any = None, *, device: Any = None) -> Tensor:
    """The identity matrix."""
    return eye(n, dtype=dtype)


def tril(x: Any, /, k: int = 0, **foreign: Unexpected) -> Tensor:
    """The matrices in `x` with zeros above diagonal `k`."""
    if foreign:
        refuse_keywords(tril, foreign)
    node = check_ndim("tril", node_of(x), 2)
    band = _band("tril", ops.less_equal, node.shape[-2], node.shape[-1], k)
    return wrap(where(band, node, 0))


def triu(x: Any, /, k: int = 0, **foreign: Unexpected) -> Tensor:
    """The matrices in `x` with zeros below diagonal `k`."""
    if foreign:
        refuse_keywords(triu, foreign)
    node = check_ndim("triu", node_of(x), 2)
    return wrap(where(_band("triu", ops.less, node.shape[-2], node.shape[-1], k), 0, node))


class _DenseGrid:
    """`mgrid[0:2, 0:3]` stacks the dense grids of those ranges. A step of `5j` means 5 points."""

    def __getitem__(self, key: Any) -> Tensor:
        def make_line(part: slice) -> Tensor:
            start, step = (
                0 if part.start is None else part.start,
                1 if part.step is None else part.step,
            )
            if isinstance(step, complex):
                return linspace(start, part.stop, int(abs(step)))
            return arange(start, part.stop, step)

        if type(key) is slice:
            return make_line(key)
        grids = promote_operands(*meshgrid(*map(make_line, key), indexing="ij"))
        return wrap(views.concat([reshape(x, (1, *x.shape)) for x in grids], 0))


mgrid = _DenseGrid()


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Tensor, ...]:
    """Coordinate grids from coordinate vectors. "xy" swaps the first two axes; "ij" does not."""
    check_choice("meshgrid", "indexing", indexing, "xy", "ij")
    axes = list(range(len(arrays)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    lines = [
        reshape(x, (x.size if other == axis else 1 for other in range(len(axes))))
        for x, axis in zip(map(node_of, arrays), axes, strict=True)
    ]
    shape = broadcast_shapes("meshgrid", *(line.shape for line in lines))
    return tuple(wrap(line if sparse else broadcast(line, shape)) for line in lines)
