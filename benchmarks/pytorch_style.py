"""Whole training steps as a PyTorch user writes them, beside eager PyTorch.

Each model's source serves both libraries. Pullback runs it plainly, and with `pb.jit` added.
Aims, as a geometric mean and a least ratio: plainly 1.1 and 0.6, and under `jit` 1.8 and 1.1.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

WARM_UP, SECONDS, COMPARED = 12, 1.0, 4  # steps; of timing; steps whose losses must agree
MODELS: dict[str, Callable[..., Any]] = {}
rng = np.random.default_rng(0)


class Library:
    """The few names that differ."""

    def __init__(self, name: str, scale: float, dropout: bool) -> None:
        self.is_torch, self.dropout = name == "torch", 0.1 * dropout
        self.n: Callable[[int], int] = lambda size: max(round(size * scale), 1)
        self.xp = xp = importlib.import_module("torch" if self.is_torch else "pullback")
        self.nn, self.optim, self.tensor = xp.nn, xp.optim, xp.asarray
        self.f = xp.nn.functional if self.is_torch else xp.nn

    def start(self, model: Any) -> Any:
        """With the same weights in both libraries."""
        weights = dict(model.state_dict())
        for key, x in sorted(weights.items()):
            if x.ndim > 1 or "bias" in key:
                bound = np.prod(x.shape[1:]) ** -0.5 if x.ndim > 1 else 0.1
                weights[key] = self.tensor(rng.uniform(-bound, bound, x.shape).astype("float32"))
        model.load_state_dict(weights)
        return model.requires_grad_()

    def add_rows(self, x: Any, index: Any, rows: Any) -> Any:
        return x.index_add(0, index, rows) if self.is_torch else x.at[index].add(rows)

    def slope(self, f: Any, x: Any) -> Any:
        if self.is_torch:
            return self.xp.autograd.grad(f(x.requires_grad_()), x, create_graph=True)[0]
        return self.xp.grad(f)(x)

    def trainer(self, model: Any, optimizer: Any, criterion: Any) -> Any:
        def step(*batch: Any) -> Any:
            optimizer.zero_grad()
            loss = criterion(model(*batch[:-1]), batch[-1])
            loss.backward()
            optimizer.step()
            return loss

        return step


def model(build: Callable[..., Any]) -> None:
    MODELS[build.__name__] = build


def normal(*shape: int) -> Any:
    return rng.standard_normal(shape).astype("float32")


def block(nn: Any, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> Any:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


@model
def mlp(lib: Library) -> Any:
    nn, batch = lib.nn, lib.n(64)
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    net = lib.start(nn.Sequential(*layers))
    step = lib.trainer(net, lib.optim.Adam(net.parameters()), nn.CrossEntropyLoss())
    return step, lambda: (normal(batch, 64), rng.integers(10, size=batch))


@model
def gpt(lib: Library) -> Any:
    nn, f, (batch, length, width, heads) = lib.nn, lib.f, (lib.n(8), 128, 128, 4)

    class Layer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
            self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.mlp, self.drop = nn.Sequential(*wide), nn.Dropout(lib.dropout)

        def forward(self, x: Any) -> Any:
            parts = self.mix(self.first(x)).reshape(batch, length, 3, heads, -1)
            q, k, v = (parts[:, :, at].swapaxes(1, 2) for at in range(3))
            y = f.scaled_dot_product_attention(q, k, v, dropout_p=lib.dropout, is_causal=True)
            x = x + self.drop(self.out(y.swapaxes(1, 2).reshape(x.shape)))
            return x + self.drop(self.mlp(self.second(x)))

    class Gpt(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.places = nn.Embedding(512, width), nn.Embedding(length, width)
            self.layers = nn.Sequential(*(Layer() for _ in range(4)), nn.LayerNorm(width))
            self.head = nn.Linear(width, 512)

        def forward(self, tokens: Any) -> Any:
            x = self.words(tokens) + self.places(lib.xp.arange(length))
            return self.head(self.layers(x)).reshape(-1, 512)

    net = lib.start(Gpt())
    step = lib.trainer(net, lib.optim.AdamW(net.parameters(), 3e-4), f.cross_entropy)
    return step, lambda: (
        rng.integers(512, size=(batch, length)),
        rng.integers(512, size=batch * length),
    )


def _classify_images(lib: Library, layers: list[Any], features: int) -> Any:
    nn, batch = lib.nn, lib.n(32)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 10)
    net = lib.start(nn.Sequential(*layers, *head))
    optimizer = lib.optim.SGD(net.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    step = lib.trainer(net, optimizer, lib.f.cross_entropy)
    return step, lambda: (normal(batch, 3, 32, 32), rng.integers(10, size=batch))


@model
def resnet(lib: Library) -> Any:
    nn = lib.nn

    class Residual(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            self.first, self.second = (
                block(nn, inputs, outputs, 3, stride),
                block(nn, outputs, outputs, 3),
            )
            self.skip = block(nn, inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return lib.f.relu(self.second(lib.f.relu(self.first(x))) + self.skip(x))

    stages = map(Residual, (16, 16, 16, 32, 32, 64), (16, 16, 32, 32, 64, 64))
    return _classify_images(lib, [block(nn, 3, 16, 3), nn.ReLU(), *stages], 64)


@model
def mobilenet(lib: Library) -> Any:
    nn = lib.nn

    class Inverted(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            wide, self.keeps = 4 * inputs, inputs == outputs
            depthwise = block(nn, wide, wide, 3, 2 - self.keeps, wide)
            inner = block(nn, inputs, wide, 1), nn.ReLU6(), depthwise, nn.ReLU6()
            self.layers = nn.Sequential(*inner, block(nn, wide, outputs, 1))

        def forward(self, x: Any) -> Any:
            return x + self.layers(x) if self.keeps else self.layers(x)

    stages = map(Inverted, (16, 24, 24, 48, 48), (24, 24, 48, 48, 96))
    return _classify_images(lib, [block(nn, 3, 16, 3), nn.ReLU6(), *stages], 96)


@model
def unet(lib: Library) -> Any:
    nn, batch = lib.nn, lib.n(4)

    def double(inputs: int, outputs: int) -> Any:
        first, second = (
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        return nn.Sequential(first, nn.GroupNorm(4, outputs), nn.SiLU(), second, nn.SiLU())

    class Level(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            self.down, self.merge = double(inputs, width), double(2 * width, width)
            self.inner = Level(width, 2 * width) if width < 32 else double(width, 2 * width)
            self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)

        def forward(self, x: Any) -> Any:
            x = self.down(x)
            return self.merge(
                lib.xp.concat([x, self.up(self.inner(lib.f.max_pool2d(x, 2)))], axis=1)
            )

    net = lib.start(nn.Sequential(Level(3, 16), nn.Conv2d(16, 1, 1)))
    step = lib.trainer(net, lib.optim.Adam(net.parameters()), nn.BCEWithLogitsLoss())
    return step, lambda: (normal(batch, 3, 64, 64), np.float32(normal(batch, 1, 64, 64) > 0))


@model
def gan(lib: Library) -> Any:
    """Wasserstein's, with a gradient penalty."""
    nn, batch = lib.nn, lib.n(64)

    def network(inputs: int, outputs: int) -> Any:
        hidden = nn.Linear(inputs, 256), nn.LeakyReLU(0.2), nn.Linear(256, 256), nn.LeakyReLU(0.2)
        return lib.start(nn.Sequential(*hidden, nn.Linear(256, outputs)))

    generator, critic = network(32, 784), network(784, 1)
    of_generator, of_critic = (lib.optim.Adam(x.parameters(), 1e-4) for x in (generator, critic))

    def step(real: Any, noise: Any, share: Any) -> Any:
        of_critic.zero_grad()
        fake = generator(noise).detach()
        slope = lib.slope(lambda x: critic(x).sum(), share * real + (1 - share) * fake)
        penalty = ((((slope**2).sum(1) + 1e-12) ** 0.5 - 1) ** 2).mean()
        loss = critic(fake).mean() - critic(real).mean() + 10 * penalty
        loss.backward()
        of_critic.step()
        of_generator.zero_grad()
        (-critic(generator(noise)).mean()).backward()
        of_generator.step()
        return loss

    return step, lambda: (normal(batch, 784), normal(batch, 32), rng.random((batch, 1), "float32"))


