"""Where tensors are, what moves them, and what goes wrong."""

import copy
import gc
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import assert_as_on_the_processor, computed, floats, on
from numerics import line_of, same

import pullback as pb
from pullback import nn
from pullback._runtime.execute import gpu

MAKERS = {
    "asarray": lambda **k: pb.asarray([1, 2], **k),
    "full": lambda **k: pb.full(3, 2.5, **k),
    "arange": lambda **k: pb.arange(5, **k),
    "linspace": lambda **k: pb.linspace(0, 1, 5, **k),
    "eye": lambda **k: pb.eye(3, **k),
    "fftfreq": lambda **k: pb.fft.fftfreq(6, **k),
    "uniform": lambda **k: pb.random.uniform(99, **k),
    "normal": lambda **k: pb.random.normal(99, **k),
    "truncated_normal": lambda **k: pb.random.truncated_normal(99, **k),
    "exponential": lambda **k: pb.random.exponential(99, **k),
    "gumbel": lambda **k: pb.random.gumbel(99, **k),
    "integers": lambda **k: pb.random.integers(99, low=-5, high=10**12, **k),
    "bernoulli": lambda **k: pb.random.bernoulli(shape=99, p=0.3, **k),
    "categorical": lambda **k: pb.random.categorical(floats(9, 5), **k),
    "permutation": lambda **k: pb.random.permutation(99, **k),
    "choice": lambda **k: pb.random.choice(99, shape=9, replace=False, **k),
}


@pytest.mark.parametrize("name", MAKERS)
def test_new_tensors_and_draws(device, name):
    def both(device):
        with pb.config(device=device):
            usual = MAKERS[name]()
        return usual, MAKERS[name](device=device)

    assert_as_on_the_processor(device, both, 0 if name in ("uniform", "integers") else 1e-6)


def test_moving_keeps_every_bit(device):
    for dtype in map(np.dtype, (pb.int8, pb.uint16, pb.bfloat16, pb.float32, pb.complex128)):
        array = np.frombuffer(np.random.default_rng(0).bytes(1600), dtype)
        there = pb.asarray(array).to_device(device)
        back = there.to_device("cpu")
        assert (there.device, back.device) == (device, "cpu")
        assert computed(device, there).tobytes() == np.asarray(back).tobytes() == array.tobytes()


def test_numbers_and_arrays_go_anywhere(place):
    x = pb.ones(3, device=place)
    x[np.array([0])] = np.float32(5)
    same(computed(place, np.ones(3, "f") + 2 * x[[2, 1, 0]]), np.float32([3, 3, 11]))
    assert (pb.ones(3, device="cpu") + np.ones(3)).device == "cpu"
    assert pb.zeros_like(x).device == pb.asarray(x).device == pb.copy(x).device == place


def assigned(x, y):
    x[...] = y


@pytest.mark.parametrize(
    "mix",
    [
        pb.add,
        pb.matmul,
        assigned,
        lambda x, y: x[pb.astype(y, pb.int64)],
        lambda x, y: pb.stack([x, y]),
        lambda x, y: pb.einsum("i,i", x, y),
        pb.jit(pb.add),
        pb.vmap(pb.add),
        pb.grad(lambda x, y: pb.sum(x * y)),
        lambda x, y: pb.scan(lambda c, z: (c + z, None), x[0], y),
        lambda x, y: nn.Linear(2, 2, device=x.device)(y),
    ],
)
def test_nothing_moves_silently(place, mix):
    for first, second in ((place, "cpu"), ("cpu", place)):
        with pytest.raises(ValueError, match=f"different devices, cpu and {place}.*to_device"):
            mix(pb.ones(2, device=first), pb.ones(2, device=second))


def test_what_needs_a_library_can_be_made_on_the_processor(place):
    inverse = pb.linalg.inv(2 * np.eye(2)).to_device(place)
    assert computed(place, inverse).tolist() == [[0.5, 0], [0, 0.5]]
    q = computed(place, nn.init.orthogonal_(pb.zeros((3, 3), device=place)))
    np.testing.assert_allclose(q @ q.T, np.eye(3), atol=1e-6)


def test_a_transformation_cannot_move_its_tensors(device):
    for transform in (pb.jit, pb.grad):
        with pytest.raises(ValueError, match=f"cannot move from cpu to {device}"):
            transform(lambda x: pb.sum(x.to_device(device)))(pb.ones(2))


@pytest.mark.parametrize("named", [False, True])
def test_one_jitted_function_serves_each_device(place, named):
    def affine(x):
        device = x.device if named else None
        return x * pb.asarray([2.0, 3.0], device=device) + pb.ones(2, device=device)

    for first, second in (("cpu", place), (place, "cpu")):
        f = pb.jit(affine)
        for where in (first, second, second, first, first, second):
            y = f(pb.realize(pb.ones(2, device=where)))
            assert (y.device, y.tolist()) == (where, [3, 4])
            assert pb.grad(lambda x: pb.sum(affine(x)))(y).tolist() == [2, 3]


def test_numpy_cannot_share_the_memory_of_a_gpu(device):
    with pytest.raises(ValueError, match=f"copy=False, but the tensor is on {device}"):
        np.asarray(pb.ones(2, device=device), copy=False)


