"""Distributions as trees, at the edges of their ranges, and with bad input.

tests/peers compares each with PyTorch, and tests the fit of all samplers.
"""

import math
import pickle

import numpy as np
import pytest
from numerics import close
from scipy import stats

import pullback as pb
from pullback import distributions as D  # noqa: N812
from pullback import random

INF = math.inf


@pytest.fixture(autouse=True)
def _settings():
    random.seed(0)
    with pb.config(compile="never"):
        yield


def nested(x):
    """One that has settings, shared parameters and a transform, for a vector of 3."""
    base = D.Independent(D.Normal(x, pb.exp(x[0])), 1)
    return D.TransformedDistribution(base, [D.AffineTransform(x[1], 2.0), D.ExpTransform()])


MAKERS = {
    "nested": nested,
    "multivariate": lambda x: D.MultivariateNormal(pb.stack([x, -x, x]), pb.diag(pb.exp(x))),
    "mixture": lambda x: D.MixtureSameFamily(D.Categorical(logits=x), D.Laplace(x, 1.0)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_they_pass_through_transformations(make):
    rows = random.normal((3, 3), dtype=pb.float64)
    values = pb.stack([make(row).sample() for row in rows])
    expected = pb.stack([make(row).log_prob(x) for row, x in zip(rows, values, strict=True)])
    batch = pb.vmap(make)(rows)
    assert all(isinstance(leaf, pb.Tensor) for leaf in pb.tree.leaves(batch))
    close(batch.log_prob(values), expected)
    close(pb.vmap(lambda d, x: d.log_prob(x))(batch, values), expected)
    close(pb.jit(lambda d: d.log_prob(values))(pb.jit(pb.vmap(make))(rows)), expected)
    carried = pb.scan(lambda d, row: (make(row), None), make(rows[0]), rows)[0]
    close(carried.log_prob(values[2]), expected[2])
    close(pickle.loads(pickle.dumps(batch)).log_prob(values), expected)


def test_a_gradient_is_a_distribution():
    gradient = pb.grad(lambda d: d.log_prob(3.0))(D.Normal(1.0, 2.0))
    assert (gradient.loc.item(), gradient.scale.item()) == (0.5, 0.0)


def test_it_follows_an_update_of_its_parameter():
    loc = pb.zeros(2).requires_grad_()
    d, optimizer = D.Normal(loc, 1.0), pb.optim.SGD([loc], lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (-d.log_prob(4.0).sum()).backward()
        optimizer.step()
    assert loc.tolist() == [3.0, 3.0]


def test_only_rsample_has_a_derivative():
    assert pb.grad(lambda m: D.Normal(m, 1.0).rsample())(0.0).item() == 1
    assert pb.grad(lambda m: D.Normal(m, 1.0).sample())(0.0).item() == 0
    with pytest.raises(NotImplementedError, match="Poisson has no rsample"):
        D.Poisson(1.0).rsample()


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda n: random.loggamma(1e-4, n), stats.loggamma(1e-4)),
        (lambda n: random.poisson(1e6, n), stats.poisson(1e6)),
        (lambda n: random.binomial(10**7, 0.7, n), stats.binom(10**7, 0.7)),
    ],
)
def test_samplers_fit_and_follow_the_stream(draw, law):
    x = np.asarray(draw(2000))
    assert stats.kstest(x.astype(float), law.cdf).pvalue > 1e-4
    assert random.get_state()["count"].item() == 1
    random.seed(0)
    assert pb.jit(lambda: draw(2000))().tolist() == x.tolist()
    first, second = pb.vmap(lambda _: draw(20))(pb.zeros(2)).tolist()
    assert sum(a == b for a, b in zip(first, second, strict=True)) <= 1


