"""Data sets, and telling their kinds apart."""

import dataclasses
import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

import pullback as pb
from pullback._array.arguments import whole_number
from pullback._support.dtypes import Array
from pullback._tensor.conversion import refuse_masked
from pullback.data._collate import on_gpu

Collate = Callable[[Any], Any]
T_co = TypeVar("T_co", covariant=True)


class Dataset(Generic[T_co]):
    """A base for data sets with `__len__` and `__getitem__`. `a + b` is a `ConcatDataset`.

    >>> class Squares(pb.data.Dataset):
    ...     def __len__(self):
    ...         return 3
    ...     def __getitem__(self, index):
    ...         return index**2
    >>> [x.tolist() for x in pb.data.DataLoader(Squares() + Squares(), 4)]
    [[0, 1, 4, 0], [1, 4]]
    """

    def __getitem__(self, index: Any, /) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Any) -> "ConcatDataset":
        return ConcatDataset([self, other])


class IterableDataset(Generic[T_co]):
    """A base for data sets that are read in order. Each `__iter__` gives one epoch, or never ends.

    One worker reads all of it, unless it divides itself by `get_worker_info`.

    >>> class Countdown(pb.data.IterableDataset):
    ...     def __iter__(self):
    ...         yield from (3, 2, 1)
    >>> [x.tolist() for x in pb.data.DataLoader(Countdown(), 2)]
    [[3, 2], [1]]
    """

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class Columns(Dataset[Any]):
    """A tree of arrays whose first axis counts the samples."""

    def __init__(self, name: str, tree: Any) -> None:
        leaves, self._structure = pb.tree.flatten(tree)
        refuse_masked(leaves, f"{name}: an array")
        self._columns = [x if isinstance(x, pb.Tensor) else np.asarray(x) for x in leaves]
        shapes = [x.shape for x in self._columns]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(
                f"{name}: needs arrays of one length along the first axis, not of shapes {shapes}"
            )

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        return pb.tree.unflatten(self._structure, [_rows(x, index) for x in self._columns])


def _rows(column: Any, index: Any) -> Any:
    """Those on a GPU stay there. The others have no device, and so suit a model on any."""
    if on_gpu(column):
        return column.detach()[index]
    array = np.asarray(np.asarray(column)[index])
    return array.tolist() if array.dtype.kind in "OSUT" else pb.asarray(array)


class TensorDataset(Columns):
    """Arrays or tensors of one length. A sample is the tuple of their rows.

    >>> x, y = pb.data.TensorDataset(pb.eye(3), pb.arange(3))[1]
    >>> x.tolist(), y.item()
    ([0.0, 1.0, 0.0], 1)
    """

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tensors
        columns = (pb.asarray(x) if isinstance(x, list | range) else x for x in tensors)
        super().__init__("TensorDataset", tuple(columns))


class Subset(Dataset[Any]):
    """The samples of `dataset` at `indices`, in that order.

    Raises:
        IndexError: If an index is out of range. A negative one counts from the end.

    >>> list(pb.data.Subset(["a", "b", "c"], [2, 0]))
    ['c', 'a']
    """

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self._source = dataset, indexable("Subset", dataset)
        given, count = np.asarray(indices), len(self._source)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(
                f"Subset: needs a list of integers, not {given.dtype} of shape {given.shape}"
            )
        self.indices = given.astype(np.int64)
        if (outside := given[(self.indices < -count) | (given >= count)]).size:
            raise IndexError(f"Subset: the index {outside[0]} is out of range for {count} samples")
        self.indices[self.indices < 0] += count

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self._source[self.indices[operator.index(index)].item()]


class ConcatDataset(Dataset[Any]):
    """The samples of each of `datasets` in turn.

    >>> both = pb.data.ConcatDataset([["a", "b"], ["c"]])
    >>> len(both), both[2]
    (3, 'c')
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: there are no data sets")
        self._sources = [indexable("ConcatDataset", x) for x in self.datasets]
        self.cumulative_sizes = list(accumulate(map(len, self._sources)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(
                f"ConcatDataset: the index {index} is out of range for {len(self)} samples"
            )
        index %= len(self)
        part = bisect_right(self.cumulative_sizes, index)
        return self._sources[part][index - (self.cumulative_sizes[part - 1] if part else 0)]


def random_split(dataset: Any, lengths: Sequence[float], *, seed: int = 0) -> list[Subset]:
    """Split a data set at random into subsets that share no sample.

    Args:
        lengths: Counts that sum to the data set's length, or fractions that sum to 1.
        seed: It alone decides the split.

    Returns:
        A `Subset` for each length.

    >>> [len(part) for part in pb.data.random_split(np.arange(10), [0.75, 0.25])]
    [8, 2]
    """
    total = len(indexable("random_split", dataset))
    if math.isclose(sum(lengths), 1) and all(0 <= part <= 1 for part in lengths):
        lengths = [math.floor(total * part) for part in lengths]
        spare = total - sum(lengths)  # which go to the first parts, one each
        lengths = [count + (at < spare) for at, count in enumerate(lengths)]
    if sum(lengths) != total or not all(isinstance(n, Integral) and n >= 0 for n in lengths):
        raise ValueError(
            f"random_split: {list(lengths)} are neither counts that sum to {total}, "
            "nor fractions that sum to 1"
        )
    order = permutation(total, whole_number("random_split", "seed", seed, 0))
    ends = accumulate(map(int, lengths))
    return [Subset(dataset, part.tolist()) for part in np.split(order, list(ends)[:-1])]


def permutation(count: int, *seeds: int) -> Array:
    """NumPy never changes what `RandomState` draws, so a saved position stays good."""
    return np.random.RandomState(np.random.PCG64(seeds)).permutation(count)


def indexable(name: str, dataset: Any) -> Any:
    """`dataset` as something whose items are samples. A list always is: `[x, y]` has two."""
    if isinstance(dataset, Mapping) and dataset and all(map(is_hugging_face, dataset.values())):
        raise TypeError(f"{name}: choose one of the splits {list(dataset)}, as in dataset[split]")
    is_record = dataclasses.is_dataclass(dataset) and not hasattr(dataset, "__getitem__")
    if is_record or isinstance(dataset, tuple | dict) or hasattr(dataset, "__array__"):
        columns = pb.tree.leaves(dataset, lambda x: isinstance(x, list))
        if any(is_array := [hasattr(x, "__array__") for x in columns]):
            if not all(is_array):
                raise TypeError(
                    f"{name}: a {type(dataset).__name__} must hold only arrays, but has a "
                    f"{type(columns[is_array.index(False)]).__name__}. Put samples in a list."
                )
            return Columns(name, dataset)
    if is_streamed(dataset) or not _has_items(dataset):
        raise TypeError(
            f"{name}: needs arrays, or a data set with __len__ and __getitem__, "
            f"not a {type(dataset).__name__}"
        )
    return dataset


def _has_items(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")


def is_streamed(dataset: Any) -> bool:
    """Whether it can only be iterated. Other libraries' `IterableDataset` have `__getitem__`."""
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        return True
    return isinstance(dataset, Iterable) and not _has_items(dataset)


def is_hugging_face(dataset: Any) -> bool:
    """Whether its samples are rows from the `datasets` library, which is never imported here."""
    if type(dataset) is Subset:
        return is_hugging_face(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(is_hugging_face, dataset.datasets))
    return any(
        base.__module__.startswith("datasets.") and hasattr(base, "with_format")
        for base in type(dataset).__mro__
    )
