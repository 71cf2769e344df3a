"""The transforms, their frequencies and their shifts."""

import math
from typing import Any, Literal, TypeAlias

from pullback._array.arguments import (
    axes_of,
    axis_of,
    check_choice,
    check_kind,
    dtype_or,
    shape_of,
    size_of,
)
from pullback._array.repeating import roll
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Dim, Shape, size_hint
from pullback._primitives import fourier
from pullback._primitives.arithmetic import cast, conjugate, divide, less, multiply, subtract, where
from pullback._primitives.views import (
    along,
    inverse,
    iota,
    narrow,
    permute,
    replace_axes,
    update,
    without,
    zeros,
)
from pullback._support import dtypes
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import default_dtype, node_of, promote_operands
from pullback._tensor.placement import creates
from pullback._tensor.tensor import Tensor, wrap

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None


def _operand(name: str, op: fourier.Fourier, x: Any) -> Node:
    (node,) = promote_operands(x, inexact=True)
    if op is fourier.rfftn:
        return cast(check_kind(name, node, "f"), dtypes.accumulator_type(node.dtype))
    return cast(node, dtypes.complex_of(node.dtype))


def check_norm(name: str, norm: Norm) -> str:
    if norm is not None:
        check_choice(name, "norm", norm, "backward", "ortho", "forward")
    return norm or "backward"


def resize(x: Node, axis: int, size: Dim) -> Node:
    if size <= x.shape[axis]:
        return narrow(x, axis, 0, size)
    blank = zeros(replace_axes(x.shape, axis, size), x.dtype)
    return update(blank, x, along(x.shape, axis, 0, x.shape[axis]))


def _suits_columns(op: fourier.Fourier, x: Node, axes: tuple[int, ...]) -> bool:
    """Whether the lines lie side by side, in such numbers that they need no transposition."""
    sizes, first = list(map(size_hint, x.shape)), axes[0]
    is_run = axes == tuple(range(first, first + len(axes))) and type(op) is fourier.Fourier
    return is_run and math.prod(sizes[axes[-1] + 1 :]) >= max(8, sizes[axes[-1]] >> 10)


