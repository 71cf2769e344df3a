"""From a name or a folder to a model."""

import os
from typing import Any

import pullback as pb
from pullback.models._bert import Bert
from pullback.models._config import Config
from pullback.models._decoder import Decoder
from pullback.models._families import FAMILIES
from pullback.models._folders import INDEX, Source, read_json
from pullback.models._generation import Writer
from pullback.models._sampling import KNOWN
from pullback.models._vision import ResNet, ViT
from pullback.models._weights import Weights
from pullback.models._whisper import Whisper

# For each model_type: its class, and what a checkpoint with a head puts before the other names.
MODELS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(FAMILIES, (Decoder, "model.")),
    "gpt2": (Decoder, "transformer."),
    "bert": (Bert, "bert."),
    "roberta": (Bert, "roberta."),
    "xlm-roberta": (Bert, "roberta."),
    "vit": (ViT, "vit."),
    "resnet": (ResNet, "resnet."),
    "whisper": (Whisper, "model."),
}
OLD_KEYS = {*KNOWN, "bos_token_id", "forced_decoder_ids"}
FLOATS = ("bfloat16", "float16", "float32", "float64")


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    device: Any = None,
    quantize: str | None = None,
) -> Any:
    """A pretrained model in eval mode, from a folder or by its name on the Hugging Face hub.

    The weights keep the type that they are stored in, unless `dtype` names another.
    `quantize="int8"` keeps the matrices as 8-bit integers. Narrow weights widen inside each
    product, so the activations and results are float32. The page on models lists the
    architectures, and how each is called.
    """
    if quantize not in (None, "int8"):
        raise ValueError(f'load: quantize must be "int8" or None, not {quantize!r}')
    dtype = pb.asarray(0, dtype, device=device).dtype if dtype is not None else None
    if dtype is not None and str(dtype) not in FLOATS:
        raise TypeError(f"load: dtype must be one of {', '.join(FLOATS)}, not {dtype}")
    source = Source(name_or_folder)
    config = read_config(source)
    kind, prefix = MODELS[config["model_type"]]
    weights = Weights(source, prefix, dtype, device, quantize is not None)
    model = kind(config, weights)
    weights.check_all_used()
    if isinstance(model, Writer):
        # Older checkpoints keep these options in the config.
        stored = read_json(source.folder / "generation_config.json", optional=True)
        model.generation_config = stored or {key: config[key] for key in config.keys() & OLD_KEYS}
    if isinstance(model, Whisper):
        model._source = source
    return model.eval()


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Any:
    """The `tokenizers.Tokenizer` in a model's tokenizer.json, set not to pad or truncate."""
    return Source(name_or_folder).tokenizer


def read_config(source: Source) -> Config:
    """It refuses an unknown architecture before any weight is downloaded."""
    folder = source.fetch("config.json", "generation_config.json", INDEX)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{source.name} has no config.json")
    config = Config(read_json(folder / "config.json"))
    family, classes = config.get("model_type"), config.each("architectures", Config.text)
    if not isinstance(family, str) or family not in MODELS:
        raise ValueError(
            f"the architecture {family!r:.200}{''.join(f' ({name})' for name in classes)} is not "
            f"implemented; pullback has {', '.join(sorted(MODELS))}"
        )
    if family in FAMILIES and not all(name.endswith(("CausalLM", "Model")) for name in classes):
        config.refuse("architectures", "; a decoder needs its language model head")
    config.require(
        quantization_config=None, per_layer_config={}, pruned_heads={}, add_cross_attention=False
    )
    config.require(is_causal=family in FAMILIES, is_encoder_decoder=family == "whisper")
    return config
