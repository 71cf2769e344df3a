"""A checkpoint's tensors. Each is read when its layer is built, so none is in memory twice."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

import pullback as pb
from pullback import nn
from pullback._support.dtypes import Array
from pullback.models._folders import Source
from pullback.models._stored import Stored
from pullback.nn._blocks import Blocks, Codes

Matrix = tuple[Any, pb.Tensor | None]  # a weight; and if it has 8 bits, a scale for each row
ROWS_AT_ONCE = 128  # are widened in order to quantise them
# Checkpoints may hold these buffers, and tokens for masked inputs. No result depends on them.
UNUSED = (
    ".inv_freq", ".cos_cached", ".sin_cached", ".attn.bias", ".masked_bias", ".position_ids",
    ".token_type_ids", ".num_batches_tracked", ".mask_token", ".version",
    "masked_spec_embed",
)  # fmt: skip
RENAMED = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}


def _plain_name(key: str, prefix: str) -> str:
    """Without the base model's name, and with one of the names that a weight has had."""
    name = key.removeprefix(prefix)
    return next((name[: -len(a)] + b for a, b in RENAMED.items() if name.endswith(a)), name)


class Origin(NamedTuple):
    """Where a weight of the model stands in a checkpoint. Those of one key are its rows in turn."""

    weight: Any
    key: str  # in this checkpoint
    full_name: str  # in one with a head
    is_transposed: bool = False


