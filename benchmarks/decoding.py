"""Time a language model's decoding, and its reading of a prompt, beside its peers.

Each variant runs in a process of its own, and the variants take turns. Decoding is greedy. The text
is the start of the Python language reference, which ships with Python. A ratio above 1 is ahead.
For a GGUF file it is against llama.cpp on that file, and otherwise against transformers on PyTorch,
in the better of two types. The GGUF variants need `pip install llama-cpp-python`.

Aims: 1.3x llama.cpp's decoding and 1.8x its prompt, a perplexity within 1% of its own, and in 8
bits, 70% of the memory bandwidth.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

FILES = ("Q8_0", "Q4_0")
VARIANTS = ("torch-float32", "torch-bfloat16", "float32", "bfloat16", "int8", "8-bit", "4-bit")
VARIANTS += tuple(f"{peer}{kind}" for kind in FILES for peer in ("llama-", ""))
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would slow the peers down
SHORT_PROMPT, WINDOW = 16, 512  # tokens: before the timed decoding; in a window of the perplexity


class Pullback:
    def __init__(self, name: str, variant: str) -> None:
        import pullback as pb

        if variant in FILES:
            self.model = pb.models.load(name)
        elif variant.endswith("-bit"):  # in blocks
            self.model = pb.nn.quantize(pb.models.load(name), int(variant[0]))
        else:
            self.model = pb.models.load(
                name, **{"quantize" if variant == "int8" else "dtype": variant}
            )
        self.bytes = sum(x.nbytes for x in (*self.model.parameters(), *self.model.buffers()))

    def generate(self, prompt: np.ndarray, count: int) -> list[int]:
        written = self.model.generate(prompt, count, min_new_tokens=count, do_sample=False)
        return written.tolist()[0][-count:]

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        return np.asarray(self.model(tokens))


class Torch:
    def __init__(self, name: str, variant: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        dtype = getattr(torch, variant.removeprefix("torch-"))
        self.torch, self.model = torch, AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.bytes = sum(x.nbytes for x in self.model.parameters())

    def generate(self, prompt: np.ndarray, count: int) -> list[int]:
        with self.torch.inference_mode():
            written = self.model.generate(
                self.torch.tensor(prompt),
                max_new_tokens=count,
                min_new_tokens=count,
                do_sample=False,
            )
        return written.tolist()[0][-count:]

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        with self.torch.inference_mode():
            return self.model(self.torch.tensor(tokens)).logits.float().numpy()


def load(variant: str, options: argparse.Namespace) -> Any:
    path = Path(options.files, f"{variant.removeprefix('llama-')}.gguf")
    if variant.startswith("llama-"):
        from llama_cpp_peer import LlamaCpp

        return LlamaCpp(path, options.perplexity)
    kind = Torch if variant.startswith("torch") else Pullback
    return kind(path if variant in FILES else options.model, variant)


def seconds(f: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        f()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def perplexity(library: Any, text: np.ndarray, windows: int) -> float:
    losses = []
    for window in text[0, : windows * WINDOW].reshape(windows, WINDOW):
        logits = library.logits(window[None])[0, :-1]
        logits = logits - logits.max(axis=1, keepdims=True)
        losses += [np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(WINDOW - 1), window[1:]]]
    return math.exp(np.mean(losses))


def measure(variant: str, options: argparse.Namespace) -> dict[str, Any]:
    from tokenizers import Tokenizer

    prose = "\n".join(topics[key] for key in ("objects", "execmodel", "exceptions", "types"))
    text = np.array([Tokenizer.from_pretrained(options.model).encode(prose).ids])
    library = load(variant, options)
    if options.perplexity:
        return {"perplexity": perplexity(library, text, options.windows)}
    short, long, count = text[:, :SHORT_PROMPT], text[:, : options.prompt], options.tokens
    first = seconds(lambda: library.generate(short, 2), 1)
    after_long = library.generate(long, 1)
    whole = seconds(lambda: library.generate(short, count + 1), options.repeats)
    return {
        "first": first,
        "step": (whole - seconds(lambda: library.generate(short, 1), options.repeats)) / count,
        "prompt": seconds(lambda: library.generate(long, 1), options.repeats),
        "bytes": library.bytes,
        "tokens": after_long + library.generate(short, 8),
    }


def bandwidth() -> dict[str, float]:
    """Bytes a second that all cores read from 1 GiB: the best of BLAS's product and a sum."""
    import pullback as pb

    matrix, vector = np.ones((1 << 16, 1 << 12), np.float32), np.ones(1 << 12, np.float32)
    tensor, total = pb.asarray(matrix), pb.jit(lambda x: pb.sum(x, axis=1))
    readers = (lambda: pb.realize(total(tensor)), lambda: matrix @ vector)
    return {"rate": matrix.nbytes / min(seconds(f, 1) for f in readers for _ in range(8))}


