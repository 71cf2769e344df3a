"""Writing a model as a folder that transformers loads."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pullback import nn
from pullback._files.disk import replacing
from pullback._files.native import write_arrays
from pullback._support.dtypes import Array
from pullback._tensor.stateful import attributes
from pullback.models._folders import INDEX, WEIGHTS, Source
from pullback.models._layers import Weighted
from pullback.models._sentences import LIMITS, MODULES, PROMPTS, Pooling, list_modules
from pullback.models._weights import Origin
from pullback.nn._parametrizations import list_weights

# What describes the inputs, and is copied from where the model came from.
COMPANIONS = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja", "preprocessor_config.json",
    "normalizer.json",
)  # fmt: skip


class Place(NamedTuple):
    """An attribute of a module, and the key that it is saved under."""

    key: str
    module: str
    attribute: str
    is_transposed: bool
    is_tied: bool  # to one that is saved earlier
    file: str = WEIGHTS


class Checkpoint:
    """What saving needs. With a new head, nothing of the old one is kept."""

    def __init__(
        self,
        source: Source,
        is_new: bool,
        config: dict[str, Any],
        places: list[Place],
        unread: dict[str, str],
    ) -> None:
        self.source, self.is_new, self.config = source, is_new, config
        self.places, self.unread = places, unread

    def __eq__(self, other: object) -> bool:
        """So that two models from one source are trees of one structure."""
        return isinstance(other, Checkpoint) and self.source.name == other.source.name

    def __hash__(self) -> int:
        return hash(self.source.name)

    def __deepcopy__(self, memo: Any) -> "Checkpoint":
        return self


def find_places(model: nn.Module, origins: list[Origin], is_new: bool) -> list[Place]:
    holders = defaultdict(list)
    for path, module in model.named_modules():
        owner, is_computed, name = path.partition(".parametrizations.")
        for attribute, value in attributes(module).items():
            holders[id(value)].append((owner, name) if is_computed else (path, attribute))
    places, uses = [], Counter[int]()
    for found in holders.values():  # a table is read before the head that is tied to it
        found.sort(key=lambda holder: holder[0] == "lm_head")
    for x in origins:
        key, found = x.full_name if is_new else x.key, holders[id(x.weight)]
        holder = found[min(turn := uses[id(x.weight)], len(found) - 1)]
        places.append(Place(key, *holder, x.is_transposed, turn > 0))
        uses[id(x.weight)] += 1
    if isinstance(head := getattr(model, "head", None), Pooling):
        places += [
            Place(f"linear.{name}", f"head.layers.{at}", name, False, False, f"{folder}/{WEIGHTS}")
            for at, folder in head._dense
            for name, _ in head.layers[at].named_parameters()
        ]
    return places


def _check_all_placed(model: nn.Module, places: list[Place]) -> None:
    known = {(place.module, place.attribute) for place in places}
    for path, _, name, _ in list_weights(model):
        if (path, name) not in known:
            key = f"{path}.{name}".removeprefix(".")
            raise ValueError(
                f"save_pretrained: the checkpoint has no place for {key}, which was added to the "
                "model; remove it, or keep the model with pb.save"
            )


def _read_value(model: nn.Module, modules: dict[str, nn.Module], place: Place) -> Array:
    if (module := modules.get(place.module)) is None:
        raise ValueError(f"save_pretrained: {type(model).__name__} has lost {place.module}")
    if isinstance(module, Weighted) and place.attribute == "weight":
        return np.asarray(module.dequantize())
    if not hasattr(module, place.attribute):
        raise ValueError(f"save_pretrained: {place.module} was replaced, and transformers lacks it")
    return np.asarray(getattr(module, place.attribute))


def _gather(model: nn.Module, places: list[Place]) -> dict[str, Array]:
    modules, parts = dict(model.named_modules()), defaultdict[str, list[Array]](list)
    for place in places:
        value = _read_value(model, modules, place)
        is_repeat = place.is_tied and any(np.array_equal(value, x[0]) for x in parts.values())
        if not is_repeat:
            parts[place.key].append(value)
    transposed = {place.key for place in places if place.is_transposed}
    joined = {key: x[0] if len(x) == 1 else np.concatenate(x) for key, x in parts.items()}
    return {key: np.ascontiguousarray(x.T if key in transposed else x) for key, x in joined.items()}


def _describe(model: Any, checkpoint: Checkpoint, arrays: dict[str, Array]) -> dict[str, Any]:
    config, types = dict(checkpoint.config), {x.dtype.name for x in arrays.values() if x.ndim > 1}
    if "model_type" not in config:  # timm's
        return config | ({"num_classes": len(model.labels)} if hasattr(model, "labels") else {})
    config.pop("torch_dtype", None)
    config["dtype"] = types.pop() if len(types) == 1 else "float32"
    if labels := getattr(model, "labels", None):
        config["id2label"] = {str(at): name for at, name in labels.items()}
        config["label2id"] = {name: at for at, name in labels.items()}
    return config


def _write_json(path: Path, value: Any) -> None:
    with replacing(path) as fresh:
        fresh.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def _copy_companions(checkpoint: Checkpoint, folder: Path, written: Container[str]) -> None:
    source, names = checkpoint.source, list(COMPANIONS)
    if not checkpoint.is_new and (steps := list_modules(source)):
        names += MODULES, LIMITS, PROMPTS
        names += (f"{name}/{file}" for _, name in steps for file in ("config.json", WEIGHTS))
    origin = source.fetch(*names)
    for name in names:
        if name not in written and (origin / name).is_file():
            (folder / name).parent.mkdir(exist_ok=True)
            with replacing(folder / name) as fresh:
                shutil.copyfile(origin / name, fresh)


def save(model: Any, checkpoint: Checkpoint, folder: Path) -> None:
    files = {
        file: _gather(model, [place for place in checkpoint.places if place.file == file])
        for file in dict.fromkeys(place.file for place in checkpoint.places)
    }
    _check_all_placed(model, checkpoint.places)
    config = _describe(model, checkpoint, files[WEIGHTS])
    is_there = checkpoint.source.folder.is_dir()  # a temporary folder may be gone by now
    if is_there and checkpoint.unread:
        stored = checkpoint.source.list_tensors()
        files[WEIGHTS] = {
            new: stored[key].read() for key, new in checkpoint.unread.items() if key in stored
        } | files[WEIGHTS]
    for file, arrays in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        write_arrays(folder / file, arrays)
    (folder / INDEX).unlink(missing_ok=True)  # it would name older weights
    _write_json(folder / "config.json", config)
    if options := getattr(model, "generation_config", None):
        _write_json(folder / "generation_config.json", options)
    if is_there:
        _copy_companions(checkpoint, folder, files)
