"""The `pullback` command."""

import argparse
import inspect
import io
import os
import platform
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from keyword import iskeyword
from pathlib import Path
from typing import Any

import pullback as pb
from pullback._runtime.execute import gpu, present
from pullback._support.devices import CPU
from pullback._support.options import options

NEW_TOKENS = 512  # by default, if the model has room for them
EXPECTED = ImportError, IndexError, MemoryError, OSError, RuntimeError, TypeError, ValueError


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break with the next flag that starts like it.
    exact = partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = exact(prog="pullback", description=pb.__doc__)
    parser.add_argument("--version", action="version", version=f"pullback {pb.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=exact)  # type: ignore[call-overload]
    info = commands.add_parser("info", help="show the version, CPU, devices and cache")
    info.set_defaults(run=_info)
    generate = commands.add_parser(
        "generate",
        help="let a language model answer",
        description="Let a language model answer. The text goes to stdout, and all else to stderr. "
        "Without options for sampling, the model's generation_config.json decides.",
    )
    generate.set_defaults(run=_generate)
    add = generate.add_argument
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
    export = commands.add_parser(
        "export",
        help="write a model as a C library, as WebAssembly or as ONNX",
        description="Write a model as a program that runs without Python. Its named sizes stay "
        "variable.",
    )
    export.set_defaults(run=_export)
    add = export.add_argument
    add("model", metavar="MODEL", help="an ONNX file, a folder, or a name on the Hugging Face hub")
    add("output", metavar="OUTPUT", help="a path that ends in .a, .wasm or .onnx")
    add("--size", action="append", default=[], metavar="NAME=N", help="fix a named size")
    add("--target", help="native, or another CPU and system, such as aarch64-linux")
    add("--threads", type=int, default=1, metavar="N", help="the most that a library can use")
    add("--external-weights", action="store_true", default=None, help="in a file beside it")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="of a pretrained model")
    add("--quantize", choices=("int8",), help="give a pretrained model 8-bit weights")
    return parser


def _info(arguments: argparse.Namespace) -> None:
    from pullback._runtime.cpu.host import host

    vectors = f"{8 * host().machine.vector_bytes}-bit vectors"
    rows = {
        "version": f"pullback {pb.__version__}",
        "python": f"{platform.python_version()} on {platform.system()}",
        "processor": f"{platform.machine()} {host().cpu}, {vectors}, {options.threads} threads",
        "devices": ", ".join(x if x is CPU else f"{x} ({gpu(x).description})" for x in present()),
        "cache": f"{options.cache_dir}: {_describe_cache()}",
    }
    for name, value in rows.items():
        print(f"{name:10} {value}")


def _describe_cache() -> str:
    from pullback._support.disk_cache import MAX_CACHE_BYTES, files, secure

    with suppress(OSError):  # it may not be there yet
        if not secure(Path(options.cache_dir)):
            return "not used, since others can write to it; set PULLBACK_CACHE_DIR to a private one"
    sizes = [status.st_size for _, status in files(options.cache_dir)]
    return f"{len(sizes):,} files, {sum(sizes) / 2**20:.1f} of {MAX_CACHE_BYTES >> 20} MB"


def _load_for_export(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any], list[str]]:
    """The model, the spec of each input, and the names of its outputs."""
    if not arguments.model.lower().endswith(".onnx"):
        model = pb.models.load(arguments.model, dtype=arguments.dtype, quantize=arguments.quantize)
        if getattr(getattr(model, "head", None), "is_pair", False):
            return model, model._input_specs(), ["start_logits", "end_logits"]
        return (lambda *xs: [model(*xs)]), model._input_specs(), ["result"]
    if arguments.dtype or arguments.quantize:
        raise ValueError("--dtype and --quantize are for pretrained models, not for ONNX files")
    graph = pb.onnx.load(arguments.model)
    if unknown := [name for name, spec in graph.input_specs.items() if spec is None]:
        raise ValueError(f"the input {unknown[0]!r} is no tensor of a known rank")
    names = list(graph.input_specs)
    call = lambda *xs: graph(**dict(zip(names, xs, strict=True)))  # noqa: E731
    return call, graph.input_specs, graph.output_names


def _export(arguments: argparse.Namespace) -> None:
    from pullback._export.names import Identifiers

    model, specs, outputs = _load_for_export(arguments)
    known, fixed = [n for x in specs.values() for n in x.shape if isinstance(n, str)], {}
    for text in arguments.size:
        name, _, size = text.partition("=")
        if name not in known or not size.isdecimal():
            listed = ", ".join(dict.fromkeys(known)) or "none"
            raise ValueError(f"--size {text}: expected NAME=N, where the names are: {listed}")
        fixed[name] = int(size)

    def run(*inputs: Any) -> Any:
        return OrderedDict(zip(outputs, model(*inputs), strict=True))

    names = map(Identifiers().make, specs)
    parameters = [
        inspect.Parameter(x + "_" * iskeyword(x), inspect.Parameter.POSITIONAL_ONLY) for x in names
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    given = (pb.Spec([fixed.get(n, n) for n in x.shape], x.dtype) for x in specs.values())
    settings = {key: getattr(arguments, key) for key in ("target", "threads", "external_weights")}
    pb.export(arguments.output, run, *given, **settings)


def _generate(arguments: argparse.Namespace) -> None:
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


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console may lack some characters
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except EXPECTED as error:
        print(f"pullback: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
