"""The loop IR and its schedules as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pullback._ir.loop_ops import (
    ADDRESSED,
    APPLY,
    ATOMIC,
    ATTEND,
    CHECK,
    CONST,
    EXTERN,
    IF,
    INDEX,
    LOOP,
    REDUCE,
    SCAN,
    SET,
    SORT,
    STORE,
    Op,
)
from pullback._ir.sizes import NO_SIZES, Dim, Sizes, substitute
from pullback._loops.ir import Buffer, Nest, OrderedNest
from pullback._loops.schedule import Directive, Opt, Schedule

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_NAMES = {SORT: "sort", ATTEND: "attention", CHECK: "check_index"}


def _name(op: Op) -> str | None:
    if op.opcode is APPLY:
        return str(op.attr.name)
    if op.opcode is REDUCE and len(op.args) == 2:
        return "matmul"
    if op.opcode in (REDUCE, SCAN):
        return "cum" * (op.opcode is SCAN) + _REDUCTIONS[op.attr.function]
    if op.opcode is STORE and op.attr.combiner:
        return f"scatter_{op.attr.combiner.function}"
    return _NAMES.get(op.opcode)


def summarize(nest: Nest, sizes: Sizes = NO_SIZES) -> str:
    """One line: the operations in a nest, and its loops."""
    names, extents = list(dict.fromkeys(filter(None, map(_name, nest.ops)))), nest.extents
    for op in nest.find(EXTERN):
        names, extents = [op.attr.step.op.name], (*op.attr.inputs, *op.attr.step.shape)[0][0]
    names = ["kernel"] if isinstance(nest, OrderedNest) else names
    listed = "+".join(names[:6] or ["copy"]) + "+..." * (len(names) > 6)
    return f"{listed}[{'x'.join(map(str, substitute(extents, sizes)))}]"


def _format_sum(terms: Sequence[tuple[Dim, str]], constant: Dim) -> str:
    products = (
        name if n == 1 else f"{f'({n})' if ' ' in str(n) else n}*{name}" for n, name in terms if n
    )
    text = " + ".join([*products, *[str(constant)] * bool(constant)]) or "0"
    return text.replace("-1*", "-").replace("+ -", "- ")


class Printer:
    """It numbers the buffers that have no name yet, as they come."""

    def __init__(self, names: Mapping[Buffer, str] = {}) -> None:
        self._names, self._given = dict(names), len(names)

    def _buffer(self, buffer: Buffer) -> str:
        kind = "table" if buffer.tabulates else "tmp" if buffer.content is None else "const"
        return self._names.setdefault(buffer.home, f"{kind}{len(self._names) - self._given}")

    def _element(self, op: Op) -> str:
        access = op.attr
        terms = [(stride, f"i{axis}") for axis, stride in enumerate(access.strides)]
        terms += ((n, f"%{arg}") for n, arg in zip(access.scales, op.indices, strict=True))
        number = _format_sum(terms, access.offset)
        return number if op.opcode is INDEX else f"{self._buffer(access.buffer)}[{number}]"

    def _expression(self, op: Op) -> str:
        args = [f"%{arg}" for arg in op.args]
        if op.opcode is CONST:
            return str(np.frombuffer(op.attr, op.dtype)[0])
        if op.opcode in ADDRESSED:
            return self._element(op) + (f" if {args[-1]}" if op.attr.predicated else "")
        if op.opcode in (REDUCE, SCAN):
            term = " * ".join(args) + ", fused" * op.attr.fused
            return f"{op.opcode}({op.attr.function}, {term})"
        if op.opcode is CHECK:
            args += (f"size={op.attr.size}",)
        elif op.opcode is ATTEND:
            args += (f"result={op.attr}",)
        elif op.opcode is EXTERN:
            args.insert(0, op.attr.step.op.name)
        return f"{op.attr.name if op.opcode is APPLY else op.opcode}({', '.join(args)})"

    def _statement(self, at: int, op: Op) -> str:
        if op.opcode is STORE:
            combiner, value = op.attr.combiner, f"%{op.args[-1]}"
            if combiner:
                return f"scatter({combiner.function}, {self._element(op)}, {value})"
            return f"{self._element(op)} = {value}"
        if op.opcode is LOOP:
            return f"for %{at} in range(%{op.args[0]}, %{op.args[1]}):"
        if op.opcode is IF:
            return f"if %{op.args[0]}:"
        if op.opcode is ATOMIC:
            return f"atomic from %{op.attr[0]} to the next store"
        return f"%{at}: {op.dtype} = " * (op.opcode is not SET) + self._expression(op)

    def format_nest(self, nest: Nest) -> Iterator[str]:
        loops = ", ".join(
            f"{'reduce ' * reduced}i{axis} < {extent}"
            for axis, (extent, reduced) in enumerate(zip(nest.extents, nest.reduced, strict=True))
        )
        yield f"for {loops}:" if loops else "once:"
        regions = nest.regions() if isinstance(nest, OrderedNest) else [()] * len(nest.ops)
        for at, op in enumerate(nest.ops):
            yield "  " * (1 + len(regions[at])) + self._statement(at, op)

    def format_schedule(self, schedule: Schedule) -> str:
        return ", ".join(map(self._directive, schedule)) or "as written"

    def _directive(self, directive: Directive) -> str:
        opt, axis, arg = directive
        args = [] if axis is None else [f"i{axis}"]
        if opt is Opt.REORDER:
            args += (f"i{loop}" for loop in arg)
        elif opt is Opt.COMPUTE_AT:
            args += map(self._buffer, arg)
        elif opt is Opt.PREFETCH and arg:
            args += map(self._buffer, arg.buffers)
        elif opt is Opt.MICROKERNEL:
            name, arg = arg if type(arg) is tuple else (type(arg).__name__, arg)
            args += (name, *_list_parameters(arg))
        elif arg is not None:
            args.append(str(arg))
        return f"{opt}({', '.join(args)})"


def _list_parameters(parameters: Any) -> Iterator[str]:
    """Those that are set, apart from the numbers of loops and ops."""
    for name, value in parameters._asdict().items() if hasattr(parameters, "_asdict") else ():
        if name == "tiling":
            yield from _list_parameters(value)
        elif value and name not in ("axes", "memory", "scratch_bytes", "share", "scratch", "round"):
            yield name if value is True else f"{name}={value}"
