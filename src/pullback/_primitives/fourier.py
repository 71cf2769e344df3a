"""Discrete Fourier transforms over neighbouring axes.

Their parameters are the lengths of those axes, on the real side if there is one; the norm; and the
number of axes that follow them, which is 0 if a side is real.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Step, Tangents, constant
from pullback._ir.sizes import Dim
from pullback._primitives.arithmetic import bitwise_or, equal, mul_no_nan, where
from pullback._primitives.extern import ExternCall
from pullback._primitives.views import iota
from pullback._support.dtypes import Array, complex_of, real_of

# The norm that scales the transform in the other direction by the same factor.
MIRRORED = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


class Fourier(ExternCall):
    """From complex to complex. Each is named after the function of SciPy that computes it."""

    sized = (0,)

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type,), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        import scipy.fft

        transform, (lengths, norm, kept) = getattr(scipy.fft, self.name), step.params
        return lambda x: [transform(x, lengths, range(-len(lengths) - kept, -kept), norm)]

    @property
    def is_inverse(self) -> bool:
        return self.name.startswith("i")

    def find_power(self, params: Params) -> float:
        """Of the number of points, that the result is divided by."""
        norm = params[1]
        return 0.5 if norm == "ortho" else norm == ("backward" if self.is_inverse else "forward")

    def find_scale(self, params: Params) -> float:
        return float(math.prod(params[0])) ** -self.find_power(params)  # type: ignore[no-any-return]

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        assert tangents[0]
        return self(tangents[0], params=params)

    def transpose(self, node: Node, cotangent: Any, linear: Sequence[bool]) -> Tangents:
        lengths, norm, kept = node.params
        return [self.adjoint(cotangent[0], (lengths, MIRRORED[norm], kept))]

    def adjoint(self, x: Node, params: Params) -> Node:
        return (ifftn if self is fftn else fftn)(x, params=params)[0]


class FromReal(Fourier):
    """Gives the frequencies of the last axis that are not negative."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        shape, dtype = inputs[0].type
        return (((*shape[:-1], shape[-1] // 2 + 1), complex_of(dtype)),), None

    def adjoint(self, x: Node, params: Params) -> Node:
        return irfftn(_scale_paired(x, params[0][-1], 0.5), params=params)[0]


class ToReal(Fourier):
    """Takes the frequencies of the last axis that are not negative."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        shape, dtype = inputs[0].type
        return (((*shape[:-1], params[0][-1]), real_of(dtype)),), None

    def adjoint(self, x: Node, params: Params) -> Node:
        return _scale_paired(rfftn(x, params=params)[0], params[0][-1], 2)


def roots(k: Any, n: int) -> Array:
    """`exp(-2 pi i k / n)`, from the nearest quarter turn, so that every digit is right."""
    quarters, rest = np.divmod(8 * (np.asarray(k, np.int64) % n) + n, 2 * n)
    turned: Array = (
        np.exp((rest - n) * (-0.25j * np.pi / n)) * np.array([1, -1j, -1, 1j])[quarters % 4]
    )
    return turned


def make_chirp(n: int, m: int) -> tuple[Array, Array]:
    """As `2 j k = j^2 + k^2 - (k - j)^2`, a transform is a convolution between two products with
    this chirp. The second array is the spectrum of its filter on `m >= 2 n - 1` points, over `m`.
    """
    j, response = np.arange(n), np.zeros(m, complex)
    chirp = roots(j * j, 2 * n)
    response[j] = response[-j] = chirp.conj()
    return chirp, np.fft.fft(response) / m


def unpaired(count: Dim, length: Dim) -> Node:
    """Which frequencies `irfftn` counts only once: 0 and, if it exists, length / 2."""
    twice = iota(count, 0, 2)
    return bitwise_or(equal(twice, 0), equal(twice, constant(length, twice.dtype)))


def _scale_paired(x: Node, length: Dim, factor: float) -> Node:
    return where(unpaired(x.shape[-1], length), x, mul_no_nan(x, factor))


fftn, ifftn, rfftn, irfftn = Fourier("fftn"), Fourier("ifftn"), FromReal("rfftn"), ToReal("irfftn")
