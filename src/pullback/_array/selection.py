"""What a NumPy index selects from a tensor, as a window and integer indices."""

import operator
from typing import Any

import numpy as np

from pullback._array.arguments import cast_index, check_kind, size_of
from pullback._ir.node import Node, constant
from pullback._ir.origins import describe_operation
from pullback._ir.shapes import broadcast_shapes, depends_on_data
from pullback._ir.sizes import (
    Dim,
    Shape,
    Size,
    at_most,
    ceiling,
    larger,
    set_origin,
    smaller,
    surely_at_most,
)
from pullback._primitives import arithmetic as ops
from pullback._primitives.arithmetic import cast
from pullback._primitives.indexing import check_index, scatter
from pullback._primitives.reductions import cumsum, sum_
from pullback._primitives.views import iota, narrow, reshape, zeros
from pullback._support import dtypes
from pullback._tensor.conversion import element_types, node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.scope import read, tracing
from pullback._tensor.symint import SymInt, unwrap_size
from pullback._tensor.tensor import Tensor, has_value


def true_places(mask: Node) -> Node:
    """The row-major positions at which `mask` is true."""
    flat = reshape(mask, (mask.size,))
    ones = cast(flat, dtypes.int64)
    count = known_size(sum_(ones, [0]), mask.size)
    # The false ones all go to a spare first slot.
    slots = ops.multiply(cumsum(ones, 0), ones)
    places = scatter(zeros((count + 1,), dtypes.int64), iota(mask.size), [slots], [0])
    return narrow(places, 0, 1, count)


def coordinates(places: Node, shape: Shape) -> list[Node]:
    """Row-major positions as one index for each axis."""
    indices = []
    for size in shape[:0:-1]:
        indices.append(ops.remainder(places, size))
        places = ops.floor_divide(places, size)
    return [places, *reversed(indices)]


def index_array(operation: str, item: Any) -> Any:
    """A node for what holds tensors, and otherwise a NumPy array, which can be checked at once."""
    if isinstance(item, Tensor):
        array: Any = read(item)
    elif isinstance(item, Node):
        array = item
    elif isinstance(item, list | tuple) and any(issubclass(t, Tensor) for t in element_types(item)):
        array = node_of(item)
    else:
        array = np.asarray(item)
        if array.size == 0 and not isinstance(item, np.ndarray):
            array = array.astype(np.int64)
    if array.dtype.kind not in "biu":
        given = array.dtype if hasattr(item, "shape") or array.ndim else type(item).__name__
        raise IndexError(f"{operation}: indices must be integers or booleans, not {given}")
    return array


def normalize_index(
    operation: str, index: Any, axis: int, shape: Shape, wraps: bool = True
) -> Node:
    """An integer `index_array` as valid int64 positions from 0."""
    size = shape[axis]
    if size == 0 and index.size != 0:
        raise IndexError(f"{operation}: axis {axis} of shape {shape} has no elements to index")
    if isinstance(index, Node) or isinstance(size, Size) or not wraps:
        return check_index(node_of(index), size, wraps)
    for extreme in (int(index.min()), int(index.max())) if index.size else ():
        _position(operation, extreme, axis, shape)
    index = index.astype(np.int64)
    return node_of(np.where(index < 0, index + size, index))


def _counts_back(place: Dim) -> bool | None:
    """Whether it is negative, as `-n` is taken to be, and `n - 100` is not."""
    return at_most(place, -1, likely=surely_at_most(place, 0))


def _position(operation: str, index: Dim, axis: int, shape: Shape) -> Dim | None:
    """None if only the data can tell whether it is in range."""
    size, backwards = shape[axis], _counts_back(index)
    inside = at_most(-index, size, True) if backwards else at_most(index + 1, size, True)
    if inside is None or backwards is None:
        return None
    if not inside:
        raise IndexError(f"{operation}: {index} is out of bounds for axis {axis} of shape {shape}")
    return index + size if backwards else index


def _clip_bound(end: Any, size: Dim, shift: int) -> Dim:
    """A slice's bound as a place from 0 to `size`, after it is moved up by `shift`."""
    if isinstance(end, Tensor) and not has_value(end):
        node = cast_index(reshape(check_kind("slice", read(end), "iu"), ()))
    elif (backwards := _counts_back(end := size_of("slice", end, "a bound"))) is None:
        node = constant(end, dtypes.int64)
    else:
        end += size * backwards + shift
        if backwards:
            inside = at_most(0, end, likely=True)
            return larger(end, 0) if inside is None else end * inside
        inside = at_most(end, size, likely=True)
        return smaller(end, size) if inside is None else end if inside else size
    place = ops.add(ops.where(ops.less(node, 0), ops.add(node, size), node), shift)
    return known_size(ops.minimum(ops.maximum(place, 0), size), size, role="bound of")


def _symbolic_span(part: slice, size: Dim) -> tuple[Dim, int, Dim]:
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    ends = zip((part.start, part.stop), (0, size) if step > 0 else (size, 0), strict=True)
    start, stop = (
        usual if end is None else _clip_bound(end, size, step < 0) for end, usual in ends
    )
    length = stop - start if step > 0 else start - stop
    some = True if part.start is None or part.stop is None else at_most(0, length, likely=True)
    length = larger(length, 0) if some is None else length * some
    if depends_on_data(count := ceiling(length, abs(step))):
        set_origin(count, f"size from {describe_operation()}")
    return start - (step < 0), step, count


