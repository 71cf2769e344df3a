"""Sizes: integers, or polynomials in integers that are not known yet.

A `Size` stands for all its values at once. It equals only itself, and so is never 0 or 1: code
that tests for those takes its general path, which must be right for them too. Order has to be
proved, or else assumed; see `Name`.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from types import MappingProxyType
from typing import Any, TypeAlias

from pullback._ir.source import here
from pullback._support.cache import cached_property

# An int or a `Size`. Both do the same arithmetic, which a union would not let mypy see.
Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping["Name", Dim]

NO_SIZES: Sizes = MappingProxyType({})
MIN_HINT = 64  # heuristics assume that a symbolic size is at least this
serial = itertools.count().__next__
_remembered = lru_cache(maxsize=1 << 14, typed=True)


class _Atom:
    """A factor of a polynomial's terms."""

    names: frozenset[Name]
    natural = True  # whether it is never negative
    most: Shape = ()  # sizes that it never exceeds
    hint: Any

    def __init__(self) -> None:
        self.serial = serial()
        # Interns the sizes built on it, so that equal ones are identical.
        self.made: dict[Any, Any] = {}

    @property
    def size(self) -> Dim:
        return _collect([((self,), 1)])


class Name(_Atom):
    """An integer that is not negative. Two names are different, even if they read the same.

    If it has a list of what is `assumed`, a comparison that cannot be proved is answered for its
    `example` value, and noted there as a size that must not be negative. A name without that list
    depends on data, and `binders` are the nodes that find its value.
    """

    def __init__(
        self, text: str, assumed: list[Dim] | None = None, example: int | None = None
    ) -> None:
        super().__init__()
        self.text, self.assumed, self.example = text, assumed, example
        self.names, self.hint = frozenset([self]), max(example or 0, MIN_HINT)
        self.binders: list[Any] = []

    def __repr__(self) -> str:
        return self.text


