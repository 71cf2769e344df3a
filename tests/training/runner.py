"""A training run, as a program: FOLDER KIND EPOCHS. It leaves its weights in the folder."""

import sys
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import nn, optim


def padded(samples):
    longest = max(len(x) for x, _ in samples)
    rows = [np.pad(x, [(0, longest - len(x)), (0, 0)]) for x, _ in samples]
    return pb.asarray(np.stack(rows)), pb.asarray([y for _, y in samples])


def loss(model, x, y):
    logits = pb.mean(model(x), axis=1)
    return nn.cross_entropy(logits, y), {"accuracy": pb.argmax(logits, axis=1) == y}


def setup(kind):
    """Sequences of many lengths and a model with every kind of state, or "plain" ones."""
    rng, plain = np.random.default_rng(0), kind == "plain"
    lengths = np.full(41, 3) if plain else rng.integers(2, 40, 41)
    samples = [(rng.normal(size=(n, 4)).astype(np.float32), at % 3) for at, n in enumerate(lengths)]
    pb.random.seed(pb.distributed.rank())  # fit must give all ranks the weights of the first
    middle = [] if plain else [nn.Dropout(0.2), nn.LayerNorm(20)]
    model = nn.Sequential(nn.Linear(4, 20), nn.Tanh(), *middle, nn.Linear(20, 3))
    optimizer = optim.AdamW(model, lr=optim.cosine_lr(0.02, 400))
    data = pb.data.DataLoader(samples, 5, shuffle=True, collate_fn=padded, prefetch=2)
    validation = pb.data.DataLoader(samples[:7], 4, collate_fn=padded)
    return model, optimizer if plain else optim.Accumulate(optimizer, 2), data, validation


def train(folder, kind, epochs, **settings):
    model, optimizer, data, validation = setup(kind)
    files = {"checkpoint": folder / "run.safetensors", "log": folder / "log.csv", "save_every": 1}
    history = pb.train.fit(
        model,
        optimizer,
        loss,
        data,
        epochs=epochs,
        validation=validation,
        clip=1,
        **files | settings,
    )
    return model, history


if __name__ == "__main__":
    model, _ = train(folder := Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    pb.save(folder / f"rank{pb.distributed.rank()}.safetensors", model)