@pytest.mark.parametrize(
    ("make", "values", "logs"),
    [
        (lambda: D.Bernoulli(0.0), [0, 1], [0, -INF]),
        (lambda: D.Bernoulli(logits=INF), [0, 1], [-INF, 0]),
        (lambda: D.Bernoulli(logits=200.0), [0, 1], [-200, 0]),
        (lambda: D.Binomial(3, 1.0), [2, 3], [-INF, 0]),
        (lambda: D.Geometric(1.0), [0, 1], [0, -INF]),
        (lambda: D.Poisson(0.0), [0, 1], [0, -INF]),
        (lambda: D.Poisson(2.0**24), [2**24 + 4097], stats.poisson(2**24).logpmf([2**24 + 4097])),
        (lambda: D.NegativeBinomial(0.0, 0.5), [0, 1], [0, -INF]),
        (lambda: D.Categorical(logits=[0.0, -INF]), [0, 1], [0, -INF]),
        (lambda: D.Multinomial(2, [1.0, 0.0]), [[2, 0], [1, 1]], [0, -INF]),
        (lambda: D.Gamma(1.0, 1.0), [0.0], [0]),
        (lambda: D.Gamma(1e6, 1.0), [1e6], stats.gamma(1e6).logpdf([1e6])),
        (lambda: D.Beta(1.0, 2.0), [0.0, 1.0], [math.log(2), -INF]),
        (lambda: D.Cauchy(0.0, 1.0), [1e30], stats.cauchy.logpdf([1e30])),
        (lambda: D.Exponential(1.0, validate_args=False), [-1.0, 1.0], [-INF, -1]),
        (lambda: D.Gamma(2.0, 1.0, validate_args=False), [INF], [-INF]),
        (lambda: D.Weibull(1.0, 2.0, validate_args=False), [INF], [-INF]),
        (lambda: D.Poisson(2.0, validate_args=False), [INF], [-INF]),
        (lambda: D.LogNormal(0.0, 1.0, validate_args=False), [-1.0, 0.0], [-INF, -INF]),
        (lambda: D.Categorical([1.0, 0.0], validate_args=False), [-2, 0, 2], [-INF, 0, -INF]),
        (
            lambda: D.TransformedDistribution(D.Normal(0.0, 1.0), D.ExpTransform(), False),
            [-1.0, 0.0],
            [-INF, -INF],
        ),
        (
            lambda: D.MixtureSameFamily(D.Categorical([1, 3]), D.Uniform([0, 2], [1, 3])),
            [0.5, 2.5],
            np.log([0.25, 0.75]),
        ),
    ],
)
def test_log_prob_at_the_edges(make, values, logs):
    found = make().log_prob(values)
    assert found.dtype == pb.float32
    np.testing.assert_allclose(found, logs, rtol=1e-6, atol=1e-12)


def test_masked_classes_leave_gradients_finite():
    def loss(x):
        d = D.Categorical(logits=x)
        return d.entropy() + d.log_prob(0) + D.kl_divergence(d, D.Categorical(logits=2 * x))

    close(pb.grad(loss)(np.array([0.5, 1.0, -INF])), [*pb.grad(loss)(np.array([0.5, 1])), 0])


def test_tiny_concentrations_give_samples_with_a_density():
    for d in D.Gamma(1e-4, 1.0), D.Beta(1e-4, 1e-4), D.Dirichlet([1e-4] * 3):
        assert pb.isfinite(d.log_prob(d.sample(20))).all()


def test_a_transform_keeps_discrete_probabilities():
    doubled = D.TransformedDistribution(D.Poisson(3.0), D.AffineTransform(1.0, 2.0))
    close(doubled.log_prob([1.0, 5.0]), stats.poisson.logpmf([0, 2], 3), 1e-6, 1e-6)
    again = D.TransformedDistribution(doubled, D.AffineTransform(0.0, 4.0))
    close(again.log_prob(20.0), stats.poisson.logpmf(2, 3), 1e-6, 1e-6)


def test_an_infinite_bound_may_be_a_numpy_scalar():
    onto = D.biject_to(D.constraints.interval(2.0, np.float32(INF)))
    assert onto(0.0).item() == 3


