"""Where the two tiers may differ: last steps that round, and finding sums that did."""

import contextlib
from unittest import mock

import numpy as np
from maker import FLOATS, need
from steps import inexact

import pullback as pb
from pullback import nn
from pullback._support import dtypes

WIDE = [pb.float32, pb.float32, pb.float64]
PRODUCTS = "multiply", "mul_no_nan", "chain", "strict"  # of their last two operands


def _moderate(m, x, among=WIDE):
    """From -2 to 2, where these functions are well conditioned."""
    return pb.clip(pb.nan_to_num(inexact(m, x, among)), -4, 4) / 2


def _perhaps_pulled_back(m, f, *args):
    if m.chance(0.6):
        return [f(*args)]
    y, pull = pb.vjp(f, *args)
    return list(pull(m.fresh(y.shape, y.dtype)))


def elementary(m, x):
    f = m.one_of(
        *(pb.exp, pb.tanh, pb.sin, pb.cos, pb.erf, pb.atan, pb.expm1, nn.gelu, nn.sigmoid),
        *(lambda x: pb.log(x + 3), lambda x: x / pb.sqrt(x * x + 1), lambda x: x / 3),
        *(lambda x: x**5, lambda x: (x + 3) ** -1.5, lambda x: (x + 3) ** 0.5),
    )
    return [f(_moderate(m, x, FLOATS))]


def normalise(m, x):
    x, axis = _moderate(m, x), m.axis(x)
    need(x.size != 0)
    f = m.one_of(
        lambda x: nn.softmax(x, axis),
        lambda x: nn.log_softmax(x, axis),
        lambda x: pb.logsumexp(x, axis=axis),
        lambda x: pb.mean(x, axis=axis),
        lambda x: pb.var(x, axis=axis),
        lambda x: nn.layer_norm(x, x.shape[-1:], eps=1.0),
        lambda x: nn.rms_norm(x, x.shape[-1:], eps=1.0),
    )
    return _perhaps_pulled_back(m, f, x)