class Applied(_Atom):
    """An opaque function of sizes, called once they are known."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__()
        self.function, self.args, self.names = function, args, names_in(args)
        if function is operator.floordiv:
            self.natural = all(map(_never_negative, args))
        self.most = args if function is min else ()

    @cached_property
    def hint(self) -> Any:
        return self.function(*_map_sizes(self.args, _hint_argument))

    def __repr__(self) -> str:
        if self.function is operator.floordiv:
            top, bottom = (f"({x})" if " " in str(x) or "*" in str(x) else x for x in self.args)
            return f"({top} // {bottom})"
        return f"{self.function.__name__}({', '.join(map(str, self.args))})"


def _hint_argument(size: Size) -> Any:
    return size.hint if size.atom else abs(size.hint) or 1


_Monomial: TypeAlias = tuple[_Atom, ...]


class Size:
    """A polynomial that is not constant. Equal ones are one object."""

    def __init__(self, terms: dict[_Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def names(self) -> frozenset[Name]:
        return frozenset().union(*(atom.names for term in self.terms for atom in term))

    @cached_property
    def hint(self) -> Any:
        return self.evaluate(operator.attrgetter("hint"))

    @property
    def atom(self) -> _Atom | None:
        """The one atom that it is, if it is no more than that."""
        (term, factor), *more = self.terms.items()
        return term[0] if len(term) == factor == 1 and not more else None

    def evaluate(self, value_of: Callable[[Any], Any]) -> Any:
        if atom := self.atom:
            return value_of(atom)
        return sum(math.prod(map(value_of, term), start=c) for term, c in self.terms.items())

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other) if type(other) in _WHOLE else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other) if type(other) in _WHOLE else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __index__(self) -> int:
        raise TypeError(
            f"the size {self} is symbolic, and has no value yet, at {here().quote()}\nUse it in "
            "shapes, slices and arithmetic; `x.shape[0]` in place of `len(x)`, `n ** 0.5` in "
            "place of `math.sqrt(n)`, and pb.scan in place of `range(n)`."
        )

    def __ge__(self, other: Dim) -> bool:
        if (answer := at_most(other, self)) is None:
            raise ValueError(f"cannot tell for all sizes whether {self} >= {other}")
        return answer

    def __gt__(self, other: Dim) -> bool:
        return bool(self >= other + 1)

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __repr__(self) -> str:
        products = (
            "*".join([*[str(c)] * (c != 1 or not term), *sorted(map(str, term))])
            for term, c in self.terms.items()
        )
        text = " + ".join(products).replace("-1*", "-").replace("+ -", "- ")
        return text[1:-1] if self.atom and text.startswith("(") else text


_WHOLE = (int, bool, Size)


def _terms(size: Dim) -> dict[_Monomial, int]:
    return size.terms if type(size) is Size else {(): size}


def _collect(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    total: dict[_Monomial, int] = {}
    for term, factor in terms:
        term = tuple(sorted(term, key=operator.attrgetter("serial")))
        total[term] = total.get(term, 0) + factor
    order = sorted(filter(total.get, total), key=lambda t: (-len(t), [a.serial for a in t]))
    kept = {term: total[term] for term in order}  # the highest degree comes first
    if not any(kept):
        return total.get((), 0)
    return order[0][0].made.setdefault(tuple(kept.items()), Size(kept))


@_remembered
def _sum(a: Dim, b: Dim) -> Dim:
    return _collect([*_terms(a).items(), *_terms(b).items()])


@_remembered
def _product(a: Dim, b: Dim) -> Dim:
    pairs = itertools.product(_terms(a).items(), _terms(b).items())
    return _collect((s + t, c * d) for (s, c), (t, d) in pairs)


@_remembered
def divide_sizes(top: Dim, bottom: Dim) -> tuple[Dim, Dim]:
    """Long division: `top == whole * bottom + rest`. Only for ints is `rest` sure to be small."""
    leading, scale = next(iter(_terms(bottom).items()))
    for term, factor in _terms(top).items():
        left = list(term)
        if factor // scale and all(left.count(atom) >= leading.count(atom) for atom in leading):
            for atom in leading:
                left.remove(atom)
            part = _collect([(tuple(left), factor // scale)])
            whole, rest = divide_sizes(top - part * bottom, bottom)
            return part + whole, rest
    return 0, top


def exact_ratio(top: Dim, bottom: Dim) -> Dim | None:
    """`top / bottom`, if that is whole for all sizes."""
    whole, rest = divide_sizes(top, bottom)
    return None if rest else whole


@_remembered
def _quotient(top: Dim, bottom: Dim) -> Dim:
    whole, rest = divide_sizes(top, bottom)
    if type(bottom) is Size and rest:
        return defer(operator.floordiv, top, bottom)
    if rest and bottom < 0:
        return -top // -bottom
    return whole + (defer(operator.floordiv, rest, bottom) if rest else 0)


def ceiling(top: Dim, bottom: Dim) -> Dim:
    """`top / bottom`, rounded up. It takes a kernel's values too, if they are not negative."""
    return (top + bottom - 1) // bottom


def round_up(size: Dim, unit: Dim) -> Dim:
    return ceiling(size, unit) * unit


def common_divisor(a: Dim, b: Dim) -> Dim:
    if exact_ratio(a, b) or exact_ratio(b, a):
        return b if exact_ratio(a, b) else a
    return math.gcd(*_terms(a).values(), *_terms(b).values())


