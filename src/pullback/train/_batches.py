"""A run's batches. Every rank gets each one whole, and the same as the others."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import pullback as pb
from pullback.data import DataLoader
from pullback.distributed import broadcast, rank, size
from pullback.distributed._world import world
from pullback.random._generator import default as generator
from pullback.train._sketches import Sketch, differences, sketch, sketch_stored

MAX_RELOADS = 32  # a part of a batch that comes out the same so often is taken not to be random


class Batches:
    """The batches of a copy of `data`, the `loader`, which has a position of its own.

    `prefetching` says whether a thread may be loading while the last batch is in use, and
    `has_drawn` whether a reload has drawn from `pb.random`.
    """

    def __init__(self, name: str, data: Any) -> None:
        if not isinstance(data, DataLoader):
            raise TypeError(f"{name} must be a pb.data.DataLoader, not a {type(data).__name__}")
        if (data.rank, data.size) not in ((0, 1), (rank(), size())):
            raise ValueError(
                f"{name} is for rank {data.rank} of {data.size}, but this is rank {rank()} of "
                f"{size()}"
            )
        if not data:
            raise ValueError(f"{name} has no batches")
        self._name, self.loader = name, copy.copy(data)
        self.prefetching = self.has_drawn = self._begun = False
        # Only the default collation is sure to give shares that join up to the whole batch.
        plain = data._batching().collate is None and data._batched()
        self._in_shares = plain and type(data).__iter__ is DataLoader.__iter__
        self.loader.rank, self.loader.size = (rank(), size()) if self._in_shares else (0, 1)
        self.loader.set_epoch(data.epoch)
        if size() > 1:
            self._follow_first_rank(name)

    def __iter__(self) -> Iterator[Any]:
        return self._load() if size() == 1 else map(self._exchange, self._load())

    def _load(self) -> Iterator[Any]:
        """The first batch comes without a thread, whose draws would be blamed on the loss."""
        loader = self.loader
        _announce_epoch(loader)
        threaded = bool(loader.prefetch) and not loader.num_workers
        loader._delays_thread = not self._begun
        empty = not loader.state_dict()["batch"]
        for batch in loader:
            self.prefetching, self._begun, empty = threaded and self._begun, True, False
            yield batch
        if empty:
            raise ValueError(f"{self._name} has no batches")

    def _exchange(self, own: Any) -> Any:
        generator.count[...] = broadcast(generator.count)  # loading may have drawn on some ranks
        leaves, structure = pb.tree.flatten(own, _is_text)
        sent = [np.asarray(x.detach()) if isinstance(x, pb.Tensor) else x for x in leaves]
        if self._in_shares:
            shares = world().share("the next batch", sent if self.loader.weight else None)
            whole = list(map(_join, zip(*filter(None, shares), strict=True)))
        else:  # rank 0's, since loading may be random
            whole = world().run_on_first("the next batch", lambda: sent)
        pairs = zip(leaves, whole, strict=True)
        leaves = [pb.asarray(x) if isinstance(old, pb.Tensor) else x for old, x in pairs]
        return pb.tree.unflatten(structure, leaves)

    def _reload(self, epoch: int, batch: int) -> Iterator[Sketch]:
        """Load one whole batch again and again, on the side, with other draws each time."""
        loader = copy.copy(self.loader)
        loader.rank, loader.size, loader.prefetch = 0, 1, 0
        position, count = loader.state_dict() | {"epoch": epoch, "batch": batch}, generator.count
        for turn in range(MAX_RELOADS):
            before, draws = pb.copy(count), turn << 32
            count[...] = draws
            loader.load_state_dict(position | {"draws": draws})
            _announce_epoch(loader)
            try:
                loaded = next(iter(loader))
                self.has_drawn |= count.item() != draws
            finally:
                count[...] = before
            yield sketch(loaded)

    def find_steady(self, epoch: int, batch: int, first: Sketch, suspects: set[int]) -> set[int]:
        """Those of the `suspects`, arrays of a batch, which are like `first` at each reload."""
        reloads = self._reload(epoch, batch)
        while suspects and (again := next(reloads, None)) is not None:
            suspects = suspects - differences(first, again)
        return suspects

    def _follow_first_rank(self, name: str) -> None:
        """Take the order of rank 0, and raise unless all ranks have its data."""
        share, loader = partial(world().share, f"comparing {name}"), self.loader
        state, stored = loader.state_dict(), sketch_stored(loader.dataset)
        batches = loader._count_batches()
        sizes = state["length"], loader.batch_size, batches, loader.shuffle
        states, all_sizes, all_stored = zip(*share((state, sizes, stored)), strict=True)
        loader.load_state_dict(states[0])
        differ = len(set(all_sizes)) > 1 or any(differences(all_stored[0], x) for x in all_stored)
        last = 0 if loader._streamed or not batches else batches - 1  # a stream cannot seek
        for batch in sorted({0, (last + 1) // 2, last}):
            if not (differ or (stored and self._in_shares)):
                found = share(next(self._reload(0, batch)))
                suspects = set[int]().union(*(differences(found[0], x) for x in found))
                steady = share(self.find_steady(0, batch, found[rank()], suspects))
                differ = bool(set.intersection(*steady))
        if differ:
            raise ValueError(
                f"{name} is different on different ranks. Give every rank the same whole data set "
                "and batch_size, since each batch is divided here; seed whatever makes or splits "
                "the data alike on all ranks."
            )


def _announce_epoch(loader: DataLoader) -> None:
    """Call `set_epoch` on what shuffles by it, as a loop that was written by hand would."""
    batches, stream = loader.batch_sampler, loader.dataset if loader._streamed else None
    for part in (stream, loader.sampler, batches, getattr(batches, "sampler", None)):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(loader.epoch)


def _is_text(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(isinstance(item, str | bytes) for item in x)


def _join(shares: tuple[Any, ...]) -> Any:
    if isinstance(shares[0], list):
        return [item for share in shares for item in share]
    return np.concatenate(shares)
