"""The loader: order, shares of ranks, position and prefetching."""

import multiprocessing
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from itertools import count, islice, takewhile
from typing import Any

import numpy as np

from pullback._array.arguments import whole_number
from pullback._tensor.scope import tracing
from pullback.data._datasets import (
    Collate,
    IterableDataset,
    indexable,
    is_streamed,
    permutation,
)
from pullback.data._jobs import Batching, IndexedJob, Job, Loaded, StreamedJob
from pullback.data._prefetch import Prefetcher
from pullback.data._samplers import BatchSampler, Sampler, sample_epoch
from pullback.distributed._world import world
from pullback.random._generator import advance, default
from pullback.random._streams import Seed, current, derive


class Draws(int):
    """What an epoch's random streams derive from. Older states lack it."""

    _optional = True


class DataLoader:
    """Batches of tensors, one epoch for each iteration over it.

    Data on a GPU gives batches there. Other batches have no device, as NumPy's arrays have none.
    Neither workers nor prefetching changes a draw from `pb.random`.

    Args:
        dataset: An array, a tuple or dict of arrays of one length, anything with `__len__` and
            `__getitem__`, or an iterable.
        batch_size: With None, samples are handed out one by one.
        shuffle: Take a new random order in each epoch.
        sampler: Gives the indices of an epoch.
        batch_sampler: Gives a list of indices for each batch.
        num_workers: How many processes load the batches. Their errors are raised here.
        drop_last: Drop a last batch that is short.
        collate_fn: Joins a list of samples into a batch, in place of `default_collate`.
        timeout: The seconds to wait for a worker before `TimeoutError`, or 0 for no limit.
        worker_init_fn: Each worker first calls this with its id.
        multiprocessing_context: How workers start: a context, or a name such as "spawn".
        seed: A shuffled or sampled order depends only on this and the epoch. By default it is the
            latest given to `pb.random.seed`, or else 0.
        prefetch: How many batches to keep ready. Without workers, a thread loads them.
        rank, size: Of `size` ranks, this one gets its share of every batch of `batch_size`. A rank
            whose share is empty gets a copy of another's sample, with weight 0.

    Attributes:
        epoch: The number of the current epoch, from 0.
        samples: The size of the latest batch, over all ranks.
        weight: The fraction of that batch in this rank's share. The weighted sum of the ranks'
            means is the mean over the batch.

    Raises:
        ValueError: If more than one of `shuffle`, `sampler` and `batch_sampler` is given, or any
            with an iterable data set.
        TypeError: If the data set or a sampler can be iterated only once, as a generator can.

    >>> for x, y in pb.data.DataLoader((np.arange(5), np.ones((5, 3))), batch_size=2):
    ...     print(x.tolist(), y.shape)
    [0, 1] (2, 3)
    [2, 3] (2, 3)
    [4] (1, 3)
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        seed: int | None = None,
        prefetch: int = 0,
        rank: int = 0,
        size: int = 1,
    ) -> None:
        self.dataset, self._streamed = dataset, is_streamed(dataset)
        self._source = dataset if self._streamed else indexable("DataLoader", dataset)
        if batch_size is not None:
            batch_size = whole_number("DataLoader", "batch_size", batch_size, 1)
        self.batch_size: Any = batch_size if batch_sampler is None else None
        self.shuffle, self.drop_last, self.collate_fn = bool(shuffle), bool(drop_last), collate_fn
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.num_workers = whole_number("DataLoader", "num_workers", num_workers, 0)
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.seed = seed
        self.prefetch = whole_number("DataLoader", "prefetch", prefetch, 0)
        self.rank = whole_number("DataLoader", "rank", rank, 0)
        self.size = whole_number("DataLoader", "size", size, self.rank + 1)
        self.samples, self.weight = 0, 1.0
        self._draws, self._prefetcher, self._delays_thread = 0, Prefetcher(), False
        self._check(batch_size)
        self.set_epoch(0)

    def _check(self, batch_size: int | None) -> None:
        orders = {"sampler": self.sampler, "batch_sampler": self.batch_sampler}
        given = ["shuffle"] * self.shuffle + [name for name, x in orders.items() if x is not None]
        if given and self._streamed:
            raise ValueError(
                f"DataLoader: {given[0]} needs a data set with __len__ and __getitem__. An "
                "iterable one has to shuffle itself, as Hugging Face's do with dataset.shuffle()."
            )
        if len(given) > 1:
            raise ValueError(f"DataLoader: {given[0]} and {given[1]} both set the order; give one")
        if self.batch_sampler is not None and (batch_size != 1 or self.drop_last):
            raise ValueError("DataLoader: a batch_sampler takes no batch_size and no drop_last")
        if not self._batched() and (self.drop_last or self.size > 1):
            raise ValueError("DataLoader: batch_size=None makes no batches to drop or to divide")
        if not self.timeout >= 0:
            raise ValueError(f"DataLoader: timeout must be 0 or more, not {self.timeout}")
        for name, x in ({"dataset": self.dataset} if self._streamed else orders).items():
            once = isinstance(x, Iterator) and not isinstance(x, IterableDataset | Sampler)
            if x is not None and (once or not isinstance(x, Iterable)):
                raise TypeError(
                    f"DataLoader: the {name} is a {type(x).__name__}, which cannot be iterated "
                    "for each epoch. Give a list, or an object whose __iter__ starts afresh."
                )

    def _batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    def _sampled(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def seed(self) -> int:
        """The seed of the order. One that follows `pb.random.seed` changes only between epochs."""
        latest = current().family.seed
        if not self._follows() or latest is self._followed or self._batch or self._begun:
            return self._seed
        return latest.number

    @seed.setter
    def seed(self, seed: int | None) -> None:
        self._has_seed = seed is not None
        self._followed: Seed | None = None
        self._seed = 0 if seed is None else whole_number("DataLoader", "seed", seed, 0)

    def _follows(self) -> bool:
        """Workers of `multiprocessing` may have any seeds, and cannot ask each other for them."""
        isolated = self.size > 1 and multiprocessing.parent_process() is not None
        return (self.shuffle or self._sampled()) and not self._has_seed and not isolated

    def __len__(self) -> int:
        """The number of batches in an epoch, which is the same on every rank."""
        if (batches := self._count_batches()) is None:
            raise TypeError("DataLoader: its data set or its sampler has no __len__")
        return batches

    def __bool__(self) -> bool:
        return self._count_batches() != 0

    def _count_batches(self) -> int | None:
        parts = self.batch_sampler, self.sampler, self._source
        counted: Any = next(x for x in parts if x is not None)
        if not isinstance(counted.sampler if type(counted) is BatchSampler else counted, Sized):
            return None
        full, rest = divmod(len(counted), self.batch_size or 1)
        return full + bool(rest and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration go through the whole of this epoch."""
        self._move(whole_number("DataLoader", "epoch", epoch, 0), 0, begun=False)
        self._checksum = 0

    def _move(self, epoch: int, batch: int, begun: bool) -> None:
        self.epoch, self._batch, self._begun = epoch, batch, begun

    def __iter__(self) -> Iterator[Any]:
        """Go on from a loaded position. The rest of an epoch that was abandoned is skipped."""
        epoch, start = (self.epoch + 1, 0) if self._begun else (self.epoch, self._batch)
        self._move(epoch, start, begun=False)
        if self._follows() and not start:
            self._seed, self._followed = self._agree_on_seed(), current().family.seed
        self._move(epoch, start, begun=True)
        return self._batches(epoch, start)

    def _agree_on_seed(self) -> int:
        """Ranks are often seeded differently, but have to cut up the same order."""
        if self.size > 1 and self.size == world().size:
            return int(world().share("the start of a shuffled epoch", self.seed)[0])
        return self.seed

    def _batches(self, epoch: int, start: int) -> Iterator[Any]:
        saved, self._checksum = self._checksum, self._checksum if start else 0
        loaded: Generator[Loaded, None, None]
        if self._streamed:
            loaded = self._load(self._streamed_job(epoch, start), count())
            marks: Iterator[Any] = ((x.worker, x.samples) for x in loaded)
        else:
            marks = order = self._order(epoch, start)
            loaded = self._load(self._indexed_job(start), enumerate(order, start))
        with closing(loaded):
            checked = self._streamed or self._sampled()
            crc = self._skip(marks, epoch, start, saved) if checked else 0
            for done, result in enumerate(loaded, start + 1):
                if result.drew:
                    advance(default)  # so that the next epoch, or loader, gets other streams
                if checked:
                    mark = (result.worker, result.samples) if self._streamed else result.indices
                    self._checksum = _tag(epoch, done) | (crc := _extend(crc, mark))
                self.samples, self.weight = result.samples, result.weight
                self._move(epoch, done, begun=True)
                yield result.batch
        self.set_epoch(epoch + 1)

    def _skip(self, marks: Iterator[Any], epoch: int, start: int, saved: int) -> int:
        """Pass over the batches before a loaded position, which must be those that were seen."""
        crc, tag = 0, _tag(epoch, start)
        for mark in islice(marks, start):
            crc = _extend(crc, mark)
        if start and saved >> 32 == tag >> 32 and saved != tag | crc:
            self._move(epoch, start, begun=False)
            cause = (
                "the data set is shorter, or is divided among another number of workers"
                if self._streamed
                else "the sampler gives other indices. Let it draw from pb.random, np.random or "
                "random, and not from a generator that it keeps"
            )
            raise ValueError(f"DataLoader: cannot go on after batch {start}, since {cause}")
        return crc

    def _order(self, epoch: int, start: int) -> Iterator[Any]:
        """The indices of each batch: a sampler's from the first, and others from `start`."""
        step = self.batch_size or 1
        if self.batch_sampler is not None:
            return sample_epoch(self.batch_sampler, self.seed, epoch)
        if self.sampler is not None:
            return sample_epoch(BatchSampler(self.sampler, step, self.drop_last), self.seed, epoch)
        total, firsts = len(self._source), range(start * step, len(self) * step, step)
        if not self.shuffle:
            return (np.arange(first, min(first + step, total)) for first in firsts)
        order = permutation(total, self.seed, epoch)
        return (order[first : first + step] for first in firsts)

    def _batching(self) -> Batching:
        return Batching.of(self._source, self.collate_fn, self._batched(), self.rank, self.size)

    def _indexed_job(self, start: int) -> Job:
        if tracing.scope:  # the draws are part of the program
            return IndexedJob(self._source, self._batching(), None)
        if not start:
            self._draws = default.count.item()
        origin = default.key.item(), self._draws, self.rank
        return IndexedJob(self._source, self._batching(), origin)

    def _streamed_job(self, epoch: int, start: int) -> Job:
        """Every rank reads the whole data set, so all of them need the same random streams."""
        if tracing.scope:
            raise RuntimeError("DataLoader: read an iterable data set outside the transformation")
        if not start:
            self._draws = derive(default.key.item(), default.count.item()) >> 1
            if self.size > 1 and self.size == world().size:
                self._draws = world().share("the start of an epoch", self._draws)[0]
            elif self.size > 1:
                self._draws = derive(self.seed, epoch) >> 1
        sizes = self.batch_size or 1, self.drop_last
        return StreamedJob(self._source, self._batching(), (self._draws, self.rank), *sizes)

    def _load(self, job: Job, tasks: Iterator[Any]) -> Generator[Loaded, None, None]:
        if self.num_workers and not tracing.scope:
            from pullback.data._workers import Workers  # multiprocessing's parts load slowly

            settings = self.worker_init_fn, self.multiprocessing_context, self.timeout
            workers = Workers(job, self.dataset, self.num_workers, *settings)
            results = workers.map(tasks, max(self.prefetch, 2 * self.num_workers))
        else:
            depth = 0 if tracing.scope else self.prefetch
            results = self._prefetcher.map(job.load, tasks, depth, self._delays_thread)
        with closing(results):
            yield from takewhile(lambda result: result is not None, results)

    def state_dict(self) -> dict[str, int]:
        """The position: the epoch, and how many of its batches have been handed out.

        It is the same on every rank, and can be loaded with another number of ranks.
        """
        position = {"epoch": self.epoch, "batch": self._batch, "seed": self.seed}
        position |= self._division() | {"draws": Draws(self._draws)}
        return position | (
            {"checksum": self._checksum} if self._streamed or self._sampled() else {}
        )

    def _division(self) -> dict[str, int]:
        length = len(self._source) if isinstance(self._source, Sized) else 0
        return {"length": length, "batch_size": self.batch_size or 0, "shuffle": self.shuffle}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position, in the saved order.

        Raises:
            ValueError: If the position is within an epoch that had another length, `batch_size` or
                `shuffle`.
        """
        name = "DataLoader.load_state_dict"
        if missing := self.state_dict().keys() - state_dict.keys() - {"draws"}:
            raise ValueError(f"{name}: the state lacks {sorted(missing)}")
        epoch, batch, seed = (
            whole_number(name, k, state_dict[k], 0) for k in ("epoch", "batch", "seed")
        )
        for key, value in self._division().items():
            if batch and state_dict[key] != value:
                raise ValueError(
                    f"{name}: cannot go on within an epoch that had {key}={state_dict[key]}, "
                    f"with {key}={value}"
                )
        if batch and "checksum" in state_dict.keys() - self.state_dict().keys():
            raise ValueError(f"{name}: the epoch had a sampler or an iterable data set")
        self._draws, self._checksum = (
            whole_number(name, k, state_dict.get(k, 0), 0) for k in ("draws", "checksum")
        )
        self._seed, self._followed = seed, current().family.seed
        self._move(epoch, batch, begun=False)


def _tag(epoch: int, batch: int) -> int:
    """The high half of a checksum: the position that it is for. At any other it is ignored."""
    return derive(epoch, batch) >> 33 << 32


def _extend(crc: int, mark: Any) -> int:
    return zlib.crc32(repr(mark.tolist() if isinstance(mark, np.ndarray) else mark).encode(), crc)
