"""How each family of decoders differs from Llama, and how its config says so."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pullback.models._config import Config
from pullback.models._layers import (
    Activation,
    GemmaNorm,
    LayerNorm,
    RMSNorm,
    activation,
    gelu_tanh,
)
from pullback.models._rotary import Rotary, rope_options, rotary


@dataclass(frozen=True)
class Design:
    """All that the decoder needs to know. The tuples have an entry for each layer."""

    vocabulary: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_size: int
    activation: Activation
    eps: float
    tied: bool
    scales: tuple[float, ...]  # of the attention scores
    windows: tuple[int | None, ...]
    rotary: Rotary | None = None
    window_rotary: Rotary | None = None  # for the layers with a window, if theirs differs
    learned_positions: int | None = None
    norm: Any = RMSNorm
    gated: bool = True
    parallel: bool = False  # attention and the MLP read the same input
    sandwich: bool = False  # their outputs are normalised too
    head_norms: bool = False  # queries and keys are normalised
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    embedding_gain: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    transposed: bool = False  # the checkpoint's matrices are (inputs, outputs)
    names: dict[str, str] = field(default_factory=dict)  # its names, where they are not Llama's

    def name(self, llamas: str) -> str:
        return self.names.get(llamas, llamas)


def _rope(c: Config, share: float | None = None) -> Config:
    """`share` is the part of a head that turns by default, in the families that can choose."""
    given = c.table("rope_scaling") or c.table("rope_parameters")
    default = c.fraction("partial_rotary_factor", 0) or share or 1.0
    options = rope_options(c, given, c.number("rope_theta", 1e4), default)
    if share is None:
        options.require(partial_rotary_factor=1)
    return options


def _common(c: Config, rope: Config | None = None) -> Design:
    c.require(rope_interleaved=False, use_bidirectional_attention=False)
    width, heads = c.size("hidden_size"), c.size("num_attention_heads")
    head_size, layers = c.size("head_dim", width // heads), c.size("num_hidden_layers")
    grouped = c.get("num_key_value_heads") is not None
    return Design(
        vocabulary=c.size("vocab_size"),
        width=width,
        inner_width=c.size("intermediate_size"),
        heads=heads,
        key_heads=c.heads("num_key_value_heads", heads) if grouped else heads,
        head_size=head_size,
        activation=activation(c, "hidden_act", "silu"),
        eps=c.fraction("rms_norm_eps", 1e-6),
        tied=c.flag("tie_word_embeddings"),
        scales=(head_size**-0.5,) * layers,
        windows=(None,) * layers,
        rotary=rotary(rope or _rope(c), head_size),
        attention_dropout=c.fraction("attention_dropout", 0.0),
    )


def _layer_types(c: Config) -> list[str]:
    return c.each("layer_types", Config.text)


def list_windows(c: Config, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    """`layer_types` says which layers slide. Without it, the family's rule does."""
    layers = c.size("num_hidden_layers")
    kinds = ("full_attention", "sliding_attention")
    given = _layer_types(c) or [kinds[bool(slides(i))] for i in range(layers)]
    if len(given) != layers or any(kind not in kinds for kind in given):
        c.refuse("layer_types", f"; each of {layers} layers takes {' or '.join(kinds)}")
    return tuple(c.size("sliding_window") if kind == kinds[1] else None for kind in given)


def _one_window(c: Config, default: int | None) -> tuple[int | None, ...]:
    c = Config({"sliding_window": default} | c)
    window = None if c["sliding_window"] is None else c.size("sliding_window")
    if any((kind == "full_attention") != (window is None) for kind in _layer_types(c)):
        c.refuse("layer_types")
    return (window,) * c.size("num_hidden_layers")


def _biased(c: Config, design: Design) -> Design:
    bias = c.flag("attention_bias")
    return replace(design, qkv_bias=bias, output_bias=bias)


def llama(c: Config) -> Design:
    if set(_layer_types(c)) - {"full_attention"}:
        c.refuse("layer_types")
    return replace(_biased(c, _common(c)), mlp_bias=c.flag("mlp_bias"))


def mistral(c: Config) -> Design:
    return replace(_common(c), windows=_one_window(c, 4096))


def qwen2(c: Config) -> Design:
    c = Config({"sliding_window": 4096} | c)
    slides = c.flag("use_sliding_window") and c["sliding_window"] is not None
    windows = list_windows(c, lambda i: slides and i >= c.size("max_window_layers", 28, least=0))
    if any(windows) and not slides:
        c.refuse("layer_types", " without use_sliding_window")
    return replace(_common(c), qkv_bias=True, windows=windows)


def qwen3(c: Config) -> Design:
    return replace(_biased(c, qwen2(Config({"head_dim": 128} | c))), head_norms=True)


