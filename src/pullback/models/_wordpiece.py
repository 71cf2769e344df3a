"""The tokenizer of a checkpoint that has only a vocab.txt, as BERT's first release did."""

from typing import Any

from pullback.models._config import Config

CLASSES = "Bert", "DistilBert", "Electra", "MobileBert", "MPNet"  # others split words in other ways
ROLES = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
MPNET_ROLES = ROLES | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}


def _content(c: Config, key: str, default: str) -> str:
    return c.table(key).text("content") if isinstance(c.get(key), dict) else c.text(key, default)


def build_wordpiece(tokenizers: Any, text: str, c: Config, added: Config) -> Any:
    """`c` has the options of the model and of the tokenizer, and `added` further tokens."""
    kind = c.text("tokenizer_class", c.text("model_type", "bert")).lower().partition("tokenizer")[0]
    if kind not in map(str.lower, CLASSES):
        raise ValueError(f"the vocab.txt of a {kind:.200} tokenizer needs a tokenizer.json")
    c.require(do_basic_tokenize=True, never_split=[])
    roles = MPNET_ROLES if kind == "mpnet" else ROLES
    special = {role: _content(c, f"{role}_token", default) for role, default in roles.items()}
    vocabulary = {word: at for at, word in enumerate(text.removesuffix("\n").split("\n"))}
    if missing := [special[x] for x in ("unk", "cls", "sep") if special[x] not in vocabulary]:
        raise ValueError(f"vocab.txt has no line with the token {missing[0]!r:.200}")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece(vocabulary, unk_token=special["unk"])
    )
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=c.flag("tokenize_chinese_chars", True),
        strip_accents=None if c.get("strip_accents") is None else c.flag("strip_accents"),
        lowercase=c.flag("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    ends = [(special[role], vocabulary[special[role]]) for role in ("sep", "cls")]
    processors = tokenizers.processors
    tokenizer.post_processor = (
        processors.RobertaProcessing(*ends, trim_offsets=False)
        if kind == "mpnet"
        else processors.BertProcessing(*ends)
    )
    tokenizer.add_special_tokens([x for x in special.values() if x in vocabulary])
    for word in sorted(added, key=lambda word: added.size(word, least=0)):
        if tokenizer.token_to_id(word) is None:
            tokenizer.add_tokens([word])
        if tokenizer.token_to_id(word) != added[word]:
            raise ValueError(f"added_tokens.json does not fit vocab.txt at {word!r:.200}")
    return tokenizer
