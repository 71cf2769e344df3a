"""A weight in 8 or 4 bits, with a scale for each block of its rows."""

import math
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._support.dtypes import Array
from pullback._support.pickling import pickles_as
from pullback._tensor.autocast import lower_type
from pullback._tensor.tensor import Tensor
from pullback.nn._module import Module

BLOCK = 32  # elements
FEW_ROWS = 2  # of an input, for which it does not pay to form the weight


class Packed(NamedTuple):
    """An element is its code times its block's scale, plus that block's offset if there are any.

    `codes` is `(rows, blocks, size)`. In int8, each is a code. In uint8, each has two plus 8: one
    of the block's first half in the low bits, and one of its second half in the high bits.
    """

    codes: Array
    scale: Array  # (rows, blocks, 1)
    offset: Array | None
    shape: tuple[int, ...]

    @classmethod
    def from_codes(
        cls, codes: Array, scale: Array, offset: Array | None, shape: tuple[int, ...], bits: int
    ) -> "Packed":
        if bits == 4:
            low, high = np.split((codes + 8).astype(np.uint8), 2, axis=2)
            codes = low | high << 4
        return cls(np.ascontiguousarray(codes), scale, offset, shape)


def round_to_blocks(weight: Array, bits: int, dtype: Any) -> Packed:
    """The scales have the type `dtype`. A row's last block is filled with zeros."""
    x: Array = weight.reshape(len(weight), -1).astype(np.float32)
    size = min(BLOCK, x.shape[1] + x.shape[1] % 2)
    x = np.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size)
    # The range of the codes is longer below zero, so that is where the largest element goes.
    extreme = np.take_along_axis(x, np.abs(x).argmax(axis=2, keepdims=True), axis=2)
    low, high = (-8, 7) if bits == 4 else (-127, 127)
    scale = (extreme / low).astype(dtype)
    codes = np.clip(np.rint(x / np.where(scale == 0, 1, scale.astype(np.float32))), low, high)
    # With the codes settled, least squares finds a scale that fits a little better.
    fit = np.vecdot(x, codes) / np.maximum(np.vecdot(codes, codes), 1)
    return Packed.from_codes(
        codes.astype(np.int8), fit[..., None].astype(dtype), None, weight.shape, bits
    )


@pickles_as("pullback.nn.Blocks")
class Blocks(Module):
    """Calling it gives the weight, in the type of its scales."""

    def __init__(self, packed: Packed, device: Any) -> None:
        self.codes = pb.asarray(packed.codes, device=device)
        self.scale = pb.asarray(packed.scale, device=device)
        self.offset = None if packed.offset is None else pb.asarray(packed.offset, device=device)
        self.shape = packed.shape

    def forward(self) -> Tensor:
        codes, (rows, blocks, size) = self.codes, self.codes.shape
        if codes.dtype == pb.uint8:
            shifts = pb.arange(0, 8, 4, dtype=pb.int32, device=codes.device)[:, None]
            halves = (codes[:, :, None].astype(pb.int32) >> shifts & 15) - 8
            codes = pb.reshape(halves, (rows, blocks, size := 2 * size))
        x = codes.astype(self.scale.dtype) * self.scale
        x = pb.reshape(x if self.offset is None else x + self.offset, (rows, blocks * size))
        return pb.reshape(x[:, : math.prod(self.shape[1:])], self.shape)

    def suits(self, x: Tensor) -> bool:
        """Whether `multiply` is quicker than a product with the weight, which is formed first."""
        rows, (_, blocks, size) = math.prod(x.shape[:-1]), self.codes.shape
        size *= 1 + (self.codes.dtype == pb.uint8)
        is_whole = x.shape[-1:] == self.shape[1:] == (blocks * size,) and size <= BLOCK
        is_plain = x.dtype == self.scale.dtype == lower_type(x.dtype) == pb.float32
        return (
            type(rows) is int and 0 < rows <= FEW_ROWS and is_whole and is_plain and size % 2 == 0
        )

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ weight.T`, with each scale applied once to two products, and no offset to any."""
        (rows, blocks, _), codes, offset = self.codes.shape, self.codes, self.offset
        parts, scale = pb.reshape(x, (-1, 1, blocks, 2, x.shape[-1] // blocks // 2)), self.scale
        first, second = parts[..., 0, :], parts[..., 1, :]
        if codes.dtype == pb.uint8:  # a byte is its low half plus 16 times its high half
            low, whole = (y.astype(x.dtype) for y in (codes.astype(pb.int32) & 15, codes))
            pairs = low * (first - second / 16) + whole * (second / 16)
            pairs = pairs - 8 * (first + second)
        else:
            halves = pb.reshape(codes, (rows, blocks, 2, -1)).astype(x.dtype)
            pairs = halves[:, :, 0] * first + halves[:, :, 1] * second
        y = pb.sum(pairs * scale, axis=(2, 3))
        if offset is not None:
            y = y + pb.sum(parts, axis=(1, 3, 4)) @ offset[..., 0].T
        return pb.reshape(y, (*x.shape[:-1], rows))

    def extra_repr(self) -> str:
        return f"{self.shape}, bits={4 if self.codes.dtype == pb.uint8 else 8}"
