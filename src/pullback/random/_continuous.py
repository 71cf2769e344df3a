"""Samples of real and complex numbers."""

import math
from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import require_early
from pullback._primitives.arithmetic import complex_
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType
from pullback._tensor.placement import creates
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.random._arguments import ShapeLike, draw_shape, draw_type, real_parameter
from pullback.random._generator import Generator, fresh_bits

_FURTHEST_TAIL = 6  # standard deviations; beyond it, erf leaves too few distinct values


def _grid(bits: Tensor, dtype: DType) -> tuple[Tensor, float]:
    """Whole numbers below 2 ** the precision of a type, and the step that maps them to [0, 1)."""
    digits, whole = np.finfo(dtype).nmant + 1, dtypes.signed_of(dtype)
    return pb.astype(pb.astype(bits >> 64 - digits, whole), dtype), 2.0**-digits


def inside_unit(bits: Tensor, dtype: DType) -> Tensor:
    """Uniform in (0, 1), with steps of 2**-63 near 0, where rare events are decided."""
    fine = (pb.astype(pb.astype(bits >> 1, pb.int64), dtype) + 0.5) * 2.0**-63
    return pb.minimum(fine, 1 - float(np.finfo(dtype).epsneg))


@creates
def uniform(
    shape: ShapeLike | None = None,
    *,
    low: Any = 0.0,
    high: Any = 1.0,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Uniform samples from `low` up to, but never equal to, `high`. The bounds may be tensors.

    >>> x = pb.random.uniform(100, low=2, high=3)
    >>> pb.all((x >= 2) & (x < 3)).item()
    True
    """
    dtype = draw_type("uniform", dtype, "f")
    low, high = real_parameter("uniform", low, dtype), real_parameter("uniform", high, dtype)
    shape, width = draw_shape("uniform", shape, low.shape, high.shape), high - low
    problem = f"uniform: high - low must be finite in {dtype}, and not negative"
    width = require_early((width >= 0) & (width < math.inf), width, problem)
    whole, step = _grid(fresh_bits(shape, rng), low.dtype)
    x, low, high = (pb.astype(v, dtype) for v in (low + width * (whole * step), low, high))
    return pb.where(x == high, pb.nextafter(high, low), x)  # rounding can reach `high`


@creates
def normal(
    shape: ShapeLike = (), *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """Normal samples with mean 0 and variance 1. Each part of a complex one has variance 1/2.

    >>> pb.random.normal((2, 3)).shape
    (2, 3)
    """
    dtype, shape = draw_type("normal", dtype, "fc"), draw_shape("normal", shape)

    def part() -> Tensor:
        whole, step = _grid(fresh_bits(shape, rng), dtypes.accumulator_type(dtypes.real_of(dtype)))
        return pb.erfinv(whole * (2 * step) + (step - 1))  # exact, symmetric and inside (-1, 1)

    if KIND[dtype] == "c":
        return wrap(complex_(read(part()), read(part())))
    return pb.astype(part() * math.sqrt(2), dtype)


@creates
def truncated_normal(
    shape: ShapeLike | None = None,
    *,
    low: Any = -2.0,
    high: Any = 2.0,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Standard normal samples that lie from `low` to `high`, a range that must reach within ±6.

    >>> pb.all(pb.random.truncated_normal(100, low=0, high=pb.inf) >= 0).item()
    True
    """
    name = "truncated_normal"
    dtype, low, high = (
        draw_type(name, dtype, "f"),
        *(real_parameter(name, x, pb.float64) for x in (low, high)),
    )
    shape = draw_shape(name, shape, low.shape, high.shape)
    fits = (low < high) & (low <= _FURTHEST_TAIL) & (high >= -_FURTHEST_TAIL)
    low = require_early(fits, low, f"{name}: needs low < high, reaching within ±{_FURTHEST_TAIL}")
    start, stop = pb.erf(low * math.sqrt(0.5)), pb.erf(high * math.sqrt(0.5))
    level = start + (stop - start) * inside_unit(fresh_bits(shape, rng), pb.float64)
    edge = math.nextafter(1, 0)  # an infinite bound is never drawn
    x = pb.erfinv(pb.clip(level, -edge, edge)) * math.sqrt(2)
    return pb.astype(pb.clip(x, low, high), dtype)


@creates
def exponential(
    shape: ShapeLike = (), *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """Exponential samples with mean 1.

    >>> round(pb.random.exponential(10_000).mean().item())
    1
    """
    dtype = draw_type("exponential", dtype, "f")
    unit = inside_unit(
        fresh_bits(draw_shape("exponential", shape), rng), dtypes.accumulator_type(dtype)
    )
    return pb.astype(-pb.log(unit), dtype)


@creates
def gumbel(
    shape: ShapeLike = (), *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """Samples of the standard Gumbel distribution, of maxima.

    >>> pb.random.gumbel((2, 3)).shape
    (2, 3)
    """
    dtype = draw_type("gumbel", dtype, "f")
    unit = inside_unit(fresh_bits(draw_shape("gumbel", shape), rng), dtypes.accumulator_type(dtype))
    return pb.astype(-pb.log(-pb.log1p(-unit)), dtype)