def gemma(c: Config, rope: Config | None = None) -> Design:
    c = Config({"head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu"} | c)
    d = _biased(c, _common(c, rope))
    # The first configs say "gelu", and mean its approximation.
    chosen = gelu_tanh if c["hidden_act"] == "gelu" else d.activation
    return replace(d, activation=chosen, norm=GemmaNorm, embedding_gain=d.width**0.5)


def _cap(c: Config, key: str, default: float) -> float | None:
    return None if c.get(key, default) is None else c.number(key, default)


def gemma2(c: Config, rope: Config | None = None, period: int = 2) -> Design:
    c = Config({"sliding_window": 4096} | c)
    return replace(
        d := gemma(c, rope),
        activation=activation(c, "hidden_activation", "gelu_pytorch_tanh"),
        sandwich=True,
        scales=(c.number("query_pre_attn_scalar", 256) ** -0.5,) * len(d.scales),
        windows=list_windows(c, lambda i: (i + 1) % period > 0),
        score_cap=_cap(c, "attn_logit_softcapping", 50.0),
        logit_cap=_cap(c, "final_logit_softcapping", 30.0),
    )


def gemma3(c: Config) -> Design:
    c.require(attn_logit_softcapping=None, partial_rotary_factor=1)
    given = c.table("rope_parameters")
    scaled = given.table("full_attention") | c.table("rope_scaling")
    far = rope_options(c, scaled, c.number("rope_theta", 1e6))
    near = rope_options(c, given.table("sliding_attention"), c.number("rope_local_base_freq", 1e4))
    for options in (far, near):
        options.require(partial_rotary_factor=1)
    c = Config({"attn_logit_softcapping": None, "final_logit_softcapping": None} | c)
    d = gemma2(c, far, c.size("sliding_window_pattern", 6))
    return replace(d, head_norms=True, window_rotary=rotary(near, d.head_size))


def phi(c: Config) -> Design:
    return replace(
        _common(c, _rope(c, 0.5)),
        activation=activation(c, "hidden_act", "gelu_new"),
        norm=LayerNorm,
        eps=c.fraction("layer_norm_eps", 1e-5),
        gated=False,
        parallel=True,
        head_norms=c.flag("qk_layernorm"),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        head_bias=True,
        embedding_dropout=c.fraction("embd_pdrop", 0.0),
        residual_dropout=c.fraction("resid_pdrop", 0.0),
        names={
            "o_proj": "dense",
            "q_norm": "q_layernorm",
            "k_norm": "k_layernorm",
            "up_proj": "fc1",
            "down_proj": "fc2",
            "norm": "final_layernorm",
        },
    )


def phi3(c: Config) -> Design:
    rope = _rope(Config({"original_max_position_embeddings": 4096} | c), 1.0)
    if rope["rope_type"] in ("su", "yarn"):  # its earlier names in this family
        rope["rope_type"] = "longrope"
    return replace(
        _common(c, rope),
        eps=c.fraction("rms_norm_eps", 1e-5),
        windows=_one_window(c, None),
        residual_dropout=c.fraction("resid_pdrop", 0.0),
        names=dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
        | dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    )


def gpt2(c: Config) -> Design:
    width, layers = c.size("n_embd"), c.size("n_layer")
    heads = c.heads("n_head", width)
    scale = (width // heads) ** -0.5 if c.flag("scale_attn_weights", True) else 1.0
    by_depth = c.flag("scale_attn_by_inverse_layer_idx")
    return Design(
        vocabulary=c.size("vocab_size"),
        width=width,
        inner_width=c.size("n_inner", 4 * width),
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        activation=activation(c, "activation_function", "gelu_new"),
        eps=c.fraction("layer_norm_epsilon", 1e-5),
        tied=c.flag("tie_word_embeddings", True),
        scales=tuple(scale / (i + 1) if by_depth else scale for i in range(layers)),
        windows=(None,) * layers,
        learned_positions=c.size("n_positions", 1024),
        norm=LayerNorm,
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        embedding_dropout=c.fraction("embd_pdrop", 0.1),
        attention_dropout=c.fraction("attn_pdrop", 0.1),
        residual_dropout=c.fraction("resid_pdrop", 0.1),
        transposed=True,
        names={
            "embed_tokens": "wte",
            "embed_positions": "wpe",
            "layers": "h",
            "input_layernorm": "ln_1",
            "self_attn": "attn",
            **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "c_attn"),
            "o_proj": "c_proj",
            "post_attention_layernorm": "ln_2",
            "up_proj": "c_fc",
            "down_proj": "c_proj",
            "norm": "ln_f",
        },
    )


FAMILIES: dict[str, Callable[[Config], Design]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gemma": gemma,
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "phi": phi,
    "phi3": phi3,
    "gpt2": gpt2,
}
