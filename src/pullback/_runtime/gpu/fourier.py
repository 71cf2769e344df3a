"""Fourier transforms as matmuls, for a GPU that has no library for them, and for ONNX.

A length is split into small factors (Cooley-Tukey), and a large prime is convolved (Bluestein).
"""

import math

import numpy as np

from pullback._ir.node import CONSTANT, Node, Step
from pullback._ir.program import Program
from pullback._ir.sizes import names_in
from pullback._primitives import fourier
from pullback._primitives.arithmetic import cast, complex_, conjugate, imag, multiply, real, where
from pullback._primitives.contraction import matmul, swap_last
from pullback._primitives.views import concat, move_axis, narrow, reshape, zeros
from pullback._support.dtypes import Array, complex_of

MAX_MATRIX = 64  # points that one matmul transforms


def has_symbolic_lengths(program: Program) -> bool:
    steps = (step for step in program.all_steps() if isinstance(step.op, fourier.Fourier))
    return any(names_in(step.params) for step in steps)


def _as_constant(values: Array, like: Node) -> Node:
    return CONSTANT.bind((), (values.astype(like.dtype).tobytes(), like.dtype, values.shape))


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


def _transform_axis(x: Node, axis: int) -> Node:
    lines = move_axis(x, axis, x.ndim - 1)
    flat = reshape(lines, (math.prod(lines.shape[:-1]), x.shape[axis]))
    return move_axis(reshape(_transform_rows(flat), lines.shape), x.ndim - 1, axis)


def _complete_spectrum(x: Node, n: int) -> Node:
    """Numbers whose transform has the real part that the whole spectrum's has."""
    is_real, last = fourier.unpaired(x.shape[-1], n), x.ndim - 1
    x = where(is_real, cast(real(x), x.dtype), multiply(x, 2))
    return concat([x, zeros((*x.shape[:-1], n - x.shape[-1]), x.dtype)], last)


def replace_transform(step: Step, x: Node) -> list[Node]:
    (lengths, _, kept), ((shape, dtype),) = step.params, step.shape
    if x.size == 0:
        return [zeros(shape, dtype)]
    *others, last = range(x.ndim - kept - len(lengths), x.ndim - kept)
    backward, scale = step.op.is_inverse, step.op.find_scale(step.params)  # type: ignore[attr-defined]
    x = conjugate(x) if backward else cast(x, complex_of(x.dtype))
    for axis in others:
        x = _transform_axis(x, axis)
    x = _transform_axis(
        _complete_spectrum(x, lengths[-1]) if step.op is fourier.irfftn else x, last
    )
    x, parts = narrow(x, last, 0, shape[last]), (scale, -scale if backward else scale)
    re, im = (multiply(part(x), factor) for part, factor in zip((real, imag), parts, strict=True))
    return [re if step.op is fourier.irfftn else complex_(re, im)]
