"""Making tensors, and changing their shapes."""

import itertools
import math
from typing import Any, Literal

import numpy as np

import pullback as pb
from pullback import nn
from pullback._array.arguments import axis_of
from pullback._ir.sizes import Dim, Size, at_most, larger, names_in
from pullback._primitives.views import update
from pullback._support.dtypes import KIND
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.onnx._agreement import along, common_shape, conformed, fitted
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._registry import Fixed, Items, Numbers, Sizes, Type, Unread, lowers
from pullback.onnx._values import assembled, items, measured, shape_of, tensor, typed


@lowers("Identity")
def identity(x: Any) -> Any:
    return x


@lowers("Constant")
def constant(
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    for given in (value, sparse_value):
        if given is not None:
            return given
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@lowers("Shape")
def shape(x: Unread, *, start: int = 0, end: int | None = None) -> Any:
    sizes = shape_of(x)[start:end]
    return assembled(sizes, (len(sizes),), pb.int64)


@lowers("Size")
def size(x: Unread) -> Any:
    return assembled([math.prod(shape_of(x))], (), pb.int64)


@lowers("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Any = None) -> Any:
    value = np.zeros((), np.float32) if value is None else value
    return typed(pb.broadcast_to(pb.reshape(tensor(value), ()), shape), value.dtype)


@lowers("EyeLike")
def eye_like(x: Unread, *, dtype: Type | None = None, k: int) -> Tensor:
    rows, columns = shape_of(x)
    return pb.eye(rows, columns, k, x.dtype if dtype is None else dtype)


@lowers("Range")
def range_(start: Unread, limit: Unread, delta: Unread, *, stash_type: Literal[1] = 1) -> Tensor:
    (first,), (last,), (step,) = map(items, (start, limit, delta))
    if not isinstance(step, Tensor) and step == 0:
        raise ValueError("the step of a range is zero")
    if type(step) is int and {type(first), type(last)} <= {int, Size}:
        return pb.arange(first, last, step, start.dtype)
    a, b, c = (pb.reshape(wide(tensor(x)), ()) for x in (start, limit, delta))
    span = pb.ceil(pb.astype(b - a, pb.float64) / c) if KIND[a.dtype] == "f" else -((a - b) // c)
    (count,) = items(pb.maximum(span, 0))
    return pb.astype(a + pb.arange(measured(count), dtype=a.dtype) * c, start.dtype)


@lowers("Reshape")
def reshape(x: Tensor, shape: Items, *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        shape = [_or_copied(n, x.shape[at]) if at < x.ndim else n for at, n in enumerate(shape)]
    if any(isinstance(n, Tensor) for n in shape):  # any of them may turn out to be -1
        rest = pb.asarray(x.size) // pb.abs(pb.prod(pb.asarray(shape)))
        shape = [measured(pb.where(n < 0, rest, n)) if isinstance(n, Tensor) else n for n in shape]
    if not names_in((x.shape, tuple(shape))):
        return pb.reshape(x, shape)
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = x.size // -math.prod(shape)
    total = math.prod(shape)
    return pb.reshape(x if total == x.size else conformed(pb.ravel(x), 0, total), shape)


def _or_copied(size: Any, own: Dim) -> Any:
    if isinstance(size, Tensor):
        return pb.where(size == 0, own, size)
    return own if size == 0 else size


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of bounds for shape {x.shape}")
    return pb.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    for axis in axes or ():
        x = conformed(x, axis_of("Squeeze", axis, x.shape), 1)
    return pb.squeeze(x, axes or None)


@lowers("Unsqueeze")
def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    return pb.expand_dims(x, axes)


@lowers("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return pb.transpose(x, perm)


@lowers("Expand")
def expand(x: Tensor, shape: Sizes) -> Tensor:
    whole = common_shape(tuple(shape), x.shape)
    x = fitted(x, whole)
    return pb.broadcast_to(x, whole)


@lowers("Tile")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return pb.tile(x, repeats)


@lowers("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    first, axis = xs[0], axis_of("Concat", axis, xs[0].shape)
    for other in {*range(first.ndim)} - {axis}:
        xs = tuple(conformed(x, other, first.shape[other]) if x.ndim > other else x for x in xs)
    return pb.concat(xs, axis=axis)


def pieces(x: Tensor, axis: int, sizes: list[Dim]) -> list[Tensor]:
    ends = list(itertools.accumulate(sizes, initial=0))
    x = conformed(x, axis, ends[-1])
    if ends[-1] != x.shape[axis] or any(type(n) is int and n < 0 for n in sizes):
        raise ValueError(f"cannot split axis {axis} of {x.shape} into {sizes}")
    return [along(x, axis, slice(*pair)) for pair in itertools.pairwise(ends)]


@lowers("Split")
def split(
    x: Tensor, split: Sizes | None = None, *, axis: int, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    length = x.shape[axis]
    if not split and num_outputs:  # the last may be shorter
        each = (length + num_outputs - 1) // num_outputs
        split = [*[each] * (num_outputs - 1), length - each * (num_outputs - 1)]
    return tuple(pieces(x, axis, split or [length // outputs] * outputs))


@lowers("Pad")
def pad(
    x: Tensor,
    pads: Items,
    value: Fixed | None = None,
    axes: Numbers | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    axes = list(range(x.ndim)) if axes is None else axes
    if len(pads) != 2 * len(axes):
        raise ValueError(f"{len(pads)} pads do not fit {len(axes)} axes")
    widths, kept = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, *pair in zip(axes, pads, pads[len(axes) :], strict=False):
        (before, first), (after, last) = map(_added_and_cut, pair)
        widths[axis] = before, after
        if first != 0 or last != 0:
            kept[axis] = slice(
                first, x.shape[axis] - last + (before + after) * (mode == "constant")
            )
    if mode != "constant":  # what is cut off is not mirrored
        return pb.pad(x[tuple(kept)], widths, mode)
    fill = 0 if value is None or value.size == 0 else pb.reshape(pb.astype(value, x.dtype), ())
    if any(pair != (0, 0) for pair in widths):
        # Not `pb.pad`: it joins the borders on, and a trace does not hold where those are empty.
        whole = pb.full(
            [n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], fill, x.dtype
        )
        inside = [(before, 1, n) for n, (before, _) in zip(x.shape, widths, strict=True)]
        x = wrap(update(read(whole), read(x), inside))
    return x[tuple(kept)]


def _added_and_cut(width: Any) -> tuple[Dim, Dim]:
    if isinstance(width, Tensor):
        return measured(pb.maximum(width, 0)), measured(pb.maximum(-width, 0))
    if (is_added := at_most(0, width, likely=True)) is None:
        return larger(width, 0), larger(width, 0) - width
    return (width, 0) if is_added else (0, -width)


@lowers("Trilu")
def trilu(x: Tensor, k: Fixed | None = None, *, upper: int) -> Tensor:
    rows, columns = x.shape[-2:]
    offsets, first = pb.arange(columns) - pb.arange(rows)[:, None], 0 if k is None else k
    return pb.where(offsets >= first if upper else offsets <= first, x, pb.zeros((), x.dtype))


def _transpose_channels(x: Tensor, rows: Dim, columns: Dim) -> Tensor:
    """The order "DCR" has the place in a block first, and `pixel_shuffle` has it last."""
    grid = pb.reshape(x, (x.shape[0], rows, columns, *x.shape[2:]))
    return pb.reshape(pb.swapaxes(grid, 1, 2), x.shape)


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    x = conformed(x, 1, x.shape[1] // blocksize**2 * blocksize**2)
    if mode == "DCR":
        x = _transpose_channels(x, blocksize**2, x.shape[1] // blocksize**2)
    return nn.pixel_shuffle(x, blocksize)


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    for axis in (2, 3):
        x = conformed(x, axis, x.shape[axis] // blocksize * blocksize)
    y = nn.pixel_unshuffle(x, blocksize)
    return _transpose_channels(y, x.shape[1], blocksize**2) if mode == "DCR" else y
