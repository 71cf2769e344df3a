"""Factorisations as loops of tensor operations, for programs that have no LAPACK.

Each gives what the extern call of its name does, for a stack of any sizes. Every step works on
whole matrices under masks, so they suit small ones.
"""

import math
from collections.abc import Callable
from typing import Any

import pullback as pb
from pullback._export.rewrites import trace_inline
from pullback._ir.node import Node, Step
from pullback._ir.sizes import smaller
from pullback._primitives.linalg.decompositions import NOT_FINITE
from pullback._tensor.tensor import Tensor

MAX_SWEEPS = 60  # of Jacobi rotations, which converge in about ten


def _number(a: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and the columns, to broadcast against `a`."""
    return pb.arange(a.shape[-2])[:, None], pb.arange(a.shape[-1])


def _take(a: Tensor, index: Any, axis: int) -> Tensor:
    """It keeps the axis."""
    return pb.take(a, pb.reshape(index, (-1,)), axis=axis)


def _count_like(a: Tensor, dtype: Any) -> Tensor:
    return pb.zeros((*a.shape[:-2], 1, 1), dtype)


def _note_failure(info: Tensor, fails: Tensor, k: Tensor) -> Tensor:
    return pb.where(fails & (info == 0), pb.astype(k + 1, pb.int32), info)


def _repeat(count: Any, step: Callable[[Tensor, Any], Any], state: Any) -> Any:
    return pb.scan(lambda carry, k: (step(k, carry), None), state, pb.arange(count))[0]


def _substitute(b: Tensor, a: Tensor, adjoined: bool, lower: bool, unit: bool) -> list[Tensor]:
    a, downwards, (rows, _) = pb.conj(a.mT) if adjoined else a, lower != adjoined, _number(a)

    def step(k: Tensor, x: Tensor) -> Tensor:
        column = _take(a, i := k if downwards else a.shape[-1] - 1 - k, -1)
        row = _take(x, i, -2) if unit else _take(x, i, -2) / _take(column, i, -2)
        return pb.where(
            rows == i, row, pb.where(rows > i if downwards else rows < i, x - column * row, x)
        )

    return [_repeat(a.shape[-1], step, b)]


def _cholesky(a: Tensor) -> list[Tensor]:
    rows, columns = _number(a)

    def step(k: Tensor, state: Any) -> Any:
        a, info = state
        root = pb.sqrt(square := _take(column := _take(a, k, -1), k, -2).real)
        column = pb.where(rows == k, root, column / root)
        a = pb.where(
            columns == k, column, pb.where(columns > k, a - column * pb.conj(column.mT), a)
        )
        return a, _note_failure(info, square <= 0, k)

    lower, info = _repeat(a.shape[-1], step, (a, _count_like(a, pb.int32)))
    return [pb.where(rows >= columns, lower, 0), info[..., 0, 0]]


def _lu(a: Tensor) -> list[Tensor]:
    rows, columns = _number(a)

    def step(k: Tensor, state: Any) -> Any:
        a, order, swaps, info = state
        column = _take(a, k, -1)
        size = abs(column.real) + abs(column.imag) if a.dtype.kind == "c" else abs(column)
        best = pb.argmax(pb.where(rows >= k, size, -1), axis=-2, keepdims=True)
        swap = pb.where(rows == k, best, pb.where(rows == best, k, rows))
        a, order = (pb.take_along_axis(x, swap, axis=-2) for x in (a, order))
        pivot = _take(row := _take(a, k, -2), k, -1)
        factor = _take(a, k, -1) / pb.where(pivot == 0, 1, pivot)
        a = pb.where(
            (rows > k) & (columns >= k), pb.where(columns == k, factor, a - factor * row), a
        )
        return a, order, swaps + (best != k), _note_failure(info, pivot == 0, k)

    start = a, _count_like(a, pb.int64) + rows, _count_like(a, pb.int64), _count_like(a, pb.int32)
    packed, order, swaps, info = _repeat(smaller(*a.shape[-2:]), step, start)
    return [packed, order[..., 0], swaps[..., 0, 0], info[..., 0, 0]]


def _find_norms(a: Tensor) -> Tensor:
    return pb.linalg.vector_norm(a, axis=-2, keepdims=True)


def _reflect(a: Tensor, v: Tensor, tau: Tensor) -> Tensor:
    return a - tau * v * (pb.conj(v.mT) @ a)


def _qr(a: Tensor, mode: str) -> list[Tensor]:
    """Householder's reflections, with LAPACK's signs."""
    (rows, columns), count = _number(a), smaller(*a.shape[-2:])

    def step(a: Tensor, k: Tensor) -> Any:
        alpha, tail = _take(column := _take(a, k, -1), k, -2), pb.where(rows > k, column, 0)
        is_done = (_find_norms(tail) == 0) & (alpha == alpha.real)
        size = pb.hypot(abs(alpha), _find_norms(tail))
        beta = pb.where(is_done, alpha.real, -pb.copysign(size, alpha.real))
        v = pb.where(rows == k, 1, tail / pb.where(is_done, 1, alpha - beta))
        tau = pb.where(is_done, 0, (beta - alpha) / beta)
        a = pb.where((rows == k) & (columns == k), beta, _reflect(a, v, pb.conj(tau)))
        return a, (v, tau)

    r, reflections = pb.scan(step, a, pb.arange(count))
    kept = a.shape[-2] if mode == "complete" else count
    r = pb.where(rows <= columns, r, 0)[..., :kept, :]
    if mode == "r":
        return [r]
    start = _count_like(a, a.dtype) + (rows == pb.arange(kept))
    return [pb.scan(lambda q, x: (_reflect(q, *x), None), start, reflections, reverse=True)[0], r]


def _make_rotation(own: Tensor, product: Tensor, partners: Tensor, tolerance: float) -> Any:
    """For columns with these diagonal elements and products with their partners: what rotates
    them, and which it moves.
    """
    other, columns = _take(own, partners, -1), pb.arange(own.shape[-1])
    half, floor = (other - own) * 0.5, float(pb.finfo(own.dtype).eps) ** 3
    moves = (abs(product) > pb.maximum(tolerance * pb.sqrt(abs(own * other)), floor)) & (
        partners != columns
    )
    radius = pb.hypot(half, abs(product))
    bottom = half + pb.where((half > 0) | ((half == 0) & (columns < partners)), radius, -radius)
    tangent = pb.where(moves, pb.conj(product) / bottom, 0)
    cosine = 1 / pb.hypot(abs(tangent), 1)
    return lambda x: (x - tangent * _take(x, partners, -1)) * cosine, moves


def _sweep(a: Tensor, turn: Callable[..., Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Jacobi's method. Gives the rotated matrix over a scale, the scale, the rotation, a status."""
    n, (_, columns) = a.shape[-1], _number(a)
    scale = pb.max(abs(a), axis=(-2, -1), keepdims=True)
    is_finite, scale = scale < math.inf, pb.where((scale > 0) & (scale < math.inf), scale, 1)

    def step(k: Tensor, state: Any) -> Any:
        x, basis, moved = state
        x, rotate, moves = turn(x, (k - columns) % n)  # each pair meets once in a sweep
        return x, rotate(basis), moved | pb.any(moves, axis=-1, keepdims=True)

    def sweep(state: Any) -> Any:
        return state[0] + 1, *_repeat(n, step, (*state[1:3], pb.zeros_like(is_finite)))

    basis = _count_like(a, a.dtype) + (columns[:, None] == columns)
    start = 0, pb.where(is_finite, a / scale, 0), basis, is_finite
    _, x, basis, moved = pb.while_loop(lambda s: (s[0] < MAX_SWEEPS) & pb.any(s[3]), sweep, start)
    return x, scale, basis, pb.where(is_finite, pb.astype(moved, pb.int32), NOT_FINITE)[..., 0, 0]


def _eigh(a: Tensor, with_vectors: bool) -> list[Tensor]:
    (rows, columns), eps = _number(a), float(pb.finfo(a.dtype).eps)

    def pick(x: Tensor, mask: Tensor) -> Tensor:
        return pb.sum(pb.where(mask, x, 0), axis=-2, keepdims=True)

    def turn(x: Tensor, partners: Tensor) -> Any:
        below = pick(pb.where(rows > columns, x, pb.conj(x.mT)), rows == partners)
        rotate, moves = _make_rotation(pick(x.real, rows == columns), pb.conj(below), partners, eps)
        return pb.where(moves & (rows == partners), 0, rotate(pb.conj(rotate(x).mT))), rotate, moves

    x, scale, basis, status = _sweep(pb.where(rows >= columns, a, pb.conj(a.mT)), turn)
    order = pb.argsort(values := pick(x.real, rows == columns) * scale, axis=-1)
    values, basis = (pb.take_along_axis(y, order, axis=-1) for y in (values, basis))
    # The signs are those of `has_settled_signs`.
    weights = pb.astype(2 + pb.sin(pb.astype((rows + 1) ** 2, pb.float64)), values.dtype)
    basis = pb.where(pb.sum(weights * basis.real, axis=-2, keepdims=True) < 0, -basis, basis)
    return [values[..., 0, :], *[basis] * with_vectors, status]


def _svd(a: Tensor, mode: str) -> list[Tensor]:
    """One-sided Jacobi. A QR factorisation then completes the left vectors."""
    if a.shape[-2] < a.shape[-1]:
        *factors, status = _svd(a.mT, mode)
        return [*(x if x.ndim < a.ndim else x.mT for x in reversed(factors)), status]

    def turn(x: Tensor, partners: Tensor) -> Any:
        own, product = (
            pb.sum(pb.conj(x) * y, axis=-2, keepdims=True) for y in (x, _take(x, partners, -1))
        )
        rotate, moves = _make_rotation(
            own.real, product, partners, 8 * float(pb.finfo(a.dtype).eps)
        )
        return rotate(x), rotate, moves

    x, scale, basis, status = _sweep(a, turn)
    order = pb.argsort(values := _find_norms(x) * scale, axis=-1, descending=True)
    values, x, basis = (pb.take_along_axis(y, order, axis=-1) for y in (values, x, basis))
    if mode == "values":
        return [values[..., 0, :], status]
    q, r = _qr(x, "complete" if mode == "full" else "reduced")
    rows, columns = _number(r)
    flips = pb.any((rows == columns) & (r.real < 0), axis=-2, keepdims=True)
    return [q, values[..., 0, :], pb.conj(pb.where(flips, -basis, basis).mT), status]


LOOPS: dict[str, Callable[..., list[Tensor]]] = {
    "substitution": _substitute,
    "cholesky": _cholesky,
    "lu": _lu,
    "qr": _qr,
    "lapack_eigh": _eigh,
    "lapack_svd": _svd,
}


def factorize_in_loops(step: Step, operands: list[Node]) -> list[Node]:
    return trace_inline(lambda *xs: LOOPS[step.op.name](*xs, *step.params), operands)
