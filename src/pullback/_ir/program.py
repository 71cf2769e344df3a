"""Programs: closed, pure pieces of graph that hold no data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from pullback._ir.data_sizes import find_names, find_needed
from pullback._ir.node import (
    PICK,
    Node,
    Params,
    Primitive,
    Step,
    Type,
    describe,
    placeholder,
    results,
)
from pullback._ir.origins import showing_formulas
from pullback._ir.sizes import Name, Sizes, names_in, serial, substitute
from pullback._ir.source import attributed_to, inherited
from pullback._support.cache import Cache, Hashed, cached_property

P = ParamSpec("P")
R = TypeVar("R")

_programs: Cache[Program] = Cache(capacity=200_000)  # steps
_OVERHEAD = 100  # a program's fixed weight in that cache, in steps


class Program:
    """A function from tensors to tensors. Its values are numbered: inputs first, then steps.

    Equal programs are one object while they stay in use, so that what is derived from a
    program (its gradient, its machine code) is found again by structure.
    """

    def __init__(
        self, inputs: tuple[Type, ...], steps: Sequence[tuple[Any, ...]], outputs: tuple[int, ...]
    ) -> None:
        self.inputs = inputs
        self.steps = [Step(*step) for step in steps]
        self.outputs = outputs
        self.derived: dict[Any, Any] = {}

    @staticmethod
    def of(
        inputs: Sequence[Node], outputs: Sequence[Node], order: Sequence[Node] | None = None
    ) -> Program:
        """The graph between `inputs` and `outputs`. `order` is its walk, if that is at hand."""
        number = {node: index for index, node in enumerate(inputs)}
        numbered = number.__getitem__
        steps = []
        for node in find_needed(outputs, number.__contains__) if order is None else order:
            if node not in number:
                number[node] = len(number)
                operands = tuple(map(numbered, node.inputs))
                steps.append((node.op, operands, node.params, node.shape, node.dtype, node.source))
        types = tuple([(node.shape, node.dtype) for node in inputs])
        parts = types, tuple(steps), tuple(map(numbered, outputs))
        key = Hashed(parts)
        return _programs.get(key) or _programs.put(key, Program(*parts), len(steps) + _OVERHEAD)

    @staticmethod
    def build(types: Sequence[Type], body: Callable[[list[Node]], Sequence[Node]]) -> Program:
        """The program that `body` computes on inputs of the given types."""
        inputs, start = [placeholder(*type_) for type_ in types], serial()
        outputs = body(list(inputs))
        return Program.of(inputs, outputs, find_needed(outputs, set(inputs).__contains__, start))

    @cached_property
    def types(self) -> list[Type]:
        """The type of each value."""
        return [*self.inputs, *((step.shape, step.dtype) for step in self.steps)]

    @cached_property
    def results(self) -> tuple[Type, ...]:
        return tuple(self.types[index] for index in self.outputs)

    @cached_property
    def bound(self) -> frozenset[Name]:
        """The data-dependent sizes that it computes itself."""
        return frozenset().union(*(step.op.binds(step.params) for step in self.steps))

    @cached_property
    def free(self) -> frozenset[Name]:
        """The symbolic sizes whose values its caller supplies."""
        bounds = (names_in(name.most) for name in self.bound)
        return names_in(self.inputs).union(*map(find_names, self.steps), *bounds) - self.bound

    def interpret(
        self,
        arguments: Sequence[Any],
        rule: Callable[[Step, list[Any]], Any],
        wanted: Iterable[int] | None = None,
    ) -> Any:
        """Run `rule` on each step. For a step with several results, it returns a list.

        This gives the outputs, or the `wanted` values.
        """
        values = list(arguments)
        with attributed_to(None):
            for step in self.steps:
                inherited.source = step.source
                operands = [values[index] for index in step.inputs]
                picked = step.op is PICK
                values.append(operands[0][step.params[0]] if picked else rule(step, operands))
        return [values[index] for index in (self.outputs if wanted is None else wanted)]

    def apply(self, *arguments: Node) -> list[Node]:
        """Copy the steps onto `arguments`."""
        outputs: list[Node] = self.interpret(arguments, replay)
        return outputs

    def apply_all(self, arguments: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Like `apply`, and it also gives every new node."""
        made: list[Node] = []

        def rule(step: Step, operands: list[Node]) -> Any:
            new = replay(step, operands)
            made.extend([new[0].inputs[0], *new] if step.dtype is None else [new])
            return new

        return self.interpret(arguments, rule), made

    def with_sizes(self, sizes: Sizes) -> Program:
        """This program with its named sizes filled in."""
        if self.free.isdisjoint(sizes) and self.bound.isdisjoint(sizes):
            return self
        sizes = rename_bounded(self.bound, sizes)

        def rule(step: Step, operands: list[Node]) -> Any:
            return replay(fill_sizes(step, sizes), operands)

        return Program.build(substitute(self.inputs, sizes), lambda xs: self.interpret(xs, rule))

    def with_outputs(self, outputs: tuple[int, ...]) -> Program:
        """The same steps, with other results. It is not interned."""
        program = Program(self.inputs, (), outputs)
        program.steps = self.steps
        return program

    def select_output(self, at: int) -> Program:
        """The steps that give one of its outputs, on the same inputs."""
        return Program.build(self.inputs, lambda inputs: self.apply(*inputs)[at : at + 1])

    def all_steps(self) -> Iterator[Step]:
        """Its steps and those of the programs inside it."""
        for step in self.steps:
            yield step
            for param in step.params:
                if isinstance(param, Program):
                    yield from param.all_steps()

    @showing_formulas()
    def __str__(self) -> str:
        inputs = ", ".join(f"v{i}: {describe(*type_)}" for i, type_ in enumerate(self.inputs))
        lines = [f"program({inputs}):"]
        for index, step in enumerate(self.steps, len(self.inputs)):
            lines.append(f"  v{index}: {describe(step.shape, step.dtype)} = {show(step)}")
            for inner in inner_programs(step.params):
                lines += [f"    {line}" for line in str(inner).splitlines()]
        return "\n".join([*lines, f"  return {', '.join(f'v{i}' for i in self.outputs)}"])


