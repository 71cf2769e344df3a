"""Samplers, which give the indices of an epoch."""

import operator
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

import pullback as pb
from pullback._array.arguments import whole_number
from pullback.data._datasets import indexable
from pullback.data._seeding import PrivateStream
from pullback.random._generator import Generator
from pullback.random._streams import current, derive, using

T_co = TypeVar("T_co", covariant=True)
CHUNK = 1 << 16  # indices are drawn this many at a time, since `num_samples` may be huge


class Sampler(Generic[T_co]):
    """A base for samplers, whose `__iter__` gives the indices of one epoch.

    In a loader, what it draws from `pb.random`, `np.random` and `random` depends only on the
    loader's seed and epoch, so that the epoch can be resumed.

    >>> class Backwards(pb.data.Sampler):
    ...     def __iter__(self):
    ...         return iter([2, 1, 0])
    >>> list(pb.data.DataLoader(["a", "b", "c"], 3, sampler=Backwards()))
    [['c', 'b', 'a']]
    """

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class SequentialSampler(Sampler[int]):
    """The indices of `data_source`, in order.

    >>> list(pb.data.SequentialSampler("abc"))
    [0, 1, 2]
    """

    def __init__(self, data_source: Any) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return _count_samples("SequentialSampler", self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class RandomSampler(Sampler[int]):
    """Random indices of `data_source`.

    Args:
        replacement: Draw each index independently. Otherwise none comes again until all have come.
        num_samples: By default, as many as `data_source` has.
        generator: A `pb.random.Generator`. A loader mixes its seed with the epoch, and does not
            advance it.

    >>> sorted(pb.data.RandomSampler("abc", num_samples=6))
    [0, 0, 1, 1, 2, 2]
    """

    def __init__(
        self,
        data_source: Any,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not _count_samples("RandomSampler", data_source):
            raise ValueError("RandomSampler: the data set is empty")
        if num_samples is not None:
            num_samples = whole_number("RandomSampler", "num_samples", num_samples, 1)
        self.data_source, self.replacement, self.num_samples = data_source, replacement, num_samples
        self.generator = _check_generator("RandomSampler", generator)

    def __len__(self) -> int:
        return self.num_samples or _count_samples("RandomSampler", self.data_source)

    def __iter__(self) -> Iterator[int]:
        rng, total = _fork(self.generator), _count_samples("RandomSampler", self.data_source)
        for size in _chunks(len(self), CHUNK if self.replacement else total):
            drawn = rng.randint(total, size=size) if self.replacement else rng.permutation(total)
            yield from drawn[:size].tolist()


class SubsetRandomSampler(Sampler[Any]):
    """`indices` in a random order. For `generator`, see `RandomSampler`.

    >>> sorted(pb.data.SubsetRandomSampler([7, 3, 5]))
    [3, 5, 7]
    """

    def __init__(self, indices: Any, generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, _check_generator("SubsetRandomSampler", generator)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:
        indices = _as_list(self.indices)
        return (indices[at] for at in _fork(self.generator).permutation(len(self)).tolist())


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, with chances in proportion to `weights`: one for each sample.

    For `generator`, see `RandomSampler`.

    Raises:
        ValueError: If a weight is negative or not finite, or too few are above 0.

    >>> list(pb.data.WeightedRandomSampler([0, 2.5, 0], 4))
    [1, 1, 1, 1]
    """

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        name = "WeightedRandomSampler"
        self.weights = w = np.array(_as_list(weights), np.float64)
        self.num_samples = whole_number(name, "num_samples", num_samples, 1)
        self.replacement, self.generator = replacement, _check_generator(name, generator)
        if w.ndim != 1 or not np.all(np.isfinite(w) & (w >= 0)):
            raise ValueError(f"{name}: needs a vector of weights that are finite and not negative")
        if (found := np.count_nonzero(w)) < (needed := 1 if replacement else self.num_samples):
            raise ValueError(f"{name}: needs at least {needed} weights above 0, but has {found}")

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        rng, weights = _fork(self.generator), np.asarray(self.weights, np.float64)
        if self.replacement:
            totals = np.cumsum(weights / weights.max())
            totals /= totals[-1]
            for size in _chunks(len(self), CHUNK):
                yield from np.searchsorted(totals, rng.random_sample(size), "right").tolist()
        else:  # the Gumbel top-k trick
            (places,) = np.nonzero(weights)
            scores = np.log(weights[places]) + rng.gumbel(size=len(places))
            yield from places[np.argsort(-scores, kind="stable")[: len(self)]].tolist()


class BatchSampler(Sampler[list[Any]]):
    """The indices of `sampler` in lists of `batch_size`. `drop_last` drops a shorter last one.

    >>> list(pb.data.BatchSampler(range(5), 2, drop_last=False))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool = False) -> None:
        self.sampler, self.drop_last = sampler, bool(drop_last)
        self.batch_size = whole_number("BatchSampler", "batch_size", batch_size, 1)

    def __len__(self) -> int:
        full, rest = divmod(len(self.sampler), self.batch_size)
        return full + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        return group(_as_list(self.sampler), self.batch_size, self.drop_last)


def group(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    rest = iter(items)
    while len(batch := list(islice(rest, size))) == size:
        yield batch
    if batch and not drop_last:
        yield batch


def _as_list(items: Any) -> Any:
    """An array's elements are read at once, which is far quicker than one by one."""
    return items.tolist() if hasattr(items, "tolist") else items


def _count_samples(name: str, data_source: Any) -> int:
    """A tuple of arrays has as many as its arrays have rows."""
    plain = isinstance(data_source, Sized) and not isinstance(data_source, tuple | dict)
    return len(data_source if plain else indexable(name, data_source))


def _chunks(total: int, size: int) -> Iterator[int]:
    return (min(size, total - done) for done in range(0, total, size))


def _check_generator(name: str, generator: Any) -> Generator | None:
    if not isinstance(generator, Generator | None):
        kind = f"{type(generator).__module__}.{type(generator).__name__}"
        raise TypeError(f"{name}: generator must be a pb.random.Generator, not {kind}")
    return generator


def _fork(generator: Generator | None) -> np.random.RandomState:
    """NumPy never changes what `RandomState` draws, so a saved position stays good."""
    seeds = []
    if generator is not None and isinstance(current(), PrivateStream):  # a loader's epoch
        seeds, generator = [generator.key.item()], None
    seeds.append(pb.random.integers(high=1 << 62, rng=generator).item())
    return np.random.RandomState(np.random.PCG64(seeds))


def sample_epoch(batch_sampler: Iterable[Any], seed: int, epoch: int) -> Iterator[Any]:
    """The indices of each batch, as an array if they are integers. It may never end."""
    stream, batches = PrivateStream(derive(seed, epoch, "sampler")), _each_batch(batch_sampler)
    own = _is_own(batch_sampler)  # it draws only from pullback, which is cheaper to stand in for
    while True:
        with using(stream) if own else stream.active():
            indices = next(batches, None)
        if indices is None:
            return
        yield indices


def _is_own(sampler: Any) -> bool:
    if type(sampler) is BatchSampler:
        return _is_own(sampler.sampler)
    return type(sampler).__module__ == __name__ or type(sampler) in (list, range, np.ndarray)


def _each_batch(batch_sampler: Iterable[Any]) -> Iterator[Any]:
    for batch in batch_sampler:
        if not isinstance(batch := _as_list(batch), Iterable) or not (keys := list(batch)):
            raise ValueError(f"DataLoader: batch_sampler must give lists of indices, not {batch!r}")
        try:
            indices: Any = np.array([operator.index(key) for key in keys], np.int64)
        except TypeError:  # a data set may have keys of any kind
            indices = keys
        yield indices
