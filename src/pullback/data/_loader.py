"""The loader: order, shares of ranks, position and prefetching."""

import multiprocessing
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from pullback._array.arguments import whole_number
from pullback._tensor.scope import tracing
from pullback.data._datasets import Collate, fetch, indexable, permutation
from pullback.data._prefetch import Prefetcher
from pullback.distributed._world import world
from pullback.random._generator import advance, default
from pullback.random._streams import Seed, Stream, current, derive, using


class Draws(int):
    """The default generator's count at the start of an epoch. Older states lack it."""

    _optional = True


class DataLoader:
    """Batches of tensors, one epoch for each iteration over it.

    `dataset` is an array, a tuple or dict of arrays of one length, or anything with `__len__` and
    `__getitem__`, whose samples `collate_fn` joins. The shuffled order depends only on `epoch` and
    `seed`, which by default is the latest given to `pb.random.seed`, or else 0. A thread keeps
    `prefetch` batches ready, which changes no draw from `pb.random`. Data on a GPU gives batches
    there; other batches have no device, as NumPy's arrays have none.

    With `size` ranks, each gets its share of every batch of `batch_size`. After each batch,
    `samples` is the size of the whole batch and `weight` the fraction of it in this share: the
    weighted sum of the ranks' means is the mean over the batch. A rank whose share is empty gets
    a copy of another's sample, with weight 0.

    >>> for x, y in pb.data.DataLoader((np.arange(5), np.ones((5, 3))), batch_size=2):
    ...     print(x.tolist(), y.shape)
    [0, 1] (2, 3)
    [2, 3] (2, 3)
    [4] (1, 3)
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        seed: int | None = None,
        prefetch: int = 0,
        rank: int = 0,
        size: int = 1,
    ) -> None:
        self.dataset, self._source = dataset, indexable("DataLoader", dataset)
        self.batch_size = whole_number("DataLoader", "batch_size", batch_size, 1)
        self.shuffle, self.drop_last, self.collate_fn = bool(shuffle), bool(drop_last), collate_fn
        self.seed = seed
        self.prefetch = whole_number("DataLoader", "prefetch", prefetch, 0)
        self.rank = whole_number("DataLoader", "rank", rank, 0)
        self.size = whole_number("DataLoader", "size", size, self.rank + 1)
        self.samples, self.weight = 0, 1.0
        self._draws, self._prefetcher = 0, Prefetcher()
        self.set_epoch(0)

    @property
    def seed(self) -> int:
        """That of the order. One that follows `pb.random.seed` changes only between epochs."""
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
        return self.shuffle and not self._has_seed and not isolated

    def __len__(self) -> int:
        """The number of batches in an epoch, which is the same on every rank."""
        full, rest = divmod(len(self._source), self.batch_size)
        return full + bool(rest and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration go through the whole of this epoch."""
        self._move(whole_number("DataLoader", "epoch", epoch, 0), 0, begun=False)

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
        count, step = len(self._source), self.batch_size
        order = permutation(count, self.seed, epoch) if self.shuffle else None

        def load(batch: int) -> tuple[Any, int, float]:
            first, samples = batch * step, min(step, count - batch * step)
            low, high = (first - (-r * samples // self.size) for r in (self.rank, self.rank + 1))
            places = np.arange(low, high) if high > low else np.array([first])
            indices = places if order is None else order[places]
            return fetch(self._source, indices, self.collate_fn), samples, (high - low) / samples

        with closing(self._load_each(load, range(start, len(self)))) as loaded:
            for done, (batch, self.samples, self.weight) in enumerate(loaded, start + 1):
                self._move(epoch, done, begun=True)
                yield batch
        self._move(epoch + 1, 0, begun=False)

    def _load_each(self, load: Callable[[int], Any], batches: range) -> Generator[Any, None, None]:
        """Each batch draws from a stream of its own, so it is no matter when it is loaded."""
        if tracing.scope:  # the draws are part of the program
            yield from map(load, batches)
            return
        if not batches.start:
            self._draws = default.count.item()
        origin = default.key.item(), self._draws, self.rank

        def load_apart(batch: int) -> tuple[Any, bool]:
            with using(stream := Stream(derive(*origin, batch))):
                return load(batch), stream.used

        with closing(self._prefetcher.map(load_apart, batches, self.prefetch)) as loaded:
            for result, drew in loaded:
                if drew:
                    advance(default)  # so that the next epoch, or loader, gets other streams
                yield result

    def state_dict(self) -> dict[str, int]:
        """The position: the epoch, and how many of its batches have been handed out.

        It is the same on every rank, and can be loaded with another number of ranks.
        """
        position = {"epoch": self.epoch, "batch": self._batch, "seed": self.seed}
        return position | self._division() | {"draws": Draws(self._draws)}

    def _division(self) -> dict[str, int]:
        return {"length": len(self._source), "batch_size": self.batch_size, "shuffle": self.shuffle}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position, in the saved order."""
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
        self._draws = whole_number(name, "draws", state_dict.get("draws", 0), 0)
        self._seed, self._followed = seed, current().family.seed
        self._move(epoch, batch, begun=False)
