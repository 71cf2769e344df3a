"""Images as columns of patches, and patches summed back into images."""

import math
from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback._ir.node import Node, placeholder
from pullback._ir.sizes import Shape, at_most
from pullback._primitives.arithmetic import cast
from pullback._primitives.views import or_zeros, reshape
from pullback._primitives.windows import Slide, slide_windows
from pullback._support.dtypes import HALF, accumulator_type
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback._transforms.autodiff import transpose
from pullback.nn._sliding import per_axis
from pullback.nn._wrapper import Wrapper


def _place_patches(
    name: str, lengths: Shape, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> tuple[Shape, list[Slide]]:
    rank = len(lengths)
    sizes = per_axis(name, "kernel_size", kernel_size, rank)
    gaps, steps = per_axis(name, "dilation", dilation, rank), per_axis(name, "stride", stride, rank)
    widths = per_axis(name, "padding", padding, rank, 0)
    slides = [
        Slide((length + 2 * width - (size - 1) * gap - 1) // step + 1, step, gap, width)
        for length, size, gap, step, width in zip(lengths, sizes, gaps, steps, widths, strict=True)
    ]
    if any(at_most(1, slide.count, likely=True) is False for slide in slides):
        raise ValueError(f"{name}: an image of {lengths} is too small for a kernel of {sizes}")
    return sizes, slides


def _cut(x: Node, sizes: Shape, slides: list[Slide]) -> Node:
    """`x` with the axes of a patch, and then those that count patches, in place of the image's."""
    first = x.ndim - len(sizes)
    x = slide_windows(x, range(first, x.ndim), slides, sizes)
    order = *range(first), *range(first + 1, x.ndim, 2), *range(first, x.ndim, 2)
    return read(pb.permute_dims(wrap(x), order))


def unfold(
    x: Any, /, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """Each patch that a convolution would see, as a column (im2col).

    `x` is `([batch,] channels, height, width)`, and the result
    `([batch,] channels * prod(kernel_size), patches)`. The settings are those of `conv2d`.

    >>> nn.unfold(pb.asarray([[[1, 2, 3], [4, 5, 6]]]), 2).tolist()
    [[1, 2], [2, 3], [4, 5], [5, 6]]
    """
    x = pb.asarray(x)
    if x.ndim not in (3, 4):
        raise ValueError(f"unfold: the input {x.shape} is not ([batch,] channels, height, width)")
    sizes, slides = _place_patches("unfold", x.shape[-2:], kernel_size, dilation, padding, stride)
    shape = x.shape[-3] * math.prod(sizes), math.prod(slide.count for slide in slides)
    return pb.reshape(wrap(_cut(read(x), sizes, slides)), (*x.shape[:-3], *shape))


def fold(
    x: Any,
    /,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    """The adjoint of `unfold` (col2im): each column is added to its place in an image.

    `x` is `([batch,] channels * prod(kernel_size), patches)`, and the result
    `([batch,] channels, *output_size)`. An int is a square; a sequence may have any length.

    >>> nn.fold(pb.ones((4, 2)), (2, 3), 2).tolist()
    [[[1.0, 2.0, 1.0], [1.0, 2.0, 1.0]]]
    """
    x = pb.asarray(x)
    rank = len(output_size) if isinstance(output_size, Sequence) or pb.ndim(output_size) else 2
    lengths = per_axis("fold", "output_size", output_size, max(rank, 1))
    sizes, slides = _place_patches("fold", lengths, kernel_size, dilation, padding, stride)
    cells, counts = math.prod(sizes), [slide.count for slide in slides]
    if x.ndim not in (2, 3) or x.shape[-2] % cells != 0 or x.shape[-1] != math.prod(counts):
        raise ValueError(
            f"fold: the input {x.shape} is not ([batch,] channels * {cells}, {math.prod(counts)}), "
            f"as patches of {sizes} in an image of {lengths} are"
        )
    leading = *x.shape[:-2], x.shape[-2] // cells
    patches = reshape(read(x), (*leading, *sizes, *counts))
    patches = cast(patches, accumulator_type(x.dtype)) if x.dtype in HALF else patches
    image = placeholder((*leading, *lengths), patches.dtype)
    (y,) = transpose([image], [_cut(image, sizes, slides)], [patches])
    return wrap(cast(or_zeros(y, image), x.dtype))


class Unfold(Wrapper, of=unfold):
    """`unfold` as a module."""


class Fold(Wrapper, of=fold):
    """`fold` as a module."""