def _transform(
    name: str, op: fourier.Fourier, x: Node, given: list[Dim], axes: tuple[int, ...], norm: str
) -> Node:
    """`given` has the length for each axis, or None for the default."""
    lengths = [x.shape[axis] if n is None else n for axis, n in zip(axes, given, strict=True)]
    if op is fourier.irfftn and given[-1] is None:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if too_short := [n for n in lengths if type(n) is int and n < 1]:
        raise ValueError(
            f"{name}: a transform needs at least 1 point, not {too_short[0]} "
            f"(given shape {x.shape})"
        )
    needed = [*lengths[:-1], lengths[-1] // 2 + 1] if op is fourier.irfftn else lengths
    for axis, size in zip(axes, needed, strict=True):
        x = resize(x, axis, size)
    if _suits_columns(op, x, axes):
        return op(x, params=(tuple(lengths), norm, x.ndim - 1 - axes[-1]))[0]
    order = (*without(range(x.ndim), axes), *axes)
    return permute(op(permute(x, order), params=(tuple(lengths), norm, 0))[0], inverse(order))


def _one(name: str, op: fourier.Fourier, x: Any, n: Any, axis: int, norm: Any) -> Node:
    node, length = _operand(name, op, x), None if n is None else size_of(name, n, "n")
    axes = (axis_of(name, axis, node.shape),)
    return _transform(name, op, node, [length], axes, check_norm(name, norm))


def parse_axes(name: str, s: Any, axes: Any, shape: Shape) -> tuple[Shape | None, tuple[int, ...]]:
    """The lengths, if any, and the axes: by default all of them, or the last `len(s)`."""
    s = None if s is None else shape_of(name, s)
    axes = axes_of(name, range(-len(s), 0) if axes is None and s is not None else axes, shape)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: s={s} and axes={axes} differ in length")
    return s, axes


def _several(name: str, op: fourier.Fourier, x: Any, s: Any, axes: Any, norm: Norm) -> Tensor:
    scaling, node = check_norm(name, norm), _operand(name, op, x)
    s, axes = parse_axes(name, s, axes, node.shape)
    if not axes:
        if op in (fourier.rfftn, fourier.irfftn):
            raise ValueError(f"{name}: needs an axis to transform (given shape {node.shape})")
        return wrap(node)
    pairs = zip(axes, s or [None] * len(axes), strict=True)
    given = [node.shape[axis] if n == -1 else n for axis, n in pairs]
    return wrap(_transform(name, op, node, given, axes, scaling))


def fft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The transform along one axis.

    >>> pb.fft.fft(pb.asarray([1.0, 2.0])).tolist()
    [(3+0j), (-1+0j)]
    """
    if foreign:
        refuse_keywords(fft, foreign)
    return wrap(_one("fft", fourier.fftn, x, n, axis, norm))


def ifft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The inverse of `fft`."""
    if foreign:
        refuse_keywords(ifft, foreign)
    return wrap(_one("ifft", fourier.ifftn, x, n, axis, norm))


def rfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The transform of real numbers: the `n // 2 + 1` frequencies that are not negative."""
    if foreign:
        refuse_keywords(rfft, foreign)
    return wrap(_one("rfft", fourier.rfftn, x, n, axis, norm))


def irfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The inverse of `rfft`. `n` is the length of the result, which is even by default.

    >>> pb.fft.irfft(pb.fft.rfft(pb.asarray([1.0, 1.0, 1.0])), n=3).tolist()
    [1.0, 1.0, 1.0]
    """
    if foreign:
        refuse_keywords(irfft, foreign)
    return wrap(_one("irfft", fourier.irfftn, x, n, axis, norm))


def hfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The real transform, of length `n`, of a Hermitian signal whose first half is `x`."""
    if foreign:
        refuse_keywords(hfft, foreign)
    mirrored = fourier.MIRRORED[check_norm("hfft", norm)]
    return wrap(_one("hfft", fourier.irfftn, conjugate(node_of(x)), n, axis, mirrored))


def ihfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The inverse of `hfft`."""
    if foreign:
        refuse_keywords(ihfft, foreign)
    mirrored = fourier.MIRRORED[check_norm("ihfft", norm)]
    return wrap(conjugate(_one("ihfft", fourier.rfftn, x, n, axis, mirrored)))


def fftn(
    x: Any, /, s: Any = None, axes: Any = None, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The transform over `axes`: by default all of them, or the last `len(s)`."""
    if foreign:
        refuse_keywords(fftn, foreign)
    return _several("fftn", fourier.fftn, x, s, axes, norm)


def ifftn(
    x: Any, /, s: Any = None, axes: Any = None, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The inverse of `fftn`."""
    if foreign:
        refuse_keywords(ifftn, foreign)
    return _several("ifftn", fourier.ifftn, x, s, axes, norm)


def rfftn(
    x: Any, /, s: Any = None, axes: Any = None, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """`fftn` of real numbers, without the negative frequencies of the last of `axes`."""
    if foreign:
        refuse_keywords(rfftn, foreign)
    return _several("rfftn", fourier.rfftn, x, s, axes, norm)


def irfftn(
    x: Any, /, s: Any = None, axes: Any = None, norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The inverse of `rfftn`. `s` gives the lengths of the result."""
    if foreign:
        refuse_keywords(irfftn, foreign)
    return _several("irfftn", fourier.irfftn, x, s, axes, norm)


def fft2(
    x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """`fftn`, by default over the last two axes."""
    if foreign:
        refuse_keywords(fft2, foreign)
    return _several("fft2", fourier.fftn, x, s, axes, norm)


def ifft2(
    x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The inverse of `fft2`."""
    if foreign:
        refuse_keywords(ifft2, foreign)
    return _several("ifft2", fourier.ifftn, x, s, axes, norm)


def rfft2(
    x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """`rfftn`, by default over the last two axes."""
    if foreign:
        refuse_keywords(rfft2, foreign)
    return _several("rfft2", fourier.rfftn, x, s, axes, norm)


def irfft2(
    x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: Norm = "backward", **foreign: Unexpected
) -> Tensor:
    """The inverse of `rfft2`. `s` gives the lengths of the result."""
    if foreign:
        refuse_keywords(irfft2, foreign)
    return _several("irfft2", fourier.irfftn, x, s, axes, norm)


def _frequencies(name: str, n: Any, d: Any, dtype: Any) -> Tensor:
    n, dtype = size_of(name, n, "n"), dtype_or(dtype, default_dtype("f"))
    if type(n) is int and n < 1:
        raise ValueError(f"{name}: needs at least 1 point, not {n}")
    if dtypes.KIND[dtype] != "f":
        raise TypeError(f"{name}: dtype must be a real floating type, not {dtype}")
    count = constant(n, dtypes.int64)
    if name == "rfftfreq":
        cycles = iota(n // 2 + 1)
    else:
        cycles = where(less(iota(n, 0, 2), count), iota(n), subtract(iota(n), count))
    duration = multiply(cast(count, dtypes.float64), node_of(d, dtypes.float64))
    return wrap(cast(divide(cast(cycles, dtypes.float64), duration), dtype))


@creates
def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart.

    >>> pb.fft.fftfreq(4, d=0.5).tolist()
    [0.0, 0.5, -1.0, -0.5]
    """
    return _frequencies("fftfreq", n, d, dtype)


@creates
def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each result of `rfft`."""
    return _frequencies("rfftfreq", n, d, dtype)


def _shift(name: str, x: Any, axes: Any, sign: int) -> Tensor:
    result = wrap(node_of(x))
    for axis in axes_of(name, axes, result.shape):
        result = roll(result, sign * (result.shape[axis] // 2), axis=axis)
    return result


def fftshift(x: Any, /, axes: Any = None, **foreign: Unexpected) -> Tensor:
    """`x` with the zero frequency moved to the middle of `axes`; by default, of all."""
    if foreign:
        refuse_keywords(fftshift, foreign)
    return _shift("fftshift", x, axes, 1)


def ifftshift(x: Any, /, axes: Any = None, **foreign: Unexpected) -> Tensor:
    """The inverse of `fftshift`."""
    if foreign:
        refuse_keywords(ifftshift, foreign)
    return _shift("ifftshift", x, axes, -1)
