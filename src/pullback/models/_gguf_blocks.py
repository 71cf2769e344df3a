"""GGUF's quantised types, rearranged into blocks that have a scale each. No value changes."""

from collections.abc import Callable

import numpy as np

from pullback._support.dtypes import Array
from pullback.nn._blocks import Codes


def _fields(rows: Array, *sizes: int) -> list[Array]:
    """Each is `(rows, blocks, size)`, for blocks that have fields of these sizes in bytes."""
    return np.split(rows.reshape(len(rows), -1, sum(sizes)), np.cumsum(sizes)[:-1], axis=2)


def _halves(field: Array) -> Array:
    return np.ascontiguousarray(field).view("<f2")


def _spread(field: Array, run: int, bits: int) -> Array:
    """The lowest `bits` of each byte in a `run` come first, then the next bits, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values = field.reshape(*field.shape[:2], -1, 1, run) >> shifts & (1 << bits) - 1
    return values.reshape(*field.shape[:2], -1)


def _pack(codes: Array, scale: Array, offset: Array | None = None, bits: int = 8) -> Codes:
    """`codes` has signed integers, and the others a number for each block."""
    rows, scale = len(codes), scale.reshape(len(scale), -1)
    offset = None if offset is None else offset.reshape(scale.shape)
    shape = rows, codes[0].size
    return Codes(codes.reshape(*scale.shape, -1), scale, offset, shape, bits, widens=True)


def _signed(values: Array, zero: int) -> Array:
    return values.astype(np.int8) - np.int8(zero)


def _q8_0(rows: Array) -> Codes:
    scale, codes = _fields(rows, 2, 32)
    return _pack(codes.view(np.int8), _halves(scale))


def _q4_0(rows: Array) -> Codes:
    scale, codes = _fields(rows, 2, 16)
    return _pack(_signed(_spread(codes, 16, 4), 8), _halves(scale), bits=4)


def _q5_0(rows: Array) -> Codes:
    scale, high, low = _fields(rows, 2, 4, 16)
    return _pack(_signed(_spread(low, 16, 4) | _spread(high, 1, 1) << 4, 16), _halves(scale))


def _scale_sub_blocks(both: Array, sixes: Array) -> tuple[Array, Array]:
    """The scales and the offsets of eight blocks, from two factors and 6 bits for each."""
    scales, least, rest = np.split(sixes, 3, axis=2)
    scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=2)
    least = np.concatenate([least & 63, rest >> 4 | least >> 6 << 4], axis=2)
    factors = _halves(both).astype(np.float32)
    return factors[..., :1] * scales, -factors[..., 1:] * least


def _q4_k(rows: Array) -> Codes:
    both, sixes, codes = _fields(rows, 4, 12, 128)
    scale, offset = _scale_sub_blocks(both, sixes)
    return _pack(_signed(_spread(codes, 32, 4), 8), scale, offset + 8 * scale, bits=4)


def _q5_k(rows: Array) -> Codes:
    both, sixes, high, low = _fields(rows, 4, 12, 32, 128)
    codes = _spread(low, 32, 4) | _spread(high, 32, 1) << 4
    return _pack(_signed(codes, 0), *_scale_sub_blocks(both, sixes))


def _q6_k(rows: Array) -> Codes:
    low, high, scales, factor = _fields(rows, 128, 64, 16, 2)
    codes = _spread(low, 64, 4) | _spread(high, 32, 2) << 4
    return _pack(_signed(codes, 32), _halves(factor).astype(np.float32) * scales.view(np.int8))


UNPACKERS: dict[str, Callable[[Array], Codes]] = {
    "Q8_0": _q8_0, "Q4_0": _q4_0, "Q5_0": _q5_0, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k,
}  # fmt: skip
