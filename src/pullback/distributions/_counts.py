"""Distributions of the counts of events and of successful trials."""

import math
from typing import Any, ClassVar

import pullback as pb
from pullback import random, special
from pullback._array.arguments import require_early
from pullback._ir.sizes import Shape
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import (
    Constraint,
    Interval,
    boolean,
    half_open_interval,
    integer_interval,
    nonnegative,
    nonnegative_integer,
    real,
    unit_interval,
)
from pullback.distributions._distribution import Parametric, Rng
from pullback.distributions._math import weigh
from pullback.random._counts import log_poisson
from pullback.random._gamma import log_gammas


def probs_or_logits(name: str, probs: Any, logits: Any) -> dict[str, Any]:
    """The one that was given, under the name of the attribute that keeps it."""
    if (probs is None) == (logits is None):
        raise ValueError(f"{name}: needs either probs or logits, and not both")
    return {"_probs": probs} if logits is None else {"_logits": logits}


def list_values(values: Tensor, batch: Shape, expand: bool) -> Tensor:
    """The values along the first axis, with the batch axes after it."""
    count, *event = values.shape
    values = pb.reshape(values, (count, *[1] * len(batch), *event))
    return pb.broadcast_to(values, (count, *batch, *event)) if expand else values


class Trials(Parametric):
    """Trials with one chance of success. It is kept as it was given, which loses no digits."""

    _probs: Tensor | None = None
    _logits: Tensor

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self._set(validate_args, **probs_or_logits(self._name, probs, logits))

    @property
    def probs(self) -> Tensor:
        """The probability of success."""
        return special.expit(self._logits) if self._probs is None else self._probs

    @property
    def logits(self) -> Tensor:
        """The log-odds of success."""
        return self._logits if self._probs is None else special.logit(self._probs)

    @property
    def _failure(self) -> Any:
        return special.expit(-self._logits) if self._probs is None else 1 - self._probs

    @property
    def _log_success(self) -> Any:
        return special.log_expit(self._logits) if self._probs is None else pb.log(self._probs)

    @property
    def _log_failure(self) -> Any:
        return special.log_expit(-self._logits) if self._probs is None else pb.log1p(-self._probs)

    def _log_sequence(self, successes: Any, failures: Any) -> Any:
        """The log-probability of one order of these outcomes."""
        return weigh(successes, self._log_success) + weigh(failures, self._log_failure)

    def _trial_entropy(self) -> Any:
        return -self._log_sequence(self.probs, self._failure)


class Bernoulli(Trials):
    """1 with the probability `probs`, or the log-odds `logits`, and otherwise 0.

    >>> pb.distributions.Bernoulli(probs=[0.0, 1.0]).sample().tolist()
    [0.0, 1.0]
    """

    arg_constraints: ClassVar = {"probs": unit_interval, "logits": real}
    support = boolean
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return pb.where(self.logits == 0, math.nan, (pb.sign(self.logits) + 1) / 2)

    @property
    def variance(self) -> Tensor:
        return pb.multiply(self.probs, self._failure)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return list_values(pb.arange(2, dtype=self._first.dtype), self.batch_shape, expand)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        rare = pb.minimum(self.probs, self._failure)
        return random.bernoulli(rare, shape, rng=rng) ^ (self.probs > 0.5)

    def _log_prob(self, x: Tensor) -> Any:
        return self._log_sequence(x, 1 - x)

    def _entropy(self) -> Any:
        return self._trial_entropy()


class Geometric(Trials):
    """The number of failures before the first success.

    >>> pb.distributions.Geometric(0.25).mean.item()
    3.0
    """

    arg_constraints: ClassVar = {
        "probs": Interval(0.0, 1.0, "(]"),
        "logits": Interval(-math.inf, math.inf, "(]"),
    }
    support = nonnegative_integer

    @property
    def mean(self) -> Tensor:
        return pb.divide(self._failure, self.probs)

    @property
    def mode(self) -> Tensor:
        return self._full(0)

    @property
    def variance(self) -> Tensor:
        return pb.divide(self.mean, self.probs)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return pb.floor(random.exponential(shape, dtype=pb.float64, rng=rng) / -self._log_failure)

    def _log_prob(self, x: Tensor) -> Any:
        return self._log_sequence(1, x)

    def _entropy(self) -> Any:
        return self._trial_entropy() / self.probs


