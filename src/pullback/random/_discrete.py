"""Samples of booleans, integers and items."""

import math
from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import axis_of, peek_type, require_early
from pullback._array.searching import insertion_points
from pullback._ir.sizes import Shape, Size
from pullback._primitives.indexing import gather
from pullback._primitives.sorting import argsort, sort
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType
from pullback._tensor.conversion import node_of
from pullback._tensor.placement import creates
from pullback._tensor.scope import read
from pullback._tensor.symint import SymInt, unwrap_size
from pullback._tensor.tensor import Tensor, wrap
from pullback.random._arguments import ShapeLike, draw_shape, draw_type, real_parameter
from pullback.random._continuous import exponential, gumbel, inside_unit
from pullback.random._generator import Generator, fresh_bits


@creates
def bernoulli(
    p: Any = 0.5,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """True with probability `p`, a number or a tensor.

    >>> pb.random.bernoulli(pb.asarray([0.0, 1.0])).tolist()
    [False, True]
    """
    if isinstance(p, tuple):
        raise TypeError(f"bernoulli: the probability comes first; did you mean shape={p}?")
    dtype, p = draw_type("bernoulli", dtype, "biuf"), real_parameter("bernoulli", p)
    p = require_early((p >= 0) & (p <= 1), p, "bernoulli: p must be from 0 to 1")
    return pb.astype(
        inside_unit(fresh_bits(draw_shape("bernoulli", shape, p.shape), rng), p.dtype) < p, dtype
    )


def _high_half(a: Any, b: Any) -> Tensor:
    """The upper 64 bits of the product of two uint64."""
    mask = (1 << 32) - 1
    a1, a0, b1, b0 = a >> 32, a & mask, b >> 32, b & mask
    middle = a1 * b0 + (a0 * b0 >> 32)
    upper: Tensor = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & mask) >> 32)
    return upper


def _below(count: Any, shape: Shape, rng: Generator | None) -> Tensor:
    """The whole part of `count` times a fraction with at least 32 more bits than it has."""
    bits = fresh_bits(shape, rng)
    if isinstance(count, int) and count == 1 << 64:
        return bits
    whole = _high_half(bits, count)
    if isinstance(count, int) and count <= 1 << 32:
        return whole
    rest = bits * count
    carries = rest + _high_half(fresh_bits(shape, rng), count) < rest
    return pb.add(whole, pb.astype(carries, pb.uint64))


