"""Index expressions. Every index is a linear form, so that a view is only arithmetic."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pullback._graph.sizes import row_major


class Form(NamedTuple):
    """A constant, plus multiples of atoms: a loop's counter, or `~n` for the value of op n."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()


Index = tuple[Form, ...]


def combination(parts: Iterable[tuple[Form, int]], constant: int = 0) -> Form:
    terms: dict[int, int] = {}
    for form, factor in parts:
        constant += form.constant * factor
        for atom, coefficient in form.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * factor
    return Form(constant, tuple(sorted(term for term in terms.items() if term[1])))


def flatten(index: Index, shape: Sequence[int]) -> Form:
    return combination(zip(index, row_major(tuple(shape)), strict=True))


def broadcast_index(index: Index, shape: Sequence[int]) -> Index:
    """Where an operand of this shape is read, for a result at `index`."""
    aligned = index[len(index) - len(shape) :]
    return tuple(form if size > 1 else Form() for form, size in zip(aligned, shape, strict=True))


class SplitLoop(Exception):  # noqa: N818 (it is a request, not an error)
    """The loop `args[0]` crosses a boundary between axes, every `args[1]` steps."""


def unflatten(flat: Form, shape: Sequence[int], extent_of: Callable[[int], int]) -> Index | None:
    """The index at a row-major position, or None if that is not linear."""
    strides = row_major(tuple(shape))
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    terms: list[list[tuple[int, int]]] = [[] for _ in shape]
    for atom, coefficient in flat.terms:
        axis = next((a for a in axes if strides[a] <= abs(coefficient)), None)
        if axis is None or coefficient % strides[axis]:
            return None
        step, extent = coefficient // strides[axis], extent_of(atom)
        if abs(step) * (extent - 1) >= shape[axis]:
            period, rest = divmod(shape[axis], abs(step))
            if atom < 0 or rest or extent % period or period == 1:
                return None
            raise SplitLoop(atom, period)
        terms[axis].append((atom, step))
    index = tuple(
        Form(flat.constant // stride % size, tuple(own))
        for stride, size, own in zip(strides, shape, terms, strict=True)
    )
    # Digits are unique, so this is the right index as long as none of them over- or underflows.
    for form, size in zip(index, shape, strict=True):
        spans = [step * (extent_of(atom) - 1) for atom, step in form.terms]
        if (
            form.constant + sum(s for s in spans if s < 0) < 0
            or form.constant + sum(s for s in spans if s > 0) >= size
        ):
            return None
    return index
