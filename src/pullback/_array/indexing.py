"""Reading and writing parts of a tensor."""

import operator
from collections.abc import Iterator
from typing import Any

from pullback._array.arguments import along_or_flat
from pullback._array.selection import (
    Selection,
    index_array,
    normalize_index,
    plain_selection,
)
from pullback._array.view_map import ViewMap, expand_key, find_fixed
from pullback._ir.node import TAPED, Node, constant
from pullback._ir.sizes import Dim, Shape, names_in
from pullback._ir.source import called_by_user, here
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import Failure, check_index, ensure, gather, scatter, take_along
from pullback._primitives.views import (
    along,
    broadcast,
    iota,
    narrow,
    permute,
    reshape,
    slice_,
    update,
    without,
)
from pullback._support import dtypes
from pullback._support.devices import common
from pullback._support.dtypes import KIND, RANK
from pullback._tensor.conversion import SCALAR_KIND, node_of
from pullback._tensor.evaluation import view_eagerly
from pullback._tensor.parts import (
    Lens,
    Window,
    Write,
    is_in_assignment,
    link,
    note_partial_read,
    write_through,
)
from pullback._tensor.placement import beside
from pullback._tensor.scope import assign, read, read_to_update, tracing
from pullback._tensor.tensor import Tensor, has_value, peek, wrap

_PLAIN = frozenset((int, slice, type(None)))


def _move_axes(x: Node, start: int, count: int, to: int) -> Node:
    """`x` with a run of axes moved as a block."""
    block = range(start, start + count)
    rest = without(range(x.ndim), block)
    return permute(x, (*rest[:to], *block, *rest[to:]))


def _find_fixed_view(shape: Shape, key: Any) -> ViewMap | None:
    """For a basic index with a slice from a traced start, where that is to have a fixed length."""
    items = key if type(key) is tuple else (key,)
    moving = [
        x
        for x in items
        if type(x) is slice and isinstance(x.start, Tensor) and not has_value(x.start)
    ]
    if not moving or (full := expand_key(items, len(shape))) is None:
        return None
    return ViewMap.of(shape).subscript(full) if any(find_fixed(x, 1) for x in moving) else None


def select(x: Node, key: Any) -> Node:
    items = key if type(key) is tuple else (key,)
    if tracing.scope and (view := _find_fixed_view(x.shape, key)):
        return view.select(x)
    if not tracing.scope and _PLAIN.issuperset(map(type, items)):
        if found := view_eagerly(x, operator.itemgetter(items)):
            return found
        if plain := plain_selection(x.shape, items):
            return reshape(slice_(x, plain[0]), plain[1])
    selection = Selection(x.shape, key)
    part = slice_(x, selection.window)
    if not selection.arrays:
        return reshape(part, selection.plain)
    indices, picked = selection.indices()
    if 0 in picked:
        nothing = narrow(reshape(x, (x.size,)), 0, 0, 0)  # of `x`, so that it stays on the tape
        return beside(reshape(nothing, selection.shape(picked)), *indices.values())
    if indices:
        part = gather(part, list(indices.values()), list(indices))
    return _move_axes(reshape(part, (*picked, *selection.plain)), 0, len(picked), selection.place)


def _fit_axis(new: Node, axis: int, wanted: Dim) -> Node:
    """If an axis or its place has a size that depends on data, only that can show that they fit."""
    size = new.shape[axis]
    if size in (1, wanted) or all(name.assumed is not None for name in names_in((size, wanted))):
        return new
    length, count = (constant(n, dtypes.int64) for n in (size, wanted))
    misfit = Failure(ValueError, "assignment: the values and their places differ in number")
    places = ensure(ops.equal(length, count), iota(wanted), misfit)
    return _move_axes(gather(new, [check_index(places, size, False)], [axis]), 0, 1, axis)


