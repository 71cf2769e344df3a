"""Seeded tests of fit for every sampler, and the gradients of samples, against SciPy."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import pullback as pb
from pullback import distributions as D  # noqa: N812
from pullback import random
from pullback.random import _counts

N = 40_000
UNLIKELY = 1e-4  # the seeds are fixed, so a test does not fail by chance
F = np.float64


@pytest.fixture(autouse=True)
def _settings():
    random.seed(0)
    with pb.config(default_float="float64"):
        yield


@pytest.fixture
def on_numpy():
    with pb.config(compile="never"):
        yield


def assert_fits(x, law):
    """Counts in up to 40 bins of about equal probability, which suits whole numbers too."""
    edges = np.unique(np.quantile(x, np.linspace(0, 1, 41)[1:-1], method="lower"))
    edges = edges[edges < np.max(x)]
    counts = np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)
    expected = np.diff([0, *law.cdf(edges), 1]) * len(x)
    assert stats.chisquare(counts, expected).pvalue > UNLIKELY


LAWS = {
    "Normal": ((1.0, 2.0), stats.norm(1, 2)),
    "LogNormal": ((1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "HalfNormal": ((2.0,), stats.halfnorm(scale=2)),
    "Uniform": ((-1.0, 2.0), stats.uniform(-1, 3)),
    "Exponential": ((4.0,), stats.expon(scale=0.25)),
    "Laplace": ((1.0, 2.0), stats.laplace(1, 2)),
    "Cauchy": ((1.0, 2.0), stats.cauchy(1, 2)),
    "HalfCauchy": ((2.0,), stats.halfcauchy(scale=2)),
    "StudentT": ((2.5, 1.0, 2.0), stats.t(2.5, 1, 2)),
    "Gamma": ((0.4, 4.0), stats.gamma(0.4, scale=0.25)),
    "InverseGamma": ((2.5, 4.0), stats.invgamma(2.5, scale=4)),
    "Chi2": ((3.0,), stats.chi2(3)),
    "Beta": ((0.5, 2.0), stats.beta(0.5, 2)),
    "Gumbel": ((1.0, 2.0), stats.gumbel_r(1, 2)),
    "Weibull": ((2.0, 0.7), stats.weibull_min(0.7, scale=2)),
    "Bernoulli": ((0.8,), stats.bernoulli(0.8)),
    "Binomial": ((50, 0.7), stats.binom(50, 0.7)),
    "Poisson": ((3.5,), stats.poisson(3.5)),
    "Geometric": ((0.2,), stats.geom(0.2, loc=-1)),
    "NegativeBinomial": ((2.5, 0.8), stats.nbinom(2.5, 0.2)),
    "Categorical": (([1.0, 2.0, 1.0],), stats.binom(2, 0.5)),
}


@pytest.mark.parametrize("name", LAWS)
def test_families(name, on_numpy):
    parameters, law = LAWS[name]
    d = getattr(D, name)(*parameters)
    assert_fits(x := np.asarray(d.sample(N // 4)), law)
    x = np.array([x.min(), x[0], x.max()])
    is_discrete = d.support.is_discrete
    np.testing.assert_allclose(d.log_prob(x), (law.logpmf if is_discrete else law.logpdf)(x), 1e-10)
    if not is_discrete:
        np.testing.assert_allclose(d.entropy(), law.entropy(), 1e-10)
    if not is_discrete and name != "StudentT":
        np.testing.assert_allclose(d.cdf(x), law.cdf(x), 1e-10)


def test_gammas_from_tiny_to_huge_shapes():
    shapes = np.array([1e-30, 1e-3, 0.5, 1, 1.001, 7, 1e5, 1e18])
    for a, x in zip(shapes, np.asarray(random.loggamma(shapes, (N, 8))).T, strict=True):
        assert_fits(x, stats.loggamma(a) if a < 1e10 else stats.norm(np.log(a), a**-0.5))


def test_poissons_from_tiny_to_huge_rates():
    rates = np.array([0, 1e-3, 1, 9.99, 10, 14.5, 999.5, 1e5, 1e15, 4e18])
    none, *samples = np.asarray(random.poisson(rates, (N, 10))).T
    assert not none.any()
    for rate, x in zip(rates[1:], samples, strict=True):
        assert_fits(x, stats.poisson(rate) if rate < 1e10 else stats.norm(rate, rate**0.5))
    assert_fits(samples[-1] % 16, stats.randint(0, 16))  # finer than float64 is there


def test_binomials_from_few_to_many_trials():
    cases = [(1, 0.3), (19, 0.5), (20, 0.5), (30, 0.9), (2000, 0.6), (1e15, 2e-15), (1e15, 3e-14)]
    cases += [(1e15, 0.4)]
    samples = np.asarray(random.binomial(*np.transpose(cases), (N, 8))).T
    for (n, p), x in zip(cases, samples, strict=True):
        large = stats.poisson(n * p) if n * p < 100 else stats.norm(n * p, (n * p * (1 - p)) ** 0.5)
        assert_fits(x, stats.binom(int(n), p) if n < 1e10 else large)


def test_envelopes_lie_above_the_probabilities(on_numpy):
    """Then a point on the envelope is never accepted. No test of fit is sharp enough to see it."""
    u, top = pb.linspace(1e-3, 1 - 1e-3, 10_000), pb.ones(())
    means = pb.asarray([10, 11.3, 14.05, 20, 27.2, 50, 1000, 1e8])[:, None]
    assert not _counts._propose_poisson(u, top, means)[1].any()
    for p in 1e-4, 0.457:
        assert not _counts._propose_binomial(u, top, pb.ceil(means / p), pb.asarray(p))[1].any()


def test_lanes_and_steps_are_independent(on_numpy):
    def chain(a):
        return pb.scan(lambda _, __: (None, random.gamma(a)), None, length=2)[1]

    x = np.asarray(pb.vmap(chain)(pb.full(4000, 2.0)))
    assert_fits(x.sum(axis=1), stats.gamma(4))
    assert_fits(x[::2, 0] + x[1::2, 0], stats.gamma(4))


def test_vectors_and_ratios(on_numpy):
    n = N // 8
    assert_fits(np.asarray(random.t(0.3, n)), stats.t(0.3))
    assert_fits(np.asarray(random.beta(0.02, 3, n)), stats.beta(0.02, 3))
    x = np.asarray(random.dirichlet([0.1, 1, 3], n))
    assert_fits(x[:, 0], stats.beta(0.1, 4))
    assert_fits(x[:, 0] + x[:, 2], stats.beta(3.1, 1))
    x = np.asarray(D.Multinomial(100, [0.05, 0, 0.6, 0.35, 0]).sample(n))
    assert (x[:, [0, 2, 3]].sum(axis=1) == 100).all()
    assert_fits(x[:, 2], stats.binom(100, 0.6))
    assert_fits(x[:, 3], stats.binom(100, 0.35))
    mean, cov, v = np.array([1.0, -1]), np.array([[2, 1.2], [1.2, 1]]), np.array([1.0, -2])
    for x in (
        random.multivariate_normal(mean, cov, n),
        random.multivariate_normal(mean, cov, n, method="eigh"),
        D.MultivariateNormal(mean, precision_matrix=np.linalg.inv(cov)).sample(n),
    ):
        assert_fits(np.asarray(x) @ v, stats.norm(mean @ v, np.sqrt(v @ cov @ v)))
    x = random.multivariate_normal([0, 0], np.ones((2, 2)), 5, method="eigh")
    np.testing.assert_allclose(x[:, 0], x[:, 1], atol=1e-7)
    mixture = D.MixtureSameFamily(D.Categorical([1, 3]), D.Uniform([0, 1], [1, 4]))
    assert_fits(np.asarray(mixture.sample(n)), stats.uniform(0, 4))


def test_a_gamma_sample_moves_with_its_quantile(on_numpy):
    a = np.repeat([0.003, 0.3, 1, 4, 300, 1e5, 3e6], 3)

    def logs(a):
        return random.loggamma(a, rng=random.Generator(0))

    def slope(a):
        return pb.jvp(logs, (a,), (np.ones_like(a),))[1]

    x = np.asarray(logs(a))
    level, h = stats.loggamma.cdf(x, a), 1e-3 * a
    below, above = (stats.loggamma.ppf(level, a + step) for step in (-h, h))
    np.testing.assert_allclose(pb.grad(lambda a: logs(a).sum())(a), (above - below) / (2 * h), 1e-5)
    curvature = pb.jvp(slope, (a,), (np.ones_like(a),))[1]
    np.testing.assert_allclose(curvature, (above - 2 * x + below) / h**2, 1e-4)


@pytest.mark.parametrize(
    ("f", "exact"),
    [
        (lambda a: D.Gamma(a, a).rsample(N // 8) ** 2, -1 / 36),
        (lambda a: D.Beta(a, 2.0).rsample(N // 8), 2 / 64),
        (lambda a: pb.log(D.Dirichlet(pb.stack([a, a])).rsample(N // 8)[:, 0]), None),
        (lambda a: D.StudentT(2 * a).rsample(N // 8) ** 2, -4 / 100),
    ],
)
def test_gradients_of_means_are_unbiased(f, exact, on_numpy):
    exact = exact or special.polygamma(1, 6) - 2 * special.polygamma(1, 12)
    slopes = np.asarray(pb.jvp(f, (F(6),), (F(1),))[1])
    assert abs(slopes.mean() - exact) < 4 * stats.sem(slopes) < abs(exact) / 3


@pytest.mark.parametrize(
    ("first", "second", "parameters"),
    [
        ("HalfCauchy", "HalfCauchy", (0.5,)),
        ("InverseGamma", "InverseGamma", (1.5, 2.0)),
        ("LogNormal", "Normal", (1.0, 2.0)),
        ("HalfNormal", "Exponential", (2.0,)),
        ("Beta", "Uniform", (-1.0, 2.0)),
    ],
)
def test_divergences_by_quadrature(first, second, parameters, on_numpy):
    p, law = getattr(D, first)(*LAWS[first][0]), LAWS[first][1]
    q = getattr(D, second)(*parameters)
    cross = integrate.tanhsinh(
        lambda x: law.pdf(x) * np.asarray(q.log_prob(np.clip(x, 1e-100, 1e100))), *law.support()
    )
    np.testing.assert_allclose(D.kl_divergence(p, q), -cross.integral - law.entropy(), 1e-7)
