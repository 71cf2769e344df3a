"""Stockham's passes, on lines that lie side by side in the lanes of vectors."""

import cmath
import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from pullback._codegen.language import (
    Operand,
    Value,
    Variable,
    load,
    math_op,
    offset,
    select,
    store,
)
from pullback._support.dtypes import DType


class SplitComplex(NamedTuple):
    """A complex number, with the plainest arithmetic."""

    re: Value
    im: Value

    def plus(self, other: "SplitComplex") -> "SplitComplex":
        return SplitComplex(self.re + other.re, self.im + other.im)

    def minus(self, other: "SplitComplex") -> "SplitComplex":
        return SplitComplex(self.re - other.re, self.im - other.im)

    def times(self, re: Operand, im: Operand) -> "SplitComplex":
        return SplitComplex(
            math_op("fmuladd", self.re, re, -(self.im * im)),
            math_op("fmuladd", self.re, im, self.im * re),
        )

    def add_scaled(self, other: "SplitComplex", factor: Operand) -> "SplitComplex":
        return SplitComplex(
            *(math_op("fmuladd", y, factor, x) for x, y in zip(self, other, strict=True))
        )

    def rotate(self) -> "SplitComplex":
        """Times -i."""
        return SplitComplex(self.im, -self.re)


def transform(xs: Sequence[SplitComplex]) -> list[SplitComplex]:
    """Straight code for a power of two, or for an odd length."""
    if (n := len(xs)) % 2:
        return _transform_odd(xs)
    evens, odds = transform(xs[::2]), transform(xs[1::2])
    for k in range(1, n // 2):
        w = cmath.exp(-2j * math.pi * k / n)
        odds[k] = odds[k].rotate() if 4 * k == n else odds[k].times(w.real, w.imag)
    return [*map(SplitComplex.plus, evens, odds), *map(SplitComplex.minus, evens, odds)]


def _transform_odd(xs: Sequence[SplitComplex]) -> list[SplitComplex]:
    """The results `k` and `n - k` share their sums of cosines and of sines."""
    n, half = len(xs), range(1, len(xs) // 2 + 1)
    sums, differences = (
        [f(xs[j], xs[-j]) for j in half] for f in (SplitComplex.plus, SplitComplex.minus)
    )
    ys = [reduce(SplitComplex.plus, sums, xs[0])] * n
    for k in half:
        angles = [2 * math.pi * (j * k % n) / n for j in half]
        even, odd = xs[0], SplitComplex(*(x * math.sin(angles[0]) for x in differences[0]))
        for at, angle in enumerate(angles):
            even = even.add_scaled(sums[at], math.cos(angle))
            odd = odd.add_scaled(differences[at], math.sin(angle)) if at else odd
        ys[k], ys[-k] = even.plus(odd.rotate()), even.minus(odd.rotate())
    return ys


class Signal(NamedTuple):
    """Memory with a vector of real parts, and one of imaginary parts, for each point."""

    start: Value
    dtype: DType
    lanes: int

    def move(self, points: Operand) -> "Signal":
        return self._replace(start=offset(self.start, points * (2 * self.lanes), self.dtype))

    def get(self, at: Operand) -> SplitComplex:
        places = ((2 * at + part) * self.lanes for part in (0, 1))
        return SplitComplex(*(load(self.start, x, self.dtype, self.lanes) for x in places))

    def set(self, at: Operand, x: SplitComplex) -> None:
        for part, value in enumerate(x):
            store(self.start, (2 * at + part) * self.lanes, value)

    def look_up(self, table: Value, at: Operand) -> SplitComplex:
        """A complex number that all lanes share."""
        return SplitComplex(*(load(table, 2 * at + part, self.dtype) for part in (0, 1)))


def run_pass(x: Signal, y: Signal, radix: int, rest: Value, done: Value, twiddles: Value) -> None:
    """The radices of the earlier passes multiply to `done`, and of the later ones to `rest`."""
    kernel = rest.kernel
    for p in kernel.loop(0, rest):
        factors = [x.look_up(twiddles, p * radix + k) for k in range(1, radix)]
        for q in kernel.loop(0, done):
            source, target = x.move(q + done * p), y.move(q + done * radix * p)
            first, *others = transform([source.get(done * rest * j) for j in range(radix)])
            target.set(0, first)
            for k, (result, factor) in enumerate(zip(others, factors, strict=True), 1):
                target.set(done * k, result.times(*factor))


def run_odd_pass(
    x: Signal, y: Signal, radix: Value, rest: Value, done: Value, twiddles: Value, matrix: Value
) -> None:
    """The same for any odd radix, with the first half of the rows of its `matrix`."""
    kernel, zero = rest.kernel, rest.kernel.constant(0, x.dtype, x.lanes)
    for p in kernel.loop(0, rest):
        for q in kernel.loop(0, done):
            source, target = x.move(q + done * p), y.move(q + done * radix * p)
            for k in kernel.loop(0, radix + 1 >> 1):
                sums = [Variable(zero) for _ in range(4)]
                for j in kernel.loop(0, radix):
                    term, root = source.get(done * rest * j), x.look_up(matrix, k * radix + j)
                    for at, total in enumerate(sums):
                        total.set(math_op("fmuladd", term[at % 2], root[at // 2], total.get()))
                even, odd = (SplitComplex(a.get(), b.get()) for a, b in (sums[:2], sums[2:]))
                for row, f in (
                    (k, SplitComplex.minus),
                    (select(k > 0, radix - k, 0), SplitComplex.plus),
                ):
                    factor = x.look_up(twiddles, p * radix + row)
                    target.set(done * row, f(even, odd.rotate()).times(*factor))
