"""Linear algebra on matrices, and on stacks of them in the last two axes."""

from numpy.linalg import LinAlgError

from pullback.linalg._factorizations import cholesky, lu, qr
from pullback.linalg._norms import vector_norm
from pullback.linalg._powers import expm, matrix_power
from pullback.linalg._products import diagonal, outer, trace
from pullback.linalg._solving import cho_solve, inv, solve, solve_triangular
from pullback.linalg._spectral import eig, eigh, eigvals, eigvalsh, svd, svdvals
from pullback.linalg._truncation import low_rank, lstsq, matrix_rank, pinv, truncated_svd

__all__ = [
    "LinAlgError", "cho_solve", "cholesky", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "expm", "inv", "low_rank", "lstsq", "lu", "matrix_power", "matrix_rank", "outer", "pinv", "qr",
    "solve", "solve_triangular", "svd", "svdvals", "trace", "truncated_svd", "vector_norm",
]  # fmt: skip
