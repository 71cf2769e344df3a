"""Random samples, from counter-based generators whose state is tensors.

A seed gives the same samples with and without `jit`. Each call of a jitted function, each step of a
`scan` and each element of a `vmap` draws afresh, and `checkpoint` replays its samples. A parameter
that is out of range raises `ValueError`.

The samplers share these arguments.

Args:
    shape: The shape of the result. Parameters may be tensors, and broadcast to it. With None, it is
        their shape.
    dtype, device: Those of the result.
    rng: A `Generator`. Without one they share the default, which `seed` resets. That one has a
        stream for each thread and each forked process.
"""

from pullback._support import pickling as _pickling
from pullback._support.hints import names as _hints
from pullback.random._continuous import exponential, gumbel, normal, truncated_normal, uniform
from pullback.random._counts import binomial, poisson
from pullback.random._discrete import bernoulli, categorical, choice, integers, permutation
from pullback.random._gamma import beta, dirichlet, gamma, loggamma, t
from pullback.random._generator import Generator, get_state, seed, set_state
from pullback.random._multivariate import multivariate_normal

__all__ = [
    "Generator",
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "choice",
    "dirichlet",
    "exponential",
    "gamma",
    "get_state",
    "gumbel",
    "integers",
    "loggamma",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "seed",
    "set_state",
    "t",
    "truncated_normal",
    "uniform",
]

_pickling.register_public_names(globals())
_hints.hint_module(globals())
_hints.hint_attributes(Generator)
