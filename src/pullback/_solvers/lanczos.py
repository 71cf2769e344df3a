"""A few eigenvectors of a Hermitian map, by thick-restart Lanczos, with their derivatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._ir.program import Program
from pullback._primitives.higher_order import types_of
from pullback._solvers.implicit import attach, pass_first, pull_back, settle, with_adjoint
from pullback._solvers.krylov import Krylov, Map, iterate_cg, norm, orthogonalize, ratio
from pullback._solvers.pure import bind, run, to_program
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor


class Lanczos(NamedTuple):
    wanted: int  # of eigenvectors
    which: str
    width: int  # of the basis
    maxiter: Any
    tol: float
    check: bool


def scramble(size: Any, seed: Any, dtype: Any) -> Tensor:
    """A vector with no structure, which is the same at each call."""
    bits = pb.astype(pb.arange(size) + (seed + 1) * 1_000_003, pb.uint32)
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return pb.astype(pb.astype(bits >> 8, pb.float32) / 2**23 - 1, dtype)


def _fresh_direction(basis: Tensor, seed: Any) -> Tensor:
    w = orthogonalize(basis, scramble(basis.shape[1], seed, basis.dtype))[0]
    return w * ratio(1, norm(w))


def _extend(a: Map, basis: Tensor, projected: Tensor, first: Tensor, seed: Tensor) -> Any:
    """Fill the rows after `first`, which are zeros. Also gives the last row's weight in `a`."""

    def step(j: Tensor, state: Any) -> Any:
        basis, projected, _ = state
        w, column = orthogonalize(basis, image := a(basis[j]))
        # An invariant subspace ends the recurrence, and any new direction may follow.
        is_spent = (size := norm(w)) <= pb.finfo(w.dtype).eps * norm(image)
        row = pb.cond(is_spent, lambda: _fresh_direction(basis, seed + j), lambda: w / size)
        projected = projected.at[j].set(pb.conj(column[:-1]))  # `eigh` reads the lower triangle
        return basis.at[j + 1].set(row), projected, pb.where(is_spent, 0, size)

    return pb.fori_loop(first, len(projected), step, (basis, projected, norm(basis[0])))


