"""The usual transforms."""

import math
from typing import Any

import pullback as pb
from pullback import special
from pullback._array.arguments import shape_of, whole_number
from pullback._ir.sizes import Shape, broadcast_shapes
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import (
    Constraint,
    independent,
    interval,
    lower_cholesky,
    positive,
    positive_definite,
    real,
    real_vector,
    simplex,
    unit_interval,
)
from pullback.distributions._math import inside, sum_last
from pullback.distributions._transform import Transform
from pullback.distributions._trees import Setting, as_reals


def _number_or_tensor(operation: str, x: Any) -> Any:
    """A Python number stays one, so that it takes the type of the argument at full precision."""
    return float(x) if type(x) in (int, float) else as_reals(operation, x)[0]


class _Rising(Transform):
    bijective = True
    domain = real
    sign = 1


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = positive

    def _call(self, x: Tensor) -> Any:
        return pb.exp(x)

    def _inverse(self, y: Tensor) -> Any:
        return pb.log(y)

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return x


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = positive

    def _call(self, x: Tensor) -> Any:
        return pb.logaddexp(x, 0)

    def _inverse(self, y: Tensor) -> Any:
        return y + pb.log(-pb.expm1(-y))

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return special.log_expit(x)


class SigmoidTransform(_Rising):
    """`1 / (1 + exp(-x))`, which is never rounded to 0 or 1."""

    codomain = unit_interval

    def _call(self, x: Tensor) -> Any:
        return inside(special.expit(x), unit=True)

    def _inverse(self, y: Tensor) -> Any:
        return special.logit(y)

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return special.log_expit(x) + special.log_expit(-x)


class TanhTransform(_Rising):
    """`tanh(x)`, which is never rounded to -1 or 1."""

    codomain = interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Any:
        edge = 1 - float(pb.finfo(x.dtype).eps) / 2
        return pb.clip(pb.tanh(x), -edge, edge)

    def _inverse(self, y: Tensor) -> Any:
        return pb.atanh(y)

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return 2 * (math.log(2) - pb.logaddexp(x, -x))


class PowerTransform(Transform):
    """`x ** exponent`, of positive numbers."""

    bijective = True
    domain = codomain = positive

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = _number_or_tensor("PowerTransform", exponent)

    @property
    def sign(self) -> Any:
        return pb.sign(self.exponent)

    def _call(self, x: Tensor) -> Any:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Any:
        return y ** (1 / self.exponent)

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return pb.log(pb.abs(self.exponent * pb.ones_like(x))) + (self.exponent - 1) * pb.log(x)

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes("PowerTransform", shape, pb.shape(self.exponent))

    inverse_shape = forward_shape


class AffineTransform(Transform):
    """`loc + scale * x`. Its log-determinant is summed over the last `event_dim` axes."""

    bijective = True
    _event_ndim = Setting(0)

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = (_number_or_tensor("AffineTransform", x) for x in (loc, scale))
        self._event_ndim = whole_number("AffineTransform", "event_dim", event_dim, 0)

    @property
    def domain(self) -> Constraint:
        return independent(real, self._event_ndim)

    codomain = domain

    @property
    def sign(self) -> Any:
        return pb.sign(self.scale)

    def _call(self, x: Tensor) -> Any:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Any:
        return (y - self.loc) / self.scale

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        logs = pb.log(pb.abs(as_reals("AffineTransform", self.scale, y)[0]))
        return sum_last(pb.broadcast_to(logs, self.forward_shape(x.shape)), self._event_ndim)

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes("AffineTransform", shape, pb.shape(self.loc), pb.shape(self.scale))

    inverse_shape = forward_shape


class SoftmaxTransform(Transform):
    """The softmax of the last axis. It is no bijection, so it suits optimisation and not MCMC."""

    domain = real_vector
    codomain = simplex

    def _call(self, x: Tensor) -> Any:
        return special.softmax(x, axis=-1)

    def _inverse(self, y: Tensor) -> Any:
        return pb.log(y)


class StickBreakingTransform(Transform):
    """From n real numbers to n + 1 positive ones that sum to 1. Zeros give equal parts.

    >>> pb.distributions.StickBreakingTransform()(pb.zeros(1)).tolist()
    [0.5, 0.5]
    """

    bijective = True
    domain = real_vector
    codomain = simplex

    @staticmethod
    def _offsets(x: Tensor) -> Tensor:
        return pb.log(pb.astype(x.shape[-1] - pb.arange(x.shape[-1]), x.dtype))

    def _log_parts(self, x: Tensor) -> Any:
        logits = x - self._offsets(x)  # of the share that each part takes of the rest
        rest = pb.cumulative_sum(special.log_expit(-logits), axis=-1, include_initial=True)
        return pb.concat([rest[..., :-1] + special.log_expit(logits), rest[..., -1:]], axis=-1)

    def _call(self, x: Tensor) -> Any:
        return inside(pb.exp(self._log_parts(x)))

    def _inverse(self, y: Tensor) -> Any:
        rest = pb.cumulative_sum(y[..., :0:-1], axis=-1)[..., ::-1]
        return pb.log(y[..., :-1]) - pb.log(rest) + self._offsets(rest)

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return pb.sum(self._log_parts(x), axis=-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)


class LowerCholeskyTransform(Transform):
    """The lower triangle of a matrix, with `exp` of its diagonal. It is no bijection."""

    domain = independent(real, 2)
    codomain = lower_cholesky

    def _call(self, x: Tensor) -> Any:
        return pb.where(pb.eye(x.shape[-1], dtype=pb.bool), pb.exp(x), pb.tril(x))

    def _inverse(self, y: Tensor) -> Any:
        return pb.where(pb.eye(y.shape[-1], dtype=pb.bool), pb.log(y), pb.tril(y))


class PositiveDefiniteTransform(LowerCholeskyTransform):
    """`l @ l.mT`, for the `l` that `LowerCholeskyTransform` gives. It is no bijection."""

    codomain = positive_definite

    def _call(self, x: Tensor) -> Any:
        lower = super()._call(x)
        return lower @ lower.mT

    def _inverse(self, y: Tensor) -> Any:
        return super()._inverse(pb.linalg.cholesky(y))


class ReshapeTransform(Transform):
    """Reshapes the last axes from `in_shape` to `out_shape`."""

    bijective = True
    in_shape = Setting[Shape](())
    out_shape = Setting[Shape](())

    def __init__(self, in_shape: Any, out_shape: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        old, new = (shape_of("ReshapeTransform", shape) for shape in (in_shape, out_shape))
        if math.prod(old) != math.prod(new):
            raise ValueError(f"ReshapeTransform: the shapes {old} and {new} differ in size")
        self.in_shape, self.out_shape = old, new

    @property
    def domain(self) -> Constraint:
        return independent(real, len(self.in_shape))

    @property
    def codomain(self) -> Constraint:
        return independent(real, len(self.out_shape))

    def _call(self, x: Tensor) -> Any:
        return pb.reshape(x, self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Any:
        return pb.reshape(y, self.inverse_shape(y.shape))

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return pb.zeros(_without_end(x.shape, self.in_shape), dtype=x.dtype)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*_without_end(shape, self.in_shape), *self.out_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*_without_end(shape, self.out_shape), *self.in_shape)


def _without_end(shape: Shape, end: Shape) -> Shape:
    start = shape[: max(len(shape) - len(end), 0)]
    if (*start, *end) != tuple(shape):
        raise ValueError(f"ReshapeTransform: the shape {shape} does not end in {end}")
    return start
