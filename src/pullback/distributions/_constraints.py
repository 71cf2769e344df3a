"""The sets that parameters and samples lie in."""

import math
from numbers import Real
from typing import Any

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.random._multivariate import is_symmetric


class Constraint:
    """A set of values. Each takes up the last `event_dim` axes of a tensor.

    A subclass defines `check`. Its `repr` ends the sentence "the scale must be ..." in errors.

    >>> pb.distributions.constraints.positive.check([2.0, 0.0]).tolist()
    [True, False]
    """

    is_discrete = False
    event_dim = 0

    def check(self, value: Any) -> Tensor:
        """Whether each value is in the set."""
        raise NotImplementedError(f"{type(self).__name__} does not define check")

    def __repr__(self) -> str:
        return f"in {type(self).__name__}"


def _is_infinite(bound: Any) -> bool:
    return isinstance(bound, Real) and math.isinf(bound)


class Interval(Constraint):
    """The numbers between two bounds, which may be tensors. `ends` says which belong to it."""

    def __init__(self, lower_bound: Any, upper_bound: Any, ends: str = "[]") -> None:
        self.lower_bound, self.upper_bound, self.ends = lower_bound, upper_bound, ends
        self.has_lower, self.has_upper = (
            not _is_infinite(lower_bound),
            not _is_infinite(upper_bound),
        )

    def check(self, value: Any) -> Tensor:
        x = pb.asarray(value)
        above = x >= self.lower_bound if self.ends[0] == "[" else x > self.lower_bound
        below = x <= self.upper_bound if self.ends[1] == "]" else x < self.upper_bound
        fits = pb.logical_and(above, below)
        may_be_fraction = self.is_discrete and pb.isdtype(x.dtype, "real floating")
        return pb.logical_and(fits, x == pb.floor(x)) if may_be_fraction else fits

    def __repr__(self) -> str:
        bounds = {"its lower bound": self.lower_bound, "its upper bound": self.upper_bound}
        low, high = (f"{x:g}" if isinstance(x, int | float) else k for k, x in bounds.items())
        kind = "a whole number " if self.is_discrete else ""
        return f"{kind}in {self.ends[0]}{low}, {high}{self.ends[1]}"


class IntegerInterval(Interval):
    is_discrete = True


class IndependentConstraint(Constraint):
    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Any) -> Tensor:
        axes = tuple(range(-self.reinterpreted_batch_ndims, 0))
        return pb.all(self.base_constraint.check(value), axis=axes)

    def __repr__(self) -> str:
        return repr(self.base_constraint)


class Simplex(Constraint):
    event_dim = 1

    def check(self, value: Any) -> Tensor:
        x = pb.asarray(value) * 1.0
        # Numbers that were rounded to float32 pass in any type.
        slack = max(1e-5, 2 * float(pb.finfo(x.dtype).eps))
        total = pb.sum(pb.astype(x, pb.float64), axis=-1)
        return pb.logical_and(pb.all(x >= 0, axis=-1), pb.abs(total - 1) <= slack)

    def __repr__(self) -> str:
        return "a vector that is not negative and sums to 1"


class Counts(Constraint):
    is_discrete, event_dim = True, 1

    def __init__(self, least: Any, most: Any) -> None:
        self.total = Interval(least, most)

    def check(self, value: Any) -> Tensor:
        whole = pb.all(nonnegative_integer.check(value), axis=-1)
        return pb.logical_and(whole, self.total.check(pb.sum(value, axis=-1)))

    def __repr__(self) -> str:
        return f"a vector of counts whose sum is {self.total}"


class LowerCholesky(Constraint):
    event_dim = 2

    def check(self, value: Any) -> Tensor:
        x = pb.asarray(value)
        is_lower = pb.all(pb.tril(x) == x, axis=(-2, -1))
        return pb.logical_and(is_lower, pb.all(pb.linalg.diagonal(x) > 0, axis=-1))

    def __repr__(self) -> str:
        return "lower triangular with a positive diagonal"


class PositiveDefinite(Constraint):
    event_dim = 2

    def check(self, value: Any) -> Tensor:
        x = pb.stop_gradient(pb.asarray(value) * 1.0)
        lowest = pb.linalg.eigvalsh(pb.where(pb.isfinite(x), x, 0))[..., 0]
        return pb.logical_and(is_symmetric(x), lowest > 0)

    def __repr__(self) -> str:
        return "symmetric and positive definite"


def interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """The numbers from one bound to the other, both included."""
    return Interval(lower_bound, upper_bound)


def half_open_interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """The numbers from the lower bound up to, but without, the upper."""
    return Interval(lower_bound, upper_bound, "[)")


def greater_than(lower_bound: Any) -> Constraint:
    """The finite numbers above a bound."""
    return Interval(lower_bound, math.inf, "()")


def greater_than_eq(lower_bound: Any) -> Constraint:
    """The finite numbers from a bound on."""
    return Interval(lower_bound, math.inf, "[)")


def less_than(upper_bound: Any) -> Constraint:
    """The finite numbers below a bound."""
    return Interval(-math.inf, upper_bound, "()")


def integer_interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """The whole numbers from one bound to the other, both included."""
    return IntegerInterval(lower_bound, upper_bound)


def multinomial(upper_bound: Any) -> Constraint:
    """Vectors of counts that sum to `upper_bound` or less."""
    return Counts(0, upper_bound)


def independent(base_constraint: Constraint, reinterpreted_batch_ndims: int) -> Constraint:
    """Takes the values along that many more axes as one, which is in the set if all of them are."""
    if not reinterpreted_batch_ndims:
        return base_constraint
    return IndependentConstraint(base_constraint, reinterpreted_batch_ndims)


real = interval(-math.inf, math.inf)
real_vector = independent(real, 1)
positive = greater_than(0.0)
nonnegative = greater_than_eq(0.0)
unit_interval = interval(0.0, 1.0)
boolean = integer_interval(0, 1)
nonnegative_integer: Constraint = IntegerInterval(0, math.inf, "[)")
positive_integer: Constraint = IntegerInterval(1, math.inf, "[)")
simplex: Constraint = Simplex()
one_hot: Constraint = Counts(1, 1)
lower_cholesky: Constraint = LowerCholesky()
positive_definite: Constraint = PositiveDefinite()
