"""Comparisons and finite differences, in NumPy alone."""

import inspect

import numpy as np


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def same(got, want):
    np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)


def close(got, want, rtol=1e-10, atol=1e-12):
    got = np.asarray(got)
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)


def slope(f, h=1e-3):
    """The derivative at 0 of a function of one real number, to fourth order in `h`."""
    return (8 * (f(h) - f(-h)) - (f(2 * h) - f(-2 * h))) / (12 * h)


def numeric_grad(f, x, h=1e-3):
    """The gradient of a real function: dL/dRe + i dL/dIm, if `x` is complex."""
    x = np.asarray(x)
    basis = np.eye(x.size).reshape(x.size, *x.shape)
    units = (1, 1j) if np.iscomplexobj(x) else (1,)
    parts = [sum(u * slope(lambda t, d=u * e: f(x + t * d), h) for u in units) for e in basis]
    return np.reshape(parts, x.shape)


def line_of(marker):
    """A pattern for `file:line` of the calling function's line that ends in `# marker`."""
    code = inspect.currentframe().f_back.f_code
    lines, first = inspect.getsourcelines(code)
    (number,) = (n for n, text in enumerate(lines, first) if text.rstrip().endswith(f"# {marker}"))
    return rf"{inspect.getmodulename(code.co_filename)}\.py:{number}\b"
