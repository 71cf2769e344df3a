"""The forms in which updates are computed, and writing their results."""

import pullback as pb
from pullback._primitives.arithmetic import complex_
from pullback._support.dtypes import accumulator_type
from pullback._tensor.conversion import node_of
from pullback._tensor.parts import note_stray_write
from pullback._tensor.scope import assign, read, tracing
from pullback._tensor.tensor import Tensor, wrap
from pullback.optim._groups import Group

Writes = list[tuple[Tensor, Tensor]]  # each tensor with its next value


def commit(writes: Writes) -> None:
    if not tracing.scope:
        # One program for each step bounds the memory, and if it fails nothing has changed.
        pb.realize([new for _, new in writes])
    for x, new in writes:
        assign(x, node_of(new))
        if x._link:
            note_stray_write(x, x._link)


def wide(x: Tensor) -> Tensor:
    """`x` in the type that it is updated in: float32 for the half types."""
    return pb.astype(x, accumulator_type(x.dtype))


def add_weight_decay(g: Tensor, x: Tensor, group: Group) -> Tensor:
    """The gradient with that of the L2 penalty added."""
    return g + group["weight_decay"] * x if group["weight_decay"] else g


def as_real(x: Tensor) -> Tensor:
    return pb.stack([pb.real(x), pb.imag(x)])


def as_complex(parts: Tensor) -> Tensor:
    return wrap(complex_(read(parts[0]), read(parts[1])))
