"""A transformer's training step under `autocast`, beside the same step in float32."""

import argparse
import statistics
import time
from typing import Any

import numpy as np

import pullback as pb
from pullback import nn, optim

WORDS = 1024


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        settings = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = [
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, **settings)
            for _ in range(layers)
        ]

    def forward(self, tokens: Any) -> Any:
        x = self.words(tokens)
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(x)


def make_step(width: int, layers: int, enabled: bool) -> Any:
    pb.random.seed(0)
    model = Transformer(width, layers).requires_grad_()
    optimizer = optim.AdamW(model.parameters(), 1e-3)

    @pb.jit
    def step(tokens: Any) -> Any:
        optimizer.zero_grad()
        with pb.autocast(enabled=enabled):
            logits = model(tokens[:, :-1])
            loss = nn.cross_entropy(logits.reshape(-1, WORDS), tokens[:, 1:].reshape(-1))
        loss.backward()
        optimizer.step()
        return loss

    return step


def make_batch(rng: Any, batch: int, length: int) -> Any:
    """Each word is one of four that may follow the last, so the least loss is log 4."""
    tokens = rng.integers(WORDS, size=(batch, length + 1))
    for at in range(length):
        tokens[:, at + 1] = (5 * tokens[:, at] + tokens[:, at + 1] % 4) % WORDS
    return pb.asarray(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "width": 256,
        "layers": 4,
        "batch": 8,
        "length": 128,
        "steps": 100,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    steps = [make_step(options.width, options.layers, enabled) for enabled in (False, True)]
    times, losses = [list[float](), list[float]()], [list[float](), list[float]()]
    for _ in range(options.steps):
        tokens = make_batch(rng, options.batch, options.length)
        for step, own_times, own_losses in zip(steps, times, losses, strict=True):
            start = time.perf_counter()
            own_losses.append(step(tokens).item())
            own_times.append(time.perf_counter() - start)
    plain, mixed = map(statistics.median, times)
    print(f"float32 {plain * 1e3:.1f} ms, autocast {mixed * 1e3:.1f} ms: {plain / mixed:.2f}x")
    print("the last ten losses:", *(f"{statistics.mean(own[-10:]):.4f}" for own in losses))


if __name__ == "__main__":
    main()
