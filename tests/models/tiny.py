"""A tiny Llama written as a Hugging Face folder, and its logits in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END, VOCABULARY, WIDTH, INNER, HEADS, GROUPS, SIZE = 256, 258, 32, 48, 4, 2, 8
CONFIG = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY,
    "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2,
    "num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "rope_theta": 100.0,
}  # fmt: skip
LAYER = {
    "input_layernorm": (WIDTH,), "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (GROUPS * SIZE, WIDTH), "self_attn.v_proj": (GROUPS * SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH), "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER),
}  # fmt: skip


def random_weights():
    rng = np.random.default_rng(0)
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in LAYER.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    return {
        f"{name}.weight": np.float32(rng.normal(len(shape) == 1, 0.25, shape))
        for name, shape in (shapes | {"model.norm": (WIDTH,)}).items()
    }


def write(folder, weights=None, **config):
    """Its tokenizer has a token for each byte, and two special ones."""
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(weights or random_weights(), folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<turn>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def logits(weights, tokens):
    """Of one sequence, in float64."""
    w = {key.removeprefix("model.")[:-7]: x.astype(np.float64) for key, x in weights.items()}
    x, n = w["embed_tokens"][tokens], len(tokens)
    turns = np.exp(1j * np.arange(n)[:, None, None] * 100.0 ** (np.arange(SIZE // 2) * -2 / SIZE))

    def normal(x, gain):
        return gain * x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-6)

    def turned(x):
        return (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * turns

    for i in (0, 1):
        first, q, k, v, out, second, gate, up, down = (w[f"layers.{i}.{name}"] for name in LAYER)
        q, k, v = ((normal(x, first) @ m.T).reshape(n, -1, SIZE) for m in (q, k, v))
        k, v = (np.repeat(y, HEADS // GROUPS, axis=1) for y in (k, v))
        scores = np.einsum("ihf,jhf->hij", turned(q), turned(k).conj()).real / np.sqrt(SIZE)
        shares = np.tril(np.exp(scores))
        mixed = np.einsum("hij,jhf->ihf", shares / shares.sum(axis=2, keepdims=True), v)
        x = x + mixed.reshape(n, WIDTH) @ out.T
        a, b = normal(x, second) @ gate.T, normal(x, second) @ up.T
        x = x + (a / (1 + np.exp(-a)) * b) @ down.T
    return normal(x, w["norm"]) @ w.get("lm_head", w["embed_tokens"]).T


def greedy(weights, tokens, count):
    """With no cache: the whole sequence is read again for each token."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(logits(weights, tokens)[-1].argmax()))
    return tokens
