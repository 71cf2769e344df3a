"""Neural networks: modules and their functional forms, with PyTorch's names and defaults.

Most layers are also functions, as `Conv2d` is `conv2d`, and the function describes the settings. A
module takes the settings when it is made, and the inputs when it is called. An axis is `axis`,
where PyTorch has `dim`. Shapes that do not fit raise `ValueError`. See docs/layers.md.

These arguments mean the same wherever they appear.

Args:
    device, dtype: Those of a layer's parameters. By default, `pb.config`'s.
    bias: In a layer, whether it has a trained bias.
    batch_first: Sequences are `(batch, length, features)`, and not `(length, batch, features)`.
    inplace: Write the result to the input, and return that. It saves no memory.
    reduction: A loss returns the "mean" or the "sum" of its terms, or with "none", each of them.
"""

# fmt: off
# isort: off
from pullback._support import pickling as _pickling
from pullback._support.hints import names as _hints
from pullback._tensor.parameter import Parameter
from pullback.nn import init
from pullback.nn._activations import (
    CELU, ELU, GELU, GLU, Hardshrink, Hardsigmoid, Hardswish, Hardtanh, LeakyReLU, LogSigmoid,
    LogSoftmax, Mish, PReLU, ReLU, ReLU6, SELU, SiLU, Sigmoid, Softmax, Softmin, Softplus,
    Softshrink, Softsign, Tanh, Tanhshrink, Threshold, celu, elu, gelu, glu, hardshrink,
    hardsigmoid, hardswish, hardtanh, leaky_relu, log_softmax, logsigmoid, mish, prelu, relu, relu6,
    selu, sigmoid, silu, softmax, softmin, softplus, softshrink, softsign, tanh, tanhshrink,
    threshold,
)
from pullback.nn._attention import scaled_dot_product_attention
from pullback.nn._batch_norm import (
    BatchNorm1d, BatchNorm2d, BatchNorm3d, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d,
    batch_norm, instance_norm,
)
from pullback.nn._boxes import batched_nms, box_iou, nms
from pullback.nn._containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from pullback.nn._convolution import (
    Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, conv1d, conv2d,
    conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d,
)
from pullback.nn._ctc import CTCLoss, ctc_loss
from pullback.nn._distances import (
    CosineEmbeddingLoss, CosineSimilarity, GaussianNLLLoss, HingeEmbeddingLoss, HuberLoss, L1Loss,
    MSELoss, MarginRankingLoss, PairwiseDistance, PoissonNLLLoss, SmoothL1Loss, SoftMarginLoss,
    TripletMarginLoss, cosine_embedding_loss, cosine_similarity, gaussian_nll_loss,
    hinge_embedding_loss, huber_loss, l1_loss, margin_ranking_loss, mse_loss, pairwise_distance,
    poisson_nll_loss, smooth_l1_loss, soft_margin_loss, triplet_margin_loss,
)
from pullback.nn._dropout import (
    Dropout, Dropout1d, Dropout2d, Dropout3d, dropout, dropout1d, dropout2d, dropout3d,
)
from pullback.nn._embedding import Embedding, RotaryEmbedding, embedding, one_hot, rotary_embedding
from pullback.nn._embedding_bag import EmbeddingBag, embedding_bag
from pullback.nn._interpolation import Upsample, interpolate
from pullback.nn._linear import Bilinear, Linear, bilinear, linear
from pullback.nn._lora import lora, merge_lora
from pullback.nn._losses import (
    BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, KLDivLoss, NLLLoss, binary_cross_entropy,
    binary_cross_entropy_with_logits, cross_entropy, kl_div, nll_loss,
)
from pullback.nn._module import Module
from pullback.nn._multihead import MultiheadAttention
from pullback.nn._normalization import (
    GroupNorm, LayerNorm, RMSNorm, group_norm, layer_norm, normalize, rms_norm,
)
from pullback.nn._parametrizations import remove_parametrizations, spectral_norm, weight_norm
from pullback.nn._patches import Fold, Unfold, fold, unfold
from pullback.nn._pooling import (
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool2d,
    AdaptiveMaxPool3d, AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d,
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d,
    adaptive_max_pool2d, adaptive_max_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d,
    max_pool2d, max_pool3d,
)
from pullback.nn._quantization import quantize
from pullback.nn._recurrent import GRU, GRUCell, LSTM, LSTMCell, RNN, RNNCell
from pullback.nn._reshaping import (
    Flatten, Identity, PixelShuffle, PixelUnshuffle, Unflatten, pad, pixel_shuffle, pixel_unshuffle,
)
from pullback.nn._sampling import affine_grid, grid_sample
from pullback.nn._transformer import (
    Transformer, TransformerDecoder, TransformerDecoderLayer, TransformerEncoder,
    TransformerEncoderLayer,
)
# isort: on

