"""Affine indices, which make a view only arithmetic. Any other index is an op, and an atom here."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pullback._ir.loop_ops import Access
from pullback._ir.shapes import row_major
from pullback._ir.sizes import Dim, Shape, divide_sizes, exact_ratio, surely_at_most


class Form(NamedTuple):
    """A constant, plus multiples of atoms: a loop's counter, or `~n` for the value of op n."""

    constant: Dim = 0
    terms: tuple[tuple[int, Dim], ...] = ()


Index = tuple[Form, ...]


def combine_forms(parts: Iterable[tuple[Form, int]], constant: int = 0) -> Form:
    terms: dict[int, int] = {}
    for form, factor in parts:
        constant += form.constant * factor
        for atom, coefficient in form.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * factor
    return Form(constant, tuple(sorted(term for term in terms.items() if term[1])))


def flatten(index: Index, shape: Shape) -> Form:
    return combine_forms(zip(index, row_major(tuple(shape)), strict=True))


def broadcast_index(index: Index, shape: Shape) -> Index:
    """Where an operand of this shape is read, for a result at `index`."""
    aligned = index[len(index) - len(shape) :]
    return tuple(Form() if size == 1 else form for form, size in zip(aligned, shape, strict=True))


def index_into_window(index: Index, window: Iterable[tuple[Dim, Dim, Dim]]) -> Index:
    return tuple(
        combine_forms([(form, step)], start)
        for form, (start, step, _) in zip(index, window, strict=True)
    )


def address(
    at: Form, loops: int, access: Access, more: Iterable[int] = ()
) -> tuple[list[int], Access]:
    """The operands and the attribute of an op that makes such an `access` to the element `at`."""
    strides, computed = [0] * loops, {}
    for atom, coefficient in at.terms:
        if atom < 0:
            computed[~atom] = coefficient
        else:
            strides[atom] = coefficient
    place = access.buffer, at.constant, tuple(strides), tuple(computed.values())
    return [*computed, *more], Access(*place, *access[4:])


class SplitLoop(Exception):  # noqa: N818 (it is a request, not an error)
    """The loop `args[0]` crosses a boundary between axes, every `args[1]` steps."""


def find_range(
    form: Form, ends_of: Callable[[int], tuple[Dim, Dim] | None]
) -> tuple[Dim, Dim] | None:
    """The least and the greatest value, from those of the atoms. None if that cannot be told."""
    low = high = form.constant
    for atom, factor in form.terms:
        rises = surely_at_most(0, factor)
        if (ends := ends_of(atom)) is None or not (rises or surely_at_most(factor, 0)):
            return None
        low, high = low + factor * ends[not rises], high + factor * ends[rises]
    return low, high


def is_within(ends: tuple[Dim, Dim] | None, limit: Dim) -> bool:
    return ends is not None and surely_at_most(0, ends[0]) and surely_at_most(ends[1] + 1, limit)


def stays_below(start: Dim, loops: Iterable[tuple[Dim, Dim]], limit: Dim) -> bool:
    """Whether loops, each a stride and an extent, surely keep an index from 0 to below `limit`."""
    pairs = list(loops)
    form = Form(start, tuple(enumerate(stride for stride, _ in pairs)))
    return is_within(find_range(form, lambda loop: (0, pairs[loop][1] - 1)), limit)


def unflatten(flat: Form, shape: Shape, extent_of: Callable[[int], Dim]) -> Index | None:
    """The index at a row-major position, or None if that is not surely linear."""
    strides = row_major(tuple(shape))
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    terms: list[list[tuple[int, Dim]]] = [[] for _ in shape]
    for atom, coefficient in flat.terms:
        sign = 1 if surely_at_most(0, coefficient) else -1
        axis = next((a for a in axes if surely_at_most(strides[a], sign * coefficient)), None)
        if axis is None or (step := exact_ratio(sign * coefficient, strides[axis])) is None:
            return None
        if not surely_at_most(step * ((extent := extent_of(atom)) - 1) + 1, shape[axis]):
            period = exact_ratio(shape[axis], step)
            if atom < 0 or period in (None, 1) or exact_ratio(extent, period) in (None, 1):
                return None
            raise SplitLoop(atom, period)
        terms[axis].append((atom, sign * step))
    index, rest = [Form()] * len(shape), flat.constant
    for axis in axes:
        digit, rest = divide_sizes(rest, strides[axis])
        index[axis] = Form(digit, tuple(terms[axis]))
        # Digits are unique, so this is the right index as long as none over- or underflows.
        if not stays_below(digit, ((s, extent_of(a)) for a, s in terms[axis]), shape[axis]):
            return None
    return None if rest else tuple(index)
