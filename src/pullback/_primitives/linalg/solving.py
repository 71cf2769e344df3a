"""Solving with triangular matrices, and with matrices that have been factorised."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Primitive, Step, Tangents
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import negative, subtract
from pullback._primitives.contraction import matmul
from pullback._primitives.extern import ExternCall
from pullback._primitives.linalg.matrices import adjoint, stack_work, take_rows, tril, triu
from pullback._primitives.sorting import argsort
from pullback._primitives.views import all_batched, inverse, permute, replace_axes, reshape, without


def broadcast_solve(solver: Callable[[Node], Node], stack: Shape, b: Node) -> Node:
    """Broadcast `solver`, which takes a right-hand side for each matrix of `stack`, against `b`.

    Right-hand sides that share a matrix become further columns, so it is never copied.
    """
    *sizes, n, k = b.shape
    padded, last = (*[1] * (len(sizes) - len(stack)), *stack), len(sizes)
    shared = [axis for axis, size in enumerate(padded) if size == 1 and sizes[axis] != 1]
    axes = (*without(range(last), shared), last, *shared, last + 1)
    moved = permute(b, axes)
    x = solver(reshape(moved, (*stack, n, k * math.prod(sizes[axis] for axis in shared))))
    shape = replace_axes(moved.shape, axes.index(last), x.shape[-2])  # least squares has fewer rows
    return permute(reshape(x, shape), inverse(axes))


def _substitute(a: Any, b: Any, adjoined: bool, lower: bool, unit: bool) -> Any:
    from scipy.linalg import get_blas_funcs

    from pullback._support.lapack import on_one_thread

    trsm, x = on_one_thread(get_blas_funcs("trsm", dtype=b.dtype)), np.empty(b.shape, b.dtype)
    options = {"side": 1, "lower": not lower, "trans_a": 2 * adjoined, "diag": unit}
    for at in np.ndindex(b.shape[:-2]) if b.size else ():
        x[at] = trsm(1, a[at].T, b[at].T, **options).T  # BLAS takes the transposes without a copy
    return x


class Substitution(ExternCall):
    """What compiled code calls for `Triangular`."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type,), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda b, a: [_substitute(a, b, *step.params)]


class Solver(Primitive):
    """`x` with `a @ x == b`, or with the adjoint of `a` if the first parameter says so.

    The inputs are `b`, `a` and perhaps its factors, all with the same stack.
    """

    def mask_unread(self, a: Node, params: Params) -> Node:
        """`a` with zeros for the elements that are not read."""
        return a

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        db, da, *_ = tangents
        if da is not None:
            da = self.mask_unread(da, node.params)
            term = matmul(adjoint(da) if node.params[0] else da, node)
            db = negative(term) if db is None else subtract(db, term)
        return db and self.bind((db, *node.inputs[1:]), node.params)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        if any(linear[1:]):
            return super().transpose(node, cotangent, linear)
        return [self.bind((cotangent, *node.inputs[1:]), (not node.params[0], *node.params[1:]))]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        if any(batched[1:]):
            return self.bind(tuple(all_batched(inputs, batched)), params)
        b, *system = inputs
        return broadcast_solve(lambda x: self.bind((x, *system), params), system[0].shape[:-2], b)

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return max(map(stack_work, inputs[:2]))


class Triangular(Solver):
    """Reads one triangle of `a`, and takes its diagonal for ones if `unit`."""

    def __call__(
        self, a: Node, b: Node, lower: bool, adjoined: bool = False, unit: bool = False
    ) -> Node:
        return self.bind((b, a), (adjoined, lower, unit))

    def mask_unread(self, a: Node, params: Params) -> Node:
        _, lower, unit = params
        return tril(a, -int(unit)) if lower else triu(a, int(unit))

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda b, a: _substitute(a, b, *step.params)

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        return SUBSTITUTION(*inputs, params=params)[0]


class Factorised(Solver):
    """The value comes from the packed factors and row order of `lu(a)`, and the derivative from
    `a`, so that every order uses the one factorisation.
    """

    def __call__(self, a: Node, packed: Node, order: Node, b: Node, adjoined: bool = False) -> Node:
        return self.bind((b, a, packed, order), (adjoined,))

    def numpy(self, step: Step) -> Callable[..., Any]:
        def plain(b: Any, a: Any, packed: Any, order: Any) -> Any:
            y = _substitute(packed, np.take_along_axis(b, order[..., None], -2), False, True, True)
            return _substitute(packed, y, False, False, False)

        def solve_adjoint(b: Any, a: Any, packed: Any, order: Any) -> Any:
            y = _substitute(packed, _substitute(packed, b, True, False, False), True, True, True)
            return np.take_along_axis(y, np.argsort(order)[..., None], -2)

        return solve_adjoint if step.params[0] else plain

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        b, _, packed, order = inputs
        return solve_by_factors(packed, order, b, params[0])


SUBSTITUTION = Substitution("substitution")
substitute, solve = Triangular("solve_triangular"), Factorised("solve")


def solve_by_factors(packed: Node, order: Node, b: Node, adjoined: bool) -> Node:
    """The value of `solve`, as a function of the factors."""
    if adjoined:
        y = substitute(packed, b, lower=False, adjoined=True)
        y = substitute(packed, y, lower=True, adjoined=True, unit=True)
        return take_rows(y, argsort(order, order.ndim - 1))
    y = substitute(packed, take_rows(b, order), lower=True, unit=True)
    return substitute(packed, y, lower=False)


def over_upper(b: Node, upper: Node) -> Node:
    """`b @ inv(upper)`."""
    return adjoint(substitute(upper, adjoint(b), lower=False, adjoined=True))