__all__ = [  # noqa: RUF022
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "BCELoss",
    "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "Bilinear", "CELU", "CTCLoss",
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d",
    "CosineEmbeddingLoss", "CosineSimilarity", "CrossEntropyLoss", "Dropout", "Dropout1d",
    "Dropout2d", "Dropout3d", "ELU", "Embedding", "EmbeddingBag", "Flatten", "Fold", "GELU", "GLU",
    "GRU", "GRUCell", "GaussianNLLLoss", "GroupNorm", "Hardshrink", "Hardsigmoid", "Hardswish",
    "Hardtanh", "HingeEmbeddingLoss", "HuberLoss", "Identity", "InstanceNorm1d", "InstanceNorm2d",
    "InstanceNorm3d", "KLDivLoss", "L1Loss", "LSTM", "LSTMCell", "LayerNorm", "LeakyReLU", "Linear",
    "LogSigmoid", "LogSoftmax", "MSELoss", "MarginRankingLoss", "MaxPool1d", "MaxPool2d",
    "MaxPool3d", "Mish", "Module", "ModuleDict", "ModuleList", "MultiheadAttention", "NLLLoss",
    "PReLU", "PairwiseDistance", "Parameter", "ParameterDict", "ParameterList", "PixelShuffle",
    "PixelUnshuffle", "PoissonNLLLoss", "RMSNorm", "RNN", "RNNCell", "ReLU", "ReLU6",
    "RotaryEmbedding", "SELU", "Sequential", "SiLU", "Sigmoid", "SmoothL1Loss", "SoftMarginLoss",
    "Softmax", "Softmin", "Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink", "Threshold",
    "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder",
    "TransformerEncoderLayer", "TripletMarginLoss", "Unflatten", "Unfold", "Upsample",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "affine_grid", "avg_pool1d", "avg_pool2d",
    "avg_pool3d", "batch_norm", "batched_nms", "bilinear", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "box_iou", "celu", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss",
    "cosine_similarity", "cross_entropy", "ctc_loss", "dropout", "dropout1d", "dropout2d",
    "dropout3d", "elu", "embedding", "embedding_bag", "fold", "gaussian_nll_loss", "gelu", "glu",
    "grid_sample", "group_norm", "hardshrink", "hardsigmoid", "hardswish", "hardtanh",
    "hinge_embedding_loss", "huber_loss", "init", "instance_norm", "interpolate", "kl_div",
    "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "lora",
    "margin_ranking_loss", "max_pool1d", "max_pool2d", "max_pool3d", "merge_lora", "mish",
    "mse_loss", "nll_loss", "nms", "normalize", "one_hot", "pad", "pairwise_distance",
    "pixel_shuffle", "pixel_unshuffle", "poisson_nll_loss", "prelu", "quantize", "relu", "relu6",
    "remove_parametrizations", "rms_norm", "rotary_embedding", "scaled_dot_product_attention",
    "selu", "sigmoid", "silu", "smooth_l1_loss", "soft_margin_loss", "softmax", "softmin",
    "softplus", "softshrink", "softsign", "spectral_norm", "tanh", "tanhshrink", "threshold",
    "triplet_margin_loss", "unfold", "weight_norm",
]

_pickling.register_public_names(globals())
_hints.hint_module(globals())
_hints.hint_attributes(Module)