def apart(variant: str, options: argparse.Namespace) -> dict[str, Any]:
    env = {k: v for k, v in os.environ.items() if k not in BLAS_OVERRIDES}
    command = [sys.executable, *sys.argv, "--files", options.files, "--child", variant]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{variant} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def report_perplexity(variants: list[str], options: argparse.Namespace) -> None:
    first = None
    for variant in variants:
        value = apart(variant, options)["perplexity"]
        first = first or value
        print(f"{variant:15} perplexity {value:.3f} ({value / first - 1:+.2%})", flush=True)


def report_speed(variants: list[str], options: argparse.Namespace) -> int:
    rate, best = apart("bandwidth", options)["rate"], dict[str, dict[str, Any]]()
    for variant in variants * options.rounds:
        new = apart(variant, options)
        old = best.setdefault(variant, new)
        old |= {key: min(old[key], new[key]) for key in ("step", "prompt")}
    print(f"memory bandwidth {rate / 1e9:.1f} GB/s")
    print(f"{'':15}  tokens/s  of bandwidth  {options.prompt}-token prompt  first call")
    for variant, x in best.items():
        row = f"{variant:15} {1 / x['step']:9.1f} {x['bytes'] / x['step'] / rate:13.0%}"
        row += f" {x['prompt'] * 1e3:14.0f} ms {x['first']:9.1f} s"
        prefix = f"llama-{variant}" if variant in FILES else "torch"
        peers = [found for name, found in best.items() if name.startswith(prefix)]
        if peers and not variant.startswith(("torch", "llama")):
            step, prompt = (min(p[key] for p in peers) / x[key] for key in ("step", "prompt"))
            row += f"  decoding {step:.2f}x, prompt {prompt:.2f}x"
        print(row)
    # PyTorch's bfloat16 rounds its activations and others round weights, so they may differ.
    exact = [name for name in ("torch-float32", "float32", "bfloat16") if name in best]
    if wrong := [name for name in exact if best[name]["tokens"] != best[exact[0]]["tokens"]]:
        print(f"{', '.join(wrong)} wrote other tokens than {exact[0]}")
    return len(wrong)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=f"of {', '.join(VARIANTS)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="how many to decode")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the prompt that is read")
    parser.add_argument("--repeats", type=int, default=3, help="timings whose median counts")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each variant gets")
    parser.add_argument("--perplexity", action="store_true", help="measure that, and not speed")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, for that")
    parser.add_argument("--files", help="a folder that keeps this model's GGUF files between runs")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if variant := options.child:
        print(json.dumps(bandwidth() if variant == "bandwidth" else measure(variant, options)))
        return 0
    if unknown := set(options.variants) - set(VARIANTS):
        parser.error(f"no such variant: {', '.join(sorted(unknown))}")
    variants = options.variants or list(VARIANTS)
    with tempfile.TemporaryDirectory() as scratch:
        options.files = options.files or scratch
        if kinds := [kind for kind in FILES if any(x.endswith(kind) for x in variants)]:
            from llama_cpp_peer import write_files

            write_files(options.model, Path(options.files), kinds)
        if options.perplexity:
            report_perplexity(variants, options)
            return 0
        return report_speed(variants, options)


if __name__ == "__main__":
    sys.exit(main())
