"""The kernel language as CUDA C++, which needs no header."""

import math

import numpy as np

from pullback._codegen.c_like import SIGNS, Text, instructions
from pullback._codegen.language import POINTER, Kernel, Value
from pullback._codegen.workgroups import THREADS
from pullback._support.dtypes import KIND, DType, bool_, float32, unsigned_of

ENTRY = "kernel"

_TYPES = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;"""

_HELPERS = {
    # An element of one or two bytes is swapped through the word that it lies in.
    "exchange_part": """\
static __device__ bool exchange_part(char* at, u32 ones, u32 old, u32 next) {
  u32* word = (u32*)(at - ((u64)at & 3));
  u32 shift = 8 * ((u64)at & 3), rest = *(volatile u32*)word & ~(ones << shift);
  return atomicCAS(word, rest | old << shift, rest | next << shift) == (rest | old << shift);
}""",
    # The hardware's addition flushes subnormals, which only shows if the term is tiny too.
    "add_exactly": """\
static __device__ void add_exactly(f32* at, f32 x) {
  if (!(fabsf(x) < 0x1p-100f)) { atomicAdd(at, x); return; }
  for (;;) {
    u32 old = *(volatile u32*)at, next = __float_as_uint(__uint_as_float(old) + x);
    if (next == old || atomicCAS((u32*)at, old, next) == old) return;
  }
}""",
}
_TO_BITS = {"f32": "__float_as_uint", "f64": "__double_as_longlong"}
_FROM_BITS = {"f32": "__uint_as_float", "f64": "__longlong_as_double"}
_TRUNCATED = {"i64": "ll", "u64": "ull", "u32": "uint"}


def _type(dtype: DType) -> str:
    if dtype is POINTER or dtype is bool_:
        return "bool" if dtype is bool_ else "char*"
    return f"{KIND[dtype]}{8 * dtype.itemsize}"


def _stored_type(dtype: DType) -> str:
    return "u8" if dtype is bool_ else _type(dtype)


def _word(dtype: DType) -> str:
    """The type in which arithmetic wraps. C++ promises that of no signed or narrow one."""
    return "u64" if dtype.itemsize == 8 else "u32"


def _reinterpret(expression: str, source: str, target: str) -> str:
    if source in _TO_BITS:
        expression = f"{_TO_BITS[source]}({expression})"
    return f"{_FROM_BITS.get(target, f'({target})')}({expression})"


def _function(name: str, dtype: DType) -> str:
    return name + "f" * (dtype is float32)


class _CUDASource(Text):
    endless = "for (;;)"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.globals: list[str] = []
        self.arguments = {value: (value.detail, 0) for value in kernel.parameters}  # array, byte
        self.contested = {x.args[0] for x in instructions(kernel.body) if x.op == "exchange_if"}

    def text(self, dynamics: int, constants: int) -> str:
        self.block(self.kernel.body)
        body = "\n".join([*self.prologue, *self.lines])
        fields = f"char* dynamics[{dynamics}];" + f" u64 constants[{constants}];" * (constants > 0)
        return "\n".join(
            [
                _TYPES,
                *(text for name, text in _HELPERS.items() if name in body),
                *self.globals,
                f"struct Arguments {{ {fields} }};",
                f'extern "C" __global__ void __launch_bounds__({THREADS}) {ENTRY}(Arguments a) {{',
                body,
                "}\n",
            ]
        )

    def declaration(self, name: str, value: Value, changes: bool) -> str:
        return f"{_type(value.dtype)} {name}"

    def constant(self, value: Value) -> str:
        dtype, type_ = value.dtype, _type(value.dtype)
        if dtype is bool_:
            return str(value.detail).lower()
        if KIND.get(dtype) != "f":
            number = value.detail
            return f"({type_})({number if abs(number) < 2**31 else f'{number % 2**64:#x}ull'})"
        with np.errstate(over="ignore"):
            rounded = dtype.type(value.detail)
        if math.isfinite(rounded):
            return f"({float(rounded)!r}{'f' * (dtype is float32)})"
        return f"{_FROM_BITS[type_]}({int(rounded.view(unsigned_of(dtype))):#x}u)"

    def binary(self, value: Value, a: Value, b: Value) -> str:
        op, x, y = value.op, self.name(a), self.name(b)
        if KIND.get(a.dtype) == "f":
            return (
                f"{_function('fmod', a.dtype)}({x}, {y})" if op == "rem" else f"{x} {SIGNS[op]} {y}"
            )
        if op in ("add", "sub", "mul", "shl"):
            x, y = (f"({_word(a.dtype)}){name}" for name in (x, y))
        return f"({_type(value.dtype)})({x} {SIGNS[op]} {y})"

    def _neg(self, value: Value, x: Value) -> str:
        return f"-{self.name(x)}"

    def _select(self, value: Value, condition: Value, yes: Value, no: Value) -> str:
        return f"{self.name(condition)} ? {self.name(yes)} : {self.name(no)}"

    def _math(self, value: Value, *args: Value) -> str:
        name = "fma" if value.detail == "fmuladd" else value.detail
        return f"{_function(name, value.dtype)}({', '.join(map(self.name, args))})"

    def _convert(self, value: Value, x: Value) -> str:
        target, name = _type(value.dtype), self.name(x)
        if KIND.get(x.dtype) == "f" and KIND[value.dtype] in "iu":  # a cast may be undefined
            source = "float" if x.dtype is float32 else "double"
            name = f"__{source}2{_TRUNCATED.get(target, 'int')}_rz({name})"
        return f"({target}){name}"

    def _bitcast(self, value: Value, x: Value) -> str:
        return _reinterpret(self.name(x), _type(x.dtype), _type(value.dtype))

    def _thread(self, value: Value) -> str:
        return "threadIdx.x"

    def _group(self, value: Value) -> str:
        return "blockIdx.x"

    def _barrier(self, value: Value) -> None:
        self.say("__syncthreads();")

    def _private(self, value: Value, space: str = "") -> str:
        (count, dtype), name = value.detail, self.fresh(value.op)
        self.prologue.append(f"  {space}{_stored_type(dtype)} {name}[{count}];")
        return f"(char*){name}"

    def _shared(self, value: Value) -> str:
        return self._private(value, "__shared__ ")

    def _table(self, value: Value) -> str:
        (content,), name = value.detail, self.fresh("table")
        words = ", ".join(map(hex, np.frombuffer(content + bytes(-len(content) % 8), np.uint64)))
        self.globals.append(f"static __device__ const u64 {name}[] = {{{words}}};")
        return f"(char*){name}"

    def _offset(self, value: Value, pointer: Value, index: Value) -> str | None:
        if pointer not in self.arguments:
            return f"{self.name(pointer)} + {self.name(index)} * {value.detail.itemsize}"
        array, byte = self.arguments[pointer]
        self.arguments[value] = array, byte + index.known * value.detail.itemsize
        return None

    def _load(self, value: Value, address: Value) -> str:
        if address not in self.arguments:
            fresh = "volatile " * (address in self.contested)
            return f"*({fresh}{_stored_type(value.dtype)}*){self.name(address)}"
        array, byte = self.arguments[address]
        word = f"a.{('dynamics', 'constants')[array]}[{byte // 8}]"
        if value.dtype is not POINTER:
            word = f"({_word(value.dtype)})((u64){word}{f' >> {byte % 8 * 8}' * (byte % 8 > 0)})"
        return _reinterpret(word, "u64", _stored_type(value.dtype))

    def _store(self, value: Value, address: Value, x: Value) -> None:
        self.say(f"*({_stored_type(x.dtype)}*){self.name(address)} = {self.name(x)};")

    def _exchange_if(self, value: Value, address: Value, old: Value, new: Value) -> str:
        at, width = self.name(address), 8 * old.dtype.itemsize
        before, after = (
            _reinterpret(self.name(x), _type(x.dtype), f"u{width}") for x in (old, new)
        )
        if width < 32:
            return f"exchange_part({at}, {(1 << width) - 1:#x}, {before}, {after})"
        return f"atomicCAS((u{width}*){at}, {before}, {after}) == {before}"

    def _add_atomically(self, value: Value, address: Value, x: Value) -> None:
        type_ = _type(x.dtype) if KIND[x.dtype] == "f" else _word(x.dtype)
        add = "add_exactly" if x.dtype is float32 else "atomicAdd"
        self.say(f"{add}(({type_}*){self.name(address)}, ({type_}){self.name(x)});")


def render(kernel: Kernel, dynamics: int, constants: int) -> str:
    """It takes one structure by value: so many dynamics and then constants, of eight bytes each."""
    return _CUDASource(kernel).text(dynamics, constants)
