"""NumPy's views: where the elements of a slice, a transpose or a reshape lie in their storage."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pullback._array.fixed_slices import fix_slice
from pullback._array.selection import find_span
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Dim, Shape, Size, at_most, ceiling, find_bounded, greatest, least
from pullback._primitives import arithmetic as ops
from pullback._primitives.indexing import check_index, gather, scatter
from pullback._primitives.views import (
    broadcast,
    inverse,
    iota,
    permute,
    reshape,
    slice_,
    update,
    whole,
)
from pullback._support.dtypes import KIND, int64
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap

Place = tuple[Any, int, Dim]  # a start, which is a size or a tensor, a step and a count


class ViewMap(NamedTuple):
    """What `parent` selects is reshaped to `base`, and cut to `places`.

    Each of `axes` is an axis of that, or None for a new one. The others have one element.
    """

    parent: "ViewMap | None"
    base: Shape
    places: tuple[Place, ...]
    axes: tuple[int | None, ...]

    @staticmethod
    def of(shape: Shape, parent: "ViewMap | None" = None) -> "ViewMap":
        return ViewMap(parent, shape, whole(shape), tuple(range(len(shape))))

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else self.places[axis][2] for axis in self.axes)

    @property
    def is_whole(self) -> bool:
        return self.parent is None and self.is_static and self == ViewMap.of(self.base)

    @property
    def is_static(self) -> bool:
        return not any(isinstance(start, Tensor) for start, _, _ in self.places)

    def list_starts(self) -> list[Node]:
        """Those that are tensors."""
        own = [read(start) for start, _, _ in self.places if isinstance(start, Tensor)]
        return own + (self.parent.list_starts() if self.parent else [])

    def _list_order(self) -> list[int]:
        """The axes of the base, as the view has them, after those that it drops."""
        kept = [axis for axis in self.axes if axis is not None]
        return [*(axis for axis in range(len(self.base)) if axis not in kept), *kept]

    def _arrange(self, x: Node, order: Sequence[int]) -> Node:
        long = [axis for axis in order if x.shape[axis] != 1]
        return x if long == sorted(long) else permute(x, order)

    def _list_indices(self) -> tuple[list[Node], list[int]]:
        """For a gather: the axes that are cut, each with its indices along an axis of their own."""
        cut = [
            at
            for at, x in enumerate(self.places)
            if isinstance(x[0], Tensor) or x != (0, 1, self.base[at])
        ]
        long = [axis for axis in cut if self.places[axis][2] != 1]
        indices = []
        for axis in cut:
            start, step, count = self.places[axis]
            index = read(start) if isinstance(start, Tensor) else constant(start, int64)
            if count != 1:
                shape = count, *[1] * (len(long) - long.index(axis) - 1)
                index = reshape(ops.add(iota(count, 0, step), index), shape)
            indices.append(index)
        return indices, cut

    def select(self, stored: Node) -> Node:
        x = reshape(self.parent.select(stored) if self.parent else stored, self.base)
        if self.is_static:
            part, order = slice_(x, self.places), self._list_order()
        else:
            indices, cut = self._list_indices()
            gathered = [*cut, *(axis for axis in range(x.ndim) if axis not in cut)]
            part = reshape(gather(x, indices, cut), (self.places[axis][2] for axis in gathered))
            order = [gathered.index(axis) for axis in self._list_order()]
        return reshape(self._arrange(part, order), self.shape)

    def replace(self, stored: Node, new: Node) -> Node:
        """`stored`, with `new` in place of what this selects."""
        outer = self.parent.select(stored) if self.parent else stored
        x, order = reshape(outer, self.base), self._list_order()
        counts = [count for _, _, count in self.places]
        if new.size == 1:
            new = broadcast(reshape(new, ()), counts)
        else:
            new = reshape(broadcast(new, self.shape), (counts[axis] for axis in order))
            new = reshape(self._arrange(new, inverse(order)), counts)
        if self.is_static:
            x = update(x, new, self.places)
        else:
            indices, cut = self._list_indices()
            new = self._arrange(new, [*cut, *(axis for axis in range(x.ndim) if axis not in cut)])
            x = scatter(x, reshape(new, gather(x, indices, cut).shape), indices, cut)
        x = reshape(x, outer.shape)
        return self.parent.replace(stored, x) if self.parent else x

    def subscript(self, items: Iterable[Any]) -> "ViewMap":
        """After a basic index, with an item for each axis. Integers are sizes or tensors."""
        places, axes, old = list(self.places), list[int | None](), iter(enumerate(self.axes))
        for item in items:
            if item is None:
                axes.append(None)
                continue
            at, axis = next(old)
            size = self.shape[at]
            first, stride, count = (
                _find_span(item, size)
                if type(item) is slice
                else (_find_place(item, at, size), 1, 1)
            )
            if axis is not None:
                start, step, _ = places[axis]
                places[axis] = _move(start, step, first), 1 if count == 1 else step * stride, count
            elif count != 1:
                return ViewMap.of(self.shape, self).subscript(items)
            axes += [axis] * (type(item) is slice)
        return self._replace(places=tuple(places), axes=tuple(axes))

    def transpose(self, order: Iterable[int]) -> "ViewMap":
        return self._replace(axes=tuple(self.axes[at] for at in order))

    def reshape(self, shape: Shape) -> "ViewMap | None":
        """None if NumPy may have to copy."""
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            long = (axis for axis, size in zip(self.axes, self.shape, strict=True) if size != 1)
            return self._replace(axes=tuple(None if size == 1 else next(long) for size in shape))
        axes = [axis for axis, size in zip(self.axes, self.shape, strict=True) if size != 1]
        first = min(axes, default=0) or 0  # type: ignore[type-var]
        inner = zip(self.places[first + 1 :], self.base[first + 1 :], strict=True)
        is_dense = (
            all(place[1:] == (1, size) for place, size in inner) and self.places[first:][:1] != ()
        )
        if not (is_dense and axes == sorted(axes) and self.places[first][1] == 1):  # type: ignore[type-var]
            return None
        return ViewMap.of(
            shape, self.parent if self.is_static and self._replace(parent=None).is_whole else self
        )


def _move(start: Any, step: int, by: Any) -> Any:
    if not isinstance(start, Tensor) and not isinstance(by, Tensor):
        return start + step * by
    if not isinstance(start, Tensor) and (start, step) == (0, 1):
        return by
    first, more = (read(x) if isinstance(x, Tensor) else constant(x, int64) for x in (start, by))
    return wrap(ops.add(first, ops.multiply(more, step)))


def _find_place(index: Any, axis: int, size: Dim) -> Any:
    """A position from 0. It is checked when the program runs, unless it can be now."""
    if isinstance(index, Tensor):
        return wrap(check_index(read(index), size, True))
    if at_most(0, index) and at_most(index + 1, size, likely=True):
        return index
    if at_most(index, -1) and at_most(-index, size, likely=True):
        return index + size
    if type(index) is type(size) is int:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
    return wrap(check_index(constant(index, int64), size, True))


def _clip(end: Dim, size: Dim, shift: int) -> Dim:
    """A bound of a slice as a place from 0 to `size`, after it is moved up by `shift`."""
    if at_most(end, -1):
        return (
            end + size + shift
            if at_most(0, end + size + shift)
            else greatest(end + size + shift, 0)
        )
    if at_most(0, end):
        return end + shift if at_most(end + shift, size) else least(end + shift, size)
    return least(greatest(end + shift + size * least(greatest(-end, 0), 1), 0), size)


def find_fixed(part: slice, size: Dim) -> Place | None:
    if part.start is None or part.stop is None or (step := part.step or 1) < 0:
        return None
    found = fix_slice(node_of(part.start), node_of(part.stop), size)
    return found and (wrap(found[0]), step, ceiling(found[1], step))


def expand_key(items: Sequence[Any], ndim: int) -> list[Any] | None:
    """With an item for each axis, if it is a basic index. Sizes and tensors count as integers."""

    def is_basic(x: Any) -> bool:
        is_integer = isinstance(x, Tensor) and not read(x).shape and KIND[x.dtype] in "iu"
        return is_integer or x is None or x is ... or type(x) in (int, Size, slice)

    if not all(map(is_basic, items)):
        return None
    ellipses = [at for at, x in enumerate(items) if x is ...]
    if (spare := ndim - sum(x is not None and x is not ... for x in items)) < 0 or ellipses[1:]:
        raise IndexError(f"too many indices or ellipses for an array with {ndim} axes")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _find_span(part: slice, size: Dim) -> Place:
    ends = part.start, part.stop
    if any(isinstance(end, Tensor) for end in ends):
        return find_fixed(part, size) or find_span(part, size)
    if not find_bounded((size, *ends)):
        return find_span(part, size)
    if not (step := 1 if part.step is None else part.step):
        raise ValueError("slice step cannot be zero")
    usual = (0, size) if step > 0 else (size, 0)
    start, stop = (
        x if end is None else _clip(end, size, step < 0) for end, x in zip(ends, usual, strict=True)
    )
    length = stop - start if step > 0 else start - stop
    if type(length) is not int and (fixed := find_fixed(part, size)):
        return fixed
    count = ceiling(length if at_most(0, length) else greatest(length, 0), abs(step))
    return (0, 1, 0) if count == 0 else (start - (step < 0), step, count)
