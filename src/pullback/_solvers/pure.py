"""Closure conversion: a user's function as a program, and the tensors that it closes over.

A solver applies that program to tensors of its own. It is then a pure function of hashable
settings, so it is traced once, and its derivative rule can be traced when it is needed.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pullback._ir.node import Type, placeholder
from pullback._ir.program import Program
from pullback._ir.source import here
from pullback._primitives.higher_order import call, types_of
from pullback._support.cache import Cache
from pullback._tensor.data_sizes import with_new_names
from pullback._tensor.scope import detach_node, read
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import LEAF, TreeDef
from pullback._tracing.boundary import Trace
from pullback._tracing.rules import embed_constant

_programs: Cache[Program] = Cache(capacity=256)


def _trace(name: str, f: Callable[..., Any], types: Sequence[Type]) -> Trace:
    inputs = [placeholder(*type_) for type_ in types]
    return Trace(name, f, [TreeDef(LEAF)] * len(inputs), inputs, [None] * len(inputs))


def convert(name: str, f: Callable[..., Any], *examples: Tensor) -> tuple[Program, list[Tensor]]:
    """A program that takes the arguments of `f`, and then the tensors that come with it."""
    trace = _trace(name, f, types_of(map(read, examples)))
    if trace.settings or any(at >= len(examples) for at in trace.written):
        raise TypeError(
            f"{name}: the function writes to state, prints or draws random samples, but a solver "
            f"needs the same result at each call, at {here().quote()}"
        )
    program = trace.program  # a write to its own argument ends with the call
    first = Program.build(program.inputs, lambda nodes: program.apply(*nodes)[: trace.count])
    return first, trace.captured


def apply(program: Program, *tensors: Tensor) -> list[Tensor]:
    program = with_new_names(program) if program.bound else program
    return list(map(wrap, program.apply(*map(read, tensors))))


def bind(program: Program, closure: Sequence[Tensor]) -> Callable[..., Tensor]:
    """The function of one result that `convert` took apart."""
    return lambda *arguments: apply(program, *arguments, *closure)[0]


def to_program(
    f: Callable[..., Any], settings: tuple[Hashable, ...], types: Sequence[Type]
) -> Program:
    """The program of `f(*settings, *tensors)`, where `f` closes over nothing."""
    if (found := _programs.get(key := (f, settings, *types))) is None:
        trace = _trace("a solver", lambda *tensors: f(*settings, *tensors), types)
        constants = [embed_constant(x._node) for x in trace.captured]
        found = Program.build(types, lambda xs: trace.program.apply(*xs, *constants)[: trace.count])
        _programs.put(key, found)
    return found


def run(f: Callable[..., Any], settings: tuple[Hashable, ...], *tensors: Tensor) -> list[Tensor]:
    """The leaves of `f(*settings, *tensors)`, from one native call that passes no derivative on."""
    nodes = [detach_node(read(x)) for x in tensors]
    return list(map(wrap, call(to_program(f, settings, types_of(nodes)), nodes, jitted=True)))
