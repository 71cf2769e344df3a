"""Reductions over the rows that share a label, as scatters: each costs one pass over the data."""

import math
from typing import Any, NamedTuple

from pullback._array.arguments import (
    cast_index,
    check_choice,
    check_kind,
    size_of,
    widen_for_formula,
)
from pullback._ir.node import Node
from pullback._ir.sizes import Dim, at_most
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementary import exp
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import Failure, check_index, gather, scatter
from pullback._primitives.reductions import identity, max_
from pullback._primitives.views import full, narrow, reshape
from pullback._support.dtypes import int32, int64
from pullback._tensor.conversion import node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.tensor import Tensor, wrap


class _Segments(NamedTuple):
    """Valid ids for `slots` segments. If that is more than `count`, the last takes dropped rows."""

    ids: Node
    count: Dim
    slots: Dim

    def reduce(self, x: Node, combine: Elementwise) -> Node:
        start = full((self.slots, *x.shape[self.ids.ndim :]), identity(combine, x.dtype), x.dtype)
        return scatter(start, x, [self.ids], [0], combine)

    def spread(self, x: Node) -> Node:
        return gather(x, [self.ids], [0])

    def trim(self, x: Node) -> Node:
        return narrow(x, 0, 0, self.count)


def _parse(
    name: str, data: Any, segment_ids: Any, count: Any, mode: str | None, kinds: str
) -> tuple[Node, _Segments]:
    x, ids = check_kind(name, node_of(data), kinds), node_of(segment_ids)
    if ids.dtype.kind not in "iu" and ids.size != 0:
        raise TypeError(f"{name}: segment_ids must be integers, not {ids.dtype}")
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"{name}: segment_ids {ids.shape} needs one entry for each row of the data {x.shape}"
        )
    ids = cast_index(ids)
    count = _count_segments(ids) if count is None else size_of(name, count)
    if at_most(0, count, likely=True) is False:
        raise ValueError(f"{name}: num_segments={count} is negative")
    if mode is None:
        problem = ': the id {index} is out of range for {size} segments (mode="drop" skips it)'
        ids = check_index.bind((ids,), (count, 0, Failure(IndexError, name + problem)))
        return x, _Segments(ids, count, count)
    check_choice(name, "mode", mode, "fill", "drop")
    is_valid = ops.bitwise_and(ops.less_equal(0, ids), ops.less(ids, count))
    return x, _Segments(ops.where(is_valid, ids, count), count, count + 1)


def _count_segments(ids: Node) -> Dim:
    if ids.size == 0:
        return 0
    top = ops.minimum(max_(ids, range(ids.ndim)), 1 << 62)  # so that adding 1 cannot wrap round
    return known_size(ops.maximum(ops.add(top, 1), 0))


def _reduction(name: str, combine: Elementwise, kinds: str, doc: str) -> Any:
    def reduce(
        data: Any,
        segment_ids: Any,
        num_segments: Any = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        *,
        mode: str | None = None,
    ) -> Tensor:
        x, segments = _parse(name, data, segment_ids, num_segments, mode, kinds)
        return wrap(segments.trim(segments.reduce(x, combine)))

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = doc
    return reduce


segment_sum = _reduction(
    "segment_sum",
    ops.add,
    "iufc",
    """For each `i` below `num_segments`, the sum of the rows of `data` whose id is `i`, or 0.

    Args:
        segment_ids: An integer for each row, in any order.
        num_segments: By default, the largest id is the last segment. `vmap` needs it to be given.
        indices_are_sorted, unique_indices: JAX's hints, which change nothing.
        mode: "drop" skips a row whose id is out of range.

    Raises:
        IndexError: If an id is negative or too large, unless `mode="drop"`.

    >>> pb.segment_sum(pb.asarray([1, 2, 3, 4]), pb.asarray([0, 2, 0, 2])).tolist()
    [4, 0, 6]
    """,
)
segment_prod = _reduction(
    "segment_prod",
    ops.multiply,
    "iufc",
    """Like `segment_sum`, with products. An empty segment gives 1.

    >>> pb.segment_prod(pb.asarray([1, 2, 3, 4]), pb.asarray([0, 2, 0, 2])).tolist()
    [3, 1, 8]
    """,
)
segment_max = _reduction(
    "segment_max",
    ops.maximum,
    "biuf",
    """Like `segment_sum`, with maxima. An empty segment gives the lowest value of the type.

    >>> pb.segment_max(pb.asarray([1.0, 2.0, 3.0]), pb.asarray([0, 2, 0])).tolist()
    [3.0, -inf, 2.0]
    """,
)
segment_min = _reduction(
    "segment_min",
    ops.minimum,
    "biuf",
    """Like `segment_sum`, with minima. An empty segment gives the highest value of the type.

    >>> pb.segment_min(pb.asarray([1.0, 2.0, 3.0]), pb.asarray([0, 2, 0])).tolist()
    [1.0, inf, 2.0]
    """,
)


def _per_row(values: Node, x: Node) -> Node:
    return reshape(values, (*values.shape, *[1] * (x.ndim - values.ndim)))


def segment_mean(
    data: Any, segment_ids: Any, num_segments: Any = None, *, mode: str | None = None
) -> Tensor:
    """Like `segment_sum`, with means. An empty segment, such as a node with no edge, gives 0.

    >>> pb.segment_mean(pb.asarray([1.0, 2.0, 4.0]), pb.asarray([0, 2, 0])).tolist()
    [2.5, 0.0, 2.0]
    """
    x, segments = _parse("segment_mean", data, segment_ids, num_segments, mode, "biufc")
    x, dtype = widen_for_formula(x)
    ids = segments.ids
    counter = int32 if type(ids.size) is int and ids.size < 1 << 31 else int64
    counts = segments.reduce(full(ids.shape, 1, counter), ops.add)
    totals = segments.reduce(x, ops.add)
    means = ops.divide(totals, _per_row(ops.cast(ops.maximum(counts, 1), x.dtype), totals))
    return wrap(ops.cast(segments.trim(means), dtype))


def segment_softmax(
    data: Any, segment_ids: Any, num_segments: Any = None, *, mode: str | None = None
) -> Tensor:
    """The softmax among the rows that share an id, in the shape of `data`. A dropped row gets 0.

    The arguments are those of `segment_sum`. Infinities act as in `nn.softmax`.

    >>> pb.segment_softmax(pb.asarray([7.0, 2.0, 7.0]), pb.asarray([0, 1, 0])).tolist()
    [0.5, 1.0, 0.5]
    """
    x, segments = _parse("segment_softmax", data, segment_ids, num_segments, mode, "biuf")
    x, dtype = widen_for_formula(x)
    is_kept = _per_row(ops.less(segments.ids, segments.count), x) if mode else None
    x = ops.where(is_kept, x, 0) if is_kept else x
    peak = segments.spread(segments.reduce(ops.stop_gradient(x), ops.maximum))
    powers = exp(ops.where(ops.equal(x, math.inf), 0, ops.subtract(x, peak)))
    shares = ops.divide(powers, segments.spread(segments.reduce(powers, ops.add)))
    return wrap(ops.cast(ops.where(is_kept, shares, 0) if is_kept else shares, dtype))
