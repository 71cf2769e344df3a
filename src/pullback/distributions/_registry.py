"""Transforms from all real numbers onto the set of a constraint."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import pullback as pb
from pullback._array.arguments import require_early
from pullback.distributions._bijections import (
    AffineTransform,
    ExpTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    SigmoidTransform,
    SoftmaxTransform,
    StickBreakingTransform,
)
from pullback.distributions._constraints import (
    Constraint,
    IndependentConstraint,
    Interval,
    LowerCholesky,
    PositiveDefinite,
    Simplex,
)
from pullback.distributions._transform import ComposeTransform, IndependentTransform, Transform

_NOT_BIJECTIVE: dict[type, Callable[[], Transform]] = {
    Simplex: SoftmaxTransform,
    LowerCholesky: LowerCholeskyTransform,
    PositiveDefinite: PositiveDefiniteTransform,
}


def _check_bound(operation: str, bound: Any) -> Any:
    """The kind of transform depends on which bounds are infinite, and a tensor may be traced."""
    if isinstance(bound, Real):
        return bound
    problem = f"{operation}: an infinite bound must be a Python number, and not in a tensor"
    return require_early(~pb.isinf(bound), pb.asarray(bound), problem)


def _onto_interval(operation: str, bounds: Interval) -> Transform:
    low, high = (_check_bound(operation, x) for x in (bounds.lower_bound, bounds.upper_bound))
    if not (bounds.has_lower or bounds.has_upper):
        return ComposeTransform([])
    first: Transform
    if bounds.has_lower and bounds.has_upper:
        first, loc, scale = SigmoidTransform(), low, high - low
    else:
        first, loc, scale = (
            (ExpTransform(), low, 1) if bounds.has_lower else (ExpTransform(), high, -1)
        )
    is_identity = all(type(x) in (int, float) for x in (loc, scale)) and (loc, scale) == (0, 1)
    return first if is_identity else ComposeTransform([first, AffineTransform(loc, scale)])


def _find(operation: str, constraint: Any, inner: Callable[[Constraint], Transform]) -> Transform:
    if not isinstance(constraint, Constraint):
        raise TypeError(f"{operation}: needs a constraint, such as d.support, not {constraint!r}")
    if isinstance(constraint, IndependentConstraint):
        base = inner(constraint.base_constraint)
        return IndependentTransform(base, constraint.reinterpreted_batch_ndims)
    if isinstance(constraint, Interval) and not constraint.is_discrete:
        return _onto_interval(operation, constraint)
    if isinstance(constraint, Simplex):
        return StickBreakingTransform()
    raise NotImplementedError(f"{operation}: there is no transform onto what is {constraint}")


def biject_to(constraint: Constraint) -> Transform:
    """A bijection from all real numbers onto a set, with a log-determinant, as MCMC needs.

    Raises:
        NotImplementedError: For any set but an interval, the simplex, or `independent` of those.
        ValueError: If a bound is a tensor that holds an infinity.

    >>> D = pb.distributions
    >>> D.biject_to(D.Uniform(2.0, 4.0).support)(0.0).item()
    3.0
    """
    return _find("biject_to", constraint, biject_to)


def transform_to(constraint: Constraint) -> Transform:
    """Like `biject_to`, but it keeps the shape and need not be one to one, as suits optimisation.

    It also serves `lower_cholesky` and `positive_definite`.

    >>> D = pb.distributions
    >>> D.transform_to(D.constraints.simplex)(pb.zeros(2)).tolist()
    [0.5, 0.5]
    """
    if make := _NOT_BIJECTIVE.get(type(constraint)):
        return make()
    return _find("transform_to", constraint, transform_to)
