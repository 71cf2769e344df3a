"""Neural networks: modules and their functional forms, with PyTorch's names and defaults."""

from pullback._tensor.tensor import Parameter
from pullback.nn import init
from pullback.nn._activations import ReLU, gelu, log_softmax, relu, softmax
from pullback.nn._attention import scaled_dot_product_attention
from pullback.nn._containers import Sequential
from pullback.nn._linear import Bilinear, Linear, bilinear, linear
from pullback.nn._losses import cross_entropy
from pullback.nn._module import Module
from pullback.nn._normalization import layer_norm

__all__ = [
    "Bilinear",
    "Linear",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "bilinear",
    "cross_entropy",
    "gelu",
    "init",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "scaled_dot_product_attention",
    "softmax",
]
