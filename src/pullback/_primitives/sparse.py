"""Products with a real matrix in compressed sparse rows (CSR).

All three are partial derivatives of one trilinear form, the sum of `data[k] * x[column k, c] *
y[row k, c]` over the entries `k` and the columns `c`. Each takes two of its factors and has the
shape of the third, so the transpose of each is another of them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Primitive, Step, Tangents, Type, constant
from pullback._ir.sizes import Dim, Shape, size_hint
from pullback._primitives.arithmetic import add, cast, maximum, minimum, multiply
from pullback._primitives.extern import DecomposableCall
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.reductions import cumsum, sum_
from pullback._primitives.views import (
    all_batched,
    concat,
    iota,
    move_axis,
    narrow,
    reshape,
    zeros,
)
from pullback._support.dtypes import Array, int32, int64

DATA, X, Y = range(3)
SPARSITY = 4  # columns for each entry, from which a gradient is kept as the rows that it touches


class SparseProduct(Primitive):
    """Inputs: `indices`, `indptr`, and the other two factors in order. The parameter is the number
    of the matrix's columns. A malformed index gives any result, but stays within the arrays.
    """

    sized = (0,)

    def __init__(self, name: str, gives: int) -> None:
        super().__init__(name)
        self.gives, self.takes = gives, [role for role in (DATA, X, Y) if role != gives]

    def __call__(self, indices: Node, indptr: Node, a: Node, b: Node, columns: Dim) -> Node:
        return self.bind((indices, indptr, a, b), (columns,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        indices, indptr, _, dense = inputs
        width = dense.shape[1]
        shapes = indices.shape, (params[0], width), (indptr.size - 1, width)
        return shapes[self.gives], dense.dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        return partial(_multiply_on_numpy, step.params[0], self.gives)

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        if any(0 in x.shape for x in inputs):
            return zeros(*self.infer(tuple(inputs), params))
        return SPARSE_CALL(*inputs, params=(*params, self.gives))[0]

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (indices, indptr, a, b), (da, db) = node.inputs, tangents[2:]
        left = da and self(indices, indptr, da, b, *node.params)
        right = db and self(indices, indptr, a, db, *node.params)
        return add(left, right) if left and right else left or right

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        if all(linear[2:]):
            return super().transpose(node, cotangent, linear)
        factors = dict(zip(self.takes, node.inputs[2:], strict=True)) | {self.gives: cotangent}
        adjoint = PRODUCTS[self.takes[linear[3]]]
        operands = *node.inputs[:2], *(factors[x] for x in adjoint.takes)
        if adjoint.gives == X and SPARSITY * size_hint(operands[0].size) <= size_hint(*node.params):
            (part,) = SPARSE_CALL.decompose(operands, (*node.params, X))
        else:
            part = adjoint.bind(operands, node.params)
        return [part if is_linear else None for is_linear in linear]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        size = inputs[batched.index(True)].shape[0]
        if self.gives != DATA and not any(batched[:3]):  # fold the batch into the columns
            _, rows, width = inputs[3].shape
            wide = reshape(move_axis(inputs[3], 0, 1), (rows, size * width))
            product = self.bind((*inputs[:3], wide), params)
            return move_axis(reshape(product, (product.shape[0], size, width)), 1, 0)
        indices, indptr, *factors = all_batched(inputs, batched)
        pattern = _stack_diagonally(indices, indptr, params[0])
        joined = (reshape(x, (size * x.shape[1], *x.shape[2:])) for x in factors)
        product = self.bind((*pattern, *joined), (size * params[0],))
        length = (indices.shape[1], params[0], indptr.shape[1] - 1)[self.gives]
        return reshape(product, (size, length, *product.shape[1:]))

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return max(inputs[0][0] * inputs[3][1], math.prod(step.shape))


class SparseCall(DecomposableCall):
    """What the compiler runs for a product. Its parameters: the columns, and what it gives."""

    sized = (0,)

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (PRODUCTS[params[1]].infer(inputs, params),), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda *arrays: [_multiply_on_numpy(*step.params, *arrays)]

    def decompose(self, inputs: Sequence[Node], params: Params) -> list[Node]:
        """Into gathers and scatters."""
        (indices, indptr, a, b), (columns, gives) = inputs, params
        shape, dtype = PRODUCTS[gives].infer(tuple(inputs), params)
        if any(0 in x.shape for x in inputs):
            return [zeros(shape, dtype)]
        places = {X: _clamp(indices, columns - 1), Y: expand_indptr(indptr, indices.size)}
        if gives == DATA:
            return [sum_(multiply(gather(a, [places[X]], [0]), gather(b, [places[Y]], [0])), [1])]
        return [scatter_products(a, b, places[X + Y - gives], places[gives], shape[0])]


sddmm = SparseProduct("sddmm", DATA)  # a dense product, sampled at the entries
csr_rmatmul, csr_matmul = SparseProduct("csr_rmatmul", X), SparseProduct("csr_matmul", Y)
PRODUCTS, SPARSE_CALL = (sddmm, csr_rmatmul, csr_matmul), SparseCall("sparse_product")


def _multiply_on_numpy(columns: int, gives: int, *arrays: Array) -> Any:
    import scipy.sparse

    indices, indptr, a, b = arrays
    if gives == DATA:
        return np.einsum("kc,kc->k", a[indices], np.repeat(b, np.diff(indptr), axis=0))
    matrix = scipy.sparse.csr_array((a, indices, indptr), (len(indptr) - 1, columns))
    matrix.check_format()  # SciPy's own loops trust the indices
    return (matrix if gives == Y else matrix.T) @ b


def _stack_diagonally(indices: Node, indptr: Node, columns: Dim) -> tuple[Node, Node]:
    """The pattern of the block diagonal matrix of a batch."""
    (size, count), rows = indices.shape, indptr.shape[1] - 1

    def shift(x: Node, step: Dim) -> Node:
        offsets = multiply(reshape(iota(size), (size, 1)), constant(step, int64))
        return reshape(add(cast(x, int64), offsets), (x.size,))

    ends = shift(narrow(indptr, 1, 1, rows), count)
    return shift(indices, columns), concat([zeros((1,), int64), ends], 0)


def _clamp(index: Node, most: Dim) -> Node:
    return minimum(maximum(cast(index, int64), 0), constant(most, int64))


def expand_indptr(indptr: Node, count: Dim) -> Node:
    """The row of each of `count` entries: the number of rows that end at or before it."""
    if count == 0 or indptr.size == 1:
        return zeros((count,), int64)
    ends = _clamp(narrow(indptr, 0, 1, indptr.size - 2), count)
    marks = scatter(zeros((count + 1,), int32), constant(1, int32), [ends], [0], add)
    return cumsum(cast(narrow(marks, 0, 0, count), int64), 0)


def scatter_products(data: Node, x: Node, sources: Node, targets: Node, rows: Dim) -> Node:
    """A product in coordinates: each entry adds its multiple of a row of `x` to one of `rows`."""
    terms = multiply(reshape(data, (data.size, 1)), gather(x, [sources], [0]))
    return scatter(zeros((rows, x.shape[1]), x.dtype), terms, [targets], [0], add)
