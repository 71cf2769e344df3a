"""The Cholesky, LU and QR factorisations. They never raise: LAPACK's `info` is a result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Step, Tangents
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    equal,
    less,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import log
from pullback._primitives.extern import ExternCall, lapack
from pullback._primitives.linalg.matrices import (
    adjoint,
    columns,
    diagonal,
    hermitian_from_lower,
    identity_like,
    on_diagonal,
    per_matrix,
    rows,
    stack_work,
    take_rows,
    tril,
    triu,
)
from pullback._primitives.linalg.solving import over_upper, solve, substitute
from pullback._primitives.reductions import sum_
from pullback._primitives.views import concat, update, whole, zeros
from pullback._support.dtypes import int32, int64


class Factorization(ExternCall):
    def factoriser(self, step: Step) -> Callable[[Any], Any]:
        """From one matrix to its results."""
        raise NotImplementedError(self.name)

    def numpy(self, step: Step) -> Callable[..., Any]:
        factorise = self.factoriser(step)

        def run(a: Any) -> list[Any]:
            results = [np.empty(*type_) for type_ in step.shape]
            for at in np.ndindex(a.shape[:-2]):
                for result, part in zip(results, factorise(a[at]), strict=True):
                    result[at] = part
            return results

        return run

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return max(map(stack_work, (inputs[0], step.shape[0][0])))


def without_zero_pivots(upper: Node) -> Node:
    """Where a rule does not use a pivot, this stops a zero one from making NaNs."""
    return where(bitwise_and(on_diagonal(*upper.shape[-2:]), equal(upper, 0)), 1, upper)


class Cholesky(Factorization):
    """The lower factor of the Hermitian matrix in the lower triangle, and `info`."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type, (inputs[0].shape[:-2], int32)), None

    def factoriser(self, step: Step) -> Callable[[Any], Any]:
        potrf = lapack("potrf", step.shape[0][1])
        return lambda a: potrf(a, lower=True, clean=True) if a.size else (a, 0)

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        (da,), lower = tangents, outputs[0]
        assert da is not None
        half = substitute(lower, hermitian_from_lower(da), lower=True)
        x = substitute(lower, adjoint(half), lower=True)
        x = where(on_diagonal(*x.shape[-2:]), multiply(x, 0.5), tril(x))
        return [matmul(lower, x), None]


class LU(Factorization):
    """`a[order] == l @ u`, by partial pivoting. The results are both factors in one matrix,
    `order`, the number of row swaps, and `info`.
    """

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        (a,), stack = inputs, inputs[0].shape[:-2]
        return (a.type, (a.shape[:-1], int64), (stack, int64), (stack, int32)), None

    def factoriser(self, step: Step) -> Callable[[Any], Any]:
        getrf = lapack("getrf", step.shape[0][1])

        def factorise(a: Any) -> Any:
            packed, pivots, info = getrf(a) if a.size else (a, np.arange(0), 0)
            order, swaps = list(range(len(a))), 0
            for i, j in enumerate(pivots.tolist()):
                order[i], order[j] = order[j], order[i]
                swaps += i != j
            return packed, order, swaps, info

        return factorise

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        (da,), (packed, order, *_) = tangents, outputs
        assert da is not None
        m, n = packed.shape[-2:]
        k, da = min(m, n), take_rows(da, order)
        square = rows(columns(packed, 0, k), 0, k)
        lower, upper = unpack_lu(packed)
        pivoted = without_zero_pivots(square)
        y = substitute(square, rows(da, 0, k), lower=True, unit=True)
        x = tril(over_upper(columns(y, 0, k), pivoted), -1)
        du = triu(subtract(y, matmul(x, upper)))
        top = add(du, _among_zeros(matmul(rows(lower, 0, k), x), du))
        if m == k:
            return [top, None, None, None]
        bottom = over_upper(subtract(rows(da, k, m), matmul(rows(lower, k, m), du)), pivoted)
        return [concat([top, bottom], top.ndim - 2), None, None, None]


