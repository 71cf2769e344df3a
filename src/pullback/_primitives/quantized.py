"""Products with a matrix of 8-bit or 4-bit codes, which have a scale for each block of a row.

The rows lie side by side in panels, so that a SIMD vector has one row in each lane. The codes are
fields of int32 words, the first in the lowest bits, as `(panels, blocks, words, rows)`. Each has a
bias of half its range, since x86 multiplies unsigned bytes with signed ones. Scales, and offsets if
there are any, are `(panels, blocks, rows)`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Primitive, Step, Tangents, Type
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import add, bitwise_and, cast, multiply, right_shift, subtract
from pullback._primitives.contraction import matmul, swap_last
from pullback._primitives.extern import DecomposableCall
from pullback._primitives.reductions import sum_
from pullback._primitives.views import all_batched, iota, move_axis, or_zeros, reshape
from pullback._support.dtypes import Array, accumulator_type, float32, int32

PANEL = 16  # rows, whose words fill a cache line
FUSED_ROWS = 2  # of an input, for which it does not pay to form the matrix


def dequantize(bits: int, codes: Node, scale: Node, *offset: Node) -> Node:
    """The matrix, in the type of its scales, or in float32 if they have half precision."""
    (panels, blocks, words, rows), count = codes.shape, 32 // bits
    shifts = reshape(multiply(cast(iota(count), int32), bits), (count, 1))
    low = right_shift(reshape(codes, (panels, blocks, words, 1, rows)), shifts)
    fields = subtract(bitwise_and(low, 2**bits - 1), 2 ** (bits - 1))
    dtype, shape = accumulator_type(scale.dtype), (panels, blocks, 1, 1, rows)
    factor, *addend = (reshape(cast(x, dtype), shape) for x in (scale, *offset))
    values = multiply(cast(fields, dtype), factor)
    values = add(values, *addend) if addend else values
    return reshape(move_axis(values, 4, 1), (panels * rows, blocks * words * count))


def _multiply_on_numpy(bits: int, x: Array, codes: Array, scale: Array, *offset: Array) -> Any:
    shifts = np.arange(0, 32, bits, dtype=np.int32)[:, None]
    fields = (codes[:, :, :, None] >> shifts & 2**bits - 1).astype(x.dtype) - 2 ** (bits - 1)
    values = fields * scale[:, :, None, None] + sum(y[:, :, None, None] for y in offset)
    return x @ np.moveaxis(values, 0, -2).reshape(x.shape[1], len(codes) * PANEL)


class QuantizedMatmul(Primitive):
    """`x @ dequantize(bits, *packed).T`, for panels of `PANEL` rows.

    In float32, a CPU with integer dot products first rounds each block of a row of `x` to twice
    the `bits`. Derivatives are those of the unrounded product.
    """

    def __call__(self, x: Node, *packed: Node, bits: int) -> Node:
        return self.bind((x, *packed), (bits,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        x, codes = inputs[:2]
        return (x.shape[0], codes.shape[0] * PANEL), x.dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        return partial(_multiply_on_numpy, *step.params)

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        if inputs[0].dtype is not float32:
            return QUANTIZED_CALL.decompose(inputs, params)[0]
        return QUANTIZED_CALL(*inputs, params=params)[0]

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, codes, *factors), (dx, _, *moves) = node.inputs, tangents
        terms = [(dx, factors)] if dx else []
        terms += [(x, list(map(or_zeros, moves, factors)))] if any(moves) else []
        parts = [matmul(a, swap_last(dequantize(node.params[0], codes, *b))) for a, b in terms]
        return add(*parts) if len(parts) > 1 else parts[0]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        x, *packed = all_batched(inputs, batched)
        (size, rows, depth), width = x.shape, packed[0].shape[1] * PANEL
        if not any(batched[1:]):  # fold the batch into the rows
            y = self.bind((reshape(x, (size * rows, depth)), *inputs[1:]), params)
            return reshape(y, (size, rows, width))
        joined = (reshape(y, (size * y.shape[1], *y.shape[2:])) for y in packed)
        return matmul(x, swap_last(reshape(dequantize(params[0], *joined), (size, width, depth))))

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        (rows, depth), width = inputs[0], step.shape[1]
        return int(max(rows // 32, 1) * depth * width)


class QuantizedCall(DecomposableCall):
    """What the compiler runs for that product."""

    may_stop = False

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (quantized_matmul.infer(inputs, params),), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda *arrays: [_multiply_on_numpy(*step.params, *arrays)]

    def decompose(self, inputs: Sequence[Node], params: Params) -> list[Node]:
        (rows, depth), weight = inputs[0].shape, dequantize(params[0], *inputs[1:])
        if type(rows) is int and rows <= FUSED_ROWS:
            return [sum_(multiply(reshape(inputs[0], (rows, 1, depth)), weight), [2])]
        return [matmul(inputs[0], swap_last(weight))]


quantized_matmul = QuantizedMatmul("quantized_matmul")
QUANTIZED_CALL = QuantizedCall("quantized_product")
