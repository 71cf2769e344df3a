"""The implicit function theorem: the derivative of a solution, however it was found."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import pullback as pb
from pullback._control.custom import CUSTOM_VJP, CustomRule
from pullback._ir.node import Node
from pullback._ir.program import Program, emit, memoize_on_program
from pullback._primitives.higher_order import types_of
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.masks import cut, spread
from pullback._primitives.views import or_zeros
from pullback._solvers.pure import bind, to_program
from pullback._support.dtypes import INEXACT
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback._transforms.autodiff import vjp_through

# Given the program of a linear map, the tensors that come with it and `b`, it gives the `x` that
# is mapped to `b`. It is differentiable, and hashable by its settings.
Inverse: TypeAlias = Any


def with_adjoint(
    name: str, program: Program, adjoint: Callable[..., Any], settings: Any, *inputs: Tensor
) -> Tensor:
    """The one result of `program`, with a reverse derivative of its own.

    `adjoint(*settings, result, cotangent, *inputs)` gives the cotangents of the inputs.
    """
    nodes = list(map(read, inputs))
    key = name, program, adjoint, settings
    types = [*program.inputs, *program.results]
    rule = CustomRule(key, lambda: to_program(_run_rule, key, types))
    return wrap(emit(CUSTOM_VJP, nodes, program, rule, len(nodes), name)[0])


def _run_rule(name: str, program: Program, adjoint: Any, settings: Any, *tensors: Tensor) -> Any:
    inputs, (cotangent,) = cut(tensors, len(program.inputs))
    result = with_adjoint(name, program, adjoint, settings, *inputs)  # so that higher orders follow
    return result, adjoint(*settings, result, cotangent, *inputs)


def pull_back(program: Program, cotangent: Tensor, x: Tensor, *closure: Tensor) -> list[Tensor]:
    """The cotangents of the inputs of a program of one result, with zeros for `x`."""
    nodes = list(map(read, (x, *closure)))
    active = (False, *(node.dtype in INEXACT for node in nodes[1:]))
    parts = vjp_through(program, nodes, active, [read(cotangent)])
    return list(map(wrap, map(or_zeros, spread(parts, active), nodes)))


def pass_first(*inputs: Tensor) -> Program:
    return Program.build(types_of(map(read, inputs)), lambda nodes: nodes[:1])


def attach(
    name: str, residual: Program, inverse: Inverse, x: Tensor, closure: Sequence[Tensor]
) -> Tensor:
    """`x`, at which `residual(x, *closure)` is zero, with the derivatives that keep it so."""
    settings = residual, inverse
    return with_adjoint(name, pass_first(x, *closure), _solve_adjoint, settings, x, *closure)


def _solve_adjoint(
    residual: Program, inverse: Inverse, x: Tensor, cotangent: Tensor, _: Tensor, *closure: Tensor
) -> list[Tensor]:
    multiplier = inverse(linearize_adjoint(residual), [x, *closure], -cotangent)
    return pull_back(residual, multiplier, x, *closure)


@memoize_on_program
def linearize_adjoint(program: Program) -> Program:
    """From `f(x, *closure)`, the adjoint of its Jacobian in `x`, as `g(v, x, *closure)`."""

    def body(nodes: list[Node]) -> list[Node]:
        active = (True, *[False] * (len(nodes) - 2))
        return vjp_through(program, nodes[1:], active, nodes[:1])

    return Program.build([*program.results, *program.inputs], body)


def _form_matrix(f: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """The matrix of a linear map of tensors `like` this one."""
    basis = pb.reshape(pb.eye(like.size, dtype=like.dtype), (like.size, *like.shape))
    return pb.vmap(lambda v: pb.ravel(f(v)))(basis).T  # type: ignore[no-any-return]


def find_jacobian(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return _form_matrix(lambda v: pb.jvp(f, (x,), (v,))[1], x)


class DenseInverse(NamedTuple):
    """An `Inverse` that forms the matrix, and factorises it."""

    name: str
    check: bool

    def __call__(self, program: Program, closure: Sequence[Tensor], b: Tensor) -> Tensor:
        matrix = _form_matrix(bind(program, closure), b)
        x = pb.linalg.solve(matrix, pb.ravel(b), check=False)
        is_fine = pb.all(pb.isfinite(x)) | ~(pb.all(pb.isfinite(matrix)) & pb.all(pb.isfinite(b)))
        problem = f"{self.name}: the solution has no derivative, since the Jacobian is singular"
        return pb.reshape(settle(is_fine, x, self.check, problem, np.linalg.LinAlgError), b.shape)


def settle(
    success: Tensor, x: Tensor, check: bool, problem: str, kind: type[Exception] = RuntimeError
) -> Tensor:
    """`x` if there was `success`. Otherwise it raises if it is to `check`, or else is NaN."""
    if not check:
        return x * pb.astype(pb.where(success, 1.0, np.nan), x.dtype)
    return wrap(ensure(read(success), read(x), Failure(kind, problem)))
