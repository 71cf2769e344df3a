"""`checkpoint`, `custom_jvp` and `custom_vjp`."""

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any

from pullback._graph.node import CONSTANT, TAPED, Node, Type, describe, placeholder
from pullback._graph.program import Program, emit
from pullback._primitives.arithmetic import cast
from pullback._primitives.views import broadcast, zeros
from pullback._tensor.boundary import Trace, sources_of, trace_closure
from pullback._tensor.conversion import SCALAR_KIND, node_of
from pullback._tensor.scope import detached, read, tracing
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import (
    Flat,
    Static,
    Structure,
    count_leaves,
    is_numeric,
    matching,
    rebuild,
)
from pullback._transforms.compound import call, cut
from pullback._transforms.custom import CHECKPOINT, CUSTOM_JVP, CUSTOM_VJP, Custom, Rule

Function = Callable[..., Any]


def checkpoint(f: Function) -> Function:
    """`f`, but reverse mode computes it again instead of keeping its intermediate values.

    Its writes to state happen once, and its random draws are replayed.

    >>> pb.grad(pb.checkpoint(lambda x: x * x * x))(2.0).item()
    12.0
    """

    @wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        trace = trace_closure("checkpoint", lambda: f(*args, **kwargs), concrete=True)
        outputs = emit(CHECKPOINT, trace.captured_nodes(), trace.program)
        trace.write_back(outputs, ())
        return trace.result(outputs)

    return checkpointed


class _InRule(threading.local):
    # The functions whose rules are being traced, and the tensors that those rules close over.
    functions: tuple[Any, ...] = ()
    closure: Sequence[Tensor] = ()


_in_rule = _InRule()


