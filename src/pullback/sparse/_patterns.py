"""Checking the indices of sparse arrays, and converting between their formats.

Indices that have values are dealt with at once, even in a trace. For traced ones, the same steps
become part of the program.
"""

import operator
from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback._ir.node import Node
from pullback._primitives.arithmetic import cast
from pullback._primitives.indexing import Failure, check_index, ensure
from pullback._primitives.sparse import expand_indptr
from pullback._support.dtypes import KIND
from pullback._tensor.conversion import node_of
from pullback._tensor.patterned import Sparsity
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, has_value, wrap

Shape = tuple[int, ...]
MAX_ELEMENTS = 2**63 - 1  # of a shape, so that each place has a number


def parse_shape(name: str, shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"{name}: a sparse array has two axes, so it cannot have shape {shape}")
    rows, columns = map(operator.index, shape)
    if min(rows, columns) < 0 or max(rows, 1) * max(columns, 1) > MAX_ELEMENTS:
        raise ValueError(f"{name}: the shape {shape} is negative, or has 2**63 elements or more")
    return rows, columns


def parse_index(name: str, part: str, given: Any, length: Any = None) -> Tensor:
    """A vector of integers as int64, with `length` elements if that is given."""
    index = wrap(node_of(given))
    if KIND[index.dtype] not in "iu" and not (has_value(index) and index.size == 0):
        raise TypeError(f"{name}: {part} must be integers, not {index.dtype}")
    if index.ndim != 1 or (length is not None and index.size != length):
        wanted = "one axis" if length is None else f"one element for each of {length} entries"
        raise ValueError(f"{name}: {part} must have {wanted}, but has shape {index.shape}")
    return index.astype(pb.int64)  # a huge uint64 becomes negative, and so stays out of range


def infer_size(name: str, index: Tensor) -> int:
    if not has_value(index) or index.size == 0:
        raise ValueError(f"{name}: give shape=, since indices that are traced or empty show none")
    return max(int(index.max()) + 1, 0)


def check_range(name: str, what: str, index: Tensor, size: int) -> Tensor:
    problem = f"{name}: the {what} index {{index}} is out of range for {{size}} {what}s"
    return wrap(check_index.bind((read(index),), (size, 0, Failure(IndexError, problem))))


def check_indptr(name: str, what: str, indptr: Tensor, size: int, count: Any) -> Tensor:
    if indptr.size != size + 1:
        raise ValueError(
            f"{name}: indptr must have {size + 1} elements for {size} {what}s, not {indptr.size}"
        )
    node = read(indptr)
    for holds, problem in (
        (indptr[0] == 0, "must start with 0"),
        (indptr[-1] == count, "must end with the number of entries"),
        (pb.all(indptr[:-1] <= indptr[1:]), "must not decrease"),
    ):
        node = ensure(read(holds), node, Failure(ValueError, f"{name}: indptr {problem}"))
    return wrap(node)


def make_pattern(shape: Shape, first: Tensor, second: Tensor, compressed: bool) -> Sparsity:
    """From valid indices. Products are bound by memory, so those take 32 bits where they can."""
    narrow = pb.int32 if max(shape) < 2**31 else pb.int64
    nodes: list[Node] = [cast(read(first), narrow)]
    nodes.append(cast(read(second), pb.int64 if compressed else narrow))
    return Sparsity(shape, pb.realize(list(map(wrap, nodes))))


def expand(indptr: Tensor, like: Tensor) -> Tensor:
    """The row of each entry, of which `like` has one element each."""
    return wrap(expand_indptr(read(indptr), read(like).size))


def number_places(major: Tensor, minor: Tensor, width: int) -> Tensor:
    return major.astype(pb.int64) * width + minor.astype(pb.int64)


def compress(data: Tensor, major: Tensor, minor: Tensor, shape: Shape) -> Sequence[Tensor]:
    """The `data`, `indices` and `indptr` of entries by rows: sorted, and with duplicates added."""
    width = max(shape[1], 1)
    places, slots = pb.realize(pb.unique_inverse(number_places(major, minor, width)))
    indptr = pb.searchsorted(places, pb.arange(shape[0] + 1) * width)
    return add_at(data, (slots,), places.shape), places % width, indptr


def add_at(data: Tensor, index: tuple[Tensor, ...], shape: Any) -> Tensor:
    return pb.zeros(shape, data.dtype).at[index].add(data)
