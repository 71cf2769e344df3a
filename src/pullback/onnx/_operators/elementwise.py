"""Arithmetic, logic and activations."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import pullback as pb
from pullback import nn
from pullback._support.dtypes import KIND, accumulator_type
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import agreeing
from pullback.onnx._registry import Fixed, Flag, lowers
from pullback.onnx._values import frozen


def wide(x: Tensor) -> Tensor:
    """Half types as float32, for a formula of several steps."""
    return pb.astype(x, accumulator_type(x.dtype), copy=False)


def _unary(f: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor) -> Tensor:
        return pb.astype(f(x), x.dtype, copy=False)

    return lowering


def _chained(f: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def lowering(*xs: Tensor) -> Tensor:
        return reduce(f, agreeing(*xs))

    return lowering


def _truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    if KIND[a.dtype] == "f":
        return pb.copysign(pb.abs(a) % pb.abs(b), a)
    rest = a % b
    return pb.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return (a - _truncated_remainder(a, b)) // b if KIND[a.dtype] in "iu" else a / b


# fmt: off
_UNARY: dict[str, Any] = {
    "Abs": pb.abs, "Acos": pb.acos, "Acosh": pb.acosh, "Asin": pb.asin, "Asinh": pb.asinh,
    "Atan": pb.atan, "Atanh": pb.atanh, "BitwiseNot": pb.bitwise_invert, "Ceil": pb.ceil,
    "Cos": pb.cos, "Cosh": pb.cosh, "Erf": pb.erf, "Exp": pb.exp, "Expm1": pb.expm1,
    "Floor": pb.floor, "HardSwish": nn.hardswish, "Log": pb.log, "Log1p": pb.log1p, "Mish": nn.mish,
    "Neg": pb.negative, "Not": pb.logical_not, "Reciprocal": pb.reciprocal, "Relu": nn.relu,
    "Round": pb.round, "Sigmoid": nn.sigmoid, "Sign": pb.sign, "Sin": pb.sin, "Sinh": pb.sinh,
    "Softplus": lambda x: pb.logaddexp(x, 0), "Softsign": nn.softsign, "Sqrt": pb.sqrt,
    "Tan": pb.tan, "Tanh": pb.tanh,
}
_CHAINED: dict[str, Any] = {
    "Add": pb.add, "And": pb.logical_and, "BitwiseAnd": pb.bitwise_and, "BitwiseOr": pb.bitwise_or,
    "BitwiseXor": pb.bitwise_xor, "Div": _divide, "Equal": pb.equal, "Greater": pb.greater,
    "GreaterOrEqual": pb.greater_equal, "Less": pb.less, "LessOrEqual": pb.less_equal,
    "Max": pb.maximum, "Min": pb.minimum, "Mul": pb.multiply, "Or": pb.logical_or,
    "Sub": pb.subtract, "Sum": pb.add, "Xor": pb.logical_xor,
}
# fmt: on
for _name, _f in _UNARY.items():
    lowers(_name)(_unary(_f))
for _name, _f in _CHAINED.items():
    lowers(_name)(_chained(_f))


@lowers("Mean")
def mean(*xs: Tensor) -> Tensor:
    return pb.astype(reduce(pb.add, map(wide, agreeing(*xs))) / len(xs), xs[0].dtype)


@lowers("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: Flag) -> Tensor:
    return (_truncated_remainder if fmod else pb.remainder)(*agreeing(a, b))


@lowers("Pow")
def power(x: Tensor, exponent: Fixed) -> Tensor:
    if exponent.ndim == 0 and not isinstance(known := frozen(exponent), Tensor) and known in (2, 3):
        return reduce(pb.multiply, [x] * int(known))
    x, exponent = agreeing(x, exponent)
    if KIND[x.dtype] in "iu" and KIND[exponent.dtype] in "iu":
        # With a negative exponent, the result is 0 unless the base is 1 or -1.
        result = x ** pb.astype(pb.abs(exponent), x.dtype)
        return pb.where((exponent < 0) & (pb.abs(x) != 1), 0, result)
    base = pb.astype(x, pb.float64) if KIND[x.dtype] in "iu" else x
    return pb.astype(base**exponent, x.dtype)


@lowers("BitShift")
def bit_shift(x: Tensor, by: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    x, by = agreeing(x, by)
    is_inside = (by >= 0) & (by < 8 * x.dtype.itemsize)
    if direction == "LEFT":
        return pb.where(is_inside, x << by, 0)
    return pb.where(is_inside, x >> by, -pb.astype(x < 0, x.dtype))


@lowers("Where")
def where(test: Tensor, a: Tensor, b: Tensor) -> Tensor:
    test, a, b = agreeing(test, a, b)
    return pb.where(test, a, b)


@lowers("Clip")
def clip(x: Tensor, min: Fixed | None = None, max: Fixed | None = None) -> Tensor:
    if KIND[x.dtype] == "f":  # a bound that is left out is the type's last finite number
        largest = pb.asarray(pb.finfo(x.dtype).max, x.dtype)
        min, max = -largest if min is None else min, largest if max is None else max
    # The whole gradient passes at a bound, as in PyTorch; and if the bounds cross, `max` wins.
    if min is not None:
        x = pb.where(x < min, pb.astype(min, x.dtype), x)
    return x if max is None else pb.where(x > max, pb.astype(max, x.dtype), x)


@lowers("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return pb.isnan(x)


@lowers("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return pb.isinf(x) & pb.where(x < 0, bool(detect_negative), bool(detect_positive))


@lowers("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return nn.gelu(x, approximate)


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return nn.leaky_relu(x, alpha)


@lowers("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return pb.where(x > 0, x, x * slope)


@lowers("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return nn.elu(x, alpha)


@lowers("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return nn.celu(x, alpha)


@lowers("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return pb.astype(gamma * nn.elu(wide(x), alpha), x.dtype)


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return pb.astype(nn.hardtanh(alpha * wide(x) + beta, 0, 1), x.dtype)


@lowers("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return pb.where(x > alpha, x, 0)


@lowers("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return pb.astype(pb.where(x < -lambd, x + bias, pb.where(x > lambd, x - bias, 0)), x.dtype)
