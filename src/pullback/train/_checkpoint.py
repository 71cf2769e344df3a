"""The checkpoint file. docs/files.md gives its format."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pullback as pb
from pullback._files.trees import named, named_modules
from pullback._support import platform
from pullback._tensor.tensor import Tensor
from pullback.nn._state import load
from pullback.train._progress import Means, Progress, Row

VERSION = 2

_held: dict[Path, object] = {}  # the system does not tell the threads of one process apart


def tensors(tree: Any) -> dict[str, Tensor]:
    """The tree's own tensors, and not copies, by their keys in a file."""
    return {key: x for key, x in named("fit", tree).items() if isinstance(x, Tensor)}


def replace_prefix(found: dict[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    """Those whose keys start with the part `old`, with `new` in its place."""
    return {new + key[len(old) :]: x for key, x in found.items() if key.partition(".")[0] == old}


def fill(source: str, tree: Any, given: dict[str, Tensor]) -> None:
    """Give the tensors of `tree` all of the values, or raise and give them none."""
    try:
        load("this run", tensors(tree), given, True, named_modules(tree))
    except ValueError as error:
        raise ValueError(source + str(error).removeprefix("load_state_dict: this")) from None


class Checkpoint(NamedTuple):
    progress: Progress
    position: dict[str, int]
    values: dict[str, Tensor]

    def write(self, path: Path) -> None:
        run = json.dumps({"progress": dataclasses.asdict(self.progress), "data": self.position})
        pb.save(path, {"checkpoint_version": VERSION, "run": run, **self.values})

    def weights(self) -> dict[str, Tensor]:
        """Those of the best epoch if they were kept, or else the latest."""
        return replace_prefix(self.values, "best" if self.progress.best else "model", "model")


@contextmanager
def lock(path: Path) -> Iterator[None]:
    """Keep other runs away from a checkpoint. A run that is killed lets go by itself."""
    target = Path(os.path.realpath(path))
    marker, holder = target.with_name(f".{target.name[:200]}.lock"), object()
    busy = FileExistsError(
        f"fit: another run is using the checkpoint {path} now. Wait for it to end, or give this "
        "run a path of its own."
    )
    if _held.setdefault(marker, holder) is not holder:
        raise busy
    try:
        with marker.open("ab") as file:
            # A run that has just ended may have removed the file since it was opened here.
            if not (platform.try_lock(file.fileno()) and _is_open_as(marker, file.fileno())):
                raise busy
            try:
                yield
            finally:
                with suppress(OSError):  # Windows does not remove an open file
                    marker.unlink()
    finally:
        del _held[marker]


def _is_open_as(path: Path, descriptor: int) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))


def read(path: Path) -> Checkpoint:
    found = None if path.is_dir() else pb.load(path)
    if not isinstance(found, dict) or not {"checkpoint_version", "run"} <= found.keys():
        raise ValueError(f"{path} is not a checkpoint that `fit` wrote")
    if (version := found.pop("checkpoint_version")) not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} is a checkpoint of version {version}, and this pullback reads up to "
            f"version {VERSION}; upgrade pullback"
        )
    try:
        run = json.loads(found.pop("run"))
        progress = Progress(**run["progress"] | {"means": Means(**run["progress"]["means"])})
        _check_numbers(progress, run["data"])
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: its record of the run has {error!r:.300}") from None
    return Checkpoint(progress, run["data"], found)


def _check_numbers(progress: Progress, position: dict[str, int]) -> None:
    """The loader checks the values in its own position."""
    parts = position, progress.stages, progress.history, progress.traced
    if list(map(type, parts)) != [dict, list, list, list]:
        raise TypeError("no position, or no history")
    counts = [progress.step, progress.best, progress.means.samples, *progress.means.counts.values()]
    counts += [n for epoch, batch in progress.traced for n in (epoch, batch)]
    counts += [stage["epochs"] for stage in progress.stages]
    if any(type(n) is not int or n < 0 for n in counts) or progress.best > len(progress.history):
        raise ValueError("an impossible count")
    figures = [x for row in (*progress.history, progress.means.sums) for x in row.values()]
    if not all(isinstance(x, int | float) for x in figures) or not progress.seconds >= 0:
        raise ValueError("a figure that is no number")


def restore(path: str | os.PathLike[str], model: Any) -> list[Row]:
    """Give `model` the weights in a checkpoint of `fit`, and return the history of that run.

    They are those of the best epoch if the run had `patience`, and otherwise the latest.

    Raises:
        ValueError: If the file is not such a checkpoint, or does not fit `model`, which is then
            unchanged.

    >>> import tempfile
    >>> model, loader = nn.Linear(1, 1), pb.data.DataLoader(pb.ones((4, 1)))
    >>> run = model, optim.SGD(model), lambda model, x: pb.mean(model(x)), loader
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     history = pb.train.fit(*run, checkpoint=f"{folder}/run.safetensors", progress=False)
    ...     pb.train.restore(f"{folder}/run.safetensors", nn.Linear(1, 1))[-1]["step"]
    4
    """
    saved = read(Path(path).expanduser())
    fill(f"the checkpoint {path}", {"model": model}, saved.weights())
    return saved.progress.history
