"""Gamma samples and those that are made from them, with implicit reparameterisation gradients.

All are computed from logarithms in float64, since a small concentration makes a sample underflow.
"""

import math
from typing import Any

import pullback as pb
from pullback._ir.sizes import Shape
from pullback._tensor.placement import creates
from pullback._tensor.tensor import Tensor
from pullback.random._arguments import (
    ShapeLike,
    draw_shape,
    positive_parameter,
    real_result_type,
)
from pullback.random._continuous import normal
from pullback.random._generator import Generator, fresh_bits
from pullback.random._rejection import sample_by_rejection, split_key, uniforms

_LOG_NEGLIGIBLE = -40.0  # below exp of this, the CDF is the first term of its series, to rounding
_LARGE_CONCENTRATION = 1e6  # above it, the slope's expansion in 1 / a is right to 1e-9


def _propose(u: Tensor, v: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Marsaglia and Tsang (2000), for a >= 1, arranged so that no terms of the size of a cancel."""
    z, d = pb.erfinv(2 * u - 1) * math.sqrt(2), a - 1 / 3
    step = z / pb.sqrt(9 * d)
    log_root = pb.log1p(step)
    log_ratio = z * z / 2 + d * (3 * (log_root - step) - step * step * (3 + step))
    return pb.log(d) + 3 * log_root, (step > -1) & (pb.log(v) < log_ratio)


@pb.jit
def _sample_logs(key: Tensor, a: Tensor) -> Tensor:
    valid = (a > 0) & (a < math.inf)  # any other would never be accepted
    # Gamma(a) is distributed as Gamma(a + 1) * uniform ** (1 / a).
    boosted = pb.where(valid, pb.where(a < 1, a + 1, a), 1)
    logs = sample_by_rejection(_propose, split_key(key, 0), boosted)
    shrink = pb.where(a < 1, pb.log(uniforms(split_key(key, 1), a.shape[0])) / a, 0)
    return pb.where(valid, logs + shrink, math.nan)


def _slope(a: Tensor, log_x: Tensor) -> Tensor:
    """d log(x) / da at a fixed quantile, -(dCDF/da) / (x * PDF) (Figurnov et al., 2018)."""
    is_tiny, is_large = log_x < _LOG_NEGLIGIBLE, a > _LARGE_CONCENTRATION
    tiny = (pb.digamma(a + 1) - log_x) / a
    excess = pb.expm1(log_x - pb.log(a))
    large = 1 + excess * (1 / 2 - excess * (1 / 6 - excess / 12)) + 1 / (6 * a)
    b, log_y = pb.where(is_tiny | is_large, 1, a), pb.where(is_tiny | is_large, 0, log_x)
    y = pb.exp(log_y)
    rise = pb.jvp(lambda b: pb.special.gammainc(b, y), (b,), (pb.ones_like(b),))[1]
    usual = -rise * pb.exp(y + pb.gammaln(b) - b * log_y)
    return pb.where(is_tiny, tiny, pb.where(is_large, large * pb.exp(-log_x), usual))


@pb.custom_jvp
def _at_fixed_quantile(a: Tensor, log_x: Tensor) -> Tensor:
    return log_x


@_at_fixed_quantile.defjvp
def _follow_quantile(primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    log_x = _at_fixed_quantile(*primals)
    return log_x, _slope(primals[0], log_x) * tangents[0]


def log_gammas(a: Tensor, shape: Shape, rng: Generator | None) -> Tensor:
    """Logarithms of gamma samples, in float64. A concentration out of range gives NaN."""
    a = pb.broadcast_to(pb.astype(a, pb.float64), shape)
    logs = _sample_logs(fresh_bits((), rng), pb.ravel(pb.stop_gradient(a)))
    result: Tensor = _at_fixed_quantile(a, pb.reshape(logs, shape))
    return result


def betas(a: Tensor, b: Tensor, shape: Shape, rng: Generator | None) -> Tensor:
    return pb.special.expit(log_gammas(a, shape, rng) - log_gammas(b, shape, rng))


def dirichlets(alpha: Tensor, shape: Shape, rng: Generator | None) -> Tensor:
    return pb.special.softmax(log_gammas(alpha, (*shape, alpha.shape[-1]), rng), axis=-1)


def student_ts(df: Tensor, shape: Shape, rng: Generator | None) -> Tensor:
    half = pb.astype(df, pb.float64) / 2
    spread = pb.exp((pb.log(half) - log_gammas(half, shape, rng)) / 2)
    return pb.multiply(normal(shape, dtype=pb.float64, rng=rng), spread)


@creates
def gamma(
    a: Any,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Gamma samples with scale 1 and the concentration `a`, in which they are differentiable.

    It raises `ValueError` unless `a` is positive and finite. A sample that is too small for
    its type is 0: `loggamma` keeps those apart.

    >>> round(pb.random.gamma(3.0, 10_000).mean().item())
    3
    """
    dtype, a = real_result_type("gamma", dtype, a), positive_parameter("gamma", "a", a)
    return pb.astype(pb.exp(log_gammas(a, draw_shape("gamma", shape, a.shape), rng)), dtype)


@creates
def loggamma(
    a: Any,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """The logarithms of the samples of `gamma`, which stay finite where those underflow.

    >>> pb.isfinite(pb.random.loggamma(1e-6)).item()
    True
    """
    dtype, a = real_result_type("loggamma", dtype, a), positive_parameter("loggamma", "a", a)
    return pb.astype(log_gammas(a, draw_shape("loggamma", shape, a.shape), rng), dtype)


@creates
def beta(
    a: Any,
    b: Any,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Beta samples, from 0 to 1 with the mean `a / (a + b)`, and differentiable in both.

    It raises `ValueError` unless `a` and `b` are positive and finite.

    >>> round(pb.random.beta(1.0, 4.0, 10_000).mean().item(), 1)
    0.2
    """
    dtype = real_result_type("beta", dtype, a, b)
    a, b = positive_parameter("beta", "a", a), positive_parameter("beta", "b", b)
    return pb.astype(betas(a, b, draw_shape("beta", shape, a.shape, b.shape), rng), dtype)


@creates
def dirichlet(
    alpha: Any,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Vectors that sum to 1, differentiable in the concentrations on the last axis of `alpha`.

    Its other axes broadcast to `shape`. It raises `ValueError` unless all are positive and finite.

    >>> pb.random.dirichlet([1.0, 2.0, 3.0], 5).shape
    (5, 3)
    """
    dtype = real_result_type("dirichlet", dtype, alpha)
    alpha = positive_parameter("dirichlet", "alpha", alpha)
    if not alpha.ndim or alpha.shape[-1] == 0:
        raise ValueError(f"dirichlet: alpha needs a last axis of classes, not shape {alpha.shape}")
    return pb.astype(
        dirichlets(alpha, draw_shape("dirichlet", shape, alpha.shape[:-1]), rng), dtype
    )


@creates
def t(
    df: Any,
    shape: ShapeLike | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Samples of Student's t with `df` degrees of freedom, in which they are differentiable.

    It raises `ValueError` unless `df` is positive and finite.

    >>> pb.random.t([1.0, 30.0], (4, 2)).shape
    (4, 2)
    """
    dtype, df = real_result_type("t", dtype, df), positive_parameter("t", "df", df)
    return pb.astype(student_ts(df, draw_shape("t", shape, df.shape), rng), dtype)
