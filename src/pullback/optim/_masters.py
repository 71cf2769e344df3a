"""Master weights: float32 copies of half-precision parameters, in which small steps add up."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pullback as pb
from pullback._primitives.views import zeros
from pullback._support.dtypes import accumulator_type, float32
from pullback._tensor.tensor import Tensor, peek, wrap

if TYPE_CHECKING:
    from pullback.optim._groups import Group


class Master(Tensor):
    """A master weight. It counts only where it rounds to its parameter, so zero is a safe start."""

    __slots__ = ()
    _optional = True


def is_half(x: Tensor) -> bool:
    return accumulator_type(x.dtype) is not x.dtype


def halves(group: Group) -> list[int]:
    """The places of the parameters that need a master weight."""
    return [at for at, x in enumerate(group._params) if is_half(x)]


def allocate_masters(group: Group) -> None:
    """They take no memory until they are used."""
    for at in halves(group):
        master_of(group, at)


def master_of(group: Group, at: int) -> Tensor:
    """That of one parameter, which `module.to` may have cast since the group was made."""
    if (master := group._masters.get(at)) is None:
        master = group._masters[at] = wrap(zeros(peek(group._params[at]).shape, float32), Master)
        master._scope = group._lr._scope  # it is as old as its group, even if made in a trace
    return master


def precise(group: Group, at: int) -> Tensor:
    """The value of a parameter in the type that it is updated in."""
    if not is_half(x := group._params[at]):
        return x
    # Where the two disagree, something other than the optimiser has written to the parameter.
    master = master_of(group, at)
    return pb.where(pb.astype(master, x.dtype) == x, master, pb.astype(x, float32))
