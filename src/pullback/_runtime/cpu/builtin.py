"""The VM as a Python builtin: it passes the arrays, releases the GIL, and answers signals."""

from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Operand,
    Value,
    Variable,
    load,
    offset,
    store,
)
from pullback._codegen.status import FAILED_CHECK, SUSPENDED
from pullback._runtime.cpu import vm
from pullback._support.dtypes import DType, int32, int64, uint8

# The addresses that its `self` holds: of CPython's functions, and then of our own things.
PYTHON = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyErr_CheckSignals",
    "PyLong_FromLongLong",
    "PyObject_CallOneArg",
    "Py_DecRef",
)
SYMBOLS = *PYTHON, "vm", "pool", "tick"
# The words before a table's instructions, and their number.
RELEASES_GIL, START, RESUMES, HEADER = range(4)
DATA_POINTER = object.__basicsize__  # where a NumPy array keeps it, by NumPy's C interface


def _data(array: Value) -> Value:
    return load(offset(array, DATA_POINTER, uint8), 0, POINTER)


def builtin() -> Kernel:
    """`run(table, workspace, *arrays)`, of the METH_FASTCALL kind. It returns the status."""
    kernel = Kernel(NAME, [POINTER, POINTER, int64], POINTER)
    own, args, count = kernel.parameters
    symbols, (table, frame) = _data(own), (_data(load(args, at, POINTER)) for at in (0, 1))

    def find(name: str) -> Value:
        return load(symbols, SYMBOLS.index(name), int64)

    def call(name: str, result: DType | None, *operands: Operand) -> Value:
        return kernel.call(find(name), result, *operands)

    store(frame, FAILED_CHECK, kernel.index(0))
    store(frame, vm.POSITION, load(table, START, int64))
    store(frame, SUSPENDED, load(table, RESUMES, int64))
    store(frame, vm.REGISTERS + vm.ZERO, kernel.index(0))
    for number in kernel.loop(vm.WORKSPACE, count):
        store(frame, vm.REGISTERS + number, _data(load(args, number, POINTER)))
    releases, thread = load(table, RELEASES_GIL, int64).ne(0), Variable(kernel.constant(0, POINTER))
    with kernel.forever():
        with kernel.when(releases):
            thread.set(call("PyEval_SaveThread", POINTER))
        reason = call("vm", int64, table, frame, find("pool"))
        with kernel.when(releases):
            call("PyEval_RestoreThread", None, thread.get())
        kernel.leave_if(reason.eq(vm.STOP))
        raised = Variable(call("PyErr_CheckSignals", int32).ne(0))
        with kernel.when(reason.eq(vm.TICK) & ~raised.get()):
            # Not through ctypes, which would swallow the Ctrl-C that Python raises in there.
            what = load(table, load(frame, vm.POSITION, int64) - 1, int64)
            number = call("PyLong_FromLongLong", POINTER, what)
            result = call("PyObject_CallOneArg", int64, find("tick"), number)
            for reference in (number, result):
                call("Py_DecRef", None, reference)
            raised.set(result.eq(0))
        with kernel.when(raised.get()):
            kernel.give(kernel.constant(0, POINTER))
    kernel.give(call("PyLong_FromLongLong", POINTER, load(frame, FAILED_CHECK, int64)))
    return kernel
