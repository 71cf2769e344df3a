"""Convolution and transposed convolution, in one, two and three dimensions."""

import math
from typing import Any, ClassVar

import pullback as pb
from pullback._array.arguments import check_choice
from pullback._ir.node import Node
from pullback._ir.sizes import Dim
from pullback._primitives.arithmetic import add, cast
from pullback._primitives.convolution import convolve, convolve_transpose
from pullback._primitives.views import move_axis, reshape
from pullback._primitives.windows import Slide
from pullback._support.dtypes import accumulator_type
from pullback._tensor.autocast import lower_type
from pullback._tensor.conversion import promote_operands
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._linear import start_uniform
from pullback.nn._module import Module
from pullback.nn._operands import parameter
from pullback.nn._reshaping import pad
from pullback.nn._sliding import check_counts, per_axis, with_batch


def _operands(name: str, d: int, groups: int, inputs: int, *given: Any) -> list[Any]:
    """The input, weight and bias as nodes. The weight's axis `inputs` meets the channels."""
    x, weight, *bias = promote_operands(*(x for x in given if x is not None), inexact=True)
    per_axis(name, "groups", groups, 1)
    shapes = f"the input {x.shape} does not fit the weight {weight.shape}"
    if weight.ndim != d + 2 or 0 in weight.shape[2:] or weight.shape[0] % groups != 0:
        raise ValueError(f"{name}: {shapes}, which needs {d + 2} axes and {groups} whole groups")
    channels = weight.shape[0], weight.shape[1] * groups
    if with_batch(name, x, d).shape[1] != channels[inputs]:
        raise ValueError(f"{name}: {shapes}, which takes {channels[inputs]} channels")
    if bias and bias[0].shape != (channels[1 - inputs],):
        raise ValueError(f"{name}: the bias {bias[0].shape} does not fit the weight {weight.shape}")
    return [cast(x, lower_type(x.dtype)), cast(weight, lower_type(x.dtype)), *bias]


def _by_group(name: str, x: Node, weight: Node, groups: int) -> tuple[Node, Node]:
    """Both with the groups as a first axis, if there are several, and half types widened."""
    x, weight = (
        cast(y, accumulator_type(y.dtype)) for y in (with_batch(name, x, weight.ndim - 2), weight)
    )
    if groups == 1:
        return x, weight
    x = move_axis(reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])), 1, 0)
    return x, reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))


def _finish(y: Node, d: int, x: Node, bias: list[Node]) -> Tensor:
    if y.ndim > d + 2:
        groups, batch, channels, *lengths = y.shape
        y = reshape(move_axis(y, 0, 1), (batch, groups * channels, *lengths))
    if bias:
        y = add(y, reshape(cast(bias[0], y.dtype), (bias[0].size, *[1] * d)))
    return wrap(cast(reshape(y, y.shape[-x.ndim :]), x.dtype))


