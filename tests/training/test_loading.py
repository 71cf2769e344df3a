"""Samplers, iterable data sets and workers."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim
from pullback.data import DataLoader

forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
HELD = np.random.default_rng(0), random.Random(0), pb.random.Generator(0)


@pytest.fixture(autouse=True)
def _no_process_is_left():
    yield
    assert not multiprocessing.active_children()


def epoch(loader):
    return [batch.tolist() for batch in loader]


def flat(loader):
    return [x for batch in loader for x in batch.tolist()]


def forked(dataset, batch_size=1, workers=2, **settings):
    return DataLoader(
        dataset, batch_size, num_workers=workers, multiprocessing_context="fork", **settings
    )


class Calls(data.Dataset):
    def __init__(self, f, count=6):
        self.f, self.count = f, count

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        return self.f(at)


class Stream(data.IterableDataset):
    def __init__(self, f):
        self.f = f

    def __iter__(self):
        yield from self.f()


def noise(_=None):
    return np.array([pb.random.uniform(dtype=pb.float64), np.random.random(), random.random()])


def held_noise(_):
    own = pb.random.uniform(dtype=pb.float64, rng=HELD[2]).item()
    return np.array([HELD[0].random(), HELD[1].random(), own])


def divided(items):
    info = data.get_worker_info()
    return items[info.id :: info.num_workers] if info else items


def test_concatenation():
    both = data.TensorDataset(np.arange(2)) + [] + data.Subset((np.arange(9),), [7, 5])  # noqa: RUF005
    assert [x.tolist() for (x,) in DataLoader(both, 3)] == [[0, 1, 7], [5]]
    assert both[-1][0].item() == 5
    with pytest.raises(IndexError, match="4 is out of range"):
        both[4]
    with pytest.raises(TypeError, match="__getitem__"):
        data.ConcatDataset([Stream(list)])


# Samplers


def test_samplers_pick_the_samples():
    tens = np.arange(7) * 10
    assert epoch(DataLoader(tens, 2, sampler=pb.asarray([3, 1, 3]))) == [[30, 10], [30]]
    assert epoch(DataLoader(tens, batch_sampler=[[6], np.array([0, 2])])) == [[60], [0, 20]]
    assert epoch(DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a"])) == [[2, 1]]
    batches = data.BatchSampler(data.SequentialSampler((tens, tens)), 3, True)
    assert (list(batches), len(DataLoader(tens, batch_sampler=batches))) == (
        [[0, 1, 2], [3, 4, 5]],
        2,
    )
    assert epoch(DataLoader(tens, None, sampler=batches)) == [[0, 10, 20], [30, 40, 50]]
    endless = DataLoader(tens, 2, sampler=Stream(lambda: itertools.cycle([1, 2, 3])))
    assert endless and epoch(itertools.islice(endless, 2)) == [[10, 20], [30, 10]]
    shares = (DataLoader(tens, 3, sampler=[5, 4, 3], rank=r, size=2) for r in range(2))
    assert list(map(flat, shares)) == [[50, 40], [30]]


def test_random_samplers_have_their_distributions():
    pb.random.seed(0)
    weights = np.array([1, 0, 3, 4])
    drawn = list(data.WeightedRandomSampler(pb.asarray(weights), 20_000))
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, weights / 8, atol=0.015)
    orders = [list(data.WeightedRandomSampler(weights, 3, False)) for _ in range(150)]
    assert all(sorted(order) == [0, 2, 3] for order in orders)
    np.testing.assert_allclose(np.bincount([x[0] for x in orders]) / 150, weights / 8, atol=0.1)
    drawn = list(data.RandomSampler(range(4), True, 20_000))
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, 0.25, atol=0.015)
    first, second = (data.RandomSampler(range(20), generator=pb.random.Generator(1)) for _ in "ab")
    assert (order := list(first)) == list(second) != list(first) and sorted(order) == [*range(20)]


SAMPLERS = {
    "random": lambda: data.RandomSampler(range(12)),
    "generator": lambda: data.RandomSampler(range(12), generator=HELD[2]),
    "subset": lambda: data.SubsetRandomSampler(np.arange(12)),
    "weighted": lambda: data.WeightedRandomSampler(np.ones(12), 12),
    "numpy": lambda: Stream(lambda: (np.random.randint(12) for _ in range(12))),
    "python": lambda: Stream(lambda: random.sample(range(12), 12)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampled_order_follows_the_seed_and_resumes(name):
    def make(**settings):
        return DataLoader(np.arange(12), 3, sampler=SAMPLERS[name](), **settings)

    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    first = make(seed=1)
    orders = [flat(first), flat(first), flat(make(seed=2))]
    assert len(set(map(str, orders))) == 3 and flat(make(seed=1, prefetch=2)) == orders[0]
    next(batches := iter(first))
    (second := make()).load_state_dict(first.state_dict())
    assert (flat(second), flat(second)) == (flat(batches), flat(first))
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def test_a_sampler_that_cannot_repeat_itself_does_not_resume():
    rng = np.random.default_rng(0)
    loader = DataLoader(np.arange(12), 3, sampler=Stream(lambda: rng.permutation(12)))
    next(iter(loader))
    loader.load_state_dict(state := loader.state_dict())
    with pytest.raises(ValueError, match="the sampler gives other indices"):
        next(iter(loader))
    assert loader.state_dict() == state
    with pytest.raises(ValueError, match="had a sampler"):
        DataLoader(np.arange(12), 3).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), "both set the order"),
        (lambda: DataLoader([1], 2, batch_sampler=[[0]]), "no batch_size"),
        (lambda: DataLoader(Stream(list), shuffle=True), "has to shuffle itself"),
        (lambda: DataLoader(x for x in [1]), "for each epoch"),
        (lambda: DataLoader([1], sampler=iter([0])), "for each epoch"),
        (lambda: DataLoader([1], None, drop_last=True), "makes no batches"),
        (lambda: DataLoader([1], num_workers=-1), "num_workers must be 0 or more"),
        (lambda: list(DataLoader([1], batch_sampler=[0])), "lists of indices"),
        (lambda: len(DataLoader(Stream(list))), "no __len__"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), "not negative"),
        (lambda: data.WeightedRandomSampler([1, 0], 2, False), "at least 2 weights"),
        (lambda: data.RandomSampler([1], generator=HELD[0]), "pb.random.Generator"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


# Iterable data sets


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_iterable_in_batches(prefetch):
    numbers = Stream(lambda: range(5))
    assert epoch(DataLoader(numbers, 2, prefetch=prefetch)) == [[0, 1], [2, 3], [4]]
    assert epoch(DataLoader(numbers, 2, drop_last=True, prefetch=prefetch)) == [[0, 1], [2, 3]]
    ready = DataLoader(Stream(lambda: [{"x": np.ones((3, 2)), "name": "a"}]), None)
    (batch,) = ready
    assert (type(batch["x"]), batch["name"], ready.samples) == (pb.Tensor, "a", 3)


def test_ranks_with_their_own_seeds_cut_up_one_stream():
    def share(rank):
        pb.random.seed(rank)
        return flat(DataLoader(Stream(lambda: np.random.permutation(8)), 4, rank=rank, size=2))

    assert sorted(share(0) + share(1)) == list(range(8))


@forks
def test_workers_give_each_sample_of_an_iterable_once():
    assert epoch(forked(Stream(lambda: range(5)), 2)) == [[0, 1], [2, 3], [4]]
    loader = forked(Stream(lambda: divided(range(7))), 2, 3)
    assert epoch(loader) == [[0, 3], [1, 4], [2, 5], [6]]
    list(itertools.islice(loader, 2))
    (other := DataLoader(loader.dataset, 2)).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="another number of workers"):
        list(other)


# Workers


@forks
@pytest.mark.parametrize(
    ("dataset", "counts"),
    [
        (Calls(noise), (1, 2)),
        (Calls(held_noise), (1, 2)),
        (Calls(lambda at: noise()[:1]), (0, 2)),
        (Stream(lambda: map(noise, range(6))), (0, 2)),
        (Stream(lambda: map(noise, divided(range(6)))), (2, 2)),
    ],
    ids=["globals", "held", "pullback", "iterable", "divided"],
)
def test_draws_are_distinct_and_repeat_and_resume(dataset, counts):
    pb.random.seed(1)
    loader = forked(dataset, 2, counts[0])
    expected = flat(loader) + flat(loader)
    assert len(np.unique(expected)) == np.size(expected)
    pb.random.seed(1)
    found = flat(loader := forked(dataset, 2, counts[1])) + next(iter(loader)).tolist()
    position, state = loader.state_dict(), pb.random.get_state()
    pb.random.seed(2)
    assert not np.isin(next(iter(loader)).tolist(), expected).any()
    (resumed := forked(dataset, 2, counts[0])).load_state_dict(position)
    pb.random.set_state(state)
    assert found + flat(resumed) == expected


@forks
def test_draws_are_distinct_after_gc_freeze():
    gc.freeze()
    try:
        drawn = flat(forked(Calls(held_noise)))
    finally:
        gc.unfreeze()
    assert len(np.unique(drawn)) == np.size(drawn)


@forks
def test_workers_run_side_by_side_and_know_who_they_are():
    barrier, started = multiprocessing.get_context("fork").Barrier(2, timeout=30), []

    def sample(at):
        barrier.wait()
        info = data.get_worker_info()
        return np.array([info.id, *started, info.num_workers, len(info.dataset), info.seed])

    loader = forked(Calls(sample, 2), worker_init_fn=started.append)
    rows = flat(loader) + flat(loader)
    assert [row[:4] for row in rows] == [[0, 0, 2, 2], [1, 1, 2, 2]] * 2
    assert len({row[4] for row in rows}) == 4 and data.get_worker_info() is None


@forks
def test_batches_arrive_whole():
    large = np.arange(300_000, dtype=np.float32).reshape(2, -1)
    batch = {
        "large": pb.asarray(large).T,
        "half": pb.ones(2, dtype=pb.bfloat16),
        "none": pb.ones(0),
    }
    (found,) = forked([0], workers=1, collate_fn=lambda _: (batch, large, "text"))
    pb.testing.assert_close(found[:2], (batch, large), rtol=0, atol=0)
    assert (type(found[1]), found[2]) == (np.ndarray, "text")
    found[1][0] = 0  # it is writable


class OddError(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def fail_oddly():
    raise OddError(1, 2)


@forks
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: {}["label"], KeyError, r'(?s)worker 1 raised.*in <lambda>.*\{\}\["label"\]'),
        (fail_oddly, RuntimeError, r"(?s)in fail_oddly.*OddError: 1 and 2"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "worker 1 died.*signal 9"),
        (lambda: os._exit(3), RuntimeError, "worker 1 exited.*status 3"),
    ],
)
def test_a_failure_reaches_the_loop_in_its_turn(fault, kind, message):
    batches = iter(forked(Calls(lambda at: fault() if at == 1 else at)))
    assert next(batches).item() == 0
    with pytest.raises(kind, match=message):
        next(batches)


@forks
def test_busy_workers_end_with_the_loop():
    slow = Calls(lambda at: time.sleep(600 * at) or at)
    for _ in forked(slow):
        assert len(multiprocessing.active_children()) == 2
        break
    assert not multiprocessing.active_children()
    with pytest.raises(ZeroDivisionError):
        _ = [1 / 0 for _ in forked(slow)]
    assert not multiprocessing.active_children()
    with pytest.raises(TimeoutError, match=r"within 0\.05 s"):
        list(forked(slow, timeout=0.05))


SLEEPERS = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
import time, pullback as pb
def collate(samples):
    time.sleep(600 * samples[0])
settings = {"num_workers": 2, "multiprocessing_context": "fork"}
for _ in pb.data.DataLoader(range(4), collate_fn=collate, **settings):
    print("loading", flush=True)
"""


