"""The tokenizer in a GGUF file: byte-level BPE, or SentencePiece's."""

from typing import Any

from pullback._files.limits import MAX_QUOTED
from pullback.models._config import Config

UNKNOWN, CONTROL, USER = 2, 3, 4  # kinds of token
SPACE = "\u2581"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How a text is cut before merging: by a pattern, and whether by GPT-2's own after that.
SPLITS = {
    "gpt-2": (None, True),
    "smollm": (r"\p{N}", True),
    **dict.fromkeys(("llama-bpe", "llama3"), (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), False)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_WORDS.replace("DIGITS", r"\p{N}"), False)),
}


def _build_byte_level(t: Any, c: Config, vocabulary: dict[str, int]) -> Any:
    pattern, is_gpt2 = c.choose("pre", SPLITS, name := c["pre"])
    merges = [tuple(pair.split(" ")) for pair in c.each("merges", Config.text)]
    tokenizer = t.Tokenizer(t.models.BPE(vocabulary, merges, ignore_merges="llama" in name))
    if "qwen" in name:
        tokenizer.normalizer = t.normalizers.NFC()
    cuts = [t.pre_tokenizers.Split(t.Regex(pattern), "isolated")] if pattern else []
    to_bytes = t.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=is_gpt2)
    tokenizer.pre_tokenizer = t.pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = t.decoders.ByteLevel()
    return tokenizer


def _build_sentencepiece(t: Any, c: Config, vocabulary: dict[str, int]) -> Any:
    """It joins the neighbours whose joint token scores highest."""
    scores, has_space = c["scores"], c.flag("add_space_prefix", True)
    merges = [
        (word[:at], word[at:])
        for word in sorted(vocabulary, key=lambda word: -scores[vocabulary[word]])
        for at in range(1, len(word))
        if word[:at] in vocabulary and word[at:] in vocabulary
    ]
    unknown = c["tokens"][c.size("unknown_token_id", 0, least=0)]
    model = t.models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, d = t.Tokenizer(model), t.decoders
    steps = [t.normalizers.Prepend(SPACE)] * has_space + [t.normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = t.normalizers.Sequence(steps)
    steps = [d.Replace(SPACE, " "), d.ByteFallback(), d.Fuse()] + [d.Strip(" ", 1)] * has_space
    tokenizer.decoder = d.Sequence(steps)
    return tokenizer


def _build(t: Any, c: Config) -> Any:
    build = c.choose(
        "model", {"gpt2": _build_byte_level, "llama": _build_sentencepiece}, c["model"]
    )
    words = c.each("tokens", Config.text)
    tokenizer = build(t, c, {word: at for at, word in enumerate(words)})
    kinds = list(zip(words, c.get("token_type", ()), strict=False))
    tokenizer.add_special_tokens([word for word, kind in kinds if kind in (UNKNOWN, CONTROL)])
    tokenizer.add_tokens([t.AddedToken(x, normalized=False) for x, kind in kinds if kind == USER])
    usual = {"bos": c["model"] == "llama" or "llama" in c["pre"], "eos": False}
    ends = [x for x, adds in usual.items() if c.flag(f"add_{x}_token", adds)]
    ids = {x: c.size(f"{x}_token_id", least=0) for x in ends}
    tokenizer.post_processor = t.processors.TemplateProcessing(
        single=["bos"] * ("bos" in ids) + ["$A"] + ["eos"] * ("eos" in ids),
        special_tokens=[{"id": x, "ids": [at], "tokens": [words[at]]} for x, at in ids.items()],
    )
    return tokenizer


def build_tokenizer(tokenizers: Any, c: Config) -> Any:
    try:
        return _build(tokenizers, c)
    except Exception as error:  # the package raises nothing more specific
        raise ValueError(f"cannot read the GGUF tokenizer: {str(error)[:MAX_QUOTED]}") from None