def test_printing(place):
    x = pb.arange(2, device=place)
    assert repr(x) == f"Tensor([0, 1], dtype=int64, device='{place}')"
    assert repr(x.to_device("cpu")) == "Tensor([0, 1], dtype=int64)"
    assert f"device='{place}'" in repr(pb.structured(x, (0, 0)))
    assert (str(x), f"{x[1]:03}") == ("[0 1]", "001")


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_the_device(place, twin):
    x, layer = pb.arange(3.0, device=place), nn.Linear(3, 2, device=place)
    same(computed(place, twin(x)), x)
    same(computed(place, twin(pb.structured(x, (0, 0))).payload), x)
    same(computed(place, twin(layer).weight), layer.weight)
    assert twin(x.to_device("cpu")).device == "cpu"
    assert pb.random.normal(2, rng=twin(pb.random.Generator(0)), device=place).device == place


def test_files(place, tmp_path):
    def tree(device):
        x = pb.asarray(floats(3), device=device)
        diagonal, layer = pb.structured(x, (0, 0)), nn.Linear(3, 2, device=device)
        return {"x": x, "diagonal": diagonal, "layer": layer, "rng": pb.random.Generator(3)}

    pb.save(path := tmp_path / "tree.safetensors", saved := tree(place))
    assert pb.load(path)["x"].device == pb.ones(1).device
    for device in ("cpu", place):
        found = pb.load(path, like=tree(device))
        assert {found[key].device for key in ("x", "diagonal")} == {device}
        same(found["layer"].weight, saved["layer"].weight)
        assert found["layer"](found["x"]).device == device
        for other in ("cpu", place):  # a generator stays without a device
            assert pb.random.normal(2, rng=found["rng"], device=other).device == other


def test_a_bad_index_leaves_the_state_as_it_was(device):
    total, table = on(device, (np.zeros(5000, "f"), np.ones(4, "f")))

    @pb.jit
    def add(at):
        total[...] += 1
        total[at] += table[at]

    add(np.int64(3))
    with pytest.raises(IndexError, match="4"):
        add(np.int64(4))
    add(np.int64(0))
    assert total[:5].tolist() == [3, 2, 2, 3, 2]
    places = pb.arange(9, device=device)
    y = table[places]  # lazy
    with pytest.raises(IndexError, match=line_of("lazy")):
        y.tolist()
    assert table[places % 4].tolist() == [1] * 9


def test_running_out_of_memory(device):
    x, count = pb.realize(pb.ones(40_000, device=device)), pb.zeros((), device=device)

    @pb.jit
    def large(n):
        count[...] += 1
        return pb.cumsum(pb.broadcast_to(x, (n, 40_000)), axis=0)

    for attempt in (lambda: pb.realize(pb.ones(2**46, device=device)), lambda: large(10**9)):
        with pytest.raises(MemoryError, match=device):
            attempt()
    assert (large(2)[1, 0].item(), count.item()) == (2, 1)


def test_a_loop_reuses_its_memory(device):
    x, step = pb.zeros(10_000, device=device), pb.jit(lambda x: x * 0.5 + 1)
    before = gpu(device).serial()
    for _ in range(100):
        x = step(x)
    assert x[0].item() == 2
    assert gpu(device).serial() - before < 10


def test_memory_from_a_cycle_can_be_used_again(device):
    cycle = [pb.realize(pb.ones(1234, device=device))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert pb.asarray(np.ones(1234, "f"), device=device).tolist() == [1] * 1234


def test_threads(device):
    f = pb.jit(lambda x, at: pb.sum(x[at] * 2))

    def work(n):
        x = pb.full(50, n, device=device)
        if n % 2:
            with pytest.raises(IndexError):
                f(x, np.array([0, 50])).item()
        return f(x, np.array([0, 1])).item() + pb.max(x).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(60))) == list(range(0, 300, 5))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_is_told_why_it_cannot_go_on(device):
    x = pb.realize(pb.arange(3, device=device))
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            (x * 7 - 2).tolist()
        except RuntimeError as error:
            os.write(writing, f"{error} {pb.arange(2).tolist()}".encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as told:
        assert re.search(r'fork.*get_context\("spawn"\).* \[0, 1\]$', told.read())
    os.waitpid(child, 0)
    assert (x + 1).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("lack", "remedy"),
    [
        ("sys.modules['wgpu'] = None", 'pip install ".[webgpu]"'),
        (
            "os.environ.update(VK_ICD_FILENAMES='', VK_DRIVER_FILES=os.devnull, "
            "WGPU_BACKEND_TYPE='Vulkan')",
            "apt install mesa-vulkan-drivers",
        ),
    ],
)
def test_what_is_missing_is_named(webgpu, lack, remedy):
    code = f"import os, sys; {lack}; import pullback as pb; pb.ones(2, device='webgpu')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert remedy in done.stderr.splitlines()[-1]


def test_a_sparse_array_moves_with_its_pattern(device):
    m = np.array([[2, 0, 1], [0, 0, 0], [0, 3, 0]], np.float32)
    layer = pb.nn.Module()
    layer.matrix = pb.sparse.asarray(m)
    for a in (layer.matrix.to_device(device), layer.to(device).matrix):
        assert a.data.device == a.indices.device == a.indptr.device == device
        slope = pb.jit(pb.grad(lambda a: pb.sum(a @ (a.T @ pb.ones(3)))))(a)
        np.testing.assert_array_equal(slope.to_scipy().toarray(), 2 * m.sum(0) * (m != 0))
