"""The base of all distributions, and that of the families that parameters define."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn, Self

import pullback as pb
from pullback._array.arguments import require_early, shape_of
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
from pullback._support import dtypes
from pullback._support.dtypes import DType
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import Constraint, Interval, unit_interval
from pullback.distributions._trees import Record, Setting, as_reals
from pullback.random import Generator
from pullback.random._arguments import ShapeLike, draw_shape

Rng = Generator | None


class Distribution(Record):
    """A batch of probability distributions. It is a tree, whose leaves are its parameters.

    A sample has the shape `sample_shape + batch_shape + event_shape`. A subclass sets its
    parameters as attributes, calls this constructor, which checks them against its
    `arg_constraints`, and defines the methods that it has.

    Args:
        validate_args: Whether to check parameters and values. By default it does, unless
            `set_default_validate_args` says otherwise.

    Raises:
        ValueError: If a parameter or a value is out of range, and it checks them.
        NotImplementedError: From a method that the distribution has no formula for.

    >>> d = pb.distributions.Normal(pb.zeros(3), 2.0)
    >>> d.log_prob(d.sample(5)).shape
    (5, 3)
    """

    arg_constraints: ClassVar[Mapping[str, Constraint]] = {}
    has_rsample = False
    has_enumerate_support = False
    _validates_by_default: ClassVar[bool] = True
    _validate_args = Setting(True)
    _shapes = Setting[tuple[Shape, Shape]](((), ()))

    def __init__(
        self,
        batch_shape: ShapeLike = (),
        event_shape: ShapeLike = (),
        validate_args: bool | None = None,
    ) -> None:
        self._shapes = shape_of(self._name, batch_shape), shape_of(self._name, event_shape)
        default = Distribution._validates_by_default
        self._validate_args = default if validate_args is None else bool(validate_args)
        for name, constraint in self.arg_constraints.items():
            if name in vars(self):
                setattr(self, name, self._check(name, vars(self)[name], constraint))

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether the distributions that are made from now on check their arguments."""
        Distribution._validates_by_default = bool(value)

    @property
    def batch_shape(self) -> Shape:
        """The shape over which the parameters vary."""
        return self._shapes[0]

    @property
    def event_shape(self) -> Shape:
        """The shape of one sample of one distribution."""
        return self._shapes[1]

    @property
    def support(self) -> Constraint:
        """The set that samples lie in."""
        self._lacks("support")

    @property
    def mean(self) -> Tensor:
        """The mean, or NaN where there is none."""
        self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most probable value, or NaN where there is no single one."""
        self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element, or NaN where there is none."""
        self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of each element."""
        return pb.sqrt(self.variance)

    def sample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        """Samples that have no derivative, from `rng` or the default generator."""
        samples: Tensor = pb.stop_gradient(self.rsample(sample_shape, **pass_rng(rng)))
        return samples

    def rsample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        """Samples that are differentiable in the parameters, if `has_rsample`."""
        self._lacks("rsample")

    def log_prob(self, value: Any) -> Tensor:
        """The logarithm of the density or the probability of each value."""
        self._lacks("log_prob")

    def cdf(self, value: Any) -> Tensor:
        """The probability of a sample that is no larger than `value`."""
        self._lacks("cdf")

    def icdf(self, value: Any) -> Tensor:
        """The inverse of `cdf`."""
        self._lacks("icdf")

    def entropy(self) -> Tensor:
        """The entropy of each distribution, in nats."""
        self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return pb.exp(self.entropy())

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All values along a new first axis. The batch axes have size 1 unless `expand`."""
        self._lacks("enumerate_support")

    def expand(self, batch_shape: ShapeLike) -> Self:
        """The same distributions, broadcast to a larger batch."""
        self._lacks("expand")

    def __repr__(self) -> str:
        return f"{self._name}(batch_shape={self.batch_shape}, event_shape={self.event_shape})"

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _lacks(self, what: str) -> NoReturn:
        raise NotImplementedError(f"{self._name} has no {what}")

    def _extended_shape(self, sample_shape: ShapeLike = ()) -> Shape:
        return (*draw_shape(self._name, sample_shape), *self.batch_shape, *self.event_shape)

    def _require(self, holds: Callable[[], Any], x: Tensor, problem: str) -> Tensor:
        """`x`, which raises now, or when a traced program runs, unless `holds()` everywhere."""
        return require_early(holds(), x, f"{self._name}: {problem}") if self._validate_args else x

    def _check(self, name: str, x: Tensor, constraint: Constraint) -> Tensor:
        return self._require(lambda: constraint.check(x), x, f"{name} must be {constraint}")

    def _check_shape(self, value: Tensor) -> None:
        event = self.event_shape
        if event and value.shape[-len(event) :] != event:
            raise ValueError(f"{self._name}: a value of shape {value.shape} must end in {event}")
        broadcast_shapes(self._name, value.shape, (*self.batch_shape, *event))

    def _unvalidated(self) -> Self:
        """A copy that gives a value outside the support the probability 0."""
        inner = {k: x._unvalidated() for k, x in vars(self).items() if isinstance(x, Distribution)}
        new = self._replace(**inner)
        new._validate_args = False
        return new


def pass_rng(rng: Rng) -> dict[str, Any]:
    """Keywords for a method that a user's subclass may define without `rng`."""
    return {} if rng is None else {"rng": rng}


