"""Distributions that are made of others."""

import math
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, Self

import pullback as pb
from pullback._array.arguments import whole_number
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
from pullback._tensor.tensor import Tensor
from pullback.distributions._categorical import Categorical
from pullback.distributions._constraints import (
    Constraint,
    IndependentConstraint,
    Interval,
    independent,
)
from pullback.distributions._distribution import Distribution, Rng, pass_rng
from pullback.distributions._math import sum_last, weigh
from pullback.distributions._transform import ComposeTransform, Transform, list_transforms
from pullback.distributions._trees import Setting, as_reals
from pullback.random._arguments import ShapeLike, draw_shape


def _check_kind(operation: str, name: str, x: Any, kind: type) -> None:
    if not isinstance(x, kind):
        raise TypeError(f"{operation}: {name} must be a {kind.__name__}, not {type(x).__name__}")


def _with_batch(d: Any, batch: Shape) -> Any:
    return d if d.batch_shape == batch else d.expand(batch)


def _split(shape: Shape, count: int) -> tuple[Shape, Shape]:
    return shape[: len(shape) - count], shape[len(shape) - count :]


class _Composite(Distribution):
    """Its parts check values, so its own `validate_args=False` has to reach them."""

    def _adopt(self, validate_args: bool | None, **parts: Distribution) -> None:
        Distribution.__init__(self, validate_args=validate_args)
        for name, part in parts.items():
            _check_kind(self._name, name, part, Distribution)
            setattr(self, name, part._unvalidated() if validate_args is False else part)
        if validate_args is None:
            self._validate_args = all(part._validate_args for part in parts.values())

    def _value(self, value: Any) -> Any:
        """A Python number stays one, to take the type of the parameters."""
        value = value if type(value) in (int, float) else pb.asarray(value)
        self._check_shape(pb.asarray(value))
        return value


class _Wrapper(_Composite):
    base_dist: Distribution

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.base_dist.has_rsample

    def expand(self, batch_shape: ShapeLike) -> Self:
        batch = draw_shape(f"{self._name}.expand", batch_shape, self.batch_shape)
        joined = self.base_dist.batch_shape[len(self.batch_shape) :]
        return self._replace(base_dist=self.base_dist.expand((*batch, *joined)))


def _is_discrete(d: Distribution) -> bool:
    """A transform's codomain hides that, so it asks the innermost distribution."""
    if isinstance(d, _Wrapper):
        return _is_discrete(d.base_dist)
    if isinstance(d, MixtureSameFamily):
        return _is_discrete(d.component_distribution)
    try:
        return d.support.is_discrete
    except NotImplementedError:  # a user's subclass need not have a support
        return False


class Independent(_Wrapper):
    """Takes the last `reinterpreted_batch_ndims` axes of a batch as one event.

    >>> d = pb.distributions.Independent(pb.distributions.Normal(pb.zeros((4, 3)), 1.0), 1)
    >>> d.batch_shape, d.event_shape
    ((4,), (3,))
    """

    reinterpreted_batch_ndims = Setting(0)

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        self._adopt(validate_args, base_dist=base_distribution)
        count = whole_number(self._name, "reinterpreted_batch_ndims", reinterpreted_batch_ndims, 0)
        if count > len(batch := base_distribution.batch_shape):
            raise ValueError(f"{self._name}: the batch shape {batch} has fewer than {count} axes")
        self.reinterpreted_batch_ndims = count

    @property
    def batch_shape(self) -> Shape:
        return _split(self.base_dist.batch_shape, self.reinterpreted_batch_ndims)[0]

    @property
    def event_shape(self) -> Shape:
        joined = _split(self.base_dist.batch_shape, self.reinterpreted_batch_ndims)[1]
        return (*joined, *self.base_dist.event_shape)

    @property
    def support(self) -> Constraint:
        return independent(self.base_dist.support, self.reinterpreted_batch_ndims)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        return self.base_dist.sample(sample_shape, **pass_rng(rng))

    def rsample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        return self.base_dist.rsample(sample_shape, **pass_rng(rng))

    def log_prob(self, value: Any) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)


