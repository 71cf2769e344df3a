"""What a formula may use beside operators, and its meaning on NumPy."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from pullback._primitives import special

Real: TypeAlias = Any  # an array, or a value of a kernel
Mask: TypeAlias = Any
State: TypeAlias = Sequence[Real]
Table: TypeAlias = Sequence[Sequence[float]]

NEGLIGIBLE = 2.0**-55  # beside 1, in float64
FORMULAS: dict[str, Callable[..., Real]] = {}


def formula(function: Callable[..., Real]) -> Callable[..., Real]:
    """`function(xp, *params, *operands)` is the meaning of the primitive of its name."""
    FORMULAS[function.__name__] = function
    return function


@cache
def bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * bernoulli(k) for k in range(n))
    return Fraction(-earlier, n + 1) if n else Fraction(1)


class Arithmetic:
    """The operations on arrays of one shape. The compiler overrides them all."""

    exp: Any = np.exp
    expm1: Any = np.expm1
    log: Any = np.log
    log1p: Any = np.log1p
    sqrt: Any = np.sqrt
    sin: Any = np.sin
    cos: Any = np.cos
    rint: Any = np.rint
    power: Any = np.power
    equal: Any = np.equal
    where: Any = staticmethod(np.where)
    gammaln: Any = staticmethod(special.gammaln)
    polygamma: Any = staticmethod(special.polygamma)

    def full(self, like: Real, number: float) -> Real:
        return np.full_like(like, number)[()]

    def polynomial(self, x: Real, coefficients: Sequence[float]) -> Real:
        """The lowest power comes first."""
        total = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = total * x + coefficient
        return total

    def multiply_add(self, a: Real, b: Real, c: Real) -> Real:
        return a * b + c

    def exact_product(self, a: Real, b: Real) -> tuple[Real, Real]:
        """The rounded product, and what the rounding lost (Dekker)."""
        product, (a, a_low), (b, b_low) = a * b, _halves(a), _halves(b)
        return product, a * b - product + a * b_low + a_low * b + a_low * b_low

    def patch(self, rare: Mask, usual: Real, compute: Callable[[], Real]) -> Real:
        """`usual`, but `compute()` where `rare`. That only runs if it is needed."""
        result: Real = np.where(rare, compute(), usual) if rare.any() else np.asarray(usual)
        return result[()]

    def iterate(self, step: Callable[..., tuple[State, Mask]], state: State, active: Mask) -> State:
        """Repeat `state, goes_on = step(count, *state)`, from 1, where each element is active."""
        count = 0.0
        while active.any():
            new, goes_on = step(count := count + 1, *state)
            if not active.all():
                new = [np.where(active, x, old) for x, old in zip(new, state, strict=True)]
            state, active = new, active & goes_on
        return state

    def total(self, term: Callable[..., Real], columns: Table, like: Real) -> Real:
        """The sum of `term(*row)` over the rows of a table."""
        if like.size > 1024:  # all rows at once would take much memory, and save no time
            return sum(term(*row) for row in zip(*columns, strict=True))
        terms = term(*(np.reshape(column, (-1, *[1] * like.ndim)) for column in columns))
        return np.cumsum(terms, axis=0)[-1]  # in order, so that the size does not change the bits


def _halves(x: Real) -> tuple[Real, Real]:
    fraction, exponent = np.frexp(x)
    high = np.ldexp(np.trunc(fraction * 2.0**26), exponent - 26)
    return high, x - high


def either(
    xp: Arithmetic, test: Mask, yes: Callable[[], Real], no: Callable[[], Real], like: Real
) -> Real:
    """Like `where`, but a side that no element needs does not run."""
    return xp.patch(~test, xp.patch(test, like, yes), no)
