"""The one boundary between Python and programs, which every transformation goes through.

It runs a function, notes which older tensors it read and wrote and which attributes of older
modules it set, and makes a pure program of that. The transformation runs the program in its
own way, and the boundary writes the results back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._ir.data_sizes import find_needed
from pullback._ir.node import CONSTANT, DATA, Node, Type, placeholder, walk
from pullback._ir.program import Program, memoize_on_program
from pullback._ir.sizes import serial
from pullback._ir.source import here
from pullback._primitives.elementary import power
from pullback._primitives.squares import is_root_or_square
from pullback._support.devices import GPUS, common
from pullback._support.options import options
from pullback._tensor.conversion import node_of
from pullback._tensor.failures import raise_errors_of
from pullback._tensor.parts import note_read, note_stray_write
from pullback._tensor.scope import (
    Scope,
    assign,
    identity,
    pin_to_device,
    read,
    strip_leaves,
    tracing,
)
from pullback._tensor.stateful import Stateful, attributes
from pullback._tensor.symint import Real, SymInt
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import FlatTree, TreeDef, count_leaves, is_array, rebuild
from pullback._tracing.owners import find_routes, lend_owner, set_owners
from pullback._tracing.traced_tape import TracedTape

_MISSING = object()
Slot = tuple[Stateful, str]
Ties = tuple[int, ...]  # for each leaf, the first that is the same object; empty if all differ


class Setting(NamedTuple):
    """An attribute that the function set. A module among the arguments is given by number."""

    module: Stateful | int
    name: str
    structure: TreeDef | None  # None if it was deleted


class Trace:
    """One run of `f(*arguments)`, where the arguments have the given structures.

    The program takes the `inputs`, and then the `captured` tensors. It gives `count` results,
    then the new value of each `written` tensor, and then the leaves of the `settings`.

    `sources` are the handles that the inputs stand for, or None where they stand for none.
    If `concrete`, Python can see values, and the inputs marked `varied` have derivatives.
    The `assumed` tensors are captured with the given types, even if they can no longer be read.
    With `takes_tape`, an outermost trace may use the tape. Then `tape` says what a call does to it,
    and adds inputs after the `inputs`, and outputs at the end; see `traced_tape.py`.
    With `lifts_numbers`, Python's numbers are captured as tensors are.
    """

    def __init__(
        self,
        name: str,
        f: Callable[..., Any],
        structures: Sequence[TreeDef],
        inputs: Sequence[Node],
        sources: Sequence[Tensor | None],
        concrete: bool = False,
        varied: Sequence[bool] | None = None,
        is_result: Callable[[Any], bool] = is_array,
        assumed: Sequence[tuple[Tensor, Type]] = (),
        ties: Ties = (),
        takes_tape: bool = False,
        lifts_numbers: bool = False,
    ) -> None:
        self.source, self._since, sources = here(), serial(), list(sources)

        def add_input(source: Tensor, like: Node) -> Tensor:
            firsts.append(scope.fresh_for(source, like))
            sources.append(source)
            handles.append(handle := _stand_in(scope, firsts[-1], source))
            handle._scope = scope
            return handle

        with Scope(name, concrete) as scope:
            scope.can_inline = takes_tape
            scope.tape = tape = (
                TracedTape(scope, add_input) if takes_tape and not scope.parent else None
            )
            try:
                for handle, type_ in assumed:
                    scope.capture(handle, placeholder(*type_))
                firsts = list(
                    map(scope.fresh_for, sources, inputs, varied or [False] * len(inputs))
                )
                handles = [_stand_in(scope, *pair) for pair in zip(firsts, sources, strict=True)]
                copies: list[Stateful] = []
                given = list(map(handles.__getitem__, ties or range(len(handles))))
                arguments = _rebuild_each(structures, given, copies)
                scope.young.clear()
                filled = _snapshot_containers(copies)
                result = FlatTree(f(*arguments), _or_size(is_result))
                outputs = list(map(node_of, result.leaves))
                settings = self._note_settings(scope, copies, filled)
                settings += tape.collect_grads(result.leaves) if tape else []
                _refuse_strays(handles)
            finally:
                # Leave the scope here, with no call: Ctrl-C can strike at any call, even
                # `__exit__`.
                tracing.scope, tracing.no_grad = scope.parent, scope.outer_no_grad
                used = list(scope.used.values())
                _restore(used)
                if tape:
                    tape.restore()
        self.structure, self.count = result.structure, len(outputs)
        self.routes = find_routes(result.leaves, handles)
        self.varying = _find_varying(firsts, scope.varying)
        copied = set(map(id, copies))
        self.used = [pair for pair in used if id(pair[0]) not in copied]
        self._lifts_numbers = lifts_numbers
        devices = self._close(scope, tape, firsts, handles, sources, outputs, settings)
        self.device = common(devices, name)
        self.tape = tape.finish(sources, self.seen) if tape and tape.is_used else None
        scope.forget()

    def _note_settings(
        self, scope: Scope, copies: list[Stateful], filled: dict[tuple[int, str], list[Any]]
    ) -> list[Node]:
        number = {id(module): index for index, module in enumerate(copies)}
        self.settings: list[Setting] = []
        leaves = []
        for module, before in list(scope.used.values()):
            after = attributes(module)
            for name in before | after:
                changed = after.get(name, _MISSING) is not before.get(name, _MISSING)
                if not changed and (items := filled.get((id(module), name))) is not None:
                    changed = list(map(id, items)) != list(map(id, list_contents(after[name])))
                if changed:
                    value = FlatTree(after[name], is_output) if name in after else None
                    structure = value.structure if value else None
                    self.settings.append(Setting(number.get(id(module), module), name, structure))
                    leaves += value.leaves if value else []
        return list(map(node_of, leaves))

    def _close(
        self,
        scope: Scope,
        tape: TracedTape | None,
        firsts: list[Node],
        handles: list[Tensor],
        sources: Sequence[Tensor | None],
        outputs: list[Node],
        settings: list[Node],
    ) -> set[str | None]:
        """Make the program. Gives the devices that it touches."""
        passed = {identity(source) for source in sources if source is not None}
        inputs, self.captured = list(firsts), list[Tensor]()
        cells = list(scope.cells.values())
        self.seen = [cell.handle for cell in cells]  # even where an argument stood in for one
        # A write counts even if it changes nothing, since with other aliases it might.
        writes = {
            i: node
            for i, handle in enumerate(handles)
            if (node := strip_leaves(handle._node)) is not firsts[i]
            or identity(handle) in scope.latest
        }
        # A write to an argument also shows in the cell of its source, and is only made once.
        unpassed = scope.latest.keys() - passed
        rebound = [cell for cell in cells if identity(cell.handle) in unpassed]
        boundary = {*firsts, *(cell.first for cell in cells)}
        written = [*writes.values(), *(strip_leaves(cell._node) for cell in rebound)]
        results = [*outputs, *written, *settings]
        results = tape.seal(results) if tape else results
        order = find_needed(results, boundary.__contains__, self._since)
        self.written = list(writes)
        reached = {*order, *(cell.first for cell in rebound)}
        for cell in cells:
            if cell.first in reached:
                if identity(cell.handle) in unpassed:
                    self.written.append(len(inputs))
                inputs.append(cell.first)
                self.captured.append(cell.handle)
        self.closure = list(self.captured)  # the rest of `captured` is data made by the function
        is_eager = scope.abstract() is None
        exponents = {x.inputs[1] for x in order if x.op is power and is_root_or_square(x)}
        for node in order:
            # Programs hold no data. One that is traced at every call leaves out numbers too,
            # so that it stays the same program when they change.
            is_number = node.op is CONSTANT and node.value is not None and node not in exponents
            # Zeros stay in a trace that is kept, since sparse updates rest on them.
            is_lifted = is_number and (is_eager or (self._lifts_numbers and node.value.any()))
            if node.op is DATA or is_lifted:
                inputs.append(node)
                self.captured.append(make_timeless(node))
        self.program = Program.of(inputs, results, order)
        return {node.device for node in order}

    def read_captured(self) -> list[Node]:
        return list(map(read, self.captured))

    def result(self, nodes: Sequence[Node], sources: Sequence[Any] = ()) -> Any:
        results = nodes[: self.count]
        if self.device in GPUS:  # perhaps only because the function made a tensor there
            results = [x if x.device else pin_to_device(x, self.device) for x in results]
        return rebuild(self.structure, set_owners(list(map(wrap, results)), self.routes, sources))

    def write_back(
        self,
        outputs: Sequence[Node],
        sources: Sequence[Tensor | None],
        modules: Sequence[Stateful] = (),
    ) -> None:
        """Make the function's writes, given all the outputs of the program."""
        handles = [*sources, *self.captured]
        if tracing.scope is None:
            raise_errors_of(outputs[self.count :])  # before the first write, so that none is made
        for at, index in enumerate(self.written, self.count):
            if (handle := handles[index]) is not None:
                assign(handle, outputs[at])
                self.note_write(handle, at)
        self.set_attributes(outputs[self.count + len(self.written) :], modules)

    def note_write(self, handle: Tensor, at: int) -> None:
        """`handle` has been given an output. If it is a part, the write may be stray."""
        if handle._link and not is_read(self.program, at):
            note_stray_write(handle, handle._link)

    def set_attributes(self, nodes: Sequence[Node], modules: Sequence[Stateful]) -> None:
        leaves = map(wrap, nodes)
        for module, name, structure in self.settings:
            owner = modules[module] if isinstance(module, int) else module
            if structure is None:
                delattr(owner, name)
            else:
                setattr(owner, name, rebuild(structure, leaves))

    def plain_settings(self) -> dict[tuple[int, str], Setting]:
        """The settings of closed-over modules, once none of them holds a tensor."""
        return {(id(s.module), s.name): s for s in self.settings if not isinstance(s.module, int)}

    def set_plain_attributes(self) -> None:
        self.settings = list(self.plain_settings().values())
        self.set_attributes((), ())

    def slots(self) -> list[Slot]:
        """The attributes of closed-over modules that the function gave new tensors."""
        return [
            (module, name)
            for module, name, structure in self.settings
            if not isinstance(module, int) and structure and count_leaves(structure)
        ]


