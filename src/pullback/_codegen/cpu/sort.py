"""The schedule for sorting: a stable merge sort of each line, on keys that compare as integers."""

from typing import NamedTuple

from pullback._codegen.body import Body, Point
from pullback._codegen.language import (
    POINTER,
    Kernel,
    Value,
    Variable,
    lesser,
    load,
    offset,
    select,
    store,
)
from pullback._codegen.spec import Argument, Outline
from pullback._support import dtypes
from pullback._support.dtypes import KIND, complex128, int64

_PAIR = complex128  # the size of a key and its index


class Sort(NamedTuple):
    scratch: Argument


def scratch_bytes(length: int) -> int:
    return 2 * (length + 1) * _PAIR.itemsize  # a merge looks one past its end


def key_of(x: Value) -> Value:
    if KIND[x.dtype] != "f":
        return x.to(int64) ^ -(1 << 63) if x.dtype is dtypes.uint64 else x.to(int64)
    bits = (x + 0.0).bits(dtypes.signed_of(x.dtype))  # -0 sorts as 0
    highest = dtypes.extremes(bits.dtype)[1]
    return select(x.ne(x), highest, select(bits < 0, bits ^ highest, bits)).to(int64)


def _merge_runs(kernel: Kernel, source: Value, target: Value, length: Value, run: Value) -> None:
    for low in kernel.loop(0, length, 2 * run):
        middle, high = lesser(low + run, length), lesser(low + 2 * run, length)
        left, right = Variable(low), Variable(middle)
        for place in kernel.loop(low, high):
            i, j = left.get(), right.get()
            # Without a branch, which would be mispredicted half the time.
            takes_right = (j < high) & (
                (i >= middle) | (load(source, 2 * j, int64) < load(source, 2 * i, int64))
            )
            store(target, 2 * place, load(source, 2 * select(takes_right, j, i), int64, 2))
            left.set(i + (~takes_right).to(int64))
            right.set(j + takes_right.to(int64))


def sort_kernel(outline: Outline) -> Kernel:
    body = Body(outline)
    kernel, axis = body.kernel, outline.reduced.index(True)
    at = next(number for number, op in enumerate(outline.ops) if op.kind == "sort")
    length, scratch = body.extents[axis], body.integer(outline.schedule.scratch, POINTER)
    for line in body.nested([a for a in range(len(outline.extents)) if a != axis], Point()):
        for i in kernel.loop(0, length):
            store(
                scratch,
                2 * i,
                key_of(body.run(range(at), line.at(axis, i))[outline.ops[at].args[0]]),
            )
            store(scratch, 2 * i + 1, i)
        source, target, run = map(
            Variable, (scratch, offset(scratch, length + 1, _PAIR), kernel.index(1))
        )
        with kernel.forever():
            old, new, size = source.get(), target.get(), run.get()
            kernel.leave_if(size >= length)
            _merge_runs(kernel, old, new, length, size)
            source.set(new)
            target.set(old)
            run.set(2 * size)
        ordered = source.get()
        for i in kernel.loop(0, length):
            body.run(
                range(at, len(outline.ops)), line.at(axis, i), {at: load(ordered, 2 * i + 1, int64)}
            )
    return kernel