def _is_symbolic(end: Any) -> bool:
    return type(end) in (Size, SymInt) or (isinstance(end, Tensor) and not has_value(end))


def find_span(part: slice, size: Dim) -> tuple[Dim, int, Dim]:
    """The first index, step and count of a slice."""
    if tracing.scope and any(map(_is_symbolic, (size, part.start, part.stop))):
        start, step, count = _symbolic_span(part, size)
    else:
        start, stop, step = part.indices(size)
        count = len(range(start, stop, step))
    if type(count) is int and count <= 1:  # one spelling for windows that are the same
        return (start, 1, 1) if count == 1 else (0, 1, 0)
    return start, step, count


def parse_item(item: Any) -> Any:
    item = unwrap_size(item)
    if item is None or item is ... or type(item) in (int, slice, Size):
        return item
    if type(item) is not bool and hasattr(item, "__index__") and not hasattr(item, "shape"):
        return operator.index(item)
    array = index_array("index", item)
    is_integer = isinstance(array, np.ndarray) and array.ndim == 0 and array.dtype.kind != "b"
    return int(array) if is_integer else array


def count_axes(item: Any) -> int:
    """How many axes an item of an index stands for."""
    if isinstance(item, Node | np.ndarray) and item.dtype.kind == "b":
        return item.ndim
    return int(item is not None and item is not ...)


def _places(mask: Any) -> Node:
    if isinstance(mask, Node):
        return true_places(mask)
    return node_of(np.flatnonzero(mask), dtypes.int64)


def plain_selection(shape: Shape, items: Any) -> tuple[list[tuple[int, int, int]], Shape] | None:
    """A short cut to the window and the shape, for the usual key of slices, None and valid ints."""
    window, plain, sizes = [], [], iter(shape)
    for item in items:
        if item is None:
            plain.append(1)
        elif type(size := next(sizes, None)) is not int:
            return None
        elif type(item) is slice:
            window.append(span := find_span(item, size))
            plain.append(span[2])
        elif type(item) is int and -size <= item < size:
            window.append((item % size, 1, 1))
        else:
            return None
    rest = tuple(sizes)
    return window + [(0, 1, size) for size in rest], (*plain, *rest)


class Selection:
    """An index, sorted out for a tensor of the shape `source`.

    Integers and slices cut a `window`. From that, `arrays` pick along the axes that they stand
    at. The result has the sizes `plain`, with the arrays' common shape put in at `place`.
    """

    def __init__(self, source: Shape, key: Any) -> None:
        items = [parse_item(item) for item in key] if isinstance(key, tuple) else [parse_item(key)]
        spare = len(source) - sum(map(count_axes, items))
        if spare < 0:
            raise IndexError(
                f"index: {len(source) - spare} indices are too many for shape {source}"
            )
        ellipses = sum(item is ... for item in items)
        if ellipses > 1:
            raise IndexError("index: there can be only one ellipsis")
        self.source = source
        self.window: list[tuple[Dim, int, Dim]] = []
        self.plain: list[Dim] = []
        self.arrays: list[tuple[int, Any]] = []
        picks: list[tuple[int, int]] = []  # for integers and arrays: where in the key and result
        for turn, item in enumerate(items if ellipses else [*items, ...]):
            axis = len(self.window)
            if item is None:
                self.plain.append(1)
            elif item is ...:
                self.window += [(0, 1, size) for size in source[axis : axis + spare]]
                self.plain += source[axis : axis + spare]
            elif type(item) is slice:
                self.window.append(find_span(item, source[axis]))
                self.plain.append(self.window[-1][2])
            else:
                picks.append((turn, len(self.plain)))
                self._pick(item, axis)
        # As in NumPy, picks that stand apart put their axes first.
        together = picks and picks[-1][0] - picks[0][0] == len(picks) - 1
        self.place = picks[0][1] if together else 0

    def _pick(self, item: Any, axis: int) -> None:
        if isinstance(item, int | Size):
            if (position := _position("index", item, axis, self.source)) is not None:
                return self.window.append((position, 1, 1))
            item = constant(item, dtypes.int64)
        covered = self.source[axis : axis + count_axes(item)]
        if item.dtype.kind == "b" and item.shape != covered and item.size != 0:
            raise IndexError(
                f"index: a mask of shape {item.shape} does not fit {self.source} at axis {axis}"
            )
        self.window += [(0, 1, size) for size in covered]
        self.arrays.append((axis, item))

    def indices(self) -> tuple[dict[int, Node], Shape]:
        """Valid integer indices by axis, unless they select nothing, and their common shape."""
        arrays = [_places(x) if x.dtype.kind == "b" else x for _, x in self.arrays]
        try:
            picked = broadcast_shapes("index", *(array.shape for array in arrays))
        except ValueError as error:
            raise IndexError(*error.args) from None
        found: dict[int, Node] = {}
        for (axis, given), array in zip(self.arrays, arrays, strict=True):
            if 0 in picked:  # as in NumPy, indices that select nothing are not checked
                break
            if given.dtype.kind != "b":
                found[axis] = normalize_index("index", array, axis, self.source)
            elif given.ndim:
                found.update(enumerate(coordinates(array, given.shape), axis))
        return found, picked

    def shape(self, picked: Shape) -> Shape:
        return (*self.plain[: self.place], *picked, *self.plain[self.place :])
