"""Fourier transforms as matmuls, for a GPU that has no library for them, and for exports.

A length is split into small factors (Cooley-Tukey), and a large prime is convolved (Bluestein).
"""

import math
from collections.abc import Callable

import numpy as np

from pullback._ir.node import Node, Step, constant, constant_array
from pullback._primitives import fourier
from pullback._primitives.arithmetic import (
    cast,
    complex_,
    conjugate,
    imag,
    multiply,
    negative,
    real,
    where,
)
from pullback._primitives.contraction import matmul, swap_last
from pullback._primitives.elementary import power
from pullback._primitives.views import concat, move_axis, narrow, reshape, zeros
from pullback._support.dtypes import Array, complex_of, float64, real_of

Rows = Callable[[Node], Node]
MAX_MATRIX = 64  # points that one matmul transforms


def _as_constant(values: Array, like: Node) -> Node:
    return constant_array(values, like.dtype)


def _pad(x: Node, length: int) -> Node:
    return concat([x, zeros((x.shape[0], length - x.shape[1]), x.dtype)], 1)


def _transform_rows(x: Node) -> Node:
    lines, n = x.shape
    if n <= MAX_MATRIX:
        return matmul(x, _as_constant(fourier.roots(np.outer(np.arange(n), np.arange(n)), n), x))
    radix = next(r for r in range(min(MAX_MATRIX, n // 2), 0, -1) if n % r == 0)
    if radix == 1:
        chirp, spectrum = (_as_constant(t, x) for t in fourier.make_chirp(n, 2 << n.bit_length()))
        waves = _transform_rows(_pad(multiply(x, chirp), spectrum.size))
        back = conjugate(_transform_rows(conjugate(multiply(waves, spectrum))))
        return multiply(narrow(back, 1, 0, n), chirp)
    rest = n // radix
    twiddles = _as_constant(fourier.roots(np.outer(np.arange(radix), np.arange(rest)), n), x)
    y = multiply(_transform_axis(reshape(x, (lines, radix, rest)), 1), twiddles)
    return reshape(swap_last(_transform_axis(y, 2)), x.shape)


def _transform_axis(x: Node, axis: int, of_any_length: Rows = _transform_rows) -> Node:
    lines = move_axis(x, axis, x.ndim - 1)
    flat = reshape(lines, (math.prod(lines.shape[:-1]), x.shape[axis]))
    transform = _transform_rows if type(x.shape[axis]) is int else of_any_length
    return move_axis(reshape(transform(flat), lines.shape), x.ndim - 1, axis)


def _complete_spectrum(x: Node, n: int) -> Node:
    """Numbers whose transform has the real part that the whole spectrum's has."""
    is_real, last = fourier.unpaired(x.shape[-1], n), x.ndim - 1
    x = where(is_real, cast(real(x), x.dtype), multiply(x, 2))
    return concat([x, zeros((*x.shape[:-1], n - x.shape[-1]), x.dtype)], last)


def replace_transform(step: Step, x: Node, of_any_length: Rows = _transform_rows) -> list[Node]:
    """`of_any_length` transforms the rows of a matrix whose width is symbolic."""
    (lengths, _, kept), ((shape, dtype),) = step.params, step.shape
    if x.size == 0:
        return [zeros(shape, dtype)]
    *others, last = range(x.ndim - kept - len(lengths), x.ndim - kept)
    backward, exponent = step.op.is_inverse, -step.op.find_power(step.params)  # type: ignore[attr-defined]
    scale = cast(power(constant(math.prod(lengths), float64), exponent), real_of(dtype))
    x = conjugate(x) if backward else cast(x, complex_of(x.dtype))
    for axis in others:
        x = _transform_axis(x, axis, of_any_length)
    x = _transform_axis(
        _complete_spectrum(x, lengths[-1]) if step.op is fourier.irfftn else x, last, of_any_length
    )
    x, parts = narrow(x, last, 0, shape[last]), (scale, negative(scale) if backward else scale)
    re, im = (multiply(part(x), factor) for part, factor in zip((real, imag), parts, strict=True))
    return [re if step.op is fourier.irfftn else complex_(re, im)]