@pytest.mark.parametrize("run", [lambda f: f, pb.jit], ids=["plain", "jit"])
def test_an_infinite_bound_in_a_tensor_is_refused(run):
    onto = run(lambda high: D.biject_to(D.constraints.interval(2.0, high))(0.0))
    assert onto(pb.asarray([4.0, 6.0])).tolist() == [3, 4]
    with pytest.raises(ValueError, match="biject_to: an infinite bound"):
        onto(pb.asarray([4.0, INF])).tolist()


@pytest.mark.parametrize("run", [lambda f: f, pb.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("method", ["log_prob", "cdf", "icdf"])
def test_a_base_must_stay_in_the_domain_of_its_transforms(method, run):
    def square(base, *earlier):
        d = D.TransformedDistribution(base, [*earlier, D.PowerTransform(2.0)])
        return getattr(d, method)(0.25)

    def shifted(loc):
        return D.TransformedDistribution(D.Uniform(0.0, 1.0), D.AffineTransform(loc, -1.0))

    name = {"log_prob": "logpdf", "cdf": "cdf", "icdf": "ppf"}[method]
    close(
        run(lambda x: square(shifted(x)))(1.0), getattr(stats.beta(0.5, 1), name)(0.25), 1e-6, 1e-6
    )
    for f in (
        lambda x: square(D.Normal(x, 1.0)),
        lambda x: square(shifted(x)),
        lambda x: square(D.Exponential(x), D.ComposeTransform([D.ExpTransform().inv])),
    ):
        with pytest.raises(ValueError, match=r"PowerTransform.* must be in \(0, inf\)"):
            run(f)(pb.asarray(0.9)).item()


def test_a_gumbel_may_be_made_from_a_uniform():
    steps = [D.ExpTransform().inv, D.AffineTransform(0.0, -1.0)] * 2
    d = D.TransformedDistribution(D.Uniform(0.0, 1.0), steps)
    close(d.log_prob([-1.0, 2.0]), stats.gumbel_r.logpdf([-1, 2]), 1e-6, 1e-6)


def test_modes_beside_a_tie():
    found = D.Beta([1.0, 0.5, 1.0], [0.5, 1.0, 1.0]).mode
    np.testing.assert_array_equal(found, [1, 0, np.nan])
    assert pb.isnan(D.Dirichlet([1.0, 1.0, 0.5]).mode).all()
    np.testing.assert_array_equal(D.Bernoulli(logits=[1e-9, -1e-9, 0]).mode, [1, 0, np.nan])
    near = np.nextafter(np.float32(0.5), np.float32([1, 0, 0.5]))
    np.testing.assert_array_equal(D.Bernoulli(near).mode, [1, 0, np.nan])


def test_a_cached_transform_undoes_saturation():
    d = D.TransformedDistribution(D.Normal(20.0, 1e-3), D.TanhTransform(cache_size=1))
    y = d.rsample()
    close(d.transforms[0].inv(y), 20.0, 1e-3, 1e-3)
    assert d.log_prob(y).item() > 30  # the log-determinant is log(4) - 40
    y[...] = 0
    assert d.transforms[0].inv(y).item() == 0


@pytest.mark.parametrize(
    ("f", "problem"),
    [
        (lambda x: D.Normal(0.0, x).log_prob(0.0), r"Normal: scale must be in \(0, inf\)"),
        (lambda x: D.Normal(pb.sqrt(x), 1.0).sample(), "Normal: loc must be"),
        (lambda x: D.Chi2(x).sample(), "Chi2: df must be"),
        (lambda x: D.Uniform(0.0, x).sample(), "Uniform: low must be below high"),
        (lambda x: D.Bernoulli(x).entropy(), r"Bernoulli: probs must be in \[0, 1\]"),
        (
            lambda x: D.Categorical(pb.stack([x, -x])).log_prob(0),
            "probs must be finite and not neg",
        ),
        (lambda x: D.Categorical([0.5, 0.5]).log_prob(x), "a value must be a whole number in"),
        (lambda x: D.Poisson(1.0).log_prob(x / -2), "Poisson: a value must be a whole number"),
        (lambda x: D.Normal(0.0, 1.0).icdf(x), r"a value must be in \[0, 1\]"),
        (lambda x: nested(pb.ones(3)).log_prob(x * pb.ones(3)), "that the transforms can give"),
        (lambda x: D.MultivariateNormal([0.0], x * pb.eye(1)).sample(), "not positive definite"),
        (lambda x: random.gamma(x), "gamma: a must be positive and finite"),
        (lambda x: random.poisson(pb.sqrt(x)), "poisson: lam must be from 0"),
        (lambda x: random.poisson(x * -999, dtype=pb.int8), "a sample does not fit int8"),
        (lambda x: random.binomial(x / -2, 0.5), "binomial: n must be a whole number"),
        (lambda x: random.multivariate_normal([0, 0], pb.eye(2).at[0, 1].set(x)), "symmetric"),
    ],
)
def test_out_of_range(f, problem):
    for run in f, pb.jit(f):
        with pytest.raises(ValueError, match=problem):
            run(pb.asarray(-1.0)).tolist()


def test_without_validation_a_bad_parameter_gives_nan():
    assert math.isnan(D.Normal(0.0, -1.0, validate_args=False).log_prob(0.0).item())
    assert math.isnan(D.Gamma(-1.0, 1.0, validate_args=False).sample().item())
    D.Distribution.set_default_validate_args(False)
    try:
        assert math.isnan(D.Exponential(-1.0).entropy().item())
    finally:
        D.Distribution.set_default_validate_args(True)


@pytest.mark.parametrize(
    ("f", "problem"),
    [
        (lambda: D.Normal(pb.zeros(2), pb.ones(3)), "Normal: .*broadcast"),
        (lambda: D.Normal(1j, 1.0), "Normal: not defined for complex"),
        (lambda: D.Bernoulli(0.5, 0.0), "either probs or logits"),
        (lambda: D.Dirichlet(1.0), "concentration must be a vector"),
        (lambda: D.Dirichlet([1.0, 1.0]).log_prob([1.0]), r"must end in \(2,\)"),
        (lambda: D.Binomial(2**24 + 1, 0.5), "too large for float32"),
        (lambda: D.MultivariateNormal(pb.zeros(2)), "exactly one of"),
        (lambda: D.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "MultivariateNormal: .*definite"),
        (lambda: D.Independent(D.Normal(0.0, 1.0), 1), "fewer than 1 axes"),
        (lambda: D.MixtureSameFamily(D.Categorical([1.0]), D.Poisson([1.0, 2])), "1 weights"),
        (lambda: D.kl_divergence(D.Poisson(1.0), D.Normal(0.0, 1.0)), "no formula for Poisson and"),
        (lambda: D.kl_divergence(D.Categorical([1]), D.Categorical([1, 1])), "classes differ"),
        (lambda: D.kl_divergence(nested(pb.ones(3)), nested(pb.zeros(3))), "very same tensors"),
        (lambda: D.biject_to(D.constraints.boolean), "no transform onto"),
        (lambda: random.dirichlet(1.0), "needs a last axis"),
        (lambda: random.beta([1.0, 2.0], 1.0, 3), "beta: .*broadcast"),
    ],
)
def test_misuse(f, problem):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=problem):
        f()


class Rayleigh(D.Distribution):
    """As it would be written for PyTorch."""

    arg_constraints = {"scale": D.constraints.positive}  # noqa: RUF012
    has_rsample = True

    def __init__(self, scale):
        self.scale = scale
        super().__init__(scale.shape)

    def rsample(self, sample_shape=()):
        return self.scale * pb.sqrt(2 * random.exponential(self._extended_shape(sample_shape)))

    def log_prob(self, value):
        return pb.log(value / self.scale**2) - (value / self.scale) ** 2 / 2


def test_a_subclass_of_ones_own():
    d = D.Independent(Rayleigh(pb.asarray([1.0, 2.0])), 1)
    x = d.sample(5)
    expected = stats.rayleigh(scale=[1, 2]).logpdf(x).sum(axis=1)
    close(pb.jit(lambda d: d.log_prob(x))(d), expected, 1e-5, 1e-5)
    with pytest.raises(ValueError, match="Rayleigh: scale must be"):
        Rayleigh(pb.zeros(()))
