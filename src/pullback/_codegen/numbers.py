"""How each element type is held in a kernel, and in memory.

A half is a float32 that has been rounded, and a complex number is a pair of reals. Halves are
converted with integer operations: LLVM's own conversions need a run-time library on some
CPUs, and flush subnormals on others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback._codegen.language import Kernel, Value, Variable, select
from pullback._support.dtypes import (
    HALF,
    KIND,
    DType,
    bfloat16,
    float16,
    float32,
    uint16,
    uint32,
    working_type,
)

HALVES = 32  # bytes in a vector. Every CPU with AVX2 has F16C, which converts float16


class Complex(NamedTuple):
    re: Value
    im: Value

    def __add__(self, other: Complex) -> Complex:  # type: ignore[override]
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex) -> Complex:  # type: ignore[override]
        return Complex(
            self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re
        )

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)


Number: TypeAlias = Any  # a Value or a Complex


def parts(x: Number) -> Sequence[Value]:
    return x if isinstance(x, Complex) else (x,)


def from_parts(values: Sequence[Value]) -> Number:
    return Complex(*values) if len(values) == 2 else values[0]


def each_part(f: Callable[..., Value], *numbers: Number) -> Number:
    return from_parts([f(*group) for group in zip(*map(parts, numbers), strict=True)])


class NumberVariable:
    """A `Variable` for each part of a number, with at least so many `lanes`."""

    def __init__(self, initial: Number, lanes: int = 1) -> None:
        self.parts = [Variable(x.widen(max(x.lanes, lanes))) for x in parts(initial)]

    def get(self) -> Number:
        return from_parts([variable.get() for variable in self.parts])

    def set(self, value: Number) -> None:
        for variable, part in zip(self.parts, parts(value), strict=True):
            variable.set(part)


def number(kernel: Kernel, value: Any, dtype: DType) -> Number:
    pair = (value.real, value.imag) if KIND[dtype] == "c" else (value,)
    return from_parts([kernel.constant(part, working_type(dtype)) for part in pair])


def decode(stored: Value, dtype: DType) -> Value:
    if dtype not in HALF:
        return stored
    if dtype is float16 and stored.kernel.vector_bytes >= HALVES:
        return stored.bits(float16).to(float32)
    bits = stored.to(uint32)
    if dtype is bfloat16:
        return (bits << 16).bits(float32)
    shifted = (bits & 0x7FFF) << 13
    normal = shifted + select(shifted >= 0x7C00 << 13, bits.like(224 << 23), 112 << 23)
    subnormal = ((shifted + (113 << 23)).bits(float32) - 2.0**-14).bits(uint32)
    return (select(shifted < 0x0400 << 13, subnormal, normal) | (bits & 0x8000) << 16).bits(float32)


def encode(x: Value, dtype: DType) -> Value:
    """Halves are rounded to the nearest, and ties to even."""
    if dtype not in HALF:
        return x
    if dtype is float16 and x.kernel.vector_bytes >= HALVES:
        return x.to(float16).bits(uint16)
    bits = x.bits(uint32)
    if dtype is bfloat16:
        nearest = bits + 0x7FFF + (bits >> 16 & 1)
        return (select(x.ne(x), bits | 0x400000, nearest) >> 16).to(uint16)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (abs(x) + 0.5).bits(uint32) - (126 << 23)  # the addition does the rounding
    finite = select(size < 113 << 23, subnormal, normal)
    beyond = select(x.ne(x), bits.like(0x7E00), 0x7C00)
    return (select(size < 143 << 23, finite, beyond) | (bits >> 16 & 0x8000)).to(uint16)


def round_to(x: Number, dtype: DType) -> Number:
    return decode(encode(x, dtype), dtype) if dtype in HALF else x
