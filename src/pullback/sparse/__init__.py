"""Sparse matrices, with the names of `scipy.sparse`.

They work under `jit`, `grad` and `vmap`, and in loops. Entries at one place add up. A gradient has
the pattern of its primal, and nothing becomes dense except through `toarray`.
"""

from pullback._support import pickling as _pickling
from pullback._support.hints import names as _hints
from pullback.sparse._arrays import sparray
from pullback.sparse._creation import asarray, diags_array, eye_array, issparse
from pullback.sparse._formats import coo_array, csc_array, csr_array

__all__ = [
    "asarray",
    "coo_array",
    "csc_array",
    "csr_array",
    "diags_array",
    "eye_array",
    "issparse",
    "sparray",
]

_pickling.register_public_names(globals())
_hints.hint_module(globals())
