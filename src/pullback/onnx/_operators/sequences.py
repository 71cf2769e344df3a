"""Sequences, which are lists, and optionals, which are their value or None."""

from typing import Any

import numpy as np

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.onnx._operators.shapes import concat, pieces
from pullback.onnx._registry import Number, Type, Unread, lowers
from pullback.onnx._values import numbers, shape_of, sizes, tensor


def _place(position: int | None, xs: list[Any], spare: int = 0) -> int:
    """The last one by default. An insertion has a `spare` place, after the end."""
    position = len(xs) - 1 + spare if position is None else position
    if not -len(xs) <= position < len(xs) + spare:
        raise IndexError(f"position {position} is outside a sequence of length {len(xs)}")
    return position + len(xs) * (position < 0)


@lowers("SequenceEmpty")
def sequence_empty(*, dtype: Type | None = None) -> list[Any]:
    return []


@lowers("SequenceConstruct")
def sequence_construct(*xs: Any) -> list[Any]:
    return list(xs)


@lowers("SequenceAt")
def sequence_at(xs: list[Any], position: Number) -> Any:
    return xs[_place(position, xs)]


@lowers("SequenceInsert")
def sequence_insert(xs: list[Any], x: Any, position: Number = None) -> list[Any]:
    at = _place(position, xs, spare=1)
    return [*xs[:at], x, *xs[at:]]


@lowers("SequenceErase")
def sequence_erase(xs: list[Any], position: Number = None) -> list[Any]:
    at = _place(position, xs)
    return [*xs[:at], *xs[at + 1 :]]


@lowers("SequenceLength")
def sequence_length(xs: Unread) -> Any:
    return np.array(len(xs), np.int64)


@lowers("SequenceMap")
def sequence_map(*inputs: Any, body: Any) -> tuple[list[Any], ...]:
    count = len(inputs[0])
    columns = (x if isinstance(x, list) else [x] * count for x in inputs)
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([row[at] for row in rows] for at in range(len(body.graph.outputs)))


@lowers("ConcatFromSequence")
def concat_from_sequence(xs: list[Any], *, axis: int, new_axis: int) -> Tensor:
    if not xs:
        raise ValueError("the sequence is empty")
    return concat(*(pb.expand_dims(x, axis) if new_axis else x for x in map(tensor, xs)), axis=axis)


@lowers("SplitToSequence")
def split_to_sequence(x: Tensor, split: Unread = None, *, axis: int, keepdims: int) -> list[Any]:
    if split is not None and shape_of(split):
        return pieces(x, axis, sizes(split))
    (each,), length = [1] if split is None else numbers(split), int(x.shape[axis])
    parts = pieces(x, axis, [min(each, length - start) for start in range(0, length, each)])
    return parts if keepdims or split is not None else [pb.squeeze(part, axis) for part in parts]


@lowers("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@lowers("OptionalHasElement")
def optional_has_element(x: Unread = None) -> Any:
    return np.array(x is not None)


@lowers("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x
