"""The elementary functions on both tiers, against mpmath and against NumPy's special values.

`python tests/test_accuracy.py` measures on more arguments, and prints the tables of
docs/accuracy.md.
"""

import ctypes
import hashlib
import itertools
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import pullback as pb
from pullback._array import mathematics
from pullback._codegen.language import POINTER, Kernel, load, store
from pullback._codegen.math import COMPLEX, REAL
from pullback._codegen.numbers import from_parts, parts
from pullback._runtime.cpu import emitting, host, jit
from pullback._support.dtypes import complex64, complex128, float32, float64, int64

LANES = 8
BINARY = ("pow", "atan2", "hypot", "divide", "logaddexp")
ORDERS = (0, 1, 2, 5, 30, 200)
REALS = [*(name for name in REAL if name != "polygamma"), *(f"polygamma {n}" for n in ORDERS)]
EXPONENTS = (-2, 3, 4, 6, -3, 31, -0.5, 1.5, -12.5)
USUAL = REALS[:-2]  # at the high orders, SciPy overflows too early to be a reference
# The public functions that are not a primitive of the same name.
BUILT = {
    "sqrt": pb.sqrt,
    "exp2": pb.exp2,
    "logaddexp": pb.logaddexp,
    "deg2rad": pb.deg2rad,
    "rad2deg": pb.rad2deg,
    **{f"x**{n}": lambda x, n=n: x**n for n in EXPONENTS},
}
PUBLIC = {**BUILT, "logistic": pb.nn.sigmoid, "polygamma 0": pb.digamma}
ZEROS = {"gammaln": -2.457, "polygamma 0": -0.504, "polygamma 2": -0.497}  # roughly
each_float = pytest.mark.parametrize("dtype", [float32, float64], ids=str)
each_complex = pytest.mark.parametrize("dtype", [complex64, complex128], ids=str)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@cache
def compiled(name, dtype, lanes):
    """A kernel on rows of real numbers: the parts of each operand, then those of the result."""
    name, *order = name.split()
    function = partial((COMPLEX if dtype.kind == "c" else REAL)[name], *map(int, order))
    real, width = np.finfo(dtype).dtype, 1 + (dtype.kind == "c")
    real = float32 if real == float32 else float64
    kernel = Kernel("f", [POINTER, int64])
    rows, size = kernel.parameters
    for i in kernel.loop(0, size, max(lanes)):
        operands = [
            from_parts([load(rows, size * (k * width + p) + i, real, n) for p in range(width)])
            for k, n in enumerate(lanes)
        ]
        for row, part in enumerate(parts(function(*operands)), len(lanes) * width):
            store(rows, size * row + i, part)
    return jit.MachineCode("f", emitting.object_code(kernel))


def run(name, dtype, *operands, lanes=None):
    operands = np.broadcast_arrays(*(np.array(x, dtype, ndmin=1) for x in operands))
    split = (np.real, np.imag) if dtype.kind == "c" else (np.real,)
    given = [part(x) for x in (*operands, np.zeros_like(operands[0])) for part in split]
    rows = np.pad(given, ((0, 0), (0, -len(given[0]) % LANES)))
    code = compiled(name, dtype, lanes or (LANES,) * len(operands))
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    call(rows.ctypes.data, rows.shape[1])
    return rows[-len(split) :, : len(given[0])].T.copy().view(dtype)[:, 0]


def on_both_tiers(name, dtype, *operands):
    """What users get. The higher orders of polygamma are only reached as derivatives."""
    if (function := PUBLIC.get(name) or getattr(pb, name, None)) is None:
        return [run(name, dtype, *operands)]
    results = []
    for tier in ("always", "never"):
        with pb.config(compile=tier):
            results.append(np.asarray(function(*map(pb.asarray, operands))))
    return results


def assert_same(found, wanted, *operands):
    same = (found == wanted) & (np.signbit(found) == np.signbit(wanted))
    wrong = ~(same | np.isnan(found) & np.isnan(wanted))
    assert not wrong.any(), np.stack(np.broadcast_arrays(*operands, found, wanted), 1)[wrong]


# Arguments


