"""Random samples, from counter-based generators whose state is tensors.

A seed gives the same samples with and without `jit`. Each call of a jitted function, each step of
a `scan` and each element of a `vmap` draws afresh, and `checkpoint` replays its samples. Every
function takes `device=`, and `rng=`, a `Generator`; without that they share one, which `seed`
resets. That one has a stream for each thread and each forked process.
"""

from pullback._support import pickling as _pickling
from pullback._support.hints import names as _hints
from pullback.random._continuous import exponential, gumbel, normal, truncated_normal, uniform
from pullback.random._discrete import bernoulli, categorical, choice, integers, permutation
from pullback.random._generator import Generator, get_state, seed, set_state

__all__ = [
    "Generator",
    "bernoulli",
    "categorical",
    "choice",
    "exponential",
    "get_state",
    "gumbel",
    "integers",
    "normal",
    "permutation",
    "seed",
    "set_state",
    "truncated_normal",
    "uniform",
]

_pickling.register_public_names(globals())
_hints.hint_module(globals())
_hints.hint_attributes(Generator)
