"""The singular value and eigenvalue decompositions, with derivatives. See docs/spectra.md.

Each rule is written with the decomposition's own results, so higher orders follow. It divides by
the gaps between values, and marks the tangents with a hazard for where those are too small.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Step, Tangents
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_invert,
    cast,
    equal,
    is_complex,
    less,
    mul_no_nan,
    multiply,
    negative,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.extern import ExternCall
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.linalg.decompositions import EIG, EIGH, NOT_FINITE, SVD, Spectral
from pullback._primitives.linalg.degeneracy import (
    check_basis,
    check_phases,
    differences,
    dots,
    limits,
    reciprocal,
    relative_gaps,
    times,
)
from pullback._primitives.linalg.factorizations import lu
from pullback._primitives.linalg.hazards import Hazard, audit, mark
from pullback._primitives.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    columns,
    diagonal,
    identity_like,
    on_diagonal,
    per_matrix,
    product,
    rows,
    stack_work,
)
from pullback._primitives.linalg.solving import solve
from pullback._primitives.ruled import attach_jvp
from pullback._primitives.views import concat
from pullback._support.dtypes import Array

# From the operation's name, the results, the matrix and its tangent, to the results' tangents.
_Rule = Callable[[str | None, list[Node], Node, Node], Tangents]


class Decomposition(ExternCall):
    """One of LAPACK's, which raises if it fails. Parameters: the operation's name, or None to give
    NaN instead of raising, and the extern call's option.
    """

    def __init__(self, name: str, extern: Spectral, rule: _Rule) -> None:
        super().__init__(name)
        self.extern, self.rule = extern, rule

    def of(
        self, operation: str | None, a: Node, option: Any = None, check: bool = True
    ) -> list[Node]:
        return self(a, params=(operation if check else None, option))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return self.extern.types(inputs[0], params[1]), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        def check(a: Array) -> list[Array]:
            *results, status = self.extern.compute(a, step.shape, step.params[1])
            if step.params[0] is None:
                for x in results:
                    x[status != 0] = np.nan
            elif status.any():
                failure = _failure(step.params[0], finite=NOT_FINITE not in status)
                raise failure.error(0, 0, step.source)
            return results

        return check

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return max(super().work(step, inputs), stack_work(inputs[0]))

    def expansion(self, inputs: list[Node], params: Params) -> list[Node]:
        *results, status = self.extern(*inputs, params=params[1:])

        def check(x: Node) -> Node:
            own = per_matrix(status, x.ndim - status.ndim)
            if params[0] is None:
                return where(equal(own, 0), x, math.nan)
            x = ensure(less(NOT_FINITE, own), x, _failure(params[0], finite=False), True)
            return ensure(less(own, 1), x, _failure(params[0], finite=True), True)

        return list(map(check, results))

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        assert tangents[0] is not None
        return self.rule(params[0], outputs, inputs[0], tangents[0])


def _failure(operation: str, finite: bool) -> Failure:
    cause = "LAPACK did not converge" if finite else "the matrix holds an infinity or a NaN"
    return Failure(np.linalg.LinAlgError, f"{operation}: {cause}")


def _over(x: Node, gaps: Node) -> Node:
    return times(x, reciprocal(gaps))


def _turn(p: Node, gaps: Node) -> Node:
    """The anti-Hermitian part of `p / gaps`.

    In this order, reverse mode drops the other part of a cotangent before a small gap magnifies it.
    """
    quotient = _over(p, gaps)
    return multiply(subtract(quotient, adjoint(quotient)), 0.5)


def _with_phases(tangents: list[Node], bases: list[Node]) -> list[Node]:
    return audit(check_phases, tangents, bases) if is_complex(bases[0]) else tangents


def _svd_rule(operation: str | None, results: list[Node], a: Node, da: Node) -> Tangents:
    if len(results) == 1:
        u, s, vh = svd.of(operation, a, "reduced")
        return [cast(dots(u, matmul(da, adjoint(vh))), s.dtype)]
    return _svd_tangents(results, da, [results[1].shape[-1]])


def _svd_tangents(
    results: list[Node], da: Node, ranks: Sequence[Dim], kept: Node | None = None
) -> list[Node]:
    """For each rank, the tangents of so many triplets, with those of any complement.

    Of the last rank's triplets, only the `kept` ones need to be right.
    """
    u, s, v = results[0], results[1], adjoint(results[2])
    k, sums = s.shape[-1], add(as_row(s), as_column(s))
    thin_u, thin_v = columns(u, 0, k), columns(v, 0, k)
    left, right = matmul(da, thin_v), matmul(adjoint(da), thin_u)
    p = matmul(adjoint(right), thin_v) if u.shape[-2] == k else matmul(adjoint(thin_u), left)
    if not is_complex(p):  # a real vector has no phase to turn, however small its value
        sums = where(on_diagonal(k, k), 0, sums)
    together, apart = _turn(p, differences(s)), _turn(p, sums)
    left, right = subtract(left, matmul(thin_u, p)), subtract(right, matmul(thin_v, adjoint(p)))
    du, *rest_u = _side(u, s, add(together, apart), left)
    dv, *rest_v = _side(v, s, subtract(together, apart), right)
    du, dv = _with_phases([du, dv], [thin_u, thin_v])
    # One zero of a real square matrix only changes sign, so nothing is divided by it.
    gaps = relative_gaps(s, from_zero=is_complex(u) or not u.shape[-2] == v.shape[-2] == k)

    def mark_leading(dx: Node, rest: list[Node], rank: Dim, gaps: Node) -> Node:
        dx = concat([dx, *rest], dx.ndim - 1) if rest else columns(dx, 0, rank)
        return mark(dx, columns(gaps, 0, rank), Hazard.GAP)

    ds, tangents = cast(diagonal(p), s.dtype), list[Node]()
    for at, rank in enumerate(ranks, 1):
        if kept and at == len(ranks):
            gaps = where(as_row(kept), gaps, math.inf)
        tangents += (
            mark_leading(du, rest_u, rank, gaps),
            columns(ds, 0, rank),
            adjoint(mark_leading(dv, rest_v, rank, gaps)),
        )
    return tangents


def _side(u: Node, s: Node, turn: Node, beyond: Node) -> list[Node]:
    """The tangent of the left or right vectors, and that of their complement if `u` has one.

    On the longer side they also leave their span, as the tangent of the matrix does by `beyond`.
    """
    k = s.shape[-1]
    thin = columns(u, 0, k)
    if u.shape[-2] == k:
        return [matmul(thin, turn)]
    leaving = _over(beyond, as_row(s))
    du = add(matmul(thin, turn), leaving)
    if u.shape[-1] == k:
        return [du]
    rest = columns(u, k, u.shape[-1])
    return [
        du,
        *audit(check_basis, [negative(matmul(thin, matmul(adjoint(leaving), rest)))], [rest]),
    ]


def truncate_svd(a: Node, whole: list[Node], rank: Dim, kept: Node | None = None) -> list[Node]:
    """The first `rank` triplets of `whole`, a reduced `svd` of `a` with no derivative, and with
    zeros for any that are not `kept`.

    Unlike those of plain slices, their tangents have no hazard from gaps among the other values.
    """
    u, s, vh = whole
    parts = [columns(u, 0, rank), columns(s, 0, rank), rows(vh, 0, rank)]
    if a.flags:
        parts = attach_jvp(_jvp_truncated_svd, [*whole, *parts], [a, kept] if kept else [a])[3:]
    if not kept:
        return parts
    kept = columns(kept, 0, rank)
    masks = as_row(kept), kept, as_column(kept)
    return [where(mask, x, 0) for mask, x in zip(masks, parts, strict=True)]


def _jvp_truncated_svd(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    da, ranks = tangents[len(results)], [s.shape[-1] for s in results[1::3]]
    assert da is not None
    return _svd_tangents(results[:3], da, ranks, *operands[1:])


def _eigh_rule(operation: str | None, results: list[Node], a: Node, da: Node) -> Tangents:
    if len(results) == 1:
        w, v = eigh.of(operation, a, True)
        return [cast(dots(v, matmul(da, v)), w.dtype)]
    w, v = results
    p = product(adjoint(v), da, v)
    (dv,) = _with_phases([matmul(v, _turn(p, differences(w)))], [v])
    return [cast(diagonal(p), w.dtype), mark(dv, relative_gaps(w), Hazard.GAP)]


def _eig_rule(operation: str | None, results: list[Node], a: Node, da: Node) -> Tangents:
    w, v = results
    packed, order, *_ = lu(stop_gradient(v))
    inverse = solve(v, packed, order, identity_like(v))
    # Rounding errors in the rule grow as the square of this inverse.
    dependent = bitwise_invert(less(abs_(inverse), limits(v.dtype).condition))
    p = mark(product(inverse, cast(da, v.dtype), v), dependent, Hazard.SPECTRUM)
    dv = matmul(v, _over(p, differences(w)))
    dv = subtract(dv, mul_no_nan(v, as_row(dots(v, dv))))  # each keeps its length
    (dv,) = _with_phases([dv], [v])
    return [diagonal(p), mark(dv, relative_gaps(w), Hazard.GAP)]


svd = Decomposition("svd", SVD, _svd_rule)
eigh = Decomposition("eigh", EIGH, _eigh_rule)
eig = Decomposition("eig", EIG, _eig_rule)
