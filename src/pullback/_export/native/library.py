"""The object code of an exported program, with its public functions."""

from typing import NamedTuple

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
from pullback._export.native.context import Context, Support
from pullback._export.native.formulas import UntraceableError
from pullback._export.native.interface import Interface
from pullback._export.native.legalize import legalize
from pullback._export.native.module import Label, Module
from pullback._export.native.runner import Runner
from pullback._ir.sizes import Dim, names_in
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


def _choose_runner(module: Module, kernel: Kernel, runners: list[Label]) -> Value:
    """The answer is kept, since `cpuid` takes microseconds in a virtual machine."""
    addresses = [kernel.symbol(label.name) for label in runners]
    if len(runners) == 1:
        return addresses[0]
    known, test = (
        kernel.symbol(x.name) for x in (module.add_variable(), module.add_machine_code(_HAS_AVX2))
    )
    with kernel.when(atomic("load", known, 0).eq(0), rarely=True):
        atomic("xchg", known, 0, kernel.call(test, int32).to(int64) + 1)
    return select(atomic("load", known, 0) > 1, *addresses)


def _pack(kernel: Kernel, values: list[Value]) -> Value:
    words = kernel.local(8 * len(values) + 8)
    for at, value in enumerate(values):
        store(words, at, value.to(int64))
    return words


def _write_entry(module: Module, abi: Interface, runners: list[Label], measures: bool) -> Kernel:
    """`run(context, sizes..., arrays...)`, or `measure(context, sizes..., layout)`."""
    count, arrays = len(abi.captured.sizes), 1 if measures else len(abi.parameters)
    kernel = Kernel(NAME, [POINTER, *[int64] * count, *[POINTER] * arrays], int32)
    (context, *rest), null = kernel.parameters, kernel.constant(0, POINTER)
    last = (null, rest[-1]) if measures else (_pack(kernel, rest[count:]), null)
    runner = _choose_runner(module, kernel, runners)
    kernel.give(kernel.call(runner, int32, context, _pack(kernel, rest[:count]), *last))
    return kernel


def _write_reset(support: Support) -> Kernel:
    kernel, abi = Kernel(NAME, [POINTER], int32), support.abi
    context = Context(support, kernel.parameters[0])
    initial = offset(context.find_weights(), abi.state_start, uint8)
    copy(context.find_state(), initial, abi.state_bytes)
    context.finish(interface.OK)
    return kernel


def build_library(abi: Interface) -> Library:
    target, program = abi.target, legalize(abi.captured, abi.target)
    support = Support(module := Module(target), abi)
    runners = [Runner(support, program, cpu) for cpu in target.cpus]
    most = max(x.most_dynamics for x in runners)
    interpreter = module.add_function(vm.interpreter(most, target.threads > 1))
    try:
        labels = [runner.write(interpreter) for runner in runners]
    except UntraceableError as error:
        steps = program.all_steps()
        step = next(
            x for x in steps if error.args[0].function.__name__ in repr((x.shape, x.params))
        )
        refuse(
            target.title, f"`{step.op.name}` at a size that varies", step, "Give it a fixed size."
        )
    public = {"run": _write_entry(module, abi, labels, False)}
    public["measure"] = _write_entry(module, abi, labels, True)
    if abi.captured.has_state:
        public["reset"] = _write_reset(support)
    if target.threads > 1:
        public["start"] = threads.write_start(module, module.add_function(vm.worker(most)))
        public["stop"] = threads.write_stop(target.threads)
    for name, kernel in public.items():
        module.add_function(kernel, None, f"{abi.name}_{name}")
    sizes = tuple(runner.workspace_bytes for runner in runners)
    return Library(
        module.emit(),
        module.public,
        any(name.endswith("_") for name in module.imports),  # as Fortran's do
        list(dict.fromkeys(x for runner in runners for x in runner.conditions)),
        None if names_in(sizes) else max(sizes),
    )