class Parametric(Distribution):
    """A family whose tensors are its parameters, which have one type and one batch shape.

    Shapes are read from them, so that `vmap` and `scan` may add and take axes. A subclass gives
    formulas, as `_log_prob` and the like. They run on a copy that has a type wide enough for them.
    """

    # Whether the formulas subtract log-gammas, which for large arguments leaves float32 no digits.
    _needs_float64: ClassVar[bool] = False
    _event_ndim: ClassVar[int] = 0  # of a sample
    _class_axes: ClassVar[int] = 0  # of the first parameter, after those of the batch

    def _set(self, validate_args: bool | None, **parameters: Any) -> None:
        """Check the parameters, and keep each under the name of its keyword."""
        Distribution.__init__(self, validate_args=validate_args)
        given = dict(zip(parameters, as_reals(self._name, *parameters.values()), strict=True))
        batches = {name: self._batch_of(name, x) for name, x in given.items()}
        batch = broadcast_shapes(self._name, *batches.values())
        for name, x in given.items():
            x = self._check_parameter(name.lstrip("_"), x)
            shape = (*batch, *x.shape[len(batches[name]) :])
            setattr(self, name, x if x.shape == shape else pb.broadcast_to(x, shape))

    def _check_parameter(self, name: str, x: Tensor) -> Tensor:
        return self._check(name, x, self.arg_constraints[name])

    def _batch_of(self, name: str, x: Tensor) -> Shape:
        count = self.arg_constraints[name := name.lstrip("_")].event_dim
        if x.ndim < count or 0 in x.shape[x.ndim - count :]:
            kind = "a vector" if count == 1 else "a matrix"
            raise ValueError(f"{self._name}: {name} must be {kind} or more, not of shape {x.shape}")
        return x.shape[: x.ndim - count]

    @property
    def _parameters(self) -> dict[str, Tensor]:
        found = vars(self).items()
        return {name: x for name, x in found if name.lstrip("_") in self.arg_constraints}

    @property
    def _first(self) -> Tensor:
        return next(iter(self._parameters.values()))

    @property
    def batch_shape(self) -> Shape:
        return self._first.shape[: self._first.ndim - self._class_axes]

    @property
    def event_shape(self) -> Shape:
        return self._first.shape[self._first.ndim - self._event_ndim :]

    def expand(self, batch_shape: ShapeLike) -> Self:
        old = self.batch_shape
        new = draw_shape(f"{self._name}.expand", batch_shape, old)
        found = self._parameters.items()
        return self._replace(**{k: pb.broadcast_to(x, new + x.shape[len(old) :]) for k, x in found})

    def _widen(self, dtype: DType) -> Self:
        wide = pb.float64 if self._needs_float64 else dtypes.accumulator_type(dtype)
        if wide == self._first.dtype:
            return self
        return self._replace(**{name: pb.astype(x, wide) for name, x in self._parameters.items()})

    def _evaluate(self, formula: str, value: Any, domain: Constraint) -> Tensor:
        dtype = as_reals(self._name, value, self._first)[0].dtype
        wide = self._widen(dtype)
        # A count stays exact in the wider type. A real number is rounded as the bounds were.
        x = as_reals(self._name, value, wide._first if domain.is_discrete else self._first)[0]
        self._check_shape(x)
        x = pb.astype(self._check("a value", x, domain), wide._first.dtype)
        return pb.astype(getattr(wide, formula)(x), dtype)

    def log_prob(self, value: Any) -> Tensor:
        formula = "_log_prob" if self._validate_args else "_log_prob_anywhere"
        return self._evaluate(formula, value, self.support)

    def _log_prob_anywhere(self, x: Tensor) -> Any:
        if not isinstance(support := self.support, Interval):
            return self._log_prob(x)
        is_outside = (x < support.lower_bound) | (x > support.upper_bound) | pb.isinf(x)
        return pb.where(is_outside, -math.inf, self._log_prob(x))

    def cdf(self, value: Any) -> Tensor:
        return self._evaluate(
            "_cdf" if self._validate_args else "_cdf_anywhere", value, self.support
        )

    def _cdf_anywhere(self, x: Tensor) -> Any:
        if not isinstance(support := self.support, Interval):
            return self._cdf(x)
        below, above = x < support.lower_bound, x > support.upper_bound
        return pb.where(below, 0, pb.where(above, 1, self._cdf(x)))

    def icdf(self, value: Any) -> Tensor:
        return self._evaluate("_icdf", value, unit_interval)

    def entropy(self) -> Tensor:
        return pb.astype(self._widen(self._first.dtype)._entropy(), self._first.dtype)

    def sample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        if self.has_rsample:
            return super().sample(sample_shape, rng=rng)
        samples: Tensor = pb.stop_gradient(self._sample(sample_shape, rng))
        return samples

    def rsample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        return self._sample(sample_shape, rng) if self.has_rsample else self._lacks("rsample")

    def _sample(self, sample_shape: ShapeLike, rng: Rng) -> Tensor:
        shape = (*draw_shape(self._name, sample_shape), *self.batch_shape)
        return self._round(self._widen(self._first.dtype)._draw(shape, rng))

    def _round(self, samples: Tensor) -> Tensor:
        """Samples in the type that users get."""
        return pb.astype(samples, self._first.dtype)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        """Samples whose axes before those of an event have this shape."""
        self._lacks("sample")

    def _log_prob(self, x: Tensor) -> Any:
        self._lacks("log_prob")

    def _cdf(self, x: Tensor) -> Any:
        self._lacks("cdf")

    def _icdf(self, q: Tensor) -> Any:
        self._lacks("icdf")

    def _entropy(self) -> Any:
        self._lacks("entropy")

    def _full(self, value: float) -> Tensor:
        return pb.full_like(self._first, value)
