"""`pullback generate`: a language model's answer, streamed to stdout."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import pullback as pb

NEW_TOKENS = 512  # by default, if the model has room for them


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "generate",
        help="let a language model answer",
        description="Let a language model answer. The text goes to stdout, and all else to stderr. "
        "Without options for sampling, the model's generation_config.json decides.",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a GGUF file, or a name on the Hugging Face hub")
    add("prompt", metavar="PROMPT", help="the question or the text to continue; - reads stdin")
    add("-n", "--max-new-tokens", type=int, metavar="N", help=f"{NEW_TOKENS} by default")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest that make up this share")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, repeats are less likely")
    add("--seed", type=int, help="repeat the same draws")
    add("--system", metavar="TEXT", help="a system message for a chat model")
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="of the weights in memory")
    add("--quantize", choices=("int8",), help="keep 8-bit weights")
    add("--device", help="`pullback info` lists them")


def _run(arguments: argparse.Namespace) -> None:
    from pullback.models import _chat, _families, _loading

    text = sys.stdin.buffer.read().decode() if arguments.prompt == "-" else arguments.prompt
    text.encode()  # bytes of another encoding fail here, before any download
    source = _loading.find_source(arguments.model)
    if (family := _loading.read_config(source).get("model_type", "timm")) not in _families.FAMILIES:
        raise ValueError(f"{arguments.model} is a {family} model, which does not continue text")
    tokenizer, chat = source.tokenizer, _chat.Chat(source)
    chats = chat.template is not None and not arguments.raw
    if arguments.system is not None and not chats:
        raise ValueError("--system needs a chat template, and none is in use")
    prompt = chat.prompt(text, arguments.system) if chats else text
    if not (tokens := tokenizer.encode(prompt, add_special_tokens=not chats).ids):
        raise ValueError("the prompt is empty")
    if arguments.seed is not None:
        pb.random.seed(arguments.seed)
    model = pb.models.load(
        arguments.model, dtype=arguments.dtype, device=arguments.device, quantize=arguments.quantize
    )
    # Some checkpoints leave the end of a turn to their tokenizer.
    stored = model.generation_config.get("eos_token_id")
    own = tokenizer.token_to_id(chat.special_tokens.get("eos_token", ""))
    ends = [x for x in (*(stored if isinstance(stored, list) else [stored]), own) if x is not None]
    if (most := arguments.max_new_tokens) is None:
        most = NEW_TOKENS if model.max_length is None else model.max_length - len(tokens)
        most = max(1, min(most, NEW_TOKENS))
    keys = "temperature", "top_k", "top_p", "repetition_penalty"
    settings = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    stream = model.stream(tokens, most, eos_token_id=ends, **settings)
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for (token,) in stream:
            times.append(time.perf_counter())
            if token not in ends:
                yield token

    try:
        print("" if chats else text, end="", flush=True)
        for piece in _pieces(tokenizer, [] if chats else tokens, timed()):
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    print(_speed(len(tokens), times, most), file=sys.stderr)


def _pieces(tokenizer: Any, before: list[int], tokens: Iterator[int]) -> Iterator[str]:
    """A character that takes several tokens waits for the last of them."""
    from tokenizers.decoders import DecodeStream

    decoder = DecodeStream(ids=before, skip_special_tokens=True)
    return (decoder.step(tokenizer, token) or "" for token in tokens)


def _speed(read: int, times: list[float], most: int) -> str:
    """The first two tokens wait for the compiler, so the rate leaves them out if it can."""
    written = len(times) - 1
    first = 2 if written > 2 else 0
    rate = (written - first) / (times[-1] - times[first]) if written else 0.0
    limit = " (the limit; -n raises it)" * (written == most)
    return f"read {read} tokens and wrote {written}{limit}, at {rate:.1f} tokens a second"
