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
from functools import lru_cache, reduce
from types import MappingProxyType
from typing import Any, TypeAlias

from pullback._ir.origins import display, format_formula
from pullback._ir.source import here
from pullback._support.cache import cached_property

# An int or a `Size`. Both do the same arithmetic, which a union would not let mypy see.
Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping["Name", Dim]

NO_SIZES: Sizes = MappingProxyType({})
MIN_HINT = 64  # heuristics assume that a symbolic size is at least this
serial = itertools.count().__next__
_memoize = lru_cache(maxsize=1 << 14, typed=True)


class _Atom:
    """A factor of a polynomial's terms."""

    names: frozenset[Name]
    natural = True  # whether it is never negative
    most: Shape = ()  # sizes that it never exceeds
    hint: Any
    origin = ""  # what made it; see `set_origin`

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

    is_local = False  # whether it changes while compiled code runs; see `local_sizes.py`

    def __init__(
        self, text: str, assumed: list[Dim] | None = None, example: int | None = None
    ) -> None:
        super().__init__()
        self.text, self.assumed, self.example = text, assumed, example
        self.names, self.hint = frozenset([self]), max(example or 0, MIN_HINT)
        self.binders: list[Any] = []

    def renamed(self, sizes: Sizes) -> Name:
        """A new name for the same kind of value, in a program with these `sizes` filled in."""
        name = Name(self.text)
        name.origin = self.origin
        name.most, name.is_local = substitute(self.most, sizes), self.is_local
        name.hint = min(self.hint, *map(size_hint, name.most)) if name.most else self.hint
        return name

    def __repr__(self) -> str:
        return _show_origin(self) or self.text


class Applied(_Atom):
    """An opaque function of sizes, called once they are known."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__()
        self.function, self.args, self.names = function, args, names_in(args)
        if function in (operator.floordiv, greatest, least):
            with none_empty(()):
                signs = [surely_at_most(0, x) for x in args]
            self.natural = any(signs) if function is greatest else all(signs)
        self.most = args if function is min else ()

    @cached_property
    def hint(self) -> Any:
        return self.function(*map_sizes(self.args, _hint_argument))

    def __repr__(self) -> str:
        if shown := _show_origin(self):
            return shown
        if self.function is operator.floordiv:
            top, bottom = (f"({x})" if {*" *"} & {*format_formula(x)} else x for x in self.args)
            return f"({top} // {bottom})"
        return f"{self.function.__name__}({', '.join(map(str, self.args))})"


def _show_origin(size: _Atom | Size) -> str:
    return f"<{size.origin}>" if size.origin and not display.formulas else ""


def set_origin(size: Dim, origin: str) -> Dim:
    """Show `size` in errors by what made it, unless something else has made it before."""
    if type(size) is Size:
        size.origin = size.origin or origin
        if atom := size.atom:
            atom.origin = atom.origin or origin
    return size


def _hint_argument(size: Size) -> Any:
    return size.hint if size.atom else abs(size.hint) or 1


_Monomial: TypeAlias = tuple[_Atom, ...]


class Size:
    """A polynomial that is not constant. Equal ones are one object."""

    origin = ""  # what made it; see `set_origin`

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
        if shown := _show_origin(self):
            return shown
        terms = list(self.terms.items())
        if not display.formulas:
            terms.sort(key=lambda term: term[1] < 0)  # `m - n` reads better than `-n + m`
        text = ""
        for term, c in terms:
            product = "*".join(
                [*[str(abs(c))] * (abs(c) != 1 or not term), *sorted(map(str, term))]
            )
            text += ((" - " if c < 0 else " + ") if text else "-" * (c < 0)) + product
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


@_memoize
def _sum(a: Dim, b: Dim) -> Dim:
    return _collect([*_terms(a).items(), *_terms(b).items()])


@_memoize
def _product(a: Dim, b: Dim) -> Dim:
    pairs = itertools.product(_terms(a).items(), _terms(b).items())
    return _collect((s + t, c * d) for (s, c), (t, d) in pairs)


@_memoize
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


@_memoize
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

    An exported program has no Python, so `_export/native/formulas.py` traces the function. That
    follows integer arithmetic and comparisons, but no floats and no call of `int`.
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


def greatest(a: Dim, b: Dim) -> Dim:
    """`larger`, for integers of any sign."""
    if surely_at_most(a, b) or surely_at_most(b, a):
        return b if surely_at_most(a, b) else a
    return _extreme(greatest, a, b)


def least(a: Dim, b: Dim) -> Dim:
    """`smaller`, for integers of any sign."""
    if surely_at_most(a, b) or surely_at_most(b, a):
        return a if surely_at_most(a, b) else b
    return _extreme(least, a, b)


def _extreme(which: Callable[..., Any], a: Dim, b: Dim) -> Dim:
    return defer(which, *sorted((a, b), key=format_formula))


class _Known(threading.local):
    least: Mapping[_Atom, int] = {}


_known = _Known()


@contextmanager
def none_empty(sizes: Iterable[Size]) -> Iterator[None]:
    """Within this block, proofs may use that these sizes are at least 1."""
    before, floors = _known.least, dict[_Atom, int]()
    for size in sizes:
        (term, factor), *more = size.terms.items()
        if factor > 0 and not any(other for other, _ in more):
            lowest = -((size.terms.get((), 0) - 1) // factor)  # of the term's product
            for atom in term:
                floors[atom] = max(floors.get(atom, 0), lowest if len(term) == 1 else lowest > 0)
    _known.least = floors
    try:
        yield
    finally:
        _known.least = before


def _never_negative(size: Dim, floors: Mapping[_Atom, int] = {}) -> bool:
    if type(size) is not Size:
        return bool(size >= 0)
    if not all(atom.natural for term in size.terms for atom in term):
        return False
    if min(size.terms.values()) < 0 and floors:
        size = size.evaluate(lambda atom: atom.size + floors.get(atom, 0))
    return min(_terms(size).values()) >= 0


def surely_at_most(a: Dim, b: Dim) -> bool:
    if _never_negative(room := b - a, _known.least):
        return True
    if type(room) is not Size:
        return False
    if bounded := find_bounded(room):
        excess = upper_bound(-room, bounded)
        if excess is not None and surely_at_most(excess, 0):
            return True
    atom = a.atom if type(a) is Size else None
    return atom is not None and any(surely_at_most(most, b) for most in atom.most)


def find_bounded(size: Dim) -> frozenset[Name]:
    """Its names that have a bound, as a loop's counter does, and those in these bounds."""
    found = frozenset([name for name in names_in(size) if name.most])
    return found.union(*(find_bounded(name.most) for name in found))


