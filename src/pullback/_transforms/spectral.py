"""The singular value and eigenvalue decompositions, with derivatives. See docs/spectra.md.

Each rule is written with the decomposition's own results, so higher orders follow. It leaves out
the terms that would divide by the gap between repeated values, and warns if they may matter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._graph.dtypes import Array
from pullback._graph.node import Node, Params, Step, Tangents
from pullback._graph.sizes import Dim, Shape
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_invert,
    cast,
    less,
    multiply,
    negative,
    scale,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.factorizations import lu
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    columns,
    diagonal,
    hermitian_part,
    identity_like,
    per_matrix,
    product,
    rows,
    stack_work,
)
from pullback._primitives.routine import Routine
from pullback._primitives.ruled import ruled
from pullback._primitives.solving import solve
from pullback._primitives.spectral import EIG, EIGH, NOT_FINITE, SVD, Spectral
from pullback._primitives.views import broadcast, concat
from pullback._transforms.multiplets import (
    REPEATED,
    allowance,
    by_column,
    check_eig,
    check_eigh,
    check_svd,
    differences,
    dots,
    reciprocal,
    repeated,
    skew,
    times,
    total,
    vanishes,
)
from pullback._transforms.warnings import warn_if
from pullback._transforms.watching import audit, watch

_DEFECTIVE = "eig: the derivative may be wrong, because the eigenvectors are all but dependent"

# From the operation's name, the results, the matrix and its tangent, to the results' tangents.
_Rule = Callable[[str, list[Node], Node, Node], Tangents]


class Decomposition(Routine):
    """One of LAPACK's, which raises if it fails. Parameters: the operation's name, and the
    routine's option.
    """

    def __init__(self, name: str, routine: Spectral, rule: _Rule) -> None:
        super().__init__(name)
        self.routine, self.rule = routine, rule

    def of(self, operation: str, a: Node, option: Any = None) -> list[Node]:
        return self(a, params=(operation, option))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return self.routine.types(inputs[0], params[1]), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        def checked(a: Array) -> list[Array]:
            *results, status = self.routine.compute(a, step.shape, step.params[1])
            if status.any():
                failure = _failure(step.params[0], finite=NOT_FINITE not in status)
                raise failure.error(0, 0, step.source)
            return results

        return checked

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return max(super().work(step, inputs), stack_work(inputs[0]))

    def expansion(self, inputs: list[Node], params: Params) -> list[Node]:
        *results, status = self.routine(*inputs, params=params[1:])

        def checked(x: Node) -> Node:
            own = per_matrix(status, x.ndim - status.ndim)
            x = ensure(less(NOT_FINITE, own), x, _failure(params[0], finite=False), True)
            return ensure(less(own, 1), x, _failure(params[0], finite=True), True)

        return list(map(checked, results))

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        assert tangents[0] is not None
        return self.rule(params[0], outputs, inputs[0], tangents[0])


def _failure(operation: str, finite: bool) -> Failure:
    cause = "LAPACK did not converge" if finite else "the matrix holds an infinity or a NaN"
    return Failure(np.linalg.LinAlgError, f"{operation}: {cause}")


def _over(x: Node, gaps: Node, values: Node) -> Node:
    return times(x, reciprocal(gaps, vanishes(gaps, values)))


def _svd_rule(operation: str, results: list[Node], a: Node, da: Node) -> Tangents:
    if len(results) == 1:
        u, s, vh = svd.of(operation, a, "reduced")
        return [cast(dots(u, matmul(da, adjoint(vh))), s.dtype)]
    return _watched(*_svd_tangents(results, a, da))


def _watched(du: Node, ds: Node, dv: Node, left: Node, right: Node) -> list[Node]:
    message = REPEATED.format("svd")
    return [watch(du, left, message), ds, adjoint(watch(dv, right, message))]


def _svd_tangents(results: list[Node], a: Node, da: Node) -> list[Node]:
    """Those of `u`, `s` and `v`, and the excess of each column of `u` and of `v`."""
    u, s, v = results[0], results[1], adjoint(results[2])
    k, sums = s.shape[-1], add(as_row(s), as_column(s))
    thin_u, thin_v = columns(u, 0, k), columns(v, 0, k)
    left, right = matmul(da, thin_v), matmul(adjoint(da), thin_u)
    p = matmul(adjoint(right), thin_v) if u.shape[-2] == k else matmul(adjoint(thin_u), left)
    even, odd = hermitian_part(p), multiply(skew(p), 0.5)
    together, apart = _over(even, differences(s), s), _over(odd, sums, s)
    lost = add(by_column(where(repeated(s), even, 0)), by_column(where(vanishes(sums, s), odd, 0)))
    excess = subtract(lost, allowed := allowance(a, da))
    left, right = subtract(left, matmul(thin_u, p)), subtract(right, matmul(thin_v, adjoint(p)))
    du, left = _side(u, s, add(together, apart), left, excess, allowed)
    dv, right = _side(v, s, subtract(together, apart), right, excess, allowed)
    return [*audit(check_svd, [du, cast(diagonal(p), s.dtype), dv], [a, u, s, v]), left, right]


def _side(
    u: Node, s: Node, turn: Node, beyond: Node, excess: Node, allowed: Node
) -> tuple[Node, Node]:
    """The tangent of the left or right vectors, and the excess of each.

    On the longer side they also leave their span, as the tangent of the matrix does by `beyond`.
    """
    k = s.shape[-1]
    thin = columns(u, 0, k)
    if u.shape[-2] == k:
        return matmul(thin, turn), excess
    leaving, lost = _over(beyond, as_row(s), s), where(vanishes(as_row(s), s), beyond, 0)
    du, excess = add(matmul(thin, turn), leaving), add(excess, by_column(lost))
    if u.shape[-1] == k:
        return du, excess
    rest = negative(matmul(thin, matmul(adjoint(leaving), columns(u, k, u.shape[-1]))))
    theirs = broadcast(subtract(total(lost), allowed), (*excess.shape[:-1], rest.shape[-1]))
    return concat([du, rest], u.ndim - 1), concat([excess, theirs], u.ndim - 1)


def truncated(a: Node, whole: list[Node], rank: Dim) -> list[Node]:
    """The first `rank` triplets of `whole`, a reduced `svd` of `a` with no derivative.

    Unlike plain slices, their tangents do not warn about the vectors that are left out.
    """
    u, s, vh = whole
    parts = [columns(u, 0, rank), columns(s, 0, rank), rows(vh, 0, rank)]
    return ruled(_truncated_rule, [*whole, *parts], [a])[3:] if a.flags else parts


def _truncated_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    assert tangents[-1] is not None
    whole = _svd_tangents(results[:3], operands[0], tangents[-1])
    return _watched(*whole) + _watched(*(columns(x, 0, results[4].shape[-1]) for x in whole))


def _eigh_rule(operation: str, results: list[Node], a: Node, da: Node) -> Tangents:
    if len(results) == 1:
        w, v = eigh.of(operation, a, True)
        return [cast(dots(v, matmul(da, v)), w.dtype)]
    w, v = results
    p = product(adjoint(v), da, v)
    dw, dv = cast(diagonal(p), w.dtype), matmul(v, _over(p, differences(w), w))
    dw, dv = audit(check_eigh, [dw, dv], [a, w, v])
    excess = subtract(by_column(where(repeated(w), p, 0)), allowance(a, da))
    return [dw, watch(dv, excess, REPEATED.format("eigh"))]


def _eig_rule(operation: str, results: list[Node], a: Node, da: Node) -> Tangents:
    w, v = results
    packed, order, *_ = lu(stop_gradient(v))
    inverse = solve(v, packed, order, identity_like(v))
    # Rounding errors in the rule grow as the square of this inverse.
    sound = less(abs_(inverse), 0.1 / float(np.finfo(v.dtype).eps) ** 0.5)
    p = product(warn_if(bitwise_invert(sound), inverse, _DEFECTIVE), cast(da, v.dtype), v)
    dv = matmul(v, _over(p, differences(w), w))
    dv = subtract(dv, scale(v, as_row(dots(v, dv))))  # each keeps its length
    dw, dv = audit(check_eig, [diagonal(p), dv], [a, w, v])
    excess = subtract(by_column(where(repeated(w), p, 0)), allowance(a, da))
    return [dw, watch(dv, excess, REPEATED.format("eig"))]


svd = Decomposition("svd", SVD, _svd_rule)
eigh = Decomposition("eigh", EIGH, _eigh_rule)
eig = Decomposition("eig", EIG, _eig_rule)