def attention(m, x):
    need(x.ndim > 1)
    q = _moderate(m, x)
    q = q.mT if m.count(q.shape[-1]) > 130 or m.count(q.shape[-2]) < 7 else q
    *stack, rows, d = q.shape
    need(0 < m.count(d) <= 300)
    keys, e = m.size(max(m.count(*stack, d), m.count(*stack, rows) // 4)), m.size(most=70)
    need(m.count(*stack, keys, e) + m.count(*stack, rows, e) < 8 * m.room)
    shared = stack if m.chance(0.8) else ()
    k, v = (m.stored((*shared, keys, n), q.dtype) for n in (d, e))
    mask = m.one_of(None, None, pb.bool, q.dtype)
    mask = mask and m.stored(m.one_of((*stack, rows, keys), (rows, keys), (keys,)), mask)
    causal = mask is None and m.chance(0.5)

    def attend(q, k, v):
        return nn.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    if m.chance(0.6):
        return [attend(q, k, v)]
    y, pull = pb.vjp(attend, q, k, v)
    cotangent = m.fresh(y.shape, y.dtype)
    if m.judging:
        allowed = pb.tril(pb.ones((rows, keys), pb.bool), k=0 if causal else keys)
        return [q, k, v, cotangent, allowed if mask is None else mask]
    return list(pull(cotangent))


def judge_attention(q, k, v, cotangent, mask):
    """Each cotangent in the widest arithmetic there is, with the size of the terms that it sums.

    They cancel where one key has nearly all the weight, so the result says little of its error.
    """
    q, k, v, cotangent = (x.astype(np.longdouble) for x in (q, k, v, cotangent))
    scale, bias = q.shape[-1] ** -0.5, np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    scores = q @ k.mT * scale + bias
    weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)

    def pull(q, k, v, cotangent, sign):
        to_weights = cotangent @ v.mT
        mean = (weights * to_weights).sum(-1, keepdims=True)
        to_scores = weights * (to_weights + sign * mean) * scale
        pulled = to_scores @ k, to_scores.mT @ q, weights.mT @ cotangent
        pairs = zip(pulled, (q, k, v), strict=True)
        return [y.sum(tuple(range(y.ndim - x.ndim))) for y, x in pairs]

    return zip(pull(q, k, v, cotangent, -1), pull(*map(abs, (q, k, v, cotangent)), 1), strict=True)


def is_within_terms(got, exact, terms):
    """Whether it is off by no more than rounding the terms could explain, or than `tolerance`."""
    allowed = np.maximum(4 * np.finfo(got.dtype).eps * terms, tolerance(exact.astype(got.dtype)))
    return bool((abs(got - exact) <= allowed).all())


def routine(m, x):
    """Those that compiled code calls."""
    need(x.ndim > 1 and x.size != 0 and m.count(x.size, x.shape[-2]) < 10**6)
    x = _moderate(m, x)
    need(m.count(x.size // x.shape[-1], x.shape[-2]) < 3 * m.room)
    gram = x @ x.mT / x.size + pb.eye(x.shape[-2], dtype=x.dtype)
    linalg = pb.linalg
    f = m.one_of(linalg.cholesky, linalg.inv, linalg.eigvalsh, linalg.svdvals, pb.fft.rfft, None)
    return [linalg.solve(gram, x) if f is None else f(gram)]


def fourier(m, x):
    need(x.ndim and x.size != 0)
    x, axis = _moderate(m, x), m.axis(x)
    f, length = m.one_of(pb.fft.fft, pb.fft.ifft, pb.fft.rfft, pb.fft.irfft), x.shape[axis]
    length = m.one_of(length + 1, m.size(*x.shape[:axis], *x.shape[axis:][1:]) + 1)
    return [f(x * (1 + 2j) if f is not pb.fft.rfft else x, length, axis, norm="ortho")]


def small_matrices(m, x):
    """Stacks of them are factorised side by side, one in each SIMD lane."""
    side = m.one_of(1, 2, 3, 3, 4, 5, 8, 13, 16, 17)
    need(type(x.size) is int and x.size >= side * side)
    x = pb.ravel(_moderate(m, x))[: x.size // side**2 * side**2].reshape(-1, side, side)
    gram = x @ x.mT / (1 + pb.sum(x * x, axis=(1, 2), keepdims=True)) + pb.eye(side, dtype=x.dtype)
    linalg = pb.linalg
    f = m.one_of(linalg.cholesky, linalg.inv, linalg.det, linalg.eigvalsh, linalg.svdvals, None)
    return [linalg.solve(gram, x) if f is None else f(gram)]


ROUNDED = [elementary, elementary, normalise, normalise, attention, attention, attention, routine]
ROUNDED += [fourier, small_matrices]


def tolerance(want):
    """The error that a rounding step may have: 0.003% of the largest element in float32."""
    steps = 2 if want.dtype in dtypes.HALF else 256
    largest = np.abs(want.astype(np.complex128)).max(initial=1)
    return steps * float(pb.finfo(want.dtype).eps) * largest


def _units(x):
    """The magnitudes of the finite elements, as multiples of a power of two that divides all."""
    parts = [np.real(x), np.imag(x)] if x.dtype.kind == "c" else [x]
    parts = np.abs(np.nan_to_num(np.array(parts, np.float64), posinf=0, neginf=0))
    scales = (2.0**n for n in (0, 1, 2, 4, 8, 12, 16))
    scale = next((s for s in scales if (np.rint(parts * s) == parts * s).all()), None)
    return parts.sum(0) * scale if scale else (parts.sum(0) > 0) * 2.0**60  # however tiny they are


def _largest_partial(step, operands):
    """A bound on every partial result, in units, if a step's order of work is not laid down."""
    name, is_complex = step.op.name, step.dtype.kind == "c"
    multiplies = name in ("prod", "cumprod", "matmul", "scatter", *PRODUCTS)
    if multiplies and is_complex and not all(np.isfinite(x).all() for x in operands):
        return np.inf  # the formula decides which parts are NaN
    if name in ("sum", "cumsum"):
        return _units(operands[0]).sum(step.params[0])
    if name in ("prod", "cumprod"):
        return np.maximum(_units(operands[0]), 1).prod(step.params[0])
    if name == "matmul":
        return _units(operands[0]) @ _units(operands[1])
    if name in PRODUCTS and is_complex:  # NumPy fuses these products and sums
        return _units(operands[-2]) * _units(operands[-1])
    return 0


@contextlib.contextmanager
def audit():
    """Gives a list of the steps that the reference tier runs here and another order could round.

    A derivative that is zero may have either sign, so a later division by zero counts too.
    """
    rounded, names = [], set()

    def watched(step, function, operands):
        names.add(step.op.name)
        divides = step.op.name == "floor_divide" and step.dtype.kind == "f"
        if divides and "mul_no_nan" in names and not np.all(operands[1]):
            rounded.append(step.op.name)
        digits = np.finfo(dtypes.accumulator_type(step.dtype)).nmant + 1
        if np.max(_largest_partial(step, operands), initial=0) > 2.0**digits:
            rounded.append(step.op.name)
        return function(*operands)

    with (
        mock.patch("pullback._ir.interpreter.run_checking_nans", watched),
        mock.patch("pullback._primitives.custom_kernel.run_checking_nans", watched),
        pb.config(check_nans=True),
    ):
        yield rounded
