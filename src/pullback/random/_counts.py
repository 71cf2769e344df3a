"""Poisson and binomial samples: by inversion for a small mean, and by rejection for a large one."""

import math
from collections.abc import Callable
from typing import Any

import pullback as pb
from pullback._array.arguments import require_early
from pullback._ir.sizes import Shape
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType
from pullback._tensor.placement import creates
from pullback._tensor.tensor import Tensor
from pullback.random._arguments import ShapeLike, draw_shape, draw_type, real_parameter
from pullback.random._generator import Generator, fresh_bits
from pullback.random._rejection import Proposal, sample_by_rejection, split_key, uniforms

_LARGE_MEAN = 10.0  # from here on, Hörmann's envelopes lie above the probabilities
_PTRS_MARGIN = 1.01  # without it, the Poisson envelope is up to 0.6% too low, near a mean of 14
_NEGLIGIBLE = 1e-19  # a probability that the uniform number of an inversion cannot resolve
_TERMS_PER_STEP = 8  # of an inversion, fused into one pass over memory
_STIRLING_FROM = 1000  # two terms of the series are then right to rounding


def _invert(key: Tensor, first: Tensor, ratio: Callable[[Tensor], Tensor]) -> Tensor:
    """Search the CDF from 0, which has the probability `first`. P(k + 1) is `ratio(k) * P(k)`."""

    def goes_on(rest: Tensor, term: Tensor) -> Tensor:
        return pb.logical_and(rest > 0, term > _NEGLIGIBLE)

    def search(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rest, term, count, k = state
        for _ in range(_TERMS_PER_STEP):
            term, k = term * ratio(k), k + 1
            rest, count = rest - term, count + goes_on(rest, term)
        return rest, term, count, k

    rest = uniforms(key, first.shape[0]) - first
    start = rest, first, pb.zeros_like(first), pb.zeros((), dtype=pb.float64)
    counts: Tensor = pb.while_loop(lambda state: pb.any(goes_on(*state[:2])), search, start)[2]
    return counts


def log_poisson(k: Tensor, mean: Tensor, excess: Tensor) -> Tensor:
    """log P(k), given `excess = k - mean`. No terms of the size of the mean cancel."""
    direct = k * pb.log(mean) - mean - pb.gammaln(k + 1)
    stirling = pb.log(2 * math.pi * k) / 2 + (1 / 12 - 1 / (360 * k * k)) / k
    return pb.where(k < _STIRLING_FROM, direct, excess - k * pb.log1p(excess / mean) - stirling)


def _transform(u: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Hörmann's (1993) approximate inverse CDF, about the centre, and its slope."""
    edge = pb.minimum(u, 1 - u)
    return (2 * a / edge + b) * (u - 0.5), a / (edge * edge) + b


def _propose_poisson(u: Tensor, v: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """PTRS. The candidate counts from the whole part of the mean, to be exact above 2**53."""
    whole, b = pb.floor(mean), 0.931 + 2.53 * pb.sqrt(mean)
    x, slope = _transform(u, 0.02483 * b - 0.059, b)
    offset = pb.floor(x + (mean - whole) + 0.43)
    k, height = whole + offset, v * _PTRS_MARGIN * (1.1239 + 1.1328 / (b - 3.4)) / slope
    return offset, (k >= 0) & (pb.log(height) <= log_poisson(k, mean, offset - (mean - whole)))


def _propose_binomial(u: Tensor, v: Tensor, n: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """BTRS, for p <= 1/2. The candidate counts from the whole part of the mean."""
    mean = n * p
    whole, deviation = pb.floor(mean), pb.sqrt(mean * (1 - p))

    def log_weight(k: Tensor) -> Any:  # Poisson successes and failures, given that they sum to n
        return log_poisson(k, mean, k - mean) + log_poisson(n - k, n - mean, mean - k)

    b = 1.15 + 2.53 * deviation
    x, slope = _transform(u, 0.0248 * b + 0.01 * p - 0.0873, b)
    offset = pb.floor(x + (mean - whole) + 0.5)
    k, height = whole + offset, v * (2.83 + 5.1 / b) * deviation / slope
    below = pb.log(height) <= log_weight(k) - log_weight(pb.floor(mean + p))
    return offset, (k >= 0) & (k <= n) & below


def _merge_large(
    small: Tensor, mean: Tensor, propose: Proposal, key: Tensor, *parameters: Tensor
) -> Tensor:
    """The `small` counts as integers, with samples by rejection where the mean is large."""
    is_large, counts = mean >= _LARGE_MEAN, pb.astype(small, pb.int64)

    def reject() -> Tensor:
        offsets = sample_by_rejection(propose, key, *parameters)
        return pb.where(is_large, pb.astype(mean, pb.int64) + pb.astype(offsets, pb.int64), counts)

    merged: Tensor = pb.cond(pb.any(is_large), reject, lambda: counts)
    return merged


@pb.jit
def _sample_poisson(key: Tensor, mean: Tensor) -> Tensor:
    low, high = pb.where(mean < _LARGE_MEAN, mean, 0), pb.maximum(mean, _LARGE_MEAN)
    small = _invert(split_key(key, 0), pb.exp(-low), lambda k: low * (1 / (k + 1)))
    return _merge_large(small, mean, _propose_poisson, split_key(key, 1), high)


@pb.jit
def _sample_binomial(key: Tensor, n: Tensor, p: Tensor) -> Tensor:
    rare = pb.minimum(p, 1 - p)
    is_large = n * rare >= _LARGE_MEAN
    low = pb.where(is_large, 0, rare)
    first, odds = pb.exp(n * pb.log1p(-low)), low / (1 - low)
    small = _invert(split_key(key, 0), first, lambda k: odds * (n - k) * (1 / (k + 1)))
    large = pb.where(is_large, n, 2 * _LARGE_MEAN), pb.where(is_large, rare, 0.5)
    counts = _merge_large(small, n * rare, _propose_binomial, split_key(key, 1), *large)
    return pb.where(p > 0.5, pb.astype(n, pb.int64) - counts, counts)


def _draw(sampler: Any, shape: Shape, rng: Generator | None, *parameters: Tensor) -> Tensor:
    vectors = (pb.ravel(pb.broadcast_to(pb.stop_gradient(x), shape)) for x in parameters)
    return pb.reshape(sampler(fresh_bits((), rng), *vectors), shape)


def _narrow(operation: str, counts: Tensor, dtype: DType) -> Tensor:
    if KIND[dtype] != "f" and dtype.itemsize < 8:
        fits = counts <= dtypes.extremes(dtype)[1]
        counts = require_early(fits, counts, f"{operation}: a sample does not fit {dtype}")
    return pb.astype(counts, dtype)


@creates
def poisson(
    lam: Any,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Poisson counts with the mean `lam`, as int64 by default.

    Raises:
        ValueError: Unless `lam` is from 0 to `2**62`, and the counts fit their type.

    >>> round(pb.random.poisson(4.0, 10_000).mean().item())
    4
    """
    dtype, lam = draw_type("poisson", dtype, "iuf"), real_parameter("poisson", lam, pb.float64)
    shape = draw_shape("poisson", shape, lam.shape)
    lam = require_early((lam >= 0) & (lam <= 2.0**62), lam, "poisson: lam must be from 0 to 2**62")
    return _narrow("poisson", _draw(_sample_poisson, shape, rng, lam), dtype)


@creates
def binomial(
    n: Any,
    p: Any,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """The numbers of successes in `n` trials that each have the chance `p`, as int64 by default.

    Raises:
        ValueError: Unless `n` is a whole number below `2**53`, `p` is from 0 to 1, and the counts
            fit their type.

    >>> pb.random.binomial(7, [0.0, 1.0]).tolist()
    [0, 7]
    """
    dtype = draw_type("binomial", dtype, "iuf")
    n, p = (real_parameter("binomial", x, pb.float64) for x in (n, p))
    shape, fits = draw_shape("binomial", shape, n.shape, p.shape), (n >= 0) & (n < 2.0**53)
    problem = "binomial: n must be a whole number from 0 to 2**53 - 1"
    n = require_early(fits & (n == pb.floor(n)), n, problem)
    p = require_early((p >= 0) & (p <= 1), p, "binomial: p must be from 0 to 1")
    return _narrow("binomial", _draw(_sample_binomial, shape, rng, n, p), dtype)
