"""From a name, a folder or a file to a model."""

import os
from typing import Any, NamedTuple

import pullback as pb
from pullback.models._bart import build_bart
from pullback.models._bert import Bert
from pullback.models._config import Config
from pullback.models._decoder import Decoder
from pullback.models._families import FAMILIES
from pullback.models._folders import Source
from pullback.models._generation import Writer
from pullback.models._gguf import GgufSource
from pullback.models._modernbert import ModernBert
from pullback.models._pretrained import TextModel
from pullback.models._resnet import ResNet, TimmResNet
from pullback.models._sampling import KNOWN
from pullback.models._saving import Checkpoint, find_places
from pullback.models._sentences import Pooling
from pullback.models._t5 import build_t5
from pullback.models._tasks import (
    CTC,
    ENCODER,
    ENDINGS,
    GENERATION,
    IMAGES,
    MASKED,
    SENTENCES,
    SOUNDS,
    SPANS,
    TEXTS,
    TOKENS,
    Task,
    choose_task,
)
from pullback.models._vision import Dinov2, ViT
from pullback.models._wav2vec2 import Wav2Vec2
from pullback.models._weights import Weights
from pullback.models._whisper import build_whisper


class Family(NamedTuple):
    build: Any  # of a config, weights and a task
    stem: str  # of its classes' names in transformers
    prefix: str  # what a checkpoint with a head puts before the other names
    tasks: tuple[str, ...]


_READS = TEXTS, TOKENS, SPANS, MASKED, SENTENCES
_WRITES, _REWRITES = (GENERATION, TEXTS, SENTENCES), (TEXTS, SPANS, GENERATION)
MODELS = {
    **{name: Family(Decoder, name.title(), "model.", _WRITES) for name in FAMILIES},
    "gemma3_text": Family(Decoder, "Gemma3Text", "model.", _WRITES),
    "gpt2": Family(Decoder, "GPT2", "transformer.", _WRITES),
    "bert": Family(Bert, "Bert", "bert.", _READS),
    "roberta": Family(Bert, "Roberta", "roberta.", _READS),
    "xlm-roberta": Family(Bert, "XLMRoberta", "roberta.", _READS),
    "distilbert": Family(Bert, "DistilBert", "distilbert.", _READS),
    "mpnet": Family(Bert, "MPNet", "mpnet.", _READS),
    "modernbert": Family(ModernBert, "ModernBert", "model.", _READS),
    "t5": Family(build_t5, "T5", "transformer.", (TEXTS, GENERATION, SENTENCES)),
    "bart": Family(build_bart, "Bart", "model.", _REWRITES),
    "vit": Family(ViT, "ViT", "vit.", (IMAGES,)),
    "dinov2": Family(Dinov2, "Dinov2", "dinov2.", (IMAGES,)),
    "resnet": Family(ResNet, "ResNet", "resnet.", (IMAGES,)),
    "whisper": Family(build_whisper, "Whisper", "model.", (GENERATION,)),
    "wav2vec2": Family(Wav2Vec2, "Wav2Vec2", "wav2vec2.", (SOUNDS, CTC)),
}
TIMM = Family(TimmResNet, "", "", (IMAGES,))
OLD_KEYS = {*KNOWN, "bos_token_id", "forced_decoder_ids"}
CLASSIFIER_NAMES = "classifier", "classifier.1", "classifier.out_proj", "fc", "qa_outputs", "score"
FLOATS = ("bfloat16", "float16", "float32", "float64")


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    head: bool | str | None = None,
    num_labels: int | None = None,
    dtype: Any = None,
    device: Any = None,
    quantize: str | None = None,
) -> Any:
    """A pretrained model in eval mode: from a folder, a GGUF file, or the Hugging Face hub.

    Narrow weights widen inside each product, so the activations and results are float32. See
    docs/models.md for the architectures, and how each is called.

    Args:
        name_or_folder: A folder with config.json and safetensors, a name on the hub, or a `.gguf`
            file, which on the hub is `owner/repository/file.gguf`.
        head: By default, a checkpoint that was fine-tuned for a task has its head, and returns
            logits. False gives the encoder alone, and True also the head that fills in masks or
            pools sentences. It may name a task, such as `"token-classification"`.
        num_labels: Make a classifier with this many classes, to fine-tune.
        dtype: The floating type of the weights. By default they keep the one they are stored in.
        device: Where the weights go.
        quantize: `"int8"` keeps the matrices as 8-bit integers.

    Returns:
        An `nn.Module`.

    Raises:
        ValueError: If the architecture, the head or an option of the config is not implemented, a
            file is corrupt, or the weights do not fit the config.
        TypeError: If `dtype` is not a floating type.
        OSError: If a file is missing, or cannot be downloaded.
        ImportError: If it needs a package of the `models` extra that is not installed.

    ```python
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = pb.models.load(name), pb.models.load_tokenizer(name)
    tokens = model.generate(tokenizer.encode("The capital of France is").ids, max_new_tokens=20)
    print(tokenizer.decode(tokens.tolist()))
    ```
    """
    if quantize not in (None, "int8"):
        raise ValueError(f'load: quantize must be "int8" or None, not {quantize!r}')
    dtype = pb.asarray(0, dtype, device=device).dtype if dtype is not None else None
    if dtype is not None and str(dtype) not in FLOATS:
        raise TypeError(f"load: dtype must be one of {', '.join(FLOATS)}, not {dtype}")
    source = find_source(name_or_folder)
    config = read_config(source)
    family = MODELS.get(config.get("model_type", ""), TIMM)
    weights = Weights(source, family.prefix, dtype, device, quantize is not None)
    has_classifier = any("weight" in weights / name for name in CLASSIFIER_NAMES)
    task = choose_task(config, family.tasks, has_classifier, head, num_labels)
    is_pooled = task.name == SENTENCES
    model = family.build(config, weights, Task(ENCODER) if is_pooled else task)
    if is_pooled and isinstance(model, TextModel):
        model.head = Pooling(source).to(device)
    places, unread = (
        find_places(model, weights.origins, task.is_new),
        weights.list_unread(task.is_new),
    )
    model._checkpoint = Checkpoint(
        source, task.is_new, _retitle(config, family, task), places, unread
    )
    if isinstance(model, Writer):
        # Older checkpoints keep these options in the config.
        old = {key: config[key] for key in config.keys() & OLD_KEYS}
        model.generation_config = source.read_generation_config() or old
    return model.eval()


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Any:
    r"""A model's `tokenizers.Tokenizer`, set not to pad or truncate.

    It comes from tokenizer.json, from BERT's vocab.txt, or from a GGUF file.

    Args:
        name_or_folder: As for `load`.

    Raises:
        ValueError: If its file is corrupt, or of a kind that is not implemented.
        OSError: If the model has no such file, or that cannot be downloaded.
        ImportError: If the `models` extra is not installed.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     words = "[UNK]", "[CLS]", "[SEP]", "pull", "##back"
    ...     _ = pathlib.Path(folder, "vocab.txt").write_text("\n".join(words))
    ...     pb.models.load_tokenizer(folder).encode("Pullback").tokens
    ['[CLS]', 'pull', '##back', '[SEP]']
    """
    return find_source(name_or_folder).tokenizer


