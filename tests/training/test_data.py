import threading

import numpy as np
import pytest

import pullback as pb
from pullback.data import DataLoader, Subset, TensorDataset, random_split

NUMBERS = np.arange(11)


def epoch(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize(
    "source", [NUMBERS, list(NUMBERS), pb.asarray(NUMBERS), range(11)], ids=type
)
@pytest.mark.parametrize("prefetch", [0, 2, 9])
def test_batches_in_order(source, prefetch):
    assert epoch(DataLoader(source, 4, prefetch=prefetch)) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9, 10],
    ]
    assert len(epoch(DataLoader(source, 4, drop_last=True, prefetch=prefetch))) == 2


def test_each_epoch_and_seed_has_its_own_order():
    pb.random.seed(0)
    loader = DataLoader(NUMBERS, 11, shuffle=True)
    orders = [epoch(loader), epoch(loader), epoch(DataLoader(NUMBERS, 11, True, seed=1))]
    assert len(set(map(str, orders))) == 3
    assert all(sorted(order) == list(NUMBERS) for (order,) in orders)
    assert epoch(DataLoader(NUMBERS, 11, shuffle=True)) == orders[0]


def test_the_order_never_changes():
    """Saved positions count on it."""
    assert epoch(DataLoader(NUMBERS, 11, True, seed=0)) == [[4, 6, 7, 2, 0, 3, 5, 10, 9, 8, 1]]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_ranks_share_every_batch(size):
    loaders = [DataLoader(NUMBERS, 4, True, rank=rank, size=size) for rank in range(size)]
    for whole, *shares in zip(DataLoader(NUMBERS, 4, True), *loaders, strict=True):
        pairs = [(x.tolist(), loader.weight) for x, loader in zip(shares, loaders, strict=True)]
        assert [n for x, weight in pairs if weight for n in x] == whole.tolist()
        assert sum(np.mean(x) * w for x, w in pairs) == pytest.approx(np.mean(whole.tolist()))


def test_a_saved_position_ignores_what_was_prefetched():
    first, second = DataLoader(NUMBERS, 2, True, seed=3, prefetch=3), DataLoader(NUMBERS, 2, True)
    epoch(first)
    next(batches := iter(first))
    second.load_state_dict(position := first.state_dict())
    assert (epoch(second), epoch(second)) == (epoch(batches), epoch(first))
    with pytest.raises(ValueError, match="had batch_size=2"):
        DataLoader(NUMBERS, 3, True).load_state_dict(position)


def test_samples_are_joined_leaf_by_leaf():
    samples = [{"x": np.full(2, n, np.float16), "pair": (n, str(n))} for n in range(2)]
    (batch,) = DataLoader(samples, 2)
    assert (batch["x"].tolist(), batch["x"].dtype) == ([[0, 0], [1, 1]], pb.float16)
    assert (batch["pair"][0].tolist(), list(batch["pair"][1])) == ([0, 1], ["0", "1"])
    with pytest.raises(ValueError, match="shape"):
        epoch(DataLoader([np.ones(2), np.ones(3)], 2))


def test_an_error_while_prefetching_reaches_the_loop_and_ends_the_thread():
    with pytest.raises(ZeroDivisionError):
        epoch(DataLoader(NUMBERS, 2, collate_fn=lambda samples: 1 / 0, prefetch=2))
    assert not [thread for thread in threading.enumerate() if "pullback-data" in thread.name]


def test_subsets():
    parts = random_split(TensorDataset(NUMBERS, -NUMBERS), [0.5, 0.5])
    batches = [batch for part in parts for batch in DataLoader(part, 11)]
    assert sorted(n for x, _ in batches for n in x.tolist()) == list(NUMBERS)
    assert all(pb.all(x == -y) for x, y in batches)
    assert epoch(DataLoader(Subset(NUMBERS, [-1, 2]), 2)) == [[10, 2]]
    with pytest.raises(IndexError, match="11 is out of range"):
        Subset(NUMBERS, [11])
    with pytest.raises(ValueError, match="one length"):
        TensorDataset(NUMBERS, NUMBERS[1:])