class TransformedDistribution(_Wrapper):
    """The distribution of a transform, or of several in turn, of the samples of another.

    Raises:
        ValueError: From `log_prob`, `cdf` and `icdf`, if a transform can be given a number outside
            its domain.

    >>> D = pb.distributions
    >>> D.TransformedDistribution(D.Normal(0.0, 1.0), D.ExpTransform()).cdf(1.0).item()
    0.5
    """

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Iterable[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self._adopt(validate_args, base_dist=base_distribution)
        self.transforms = list_transforms(self._name, transforms)
        base, whole = self.base_dist, self._whole
        shape = (*base.batch_shape, *base.event_shape)
        if len(shape) < (needed := whole.domain.event_dim):
            raise ValueError(f"{self._name}: the transforms need {needed} axes, not shape {shape}")
        # Where the transforms have the larger batch, each of its elements needs its own sample.
        shape = whole.inverse_shape(whole.forward_shape(shape))
        batch, event = _split(shape, len(base.event_shape))
        if event != base.event_shape:
            raise ValueError(f"{self._name}: cannot broadcast events {base.event_shape} to {event}")
        self.base_dist = _with_batch(base, batch)
        self.transforms = whole._for_ndim(len(shape)).parts

    def expand(self, batch_shape: ShapeLike) -> Self:
        new = super().expand(batch_shape)
        ndim = len(new.base_dist.batch_shape) + len(new.base_dist.event_shape)
        return new._replace(transforms=self._whole._for_ndim(ndim).parts)

    @property
    def _whole(self) -> ComposeTransform:
        return ComposeTransform(self.transforms)

    @property
    def _joined_ndim(self) -> int:
        """The axes of the base's batch that the transforms make part of an event."""
        return max(self._whole.domain.event_dim - len(self.base_dist.event_shape), 0)

    @property
    def batch_shape(self) -> Shape:
        return _split(self.base_dist.batch_shape, self._joined_ndim)[0]

    @property
    def event_shape(self) -> Shape:
        shape = self._whole.forward_shape(
            (*self.base_dist.batch_shape, *self.base_dist.event_shape)
        )
        return shape[len(self.batch_shape) :]

    @property
    def support(self) -> Constraint:
        if not self.transforms:
            return self.base_dist.support
        last = self.transforms[-1].codomain
        return independent(last, len(self.event_shape) - last.event_dim)

    def sample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        samples = self._whole(self.base_dist.sample(sample_shape, **pass_rng(rng)))
        fixed: Tensor = pb.stop_gradient(samples)
        return fixed

    def rsample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        return self._whole(self.base_dist.rsample(sample_shape, **pass_rng(rng)))

    def _real_value(self, value: Any) -> Tensor:
        parameters = (x for x in pb.tree.leaves(self) if isinstance(x, Tensor))
        x = as_reals(self._name, self._value(value), *parameters)[0]
        parts = _list_parts(self.transforms)
        for at, part in enumerate(parts):
            if (domain := _as_interval(part.domain)) and (domain.has_lower or domain.has_upper):
                fits = partial(_fits_domain, self.base_dist, parts[:at], domain)
                x = self._require(fits, x, f"all that {part} can be given must be {domain}")
        return x

    def log_prob(self, value: Any) -> Tensor:
        given = y = self._real_value(value)
        ndim, stretch = len(self.event_shape), pb.zeros((), dtype=y.dtype)
        is_outside: Any = False
        has_density = not _is_discrete(self.base_dist)
        for part in reversed(self.transforms):
            x = part.inv(y)
            spare = ndim - part.codomain.event_dim
            if has_density:  # a transform moves a point's probability, and does not spread it
                stretch = stretch + sum_last(part.log_abs_det_jacobian(x, y), spare)
            is_outside |= ~independent(part.codomain, spare).check(y)
            y, ndim = x, spare + part.domain.event_dim
        problem = "a value must be one that the transforms can give"
        y = self._require(lambda: ~pb.asarray(is_outside), y, problem)
        logs = sum_last(self.base_dist.log_prob(y), self._joined_ndim)
        is_number = sum_last(pb.isnan(given), len(self.event_shape)) == 0
        # At the edge of the image, a base density of 0 meets an infinite stretch.
        return pb.where(is_outside & is_number | (logs == -math.inf), -math.inf, logs - stretch)

    def _orient(self, q: Any) -> Any:
        sign = self._whole.sign
        return q if type(sign) is int and sign > 0 else pb.where(sign > 0, q, 1 - q)

    def cdf(self, value: Any) -> Tensor:
        if self.event_shape:
            self._lacks("cdf for events that have axes")
        y = self._real_value(value)
        for part in reversed(self.transforms):
            y = self._check("a value", y, bounds := part.codomain)
            if not self._validate_args and isinstance(bounds, Interval):
                y = pb.clip(y, bounds.lower_bound, bounds.upper_bound)
            y = part.inv(y)
        return pb.asarray(self._orient(self.base_dist.cdf(y)))

    def icdf(self, value: Any) -> Tensor:
        if self.event_shape:
            self._lacks("icdf for events that have axes")
        return self._whole(self.base_dist.icdf(self._orient(self._real_value(value))))


class MixtureSameFamily(_Composite):
    """A `Categorical` picks a component from the last batch axis of `component_distribution`.

    A value need only be in the support of one component.

    >>> D = pb.distributions
    >>> D.MixtureSameFamily(D.Categorical([0.25, 0.75]), D.Normal([0.0, 4.0], 1.0)).mean.item()
    3.0
    """

    mixture_distribution: Categorical
    component_distribution: Distribution

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        weights, parts = mixture_distribution, component_distribution
        _check_kind(self._name, "mixture_distribution", weights, Categorical)
        self._adopt(validate_args, mixture_distribution=weights, component_distribution=parts)
        if parts.batch_shape[-1:] != (count := weights._first.shape[-1],):
            problem = f"{count} weights, but the components' batch shape is {parts.batch_shape}"
            raise ValueError(f"{self._name}: there are {problem}")
        batch = broadcast_shapes(self._name, weights.batch_shape, parts.batch_shape[:-1])
        vars(self).update(self._parts_for(batch))

    def _parts_for(self, batch: Shape) -> dict[str, Distribution]:
        parts = self.component_distribution
        return {
            "mixture_distribution": _with_batch(self.mixture_distribution, batch),
            "component_distribution": _with_batch(parts, (*batch, parts.batch_shape[-1])),
        }

    def expand(self, batch_shape: ShapeLike) -> Self:
        batch = draw_shape(f"{self._name}.expand", batch_shape, self.batch_shape)
        return self._replace(**self._parts_for(batch))

    @property
    def batch_shape(self) -> Shape:
        return self.component_distribution.batch_shape[:-1]

    @property
    def event_shape(self) -> Shape:
        return self.component_distribution.event_shape

    @property
    def support(self) -> Constraint:
        return _span(self.component_distribution.support, self._axis)

    @property
    def _axis(self) -> int:
        return -1 - len(self.event_shape)

    def _for_events(self, x: Tensor) -> Tensor:
        return pb.reshape(x, (*x.shape, *[1] * len(self.event_shape)))

    def _average(self, x: Tensor) -> Tensor:
        weights = self._for_events(self.mixture_distribution.probs)
        return pb.sum(weigh(weights, x), axis=self._axis)

    def _for_components(self, value: Any) -> Any:
        value = self._value(value)
        return pb.expand_dims(value, axis=self._axis) if isinstance(value, Tensor) else value

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._average(parts.variance + (parts.mean - self._for_components(self.mean)) ** 2)

    def sample(self, sample_shape: ShapeLike = (), *, rng: Rng = None) -> Tensor:
        picks = self.mixture_distribution.sample(sample_shape, rng=rng)
        samples = self.component_distribution.sample(sample_shape, **pass_rng(rng))
        picked = pb.take_along_axis(samples, self._for_events(picks[..., None]), axis=self._axis)
        return pb.squeeze(picked, axis=self._axis)

    def log_prob(self, value: Any) -> Tensor:
        parts, x = self.component_distribution, self._for_components(value)
        logs = parts._unvalidated().log_prob(x)
        logs = self._require(
            lambda: pb.any(pb.broadcast_to(parts.support.check(x), logs.shape), axis=-1),
            logs,
            "a value must be in the support of a component",
        )
        return pb.logsumexp(logs + self.mixture_distribution.logits, axis=-1)

    def cdf(self, value: Any) -> Tensor:
        if self.event_shape:
            self._lacks("cdf for events that have axes")
        return self._average(
            self.component_distribution._unvalidated().cdf(self._for_components(value))
        )


def _list_parts(transforms: list[Transform]) -> list[Transform]:
    groups = (_list_parts(t.parts) if isinstance(t, ComposeTransform) else [t] for t in transforms)
    return [part for group in groups for part in group]


def _as_interval(constraint: Constraint) -> Interval | None:
    while isinstance(constraint, IndependentConstraint):
        constraint = constraint.base_constraint
    return constraint if isinstance(constraint, Interval) else None


def _find_image(given: Interval | None, part: Transform) -> Interval | None:
    """None unless the transform is monotone."""
    if given is None:
        return None
    try:
        rises = part.sign > 0
    except NotImplementedError:
        return None
    a, b = map(part._replace(), (given.lower_bound, given.upper_bound))  # a copy spares its cache
    return Interval(pb.where(rises, a, b), pb.where(rises, b, a))


def _find_range(d: Distribution) -> Interval | None:
    """The bounds of its samples, if known. Those of a transform's codomain may be wider."""
    if isinstance(d, _Wrapper):
        parts = _list_parts(d.transforms) if isinstance(d, TransformedDistribution) else []
        return reduce(_find_image, parts, _find_range(d.base_dist))
    if isinstance(d, MixtureSameFamily):
        each = _find_range(d.component_distribution)
        return each and _as_interval(_span(each, d._axis))
    try:
        return _as_interval(d.support)
    except NotImplementedError:
        return None


def _fits_domain(base: Distribution, earlier: list[Transform], domain: Interval) -> Any:
    """Whether the samples of `base` may be taken to lie in it after the `earlier` transforms."""
    if (given := reduce(_find_image, earlier, _find_range(base))) is None:
        return True
    below = pb.less(given.lower_bound, domain.lower_bound)
    return ~(below | pb.greater(given.upper_bound, domain.upper_bound))


def _span(support: Constraint, axis: int) -> Constraint:
    """A set that holds those of all the components, which lie along `axis` of its bounds."""
    if isinstance(support, IndependentConstraint):
        return independent(_span(support.base_constraint, axis), support.reinterpreted_batch_ndims)
    if not isinstance(support, Interval):
        return support
    low, high = support.lower_bound, support.upper_bound
    low = pb.min(low, axis=axis) if pb.ndim(low) >= -axis else low
    high = pb.max(high, axis=axis) if pb.ndim(high) >= -axis else high
    return type(support)(low, high, support.ends)
