"""Activations, with PyTorch's slopes at their kinks, and their limits at the infinities."""

from typing import Any

import pullback as pb
from pullback._array.arguments import axis_of, check_choice, check_kind
from pullback._ir.node import constant
from pullback._primitives import elementary, gated
from pullback._primitives import softmax as softmaxes
from pullback._primitives.arithmetic import less_equal, where
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn import init
from pullback.nn._module import Module
from pullback.nn._operands import deliver, floats, multiply_no_nan, parameter, precise_floats
from pullback.nn._wrapper import Wrapper


def relu(x: Any, /, inplace: bool = False) -> Tensor:
    """`x` where it is positive or NaN, and otherwise 0. The slope at 0 is 0.

    >>> nn.relu(pb.asarray([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    y = check_kind("relu", node_of(x), "iuf")
    zero = constant(0, y.dtype)
    return deliver("relu", x, wrap(where(less_equal(y, zero), zero, y)), inplace)


def _leaky(x: Tensor, slope: Any) -> Tensor:
    return pb.where(x <= 0, multiply_no_nan(slope, x), x)


def leaky_relu(x: Any, /, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and otherwise `negative_slope * x`.

    >>> nn.leaky_relu(pb.asarray([-2.0, 2.0]), 0.25).tolist()
    [-0.5, 2.0]
    """
    (y,), dtype = floats("leaky_relu", x)
    return deliver("leaky_relu", x, pb.astype(_leaky(y, negative_slope), dtype), inplace)


def prelu(x: Any, /, weight: Any) -> Tensor:
    """`leaky_relu` with a tensor of slopes: one for all, or one for each channel (axis 1)."""
    (x, weight), dtype = floats("prelu", x, weight)
    if weight.shape in ((), (1,)):
        slopes = pb.reshape(weight, ())
    elif weight.shape == x.shape[1:2]:
        slopes = pb.reshape(weight, (-1, *[1] * (x.ndim - 2)))
    else:
        raise ValueError(f"prelu: the slopes {weight.shape} do not fit axis 1 of {x.shape}")
    return pb.astype(_leaky(x, slopes), dtype)


