"""One object file, from kernels and constant data that name each other."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from pullback._codegen.language import Kernel
from pullback._codegen.llvm.render import LLVMFunction, spell_bytes
from pullback._export.native.targets import BuildTarget, Cpu
from pullback._support import debug


class Label(NamedTuple):
    """The address of a function or of data."""

    name: str


class LLVMModule:
    def __init__(self, target: BuildTarget) -> None:
        self.target, self.public = target, list[str]()
        self._text, self._serial = dict[str, None](), itertools.count()
        self._defined, self._used = set[str](), dict[str, None]()
        self._data: dict[bytes, Label] = {}

    def _make_label(self, name: str = "") -> Label:
        """A private one has a dot, which none of the user's has."""
        self._defined.add(name := name or f"pullback.{next(self._serial)}")
        return Label(name)

    def add_function(self, kernel: Kernel, cpu: Cpu | None = None, name: str = "") -> Label:
        """With a `name`, it is public. Without a `cpu`, it runs on all of the target's."""
        label, cpu = self._make_label(name), cpu or self.target.cpus[-1]
        kernel.name, attributes = label.name, f' "target-cpu"="{cpu.name}"'
        attributes += f' "target-features"="{cpu.features}"' * bool(cpu.features)
        attributes += f' "wasm-export-name"="{name}"' * (
            bool(name) and self.target.system == "wasm"
        )
        function = LLVMFunction(kernel, self.target.triple)
        self._text[function.define("" if name else "internal ", attributes)] = None
        self._text |= function.globals
        self._used |= function.symbols
        self.public += [name] * bool(name)
        return label

    def add_machine_code(self, code: bytes) -> Label:
        """A function that gives an int32. LLVM has no assembler for another CPU than the host's."""
        label, body = self._make_label(), " ".join(spell_bytes(code))
        head = f"define internal i32 @{label.name}() naked nounwind prologue {body}"
        self._text[f"{head} {{ unreachable }}"] = None
        return label

    @cached_property
    def variable(self) -> Label:
        """Its one variable: an int64 that starts as 0."""
        self._text[f"@{(label := self._make_label()).name} = internal global i64 0, align 8"] = None
        return label

    def add_bytes(self, content: bytes) -> Label:
        if content not in self._data:
            self._data[content] = self._add_constant(*spell_bytes(content))
        return self._data[content]

    def add_words(self, words: Sequence[int | Label]) -> Label:
        """An array of int64. A short address is padded, and all targets are little-endian."""
        fields: list[tuple[str, str]] = []
        for are_labels, run in itertools.groupby(words, lambda word: type(word) is Label):
            if not are_labels:
                fields.append(spell_bytes(np.array(list(run), "<i8").tobytes()))
                continue
            for (name,) in run:  # type: ignore[misc]
                fields += [("ptr", f"@{name}"), ("i32", "0")][: 8 // self.target.pointer_bytes]
                self._used[name] = None
        types, values = ", ".join(x for x, _ in fields), ", ".join(map(" ".join, fields))
        return self._add_constant(f"<{{{types}}}>", f"<{{{values}}}>")

    def _add_constant(self, type_: str, value: str) -> Label:
        label = self._make_label()
        self._text[f"@{label.name} = internal constant {type_} {value}, align 64"] = None
        return label

    @property
    def imports(self) -> list[str]:
        return [name for name in self._used if name not in self._defined]

    def emit(self) -> bytes:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target, cpu = self.target, self.target.cpus[-1]
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu.name, cpu.features, opt=1, reloc="pic" if target.is_hosted else "static",
            codemodel="default",
        )  # fmt: skip
        head = f'target datalayout = "{machine.target_data}"', f'target triple = "{target.triple}"'
        declarations = (f"declare void @{name}()" for name in self.imports)
        source = "\n".join([*head, *declarations, *self._text])
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            if debug.VERIFY:
                module.verify()
            code: bytes = machine.emit_object(module)
        return code
