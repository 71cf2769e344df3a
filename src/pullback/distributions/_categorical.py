"""Distributions over a number of classes."""

import math
from typing import Any, ClassVar

import pullback as pb
from pullback import random, special
from pullback._array.arguments import whole_number
from pullback._ir.sizes import Shape
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import (
    Constraint,
    integer_interval,
    multinomial,
    one_hot,
    real_vector,
    simplex,
)
from pullback.distributions._counts import Binomial, list_values, probs_or_logits
from pullback.distributions._distribution import Parametric, Rng
from pullback.distributions._math import weigh
from pullback.distributions._trees import Setting


class Classes(Parametric):
    """The weights of classes on the last axis. They are normalised when they are used."""

    arg_constraints: ClassVar = {"probs": simplex, "logits": real_vector}
    _class_axes = 1
    _probs: Tensor | None = None
    _logits: Tensor

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self._set(validate_args, **probs_or_logits(self._name, probs, logits))

    def _check_parameter(self, name: str, x: Tensor) -> Tensor:
        top = pb.max(x, axis=-1, keepdims=True)
        if name == "logits":
            return self._require(lambda: pb.isfinite(top), x, "the largest logit must be finite")
        problem = "probs must be finite and not negative, with one above 0"
        return self._require(lambda: (x >= 0) & (top > 0) & (top < math.inf), x, problem)

    @property
    def probs(self) -> Tensor:
        """The probability of each class."""
        if self._probs is None:
            return special.softmax(self._logits, axis=-1)
        return pb.divide(self._probs, pb.sum(self._probs, axis=-1, keepdims=True))

    @property
    def logits(self) -> Tensor:
        """The log-probability of each class."""
        if self._probs is None:
            return special.log_softmax(self._logits, axis=-1)
        return pb.log(self.probs)

    @property
    def _classes(self) -> Tensor:
        return pb.arange(self._first.shape[-1])

    def _class_entropy(self) -> Any:
        return -pb.sum(weigh(self.probs, self.logits), axis=-1)


class Categorical(Classes):
    """The index of a class, as int64. `probs` need not sum to 1, and a logit may be `-inf`.

    >>> pb.distributions.Categorical(probs=[0.0, 2.0, 0.0]).sample(3).tolist()
    [1, 1, 1]
    """

    has_enumerate_support = True

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self._first.shape[-1] - 1)

    @property
    def mean(self) -> Tensor:
        return pb.full(self.batch_shape, math.nan, dtype=self._first.dtype)

    @property
    def mode(self) -> Tensor:
        return pb.argmax(self._first, axis=-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return list_values(self._classes, self.batch_shape, expand)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return random.categorical(self.logits, shape=shape, rng=rng)

    def _round(self, samples: Tensor) -> Tensor:
        return samples

    def log_prob(self, value: Any) -> Tensor:
        self._check_shape(x := pb.asarray(value))
        index = pb.astype(self._check("a value", x, self.support), pb.int64)
        logits, batch = self._widen(self._first.dtype).logits, self.batch_shape
        # An index for each batch axis broadcasts with the values, and copies no logits.
        rows = [
            pb.reshape(pb.arange(size), (size, *[1] * (len(batch) - 1 - axis)))
            for axis, size in enumerate(batch)
        ]
        nearest = pb.clip(index, 0, logits.shape[-1] - 1)
        logs = pb.where(nearest == x, logits[(*rows, nearest)], -math.inf)
        return pb.astype(logs, self._first.dtype)

    def _entropy(self) -> Any:
        return self._class_entropy()


class OneHotCategorical(Classes):
    """A vector that is 1 at the class that `Categorical` would give, and 0 elsewhere.

    >>> pb.distributions.OneHotCategorical(probs=[0.0, 1.0]).sample().tolist()
    [0.0, 1.0]
    """

    support = one_hot
    has_enumerate_support = True
    _event_ndim = 1

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._round(pb.argmax(self._first, axis=-1, keepdims=True) == self._classes)

    @property
    def variance(self) -> Tensor:
        return pb.multiply(self.probs, 1 - self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = pb.eye(self._first.shape[-1], dtype=self._first.dtype)
        return list_values(values, self.batch_shape, expand)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        return random.categorical(self.logits, shape=shape, rng=rng)[..., None] == self._classes

    def _log_prob(self, x: Tensor) -> Any:
        return pb.sum(weigh(x, self.logits), axis=-1)

    def _entropy(self) -> Any:
        return self._class_entropy()


class Multinomial(Classes):
    """How often each class comes up in `total_count` draws, which is one int for the whole batch.

    `log_prob` takes the number of draws from its value, which may be below `total_count`.

    >>> pb.distributions.Multinomial(10, probs=[1.0, 2.0, 1.0]).sample().sum().item()
    10.0
    """

    total_count = Setting(1)
    _needs_float64 = True
    _event_ndim = 1

    def __init__(
        self,
        total_count: int = 1,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.total_count = whole_number(self._name, "total_count", total_count, 0)

    @property
    def support(self) -> Constraint:
        return multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return pb.multiply(self.total_count, self.probs)

    @property
    def variance(self) -> Tensor:
        return pb.multiply(self.mean, 1 - self.probs)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        """Each class takes a binomial share of what is left, so the count does not set the cost."""

        def take(left: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
            taken = random.binomial(left, share, rng=rng)
            return left - taken, taken

        probs = pb.moveaxis(pb.stop_gradient(self.probs), -1, 0)
        rest = pb.cumulative_sum(probs[::-1], axis=0)[::-1]
        shares = pb.where(probs == 0, 0, pb.minimum(probs / rest, 1))
        return pb.moveaxis(pb.scan(take, pb.full(shape, self.total_count), shares)[1], 0, -1)

    def _log_prob(self, x: Tensor) -> Any:
        terms = weigh(x, self.logits) - pb.gammaln(x + 1)
        return pb.gammaln(pb.sum(x, axis=-1) + 1) + pb.sum(terms, axis=-1)

    def _entropy(self) -> Any:
        n = self.total_count
        counts = list_values(pb.arange(n + 1, dtype=pb.float64), self._first.shape, False)
        chances = pb.exp(Binomial(n, self.probs, validate_args=False).log_prob(counts))
        mean_log_factorials = pb.sum(chances * pb.gammaln(counts + 1), axis=(0, -1))
        return n * self._class_entropy() - math.lgamma(n + 1) + mean_log_factorials