def spread(rng, dtype, count):
    """Numbers of every size, with more where the functions change method or cancel."""
    info, each = np.finfo(dtype), count // 10
    ends = np.log([info.smallest_subnormal, info.tiny, info.max]).astype(float)
    near = rng.uniform(-1, 1, each) * 2 ** rng.uniform(-info.nmant, 0, each)
    groups = [
        np.exp(rng.uniform(ends[0], ends[2], 2 * each)),
        *(rng.uniform(0, high, each) for high in (0.5, 1, 3, 12, np.sqrt(-ends[0]), -ends[0])),
        rng.choice([1, 1, 1, 2, np.pi / 2, np.pi, 1.4616321449683623], each) + near,
        rng.choice(abs(ends), each) + rng.uniform(-1, 1, each),
    ]
    return (rng.permutation(np.concatenate(groups)) * rng.choice([-1, 1], each * 10)).astype(dtype)


def arguments(name, dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    operands = [spread(rng, info.dtype, count) for _ in range(1 + (name in BINARY))]
    if dtype.kind == "c":
        operands = [x + 1j * spread(rng, info.dtype, count) for x in operands]
        operands[0][::10] = np.exp(1j * rng.uniform(-4, 4, count // 10)) - (name == "log1p")
    if name == "pow" and dtype.kind == "c":
        operands = [rng.uniform(-2, 2, (count, 2)) @ [1, 1j] for _ in operands]
    elif name == "pow":  # most results should be in range
        x, y = operands
        x[::2] = abs(x[::2])
        y[::2] = (rng.uniform(-1.05, 1, count) * np.log(info.max) / np.log(x))[::2]
        y[1::4] = np.round(y[1::4])
        x[4::8] = 1 + (x[4::8] % 1 - 0.5) * 2 ** rng.uniform(-info.nmant, 0, len(x[4::8]))
        y[4::8] = rng.uniform(-1.05, 1, len(x[4::8])) * np.log(info.max) / np.log(x[4::8])
    elif "gamma" in name:  # beside the poles
        (x,), few = operands, len(operands[0][::5])
        x[::5] = rng.uniform(-1, 1, few) * 2 ** rng.uniform(-info.nmant, 0, few)
        x[::5] -= rng.integers(0, 20, few)
    finite = np.isfinite(operands).all(0) & np.not_equal(operands, 0).all(0)
    return [x[finite].astype(dtype) for x in operands]


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 2**24 - 1, info.max, np.inf]
    return np.array([np.nan, *sizes, *np.negative(sizes, dtype=float)], dtype)


# References


def exact_polygamma(order, x):
    if x > 0:
        return (
            mp.psi(order, x) if x < 1e30 or not order else -mp.factorial(order - 1) / (-x) ** order
        )
    if mp.isint(x):
        return mp.nan
    if x > -30:
        return mp.psi(order, x)
    t = x - mp.floor(x)  # the reflection formula, twice over: mpmath would take -x steps
    return mp.psi(order, t) + (-1) ** order * (mp.psi(order, 1 - x) - mp.psi(order, 1 - t))


def exact_erfinv(y):
    x = mp.mpf(float(scipy.special.erfinv(float(y))))
    return x - (mp.erf(x) - y) * mp.exp(x * x) * mp.sqrt(mp.pi) / 2 if abs(y) < 1 else x


EXACT = {
    "abs": abs,
    "divide": mp.fdiv,
    "erfc": lambda x: mp.erfc(max(-99, min(x, 99))),
    "erfinv": exact_erfinv,
    "gammaln": lambda x: mp.inf if x <= 0 and mp.isint(x) else mp.re(mp.loggamma(x)),
    "log2": lambda x: mp.log(x, 2),
    "logistic": lambda x: 1 / (1 + mp.exp(-x)),
    "pow": mp.power,
    "exp2": lambda x: mp.power(2, max(-9999, min(x, 9999))),
    "logaddexp": lambda a, b: max(a, b) + mp.log1p(mp.exp(max(-9999, -abs(a - b)))),
    "deg2rad": mp.radians,
    "rad2deg": mp.degrees,
    **{f"x**{n}": lambda x, n=n: x**n for n in EXPONENTS},
    **{f"polygamma {n}": partial(exact_polygamma, n) for n in ORDERS},
}
NUMPY = {
    "logistic": lambda x: np.exp(-np.logaddexp(0, -x)),
    "pow": np.power,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "erfinv": lambda x: np.copysign(scipy.special.erfinv(x), x),  # SciPy loses the sign of -0
    "gammaln": lambda x: np.where(abs(x) < 1e-300, -np.log(abs(x)), scipy.special.gammaln(x)),
    **{f"polygamma {n}": partial(scipy.special.polygamma, n) for n in ORDERS},
}


def cancelled(name, x, *others):
    """The size of the terms that cancel at a negative argument. Errors are relative to that."""
    if name == "logaddexp":  # which also rounds the difference of its operands
        gap = min(abs(x - others[0]), 9999)
        return max(-max(x, *others), gap * mp.exp(-gap))
    if name == "gammaln" and x < 0:
        return max(1, mp.loggamma(1 - x))
    if name == "polygamma 0" and x < 0:
        return max(1, mp.log(1 - x))
    if name.startswith("polygamma") and x < 0:
        order = int(name.split()[1])
        return mp.factorial(order) / abs(x - mp.nint(x) or 1) ** (order + 1)
    return 0


def ulps(found, exact, info, floor=0):
    """The error, in units of the last place of the exact result."""
    if mp.isnan(exact) or np.isnan(found):
        return 0 if mp.isnan(exact) and not np.isfinite(found) else np.inf
    top = mp.ldexp(1, info.maxexp)
    found, exact = (max(-top, min(x, top)) for x in (mp.mpf(float(found)), exact))
    size = min(max(abs(exact), floor, float(info.tiny)), float(info.max))
    return float(mp.ldexp(abs(found - exact), info.nmant + 1 - mp.frexp(size)[1]))


def real_errors(name, dtype, operands, least=cancelled):
    """For each argument, the error on each tier."""
    exact, info = EXACT.get(name) or getattr(mp, name), np.finfo(dtype)
    with mp.workprec(120):
        results = zip(*on_both_tiers(name, dtype, *operands), strict=True)
        for found, *xs in zip(results, *operands, strict=True):
            value = exact(*(points := [mp.mpf(float(x)) for x in xs]))
            value = mp.nan if isinstance(value, mp.mpc) else value
            floor = least(name, *points)
            yield [ulps(x, value, info, floor) for x in found]


def complex_errors(name, dtype, operands):
    """Each part counts by itself, except where cancellation cannot be avoided."""
    exact, info = EXACT.get(name) or getattr(mp, name), np.finfo(dtype)
    for found, plain, *zs in zip(*on_both_tiers(name, dtype, *operands), *operands, strict=True):
        exponents = np.frexp([zs[0].real, zs[0].imag])[1]
        with mp.workprec(200 + 3 * int(abs(exponents).max())):  # mpmath's own formulas cancel
            value = mp.mpc(exact(*(mp.mpc(complex(z)) for z in zs)))
            floor = abs(value) if name in ("divide", "pow", "expm1") else 0
            errors = [
                max(ulps(z.real, value.real, info, least), ulps(z.imag, value.imag, info, least))
                for z, least in ((found, floor), (plain, abs(value) if name == "log1p" else floor))
            ]
        yield errors


def largest(errors):
    """On each tier."""
    return np.max(list(errors), axis=0)


# Tests


@each_float
@pytest.mark.parametrize("name", [*REALS, *BUILT])
def test_real_functions_are_within_four_ulps(name, dtype):
    operands = arguments(name, dtype, 60 if "polygamma" in name else 1000)
    assert largest(real_errors(name, dtype, operands)).max() <= 4


def test_every_public_function_that_rounds_is_measured():
    exact = "ceil conj copysign floor imag isclose isfinite isinf isnan nan_to_num nextafter real"
    exact += " round sign signbit trunc"
    others = {*exact.split(), "digamma", "angle"}  # polygamma 0, and atan2
    own = {name for name in pb.__all__ if vars(mathematics).get(name, 0) is vars(pb).get(name)}
    assert own - others - {"Tensor", "finfo"} <= {*REALS, *BUILT} and "erf" in own


@each_float
@pytest.mark.parametrize("name", [*USUAL, "sqrt", "exp2", "logaddexp"])
def test_real_special_values_are_numpys(name, dtype):
    operands = np.array([*itertools.product(specials(dtype), repeat=1 + (name in BINARY))]).T
    wanted = (NUMPY.get(name) or getattr(np, name))(*operands.astype(float)).astype(dtype)
    for found in on_both_tiers(name, dtype, *operands):
        close = np.isclose(found, wanted, 1e-5, 0) & (wanted != 0)
        assert_same(np.where(close, wanted, found), wanted, *operands)


@each_float
@pytest.mark.parametrize("y", [0.5, -0.5, 1.5, -1.5, 2.5, 5, -3, -4, 6, 32, -31.5])
def test_a_known_exponent_gives_what_any_other_does(y, dtype):
    roots = np.arange(1, 400, dtype=dtype)
    x = np.concatenate([specials(dtype), spread(np.random.default_rng(0), dtype, 500), roots**2])
    wanted = run("pow", dtype, x, y)
    found = np.asarray(pb.jit(lambda x: x**y)(x))
    close = (abs(found - wanted) <= 2 * np.spacing(abs(wanted))) & (wanted != 0)
    assert_same(np.where(close, wanted, found), wanted, x)
    exact = (roots.astype(float) ** (2 * y) < 2**24) & (y > 0)
    assert_same(found[-len(roots) :][exact], roots[exact].astype(float) ** (2 * y))


@each_complex
@pytest.mark.parametrize("n", [5, 16, -8])
def test_whole_powers_of_complex_numbers(n, dtype):
    z = (np.random.default_rng(0).normal(size=(500, 2)) @ [1, 1j]).astype(dtype)
    found = pb.jit(lambda z: z**n)(z)
    np.testing.assert_allclose(
        found, z.astype(np.clongdouble) ** n, 2 * abs(n) * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("y", [0.5, -0.5, 1.5, 5, -3, -32])
def test_derivatives_of_a_known_exponent(y):
    f, x, factor = lambda x: x**y, np.linspace(0.5, 2, 9), 1
    for order in range(1, 8):
        f, factor = pb.grad(f), factor * (y - order + 1)
        np.testing.assert_allclose(pb.jit(pb.vmap(f))(x), factor * x ** (y - order), 1e-14)


@each_float
def test_results_that_should_be_exact(dtype):
    info = np.finfo(dtype)
    for name, x, y in [("exp", 0, 1), ("cos", 0, 1), ("cosh", 0, 1), ("erfc", 0, 1),
                       ("logistic", 0, 0.5), ("sin", np.pi / 2, 1), ("cos", np.pi, -1),
                       ("atan", 1, np.pi / 4), ("acos", -1, np.pi), ("asin", 1, np.pi / 2),
                       ("tanh", 20, 1), ("logistic", 40, 1)]:  # fmt: skip
        assert run(name, dtype, x) == dtype.type(y), name
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    assert_same(run("log2", dtype, np.ldexp(1.0, twos)), twos)
    assert_same(run("pow", dtype, 2, twos), np.ldexp(1.0, twos))
    tens = range(int(np.log10(info.tiny)), int(np.log10(info.max)) + 1)
    assert_same(run("log10", dtype, [float(f"1e{n}") for n in tens]), np.array(tens))
    pairs = [(x, n) for x in range(-300, 300) for n in range(54) if abs(x**n) < 2 / info.eps]
    assert_same(run("pow", dtype, *np.transpose(pairs)), np.array([x**n for x, n in pairs]))
    roots = np.arange(4000)
    assert_same(run("pow", dtype, roots**2, 0.5), roots)
    assert_same(run("hypot", dtype, 3 * roots[:800], 4 * roots[:800]), 5 * roots[:800])
    (x,) = arguments("exp", dtype, 1000)
    assert_same(run("pow", dtype, x, 1), x)


@each_float
def test_bounded_functions_stay_in_bounds(dtype):
    (x,) = arguments("exp", dtype, 200_000)
    for name in ("sin", "cos", "tanh", "erf", "logistic"):
        assert abs(run(name, dtype, x)).max() == 1, name
    assert run("cosh", dtype, x).min() == 1


@each_float
def test_every_nan_stays_a_nan(dtype):
    nans = (~np.arange(4096, dtype=f"u{dtype.itemsize}")).view(dtype)  # exp shifts these bits
    for name in REALS:
        assert np.isnan(run(name, dtype, *[nans] * (1 + (name in BINARY)))).all(), name


def near_half_pi(dtype):
    """For each exponent, a continued fraction finds the mantissa that cancels the most."""
    info, hard = np.finfo(dtype), []
    with mp.workprec(1400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            top, bottom = int(mp.ldexp(2 / mp.pi, exponent + 256)) % 2**256, 2**256
            before, mantissa = 0, 1
            while (after := before + bottom // top * mantissa) < 2 ** (info.nmant + 1):
                before, mantissa, top, bottom = mantissa, after, bottom % top, top
            hard.append(np.ldexp(float(mantissa), exponent))
    return np.array(hard, dtype)


@each_float
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_arguments_closest_to_multiples_of_half_pi(name, dtype):
    compiled, _ = largest(real_errors(name, dtype, [near_half_pi(dtype)]))
    assert compiled <= 4  # the C library, which NumPy calls, is not always


@each_complex
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_functions_are_accurate(name, dtype):
    limit = 16 if name == "pow" else 8
    assert largest(complex_errors(name, dtype, arguments(name, dtype, 200))).max() <= limit


@each_complex
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_cuts_and_special_values_are_numpys(name, dtype):
    values = [np.nan, *(s * x for x in (0.0, 0.5, 1.0, 2.0, np.inf) for s in (1, -1))]
    grid = np.array([complex(a, b) for a in values for b in values], dtype)
    operands = np.array([*itertools.product(grid, repeat=1 + (name in BINARY))]).T
    if name in ("pow", "expm1"):  # NumPy's infinities are accidents of its formulas here
        operands = operands[:, np.isfinite(operands).all(0)]
    if name == "acosh" and np.isnan(np.arccosh(complex(0, np.nan)).imag):
        pytest.skip("this NumPy predates C17, by which acosh(0 + NaN i) is NaN + i pi / 2")
    found, wanted = run(name, dtype, *operands), (NUMPY.get(name) or getattr(np, name))(*operands)
    # C99 leaves these signs open.
    unsigned = np.isnan(wanted) | ~np.isfinite(operands[0].imag) & (name == "exp")
    for part in (np.real, np.imag):
        a, b = (np.where(unsigned, abs(part(x)), part(x)) for x in (found, wanted))
        close = np.isclose(a, b, 1e-5, 1e-6 * np.nan_to_num(abs(wanted), posinf=0))
        assert_same(np.where(close & ((a != 0) | (b != 0)), b, a), b, *operands)


@each_complex
def test_complex_expm1_near_whole_turns(dtype):
    z = (2j * np.pi * np.arange(-50, 50) + np.linspace(-1e-3, 1e-3, 100) * (1 + 1j)).astype(dtype)
    assert largest(complex_errors("expm1", dtype, [z])).max() <= 4


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_complex_logarithms_on_the_unit_circle(name):
    z = np.exp(1j * np.linspace(-3, 3, 2000)) - (name == "log1p")
    assert largest(complex_errors(name, complex128, [z])).max() <= 4


CASES = [
    *itertools.product(USUAL, [float32, float64]),
    *itertools.product(COMPLEX, [complex128]),
]


def fingerprint(name, dtype, lanes=LANES):
    operands = arguments(name, dtype, 2000)
    result = run(name, dtype, *operands, lanes=(lanes,) * len(operands)).view(np.finfo(dtype).dtype)
    return hashlib.sha256(np.where(np.isnan(result), np.nan, result).tobytes()).hexdigest()


def test_a_lane_does_not_depend_on_the_others():
    for case in CASES:
        assert fingerprint(*case, lanes=1) == fingerprint(*case), case


@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if case[0] in BINARY], ids=str)
def test_either_operand_may_be_a_scalar(name, dtype):
    x, y = arguments(name, dtype, 400)
    x = x[::LANES].repeat(LANES)[: len(y)]
    for operands, lanes in (((x, y), (1, LANES)), ((y, x), (LANES, 1))):
        found = run(name, dtype, *operands, lanes=lanes)
        np.testing.assert_array_equal(found, run(name, dtype, *operands))


@pytest.mark.slow
def test_code_for_avx2_gives_the_same_bits():
    if not host.llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("needs AVX2")
    program = "import test_accuracy as t; print(*(t.fingerprint(*case) for case in t.CASES))"
    environment = {**os.environ, host.LEVEL_VARIABLE: "x86-64-v3"}
    printed = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", program],
        cwd=Path(__file__).parent,
        env=environment,
        text=True,
    )
    assert printed.split() == [fingerprint(*case) for case in CASES]


def worst(name, dtype):
    if dtype.kind == "c":
        return largest(complex_errors(name, dtype, arguments(name, dtype, 3000)))[:1]
    count = 1500 if "polygamma" in name else 30_000
    if dtype is float64 or name in BUILT:
        return largest(real_errors(name, dtype, arguments(name, dtype, count)))
    batches = [arguments(name, dtype, count * 100)]
    if name not in BINARY and "gamma" not in name:  # and every float32 from 1/16 to 16
        fractions = np.arange(2**23, 2**24, dtype=dtype).reshape(32, -1)
        scales = [sign * 2.0**n for sign in (1, -1) for n in range(-27, -19)]
        batches = itertools.chain(batches, ([x * scale] for x in fractions for scale in scales))
    return largest(largest(real_errors(name, dtype, suspects(name, batch))) for batch in batches)


def suspects(name, operands):
    """Where either tier is furthest from the float64 function, for mpmath to judge."""
    found, wide = on_both_tiers(name, float32, *operands), run(name, float64, *operands)
    distances = np.nan_to_num(abs((found - wide) / np.spacing(wide.astype(float32))))
    count = len(wide) // 50_000
    return [x[np.argpartition(distances, -count)[:, -count:].ravel()] for x in operands]


def beside_zeros(name, dtype):
    """In ULPs of the result alone, where it is least."""
    if name == "logaddexp":
        operands = [np.log(p := np.linspace(0.01, 0.99, 99)), np.log1p(-p)]
    elif name in ZEROS:
        zero = dtype.type(mp.findroot(EXACT[name], ZEROS[name]))
        operands = [zero + np.spacing(zero) * np.arange(-50, 51)]
    else:
        operands = [near_half_pi(dtype)]
    operands = [x.astype(dtype) for x in operands]
    return largest(real_errors(name, dtype, operands, least=lambda *_: 0))


def error_of_kernel(name, dtype):
    """In roundings of the largest element, against long doubles or as a residual."""
    rng, errors = np.random.default_rng(0), []
    if "fft" in name:
        for n in (2, 3, 60, 97, 1024, 1155, 4099, 65_536, 100_003):
            x = rng.normal(size=(4, n)).astype(dtype)
            found = pb.jit(getattr(pb.fft, name))(x)
            errors.append((found, getattr(np.fft, name)(x.astype(np.longdouble))))
    for n in () if errors else (2, 3, 4, 7, 16):
        x = rng.normal(size=(1000, n, n))
        a = (x @ x.mT / n + np.eye(n)).astype(dtype)
        found = pb.tree.map(lambda x: np.longdouble(x), pb.jit(getattr(pb.linalg, name))(a))
        errors.append((RESIDUALS[name](found, np.longdouble(a)), a))
    worst = max(abs(np.asarray(found) - exact).max() / abs(exact).max() for found, exact in errors)
    return [float(worst / np.finfo(dtype).eps)]


RESIDUALS = {  # each gives the matrix back
    "inv": lambda inverse, a: a @ inverse @ a,
    "cholesky": lambda lower, a: lower @ lower.mT,
    "qr": lambda qr, a: qr[0] @ qr[1],
    "eigh": lambda pair, a: pair[1] * pair[0][:, None] @ pair[1].mT,
}


def print_table(names, types, measure, form):
    print("\n| Function | {} | {} |\n|---|---|---|".format(*types))
    for name in names:
        errors = (" / ".join(format(x, form) for x in measure(name, dtype)) for dtype in types)
        print(f"| `{name}`", *errors, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    np.seterr(all="ignore")
    print_table([*ZEROS, "logaddexp", "sin", "cos", "tan"], (float32, float64), beside_zeros, ".2g")
    print_table([*REALS, *BUILT], (float32, float64), worst, ".1f")
    print_table(COMPLEX, (complex64, complex128), worst, ".1f")
    print_table(["fft", "rfft", *RESIDUALS], (float32, float64), error_of_kernel, ".1f")
