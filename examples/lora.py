"""Fine-tune a pretrained language model on a UTF-8 text file with LoRA, then let it write.

The model's own weights are frozen, and stay in bfloat16 or int8. Each linear layer of its blocks
gets a correction of low rank, and only those are trained (Hu et al., 2021). Without a file, it
learns the Zen of Python. It needs `pip install ".[models]"`.
"""

import argparse
import codecs
import contextlib
import sys
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import nn, optim


def adapt(model: nn.Module, rank: int) -> dict[str, nn.Parameter]:
    """Freeze the model and add the corrections, whose parameters are returned by short names."""
    nn.lora(model.requires_grad_(False).layers, rank)
    return {
        name.replace("parametrizations.weight.0.", "") + ".weight": x
        for name, x in model.named_parameters()
        if x.requires_grad
    }


def loss(model: nn.Module, windows: pb.Tensor) -> pb.Tensor:
    logits = model(windows[:, :-1])
    return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), windows[:, 1:].reshape(-1))


def train(model: nn.Module, tokens: list[int], options: argparse.Namespace) -> None:
    optimizer = optim.AdamW(model, optim.cosine_lr(options.lr, options.steps), weight_decay=0.0)

    @pb.jit
    def step(windows: pb.Tensor) -> pb.Tensor:
        value, grads = pb.value_and_grad(loss)(model, windows)
        optimizer.step(grads)
        return value

    length = min(options.context + 1, len(tokens))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length)
    rng = np.random.default_rng(0)
    for count in range(1, options.steps + 1):
        value = step(rng.choice(windows, options.batch))
        if count in (1, options.steps) or count % 10 == 0:
            print(f"step {count}: loss {value.item():.3f}", flush=True)


def zen() -> str:
    with contextlib.redirect_stdout(None):  # importing it prints it
        import this
    return codecs.decode(this.s, "rot13")


def run(options: argparse.Namespace) -> None:
    text = options.text.expanduser().read_text("utf-8-sig") if options.text else zen()
    tokenizer = pb.models.load_tokenizer(options.model)
    if len(tokens := tokenizer.encode(text).ids) < 2:
        raise ValueError(f"{options.text} is too short to learn from")
    if options.save and not options.save.parent.is_dir():
        raise ValueError(f"there is no folder {options.save.parent} to save in")
    model = pb.models.load(options.model, quantize=options.quantize)
    pb.random.seed(0)
    adapters = adapt(model, options.rank)
    print(f"{sum(x.size for x in adapters.values()):,} parameters are trained")
    if options.load:
        for name, x in pb.load(options.load, like=adapters).items():
            adapters[name][...] = x
    prompt = tokenizer.encode(options.prompt).ids if options.prompt else tokens[:8]

    def written() -> str:
        return tokenizer.decode(model.generate(prompt, options.write, temperature=0).tolist())

    print(f"before: {written()!r}", flush=True)
    if options.steps:
        train(model, tokens, options)
        if options.save:
            pb.save(options.save, adapters)
        print(f"after: {written()!r}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="the file to learn from")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8"], help="for the frozen weights")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40, help="with 0, it only writes")
    parser.add_argument("--lr", type=float, default=3e-3, help="the learning rate at the start")
    parser.add_argument("--batch", type=int, default=2, help="windows of the text in a step")
    parser.add_argument("--context", type=int, default=64, help="tokens in a window")
    parser.add_argument("--prompt", help="what to continue; by default, the start of the text")
    parser.add_argument("--write", type=int, default=40, metavar="N", help="tokens to write")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for the trained corrections")
    parser.add_argument("--load", type=Path, metavar="FILE", help="start from saved corrections")
    options = parser.parse_args(arguments)
    if min(options.rank, options.batch, options.context, options.steps + 1) < 1:
        parser.error("--rank, --batch and --context must be at least 1, and --steps at least 0")
    sys.stdout.reconfigure(errors="replace")
    try:
        run(options)
    except KeyboardInterrupt:
        sys.exit(130)
    except UnicodeDecodeError as error:
        sys.exit(f"error: {options.text} is not UTF-8 ({error.reason} at byte {error.start})")
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
