"""A weight in 8 or 4 bits, with a scale for each block of its rows."""

import math
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._ir.node import data
from pullback._primitives.quantized import PANEL, dequantize, quantized_matmul
from pullback._support.devices import CPU
from pullback._support.dtypes import Array, DType, accumulator_type
from pullback._support.memory import copy_to_slab
from pullback._support.options import options
from pullback._support.pickling import pickles_as
from pullback._tensor.autocast import lower_type
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._module import Module

BLOCKS = 8, 16, 32  # elements. The shorter ones are for rows that are no longer


class Codes(NamedTuple):
    """An element is its code times its block's scale, plus that block's offset if there are any."""

    codes: Array  # (rows, blocks, size), in int8
    scale: Array  # (rows, blocks)
    offset: Array | None
    shape: tuple[int, ...]
    bits: int
    widens: bool = False  # whether scales in half precision give a weight in float32


def cut_into_blocks(matrix: Array) -> Array:
    """`(rows, blocks, size)`. A row's last block is filled with zeros."""
    x = matrix.reshape(len(matrix), -1)
    size = next((size for size in BLOCKS if size >= x.shape[1]), BLOCKS[-1])
    return np.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size)


def round_to_blocks(weight: Array, bits: int, dtype: Any) -> Codes:
    """The scales have the type `dtype`."""
    x = cut_into_blocks(weight).astype(np.float32)
    # The range of the codes is longer below zero, so that is where the largest element goes.
    extreme = np.take_along_axis(x, np.abs(x).argmax(axis=2, keepdims=True), axis=2)
    low, high = (-8, 7) if bits == 4 else (-127, 127)
    scale = (extreme / low).astype(dtype)
    codes = np.clip(np.rint(x / np.where(scale == 0, 1, scale.astype(np.float32))), low, high)
    # With the codes settled, least squares finds a scale that fits a little better.
    fit = np.vecdot(x, codes) / np.maximum(np.vecdot(codes, codes), 1)
    return Codes(codes.astype(np.int8), fit.astype(dtype), None, weight.shape, bits)


def _pack_words(codes: Array, bits: int) -> Array:
    fields: Array = codes.view(np.uint8) + 2 ** (bits - 1)
    fields = fields[..., ::2] | fields[..., 1::2] << 4 if bits == 4 else fields
    return np.ascontiguousarray(fields).view("<i4")


def _stack_panels(x: Array, device: Any) -> Tensor:
    """Rows side by side, along a last axis. The last panel is filled with zeros."""
    rows = min(len(x), PANEL)
    if len(x) % rows:
        x = np.pad(x, [(0, -len(x) % rows), *[(0, 0)] * (x.ndim - 1)])
    panels = np.moveaxis(x.reshape(-1, rows, *x.shape[1:]), 1, -1)
    return pb.asarray(wrap(data(copy_to_slab(panels), device=CPU)), device=device or options.device)


@pickles_as("pullback.nn.Blocks")
class Blocks(Module):
    """Calling it gives the weight.

    `_primitives/quantized.py` describes the layout of its buffers.
    """

    def __init__(self, given: Codes, device: Any) -> None:
        self.codes = _stack_panels(_pack_words(given.codes, given.bits), device)
        self.scale = _stack_panels(given.scale, device)
        self.offset = None if given.offset is None else _stack_panels(given.offset, device)
        self.shape, self.bits, self.widens = given.shape, given.bits, given.widens

    @property
    def _weight_type(self) -> DType:
        return accumulator_type(self.scale.dtype) if self.widens else self.scale.dtype

    def _list_nodes(self) -> list[Any]:
        return [node_of(x) for x in (self.codes, self.scale, self.offset) if x is not None]

    def forward(self) -> Tensor:
        padded = pb.astype(wrap(dequantize(self.bits, *self._list_nodes())), self._weight_type)
        return pb.reshape(padded[: self.shape[0], : math.prod(self.shape[1:])], self.shape)

    def suits(self, x: Tensor) -> bool:
        """Whether `multiply` takes it."""
        is_plain = x.dtype == self._weight_type == lower_type(x.dtype) == pb.float32
        return is_plain and x.shape[-1:] == self.shape[1:] and self.shape[0] >= PANEL

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ weight.T`, without forming the weight."""
        (count, depth), (_, blocks, words, _) = self.shape, self.codes.shape
        rows = pb.reshape(x, (math.prod(x.shape[:-1]), depth))
        if missing := blocks * words * 32 // self.bits - depth:
            rows = pb.pad(rows, ((0, 0), (0, missing)))
        y = wrap(quantized_matmul(node_of(rows), *self._list_nodes(), bits=self.bits))
        return pb.reshape(y if y.shape[1] == count else y[:, :count], (*x.shape[:-1], count))

    def extra_repr(self) -> str:
        return f"{self.shape}, bits={self.bits}"
