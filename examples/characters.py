"""Train a small transformer to predict the next character of a UTF-8 text file, then let it write.

With --checkpoint, Ctrl-C saves, and the same command goes on. It also runs under mpiexec.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import nn, optim

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 3, 64, 32
SHORTEST = 40  # characters


class Block(nn.Module):
    def __init__(self) -> None:
        self.norm, self.rotary = nn.RMSNorm(WIDTH), nn.RotaryEmbedding()
        self.inward, self.outward = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: pb.Tensor) -> pb.Tensor:
        heads = self.inward(self.norm(x)).reshape(*x.shape[:2], 3, HEADS, WIDTH // HEADS)
        q, k, v = heads.transpose(2, 0, 3, 1, 4)
        mixed = nn.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, is_causal=True)
        x = x + self.outward(mixed.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.mlp(x)


def transformer(letters: int) -> nn.Module:
    blocks = (Block() for _ in range(LAYERS))
    return nn.Sequential(
        nn.Embedding(letters, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, letters)
    )


def loss(model: nn.Module, window: pb.Tensor) -> tuple[pb.Tensor, dict[str, pb.Tensor]]:
    logits, targets = model(window[:, :-1]), window[:, 1:]
    value = nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))
    return value, {"accuracy": pb.argmax(logits, axis=-1) == targets}


def windows(tokens: np.ndarray) -> np.ndarray:
    """Each starts with the last character of the one before."""
    length = min(CONTEXT, len(tokens) - 1)
    return np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]


def write(model: nn.Module, tokens: list[int], count: int) -> list[int]:
    """The context grows with each character, and one compiled function serves every length."""
    draw = pb.jit(lambda context: pb.random.categorical(model(context[None])[0, -1] / 0.8))
    for _ in range(count):
        tokens.append(draw(pb.asarray(tokens[-CONTEXT:])).item())
    return tokens


def read(path: Path) -> tuple[list[str], np.ndarray]:
    """The alphabet, and the text as places in it."""
    try:
        text = path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 ({error.reason} at byte {error.start}); save it so")
    if len(text) < SHORTEST:
        sys.exit(f"error: {path} has {len(text)} characters, and training needs {SHORTEST}")
    codes, tokens = np.unique(np.fromiter(map(ord, text), np.int32), return_inverse=True)
    return list(map(chr, codes)), tokens


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the file to learn from")
    parser.add_argument("--epochs", type=int, help="by default, enough for 1,000 steps")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="where to save and resume")
    parser.add_argument("--write", type=int, default=400, metavar="N", help="characters to write")
    options = parser.parse_args(arguments)
    if options.epochs is not None and options.epochs < 1:
        parser.error("--epochs must be at least 1")
    letters, tokens = read(options.text)
    cut = len(tokens) * 9 // 10
    data = pb.data.DataLoader(windows(tokens[:cut]), BATCH, shuffle=True)
    validation = pb.data.DataLoader(windows(tokens[cut:]), BATCH)
    epochs = options.epochs or -(-1000 // len(data))

    pb.random.seed(0)
    model, steps = transformer(len(letters)), epochs * len(data)
    rate = optim.warmup_lr(optim.cosine_lr(3e-3, steps), steps // 20)
    settings = {"epochs": epochs, "clip": 1.0, "patience": 5, "checkpoint": options.checkpoint}
    try:
        pb.train.fit(model, optim.AdamW(model, rate), loss, data, validation=validation, **settings)
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, ValueError) as error:  # such as a checkpoint of another text
        sys.exit(f"error: {error}")
    if pb.distributed.rank() == 0:
        sys.stdout.reconfigure(errors="replace")
        print("".join(letters[n] for n in write(model.eval(), tokens[:1].tolist(), options.write)))


if __name__ == "__main__":
    main()
