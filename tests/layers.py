"""The table of layers and losses. Each row can be built from `pullback.nn` or from PyTorch."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

import pullback as pb

SIZES = {"b": 3, "n": 5, "m": 4}  # the sizes that are named: a batch and two lengths


class Draw:
    """Stands for an input. Those that `vary` are differentiated."""

    def __init__(self, *shape, make=lambda x: 2 * x, vary=True):
        self.shape, self.make, self.vary = shape, make, vary

    def __call__(self, rng, sizes=SIZES):
        sizes = sizes | {"2*b": 2 * sizes["b"]}
        shape = [sizes.get(n, n) for n in self.shape]
        return np.asarray(self.make(rng.normal(size=shape)))


def fixed(make):
    return lambda *shape: Draw(*shape, make=make, vary=False)


def whole(low, high, *shape):
    return fixed(lambda x: np.floor(low + special.ndtr(x) * (high - low)).astype(np.int64))(*shape)


def positive(*shape):
    return Draw(*shape, make=np.exp)


def share(*shape):
    return Draw(*shape, make=special.expit)


def log_shares(*shape):
    return Draw(*shape, make=lambda x: special.log_softmax(x, -1))


signs, added = fixed(np.sign), fixed(lambda x: x)
blocked = fixed(lambda x: (x > 0.3) & (np.arange(x.shape[-1]) > 0))  # the first key stays in sight
causal = fixed(lambda x: np.triu(np.ones(x.shape, bool), 1))


@dataclass
class Row:
    """A class with its settings, which is then called; or a function, which takes only the call."""

    name: str
    settings: tuple = (), {}
    call: tuple = field(init=False)

    def on(self, *args, **kwargs):
        self.call = args, kwargs
        ROWS[f"{self.name}-{sum(row.name == self.name for row in ROWS.values())}"] = self
        return self

    @property
    def draws(self):
        """Each once: one that stands twice in the call is the same tensor."""
        return list(dict.fromkeys(x for x in pb.tree.leaves(self.call) if isinstance(x, Draw)))

    def run(self, f, values):
        given = dict(zip(self.draws, values, strict=True))
        args, kwargs = pb.tree.map(lambda x: given[x] if isinstance(x, Draw) else x, self.call)
        return f(*args, **kwargs)

    def build(self, library, convert):
        made = getattr(library, self.name)
        if self.name.islower():
            return made

        def setting(x):
            if isinstance(x, Row):
                return x.build(library, convert)
            return convert(x) if isinstance(x, np.ndarray) else x

        args, kwargs = self.settings
        return made(*map(setting, args), **{key: setting(x) for key, x in kwargs.items()})


def row(name, *args, **kwargs):
    return Row(name, (args, kwargs))


ROWS = {}
FLAT, SERIES, IMAGES = Draw("b", 4), Draw("b", 4, "n"), Draw("b", 4, "n", "m")
VOLUMES, WEIGHTS = Draw("b", 4, 2, "n", "m"), np.array([0.5, 2, 1, 1.5])

# Activations, on a grid that has all their kinks.
GRID = Draw("b", 36, make=lambda x: np.resize([*np.arange(-8, 8, 0.5), -60, -21, 21, 60], x.shape))
# fmt: off
ACTIVATIONS = [
    "CELU", "ELU", "GELU", "GLU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity",
    "LeakyReLU", "LogSigmoid", "Mish", "PReLU", "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid",
    "Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink",
]
# fmt: on
for name in ACTIVATIONS:
    row(name).on(GRID)
for name in ("CELU", "ELU", "Hardshrink", "LeakyReLU", "Softshrink"):
    row(name, 1.5).on(GRID)
for name in ("GLU", "LogSoftmax", "Softmax", "Softmin"):
    row(name, axis=1).on(SERIES)
row("GELU", "tanh").on(GRID)
row("Hardtanh", -2, 0.5).on(GRID)
row("PReLU", 4).on(IMAGES)
row("Softplus", 2, 3).on(GRID)
row("Threshold", 0.5, -7.0).on(GRID)
row("prelu").on(FLAT, Draw(4))

# Products, tables and shapes.
STARTS = fixed(lambda _: np.array([0, 0, 2, 3]))(4)
row("Linear", 4, 3).on(Draw("b", "n", 4))
row("Bilinear", 4, 2, 3).on(Draw("b", "n", 4), Draw("b", "n", 2))
row("linear").on(FLAT, Draw(3, 4), Draw(3))
row("bilinear").on(Draw(4), Draw(2), Draw(3, 4, 2))
row("Sequential", row("Linear", 4, 3), row("BatchNorm1d", 3), row("PReLU")).on(FLAT)
row("Embedding", 6, 3).on(whole(0, 6, "b", "n"))
row("Embedding", 6, 3, padding_idx=-2).on(whole(0, 6, "b", "n"))
row("Embedding", 6, 3, max_norm=1.0, norm_type=1.0).on(whole(0, 6, "n"))
row("embedding").on(whole(0, 4, "b", "n"), Draw(4, 3), 1, scale_grad_by_freq=True)
for mode in ("sum", "mean", "max"):
    row("EmbeddingBag", 6, 3, mode=mode).on(whole(0, 6, "b", "n"))
    row("EmbeddingBag", 6, 3, mode=mode, padding_idx=-2).on(whole(3, 6, "n"), STARTS)
row("EmbeddingBag", 6, 3, max_norm=1.0).on(whole(0, 6, "b", "n"))
row("embedding_bag").on(
    whole(0, 4, "n"), Draw(4, 3), STARTS, mode="sum", per_sample_weights=Draw("n")
)
row("PixelShuffle", 2).on(IMAGES)
row("PixelUnshuffle", 2).on(Draw(3, "2*b", 4))
row("Unfold", (2, 3), (2, 1), (1, 2), (1, 2)).on(IMAGES)
row("Fold", (4, 5), 2, (2, 1), 1, (2, 3)).on(Draw("b", 8, 4))
row("grid_sample").on(IMAGES, Draw("b", "m", 3, 2, make=lambda x: x))
row("affine_grid").on(Draw(2, 2, 3), (2, 1, 3, 4))
row("one_hot").on(whole(0, 4, "b", "n"), 5)
row("Flatten").on(IMAGES)
row("Flatten", 0, -2).on(IMAGES)
row("Unflatten", 1, (2, 2)).on(SERIES)
row("pad").on(IMAGES, (1, 2, 0, 3, 1, 0), value=1.5)
for mode in ("constant", "reflect", "replicate", "circular"):
    row("pad").on(IMAGES, (2, 1, 1, 0), mode)
    row("pad").on(SERIES, (-1, 2), mode)

# Convolution, pooling and resizing.
for d, x in enumerate((SERIES, IMAGES, VOLUMES), 1):
    row(f"Conv{d}d", 4, 3, 3, padding=1).on(x)
    row(f"Conv{d}d", 4, 6, 2, 2, 1, 2, 2, False).on(x)
    row(f"Conv{d}d", 4, 4, 2, padding="same", groups=4).on(x)
    row(f"ConvTranspose{d}d", 4, 3, 3, 2, 1, 1).on(x)
    row(f"ConvTranspose{d}d", 4, 2, 2, 3, groups=2, dilation=2).on(x)
    row(f"MaxPool{d}d", 2).on(x)
    row(f"MaxPool{d}d", 3, 2, 1, 1, True, True).on(x)
    row(f"AvgPool{d}d", 2).on(x)
    row(f"AvgPool{d}d", 2, 3, 1, True, False).on(x)
    row(f"AdaptiveMaxPool{d}d", 3, True).on(x)
    row(f"AdaptiveAvgPool{d}d", 3).on(x)
    row(f"AdaptiveAvgPool{d}d", 1).on(x)
    row(f"conv{d}d").on(x, Draw(2, 4, *[2] * d), Draw(2))
    row(f"conv_transpose{d}d").on(x, Draw(4, 2, *[2] * d), Draw(2))
    row("Upsample", scale_factor=1.5).on(x)
    row("interpolate").on(x, 3, mode=("linear", "bilinear", "trilinear")[d - 1])
for mode in ("reflect", "replicate", "circular"):
    row("Conv2d", 4, 2, (3, 2), (1, 2), (2, 1), padding_mode=mode).on(IMAGES)
for mode in ("nearest-exact", "area", "bicubic"):
    row("interpolate").on(IMAGES, (3, 7), mode=mode)
row("interpolate").on(IMAGES, (7, 2), mode="bicubic", align_corners=True)
row("interpolate").on(IMAGES, (2, 3), mode="bilinear", antialias=True)
row("Conv2d", 4, 2, 3).on(Draw(4, "n", "m"))
row("ConvTranspose1d", 4, 2, 3, 2).on(Draw("b", 4, 5), (12,))
row("MaxPool2d", 2, 1).on(Draw("b", 4, "n", "m", make=np.sign))  # full of ties
row("AvgPool2d", 3, 2, 1, True, divisor_override=5).on(IMAGES)
row("AdaptiveMaxPool2d", (None, 2)).on(IMAGES)

# Normalisation.
row("LayerNorm", 4).on(Draw("b", "n", 4))
row("LayerNorm", (2, 4), 0.1, bias=False).on(Draw("b", 2, 4))
row("LayerNorm", 4, elementwise_affine=False).on(FLAT)
row("RMSNorm", 4).on(FLAT)
row("RMSNorm", (2, 4), 0.1, False).on(Draw("b", 2, 4))
row("GroupNorm", 2, 4).on(IMAGES)
row("GroupNorm", 1, 4, affine=False).on(FLAT)
row("BatchNorm1d", 4).on(FLAT)
row("BatchNorm1d", 4, 0.1, None).on(SERIES)
row("BatchNorm1d", 4, affine=False, track_running_stats=False).on(SERIES)
row("BatchNorm2d", 4, momentum=0.3).on(IMAGES)
row("BatchNorm3d", 4, bias=False).on(VOLUMES)
row("InstanceNorm1d", 4).on(SERIES)
row("InstanceNorm1d", 4, affine=True, track_running_stats=True).on(Draw(4, "n"))
row("InstanceNorm2d", 4, 0.1, 0.3, True, True).on(IMAGES)
row("InstanceNorm3d", 4, momentum=None, track_running_stats=True).on(VOLUMES)
row("layer_norm").on(FLAT, (4,), Draw(4), Draw(4))
row("rms_norm").on(FLAT, (4,), Draw(4), 0.5)
row("group_norm").on(SERIES, 4, Draw(4), Draw(4))
row("batch_norm").on(SERIES, added(4), fixed(np.exp)(4), Draw(4), Draw(4))
row("batch_norm").on(SERIES, None, None, training=True)
row("instance_norm").on(SERIES, weight=Draw(4), bias=Draw(4))
row("normalize").on(SERIES)
row("normalize").on(SERIES, 1, -1, 7.0)

# Dropout, where it is not random.
for name, x in {"": FLAT, "1d": SERIES, "2d": IMAGES, "3d": VOLUMES}.items():
    row(f"Dropout{name}", 1.0).on(x)

# Recurrent layers.
STEPS, STATE, STATES = Draw("n", "b", 3), Draw("b", 4), Draw(4, "b", 4)
for name, state, states in (
    ("RNN", STATE, STATES),
    ("GRU", STATE, STATES),
    ("LSTM", (STATE, Draw("b", 4)), (STATES, Draw(4, "b", 4))),
):
    row(name, 3, 4, bias=False).on(Draw("n", 3))
    row(name, 3, 4, 2, batch_first=True, bidirectional=True).on(Draw("b", "n", 3), states)
    row(f"{name}Cell", 3, 4).on(Draw("b", 3), state)
    row(f"{name}Cell", 3, 4, False).on(Draw(3))
row("RNN", 3, 4, 2, "relu", dropout=1.0).on(STEPS, Draw(2, "b", 4))
row("RNNCell", 3, 4, nonlinearity="relu").on(Draw(3), Draw(4))
row("LSTM", 3, 4, 2, proj_size=2).on(STEPS)

# Attention.
OWN, OTHER, FIRST = Draw("n", "b", 4), Draw("m", "b", 4), Draw("b", "n", 4)
row("MultiheadAttention", 4, 2).on(OWN, OWN, OWN)
row("MultiheadAttention", 4, 2, 1.0, False).on(OWN, OTHER, OTHER, blocked("b", "m"))
row("MultiheadAttention", 4, 2, batch_first=True).on(
    FIRST, FIRST, FIRST, blocked("b", "n"), False, causal("n", "n"), is_causal=True
)
row("MultiheadAttention", 4, 2, kdim=3, vdim=5).on(
    OWN, Draw("m", "b", 3), Draw("m", "b", 5), added("b", "m"), True, added("2*b", "n", "m"), False
)
row("MultiheadAttention", 4, 2, add_bias_kv=True, add_zero_attn=True).on(
    OWN, OTHER, OTHER, blocked("b", "m"), attn_mask=causal("n", "m"), is_causal=True
)
row("MultiheadAttention", 4, 2, batch_first=True).on(
    Draw("n", 4), Draw("m", 4), Draw("m", 4), blocked("m"), attn_mask=added(2, "n", "m")
)
ENCODER = row("TransformerEncoderLayer", 4, 2, 6, 0.0).on(OWN, added("n", "n"))
DECODER = row("TransformerDecoderLayer", 4, 2, 6, 0.0, "gelu", norm_first=True).on(
    OWN, OTHER, causal("n", "n"), blocked("n", "m"), blocked("b", "n"), blocked("b", "m")
)
row("TransformerEncoderLayer", 4, 1, 6, 1.0, row("PReLU"), 0.1, True, True, False).on(FIRST)
row("TransformerEncoder", ENCODER, 2, row("LayerNorm", 4), False).on(
    OWN, causal("n", "n"), blocked("b", "n")
)
row("TransformerDecoder", DECODER, 2).on(OWN, OTHER, memory_mask=added("n", "m"))
row("Transformer", 4, 2, 1, 1, 6, 0.0).on(
    OTHER,
    OWN,
    src_mask=blocked("m", "m"),
    tgt_mask=causal("n", "n"),
    memory_mask=blocked("n", "m"),
    src_key_padding_mask=blocked("b", "m"),
    tgt_key_padding_mask=blocked("b", "n"),
    memory_key_padding_mask=blocked("b", "m"),
)

# Losses and distances.
SECOND, LABELS = Draw("b", 4), whole(0, 4, "b", "n")
COUNTS, YES_OR_NO = fixed(lambda x: np.floor(np.exp(x)))("b", 4), signs("b", 4)
for name, inputs in {
    "MSELoss": (FLAT, SECOND),
    "L1Loss": (FLAT, SECOND),
    "SmoothL1Loss": (FLAT, SECOND),
    "HuberLoss": (FLAT, SECOND),
    "NLLLoss": (SERIES, LABELS),
    "CrossEntropyLoss": (SERIES, LABELS),
    "BCELoss": (share("b", 4), share("b", 4)),
    "BCEWithLogitsLoss": (GRID, share("b", 36)),
    "KLDivLoss": (log_shares("b", 4), share("b", 4)),
    "GaussianNLLLoss": (FLAT, SECOND, positive("b", 4)),
    "PoissonNLLLoss": (FLAT, COUNTS),
    "CosineEmbeddingLoss": (FLAT, SECOND, signs("b")),
    "MarginRankingLoss": (FLAT, SECOND, YES_OR_NO),
    "HingeEmbeddingLoss": (FLAT, YES_OR_NO),
    "SoftMarginLoss": (FLAT, YES_OR_NO),
    "TripletMarginLoss": (FLAT, SECOND, Draw("b", 4)),
}.items():
    row(name).on(*inputs)
    row(name, reduction="none").on(*inputs)
row("MSELoss", reduction="sum").on(FLAT, SECOND)
row("SmoothL1Loss", beta=2.5).on(FLAT, SECOND)
row("SmoothL1Loss", beta=0.0).on(FLAT, SECOND)
row("HuberLoss", "sum", 2.5).on(FLAT, SECOND)
row("NLLLoss", WEIGHTS, ignore_index=1).on(SERIES, LABELS)
row("NLLLoss").on(Draw(4), whole(0, 4))
row("CrossEntropyLoss", WEIGHTS, ignore_index=1, label_smoothing=0.2).on(SERIES, LABELS)
row("CrossEntropyLoss", WEIGHTS).on(FLAT, share("b", 4))
row("BCELoss", WEIGHTS).on(share("b", 4), fixed(lambda x: (x > 0) * 1.0)("b", 4))
row("BCEWithLogitsLoss", WEIGHTS, pos_weight=WEIGHTS**2).on(FLAT, share("b", 4))
row("KLDivLoss", reduction="batchmean").on(log_shares("b", 4), COUNTS)
row("KLDivLoss", reduction="sum", log_target=True).on(log_shares("b", 4), log_shares("b", 4))
row("GaussianNLLLoss", full=True, eps=1.0).on(FLAT, SECOND, positive("b"))
row("GaussianNLLLoss").on(FLAT, SECOND, 0.3)
row("PoissonNLLLoss", False, True).on(positive("b", 4), COUNTS)
row("CosineEmbeddingLoss", -0.9).on(Draw(4), Draw(4), signs())
row("MarginRankingLoss", 0.7).on(FLAT, SECOND, YES_OR_NO)
row("HingeEmbeddingLoss", 0.3).on(FLAT, YES_OR_NO)
row("TripletMarginLoss", 4.0, 1.0, 0.1, True).on(FLAT, SECOND, Draw("b", 4))
row("CosineSimilarity").on(SERIES, Draw(4, "n"))
row("CosineSimilarity", axis=-1).on(FLAT, SECOND)
row("PairwiseDistance").on(FLAT, SECOND)
row("PairwiseDistance", 3.0, 0.1, True).on(FLAT, Draw(4))