def find_source(name: str | os.PathLike[str]) -> Source:
    is_gguf = os.fspath(name).lower().endswith(".gguf") and not os.path.isdir(name)
    return GgufSource(name) if is_gguf else Source(name)


def _retitle(config: Config, family: Family, task: Task) -> dict[str, Any]:
    """The config to save."""
    if not task.is_new or family is TIMM:
        return {k: x for k, x in config.items() if not (task.is_new and k.startswith("label_"))}
    stale = "id2label", "label2id", "num_labels", "_num_labels", "problem_type"
    kept = {key: value for key, value in config.items() if key not in stale}
    return kept | {"architectures": [family.stem + ENDINGS[task.name][0]]}


def read_config(source: Source) -> Config:
    """It refuses an unknown architecture before any weight is downloaded."""
    config = source.read_config()
    if "model_type" not in config and "architecture" in config:
        TimmResNet.read_name(config)
        return config
    family, classes = config.get("model_type"), config.each("architectures", Config.text)
    if not isinstance(family, str) or family not in MODELS:
        raise ValueError(
            f"the architecture {family!r:.200}{''.join(f' ({name})' for name in classes)} is not "
            f"implemented; pullback has {', '.join(sorted(MODELS))}, and timm's ResNets. For any "
            "other, export the model to ONNX and read that file with pb.onnx.load"
        )
    config.require(
        quantization_config=None, per_layer_config={}, pruned_heads={}, add_cross_attention=False
    )
    config.require(is_causal=family in FAMILIES)
    if family not in ("t5", "bart"):
        config.require(is_encoder_decoder=family == "whisper")
    return config
