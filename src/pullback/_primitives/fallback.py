"""Slow, careful paths that run only where the fast one has failed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Step
from pullback._primitives.arithmetic import isnan, mul_no_nan, where
from pullback._primitives.contraction import Matmul, matmul
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.reductions import sum_
from pullback._primitives.views import reshape

# `where(condition, x, 0)`, for a condition that is seldom true. If that is constant along the axes
# of a sum, the kernel tests it first, and skips the whole loop.
rarely = Elementwise("rarely", lambda condition, x: np.where(condition, x, x.dtype.type(0)), "f")


def sum_if(condition: Node, x: Node, axes: Sequence[int]) -> Node:
    """The sum, with its axes kept, where `condition` holds. Elsewhere it is 0, and is free."""
    return sum_(rarely(condition, x), axes, True)


class MaskedMatmul(Matmul):
    """A real matmul in whose derivatives zero times infinity or NaN is zero.

    If it `absorbs`, that holds for its value too.
    """

    def __init__(self, name: str, absorbs: bool) -> None:
        super().__init__(name)
        self.absorbs = absorbs

    def of_tangents(self, a: Node, b: Node) -> Node:
        return matmul_no_nan(a, b)

    def numpy(self, step: Step) -> Callable[..., Any]:
        return _matmul_no_nan if self.absorbs else super().numpy(step)

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        a, b = inputs
        fast = matmul(a, b)
        if not self.absorbs:
            return fast
        *stack, m, n = fast.shape
        terms = mul_no_nan(reshape(a, (*a.shape, 1)), reshape(b, (*stack, 1, *b.shape[-2:])))
        again = sum_if(reshape(isnan(fast), (*stack, m, 1, n)), terms, [a.ndim - 1])
        return where(isnan(fast), reshape(again, fast.shape), fast)


def _matmul_no_nan(a: Any, b: Any) -> Any:
    result = a @ b
    for *stack, row in np.argwhere(np.isnan(result).any(-1)):
        left, right = a[*stack, row][:, None], b[*stack]
        result[*stack, row] = np.where((left == 0) | (right == 0), 0, left * right).sum(0)
    return result.astype(a.dtype, copy=False)


matmul_no_nan = MaskedMatmul("matmul_no_nan", absorbs=True)
masked_matmul = MaskedMatmul("masked_matmul", absorbs=False)  # for a result that is masked later
