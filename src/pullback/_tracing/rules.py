"""Tracing a call of a function that has its own derivative rule, and that rule."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._control.custom import Custom, CustomRule
from pullback._ir.node import Node, Type, constant_array, describe, placeholder
from pullback._ir.program import Program, emit
from pullback._primitives.arithmetic import cast
from pullback._primitives.higher_order import call, types_of
from pullback._primitives.masks import cut
from pullback._primitives.views import broadcast, zeros
from pullback._tensor.conversion import SCALAR_KIND, node_of
from pullback._tensor.scope import detach_node, identity, read
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import (
    STATIC,
    FlatTree,
    Static,
    TreeDef,
    count_leaves,
    is_numeric,
    match_leaves,
)
from pullback._tracing.boundary import Trace, sources_of
from pullback._tracing.payloads import patterns, payloads
from pullback._tracing.tree_checks import refuse_hidden


class WithRule(NamedTuple):
    """A function and its rule, as functions of one tuple: the arguments that are differentiated."""

    primitive: Custom
    name: str
    code: Hashable  # the same for all calls of the function
    key: Hashable  # the same for calls with the same rule and the same other arguments
    function: Callable[[Any], Any]
    derivative: Callable[[Any, Any], tuple[Any, Any]]  # (arguments, seeds) -> (result, derivative)


class _InRule(threading.local):
    # The functions whose rules are being traced, and the tensors that those rules close over.
    codes: tuple[Hashable, ...] = ()
    closure: Sequence[Tensor] = ()


_in_rule = _InRule()


class _Side(NamedTuple):
    """The arguments or the results of a call."""

    structure: TreeDef
    types: Sequence[Type]


def call_with_rule(ruled: WithRule, arguments: tuple[Any, ...]) -> Any:
    # Python's numbers stay what they are, so that they take the types that they meet.
    flat = FlatTree(arguments, lambda x: isinstance(x, np.ndarray | np.generic))
    nodes, sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)

    def function(given: Any) -> Any:
        refuse_hidden(ruled.name, FlatTree(result := ruled.function(given), is_numeric))
        return result

    # The function itself is never differentiated, so it may hand its arguments to NumPy.
    values = list(map(detach_node, nodes))
    trace = Trace(ruled.name, function, [flat.structure], values, sources, True, None, is_numeric)
    tracer = _RuleTracer(ruled, _Side(flat.structure, types_of(nodes)), trace)
    captured, rule = tracer.rule(trace.captured, nodes)
    inputs, own = nodes + list(map(read, captured)), len(trace.program.inputs)
    program = Program.build(
        types_of(inputs), lambda xs: trace.program.apply(*xs[:own])[: trace.count]
    )
    outputs = emit(ruled.primitive, inputs, program, rule, len(nodes), ruled.name)
    if len(trace.program.outputs) > trace.count:  # the rule does not cover written state
        outputs += map(detach_node, call(trace.program, inputs[:own])[trace.count :])
    trace.write_back(outputs, sources, flat.modules)
    return trace.result(outputs)


class _RuleTracer:
    """Makes the program of a rule. It may outlive the call, so it holds none of its data."""

    def __init__(self, ruled: WithRule, arguments: _Side, function: Trace) -> None:
        self.ruled, self.name, self.arguments = ruled, ruled.name, arguments
        self.results = _Side(function.structure, function.program.results[: function.count])
        self.written = _find_closure_writes(function)
        tangents = _Side(_without_numbers(arguments.structure), arguments.types)
        reverse = ruled.primitive.seeded_by_outputs
        self.seeds, self.derived = (
            (self.results, arguments) if reverse else (tangents, self.results)
        )

    def rule(self, known: list[Tensor], primals: list[Node]) -> tuple[list[Tensor], CustomRule]:
        """All the tensors that the function and the rule close over, and the rule.

        It is traced at once, while those tensors can still be read. But a call that a rule
        makes of its own function waits until a higher derivative needs it.
        """
        if self.ruled.code in _in_rule.codes:
            known = _unite(known, _in_rule.closure)
            types = types_of(map(read, known))
            key = self.ruled.key, self.arguments.structure, *self.arguments.types, *types
            return known, CustomRule(
                key, lambda: self._program_later(known, types), self.ruled.code
            )
        trace = self._trace(primals, known)
        while len(more := _unite(known, trace.closure)) > len(known):
            trace = self._trace(primals, known := more)
        program = self._program(trace, known, types_of(map(read, known)))
        return known, CustomRule(program, lambda: program, self.ruled.code)

    def _program_later(self, known: list[Tensor], types: list[Type]) -> Program:
        primals = [placeholder(*type_) for type_ in self.arguments.types]
        trace = self._trace(primals, known, list(zip(known, types, strict=True)))
        return self._program(trace, known, types)

    def _trace(
        self, primals: list[Node], known: list[Tensor], assumed: Sequence[tuple[Tensor, Type]] = ()
    ) -> Trace:
        inputs = primals + [placeholder(*type_) for type_ in self.seeds.types]
        structures, sources = [self.arguments.structure, self.seeds.structure], [None] * len(inputs)
        outer = _in_rule.codes, _in_rule.closure
        _in_rule.codes, _in_rule.closure = (*outer[0], self.ruled.code), known
        try:
            return Trace(self.name, self._run, structures, inputs, sources, True, assumed=assumed)
        finally:
            _in_rule.codes, _in_rule.closure = outer

    def _run(self, primals: Any, seeds: Any) -> list[Tensor]:
        result, derivative = self.ruled.derivative(primals, seeds)
        leaves = match_leaves(self.results.structure, result, self.name)
        leaves = payloads(self.name, patterns(self.results.structure), leaves, project=False)
        leaves += payloads(
            f"{self.name}: the rule's derivative",
            patterns(self.derived.structure),
            _with_zeros(self.derived.structure, derivative, self.name),
            project=self.ruled.primitive.seeded_by_outputs,
        )
        types = [*self.results.types, *self.derived.types]
        return [wrap(self._fit(*pair)) for pair in zip(leaves, types, strict=True)]

    def _fit(self, leaf: Any, type_: Type) -> Node:
        shape, dtype = type_
        if leaf is None:
            return zeros(shape, dtype)
        if type(leaf) in SCALAR_KIND:
            return broadcast(node_of(leaf, dtype), shape)
        if (node := node_of(leaf)).shape != shape:
            raise ValueError(
                f"{self.name}: the rule gives {describe(*node.type)} where "
                f"{describe(shape, dtype)} is needed"
            )
        return cast(node, dtype)

    def _program(self, trace: Trace, known: list[Tensor], types: list[Type]) -> Program:
        """The rule's program, with its inputs in the order: arguments, `known`, seeds."""
        if not _find_closure_writes(trace) <= self.written:
            raise TypeError(f"{self.name}: a rule cannot write state that the function does not")
        if len(_unite(known, trace.closure)) > len(known):
            raise TypeError(
                f"{self.name}: only its higher derivatives close over some tensor; "
                "pass that as an argument"
            )

        def body(nodes: list[Node]) -> list[Node]:
            primals, closure, seeds = cut(nodes, len(self.arguments.types), len(known))
            found = dict(zip(map(id, known), closure, strict=True))
            captured = (found.get(id(x)) or embed_constant(x._node) for x in trace.captured)
            return trace.program.apply(*primals, *seeds, *captured)[: trace.count]

        return Program.build([*self.arguments.types, *types, *self.seeds.types], body)


