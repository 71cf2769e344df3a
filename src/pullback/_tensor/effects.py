"""Primitives with side effects, which must all run, and in order.

Each takes a token and gives one. The latest token is a tensor that they assign to, so every
transformation carries it as state, and a program that writes it cannot drop or swap them.
Derivatives add steps that this chain misses; `call_in_order` threads those in.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._ir.node import ABSTRACT, Node, Params, Step, constant, data
from pullback._ir.program import Program, inner_programs, memoize_on_program, replay
from pullback._primitives.arithmetic import less_equal, where
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import inline_calls
from pullback._primitives.views import zeros
from pullback._support.dtypes import int64
from pullback._tensor.evaluation import evaluate
from pullback._tensor.scope import assign, read, rebind, tracing
from pullback._tensor.tensor import Tally, wrap


class Effect(ExternCall):
    """Its first input and its first result are tokens: int64, and never negative."""

    on_host = True


class After(ExternCall):
    """The identity on its first input, scheduled after its other inputs."""

    smooth, on_host = False, True

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type,), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda first, *_: [first]


AFTER = After("after")


class Token(Tally):
    """Whatever is assigned to it is computed as soon as it can be, whether or not it is read."""

    __slots__ = ()
    _intercepts = True

    def _intercept(self, node: Node) -> None:
        if not node.flags & ABSTRACT:
            evaluate([node])
        if tracing.scope:
            rebind(self, AFTER(node, read(self))[0])


token = wrap(data(constant(0, int64).value), Token)  # read-only, so no failed call can lose it
token._scope = None


@memoize_on_program
def has_effects(program: Program) -> bool:
    return any(isinstance(step.op, Effect) for step in program.all_steps())


def call_in_order(
    call: Callable[..., list[Node]], program: Program, inputs: Sequence[Node], jitted: bool
) -> list[Node]:
    """Call `program`, with all its effects between those before it and those after."""
    if not has_effects(program):
        return call(program, inputs, jitted)
    *outputs, last = call(_thread_token(program), [*inputs, read(token)], jitted)
    assign(token, last)
    return outputs


@memoize_on_program
def _thread_token(program: Program) -> Program:
    """`program` with a token as its last input and output."""
    return Program.build([*program.inputs, ((), int64)], lambda xs: _chain_effects(program, xs))


@memoize_on_program
def _order_effects(program: Program) -> Program:
    """Order the effects in the body of a loop or branch, without changing its signature."""
    return Program.build(
        program.inputs, lambda xs: _chain_effects(program, [*xs, zeros((), int64)])[:-1]
    )


def _chain_effects(program: Program, inputs: list[Node]) -> list[Node]:
    first = latest = inputs.pop()

    def rule(step: Step, operands: list[Node]) -> Any:
        nonlocal latest
        if isinstance(step.op, Effect):
            outputs = replay(step, [*AFTER(operands[0], latest), *operands[1:]])
            (latest,) = AFTER(first, outputs[0])
        elif any(map(has_effects, inner_programs(step.params))):
            ready = less_equal(0, latest)  # always true, but it makes a dependency that stays
            params = tuple(_order_effects(p) if isinstance(p, Program) else p for p in step.params)
            held = [where(ready, x, zeros(*x.type)) for x in operands]
            outputs = replay(step._replace(params=params), held)
            (latest,) = AFTER(first, latest, *outputs)
        else:
            outputs = replay(step, operands)
        return outputs

    return [*inline_calls(program).interpret(inputs, rule), latest]