@model
def graph(lib: Library) -> Any:
    """Every batch has other numbers of nodes and edges."""
    nn, width = lib.nn, 64

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.last = nn.Linear(16, width), nn.Linear(width, 5)
            self.messages = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))
            self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

        def forward(self, x: Any, sources: Any, targets: Any) -> Any:
            x = self.first(x)
            for message, update in zip(self.messages, self.updates, strict=True):
                sent = lib.f.relu(message(lib.xp.concat([x[sources], x[targets]], axis=1)))
                x = x + lib.f.relu(update(lib.add_rows(lib.xp.zeros_like(x), targets, sent)))
            return self.last(x)

    def batch() -> Any:
        nodes, edges = rng.integers(lib.n(300), lib.n(600)), rng.integers(lib.n(1000), lib.n(2500))
        return normal(nodes, 16), *rng.integers(nodes, size=(2, edges)), rng.integers(5, size=nodes)

    net = lib.start(Network())
    return lib.trainer(net, lib.optim.Adam(net.parameters()), lib.f.cross_entropy), batch


@model
def experts(lib: Library) -> Any:
    """Each token goes to two of eight, so their loads change at every step."""
    nn, xp, tokens, width = lib.nn, lib.xp, lib.n(512), 128

    class Mixture(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gate, self.head = nn.Linear(width, 8), nn.Linear(width, 10)
            layers = ((nn.Linear(width, 256), nn.GELU(), nn.Linear(256, width)) for _ in range(8))
            self.experts = nn.ModuleList(nn.Sequential(*own) for own in layers)

        def forward(self, x: Any) -> Any:
            scores, chosen = xp.topk(self.gate(x), 2)
            weights, y = lib.f.softmax(scores, -1), xp.zeros_like(x)
            for number, expert in enumerate(self.experts):
                rows, ranks = xp.where(chosen == number)
                y = lib.add_rows(y, rows, weights[rows, ranks][:, None] * expert(x[rows]))
            return self.head(x + y)

    net = lib.start(Mixture())
    step = lib.trainer(net, lib.optim.Adam(net.parameters()), lib.f.cross_entropy)
    return step, lambda: (normal(tokens, width), rng.integers(10, size=tokens))


@model
def lstm(lib: Library) -> Any:
    nn, batch = lib.nn, lib.n(32)

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.head = nn.Embedding(1000, 64), nn.Linear(128, 20)
            self.lstm = nn.LSTM(64, 128, 2, batch_first=True)

        def forward(self, tokens: Any) -> Any:
            return self.head(self.lstm(self.words(tokens))[0]).reshape(-1, 20)

    net = lib.start(Tagger())
    optimizer = lib.optim.Adam(net.parameters())
    clip = nn.utils.clip_grad_norm_ if lib.is_torch else lib.optim.clip_grad_norm_

    def step(tokens: Any, tags: Any) -> Any:
        optimizer.zero_grad()
        loss = lib.f.cross_entropy(net(tokens), tags)
        loss.backward()
        clip(net.parameters(), 1.0)
        optimizer.step()
        return loss

    return step, lambda: (rng.integers(1000, size=(batch, 40)), rng.integers(20, size=batch * 40))


@model
def embedding(lib: Library) -> Any:
    """Beside PyTorch's sparse gradients. It counts in no mean."""
    nn, rows = lib.nn, lib.n(1024)
    net = lib.start(nn.Embedding(1_000_000, 32, **({"sparse": True} if lib.is_torch else {})))
    step = lib.trainer(net, lib.optim.SGD(net.parameters(), 0.1), lib.f.mse_loss)
    return step, lambda: (rng.integers(1_000_000, size=rows), normal(rows, 32))


def prepare(name: str, mode: str, scale: float, dropout: bool) -> Callable[[], tuple[float, float]]:
    """A function that takes one step, and gives its loss and its time."""
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    step, make_batch = MODELS[name](lib := Library(mode, scale, dropout))
    step = lib.xp.jit(step) if mode == "jit" else step

    def run() -> tuple[float, float]:
        batch, start = list(map(lib.tensor, make_batch())), time.perf_counter()
        return step(*batch).item(), time.perf_counter() - start

    return run


def measure(name: str, mode: str, scale: float) -> tuple[list[float], float]:
    """The first losses, without dropout, and the mean time of a step, so that spikes count."""
    run = prepare(name, mode, scale, dropout=False)
    losses = [run()[0] for _ in range(COMPARED)]
    run = prepare(name, mode, scale, dropout=True) if name == "gpt" else run
    times = [run()[1] for _ in range(WARM_UP)][:0]
    while sum(times) < SECONDS or len(times) < 10:
        times.append(run()[1])
    return losses, statistics.mean(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the batches by this")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each library gets")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps({x: measure(x, options.child, options.scale) for x in options.names}))
        return
    best: dict[str, dict[str, Any]] = {name: {} for name in options.names}
    for mode in ("torch", "plain", "jit") * options.rounds:
        output = subprocess.check_output([sys.executable, *sys.argv, "--child", mode])
        for name, found in json.loads(output).items():
            best[name][mode] = min(found, best[name].get(mode, found), key=lambda pair: pair[1])
    ratios: dict[str, list[float]] = {"plain": [], "jit": []}
    for name, found in best.items():
        (wanted, theirs), cells = found["torch"], []
        for mode, own in ratios.items():
            losses, ours = found[mode]
            own += [theirs / ours] * (name != "embedding")
            verdict = "" if np.allclose(losses, wanted, 2e-3) else f" DISAGREES: {losses}, {wanted}"
            cells.append(f"{mode} {ours * 1e3:.3g} ms, {theirs / ours:.2f}x{verdict}")
        print(f"{name:10} PyTorch {theirs * 1e3:.3g} ms | {' | '.join(cells)}")
    for mode, own in ((mode, own) for mode, own in ratios.items() if own):
        print(
            f"{mode}: geometric mean {statistics.geometric_mean(own):.2f}x, least {min(own):.2f}x"
        )


if __name__ == "__main__":
    main()