def _arrange_values(new: Node, selection: Selection, picked: Shape, counts: Shape) -> Node:
    """The values for a selection, broadcast and laid out as `(*picked, *counts)`."""
    shape = selection.shape(picked)
    extra = max(new.ndim - len(shape), 0)
    for back in range(1, min(new.ndim, len(shape)) + 1):
        new = _fit_axis(new, new.ndim - back, shape[-back])
    pairs = zip(new.shape[::-1], (*shape[::-1], *[1] * extra), strict=False)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"assignment: cannot broadcast the shape {new.shape} to {shape}")
    if new.size == 1:
        return broadcast(reshape(new, ()), (*picked, *counts))
    new = broadcast(reshape(new, new.shape[extra:]), shape)
    return reshape(_move_axes(new, selection.place, len(picked), 0), (*picked, *counts))


def _lone_mask(selection: Selection, new: Node) -> bool:
    """Whether one tensor mask picks places that all get the same value."""
    if len(selection.arrays) != 1:
        return False
    mask, from_end = selection.arrays[0][1], len(selection.plain) - selection.place + 1
    uniform = new.ndim < from_end or new.shape[-from_end] == 1
    return isinstance(mask, Node) and mask.dtype is dtypes.bool_ and mask.size != 0 and uniform


def write_selection(x: Node, key: Any, new: Node, combine: Elementwise | None = None) -> Node:
    """`x` with the selection replaced by `new`, or combined with it."""
    if tracing.scope and (view := _find_fixed_view(x.shape, key)):
        return view.replace(x, combine(view.select(x), new) if combine else new)
    selection = Selection(x.shape, key)
    window = selection.window
    counts = tuple(count for _, _, count in window)
    if not selection.arrays:
        new = _arrange_values(new, selection, (), counts)
        return update(x, combine(slice_(x, window), new) if combine else new, window)
    if _lone_mask(selection, new):  # this needs no count, so it works without values
        (axis, mask), old = selection.arrays[0], slice_(x, window)
        after = counts[axis + mask.ndim :]
        new = _arrange_values(new, selection, (1,), (*counts[:axis], *after))
        new = reshape(new, (*counts[:axis], *[1] * mask.ndim, *after))
        mask = reshape(mask, (*mask.shape, *[1] * len(after)))
        return update(x, ops.where(mask, combine(old, new) if combine else new, old), window)
    indices, picked = selection.indices()
    others = without(range(x.ndim), list(indices))
    new = _arrange_values(new, selection, picked, tuple(counts[axis] for axis in others))
    if new.size == 0:  # a write of nothing still keeps what it came from on the tape
        if not (new.flags & TAPED and x.ndim):
            return x
        return update(x, reshape(new, (0, *x.shape[1:])), along(x.shape, 0, 0, 0))
    if not indices:  # there was only True
        new = reshape(new, counts)
        return update(x, combine(slice_(x, window), new) if combine else new, window)
    # The window's cuts become indices too, so that this stays one scatter into `x`.
    cut = [axis for axis in others if window[axis] != (0, 1, x.shape[axis])]
    order = sorted(range(len(others)), key=lambda i: others[i] not in cut)
    new = permute(new, (*range(len(picked)), *(len(picked) + i for i in order)))
    places = [reshape(broadcast(i, picked), (*picked, *[1] * len(cut))) for i in indices.values()]
    for turn, (start, step, count) in enumerate((window[axis] for axis in cut), 1):
        places.append(reshape(iota(count, start, step), (count, *[1] * (len(cut) - turn))))
    return scatter(x, new, places, [*indices, *cut], combine)


def to_store(operation: str, value: Any, like: Node, truncates: bool) -> Node:
    """`value` in the type of the tensor that it goes into."""
    if type(value) in SCALAR_KIND:
        kind = SCALAR_KIND[type(value)]
    else:
        kind = KIND[(node := node_of(value)).dtype]
        value = value if isinstance(value, list | tuple) else node  # numbers keep their precision
    if RANK[kind] > RANK[KIND[like.dtype]] and (kind == "c" or not truncates):
        name = {"i": "integer", "u": "integer", "f": "floating", "c": "complex"}[kind]
        raise TypeError(f"{operation}: cannot put {name} values in a tensor of type {like.dtype}")
    return node_of(value, like.dtype)


