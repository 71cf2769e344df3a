"""Convolution and pooling."""

import math
from typing import Any, Literal, TypeAlias

import pullback as pb
from pullback import nn
from pullback._ir.sizes import Dim, Shape, larger
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import conformed
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.indexing import counter
from pullback.onnx._operators.layers import by_channel
from pullback.onnx._operators.shapes import pad
from pullback.onnx._registry import Flag, Sizes, lowers

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
Ints: TypeAlias = list[int] | None


def _layer(name: str, x: Tensor) -> Any:
    if not 3 <= x.ndim <= 5:
        raise NotImplementedError(
            f"only 1 to 3 spatial axes are supported, but the shape is {x.shape}"
        )
    return getattr(nn, f"{name}{x.ndim - 2}d")


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


class Windows:
    """Where windows lie on the spatial axes."""

    def __init__(
        self,
        lengths: Shape,
        kernel: Any,
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> None:
        rank = len(lengths)
        self.kernel, pads = list(kernel), pads or [0] * (2 * rank)
        self.strides, self.dilations = strides or [1] * rank, dilations or [1] * rank
        if {len(self.kernel), len(self.strides), len(self.dilations), len(pads) / 2} != {rank}:
            raise ValueError(
                f"the kernel, strides, dilations or pads do not fit the sizes {lengths}"
            )
        self.spans = [(n - 1) * gap + 1 for n, gap in zip(kernel, self.dilations, strict=True)]
        self.before, self.after, self.counts = list[Dim](), list[Dim](), list[Dim]()
        self.overhang: list[Dim] = []  # how far the last window may reach beyond the padding
        for axis, (length, span, step) in enumerate(
            zip(lengths, self.spans, self.strides, strict=True)
        ):
            before, after, extra = pads[axis], pads[rank + axis], 0
            if auto_pad.startswith("SAME"):
                total = (length - 1) // step * step + span - length
                before, after = _halves(total if span >= step else larger(total, 0), auto_pad)
            elif auto_pad == "VALID":
                before = after = 0
            elif ceil_mode:  # but a window has to start before the input ends
                extra = min(step - 1, span - 1 - after)
            self.before.append(before)
            self.after.append(after)
            self.overhang.append(extra)
            self.counts.append((length + before + after + extra - span) // step + 1)

    @property
    def is_even(self) -> bool:
        """Whether `pb.nn` can do the padding, which it need not store."""
        is_plain = all(type(n) is int and n >= 0 for n in self.before)
        return is_plain and self.before == self.after and not any(self.overhang)

    def padded(self, x: Tensor, fill: Any = 0) -> Tensor:
        after = [a + b for a, b in zip(self.after, self.overhang, strict=True)]
        return _padded(x, self.before, after, fill)


def _padded(x: Tensor, before: list[Dim], after: list[Dim], fill: Any = 0) -> Tensor:
    return pad(x, [0, 0, *before, 0, 0, *after], pb.asarray(fill, x.dtype), mode="constant")


def kernel_of(w: Tensor, kernel_shape: Ints) -> Shape:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape={kernel_shape} does not fit the weight {w.shape}")
    return w.shape[2:]


@lowers("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = Windows(x.shape[2:], kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    x, padding = (x, at.before) if at.is_even else (at.padded(x), 0)
    y: Tensor = _layer("conv", x)(x, w, bias, at.strides, padding, at.dilations, group)
    return y


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = Windows(x.shape[2:], kernel_of(w, kernel_shape), strides, dilations, pads)
    y = _layer("conv_transpose", x)(x, w, None, at.strides, 0, 0, group, at.dilations)
    before, after = [], []
    for axis, extra in enumerate(output_padding or [0] * (x.ndim - 2)):
        first, last = (0, 0) if auto_pad == "VALID" else (at.before[axis], at.after[axis])
        if output_shape or auto_pad.startswith("SAME"):
            same = x.shape[2 + axis] * at.strides[axis]
            total = (
                y.shape[2 + axis]
                + extra
                - (output_shape[2 - x.ndim + axis] if output_shape else same)
            )
            # What an `output_shape` asks for beyond the result goes at the end.
            is_short = type(total) is int and total < 0 and not auto_pad.startswith("SAME")
            first, last = (0, total) if is_short else _halves(total, auto_pad)
        before.append(-first)
        after.append(extra - last)
    y = _padded(y, before, after)
    return y if bias is None else y + by_channel(bias, y)


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: Flag = 0,
    strides: Ints = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    at = Windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    pool = _layer("max_pool", x)
    if (
        outputs == 1
        and at.is_even
        and all(2 * a <= b for a, b in zip(at.before, at.kernel, strict=True))
    ):
        return (pool(x, at.kernel, at.strides, at.before, at.dilations),)
    padded = at.padded(x if KIND[x.dtype] == "f" else pb.astype(x, pb.float32), -math.inf)
    if outputs == 1:
        return (pb.astype(pool(padded, at.kernel, at.strides, 0, at.dilations), x.dtype),)
    y, places = pool(padded, at.kernel, at.strides, 0, at.dilations, return_indices=True)
    flat = counter(x.shape, 0) * x.shape[1] + counter(x.shape, 1)
    for axis in range(2, x.ndim)[:: -1 if storage_order else 1]:
        place = places // math.prod(padded.shape[axis + 1 :]) % padded.shape[axis]
        flat = flat * x.shape[axis] + pb.maximum(place - at.before[axis - 2], 0)
    return pb.astype(y, x.dtype), flat


def _sums(padded: Tensor, at: Windows) -> Tensor:
    if set(at.dilations) == {1}:
        y: Tensor = _layer("avg_pool", padded)(padded, at.kernel, at.strides, divisor_override=1)
        return y
    channels = padded.shape[1]
    ones = pb.ones((channels, 1, *at.kernel), padded.dtype)
    return conv(
        padded, ones, auto_pad="VALID", group=channels, dilations=at.dilations, strides=at.strides
    )


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    count_include_pad: int,
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = Windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _sums(at.padded(wide(x)), at)
    terms = pb.ones((), y.dtype)
    for axis, length in enumerate(x.shape[2:]):
        starts = counter(at.counts, axis)[..., None] * at.strides[axis] - at.before[axis]
        cells = starts + pb.arange(at.kernel[axis]) * at.dilations[axis]
        is_inside = (cells >= 0) & (cells < length)
        terms = terms * pb.sum(
            cells < length + at.after[axis] if count_include_pad else is_inside, -1
        )
    return pb.astype(y / terms, x.dtype)


@lowers("LpPool")
def lp_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    p: int,
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = Windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pb.astype(_sums(at.padded(pb.abs(wide(x)) ** p), at) ** (1 / p), x.dtype)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return pb.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return pb.max(x, tuple(range(2, x.ndim)), keepdims=True)


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return pb.linalg.vector_norm(x, axis=tuple(range(2, x.ndim)), keepdims=True, ord=p)


@lowers("MaxUnpool")
def max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = Windows(x.shape[2:], kernel_shape, strides, None, pads)
    parts = zip(x.shape[2:], at.strides, at.kernel, at.before, at.after, strict=True)
    lengths = ((n - 1) * step + size - a - b for n, step, size, a, b in parts)
    shape = output_shape or (*x.shape[:2], *lengths)
    return pb.reshape(pb.zeros(math.prod(shape), x.dtype).at[places].set(x), shape)


@lowers("Col2Im")
def col2im(
    x: Tensor,
    image: Sizes,
    block: Sizes,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = Windows(tuple(image), block, strides, dilations, pads)
    padded = [a + n + b for a, n, b in zip(at.before, image, at.after, strict=True)]
    x = conformed(x, 1, x.shape[1] // math.prod(block) * math.prod(block))
    y = nn.fold(conformed(x, 2, math.prod(at.counts)), padded, block, at.dilations, 0, at.strides)
    return _padded(y, [-n for n in at.before], [-n for n in at.after])
