"""llama.cpp as a peer in decoding.py, and the GGUF files that both libraries read.

It needs `pip install llama-cpp-python`, which builds llama.cpp for this machine.
"""

import ctypes
import json
import os
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM


def convert(name: str, path: Path) -> None:
    """A checkpoint of the Llama family with SmolLM's kind of tokenizer, in float16."""
    model, writer = AutoModelForCausalLM.from_pretrained(name), gguf.GGUFWriter(path, "llama")
    c, tokenizer = (
        model.config,
        json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes()),
    )
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    for key, value in {
        "block_count": c.num_hidden_layers, "embedding_length": c.hidden_size,
        "feed_forward_length": c.intermediate_size, "head_count": c.num_attention_heads,
        "head_count_kv": c.num_key_value_heads, "context_length": c.max_position_embeddings,
        "rope_freq_base": c.rope_parameters["rope_theta"], "layer_norm_rms_eps": c.rms_norm_eps,
        "eos_token_id": c.eos_token_id, "tokenizer_model": "gpt2", "tokenizer_pre": "smollm",
        "token_list": sorted(vocabulary, key=vocabulary.get),
        "token_types": [3 if at in special else 1 for at in range(len(vocabulary))],
        "token_merges": [x if isinstance(x, str) else " ".join(x) for x in merges],
    }.items():  # fmt: skip
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.num_hidden_layers)
    for key, weight in model.named_parameters():
        x = weight.detach().float().numpy()
        if "q_proj" in key or "k_proj" in key:  # rotary partners go side by side
            x = x.reshape(-1, 2, c.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        writer.add_tensor(names.get_name(key, [".weight"]), x.astype("f2" if x.ndim > 1 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_files(name: str, folder: Path, kinds: list[str]) -> None:
    """A file for each of the `kinds`, as llama.cpp's own quantiser makes it."""
    if not (missing := [kind for kind in kinds if not (folder / f"{kind}.gguf").exists()]):
        return
    convert(name, source := folder / "F16.gguf")
    for kind in missing:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        paths = os.fsencode(source), os.fsencode(folder / f"{kind}.gguf")
        if llama_cpp.llama_model_quantize(*paths, ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantise to {kind}")


class LlamaCpp:
    """On all cores. The token is chosen with NumPy, which is quicker than its samplers."""

    def __init__(self, path: Path, all_logits: bool) -> None:
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), len(os.sched_getaffinity(0)))
        options = {"logits_all": all_logits, "flash_attn": True, "verbose": False}
        self.model = llama_cpp.Llama(str(path), n_ctx=1024, **threads, **options)
        self.bytes = sum(x.n_bytes for x in gguf.GGUFReader(path).tensors)

    def generate(self, prompt: np.ndarray, count: int) -> list[int]:
        self.model.reset()
        written, pending = [], prompt[0].tolist()
        for _ in range(count):
            self.model.eval(pending)
            logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
            pending = [int(np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).argmax())]
            written += pending
        return written

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        self.model.reset()
        self.model.eval(tokens[0].tolist())
        return self.model.scores[None, : tokens.shape[1]]
