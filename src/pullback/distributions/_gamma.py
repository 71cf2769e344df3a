"""The gamma distribution, and the families whose samples are made from its samples."""

import math
from typing import Any, ClassVar

import pullback as pb
from pullback import special
from pullback._ir.sizes import Shape
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import independent, positive, simplex, unit_interval
from pullback.distributions._distribution import Parametric, Rng
from pullback.distributions._math import inside, log_multivariate_beta
from pullback.distributions._positive import PositiveFamily
from pullback.distributions._trees import as_reals
from pullback.random._gamma import betas, dirichlets, log_gammas


class _ConcentrationRate(PositiveFamily):
    arg_constraints: ClassVar = {"concentration": positive, "rate": positive}
    _needs_float64 = True
    concentration: Tensor
    rate: Tensor

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, concentration=concentration, rate=rate)

    def _log_normalizer(self) -> Any:
        return pb.gammaln(self.concentration) - self.concentration * pb.log(self.rate)


class Gamma(_ConcentrationRate):
    """The distribution with a density proportional to `x ** (concentration - 1) * exp(-rate * x)`.

    >>> pb.distributions.Gamma(3.0, 2.0).mean.item()
    1.5
    """

    @property
    def mean(self) -> Tensor:
        return pb.divide(self.concentration, self.rate)

    @property
    def mode(self) -> Tensor:
        return pb.maximum((self.concentration - 1) / self.rate, 0)

    @property
    def variance(self) -> Tensor:
        return pb.divide(self.mean, self.rate)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return pb.exp(log_gammas(self.concentration, shape, rng) - pb.log(self.rate))

    def _log_prob(self, x: Tensor) -> Any:
        return special.xlogy(self.concentration - 1, x) - self.rate * x - self._log_normalizer()

    def _cdf(self, x: Tensor) -> Any:
        return special.gammainc(self.concentration, self.rate * x)

    def _entropy(self) -> Any:
        a = self.concentration
        return a - pb.log(self.rate) + pb.gammaln(a) + (1 - a) * pb.digamma(a)


class Chi2(Gamma):
    """The distribution of the sum of `df` squares of standard normal numbers.

    >>> pb.distributions.Chi2(3.0).variance.item()
    6.0
    """

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(as_reals("Chi2", df)[0] / 2, 0.5, validate_args)

    def _check_parameter(self, name: str, x: Tensor) -> Tensor:
        return self._check("df", x, positive)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return pb.multiply(self.concentration, 2)


class InverseGamma(_ConcentrationRate):
    """The distribution of `1 / x`, for x from `Gamma(concentration, rate)`.

    >>> pb.distributions.InverseGamma(3.0, 4.0).mean.item()
    2.0
    """

    support = positive

    @property
    def mean(self) -> Tensor:
        return pb.where(self.concentration > 1, self.rate / (self.concentration - 1), math.inf)

    @property
    def mode(self) -> Tensor:
        return pb.divide(self.rate, self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        a = self.concentration
        return pb.where(a > 2, pb.square(self.mean) / (a - 2), math.inf)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return pb.exp(pb.log(self.rate) - log_gammas(self.concentration, shape, rng))

    def _round(self, samples: Tensor) -> Tensor:
        return pb.minimum(super()._round(samples), float(pb.finfo(self.rate.dtype).max))

    def _log_prob(self, x: Tensor) -> Any:
        kernel = -(self.concentration + 1) * pb.log(x) - self.rate / x
        return pb.where(x == 0, -math.inf, kernel - self._log_normalizer())

    def _cdf(self, x: Tensor) -> Any:
        return special.gammaincc(self.concentration, self.rate / x)

    def _entropy(self) -> Any:
        a = self.concentration
        return a + pb.log(self.rate) + pb.gammaln(a) - (1 + a) * pb.digamma(a)


class Beta(Parametric):
    """The density proportional to `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`.

    >>> pb.distributions.Beta(1.0, 3.0).mean.item()
    0.25
    """

    arg_constraints: ClassVar = {"concentration1": positive, "concentration0": positive}
    support = unit_interval
    has_rsample = True
    _needs_float64 = True
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        self._set(validate_args, concentration1=concentration1, concentration0=concentration0)

    @property
    def _pair(self) -> Tensor:
        return pb.stack([self.concentration1, self.concentration0], axis=-1)

    @property
    def mean(self) -> Tensor:
        return pb.divide(self.concentration1, self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        mode: Tensor = Dirichlet(self._pair, validate_args=False).mode[..., 0]
        return mode

    @property
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return pb.divide(self.mean * (self.concentration0 / total), total + 1)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return betas(self.concentration1, self.concentration0, shape, rng)

    def _round(self, samples: Tensor) -> Tensor:
        return inside(super()._round(samples), unit=True)

    def _log_prob(self, x: Tensor) -> Any:
        a, b = self.concentration1, self.concentration0
        return special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b)

    def _cdf(self, x: Tensor) -> Any:
        return special.betainc(self.concentration1, self.concentration0, x)

    def _entropy(self) -> Any:
        return Dirichlet(self._pair, validate_args=False)._entropy()


class Dirichlet(Parametric):
    """A distribution of vectors that sum to 1, with a mean proportional to `concentration`.

    >>> pb.distributions.Dirichlet([1.0, 3.0]).mean.tolist()
    [0.25, 0.75]
    """

    arg_constraints: ClassVar = {"concentration": independent(positive, 1)}
    support = simplex
    has_rsample = True
    _needs_float64 = True
    _event_ndim = _class_axes = 1
    concentration: Tensor

    def __init__(self, concentration: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, concentration=concentration)

    @property
    def _total(self) -> Tensor:
        return pb.sum(self.concentration, axis=-1, keepdims=True)

    @property
    def mean(self) -> Tensor:
        return pb.divide(self.concentration, self._total)

    @property
    def mode(self) -> Tensor:
        alpha = self.concentration
        excess = pb.maximum(alpha - 1, 0)
        corner = pb.argmax(alpha, axis=-1, keepdims=True) == pb.arange(alpha.shape[-1])
        is_convex = pb.all(alpha <= 1, axis=-1, keepdims=True)
        is_flat = pb.sum(alpha == 1, axis=-1, keepdims=True) > 1  # along some edge
        return pb.where(
            is_convex & ~is_flat, corner, excess / pb.sum(excess, axis=-1, keepdims=True)
        )

    @property
    def variance(self) -> Tensor:
        others = (self._total - self.concentration) / self._total
        return pb.divide(self.mean * others, self._total + 1)

    def _mean_log(self) -> Any:
        return pb.digamma(self.concentration) - pb.digamma(self._total)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return dirichlets(self.concentration, shape, rng)

    def _round(self, samples: Tensor) -> Tensor:
        return inside(super()._round(samples))

    def _log_prob(self, x: Tensor) -> Any:
        kernel = pb.sum(special.xlogy(self.concentration - 1, x), axis=-1)
        return kernel - log_multivariate_beta(self.concentration)

    def _entropy(self) -> Any:
        kernel = pb.sum((self.concentration - 1) * self._mean_log(), axis=-1)
        return log_multivariate_beta(self.concentration) - kernel
