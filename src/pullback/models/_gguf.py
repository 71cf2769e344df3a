"""A language model in one GGUF file, seen as the checkpoint that it was converted from."""

import os
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pullback._files.disk import expand_path
from pullback.models._config import Config
from pullback.models._folders import Source, extra
from pullback.models._gguf_blocks import UNPACKERS
from pullback.models._gguf_header import Entry, read_header
from pullback.models._gguf_tokenizer import build_tokenizer
from pullback.models._stored import Stored

ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
OPTIONS = {
    "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}  # fmt: skip
PARTS = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm", "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}  # fmt: skip
SLOWING = "rope_freqs.weight"  # a divisor for each rotary rate


class GgufSource(Source):
    """A file, or one on the hub as `owner/repository/file.gguf`."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.folder, self.is_remote = (
            os.fspath(name),
            expand_path(name).absolute(),
            False,
        )
        if not self.folder.is_file():
            found = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)/(\w.*)", name)
            if not found or self.folder.parent.is_dir():
                raise FileNotFoundError(f"there is no file {name}")
            with self._hub() as hub:
                self.folder = Path(hub.hf_hub_download(*found.groups()))

    @cached_property
    def _file(self) -> tuple[Config, dict[str, Entry]]:
        """Its metadata and its tensors."""
        try:
            fields, tensors = read_header(self.folder)
        except ValueError as error:
            raise ValueError(
                f"{self.name} is truncated, corrupt or no GGUF file: {error}"
            ) from None
        if fields.get("split.count", 1) not in (0, 1):
            raise ValueError(f"{self.name} is one of several files; join them with llama.cpp first")
        return Config(fields), tensors

    def read_generation_config(self) -> dict[str, Any]:
        fields, prefix = self._file[0], "tokenizer.ggml."
        ends = [fields.get(f"{prefix}{name}_token_id") for name in ("eos", "eot", "eom")]
        options = {"eos_token_id": list(dict.fromkeys(x for x in ends if x is not None))}
        names = {"bos_token_id": "bos_token_id", "pad_token_id": "padding_token_id"}
        return options | {
            key: fields[prefix + x] for key, x in names.items() if prefix + x in fields
        }

    def read_tokenizer_config(self) -> dict[str, Any]:
        fields, ids = self._file[0], self.read_generation_config()
        tokens = {
            "bos_token": ids.get("bos_token_id"),
            "eos_token": [*ids["eos_token_id"], None][0],
        }
        found = {
            key: self.tokenizer.id_to_token(at) for key, at in tokens.items() if at is not None
        }
        return found | {"chat_template": fields.get("tokenizer.chat_template")}

    def read_config(self) -> Config:
        fields, tensors = self._file
        if (family := fields.text("general.architecture")) not in ARCHITECTURES:
            fields.refuse(
                "general.architecture", f"; of GGUF, there are {', '.join(ARCHITECTURES)}"
            )
        own = Config({key.removeprefix(f"{family}."): x for key, x in fields.items()})
        own.require(expert_count=0, **{"attention.sliding_window": 0, "rope.scale_linear": 1})
        c = Config({name: own[key] for key, name in OPTIONS.items() if key in own})
        c["head_dim"] = c.size("head_dim", c.size("hidden_size") // c.size("num_attention_heads"))
        own.require(
            **dict.fromkeys(("rope.dimension_count", "attention.value_length"), c["head_dim"])
        )
        if "token_embd.weight" not in tensors:
            raise ValueError(f"the weight token_embd.weight is missing from {self.name}")
        return Config(
            c,
            model_type=family,
            architectures=[f"{ARCHITECTURES[family]}ForCausalLM"],
            vocab_size=tensors["token_embd.weight"].shape[0],
            tie_word_embeddings="output.weight" not in tensors,
            attention_bias="blk.0.attn_output.bias" in tensors,
            rope_scaling=self._read_stretch(own),
        )

    def _read_stretch(self, own: Config) -> dict[str, Any] | None:
        kind = own.choose(
            "rope.scaling.type", {"none": 0, "linear": "linear", "yarn": "yarn"}, "none"
        )
        trained = own.get("rope.scaling.original_context_length", own.get("context_length"))
        options = {"original_max_position_embeddings": trained}
        if (slowing := self._file[1].get(SLOWING)) is not None:
            own.require(**{"rope.scaling.type": "none"})
            options |= dict.fromkeys(
                ("short_factor", "long_factor"), np.ravel(_read(self.folder, slowing, 0)).tolist()
            )
            return options | {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
        if not kind:
            return None
        return options | {"rope_type": kind, "factor": own.number("rope.scaling.factor")}

    def list_tensors(self) -> dict[str, Stored]:
        c, found = self.read_config(), {}
        for name, tensor in self._file[1].items():
            parsed = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
            if name == SLOWING:
                continue
            if not parsed or parsed[2] not in PARTS:
                raise ValueError(
                    f"{self.name} has the weight {name:.200}, which is not implemented"
                )
            layer, part, kind = parsed.groups()
            is_paired = c["model_type"] == "llama" and part in ("attn_q", "attn_k")
            key = f"model.layers.{layer}." * (layer is not None) + f"{PARTS[part]}.{kind}"
            read = partial(_read, self.folder, tensor, c["head_dim"] * is_paired)
            found[key] = Stored(tensor.shape, "F32", read)
        return found

    @cached_property
    def tokenizer(self) -> Any:
        fields = self._file[0]
        own = {key.removeprefix("tokenizer.ggml."): x for key, x in fields.items()}
        return build_tokenizer(extra("tokenizers"), Config(own))


def _read(path: Path, tensor: Entry, head_size: int) -> Any:
    """With a `head_size`, the two features of each rotary pair are stored side by side."""
    rows, kind = np.asarray(tensor.read(path)), tensor.kind
    if head_size:
        rows = rows.reshape(tensor.shape[0], -1)  # also a bias, with a number in each row
        pairs = rows.reshape(-1, head_size // 2, 2, rows.shape[1])
        rows = pairs.swapaxes(1, 2).reshape(*tensor.shape[:-1], -1)
    if kind.name in ("F16", "F32"):
        return np.array(rows).view("<f2" if kind.name == "F16" else "<f4")
    if kind.name in UNPACKERS and rows.ndim == 2:
        return UNPACKERS[kind.name](rows)
    try:
        return extra("gguf").dequantize(rows, kind)
    except NotImplementedError:
        raise ValueError(
            f"{tensor.name} has the type {kind.name}, which is not implemented"
        ) from None
