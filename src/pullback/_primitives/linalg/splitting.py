"""The split of a matrix's leading part into `a @ adjoint(b)`, with derivatives of every order.

With `S = adjoint(a) @ a = adjoint(b) @ b`, the split obeys `m @ b = a @ S` and
`adjoint(m) @ a = b @ S`. Its tangents therefore solve a linear system, `Response`, which divides
only by sums of singular values and by gaps across the cut. The tangent of that system's solution
solves the same system, and so on, so no singular vector is ever differentiated.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from pullback._ir.interpreter import interpreter
from pullback._ir.node import Node, Params, Step, Tangents, Type
from pullback._ir.program import Program
from pullback._ir.sizes import Dim
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    cast,
    equal,
    less,
    less_equal,
    minimum,
    multiply,
    negative,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import sqrt
from pullback._primitives.extern import ExternCall
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.linalg.degeneracy import (
    check_basis,
    largest,
    limits,
    reciprocal,
    times,
    total,
)
from pullback._primitives.linalg.hazards import Hazard, audit, mark
from pullback._primitives.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    columns,
    diagonal_matrix,
    product,
)
from pullback._primitives.reductions import max_
from pullback._primitives.ruled import attach_jvp
from pullback._primitives.views import or_zeros

_CUT = (
    "{}: there is no derivative, because a repeated singular value lies on the tolerance; "
    "choose a tolerance between two values"
)


class Response(ExternCall):
    """The `x, y` that solve a self-adjoint system, in which `w = aᴴ x + bᴴ y`:

        x S + a w - m y = f
        y S + b w - mᴴ x = g

    The inputs are `f, g, m, a, b`, and then constants in which the system is diagonal: the
    singular vectors, and its inverse on their sums, their differences and their complement.
    """

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type, inputs[1].type), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        def run(*arrays: Any) -> list[Any]:
            program = _build_response_program(*((x.shape, x.dtype) for x in arrays))
            return interpreter(program)(list(arrays))

        return run

    def expansion(self, inputs: list[Node], params: Params) -> list[Node]:
        f, g, _, _, _, u, v, on_sums, on_differences, on_rest = inputs
        left, right = matmul(adjoint(u), f), matmul(adjoint(v), g)
        even, odd = times(add(left, right), on_sums), times(subtract(left, right), on_differences)

        def side(basis: Node, inside: Node, given: Node, seen: Node) -> Node:
            x = matmul(basis, inside)
            if basis.shape[-2] == basis.shape[-1]:
                return x
            return add(x, times(subtract(given, matmul(basis, seen)), on_rest))

        return [side(u, add(even, odd), f, left), side(v, subtract(even, odd), g, right)]

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        (x, y), (a, b) = outputs, inputs[3:5]
        df, dg, dm, da, db = map(or_zeros, tangents[:5], inputs)
        if any(tangents[2:5]):
            w, dw = _overlap(a, x, b, y), _overlap(da, x, db, y)
            gram = _overlap(a, da, da, a)
            df = subtract(add(df, matmul(dm, y)), _sum_of_products(x, gram, da, w, a, dw))
            dg = subtract(add(dg, matmul(adjoint(dm), x)), _sum_of_products(y, gram, db, w, b, dw))
        return self(df, dg, *inputs[2:])

    def transpose(self, node: Node, cotangent: Any, linear: Sequence[bool]) -> Tangents:
        return self(*map(or_zeros, cotangent, node.inputs), *node.inputs[2:])


RESPONSE = Response("response")


@lru_cache(maxsize=64)
def _build_response_program(*types: Type) -> Program:
    return Program.build(types, lambda inputs: RESPONSE.expansion(inputs, ()))


def _sum_of_products(x: Node, y: Node, *rest: Node) -> Node:
    return add(matmul(x, y), _sum_of_products(*rest)) if rest else matmul(x, y)


def _overlap(a: Node, x: Node, b: Node, y: Node) -> Node:
    return _sum_of_products(adjoint(a), x, adjoint(b), y)


def split(
    operation: str,
    m: Node,
    svd: Sequence[Node],
    kept: Node,
    rank: Dim,
    room: Node | None = None,
    check: bool = True,
) -> list[Node]:
    """`a`, `b` and the inverse of `S`, from a reduced `svd` of `m`, which is not differentiated.

    They have `rank` columns. `kept` marks the singular values that count, which lie among the
    first `rank`; the columns of the others are zero. `room` marks the values that vanish, but would
    count if they grew. Without `check`, a derivative that would raise is NaN.
    """
    u, s, vh = map(stop_gradient, svd)
    v, leading, spare = adjoint(vh), columns(s, 0, rank), bitwise_invert(columns(kept, 0, rank))
    roots = as_row(where(spare, 0, sqrt(leading)))
    results = [times(columns(basis, 0, rank), roots) for basis in (u, v)]
    results.append(diagonal_matrix(cast(reciprocal(leading, spare), m.dtype)))
    operands = [m, u, s, v, kept, *filter(None, [room])]
    return attach_jvp(_SplitRule(operation, check), results, operands) if m.flags else results


@dataclass(frozen=True)
class _SplitRule:
    operation: str
    check: bool

    def __call__(self, results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
        (a, b, inverse), (m, u, s, v, kept, *room), dm = results, operands, tangents[len(results)]
        assert dm is not None
        rank, stays = a.shape[-1], as_column(kept)
        mine, other = as_row(columns(s, 0, rank)), as_column(s)
        spare = as_row(bitwise_invert(columns(kept, 0, rank)))
        gaps, sums = where(stays, add(mine, other), subtract(mine, other)), add(mine, other)
        # The derivative is right however narrow the gap at the cut, unless that is rounding error.
        noise = multiply(largest(s), 32 * float(np.finfo(s.dtype).eps))
        across = bitwise_invert(bitwise_or(stays, spare))
        on_sums = reciprocal(add(gaps, gaps), bitwise_or(spare, equal(gaps, 0)))
        if self.operation != "low_rank":  # its cut is at a tolerance, where the result jumps
            apart = less(minimum(noise, multiply(mine, 1e-3)), abs_(gaps))
            failure = Failure(np.linalg.LinAlgError, _CUT.format(self.operation))
            exists = bitwise_or(apart, bitwise_invert(across))
            on_sums = (
                ensure(exists, on_sums, failure) if self.check else where(exists, on_sums, math.nan)
            )
        da, db = RESPONSE(
            matmul(dm, b),
            matmul(adjoint(dm), a),
            *(m, a, b, u, v),
            on_sums,
            reciprocal(add(sums, sums), spare),
            reciprocal(mine, spare),
        )
        if self.operation == "low_rank":
            cut = bitwise_and(across, less_equal(abs_(gaps), noise))
            da, db = (mark(x, cut, Hazard.SPECTRUM) for x in audit(check_basis, [da, db], [a, b]))
        if room:
            spare = as_row(columns(room[0], 0, rank))
            level = _rise(dm, m, spare, [a, da, b, db])
            da, db = (
                mark(x, level, Hazard.SPECTRUM) for x in audit(_check_room, [da, db], [spare])
            )
        return [da, db, negative(product(inverse, _overlap(a, da, da, a), inverse))]


def _check_room(cotangents: Tangents, operands: Sequence[Node]) -> Tangents:
    """Reverse mode stands for every perturbation, and so for those that fill a spare column."""
    return [c and mark(c, operands[0], Hazard.SPECTRUM) for c in cotangents]


def _rise(dm: Node, m: Node, spare: Node, factors: Sequence[Node]) -> Node:
    """By how much more than rounding the product misses `dm`, where a column is spare.

    The product is all of `m` there, so it should follow `m` at every order.
    """
    (a, da, b, db), size = factors, total(m)
    lost = subtract(dm, _sum_of_products(da, adjoint(b), a, adjoint(db)))
    # This is 1. Its tangent keeps the allowance above rounding error at the next order, even
    # where the tangent of `dm` vanishes.
    one = where(equal(size, 0), 1, multiply(size, reciprocal(stop_gradient(size))))
    allowed = multiply(multiply(total(dm), 30 * limits(m.dtype).negligible), one)
    return where(max_(spare, [spare.ndim - 1], True), subtract(total(lost), allowed), 0)
