"""`pb.explain`: what the compiler makes of a function."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from pullback._ir.loop_ops import LOAD, STORE
from pullback._ir.origins import showing_formulas
from pullback._ir.program import Program
from pullback._loops.ir import Buffer, Nest
from pullback._loops.plan import Plan
from pullback._loops.printer import Printer, summarize
from pullback._loops.routines import Routine
from pullback._loops.schedule import Schedule
from pullback._loops.stages import Control, leaves
from pullback._runtime.cpu.emitting import source_of
from pullback._runtime.cpu.host import host
from pullback._runtime.cpu.planning import CpuPlan, describe
from pullback._runtime.execute import gpu
from pullback._runtime.gpu.device import LibraryCall
from pullback._runtime.gpu.steps import steps_of
from pullback._runtime.stages import is_staged
from pullback._runtime.transaction import Reuse
from pullback._support.devices import CPU, common
from pullback._support.options import options
from pullback._tensor.conversion import node_of
from pullback._tensor.trees import FlatTree, is_array_like
from pullback._tracing.boundary import Trace, sources_of
from pullback._tracing.entry import state_pairs


def _outline(steps: Sequence[Any], format_step: Callable[[Any], Iterator[str]]) -> Iterator[str]:
    for step in steps:
        if not isinstance(step, Control):
            yield from format_step(step)
            continue
        loop = "loop" if step.count is None else f"loop of {step.count} steps"
        for title, block in zip(
            [loop] if step.is_loop else ["if", "else"], step.blocks, strict=True
        ):
            yield f"{title}:"
            yield from (f"  {line}" for line in _outline(block, format_step))


class _KernelReport(NamedTuple):
    title: str
    remark: str  # on how it runs
    nests: list[Nest]
    schedules: list[Schedule]
    code: Callable[[], Iterator[tuple[Nest, str]]]
    routine: Routine | None = None

    def format_loops(self, printer: Printer) -> Iterator[str]:
        def format_part(nest: Nest, schedule: Schedule) -> Iterator[str]:
            yield from printer.format_nest(nest)
            yield f"schedule: {printer.format_schedule(schedule)}"

        if routine := self.routine:
            yield from _outline(routine.stages, lambda x: format_part(*routine.part_of[x][:2]))
        else:
            yield from chain(*map(format_part, self.nests, self.schedules))

    def lines(self) -> list[str]:
        return list(dict.fromkeys(source.quote() for nest in self.nests for source in nest.sources))


class Report:
    """The graph of a function and the kernels that it fused into. `str` adds their code.

    `graph` is the simplified graph as text, `kernels` has one line for each kernel, and `loops` has
    each kernel's loop IR and schedule.
    """

    def __init__(
        self,
        plan: Plan,
        steps: Sequence[Any],
        kernels: dict[int, _KernelReport],
        workspace: int,
        comment: str,
    ) -> None:
        """`kernels` go by the ids of the steps."""
        self._plan, self._steps, self._workspace, self._comment = plan, steps, workspace, comment
        self._numbered = {key: (at, kernel) for at, (key, kernel) in enumerate(kernels.items())}
        self.graph = str(plan.program)
        self.kernels = [kernel.title for kernel in kernels.values()]
        names = {buffer: f"out{number}" for number, buffer in enumerate(plan.outputs)}
        printer = Printer(names | {buffer: f"in{at}" for at, buffer in enumerate(plan.inputs)})
        with showing_formulas():
            self.loops = ["\n".join(kernel.format_loops(printer)) for kernel in kernels.values()]

    def _format_kernel(self, step: Any) -> Iterator[str]:
        number, kernel = self._numbered[id(step)]
        yield f"kernel {number}: {kernel.title}{kernel.remark}"
        yield from (f"    {line}" for line in kernel.lines())
        yield from (f"  {line}" for line in self.loops[number].splitlines())

    def __repr__(self) -> str:
        workspace = f"workspace: {self._workspace:,} bytes"
        return "\n".join([self.graph, "", *_outline(self._steps, self._format_kernel), workspace])

    def __str__(self) -> str:
        listings = [repr(self)]
        for number, kernel in self._numbered.values():
            for nest, code in kernel.code():
                listings.append(f"{self._comment} kernel {number}: {summarize(nest)}\n{code}")
        return "\n\n".join(listings)

    def dot(self) -> str:
        """The kernels and the data that flows between them, in Graphviz's language."""
        plan, lines = self._plan, ["digraph {", "node [shape=box]"]
        makers: dict[Buffer, str] = {}

        def add(name: str, label: Sequence[str], reads: Sequence[Buffer]) -> None:
            lines.append(f"{name} [label={_quote(label)}]")
            edges = {makers[buffer]: buffer for buffer in reads if buffer in makers}
            lines.extend(
                f'{maker} -> {name} [label="{b.size} {b.dtype}"]' for maker, b in edges.items()
            )

        for number, buffer in enumerate(plan.inputs):
            add(makers.setdefault(buffer, f"input{number}"), [f"input {number}"], [])
        for number, kernel in self._numbered.values():
            loads, stores = (
                [a.buffer.home for nest in kernel.nests for a in nest.accesses(kind)]
                for kind in (LOAD, STORE)
            )
            add(f"kernel{number}", [kernel.title, *kernel.lines()], loads)
            makers.update(dict.fromkeys(stores, f"kernel{number}"))
        for number, buffer in enumerate(plan.outputs):
            add(f"output{number}", [f"output {number}"], [buffer])
        return "\n".join([*lines, "}"])


