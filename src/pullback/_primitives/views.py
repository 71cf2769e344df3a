"""Primitives that rearrange elements without computing, and ranges."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from pullback._ir.node import (
    Node,
    Params,
    Primitive,
    Step,
    Tangents,
    Type,
    constant,
    uniform_value,
)
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Dim, Shape, surely_at_most
from pullback._support import dtypes
from pullback._support.dtypes import DType

# For each axis: the first index, the step, and how many elements.
Window = tuple[tuple[Dim, int, Dim], ...]
MAX_AXES = 60  # NumPy holds 64, and transformations add a few
MAX_ELEMENTS = 1 << 58  # so that any size in bytes fits in an int64


class Linear(Primitive):
    """A primitive that is linear in all its inputs together, and so is its own derivative."""

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return self.bind(tuple(map(or_zeros, tangents, node.inputs)), node.params)


class View(Linear):
    view = True


def _check_shape(operation: str, shape: Shape) -> Shape:
    if len(shape) > MAX_AXES:
        raise ValueError(f"{operation}: {len(shape)} axes are more than the limit of {MAX_AXES}")
    known = [size for size in shape if type(size) is int]
    if min(known, default=0) < 0:
        raise ValueError(f"{operation}: the shape {shape} has a negative size")
    if math.prod(filter(None, known)) > MAX_ELEMENTS:
        raise ValueError(f"{operation}: the shape {shape} is too big")
    return shape


class Reshape(View):
    sized = (0,)

    def __call__(self, x: Node, shape: Iterable[Dim]) -> Node:
        shape = tuple(shape)
        return x if shape == x.shape else self.bind((x,), (shape,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        if math.prod(params[0]) != inputs[0].size:
            raise ValueError(f"reshape: cannot turn the shape {inputs[0].shape} into {params[0]}")
        return _check_shape("reshape", params[0]), inputs[0].dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda x: x.reshape(step.shape)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [reshape(cotangent, node.inputs[0].shape)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return reshape(inputs[0], (inputs[0].shape[0], *params[0]))


class Permute(View):
    def __call__(self, x: Node, axes: Iterable[int]) -> Node:
        axes = tuple(axes)
        return x if axes == tuple(range(x.ndim)) else self.bind((x,), (axes,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        (x,), (axes,) = inputs, params
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"permute_dims: {axes} does not reorder the axes of shape {x.shape}")
        return tuple(x.shape[axis] for axis in axes), x.dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda x: x.transpose(step.params[0])

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [permute(cotangent, inverse(node.params[0]))]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return permute(inputs[0], (0, *shift_axes(params[0])))


class Broadcast(View):
    sized = (0,)

    def __call__(self, x: Node, shape: Iterable[Dim]) -> Node:
        shape = tuple(shape)
        return x if shape == x.shape else self.bind((x,), (shape,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        (x,), (shape,) = inputs, params
        if broadcast_shapes("broadcast_to", x.shape, _check_shape("broadcast_to", shape)) != shape:
            raise ValueError(f"broadcast_to: cannot broadcast the shape {x.shape} to {shape}")
        return shape, x.dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        if math.prod(step.shape) < 1024:  # filling a small array is the quicker of the two
            return lambda x: np.full(step.shape, x, step.dtype)
        return lambda x: np.broadcast_to(x, step.shape)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [cotangent]  # reverse mode sums any cotangent down to the shape of its input

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        (x,), (shape,) = inputs, params
        return broadcast(raise_rank(x, len(shape) + 1), (x.shape[0], *shape))


def _slices(window: Window) -> tuple[Any, ...]:
    """The NumPy index for a window. The ellipsis makes it give an array, even of no axes."""
    ends = (start + step * count for start, step, count in window)
    parts = (
        slice(start, end if end >= 0 else None, step) if count else slice(0)
        for (start, step, count), end in zip(window, ends, strict=True)
    )
    return (*parts, ...)


class Slice(View):
    """A strided window, which lies inside its input."""

    sized = (0,)

    def __call__(self, x: Node, window: Iterable[tuple[Dim, int, Dim]]) -> Node:
        window = tuple(window)
        return x if window == whole(x.shape) else self.bind((x,), (window,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return tuple(count for _, _, count in params[0]), inputs[0].dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        index = _slices(step.params[0])

        def read(x: Any) -> Any:
            part = x[index]
            # A view of a few rows would stop the whole array from being updated in place.
            few = x.size >= 512 and 4 * part.size <= x.size
            return part.copy() if few and x.flags.writeable else part

        return read

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [update(zeros(*node.inputs[0].type), cotangent, node.params[0])]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return slice_(inputs[0], (*whole(inputs[0].shape[:1]), *params[0]))


class Update(Linear):
    """The first input, with a strided window replaced by the second."""

    overwrites, sized = True, (0,)

    def __call__(self, x: Node, new: Node, window: Iterable[tuple[Dim, int, Dim]]) -> Node:
        window = tuple(window)
        new = broadcast(new, (count for _, _, count in window))
        covers = all(
            cut in ((0, 1, n), (n - 1, -1, n)) for cut, n in zip(window, x.shape, strict=True)
        )
        return slice_(new, window) if covers else self.bind((x, new), (window,))

    def numpy(self, step: Step) -> Callable[..., Any]:
        index = _slices(step.params[0])

        def assign(x: Any, new: Any) -> Any:
            x[index] = new
            return x

        return assign

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        (window,) = node.params
        return [update(cotangent, constant(0, node.dtype), window), slice_(cotangent, window)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        x, new = all_batched(inputs, batched)
        return update(x, new, (*whole(x.shape[:1]), *params[0]))

    def add_into(self, node: Node, total: Node, add: Callable[[Node, Node], Node]) -> Node | None:
        (base, new), (window,) = node.inputs, node.params
        return update(total, add(slice_(total, window), new), window) if is_zero(base) else None

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[1])


class Concat(Linear):
    def __call__(self, parts: Sequence[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else self.bind(tuple(parts), (axis,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        (axis,), first = params, inputs[0].shape
        for x in inputs:
            if x.ndim != len(first) or without(x.shape, [axis]) != without(first, [axis]):
                raise ValueError(f"concat: cannot join {first} and {x.shape} along axis {axis}")
        total = sum(x.shape[axis] for x in inputs)
        return _check_shape("concat", replace_axes(first, axis, total)), inputs[0].dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda *parts: np.concatenate(parts, step.params[0])

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        (axis,), start, parts = node.params, 0, []
        for x in node.inputs:
            parts.append(narrow(cotangent, axis, start, x.shape[axis]))
            start += x.shape[axis]
        return parts

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return concat(all_batched(inputs, batched), params[0] + 1)

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        """Each of many small parts would take longer to compile than to copy."""
        return max(map(math.prod, inputs)) if len(inputs) > 64 else super().work(step, inputs)


class Iota(Primitive):
    """`count` int64 values from `start`, `step` apart."""

    sized = (0, 1, 2)

    def __call__(self, count: Dim, start: Dim = 0, step: int = 1) -> Node:
        return self.bind((), (count, start, step))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return _check_shape("arange", params[:1]), dtypes.int64

    def numpy(self, step: Step) -> Callable[..., Any]:
        count, start, stride = step.params
        return lambda: np.arange(count, dtype=np.int64) * stride + start


class Blank(Primitive):
    """Memory that is written before it is read, and so is never filled."""

    sized = (0,)

    def __call__(self, shape: Iterable[Dim], dtype: DType) -> Node:
        return self.bind((), (tuple(shape), dtype))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return _check_shape("loop", params[0]), params[1]

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda: np.zeros(step.shape, step.dtype)


blank = Blank("blank")
reshape, permute, broadcast = Reshape("reshape"), Permute("permute"), Broadcast("broadcast")
slice_, update, concat, iota = Slice("slice"), Update("update"), Concat("concat"), Iota("iota")


def full(shape: Iterable[Dim], value: Any, dtype: DType) -> Node:
    return broadcast(constant(value, dtype), shape)


def zeros(shape: Iterable[Dim], dtype: DType) -> Node:
    return full(shape, 0, dtype)


def or_zeros(tangent: Node | None, like: Node) -> Node:
    return zeros(*like.type) if tangent is None else tangent


def is_zero(x: Node) -> bool:
    return bool(uniform_value(x) == 0)


def is_blank(x: Node) -> bool:
    while x.op.view and x.inputs:
        x = x.inputs[0]
    return x.op is blank


def are_apart(first: Window, second: Window) -> bool:
    """Whether two windows surely share no element."""

    def find_ends(start: Dim, step: Dim, count: Dim) -> tuple[Dim, Dim] | None:
        last = start + step * (count - 1)
        if surely_at_most(1, step):  # a template's steps vary
            return start, last
        return (last, start) if surely_at_most(step, -1) else None

    for a, b in zip(starmap(find_ends, first), starmap(find_ends, second), strict=True):
        if a and b and (surely_at_most(a[1] + 1, b[0]) or surely_at_most(b[1] + 1, a[0])):
            return True
    return False


def whole(shape: Shape) -> Window:
    return tuple((0, 1, size) for size in shape)


def along(shape: Shape, axis: int, start: Dim, count: Dim, step: int = 1) -> Window:
    """The window that cuts one axis and keeps the others."""
    return (*whole(shape[:axis]), (start, step, count), *whole(shape[axis + 1 :]))


def narrow(x: Node, axis: int, start: Dim, count: Dim, step: int = 1) -> Node:
    return slice_(x, along(x.shape, axis, start, count, step))


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return permute(x, axes)


def iota_along(shape: Shape, axis: int) -> Node:
    """Each element's index along `axis`, shaped to broadcast against `shape`."""
    return reshape(iota(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


def positions(shape: Shape) -> Node:
    """Each element's place in row-major order."""
    return reshape(iota(math.prod(shape)), shape)


def replace_axes(shape: Shape, axis: int, *sizes: Dim, count: int = 1) -> Shape:
    """`shape`, with `sizes` in place of `count` axes."""
    return (*shape[:axis], *sizes, *shape[axis + count :])


def without(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def shift_axes(axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def raise_rank(x: Node, ndim: int) -> Node:
    """Insert unit axes after the batch axis, so that `x` broadcasts as its elements would."""
    return reshape(x, (x.shape[0], *[1] * (ndim - x.ndim), *x.shape[1:]))


def with_batch(x: Node, batched: bool, size: Dim) -> Node:
    return x if batched else broadcast(x, (size, *x.shape))


def all_batched(inputs: Sequence[Node], batched: Sequence[bool]) -> list[Node]:
    size = inputs[batched.index(True)].shape[0]
    return [with_batch(x, has, size) for x, has in zip(inputs, batched, strict=True)]
