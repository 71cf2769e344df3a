"""The table of operations. A new primitive needs a row, and nothing else in the tests.

The `ROWS` of every `table*.py` in this folder belong to it.
"""

import dataclasses
from collections.abc import Callable

import ml_dtypes
import numpy as np
import scipy.special

import pullback as pb
from pullback._primitives import arithmetic, elementary, random
from pullback._support import dtypes
from pullback._tensor.scope import read
from pullback._tensor.tensor import wrap

TYPES = {
    "b": ["bool"],
    "i": ["int8", "int16", "int32", "int64"],
    "u": ["uint8", "uint16", "uint32", "uint64"],
    "f": ["float16", ml_dtypes.bfloat16, "float32", "float64"],
    "c": ["complex64", "complex128"],
}
ANY, NUMBERS, REALS, ORDERED, INEXACT = "biufc", "iufc", "iuf", "biuf", "fc"
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 0.5, 2.0, -3.0]


@dataclasses.dataclass
class Row:
    """An operation, and a reference that gets floats in double precision.

    `shapes` are the arguments' shapes, in terms of a size `n`; `low` and `high` bound their
    values. `fixed` makes further arguments, such as indices, from a NumPy generator and `n`.
    `result` maps the arguments' type to the result's, where that is not what the reference gives
    or the same floating type. If `special`, the values end in every combination of `SPECIAL`.
    """

    name: str
    f: Callable
    reference: Callable
    kinds: str | list
    shapes: Callable = lambda n: [(n,)]
    low: float = -2
    high: float = 2
    fixed: Callable = lambda rng, n: []
    result: Callable | None = None
    special: bool = False
    smallest: int = 0  # the least size that it takes
    smooth: bool = True
    exact: bool = False  # whether floats must match without rounding
    heavy: bool = False  # whether compiling it is left to tests/peers, to save time
    sizing: int | None = None  # the argument that decides a size, which vmap must refuse to map

    @property
    def dtypes(self):
        names = self.kinds
        if isinstance(names, str):
            names = [name for kind in names for name in TYPES[kind]]
        return [np.dtype(name) for name in names]


def on_nodes(primitive):
    """A primitive that no public function shows alone."""
    return lambda *xs: wrap(primitive(*map(read, xs)))


def unary(name, kinds=INEXACT, reference=None, **options):
    reference = reference or getattr(np, name)
    return Row(name, getattr(pb, name), reference, kinds, **{"special": True} | options)


def binary(name, kinds, reference=None, f=None, **options):
    f, reference = f or getattr(pb, name), reference or getattr(np, name)
    return Row(name, f, reference, kinds, lambda n: [(n,), (n,)], **{"special": True} | options)


def shared(name, f, shapes, kinds=ANY, **options):
    """A row whose function is written once, for either namespace."""
    real, reference = (lambda *xs: f(pb, *xs)), (lambda *xs: f(np, *xs))
    return Row(name, real, reference, kinds, shapes, **options)


