"""Factorising stacks of small real matrices, a SIMD vector of them at a time.

A call of LAPACK would take longer than the arithmetic. The sides are arguments, so one kernel
serves all sizes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pullback._codegen.language import Value, lesser, load, select
from pullback._ir.loop_ops import Invocation
from pullback._ir.node import Primitive
from pullback._ir.sizes import ceiling
from pullback._loops import tuning
from pullback._loops.machine import Machine
from pullback._primitives.linalg.decompositions import EIGH, has_settled_signs
from pullback._primitives.linalg.factorizations import cholesky, lu, qr
from pullback._primitives.linalg.solving import SUBSTITUTION
from pullback._runtime.cpu.native import Native
from pullback._runtime.cpu.stacks import factorizations, jacobi
from pullback._runtime.cpu.stacks.matrices import LaneGroup
from pullback._support.dtypes import KIND, DType, int64

RECIPES: dict[Primitive, Callable[..., None]] = {
    SUBSTITUTION: factorizations.substitution,
    cholesky: factorizations.cholesky,
    lu: factorizations.lu,
    qr: factorizations.qr,
    EIGH: jacobi.eigh,
}


def _write(
    recipe: Callable[..., None],
    params: Any,
    dtype: DType,
    lanes: int,
    arrays: list[Value],
    *call: Value,
) -> None:
    words, scratch, phase, block = call
    count, share, rows, columns = (load(words, at, int64) for at in range(4))
    stop = select(phase.eq(0), lesser((block + 1) * share, count), 0)
    for first in words.kernel.loop(block * share, stop, lanes):
        group = LaneGroup(scratch, first, lesser(count - first, lanes), dtype, lanes)
        recipe(group, arrays, rows, columns, *params)


def make_native(invocation: Invocation, machine: Machine) -> Native | None:
    """None where LAPACK does better."""
    step, ((*stack, m, n), dtype) = invocation.step, invocation.inputs[0]
    count, side, lanes = math.prod(stack), max(m, n), machine.vector_bytes // dtype.itemsize
    most = tuning.STACKED_SIDE * (count >= tuning.MIN_STACK)
    if step.op not in (lu, SUBSTITUTION):  # `elimination.py` takes single ones of those
        most = max(most, machine.own_side)
    suits = side <= most and (step.op is not EIGH or has_settled_signs(n, dtype))
    if step.op not in RECIPES or KIND[dtype] != "f" or not suits:
        return None
    work = lanes * (m * n * min(m, n) * (32 if step.op is EIGH else 2) + 4 * lanes)  # of a group
    groups = max(count // lanes // tuning.BLOCKS, ceiling(tuning.BLOCK_WORK, work))
    share = groups * lanes if count * work >= tuning.SERIAL_WORK * lanes else count
    scratch = (2 * side * side + side + 3 * lanes) * lanes * dtype.itemsize
    write = partial(_write, RECIPES[step.op], step.params, dtype, lanes)
    key = "stack", step.op.name, step.params, dtype.name
    return Native(key, [count, share, m, n], scratch, write, [ceiling(count, share)])
