"""Linear algebra on matrices, and on stacks of them in the last two axes."""

from pullback.linalg._iterative import bicgstab, cg, eigsh, gmres
from numpy.linalg import LinAlgError

from pullback._array.products import cross, matmul, tensordot, vecdot
from pullback._array.shapes import matrix_transpose
from pullback._support.hints import names as _hints
from pullback.linalg._determinants import det, slogdet
from pullback.linalg._factorizations import cholesky, lu, qr
from pullback.linalg._norms import matrix_norm, norm, vector_norm
from pullback.linalg._powers import expm, matrix_power
from pullback.linalg._products import diagonal, outer, trace
from pullback.linalg._solving import cho_solve, inv, solve, solve_triangular
from pullback.linalg._spectral import eig, eigh, eigvals, eigvalsh, svd, svdvals
from pullback.linalg._truncation import low_rank, lstsq, matrix_rank, pinv, truncated_svd

__all__ = [
    "LinAlgError",
    "bicgstab", "cg", "eigsh", "gmres",
    "cho_solve", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals",
    "eigvalsh", "expm", "inv", "low_rank", "lstsq", "lu", "matmul", "matrix_norm", "matrix_power",
    "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "tensordot", "trace", "truncated_svd", "vecdot",
    "vector_norm",
]  # fmt: skip

_hints.hint_module(globals())
