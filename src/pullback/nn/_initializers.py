"""The functions of `nn.init`."""

import math
from typing import Any

import pullback as pb
from pullback import random
from pullback._array.arguments import check_choice
from pullback._support.dtypes import KIND, accumulator_type, real_of
from pullback._tensor.tensor import Tensor

_Rng = random.Generator | None
_LINEAR = ["linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))]
_GAINS = dict.fromkeys([*_LINEAR, "sigmoid"], 1.0) | {"tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights' deviation that suits an activation. `param` is a leaky slope.

    `nonlinearity` is "linear", "sigmoid", "tanh", "relu", "leaky_relu", "selu", or the name of a
    convolution, such as "conv2d".

    >>> nn.init.calculate_gain("selu")
    0.75
    """
    check_choice("calculate_gain", "nonlinearity", nonlinearity, *_GAINS, "leaky_relu")
    slope = 0.01 if param is None else param
    return _GAINS.get(nonlinearity, math.sqrt(2 / (1 + slope**2)))


def _shape(operation: str, tensor: Any, least: int = 0) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation}: can only fill a tensor, not {type(tensor).__name__}")
    if tensor.ndim < least:
        raise ValueError(f"{operation}: needs {least} axes or more, not the shape {tensor.shape}")
    return tensor.shape


def _fill(tensor: Tensor, values: Any) -> Tensor:
    with pb.no_grad():
        tensor[...] = values
    return tensor


def constant_(tensor: Tensor, val: Any) -> Tensor:
    """Fill with one value."""
    _shape("constant_", tensor)
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with ones on its diagonal and zeros elsewhere."""
    if len(shape := _shape("eye_", tensor)) != 2:
        raise ValueError(f"eye_: needs a matrix, not the shape {shape}")
    return _fill(tensor, pb.eye(*shape))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: _Rng = None) -> Tensor:
    """Fill with uniform samples from `a` to `b`; each part of a complex number is one."""
    shape, dtype = _shape("uniform_", tensor), real_of(tensor.dtype)
    values = random.uniform(shape, low=a, high=b, dtype=dtype, rng=generator)
    if KIND[tensor.dtype] == "c":
        values = values + 1j * random.uniform(shape, low=a, high=b, dtype=dtype, rng=generator)
    return _fill(tensor, values)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: _Rng = None) -> Tensor:
    """Fill with normal samples.

    >>> layer = nn.Linear(300, 200)
    >>> round(pb.std(nn.init.normal_(layer.weight, std=0.02)).item(), 3)
    0.02
    """
    shape = _shape("normal_", tensor)
    if std < 0:
        raise ValueError(f"normal_: std cannot be negative: {std}")
    draws = random.normal(shape, dtype=accumulator_type(tensor.dtype), rng=generator)
    return _fill(tensor, draws * float(std) + float(mean))


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: _Rng = None,
) -> Tensor:
    """Fill with normal samples that lie from `a` to `b`, which are values and not deviations."""
    shape = _shape("trunc_normal_", tensor)
    if std <= 0:
        raise ValueError(f"trunc_normal_: std must be positive, not {std}")
    low, high = (a - mean) / std, (b - mean) / std
    draws = random.truncated_normal(
        shape, low=low, high=high, dtype=accumulator_type(tensor.dtype), rng=generator
    )
    return _fill(tensor, pb.clip(draws * float(std) + float(mean), float(a), float(b)))


def _deviation(operation: str, tensor: Tensor, gain: float, mode: str | None = None) -> float:
    """`gain / √fan`, where no mode stands for the mean of the two fans."""
    outputs, inputs, *window = _shape(operation, tensor, 2)
    fans = {"fan_in": inputs, "fan_out": outputs}
    if mode is not None:
        check_choice(operation, "mode", mode, *fans)
    fan = (fans[mode] if mode else (inputs + outputs) / 2) * math.prod(window)
    return gain / math.sqrt(fan) if fan else 0.0


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: _Rng = None) -> Tensor:
    """Fill with uniform samples of variance `2 gain² / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _deviation("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: _Rng = None) -> Tensor:
    """Fill with normal samples of variance `2 gain² / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _deviation("xavier_normal_", tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: _Rng = None,
) -> Tensor:
    """Fill with uniform samples of variance `calculate_gain(nonlinearity, a)² / fan`.

    Args:
        a: The negative slope, for "leaky_relu".
        mode: Which fan: "fan_in" keeps the variance of the forward pass, and "fan_out" that of the
            backward pass.
    """
    gain = calculate_gain(nonlinearity, a)
    bound = math.sqrt(3) * _deviation("kaiming_uniform_", tensor, gain, mode)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: _Rng = None,
) -> Tensor:
    """Like `kaiming_uniform_`, with normal samples."""
    gain = calculate_gain(nonlinearity, a)
    return normal_(tensor, 0.0, _deviation("kaiming_normal_", tensor, gain, mode), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: _Rng = None) -> Tensor:
    """Fill with `gain` times a random orthogonal matrix, with all axes but the first as one.

    >>> w = nn.init.orthogonal_(pb.empty((2, 5)))
    >>> pb.testing.assert_close(w @ w.T, pb.eye(2))
    """
    rows, *rest = shape = _shape("orthogonal_", tensor, 2)
    short, long = sorted((rows, math.prod(rest)))
    q, r = pb.linalg.qr(
        random.normal((long, short), dtype=accumulator_type(tensor.dtype), rng=generator)
    )
    q = q * (pb.sign(pb.diagonal(r)) * float(gain))  # LAPACK's choice of signs is not uniform
    # It is computed here, on the CPU, since a GPU may lack QR.
    return _fill(tensor, pb.realize(pb.reshape(q if rows == long else q.T, shape)))