def defer(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`: now, or when the sizes among them are known. A number that it gives
    must not be negative.
    """
    if not (names := names_in(args)):
        return function(*args)
    newest = max(names, key=operator.attrgetter("serial"))
    return newest.made.setdefault((function, args), Applied(function, args)).size


def larger(a: Dim, b: Dim) -> Dim:
    """The greater of two sizes, of which one is not negative, with nothing assumed."""
    return b if surely_at_most(a, b) else a if surely_at_most(b, a) else _extreme(max, a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    """The lesser of two sizes that are not negative, with nothing assumed."""
    return a if surely_at_most(a, b) else b if surely_at_most(b, a) else _extreme(min, a, b)


def _extreme(which: Callable[..., Any], a: Dim, b: Dim) -> Dim:
    return defer(which, *sorted((a, b), key=str))


class _Known(threading.local):
    least: Mapping[_Atom, int] = {}


_known = _Known()


@contextmanager
def none_empty(sizes: Iterable[Size]) -> Iterator[None]:
    """Within this block, proofs may use that these sizes are at least 1."""
    before, least = _known.least, dict[_Atom, int]()
    for size in sizes:
        (term, factor), *more = size.terms.items()
        if factor > 0 and not any(other for other, _ in more):
            lowest = -((size.terms.get((), 0) - 1) // factor)  # of the term's product
            for atom in term:
                least[atom] = max(least.get(atom, 0), lowest if len(term) == 1 else lowest > 0)
    _known.least = least
    try:
        yield
    finally:
        _known.least = before


def _never_negative(size: Dim, least: Mapping[_Atom, int] = {}) -> bool:
    if type(size) is not Size:
        return bool(size >= 0)
    if not all(atom.natural for term in size.terms for atom in term):
        return False
    if min(size.terms.values()) < 0 and least:
        size = size.evaluate(lambda atom: atom.size + least.get(atom, 0))
    return min(_terms(size).values()) >= 0


def surely_at_most(a: Dim, b: Dim) -> bool:
    if _never_negative(b - a, _known.least):
        return True
    atom = a.atom if type(a) is Size else None
    return atom is not None and any(surely_at_most(most, b) for most in atom.most)


def at_most(a: Dim, b: Dim, likely: bool | None = None) -> bool | None:
    """Whether `a <= b`: proved, or else assumed, or else None.

    `likely` is what to assume of names that have no example value.
    """
    if type(a) is type(b) is int:
        return bool(a <= b)
    if surely_at_most(a, b) or surely_at_most(b + 1, a):
        return surely_at_most(a, b)
    room = b - a
    assumed, *others = {id(name.assumed): name.assumed for name in room.names}.values()
    if assumed is None or others:
        return None
    if all(name.example is not None for name in room.names):
        answer = example(room) >= 0
    else:
        answer = room.hint >= 0 if likely is None else likely
    if (condition := room if answer else -room - 1) not in assumed:
        assumed.append(condition)
    return bool(answer)


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal, where taking them for different would change a result."""
    return bool(a == b or (a - b) * (a - b) <= 0)


def example(size: Size) -> int:
    value: int = substitute(size, {name: name.example for name in size.names})
    return value


def size_hint(size: Dim) -> int:
    """A value for heuristics. That of a `Size` is never small, so no plan relies on it being so."""
    value: int = max(abs(size.hint), 17) if type(size) is Size else size
    return value


_NO_NAMES: frozenset[Name] = frozenset()


def names_in(value: Any) -> frozenset[Name]:
    """The names in a size, or in nested tuples that hold sizes."""
    if type(value) is Size:
        return value.names
    found = _NO_NAMES
    for item in value if type(value) is tuple else ():
        if type(item) is not int and type(item) in (Size, tuple):
            found |= names_in(item)
    return found


def _map_sizes(value: Any, change: Callable[[Size], Any]) -> Any:
    if type(value) is tuple:
        return tuple([_map_sizes(item, change) for item in value])
    return change(value) if type(value) is Size else value


_REBUILT: dict[Any, Callable[..., Any]] = {
    operator.floordiv: operator.floordiv,
    max: larger,
    min: smaller,
}


def substitute(value: Any, sizes: Sizes) -> Any:
    """`value`, a size or nested tuples that hold sizes, with the given names filled in."""

    def value_of(atom: Any) -> Any:
        if type(atom) is Name:
            return sizes[atom] if atom in sizes else atom.size  # noqa: SIM401 (it is costly)
        args, rebuild = substitute(atom.args, sizes), _REBUILT.get(atom.function)
        return rebuild(*args) if rebuild else defer(atom.function, *args)

    return _map_sizes(value, lambda size: size.evaluate(value_of))


def as_size(what: str, value: Any) -> Dim:
    """A size that the user gave."""
    if type(value := getattr(value, "symbolic", value)) is Size:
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
