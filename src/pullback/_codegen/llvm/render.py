"""The kernel language as LLVM text."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from pullback._codegen.language import POINTER, Block, Kernel, Value
from pullback._codegen.llvm.flow import Flow
from pullback._support.dtypes import KIND, DType, bool_, float16, float32, float64, uint8

# By the kind of type: signed, unsigned (and bool), floating.
_BINARY = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "rem": ("srem", "urem", "frem"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "shl": ("shl", "shl"),
    "shr": ("ashr", "lshr"),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
}
_COLUMN = {"i": 0, "u": 1, "b": 1, "f": 2}
_PMADDWD = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_NAMED = {POINTER: "ptr", bool_: "i1", float16: "half", float32: "float", float64: "double"}


@cache
def _type(dtype: DType | None, lanes: int = 1) -> str:
    if dtype is None:
        return "void"
    name = _NAMED.get(dtype) or f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _suffix(dtype: DType, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    name = "p0" if dtype is POINTER else f"{'f' if KIND[dtype] == 'f' else 'i'}{8 * dtype.itemsize}"
    return name if lanes == 1 else f"v{lanes}{name}"


def _literal(number: Any, dtype: DType) -> str:
    if dtype is POINTER:
        return "null"
    if KIND[dtype] == "f":  # LLVM spells any float as the bits of a double
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    return str(bool(number)).lower() if dtype is bool_ else str(number)


class LLVMFunction(Flow):
    def __init__(self, kernel: Kernel, triple: str) -> None:
        super().__init__()
        self.kernel, self.triple = kernel, triple
        self.names = {value: f"%p{value.detail}" for value in kernel.parameters}
        self.prologue: list[str] = []
        self.symbols: dict[str, None] = {}

    def define(self, linkage: str = "", attributes: str = "") -> str:
        """Afterwards, `globals` has the declarations that it needs, besides those of `symbols`."""
        self.block(self.kernel.body)
        parameters = ", ".join(map(self.typed, self.kernel.parameters))
        result = self.kernel.result
        head = f"{linkage}{_type(result)} @{self.kernel.name}({parameters}) nounwind{attributes}"
        last = "ret void" if result is None else "unreachable"
        return "\n".join([f"define {head} {{\nentry:", *self.prologue, *self.lines, last, "}"])

    def block(self, block: Block) -> None:
        for value in block.instructions:
            if value.op in _BINARY:
                a, b = value.args
                opcode = _BINARY[value.op][_COLUMN[KIND.get(a.dtype, "u")]]
                self.names[value] = self.emit(f"{opcode} {self.typed(a)}, {self.name(b)}")
            else:
                self.names[value] = getattr(self, f"_{value.op}")(value, *value.args)

    def name(self, value: Value) -> str:
        if value.op != "constant":
            return self.names[value]
        scalar = _type(value.dtype)
        if type(value.detail) is tuple:
            return f"<{', '.join(f'{scalar} {_literal(x, value.dtype)}' for x in value.detail)}>"
        literal = _literal(value.detail, value.dtype)
        return literal if value.lanes == 1 else f"splat ({scalar} {literal})"

    def type_of(self, value: Value) -> str:
        return _type(value.dtype, value.lanes)

    def intrinsic(self, result: str, name: str, args: Sequence[str]) -> str:
        types = (arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in args)
        self.globals[f"declare {result} @llvm.{name}({', '.join(types)})"] = None
        return self.emit_call(result, f"@llvm.{name}", args)

    def emit_call(self, result: str, function: str, args: Sequence[str]) -> str:
        call = f"call {result} {function}({', '.join(args)})"
        if result != "void":
            return self.emit(call)
        self.lines.append(call)
        return ""

    def _neg(self, value: Value, x: Value) -> str:
        return self.emit(f"fneg {self.typed(x)}")

    def _select(self, value: Value, *args: Value) -> str:
        return self.emit(f"select {', '.join(map(self.typed, args))}")

    def _math(self, value: Value, *args: Value) -> str:
        suffix, result = _suffix(value.dtype, value.lanes), _type(value.dtype, value.lanes)
        return self.intrinsic(result, f"{value.detail}.{suffix}", list(map(self.typed, args)))

    def _convert(self, value: Value, x: Value) -> str:
        source, target = KIND.get(x.dtype), KIND.get(value.dtype)
        grows = x.dtype is bool_ or value.dtype.itemsize > x.dtype.itemsize
        if source is None or target is None:
            opcode = "ptrtoint" if target else "inttoptr"
        elif source == "f":
            opcode = (
                ("fpext" if grows else "fptrunc")
                if target == "f"
                else f"fpto{'su'[target == 'u']}i"
            )
        elif target == "f":
            opcode = "sitofp" if source == "i" else "uitofp"
        elif grows:
            opcode = "sext" if source == "i" else "zext"
        else:
            opcode = "bitcast" if value.dtype.itemsize == x.dtype.itemsize else "trunc"
        type_ = _type(value.dtype, value.lanes)
        result = self.emit(f"{opcode} {self.typed(x)} to {type_}")
        # Out of range, LLVM gives poison, which would spread through later selects.
        return self.emit(f"freeze {type_} {result}") if opcode.startswith("fpto") else result

    def _bitcast(self, value: Value, x: Value) -> str:
        return self.emit(f"bitcast {self.typed(x)} to {_type(value.dtype, value.lanes)}")

    def _splat(self, value: Value, x: Value) -> str:
        vector = _type(value.dtype, value.lanes)
        first = self.emit(f"insertelement {vector} poison, {self.typed(x)}, i64 0")
        order = f"<{value.lanes} x i32> zeroinitializer"
        return self.emit(f"shufflevector {vector} {first}, {vector} poison, {order}")

    def _lane(self, value: Value, x: Value, index: Value) -> str:
        return self.emit(f"extractelement {self.typed(x)}, {self.typed(index)}")

    def _shuffle(self, value: Value, a: Value, b: Value) -> str:
        order = ", ".join(f"i32 {lane}" for lane in value.detail)
        type_ = _type(value.dtype, value.lanes)
        result = self.emit(
            f"shufflevector {self.typed(a)}, {self.typed(b)}, <{value.lanes} x i32> <{order}>"
        )
        if KIND[value.dtype] != "f" or a is b or not a.op == b.op == "shuffle":
            return result
        # LLVM's vain search for fewer shuffles would double the compile time of a transposition.
        fence = f"arithmetic.fence.{_suffix(value.dtype, value.lanes)}"
        return self.intrinsic(type_, fence, [f"{type_} {result}"])

    def _any(self, value: Value, mask: Value) -> str:
        return self.intrinsic("i1", f"vector.reduce.or.v{mask.lanes}i1", [self.typed(mask)])

    def _mask_bits(self, value: Value, mask: Value) -> str:
        bits = self.emit(f"bitcast {self.typed(mask)} to i{mask.lanes}")
        return self.emit(f"zext i{mask.lanes} {bits} to i64")

    def _popcount(self, value: Value, x: Value) -> str:
        return self.intrinsic("i64", "ctpop.i64", [self.typed(x)])

    def _compress(self, value: Value, x: Value, mask: Value) -> str:
        name, type_ = f"experimental.vector.compress.{_suffix(x.dtype, x.lanes)}", self.type_of(x)
        return self.intrinsic(type_, name, [self.typed(x), self.typed(mask), self.typed(x)])

    def _permute(self, value: Value, x: Value, order: Value) -> str:
        """LLVM has no instruction for it, but picks one for this pattern where the CPU has one."""
        result = "poison"
        for lane in range(x.lanes):
            index = self.emit(f"extractelement {self.typed(order)}, i64 {lane}")
            taken = self.emit(f"extractelement {self.typed(x)}, {_type(order.dtype)} {index}")
            place = f"{_type(x.dtype)} {taken}, i64 {lane}"
            result = self.emit(f"insertelement {self.type_of(x)} {result}, {place}")
        return result

    def _offset(self, value: Value, pointer: Value, index: Value) -> str:
        element = f"i{8 * value.detail.itemsize}"
        return self.emit(f"getelementptr {element}, {self.typed(pointer)}, {self.typed(index)}")

    def _name_masked(
        self,
        verbs: tuple[str, str],
        dtype: DType,
        lanes: int,
        address: Value,
        mask: Sequence[Value],
    ) -> tuple[str, list[str]]:
        """The name of a masked or scattered memory intrinsic, and its usual arguments."""
        types = f"{_suffix(dtype, lanes)}.{_suffix(POINTER, address.lanes)}"
        name = f"masked.{verbs[address.lanes > 1]}.{types}"
        active = self.typed(mask[0]) if mask else f"<{lanes} x i1> splat (i1 true)"
        return name, [self.typed(address), f"i32 {dtype.itemsize}", active]

    def _load(self, value: Value, address: Value, *mask: Value) -> str:
        dtype = uint8 if value.dtype is bool_ else value.dtype
        type_ = _type(dtype, value.lanes)
        if mask or address.lanes > 1:
            name, args = self._name_masked(("load", "gather"), dtype, value.lanes, address, mask)
            result = self.intrinsic(type_, name, [*args, f"{type_} zeroinitializer"])
        else:
            result = self.emit(f"load {type_}, {self.typed(address)}, align {dtype.itemsize}")
        return (
            self.emit(f"icmp ne {type_} {result}, zeroinitializer")
            if value.dtype is bool_
            else result
        )

    def _store(self, value: Value, address: Value, x: Value, *mask: Value) -> None:
        dtype, stored = x.dtype, self.typed(x)
        if dtype is bool_:
            dtype, type_ = uint8, _type(uint8, x.lanes)
            stored = f"{type_} {self.emit(f'zext {stored} to {type_}')}"
        if mask and address.lanes == 1 < x.lanes and KIND[dtype] in "iu" and dtype.itemsize < 8:
            stored = self._hide_origin(stored, dtype, x.lanes)
        if mask or address.lanes > 1:
            name, args = self._name_masked(("store", "scatter"), dtype, x.lanes, address, mask)
            self.intrinsic("void", name, [stored, *args])
        else:
            self.lines.append(f"store {stored}, {self.typed(address)}, align {dtype.itemsize}")

    def _hide_origin(self, typed: str, dtype: DType, lanes: int) -> str:
        """The same bits, behind a fence, which only floats can pass.

        On AVX-512, LLVM 22 joins a truncation to a masked store. If the mask turns out to have one
        lane, it then stores that at its old width, over the elements that follow.
        """
        own, words = _type(dtype, lanes), max(lanes * dtype.itemsize // 4, 1)
        floats, is_short = _type(float32, words), lanes * dtype.itemsize < 4

        def cast(typed: str, *steps: tuple[str, str]) -> str:
            for verb, type_ in steps:
                typed = f"{type_} {self.emit(f'{verb} {typed} to {type_}')}"
            return typed

        typed = cast(typed, *[("bitcast", "i16"), ("zext", "i32")] * is_short, ("bitcast", floats))
        fenced = self.intrinsic(floats, f"arithmetic.fence.{_suffix(float32, words)}", [typed])
        back = [("bitcast", "i32"), ("trunc", "i16")] * is_short
        return cast(f"{floats} {fenced}", *back, ("bitcast", own))

    def _prefetch(self, value: Value, address: Value) -> None:
        to_write, level = value.detail
        how = f"i32 {to_write:d}", f"i32 {4 - level}", "i32 1"
        self.intrinsic("void", "prefetch.p0", [self.typed(address), *how])

    def _atomic(self, value: Value, address: Value, *operand: Value) -> str:
        if not operand:
            return self.emit(f"load atomic i64, {self.typed(address)} seq_cst, align 8")
        return self.emit(
            f"atomicrmw {value.detail} {self.typed(address)}, {self.typed(operand[0])} seq_cst"
        )

    def _x86(self, value: Value, *args: Value) -> None:
        self.intrinsic("void", f"x86.{value.detail}", list(map(self.typed, args)))

    def _dot_pairs(self, value: Value, total: Value, *words: Value) -> str:
        type_ = f"<{2 * total.lanes} x {'bfloat' if total.dtype is float32 else 'i16'}>"
        pairs = [self._view_as(x, type_) for x in words]
        if total.dtype is float32:
            name = f"x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
            return self.intrinsic(self.type_of(total), name, [self.typed(total), *pairs])
        # With VNNI, LLVM makes one instruction of these two.
        sums = self.intrinsic(self.type_of(total), _PMADDWD[total.lanes], pairs)
        return self.emit(f"add {self.typed(total)}, {sums}")

    def _dot_bytes(self, value: Value, total: Value, *words: Value) -> str:
        whole, halves = self.type_of(total), f"<{2 * total.lanes} x i16>"
        if not value.detail:
            name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
            return self.intrinsic(whole, name, list(map(self.typed, (total, *words))))
        quads = [self._view_as(x, f"<{4 * total.lanes} x i8>") for x in words]
        sums = self.intrinsic(halves, f"x86.{_PMADDUBSW[total.lanes]}", quads)
        more = self.emit(f"add {self._view_as(total, halves)}, {sums}")
        return self.emit(f"bitcast {halves} {more} to {whole}")

    def _view_as(self, value: Value, type_: str) -> str:
        return f"{type_} {self.emit(f'bitcast {self.typed(value)} to {type_}')}"

    def _pause(self, value: Value) -> None:
        """Ease a spinning core. Arm's YIELD takes no time on most cores, so its ISB serves."""
        if self.triple.startswith("x86"):
            self.intrinsic("void", "x86.sse2.pause", [])
        self._refetch(value)

    def _refetch(self, value: Value) -> None:
        """Drop prefetched instructions, as Arm requires before code that another core wrote."""
        if self.triple.startswith(("aarch64", "arm64")):
            self.intrinsic("void", "aarch64.isb", ["i32 15"])

    def _call(self, value: Value, function: Value, *args: Value) -> str:
        return self.emit_call(_type(value.dtype), self.name(function), list(map(self.typed, args)))

    def _symbol(self, value: Value) -> str:
        self.symbols[value.detail] = None
        return f"@{value.detail}"

    def _copy(self, value: Value, *args: Value) -> None:
        self.intrinsic("void", "memcpy.p0.p0.i64", [*map(self.typed, args), "i1 false"])

    def _table(self, value: Value) -> str:
        (content,), name = value.detail, self.fresh(f"@{self.kernel.name}.table")
        self.globals[f"{name} = private constant {' '.join(spell_bytes(content))}, align 64"] = None
        return name

    def _local(self, value: Value) -> str:
        self.prologue.append(f"{(name := self.fresh())} = alloca [{value.detail} x i8], align 64")
        return name


def spell_bytes(content: bytes) -> tuple[str, str]:
    """The type and the value of an array."""
    escaped = "\\" * bool(content) + content.hex("\\")
    return f"[{len(content)} x i8]", f'c"{escaped}"'


def render(kernel: Kernel, triple: str = "") -> str:
    definition = (function := LLVMFunction(kernel, triple)).define()
    return "\n".join([*function.globals, definition])
