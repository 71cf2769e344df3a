"""Matrices with a chosen spectrum, in NumPy alone."""

import numpy as np

TYPES = ["float32", "float64", "complex64", "complex128"]


def adjoint(x):
    return x.conj().mT


def draw(shape, dtype="float64", seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def _basis(shape, dtype, seed):
    return np.linalg.qr(draw(shape, np.result_type(dtype, float), seed)).Q


def with_values(values, shape, dtype="float64"):
    """A stack of matrices with these singular values."""
    *stack, m, n = shape
    u, v = (_basis((*stack, x, len(values)), dtype, seed) for x, seed in ((m, 5), (n, 6)))
    return (u * values @ adjoint(v)).astype(dtype)


def with_eigenvalues(values, dtype="float64"):
    """A Hermitian matrix."""
    v = _basis((len(values), len(values)), dtype, 5)
    return (v * values @ adjoint(v)).astype(dtype)
