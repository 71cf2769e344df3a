"""Initialisers. Each gives a tensor new values in place, and returns it.

There are no views, so a slice is filled by assignment: `bias[n : 2 * n] = 1`. The random ones
draw from `generator`, a `pb.random.Generator`, or from the default one.
"""

from pullback._support.hints import names as _hints
from pullback.nn._initializers import (
    calculate_gain,
    constant_,
    eye_,
    kaiming_normal_,
    kaiming_uniform_,
    normal_,
    ones_,
    orthogonal_,
    trunc_normal_,
    uniform_,
    xavier_normal_,
    xavier_uniform_,
    zeros_,
)

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_hints.hint_module(globals())