def _on_cpu(program: Program, reuse: Reuse) -> Report:
    planned = CpuPlan(program, reuse, True, host().machine._replace(threads=options.threads))

    def kernel(launch: Any) -> _KernelReport:
        nests, threads = [part.nest for part in launch.parts], planned.layout.threads[launch]
        remark = f" in {launch.blocks} blocks on {threads} threads" * (launch.blocks > 1)
        pairs = list(zip(nests, planned.calls[launch], strict=False))  # a routine has one call
        return _KernelReport(
            describe(launch),
            remark,
            nests,
            [part.schedule for part in launch.parts],
            lambda: ((x, source_of(call.kernel())) for x, call in pairs),
            launch if isinstance(launch, Routine) else None,
        )

    plan, kernels = planned.plan, {id(launch): kernel(launch) for launch in planned.calls}
    return Report(plan, plan.steps, kernels, planned.layout.workspace_bytes, ";")


def _on_gpu(program: Program, reuse: Reuse, name: str) -> Report:
    steps = steps_of(program, reuse, device := gpu(name))

    def kernel(step: Any) -> _KernelReport:
        nest = step.nest
        if isinstance(step, LibraryCall):
            return _KernelReport(summarize(nest), " by a library", [nest], [()], lambda: iter(()))
        remark = f" in {step.groups} groups on {name}"
        remark += f", {step.rounds} times" * (step.rounds != 1)
        return _KernelReport(
            summarize(nest),
            remark,
            [nest],
            [step.schedule],
            lambda: iter([(nest, device.source(step))]),
        )

    kernels = {id(step): kernel(step) for step in leaves(steps.steps)}
    workspace = sum(buffer.size * device.width(buffer.dtype) for buffer in steps.scratch)
    return Report(steps.plan, steps.steps, kernels, workspace, "//")


def _quote(lines: Sequence[str]) -> str:
    """Users' source text must stay text, whatever is in it."""
    escaped = (
        line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "".join(f"{line}\\l" for line in escaped) + '"'


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """How `jit(f)` would run on these arguments. It computes nothing and writes no state.

    Args:
        *args: The arguments of a call of `f`, as are the `kwargs`.

    Returns:
        A report. Print it for the graph, the kernels, and their source lines, loops, schedules and
        code. Its `graph` is the simplified graph as text, `kernels` has a line for each kernel,
        `loops` has their loop IR and schedules, and `dot()` draws them in Graphviz's language.

    Raises:
        ValueError: If a size depends on data. Use `profile` for such a function.

    >>> pb.explain(lambda x: pb.sum(pb.exp(x) * x), pb.ones(100)).kernels
    ['exp+multiply+sum[100]']
    """
    flat = FlatTree((args, kwargs), is_array_like)
    nodes, sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)

    def run(given: Any) -> Any:
        return f(*given[0], **given[1])

    trace = Trace("explain", run, [flat.structure], nodes, sources, takes_tape=True)
    device = common([trace.device, *(node.device for node in nodes)], "explain") or options.device
    if is_staged(trace.program, device is CPU):
        raise ValueError(
            "explain: a size depends on data, so the function runs in stages that are planned as "
            "it goes; pb.profile lists the kernels of a call"
        )
    if device is CPU:
        return _on_cpu(trace.program, state_pairs(trace))
    return _on_gpu(trace.program, state_pairs(trace), device)