def _search(how: Lanczos, program: Program, start: Tensor, *closure: Tensor) -> Tensor:
    """The eigenvectors, as rows.

    One Krylov space holds a single vector of a repeated eigenvalue. So once several have converged,
    the search starts again beside them, until that finds nothing better.
    """
    a, k, width, places = bind(program, closure), how.wanted, how.width, pb.arange(how.width)
    eps = float(pb.finfo(start.dtype).eps)
    rank = {"LM": lambda x: -abs(x), "LA": pb.negative, "SA": pb.positive}[how.which]

    def cycle(state: Any) -> Any:
        count, basis, projected, first, before, _ = state
        basis, projected, weight = _extend(a, basis, projected, first, count * (width + 1))
        values, vectors = pb.linalg.eigh(projected, check=False)
        order = pb.argsort(rank(values))
        values, vectors, scale = values[order], vectors[:, order], pb.max(abs(values))
        errors, scores = weight * abs(vectors[-1]), rank(values)
        has_converged = pb.all((errors <= pb.maximum(how.tol * abs(values), 4 * eps * scale))[:k])
        is_same = pb.all(abs(scores[:k] - before) <= max(10 * how.tol, 1000 * eps) * scale)
        is_settled = errors[k] <= pb.maximum(0.02 * (scores[k] - scores[k - 1]), eps**0.5 * scale)
        is_done = has_converged & ((k == 1) | (is_same & is_settled))
        starts_again = has_converged & ~is_same
        kept = pb.where(starts_again, k, min(k + max((width - k) // 2, 1), width - 1))
        rows = pb.concat([pb.where(places < kept, vectors, 0).T @ basis[:-1], 0 * basis[-1:]])
        last = pb.cond(starts_again, lambda: _fresh_direction(rows, -count - 2), lambda: basis[-1])
        projected = pb.astype(pb.diag(pb.where(places < kept, values, 0)), basis.dtype)
        before = pb.where(starts_again, scores[:k], before)
        count = pb.where(pb.isfinite(scale), count + 1, how.maxiter)
        return count, rows.at[kept].set(last), projected, kept, before, is_done

    basis = pb.zeros((width + 1, start.size), start.dtype)
    start, fresh = ratio(start, norm(start)), _fresh_direction(basis, -1)
    start = pb.where(norm(start) == 0, fresh, start + eps**0.5 * fresh)
    blank, unknown = pb.zeros((width, width), start.dtype), pb.full(k, np.inf, start.real.dtype)
    state = 0, basis.at[0].set(start / norm(start)), blank, 0, unknown, False
    _, basis, *_, success = pb.while_loop(lambda s: (s[0] < how.maxiter) & ~s[-1], cycle, state)
    images = pb.vmap(a)(rows := basis[:k])
    misfit = norm(images - pb.sum(pb.conj(rows) * images, axis=1, keepdims=True).real * rows)
    size = norm(a(_fresh_direction(basis[:1], 0))) + norm(images)
    success = success & (misfit <= (k * how.tol + eps**0.5) * 10 * size)
    problem = (
        "eigsh: did not converge. It needs a Hermitian matrix. Raise maxiter, ncv or tol, or pass "
        "check=False to get NaN"
    )
    return settle(success, rows, how.check, problem, np.linalg.LinAlgError)


def _project(program: Program, rows: Tensor, *closure: Tensor) -> Tensor:
    return pb.conj(rows) @ pb.vmap(bind(program, closure))(rows).T  # type: ignore[no-any-return]


def _leave_span(
    which: str, program: Program, offset: Tensor, rows: Tensor, *closure: Tensor
) -> Tensor:
    """Riccati's equation: it is zero if `rows + offset` span an invariant subspace.

    Its signs make its Jacobian positive definite, since all other eigenvalues lie to one side.
    """
    along = offset @ pb.conj(rows).T @ rows
    images = pb.vmap(bind(program, closure))(moved := rows + offset - along)
    parts = images @ pb.conj(rows).T
    values = pb.diagonal(parts).real.detach()[:, None]
    is_above = values > 0 if which == "LM" else which == "LA"
    scale = pb.max(abs(values))
    outside = images - parts @ moved
    return pb.where(is_above, -outside, outside) + pb.where(scale > 0, scale, 1) * along


def _quotients(program: Program, vectors: Tensor, *closure: Tensor) -> Tensor:
    return pb.diagonal(_project(program, vectors.T, *closure)).real


def _value_adjoint(
    program: Program, _: Tensor, cotangent: Tensor, __: Tensor, *inputs: Tensor
) -> Any:
    """Hellmann and Feynman's: a value does not change with its vector, so nothing is solved."""
    quotients = to_program(_quotients, (program,), types_of(map(read, inputs)))
    return pb.zeros_like(cotangent), pull_back(quotients, cotangent, *inputs)


def find_eigenpairs(
    how: Lanczos, program: Program, start: Tensor, closure: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The span gets its derivative by CG, and the vectors within it from a small `eigh`."""
    (rows,) = run(_search, (how, program), start, *closure)
    types = types_of(map(read, (rows, rows, *closure)))
    equation = to_program(_leave_span, (how.which, program), types)
    rtol = max(how.tol, float(pb.finfo(rows.dtype).eps) ** 0.75)
    inverse = Krylov("eigsh: the derivative of the vectors", iterate_cg, rtol, check=how.check)
    rows = rows + attach("eigsh", equation, inverse, pb.zeros_like(rows), [rows, *closure])
    lower = pb.linalg.cholesky(rows @ pb.conj(rows).T, check=False)
    rows = pb.linalg.solve_triangular(lower, rows, lower=True, check=False)
    small = _project(program, rows, *closure)
    values, turn = pb.linalg.eigh((small + pb.conj(small).T) / 2, check=False)
    inputs = values.detach(), (vectors := rows.T @ turn), *closure
    return with_adjoint("eigsh", pass_first(*inputs), _value_adjoint, (program,), *inputs), vectors
