"""Families with a location and a scale, and the uniform distribution."""

import math
from typing import Any, ClassVar

import pullback as pb
from pullback import random, special
from pullback._ir.sizes import Shape
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import Constraint, Interval, interval, positive, real
from pullback.distributions._distribution import Parametric, Rng
from pullback.distributions._math import EULER, LOG_ROOT_TAU
from pullback.random._continuous import inside_unit
from pullback.random._gamma import student_ts
from pullback.random._generator import fresh_bits

_FINITE = Interval(-math.inf, math.inf, "()")


class _LocationScale(Parametric):
    """`loc + scale * z`. A subclass gives the formulas for z."""

    arg_constraints: ClassVar = {"loc": real, "scale": positive}
    support = real
    has_rsample = True
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return self.loc + self.scale * self._standard_draw(shape, rng)

    def _log_prob(self, x: Tensor) -> Any:
        return self._standard_log_prob((x - self.loc) / self.scale) - pb.log(self.scale)

    def _cdf(self, x: Tensor) -> Any:
        return self._standard_cdf((x - self.loc) / self.scale)

    def _icdf(self, q: Tensor) -> Any:
        return self.loc + self.scale * self._standard_icdf(q)

    def _entropy(self) -> Any:
        return self._standard_entropy() + pb.log(self.scale)

    def _standard_draw(self, shape: Shape, rng: Rng) -> Any:
        # By symmetry: both tails come from small quantiles, which floats resolve finely.
        bits = fresh_bits(shape, rng)
        z = self._standard_icdf(inside_unit(bits, self.loc.dtype) / 2)
        return pb.where(bits & 1 == 0, z, -z)

    def _standard_log_prob(self, z: Tensor) -> Any:
        self._lacks("log_prob")

    def _standard_cdf(self, z: Tensor) -> Any:
        self._lacks("cdf")

    def _standard_icdf(self, q: Tensor) -> Any:
        self._lacks("icdf")

    def _standard_entropy(self) -> Any:
        self._lacks("entropy")


class Normal(_LocationScale):
    """The normal distribution with the mean `loc` and the standard deviation `scale`.

    >>> pb.distributions.Normal(1.0, 2.0).cdf(1.0).item()
    0.5
    """

    @property
    def variance(self) -> Tensor:
        return pb.square(self.scale)

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _standard_draw(self, shape: Shape, rng: Rng) -> Any:
        return random.normal(shape, dtype=self.loc.dtype, rng=rng)

    def _standard_log_prob(self, z: Tensor) -> Any:
        return -0.5 * z * z - LOG_ROOT_TAU

    def _standard_cdf(self, z: Tensor) -> Any:
        return special.ndtr(z)

    def _standard_icdf(self, q: Tensor) -> Any:
        return special.ndtri(q)

    def _standard_entropy(self) -> Any:
        return 0.5 + LOG_ROOT_TAU


class Laplace(_LocationScale):
    """The distribution whose density falls as `exp(-abs(x - loc) / scale)`.

    >>> pb.distributions.Laplace(0.0, 3.0).variance.item()
    18.0
    """

    @property
    def variance(self) -> Tensor:
        return pb.multiply(2, pb.square(self.scale))

    def _standard_log_prob(self, z: Tensor) -> Any:
        return -pb.abs(z) - math.log(2)

    def _standard_cdf(self, z: Tensor) -> Any:
        return pb.where(z < 0, pb.exp(z) / 2, 1 - pb.exp(-z) / 2)

    def _standard_icdf(self, q: Tensor) -> Any:
        return pb.where(q < 0.5, pb.log(2 * q), -pb.log(2 * (1 - q)))

    def _standard_entropy(self) -> Any:
        return 1 + math.log(2)


def log1p_square(z: Tensor) -> Tensor:
    """`log(1 + z * z)`, also where the square overflows."""
    return pb.where(pb.abs(z) > 1e10, 2 * pb.log(pb.abs(z)), pb.log1p(z * z))


