"""Loading one batch, which is the same work in the caller, on a thread and in a worker."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._support.heap import find_generators
from pullback.data._collate import collate_rows, convert, default_collate
from pullback.data._datasets import Collate, Columns, Subset, is_hugging_face
from pullback.data._samplers import group
from pullback.data._seeding import (
    KINDS,
    CopiedGenerators,
    PrivateStream,
    seed_globals,
    snapshot_globals,
)
from pullback.random._streams import Stream, derive, using


class WorkerInfo:
    def __init__(self, id: int, num_workers: int, seed: int, dataset: Any) -> None:
        self.id, self.num_workers, self._seed, self.dataset = id, num_workers, seed, dataset

    @property
    def seed(self) -> int:
        ThisProcess.knows_seed = True  # which counts as a draw, so the next epoch gets another
        return self._seed


class ThisProcess:
    """The worker that it is, and what the user's code has learnt of that."""

    worker: WorkerInfo | None = None
    knows_share = knows_seed = False


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and copy of the `dataset`; else None.

    An iterable data set that calls this before its first sample has to yield only this worker's
    share. `seed` has 32 bits, and differs between workers and between epochs.

    >>> class Numbers(pb.data.IterableDataset):
    ...     def __iter__(self):
    ...         info = pb.data.get_worker_info()
    ...         return iter(range(info.id, 4, info.num_workers) if info else range(4))
    >>> list(Numbers())
    [0, 1, 2, 3]
    """
    ThisProcess.knows_share = True
    return ThisProcess.worker


class Loaded(NamedTuple):
    batch: Any
    samples: int
    weight: float
    drew: bool = False
    indices: Any = None
    worker: int = 0  # the one that read an iterable data set


class Batching(NamedTuple):
    """How samples become a rank's share of a batch. A `collate` of None is the default."""

    collate: Collate | None
    batched: bool
    rank: int
    size: int

    @staticmethod
    def of(source: Any, collate: Collate | None, batched: bool, rank: int, size: int) -> "Batching":
        if collate is None and batched and is_hugging_face(source):
            collate = collate_rows
        return Batching(collate, batched, rank, size)

    def share(self, items: Any) -> tuple[Any, float]:
        """This rank's items and their fraction of all. An empty share gets the first item."""
        low, high = (-(-r * len(items) // self.size) for r in (self.rank, self.rank + 1))
        return items[low:high] if high > low else items[:1], (high - low) / len(items)

    def join(self, samples: list[Any]) -> Any:
        if self.batched:
            return (self.collate or default_collate)(samples)
        return (self.collate or convert)(samples[0])

    def count_samples(self, items: Any, batch: Any) -> int:
        """What comes unbatched is as a rule a batch already, which its first tensor measures."""
        if self.batched:
            return len(items)
        return next((len(x) for x in pb.tree.leaves(batch) if getattr(x, "shape", ())), 1)


class Job:
    """An epoch's loading. Its random streams derive from `origin`, which is None in a trace."""

    def __init__(self, source: Any, batching: Batching, origin: tuple[int, ...] | None) -> None:
        self.source, self.batching, self.origin = source, batching, origin
        self.worker: int | None = None  # the number of the one that this runs in
        self.copies = CopiedGenerators([])

    def find_copies(self) -> None:
        """Look for the generators that a worker has to seed for each batch."""

    def load(self, task: Any) -> Loaded | None:
        """None says that there are no more batches."""
        raise NotImplementedError

    def _run_seeded(self, name: tuple[int, ...], *work: Any) -> Loaded:
        """Each batch draws from streams of its own, so it is no matter when or where it loads."""
        if self.origin is None:
            return self._make(*work)
        with using(stream := Stream(key := derive(*self.origin, *name))):
            if self.worker is None:
                loaded = self._make(*work)
                return loaded._replace(drew=True) if stream.used else loaded
            seed_globals(key)
            self.copies.reseed(key)
            before = snapshot_globals(), self.copies.snapshot()
            loaded = self._make(*work)
        changed = before != (snapshot_globals(), self.copies.snapshot())
        return loaded._replace(drew=stream.used or changed or ThisProcess.knows_seed)

    def _make(self, items: Any) -> Loaded:
        raise NotImplementedError


class IndexedJob(Job):
    def find_copies(self) -> None:
        self.copies = CopiedGenerators(find_generators(KINDS))

    def load(self, task: tuple[int, Any]) -> Loaded:
        number, indices = task
        return self._run_seeded((number,), indices)

    def _make(self, items: Any) -> Loaded:
        own, weight = self.batching.share(items)
        batch = self._fetch(own)
        return Loaded(batch, self.batching.count_samples(items, batch), weight, indices=items)

    def _fetch(self, indices: Any) -> Any:
        """A subclass with its own indexing gets no shortcut."""
        dataset, batching = self.source, self.batching
        if isinstance(indices, np.ndarray):
            while type(dataset).__getitem__ is Subset.__getitem__:
                dataset, indices = dataset._source, dataset.indices[indices]
            plain = batching.collate is None and batching.batched
            if plain and type(dataset).__getitem__ is Columns.__getitem__:
                return dataset[indices]
            indices = indices.tolist()
        if batching.batched and getattr(type(dataset), "__getitems__", None):
            return batching.join(dataset.__getitems__(indices))
        return batching.join([dataset[index] for index in indices])


class StreamedJob(Job):
    """The data set's own generators are left alone: workers may count on shuffling alike."""

    def __init__(
        self, source: Any, batching: Batching, origin: tuple[int, int], step: int, drop_last: bool
    ) -> None:
        super().__init__(source, batching, origin)
        self._key, self._step, self._drop_last = origin[0], step, drop_last
        self._batches: Iterator[list[Any]] | None = None
        self._done = 0

    def load(self, task: Any) -> Loaded | None:
        worker = self.worker or 0
        if self._batches is None:
            self._stream = PrivateStream(derive(self._key, worker))
            self._batches = group(self._read(worker), self._step, self._drop_last)
        with self._stream.active():
            samples = next(self._batches, None)
        if samples is None:
            return None
        self._done += 1
        loaded = self._run_seeded((worker, self._done), samples)
        drew = loaded.drew or self._stream.used or self._stream.drew_globals
        return loaded._replace(drew=drew, worker=worker)

    def _read(self, worker: int) -> Iterator[Any]:
        """A data set that does not divide itself is left to worker 0, so no sample comes twice."""
        for sample in self.source:
            if worker and not ThisProcess.knows_share:
                return
            yield sample

    def _make(self, items: Any) -> Loaded:
        own, weight = self.batching.share(items)
        batch = self.batching.join(own)
        return Loaded(batch, self.batching.count_samples(items, batch), weight)
