"""Arguments and exact results for `pb.special`. Run it to print the tables of docs/accuracy.md."""

import dataclasses
import itertools
import sys
from collections.abc import Callable

import mpmath as mp
import numpy as np
import scipy.special

import pullback as pb

DIGITS = 40


def spread(rng, low, high, n):
    return np.exp(rng.uniform(np.log(low), np.log(high), n))


def line(low, high, largest=None):
    """Half from an interval, and half of every size."""

    def draw(rng, n):
        wide = spread(rng, 1e-30, largest or high, n) * rng.choice([np.sign(low), 1], n)
        return [np.where((rng.random(n) < 0.5) | (wide == 0), rng.uniform(low, high, n), wide)]

    return draw


def probabilities(rng, n):
    edges = [spread(rng, 1e-300, 1, n), spread(rng, 1e-20, 1, n), 1 - spread(rng, 1e-7, 1, n)]
    return [np.choose(rng.integers(0, 4, n), [rng.random(n), *edges])]


def pairs(rng, n):
    x = spread(rng, 1e-10, 1e15, n)
    return [x, x * np.choose(rng.integers(0, 2, n), spread(rng, 1e-12, 1e12, n) ** [[1], [0.01]])]


def shapes(rng, n):
    return np.where(rng.random(n) < 0.7, spread(rng, 1e-3, 1e6, n), rng.uniform(0, 20, n))


def gamma_arguments(rng, n):
    a = shapes(rng, n)
    near = abs(a + np.sqrt(a + 1) * rng.normal(0, 1, n) * rng.choice([1, 3, 10], n))
    return [a, np.where(rng.random(n) < 0.8, near, a * spread(rng, 1e-8, 100, n))]


def beta_arguments(rng, n):
    a, b = shapes(rng, n), shapes(rng, n)
    z = rng.normal(0, 1, n) * rng.choice([1, 3, 10], n)
    odds = (a + 0.3) / (b + 0.3) * np.exp(z * np.sqrt(1 / (a + 1) + 1 / (b + 1)))
    return [a, b, np.minimum(odds / (1 + odds), 1 - 1e-7)]


def fraction(first, terms):
    """first + a1 / (b1 + ...), by Lentz's method."""
    total, c, d, m = first, first, 0, 0
    while not m or abs(c * d - 1) > 4 * mp.eps:
        top, bottom = terms(m := m + 1)
        c, d = bottom + top / c, 1 / (bottom + top * d)
        total *= c * d
    return total


def gamma_tail(a, x, upper):
    """mpmath's `gammainc` and `betainc` give up on large parameters. See DLMF 8.5, 8.9 and 8.17."""
    power = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    if upper:
        return power / fraction(x + 1 - a, lambda m: (m * (a - m), x + 2 * m + 1 - a))
    return power / a * mp.hyp1f1(1, a + 1, x, maxterms=10**7)


def beta_tail(a, b, x):
    def terms(k):
        m = k // 2
        top = -(a + m) * (a + b + m) if k % 2 else m * (b - m)
        return top * x / ((a + k - 1) * (a + k)), 1

    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) / fraction(mp.mpf(1), terms)


def split_gammainc(a, x):
    """A constant, and a function to add to it, so that no tail is lost beside 1."""
    if x > a + 3 * mp.sqrt(a) + 30:
        return 1, lambda a, x: -gamma_tail(a, x, True)
    if a < 30 and x > a + 3:
        return 1, lambda a, x: -mp.gammainc(a, x, regularized=True)
    return 0, lambda a, x: gamma_tail(a, x, False)


def split_gammaincc(a, x):
    constant, rest = split_gammainc(a, x)
    return 1 - constant, lambda a, x: -rest(a, x)