class _Call:
    """One call of a function that has a custom rule."""

    def __init__(self, function: "_CustomFunction", args: Sequence[Any]) -> None:
        self.function, self.name = function, function._name
        self.places = [i for i in range(len(args)) if i not in function._nondiff_argnums]
        self.fixed = [args[i] for i in sorted(function._nondiff_argnums)]
        flat = Flat(tuple(args[i] for i in self.places), is_numeric)
        self.structure, self.modules = flat.structure, flat.modules
        self.nodes, self.sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)
        self.types = [node.type for node in self.nodes]

    def arguments(self, varied: Sequence[Any]) -> list[Any]:
        rest, fixed = iter(varied), iter(self.fixed)
        return [
            next(rest if i in self.places else fixed) for i in range(len(varied) + len(self.fixed))
        ]

    def run(self) -> Any:
        function, nodes, sources = self.function, self.nodes, self.sources
        self.nodes = self.sources = []  # the rule outlives this call, and must not hold its data
        trace = Trace(
            self.name,
            lambda xs: function._f(*self.arguments(xs)),
            [self.structure],
            nodes,
            sources,
            True,
            is_result=is_numeric,
        )
        self.results, self.result_types = trace.structure, trace.program.results[: trace.count]
        self.written = {
            id(trace.captured[i - len(nodes)]) for i in trace.written if i >= len(nodes)
        }
        captured, rule = self._rule(trace.captured, nodes)
        inputs = nodes + list(map(read, captured))
        own = len(trace.program.inputs)
        program = Program.build(
            [x.type for x in inputs], lambda xs: trace.program.apply(*xs[:own])[: trace.count]
        )
        outputs = emit(function._primitive, inputs, program, rule, len(nodes), self.name)
        if len(trace.program.outputs) > trace.count:  # the rule does not cover written state
            outputs += map(detached, call(trace.program, inputs[:own])[trace.count :])
            trace.write_back(outputs, sources, self.modules)
        return trace.result(outputs)

    def _rule(self, captured: list[Tensor], nodes: list[Node]) -> tuple[list[Tensor], Rule]:
        """The rule, and all the tensors that it and the function close over.

        It is traced at once, while those tensors can still be read. But a call that a rule
        makes of its own function waits until a higher derivative needs it.
        """
        if self.function._identity in _in_rule.functions:
            known = _united(captured, _in_rule.closure)
            types = [read(x).type for x in known]
            key = self.function, self.structure, Static(tuple(self.fixed)), *self.types, *types
            return known, Rule(
                key, lambda: self._program(self._trace_rule(known, types), known, types)
            )
        known = captured
        while True:
            trace = self._trace_rule(known, None, nodes)
            known, before = _united(known, trace.closure), len(known)
            if len(known) == before:
                program = self._program(trace, known, [read(x).type for x in known])
                return known, Rule(program, lambda: program)

    def _trace_rule(
        self, known: list[Tensor], types: list[Type] | None, primals: Sequence[Node] = ()
    ) -> Trace:
        by_outputs = self.function._primitive.seeded_by_outputs
        seeds, seed_types = (
            (self.results, self.result_types) if by_outputs else (self.structure, self.types)
        )
        inputs = [
            *(primals or (placeholder(*t) for t in self.types)),
            *(placeholder(*t) for t in seed_types),
        ]
        assumed = list(zip(known, types, strict=True)) if types else []
        outer = _in_rule.functions, _in_rule.closure
        _in_rule.functions, _in_rule.closure = (*outer[0], self.function._identity), known
        try:
            return Trace(
                self.name,
                self._checked_rule,
                [self.structure, seeds],
                inputs,
                [None] * len(inputs),
                True,
                assumed=assumed,
            )
        finally:
            _in_rule.functions, _in_rule.closure = outer

    def _checked_rule(self, primals: Any, seeds: Any) -> list[Tensor]:
        result, derivative = self.function._derivative(self, primals, seeds)
        by_outputs = self.function._primitive.seeded_by_outputs
        structure, types = (
            (self.structure, self.types) if by_outputs else (self.results, self.result_types)
        )
        leaves = matching(self.results, result, self.name) + _with_zeros(
            structure, derivative, self.name
        )
        return [
            wrap(self._fitted(*pair))
            for pair in zip(leaves, [*self.result_types, *types], strict=True)
        ]

    def _fitted(self, leaf: Any, type_: Type) -> Node:
        shape, dtype = type_
        if leaf is None:
            return zeros(shape, dtype)
        node = (
            broadcast(node_of(leaf, dtype), shape) if type(leaf) in SCALAR_KIND else node_of(leaf)
        )
        if node.shape != shape:
            raise ValueError(
                f"{self.name}: the rule gives {describe(*node.type)} where {describe(shape, dtype)} is needed"
            )
        return cast(node, dtype)

    def _program(self, trace: Trace, known: list[Tensor], types: list[Type]) -> Program:
        """The rule's program, with its inputs in the order: arguments, `known`, seeds."""
        count, explicit = len(self.types), len(trace.program.inputs) - len(trace.captured)
        for index in trace.written:
            if index >= explicit and id(trace.captured[index - explicit]) not in self.written:
                raise TypeError(
                    f"{self.name}: a derivative rule cannot write state that the function does not"
                )

        def body(nodes: list[Node]) -> list[Node]:
            primals, closure, seeds = cut(nodes, count, len(known))
            found = dict(zip(map(id, known), closure, strict=True))
            if not found.keys() >= set(map(id, trace.closure)):
                raise TypeError(
                    f"{self.name}: only its higher derivatives close over some tensor; pass that as an argument"
                )
            captured = (found.get(id(x)) or _embedded(x._node) for x in trace.captured)
            return trace.program.apply(*primals, *seeds, *captured)[: trace.count]

        return Program.build([*self.types, *types, *trace.program.inputs[count:explicit]], body)


