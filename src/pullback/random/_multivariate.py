"""Samples of correlated normal vectors."""

from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice, rename_errors, require_early
from pullback._tensor.placement import creates
from pullback._tensor.tensor import Tensor
from pullback.random._arguments import (
    ShapeLike,
    draw_shape,
    real_parameter,
    real_result_type,
)
from pullback.random._continuous import normal
from pullback.random._generator import Generator


def is_symmetric(x: Tensor) -> Tensor:
    """For each matrix, whether it equals its transpose to half the digits of float32."""
    scales = pb.sqrt(pb.abs(pb.linalg.diagonal(x)))
    slack = 3e-4 * scales[..., None] * scales[..., None, :]
    return pb.all(pb.abs(x - x.mT) <= slack, axis=(-2, -1))


def times_vectors(matrix: Tensor, vectors: Tensor) -> Tensor:
    """`matrix @ vector` along the last axis. A matrix that vectors share is not copied."""
    return pb.einsum("...ij,...j->...i", matrix, vectors)


def _root(cov: Tensor) -> Tensor:
    """A factor of a covariance that may be singular."""
    values, vectors = pb.linalg.eigh(cov)
    slack = cov.shape[-1] * pb.finfo(pb.float32).eps * values[..., -1:]
    values = require_early(
        values >= -slack, values, "multivariate_normal: cov has a negative eigenvalue"
    )
    return pb.multiply(vectors, pb.sqrt(pb.maximum(values, 0))[..., None, :])


@creates
def multivariate_normal(
    mean: Any,
    cov: Any,
    shape: ShapeLike | None = None,
    *,
    method: str = "cholesky",
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Normal vectors with this `mean` and covariance, in which they are differentiable.

    The other axes of both broadcast to `shape`. It raises `ValueError` unless `cov` is symmetric
    and positive definite. With `method="eigh"`, which is slower, it may be singular.

    >>> pb.random.multivariate_normal([0.0, 1.0], [[2.0, 1.0], [1.0, 2.0]], 5).shape
    (5, 2)
    """
    name = "multivariate_normal"
    check_choice(name, "method", method, "cholesky", "eigh")
    dtype = real_result_type(name, dtype, mean, cov)
    widest = pb.result_type(dtype, real_result_type(name, None, mean, cov))
    mean, cov = (real_parameter(name, x, widest) for x in (mean, cov))
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        problem = "needs a mean of shape (..., n) and a cov of shape (..., n, n)"
        raise ValueError(f"{name}: {problem}, not {mean.shape} and {cov.shape}")
    shape = draw_shape(name, shape, mean.shape[:-1], cov.shape[:-2])
    cov = require_early(is_symmetric(cov), cov, f"{name}: cov must be finite and symmetric")
    with rename_errors("cholesky", name):
        factor = (pb.linalg.cholesky if method == "cholesky" else _root)((cov + cov.mT) / 2)
    noise = normal((*shape, mean.shape[-1]), dtype=mean.dtype, rng=rng)
    return pb.astype(mean + times_vectors(factor, noise), dtype)
