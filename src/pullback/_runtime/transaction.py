"""Calls that overwrite their inputs, and how one that fails is rolled back.

The compiler puts such writes after the last step that can fail. Where it cannot, because that step
reads the new value, the back end names the inputs at risk, and they are saved first: whole, or only
the elements that will be overwritten.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from pullback._control.loop import WHILE
from pullback._ir.node import Node, placeholder, walk
from pullback._ir.program import Program, memoize_on_program
from pullback._primitives.higher_order import inline_calls, origins, types_of, uses
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.views import slice_, update
from pullback._support import memory
from pullback._support.dtypes import Array

# Pairs of an input and an output that is to be written over it. The caller must own the input.
Reuse: TypeAlias = tuple[tuple[int, int], ...]
# Gives what runs a program on the transaction's device and sizes.
Backend: TypeAlias = Callable[[Program], Callable[[list[Array]], list[Array]]]

MAX_COPIED_BYTES = 256 << 10  # copying this much takes as long as saving the elements of one write
# A `while_loop` may never end, so finishing it is no sure way back to a whole value.
MAX_COPIED_BYTES_FOR_WHILE = 8 << 20


class Progress(Protocol):
    """How far a run got, as its back end knows."""

    def has_written(self, index: int) -> bool: ...

    def can_resume(self, error: BaseException) -> bool: ...

    def resume(self) -> list[Array]: ...


class Transaction(list[Any]):
    """The input arrays of one call. A back end calls `begin` before it overwrites any."""

    results: list[Array] | None = None  # set as soon as the run is complete
    progress: Progress | None = None
    _journal: "_Journal | None" = None
    _copies: Sequence[tuple[int, Array]] = ()

    def __init__(self, arrays: list[Array], protection: "Protection") -> None:
        self += arrays
        self.protection = protection

    def begin(self, at_risk: Collection[int], can_resume: bool) -> None:
        """Save the inputs `at_risk`: those that are overwritten before a step that may fail.

        If the run `can_resume` after Ctrl-C, a large input that a loop updates is not saved.
        """
        if at_risk:
            copied, journal = self.protection.choose(tuple(at_risk), can_resume, self)
            self._copies = [(index, memory.copy(self[index])) for index in copied]
            if journal:
                self._entries, self._journal = journal.record(self), journal

    def unsaved(self) -> list[int]:
        """The inputs that the run has written to, and whose old values are gone."""
        saved = {*dict(self._copies), *(self._journal.inputs if self._journal else ())}
        donated = (index for index, _ in self.protection.reuse if index not in saved)
        return list(filter(self.progress.has_written, donated)) if self.progress else []

    def roll_back(self) -> dict[int, Array]:
        """The old value of each input that was saved."""
        restored = self._journal.undo(self, self._entries) if self._journal else {}
        return restored | dict(self._copies)


class Protection:
    """Decides, once for all calls at some sizes, how each input at risk is saved."""

    def __init__(self, program: Program, reuse: Reuse, backend: Backend) -> None:
        self.reuse, self._program, self._backend = reuse, program, backend
        self._choices: dict[Any, tuple[list[int], _Journal | None]] = {}

    def choose(
        self, at_risk: tuple[int, ...], can_resume: bool, arrays: Sequence[Array]
    ) -> "tuple[list[int], _Journal | None]":
        """The inputs to copy, and a journal for those that only get a few small writes."""
        if (choice := self._choices.get((at_risk, can_resume))) is None:
            copied, recorded = [], []
            for index, at in (pair for pair in self.reuse if pair[0] in at_risk):
                size = arrays[index].nbytes
                writes = size > MAX_COPIED_BYTES and _count_writes(self._program, index, at)
                if writes and writes * MAX_COPIED_BYTES < size:
                    recorded.append((index, at))
                elif not (can_resume and self._is_left_to_loop(index, at, size)):
                    copied.append(index)
            programs = recorded and _journal_programs(self._program, tuple(recorded))
            journal = _Journal(programs, dict(recorded), self._backend) if programs else None
            choice = self._choices[at_risk, can_resume] = copied, journal
        return choice

    def _is_left_to_loop(self, index: int, at: int, size: int) -> bool:
        """Whether a loop makes small writes to a large input, so that a copy might cost more."""
        program = self._program
        limit = MAX_COPIED_BYTES_FOR_WHILE if uses(program, WHILE) else MAX_COPIED_BYTES
        if size <= limit or origins(program)[at] != index:
            return False
        return any(not node.op.overwrites for node in _chain(*_graph(program), index, at))


class _JournalPrograms(NamedTuple):
    record: Program  # gives the indices and the old elements of each write
    reads: list[int]  # the inputs that it takes
    undo: Program  # from the written inputs and those entries, to the old inputs


class _Journal:
    def __init__(self, programs: _JournalPrograms, inputs: Iterable[int], backend: Backend) -> None:
        self.inputs, self._programs, self._backend = list(inputs), programs, backend
        self._record = backend(programs.record)

    def record(self, arrays: Sequence[Array]) -> list[Array]:
        entries = self._record([arrays[index] for index in self._programs.reads])
        return [x if getattr(x, "base", None) is None else memory.copy(x) for x in entries]

    def undo(self, arrays: Sequence[Array], entries: list[Array]) -> dict[int, Array]:
        old = self._backend(self._programs.undo)([*(arrays[i] for i in self.inputs), *entries])
        return dict(zip(self.inputs, old, strict=True))


@memoize_on_program
def _graph(program: Program) -> tuple[list[Node], list[Node]]:
    """Its inputs and outputs, as nodes."""
    inputs = [placeholder(*type_) for type_ in program.inputs]
    return inputs, inline_calls(program).apply(*inputs)


def _chain(inputs: list[Node], outputs: list[Node], index: int, at: int) -> list[Node]:
    """The writes that lead from an input to an output, last first. A loop or branch ends it."""
    chain, node = [], outputs[at]
    while node is not inputs[index]:
        chain.append(node)
        if not node.op.overwrites:
            break
        node = node.inputs[0]
    return chain


def _count_writes(program: Program, index: int, at: int) -> int:
    """How many writes a journal would hold for an input, or 0 if it can have none.

    Indices that come from a loop, a library or a user's callback are not computed twice.
    """
    chain = _chain(*_graph(program), index, at)
    indices = walk(x for node in chain for x in node.inputs[2:])
    plain = all(x.op.overwrites for x in chain) and all(x.dtype is not None for x in indices)
    return len(chain) if plain else 0


@memoize_on_program
def _journal_programs(program: Program, reuse: Reuse) -> _JournalPrograms:
    """Entries hold elements of the original input, so undoing a write that never ran is safe."""
    inputs, outputs = _graph(program)
    written = [placeholder(*inputs[index].type) for index, _ in reuse]
    entries, given, restored = list[Node](), list[Node](), list[Node]()
    for (index, at), old in zip(reuse, written, strict=True):
        for write in _chain(inputs, outputs, index, at):
            indices, place = write.inputs[2:], write.params[0]
            read = (
                gather(inputs[index], indices, place) if indices else slice_(inputs[index], place)
            )
            entries += read, *indices
            elements, *where = [placeholder(*type_) for type_ in types_of([read, *indices])]
            given += elements, *where
            old = scatter(old, elements, where, place) if where else update(old, elements, place)
        restored.append(old)
    used = set(walk(entries))
    reads = [index for index, node in enumerate(inputs) if node in used]
    record = Program.of([inputs[index] for index in reads], entries)
    return _JournalPrograms(record, reads, Program.of([*written, *given], restored))
