"""Index expressions. Every index is a linear form, so that a view is only arithmetic."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pullback._ir.sizes import Dim, Shape, divide_sizes, exact_ratio, row_major, surely_at_most


class Form(NamedTuple):
    """A constant, plus multiples of atoms: a loop's counter, or `~n` for the value of op n."""

    constant: Dim = 0
    terms: tuple[tuple[int, Dim], ...] = ()


Index = tuple[Form, ...]


def combination(parts: Iterable[tuple[Form, int]], constant: int = 0) -> Form:
    terms: dict[int, int] = {}
    for form, factor in parts:
        constant += form.constant * factor
        for atom, coefficient in form.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * factor
    return Form(constant, tuple(sorted(term for term in terms.items() if term[1])))


def flatten(index: Index, shape: Shape) -> Form:
    return combination(zip(index, row_major(tuple(shape)), strict=True))


def broadcast_index(index: Index, shape: Shape) -> Index:
    """Where an operand of this shape is read, for a result at `index`."""
    aligned = index[len(index) - len(shape) :]
    return tuple(Form() if size == 1 else form for form, size in zip(aligned, shape, strict=True))


class SplitLoop(Exception):  # noqa: N818 (it is a request, not an error)
    """The loop `args[0]` crosses a boundary between axes, every `args[1]` steps."""


def stays_below(start: Dim, loops: Iterable[tuple[Dim, Dim]], limit: Dim) -> bool:
    """Whether loops, each a stride and an extent, surely keep an index from 0 to below `limit`."""
    low = high = start
    for stride, extent in loops:
        if surely_at_most(0, stride):
            high += stride * (extent - 1)
        elif surely_at_most(stride, 0):
            low += stride * (extent - 1)
        else:
            return False
    return surely_at_most(0, low) and surely_at_most(high + 1, limit)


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