def _find_closure_writes(trace: Trace) -> set[int]:
    first = len(trace.program.inputs) - len(trace.captured)
    return {identity(trace.captured[i - first]) for i in trace.written if i >= first}


def _unite(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    return list({id(x): x for x in (*first, *second)}.values())


def embed_constant(node: Node) -> Node:
    return constant_array(node.value, node.dtype)


def _without_numbers(structure: TreeDef) -> TreeDef:
    """The structure of a tangent: a Python number is a constant, so its tangent is zero."""
    kind, keys, children = structure
    if kind is STATIC and type(keys.value) in (int, float, complex):
        return TreeDef(STATIC, Static(type(keys.value)(0)))
    if not children or issubclass(kind, Stateful):
        return structure
    return TreeDef(kind, keys, tuple(map(_without_numbers, children)))


def _with_zeros(structure: TreeDef, tree: Any, name: str) -> list[Any]:
    """The leaves of a derivative, in which None may stand for a whole argument or result."""
    parts = structure.children
    if tree is None or not count_leaves(structure):
        return [None] * count_leaves(structure)
    if structure.kind is tuple and isinstance(tree, tuple | list) and len(tree) == len(parts):
        return [x for pair in zip(parts, tree, strict=True) for x in _with_zeros(*pair, name)]
    return match_leaves(structure, tree, f"{name}: the rule's derivative")