class Cauchy(_LocationScale):
    """The Cauchy distribution, with the median `loc` and quartiles `scale` from it.

    >>> pb.distributions.Cauchy(0.0, 2.0).cdf(2.0).item()
    0.75
    """

    @property
    def mean(self) -> Tensor:
        return self._full(math.nan)

    @property
    def variance(self) -> Tensor:
        return self._full(math.inf)

    def _standard_log_prob(self, z: Tensor) -> Any:
        return -log1p_square(z) - math.log(math.pi)

    def _standard_cdf(self, z: Tensor) -> Any:
        return pb.atan2(1, -z) / math.pi

    def _standard_icdf(self, q: Tensor) -> Any:
        tail = pb.where(q < 0.5, -1, 1) / pb.tan(math.pi * pb.minimum(q, 1 - q))
        return pb.where(pb.abs(q - 0.5) < 0.25, pb.tan(math.pi * (q - 0.5)), tail)

    def _standard_entropy(self) -> Any:
        return math.log(4 * math.pi)


class Gumbel(_LocationScale):
    """The distribution of maxima, with the mode `loc`.

    >>> round(pb.distributions.Gumbel(0.0, 1.0).mean.item(), 4)
    0.5772
    """

    @property
    def mean(self) -> Tensor:
        return pb.add(self.loc, EULER * self.scale)

    @property
    def variance(self) -> Tensor:
        return pb.square(math.pi / math.sqrt(6) * self.scale)

    def _standard_draw(self, shape: Shape, rng: Rng) -> Any:
        return random.gumbel(shape, dtype=self.loc.dtype, rng=rng)

    def _standard_log_prob(self, z: Tensor) -> Any:
        return pb.where(z == -math.inf, z, -z - pb.exp(-z))

    def _standard_cdf(self, z: Tensor) -> Any:
        return pb.exp(-pb.exp(-z))

    def _standard_icdf(self, q: Tensor) -> Any:
        return -pb.log(-pb.log(q))

    def _standard_entropy(self) -> Any:
        return 1 + EULER


class StudentT(_LocationScale):
    """Student's t with `df` degrees of freedom, scaled and then shifted.

    >>> pb.distributions.StudentT(4.0).variance.item()
    2.0
    """

    arg_constraints: ClassVar = {"df": positive, "loc": real, "scale": positive}
    _needs_float64 = True
    df: Tensor

    def __init__(
        self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None
    ) -> None:
        self._set(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return pb.where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = pb.square(self.scale) * self.df / (self.df - 2)
        return pb.where(self.df > 2, finite, pb.where(self.df > 1, self._full(math.inf), math.nan))

    def _log_normalizer(self) -> Any:
        return pb.log(self.df) / 2 + special.betaln(self.df / 2, 0.5)

    def _standard_draw(self, shape: Shape, rng: Rng) -> Any:
        return student_ts(self.df, shape, rng)

    def _standard_log_prob(self, z: Tensor) -> Any:
        return -(self.df + 1) / 2 * log1p_square(z / pb.sqrt(self.df)) - self._log_normalizer()

    def _standard_entropy(self) -> Any:
        half = (self.df + 1) / 2
        return half * (pb.digamma(half) - pb.digamma(self.df / 2)) + self._log_normalizer()


class Uniform(Parametric):
    """The uniform distribution from `low` to `high`. No sample equals `high`.

    >>> pb.distributions.Uniform(1.0, 5.0).icdf(0.25).item()
    2.0
    """

    arg_constraints: ClassVar = {"low": _FINITE, "high": _FINITE}
    has_rsample = True
    low: Tensor
    high: Tensor

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, low=low, high=high)
        self.low = self._require(lambda: self.low < self.high, self.low, "low must be below high")

    @property
    def support(self) -> Constraint:
        return interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return pb.add(self.low / 2, self.high / 2)

    @property
    def mode(self) -> Tensor:
        return self._full(math.nan)

    @property
    def variance(self) -> Tensor:
        return pb.divide(pb.square(self.high - self.low), 12)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return self._icdf(random.uniform(shape, dtype=self.low.dtype, rng=rng))

    def _round(self, samples: Tensor) -> Tensor:
        x = super()._round(samples)
        return pb.where(x == self.high, pb.nextafter(self.high, self.low), x)

    def _log_prob(self, x: Tensor) -> Any:
        return pb.where(pb.isnan(x), x, -self._entropy())

    def _cdf(self, x: Tensor) -> Any:
        return (x - self.low) / (self.high - self.low)

    def _icdf(self, q: Tensor) -> Any:
        return self.low + q * (self.high - self.low)

    def _entropy(self) -> Any:
        return pb.log(self.high - self.low)
