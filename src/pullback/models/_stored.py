"""Tensors in safetensors files, which are read only when they are asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors


class Stored(NamedTuple):
    """`read` gives a NumPy array, or the parts of one that is quantised."""

    shape: tuple[int, ...]
    kind: str  # as safetensors names types
    read: Callable[[], Any]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, corrupt or only a Git LFS pointer: {error}"
        ) from None


def _read(path: Path, key: str) -> Any:
    with _opened(path) as file:
        return file.get_tensor(key)


def list_tensors(path: Path) -> dict[str, Stored]:
    with _opened(path) as file:
        parts = {key: file.get_slice(key) for key in file.offset_keys()}
        return {
            key: Stored(tuple(part.get_shape()), part.get_dtype(), partial(_read, path, key))
            for key, part in parts.items()
        }
