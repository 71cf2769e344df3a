"""The default generator in threads, forked children and data sets, and saving it."""

import multiprocessing
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_processes import launch, needs_mpi

import pullback as pb
from pullback import nn, optim
from pullback.data import DataLoader

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")


def draw(rng=None):
    return pb.random.uniform(dtype=pb.float64, rng=rng)


def mask():
    return nn.dropout(pb.ones(128), 0.5)


@pytest.fixture
def hasty_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def in_thread(f):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result()


def in_child(f):
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    (child := context.Process(target=lambda: queue.put(f()))).start()
    child.join(60)
    assert child.exitcode == 0
    return queue.get()


@pytest.mark.parametrize(
    "f",
    [draw, mask, pb.jit(mask), lambda: pb.grad(lambda x: pb.sum(x * mask()))(pb.ones(128))],
    ids=["draw", "dropout", "jit", "grad"],
)
def test_threads_never_repeat_a_draw(f, hasty_threads):
    def some(_=None):
        return [str(f().tolist()) for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        others = pool.map(some, range(4))
        assert len({x for found in (some(), *others) for x in found}) == 125


def test_threads_that_share_a_generator_lose_no_count(hasty_threads):
    shared, alone = pb.random.Generator(1), pb.random.Generator(1)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: draw(shared).item(), range(200)))
    assert sorted(found) == sorted(draw(alone).item() for _ in range(200))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("apart", [in_thread, pytest.param(in_child, marks=needs_fork)])
def test_threads_and_children_differ_and_follow_the_seed(apart):
    def run(seed, f=lambda: draw().item()):
        pb.random.seed(seed)
        return [apart(f), apart(f), apart(lambda: apart(f)), f()]

    first, jitted = run(1), pb.jit(draw)
    assert first == run(1) and len({*first, *run(2)}) == 8
    jitted()
    assert first == run(1, lambda: jitted().item())
    assert apart(lambda: (pb.random.seed(1), draw().item())[1]) == first[-1]
    assert draw().item() not in first


def test_a_seed_reaches_threads_that_are_running():
    with ThreadPoolExecutor(1) as pool:
        found = [(pb.random.seed(seed), pool.submit(draw).result().item())[1] for seed in (1, 2, 1)]
    assert found[0] == found[2] != found[1]


def test_the_state_is_saved_and_restored(tmp_path):
    jitted = pb.jit(draw)
    jitted()
    state = pb.random.get_state()
    expected = [jitted().item() for _ in range(3)]
    pb.save(tmp_path / "alone", state)
    pb.save(tmp_path / "run", {"rng": state, "epoch": 1})
    nested = pb.load(tmp_path / "run", like={"rng": pb.random.get_state(), "epoch": 0})["rng"]
    for saved in (state, state, pb.load(tmp_path / "alone"), nested):
        pb.random.seed()
        pb.random.set_state(saved)
        assert [jitted().item(), draw().item(), jitted().item()] == expected
    before = pb.random.get_state()
    for bad in (3, {"key": 1}, {"key": 1, "count": 0.5}, {"key": 1, "count": -1}):
        with pytest.raises((TypeError, ValueError), match="set_state"):
            pb.random.set_state(bad)
    pb.testing.assert_close(pb.random.get_state(), before)


# Loaders


def order(loader):
    return [n for batch in loader for n in batch.tolist()]


def test_the_seed_decides_the_order_unless_the_loader_has_one():
    early = DataLoader(np.arange(30), 7, True)
    for seed in (1, 2):
        pb.random.seed(seed)
        expected = order(DataLoader(np.arange(30), 7, True, seed=seed))
        early.set_epoch(0)
        assert order(early) == order(DataLoader(np.arange(30), 7, True)) == expected
    assert order(DataLoader(np.arange(30), 7, True, seed=1)) != expected


@pytest.mark.parametrize("batches", [0, 2, 5])
def test_a_loaded_position_keeps_its_order_under_another_seed(batches):
    first, second = (DataLoader(np.arange(30), 7, True) for _ in range(2))
    pb.random.seed(1)
    rest = iter(first)
    for _ in range(batches):
        next(rest)
    state, expected = first.state_dict(), (order(rest), order(first))
    pb.random.seed(2)
    second.load_state_dict(state)
    assert (order(second), order(second)) == expected


