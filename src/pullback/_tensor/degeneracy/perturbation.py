"""Decompositions on NumPy whose close values are moved apart.

Values that only differ by rounding form a degenerate group. They are made equal, and their vectors
get a basis that depends only on their span and on a seed. Every other vector keeps the sign or
phase that it has at the point itself, since a loss may depend on that.
"""

from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import placeholder
from pullback._primitives.linalg.decompositions import EIG, EIGH, SVD, Spectral
from pullback._support.dtypes import KIND, Array, DType, complex_of, real_of

ROUNDINGS = 4  # values are repeated if so many roundings of the elements could make them equal


class Split(NamedTuple):
    """Gaps under `reach` grow by about `size`. Both are relative: see `_sizes`."""

    seed: int
    size: float
    reach: float
    absolute: bool = False  # relative instead to the largest value, or to 1 if that is more
    noise: float = 0.0  # that the matrix may hold beyond rounding, and that tells no values apart


def decompose(
    extern: Spectral,
    option: Any,
    a: Array,
    precision: DType,
    marked: bool,
    split: Split | None,
    earlier: list[Array] | None,
) -> list[Array]:
    """The values and vectors of `a`, which the user's program holds in `precision`.

    They line up with the `earlier` ones, or without a `split` with those in that precision. Only a
    `marked` decomposition is changed further.
    """
    option = {"values": "reduced", False: True}.get(option, option)
    results = _compute(extern, a, option)
    if not a.size:
        return results
    narrow = complex_of(precision) if KIND[a.dtype] == "c" else real_of(precision)
    if not split:
        earlier = _compute(extern, a.astype(narrow), option) if narrow != a.dtype else None
    if earlier and earlier[0].shape == results[0].shape:
        results = _ALIGNERS[extern](results, earlier)
    if not marked:
        return results
    # A trial that moves the inputs moves them by less than single precision tells apart.
    eps = float(np.finfo(a.dtype if split and not split.size else narrow).eps)
    return _SPLITTERS[extern](a, results, eps + (split.noise if split else 0), split)


def _compute(extern: Spectral, a: Array, option: Any) -> list[Array]:
    types = extern.types(placeholder(a.shape, a.dtype), option)
    *results, status = extern.compute(a, types, option)
    for x in results:
        x[status != 0] = np.nan
    return results


def _adjoint(x: Array) -> Array:
    return x.conj().mT


def _phase(x: Array) -> Array:
    size = np.abs(x)
    return np.where(size > 0, x / size, 1)


def _turn(x: Array, earlier: Array) -> Array:
    """The phase that brings each column nearest to the earlier one."""
    return _phase(np.vecdot(x.mT, earlier.mT))[..., None, :]


def _align_svd(results: list[Array], earlier: list[Array]) -> list[Array]:
    (u, s, vh), k = results, results[1].shape[-1]
    left, right = _turn(u, earlier[0]), _turn(vh.mT, earlier[2].mT)
    left[..., :k] = right[..., :k].conj()
    return [u * left, s, vh * right.mT]


def _align_eigh(results: list[Array], earlier: list[Array]) -> list[Array]:
    return [results[0], results[1] * _turn(results[1], earlier[1])]


def _align_eig(results: list[Array], earlier: list[Array]) -> list[Array]:
    from scipy.optimize import linear_sum_assignment

    w, v = results
    distances = np.nan_to_num(np.abs(earlier[0][..., :, None] - w[..., None, :]))
    for at in np.ndindex(w.shape[:-1]):
        order = linear_sum_assignment(distances[at])[1]
        w[at], v[at] = w[at][order], v[at][:, order]
    return _align_eigh([w, v], earlier)


def _sizes(a: Array, left: Array, values: Array, right: Array, eps: float) -> tuple[Array, Array]:
    """The size of the elements that each value is made from, and the rounding error in it.

    A small value on the diagonal is known far better than one that is left when others cancel.
    """
    unit = np.abs(a).max((-2, -1), keepdims=True)
    unit = np.where(unit > 0, unit, 1)
    squares = (np.abs(left) ** 2 * (np.abs(a / unit) ** 2 @ np.abs(right) ** 2)).sum(-2)
    sizes = np.maximum(np.abs(values), np.sqrt(squares) * unit[..., 0])
    return sizes, ROUNDINGS * eps * sizes


def _residuals(a: Array, left: Array, values: Array, right: Array) -> Array:
    """A bound on LAPACK's error in each value."""
    return np.asarray(np.hypot.reduce(np.abs(a @ right - left * values[..., None, :]), axis=-2))


def _scales(sizes: Array, split: Split) -> Array:
    if split.absolute:
        return np.broadcast_to(sizes.max(-1, keepdims=True, initial=1), sizes.shape)
    least = np.where(sizes > 0, sizes, np.inf).min(-1, keepdims=True)
    return np.maximum(sizes, np.where(np.isfinite(least), least, 1))


def _group_degenerate(values: Array, noise: Array) -> tuple[Array, Array]:
    """Ascending values made equal within each degenerate group, and the group of each."""
    apart = ~(np.diff(values) <= np.maximum(noise[..., 1:], noise[..., :-1]))
    numbers = np.cumulative_sum(apart, axis=-1, include_initial=True)
    same = numbers[..., :, None] == numbers[..., None, :]
    means = np.where(same, values[..., None, :], 0).sum(-1) / same.sum(-1)
    vanishes = (same & (np.abs(values) <= noise)[..., None, :]).any(-1)
    return np.where(vanishes, 0, means), numbers