def threshold(x: Any, /, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`value` where `x` is at most `threshold`, and otherwise `x`."""
    y = pb.asarray(x)
    return deliver("threshold", x, pb.where(y <= threshold, value, y), inplace)


def hardtanh(
    x: Any, /, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` clipped to a range. The slope at its ends is 0."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val={min_val} is above max_val={max_val}")
    y = pb.asarray(x)
    y = pb.where(y <= min_val, min_val, pb.where(y >= max_val, max_val, y))
    return deliver("hardtanh", x, y, inplace)


def relu6(x: Any, /, inplace: bool = False) -> Tensor:
    """`x` clipped to the range from 0 to 6."""
    return deliver("relu6", x, hardtanh(x, 0, 6), inplace)


def hardsigmoid(x: Any, /, inplace: bool = False) -> Tensor:
    """`x / 6 + 1 / 2`, clipped to the range from 0 to 1."""
    (y,), dtype = floats("hardsigmoid", x)
    y = (hardtanh(y, -3, 3) + 3) / 6
    return deliver("hardsigmoid", x, pb.astype(y, dtype), inplace)


def hardswish(x: Any, /, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    (y,), dtype = floats("hardswish", x)
    y = pb.where(pb.abs(y) >= 3, relu(y), y * ((y + 3) / 6))
    return deliver("hardswish", x, pb.astype(y, dtype), inplace)


def hardshrink(x: Any, /, lambd: float = 0.5) -> Tensor:
    """0 where `x` lies within ±`lambd`, and otherwise `x`."""
    return pb.where(pb.abs(x) <= lambd, 0, x)


def softshrink(x: Any, /, lambd: float = 0.5) -> Tensor:
    """`x` moved towards 0 by `lambd`, but not past it."""
    if lambd < 0:
        raise ValueError(f"softshrink: lambd cannot be negative: {lambd}")
    (x,), dtype = floats("softshrink", x)
    return pb.astype(pb.where(pb.abs(x) <= lambd, 0, x - pb.sign(x) * lambd), dtype)


def elu(x: Any, /, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and otherwise `alpha * expm1(x)`."""
    (y,), dtype = floats("elu", x)
    y = pb.where(y > 0, y, pb.expm1(y) * alpha)
    return deliver("elu", x, pb.astype(y, dtype), inplace)


def celu(x: Any, /, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and otherwise `alpha * expm1(x / alpha)`."""
    if alpha == 0:
        raise ValueError("celu: alpha cannot be 0")
    (y,), dtype = floats("celu", x)
    y = pb.where(y > 0, y, pb.expm1(y / alpha) * alpha)
    return deliver("celu", x, pb.astype(y, dtype), inplace)


def selu(x: Any, /, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps the mean 0 and the variance 1 of normal inputs."""
    (y,), dtype = floats("selu", x)
    y = elu(y, 1.6732632423543772) * 1.0507009873554805
    return deliver("selu", x, pb.astype(y, dtype), inplace)


def sigmoid(x: Any, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    (x,), dtype = floats("sigmoid", x)
    return pb.astype(wrap(elementary.logistic(read(x))), dtype)


def tanh(x: Any, /) -> Tensor:
    """The same as `pb.tanh`."""
    return pb.tanh(x)


def silu(x: Any, /, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`, which is also called swish."""
    (y,), dtype = floats("silu", x)
    y = wrap(gated.silu.of(read(y)))
    return deliver("silu", x, pb.astype(y, dtype), inplace)


def logsigmoid(x: Any, /) -> Tensor:
    """The logarithm of `sigmoid`, which stays finite where that underflows."""
    (x,), dtype = floats("logsigmoid", x)
    return pb.astype(-pb.logaddexp(-x, 0), dtype)


def softplus(x: Any, /, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    (x,), dtype = floats("softplus", x)
    return pb.astype(pb.where(x * beta > threshold, x, pb.logaddexp(x * beta, 0) / beta), dtype)


def mish(x: Any, /, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    (y,), dtype = floats("mish", x)
    y = pb.where(pb.abs(y) > gated.SATURATED, relu(y), y * pb.tanh(pb.logaddexp(y, 0)))
    return deliver("mish", x, pb.astype(y, dtype), inplace)


def softsign(x: Any, /) -> Tensor:
    """`x / (1 + abs(x))`."""
    (x,), dtype = floats("softsign", x)
    size = pb.abs(x)
    # In the tails, the slope of the plain quotient would cancel.
    return pb.astype(pb.where(size > 1, pb.sign(x) * (1 - 1 / (1 + size)), x / (1 + size)), dtype)


def tanhshrink(x: Any, /) -> Tensor:
    """`x - tanh(x)`."""
    (x,), dtype = floats("tanhshrink", x)
    return pb.astype(x - pb.tanh(x), dtype)


def glu(x: Any, /, axis: int = -1, **foreign: Unexpected) -> Tensor:
    """The first half of `x` along an axis, times the `sigmoid` of the second.

    >>> nn.glu(pb.asarray([2.0, 6.0, 0.0, 0.0])).tolist()
    [1.0, 3.0]
    """
    if foreign:
        refuse_keywords(glu, foreign)
    (x,), dtype = floats("glu", x)
    if x.shape[axis_of("glu", axis, x.shape)] % 2:
        raise ValueError(f"glu: axis {axis} of {x.shape} cannot be halved")
    values, gates = pb.split(x, 2, axis)
    return pb.astype(values * sigmoid(gates), dtype)


def gelu(x: Any, /, approximate: str = "none") -> Tensor:
    """`x` times the standard normal distribution function of `x`.

    Args:
        approximate: "none" is exact, and "tanh" is the usual approximation.

    >>> pb.testing.assert_close(nn.gelu(pb.asarray([-1.0, 1.0])), [-0.158655, 0.841345])
    """
    check_choice("gelu", "approximate", approximate, "none", "tanh")
    (x,), dtype = floats("gelu", x)
    form = gated.gelu if approximate == "none" else gated.tanh_gelu
    return pb.astype(wrap(form.of(read(x))), dtype)


def softmax(x: Any, /, axis: int = -1, **foreign: Unexpected) -> Tensor:
    """The exponentials of `x`, scaled to add up to 1 along an axis.

    Logits of infinity share everything equally. A row that is minus infinity throughout gives NaN.

    >>> nn.softmax(pb.asarray([1000.0, 1000.0])).tolist()
    [0.5, 0.5]
    """
    if foreign:
        refuse_keywords(softmax, foreign)
    (x,), dtype = precise_floats("softmax", x)
    return pb.astype(wrap(softmaxes.softmax(read(x), [axis_of("softmax", axis, x.shape)])), dtype)


def log_softmax(x: Any, /, axis: int = -1, **foreign: Unexpected) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows.

    >>> nn.log_softmax(pb.asarray([0.0, 1000.0])).tolist()
    [-1000.0, 0.0]
    """
    if foreign:
        refuse_keywords(log_softmax, foreign)
    (x,), dtype = precise_floats("log_softmax", x)
    axis = axis_of("log_softmax", axis, x.shape)
    return pb.astype(wrap(softmaxes.log_softmax(read(x), [axis])), dtype)


def softmin(x: Any, /, axis: int = -1, **foreign: Unexpected) -> Tensor:
    """`softmax(-x)`."""
    if foreign:
        refuse_keywords(softmin, foreign)
    (x,), dtype = precise_floats("softmin", x)
    return pb.astype(softmax(-x, axis), dtype)


class PReLU(Module):
    """`prelu` with trained slopes, which start at `init`.

    `num_parameters` is 1, or the number of channels.

    >>> nn.PReLU()(pb.asarray([-4.0, 4.0])).tolist()
    [-1.0, 4.0]
    """

    _shown_settings = ("num_parameters",)

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = parameter(self, num_parameters, device, dtype, init)

    def reset_parameters(self) -> None:
        """Set the slopes to `init`."""
        init.constant_(self.weight, self.init)

    def forward(self, x: Any, /) -> Tensor:
        return prelu(x, self.weight)


# fmt: off
class CELU(Wrapper, of=celu): ...
class ELU(Wrapper, of=elu): ...
class GELU(Wrapper, of=gelu): ...
class GLU(Wrapper, of=glu): ...
class Hardshrink(Wrapper, of=hardshrink): ...
class Hardsigmoid(Wrapper, of=hardsigmoid): ...
class Hardswish(Wrapper, of=hardswish): ...
class Hardtanh(Wrapper, of=hardtanh): ...
class LeakyReLU(Wrapper, of=leaky_relu): ...
class LogSigmoid(Wrapper, of=logsigmoid): ...
class LogSoftmax(Wrapper, of=log_softmax): ...
class Mish(Wrapper, of=mish): ...
class ReLU(Wrapper, of=relu): ...
class ReLU6(Wrapper, of=relu6): ...
class SELU(Wrapper, of=selu): ...
class SiLU(Wrapper, of=silu): ...
class Sigmoid(Wrapper, of=sigmoid): ...
class Softmax(Wrapper, of=softmax): ...
class Softmin(Wrapper, of=softmin): ...
class Softplus(Wrapper, of=softplus): ...
class Softshrink(Wrapper, of=softshrink): ...
class Softsign(Wrapper, of=softsign): ...
class Tanh(Wrapper, of=tanh): ...
class Tanhshrink(Wrapper, of=tanhshrink): ...
class Threshold(Wrapper, of=threshold): ...
