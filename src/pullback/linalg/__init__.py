"""Linear algebra on matrices, and on stacks of them in the last two axes."""

from numpy.linalg import LinAlgError

from pullback._array.products import cross, matmul, tensordot, vecdot
from pullback._array.shapes import matrix_transpose
from pullback._support.hints import names as _hints
from pullback.linalg._determinants import det, slogdet
from pullback.linalg._factorizations import cho_factor, cholesky, lu, lu_factor, qr
from pullback.linalg._iterative import bicgstab, cg, eigsh, gmres
from pullback.linalg._norms import cond, matrix_norm, norm, vector_norm
from pullback.linalg._powers import expm, matrix_power
from pullback.linalg._products import diagonal, multi_dot, outer, trace
from pullback.linalg._roots import polar, sqrtm
from pullback.linalg._solving import cho_solve, inv, lu_solve, solve, solve_triangular
from pullback.linalg._special_matrices import block_diag, toeplitz
from pullback.linalg._spectral import eig, eigh, eigvals, eigvalsh, svd, svdvals
from pullback.linalg._truncation import low_rank, lstsq, matrix_rank, pinv, truncated_svd

__all__ = [
    "LinAlgError", "bicgstab", "block_diag", "cg", "cho_factor", "cho_solve", "cholesky", "cond",
    "cross", "det", "diagonal", "eig", "eigh", "eigsh", "eigvals", "eigvalsh", "expm", "gmres",
    "inv", "low_rank", "lstsq", "lu", "lu_factor", "lu_solve", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer", "pinv",
    "polar", "qr", "slogdet", "solve", "solve_triangular", "sqrtm", "svd", "svdvals", "tensordot",
    "toeplitz", "trace", "truncated_svd", "vecdot", "vector_norm",
]  # fmt: skip

_hints.hint_module(globals())
