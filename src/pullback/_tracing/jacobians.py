"""Whole Jacobians: a derivative program, batched over a basis."""

import math
from collections.abc import Sequence
from functools import wraps
from typing import Any

from pullback._ir.node import Node, Type, describe
from pullback._ir.program import Program
from pullback._primitives.arithmetic import cast, conjugate, equal
from pullback._primitives.higher_order import Batch
from pullback._primitives.masks import select_masked
from pullback._primitives.views import iota, move_axis, narrow, positions, reshape
from pullback._support.dtypes import INEXACT, KIND
from pullback._tensor.degeneracy.guard import jvp_program, vjp_program
from pullback._tensor.trees import TreeDef, rebuild
from pullback._tracing.autodiff import Differentiated, Function, select_arguments
from pullback._tracing.payloads import holds_sparse, join_axes, leaf_classes
from pullback._transforms.autodiff import split
from pullback._transforms.batching import batch_program


def _basis(type_: Type, start: int, total: int) -> Node:
    """One tensor's share, from `start` on, of each of `total` basis vectors."""
    shape, dtype = type_
    hot = reshape(iota(total, -start), (total, *[1] * len(shape)))
    return cast(equal(hot, positions(shape)), dtype)


def _over_basis(
    d: Differentiated, program: Program, types: Sequence[Type]
) -> tuple[Any, list[list[Node]]]:
    """Seed `program` with each basis vector of `types`. Gives blocks by seed, then by output."""
    sizes = [math.prod(shape) for shape, _ in types]
    starts, total = [sum(sizes[:i]) for i in range(len(sizes))], sum(sizes)
    basis = [_basis(type_, start, total) for type_, start in zip(types, starts, strict=True)]
    own = len(d.program.outputs)
    first, second = split(d.with_supports(program), len(d.nodes), own)
    batched = (False,) * (len(second.inputs) - len(basis)) + (True,) * len(basis)
    _, aux, residuals = d.finish(d.call(first, d.nodes))
    each, _ = batch_program(second, batched, Batch(total, False), (True,) * len(second.outputs))
    rows = d.call(each, [*residuals, *basis])
    blocks = [
        [reshape(narrow(x, 0, start, size), (*shape, *x.shape[1:])) for x in rows]
        for (shape, _), start, size in zip(types, starts, sizes, strict=True)
    ]
    return aux, blocks


def _check_types(d: Differentiated, inputs: Sequence[Type], holomorphic: bool) -> None:
    if holds_sparse(d.structure):
        raise TypeError(
            f"{d.name}: a result is a sparse array, as a gradient by one is. Return its `data`, "
            "or for a Hessian take `data` as the argument, and use a.with_data(data)."
        )
    for shape, dtype in (*inputs, *d.types):
        if dtype not in INEXACT:
            raise TypeError(f"{d.name}: the output {describe(shape, dtype)} has no derivative")
        if (KIND[dtype] == "c") != holomorphic:
            raise TypeError(
                f"{d.name}: got {describe(shape, dtype)}. A complex Jacobian needs "
                "holomorphic=True, and then all inputs and outputs must be complex."
            )


def _forward(d: Differentiated, inputs: Sequence[Type]) -> tuple[Any, list[list[Node]]]:
    aux, blocks = _over_basis(
        d, jvp_program(d.program, d.active, d.pad_mask([True] * d.count)), inputs
    )

    def outputs_first(block: Node, ndim: int) -> Node:
        for _ in range(ndim):
            block = move_axis(block, 0, block.ndim - 1)
        return block

    pairs = list(zip(blocks, inputs, strict=True))
    return aux, [
        [outputs_first(row[at], len(shape)) for row, (shape, _) in pairs] for at in range(d.count)
    ]


def _reverse(d: Differentiated, inputs: Sequence[Type]) -> tuple[Any, list[list[Node]]]:
    aux, blocks = _over_basis(
        d, vjp_program(d.program, d.active, d.pad_mask([True] * d.count)), d.types
    )
    return aux, [list(map(conjugate, row)) for row in blocks]  # reverse mode gave the adjoint


def _jacobian(
    name: str, f: Function, argnums: int | Sequence[int], has_aux: bool, holomorphic: bool
) -> Function:
    @wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        d = Differentiated(name, *select_arguments(name, f, argnums, args, kwargs), has_aux)
        inputs = select_masked(d.program.inputs, d.active)
        _check_types(d, inputs, holomorphic)
        aux, blocks = (_forward if name == "jacfwd" else _reverse)(d, inputs)
        primals = leaf_classes(TreeDef(tuple, None, tuple(d.structures)), d.program.inputs)
        columns = list(zip(inputs, select_masked(primals, d.varied), strict=True))
        rows = [
            d.like_primals(
                [
                    join_axes(cast(x, dtype), outer, inner)
                    for x, ((_, dtype), inner) in zip(row, columns, strict=True)
                ]
            )
            for row, outer in zip(blocks, leaf_classes(d.structure, d.types), strict=True)
        ]
        result = rebuild(
            d.structure, rows if isinstance(argnums, Sequence) else [row[0] for row in rows]
        )
        return (result, aux) if has_aux else result

    return jacobian


def jacfwd(
    f: Function,
    /,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """The Jacobian of `f` in forward mode, column by column. It suits few inputs.

    Args:
        argnums, has_aux: As in `grad`.
        holomorphic: Promises that `f` is holomorphic. All inputs and outputs must then be complex.

    Returns:
        A function of `f`'s arguments that returns the Jacobian, or `(jacobian, aux)`. Its axes are
        the output's, then the input's. For trees, each leaf of the output holds a tree like the
        input.

    Raises:
        TypeError: When called, if an input or output holds integers, or is complex without
            `holomorphic`.

    >>> pb.jacfwd(lambda x: x * x)(pb.asarray([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    return _jacobian("jacfwd", f, argnums, has_aux, holomorphic)


def jacrev(
    f: Function,
    /,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """The same Jacobian as `jacfwd` in reverse mode, row by row. It suits few outputs.

    >>> pb.jacrev(lambda x: x[:1] * x[1:])(pb.asarray([2.0, 3.0, 4.0])).tolist()
    [[3.0, 2.0, 0.0], [4.0, 0.0, 2.0]]
    """
    return _jacobian("jacrev", f, argnums, has_aux, holomorphic)


def hessian(
    f: Function,
    /,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """The second derivatives of `f`: `jacfwd(jacrev(f))`, with their arguments and errors.

    To multiply a vector by the Hessian without forming it, use `jvp(grad(f), (x,), (v,))`.

    Returns:
        A function of `f`'s arguments. The axes of its result are the output's, then the input's
        twice.

    >>> pb.hessian(lambda x: x[0] * x[1] ** 2)(pb.asarray([1.0, 2.0])).tolist()
    [[0.0, 4.0], [4.0, 2.0]]
    """
    return jacfwd(jacrev(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
