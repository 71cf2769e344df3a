"""Which head a model gets: the one that its checkpoint was trained with, none, or a new one."""

from typing import Any, NamedTuple

from pullback.models._config import Config

ENCODER, SENTENCES = "encoder", "sentence-embedding"
GENERATION, MASKED, CTC = "text-generation", "fill-mask", "speech-recognition"
TEXTS, TOKENS, SPANS = "text-classification", "token-classification", "question-answering"
IMAGES, SOUNDS = "image-classification", "audio-classification"
# How the name of each task's class ends in transformers.
ENDINGS: dict[str | None, tuple[str, ...]] = {
    TEXTS: ("ForSequenceClassification",),
    SOUNDS: ("ForSequenceClassification",),
    TOKENS: ("ForTokenClassification",),
    SPANS: ("ForQuestionAnswering",),
    MASKED: ("ForMaskedLM", "ForPreTraining"),
    IMAGES: ("ForImageClassification",),
    CTC: ("ForCTC",),
    GENERATION: ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"),
    ENCODER: ("EncoderModel",),
    None: ("Model", "ForPreTraining", "ForMaskedImageModeling", "Backbone"),
}
CLASSIFIERS = TEXTS, TOKENS, IMAGES, SOUNDS


class Task(NamedTuple):
    """`name` is None for the base model, and `ENCODER` for only its encoder."""

    name: str | None
    labels: int = -1  # if that is unknown, the weights say
    is_new: bool = False  # the checkpoint lacks this head, so that its missing layers are drawn

    @property
    def has_head(self) -> bool:
        return self.name not in (None, ENCODER)


def _find_stored(c: Config, known: tuple[str, ...], has_classifier: bool) -> str | None:
    """The task of the checkpoint. An unknown one is named by its class."""
    classes = c.each("architectures", Config.text)
    if not classes and has_classifier:
        return IMAGES if IMAGES in known else "(a head that the config does not name)"
    for name in classes:
        for task in (*known, ENCODER, None):
            if name.endswith(ENDINGS.get(task, ())) and not (task is None and "Head" in name):
                return task
    return classes[0] if classes else None


def choose_task(
    c: Config, known: tuple[str, ...], has_classifier: bool, head: Any, num_labels: Any
) -> Task:
    """`known` has the family's tasks. If the first is generation, that is also its default."""
    if num_labels is not None and (type(num_labels) is not int or num_labels < 1):
        raise ValueError(f"load: num_labels must be a positive whole number, not {num_labels!r}")
    if not (head is None or isinstance(head, bool) or head in known):
        raise ValueError(f"load: head={head!r} is not True, False or one of {', '.join(known)}")
    stored = _find_stored(c, known, has_classifier)
    name = _choose_name(stored, known, head, num_labels is not None)
    if name not in (*known, ENCODER, None):
        raise ValueError(
            f"the head of the architecture {name:.200} is not implemented. Pass head=False for "
            f"the model without it, or as head one of {', '.join(known)}"
        )
    if num_labels is not None and name not in CLASSIFIERS:
        raise ValueError(f"load: num_labels is for a classifier, not for head={head or name!r}")
    count = len(c.table("id2label")) or c.size("num_labels", 0, least=0)
    if has_classifier and stored not in (*known, ENCODER, None):
        stored = name  # the caller says what the checkpoint's head is for
    is_other = name != stored or num_labels not in (None, count)
    if name in (*CLASSIFIERS, SPANS, CTC) and is_other:
        return Task(name, num_labels or 2, is_new=True)
    return Task(name, count or -1)


def _choose_name(stored: str | None, known: tuple[str, ...], head: Any, counts: bool) -> str | None:
    if head is False or isinstance(head, str):
        return head or ENCODER
    if counts:
        return next((x for x in (stored, *known) if x in CLASSIFIERS), known[0])
    if stored in (None, ENCODER) and head:
        own = [x for x in known if x == SENTENCES or (x == GENERATION and stored is None)]
        if not own:
            raise ValueError("load: the checkpoint has no head; num_labels makes a new one")
        return own[-1] if stored else own[0]
    if stored is None and known[0] == GENERATION:
        return GENERATION
    return None if stored == MASKED and not head else stored
