"""What the formats share in rewriting programs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._ir.node import Node, Step, constant, constant_array, placeholder
from pullback._ir.origins import format_formula
from pullback._ir.program import Program
from pullback._ir.sizes import Dim, Size, find_bounded, upper_bound
from pullback._loops.simplify import expand
from pullback._primitives.arithmetic import cast
from pullback._primitives.indexing import Failure, check_index
from pullback._primitives.views import broadcast
from pullback._support.dtypes import int64
from pullback._tensor.trees import FlatTree
from pullback._tracing.boundary import Trace

UNKNOWN_SIZE = "a size that varies by a rule which only Python can follow"
_DEGENERATE = Failure(
    ValueError, "a decomposition is degenerate, and only Python finds its derivative as a limit"
)
# The functions that users know, behind primitives that some format lacks.
_TITLES = {"print": "debug_print", "substitution": "solve_triangular", "threefry": "random"}
_TITLES |= {"schur_root": "sqrtm", "schur_sylvester": "sqrtm", "after": "distributed"}
_TITLES |= {"collective": "distributed", "bessel_i0": "i0", "scaled_bessel_i": "i0e"}
_TITLES |= {"bessel_j0": "j0", "gammainc_slope": "gammainc", "betainc_slope": "betainc"}
_TITLES |= {"polygamma_gap": "betaln", "beta_log_density": "betaln", "gamma_log_density": "gammaln"}


def rewrite(
    program: Program,
    rule: Callable[[Step, list[Node]], Any],
    finish: Callable[[Program], Program] = lambda program: program,
) -> Program:
    """Apply `rule` to each step and then `finish` to the whole, also in the programs within."""

    def visit(step: Step, operands: list[Node]) -> Any:
        params = tuple(rewrite(x, rule, finish) if type(x) is Program else x for x in step.params)
        return rule(step._replace(params=params), operands)

    return finish(Program.build(program.inputs, lambda inputs: program.interpret(inputs, visit)))


def trace_inline(f: Callable[..., Any], operands: list[Node]) -> list[Node]:
    """The expanded steps of a function of tensors, which closes over none."""
    inputs, count = [placeholder(*x.type) for x in operands], len(operands)
    trace = Trace("export", f, [FlatTree(0).structure] * count, inputs, [None] * count)
    return expand(trace.program).apply(*operands)


def describe_step(step: Step | Node) -> str:
    return f"`{_TITLES.get(step.op.name, step.op.name.removeprefix('lapack_'))}`"


def fail_at_limit(step: Step) -> list[Node]:
    """In place of the limit that a derivative falls back on, in a branch that is seldom taken."""
    failed = check_index.bind((constant(1, int64),), (1, 0, _DEGENERATE))
    return [broadcast(cast(failed, dtype), shape) for shape, dtype in step.shape]


def describe_condition(size: Size) -> str:
    """That `size` is not negative, with each term on the side where it is positive."""
    terms = ((math.prod(atom.size for atom in term), c) for term, c in size.terms.items())
    left = sum(term * c for term, c in terms if c > 0)
    if type(left) is int:
        return f"{format_formula(left - size)} <= {left}"
    return f"{format_formula(left)} >= {format_formula(left - size)}"


def fold_empty(step: Step, operands: list[Node]) -> list[Node]:
    """An extern call on empty matrices has constant results."""
    found = step.op.numpy(step)(*(np.zeros(*x.type) for x in operands))
    pairs = zip(found, step.shape, strict=True)
    return [constant_array(np.reshape(x, shape), dtype) for x, (shape, dtype) in pairs]


def find_capacity(size: Dim) -> Dim:
    """The most that a size can be, whatever the data."""
    return upper_bound(size, names) if (names := find_bounded(size)) else size
