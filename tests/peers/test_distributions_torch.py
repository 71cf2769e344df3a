"""Each distribution, divergence and transform against torch.distributions, with gradients."""

import numpy as np
import pytest
import torch
from torch import distributions as theirs

import pullback as pb
from pullback import distributions as ours

RNG = np.random.default_rng(0)


def positive(*shape):
    return RNG.uniform(0.3, 4.0, shape)


def real(*shape):
    return RNG.normal(size=shape)


def unit(*shape):
    return RNG.uniform(0.05, 0.95, shape)


def definite(*shape):
    x = real(*shape, 3, 3)
    return x @ x.mT + np.eye(3)


def family(name, *fixed, **makers):
    """A function of the library and the parameters, and one that draws those, to broadcast."""
    return (
        lambda lib, **parameters: getattr(lib, name)(*fixed, **parameters),
        lambda: {k: f(*[(2, 1), (3,), ()][i]) for i, (k, f) in enumerate(makers.items())},
    )


def vectors(f):
    return lambda *shape: f(*shape, 3)


def counts(*shape):
    return np.arange(5.0, 5 + np.prod(shape)).reshape(shape)


def lower(*shape):
    return np.linalg.cholesky(definite(*shape))


def normal_of(f, *shape):
    return lambda lib, loc, scale: f(lib, lib.Normal(loc, scale)), lambda: {
        "loc": real(*shape),
        "scale": positive(*shape) / 3,
    }


def transformed(transforms, *shape):
    return normal_of(lambda lib, d: lib.TransformedDistribution(d, transforms(lib, d)), *shape)


CASES = {
    **{
        name: family(name, loc=real, scale=positive)
        for name in ("Normal", "LogNormal", "Laplace", "Cauchy", "Gumbel")
    },
    **{name: family(name, scale=positive) for name in ("HalfNormal", "HalfCauchy")},
    **{name: family(name, rate=positive) for name in ("Exponential", "Poisson")},
    **{n: family(n, concentration=positive, rate=positive) for n in ("Gamma", "InverseGamma")},
    "Uniform": family("Uniform", low=unit, high=lambda *shape: 1 + positive(*shape)),
    "StudentT": family(
        "StudentT", df=lambda *_: np.array([[1.5], [4.0]]), loc=real, scale=positive
    ),
    "Chi2": family("Chi2", df=positive),
    "Beta": family("Beta", concentration1=positive, concentration0=positive),
    "Dirichlet": family("Dirichlet", concentration=vectors(positive)),
    "Weibull": family("Weibull", scale=positive, concentration=positive),
    "covariance": family("MultivariateNormal", loc=vectors(real), covariance_matrix=definite),
    "precision": family("MultivariateNormal", precision_matrix=definite, loc=vectors(real)),
    "scale_tril": family("MultivariateNormal", loc=vectors(real), scale_tril=lower),
    "Independent": normal_of(lambda lib, d: lib.Independent(d, 2), 4, 2, 3),
    "Mixture": normal_of(lambda lib, d: lib.MixtureSameFamily(lib.Categorical(d.scale), d), 2, 3),
    "Mixture of vectors": normal_of(
        lambda lib, d: lib.MixtureSameFamily(
            lib.Categorical(d.scale[..., 0]), lib.Independent(d, 1)
        ),
        2,
        3,
        4,
    ),
    "tanh": transformed(lambda lib, d: [lib.TanhTransform(), lib.AffineTransform(1.0, -2.0)], 3),
    "power": transformed(lambda lib, d: [lib.SoftplusTransform(), lib.PowerTransform(-d.scale)], 3),
    "sigmoid": transformed(lambda lib, d: [lib.SigmoidTransform(), lib.ExpTransform().inv], 3),
    "sticks": transformed(lambda lib, d: lib.StickBreakingTransform(), 2, 3),
    "wider": transformed(
        lambda lib, d: lib.AffineTransform(d.loc[:, None], d.scale, event_dim=1), 3
    ),
    "reshape": transformed(
        lambda lib, d: [
            lib.IndependentTransform(lib.ExpTransform(), 1),
            lib.ReshapeTransform((2, 3), (6,)),
        ],
        *(4, 2, 3),
    ),
}
for key, make in {"probs": unit, "logits": real}.items():
    CASES |= {f"{n} {key}": family(n, **{key: make}) for n in ("Bernoulli", "Geometric")}
    CASES |= {
        f"Binomial {key}": family("Binomial", 7, **{key: make}),
        f"NegativeBinomial {key}": family("NegativeBinomial", total_count=positive, **{key: make}),
        f"Categorical {key}": family("Categorical", **{key: vectors(make)}),
        f"OneHotCategorical {key}": family("OneHotCategorical", **{key: vectors(make)}),
        f"Multinomial {key}": family("Multinomial", 6, **{key: vectors(make)}),
    }


@pytest.fixture(autouse=True)
def _settings():
    pb.random.seed(0)
    with pb.config(compile="never"):
        yield


def build(name):
    """The distribution in each library, and their parameters, which are on the tape."""
    make, draw = CASES[name]
    given = draw()
    mine = {k: pb.asarray(x).requires_grad_() for k, x in given.items()}
    other = {k: torch.tensor(x, requires_grad=True) for k, x in given.items()}
    return make(ours, **mine), make(theirs, **other), [*mine.values()], [*other.values()]


