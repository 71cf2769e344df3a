"""Convolution and correlation in any number of dimensions, directly or by FFT."""

import math
from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback._array.arguments import axes_of, check_choice, check_ndim
from pullback._extras.convolution import (
    MODES,
    Crop,
    check_filled,
    convolve_directly,
    crop_valid,
    is_no_larger,
)
from pullback._extras.operands import promote, widen
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Dim, at_most, defer, size_hint
from pullback._primitives.views import slice_, update, whole, zeros
from pullback._support.dtypes import INEXACT
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap

FFT_COST = 12  # of the three transforms, for each n * log2(n), in multiply-adds of a direct sum
# Below this product of two norms, an FFT in float64 errs by far less than 0.5.
MAX_EXACT_NORMS = 2.0**44


def _operands(name: str, in1: Any, in2: Any, mode: str) -> list[Tensor]:
    check_choice(name, "mode", mode, *MODES)
    a, b = promote(name, in1, in2)
    if a.ndim != b.ndim:
        raise ValueError(
            f"{name}: the shapes {a.shape} and {b.shape} differ in their number of axes"
        )
    check_filled(name, a, b)
    return [a, b]


def _find_crops(name: str, a: Tensor, b: Tensor, mode: str, axes: Sequence[int]) -> list[Crop]:
    """Along the axes that are not among `axes`, the operands broadcast."""
    pairs = list(zip(a.shape, b.shape, strict=True))
    if mode == "valid" and all(
        any(at_most(*pairs[axis][::order]) is False for axis in axes) for order in (1, -1)
    ):
        raise ValueError(
            f"{name}: for mode='valid', one of the shapes {a.shape} and {b.shape} must be at "
            "least as large as the other along every axis"
        )
    crops = []
    for axis, (n, m) in enumerate(pairs):
        if axis not in axes and 1 not in (n, m):
            crops.append(Crop(0, *broadcast_shapes(name, (n,), (m,))))
        elif mode == "same":
            crops.append(Crop((m - 1) // 2, n))
        else:
            crops.append(
                crop_valid(n, m) if mode == "valid" and axis in axes else Crop(0, n + m - 1)
            )
    return crops


def _round_up_for_fft(length: int) -> int:
    """An even length with no prime factor above 5."""
    from scipy.fft import next_fast_len  # which is slow to import

    return 2 * int(next_fast_len((max(length, 1) + 1) // 2, real=True))


def _convolve_by_fft(a: Tensor, b: Tensor, crops: list[Crop], axes: Sequence[int]) -> Tensor:
    lengths = {at: defer(_round_up_for_fft, a.shape[at] + b.shape[at] - 1) for at in axes}
    is_complex = a.dtype.kind == "c"

    def transform(x: Tensor) -> Tensor:
        blank = zeros([lengths.get(axis, n) for axis, n in enumerate(x.shape)], x.dtype)
        padded = update(blank, node_of(x), whole(x.shape))
        return (pb.fft.fftn if is_complex else pb.fft.rfftn)(padded, axes=axes)

    invert = pb.fft.ifftn if is_complex else pb.fft.irfftn
    full = invert(transform(a) * transform(b), tuple(lengths.values()), axes) if axes else a * b
    return wrap(slice_(node_of(full), tuple((start, 1, length) for start, length in crops)))


def _drop_unit_axes(a: Tensor, b: Tensor, axes: Sequence[int]) -> list[int]:
    """Along an axis of size 1, a convolution is a product, and needs no transform."""
    return [axis for axis in axes if 1 not in (a.shape[axis], b.shape[axis])]


def _convolve_integers(a: Tensor, b: Tensor, crops: list[Crop], axes: list[int]) -> Tensor:
    """By FFT if rounding its result is sure to be exact, and otherwise directly."""
    x, y = pb.astype(a, pb.float64), pb.astype(b, pb.float64)
    result: Tensor = pb.cond(
        pb.sum(x * x) * pb.sum(y * y) < MAX_EXACT_NORMS**2,
        lambda: pb.astype(
            pb.astype(pb.round(_convolve_by_fft(x, y, crops, axes)), pb.int64), a.dtype
        ),
        lambda: convolve_directly(a, b, crops),
    )
    return result


def _is_direct_cheaper(a: Tensor, b: Tensor, crops: list[Crop]) -> bool:
    taps = b.size if is_no_larger(b.size, a.size) else a.size
    points: Dim = math.prod(n + m - 1 for n, m in zip(a.shape, b.shape, strict=True))
    direct = taps * math.prod(crop.length for crop in crops)
    answer = at_most(direct, FFT_COST * size_hint(points).bit_length() * points)
    if answer is None:  # one plan serves all sizes, so it must not be quadratic in them
        known = [x.size for x in (a, b) if type(x.size) is int]
        return bool(known) and min(known) <= FFT_COST * size_hint(points).bit_length()
    return answer


def _convolve(name: str, a: Tensor, b: Tensor, mode: str, method: str) -> Tensor:
    check_choice(name, "method", method, "auto", "direct", "fft")
    crops = _find_crops(name, a, b, mode, range(a.ndim))
    if method == "direct" or (method == "auto" and _is_direct_cheaper(a, b, crops)):
        return convolve_directly(a, b, crops)
    axes = _drop_unit_axes(a, b, range(a.ndim))
    if a.dtype not in INEXACT:
        return _convolve_integers(a, b, crops, axes)
    (a, b), dtype = widen(name, a, b)
    return pb.astype(_convolve_by_fft(a, b, crops, axes), dtype)


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Tensor:
    """The convolution of two tensors with the same number of axes.

    `mode` is "full"; "same", for the middle part in the shape of `in1`; or "valid", where one lies
    wholly within the other. `method` is "direct", "fft", or "auto" for the cheaper. An FFT spreads
    a NaN, and the rounding error of the largest values, over the result. Integers stay exact.

    >>> pb.signal.convolve(pb.asarray([1, 2, 3, 4]), [1, 1, 1], "same").tolist()
    [3, 6, 9, 7]
    """
    a, b = _operands("convolve", in1, in2, mode)
    return _convolve("convolve", a, b, mode, method)


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Tensor:
    """The cross-correlation: `convolve`, with `in2` reversed and conjugated.

    >>> pb.signal.correlate(pb.asarray([1, 2, 4]), [-1, 1], "valid").tolist()
    [1, 2]
    """
    a, b = _operands("correlate", in1, in2, mode)
    return _convolve("correlate", a, pb.conj(pb.flip(b)), mode, method)


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Tensor:
    """`convolve` by FFT over `axes`, by default all. The others broadcast. The result is floating.

    >>> pb.signal.fftconvolve(pb.ones((8, 100)), pb.ones((1, 5)), axes=-1).shape
    (8, 104)
    """
    (a, b), dtype = widen("fftconvolve", *_operands("fftconvolve", in1, in2, mode))
    axes = _drop_unit_axes(a, b, axes_of("fftconvolve", axes, a.shape))
    return pb.astype(
        _convolve_by_fft(a, b, _find_crops("fftconvolve", a, b, mode, axes), axes), dtype
    )


def _filter_image(
    name: str, in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any
) -> Tensor:
    check_choice(name, "boundary", boundary, "fill", "wrap", "symm")
    a, b = _operands(name, in1, in2, mode)
    check_ndim(name, node_of(a), 2, 2)
    if (fill := node_of(fillvalue)).size != 1 or (fill.dtype.kind == "c" and a.dtype.kind != "c"):
        raise ValueError(f"{name}: fillvalue must be one number, and real for real inputs")
    crops = _find_crops(name, a, b, mode, (0, 1))
    if name == "correlate2d":
        b = pb.conj(pb.flip(b))
        if mode == "same":  # SciPy centres an even kernel otherwise than in `correlate`
            crops = [Crop(m // 2, n) for n, m in zip(a.shape, b.shape, strict=True)]
    is_zero = boundary == "fill" and isinstance(fillvalue, int | float) and fillvalue == 0
    if mode != "valid" and not is_zero:
        padding = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}[boundary]
        a = pb.pad(a, [(m - 1, m - 1) for m in b.shape], padding, constant_values=fillvalue)
        crops = [Crop(start + m - 1, n) for (start, n), m in zip(crops, b.shape, strict=True)]
    return convolve_directly(a, b, crops)


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Tensor:
    """`convolve` of two matrices, as direct sums, with a choice of what lies around `in1`.

    `boundary` is "fill" for `fillvalue`, "wrap" for copies, or "symm" for mirror images.

    >>> pb.signal.convolve2d(pb.asarray([[1, 2, 4]]), [[1, 0, 0]], "same", "wrap").tolist()
    [[2, 4, 1]]
    """
    return _filter_image("convolve2d", in1, in2, mode, boundary, fillvalue)


def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Tensor:
    """The cross-correlation of two matrices, with the arguments of `convolve2d`."""
    return _filter_image("correlate2d", in1, in2, mode, boundary, fillvalue)