def split_betainc(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return 1, lambda a, b, x: -beta_tail(b, a, 1 - x)
    return 0, beta_tail


def ndtr(x):
    return mp.erfc(-x / mp.sqrt(2)) / 2


def erfcx(x):
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 1e3 else mp.exp(x * x) * mp.erfc(x)


def log_ndtr(x):
    return mp.log1p(-ndtr(-x)) if x > 0 else mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def erfcinv(y):
    if y > 1e-5:
        return mp.erfinv(1 - y)
    x = mp.sqrt(-mp.log(y))
    for _ in range(12):  # Newton's method on the logarithm
        x += mp.log(mp.erfc(x) / y) * erfcx(x) * mp.sqrt(mp.pi) / 2
    return x


def betaln(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def envelope(want, x):
    return min(abs(x), 1 / mp.sqrt(abs(x))) / 2


def logarithm(want, *_):
    return abs(want * mp.log(abs(want)))


@dataclasses.dataclass
class Case:
    """Errors are relative to the result, or to `size(result, *arguments)` where that is larger."""

    exact: Callable | None
    draw: Callable
    size: Callable = lambda *_: 0
    split: Callable | None = None

    def derivative(self, point, orders):
        with mp.workdps(DIGITS):
            point = [mp.mpf(float(x)) for x in point]
            constant, f = self.split(*point) if self.split else (0, self.exact)
            if not any(orders):
                return constant + f(*point)
            # Steps in proportion to the arguments, or of one size where those pass through 0.
            steps = [1 if self.draw in THROUGH_0 else x for x in point]

            def moved(*ts):
                return f(*(x + t * step for x, t, step in zip(point, ts, steps, strict=True)))

            scale = mp.fprod(step**k for step, k in zip(steps, orders, strict=True))
            found = mp.diff(moved, [0] * len(point), orders)
            return found / scale if abs(found) > abs(f(*point)) * 1e-36 else mp.mpf(0)


WAVES, GROWTH, DECAY = line(-40, 40, 1e18), line(-30, 30, 700), line(-40, 40, 1e15)
NORMAL, RIGHT = line(-38, 9), line(-8, 8, 1e10)
THROUGH_0 = WAVES, GROWTH, DECAY, NORMAL, RIGHT
CASES = {
    "ndtr": Case(None, NORMAL, split=lambda x: (1, lambda x: -ndtr(-x)) if x > 0 else (0, ndtr)),
    "log_ndtr": Case(log_ndtr, RIGHT),
    "ndtri": Case(lambda p: -mp.sqrt(2) * erfcinv(2 * p), probabilities),
    "erfcx": Case(erfcx, RIGHT),
    "erfcinv": Case(erfcinv, probabilities),
    "logit": Case(lambda p: mp.log(p / (1 - p)), probabilities),
    "log_expit": Case(lambda x: -mp.log1p(mp.exp(-x)), NORMAL),
    "entr": Case(lambda x: -x * mp.log(x), probabilities),
    "xlogy": Case(lambda x, y: x * mp.log(y), pairs),
    "xlog1py": Case(lambda x, y: x * mp.log1p(y), pairs),
    "rel_entr": Case(lambda x, y: x * mp.log(x / y), pairs),
    "gamma": Case(mp.gamma, line(-30, 30, 170)),
    "betaln": Case(betaln, pairs, lambda *_: 1),
    "beta": Case(mp.beta, lambda rng, n: [shapes(rng, n), shapes(rng, n)], logarithm),
    "gammainc": Case(None, gamma_arguments, logarithm, split_gammainc),
    "gammaincc": Case(None, gamma_arguments, logarithm, split_gammaincc),
    "betainc": Case(None, beta_arguments, logarithm, split_betainc),
    "i0": Case(lambda x: mp.besseli(0, x), GROWTH),
    "i1": Case(lambda x: mp.besseli(1, x), GROWTH),
    "i0e": Case(lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), DECAY),
    "i1e": Case(lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), DECAY),
    "j0": Case(mp.j0, WAVES, envelope),
    "j1": Case(mp.j1, WAVES, envelope),
}


def differentiate(f, orders):
    for place, order in enumerate(orders):
        for _ in range(order):
            f = pb.grad(lambda *xs, f=f: pb.sum(f(*xs)), place)
    return f


