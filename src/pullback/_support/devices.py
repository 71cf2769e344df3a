"""Where tensors are kept.

A node's device is that of its inputs. Numbers, NumPy's arrays and what the library makes for itself
have none: they go wherever they are used, and are otherwise computed on the CPU. The value
of a node on a GPU is a `Resident`, and that of any other node is a NumPy array.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from pullback._support.dtypes import Array, DType

CPU = "cpu"
GPUS = ("cuda", "webgpu")
NAMES = (CPU, *GPUS)
DLPACK_CODES = {CPU: 1, "cuda": 2, "webgpu": 15}


def common(devices: Iterable[str | None], operation: str) -> str | None:
    first, *others = sorted(filter(None, set(devices))) or [""]
    if others:
        raise ValueError(
            f"{operation}: the tensors are on different devices, {first} and {others[0]}. Move "
            f'some with x.to_device("{others[0]}"), outside any transformation.'
        )
    return first or None


class Resident:
    """A contiguous array in the memory of a GPU, whose back end is `home`."""

    __slots__ = ("dtype", "home", "memory", "shape")

    def __init__(self, home: Any, memory: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self.home, self.memory, self.shape, self.dtype = home, memory, shape, dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.home.download(self), dtype)

    def __int__(self) -> int:
        return int(np.asarray(self).item())

    def __bool__(self) -> bool:
        return bool(np.asarray(self).item())