def _padding(name: str, padding: Any, spans: list[Dim], strides: Any) -> list[tuple[Dim, Dim]]:
    """Before and after each axis."""
    if not isinstance(padding, str):
        return [(n, n) for n in per_axis(name, "padding", padding, len(spans), 0)]
    check_choice(name, "padding", padding, "valid", "same")
    if padding == "same" and set(strides) != {1}:
        raise ValueError(f"{name}: padding='same' needs a stride of 1, not {strides}")
    return [((n - 1) // 2, n // 2) if padding == "same" else (0, 0) for n in spans]


def _spans(sizes: Any, dilations: Any) -> list[Dim]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]


def _convolution(d: int) -> Any:
    def conv(
        x: Any,
        /,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        x, weight, *biases = _operands(name, d, groups, 1, x, weight, bias)
        strides, gaps = per_axis(name, "stride", stride, d), per_axis(name, "dilation", dilation, d)
        spans = _spans(weight.shape[2:], gaps)
        widths = _padding(name, padding, spans, strides)
        slides = [
            Slide((length + before + after - span) // step + 1, step, gap, before)
            for length, (before, after), span, step, gap in zip(
                x.shape[-d:], widths, spans, strides, gaps, strict=True
            )
        ]
        check_counts(name, x, weight.shape[2:], [slide.count for slide in slides])
        return _finish(convolve(*_by_group(name, x, weight, groups), slides), d, x, biases)

    conv.__name__ = conv.__qualname__ = name = f"conv{d}d"
    conv.__doc__ = f"""Slide `weight` over the last {d} of the axes of `x`, without flipping it.

    Args:
        x: `(batch, channels, ...)`, or one example.
        weight: `(out, channels // groups, *kernel_size)`.
        bias: `(out,)`.
        stride, dilation: The steps between windows, and within one: an int, or one for each axis.
        padding: The zeros at both ends, in that form, or "valid", or with a stride of 1, "same".
        groups: The channels and the outputs form this many groups, which do not mix.

    Returns:
        `(batch, out, ...)`, where a length `n` becomes
        `(n + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.
    """
    return conv


def _transposed_convolution(d: int) -> Any:
    def conv(
        x: Any,
        /,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        x, weight, *biases = _operands(name, d, groups, 0, x, weight, bias)
        strides, gaps = per_axis(name, "stride", stride, d), per_axis(name, "dilation", dilation, d)
        widths = per_axis(name, "padding", padding, d, 0)
        extras = per_axis(name, "output_padding", output_padding, d, 0)
        if any(extra >= max(pair) for extra, *pair in zip(extras, strides, gaps, strict=True)):
            raise ValueError(f"{name}: output_padding must be less than the stride or the dilation")
        slides = list(map(Slide, x.shape[-d:], strides, gaps, widths))
        lengths = tuple(
            slide.reach(size) - 2 * slide.before + extra
            for slide, size, extra in zip(slides, weight.shape[2:], extras, strict=True)
        )
        check_counts(name, x, weight.shape[2:], [*lengths, *x.shape[-d:]])
        y = convolve_transpose(*_by_group(name, x, weight, groups), slides, lengths)
        return _finish(y, d, x, biases)

    conv.__name__ = conv.__qualname__ = name = f"conv_transpose{d}d"
    conv.__doc__ = f"""The transpose of `conv{d}d`. `weight` is `(channels, out // groups, ...)`.

    `output_padding` chooses among the lengths that a stride maps to the same one. A length `n`
    becomes `(n - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1`.
    """
    return conv


conv1d, conv2d, conv3d = _CONVOLUTIONS = [_convolution(d) for d in (1, 2, 3)]
conv_transpose1d, conv_transpose2d, conv_transpose3d = _TRANSPOSED = [
    _transposed_convolution(d) for d in (1, 2, 3)
]


class _ConvBase(Module):
    _shown_settings: ClassVar[tuple[str, ...]] = (
        *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    )
    _dimensions: ClassVar[int]

    def _configure(self, channels: tuple[int, int], groups: int, padding: Any, *rest: Any) -> None:
        name, d = type(self).__name__, self._dimensions
        (self.in_channels, self.out_channels), self.groups = channels, groups
        self.kernel_size, self.stride, self.dilation = (
            per_axis(name, what, value, d)
            for what, value in zip(("kernel_size", "stride", "dilation"), rest, strict=True)
        )
        named = isinstance(padding, str)
        self.padding = padding if named else per_axis(name, "padding", padding, d, 0)
        if any(count % per_axis(name, "groups", groups, 1)[0] for count in channels):
            raise ValueError(f"{name}: the channels {channels} do not form {groups} whole groups")

    def _allocate(self, first: int, second: int, bias: bool, device: Any, dtype: Any) -> None:
        shape = first, second // self.groups, *self.kernel_size
        self.weight = parameter(self, shape, device, dtype)
        self.bias = parameter(self, self.out_channels, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters afresh."""
        start_uniform(math.prod(self.weight.shape[1:]), self.weight, self.bias)


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        modes = "zeros", "reflect", "replicate", "circular"
        check_choice(type(self).__name__, "padding_mode", padding_mode, *modes)
        self._configure((in_channels, out_channels), groups, padding, kernel_size, stride, dilation)
        self.padding_mode = padding_mode
        self._widths()
        self._allocate(out_channels, in_channels, bias, device, dtype)

    def _widths(self) -> list[Dim]:
        spans = _spans(self.kernel_size, self.dilation)
        pairs = _padding(type(self).__name__, self.padding, spans, self.stride)
        return [width for pair in reversed(pairs) for width in pair]

    def forward(self, x: Any, /) -> Any:
        padding, conv = self.padding, _CONVOLUTIONS[self._dimensions - 1]
        if self.padding_mode != "zeros":
            x, padding = pad(x, self._widths(), self.padding_mode), (0,) * self._dimensions
        return conv(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        name, d = type(self).__name__, self._dimensions
        if padding_mode != "zeros":
            raise ValueError(f"{name}: padding_mode must be 'zeros', not {padding_mode!r}")
        padding = per_axis(name, "padding", padding, d, 0)
        self._configure((in_channels, out_channels), groups, padding, kernel_size, stride, dilation)
        self.output_padding = per_axis(name, "output_padding", output_padding, d, 0)
        self._allocate(in_channels, out_channels, bias, device, dtype)

    def forward(self, x: Any, /, output_size: Any = None) -> Any:
        """Apply the layer. `output_size`, if given, takes the place of `output_padding`."""
        extras, d = self.output_padding, self._dimensions
        if output_size is not None:
            slides = map(Slide, pb.shape(x)[-d:], self.stride, self.dilation, self.padding)
            least = [
                s.reach(k) - 2 * s.before for s, k in zip(slides, self.kernel_size, strict=True)
            ]
            extras = tuple(n - m for n, m in zip(output_size[-d:], least, strict=True))
            if not all(0 <= n < step for n, step in zip(extras, self.stride, strict=True)):
                raise ValueError(
                    f"{type(self).__name__}: output_size {tuple(output_size)} is not within a "
                    f"stride above {tuple(least)}"
                )
        settings = self.stride, self.padding, extras, self.groups, self.dilation
        return _TRANSPOSED[d - 1](x, self.weight, self.bias, *settings)


class Conv1d(_Conv):
    """`conv1d` with a trained `weight` and `bias`, for `(batch, channels, length)`.

    Both start uniform in ±1/√fan_in.

    Args:
        kernel_size: One int, or one for each axis.
        padding_mode: What `padding` adds: "zeros", "reflect", "replicate" or "circular".

    >>> nn.Conv1d(3, 8, kernel_size=5, stride=2)(pb.ones((4, 3, 21))).shape
    (4, 8, 9)
    """

    _dimensions = 1


class Conv2d(_Conv):
    """Like `Conv1d`, for `(batch, channels, height, width)`.

    >>> nn.Conv2d(3, 8, kernel_size=3, padding="same")(pb.ones((4, 3, 32, 32))).shape
    (4, 8, 32, 32)
    """

    _dimensions = 2


class Conv3d(_Conv):
    """Like `Conv1d`, for `(batch, channels, depth, height, width)`."""

    _dimensions = 3


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with a trained `weight` and `bias`. `padding_mode` must be "zeros".

    >>> nn.ConvTranspose1d(8, 3, kernel_size=4, stride=2, padding=1)(pb.ones((4, 8, 10))).shape
    (4, 3, 20)
    """

    _dimensions = 1


class ConvTranspose2d(_ConvTranspose):
    """Like `ConvTranspose1d`, for `(batch, channels, height, width)`."""

    _dimensions = 2


class ConvTranspose3d(_ConvTranspose):
    """Like `ConvTranspose1d`, for `(batch, channels, depth, height, width)`."""

    _dimensions = 3
