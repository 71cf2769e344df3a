"""Train an image classifier, and print its accuracy on images that it has not seen.

By default it learns the 8x8 handwritten digits that come with scikit-learn (by E. Alpaydin and
C. Kaynak). With --data it reads MNIST-format files, such as those of MNIST or Fashion-MNIST.
"""

import argparse
import gzip
import io
import math
import sys
import time
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import nn, optim

INSTALL = 'needs {0}: run `pip install {0}`, or `pip install ".[examples]"` in the repository'
STEPS = {"digits": 1500, "files": 4500}  # how long to train, unless --epochs says
MAX_BYTES = 2 << 30  # in one file, unpacked

Split = tuple[np.ndarray, np.ndarray]  # images with pixels from 0 to 1, and their labels


class DataError(Exception):
    """The data cannot be used. The message says why."""


def read_digits() -> tuple[Split, Split]:
    try:
        from sklearn.datasets import load_digits
    except ModuleNotFoundError:
        raise DataError("the default data set " + INSTALL.format("scikit-learn")) from None
    digits = load_digits()
    images, labels = digits.images.astype(np.float32) / 16, digits.target
    held_out = np.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def read_idx(folder: Path, stem: str, axes: int) -> np.ndarray:
    """An IDX file of bytes: 0, 0, 8, the number of axes, each size in 32 bits, then the data."""
    names = [f"{stem}{joint}idx{axes}-ubyte{end}" for joint in "-." for end in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise DataError(f"{folder} has no {names[0]} or {names[1]}")
    try:
        with path.open("rb") as file:
            # Browsers sometimes unpack a file but keep its name.
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            return idx_array(path, gzip.GzipFile(fileobj=file) if is_packed else file, axes)
    except EOFError:
        raise DataError(f"{path} is truncated") from None
    except (OSError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from None


def idx_array(path: Path, stream: io.BufferedIOBase, axes: int) -> np.ndarray:
    header = stream.read(4 + 4 * axes)
    if len(header) < 4 + 4 * axes:
        raise DataError(f"{path} is truncated: it has only {len(header)} bytes")
    if header[:4] != bytes([0, 0, 8, axes]):
        raise DataError(f"{path} is not an IDX file of bytes with {axes} axes")
    shape = tuple(np.frombuffer(header, ">u4", offset=4).tolist())
    if (needed := math.prod(shape)) > MAX_BYTES:
        raise DataError(f"{path} has the shape {shape}, over the limit of {MAX_BYTES:,} bytes")
    content = bytearray()
    while len(content) <= needed and (piece := stream.read(1 << 20)):
        content += piece
    if (found := len(content)) != needed:
        problem, has = ("truncated", f"not {found}") if found < needed else ("too long", "no more")
        raise DataError(f"{path} is {problem}: the shape {shape} takes {needed} bytes, {has}")
    if not needed:
        raise DataError(f"{path} is empty: its shape is {shape}")
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_split(folder: Path, name: str) -> Split:
    images, labels = read_idx(folder, f"{name}-images", 3), read_idx(folder, f"{name}-labels", 1)
    if len(images) != len(labels):
        raise DataError(f"{folder} has {len(images)} {name} images, but {len(labels)} labels")
    return images / np.float32(255), labels


def read_folder(folder: Path) -> tuple[Split, Split]:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    train, test = read_split(folder, "train"), read_split(folder, "t10k")
    if (size := train[0].shape[1:]) != (other := test[0].shape[1:]):
        raise DataError(f"{folder} has train images of size {size}, but t10k images of {other}")
    return train, test


def as_tensors(split: Split) -> tuple[pb.Tensor, pb.Tensor]:
    images, labels = split
    return pb.asarray(images[:, None]), pb.asarray(labels, dtype=pb.int64)


def mlp(height: int, width: int, classes: int) -> nn.Module:
    hidden = nn.Linear(height * width, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, classes))


def cnn(height: int, width: int, classes: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        pool = nn.MaxPool2d(2, ceil_mode=True)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), pool)

    features = 64 * math.ceil(height / 4) * math.ceil(width / 4)
    head = nn.Linear(features, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, classes)
    return nn.Sequential(block(1, 32), block(32, 64), nn.Flatten(), *head)


MODELS = {"mlp": mlp, "cnn": cnn}


def train(model: nn.Module, images: pb.Tensor, labels: pb.Tensor, epochs: int, size: int) -> None:
    from tqdm import tqdm

    batches = len(labels) // size
    steps = epochs * batches
    optimizer = optim.AdamW(model, lr=lambda step: 2e-3 * (1 - step / steps), weight_decay=0.05)

    def loss(model: nn.Module, x: pb.Tensor, y: pb.Tensor) -> pb.Tensor:
        return nn.cross_entropy(model(x), y, label_smoothing=0.05)

    @pb.jit
    def step(rows: pb.Tensor) -> pb.Tensor:
        value, grads = pb.value_and_grad(loss)(model, images[rows], labels[rows])
        optimizer.step(grads)
        return value

    with tqdm(total=steps, desc="training", unit="step") as bar:
        for epoch in range(1, epochs + 1):
            order = np.asarray(pb.random.permutation(len(labels)))
            total = 0.0
            for rows in order[: batches * size].reshape(batches, size):
                total += step(pb.asarray(rows)).item()
                bar.update()
            bar.set_postfix(epoch=epoch, loss=f"{total / batches:.3f}", refresh=False)


def accuracy(model: nn.Module, images: pb.Tensor, labels: pb.Tensor) -> float:
    correct = pb.jit(lambda x, y: pb.sum(pb.argmax(model(x), axis=1) == y))
    batches = pb.data.DataLoader((images, labels), batch_size=500)
    return sum(correct(x, y).item() for x, y in batches) / len(labels)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder of MNIST-format files")
    parser.add_argument("--model", choices=MODELS, default="mlp", help="the kind of network")
    parser.add_argument("--epochs", type=int, help="passes over the training images")
    parser.add_argument("--batch-size", type=int, default=128, help="images in each step")
    parser.add_argument("--seed", type=int, default=0, help="fixes the weights and the order")
    options = parser.parse_args(arguments)
    if options.batch_size < 1 or (options.epochs is not None and options.epochs < 1):
        parser.error("--epochs and --batch-size must be at least 1")
    if not 0 <= options.seed < 2**64:
        parser.error("--seed must be from 0 to 2**64 - 1")
    if not find_spec("tqdm"):
        sys.exit("error: the progress bar " + INSTALL.format("tqdm"))
    try:
        splits = read_folder(options.data.expanduser()) if options.data else read_digits()
    except DataError as error:
        sys.exit(f"error: {error}")
    classes = 1 + max(int(labels.max()) for _, labels in splits)
    (images, labels), (test_images, test_labels) = map(as_tensors, splits)
    del splits
    count, _, height, width = images.shape
    print(f"{count} training and {len(test_labels)} test images, in {classes} classes", flush=True)

    pb.random.seed(options.seed)
    model = MODELS[options.model](height, width, classes)
    size = min(options.batch_size, count)
    steps = STEPS["files" if options.data else "digits"]
    epochs = options.epochs or math.ceil(steps / (count // size))
    start = time.perf_counter()
    train(model, images, labels, epochs, size)
    print(f"trained for {epochs} epochs in {time.perf_counter() - start:.1f} s, compiling included")
    print(f"test accuracy {accuracy(model.eval(), test_images, test_labels):.3f}")


if __name__ == "__main__":
    main()