def _united(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    return list({id(x): x for x in (*first, *second)}.values())


def _embedded(node: Node) -> Node:
    return CONSTANT.bind((), (node.value.tobytes(), node.dtype, node.shape))


def _with_zeros(structure: Structure, tree: Any, name: str) -> list[Any]:
    """The leaves of a derivative, in which None may stand for a whole argument or result."""
    if tree is None:
        return [None] * count_leaves(structure)
    if (
        structure.kind is tuple
        and isinstance(tree, tuple | list)
        and len(tree) == len(structure.children)
    ):
        return [
            leaf
            for pair in zip(structure.children, tree, strict=True)
            for leaf in _with_zeros(*pair, name)
        ]
    return matching(structure, tree, f"{name}: the rule's derivative")


class _CustomFunction:
    _primitive: Custom

    def __init__(self, f: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        update_wrapper(self, f, updated=())
        self._f, self._nondiff_argnums = f, tuple(nondiff_argnums)
        self._name = getattr(f, "__name__", repr(f))
        self._identity = getattr(f, "__code__", f)
        self._rules: tuple[Function, ...] = ()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = Flat((args, kwargs)).leaves
        if not tracing.scope and not any(
            isinstance(x, Tensor) and read(x).flags & TAPED for x in leaves
        ):
            return self._f(*args, **kwargs)
        if not self._rules:
            raise TypeError(f"{self._primitive.name}: {self._name} has not been given its rule")
        if kwargs or getattr(self._f, "__defaults__", None):
            bound = inspect.signature(self._f).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(
                    f"{self._primitive.name}: {self._name} cannot take keyword-only arguments"
                )
            args = bound.args
        return _Call(self, args).run()

    def _derivative(self, call: _Call, primals: Any, seeds: Any) -> Any:
        """The function's result, and the derivative that the rule makes of the seeds."""
        raise NotImplementedError

    def _pair(self, result: Any, needed: str) -> Any:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{self._primitive.name}: the rule of {self._name} must return {needed}"
            )
        return result


class custom_jvp(_CustomFunction):  # noqa: N801 (it reads as a function)
    """A function with its own forward derivative, from which reverse mode follows.

    The arguments at `nondiff_argnums` are not differentiated, and the rule gets them first.

    >>> @pb.custom_jvp
    ... def rounded(x):
    ...     return pb.round(x)
    >>> @rounded.defjvp
    ... def _(primals, tangents):
    ...     return rounded(primals[0]), tangents[0]
    >>> pb.grad(lambda x: rounded(x) ** 2)(2.8).item()
    6.0
    """

    _primitive = CUSTOM_JVP

    def defjvp(self, rule: Function) -> Function:
        """Set `rule(primals, tangents)`, which gives `(result, tangent)`, linear in `tangents`."""
        self._rules = (rule,)
        return rule

    def _derivative(self, call: _Call, primals: Any, seeds: Any) -> Any:
        return self._pair(self._rules[0](*call.fixed, primals, seeds), "(result, tangent)")


class custom_vjp(_CustomFunction):  # noqa: N801 (it reads as a function)
    """A function with its own reverse derivative. For complex numbers, that is the adjoint.

    The arguments at `nondiff_argnums` are not differentiated, and `backward` gets them first.

    >>> @pb.custom_vjp
    ... def clip_gradient(x):
    ...     return x
    >>> clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (pb.clip(g, -1, 1),))
    >>> pb.grad(lambda x: 5 * clip_gradient(x))(2.0).item()
    1.0
    """

    _primitive = CUSTOM_VJP

    def defvjp(self, forward: Function, backward: Function) -> None:
        """`forward(*args)` gives `(result, residuals)`. `backward(residuals, cotangent)` gives
        a tuple with a cotangent, or None, for each argument.
        """
        self._rules = forward, backward

    def _derivative(self, call: _Call, primals: Any, seeds: Any) -> Any:
        forward, backward = self._rules
        result, residuals = self._pair(forward(*call.arguments(primals)), "(result, residuals)")
        cotangents = backward(*call.fixed, residuals, seeds)
        if not isinstance(cotangents, tuple | list) or len(cotangents) != len(primals):
            raise TypeError(
                f"custom_vjp: the rule of {self._name} must return a tuple of {len(primals)} cotangents"
            )
        return result, cotangents
