"""Householder reflections for the SVD of a small matrix, where LAPACK's calls cost too much.

As in LAPACK, `H = I - tau v v^H`, and `H^H x` is a real multiple of a unit vector.
A line of a matrix lies as its real parts and then its imaginary parts, each padded with zeros to
whole panels. A reflector is zero before its start, so no loop needs a mask.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from pullback._codegen.elementwise import multiply_add
from pullback._codegen.language import (
    Operand,
    Value,
    Variable,
    lesser,
    load,
    math_op,
    offset,
    select,
    store,
)
from pullback._codegen.numbers import Complex, Number, each_part, from_parts, parts
from pullback._codegen.vectors import lane_sums
from pullback._support.dtypes import DType, part_count, real_of

PANEL = 2  # vectors of each line, which are worked on together while they are in L1


def negligible(dtype: DType) -> float:
    """A shorter column counts as zero, since the squares of its elements lose their digits."""
    limits = np.finfo(dtype)
    return float(np.sqrt(limits.tiny / limits.eps))


def _conjugate(x: Number) -> Number:
    return Complex(x.re, -x.im) if isinstance(x, Complex) else x


class _Lines(NamedTuple):
    start: Value
    length: Value  # padded
    dtype: DType
    lanes: int

    def line(self, number: Operand) -> "_Lines":
        """They lie an odd number of vectors apart, or those of a panel would evict each other."""
        pitch = self.length * part_count(self.dtype) + self.lanes
        return self._replace(start=offset(self.start, pitch * number, real_of(self.dtype)))

    def get(self, at: Value, lanes: int = 1) -> Number:
        real, count = real_of(self.dtype), part_count(self.dtype)
        return from_parts(
            [load(self.start, p * self.length + at, real, lanes) for p in range(count)]
        )

    def put(self, at: Value, x: Number) -> None:
        for number, part in enumerate(parts(x)):
            store(self.start, number * self.length + at, part)

    def vectors(self, first: Operand = 0) -> Iterator[Value]:
        return self.start.kernel.loop(first & -self.lanes, self.length, self.lanes)  # type: ignore[operator]

    def zero(self, lanes: int = 1) -> Number:
        zero = self.start.kernel.constant(0, real_of(self.dtype), lanes)
        return from_parts([zero] * part_count(self.dtype))

    def clear(self) -> None:
        for at in self.vectors():
            self.put(at, self.zero(self.lanes))

    def panels(self, first: Operand = 0) -> Iterator[list[Value]]:
        width = PANEL * self.lanes
        for at in self.start.kernel.loop(first & -width, self.length, width):  # type: ignore[operator]
            yield [at + vector for vector in range(0, width, self.lanes)]

    def dot(self, other: "_Lines", first: Value) -> Number:
        """Of this one's conjugate with the other."""
        total = _InnerProduct(self.zero(self.lanes))
        for at in self.vectors(first):
            total.add(self.get(at, self.lanes), other.get(at, self.lanes))
        return from_parts(lane_sums(parts(total.get())))

    def gather(self, panel: list[Value], weights: "_Lines", *span: Value) -> list[Number]:
        """The sum of some lines, each times the conjugate of its weight."""
        totals = [_InnerProduct(self.zero(self.lanes)) for _ in panel]
        for number in self.start.kernel.loop(*span):
            weight = weights.get(number)
            for at, total in zip(panel, totals, strict=True):
                total.add(weight, self.line(number).get(at, self.lanes))
        return [total.get() for total in totals]

    def spread(
        self, panel: list[Value], what: list[Number], weights: "_Lines", *span: Value
    ) -> None:
        """Add to each of some lines `what` times its weight."""
        for number in self.start.kernel.loop(*span):
            line, weight = self.line(number), weights.get(number)
            for at, x in zip(panel, what, strict=True):
                line.put(at, multiply_add(x, weight, line.get(at, self.lanes)))

    def reflect(self, panel: list[Value], v: "_Lines", tau: Number, *span: Value) -> None:
        """Apply `H`, with an element of `v` for each line."""
        self.spread(panel, [-tau * x for x in self.gather(panel, v, *span)], v, *span)


class _InnerProduct:
    """Of `conj(x) * y`. Each product of parts has its own sum, so that none waits for another."""

    def __init__(self, zero: Number) -> None:
        self.totals = [Variable(part) for part in parts(zero) for _ in parts(zero)]

    def add(self, x: Number, y: Number) -> None:
        for (a, b), total in zip(product(parts(x), parts(y)), self.totals, strict=True):
            total.set(multiply_add(a, b, total.get()))

    def get(self) -> Number:
        sums = [total.get() for total in self.totals]
        return from_parts([sums[0] + sums[3], sums[1] - sums[2]] if sums[1:] else sums)