def getitem(x: Tensor, key: Any, /) -> Tensor:
    if x._strays:
        note_partial_read(x, _window(key, peek(x).shape))
    part = wrap(node := select(read_to_update(x) if x._strays else read(x), key))
    if not called_by_user(1):
        return part
    if type(key) in _PLAIN and node.shape:  # the usual case, with less to work out
        return link(part, x, SLICED, key)
    return link_selection(part, x, key)


def link_selection(part: Tensor, x: Tensor, key: Any) -> Tensor:
    items = key if type(key) is tuple else (key,)
    if _PLAIN.issuperset(map(type, items)) or not any(map(_is_array, items)):
        return link(part, x, SLICED if part._holder()._node.shape else PICKED, key)
    # An index array may be far larger than the part, so it is only kept for `x[mask][i] = v`.
    return link(part, x, PICKED, key) if is_in_assignment(here()) else link(part, x, GATHERED)


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or bool(getattr(item, "shape", ()))


def rows(x: Tensor, indices: range, linked: bool) -> Iterator[Tensor]:
    for i in indices:
        yield link(x[i], x, SLICED, i) if linked else x[i]


def setitem(x: Tensor, key: Any, value: Any, /) -> None:
    if x._link:
        return write_through(x, assignment(key, value))
    return x._store(key, value)


def assignment(key: Any, value: Any) -> Write:
    return lambda x, detached: x._store(key, _without_derivative(value) if detached else value)


def _without_derivative(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def store(x: Tensor, key: Any, value: Any) -> None:
    """`x[key] = value`, in `x` alone."""
    node = read_to_update(x)
    new = to_store("assignment", value, node, truncates=True)
    common((node.device, new.device), "assignment")  # even if nothing of the old value is left
    assign(x, write_selection(node, key, new))


def _lift_selected(key: Any, write: Write, whole: Tensor, detached: bool) -> None:
    write(part := whole[key], detached)
    whole._store(key, part)


def _refuse_gathered(*_: Any) -> None:
    raise TypeError(
        f"this writes to a copy that an index array made, at {here().quote()}\nCompute the new "
        "values first, and assign them with x[index] = values."
    )


def _window(key: Any, shape: Shape) -> Window | None:
    items = key if type(key) is tuple else (key,)
    if names_in(shape) or any(_is_array(x) or isinstance(x, Tensor) for x in items):
        return None
    if names_in(tuple(window := Selection(shape, key).window)):
        return None
    return [range(start, start + step * count, step) for start, step, count in window]


SLICED, PICKED = Lens(_lift_selected, _window), Lens(_lift_selected, is_view=False)
GATHERED = Lens(_refuse_gathered, is_view=False)


def _integers(operation: str, indices: Any) -> Any:
    index = index_array(operation, indices)
    if index.dtype.kind == "b":
        raise IndexError(f"{operation}: indices must be integers, not bool")
    return index


def take(x: Any, indices: Any, /, axis: int | None = None) -> Tensor:
    """`x` at `indices` along `axis`. By default `x` is flattened."""
    node, axis = along_or_flat("take", node_of(x), axis)
    index = normalize_index("take", _integers("take", indices), axis, node.shape)
    return wrap(_move_axes(gather(node, [index], [axis]), 0, index.ndim, axis))


def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1) -> Tensor:
    """`x` at `indices` along `axis`, and at the same position along the other axes.

    >>> pb.take_along_axis(pb.asarray([[1, 2], [3, 4]]), pb.asarray([[1], [0]])).tolist()
    [[2], [3]]
    """
    name = "take_along_axis"
    (node, axis), index = along_or_flat(name, node_of(x), axis), _integers(name, indices)
    pairs = zip(without(node.shape, [axis]), without(index.shape, [axis]), strict=True)
    if index.ndim != node.ndim or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(
            f"{name}: indices of shape {index.shape} do not fit shape {node.shape} at axis {axis}"
        )
    return wrap(take_along(node, normalize_index(name, index, axis, node.shape), axis))
