"""What the attention kernels of the CPU and of GPUs have in common."""

import numpy as np

from pullback._codegen.body import Body, Point
from pullback._codegen.language import Value, lesser, select
from pullback._codegen.spec import KernelSpec
from pullback._ir.loop_ops import ATTEND, STORE
from pullback._loops.heuristics.attention import LIMIT, MEAN
from pullback._loops.ir import ATTENTION_LOOPS


class AttentionBody(Body):
    """Its loops `m`, `n`, `d` and `e` run over queries, keys, and features of keys and values."""

    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.m, self.n, self.d, self.e = range(len(self.extents))[-ATTENTION_LOOPS:]
        results = {at: op for at, op in enumerate(self.ops) if op.opcode is ATTEND}
        stores = (at for at, op in enumerate(self.ops) if op.opcode is STORE)
        self.stores = {results[self.ops[at].args[-1]].attr: at for at in stores}
        self.dtype, self.inputs = next((op.dtype, op.args) for op in results.values())
        self.has_bias = len(self.inputs) in (LIMIT + 2, MEAN + 2)  # as its last input

    def read(self, which: int, point: Point) -> Value:
        value: Value = self.value(self.inputs[which], point)
        return value

    def put(self, result: int, point: Point, value: Value) -> None:
        """Store one of its results, unless nothing needs that."""
        if (at := self.stores.get(result)) is not None:
            self.run([*self.ops[at].indices, at], point, {self.ops[at].args[-1]: value})

    def add_bias(self, score: Value, point: Point) -> Value:
        """A bias near the lowest number masks even a NaN. Infinity counts as the largest number."""
        bias, largest = self.read(-1, point), float(np.finfo(score.dtype).max)
        return select(bias <= -largest / 2, bias, lesser(largest, score + bias))
