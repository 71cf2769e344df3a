"""Rows for `pb.special`. tests/test_special.py has the wide ranges and the awkward points."""

import numpy as np
import scipy.special as sp
from table import Row, on_nodes

import pullback as pb
from pullback.special import _primitives

REAL = ["float64"]  # the narrower types only add conversions
POSITIVE, UNIT = {"low": 0.5, "high": 4}, {"low": 0.1, "high": 0.9}


def spherical_harmonic(theta, phi):
    """Of degree 5 and order -3, in closed form, since SciPy 1.14 lacks `sph_harm_y`."""
    polar = np.sin(theta) ** 3 * (9 * np.cos(theta) ** 2 - 1)
    return np.sqrt(385 / np.pi) / 32 * polar * np.exp(-3j * phi)


def row(name, count=1, f=None, reference=None, kinds=REAL, **options):
    f, reference = f or getattr(pb.special, name), reference or getattr(sp, name)
    return Row(
        f"special_{name}", f, reference, kinds, lambda n: [(n,)] * count, heavy=True, **options
    )


def slope_in_a(f, *rest):
    return pb.jvp(lambda a: f(a, *rest[1:]), (rest[0],), (pb.ones_like(rest[0]),))[1]


ROWS = [
    *map(row, ["ndtr", "log_ndtr", "erfcx", "expit", "log_expit"]),
    *map(row, ["i0", "i0e", "i1", "i1e", "j0", "j1"]),
    *(row(name, **UNIT) for name in ("ndtri", "erfcinv", "logit", "entr")),
    *(row(name, 2, **POSITIVE) for name in ("xlog1py", "rel_entr", "betaln", "beta")),
    *(row(name, 2, **POSITIVE) for name in ("gammainc", "gammaincc")),
    *(row(name, smallest=1) for name in ("softmax", "log_softmax")),
    row("xlogy", 2, kinds="f", **POSITIVE),
    row("gamma", **POSITIVE),
    row("betainc", 3, **UNIT),
    row(
        "polygamma",
        1,
        lambda x: pb.special.polygamma(2, x),
        lambda x: sp.polygamma(2, x),
        **POSITIVE,
    ),
    row(
        "multigammaln",
        1,
        lambda x: pb.special.multigammaln(x + 1, 3),
        lambda x: sp.multigammaln(x + 1, 3),
        **POSITIVE,
    ),
    row(
        "sph_harm_y",
        2,
        lambda *xs: pb.special.sph_harm_y(5, -3, *xs),
        spherical_harmonic,
        low=0.1,
        high=3,
        result=lambda _: complex,
    ),
    # The primitives that only derivatives use, where they have closed forms.
    row(
        "gammainc_slope",
        1,
        lambda x: slope_in_a(pb.special.gammainc, pb.ones_like(x), x),
        lambda x: -np.exp(-x) * (np.log(x) + np.euler_gamma) - sp.exp1(x),
        **POSITIVE,
    ),
    row(
        "betainc_slope",
        2,
        lambda a, x: slope_in_a(pb.special.betainc, a, 1, x),
        lambda a, x: x**a * np.log(x),
        **UNIT,
    ),
    row(
        "polygamma_gap",
        2,
        lambda a, b: slope_in_a(pb.special.betaln, a, b),
        lambda a, b: sp.digamma(a) - sp.digamma(a + b),
        **POSITIVE,
    ),
    row(
        "gamma_log_density",
        2,
        on_nodes(_primitives.GAMMA_LOG_DENSITY),
        lambda a, x: (a - 1) * np.log(x) - x - sp.gammaln(a),
        **POSITIVE,
    ),
    row(
        "beta_log_density",
        3,
        on_nodes(_primitives.BETA_LOG_DENSITY),
        lambda a, b, x: (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) - sp.betaln(a, b),
        **UNIT,
    ),
]
