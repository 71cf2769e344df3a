"""A checkpoint's tensors. Each is read when its layer is built, so none is in memory twice."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors

import pullback as pb
from pullback import nn
from pullback.models._folders import Source

Array = np.ndarray[Any, Any]
ROWS_AT_ONCE = 128  # are widened in order to quantise them
# Checkpoints may hold these buffers, and ViT's token for masked patches. No result depends on them.
UNUSED = (
    ".inv_freq", ".cos_cached", ".sin_cached", ".attn.bias", ".masked_bias", ".position_ids",
    ".token_type_ids", ".num_batches_tracked", ".mask_token",
)  # fmt: skip


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, corrupt or only a Git LFS pointer: {error}"
        ) from None


def _modern(key: str, prefix: str) -> str:
    """Without the base model's name, and with today's names for the weights of a norm."""
    stem, dot, last = key.removeprefix(prefix).rpartition(".")
    return stem + dot + {"gamma": "weight", "beta": "bias"}.get(last, last)


class Weights:
    """The tensors under a dotted path. `weights / "layers" / 0` goes further down."""

    def __init__(self, source: Source, prefix: str, dtype: Any, device: Any, int8: bool) -> None:
        self._name, self._dtype, self._device, self._int8 = source.name, dtype, device, int8
        self._path, self._places = "", dict[str, tuple[Path, str]]()
        for path in source.weights():
            with _opened(path) as file:
                self._places |= {_modern(key, prefix): (path, key) for key in file.offset_keys()}
        self._prefix = prefix * any(key.startswith(prefix) for _, key in self._places.values())
        self._asked: set[str] = set()  # shared with the copies that `/` makes

    def __truediv__(self, name: str | int) -> Self:
        inner = copy.copy(self)
        inner._path = f"{self._path}{name}."
        return inner

    def __contains__(self, name: str) -> bool:
        self._asked.add(self._path + name)
        return self._path + name in self._places

    def check_all_used(self) -> None:
        """A whole top-level part may be skipped, as a task's head is, but no piece of one."""
        parts = {name.partition(".")[0] for name in self._asked}
        if left := sorted(
            key
            for name, (_, key) in self._places.items()
            if name.partition(".")[0] in parts and not (name in self._asked or key.endswith(UNUSED))
        ):
            more = f" and {len(left) - 1} more" * (len(left) > 1)
            raise ValueError(
                f"{self._name} has weights that its config has no place for: {left[0]:.200}{more}. "
                "Correct config.json, such as its number of layers, or remove those weights"
            )

    def read(self, name: str, *shape: int) -> Array:
        """The tensor as it is stored. A size of -1 may be any."""
        if name not in self:
            full = self._path + name
            also = f" (or {self._prefix}{full})" * bool(self._prefix)
            raise ValueError(f"the weight {full}{also} is missing from {self._name}")
        path, key = self._places[self._path + name]
        with _opened(path) as file:
            part = file.get_slice(key)
            found, kind = tuple(part.get_shape()), part.get_dtype()
            if len(found) != len(shape) or any(
                wanted not in (size, -1) for size, wanted in zip(found, shape, strict=True)
            ):
                raise ValueError(f"the weight {key} has shape {found}, but the config says {shape}")
            if kind not in ("F16", "BF16", "F32", "F64"):
                raise ValueError(f"the weight {key} has the type {kind}, which is not implemented")
            array: Array = file.get_tensor(key)
        return array

    def trained(self, array: Array) -> nn.Parameter:
        """A parameter of the type that was asked for."""
        array = array if self._dtype is None else array.astype(self._dtype, copy=False)
        return nn.Parameter(pb.asarray(array, device=self._device))

    def parameter(self, name: str, *shape: int) -> nn.Parameter:
        return self.trained(self.read(name, *shape))

    def rows(self, array: Array) -> tuple[pb.Tensor, pb.Tensor | None]:
        """A parameter and None; or if quantising, 8-bit integers and a scale for each row."""
        if not self._int8:
            return self.trained(array), None
        whole, scale = np.empty(array.shape, np.int8), np.empty(len(array), np.float32)
        for start in range(0, len(array), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            x = array[part].astype(np.float32)
            step = np.abs(x).max(axis=tuple(range(1, x.ndim)), keepdims=True) / 127
            whole[part], scale[part] = np.rint(x / np.where(step > 0, step, 1)), step.ravel()
        return pb.asarray(whole, device=self._device), pb.asarray(scale, device=self._device)
