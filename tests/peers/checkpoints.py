"""Small random models that transformers saves, and ways to compare with them."""

import json

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()

VOCABULARY = 67
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "max_position_embeddings": 128, "pad_token_id": 1,
}  # fmt: skip
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (3, 16))
LEFT_PADDED = (np.arange(16) >= np.array([[0], [5], [2]])).astype(int)


def saved(folder, kind, family, options, **saving):
    """Its norms and biases are random too, and its matrices large enough to matter."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **json.loads(json.dumps(options)))
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, x in model.state_dict().items():
            if x.is_floating_point():
                x.normal_(0, 0.4 if x.ndim == 1 else 1.5 * x[0].numel() ** -0.5)
                if x.ndim == 1 and name.endswith(("weight", "running_var")):
                    x.abs_().add_(0.6)
    model.save_pretrained(folder, **saving)
    return model


def edit(path, drop=(), **changes):
    found = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in found.items() if k not in drop} | changes))


def rename(folder, f):
    path = folder / "model.safetensors"
    save_file({f(key): x.clone() for key, x in load_file(path).items()}, path)


def assert_agree(ours, theirs, where=...):
    ours, theirs = np.asarray(ours), theirs.detach().numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert np.abs(ours - theirs)[where].max() <= 1e-4 * np.abs(theirs).max()


def assert_same_text(ours, theirs, tokens, mask=None, **options):
    mask = np.ones_like(tokens) if mask is None else mask
    expected = theirs.generate(torch.tensor(tokens), attention_mask=torch.tensor(mask), **options)
    assert ours.generate(tokens, attention_mask=mask, **options).tolist() == expected.tolist()
