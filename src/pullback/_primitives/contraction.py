"""The matmul primitive."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Primitive, Step, Tangents, Type
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import add, conjugate
from pullback._primitives.views import all_batched, move_axis, reshape
from pullback._support.dtypes import HALF


def swap_last(x: Node) -> Node:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


class Matmul(Primitive):
    """`(..., m, k) @ (..., k, n)`, where the leading axes are the same on both sides."""

    def __call__(self, a: Node, b: Node) -> Node:
        return self.bind((a, b))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        a, b = inputs
        if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
            raise ValueError(f"matmul: the sizes differ: {a.shape} @ {b.shape}")
        return (*a.shape[:-1], b.shape[-1]), a.dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        if step.dtype in HALF:
            return lambda a, b: (a.astype(np.float32) @ b.astype(np.float32)).astype(step.dtype)
        return np.matmul

    def of_tangents(self, a: Node, b: Node) -> Node:
        """The matmul that its derivatives use."""
        return self(a, b)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (a, b), (da, db) = node.inputs, tangents
        left, right = da and self.of_tangents(da, b), db and self.of_tangents(a, db)
        return add(left, right) if left and right else left or right

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        a, b = node.inputs
        if all(linear):
            return super().transpose(node, cotangent, linear)
        if linear[0]:
            return [self.of_tangents(cotangent, conjugate(swap_last(b))), None]
        return [None, self.of_tangents(conjugate(swap_last(a)), cotangent)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        a, b = inputs
        if not batched[1]:  # fold the batch into the rows, for one larger matmul
            size, *stack, m, k = a.shape
            rows = reshape(move_axis(a, 0, len(stack)), (*stack, size * m, k))
            product = reshape(self(rows, b), (*stack, size, m, b.shape[-1]))
            return move_axis(product, len(stack), 0)
        if not batched[0] and b.shape[-1] == 1:
            return swap_last(self.batch([swap_last(b), swap_last(a)], [True, False], ()))
        return self(*all_batched(inputs, batched))

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        multiplications: int = math.prod(step.shape) * inputs[0][-1]
        return max(multiplications // 32, *map(math.prod, (step.shape, *inputs)))


matmul = Matmul("matmul")
