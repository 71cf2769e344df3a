"""The kernel language as text in a language with braces. A dialect spells the details."""

from collections.abc import Iterator
from typing import Any

from pullback._codegen.language import Block, Kernel, Value

_NAMES = "add sub mul div rem and or xor shl shr lt le eq ne"
_SYMBOLS = "+ - * / % & | ^ << >> < <= == !="
SIGNS = dict(zip(_NAMES.split(), _SYMBOLS.split(), strict=True))  # of the binary operators


def instructions(block: Block) -> Iterator[Value]:
    for value in block.instructions:
        yield value
        if value.op in ("loop", "when", "forever"):
            yield from instructions(value.detail[0])


class Text:
    """For each op, a method `_op` gives the expression of its result, or writes its statement."""

    endless: str  # how a loop with no test starts

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.names = kernel, dict[Value, str]()
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.depth, self.count = 1, 0

    def constant(self, value: Value) -> str:
        raise NotImplementedError

    def binary(self, value: Value, a: Value, b: Value) -> str:
        raise NotImplementedError

    def declaration(self, name: str, value: Value, changes: bool) -> str:
        """All of it up to the equals sign."""
        raise NotImplementedError

    def fresh(self, prefix: str = "v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = self.constant(value)
        return self.names[value]

    def say(self, statement: str) -> None:
        self.lines.append("  " * self.depth + statement)

    def block(self, block: Block) -> None:
        for value in block.instructions:
            assert value.lanes == 1
            write: Any = self.binary if value.op in SIGNS else getattr(self, f"_{value.op}")
            if (expression := write(value, *value.args)) is not None:
                self.names[value] = name = self.fresh()
                self.say(f"{self.declaration(name, value, False)} = {expression};")

    def nested(self, head: str, block: Block, *last: str) -> None:
        self.say(f"{head} {{")
        self.depth += 1
        self.block(block)
        for statement in last:
            self.say(statement)
        self.depth -= 1
        self.say("}")

    def _variable(self, value: Value) -> None:
        self.names[value] = name = self.fresh()
        self.prologue.append(f"  {self.declaration(name, value, True)};")

    def _get(self, value: Value, slot: Value) -> str:
        return self.name(slot)

    def _set(self, value: Value, slot: Value, x: Value) -> None:
        self.say(f"{self.name(slot)} = {self.name(x)};")

    def _loop(self, value: Value, start: Value, stop: Value, step: Value) -> None:
        block, counter = value.detail
        self._variable(counter)
        i, first, last, stride = map(self.name, (counter, start, stop, step))
        self.nested(f"for ({i} = {first}; {i} < {last}; {i} += {stride})", block)

    def _when(self, value: Value, condition: Value) -> None:
        self.nested(f"if ({self.name(condition)})", value.detail[0])

    def _forever(self, value: Value) -> None:
        self.nested(self.endless, value.detail[0])

    def _leave(self, value: Value, condition: Value) -> None:
        """No kernel leaves a `forever` from within a counted loop."""
        self.say(f"if ({self.name(condition)}) {{ break; }}")