def floor_divide(x, y):
    return np.where(np.isinf(x) | np.isinf(y), x / y, x // y) if x.dtype.kind == "f" else x // y


def cube(n):
    return [(2, n, 3)]


def permutation(*axes):
    # The sizes are equal in pairs, so that a wrong inverse is not always caught by its shape.
    name, shapes = f"permute_{''.join(map(str, axes))}", lambda n: [(2, n, 2, 2)]
    return shared(name, lambda xp, x: xp.permute_dims(x, axes), shapes, exact=True)


def fourier(name, kinds, result=None):
    def f(xp, x):
        return getattr(xp.fft, name)(x, n=6, axis=1)

    return shared(name, f, cube, kinds, result=result, smallest=1)


def repeated_indices(rng, n):
    """More indices than places, of both signs."""
    return [rng.integers(-3, 3, n + 2 * bool(n))]


def scatter(name, combine, kinds, **options):
    def reference(x, new, index):
        x = x.copy()
        for column, place in enumerate(index):
            x[:, place] = combine(x[:, place], new[:, column])
        return x

    def f(x, new, index):
        return getattr(x.at[:, index], name)(new)

    def shapes(n):
        return [(2, 3), (2, n + 2 * bool(n))]

    return Row(f"scatter_{name}", f, reference, kinds, shapes, fixed=repeated_indices, **options)


def assigned(xp, x, new):
    x = x.copy()
    x[1, ::-2] = new
    return x


def conversion(dtype):
    def reference(x):
        if np.dtype(dtype).kind in "iu" and x.dtype.kind == "f":  # saturates; NaN gives 0
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            whole = [0 if v != v else int(max(low, min(high, v))) for v in x.ravel().tolist()]
            return np.array(whole, dtype).reshape(x.shape)
        return x.astype(dtype)

    smooth = dtype in ("float64", "complex128")
    kinds = ANY if dtype in ("bool", "complex128") else ORDERED
    return Row(
        f"astype_{np.dtype(dtype)}",
        lambda x: pb.astype(x, np.dtype(dtype)),
        reference,
        kinds,
        low=-2 if smooth else -300,
        high=2 if smooth else 300,
        result=lambda _: dtype,
        special=True,
        smooth=smooth,
    )


def whole_power(x, y):
    if x.dtype.kind in "fc":
        return np.power(x, y)
    bits, pairs = 8 * x.itemsize, zip(x.ravel().tolist(), y.ravel().tolist(), strict=True)
    values = [pow(a, abs(b), 1 << bits) if b >= 0 or abs(a) == 1 else 0 for a, b in pairs]
    return np.array(values, f"u{x.itemsize}").view(x.dtype).reshape(x.shape)


def scale(x, y):
    return np.where(np.isnan(x * y) & ((x == 0) | (y == 0)), 0, x * y)


def chain(x, y):
    return np.where(np.isnan(x * y) & (x == 0), 0, x * y)


def threefry(key, counter):
    """Threefry-2x32-20 (Salmon et al., 2011), on Python's integers."""

    def block(key, counter):
        keys = [key % 2**32, key >> 32, key % 2**32 ^ key >> 32 ^ 0x1BD11BDA]
        a, b = counter % 2**32, counter >> 32
        for group in range(6):
            a, b = (a + keys[group % 3]) % 2**32, (b + keys[(group + 1) % 3] + group) % 2**32
            for bits in [(13, 15, 26, 6), (17, 29, 16, 24)][group % 2] if group < 5 else ():
                a = (a + b) % 2**32
                b = (b << bits | b >> 32 - bits) % 2**32 ^ a
        return b << 32 | a

    return np.array(list(map(block, key.tolist(), counter.tolist())), "uint64")


def stepped(x, steps):
    ys = []
    for step in steps:
        ys.append(x := x * step + x)
    return np.concatenate([x, *ys])


def scanned(x, steps):
    last, ys = pb.scan(lambda c, step: (c * step + c,) * 2, x, steps)
    return pb.concat([last, ys.reshape(-1)])


def looped(x, y, trips):
    return pb.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, c[1] * y), (0, x))[1]


@pb.custom_jvp
def square_jvp(x):
    return x * x


@pb.custom_vjp
def square_vjp(x):
    return x * x


square_jvp.defjvp(lambda xs, ts: (square_jvp(*xs), 2 * xs[0] * ts[0]))
square_vjp.defvjp(lambda x: (square_vjp(x), x), lambda x, c: (2 * pb.conj(x) * c,))


def replayed(x):
    """Linear in `x`, with a slope of 1 that a derivative has to draw again."""
    rng = pb.random.Generator(0)
    f = pb.checkpoint(lambda x: x * (pb.random.uniform((), rng=rng) < 2))
    return pb.vjp(f, x)[1](x)[0]


def two(n):
    return [(n,), (n,)]


def real_part(dtype):
    return np.empty(0, dtype).real.dtype


def matrices(name, shapes):
    return shared(name, lambda xp, a, b: a @ b, shapes, low=-1, high=1)


POSITIVE, UNIT = {"low": 0.3, "high": 3}, {"low": -0.8, "high": 0.8}
NEAR_ONE = {"low": 0.8, "high": 1.2}
DOUBLE = ["float64", "complex128"]

