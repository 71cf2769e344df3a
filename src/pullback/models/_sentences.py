"""Sentence embeddings, pooled as a checkpoint of sentence-transformers describes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._folders import WEIGHTS, Source, read_json
from pullback.models._heads import Pool, first_kept, last, mean
from pullback.models._stored import list_tensors

MODULES, LIMITS, PROMPTS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def _largest(x: Tensor, keep: Tensor) -> Tensor:
    return pb.max(pb.where(keep[..., None], x, -1e9), axis=1)


def _mean_by_place(x: Tensor, keep: Tensor) -> Tensor:
    return mean(x, keep * pb.arange(1, x.shape[1] + 1))


# In the order that their results are joined, with the flag of each in older files.
POOLS: dict[str, tuple[str, Pool]] = {
    "cls": ("cls_token", first_kept),
    "max": ("max_tokens", _largest),
    "mean": ("mean_tokens", mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", partial(mean, power=0.5)),
    "weightedmean": ("weightedmean_tokens", _mean_by_place),
    "lasttoken": ("lasttoken", last),
}


def list_modules(source: Source) -> list[tuple[str, str]]:
    """The kind and the folder of each step after the transformer."""
    if not (path := source.fetch(MODULES) / MODULES).is_file():
        return []
    entries = Config({MODULES: read_json(path, kind=list)}).each(MODULES, Config.table)
    steps = [(x.text("type").rpartition(".")[2], x.text("path")) for x in entries]
    if outside := [name for _, name in steps if name.startswith(".") or set(name) & set("/\\:")]:
        raise ValueError(f"{path} names {outside[0]!r:.200}, which is no folder beside it")
    return [(kind, name) for kind, name in steps if kind != "Transformer"]


def _read_step_config(source: Source, kind: str, name: str) -> Config:
    file = f"{name}/config.json"
    return Config(read_json(source.fetch(file) / file, optional=kind == "Normalize"))


def _read_dense(source: Source, name: str, c: Config) -> list[Any]:
    if not (path := source.fetch(f"{name}/{WEIGHTS}") / name / WEIGHTS).is_file():
        raise FileNotFoundError(f"{source.name} has no {name}/{WEIGHTS}")
    layer = nn.Linear(c.size("in_features"), c.size("out_features"), c.flag("bias", True))
    layer.load_state_dict({k.rpartition(".")[2]: x.read() for k, x in list_tensors(path).items()})
    c = Config(activation_function=c.text("activation_function", "Tanh").rpartition(".")[2])
    return [layer, *c.choose("activation_function", {"Tanh": [nn.tanh], "Identity": []}, "Tanh")]


class Pooling(nn.Module):
    """A vector for each sequence."""

    def __init__(self, source: Source) -> None:
        self._modes: tuple[str, ...] = ()
        self.layers = nn.Sequential()
        self._dense: tuple[tuple[int, str], ...] = ()  # the index and the folder of each
        for kind, name in list_modules(source):
            c = _read_step_config(source, kind, name)
            if kind == "Pooling":
                self._modes = self._read_modes(c)
            elif kind == "Dense":
                self._dense += ((len(self.layers), name),)
                self.layers.extend(_read_dense(source, name, c))
            elif kind == "Normalize":
                self.layers.append(nn.normalize)
            else:
                raise ValueError(f"the step {kind:.200} in {MODULES} is not implemented")
        if not self._modes:
            raise ValueError(f"{source.name} has no head, and no {MODULES} that says how to pool")

    @staticmethod
    def _read_modes(c: Config) -> tuple[str, ...]:
        if (given := c.get("pooling_mode")) is None:
            return tuple(
                name for name, (flag, _) in POOLS.items() if c.flag(f"pooling_mode_{flag}")
            )
        modes = tuple(given) if isinstance(given, list) else (given,)
        for mode in modes:
            Config(pooling_mode=mode).choose("pooling_mode", POOLS, "mean")
        return modes

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Any:
        keep = pb.ones(x.shape[:2], pb.bool) if keep is None else keep
        return self.layers(pb.concat([POOLS[mode][1](x, keep) for mode in self._modes], axis=1))


def _encode(tokenizer: Any, texts: Sequence[str], most: int) -> list[list[int]]:
    """A long text is cut, but keeps its special tokens."""
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    for found in encodings:
        found.truncate(max(most - tokenizer.num_special_tokens_to_add(False), 0))
    return [tokenizer.post_process(found).ids for found in encodings]


def embed(
    run: Callable[[Any, Any], Tensor], source: Source, texts: Sequence[str], size: int, most: int
) -> Tensor:
    """`run` takes padded tokens and their mask. Texts of like lengths share a batch."""
    folder = source.fetch(LIMITS, PROMPTS)
    limits, prompts = (Config(read_json(folder / x, optional=True)) for x in (LIMITS, PROMPTS))
    if prompts.get("default_prompt_name") is not None:
        start = prompts.table("prompts").text(prompts.text("default_prompt_name"))
        texts = [start + text for text in texts]
        for kind, name in list_modules(source):
            if start and kind == "Pooling":
                _read_step_config(source, kind, name).require(include_prompt=True)
    texts = [
        text.strip().lower() if limits.flag("do_lower_case") else text.strip() for text in texts
    ]
    if type(own := source.read_tokenizer_config().get("model_max_length")) is not int or own < 1:
        own = most
    rows = _encode(
        source.tokenizer, texts, min(limits.size("max_seq_length", min(own, most)), most)
    )
    order, results = np.argsort([len(row) for row in rows]), []
    for start_at in range(0, len(rows), size):
        batch = [rows[at] for at in order[start_at : start_at + size]]
        mask = np.arange(max(len(batch[-1]), 1)) < np.array([[len(row)] for row in batch])
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(batch)
        results.append(pb.realize(run(tokens, mask)))
    return pb.concat(results)[np.argsort(order)]
