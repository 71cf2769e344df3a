"""Linear algebra on matrices, and on stacks of them in the last two axes."""

from numpy.linalg import LinAlgError

from pullback.linalg._norms import vector_norm

__all__ = [
    "LinAlgError",
    "vector_norm",
]
