"""Families on the positive numbers whose samples are elementary functions of simpler ones."""

import math
from typing import Any, ClassVar

import pullback as pb
from pullback import random, special
from pullback._ir.sizes import Shape
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import nonnegative, positive, real
from pullback.distributions._distribution import Parametric, Rng
from pullback.distributions._math import EULER, LOG_ROOT_TAU, inside
from pullback.distributions._real import Cauchy, Normal


class PositiveFamily(Parametric):
    support = nonnegative
    has_rsample = True

    def _round(self, samples: Tensor) -> Tensor:
        return inside(super()._round(samples))


class Exponential(PositiveFamily):
    """The waiting time for an event that comes at this `rate`.

    >>> pb.distributions.Exponential(4.0).mean.item()
    0.25
    """

    arg_constraints: ClassVar = {"rate": positive}
    rate: Tensor

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return pb.reciprocal(self.rate)

    @property
    def mode(self) -> Tensor:
        return self._full(0)

    @property
    def variance(self) -> Tensor:
        return pb.square(self.mean)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return random.exponential(shape, dtype=self.rate.dtype, rng=rng) / self.rate

    def _log_prob(self, x: Tensor) -> Any:
        return pb.log(self.rate) - self.rate * x

    def _cdf(self, x: Tensor) -> Any:
        return -pb.expm1(-self.rate * x)

    def _icdf(self, q: Tensor) -> Any:
        return -pb.log1p(-q) / self.rate

    def _entropy(self) -> Any:
        return 1 - pb.log(self.rate)


class Weibull(PositiveFamily):
    """The distribution of `scale * e ** (1 / concentration)`, for a standard exponential `e`.

    >>> pb.distributions.Weibull(2.0, 1.0).mean.item()
    2.0
    """

    arg_constraints: ClassVar = {"scale": positive, "concentration": positive}
    scale: Tensor
    concentration: Tensor

    def __init__(self, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, scale=scale, concentration=concentration)

    @property
    def mean(self) -> Tensor:
        return pb.multiply(self.scale, pb.exp(pb.gammaln(1 + 1 / self.concentration)))

    @property
    def mode(self) -> Tensor:
        power = 1 / self.concentration
        return pb.where(power < 1, self.scale * (1 - power) ** power, 0)

    @property
    def variance(self) -> Tensor:
        power = 1 / pb.astype(self.concentration, pb.float64)
        ratio = pb.expm1(pb.gammaln(1 + 2 * power) - 2 * pb.gammaln(1 + power))
        return pb.astype(pb.square(self.mean) * ratio, self.scale.dtype)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        waits = random.exponential(shape, dtype=self.scale.dtype, rng=rng)
        return self.scale * waits ** (1 / self.concentration)

    def _log_prob(self, x: Tensor) -> Any:
        k, z = self.concentration, x / self.scale
        return pb.log(k / self.scale) + special.xlogy(k - 1, z) - z**k

    def _cdf(self, x: Tensor) -> Any:
        return -pb.expm1(-((x / self.scale) ** self.concentration))

    def _icdf(self, q: Tensor) -> Any:
        return self.scale * (-pb.log1p(-q)) ** (1 / self.concentration)

    def _entropy(self) -> Any:
        return EULER * (1 - 1 / self.concentration) + pb.log(self.scale / self.concentration) + 1


class LogNormal(PositiveFamily):
    """The distribution of `exp(x)`, for x from `Normal(loc, scale)`.

    >>> pb.distributions.LogNormal(0.0, 1.0).icdf(0.5).item()
    1.0
    """

    arg_constraints: ClassVar = {"loc": real, "scale": positive}
    support = positive
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, loc=loc, scale=scale)

    @property
    def _normal(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return pb.exp(self.loc + pb.square(self.scale) / 2)

    @property
    def mode(self) -> Tensor:
        return pb.exp(self.loc - pb.square(self.scale))

    @property
    def variance(self) -> Tensor:
        return pb.multiply(pb.expm1(pb.square(self.scale)), pb.square(self.mean))

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return pb.exp(self._normal._draw(shape, rng))

    def _log_prob(self, x: Tensor) -> Any:
        return pb.where(x == 0, -math.inf, self._normal._log_prob(pb.log(x)) - pb.log(x))

    def _cdf(self, x: Tensor) -> Any:
        return self._normal._cdf(pb.log(x))

    def _icdf(self, q: Tensor) -> Any:
        return pb.exp(self._normal._icdf(q))

    def _entropy(self) -> Any:
        return self._normal._entropy() + self.loc


class _Folded(PositiveFamily):
    """The absolute value of a symmetric distribution about 0."""

    arg_constraints: ClassVar = {"scale": positive}
    _family: type[Normal | Cauchy]
    scale: Tensor

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, scale=scale)

    @property
    def _unfolded(self) -> Normal | Cauchy:
        return self._family(0.0, self.scale, validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self._full(0)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return pb.abs(self._unfolded._draw(shape, rng))

    def _log_prob(self, x: Tensor) -> Any:
        return self._unfolded._log_prob(x) + math.log(2)

    def _entropy(self) -> Any:
        return self._unfolded._entropy() - math.log(2)


class HalfNormal(_Folded):
    """The distribution of `abs(x)`, for x from `Normal(0, scale)`.

    >>> round(pb.distributions.HalfNormal(1.0).cdf(1.96).item(), 3)
    0.95
    """

    _family = Normal

    @property
    def mean(self) -> Tensor:
        return pb.multiply(self.scale, 2 * math.exp(-LOG_ROOT_TAU))

    @property
    def variance(self) -> Tensor:
        return pb.multiply(pb.square(self.scale), 1 - 2 / math.pi)

    def _cdf(self, x: Tensor) -> Any:
        return pb.erf(x / self.scale * math.sqrt(0.5))

    def _icdf(self, q: Tensor) -> Any:
        return self.scale * math.sqrt(2) * pb.erfinv(q)


class HalfCauchy(_Folded):
    """The distribution of `abs(x)`, for x from `Cauchy(0, scale)`.

    >>> pb.distributions.HalfCauchy(5.0).cdf(5.0).item()
    0.5
    """

    _family = Cauchy

    @property
    def mean(self) -> Tensor:
        return self._full(math.inf)

    @property
    def variance(self) -> Tensor:
        return self._full(math.inf)

    def _cdf(self, x: Tensor) -> Any:
        return pb.atan(x / self.scale) * (2 / math.pi)

    def _icdf(self, q: Tensor) -> Any:
        tail = 1 / pb.tan(math.pi / 2 * (1 - q))
        return self.scale * pb.where(q < 0.5, pb.tan(math.pi / 2 * q), tail)