def rename_bounded(names: Iterable[Name], sizes: Sizes) -> Sizes:
    """`sizes`, and a new name for each of `names` whose bound they change."""
    found = dict(sizes)
    for name in sorted(names, key=lambda name: name.serial):
        if name not in found and not names_in(name.most).isdisjoint(found):
            found[name] = name.renamed(found).size
    return found


def fill_sizes(step: Step, sizes: Sizes) -> Step:
    """`step` with other sizes in its parameters, and in the programs among them."""

    def fill(param: Any) -> Any:
        if isinstance(param, Program) and not step.op.binds(step.params):  # its own names hide ours
            return param.with_sizes({n: sizes[n] for n in param.free if n in sizes})
        return param.with_sizes(sizes) if hasattr(param, "with_sizes") else substitute(param, sizes)

    return step._replace(params=tuple(map(fill, step.params)))


def show(step: Step) -> str:
    if step.params and type(step.params[0]) is bytes:
        return str(step.op.numpy(step)())
    plain = [str(p) for p in step.params if type(p) in (int, str, tuple)]
    return f"{step.op.name}({', '.join([*(f'v{i}' for i in step.inputs), *plain])})"


def inner_programs(params: Params) -> list[Program]:
    return [param for param in params if isinstance(param, Program)]


def number_outputs(program: Program, numbers: dict[Any, int]) -> tuple[int, ...]:
    """Global value numbering: outputs that are computed alike get the same one of the `numbers`."""
    values = [numbers.setdefault(pair, len(numbers)) for pair in enumerate(program.inputs)]
    for step in program.steps:
        params = (number_outputs(p, numbers) if isinstance(p, Program) else p for p in step.params)
        key = step.op, tuple(params), *map(values.__getitem__, step.inputs)
        values.append(numbers.setdefault(key, len(numbers)))
    return tuple(values[index] for index in program.outputs)


def emit(op: Primitive, inputs: Sequence[Node], *params: Any) -> list[Node]:
    """The results of a primitive that has several."""
    return results(op.bind(tuple(inputs), params))


def replay(step: Step, operands: Sequence[Node]) -> Any:
    node = step.op.bind(tuple(operands), step.params)
    return results(node) if node.dtype is None else node


def memoize_on_program(
    f: Callable[Concatenate[Program, P], R],
) -> Callable[Concatenate[Program, P], R]:
    """Memoise `f` on its program argument, for as long as the program lives."""

    @wraps(f)
    def look_up(program: Program, /, *args: P.args, **kwargs: P.kwargs) -> R:
        key = f, args, *kwargs.items()
        try:
            found: R = program.derived[key]
        except KeyError:
            pass
        else:
            return found
        program.derived[key] = found = f(program, *args, **kwargs)
        return found

    return look_up
