"""From a list of samples to a batch."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

import pullback as pb
from pullback._support.devices import GPUS
from pullback._support.dtypes import DType
from pullback._tensor.conversion import SCALAR_KIND, default_dtype, element_types, foreign_array
from pullback.data._images import is_pillow, pixels


def default_collate(batch: Sequence[Any]) -> Any:
    """One tree like each of the samples in `batch`, with its arrays and numbers stacked.

    Text is gathered in a list. Python floats take the default floating type.

    Raises:
        ValueError: If there are no samples, or they differ in structure or shape.

    >>> x, label, name = pb.data.default_collate([(np.ones(3), 0, "a"), (np.ones(3), 1, "b")])
    >>> x.shape, label.tolist(), name
    ((2, 3), [0, 1], ['a', 'b'])
    """
    if not len(batch):
        raise ValueError("default_collate: there are no samples")
    first = batch[0]
    for sample in batch:
        if _outline(sample) != _outline(first):
            raise ValueError(
                f"default_collate: the samples differ: {_outline(first)} and {_outline(sample)}. "
                "Pass a collate_fn that pads or joins them."
            )
    if first is None:
        return None
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, tuple | list):
        columns = map(default_collate, zip(*batch, strict=True))
        return getattr(first, "_make", list if isinstance(first, list) else tuple)(columns)
    if dataclasses.is_dataclass(first):
        return pb.tree.map(lambda *column: default_collate(column), *batch)
    if all(type(sample) in SCALAR_KIND for sample in batch):
        return pb.asarray(list(batch))
    if any(map(on_gpu, batch)):
        return pb.stack(list(batch)).detach()
    return pb.asarray(np.stack([foreign_array(sample) for sample in batch]))


def collate_rows(rows: Sequence[Any]) -> Any:
    """Collate a table's rows, in which a list of numbers is a vector and not a tree.

    A column whose values do not stack, such as sequences of several lengths, is a list.
    """
    if all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        return {key: collate_rows([row[key] for row in rows]) for key in rows[0]}
    if all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return tuple(map(collate_rows, zip(*rows, strict=True)))
    if all(map(is_pillow, rows)):
        return _stack_alike(pixels(rows))
    if (types := element_types(rows)) <= {bool, int, float}:
        kind = "f" if float in types else "b" if types == {bool} else "i"
        with suppress(OverflowError):  # such as 64-bit hashes
            return _vectors(list(rows), default_dtype(kind))
    return _stack_alike(rows) if all(map(_is_numeric, rows)) else list(rows)


def _vectors(numbers: Any, dtype: DType) -> Any:
    try:
        return pb.asarray(np.array(numbers, dtype))
    except ValueError:  # ragged
        return [_vectors(row, dtype) for row in numbers]


def _stack_alike(arrays: Sequence[Any]) -> Any:
    if len({tuple(x.shape) for x in arrays}) == 1:
        return default_collate(arrays)
    return list(map(pb.asarray, arrays))


def _is_numeric(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUTMm"
    return hasattr(x, "__dlpack__")


def convert(sample: Any) -> Any:
    """A sample that is not batched, with tensors for its arrays."""
    return pb.tree.map(lambda x: pb.asarray(x) if _is_numeric(x) else x, sample)


def on_gpu(x: Any) -> bool:
    return isinstance(x, pb.Tensor) and x._get_device() in GPUS


def _outline(sample: Any) -> str:
    """What must be the same in all samples."""
    if sample is None:
        return "None"
    if isinstance(sample, str | bytes):
        return "text"
    if isinstance(sample, Mapping):
        return f"the keys {sorted(map(str, sample))}"
    if isinstance(sample, tuple | list):
        return f"a sequence of {len(sample)}"
    if dataclasses.is_dataclass(sample):
        return f"a {type(sample).__name__}"
    return f"the shape {tuple(np.shape(sample))}"