def _spread(values: Array, sizes: Array, split: Split, lift: bool) -> Array:
    """Ascending values, moved away from 0 so that they keep their signs and their order.

    With `lift`, the first also keeps its distance from 0.
    """
    scales = _scales(sizes, split)
    gaps = np.diff(values, prepend=0 if lift else -np.inf)
    uneven = np.random.default_rng(split.seed).uniform(1, 2, values.shape[-1])
    steps = np.where(gaps <= split.reach * scales, split.size * scales * uneven, 0)
    # Summed outwards, so that the step of a large value never moves a small one.
    above = np.cumsum(np.where(values < 0, 0, steps), -1)
    inner = np.where(values < 0, steps, 0)[..., :0:-1]
    below = np.cumulative_sum(inner, axis=-1, include_initial=True)[..., ::-1]
    return np.asarray(values + above - below)


def _rotation(x: Array, numbers: Array, free: Array | bool, seed: Any) -> Array:
    """A unitary matrix that mixes the columns of `x` within each degenerate group.

    It changes no other columns, except the `free` ones. `x` times it orthonormalises the
    projections of random vectors, and so does not depend on the basis that `x` has.
    """
    same, rng = numbers[..., :, None] == numbers[..., None, :], np.random.default_rng(seed)
    turned, identity = (same.sum(-1) > 1) | free, np.eye(x.shape[-1])
    if not turned.any():
        return identity
    probes = rng.uniform(-1, 1, x.shape[-2:])
    if KIND[x.dtype] == "c":
        probes = probes + 1j * rng.uniform(-1, 1, probes.shape)
    q, r = np.linalg.qr(np.where(same & turned[..., None, :], _adjoint(x) @ probes, identity))
    return np.where(same, q * _phase(np.linalg.diagonal(r))[..., None, :], 0)


def _split_eigh(a: Array, results: list[Array], eps: float, split: Split | None) -> list[Array]:
    w, v = results
    sizes, noise = _sizes(a, v, w, v, eps)
    w, numbers = _group_degenerate(w, noise + 4 * _residuals(a, v, w, v))
    if not split:
        return [w, v]
    return [_spread(w, sizes, split, False), v @ _rotation(v, numbers, False, split.seed)]


def _split_svd(a: Array, results: list[Array], eps: float, split: Split | None) -> list[Array]:
    whole_u, s, vh = results
    k, whole_v = s.shape[-1], _adjoint(vh)
    u, s, v = whole_u[..., k - 1 :: -1], s[..., ::-1], whole_v[..., k - 1 :: -1]  # ascending
    sizes, noise = _sizes(a, u, s, v, eps)
    s, numbers = _group_degenerate(s, noise + 4 * _residuals(a, u, s, v))
    if split:  # the two sides turn together, but not in a null space
        null = s == 0
        free = null & (KIND[a.dtype] == "c")
        right, own = (_rotation(x, numbers, free, (split.seed, x is u)) for x in (v, u))
        u[...], v[...] = u @ np.where(null[..., None, :], own, right), v @ right
        s = _spread(s, sizes, split, True)
    return [whole_u, s[..., ::-1], _adjoint(whole_v)]


def _split_eig(a: Array, results: list[Array], eps: float, split: Split | None) -> list[Array]:
    """The vectors of a defective matrix are NaN: moving its values apart does not mend them."""
    for at in np.ndindex(a.shape[:-2]):
        m, w, v = a[at], results[0][at], results[1][at]
        if not np.isfinite(w).all():
            continue
        left = _adjoint(np.linalg.pinv(v, rcond=1e-18))
        sizes, noise = _sizes(m, left, w, v, eps)
        noise = np.minimum(noise, eps**0.25 * np.abs(m).max()) + 4 * _residuals(m, v, w, v)
        repeated, done = np.abs(w[:, None] - w) <= np.minimum(noise[:, None], noise), set[Any]()
        for first in np.flatnonzero(repeated.sum(1) > 1):
            if len(group := [i for i in np.flatnonzero(repeated[first]) if i not in done]) > 1:
                done.update(group)
                w[group], v[:, group] = _eigenspace(m, w[group], v[:, group], eps, split)
        if split:
            scales = _scales(np.minimum(sizes, np.abs(m).max()), split)
            close = np.tril(np.abs(w[:, None] - w) <= split.reach * scales, -1)
            uneven = np.random.default_rng(split.seed).uniform(1, 2, len(w))
            w += split.size * scales * (close @ uneven) * np.where(w.real < 0, -1, 1)
    return results


def _eigenspace(
    a: Array, w: Array, v: Array, eps: float, split: Split | None
) -> tuple[Array, Array]:
    """The one value of a degenerate group of `eig`, and an orthonormal basis for it."""
    value, basis = w.mean(), np.linalg.qr(v).Q
    if _residuals(a, basis, np.full_like(w, value), basis).max() > eps**0.6 * np.abs(a).max():
        return value, np.full_like(v, np.nan)
    together = np.zeros(len(w), int)
    return value, basis @ _rotation(basis, together, True, split.seed) if split else basis


_ALIGNERS = {SVD: _align_svd, EIGH: _align_eigh, EIG: _align_eig}
_SPLITTERS = {SVD: _split_svd, EIGH: _split_eigh, EIG: _split_eig}
