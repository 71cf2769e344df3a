"""Reading and writing parts of an array, as NumPy does."""

from typing import Any

import numpy as np

from pullback._array.indexing import select, write_selection
from pullback._array.view_map import ViewMap, expand_key
from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Size
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.views import reshape
from pullback._support.dtypes import KIND, bool_
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback._tracing.script.operators import Unpacked, find_spread
from pullback._tracing.script.state import get_attempt
from pullback._tracing.script.values import (
    Array,
    Integer,
    Rank,
    Traced,
    as_node,
    find_dtype,
    find_rank,
    from_node,
    lift,
    list_nested,
)


def _convert(item: Any) -> Any:
    """One item of an index, as a size, a tensor, a slice of those or what it was."""
    if type(item := lift(item)) is slice:
        step = (
            item.step.get_value("the step of a slice")
            if isinstance(item.step, Traced)
            else item.step
        )
        return slice(_convert(item.start), _convert(item.stop), step and int(step))
    if type(item) is Integer:
        return item.symbol
    if isinstance(item, Traced):
        known = None if item.dims else item.find_value()
        return wrap(item.read()) if known is None else _convert(np.asarray(known)[()])
    if isinstance(item, np.integer):
        return int(item)
    is_traced = isinstance(item, list | tuple) and any(
        isinstance(x, Traced) for x in list_nested(item)
    )
    return wrap(as_node(item)) if is_traced else item


def _parse(x: Array, key: Any) -> tuple[tuple[Any, ...], ViewMap | None]:
    """The items, and the view that they take unless NumPy would copy."""
    items = tuple(map(_convert, key if type(key) is tuple else (key,)))
    full = expand_key(items, len(x.dims))
    return items, None if full is None else x.get_map().subscript(full)


def _find_mask(x: Array, items: tuple[Any, ...]) -> Node | None:
    is_one = len(items) == 1 and isinstance(items[0], Tensor) and items[0].dtype is bool_
    return read(items[0]) if is_one and read(items[0]).shape == x.dims != () else None


def get_item(x: Array, key: Any) -> Array:
    items, view = _parse(x, key)
    if view is None:
        part = from_node(select(node := x.read(), items))
        if (mask := _find_mask(x, items)) and type(part.dims[0]) is Size:
            part.spread = Unpacked(wrap(node), wrap(mask), len(get_attempt().regions))
        return part
    part = x.viewed(view)
    if not view.axes and not any(item is ... for item in items):
        return from_node(part.read())
    part.taken_by = x, key
    return part


def to_stored(value: Any, x: Array) -> Node:
    if (
        KIND[find_dtype(value) if find_rank(value) is not None else x.dtype] == "c"
        and KIND[x.dtype] not in "bc"
    ):
        raise TypeError(f"assignment: cannot put complex values in an array of type {x.dtype}")
    return as_node(value, x.dtype)


def set_item(x: Array, key: Any, value: Any, combine: Elementwise | None = None) -> None:
    if x.rank is Rank.NUMBER:
        raise TypeError("a number does not support item assignment")
    taken = getattr(value := lift(value), "taken_by", None)
    if taken and taken[0] is x and taken[1] is key and not combine:  # as at the end of `x[i] += v`
        return
    (items, view), new = _parse(x, key), to_stored(value, x)
    if view is None or combine:
        mask, spread = _find_mask(x, items), find_spread(value)
        if mask and spread and not combine and select(mask, items).shape == value.dims:
            return x.write(ops.where(mask, as_node(spread.dense, x.dtype), x.read()))
        return x.write(write_selection(x.read(), items, new, combine))
    extra = max(new.ndim - len(view.axes), 0)
    new = reshape(new, new.shape[extra:]) if set(new.shape[:extra]) == {1} else new
    if broadcast_shapes("assignment", new.shape, view.shape) != view.shape:
        raise ValueError(f"assignment: cannot broadcast the shape {new.shape} to {view.shape}")
    return x.storage.write(view.replace(x.storage.read(), new))
