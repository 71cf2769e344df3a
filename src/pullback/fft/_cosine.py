"""Discrete cosine transforms, each by one Fourier transform."""

import math
from typing import Any

import pullback as pb
from pullback._array.arguments import axis_of, size_of, widen_for_formula
from pullback._ir.sizes import Dim, at_most
from pullback._primitives.fourier import MIRRORED
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap
from pullback.fft._functions import Norm, check_norm, fft, irfft, parse_axes, resize, rfft

_INVERSE_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}


def _phases(steps: Tensor, parts: Dim, dtype: Any) -> Tensor:
    """`exp(-1j * pi * steps / parts)`, for numbers of the real type `dtype`."""
    angles = pb.astype(steps, dtype) * -math.pi / parts
    return pb.cos(angles) + 1j * pb.sin(angles)


def _type_1(x: Tensor) -> Tensor:
    return pb.real(rfft(pb.concat([x, pb.flip(x[..., 1:-1], -1)], -1)))[..., : x.shape[-1]]


def _type_2(x: Tensor) -> Tensor:
    """Makhoul's way: the even samples, and then the odd ones backwards, need no padding."""
    n = x.shape[-1]
    spectrum = rfft(pb.concat([x[..., ::2], pb.flip(x[..., 1::2], -1)], -1), n)
    half = spectrum * (2 * _phases(pb.arange(n // 2 + 1), 2 * n, x.dtype))
    return pb.concat([pb.real(half), -pb.flip(pb.imag(half)[..., 1 : n - n // 2], -1)], -1)


def _type_3(x: Tensor) -> Tensor:
    """The steps of type 2, undone."""
    n, count = x.shape[-1], x.shape[-1] // 2 + 1
    mirrored = pb.concat([pb.zeros_like(x[..., :1]), pb.flip(x, -1)], -1)
    half = (x[..., :count] - 1j * mirrored[..., :count]) * _phases(
        -pb.arange(count), 2 * n, x.dtype
    )
    shuffled, index = irfft(half, n, norm="forward"), pb.arange(n)
    return pb.take(shuffled, pb.where(index % 2 == 0, index // 2, n - 1 - index // 2), -1)


def _type_4(x: Tensor) -> Tensor:
    n, index = x.shape[-1], pb.arange(x.shape[-1])
    shuffled = pb.concat([x[..., ::2], -pb.flip(x[..., 1::2], -1)], -1)
    spectrum = fft(_with_length(shuffled, n) * _phases(index, n, x.dtype))
    return pb.real(spectrum * (2 * _phases(2 * index + 1, 4 * n, x.dtype)))


def _with_length(x: Tensor, n: Dim) -> Tensor:
    return wrap(resize(node_of(x), x.ndim - 1, n))


def _transform_lines(x: Tensor, kind: int, norm: str, orthogonalize: bool) -> Tensor:
    n, index = x.shape[-1], pb.arange(x.shape[-1])
    ends = (index == 0) | (index == n - 1) if kind == 1 else index == 0
    weights = pb.where(ends, pb.asarray(math.sqrt(2), x.dtype), 1)
    x = x * weights if orthogonalize and kind in (1, 3) else x
    y = _with_length((_type_1, _type_2, _type_3, _type_4)[kind - 1](x), n)
    y = y / weights if orthogonalize and kind in (1, 2) else y
    period = pb.asarray(2 * (n - (kind == 1)), x.dtype)
    return y if norm == "backward" else y / (pb.sqrt(period) if norm == "ortho" else period)


def _transform(
    name: str, x: Any, kind: int, s: Any, axes: Any, norm: Norm, orthogonalize: bool | None
) -> Tensor:
    if kind not in _INVERSE_TYPE:
        raise ValueError(f"{name}: type must be 1, 2, 3 or 4, not {kind!r}")
    scaling, (node, dtype) = check_norm(name, norm), widen_for_formula(node_of(x))
    if name.startswith("i"):
        kind, scaling = _INVERSE_TYPE[kind], MIRRORED[scaling]
    orthogonalize = norm == "ortho" if orthogonalize is None else orthogonalize
    s, axes = parse_axes(name, s, axes, node.shape)
    parts = [pb.real(node), pb.imag(node)] if dtype.kind == "c" else [wrap(node)]
    for axis, n in zip(axes, s or [-1] * len(axes), strict=True):
        n = node.shape[axis] if n == -1 and (s is None or name.endswith("n")) else n
        if at_most(least := 1 + (kind == 1), n, likely=True) is False:
            raise ValueError(f"{name}: type {kind} needs {least} or more points, not {n}")
        lines = (_with_length(pb.moveaxis(part, axis, -1), n) for part in parts)
        parts = [
            pb.moveaxis(_transform_lines(y, kind, scaling, orthogonalize), -1, axis) for y in lines
        ]
    result = parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]
    return pb.astype(result, pb.result_type(dtype, pb.float32))


def _one_axis(name: str, x: Any, n: Any, axis: int) -> tuple[Any, tuple[int]]:
    return None if n is None else (size_of(name, n, "n"),), (axis_of(name, axis, pb.shape(x)),)


def dct(
    x: Any,
    /,
    type: int = 2,
    n: int | None = None,
    axis: int = -1,
    norm: Norm = None,
    *,
    orthogonalize: bool | None = None,
) -> Tensor:
    """The discrete cosine transform of `type` 1, 2, 3 or 4 along one axis, as SciPy defines it.

    `orthogonalize` weights the ends so that the matrix is orthogonal, as "ortho" does by default.

    >>> pb.fft.dct(pb.ones(4), norm="ortho").round(3).tolist()[0]
    2.0
    """
    return _transform("dct", x, type, *_one_axis("dct", x, n, axis), norm, orthogonalize)


def idct(
    x: Any,
    /,
    type: int = 2,
    n: int | None = None,
    axis: int = -1,
    norm: Norm = None,
    *,
    orthogonalize: bool | None = None,
) -> Tensor:
    """The inverse of the `dct` of that type."""
    return _transform("idct", x, type, *_one_axis("idct", x, n, axis), norm, orthogonalize)


def dctn(
    x: Any,
    /,
    type: int = 2,
    s: Any = None,
    axes: Any = None,
    norm: Norm = None,
    *,
    orthogonalize: bool | None = None,
) -> Tensor:
    """`dct` over `axes`: by default all of them, or the last `len(s)`."""
    return _transform("dctn", x, type, s, axes, norm, orthogonalize)


def idctn(
    x: Any,
    /,
    type: int = 2,
    s: Any = None,
    axes: Any = None,
    norm: Norm = None,
    *,
    orthogonalize: bool | None = None,
) -> Tensor:
    """The inverse of `dctn`."""
    return _transform("idctn", x, type, s, axes, norm, orthogonalize)