@memoize_on_program
def is_read(program: Program, at: int) -> bool:
    """Whether the program makes any other use of one of its outputs."""
    value = program.outputs[at]
    return program.outputs.count(value) > 1 or any(value in x.inputs for x in program.steps)


def _refuse_strays(arguments: list[Tensor]) -> None:
    """Raise for a stray write to a part, which the caller would miss on reading the whole."""
    for x in arguments:
        if x._strays and x._strays.in_parts:
            note_read(x)


def find_ties(leaves: Sequence[Any]) -> Ties:
    if len(set(map(id, leaves))) == len(leaves):
        return ()
    first: dict[int, int] = {}
    return tuple([first.setdefault(id(leaf), at) for at, leaf in enumerate(leaves)])


def _or_size(is_data: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """A symbolic size leaves a trace as a tensor, unless it has been acting as an int."""

    def test(value: Any) -> bool:
        if type(value) is SymInt and value.pretends:
            return is_data(int(value))
        return type(value) in (SymInt, Real) or is_data(value)

    return test


is_output = _or_size(is_array)


def _snapshot_containers(copies: list[Stateful]) -> dict[tuple[int, str], list[Any]]:
    """The contents of the containers in copied modules, to detect a change to one."""
    return {
        (id(module), name): list_contents(value)
        for module in copies
        for name, value in attributes(module).items()
        if isinstance(value, list | dict)
    }


def list_contents(container: Any) -> list[Any]:
    items = [*container, *container.values()] if isinstance(container, dict) else list(container)
    inner = (list_contents(item) for item in items if type(item) in (list, tuple, dict))
    return items + [item for more in inner for item in more]


def _rebuild_each(
    structures: Sequence[TreeDef], handles: list[Tensor], copies: list[Stateful]
) -> list[Any]:
    leaves, trees = iter(handles), []
    for structure in structures:
        made: list[Stateful] = []
        trees.append(rebuild(structure, leaves, made))
        copies += made
    return trees


def _find_varying(inputs: list[Node], declared: list[tuple[Node, int]]) -> set[tuple[int, int]]:
    """Each size that is declared to change, with each input that its value is made from."""
    places = {node: at for at, node in enumerate(inputs)} if declared else {}
    return {(places[x], size) for node, size in declared for x in walk([node]) if x in places}


def _stand_in(scope: Scope, node: Node, source: Tensor | None) -> Tensor:
    if source is None:
        return wrap(node)
    scope.stand_in(handle := _like(source, node), source)
    lend_owner(handle, source)
    return handle


def _like(model: Tensor, node: Node) -> Tensor:
    handle = wrap(node, type(model))
    handle._frozen = model._frozen
    return handle


def apart(source: Tensor | None) -> Tensor | None:
    """A source for an input of the same kind as `source` that does not alias it."""
    return None if source is None else _like(source, read(source))


def make_timeless(node: Node) -> Tensor:
    """A handle on data that is valid in any scope."""
    handle = wrap(node)
    handle._scope, handle._timeless = None, True
    return handle


def _restore(used: list[tuple[Stateful, dict[str, Any]]]) -> None:
    """Undo what the function did to modules: until the program has run, it has not happened."""
    for module, before in used:
        now = attributes(module)
        for name in before | now:
            _put_back(module, name, before.get(name, _MISSING))


def _put_back(module: Stateful, name: str, old: Any) -> None:
    fields = attributes(module)
    if fields.get(name, _MISSING) is not old:
        if old is _MISSING:
            del fields[name]
        else:
            fields[name] = old
        options.touch()


def sources_of(leaves: Sequence[Any]) -> list[Tensor | None]:
    return [leaf if isinstance(leaf, Tensor) else None for leaf in leaves]


def trace_closure(
    name: str,
    f: Callable[[], Any],
    concrete: bool = False,
    is_result: Callable[[Any], bool] = is_array,
) -> Trace:
    """Trace a function that takes nothing and closes over all that it needs."""
    return Trace(name, f, (), (), (), concrete, None, is_result)


def get_slots(slots: Sequence[Slot]) -> list[Any]:
    return [attributes(module).get(name) for module, name in slots]


def set_slots(slots: Sequence[Slot], values: Sequence[Any]) -> None:
    for (module, name), value in zip(slots, values, strict=True):
        setattr(module, name, value)


def with_slots(
    slots: Sequence[Slot], values: Sequence[Any], f: Callable[[], Any]
) -> tuple[Any, list[Any]]:
    """The result of `f` while `slots` hold `values`, and what it leaves in them.

    A program that runs more than once has to find an attribute's new tensor at its next run.
    So such attributes are made explicit inputs and outputs, and the function is traced again.
    """
    before = [attributes(module).get(name, _MISSING) for module, name in slots]
    for (module, name), value, old in zip(slots, values, before, strict=True):
        if old is not _MISSING:
            setattr(module, name, value)
    try:
        return f(), get_slots(slots)
    finally:
        for (module, name), old in zip(slots, before, strict=True):
            _put_back(module, name, old)
