"""Sums, means and maxima of embeddings over bags of indices."""

from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice, rename_errors, require
from pullback._primitives.sparse import csr_matmul
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._embedding import Table, embedding, padding_row
from pullback.nn._operands import below, floats, integers


def embedding_bag(
    x: Any,
    /,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """For each bag of indices, the "sum", "mean" or "max" of those rows of `weight`.

    An empty bag gives zeros. The first of several maxima takes the gradient. The arguments that are
    not listed are those of `embedding`.

    Args:
        x: Indices: `(bags, length)`, or a vector with `offsets`.
        offsets: Where each bag starts in `x`.
        per_sample_weights: In the shape of `x`. It scales the terms of a "sum".
        include_last_offset: A last offset says where the bags end.
        padding_idx: An index that is left out.

    Returns:
        `(bags, features)`.

    Raises:
        ValueError: If the offsets fall, do not start at 0, or pass the end.

    >>> table = pb.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> nn.embedding_bag([0, 1, 1], table, offsets=[0, 2, 2]).tolist()
    [[2.0, 3.0], [0.0, 0.0], [3.0, 4.0]]
    """
    name = "embedding_bag"
    check_choice(name, "mode", mode, "sum", "mean", "max")
    x, weight = integers(name, "the indices", x), pb.asarray(weight)
    bags = _Bags(x, offsets, include_last_offset)
    with rename_errors("embedding", name):
        rows = embedding(x, weight, None, max_norm, norm_type, scale_grad_by_freq)
    (rows, scales), dtype = floats(name, rows, per_sample_weights)
    padding = padding_row(name, padding_idx, weight.shape[0])
    counts = (pb.ones(x.shape, pb.bool) if padding is None else x != padding)[..., None]
    if scales is not None and (mode != "sum" or scales.shape != x.shape):
        raise ValueError(
            f"{name}: per_sample_weights need mode='sum' and the shape {x.shape} of the indices, "
            f"not {mode!r} and {scales.shape}"
        )
    if mode == "max":
        return pb.astype(_first_maxima(rows, counts, bags), dtype)
    is_plain = padding is None and not scale_grad_by_freq and rows.dtype == weight.dtype
    if is_plain and bags.bounds is not None:  # a CSR matrix, with a row for each bag
        data = pb.ones_like(x, dtype=dtype) if scales is None else scales
        parts = below(weight.shape[0], x), bags.bounds, data, weight
        y = wrap(csr_matmul.bind(tuple(map(node_of, parts)), node_of(weight).shape[:1]))
        sizes = pb.diff(bags.bounds)[:, None]
    else:
        y = bags.sum(pb.where(counts, rows if scales is None else rows * scales[..., None], 0))
        sizes = bags.sum(pb.astype(counts, pb.int32))
    return pb.astype(y / pb.astype(pb.maximum(sizes, 1), y.dtype) if mode == "mean" else y, dtype)


class _Bags:
    """Reduces values that have one row for each index. Bags of one length need no scatter."""

    def __init__(self, x: Tensor, offsets: Any, has_end: bool) -> None:
        if x.ndim != (2 if offsets is None else 1):
            raise ValueError(
                f"embedding_bag: the indices {x.shape} must be a matrix with no offsets, or a "
                "vector with them"
            )
        self.ids: Tensor | None = None
        self.bounds: Tensor | None = None
        if offsets is None:
            return
        starts, length = integers("embedding_bag", "the offsets", offsets), x.shape[0]
        if starts.ndim != 1 or (has_end and starts.shape[0] == 0):
            raise ValueError(f"embedding_bag: the offsets {starts.shape} are no vector of starts")
        starts = pb.astype(starts, pb.int64)
        is_valid = pb.all(starts[:1] == 0) & pb.all(starts[:-1] <= starts[1:])
        problem = "embedding_bag: offsets must start at 0, never fall, and not pass the last index"
        starts = require(is_valid & pb.all(starts <= length), starts, problem)
        self.count = starts.shape[0] - has_end
        self.bounds = starts if has_end else pb.concat([starts, pb.full(1, length, pb.int64)])
        marks = pb.zeros(length + 1, pb.int32).at[starts].add(1)
        self.ids = pb.cumsum(marks[:length], dtype=pb.int32) - 1

    def _reduce(self, values: Tensor, dense: Any, ragged: Any) -> Tensor:
        if self.ids is None and values.shape[1] != 0:
            y: Tensor = dense(values, axis=1)
        else:
            ids = pb.zeros(values.shape[:2], pb.int64) if self.ids is None else self.ids
            count = values.shape[0] if self.ids is None else self.count
            y = ragged(values, ids, count, mode="drop")
        return y

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, pb.sum, pb.segment_sum)

    def max(self, values: Tensor) -> Tensor:
        return self._reduce(values, pb.max, pb.segment_max)

    def spread(self, values: Tensor) -> Tensor:
        """For each index, the row of its bag."""
        if self.ids is None:
            return values[:, None]
        return pb.pad(values, ((0, 1), (0, 0)))[self.ids]  # a row for those past the last offset


def _first_maxima(rows: Tensor, counts: Tensor, bags: _Bags) -> Tensor:
    plain = pb.where(counts, rows.detach(), -pb.inf)
    peaks = bags.max(plain)
    attains = counts & ((plain == bags.spread(peaks)) | pb.isnan(plain))
    length = rows.shape[-2]
    ranks = pb.where(attains, pb.astype(length - pb.arange(length), pb.int32)[:, None], 0)
    return bags.sum(pb.where(attains & (ranks == bags.spread(bags.max(ranks))), rows, 0))


class EmbeddingBag(Table):
    """`embedding_bag` in a `weight` that starts standard normal, with zeros at `padding_idx`.

    >>> nn.EmbeddingBag(10, 3)(pb.asarray([1, 2, 4, 5]), pb.asarray([0, 1])).shape
    (2, 3)
    """

    _shown_settings = ("num_embeddings", "embedding_dim", "mode", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_choice("EmbeddingBag", "mode", mode, "sum", "mean", "max")
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *settings, device=device, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, x: Any, /, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """A row for each bag. The arguments are those of `embedding_bag`."""
        lookup = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return embedding_bag(x, self.weight, offsets, *lookup, *bags)
