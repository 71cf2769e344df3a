"""CUDA's runtime: graphs, memory, threads, arithmetic, and the shim's own eye for faults."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim


def python(script):
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=os.path.dirname(__file__),
        capture_output=True,
        text=True,
        timeout=80,
    )
    return done.stdout + done.stderr


def losses(device, steps):
    pb.random.seed(0)
    with pb.config(device=device):
        model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4))
        optimizer, rng = optim.Adam(model.parameters(), lr=0.01), np.random.default_rng(0)

        @pb.jit
        def step(x, labels):
            loss, grads = pb.value_and_grad(lambda model: nn.cross_entropy(model(x), labels))(model)
            optimizer.step(grads)
            return loss

        for _ in range(steps):
            x = rng.normal(size=(64, 128)).astype("f4")
            yield float(step(pb.asarray(x), pb.asarray(x[:, :4].argmax(1))))


def test_training_gives_the_losses_of_the_processor(cuda):
    assert np.allclose(list(losses(cuda, 30)), list(losses("cpu", 30)), rtol=1e-3)


def test_a_training_step_settles_into_graphs(shim):
    counts = [(shim.count("kernels"), shim.count("replays")) for _ in losses("cuda", 30)]
    launched, replayed = np.diff(counts[6:], axis=0).T
    assert max(launched) <= 1 and min(replayed) >= 1  # checking the labels is too short for a graph


def test_addresses_that_seldom_recur_are_not_captured_for_ever(shim):
    f = pb.jit(lambda x: pb.cumsum(pb.sort(x - x.mean())))
    xs, before = (
        [pb.asarray(np.arange(4.0) * n, device="cuda") for n in range(40)],
        shim.count("captures"),
    )
    for _ in range(4):
        for n, x in enumerate(xs):
            assert f(x).tolist() == [-1.5 * n, -2 * n, -1.5 * n, 0]
    assert 0 < shim.count("captures") - before <= 16


def test_running_out_of_memory_leaves_the_process_usable(cuda):
    with pytest.raises(MemoryError, match=r"cannot allocate .* free"):
        pb.realize(pb.arange(1 << 38, device=cuda) * 2)
    assert (pb.arange(3, device=cuda) * 2).tolist() == [0, 2, 4]


def test_idle_memory_is_freed_for_a_block_of_another_size(shim):
    from pullback._runtime.execute import gpu

    for megabytes in (500, 580, 660, 740):  # together they are more than the shim has
        assert gpu("cuda").allocate(megabytes << 20, pb.uint8).block.size >= megabytes << 20
    gpu("cuda").release_idle()


def test_an_array_may_change_as_soon_as_it_is_uploaded(cuda):
    from pullback._runtime.execute import gpu

    for size, count in (
        (900_001, 12),
        (2_000_000, 2),
    ):  # past the staging area, and too large for it
        array, kept = np.empty(size, "f4"), []
        for n in range(count):
            array[:] = n
            kept.append(gpu(cuda).upload(array))
        assert all((np.asarray(x) == n).all() for n, x in enumerate(kept))


def test_any_thread_may_compute(cuda):
    f = pb.jit(lambda x: pb.cumsum(x * x.sum()))
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: f(pb.asarray([n, 1], device=cuda)).tolist(), range(40))
        assert list(found) == [[n * (n + 1), (n + 1) ** 2] for n in range(40)]


def test_a_kernel_that_is_gone_is_unloaded(shim, monkeypatch):
    from pullback._runtime.cuda import compiling, launching
    from pullback._runtime.execute import gpu

    x, f = pb.asarray([1.0, 2.0], device="cuda"), pb.jit(lambda x: x + 1)
    source = "// " + str(pb.explain(pb.exp, x)).split("\n// ")[1]
    monkeypatch.setattr(launching, "MAX_LITTER", 1)
    gc.collect()
    f(x)
    before = shim.count("modules")
    with gpu("cuda").context, ThreadPoolExecutor(1) as pool:
        assert launching.CUDAFunction(pool.submit(compiling.machine_code, source, "sm_90")).handle
    assert shim.count("modules") == before + 1
    assert f(x).tolist() == [2, 3] and shim.count("modules") == before


def test_subnormals_survive_a_scatter(cuda):
    places, terms = (pb.asarray(x, device=cuda) for x in ([0, 0, 1], [2.0**-140] * 3))
    x = pb.vjp(lambda x: x[places], pb.zeros(2, device=cuda))[1](terms)[0]
    assert x.tolist() == [2.0**-139, 2.0**-140]


def test_the_gpu_code_is_ieee(cuda):
    """The shim runs the source, so this looks at what NVRTC makes of it."""
    from pullback._runtime.cuda import compiling
    from pullback._runtime.cuda.driver import nvrtc

    x = pb.ones(999, device=cuda)
    source = str(pb.explain(lambda x, y: pb.sqrt(x * y + x) / y, x, x + 1)).split("\n// ")[1]
    program = nvrtc.nvrtcCreateProgram(f"// {source}".encode(), b"x.cu", 0, [], [])[1]
    flags = f"{compiling.FLAGS} -arch=compute_90".encode().split()
    assert not nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]
    nvrtc.nvrtcGetPTX(program, ptx := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
    for wanted in ("mul.rn.f32", "add.rn.f32", "sqrt.rn.f32", "div.rn.f32", "ld.global"):
        assert wanted.encode() in ptx
    assert not any(word in ptx for word in (b"fma", b"ftz", b"approx", b".local"))


def test_a_missing_extra_or_driver_says_what_to_install(shim):
    use = "import pullback as pb; pb.ones(2, device='cuda')"
    assert 'pip install ".[cuda]"' in python(f"import sys; sys.modules['cuda'] = None; {use}")
    assert "RuntimeError: cuda: there is no driver" in python(use)


def test_the_shim_shows_a_missing_barrier(shim):
    script = """
import cuda_shim, numpy as np, pullback as pb
from pullback._codegen import cuda
cuda_shim.install()
cuda._CUDASource._barrier = lambda *_: None
print("agrees:", float(pb.asarray(np.ones(5000), device="cuda").sum()) == 5000)
"""
    assert "agrees: False" in python(script)