def unpack_lu(packed: Node) -> tuple[Node, Node]:
    """The two factors in a result of `lu`."""
    k = min(packed.shape[-2:])
    lower = columns(packed, 0, k)
    return where(on_diagonal(lower.shape[-2], k), 1, tril(lower)), triu(rows(packed, 0, k))


def _among_zeros(x: Node, like: Node) -> Node:
    """`x` in the first rows and columns of a matrix of zeros."""
    return update(zeros(*like.type), x, whole(x.shape))


class QR(Factorization):
    """Householder's `q` and `r`, for NumPy's mode "reduced" or "complete"; for "r", only `r`."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        (*stack, m, n), dtype = inputs[0].type
        k = m if params[0] == "complete" else min(m, n)
        q, r = ((*stack, m, k), dtype), ((*stack, k, n), dtype)
        return (r,) if params[0] == "r" else (q, r), None

    def factoriser(self, step: Step) -> Callable[[Any], Any]:
        from scipy.linalg import qr

        from pullback._support.lapack import on_one_thread

        mode = {"reduced": "economic", "complete": "full", "r": "raw"}[step.params[0]]
        count = len(step.shape)
        return lambda a: on_one_thread(qr)(a, mode=mode, check_finite=False)[-count:]

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        (da,), (m, n) = tangents, inputs[0].shape[-2:]
        assert da is not None
        if params[0] == "r":
            q, r = self(*inputs, params=("reduced",))
            return _jvp_reduced_qr(q, r, da)[1:]
        q, r = outputs
        if params[0] == "reduced" or m <= n:
            return _jvp_reduced_qr(q, r, da)
        dq, dr = _jvp_reduced_qr(columns(q, 0, n), rows(r, 0, n), da)
        return [concat([dq, _complement_tangent(q, dq)], q.ndim - 1), _among_zeros(dr, r)]


def _jvp_reduced_qr(q: Node, r: Node, da: Node) -> list[Node]:
    m, k = q.shape[-2:]
    pivoted, seen = without_zero_pivots(columns(r, 0, k)), matmul(adjoint(q), da)
    c = over_upper(columns(seen, 0, k), pivoted)
    # The rotation of q within its own span. Its diagonal keeps the diagonal of r real.
    below = where(on_diagonal(k, k), multiply(c, 0.5), tril(c))
    turn = subtract(below, adjoint(below))
    dr = triu(subtract(seen, matmul(turn, r)))
    if m == k:
        return [matmul(q, turn), dr]
    return [over_upper(subtract(da, matmul(q, dr)), pivoted), dr]


def _complement_tangent(q: Node, dq1: Node) -> Node:
    """The tangent of the last columns of a complete `q`, from that of its first `n`.

    Orthogonality fixes it up to a turn among those columns. `q - 1` has rank `n`, so they are
    `e2 + (q1 - e1) @ z` with `z = adjoint(q21 @ inv(q11 - 1))`, and that gives the turn.
    """
    m, n = dq1.shape[-2:]
    q1, q2 = columns(q, 0, n), columns(q, n, m)
    one = identity_like(rows(q1, 0, n))
    corner = subtract(rows(q1, 0, n), one)
    # Its determinant is at least 1 in size, unless LAPACK skipped a reflection. There `q` jumps,
    # and any turn is as good as another.
    pivots = abs_(diagonal(lu(stop_gradient(corner))[0]))
    corner = where(per_matrix(less(-1, sum_(log(pivots), [pivots.ndim - 1]))), corner, one)
    packed, order, *_ = lu(stop_gradient(corner))
    z = solve(corner, packed, order, adjoint(rows(q1, n, m)), adjoined=True)
    right_side = subtract(adjoint(rows(dq1, n, m)), matmul(adjoint(rows(dq1, 0, n)), z))
    dz = solve(corner, packed, order, right_side, adjoined=True)
    across = matmul(adjoint(q2), dq1)
    turn = subtract(matmul(across, z), matmul(adjoint(rows(q2, 0, n)), dz))
    turn = multiply(subtract(turn, adjoint(turn)), 0.5)
    return subtract(matmul(q2, turn), matmul(q1, adjoint(across)))


cholesky, lu, qr = Cholesky("cholesky"), LU("lu"), QR("qr")
