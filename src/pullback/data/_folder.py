"""A data set of image files, with a folder for each class."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pullback._support.dtypes import Array
from pullback.data._datasets import Dataset
from pullback.data._images import grey_or_rgb, is_pillow, to_tensor

SUFFIXES = (
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)


class ImageFolder(Dataset[tuple[Any, Any]]):
    """The images under `root/class_name/`, at any depth. A sample is an image and a class number.

    Hidden files and folders are left out.

    Args:
        transform: Applied to each image. If it leaves a Pillow image, `to_tensor` follows.
        target_transform: Applied to each class number.
        loader: Reads a path. By default it gives an upright RGB Pillow image.
        is_valid_file: Picks the files by path, in place of their suffixes.
        allow_empty: Keep a class that has no images.

    Attributes:
        classes: The sorted names of the classes. `class_to_idx` has their numbers.
        samples: Each path with its class number.
        targets: The class numbers alone.

    Raises:
        FileNotFoundError: If there are no classes, or one has no images.
        OSError: When a corrupt file is read. The message has its path.

    >>> import pathlib, tempfile, PIL.Image
    >>> with tempfile.TemporaryDirectory() as root:
    ...     pathlib.Path(root, "cat").mkdir()
    ...     PIL.Image.new("L", (5, 4)).save(f"{root}/cat/1.png")
    ...     image, label = pb.data.ImageFolder(root)[0]
    >>> image.shape, label
    ((3, 4, 5), 0)
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        self.root, self.loader = os.path.expanduser(root), loader or _read_image
        self.transform, self.target_transform = transform, target_transform
        self.classes = [entry.name for entry in _visible(self.root) if entry.is_dir()]
        if not self.classes:
            raise FileNotFoundError(
                f"ImageFolder: {self.root} has no folders. It needs one for each class, as in "
                f"{Path(self.root, 'cat', '1.jpg')}."
            )
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        self.samples: list[tuple[str, int]] = []
        for name, number in self.class_to_idx.items():
            files = _walk(folder := os.path.join(self.root, name), (os.path.realpath(self.root),))
            paths = list(filter(is_valid_file or _has_image_suffix, files))
            if not paths and not allow_empty:
                raise FileNotFoundError(
                    f"ImageFolder: {folder} has no valid file. Without is_valid_file, the suffixes "
                    f"are {' '.join(SUFFIXES)}. allow_empty=True keeps such a class."
                )
            self.samples += [(path, number) for path in paths]
        self.targets = [number for _, number in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        image = self.loader(path)
        image = image if self.transform is None else self.transform(image)
        image = to_tensor(image) if is_pillow(image) else image
        return image, target if self.target_transform is None else self.target_transform(target)


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        found = [x for x in entries if not x.name.startswith(".") and x.name != "__MACOSX"]
    return sorted(found, key=lambda entry: entry.name)


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """A folder's files, and then its folders'. Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    entries = _visible(folder)
    yield from (entry.path for entry in entries if not entry.is_dir())
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, (*above, real))


def _has_image_suffix(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _read_image(path: str) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ImportError('ImageFolder needs Pillow: pip install "pullback[images]"') from error
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            plain = grey_or_rgb(image)
            if plain.mode.startswith(("I", "F")):
                plain = Image.fromarray(_to_bytes(np.asarray(plain)))
            return plain.convert("RGB")
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise OSError(f"ImageFolder: cannot read {path} as an image: {error}") from error


def _to_bytes(levels: Array) -> Array:
    """From 16 bits, which Pillow would clip and not scale."""
    if levels.dtype.kind == "f" or levels.min() < 0 or levels.max() > 65535:
        raise ValueError("it has floats or more than 16 bits, so it needs a loader= of your own")
    return np.rint(levels / 257).astype(np.uint8)
