"""Sizes that have to be equal, though they are different symbols.

A model may add a tensor of length `past + new` to one of length `total`, or `n` to `2 * (n // 2)`.
That they are equal becomes a condition of the trace or, if they depend on data, a check in it.
"""

from collections.abc import Sequence

import pullback as pb
from pullback._ir.sizes import Dim, Shape, Size, at_most, names_in
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.views import iota
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap


def along(x: Tensor, axis: int, key: object) -> Tensor:
    return x[(*[slice(None)] * range(x.ndim)[axis], key)]


def checked(holds: Tensor, x: Tensor, problem: str) -> Tensor:
    """`x`, which raises when it is computed unless all of `holds` is true."""
    return wrap(ensure(read(pb.all(holds)), read(x), Failure(ValueError, f"onnx: {problem}")))


def _agree(a: Dim, b: Dim, likely: bool) -> bool | None:
    return True if a == b else at_most((a - b) * (a - b), 0, likely)


def conformed(x: Tensor, axis: int, size: Dim, stretches: bool = False) -> Tensor:
    """`x` with `size` as the size of an axis. It stays as it is if the two are seen to differ."""
    own = x.shape[axis]
    if own == size or (answer := _agree(own, size, likely=True)) is False:
        return x
    if answer:
        return along(x, axis, slice(size))
    length = pb.asarray(own)
    fits = (length == size) | ((length == 1) & stretches)
    places = checked(fits, wrap(iota(size)) * (length != 1), "two sizes that must agree differ")
    if own == 0:  # there is nothing to take, so take from a spare element
        x = pb.concat([x, pb.sum(x, axis, x.dtype, keepdims=True)], axis)
    return pb.take(x, places, axis=axis)


def _is_one(size: Dim) -> bool:
    return bool(_agree(size, 1, likely=False))


def common_shape(*shapes: Shape) -> Shape:
    """The shape that these will broadcast to, if they do."""
    rank, result = max(map(len, shapes)), []
    for column in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        sizes = [size for size in dict.fromkeys(column) if size != 1]
        if len(sizes) > 1:
            sizes = sorted((n for n in sizes if not _is_one(n)), key=_complexity) or sizes
        result.append(sizes[0] if sizes else 1)
    return tuple(result)


def _complexity(size: Dim) -> tuple[bool, int]:
    return type(size) is Size, len(str(size))


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """`x`, with sizes that broadcast to `shape`."""
    for axis in range(-min(x.ndim, len(shape)), 0):
        own, size = x.shape[axis], shape[axis]
        if own not in (1, size) and Size in (type(own), type(size)):
            x = conformed(x, axis, 1 if _is_one(own) else size, stretches=True)
    return x


def agreeing(*xs: Tensor) -> Sequence[Tensor]:
    """The operands of an elementwise operator."""
    shapes = tuple(x.shape for x in xs)
    if not names_in(shapes):
        return xs
    shape = common_shape(*shapes)
    return [fitted(x, shape) for x in xs]
