"""Direct convolution, and NumPy's `convolve` and `correlate`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback._array.arguments import check_choice, check_ndim
from pullback._extras.operands import promote
from pullback._ir.sizes import Dim, at_most, larger, size_hint, smaller
from pullback._primitives import convolution
from pullback._primitives.windows import Slide
from pullback._support.dtypes import HALF
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap

MODES = "full", "same", "valid"


class Crop(NamedTuple):
    """The part of a full convolution that is wanted along one axis."""

    start: Dim
    length: Dim


def crop_valid(n: Dim, m: Dim) -> Crop:
    """Where the shorter operand lies wholly within the longer."""
    return Crop(smaller(n, m) - 1, larger(n, m) - smaller(n, m) + 1)


def is_no_larger(a: Dim, b: Dim) -> bool:
    """For a choice that only bears on speed. Under `jit`, it becomes a guard on the sizes."""
    answer = at_most(a, b)
    return size_hint(a) <= size_hint(b) if answer is None else answer


def check_filled(operation: str, a: Tensor, b: Tensor) -> None:
    if any(at_most(1, size, likely=True) is False for size in (*a.shape, *b.shape)):
        raise ValueError(f"{operation}: an operand is empty (given {a.shape} and {b.shape})")


def convolve_directly(a: Tensor, b: Tensor, crops: Sequence[Crop]) -> Tensor:
    """As sums of products, with the smaller operand as the kernel. Both have one type and rank."""
    if not crops:
        return a & b if a.dtype == pb.bool else a * b
    if not is_no_larger(b.size, a.size):
        a, b = b, a
    wide = pb.float32 if a.dtype in HALF else pb.int64 if a.dtype == pb.bool else a.dtype
    x, kernel = (node_of(y[None, None], wide) for y in (a, pb.flip(b)))
    slides = [Slide(n, 1, 1, m - 1 - start) for (start, n), m in zip(crops, b.shape, strict=True)]
    return pb.astype(wrap(convolution.convolve(x, kernel, slides))[0, 0], a.dtype)


def _convolve_vectors(operation: str, a: Any, v: Any, mode: str) -> Tensor:
    check_choice(operation, "mode", mode, *MODES)
    a, v = (pb.ravel(check_ndim(operation, node_of(x), 0, 1)) for x in promote(operation, a, v))
    check_filled(operation, a, v)
    n, m = a.size, v.size
    crop = Crop(0, n + m - 1) if mode == "full" else crop_valid(n, m)
    if mode == "same":
        # NumPy swaps a longer `v` with `a` and reverses the result, which moves an even centre.
        is_swapped = operation == "correlate" and n < m
        crop = Crop((smaller(n, m) - 1 + is_swapped) // 2, larger(n, m))
    return convolve_directly(a, pb.conj(v[::-1]) if operation == "correlate" else v, [crop])


def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    """The convolution of two vectors, as direct sums. `pb.signal.convolve` suits long filters.

    `mode` is "full"; "same", for the length of the longer; or "valid", where they overlap wholly.
    A NaN or infinity in the shorter also spoils the ends, where it meets the zeros outside.

    >>> pb.convolve(pb.asarray([1, 2, 3]), [1, -1]).tolist()
    [1, 1, 1, -3]
    """
    return _convolve_vectors("convolve", a, v, mode)


def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    """The sums of `a[n + k] * conj(v[n])` over `n`, for each lag `k`. See `convolve` for `mode`.

    >>> pb.correlate(pb.asarray([1, 2, 4]), [-1, 1]).tolist()
    [1, 2]
    """
    return _convolve_vectors("correlate", a, v, mode)
