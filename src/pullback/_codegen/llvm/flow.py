"""Loops, branches and variables as LLVM's basic blocks and phis.

They are written in the form that code generation wants, so that no pass has to run before it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback._codegen.language import Block, Value

# LLVM takes the deepest loop for the hottest, and would give an epilogue a tile's registers.
_HOT = ', !prof !{!"branch_weights", i32 100000, i32 1}'
_COLD = ', !prof !{!"branch_weights", i32 1, i32 100000}'


class _Edge(NamedTuple):
    """A way out of a basic block, with what each variable holds there."""

    label: str
    held: dict[Value, str]


def _is_tight(block: Block) -> bool:
    """Whether a loop multiplies a tile, where each further instruction takes a product's turn."""
    products = sum(x.op == "math" and x.detail == "fmuladd" for x in block.instructions)
    totals = sum(x.op == "set" for x in block.instructions)  # if the products are not fused
    return (products >= 8 or totals >= 12) and all(x.op != "loop" for x in block.instructions)


def _list_assigned(block: Block) -> Iterator[Value]:
    for value in block.instructions:
        if value.op == "set":
            yield value.args[0]
        elif value.op in ("loop", "when", "seldom", "forever", "either"):
            for inner in value.detail[: 1 + (value.op == "either")]:
                yield from _list_assigned(inner)


class Flow:
    """A subclass writes all other instructions."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.globals: dict[str, None] = {}
        self.lines: list[str] = []
        self.count = 0
        self.label, self.held = "entry", dict[Value, str]()
        self.exits: list[tuple[str, list[_Edge]]] = []

    def block(self, block: Block) -> None:
        raise NotImplementedError

    def name(self, value: Value) -> str:
        raise NotImplementedError

    def type_of(self, value: Value) -> str:
        raise NotImplementedError

    def typed(self, value: Value) -> str:
        return f"{self.type_of(value)} {self.name(value)}"

    def fresh(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"{(name := self.fresh())} = {instruction}")
        return name

    def _jump(self, instruction: str, label: str) -> _Edge:
        """End this basic block, and start the one called `label`."""
        edge, self.label = _Edge(self.label, dict(self.held)), label
        self.lines.append(f"{instruction}\n{label}:")
        return edge

    def _phi(self, slot: Value, edges: Sequence[_Edge]) -> str:
        ways = ", ".join(f"[{edge.held[slot]}, %{edge.label}]" for edge in edges)
        return f"phi {self.type_of(slot)} {ways}"

    def _join(self, before: _Edge, edges: Sequence[_Edge]) -> None:
        """The variables that were there `before` go on, with their values along these edges."""
        self.held = {}
        for slot, old in before.held.items():
            names = {edge.held[slot] for edge in edges} or {old}
            self.held[slot] = self.emit(self._phi(slot, edges)) if len(names) > 1 else names.pop()

    def _write_body(self, block: Block, entry: _Edge, *counter: Value) -> Iterator[list[_Edge]]:
        """Write `block`, at whose start the variables that it sets are phis. The caller then
        writes the jump back, and adds that edge.
        """
        slots = [slot for slot in dict.fromkeys(_list_assigned(block)) if slot in self.held]
        phis = {slot: self.fresh() for slot in (*counter, *slots)}
        self.held |= phis
        self.names |= {slot: phis[slot] for slot in counter}
        start = len(self.lines)
        self.block(block)
        yield (edges := [entry])
        self.lines[start:start] = (f"{name} = {self._phi(x, edges)}" for x, name in phis.items())

    def _variable(self, value: Value) -> None:
        self.held[value] = "undef"

    def _get(self, value: Value, slot: Value) -> str:
        return self.held[slot]

    def _set(self, value: Value, slot: Value, x: Value) -> None:
        self.held[slot] = self.name(x)

    def _loop(self, value: Value, start: Value, stop: Value, step: Value) -> None:
        block, counter = value.detail
        label, tight = self.fresh("loop"), _is_tight(block)
        targets = f"label %{label}, label %{label}.end{_HOT * tight}"
        enters = self.emit(f"icmp slt {self.typed(start)}, {self.name(stop)}")
        before = self._jump(f"br i1 {enters}, {targets}", label)
        entry = before._replace(held={**before.held, counter: self.name(start)})
        for edges in self._write_body(block, entry, counter):
            following = self.emit(f"add nsw {self.typed(counter)}, {self.name(step)}")
            if not tight:
                # This hides the counter from LLVM's strength reduction, a third of its time.
                self.globals["declare i64 @llvm.expect.i64(i64, i64)"] = None
                following = self.emit(f"call i64 @llvm.expect.i64(i64 {following}, i64 0)")
            self.held[counter] = following
            more = self.emit(f"icmp slt i64 {following}, {self.name(stop)}")
            edges.append(last := self._jump(f"br i1 {more}, {targets}", f"{label}.end"))
        self._join(before, [before, last])

    def _either(self, value: Value, condition: Value) -> None:
        label, (yes, no) = self.fresh("either"), value.detail
        before = self._jump(f"br {self.typed(condition)}, label %{label}, label %{label}.no", label)
        self.block(yes)
        first = self._jump(f"br label %{label}.end", f"{label}.no")
        self.held = dict(before.held)
        self.block(no)
        self._join(before, [first, self._jump(f"br label %{label}.end", f"{label}.end")])

    def _seldom(self, value: Value, condition: Value) -> None:
        self._when(value, condition, _COLD)

    def _when(self, value: Value, condition: Value, weights: str = "") -> None:
        label = self.fresh("when")
        before = self._jump(
            f"br {self.typed(condition)}, label %{label}, label %{label}.end{weights}", label
        )
        self.block(value.detail[0])
        self._join(before, [before, self._jump(f"br label %{label}.end", f"{label}.end")])

    def _forever(self, value: Value) -> None:
        self.exits.append((label := self.fresh("forever"), []))
        before = self._jump(f"br label %{label}", label)
        for edges in self._write_body(value.detail[0], before):
            edges.append(self._jump(f"br label %{label}", f"{label}.end"))
        self._join(before, self.exits.pop()[1])

    def _leave(self, value: Value, condition: Value) -> None:
        (loop, edges), label = self.exits[-1], self.fresh("stay")
        targets = f"label %{loop}.end, label %{label}"
        edges.append(self._jump(f"br {self.typed(condition)}, {targets}", label))

    def _give(self, value: Value, *result: Value) -> None:
        self._jump(f"ret {self.typed(result[0]) if result else 'void'}", self.fresh("gone"))
