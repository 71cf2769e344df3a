"""Sizes: integers, or polynomials in named non-negative integers."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

# An int or a `Size`. Both do the same arithmetic, which a union would not let mypy see.
Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]


class _Quotient(NamedTuple):
    top: Dim
    bottom: Dim

    def __str__(self) -> str:
        return f"(({self.top}) // ({self.bottom}))"


_Monomial: TypeAlias = tuple[str | _Quotient, ...]


class Size:
    """A size that is not known yet. Equal polynomials are equal; order must be provable."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[_Monomial, int]) -> None:
        self.terms = terms

    @staticmethod
    def named(name: str) -> Size:
        return Size({(name,): 1})

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        theirs = _terms(other).items()
        return _collect((a + b, c * d) for a, c in self.terms.items() for b, d in theirs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        (divisor, scale), *more = _terms(other).items()
        needed = Counter(divisor)
        if not more and all(c % scale == 0 and needed <= Counter(m) for m, c in self.terms.items()):
            rest = ((Counter(m) - needed, c // scale) for m, c in self.terms.items())
            return _collect((tuple(m.elements()), c) for m, c in rest)
        return Size({(_Quotient(self, other),): 1})

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rfloordiv__(self, other: int) -> Dim:
        return Size({(_Quotient(other, self),): 1}) if other else 0

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __ge__(self, other: Dim) -> bool:
        if _never_negative(self - other):
            return True
        if _never_negative(other - self - 1):
            return False
        raise ValueError(f"cannot tell for all sizes whether {self} >= {other}")

    def __gt__(self, other: Dim) -> bool:
        return bool(self >= other + 1)

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        if _never_negative(self - 1) or _never_negative(-self - 1):
            return True
        raise ValueError(f"cannot tell for all sizes whether {self} is 0")

    def __repr__(self) -> str:
        products = (
            "*".join(map(str, monomial if c == 1 and monomial else (c, *monomial)))
            for monomial, c in self.terms.items()
        )
        return " + ".join(products).replace("+ -", "- ")


def _terms(size: Dim) -> dict[_Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def _collect(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    total: Counter[_Monomial] = Counter()
    for monomial, coefficient in terms:
        total[tuple(sorted(monomial, key=str))] += coefficient
    kept = {m: total[m] for m in sorted(total, key=lambda m: (-len(m), str(m))) if total[m]}
    return Size(kept) if any(kept) else total[()]


def _never_negative(size: Dim) -> bool:
    terms = _terms(size)
    quotients = (atom for monomial in terms for atom in monomial if isinstance(atom, _Quotient))
    return min(terms.values()) >= 0 and all(all(map(_never_negative, q)) for q in quotients)


def _atom(atom: str | _Quotient, sizes: Mapping[str, Dim]) -> Dim:
    if isinstance(atom, str):
        return sizes[atom] if atom in sizes else Size.named(atom)
    return substitute(atom.top, sizes) // substitute(atom.bottom, sizes)


def substitute(value: Any, sizes: Mapping[str, Dim]) -> Any:
    """`value`, a size or nested tuples that hold sizes, with the given names filled in."""
    if isinstance(value, Size):
        return sum(c * math.prod(_atom(a, sizes) for a in m) for m, c in value.terms.items())
    return tuple(substitute(item, sizes) for item in value) if type(value) is tuple else value


def as_size(what: str, value: Any) -> Dim:
    """A size that the user gave."""
    if isinstance(value, Size):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if (size := operator.index(value)) < 0:
        raise ValueError(f"{what} must not be negative, but is {size}")
    return size


def broadcast_shapes(operation: str, *shapes: Shape) -> Shape:
    """NumPy's broadcasting. A symbolic size is never taken for 1."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"{operation}: the shapes {listed} do not broadcast together")
    return tuple(result)


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