def errors(name, count, dtype=np.float64, orders=None, tiers=("always", "never")):
    """For each tier, the largest error and its arguments. A value's is in ULPs, others relative."""
    case, info = CASES[name], np.finfo(dtype)
    arguments = [x.astype(dtype) for x in case.draw(np.random.default_rng(0), count)]
    arguments = [x[np.all(np.array(arguments) != 0, axis=0)] for x in arguments]
    points = np.array(arguments).T.tolist()
    orders = orders or (0,) * len(arguments)
    wants = [case.derivative(point, orders) for point in points]
    found = []
    for tier in tiers:
        with pb.config(compile=tier):
            f = differentiate(getattr(pb.special, name), orders)
            results = f(*map(pb.asarray, arguments)).tolist()
        worst = (0.0, None)
        for point, got, want in zip(points, results, wants, strict=True):
            if abs(want) > float(info.max) and not np.isfinite(got):
                continue
            size = max(abs(want), case.size(want, *point) if want else 0, float(info.tiny))
            unit = size if any(orders) else mp.ldexp(float(info.eps), mp.frexp(size)[1] - 1)
            error = float(abs(got - want) / unit) if np.isfinite(got) else np.inf
            worst = max(worst, (error, point), key=lambda pair: pair[0])
        found.append(worst)
    return found


def count_arguments(name):
    return len(CASES[name].draw(np.random.default_rng(0), 1))


def check_values(name, count, tier):
    ((error, point),) = errors(name, count, tiers=[tier])
    assert error < (100 if count_arguments(name) > 1 else 20), point


def check_edges(name):
    values = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.5, 2, -3, -2.25, 30, -30, 800]
    if name.startswith("beta") and name != "betainc":  # SciPy's signs at the poles follow no rule
        values = [0.0, 1, np.inf, np.nan, 0.5, 2, -2.25, 30, 800]
    grid = np.array(list(itertools.product(values, repeat=count_arguments(name)))).T.copy()
    got, want = (getattr(module, name)(*grid) for module in (pb.special, scipy.special))
    np.testing.assert_allclose(got, want, 1e-11, 1e-300)


def orders_of(name, total):
    count = count_arguments(name)
    return [orders for orders in np.ndindex((total + 1,) * count) if sum(orders) == total]


def harmonic_error(n, dtype, count):
    """The largest error at degree n, in epsilons of the bound sqrt((2 n + 1) / (4 pi))."""
    rng, worst = np.random.default_rng(0), 0
    orders, (theta, phi) = rng.integers(-n, n + 1, count), rng.uniform(0, 3.14, (2, count))
    theta, phi = theta.astype(dtype), phi.astype(dtype)
    results = pb.special.sph_harm_y(n, orders, theta, phi).tolist()
    for got, *point in zip(results, orders.tolist(), theta.tolist(), phi.tolist(), strict=True):
        with mp.workdps(DIGITS):
            worst = max(worst, float(abs(got - mp.spherharm(n, *point))))
    return worst / np.finfo(dtype).eps / np.sqrt((2 * n + 1) / (4 * np.pi))


def print_table(count):
    print("| Function | float32 | float64 | First derivatives | Second |\n|---|---|---|---|---|")
    for name in CASES:
        cells = [
            " / ".join(f"{error:.1f}" for error, _ in errors(name, count, dtype))
            for dtype in (np.float32, np.float64)
        ]
        for total in (1, 2):
            found = (errors(name, count // 20, orders=orders) for orders in orders_of(name, total))
            cells.append(f"{max(error for tiers in found for error, _ in tiers):.0e}")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    for n in (10, 100, 1000):
        cells = (f"{harmonic_error(n, t, count // 20):.1f}" for t in (np.float32, np.float64))
        print(f"| `sph_harm_y`, degree {n} | {' | '.join(cells)} | | |")


if __name__ == "__main__":
    print_table(int(sys.argv[1]) if sys.argv[1:] else 1000)