ROWS = [
    # Arithmetic
    binary("add", ANY),
    binary("subtract", NUMBERS),
    binary("multiply", ANY),
    binary("mul_no_nan", "f", scale, on_nodes(arithmetic.mul_no_nan)),
    binary("chain", "f", chain, on_nodes(arithmetic.chain)),
    binary("strict", "f", np.multiply, on_nodes(arithmetic.strict)),
    Row("kink", on_nodes(lambda x: arithmetic.kink(x, x)), np.copy, "f"),
    Row("nonzero_mask", on_nodes(arithmetic.nonzero), lambda x: (x != 0).astype(x.dtype), "f"),
    binary("divide", INEXACT, **POSITIVE),
    binary("floor_divide", REALS, floor_divide, **POSITIVE),
    binary("remainder", REALS, **POSITIVE),
    binary("pow", NUMBERS, whole_power, **POSITIVE),
    binary("maximum", ORDERED, exact=True),
    binary("minimum", ORDERED, exact=True),
    binary("copysign", "f", exact=True),
    binary("hypot", "f"),
    binary("atan2", "f"),
    binary("nextafter", ["float64"], exact=True),
    unary("negative", NUMBERS, exact=True),
    unary("abs", NUMBERS, result=real_part),
    unary("sign", NUMBERS),
    *(unary(name, "f", exact=True) for name in ("floor", "ceil", "trunc", "round")),
    shared("broadcasting", lambda xp, a, b, c: a * b + c, lambda n: [(n, 1), (3,), ()], NUMBERS),
    # Comparisons and bits
    *(binary(name, ANY) for name in ("equal", "not_equal")),
    *(binary(name, ORDERED) for name in ("less", "less_equal")),
    *(binary(f"bitwise_{name}", "biu") for name in ("and", "or", "xor")),
    *(binary(f"bitwise_{name}_shift", "iu") for name in ("left", "right")),
    unary("bitwise_invert", "biu"),
    Row(
        "bitcast",
        on_nodes(lambda x: arithmetic.bitcast(x, pb.int64)),
        lambda x: x.view("int64"),
        ["float64", "uint64"],
    ),
    binary("threefry", ["uint64"], threefry, on_nodes(random.threefry)),
    shared(
        "where",
        lambda xp, x, y, test: xp.where(test, x, y),
        lambda n: [(n,), (2, 1)],
        fixed=lambda rng, n: [rng.random(n) < 0.5],
        exact=True,
    ),
    # Complex parts and conversions
    unary("conj", "c", exact=True),
    *(unary(name, "c", result=real_part, exact=True) for name in ("real", "imag")),
    binary(
        "complex",
        ["float32", "float64"],
        lambda x, y: x + 1j * y,
        on_nodes(arithmetic.complex_),
        result=lambda dtype: np.result_type(dtype, "complex64"),
        special=False,
    ),
    *map(conversion, ["bool", "int8", "uint16", "int64", "uint64", "float16", ml_dtypes.bfloat16]),
    *map(conversion, ["float32", "float64", "complex128"]),
    # Elementary and special functions
    *map(unary, ["exp", "exp2", "expm1", "sin", "cos", "sinh", "cosh"]),
    *(unary(name, **POSITIVE) for name in ("sqrt", "log", "log1p", "log2", "log10")),
    *(unary(name, **UNIT) for name in ("tan", "tanh", "asin", "acos", "atan", "asinh", "atanh")),
    unary("acosh", low=1.2, high=3),
    *(unary(name, "f", getattr(scipy.special, name)) for name in ("erf", "erfc")),
    unary("erfinv", "f", lambda x: np.copysign(scipy.special.erfinv(x), x), **UNIT),
    unary("gammaln", "f", scipy.special.gammaln, **POSITIVE),
    unary("digamma", "f", scipy.special.digamma, **POSITIVE),
    Row("sech_squared", on_nodes(elementary.sech_squared), lambda x: np.cosh(x) ** -2, INEXACT),
    Row("logistic", on_nodes(elementary.logistic), scipy.special.expit, "f", special=True),
    # Views and updates
    shared("reshape", lambda xp, x: xp.reshape(x.T, (2, 3 * x.shape[1])), lambda n: [(6, n)]),
    permutation(1, 0, 2, 3),
    permutation(0, 3, 2, 1),
    permutation(1, 2, 3, 0),
    permutation(2, 0, 3, 1),
    shared("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, len(x), 3)), lambda n: [(n, 1)]),
    shared("slice", lambda xp, x: x[1, 1::3, ::-2], cube, exact=True),
    shared("update", assigned, lambda n: [(2, n, 3), ((n + 1) // 2, 1)], exact=True),
    shared("roll", lambda xp, a: xp.roll(a, (1, -7), (0, 1)), lambda n: [(3, n)]),
    shared("concat", lambda xp, a, b: xp.concat([a, b, a], axis=1), lambda n: [(2, n), (2, 3)]),
    shared("range", lambda xp, x: x * xp.arange(7, 7 - 2 * len(x), -2), lambda n: [(n,)], DOUBLE),
    # Indexing
    shared("gather", lambda xp, x, i: x[:, i], lambda n: [(2, 3, 2)], fixed=repeated_indices),
    shared(
        "gather_apart",
        lambda xp, x, i, j: x[i, :, j],
        lambda n: [(3, 2, 4)],
        fixed=lambda rng, n: [rng.integers(-3, 3, (n, 1)), rng.integers(0, 4, 2, "uint8")],
    ),
    scatter("set", lambda old, new: new, ANY, exact=True),
    scatter("add", np.add, ANY),
    scatter("multiply", np.multiply, ANY, **NEAR_ONE),
    scatter("min", np.minimum, ORDERED, exact=True),
    scatter("max", np.maximum, ORDERED, exact=True),
    # Reductions and contractions
    shared("sum_middle", lambda xp, x: xp.sum(x, axis=1), cube),
    shared("sum_outer", lambda xp, x: xp.sum(x, axis=(0, 2), keepdims=True), cube),
    shared("prod", lambda xp, x: xp.prod(x, axis=(0, 1)), cube, **NEAR_ONE),
    shared("max", lambda xp, x: xp.max(x, axis=1), cube, ORDERED, smallest=1, exact=True),
    shared("min", lambda xp, x: xp.min(x, axis=(0, 2)), cube, ORDERED, exact=True),
    shared("cumsum", lambda xp, x: xp.cumsum(x, axis=1), cube),
    shared("cumprod", lambda xp, x: xp.cumprod(x, axis=1), cube, **NEAR_ONE),
    shared("sort", lambda xp, x: xp.sort(x, stable=True), lambda n: [(n,)], ORDERED, special=True),
    shared("argsort", lambda xp, x: xp.argsort(x, axis=1, stable=True), cube, ORDERED),
    matrices("matmul", lambda n: [(2, n), (n, 3)]),
    matrices("matmul_stacked", lambda n: [(2, 1, n, 2), (3, 2, n)]),
    matrices("matmul_vector", lambda n: [(n, 3), (3,)]),
    fourier("fft", ["complex64", "complex128"]),
    fourier("ifft", ["complex64", "complex128"]),
    fourier("rfft", ["float32", "float64"], dtypes.complex_of),
    fourier("irfft", ["complex64", "complex128"], dtypes.real_of),
    # Programs inside programs
    Row("stop_gradient", pb.stop_gradient, lambda x: x, DOUBLE, smooth=False, exact=True),
    Row("jit", pb.jit(lambda x: x * x), np.square, DOUBLE),
    Row("checkpoint", pb.checkpoint(lambda x: x * x), np.square, DOUBLE),
    Row("custom_jvp", square_jvp, np.square, DOUBLE),
    Row("custom_vjp", square_vjp, np.square, DOUBLE),
    Row("replay", replayed, lambda x: x, DOUBLE),
    Row("scan", scanned, stepped, ["int32", *DOUBLE], lambda n: [(2,), (n, 2)], -0.3, 0.3),
    Row(
        "cond",
        lambda x, y, test: pb.cond(test, pb.multiply, pb.subtract, x, y),
        lambda x, y, test: x * y if test else x - y,
        ["uint8", "float16", *DOUBLE],
        two,
        fixed=lambda rng, n: [np.array(rng.random() < 0.5)],
    ),
    Row(
        "while_loop",
        looped,
        lambda x, y, trips: x * y ** int(trips),
        ["int64", *DOUBLE],
        two,
        fixed=lambda rng, n: [np.array(rng.integers(1, 4))],
    ),
]
