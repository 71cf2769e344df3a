"""The usual transforms."""

import math
from typing import Any

import pullback as pb
from pullback import special
from pullback._array.arguments import shape_of, whole_number
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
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


class _Broadcasting(Transform):
    """A function of single numbers, with parameters that broadcast with its argument.

    `vmap` and `scan` add a first axis to each parameter. The numbers of axes that they and the
    argument had are kept, so that the new axes can be lined up.
    """

    bijective = True
    _numbers = Setting[tuple[float | None, ...]](())  # these take the type of the argument
    _ndims = Setting[tuple[int, ...]](())
    _argument_ndim = Setting(0)

    def _set(self, *given: Any) -> None:
        self._numbers = tuple(float(x) if type(x) in (int, float) else None for x in given)
        self._tensors = [None if type(x) in (int, float) else self._real(x) for x in given]
        self._ndims = tuple(0 if x is None else x.ndim for x in self._tensors)
        self._argument_ndim = max(self._ndims)

    def _get(self, place: int) -> Any:
        if (x := self._tensors[place]) is None:
            return self._numbers[place]
        added, missing = x.ndim - self._ndims[place], self._argument_ndim - self._ndims[place]
        if not (added and missing):
            return x
        if added < 0:
            problem = "to map over a batch, each of its parameters needs all the batch's axes"
            raise ValueError(f"{type(self).__name__}: {problem}")
        return pb.reshape(x, (*x.shape[:added], *[1] * missing, *x.shape[added:]))

    def _for_ndim(self, ndim: int) -> Transform:
        new = self._replace()
        new._set(*map(self._get, range(len(self._tensors))))
        new._argument_ndim = max(new._argument_ndim, ndim)
        return new

    def forward_shape(self, shape: Shape) -> Shape:
        shapes = (pb.shape(self._get(place)) for place in range(len(self._tensors)))
        return broadcast_shapes(type(self).__name__, shape, *shapes)

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """`x ** exponent`, of positive numbers."""

    domain = codomain = positive

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self._set(exponent)

    @property
    def exponent(self) -> Any:
        """The power."""
        return self._get(0)

    @property
    def sign(self) -> Any:
        return pb.sign(self.exponent)

    def _call(self, x: Tensor) -> Any:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Any:
        return y ** (1 / self.exponent)

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return pb.log(pb.abs(self.exponent * pb.ones_like(x))) + (self.exponent - 1) * pb.log(x)


class AffineTransform(_Broadcasting):
    """`loc + scale * x`. Its log-determinant is summed over the last `event_dim` axes.

    >>> t = pb.distributions.AffineTransform(1.0, 2.0)
    >>> t(3.0).item(), t.inv(7.0).item()
    (7.0, 3.0)
    """

    _event_ndim = Setting(0)

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self._set(loc, scale)
        self._event_ndim = whole_number("AffineTransform", "event_dim", event_dim, 0)

    @property
    def loc(self) -> Any:
        """The shift."""
        return self._get(0)

    @property
    def scale(self) -> Any:
        """The factor."""
        return self._get(1)

    @property
    def domain(self) -> Constraint:
        return independent(real, self._event_ndim)

    @property
    def codomain(self) -> Constraint:
        return self.domain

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
    """Reshapes the last axes from `in_shape` to `out_shape`.

    >>> pb.distributions.ReshapeTransform((6,), (2, 3))(pb.ones((5, 6))).shape
    (5, 2, 3)
    """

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