@creates
def integers(
    shape: ShapeLike | None = None,
    *,
    low: Any = 0,
    high: Any = None,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Uniform integers from `low` to `high - 1`. The bounds may be tensors.

    >>> pb.random.integers(3, low=5, high=6).tolist()
    [5, 5, 5]
    """
    dtype = draw_type("integers", dtype, "iu")
    if high is None:
        raise TypeError("integers: needs an upper bound, as in integers(shape, high=10)")
    least, most = dtypes.extremes(dtype)
    problem = f"integers: needs low < high, with every value between them fitting {dtype}"
    if all(isinstance(x, int | np.integer) for x in (low, high)):
        if not least <= (low := int(low)) < (high := int(high)) <= most + 1:
            raise ValueError(f"{problem}, not {low} and {high}")
        shape, count, start = draw_shape("integers", shape), high - low, low % (1 << 64)
    else:
        if any(KIND[peek_type(x).dtype] not in "iu" for x in (low, high)):
            raise TypeError("integers: low and high must be integers")
        low, high = (wrap(node_of(x)) for x in (low, high))
        shape = draw_shape("integers", shape, low.shape, high.shape)
        fits = (low < high) & (low >= least) & (high <= most + 1)
        start = pb.astype(low, pb.uint64)
        count = require_early(fits, pb.astype(high, pb.uint64) - start, problem)
    return pb.astype(_below(count, shape, rng) + start, dtype)


def _index_type(operation: str, dtype: Any, count: Any) -> DType:
    found = draw_type(operation, dtype, "iu")
    if type(count) is int and count - 1 > dtypes.extremes(found)[1]:
        raise ValueError(f"{operation}: {found} cannot number {count} items")
    return found


def _invert_totals(weights: Tensor, shape: Shape, rng: Generator | None) -> Tensor:
    """Indices along the last axis, each found by a search of the running sums."""
    totals = pb.cumulative_sum(weights, axis=-1)
    levels = inside_unit(fresh_bits(shape, rng), totals.dtype) * totals[..., -1]
    return wrap(insertion_points(read(totals), read(levels), False))


def _draw_many_distinct(count: Any, wanted: Any, rng: Generator | None) -> Tensor:
    """As `_draw_distinct`, for up to a third of the items. A table of them replaces the sort."""
    draws = integers(total := 7 * wanted // 4 + 1024, high=count, dtype=pb.int64, rng=rng)
    turns = pb.arange(total)
    is_new = pb.full(count, total, pb.int64).at[draws].min(turns)[draws] == turns
    places = pb.where(is_new, pb.minimum(pb.cumsum(is_new) - 1, wanted), wanted)
    return pb.zeros(wanted + 1, pb.int64).at[places].max(draws)[:-1]


def _draw_distinct(count: Any, wanted: Any, rng: Generator | None) -> Tensor:
    """The first distinct values among some draws with replacement.

    If at most an eighth of the items are wanted, these fall short with a chance below 2**-128.
    """
    draws = integers(total := 2 * wanted + 64, high=count, dtype=pb.int64, rng=rng)
    order = pb.argsort(draws)
    rising = wrap(gather(read(draws), [read(order)], [0]))
    is_new = pb.concat([pb.ones_like(rising[:1], dtype=pb.bool), rising[1:] != rising[:-1]])
    firsts = sort(read(pb.where(is_new, order, total - 1)), 0, False, unwrap_size(wanted))
    return wrap(gather(read(draws), [firsts], [0]))


@creates
def categorical(
    logits: Any,
    axis: int = -1,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Indices along an axis of `logits`, drawn with the probabilities that its softmax gives.

    The other axes broadcast to `shape`.

    Raises:
        ValueError: If the largest logit of a distribution is not finite.

    >>> pb.random.categorical(pb.asarray([-np.inf, 0.0]), shape=3).tolist()
    [1, 1, 1]
    """
    x = real_parameter("categorical", logits).detach()
    x = pb.moveaxis(x, axis_of("categorical", axis, x.shape), -1)
    shape, classes = draw_shape("categorical", shape, x.shape[:-1]), x.shape[-1]
    dtype = _index_type("categorical", dtype, classes)
    if classes == 0:
        raise ValueError(f"categorical: the logits have no classes along axis {axis}")
    top = pb.max(x, axis=-1, keepdims=True)  # without it, large logits would swamp the noise
    top = require_early(pb.isfinite(top), top, "categorical: the largest logit must be finite")
    if math.prod(shape) > math.prod(x.shape[:-1]):  # several draws share one table of totals
        return pb.astype(_invert_totals(pb.exp(pb.astype(x - top, pb.float64)), shape, rng), dtype)
    noise = gumbel((*shape, classes), dtype=x.dtype, rng=rng)
    return pb.astype(pb.argmax(x - top + noise, axis=-1), dtype)


def _population(operation: str, a: Any, axis: int) -> tuple[Tensor | None, Any, int]:
    """The items, or None if they are a range; how many there are; and their axis."""
    if isinstance(a, int | np.integer | Size | SymInt):
        return None, draw_shape(operation, a)[0], 0
    if not (items := pb.asarray(a)).ndim:
        raise TypeError(f"{operation}: needs an int, or items along an axis, not {a!r}")
    axis = axis_of(operation, axis, items.shape)
    return items, items.shape[axis], axis


def _pick(items: Tensor | None, index: Tensor, axis: int, dtype: Any) -> Tensor:
    picked: Tensor = index if items is None else items[(*[slice(None)] * axis, index)]
    return picked if dtype is None else pb.astype(picked, dtype)


@creates
def permutation(
    x: Any, axis: int = 0, *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """`x` shuffled along an axis. An integer stands for `arange(x)`.

    >>> sorted(pb.random.permutation(4).tolist())
    [0, 1, 2, 3]
    """
    items, count, axis = _population("permutation", x, axis)
    dtype = _index_type("permutation", dtype, count) if items is None else dtype
    return _pick(items, pb.argsort(fresh_bits((count,), rng)), axis, dtype)


@creates
def choice(
    a: Any,
    shape: ShapeLike = (),
    replace: bool = True,
    p: Any = None,
    axis: int = 0,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """A sample of the items along an axis of `a`. An integer stands for `arange(a)`.

    Args:
        replace: Whether an item may be drawn more than once.
        p: A weight for each item. They need not add up to 1.

    Raises:
        ValueError: If there are too few items to draw, or a weight is negative or not finite.

    >>> pb.random.choice([10, 20, 30], 2, p=[0, 1, 0]).tolist()
    [20, 20]
    """
    items, count, axis = _population("choice", a, axis)
    dtype = _index_type("choice", dtype, count) if items is None else dtype
    shape = draw_shape("choice", shape)
    wanted = math.prod(shape)
    needed = min(wanted, 1) if replace else wanted
    if count < needed:
        raise ValueError(f"choice: cannot draw {wanted} of {count} items with replace={replace}")
    if p is not None:
        p = real_parameter("choice", p, pb.float64).detach()
        if p.shape != (count,):
            raise ValueError(f"choice: p has shape {p.shape}, but there are {count} items")
        fits = pb.all((p >= 0) & (p < math.inf)) & (pb.sum(p > 0) >= needed)
        p = require_early(
            fits, p, f"choice: p must be finite and not negative, with {needed} above 0"
        )
    if not replace and p is None and 8 * wanted + 64 <= count:
        index = pb.reshape(_draw_distinct(count, wanted, rng), shape)
    elif not replace and p is None and 3 * wanted + 1024 <= count:
        index = pb.reshape(_draw_many_distinct(count, wanted, rng), shape)
    elif not replace:  # a race, which each item finishes at a rate of its weight
        times = (
            fresh_bits((count,), rng)
            if p is None
            else exponential(count, dtype=p.dtype, rng=rng) / p
        )
        index = pb.reshape(wrap(argsort(read(times), 0, False, unwrap_size(wanted))), shape)
    elif p is None or not wanted:
        index = integers(shape, high=count if wanted else 1, rng=rng)
    else:
        index = _invert_totals(p, shape, rng)
    return _pick(items, index, axis, dtype)