def _reflector(x: _Lines, first: Value, length: Value) -> Number:
    """Turn `x`, which is zero before `first`, into `v`. Stores the length, and gives `tau`."""
    alpha, real = x.get(first), real_of(x.dtype)
    re, *im = parts(alpha)
    x.put(first, from_parts([re.like(0), *im]))
    rest = parts(x.dot(x, first))[0]
    norm = math_op("sqrt", rest + re * re)
    idle = rest.eq(0) | (norm < negligible(real))
    beta = select(idle, re, -math_op("copysign", norm, re))
    store(length, 0, beta)
    gap = from_parts([re - beta, *im])
    square = parts(gap * _conjugate(gap))[0]
    factor = each_part(lambda part: select(idle, 0, part / square), _conjugate(gap))
    for at in x.vectors(first):
        x.put(at, x.get(at, x.lanes) * factor)
    x.put(first, from_parts([re.like(1), *(part.like(0) for part in im)]))
    return each_part(lambda part: select(idle, 0, -part / beta), gap)


def _scalar(pointer: Value, at: Value, dtype: DType) -> Number:
    element = offset(pointer, at, dtype)
    return from_parts([load(element, part, real_of(dtype)) for part in range(part_count(dtype))])


def _put_scalar(pointer: Value, at: Value, dtype: DType, x: Number) -> None:
    for number, part in enumerate(parts(x)):
        store(offset(pointer, at, dtype), number, part)


def bidiagonalise(dtype: DType, lanes: int, *operands: Value) -> None:
    """Reduce a tall matrix, which is read with these strides.

    It leaves the reflectors of each side, with their `tau`, and the two diagonals. Those of the
    right side give the conjugates of its singular vectors.
    """
    a, down, across, m, n, *banks, left_taus, right_taus, diagonal, above, spare = operands
    kernel, real, lines = a.kernel, real_of(dtype), partial(_Lines, dtype=dtype, lanes=lanes)
    left, right = lines(*banks[:2]), lines(*banks[2:])
    weights = lines(spare, right.length)
    for j in kernel.loop(0, n):
        (column := left.line(j)).clear()
        for i in kernel.loop(0, m):
            column.put(i, _scalar(a, i * down + j * across, dtype))
    for j in kernel.loop(0, n):
        v, u = left.line(j), right.line(j)
        for i in kernel.loop(j & -PANEL * lanes, j):  # the finished rows hold leftovers
            v.put(i, v.zero())
        tau = _reflector(v, j, offset(diagonal, j, real))
        _put_scalar(left_taus, j, dtype, tau)
        with kernel.when(j + 1 < n):
            u.clear()
            for c in kernel.loop(j + 1, n):
                weights.put(c, weight := -_conjugate(tau) * v.dot(left.line(c), j))
                u.put(c, left.line(c).get(j) + weight)
            # With its row as it lies, this reflects the transpose.
            tau = _reflector(u, j + 1, offset(above, j, real))
            _put_scalar(right_taus, j, dtype, tau)
            for panel in left.panels(j + 1):
                left.spread(panel, [v.get(at, lanes) for at in panel], weights, j + 1, n)
                left.reflect(panel, u, _conjugate(tau), j + 1, n)


def multiply_out(dtype: DType, lanes: int, *operands: Value) -> None:
    """The first `n` columns, of `m` rows, of the product of one side's reflectors. The first of
    those starts at row `shift`.
    """
    result, m, n, bank, length, taus, shift, spare = operands
    kernel, width = result.kernel, PANEL * lanes
    reflectors = _Lines(bank, length, dtype, lanes)
    rows = _Lines(spare, n + width - 1 & -width, dtype, lanes)
    for i in kernel.loop(0, m):
        rows.line(i).clear()
    for i in kernel.loop(0, n):
        store(rows.line(i).start, i, kernel.constant(1, real_of(dtype)))
    for panel in rows.panels():
        end = lesser(panel[0] + width, n)  # a reflector that starts past here meets only zeros
        for step in kernel.loop(shift, end):
            j = end - 1 - step
            rows.reflect(panel, reflectors.line(j), _scalar(taus, j, dtype), j + shift, m)
    for j in kernel.loop(0, n):
        for i in kernel.loop(0, m):
            _put_scalar(result, j * m + i, dtype, rows.line(i).get(j))