def same(found, expected, what="", rtol=1e-8):
    assert found.shape == expected.shape, what
    np.testing.assert_allclose(found.detach(), expected.detach(), rtol, 1e-10, err_msg=what)


def same_gradients(found, expected, mine, other):
    found.sum().backward()
    expected.sum().backward()
    for x, y in zip(mine, other, strict=True):
        wanted = torch.zeros_like(y) if y.grad is None else y.grad
        if y.ndim > 1 and y.shape[-2:] == (3, 3) and not y.triu(1).any():
            wanted = wanted.tril()
        same(pb.zeros_like(x) if x.grad is None else x.grad, wanted, "gradient", 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    d, e, mine, other = build(name)
    assert (d.batch_shape, d.event_shape) == (e.batch_shape, e.event_shape)
    assert (d.has_rsample, d.has_enumerate_support) == (e.has_rsample, e.has_enumerate_support)
    x, shown = np.asarray(d.sample((4,))), e.sample((4,))
    assert (x.shape, x.dtype) == (shown.shape, shown.numpy().dtype)
    assert d.support.check(x).all()
    q = unit(4, *d.batch_shape)
    calls = {"entropy": (), "enumerate_support": (), "cdf": (x,), "icdf": (q,)}
    for what in ("mean", "mode", "variance", "stddev", *calls):
        try:
            expected = getattr(e, what)
            expected = expected(*map(torch.tensor, calls[what])) if what in calls else expected
        except NotImplementedError:
            continue
        if d.event_shape and what.endswith("cdf"):
            continue  # PyTorch gives that of each element
        if (name, what) == ("Weibull", "mode"):
            expected = expected.where(e.concentration > 1, 0)  # PyTorch has NaN there
        found = getattr(d, what)(*calls[what]) if what in calls else getattr(d, what)
        # PyTorch has the count of a Multinomial in float32.
        same(found, expected, what, 1e-6 if "Multinomial" in name else 1e-8)
    wider = (5, *d.batch_shape)
    same(d.expand(wider).log_prob(x[0]), e.expand(wider).log_prob(torch.tensor(x[0])), "expand")
    found, expected = d.log_prob(x), e.log_prob(torch.tensor(x))
    same(found, expected, "log_prob")
    same_gradients(found, expected, mine, other)


ALONE = ("StudentT", "Weibull", "Negative", "Multinomial", "Mixture", "power", "wider", "sticks")
UNTESTED = ("HalfCauchy", "InverseGamma", "reshape")  # PyTorch lacks them, or needs equal objects
PAIRS = [(name, name) for name in CASES if not name.startswith(ALONE + UNTESTED)]
PAIRS += [(p, "Normal") for p in ("Beta", "Exponential", "Gamma", "Gumbel", "Laplace", "Uniform")]
PAIRS += [(p, "Exponential") for p in ("Beta", "Gamma", "Normal", "Uniform")]
PAIRS += [("Normal", "Laplace"), ("Exponential", "Gamma"), ("Gamma", "Chi2"), ("Normal", "Uniform")]
PAIRS += [("Bernoulli probs", "Poisson"), ("Bernoulli logits", "Bernoulli probs")]
PAIRS += [("covariance", "precision")]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_divergences(first, second):
    (p, p_theirs, *first_leaves), (q, q_theirs, *second_leaves) = build(first), build(second)
    found, expected = ours.kl_divergence(p, q), theirs.kl_divergence(p_theirs, q_theirs)
    same(found, expected)
    if expected.isfinite().all():
        same_gradients(found, expected, *map(list.__add__, first_leaves, second_leaves))


CONSTRAINTS = {
    "real": lambda sets: sets.real,
    "real_vector": lambda sets: sets.real_vector,
    "positive": lambda sets: sets.positive,
    "greater_than": lambda sets: sets.greater_than(0.1),
    "less_than": lambda sets: sets.less_than(-0.3),
    "interval": lambda sets: sets.interval(-0.1, 0.7),
    "simplex": lambda sets: sets.simplex,
    "independent": lambda sets: sets.independent(sets.simplex, 1),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_bijections(name):
    t, u = (lib.biject_to(CONSTRAINTS[name](lib.constraints)) for lib in (ours, theirs))
    x = real(2, 3, 3)
    y, z = t(x), u(torch.tensor(x))
    same(y, z)
    same(t.inv(y), torch.tensor(x))
    same(t.log_abs_det_jacobian(x, y), u.log_abs_det_jacobian(torch.tensor(x), z))
    same(t.inv.log_abs_det_jacobian(y, x), u.inv.log_abs_det_jacobian(z, torch.tensor(x)))


@pytest.mark.parametrize("name", ["simplex", "lower_cholesky", "positive_definite", "positive"])
def test_other_transforms(name):
    t, u = (lib.transform_to(getattr(lib.constraints, name)) for lib in (ours, theirs))
    x = real(2, 3, 3)
    y, z = t(x), u(torch.tensor(x))
    same(y, z)
    same(t.inv(y), u.inv(z), rtol=1e-6)
    assert getattr(ours.constraints, name).check(y).all()
    assert not getattr(ours.constraints, name).check(x).all()