@forks
@pytest.mark.parametrize("interrupt", [True, False])
def test_workers_do_not_outlive_their_parent(interrupt):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SLEEPERS], start_new_session=True, **pipes) as run:
        assert run.stdout.readline() == "loading\n"
        os.killpg(run.pid, signal.SIGINT) if interrupt else run.kill()
        _, errors = run.communicate(timeout=60)  # the pipes stay open while a worker lives
    assert errors.splitlines().count("KeyboardInterrupt") == interrupt


def test_spawned_workers():
    with pb.config(default_float="float64"):
        (x,) = DataLoader([0.1, 0.2], 2, num_workers=1, multiprocessing_context="spawn")
    assert x.tolist() == [0.1, 0.2]


def fitted(path, loader, fails_at=None):
    """The weights after two epochs. The second one fails at its batch `fails_at`."""
    pb.random.seed(4)
    model = nn.Linear(3, 1)

    class Failing(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                if (self.epoch, self.state_dict()["batch"]) == (1, fails_at):
                    raise OSError
                yield batch

    def loss(model, x):
        return pb.mean(nn.dropout(model(pb.astype(x, pb.float32)), 0.5) ** 2)

    loader.__class__ = Failing
    settings = {"checkpoint": path, "save_every": 1, "progress": False}
    pb.train.fit(model, optim.SGD(model, 0.1), loss, loader, epochs=2, **settings)
    return model.state_dict()


@forks
def test_fit_resumes_with_a_sampler_and_workers(tmp_path):
    class ByEpoch(data.Sampler):
        def __len__(self):
            return 6

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.random.permutation(6) + self.epoch)

    def make(workers):
        return forked(Calls(lambda at: noise() + at, 7), 2, workers, sampler=ByEpoch())

    with pytest.raises(OSError):
        fitted(tmp_path / "stopped", make(2), fails_at=2)
    expected = fitted(tmp_path / "alone", make(2))
    pb.testing.assert_close(fitted(tmp_path / "stopped", make(1)), expected, rtol=0, atol=0)


@forks
def test_fit_resumes_with_an_iterable_of_unknown_length(tmp_path):
    def make(workers):
        return forked(Stream(lambda: map(noise, range(6))), 2, workers)

    with pytest.raises(OSError):
        fitted(tmp_path / "stopped", make(1), fails_at=2)
    expected = fitted(tmp_path / "alone", make(0))
    pb.testing.assert_close(fitted(tmp_path / "stopped", make(0)), expected, rtol=0, atol=0)
