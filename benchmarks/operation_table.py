"""The operations that `operations.py` times, each as one expression.

An expression names its inputs, from `INPUTS`, and the side `n` of a square matrix. `xp`, `nn` and
`sp` are a library's array, neural and special functions. A peer that spells it otherwise has its
own text, and one that lacks it has None, or fails to find a name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SIDES = {"small": 32, "middling": 400, "large": 1600}
Maker = Callable[[np.random.Generator, int], Any]


class Operation(NamedTuple):
    name: str
    kind: str
    text: str
    peers: dict[str, str | None]
    smooth: bool  # whether its gradient is timed too
    layer: str | None = None  # makes the module that the text calls `layer`


OPERATIONS: dict[str, Operation] = {}


def normal(shape: Callable[[int], Any], dtype: str = "float32") -> Maker:
    return lambda rng, n: rng.standard_normal(shape(n)).astype(dtype)


def uniform(low: float, high: float) -> Maker:
    return lambda rng, n: rng.uniform(low, high, (n, n)).astype("float32")


def integers(shape: Callable[[int], Any], high: Callable[[int], int]) -> Maker:
    return lambda rng, n: rng.integers(0, high(n), shape(n))


def waves(shape: Callable[[int], Any], dtype: str = "complex64") -> Maker:
    return lambda rng, n: (rng.standard_normal((*shape(n), 2)) @ [1, 1j]).astype(dtype)


def definite(shape: Callable[[int], tuple[int, ...]], dtype: str = "float32") -> Maker:
    """Symmetric, with eigenvalues near 1, so that a determinant stays in range."""

    def make(rng: np.random.Generator, n: int) -> Any:
        a = rng.standard_normal((*shape(n), side := shape(n)[-1])) / side**0.5
        return (a @ a.mT * 0.5 + 0.55 * np.eye(side)).astype(dtype)

    return make


def images(channels: int, side: int, axes: int = 2) -> Maker:
    """At least one, and about as many elements as the square matrix."""
    each = channels * side**axes
    return normal(lambda n: (max(n * n // each, 1), channels, *[side] * axes))


def rectangles(rng: np.random.Generator, n: int) -> Any:
    corners = rng.uniform(0, 600, (4 * n, 2))
    return np.hstack([corners, corners + rng.uniform(20, 100, corners.shape)]).astype("float32")


def per_image(*shape: int) -> Maker:
    """One for each image of `INPUTS["image"]`."""
    count = 32 * 28 * 28
    return lambda rng, n: rng.uniform(-1, 1, (max(n * n // count, 1), *shape)).astype("float32")


INPUTS: dict[str, Maker] = {
    **dict.fromkeys(("x", "y", "x2"), normal(lambda n: (n, n))),
    **dict.fromkeys(("row", "row2"), normal(lambda n: n)),
    **dict.fromkeys(("v", "v2"), normal(lambda n: n * n)),
    **dict.fromkeys(("p", "q"), uniform(0.2, 3)),
    **dict.fromkeys(("share", "share2"), uniform(0.05, 0.95)),
    **dict.fromkeys(("i", "j"), integers(lambda n: (n, n), lambda n: n)),
    **dict.fromkeys(("mask", "mask2"), lambda rng, n: rng.random((n, n)) < 0.5),
    **dict.fromkeys(("z", "z2"), waves(lambda n: (n, n))),
    **dict.fromkeys(("points", "points2"), normal(lambda n: (n * n // 3, 3))),
    **dict.fromkeys(("query", "key", "value"), normal(lambda n: (2, 4, n // 2, 64))),
    "unit": uniform(-0.9, 0.9),
    "near1": uniform(0.99, 1.01),
    "signs": lambda rng, n: rng.choice(np.float32([-1, 1]), n),
    "double": normal(lambda n: n * n, "float64"),
    "rising": lambda rng, n: np.sort(rng.standard_normal(n)).astype("float32"),
    "labels": integers(lambda n: n, lambda n: n),
    "places": integers(lambda n: n * n, lambda n: n * n),
    "bins": integers(lambda n: n * n, lambda n: n),
    "wide": normal(lambda n: (max(n * n // 50_000, 1), min(n * n, 50_000))),
    "narrow": normal(lambda n: (n * n // 8, 8)),
    "cube": normal(lambda n: (n // 8, n // 8, 64)),
    "block": normal(lambda n: (n // 16, 16)),
    "signal": waves(lambda n: (n * n,)),
    "prime": waves(lambda n: (max(n * n // 1009, 1), 1009)),
    "field": waves(lambda n: (n // 2, n // 2), "complex128"),
    "half": waves(lambda n: (n, n // 2 + 1)),
    "spd": definite(lambda n: (n // 2,), "float64"),
    "rhs": normal(lambda n: (n // 2, 16), "float64"),
    "square": normal(lambda n: (n // 4, n // 4), "float64"),
    "tall": normal(lambda n: (n, n // 8), "float64"),
    "target": normal(lambda n: (n, 2), "float64"),
    **{
        f"stack{k}": definite(lambda n, k=k: (max(n * n // (4 * k * k), 1), k))
        for k in (2, 3, 6, 16)
    },
    **{f"rhs{k}": normal(lambda n, k=k: (max(n * n // (4 * k * k), 1), k, 1)) for k in (3, 6, 16)},
    "image": images(32, 28),
    "photo": images(3, 112),
    "deep": images(128, 14),
    "sound": images(16, 500, 1),
    "volume": images(8, 16, 3),
    "grid": per_image(28, 28, 2),
    "theta": per_image(2, 3),
    "patches": per_image(4 * 9, 28 * 28),
    "boxes": rectangles,
    "scores": normal(lambda n: 4 * n),
    "classes": integers(lambda n: 4 * n, lambda n: 20),
    "table": normal(lambda n: (8 * n, 64)),
    "tokens": integers(lambda n: 16 * n, lambda n: 8 * n),
    "starts": lambda rng, n: np.sort(rng.integers(0, 16 * n, n)) * (np.arange(n) > 0),
    "messages": normal(lambda n: (16 * n, 64)),
    "gain": normal(lambda n: 32),
    "shift": normal(lambda n: 32),
    "sequence": normal(lambda n: (max(n // 100, 1), 48, 128)),
    "frames": normal(lambda n: (50, n // 16, 30)),
    "words": lambda rng, n: rng.integers(1, 30, (n // 16, 12)),
    "w3": normal(lambda n: (32, 32, 3, 3)),
    "w1": normal(lambda n: (64, 32, 1, 1)),
    "w7": normal(lambda n: (64, 3, 7, 7)),
    "wdeep": normal(lambda n: (128, 128, 3, 3)),
    "wdepth": normal(lambda n: (32, 1, 3, 3)),
    "wdepth7": normal(lambda n: (128, 1, 7, 7)),
    "wgroups": normal(lambda n: (32, 8, 3, 3)),
    "wup": normal(lambda n: (32, 16, 4, 4)),
    "wsound": normal(lambda n: (16, 16, 5)),
    "wvolume": normal(lambda n: (8, 8, 3, 3, 3)),
    "wbilinear": normal(lambda n: (8, 16, 16)),
}


def group(kind: str, smooth: bool = True) -> Callable[..., None]:
    def add(text: str, name: str = "", layer: str | None = None, **peers: str | None) -> None:
        name = name or text.split("(")[0].split(".")[-1]
        assert name not in OPERATIONS, name
        OPERATIONS[name] = Operation(name, kind, text, peers, smooth, layer)

    return add


def each(add: Callable[..., None], pattern: str, names: str, **peers: str) -> None:
    for name in names.split():
        add(pattern.format(name), **{peer: text.format(name) for peer, text in peers.items()})


op, flat = group("elementwise"), group("elementwise", False)
each(op, "xp.{}(x)", "abs negative square exp exp2 expm1 sin cos tan sinh cosh tanh atan asinh")
each(op, "xp.{}(x)", "deg2rad nan_to_num")
each(op, "xp.{}(p)", "sqrt reciprocal log log1p log2 log10")
each(op, "xp.{}(unit)", "asin acos atanh")
each(op, "xp.{}(x, y)", "add subtract multiply maximum minimum hypot atan2 logaddexp copysign")
each(op, "xp.{}(p, q)", "divide pow remainder")
each(op, "sp.{}(unit)", "erf erfc erfinv")
each(op, "sp.{}(p)", "gammaln digamma")
op("xp.acosh(p + 1)")
op("xp.clip(x, -1, 1)")
op("xp.where(mask, x, y)")
op("x + row", "add_row")
op("x * row[:, None]", "multiply_column")
op("x**3", "cube")
each(flat, "xp.{}(x)", "floor ceil round trunc sign signbit isnan isinf isfinite")
each(flat, "xp.{}(x, y)", "less isclose nextafter")
each(flat, "xp.{}(i, j)", "bitwise_and bitwise_xor")
each(flat, "xp.{}(mask, mask2)", "logical_and logical_xor")
flat("x == y", "equal")
flat("xp.floor_divide(p, q)")
flat("i // (j + 1)", "divide_integers")
flat("i % 7", "remainder_integers")
flat("i << 3", "shift")
flat("xp.astype(x, xp.float16)", "to_half", torch="x.half()")
flat("xp.astype(x, xp.int32)", "to_integer", torch="x.int()")
flat("z * z2", "multiply_complex")
flat("z / z2", "divide_complex")
for function in ("abs", "angle", "exp", "log", "sqrt"):
    flat(f"xp.{function}(z)", f"{function}_complex")

op, flat = group("reductions"), group("reductions", False)
for where, axis in (("", ""), ("_rows", ", 1"), ("_columns", ", 0")):
    for function in ("sum", "mean", "amax"):
        op(f"xp.{function}(x{axis})", function + where)
    op(f"xp.var(x{axis})", f"var{where}", torch=f"xp.var(x{axis}, correction=0)")
    flat(f"xp.argmax(x{axis})", f"argmax{where}")
each(op, "xp.{}(x, 1)", "nansum nanmean nanmax ptp")
each(flat, "xp.{}(mask, 1)", "all any count_nonzero")
op("xp.std(x, 1)", torch="xp.std(x, 1, correction=0)")
op("xp.sum(narrow, 1)", "sum_short_rows")
op("xp.sum(narrow, 0)", "sum_few_columns")
op("xp.sum(cube, (0, 2))", "sum_outer_axes")
op("xp.prod(near1, 1)")
op("sp.logsumexp(x, 1)")
op("xp.average(x, 1, p)")
op("xp.cumsum(v, 0)")
op("xp.cumsum(x, 1)", "cumsum_rows")
op("xp.cumsum(x, 0)", "cumsum_columns")
op("xp.cumprod(near1, 1)")
op("xp.diff(x)")
op("xp.trapezoid(x)")
op("xp.cov(x)")
op("xp.linalg.vector_norm(x, axis=1)")
op("xp.linalg.matrix_norm(x)")
op("xp.linalg.vecdot(x, y)")
flat("xp.bincount(bins)", jax="xp.bincount(bins, length=n)")
flat("xp.histogram(v, 100)[0]")

op, flat = group("sorting"), group("sorting", False)
op("xp.sort(v)", torch="xp.sort(v)[0]")
op("xp.sort(double)", "sort_double", torch="xp.sort(double)[0]")
op("xp.sort(x)", "sort_rows", torch="xp.sort(x)[0]")
op("xp.sort(x, 0)", "sort_columns", torch="xp.sort(x, 0)[0]")
op("xp.sort(narrow)", "sort_short_rows", torch="xp.sort(narrow)[0]")
op("xp.topk(x, 8)[0]", jax="lax.top_k(x, 8)[0]")
op("xp.topk(wide, 50)[0]", "topk_long_rows", jax="lax.top_k(wide, 50)[0]")
op("xp.topk(narrow, 2)[0]", "topk_short_rows", jax="lax.top_k(narrow, 2)[0]")
op("xp.topk(v, n)[0]", "topk_many", jax="lax.top_k(v, n)[0]")
op("xp.median(v)", torch="xp.quantile(v, 0.5)")
op("xp.median(x, 1)", "median_rows", torch="xp.quantile(x, 0.5, 1)")
op("xp.quantile(x, 0.9, 0)")
op("xp.interp(v, rising, row)")
flat("xp.sort(places)", "sort_integers", torch="xp.sort(places)[0]")
flat("xp.argsort(v)")
flat("xp.argsort(x)", "argsort_rows")
flat("xp.unique(places)", jax=None)
flat("xp.unique(bins, return_counts=True)[1]", "unique_counts", jax=None)
flat("xp.unique(places, return_inverse=True)[1]", "unique_inverse", jax=None)
flat("xp.searchsorted(rising, v)")
flat("xp.isin(places, labels)")

op, flat = group("indexing"), group("indexing", False)
op("x.T", "transpose")
op("xp.moveaxis(cube, 2, 0)")
op("xp.flip(x, (1,))")
op("xp.roll(x, 5, 1)")
op("xp.concat([x, y], axis=1)")
op("xp.stack([x, y], -1)")
op("xp.tile(block, (4, 4 * n // 16))")
op("xp.repeat(x, 2, 1)", torch="xp.repeat_interleave(x, 2, 1)")
op("xp.pad(x, 2)", torch="nn.pad(x, (2, 2, 2, 2))")
op("xp.pad(x, 2, 'reflect')", "pad_reflect", torch="nn.pad(x[None], (2, 2, 2, 2), 'reflect')[0]")
op("x[::2, 1::3]", "slice")
op("xp.tril(x)")
op("xp.diag(row)")
op("xp.trace(x)")
op("x[labels]", "take_rows")
op("x[:, labels]", "take_columns")
op("v[places]", "take")
op("xp.take_along_axis(x, i, 1)", torch="xp.gather(x, 1, i)")
op("xp.sum(x[mask])", "boolean_mask", jax=None)
op("x.at[labels].add(y)", "add_at_rows", torch="x.index_add(0, labels, y)")
op("v.at[places].add(v2)", "add_at", torch="v.index_add(0, places, v2)")
op("row.at[bins].max(v)", "max_at", torch="row.scatter_reduce(0, bins, v, 'amax')")
for reduction, theirs in (("sum", "sum"), ("mean", "mean"), ("max", "amax"), ("min", "amin")):
    op(
        f"xp.segment_{reduction}(messages, tokens // 8, n)",
        torch="xp.zeros(n, 64).scatter_reduce(0, (tokens // 8)[:, None].expand(-1, 64), messages, "
        f"'{theirs}', include_self=False)",
    )
op(
    "xp.segment_prod(near1, labels, n)",
    torch="xp.ones(n, n).index_reduce(0, labels, near1, 'prod')",
)
op(
    "xp.segment_softmax(messages, tokens // 8, n)",
    torch="(e := (messages - xp.zeros(n, 64).index_reduce(0, k := tokens // 8, messages.detach(), "
    "'amax', include_self=False)[k]).exp()) / xp.zeros(n, 64).index_add(0, k, e)[k]",
)
flat("xp.argwhere(mask)", jax=None)
flat("xp.meshgrid(row, row2, indexing='xy')[0]")
flat("xp.arange(n * n)")
flat("xp.linspace(0, 1, n * n, dtype=xp.float32)")
flat("xp.eye(n, dtype=xp.float32)")
flat("xp.ones_like(x)")

op = group("products")
op("x @ y", "matmul")
op("x @ row", "matvec")
op("row @ x", "vecmat")
op("(x @ row) @ x", "matvec_and_back")
op("x @ row + row2 @ x", "matvec_both_ways")
op("narrow.T @ narrow", "gram_thin")
op("stack3 @ stack3", "matmul_3x3")
op("stack16 @ stack16", "matmul_16x16")
op("xp.dot(v, v2)")
op("xp.outer(row, row2)")
op("xp.kron(block, block)")
op("xp.linalg.cross(points, points2)")
op("xp.einsum('ijk,ilk->jl', cube, cube)")
op("xp.linalg.matrix_power(spd, 5)")
op("xp.linalg.multi_dot([spd, spd, rhs])")
op("la.block_diag(x, y)", torch="xp.block_diag(x, y)")
op("la.toeplitz(row, row2)", torch=None)

op, flat = group("factorisations"), group("factorisations", False)
each(op, "xp.linalg.{}(spd)", "inv det")
op("xp.linalg.cholesky((spd + spd.T) / 2)")
op("xp.linalg.eigvalsh((spd + spd.T) / 2)")
op("abs(xp.linalg.eigh((square + square.T) / 2)[1])", "eigh")
op("xp.linalg.slogdet(spd)[1]")
op("xp.linalg.solve(spd, rhs)")
op("abs(xp.linalg.qr(tall)[0])", "qr")
op("abs(xp.linalg.svd(square, full_matrices=False)[0])", "svd")
op("xp.linalg.svdvals(square)")
op("xp.linalg.pinv(tall)")
op("xp.linalg.lstsq(tall, target)[0]")
op("la.expm(square / n)", torch="xp.linalg.matrix_exp(square / n)")
op("la.lu(square)[2]")
op("la.solve_triangular(spd, rhs)", torch="la.solve_triangular(spd, rhs, upper=True)")
op("la.cho_solve((xp.tril(spd), True), rhs)", torch="xp.cholesky_solve(rhs, spd.tril())")
op("la.lu_factor(square)[0]")
op("la.lu_solve(la.lu_factor(spd), rhs)", torch="la.lu_solve(*la.lu_factor(spd), rhs)")
op("la.cho_solve(la.cho_factor((spd + spd.T) / 2), rhs)", "cho_factor", torch=None)
op("xp.linalg.cond(square)", "condition_number")
op("la.polar(square)[0]", torch=None)
flat("la.sqrtm(square / n + xp.eye(n // 4)).real", torch=None)
flat("la.eigvalsh(spd @ spd, spd)", "generalised_eigvalsh", torch=None, jax=None)
flat("abs(xp.linalg.eigvals(square)).sum()", "eigvals")
op = group("stacked factorisations")
for k in (2, 3, 6, 16):
    symmetric = f"(stack{k} + stack{k}.mT) / 2"
    op(f"xp.linalg.det(stack{k})", f"det_{k}x{k}")
    op(f"xp.linalg.inv(stack{k})", f"inv_{k}x{k}")
    op(f"xp.linalg.cholesky({symmetric})", f"cholesky_{k}x{k}")
    op(f"xp.linalg.eigh({symmetric})[0]", f"eigh_{k}x{k}")
    if k > 2:
        op(f"xp.linalg.solve(stack{k}, rhs{k})", f"solve_{k}x{k}")
op("abs(xp.linalg.qr(stack3)[0])", "qr_3x3")
op("xp.linalg.svd(stack3)[1]", "svd_3x3")

op, flat = group("Fourier transforms"), group("Fourier transforms", False)
each(flat, "ft.{}(z)", "fft ifft fftn fftshift")
each(flat, "ft.{}(x)", "rfft rfftn")
each(flat, "ft.{}(half)", "irfft irfftn")
flat("ft.fft(signal)", "fft_long")
flat("ft.fft(prime)", "fft_prime")
flat("ft.fft(z, None, 0)", "fft_columns")
flat("ft.fftn(field)", "fftn_double")
flat("ft.rfft(narrow)", "rfft_short_rows")
op("ft.irfft(ft.rfft(x) * ft.rfft(y))", "convolve_by_fft")
flat("ft.fft2(z)")
each(op, "ft.{}(x)", "dct idct dctn", jax="js.fft.{}(x)")

op, flat = group("signals"), group("signals", False)
op("xp.convolve(v, gain)")
op("sg.convolve(v, v2)", "convolve_long", jax="sg.fftconvolve(v, v2)")
op("sg.convolve2d(x, y[:5, :5], 'same')")
op("sg.fftconvolve(x, y[:31, :31], 'same')")
op("abs(sg.stft(v)[2])", "stft")
flat("sg.istft(half.T)[1]")
op("im.map_coordinates(x, xp.stack([share, share2]) * (n - 1), order=1)", "map_linear")
op("im.map_coordinates(x, xp.stack([share, share2]) * (n - 1))", "map_cubic", jax=None)

op, flat = group("everyday"), group("everyday", False)
each(op, "xp.{}(x)", "sinc cbrt corrcoef")
op("xp.gradient(x)[0]")
op("xp.unwrap(4 * x)", torch=None)
op("xp.polyval(gain[:8], x)")
op("xp.polyfit(v, v2, 3)")
op("xp.nanstd(x, 1)")
op("xp.nanmedian(x, 1)", torch="xp.nanquantile(x, 0.5, 1)")
op("xp.maximum.accumulate(x, 1)", "cummax", torch="xp.cummax(x, 1)[0]", jax="lax.cummax(x, 1)")
flat("xp.digitize(v, rising)", torch="xp.bucketize(v, rising, right=True)")
flat("xp.histogram2d(v, v2, 32)[0]")
flat("xp.triu_indices(n)[1]", torch="xp.triu_indices(n, n)[1]")

flat = group("sampling", False)
flat(
    "rng.normal((n, n))",
    numpy="rng.standard_normal((n, n), 'f4')",
    torch="xp.randn(n, n)",
    jax="rng.normal(seed, (n, n), 'f4')",
)
flat(
    "rng.uniform((n, n))",
    numpy="rng.random((n, n), 'f4')",
    torch="xp.rand(n, n)",
    jax="rng.uniform(seed, (n, n), 'f4')",
)
flat(
    "rng.exponential((n, n))",
    numpy="rng.standard_exponential((n, n), 'f4')",
    torch="xp.empty(n, n).exponential_()",
    jax="rng.exponential(seed, (n, n), 'f4')",
)
flat("rng.gumbel((n, n))", numpy="rng.gumbel(size=(n, n))", jax="rng.gumbel(seed, (n, n), 'f4')")
flat(
    "rng.truncated_normal((n, n))",
    torch="xp.nn.init.trunc_normal_(xp.empty(n, n))",
    jax="rng.truncated_normal(seed, -2, 2, (n, n), 'f4')",
)
flat(
    "rng.integers((n, n), high=n)",
    numpy="rng.integers(n, size=(n, n))",
    torch="xp.randint(n, (n, n))",
    jax="rng.randint(seed, (n, n), 0, n)",
)
flat(
    "rng.bernoulli(share)",
    numpy="rng.random((n, n), 'f4') < share",
    torch="xp.bernoulli(share)",
    jax="rng.bernoulli(seed, share)",
)
flat("rng.permutation(n * n)", torch="xp.randperm(n * n)", jax="rng.permutation(seed, n * n)")
flat("rng.categorical(x)", torch="xp.multinomial(x.softmax(1), 1)", jax="rng.categorical(seed, x)")
flat(
    "rng.categorical(row, shape=n * n)",
    "categorical_many",
    numpy="rng.choice(n, n * n, p=sp.softmax(row.astype('f8')))",
    torch="xp.multinomial(row.softmax(0), n * n, True)",
    jax=None,
)
flat("rng.choice(n * n, 10, False)", "choice_few", torch="xp.randperm(n * n)[:10]", jax=None)
flat(
    "rng.choice(n * n, n * n // 4, False)",
    "choice_many",
    torch="xp.randperm(n * n)[: n * n // 4]",
    jax=None,
)
group("sampling")("nn.dropout(x, 0.1, True)")

op, flat = group("layers"), group("layers", False)
each(op, "nn.{}(x)", "relu relu6 elu celu selu silu mish sigmoid softplus softsign leaky_relu glu")
each(op, "nn.{}(x)", "logsigmoid hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink")
each(op, "nn.{}(x, -1)", "softmax log_softmax softmin")
op("nn.gelu(x)", jax="nn.gelu(x, False)")
op("nn.softmax(x, 0)", "softmax_columns")
op("nn.softmax(narrow, -1)", "softmax_short_rows")
op("nn.threshold(x, 0.1, 2.0)")
op("nn.prelu(image, gain)")
op("nn.normalize(x)")
op("nn.linear(x, y, row)")
op("nn.bilinear(block, block, wbilinear)")
op("nn.embedding(labels, x)")
for mode in ("sum", "mean", "max"):
    op(f"nn.embedding_bag(tokens, table, starts, mode='{mode}')", f"embedding_bag_{mode}")
op("nn.embedding_bag(tokens.reshape(n, 16), table)", "embedding_bag_matrix")
op("nn.pixel_shuffle(image, 2)")
op("nn.pixel_unshuffle(image, 2)")
op("nn.unfold(image, 3, 1, 1)")
op("nn.unfold(photo, 8, 1, 0, 4)", "unfold_strided")
op("nn.fold(patches, 28, 3, 1, 1)")
op("nn.affine_grid(theta, (theta.shape[0], 1, 128, 128), False)")
for mode in ("nearest", "bilinear", "bicubic"):
    op(f"nn.grid_sample(image, grid, '{mode}', 'zeros', False)", f"grid_sample_{mode}")
op(
    "nn.grid_sample(photo, xp.moveaxis(photo[:, :2], 1, 3) / 2, 'bilinear', 'border', False)",
    "grid_sample_photo",
)
# PyTorch itself has none of these three.
flat("nn.box_iou(boxes[:n], boxes[:n])")
flat("nn.nms(boxes, scores, 0.5)")
flat("nn.batched_nms(boxes, scores, classes, 0.5)")
op("nn.layer_norm(x, (n,), row, row2)")
op("nn.rms_norm(x, (n,), row)")
op("nn.group_norm(image, 8, gain, shift)")
op("nn.instance_norm(image)")
op("nn.batch_norm(image, None, None, gain, shift, True)")
op("nn.batch_norm(x, None, None, row, row2, True)", "batch_norm_features")
op("nn.scaled_dot_product_attention(query, key, value)", "attention")
op("nn.scaled_dot_product_attention(query, key, value, is_causal=True)", "causal_attention")
op("nn.max_pool2d(image, 2)")
op("nn.max_pool2d(image, 3, 2, 1)", "max_pool2d_overlapping")
op("nn.max_pool1d(sound, 4)")
op("nn.max_pool3d(volume, 2)")
op("nn.avg_pool2d(image, 2)")
op("nn.avg_pool2d(image, 3, 1, 1)", "avg_pool2d_overlapping")
op("nn.avg_pool1d(sound, 4)")
op("nn.avg_pool3d(volume, 2)")
op("nn.adaptive_avg_pool2d(image, 1)")
op("nn.adaptive_avg_pool2d(image, 5)", "adaptive_avg_pool2d_uneven")
op("nn.adaptive_max_pool2d(image, 5)")
for mode in ("nearest", "bilinear", "bicubic"):
    op(f"nn.interpolate(image, scale_factor=2, mode='{mode}')", f"interpolate_{mode}")
op("nn.interpolate(photo, 50, mode='bilinear', antialias=True)", "interpolate_antialias")
for module in ("LSTM", "GRU", "RNN"):
    op("layer(sequence)[0]", module, f"{module}(128, 128, batch_first=True)")
op(
    "layer(sequence, sequence, sequence)[0]",
    "MultiheadAttention",
    "MultiheadAttention(128, 4, batch_first=True)",
)
op(
    "layer(sequence)",
    "TransformerEncoderLayer",
    "TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True)",
)
flat("nn.one_hot(labels, n)", jax="nn.one_hot(labels, n, dtype='i8')")

op = group("losses")
each(op, "nn.{}(x, y)", "mse_loss l1_loss huber_loss smooth_l1_loss cosine_similarity")
each(op, "nn.{}(x, y)", "pairwise_distance")
each(op, "nn.{}(x, labels)", "cross_entropy nll_loss")
each(op, "nn.{}(x, share)", "binary_cross_entropy_with_logits poisson_nll_loss")
op("nn.binary_cross_entropy(share, share2)")
op("nn.kl_div(x, share, reduction='batchmean')")
op("nn.gaussian_nll_loss(x, y, p)")
op("nn.triplet_margin_loss(x, y, x2)")
op("nn.cosine_embedding_loss(x, y, xp.sign(signs))")
op("nn.margin_ranking_loss(x, y, xp.sign(x2))")
op("nn.hinge_embedding_loss(x, xp.sign(y))")
op("nn.soft_margin_loss(x, 2.0 * mask - 1)")
op("nn.ctc_loss(nn.log_softmax(frames, -1), words, [50] * (n // 16), [12] * (n // 16))")


def convolution(name: str, x: str, w: str, stride: int, padding: int, groups: int = 1) -> None:
    general = f"({stride},) * 2, [({padding},) * 2] * 2, feature_group_count={groups}"
    text = f"nn.conv2d({x}, {w}, None, {stride}, {padding}, 1, {groups})"
    op(text, name, jax=f"lax.conv_general_dilated({x}, {w}, {general})")


op = group("convolutions")
convolution("conv_3x3", "image", "w3", 1, 1)
convolution("conv_strided", "image", "w3", 2, 1)
convolution("conv_1x1", "image", "w1", 1, 0)
convolution("conv_deep", "deep", "wdeep", 1, 1)
convolution("conv_stem", "photo", "w7", 2, 3)
convolution("conv_groups", "image", "wgroups", 1, 1, 4)
convolution("conv_depthwise", "image", "wdepth", 1, 1, 32)
convolution("conv_depthwise_strided", "image", "wdepth", 2, 1, 32)
convolution("conv_depthwise_7x7", "deep", "wdepth7", 1, 3, 128)
op("nn.conv2d(image, w3, None, 1, 2, 2)", "conv_dilated")
op("nn.conv_transpose2d(image, wup, None, 2, 1)")
op("nn.conv1d(sound, wsound, None, 1, 2)")
op("nn.conv_transpose1d(sound, wsound, None, 2)")
op("nn.conv3d(volume, wvolume, None, 1, 1)")
