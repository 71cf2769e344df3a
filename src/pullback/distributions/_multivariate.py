"""The multivariate normal distribution."""

import math
from typing import Any, ClassVar, Self

import pullback as pb
from pullback import random
from pullback._array.arguments import rename_errors
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
from pullback._tensor.tensor import Tensor
from pullback.distributions._constraints import lower_cholesky, positive_definite, real_vector
from pullback.distributions._distribution import Parametric, Rng
from pullback.distributions._math import LOG_ROOT_TAU
from pullback.distributions._trees import as_reals
from pullback.random._arguments import ShapeLike, draw_shape
from pullback.random._multivariate import is_symmetric, times_vectors


def _inverse(lower: Tensor) -> Tensor:
    identity = pb.broadcast_to(pb.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return pb.linalg.solve_triangular(lower, identity, lower=True)


def whiten(lower: Tensor, vectors: Tensor) -> Tensor:
    """Solve for each vector on the last axis. Those that share a matrix take one solve."""
    shape = pb.broadcast_shapes(lower.shape[:-1], vectors.shape)
    own = (1,) * (len(shape) + 1 - lower.ndim) + lower.shape[:-2]
    shared = tuple(axis for axis, size in enumerate(own) if size == 1)
    ends = tuple(range(-len(shared), 0))
    columns = pb.moveaxis(pb.broadcast_to(vectors, shape), shared, ends)
    rows = columns.shape[: len(shape) - len(shared)]
    solved = pb.linalg.solve_triangular(
        pb.reshape(lower, (*rows, shape[-1])),
        pb.reshape(columns, (*rows, math.prod(columns.shape[len(rows) :]))),
        lower=True,
    )
    return pb.moveaxis(pb.reshape(solved, columns.shape), ends, shared)


class MultivariateNormal(Parametric):
    """Normal vectors with the mean `loc`. Exactly one of the three matrices sets their covariance.

    `scale_tril` is its Cholesky factor, and the cheapest. A covariance or precision that is not
    positive definite raises even if `validate_args` is False.

    >>> d = pb.distributions.MultivariateNormal(pb.zeros(2), [[4.0, 2.0], [2.0, 10.0]])
    >>> d.scale_tril.tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """

    arg_constraints: ClassVar = {
        "loc": real_vector,
        "covariance_matrix": positive_definite,
        "precision_matrix": positive_definite,
        "scale_tril": lower_cholesky,
    }
    support = real_vector
    has_rsample = True
    _event_ndim = _class_axes = 1
    loc: Tensor
    _scale_tril: Tensor  # its batch axes have size 1 where the batch shares it

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        names = "covariance_matrix", "precision_matrix", "scale_tril"
        matrices = zip(names, (covariance_matrix, precision_matrix, scale_tril), strict=True)
        if len(given := [(name, x) for name, x in matrices if x is not None]) != 1:
            raise ValueError(f"{self._name}: needs exactly one of {', '.join(names)}")
        name, (loc, matrix) = given[0][0], as_reals(self._name, loc, given[0][1])
        if not loc.ndim or matrix.ndim < 2 or matrix.shape[-2:] != matrix.shape[-1:] * 2:
            problem = f"needs a loc of shape (..., n) and a {name} of shape (..., n, n)"
            raise ValueError(f"{self._name}: {problem}, not {loc.shape} and {matrix.shape}")
        shape = broadcast_shapes(self._name, loc.shape, matrix.shape[:-1])
        if shape[-1] != matrix.shape[-1]:
            raise ValueError(f"{self._name}: a {name} of {matrix.shape} does not fit {loc.shape}")
        self._set(validate_args, loc=loc if loc.shape == shape else pb.broadcast_to(loc, shape))
        self._scale_tril = _with_ndim(self._factor(name, matrix), len(shape) + 1)

    def _factor(self, name: str, matrix: Tensor) -> Tensor:
        if name == "scale_tril":
            return self._check(name, matrix, lower_cholesky)
        problem = f"{name} must be finite and symmetric"
        x = self._require(lambda: is_symmetric(matrix), matrix, problem)
        x = (x + x.mT) / 2  # so that the gradient is symmetric too
        is_precision = name == "precision_matrix"
        with rename_errors("cholesky", self._name):
            # Reversing both axes turns the factors L L' of a precision into U U'.
            lower = pb.linalg.cholesky(x[..., ::-1, ::-1] if is_precision else x)
            lower = self._check(f"the factor of {name}", lower, lower_cholesky)  # fail at once
        return _inverse(lower[..., ::-1, ::-1].mT) if is_precision else lower

    def expand(self, batch_shape: ShapeLike) -> Self:
        shape = draw_shape(f"{self._name}.expand", batch_shape, self.batch_shape)
        loc = pb.broadcast_to(self.loc, (*shape, *self.event_shape))
        return self._replace(loc=loc, _scale_tril=_with_ndim(self._scale_tril, loc.ndim + 1))

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return pb.broadcast_to(matrix, (*self.loc.shape, self.loc.shape[-1]))

    @property
    def _lower(self) -> Tensor:
        return pb.tril(self._scale_tril)  # the other triangle takes no gradient

    @property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor of the covariance."""
        return self._for_batch(self._lower)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        return self._for_batch(self._lower @ self._lower.mT)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        inverse = _inverse(self._scale_tril)
        return self._for_batch(inverse.mT @ inverse)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return pb.broadcast_to(pb.sum(pb.square(self._lower), axis=-1), self.loc.shape)

    def _log_normalizer(self) -> Any:
        return pb.sum(pb.log(pb.linalg.diagonal(self._scale_tril)) + LOG_ROOT_TAU, axis=-1)

    def _draw(self, shape: Shape, rng: Rng) -> Any:
        noise = random.normal((*shape, *self.event_shape), dtype=self.loc.dtype, rng=rng)
        return self.loc + times_vectors(self._lower, noise)

    def _log_prob(self, x: Tensor) -> Any:
        z = whiten(self._scale_tril, x - self.loc)
        return -0.5 * pb.sum(z * z, axis=-1) - self._log_normalizer()

    def _entropy(self) -> Any:
        return pb.broadcast_to(self._log_normalizer() + 0.5 * self.loc.shape[-1], self.batch_shape)


def _with_ndim(x: Tensor, ndim: int) -> Tensor:
    """Leading axes of size 1 keep the parameters aligned when `vmap` adds an axis to each."""
    return x if x.ndim == ndim else pb.reshape(x, (*[1] * (ndim - x.ndim), *x.shape))