@_memoize
def upper_bound(size: Dim, names: frozenset[Name]) -> Dim | None:
    """A size without these `names` that is never less, if there is one."""
    with none_empty(()):  # the answer is kept, and so may assume nothing
        return _eliminate(size, names)


def _eliminate(size: Dim, names: frozenset[Name]) -> Dim | None:
    """The newest name goes first, as in Fourier-Motzkin, since its bound only has older ones."""
    atoms = {atom for term in _terms(size) for atom in term if not names.isdisjoint(atom.names)}
    if not atoms:
        return size
    atom: Any = max(atoms, key=lambda x: (max(name.serial for name in x.names), x.serial))
    slope, rest = _factor_out(size, atom)
    rises, falls = _never_negative(slope), _never_negative(-slope)
    if not (rises or falls) or (names_in(slope) & atom.names and not atom.natural):
        return _bound_by_terms(size, names)
    if type(atom) is Name:
        end = (*atom.most, None)[0] if rises else 0
        return None if end is None else upper_bound(rest + slope * end, names)
    if atom.function in (operator.floordiv, ceiling):
        return _bound_quotient(atom, slope, rest, names)
    if atom.function not in (min, max, least, greatest):
        return upper_bound(rest, names) if falls and atom.natural else None
    bounds = [upper_bound(rest + slope * x, names) for x in atom.args]
    if rises == (atom.function in (max, greatest)):
        return None if None in bounds else reduce(greatest, bounds)
    known = [x for x in bounds if x is not None]
    return reduce(least, known) if known else None


def _factor_out(size: Size, atom: _Atom) -> tuple[Dim, Dim]:
    """`size == slope * atom + rest`, where `rest` lacks the atom."""
    terms = ((term, term.index(atom), c) for term, c in size.terms.items() if atom in term)
    slope = _collect((term[:at] + term[at + 1 :], c) for term, at, c in terms)
    return slope, size - slope * atom.size


def _bound_by_terms(size: Size, names: frozenset[Name]) -> Dim | None:
    if len(size.terms) == 1:
        return None
    bounds = [upper_bound(_collect([term]), names) for term in size.terms.items()]
    return None if None in bounds else reduce(operator.add, bounds)


def _bound_quotient(atom: Applied, slope: Dim, rest: Dim, names: frozenset[Name]) -> Dim | None:
    top, bottom = atom.args
    if atom.function is ceiling:
        top += bottom - 1
    rises = _never_negative(slope)
    if type(bottom) is type(slope) is int and bottom > 0:  # this keeps `i - i // 4 * 4` below 4
        scaled = upper_bound(bottom * rest + slope * (top if rises else top - bottom + 1), names)
        return None if scaled is None else scaled // bottom
    if not atom.natural:
        return None
    if rises and names.isdisjoint(names_in(bottom)):
        most = upper_bound(top, names)
        return None if most is None else upper_bound(rest + slope * (most // bottom), names)
    return upper_bound(rest + slope * atom.args[0] * rises, names)


def at_most(a: Dim, b: Dim, likely: bool | None = None) -> bool | None:
    """Whether `a <= b`: proved, or else assumed, or else None.

    `likely` is what to assume of names that have no example value.
    """
    if type(a) is type(b) is int:
        return bool(a <= b)
    if surely_at_most(a, b) or surely_at_most(b + 1, a):
        return surely_at_most(a, b)
    room = b - a
    if bounded := find_bounded(room):  # a guard on the other sizes may still settle it
        excess = upper_bound(-room, bounded)
        guarded = excess is not None and all(x.example is not None for x in names_in(excess))
        return (guarded and at_most(excess, 0)) or None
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


def map_sizes(value: Any, change: Callable[[Size], Any]) -> Any:
    if type(value) is tuple:
        return tuple([map_sizes(item, change) for item in value])
    return change(value) if type(value) is Size else value


_REBUILT: dict[Any, Callable[..., Any]] = {
    operator.floordiv: operator.floordiv,
    max: larger,
    min: smaller,
    greatest: greatest,
    least: least,
}


def substitute(value: Any, sizes: Sizes) -> Any:
    """`value`, a size or nested tuples that hold sizes, with the given names filled in."""

    def value_of(atom: Any) -> Any:
        if type(atom) is Name:
            return sizes[atom] if atom in sizes else atom.size  # noqa: SIM401 (it is costly)
        args, rebuild = substitute(atom.args, sizes), _REBUILT.get(atom.function)
        new = rebuild(*args) if rebuild else defer(atom.function, *args)
        return set_origin(new, atom.origin) if atom.origin else new

    return map_sizes(value, lambda size: size.evaluate(value_of))