class Binomial(Trials):
    """The number of successes in `total_count` trials.

    >>> round(pb.exp(pb.distributions.Binomial(4, 0.5).log_prob(2)).item(), 6)
    0.375
    """

    arg_constraints: ClassVar = {
        "total_count": nonnegative_integer,
        "probs": unit_interval,
        "logits": real,
    }
    has_enumerate_support = True
    _needs_float64 = True
    total_count: Tensor

    def __init__(
        self,
        total_count: Any = 1,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        chance = probs_or_logits(self._name, probs, logits)
        self._set(validate_args, total_count=total_count, **chance)
        kept = self.total_count
        problem = f"total_count is too large for {kept.dtype}: give probs or logits a wider type"
        self.total_count = self._require(
            lambda: kept == pb.asarray(total_count, dtype=pb.float64), kept, problem
        )

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return pb.multiply(self.total_count, self.probs)

    @property
    def mode(self) -> Tensor:
        return pb.minimum(pb.floor((self.total_count + 1) * self.probs), self.total_count)

    @property
    def variance(self) -> Tensor:
        return pb.multiply(self.mean, self._failure)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = self._counts()
        problem = "enumerate_support needs one total_count for the whole batch"
        values = require_early(self.total_count == values[-1], values, f"{self._name}: {problem}")
        return list_values(values, self.batch_shape, expand)

    def _counts(self) -> Tensor:
        """0 to the largest count. Under `jit`, their number is a size that depends on data."""
        most = pb.astype(pb.max(pb.stop_gradient(self.total_count)), pb.int64)
        return pb.astype(pb.arange(most + 1), self.total_count.dtype)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        rare = random.binomial(
            self.total_count, pb.minimum(self.probs, self._failure), shape, rng=rng
        )
        return pb.where(self.probs > 0.5, self.total_count - rare, rare)

    def _log_prob(self, x: Tensor) -> Any:
        n = self.total_count
        return self._log_sequence(x, n - x) - pb.log1p(n) - special.betaln(x + 1, n - x + 1)

    def _entropy(self) -> Any:
        logs = self._log_prob_anywhere(list_values(self._counts(), self.batch_shape, False))
        return -pb.sum(weigh(pb.exp(logs), logs), axis=0)


class NegativeBinomial(Trials):
    """The number of successes before `total_count` failures, which need not be a whole number.

    >>> pb.distributions.NegativeBinomial(2.0, 0.75).mean.item()
    6.0
    """

    arg_constraints: ClassVar = {
        "total_count": nonnegative,
        "probs": half_open_interval(0.0, 1.0),
        "logits": half_open_interval(-math.inf, math.inf),
    }
    support = nonnegative_integer
    _needs_float64 = True
    total_count: Tensor

    def __init__(
        self,
        total_count: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        chance = probs_or_logits(self._name, probs, logits)
        self._set(validate_args, total_count=total_count, **chance)

    @property
    def mean(self) -> Tensor:
        return pb.divide(self.total_count * self.probs, self._failure)

    @property
    def mode(self) -> Tensor:
        return pb.maximum(pb.floor((self.total_count - 1) * self.probs / self._failure), 0)

    @property
    def variance(self) -> Tensor:
        return pb.divide(self.mean, self._failure)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        rate = pb.exp(log_gammas(self.total_count, shape, rng) + self.logits)
        return random.poisson(pb.where(self.total_count == 0, 0, rate), rng=rng)

    def _log_prob(self, x: Tensor) -> Any:
        r = self.total_count
        orders = pb.where((x == 0) & (r == 0), 0, -pb.log(x + r) - special.betaln(x + 1, r))
        return self._log_sequence(x, r) + orders


class Poisson(Parametric):
    """The number of independent events, of which `rate` are expected.

    >>> pb.distributions.Poisson(2.0).log_prob(0).item()
    -2.0
    """

    arg_constraints: ClassVar = {"rate": nonnegative}
    support = nonnegative_integer
    _needs_float64 = True
    rate: Tensor

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._set(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return pb.floor(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.rate

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return random.poisson(self.rate, shape, rng=rng)

    def _log_prob(self, x: Tensor) -> Any:
        # The sampler's formula has no limit at a rate of 0.
        return pb.where(
            self.rate == 0,
            weigh(x, pb.log(self.rate)) - self.rate,
            log_poisson(x, self.rate, x - self.rate),
        )
