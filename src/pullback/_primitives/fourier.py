"""Discrete Fourier transforms over the last axes.

Their parameters are the lengths of those axes, on the real side if there is one, and the norm.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._ir.node import Node, Params, Step, Tangents, constant
from pullback._ir.sizes import Dim
from pullback._primitives.arithmetic import bitwise_or, equal, mul_no_nan, where
from pullback._primitives.extern import ExternCall
from pullback._primitives.views import iota
from pullback._support.dtypes import complex_of, real_of

# The norm that scales the transform in the other direction by the same factor.
MIRRORED = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


class Fourier(ExternCall):
    """From complex to complex. Each is named after the function of SciPy that computes it."""

    sized = (0,)

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type,), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        import scipy.fft

        transform, (lengths, norm) = getattr(scipy.fft, self.name), step.params
        return lambda x: [transform(x, lengths, range(-len(lengths), 0), norm)]

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        assert tangents[0]
        return self(tangents[0], params=params)

    def transpose(self, node: Node, cotangent: Any, linear: Sequence[bool]) -> Tangents:
        lengths, norm = node.params
        return [self.adjoint(cotangent[0], (lengths, MIRRORED[norm]))]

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


def unpaired(count: Dim, length: Dim) -> Node:
    """Which frequencies `irfftn` counts only once: 0 and, if it exists, length / 2."""
    twice = iota(count, 0, 2)
    return bitwise_or(equal(twice, 0), equal(twice, constant(length, twice.dtype)))


def _scale_paired(x: Node, length: Dim, factor: float) -> Node:
    return where(unpaired(x.shape[-1], length), x, mul_no_nan(x, factor))


fftn, ifftn, rfftn, irfftn = Fourier("fftn"), Fourier("ifftn"), FromReal("rfftn"), ToReal("irfftn")
