"""Initialisers. Each gives a tensor new values in place, and returns it.

The random ones draw from `generator`, a `pb.random.Generator`, or from the default one. A weight is
`(out, in, *window)`: its `fan_in` is `in`, and its `fan_out` is `out`, each times the size of the
window.

>>> layer = nn.Linear(3, 2)
>>> _ = nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
>>> nn.init.zeros_(layer.bias).tolist()
[0.0, 0.0]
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