class Weights:
    """The tensors under a dotted path. `weights / "layers" / 0` goes further down."""

    def __init__(self, source: Source, prefix: str, dtype: Any, device: Any, int8: bool) -> None:
        self._name, self._dtype, self._device, self._int8 = source.name, dtype, device, int8
        self._path, self._prefix, self._stored = "", prefix, source.list_tensors()
        self._keys = {_plain_name(key, prefix): key for key in self._stored}
        self._has_prefix = any(key.startswith(prefix) for key in self._stored)
        # These are shared with the copies that `/` makes.
        self.origins: list[Origin] = []
        self._asked: set[str] = set()
        self._skipped: list[str] = []
        self._sources: dict[int, str] = {}  # the key that each matrix was read from

    def __truediv__(self, name: str | int) -> Self:
        inner = copy.copy(self)
        inner._path = f"{self._path}{name}."
        return inner

    def beside(self, name: str) -> Self:
        """A part of a head, which stands outside the base model."""
        inner = self / name
        inner._prefix = ""
        return inner

    def __contains__(self, name: str) -> bool:
        return self._path + name in self._keys

    def _get_used_prefix(self) -> str:
        return self._prefix * self._has_prefix

    def find_shape(self, name: str) -> tuple[int, ...] | None:
        return self._stored[self._keys[self._path + name]].shape if name in self else None

    def skip(self) -> None:
        """The tensors under this path need not be used."""
        self._skipped.append(self._path)

    def list_unread(self, has_new_head: bool) -> dict[str, str]:
        """The keys of those to pass on when saving, and their keys there.

        A whole top-level part may be left unread, as a pooler is, but no piece of one.
        """
        parts = {name.partition(".")[0] for name in self._asked}
        unread = {name: key for name, key in self._keys.items() if name not in self._asked}
        if left := sorted(
            key
            for name, key in unread.items()
            if name.partition(".")[0] in parts
            and not (key.endswith(UNUSED) or name.startswith(tuple(self._skipped)))
        ):
            more = f" and {len(left) - 1} more" * (len(left) > 1)
            raise ValueError(
                f"{self._name} has weights that its config has no place for: {left[0]:.200}{more}. "
                "Correct config.json, such as its number of layers, or remove those weights"
            )
        if has_new_head:
            return {
                key: self._prefix + name for name, key in unread.items() if key.endswith(UNUSED)
            }
        return {key: key for key in unread.values()}

    def read(self, name: str, *shape: int) -> Any:
        """The tensor as it is stored. A size of -1 may be any."""
        self._asked.add(full := self._path + name)
        if (found := self.find_shape(name)) is None:
            also = f" (or {self._prefix}{full})" * bool(self._get_used_prefix())
            raise ValueError(f"the weight {full}{also} is missing from {self._name}")
        stored = self._stored[key := self._keys[full]]
        if len(found) != len(shape) or any(
            wanted not in (size, -1) for size, wanted in zip(found, shape, strict=True)
        ):
            raise ValueError(f"the weight {key} has shape {found}, but the config says {shape}")
        if stored.kind not in ("F16", "BF16", "F32", "F64"):
            raise ValueError(
                f"the weight {key} has the type {stored.kind}, which is not implemented"
            )
        return stored.read()

    def note(self, name: str, weight: Any, is_transposed: bool = False) -> Any:
        """Record that `weight` is saved under this name, and return it."""
        self._asked.add(full := self._path + name)
        key = self._keys.get(full, self._get_used_prefix() + full)
        self.origins.append(Origin(weight, key, self._prefix + full, is_transposed))
        return weight

    def parameter(self, name: str, *shape: int) -> nn.Parameter:
        return self.add(name, self.read(name, *shape))

    def buffer(self, name: str, *shape: int) -> pb.Tensor:
        x: pb.Tensor = self.note(name, self._trained(self.read(name, *shape)).detach())
        return x

    def start(self, name: str, array: Array) -> None:
        """Give a weight that the checkpoint lacks its first value."""
        self._keys[self._path + name] = key = self._prefix + self._path + name
        self._stored[key] = Stored(array.shape, "F32", lambda: array)

    def add(self, name: str, array: Array) -> nn.Parameter:
        """A parameter of the type that was asked for, which is saved under this name."""
        x: nn.Parameter = self.note(name, self._trained(array))
        return x

    def matrix(self, *shape: int, stored_at: "Weights | None" = None) -> Matrix:
        """The tensor named "weight", which may be quantised."""
        place = stored_at or self
        weight, scale = self._rows(place.read("weight", *shape))
        self._sources[id(weight)] = self._keys[place._path + "weight"]
        return self.note("weight", weight), scale

    def matrices(self, inputs: int, outputs: Sequence[int], is_transposed: bool) -> list[Matrix]:
        """Likewise, for several matrices that are stored as one."""
        if len(outputs) == 1 and not is_transposed:
            return [self.matrix(*outputs, inputs)]
        shape = (inputs, sum(outputs)) if is_transposed else (sum(outputs), inputs)
        whole = self.read("weight", *shape)
        parts = map(self._rows, split(whole.T if is_transposed else whole, outputs))
        return [(self.note("weight", weight, is_transposed), scale) for weight, scale in parts]

    def tied(self, table: Matrix, shape: tuple[int, ...]) -> Matrix:
        """`table`, unless another matrix is stored here."""
        source = self._sources[id(table[0])]
        is_apart = self._keys.get(self._path + "weight", source) != source
        if is_apart and not np.array_equal(
            self.read("weight", *shape), self._stored[source].read()
        ):
            return self.matrix(*shape)
        return self.note("weight", table[0]), table[1]

    def _trained(self, array: Array) -> nn.Parameter:
        array = array if self._dtype is None else array.astype(self._dtype, copy=False)
        return nn.Parameter(pb.asarray(array, device=self._device))

    def _rows(self, array: Array | Codes) -> Matrix:
        if isinstance(array, Codes):
            blocks = Blocks(array, self._device)
            if self._dtype is None and not self._int8:
                return blocks, None
            array = np.asarray(blocks())
        if not self._int8:
            return self._trained(array), None
        whole, scale = np.empty(array.shape, np.int8), np.empty(len(array), np.float32)
        for start in range(0, len(array), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            x = array[part].astype(np.float32)
            step = np.abs(x).max(axis=tuple(range(1, x.ndim)), keepdims=True) / 127
            whole[part], scale[part] = np.rint(x / np.where(step > 0, step, 1)), step.ravel()
        return pb.asarray(whole, device=self._device), pb.asarray(scale, device=self._device)


def split(array: Array, sizes: Sequence[int]) -> list[Array]:
    return np.split(array, list(accumulate(sizes))[:-1])
