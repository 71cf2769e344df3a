"""Tracing a kernel's function into blocks of statements.

Its values are ordinary scalar tensors, so all the elementwise functions work on them. The body of
a loop or branch is a scope: it carries the tensors that it assigns to, and its own cannot leave.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pullback._array.indexing import to_store
from pullback._ir.loop_ops import LOAD, LOOP, STORE, Opcode
from pullback._ir.node import Node, describe, placeholder
from pullback._ir.sizes import Shape
from pullback._ir.source import here
from pullback._primitives.indexing import check_index
from pullback._support.dtypes import KIND, DType
from pullback._tensor.conversion import node_of
from pullback._tensor.parts import Lens, Write, link
from pullback._tensor.scope import Scope, assign, read, tracing
from pullback._tensor.symint import expose_sizes
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import is_numeric


class Statement(NamedTuple):
    kind: Opcode  # LOAD, STORE, LOOP or IF
    args: list[Node]
    result: Node | None  # what was loaded, or the counter
    target: Any  # the number of an array, or a block


class Capture(NamedTuple):
    """An older tensor that a block uses. Unless the block assigns to it, it has no `after`."""

    before: Node
    first: Node
    last: Node
    after: Node | None


class KernelScope(Scope):
    remedy = (
        "In a kernel, branch with pb.where or `with pb.kernel.when(...)`, combine conditions with "
        "& and |, and loop with pb.kernel.range."
    )

    def __init__(self, name: str) -> None:
        super().__init__(name, concrete=False)
        self.statements: list[Statement] = []
        self.captures: list[Capture] = []
        self.source = here()

    def check_is_innermost(self) -> None:
        if isinstance(inner := tracing.scope, KernelScope) and inner is not self:
            raise TypeError(
                f"kernel: the loop at {inner.source.quote()}\ndid not run to its end. It cannot "
                "be left with break or return, or zipped; skip steps with pb.kernel.when."
            )


def running(what: str) -> KernelScope:
    if not isinstance(block := tracing.scope, KernelScope):
        raise TypeError(
            f"{what} only works in a kernel, outside any transformation, at {here().quote()}"
        )
    return block


def scalar(what: str, value: Any, kinds: str = "biufc") -> Node:
    node = node_of(value)
    if node.shape or KIND[node.dtype] not in kinds:
        wanted = {"b": "a bool", "iu": "an integer"}.get(kinds, "a scalar")
        raise TypeError(
            f"kernel: {what} must be {wanted}, not {describe(*node.type)}, at {here().quote()}"
        )
    return node


def _variables(frame: FrameType) -> dict[str, Any]:
    """The frame's names, and the items and attributes of what they hold, as source code."""
    found = dict(frame.f_locals)
    for name, value in list(found.items()):
        if isinstance(value, list | dict):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            found |= {f"{name}[{key!r}]": item for key, item in pairs}
        elif not isinstance(value, Tensor | Elements):
            found |= {f"{name}.{key}": x for key, x in getattr(value, "__dict__", {}).items()}
    return found


class Nested(KernelScope):
    """The body of a loop or a branch, which the code in `frame` runs once."""

    def __init__(
        self, kind: Opcode, args: list[Node], result: Node | None, frame: FrameType
    ) -> None:
        self.outer = running(f"pb.kernel.{'range' if kind is LOOP else 'when'}")
        super().__init__(f"a kernel's {'loop' if kind is LOOP else 'branch'}")
        self.outer.statements.append(Statement(kind, args, result, self))
        self.frame, self.names = frame, _variables(frame)
        self.__enter__()

    def close(self, counter: Tensor | None = None) -> None:
        self.check_is_innermost()
        self.__exit__()
        for name, new in _variables(self.frame).items():
            if new is not counter and self._would_be_lost(self.names.get(name), new):
                raise TypeError(
                    f"kernel: {name} is given a new value in the block at {self.source.quote()}\n"
                    f"Python runs that only once. Start with a tensor, such as `{name} = "
                    f"pb.zeros((), dtype)`, and change it with `{name} += value` or "
                    f"`{name}[...] = value`; or else use another name in the block."
                )
        for cell in self.cells.values():
            before, after = read(cell.handle), None
            if cell._node is not cell.first:
                assign(cell.handle, after := placeholder(*before.type))
            self.captures.append(Capture(before, cell.first, cell._node, after))
        del self.frame, self.names

    def _would_be_lost(self, old: Any, new: Any) -> bool:
        """Whether rebinding a name could go wrong silently, where no escape would raise."""
        if old is new or not (is_numeric(old) or type(old) is Elements):
            return False
        if not isinstance(old, Tensor):
            return True
        is_alive = old._scope is None or old._scope.open
        return is_alive and (id(old) in self.cells or getattr(new, "_scope", None) is not self)


@lru_cache(maxsize=256)
def jumps_out(code: CodeType, file: str, line: int) -> bool:
    """Whether the `with` at this line holds a jump out of itself, as far as its source is known."""
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return False

    def jumps(node: ast.AST, kinds: Any) -> bool:
        kinds = ast.Return if isinstance(node, ast.For | ast.While) else kinds
        inner = () if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node)
        return isinstance(node, kinds) or any(jumps(child, kinds) for child in inner)

    at = line - first + 1
    blocks = (node for node in ast.walk(tree) if isinstance(node, ast.With))
    own = (node for node in blocks if node.lineno <= at < node.body[0].lineno or node.lineno == at)
    return any(jumps(node, ast.Return | ast.Break | ast.Continue) for node in own)


def _lift_element(index: Any, write: Write, array: Any, detached: bool) -> None:
    write(element := array[index], detached)
    array[index] = element


_ELEMENT = Lens(_lift_element, is_view=False)


class Elements:
    """An input or output, as a kernel sees it."""

    _link = None  # it is a part of nothing

    def __init__(
        self, root: KernelScope, number: int, shape: Shape, dtype: DType, output: bool
    ) -> None:
        self._root, self._number, self._shape, self._output = root, number, shape, output
        self.dtype, self.ndim = dtype, len(shape)

    @property
    def shape(self) -> Any:
        return expose_sizes(self._shape)

    def __getitem__(self, index: Any) -> Tensor:
        self._record(LOAD, index, [], result := placeholder((), self.dtype))
        return link(wrap(result), self, _ELEMENT, index)  # type: ignore[arg-type]

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self._output:
            raise TypeError(f"kernel: an input cannot be written, at {here().quote()}")
        node = to_store("kernel", value, placeholder((), self.dtype), truncates=True)
        self._record(STORE, index, [scalar("a stored value", node)], None)

    def _record(self, kind: Opcode, index: Any, value: list[Node], result: Node | None) -> None:
        root = block = running("indexing a kernel's array")
        while isinstance(root, Nested):
            root = root.outer
        if root is not self._root:
            raise TypeError(f"kernel: this array belongs to another call, at {here().quote()}")
        items = index if isinstance(index, tuple) else () if index is ... else (index,)
        if len(items) != self.ndim or any(x is ... or x is None or type(x) is slice for x in items):
            raise IndexError(
                f"kernel: an array of shape {self._shape} takes one integer for each axis, at "
                f"{here().quote()}"
            )
        pairs = zip(items, self._shape, strict=True)
        indices = [check_index(scalar("an index", x, "iu"), size, True) for x, size in pairs]
        block.statements.append(Statement(kind, indices + value, result, self._number))

    def __iter__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"kernel: an array can only be used one element at a time, at {here().quote()}"
        )

    __array__ = __bool__ = __iter__
