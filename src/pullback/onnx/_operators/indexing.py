"""Slicing, gathering and scattering."""

from typing import Any, Literal

import pullback as pb
from pullback._array.arguments import axis_of
from pullback._ir.sizes import Dim, Size, at_most
from pullback._primitives.views import iota
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor, wrap
from pullback.onnx._agreement import along
from pullback.onnx._registry import Count, Fixed, Flag, Items, Numbers, Unread, lowers
from pullback.onnx._values import items, shape_of, tensor

_FAR = 2**31 - 1  # exporters write the largest int32 or int64 for "to the end"

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def counter(shape: Any, axis: int) -> Tensor:
    """The positions along one axis, ready to broadcast to `shape`."""
    return pb.reshape(wrap(iota(shape[axis])), (shape[axis], *[1] * (len(shape) - 1 - axis)))


def _from_start(bound: Any, size: Dim) -> Any:
    """A bound such as `-n` is best taken to count from the end. Slices assume the opposite."""
    if type(bound) is Size and at_most(bound, -1) and at_most(0, size + bound, likely=True):
        return size + bound
    return bound


@lowers("Slice")
def slice_(
    x: Tensor, starts: Items, ends: Items, axes: Numbers | None = None, steps: Numbers | None = None
) -> Tensor:
    key = [slice(None)] * x.ndim
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis_of("Slice", axis, x.shape)]
        start, end = _from_start(start, size), _from_start(end, size)
        if step < 0 and isinstance(start, Tensor):  # unlike Python's, it is clamped into the axis
            start = pb.maximum(start, -size)
        elif step < 0 and at_most(-start, size, likely=True) is False:
            start = 0
        if type(size) is not int:
            sign = 1 if step > 0 else -1
            start = None if type(start) is int and -sign * start >= _FAR else start
            end = None if type(end) is int and sign * end >= _FAR else end
        key[axis] = slice(start, end, step)
    return x[tuple(key)]


@lowers("Gather")
def gather(x: Tensor, indices: Unread, *, axis: int) -> Tensor:
    axis = axis_of("Gather", axis, x.shape)
    if shape_of(indices) == () and not isinstance(indices, Tensor):  # a view, not a copy
        return along(x, axis, *items(indices))
    return pb.take(x, tensor(indices), axis=axis)


def _elements(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    if indices.ndim != x.ndim:
        raise ValueError(f"the indices {indices.shape} need as many axes as the data {x.shape}")
    axis = axis_of("onnx", axis, x.shape)
    return tuple(indices if at == axis else counter(indices.shape, at) for at in range(x.ndim))


@lowers("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x[_elements(x, indices, axis)]


@lowers("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = (counter(indices.shape[:-1], axis) for axis in range(batch_dims))
    return x[(*batch, *pb.unstack(indices, axis=-1))]


def _scatter(x: Tensor, key: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        counts = pb.ones(x.shape, pb.int64).at[key].add(1)
        if KIND[x.dtype] in "iu":  # in parts, so that no sum overflows
            dtype = pb.uint64 if KIND[x.dtype] == "u" else pb.int64
            own, given, counts = (pb.astype(y, dtype) for y in (x, updates, counts))
            whole = (own // counts).at[key].add(given // counts[key])
            rest = (own % counts).at[key].add(given % counts[key])
            return pb.astype(whole + rest // counts, x.dtype)
        total = pb.astype(x, pb.float64).at[key].add(pb.astype(updates, pb.float64))
        return pb.astype(total / counts, x.dtype)
    method = {"none": "set", "mul": "multiply"}.get(reduction, reduction)
    result: Tensor = getattr(x.at[key], method)(updates)
    return result


@lowers("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(x, _elements(x, indices, axis), updates, reduction)


@lowers("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    if indices.shape[-1] == 0:  # each update is of the whole tensor
        return _scatter(x[None], (pb.zeros(indices.shape[:-1], pb.int64),), updates, reduction)[0]
    return _scatter(x, tuple(pb.unstack(indices, axis=-1)), updates, reduction)


@lowers("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    cache, update = (pb.moveaxis(x, axis, 1) for x in (cache, update))
    places = pb.arange(update.shape[1]) + (0 if starts is None else starts[:, None])
    places = places % cache.shape[1] if mode == "circular" else places
    return pb.moveaxis(cache.at[counter(update.shape[:2], 0), places].set(update), 1, axis)


@lowers("OneHot")
def one_hot(indices: Tensor, depth: Count, values: Fixed, *, axis: int, opset: int) -> Tensor:
    indices = pb.astype(indices, pb.int64)
    if opset >= 11:
        indices = pb.where(indices < 0, indices + depth, indices)
    is_on = indices[..., None] == pb.arange(depth)
    return pb.moveaxis(pb.where(is_on, values[1], values[0]), -1, axis)


@lowers("NonZero")
def non_zero(x: Tensor) -> Tensor:
    if x.ndim == 0:
        return pb.zeros((0, pb.flatnonzero(x).shape[0]), pb.int64)
    return pb.stack(pb.nonzero(x))


@lowers("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return pb.take(pb.ravel(x) if axis is None else x, pb.flatnonzero(condition), axis=axis or 0)


@lowers("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    x = pb.moveaxis(x, (time_axis, batch_axis), (0, 1))
    steps = counter(x.shape[:2], 0)
    x = x[pb.where(steps < lengths, lengths - 1 - steps, steps), pb.arange(x.shape[1])]
    return pb.moveaxis(x, (0, 1), (time_axis, batch_axis))


@lowers("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: Flag) -> tuple[Tensor, ...]:
    if axis is None:
        x = keys = pb.ravel(x)
    else:  # the rank of each slice, refined by one column after another
        columns = pb.reshape(pb.moveaxis(x, axis, -1), (-1, x.shape[axis]))
        keys = pb.scan(_refine_ranks, pb.zeros(x.shape[axis], pb.int64), columns)[0]
    _, firsts, inverse, counts = pb.unique_all(keys)
    if not sorted:
        order = pb.argsort(firsts)
        firsts, inverse, counts = firsts[order], pb.argsort(order)[inverse], counts[order]
    return pb.take(x, firsts, axis=axis or 0), firsts, inverse, counts


def _refine_ranks(ranks: Tensor, column: Tensor) -> tuple[Tensor, None]:
    keys = ranks * column.shape[0] + pb.searchsorted(pb.sort(column), column)
    return pb.searchsorted(pb.sort(keys), keys), None
