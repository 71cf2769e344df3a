"""`pb.explain`: what the compiler makes of a function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pullback._backends.cpu.executable import Compiled, compiled, describe
from pullback._backends.cpu.machine import source_of
from pullback._compiler.blocks import Launch
from pullback._compiler.nest import Buffer, Control
from pullback._graph.options import options
from pullback._tensor.boundary import Trace, sources_of
from pullback._tensor.conversion import node_of
from pullback._tensor.entry import state_pairs
from pullback._tensor.trees import Flat, is_array


class Report:
    """The graph of a function and the kernels that it fused into. `str` adds their code.

    `graph` is the simplified graph as text, and `kernels` has one line for each kernel.
    """

    def __init__(self, executable: Compiled) -> None:
        self._executable = executable
        self._numbers = {launch: number for number, launch in enumerate(executable.calls)}
        self.graph = str(executable.plan.program)
        self.kernels = [describe(launch) for launch in executable.calls]

    def _outline(self, steps: Sequence[Any], indent: str) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Control):
                titles = ["loop"] if len(step.blocks) == 1 else ["if", "else"]
                for title, block in zip(titles, step.blocks, strict=True):
                    yield f"{indent}{title}:"
                    yield from self._outline(block, indent + "  ")
                continue
            threads = self._executable.layout.threads[step]
            blocks = f" in {step.blocks} blocks on {threads} threads" * (step.blocks > 1)
            yield f"{indent}kernel {self._numbers[step]}: {describe(step)}{blocks}"
            yield from (f"{indent}    {line}" for line in _lines(step))

    def __repr__(self) -> str:
        kernels = self._outline(self._executable.plan.steps, "")
        workspace = f"workspace: {self._executable.layout.workspace_bytes:,} bytes"
        return "\n".join([self.graph, "", *kernels, workspace])

    def __str__(self) -> str:
        listings = [repr(self)]
        for launch, calls in self._executable.calls.items():
            for part, call in zip(launch.parts, calls, strict=True):
                title = f"; kernel {self._numbers[launch]}: {part.nest.describe()}"
                listings.append(f"{title}\n{source_of(call.kernel())}")
        return "\n\n".join(listings)

    def dot(self) -> str:
        """The kernels and the data that flows between them, in Graphviz's language."""
        plan, lines = self._executable.plan, ["digraph {", "node [shape=box]"]
        makers: dict[Buffer, str] = {}

        def add(name: str, label: Sequence[str], reads: Sequence[Buffer]) -> None:
            lines.append(f"{name} [label={_quoted(label)}]")
            edges = {makers[buffer]: buffer for buffer in reads if buffer in makers}
            lines.extend(
                f'{maker} -> {name} [label="{b.size} {b.dtype}"]' for maker, b in edges.items()
            )

        for number, buffer in enumerate(plan.inputs):
            add(makers.setdefault(buffer, f"input{number}"), [f"input {number}"], [])
        for launch, number in self._numbers.items():
            loads, stores = (
                [a.buffer.home for part in launch.parts for a in part.nest.accesses(kind)]
                for kind in ("load", "store")
            )
            add(f"kernel{number}", [describe(launch), *_lines(launch)], loads)
            makers.update(dict.fromkeys(stores, f"kernel{number}"))
        for number, buffer in enumerate(plan.outputs):
            add(f"output{number}", [f"output {number}"], [buffer])
        return "\n".join([*lines, "}"])


def _lines(launch: Launch) -> list[str]:
    return list(
        dict.fromkeys(source.quoted() for part in launch.parts for source in part.nest.sources)
    )


def _quoted(lines: Sequence[str]) -> str:
    """Users' source text must stay text, whatever is in it."""
    escaped = (
        line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "".join(f"{line}\\l" for line in escaped) + '"'


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """How `jit(f)` would run on these arguments. It computes nothing and writes no state.

    Print the report for the graph, the kernels, their source lines and their code.

    >>> pb.explain(lambda x: pb.sum(pb.exp(x) * x), pb.ones(100)).kernels
    ['exp+multiply+sum[100]']
    """
    flat = Flat((args, kwargs), is_array)
    nodes, sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)
    trace = Trace(
        "explain", lambda given: f(*given[0], **given[1]), [flat.structure], nodes, sources
    )
    return Report(compiled(trace.program, state_pairs(trace), True, options.threads))
