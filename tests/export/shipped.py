"""Programs as users ship them. Each gives a function, its specs, and some arguments."""

import numpy as np

import pullback as pb
from pullback import nn, optim


def draw(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def build_mlp(nn):
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def build_cnn(nn, width=16):
    layers = [nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(98 * width, 10))


LAYERS = {"mlp": build_mlp, "cnn": build_cnn}  # from our `nn`, or from PyTorch's


def mlp():
    return build_mlp(nn), [pb.Spec(("batch", 784))], [[draw(n, 784)] for n in (1, 7, 130)]


def cnn(width=16):
    model = build_cnn(nn, width)
    model(pb.asarray(draw(8, 1, 28, 28)))  # so that the running statistics are not trivial
    return model.eval(), [pb.Spec(("batch", 1, 28, 28))], [[draw(n, 1, 28, 28)] for n in (1, 5)]


def transformer(width=32, depth=2):
    embedding, head = nn.Embedding(50, width), nn.Linear(width, 50)
    positions = pb.asarray(draw(200, width))
    options = {"activation": "gelu", "batch_first": True}
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, **options).eval() for _ in range(depth)
    ]

    def predict(tokens):
        x = embedding(tokens) + positions[: tokens.shape[1]]
        for layer in layers:
            x = layer(x, is_causal=True)
        return head(x)

    calls = [
        [np.arange(b * n).reshape(b, n) * 7 % 50] for b, n in ((1, 1), (2, 5), (3, 37), (1, 200))
    ]
    return predict, [pb.Spec(("batch", "length"), pb.int64)], calls


def relax(u, rate, steps):
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            u[i] += rate * (u[i - 1] - 2 * u[i] + u[i + 1]) - 0.01 * np.sin(u[i])
        if np.abs(u[1:-1]).max() < 0.5:
            break
    return np.sum(u * u)


def simulation():
    def loss(u, rate, steps):
        return pb.script(relax)(pb.copy(u), rate, steps)

    specs = [pb.Spec(("n",), pb.float64), pb.Spec((), pb.float64), pb.Spec((), pb.int64)]
    calls = [
        [draw(n, dtype=float), np.array(0.3), np.array(k)] for n, k in ((9, 40), (100, 3), (4, 0))
    ]
    return pb.value_and_grad(loss, (0, 1)), specs, calls


def training():
    model = nn.Sequential(
        nn.Linear(20, 48), nn.BatchNorm1d(48), nn.GELU(), nn.Dropout(0.2), nn.Linear(48, 3)
    )
    optimizer = optim.AdamW(model.requires_grad_(), lr=0.01)

    def step(x, labels):
        optimizer.zero_grad()
        (loss := nn.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        return loss

    calls = [[draw(n, 20), np.arange(n) % 3] for n in (16, 16, 16, 70, 3, 16)]
    return step, [pb.Spec(("batch", 20)), pb.Spec(("batch",), pb.int64)], calls


PROGRAMS = {f.__name__: f for f in (mlp, cnn, transformer, simulation, training)}


def make(name, **options):
    pb.random.seed(0)
    return PROGRAMS[name](**options)
