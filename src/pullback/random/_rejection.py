"""Rejection sampling as one native loop, which takes one key from the generator."""

from collections.abc import Callable
from typing import Any

import pullback as pb
from pullback._primitives.random import threefry
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.random._continuous import inside_unit

# Retrying whole tensors until the unluckiest element is done would cost log(size) tries for each.
# A lane that fills this many elements in turn averages their luck, and needs about 2 for each.
_ELEMENTS_PER_LANE = 32
_MIN_LANES = 256

# (two uniform numbers, *parameters) -> (a candidate, whether it is accepted)
Proposal = Callable[..., tuple[Tensor, Tensor]]


def split_key(key: Tensor, number: Any) -> Tensor:
    """64 bits for each `number`, unrelated to those for any other."""
    return wrap(threefry(read(key), read(pb.astype(pb.asarray(number), pb.uint64))))


def uniforms(key: Tensor, count: Any) -> Tensor:
    """A vector of float64 in (0, 1)."""
    return inside_unit(split_key(key, pb.arange(count)), pb.float64)


def sample_by_rejection(propose: Proposal, key: Tensor, *parameters: Tensor) -> Tensor:
    """The first accepted candidate for each element of the parameters, vectors of one length."""
    count = parameters[0].shape[0]
    lanes = min(count, count // _ELEMENTS_PER_LANE + _MIN_LANES)

    def attempt(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        samples, places, turn = state
        u, v = (uniforms(split_key(key, 2 * turn + i), lanes) for i in range(2))
        candidates, accepted = propose(
            u, v, *(x[pb.minimum(places, count - 1)] for x in parameters)
        )
        # A retry overwrites the candidate. Lanes that are done write to a spare element.
        samples = samples.at[pb.minimum(places, count)].set(candidates)
        return samples, pb.where(accepted, places + lanes, places), turn + 1

    start = pb.zeros(count + 1, dtype=pb.float64), pb.arange(lanes), pb.zeros((), dtype=pb.int64)
    samples: Tensor = pb.while_loop(lambda state: pb.any(state[1] < count), attempt, start)[0]
    return samples[:count]
