"""Fourier transforms whose length is only known when the program runs.

Bluestein's algorithm makes any length a convolution, which a radix-2 loop computes. That takes
n log n steps, but is many times slower than the code for a fixed length.
"""

import math

import pullback as pb
from pullback._export.rewrites import trace_inline
from pullback._ir.node import Node, Step
from pullback._primitives.fourier_matmuls import replace_transform
from pullback._tensor.tensor import Tensor


def _turn(top: Tensor, bottom: Tensor, like: Tensor) -> Tensor:
    """`exp(-i pi top / bottom)`."""
    angle = pb.astype(top % (2 * bottom), pb.float64) / pb.astype(bottom, pb.float64) * -math.pi
    return pb.astype(pb.cos(angle) + 1j * pb.sin(angle), like.dtype)


def _transform_start(x: Tensor, length: Tensor) -> Tensor:
    """Of the first `length` columns, which is a power of two, by Stockham's passes."""
    places, last = pb.arange(x.shape[1]), x.shape[1] - 1

    def combine(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        done, x = state
        source = places // (2 * done) * done + places % done
        even, odd = (x[:, pb.minimum(source + at, last)] for at in (0, length // 2))
        return 2 * done, even + _turn(places, done, x) * odd

    return pb.while_loop(lambda state: state[0] < length, combine, (pb.ones((), pb.int64), x))[1]  # type: ignore[no-any-return]


def _transform_rows(x: Tensor) -> list[Tensor]:
    count = pb.asarray(n := x.shape[1], pb.int64)
    length = pb.while_loop(lambda m: m < 2 * count - 1, lambda m: 2 * m, pb.ones((), pb.int64))
    places = pb.arange(4 * n)  # which is more than that
    gaps, chirp = pb.minimum(places, length - places), _turn(places[:n] ** 2, count, x)
    response = pb.where(abs(gaps) < count, pb.conj(_turn(gaps * gaps, count, x)), 0)
    padded = pb.concat([x * chirp, pb.zeros((x.shape[0], 3 * n), x.dtype)], axis=1)
    waves = _transform_start(pb.concat([response[None], padded]), length)
    back = pb.conj(_transform_start(pb.conj(waves[:1] * waves[1:]), length))
    return [back[:, :n] * (chirp / pb.astype(length, x.real.dtype))]


def transform_in_loops(step: Step, x: Node) -> list[Node]:
    """The axes that have fixed lengths take matmuls."""
    return replace_transform(step, x, lambda rows: trace_inline(_transform_rows, [rows])[0])
