"""Kullback-Leibler divergences, and the table that finds one for a pair of distributions."""

import math
from collections.abc import Callable
from operator import is_not
from typing import Any, TypeVar

import pullback as pb
from pullback import special
from pullback._array.arguments import require_early
from pullback._ir.shapes import broadcast_shapes
from pullback._tensor.tensor import Tensor
from pullback.distributions._categorical import Categorical, OneHotCategorical
from pullback.distributions._composite import Independent, TransformedDistribution
from pullback.distributions._counts import Bernoulli, Binomial, Geometric, Poisson
from pullback.distributions._distribution import Distribution, Parametric
from pullback.distributions._gamma import Beta, Dirichlet, Gamma, InverseGamma
from pullback.distributions._math import EULER, LOG_ROOT_TAU, log_multivariate_beta, sum_last, weigh
from pullback.distributions._multivariate import MultivariateNormal, whiten
from pullback.distributions._positive import Exponential, HalfCauchy, HalfNormal, LogNormal
from pullback.distributions._real import Cauchy, Gumbel, Laplace, Normal, Uniform

Rule = Callable[[Any, Any], Any]
R = TypeVar("R", bound=Rule)
_rules: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[R], R]:
    """A decorator that makes `rule(p, q)` the divergence for these classes and their subclasses.

    The rule for the nearest class of `p` wins, and among those, that for the nearest class of `q`.

    >>> class Point(pb.distributions.Distribution): ...
    >>> @pb.distributions.register_kl(Point, Point)
    ... def _(p, q):
    ...     return pb.zeros(())
    >>> pb.distributions.kl_divergence(Point(), Point()).item()
    0.0
    """
    for kind in (type_p, type_q):
        if not (isinstance(kind, type) and issubclass(kind, Distribution)):
            raise TypeError(f"register_kl: needs subclasses of Distribution, not {kind!r}")

    def register(rule: R) -> R:
        _rules[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over x from `p`, for each element of the batch.

    Raises:
        NotImplementedError: For a pair that has no formula. See `register_kl`.

    >>> D = pb.distributions
    >>> D.kl_divergence(D.Normal(1.0, 1.0), D.Normal(0.0, 1.0)).item()
    0.5
    """
    names = f"{type(p).__name__} and {type(q).__name__}"
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError(f"kl_divergence: needs two distributions, not {names}")
    pairs = ((first, second) for first in type(p).__mro__ for second in type(q).__mro__)
    if (rule := next(filter(None, map(_rules.get, pairs)), None)) is None:
        raise NotImplementedError(f"kl_divergence: no formula for {names}; register_kl adds one")
    divergence: Tensor = rule(p, q)
    return divergence


def _check_same(what: str, ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise ValueError(f"kl_divergence: the {what} differ: {ours} and {theirs}")


def _formula(*pairs: tuple[type, type]) -> Callable[[Rule], Rule]:
    """Register a rule that runs in the type that its families need."""

    def register(rule: Rule) -> Rule:
        def widened(p: Parametric, q: Parametric) -> Tensor:
            _check_same("event shapes", p.event_shape, q.event_shape)
            batch = broadcast_shapes("kl_divergence", p.batch_shape, q.batch_shape)
            dtype = pb.result_type(p._first, q._first)
            wide = pb.float64 if p._needs_float64 or q._needs_float64 else dtype
            return pb.broadcast_to(pb.astype(rule(p._widen(wide), q._widen(wide)), dtype), batch)

        _rules.update(dict.fromkeys(pairs, widened))
        return rule

    return register


def _scales(ratio: Tensor) -> Any:
    return ratio - 1 - pb.log(ratio)


@_formula((Normal, Normal), (LogNormal, LogNormal))
def _normals(p: Normal, q: Normal) -> Any:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return (ratio * ratio - 1 + shift * shift) / 2 - pb.log(ratio)


@_formula((Cauchy, Cauchy))
def _cauchys(p: Cauchy, q: Cauchy) -> Any:
    return pb.log1p(((p.scale - q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale))


@_formula((HalfNormal, HalfNormal), (HalfCauchy, HalfCauchy))
def _folded(p: HalfNormal, q: HalfNormal) -> Any:
    return kl_divergence(p._unfolded, q._unfolded)


@_formula((Laplace, Laplace))
def _laplaces(p: Laplace, q: Laplace) -> Any:
    # `abs` would lose the curvature where the locations are equal.
    gap = pb.where(p.loc < q.loc, q.loc - p.loc, p.loc - q.loc)
    return _scales(p.scale / q.scale) + (gap + p.scale * pb.expm1(-gap / p.scale)) / q.scale


@_formula((Normal, Laplace))
def _normal_laplace(p: Normal, q: Laplace) -> Any:
    z = (p.loc - q.loc) / p.scale
    distance = p.scale * (2 * pb.exp(-z * z / 2 - LOG_ROOT_TAU) + z * pb.erf(z * math.sqrt(0.5)))
    return pb.log(2 * q.scale) + distance / q.scale - p._entropy()


@_formula((Gumbel, Gumbel))
def _gumbels(p: Gumbel, q: Gumbel) -> Any:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return EULER * (ratio - 1) - pb.log(ratio) + shift + pb.expm1(pb.gammaln(1 + ratio) - shift)


@_formula((Exponential, Exponential))
def _exponentials(p: Exponential, q: Exponential) -> Any:
    return _scales(q.rate / p.rate)


@_formula((Gamma, Gamma), (InverseGamma, InverseGamma))
def _gammas(p: Gamma, q: Gamma) -> Any:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    shapes = (a - b) * pb.digamma(a) - pb.gammaln(a) + pb.gammaln(b)
    return shapes - b * pb.log(ratio) + a * (ratio - 1)


@_formula((Exponential, Gamma))
def _exponential_gamma(p: Exponential, q: Gamma) -> Any:
    return _gammas(Gamma(1.0, p.rate, validate_args=False), q)


@_formula((Dirichlet, Dirichlet))
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Any:
    a, b = p.concentration, q.concentration
    kernel = pb.sum((a - b) * p._mean_log(), axis=-1)
    return kernel + log_multivariate_beta(b) - log_multivariate_beta(a)


@_formula((Beta, Beta))
def _betas(p: Beta, q: Beta) -> Any:
    return _dirichlets(*(Dirichlet(d._pair, validate_args=False) for d in (p, q)))


_WITH_MOMENTS = Beta, Exponential, Gamma, Gumbel, HalfNormal, Laplace, LogNormal, Normal, Uniform


@_formula(*((kind, Normal) for kind in _WITH_MOMENTS if kind is not Normal))
def _to_normal(p: Any, q: Normal) -> Any:
    return p.variance / q.variance / 2 - q._log_prob(p.mean) - p._entropy()


@_formula(*((kind, Exponential) for kind in _WITH_MOMENTS if kind is not Exponential))
def _to_exponential(p: Any, q: Exponential) -> Any:
    return pb.where(p.support.lower_bound < 0, math.inf, -q._log_prob(p.mean) - p._entropy())


@_formula(*((kind, Uniform) for kind in _WITH_MOMENTS))
def _to_uniform(p: Any, q: Uniform) -> Any:
    fits = (q.low <= p.support.lower_bound) & (q.high >= p.support.upper_bound)
    return pb.where(fits, q._entropy() - p._entropy(), math.inf)


@_formula((MultivariateNormal, MultivariateNormal))
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Any:
    ratio = whiten(q._scale_tril[..., None, :, :], p._lower.mT)
    shift = whiten(q._scale_tril, p.loc - q.loc)
    squares = sum_last(ratio * ratio, 2) + pb.sum(shift * shift - 1, axis=-1)
    return squares / 2 + q._log_normalizer() - p._log_normalizer()


def _outcome(weight: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
    """One outcome's term: infinite if only `q` rules it out, even where `weight` underflows."""
    is_missed = (theirs == -math.inf) & (ours > -math.inf)
    return pb.where(is_missed, math.inf, weigh(weight, ours - theirs))


@_formula((Bernoulli, Bernoulli))
def _trials(p: Any, q: Any) -> Any:
    successes = _outcome(p.probs, p._log_success, q._log_success)
    return successes + _outcome(p._failure, p._log_failure, q._log_failure)


@_formula((Geometric, Geometric))
def _geometrics(p: Geometric, q: Geometric) -> Any:
    return _trials(p, q) / p.probs


@_formula((Binomial, Binomial))
def _binomials(p: Binomial, q: Binomial) -> Any:
    problem = "kl_divergence: no formula for two Binomials whose total_count differs"
    return weigh(
        require_early(p.total_count == q.total_count, p.total_count, problem), _trials(p, q)
    )


@_formula((Poisson, Poisson))
def _poissons(p: Poisson, q: Poisson) -> Any:
    return special.xlogy(p.rate, p.rate) - special.xlogy(p.rate, q.rate) - p.rate + q.rate


@_formula((Bernoulli, Poisson))
def _bernoulli_poisson(p: Bernoulli, q: Poisson) -> Any:
    return q.rate - special.xlogy(p.probs, q.rate) - p._entropy()


@_formula((Categorical, Categorical), (OneHotCategorical, OneHotCategorical))
def _classes(p: Categorical, q: Categorical) -> Any:
    _check_same("numbers of classes", p._first.shape[-1], q._first.shape[-1])
    return pb.sum(_outcome(p.probs, p.logits, q.logits), axis=-1)


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Any:
    _check_same("event shapes", p.event_shape, q.event_shape)
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Any:
    """One bijection of both leaves their divergence as it is."""
    _check_same("event shapes", p.event_shape, q.event_shape)
    ends = (pb.tree.flatten(d._whole._for_ndim(0)) for d in (p, q))
    (ours, structure), (theirs, other) = ends
    # Tensors that are merely equal would have derivatives of their own.
    if structure != other or not p._whole.bijective or any(map(is_not, ours, theirs)):
        problem = "no formula unless both have the same bijections, with the very same tensors"
        raise NotImplementedError(f"kl_divergence: {problem}")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p._joined_ndim)
