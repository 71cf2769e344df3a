"""Householder reflections for the SVD of a small matrix, where LAPACK's own wait on their calls.

As in LAPACK, `H = I - tau v v^H`, and `H^H x` is a real multiple of a unit vector.
A column lies as its real parts and then its imaginary parts, each padded with zeros to whole
vectors. A reflector is zero before its start, so no loop needs a mask.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pullback._graph.dtypes import DType, real_of
from pullback._kernel.elementwise import multiply_add
from pullback._kernel.language import (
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
from pullback._kernel.numbers import Complex, Number, each_part, joined, part_count, parts
from pullback._kernel.vectors import lane_sums


def negligible(dtype: DType) -> float:
    """A shorter column counts as zero, since the squares of its elements lose their digits."""
    limits = np.finfo(dtype)
    return float(np.sqrt(limits.tiny / limits.eps))


def _conjugate(x: Number, sign: Operand = -1) -> Number:
    return Complex(x.re, x.im * sign) if isinstance(x, Complex) else x


class _Columns(NamedTuple):
    start: Value
    length: Value  # padded
    dtype: DType
    lanes: int

    def column(self, number: Value) -> "_Columns":
        return self._replace(start=offset(self.start, number * self.length, self.dtype))

    def get(self, at: Value, lanes: int = 1) -> Number:
        real, count = real_of(self.dtype), part_count(self.dtype)
        return joined([load(self.start, p * self.length + at, real, lanes) for p in range(count)])

    def put(self, at: Value, x: Number) -> None:
        for number, part in enumerate(parts(x)):
            store(self.start, number * self.length + at, part)

    def vectors(self, first: Operand = 0) -> Iterator[Value]:
        return self.start.kernel.loop(first & -self.lanes, self.length, self.lanes)  # type: ignore[operator]

    def zero(self, lanes: int = 1) -> Number:
        zero = self.start.kernel.constant(0, real_of(self.dtype), lanes)
        return joined([zero] * part_count(self.dtype))

    def clear(self) -> None:
        for at in self.vectors():
            self.put(at, self.zero(self.lanes))

    def add(self, other: "_Columns", factor: Number, first: Value) -> None:
        for at in self.vectors(first):
            self.put(at, multiply_add(other.get(at, self.lanes), factor, self.get(at, self.lanes)))

    def dot(self, other: "_Columns", first: Value) -> Number:
        """Of this one's conjugate with the other. Each product of parts has its own sum."""
        pairs = [
            (p, q) for p in range(part_count(self.dtype)) for q in range(part_count(self.dtype))
        ]
        totals = [Variable(parts(self.zero(self.lanes))[0]) for _ in pairs]
        for at in self.vectors(first):
            x, y = parts(self.get(at, self.lanes)), parts(other.get(at, self.lanes))
            for (p, q), total in zip(pairs, totals, strict=True):
                total.set(multiply_add(x[p], y[q], total.get()))
        sums = [total.get() for total in totals]
        return joined(lane_sums([sums[0] + sums[3], sums[1] - sums[2]] if sums[1:] else sums))

    def reflect(self, columns: Iterator[Value], v: "_Columns", tau: Number, first: Value) -> None:
        for number in columns:
            column = self.column(number)
            column.add(v, -tau * v.dot(column, first), first)


def _reflector(x: _Columns, first: Value, length: Value) -> Number:
    """Turn `x`, which is zero before `first`, into `v`. Stores the length, and gives `tau`."""
    alpha, real = x.get(first), real_of(x.dtype)
    re, *im = parts(alpha)
    x.put(first, joined([re.like(0), *im]))
    rest = parts(x.dot(x, first))[0]
    norm = math_op("sqrt", rest + re * re)
    idle = rest.eq(0) | (norm < negligible(real))
    beta = select(idle, re, -math_op("copysign", norm, re))
    store(length, 0, beta)
    gap = joined([re - beta, *im])
    square = parts(gap * _conjugate(gap))[0]
    factor = each_part(lambda part: select(idle, 0, part / square), _conjugate(gap))
    for at in x.vectors(first):
        x.put(at, x.get(at, x.lanes) * factor)
    x.put(first, joined([re.like(1), *(part.like(0) for part in im)]))
    return each_part(lambda part: select(idle, 0, -part / beta), gap)


def _scalar(pointer: Value, at: Value, dtype: DType) -> Number:
    element = offset(pointer, at, dtype)
    return joined([load(element, part, real_of(dtype)) for part in range(part_count(dtype))])


def _put_scalar(pointer: Value, at: Value, dtype: DType, x: Number) -> None:
    for number, part in enumerate(parts(x)):
        store(offset(pointer, at, dtype), number, part)


def bidiagonalise(dtype: DType, lanes: int, *operands: Value) -> None:
    """Reduce a tall matrix, which is read with these strides, and conjugated if `sign` is -1.

    It leaves the reflectors of each side, with their `tau`, and the two diagonals.
    """
    a, down, across, sign, m, n, *banks, left_taus, right_taus, diagonal, above, spare = operands
    kernel, real, columns = a.kernel, real_of(dtype), partial(_Columns, dtype=dtype, lanes=lanes)
    left, right = columns(*banks[:2]), columns(*banks[2:])
    product = columns(spare, left.length)
    for j in kernel.loop(0, n):
        (column := left.column(j)).clear()
        for i in kernel.loop(0, m):
            column.put(i, _conjugate(_scalar(a, i * down + j * across, dtype), sign.to(real)))
    for j in kernel.loop(0, n):
        v, u = left.column(j), right.column(j)
        tau = _reflector(v, j, offset(diagonal, j, real))
        _put_scalar(left_taus, j, dtype, tau)
        left.reflect(kernel.loop(j + 1, n), v, _conjugate(tau), j)
        with kernel.when(j + 1 < n):
            u.clear()
            product.clear()
            for c in kernel.loop(j + 1, n):
                u.put(c, _conjugate(left.column(c).get(j)))
                left.column(c).put(j, left.zero())
            tau = _reflector(u, j + 1, offset(above, j, real))
            _put_scalar(right_taus, j, dtype, tau)
            for c in kernel.loop(j + 1, n):
                product.add(left.column(c), u.get(c), j + 1)
            for c in kernel.loop(j + 1, n):
                left.column(c).add(product, -tau * _conjugate(u.get(c)), j + 1)


def reflect_back(dtype: DType, lanes: int, *operands: Value) -> None:
    """Apply one side's reflectors, the first of which starts at row `shift`, to the `n` singular
    vectors of the bidiagonal matrix. The result gets `m` rows, conjugated if `sign` is -1.
    """
    result, down, across, sign, inner, inner_down, inner_across, *rest = operands
    m, n, bank, length, taus, shift, spare = rest
    kernel, real = result.kernel, real_of(dtype)
    reflectors, vectors = (_Columns(start, length, dtype, lanes) for start in (bank, spare))
    for j in kernel.loop(0, n):
        (column := vectors.column(j)).clear()
        for i in kernel.loop(0, n):
            store(column.start, i, load(inner, i * inner_down + j * inner_across, real))
    for first in kernel.loop(0, n, 16):  # so many vectors stay in the first cache
        for step in kernel.loop(shift, n):
            j, some = n - 1 - step, kernel.loop(first, lesser(first + 16, n))
            vectors.reflect(some, reflectors.column(j), _scalar(taus, j, dtype), j + shift)
    for j in kernel.loop(0, n):
        for i in kernel.loop(0, m):
            x = _conjugate(vectors.column(j).get(i), sign.to(real))
            _put_scalar(result, i * down + j * across, dtype, x)
