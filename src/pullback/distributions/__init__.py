"""Probability distributions, transforms and constraints, with the names of PyTorch.

Distributions and transforms are trees, so they pass in and out of every transformation. Their
methods are under `Distribution` and `Transform`.

Parameters are numbers or tensors, which broadcast to the shape of the batch. Where there are
`probs` and `logits`, give one of the two.
"""

from pullback._support import pickling as _pickling
from pullback.distributions import constraints, transforms
from pullback.distributions._bijections import (
    AffineTransform,
    ExpTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StickBreakingTransform,
    TanhTransform,
)
from pullback.distributions._categorical import Categorical, Multinomial, OneHotCategorical
from pullback.distributions._composite import (
    Independent,
    MixtureSameFamily,
    TransformedDistribution,
)
from pullback.distributions._counts import Bernoulli, Binomial, Geometric, NegativeBinomial, Poisson
from pullback.distributions._distribution import Distribution
from pullback.distributions._gamma import Beta, Chi2, Dirichlet, Gamma, InverseGamma
from pullback.distributions._kl import kl_divergence, register_kl
from pullback.distributions._multivariate import MultivariateNormal
from pullback.distributions._positive import Exponential, HalfCauchy, HalfNormal, LogNormal, Weibull
from pullback.distributions._real import Cauchy, Gumbel, Laplace, Normal, StudentT, Uniform
from pullback.distributions._registry import biject_to, transform_to
from pullback.distributions._transform import ComposeTransform, IndependentTransform, Transform

__all__ = [
    "AffineTransform", "Bernoulli", "Beta", "Binomial", "Categorical", "Cauchy", "Chi2",
    "ComposeTransform", "Dirichlet", "Distribution", "ExpTransform", "Exponential", "Gamma",
    "Geometric", "Gumbel", "HalfCauchy", "HalfNormal", "Independent", "IndependentTransform",
    "InverseGamma", "Laplace", "LogNormal", "LowerCholeskyTransform", "MixtureSameFamily",
    "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical",
    "Poisson", "PositiveDefiniteTransform", "PowerTransform", "ReshapeTransform",
    "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "StickBreakingTransform",
    "StudentT", "TanhTransform", "Transform", "TransformedDistribution", "Uniform", "Weibull",
    "biject_to", "constraints", "kl_divergence", "register_kl", "transform_to", "transforms",
]  # fmt: skip

_pickling.register_public_names(globals())
