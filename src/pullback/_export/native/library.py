"""The object code of an exported program, with its public functions."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Value,
    atomic,
    copy,
    offset,
    select,
    store,
)
from pullback._export.capture import refuse
from pullback._export.native import interface, threads
from pullback._export.native.context import CallContext, Support
from pullback._export.native.formulas import UntraceableError
from pullback._export.native.interface import Interface
from pullback._export.native.legalize import legalize
from pullback._export.native.module import Label, LLVMModule
from pullback._export.native.runner import Runner
from pullback._export.rewrites import UNKNOWN_SIZE
from pullback._export.variants import Variants
from pullback._ir.origins import format_formula
from pullback._ir.program import Program
from pullback._ir.sizes import Applied, Dim
from pullback._runtime.cpu import vm
from pullback._support.dtypes import int32, int64, uint8

# x86-64 code that gives 1 if AVX2, FMA, F16C and BMI2 can be used, and otherwise 0.
_HAS_AVX2 = bytes.fromhex(
    "53 b801000000 0fa2"  # push rbx; cpuid of leaf 1
    "f7d1 f7c100100038 751a"  # to the end unless ecx has FMA, OSXSAVE, AVX and F16C
    "31c9 0f01d0 f7d0 a806 750f"  # xgetbv; to the end unless the system saves the registers
    "b807000000 0fa2 f7d3 f7c328010000"  # cpuid of leaf 7; test ebx for BMI1, AVX2 and BMI2
    "0f94c0 0fb6c0 5b c3"  # the end: sete al; movzx eax, al; pop rbx; ret
)


class Library(NamedTuple):
    code: bytes
    public: list[str]
    needs_lapack: bool
    conditions: list[Dim]  # on the sizes: none may be negative
    workspace_bytes: int | None  # if no size is named


def _choose_runner(module: LLVMModule, kernel: Kernel, runners: Sequence[Label]) -> Value:
    """The answer is kept, since `cpuid` takes microseconds in a virtual machine."""
    addresses = [kernel.symbol(label.name) for label in runners]
    if len(runners) == 1:
        return addresses[0]
    known, test = (
        kernel.symbol(x.name) for x in (module.variable, module.add_machine_code(_HAS_AVX2))
    )
    with kernel.when(atomic("load", known, 0).eq(0), rarely=True):
        atomic("xchg", known, 0, kernel.call(test, int32).to(int64) + 1)
    return select(atomic("load", known, 0) > 1, *addresses)


def _pack(kernel: Kernel, values: list[Value]) -> Value:
    words = kernel.local(8 * len(values) + 8)
    for at, value in enumerate(values):
        store(words, at, value.to(int64))
    return words


def _write_entry(
    module: LLVMModule, abi: Interface, runners: list[list[Label]], measures: bool
) -> Kernel:
    """`run(context, sizes..., arrays...)`, or `measure(context, sizes..., layout)`."""
    count, arrays = len(abi.captured.sizes), 1 if measures else len(abi.parameters)
    kernel = Kernel(NAME, [POINTER, *[int64] * count, *[POINTER] * arrays], int32)
    (context, *rest), null = kernel.parameters, kernel.constant(0, POINTER)
    last = (null, rest[-1]) if measures else (_pack(kernel, rest[count:]), null)
    sizes = _pack(kernel, rest[:count])
    # If no variant takes the sizes, the first has the last word.
    for choices in [*runners, *runners[: len(runners) > 1]]:
        code = kernel.call(_choose_runner(module, kernel, choices), int32, context, sizes, *last)
        with kernel.when(code.ne(interface.BAD_SIZE)):
            kernel.give(code)
    kernel.give(code)
    return kernel


def _write_reset(support: Support) -> Kernel:
    kernel, abi = Kernel(NAME, [POINTER], int32), support.abi
    context = CallContext(support, kernel.parameters[0])
    initial = offset(context.find_weights(), abi.state_start, uint8)
    copy(context.find_state(), initial, abi.state_bytes)
    context.finish(interface.OK)
    return kernel


def _refuse_size(title: str, programs: Sequence[Program], atom: Applied) -> NoReturn:
    steps = [step for program in programs for step in program.all_steps()]
    users = (x for x in steps if atom.function.__name__ in format_formula((x.shape, x.params)))
    refuse(title, UNKNOWN_SIZE, next(users, steps[-1]), "Give it a fixed size.")


def build_library(abi: Interface, variants: Variants) -> Library:
    target = abi.target
    support = Support(module := LLVMModule(target), abi)
    views = [abi, *(Interface(abi.name, x, target, False) for x in variants.programs[1:])]
    programs = [legalize(x, target) for x in variants.programs]
    runners = [
        [Runner(support, *pair, cpu) for cpu in target.cpus]
        for pair in zip(views, programs, strict=True)
    ]
    most = max(x.most_dynamics for row in runners for x in row)
    interpreter = module.add_function(vm.interpreter(most, target.threads > 1))
    try:
        labels = [[runner.write(interpreter) for runner in row] for row in runners]
    except UntraceableError as error:
        _refuse_size(target.title, programs, *error.args)
    public = {"run": _write_entry(module, abi, labels, False)}
    public["measure"] = _write_entry(module, abi, labels, True)
    if abi.captured.has_state:
        public["reset"] = _write_reset(support)
    if target.threads > 1:
        public["start"] = threads.write_start(module, module.add_function(vm.worker(most)))
        public["stop"] = threads.write_stop(target.threads)
    for name, kernel in public.items():
        module.add_function(kernel, None, f"{abi.name}_{name}")
    return Library(
        module.emit(),
        module.public,
        any(name.endswith("_") for name in module.imports),  # as Fortran's do
        variants.needs,
        None if abi.captured.sizes else max(x.workspace_bytes for x in runners[0]),
    )
