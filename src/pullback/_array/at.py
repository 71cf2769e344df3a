"""`x.at[index]`."""

from functools import reduce
from typing import Any

import numpy as np

from pullback._array.arguments import cast_index, check_choice, check_kind, rename_errors
from pullback._array.indexing import select, to_store, write_selection
from pullback._array.selection import Selection, count_axes, parse_item
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Shape, Size
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.views import reshape, slice_, update, whole, zeros
from pullback._support.devices import common
from pullback._support.dtypes import KIND, DType, bool_, int64
from pullback._tensor.conversion import node_of
from pullback._tensor.placement import beside
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap


class _Tolerant:
    """An index whose integers may be out of range. `places` has them from 0, with their axes."""

    def __init__(self, shape: Shape, key: Any) -> None:
        self._items = list(map(parse_item, key if type(key) is tuple else (key,)))
        self._shape, self._places = shape, dict[int, tuple[int, Node]]()
        axis, spare = 0, len(shape) - sum(map(count_axes, self._items))
        for at, item in enumerate(self._items if spare >= 0 else ()):
            is_size = type(item) in (int, Size)
            if is_size or (hasattr(item, "dtype") and item.dtype.kind != "b"):
                index = constant(item, int64) if is_size else cast_index(node_of(item))
                back = ops.add(index, constant(shape[axis], int64))
                self._places[at] = axis, ops.where(ops.less(index, 0), back, index)
            axis += spare if item is ... else count_axes(item)
        tests = (self._is_inside(*place) for place in self._places.values())
        self.is_valid = reduce(ops.bitwise_and, tests, constant(True, bool_))

    def _is_inside(self, axis: int, index: Node) -> Node:
        return ops.bitwise_and(ops.less_equal(0, index), ops.less(index, self._size(axis)))

    def _size(self, axis: int) -> Node:
        return constant(self._shape[axis], int64)

    def _replace(self, new: dict[int, Node]) -> tuple[Any, ...]:
        return tuple(new.get(at, item) for at, item in enumerate(self._items))

    def clip(self) -> tuple[Any, ...]:
        return self._replace(
            {
                at: ops.maximum(ops.minimum(index, ops.subtract(self._size(axis), 1)), 0)
                for at, (axis, index) in self._places.items()
            }
        )

    def choose(self, picked: Node, otherwise: Node) -> Node:
        """Of what `clip` selects, the elements that were in range."""
        selection = Selection(self._shape, self.clip())
        units = [1] * (len(selection.plain) - selection.place)
        return ops.where(reshape(self.is_valid, (*self.is_valid.shape, *units)), picked, otherwise)

    def write(self, x: Node, new: Node, combine: Elementwise | None) -> Node:
        """One index that is out of range writes back what was there. Several go to a spare row."""
        if self.is_valid.size == 1 and 0 not in x.shape:
            old = select(x, key := self.clip())
            new = self.choose(combine(old, new) if combine else new, old)
            return write_selection(x, key, new)
        (first, (spare, _)), *_ = self._places.items()
        places = {at: ops.where(self.is_valid, i, 0) for at, (_, i) in self._places.items()}
        places[first] = ops.where(self.is_valid, places[first], self._size(spare))
        room = zeros((n + (axis == spare) for axis, n in enumerate(x.shape)), x.dtype)
        padded = write_selection(
            update(room, x, whole(x.shape)), self._replace(places), new, combine
        )
        return slice_(padded, whole(x.shape))


def _find_filler(dtype: DType) -> Any:
    if KIND[dtype] in "iu":
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    return True if dtype is bool_ else np.nan


class At:
    """`x.at[index]`: updates that give a new tensor. `Tensor.at` describes them and their modes.

    >>> pb.zeros(3).at[[0, 0, 2]].add(1).tolist()
    [2.0, 0.0, 1.0]
    >>> pb.ones(3).at[[0, 5]].get(mode="fill", fill_value=0).tolist()
    [1.0, 0.0]
    """

    __iter__ = None

    def __init__(self, x: Tensor, key: Any = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> "At":
        if self._key is not ...:
            raise TypeError("at: index once, as in x.at[i, j]")
        return At(self._x, key)

    def _tolerate(self, name: str, mode: str) -> _Tolerant:
        check_choice(name, "mode", mode, "clip", "fill", "drop")
        return _Tolerant(read(self._x).shape, self._key)

    def _write(self, name: str, values: Any, combine: Elementwise | None, mode: Any) -> Tensor:
        node = check_kind(name, read(self._x), combine.kinds if combine else ops.ANY)
        with rename_errors("assignment", name):
            new = to_store(name, values, node, not combine)
            common((node.device, new.device), name)
            if mode in (None, "clip"):
                key = self._tolerate(name, mode).clip() if mode else self._key
                return wrap(beside(write_selection(node, key, new, combine), node))
            return wrap(beside(self._tolerate(name, mode).write(node, new, combine), node))

    def get(self, *, mode: str | None = None, fill_value: Any = None) -> Tensor:
        """`x[index]`. The default `fill_value` is NaN, True, or the integer furthest from 0."""
        node = read(self._x)
        if mode is None:
            return wrap(select(node, self._key))
        picked = select(node, (index := self._tolerate("at.get", mode)).clip())
        if mode == "clip":
            return wrap(picked)
        filler = _find_filler(node.dtype) if fill_value is None else fill_value
        return wrap(index.choose(picked, to_store("at.get", filler, node, True)))

    def set(self, values: Any, *, mode: str | None = None) -> Tensor:
        """`x` with the selection replaced by `values`."""
        return self._write("at.set", values, None, mode)

    def add(self, values: Any, *, mode: str | None = None) -> Tensor:
        """`x` with `values` added to the selection."""
        return self._write("at.add", values, ops.add, mode)

    def multiply(self, values: Any, *, mode: str | None = None) -> Tensor:
        """`x` with the selection multiplied by `values`."""
        return self._write("at.multiply", values, ops.multiply, mode)

    def min(self, values: Any, *, mode: str | None = None) -> Tensor:
        """`x` with the selection lowered to `values` where it is above them."""
        return self._write("at.min", values, ops.minimum, mode)

    def max(self, values: Any, *, mode: str | None = None) -> Tensor:
        """`x` with the selection raised to `values` where it is below them."""
        return self._write("at.max", values, ops.maximum, mode)
