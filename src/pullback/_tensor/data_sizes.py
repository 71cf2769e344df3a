"""Data-dependent sizes for tensors: turning a count that a tensor holds into a size."""

from collections.abc import Sequence

import numpy as np

from pullback._ir.data_sizes import measure, shown_by
from pullback._ir.node import ABSTRACT, Node, constant, walk
from pullback._ir.origins import describe_operation
from pullback._ir.program import Program, memoize_on_program
from pullback._ir.sizes import Dim, Name, set_origin
from pullback._primitives.arithmetic import cast, stop_gradient
from pullback._primitives.higher_order import call, has_jitted_call
from pullback._primitives.views import reshape
from pullback._support.dtypes import int64
from pullback._tensor.evaluation import evaluate
from pullback._tensor.scope import MARK, Scope, detach_node, tracing


def known_size(count: Node, *most: Dim, role: str = "") -> Dim:
    """The value of `count`, which is from 0 to `most`, or else a name for it.

    Counts that are computed alike get the same name, so that `x[x > 0] * y[x > 0]` works.
    `role` says what it is to the running operation, if it is not a size of the result.
    """
    if not count.flags & ABSTRACT:
        evaluate([count])
        return int(np.asarray(count.value).item())
    scopes = [tracing.scope]
    while (scope := scopes[-1]) and scope.concrete:
        scopes.append(scope.parent)
    assert scope and scopes[0]
    number = number_node(count, scope)
    for each in filter(None, scopes):
        if number in each.sizes:
            return each.sizes[number]
    name = Name(f"count{len(scopes[0].sizes) or ''}")
    name.most, name.origin = most, f"{role or 'size from'} {describe_operation()}"
    size = scopes[0].sizes[number] = name.size if role else set_origin(name.size, name.origin)
    measure(reshape(cast(count, int64), ()), size)
    return size


def number_node(root: Node, scope: Scope) -> int:
    """Value numbering: nodes that do the same operations on the same inputs get one number."""
    numbers = scope.numbers
    for node in walk([root], numbers.__contains__):
        if node in numbers:
            continue
        if node.op in (MARK, stop_gradient):
            numbers[node] = numbers[node.inputs[0]]
        else:
            key = node.op, node.params, *map(numbers.__getitem__, node.inputs)
            numbers[node] = numbers.setdefault(
                key if node.inputs or node.params else node, len(numbers)
            )
    return numbers[root]


def with_new_names(program: Program) -> Program:
    """Rename the data-dependent sizes of `program`, since each call finds its own values."""
    sizes: dict[Name, Dim] = {}
    for name in sorted(program.bound, key=lambda name: name.serial):
        sizes[name] = name.renamed(sizes).size
    return program.with_sizes(sizes)


def resolve_sizes(program: Program, inputs: Sequence[Node]) -> Program:
    """If the inputs have values, run `program` once to replace its data-dependent sizes by ints."""
    if program.free:  # the second half of a derivative gets the sizes that the first half found
        shown = shown_by(program.inputs).items()
        sizes = ((name, inputs[at].shape[axis]) for name, (at, axis) in shown)
        program = program.with_sizes({name: n for name, n in sizes if type(n) is int})
    if not program.bound or any(node.flags & ABSTRACT for node in inputs):
        return program
    names, finder = _finder(program)
    counts = call(finder, list(map(detach_node, inputs)), has_jitted_call(program))
    evaluate(counts)
    return program.with_sizes({name: int(x.value) for name, x in zip(names, counts, strict=True)})


@memoize_on_program
def _finder(program: Program) -> tuple[list[Name], Program]:
    names = list(program.bound)

    def counts(inputs: list[Node]) -> list[Node]:
        program.apply(*inputs)
        return [constant(name.size, int64) for name in names]

    return names, Program.build(program.inputs, counts)
