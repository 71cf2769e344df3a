"""The kernel language as WGSL.

WGSL has no pointers to compute with, so each is an array that is known here, and an index. It has
no types under 32 bits either: such an element takes a whole word, in memory too.
"""

from typing import NamedTuple

import numpy as np

from pullback._codegen.c_like import SIGNS, Text, instructions
from pullback._codegen.language import POINTER, Kernel, Value
from pullback._codegen.wgsl.library import find_needed
from pullback._codegen.workgroups import CUT_SHORT, THREADS
from pullback._support.dtypes import KIND, DType, bool_, int64, unsigned_of

STATUS = -1  # in place of a binding's number
GROUPS, ZERO, HEAD = range(3)  # the words that the arguments start with
_ATOMIC = ("add_atomically", "exchange_if")


class Dialect(NamedTuple):
    """What differs between adapters."""

    library: dict[str, str]
    fuses: frozenset[str]  # the types whose `fma` rounds once
    float64: str  # the type that holds one: "u64" where the library computes with its bits
    cuts_loops: bool


def _plain(dtype: DType) -> str:
    return "bool" if dtype is bool_ else f"{KIND[dtype]}{max(8 * dtype.itemsize, 32)}"


class _Shader(Text):
    endless = "loop"

    def __init__(self, kernel: Kernel, bindings: tuple[int | None, ...], dialect: Dialect) -> None:
        super().__init__(kernel)
        self.bindings, self.dialect = bindings, dialect
        self.arrays: dict[Value, str] = {}  # of each pointer
        self.elements: dict[str, DType] = {"status": int64}
        self.written: set[str] = set()
        self.atomic: set[str] = set()
        self.globals: list[str] = []
        self.finished: list[str] = []
        for value in instructions(kernel.body):
            self._survey(value)

    def _argument(self, address: Value) -> int | None:
        """The offset in bytes of an address among the arguments, if it lies there."""
        at = 0
        while address.op == "offset" and address.args[1].known is not None:
            at, address = at + address.args[1].known * address.detail.itemsize, address.args[0]
        return (
            8 * (HEAD + address.detail * len(self.bindings)) + at
            if address.op == "parameter"
            else None
        )

    def _survey(self, value: Value) -> None:
        address = value.args[0] if value.args else value
        if value.op in ("shared", "private", "table"):
            self.arrays[value] = self.fresh(value.op)
        elif value.op == "load" and value.dtype is POINTER:
            number = self.bindings[(self._argument(address) or 0) // 8 - HEAD]
            self.arrays[value] = "status" if number == STATUS else f"buffer{number}"
        elif (array := self.arrays.get(address)) and value.op == "offset":
            self.arrays[value] = array
        elif array:
            self.elements[array] = value.dtype if value.op == "load" else value.args[1].dtype
            self.written.update([array] * (value.op != "load"))
            self.atomic.update([array] * (value.op in _ATOMIC))

    def type(self, dtype: DType) -> str:
        name = "u32" if dtype is POINTER else _plain(dtype)
        return self.dialect.float64 if name == "f64" else name

    def _stored_type(self, array: str) -> str:
        dtype = self.elements[array]
        if array in self.atomic:
            return f"atomic<u{max(8 * dtype.itemsize, 32)}>"
        return "u32" if dtype is bool_ else self.type(dtype)

    def text(self) -> str:
        self.block(self.kernel.body)
        buffers = (array for array in self.elements if array.startswith("buffer"))
        declared = [
            f"@group(0) @binding({int(array[6:]) + 2}) var<storage, "
            f"{'read_write' if array in self.written else 'read'}> "
            f"{array}: array<{self._stored_type(array)}>;"
            for array in buffers
        ]
        main = "\n".join(
            [
                f"@compute @workgroup_size({THREADS})",
                "fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) at: "
                "vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {",
                "  let group = i64(at.y * grid.x + at.x);",
                f"  if (group >= arguments[{GROUPS}]) {{ return; }}",
                f"  zero = u32(arguments[{ZERO}]);",
                *self.prologue,
                *self.lines,
                "}",
            ]
        )
        head = [
            "@group(0) @binding(0) var<storage, read> arguments: array<i64>;",
            "@group(0) @binding(1) var<storage, read_write> status: array<i64>;",
            "var<private> zero: u32;",
        ]
        return "\n".join(
            [*head, *declared, *self.globals, *find_needed(self.dialect.library, main), main]
        )

    def declaration(self, name: str, value: Value, changes: bool) -> str:
        return f"var {name}: {self.type(value.dtype)}" if changes else f"let {name}"

    def _literal(self, number: int, type_: str) -> str:
        if type_[0] == "i" and number < 0:  # the lowest has no literal
            return f"(-{self._literal(~number, type_)} - {self._literal(1, type_)})"
        return f"{number}{'l' * (type_[1:] == '64')}{type_[0]}"

    def _bits(self, number: float, dtype: DType) -> str:
        with np.errstate(over="ignore"):
            return self._literal(
                int(dtype.type(number).view(unsigned_of(dtype))), f"u{8 * dtype.itemsize}"
            )

    def constant(self, value: Value) -> str:
        """As a variable, since WGSL refuses constant expressions that wrap or are not finite."""
        dtype, name = value.dtype, self.fresh("c")
        if KIND[dtype] == "f":
            word = f"u{8 * dtype.itemsize}"
            literal = (
                f"bitcast<{self.type(dtype)}>({self._bits(value.detail, dtype)} | {word}(zero))"
            )
        elif dtype is bool_:
            literal = str(value.detail).lower()
        else:
            literal = self._literal(
                np.array(value.detail % 2**64, np.uint64).astype(dtype).item(), _plain(dtype)
            )
        self.prologue.append(f"  var {name} = {literal};")
        return name

    def _wrap(self, expression: str, dtype: DType) -> str:
        if (spare := 32 - 8 * dtype.itemsize) <= 0:
            return expression
        return f"((({expression}) << {spare}u) >> {spare}u)"

    def binary(self, value: Value, a: Value, b: Value) -> str:
        op, x, y = value.op, self.name(a), self.name(b)
        if KIND[a.dtype] == "f":
            return f"{op}_{_plain(a.dtype)}({x}, {y})"
        if a.dtype is bool_:
            return (
                f"u32({x}) {SIGNS[op]} u32({y})"
                if op in ("lt", "le")
                else f"{x} {SIGNS['ne' if op == 'xor' else op]} {y}"
            )
        expression = f"{x} {SIGNS[op]} {f'u32({y})' if op in ('shl', 'shr') else y}"
        return (
            self._wrap(expression, a.dtype)
            if op in ("add", "sub", "mul", "div", "shl")
            else expression
        )

    def _neg(self, value: Value, x: Value) -> str:
        return f"neg_{_plain(x.dtype)}({self.name(x)})"

    def _select(self, value: Value, condition: Value, yes: Value, no: Value) -> str:
        return f"select({self.name(no)}, {self.name(yes)}, {self.name(condition)})"

    def _math(self, value: Value, *args: Value) -> str:
        name, type_ = value.detail, _plain(value.dtype)
        if name == "fma":
            name = "fused" if type_ in self.dialect.fuses else "unfused"
        return f"{name}_{type_}({', '.join(map(self.name, args))})"

    def _convert(self, value: Value, x: Value) -> str:
        source, target, name = _plain(x.dtype), _plain(value.dtype), self.name(x)
        if x.dtype is bool_:
            source, name = "u32", f"u32({name})"
        if (function := f"{target}_of_{source}") in self.dialect.library:
            return self._wrap(f"{function}({name})", value.dtype)
        if KIND[value.dtype] == "f":
            return f"keep_{target}({target}({name}))"
        if KIND[x.dtype] != "f" and source[0] != target[0]:  # it extends as its own kind does
            name = f"bitcast<{target}>({source[0]}{target[1:]}({name}))"
        if KIND[x.dtype] != "f" and source[1:] < target[1:]:
            # Mesa 22 gets the sign wrong if it can see that what it compares was widened.
            return f"{target}({name}) | {target}(zero)"
        return self._wrap(f"{target}({name})", value.dtype)

    def _bitcast(self, value: Value, x: Value) -> str:
        return self._wrap(f"bitcast<{self.type(value.dtype)}>({self.name(x)})", value.dtype)

    def _thread(self, value: Value) -> str:
        return "i64(thread) | i64(zero)"  # hides the widening from Mesa 22, as in `_convert`

    def _group(self, value: Value) -> str:
        return "group"

    def _barrier(self, value: Value) -> None:
        self.say("workgroupBarrier();")

    def _array(self, value: Value, space: str, count: int, content: str = "") -> str:
        if (array := self.arrays[value]) in self.elements:
            self.globals.append(
                f"var<{space}> {array}: array<{self._stored_type(array)}, {count}>{content};"
            )
        return "0u"

    def _shared(self, value: Value) -> str:
        return self._array(value, "workgroup", value.detail[0])

    def _private(self, value: Value) -> str:
        return self._array(value, "private", value.detail[0])

    def _table(self, value: Value) -> str:
        dtype, array = self.elements[self.arrays[value]], self.arrays[value]
        items = np.frombuffer(value.detail[0], dtype).tolist()
        for at, item in enumerate(items):
            self.prologue.append(
                f"  {array}[{at}] = {self.name(self.kernel.constant(item, dtype))};"
            )
        return self._array(value, "private", len(items))

    def _offset(self, value: Value, pointer: Value, index: Value) -> str | None:
        if (array := self.arrays.get(pointer)) is None:
            return None  # it is among the arguments
        factor = value.detail.itemsize // self.elements.get(array, value.detail).itemsize
        return f"{self.name(pointer)} + u32({self.name(index)}){f' * {factor}u' * (factor != 1)}"

    def _element(self, address: Value) -> str:
        return f"{self.arrays[address]}[{self.name(address)}]"

    def _word(self, x: Value) -> str:
        """As an atomic holds it."""
        word = f"u{max(8 * x.dtype.itemsize, 32)}"
        return f"u32({self.name(x)})" if x.dtype is bool_ else f"bitcast<{word}>({self.name(x)})"

    def _load(self, value: Value, address: Value) -> str:
        dtype = value.dtype
        if (byte := self._argument(address)) is not None:
            return self._load_argument(value, byte)
        element = self._element(address)
        if self.arrays[address] in self.atomic:
            element = f"atomicLoad(&{element})"
            element = element if dtype is bool_ else f"bitcast<{self.type(dtype)}>({element})"
        return f"{element} != 0u" if dtype is bool_ else element

    def _load_argument(self, value: Value, byte: int) -> str:
        dtype, word = value.dtype, f"arguments[{byte // 8}]"
        if dtype is POINTER:
            return f"u32({word} / {self.elements.get(self.arrays[value], int64).itemsize}li)"
        if dtype.itemsize < 8:
            word = f"u32(bitcast<u64>({word}) >> {byte % 8 * 8}u)"
        return self._wrap(f"bitcast<{self.type(dtype)}>({word})", dtype)

    def _store(self, value: Value, address: Value, x: Value) -> None:
        if self.arrays[address] in self.atomic:
            return self.say(f"atomicStore(&{self._element(address)}, {self._word(x)});")
        stored = f"u32({self.name(x)})" if x.dtype is bool_ else self.name(x)
        self.say(f"{self._element(address)} = {stored};")

    def _exchange_if(self, value: Value, address: Value, old: Value, new: Value) -> str:
        words = f"&{self._element(address)}, {self._word(old)}, {self._word(new)}"
        return f"atomicCompareExchangeWeak({words}).exchanged"

    def _add_atomically(self, value: Value, address: Value, x: Value) -> None:
        element, word = f"&{self._element(address)}", f"u{8 * x.dtype.itemsize}"
        if KIND[x.dtype] != "f":
            return self.say(f"atomicAdd({element}, {self._word(x)});")
        total = f"add_{_plain(x.dtype)}(bitcast<{self.type(x.dtype)}>(old), {self.name(x)})"
        exchange = f"atomicCompareExchangeWeak({element}, old, bitcast<{word}>({total}))"
        done = self._flag()
        self.say(
            f"while (!{done}) {{ let old = atomicLoad({element}); {done} = {exchange}.exchanged; }}"
        )
        self._report_unless(done)

    def _flag(self) -> str:
        self.say(f"var {(name := self.fresh('done'))} = false;")
        return name

    def _report_unless(self, finished: str) -> None:
        if self.dialect.cuts_loops:  # its compiler knows nothing of that, so `zero` hides the test
            self.say(f"if ((u32({finished}) | zero) == 0u) {{ status[{CUT_SHORT}] = 1li; }}")

    def _loop(self, value: Value, start: Value, stop: Value, step: Value) -> None:
        super()._loop(value, start, stop, step)
        self._report_unless(f"({self.name(value.detail[1])} | i64(zero)) >= {self.name(stop)}")

    def _forever(self, value: Value) -> None:
        self.finished.append(self._flag())
        super()._forever(value)
        self._report_unless(self.finished.pop())

    def _leave(self, value: Value, condition: Value) -> None:
        self.say(f"{self.finished[-1]} = (u32({self.name(condition)}) | zero) != 0u;")
        super()._leave(value, condition)


def render(
    kernel: Kernel, bindings: tuple[int | None, ...], dialect: Dialect
) -> tuple[str, set[int]]:
    """`bindings` has, for each dynamic argument, the number of its buffer, `STATUS` or None.

    Also gives the numbers of the buffers that the shader writes.
    """
    shader = _Shader(kernel, bindings, dialect)
    return shader.text(), {int(array[6:]) for array in shader.written if array.startswith("buffer")}