@needs_mpi
def test_ranks_with_their_own_seeds_cut_up_one_order():
    code = (
        "import numpy as np, pullback as pb\n"
        "pb.random.seed(5 + (rank := pb.distributed.rank()))\n"
        "(x,) = pb.data.DataLoader(np.arange(20), 20, True, rank=rank, size=2)\n"
        "whole = pb.distributed.all_gather(x).ravel().tolist()\n"
        "rank or print(whole)"
    )
    done = launch(2, "-c", code)
    assert done.stdout.strip() == str(order(DataLoader(np.arange(20), 20, True, seed=5)))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_with_their_own_seeds_cut_up_one_order():
    def share(rank):
        pb.random.seed(rank)
        return order(DataLoader(np.arange(20), 20, True, rank=rank, size=2))

    assert sorted(in_child(lambda: share(0)) + in_child(lambda: share(1))) == list(range(20))


class Noisy:
    def __init__(self, source=draw):
        self.source, self.threads = source, set()

    def __len__(self):
        return 8

    def __getitem__(self, at):
        self.threads.add(threading.get_ident())
        return float(self.source())


OWN = pb.random.Generator()
SOURCES = {
    "default": draw,
    "jit": pb.jit(draw),
    "own": lambda: draw(OWN),
    "numpy": np.random.random,
    "python": random.random,
}


@pytest.mark.parametrize("name", SOURCES)
def test_prefetching_changes_no_draw(name):
    def run(prefetch):
        for seed in (pb.random.seed, np.random.seed, random.seed, OWN.seed):
            seed(3)
        loader, found = DataLoader(Noisy(source := SOURCES[name]), 2, prefetch=prefetch), []
        for stop in (4, 2, 4):
            for _, batch in zip(range(stop), loader, strict=False):
                found += [*batch.tolist(), float(source())]
        assert (len(loader.dataset.threads) > 1) == (prefetch > 0 and name in ("default", "jit"))
        return found

    assert run(0) == run(1) == run(3) and len(set(run(2))) == 30


def test_leaving_an_epoch_early_does_not_depend_on_timing():
    def run(pause):
        rng = np.random.default_rng(0)
        loader = DataLoader(Noisy(lambda: time.sleep(pause) or rng.random()), prefetch=3)
        return [next(iter(loader)).item() for _ in range(3)]

    assert run(0) == run(0.005) == np.random.default_rng(0).random(9, "d")[::4].astype("f").tolist()


def test_no_two_passes_over_a_data_set_draw_alike():
    one, other = (DataLoader(Noisy(), 2, True, seed=1, prefetch=2) for _ in range(2))
    found = [n for pair in zip(one, other, strict=True) for x in pair for n in x.tolist()]
    one.set_epoch(0)
    found += order(one)
    for rank in range(2):
        pb.random.seed(0)
        found += order(DataLoader(Noisy(), 2, rank=rank, size=2))
    assert len(set(found)) == 32


def test_a_loop_over_a_noisy_data_set_resumes(tmp_path):
    def rest(batches, loader):
        return [(x.tolist(), draw().item()) for epoch in (batches, loader) for x in epoch]

    first, second = DataLoader(Noisy(), 2, True, prefetch=2), DataLoader(Noisy(), 2, True)
    order(first)
    next(batches := iter(first))
    pb.save(tmp_path / "run", (first.state_dict(), pb.random.get_state()))
    expected = rest(batches, first)
    pb.random.seed()
    position, state = pb.load(tmp_path / "run", like=(second.state_dict(), pb.random.get_state()))
    second.load_state_dict(position)
    pb.random.set_state(state)
    assert rest(second, second) == expected


def test_fit_resumes_with_a_noisy_data_set_and_master_weights(tmp_path):
    class Failing(Noisy):
        left = -1

        def __getitem__(self, at):
            self.left -= 1
            if not self.left:
                raise OSError
            return np.float32([super().__getitem__(at)])

    def run(path, prefetch, left=-1):
        pb.random.seed(4)
        model, samples = nn.Linear(1, 8, dtype=pb.bfloat16), Failing()
        optimizer, samples.left = optim.Adam(model, 3e-4), left
        data = DataLoader(samples, 2, True, prefetch=prefetch)
        settings = {"checkpoint": tmp_path / path, "save_every": 1, "progress": False}

        def loss(model, x):
            return pb.mean(nn.dropout(model(x), 0.5) ** 2)

        pb.train.fit(model, optimizer, loss, data, epochs=3, **settings)
        return optimizer.state_dict()["state"]

    with pytest.raises(OSError):
        run("stopped", 2, 14)
    pb.testing.assert_close(run("stopped", 1), run("alone", 0), rtol=0, atol=0)
