"""Each schedule for GPUs, at sizes that reach its edges, against NumPy."""

import numpy as np
import programs
import pytest
import sized_programs
from test_kernels import whole_numbers

import pullback as pb
from pullback import nn
from pullback._runtime.execute import gpu


def agrees(device, f, *arrays, specs=None):
    def run(*xs):
        return f(pb, *xs)

    with pb.config(device=device):
        compiled = pb.compile(run, *specs) if specs else pb.jit(run)
        got = compiled(*map(pb.asarray, arrays))
    for ours, theirs in zip(got, f(np, *arrays), strict=True):
        assert ours.device == device
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


def reductions(xp, x):
    return xp.sum(x), xp.sum(x, axis=0), xp.max(x, axis=1), x - xp.min(x, axis=1, keepdims=True)


@pytest.mark.parametrize("shape", [(3, 31), (257, 33), (2, 70_001), (20_011, 3), (300, 1100)])
def test_reductions(device, shape):
    agrees(device, reductions, whole_numbers(*shape))


def test_one_plan_accumulates_at_every_size(device):
    def running(xp, x):
        return xp.cumsum(x, axis=0), xp.cumprod(xp.sign(x[:, 0] + 0.5))

    for n in 1, 300, 50_003:
        agrees(device, running, whole_numbers(n, 3), specs=[pb.Spec(("n", 3))])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_running_extremes_of_a_line_that_is_cut(device, dtype):
    def running(xp, x):
        return xp.maximum.accumulate(x - 20_000), xp.minimum.accumulate(20_000 - x)

    agrees(device, running, (np.arange(50_003) + whole_numbers(50_003)).astype(dtype))


def test_one_plan_reduces_at_every_size(device):
    for shape in (1, 1), (5, 40_000), (3000, 2):
        agrees(device, reductions, whole_numbers(*shape), specs=[pb.Spec(("m", "n"))])


@pytest.mark.parametrize("dtype", ["float32", "int64", "complex64", "complex128"])
@pytest.mark.parametrize(("m", "k", "n"), [(67, 33, 10), (7, 9001, 18), (17, 16, 130)])
def test_products(device, m, k, n, dtype):
    def products(xp, a, b, a_turned):
        return (a @ b + b[0], a_turned.T @ b)

    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    agrees(device, products, a, b, a.T.copy())


def test_one_plan_multiplies_at_every_size(device):
    specs = [pb.Spec(("b", "m", "k")), pb.Spec(("k", 20), pb.bfloat16)]
    for b, m, k in (1, 1, 1), (2, 70, 19), (1, 3, 5000):
        pair = whole_numbers(b, m, k), whole_numbers(k, 20).astype(pb.bfloat16)
        agrees(device, lambda xp, a, b: [a @ b.astype("float32")], *pair, specs=specs)


def test_products_of_tensors_with_many_short_axes(device):
    a, b = whole_numbers(2, 3, 2, 4, 2, 3, 2), whole_numbers(3, 2, 4, 5, 2, 3)
    agrees(device, lambda xp, a, b: [xp.einsum("abcdefg,fhdiej->jaichbg", a, b)], a, b)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("shape", [(5, 1), (33, 40), (3, 2051), (2, 20_011)])
def test_sorts_and_running_sums(device, shape, dtype):
    def lines(xp, x):
        sums = (xp.cumsum(x, axis=axis, dtype=x.dtype) for axis in (0, 1))
        return *sums, *(xp.argsort(x, axis=axis, stable=True) for axis in (0, 1))

    agrees(device, lines, whole_numbers(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float32", "int64", "int8", "complex64"])
def test_scatters_whose_places_repeat(device, dtype):
    x, new = whole_numbers(9, 3, dtype=dtype), whole_numbers(5000, 3, dtype=dtype)
    index = np.random.default_rng(0).integers(-9, 7, 5000)
    signs = np.where(new.real < 0, -1, 1).astype(dtype)
    ways = [("add", np.add.at, new), ("set", np.ndarray.__setitem__, new)]
    ways += [("multiply", np.multiply.at, signs)] + [("max", np.maximum.at, new)] * (
        "c" not in dtype
    )
    for name, in_numpy, values in ways:
        in_numpy(want := x.copy(), index, values)
        got = getattr(pb.asarray(x, device=device).at[index], name)(values)
        np.testing.assert_array_equal(np.asarray(got), want, name)


@pytest.mark.parametrize(("d", "e", "biased"), [(20, 33, False), (8, 8, True), (300, 4, False)])
def test_attention_and_its_gradient(device, d, e, biased):
    rng = np.random.default_rng(0)
    shapes = (2, 37, d), (2, 45, d), (2, 45, e), (2, 37, e)
    q, k, v, to_out = (rng.normal(size=shape).astype("float32") for shape in shapes)
    seen = rng.random((37, 45)) < 0.5 if biased else np.tri(37, 45, dtype=bool)

    def attended(*xs):
        return nn.scaled_dot_product_attention(*xs, seen if biased else None, is_causal=not biased)

    out, pull = pb.vjp(attended, *(pb.asarray(x, device=device) for x in (q, k, v)))
    weights = np.exp(q.astype(float) @ k.mT / d**0.5) * seen
    weights /= weights.sum(-1, keepdims=True)
    to_scores = weights * (to_out @ v.mT - (to_out * (weights @ v)).sum(-1, keepdims=True)) / d**0.5
    wanted = weights @ v, to_scores @ k, to_scores.mT @ q, weights.mT @ to_out
    for got, want in zip(pb.realize((out, *pull(to_out))), wanted, strict=True):
        np.testing.assert_allclose(np.asarray(got), want, atol=2e-5)


def test_more_inputs_than_a_shader_can_bind(device):
    agrees(
        device,
        lambda xp, *xs: [sum(xs), xp.stack(xs)],
        *(whole_numbers(9, seed=i) for i in range(70)),
    )


def test_more_groups_than_one_side_of_a_grid_holds(webgpu):
    count = 65_540 * 256
    x = pb.realize(pb.arange(count, dtype=pb.int32, device=webgpu))
    np.testing.assert_array_equal(np.asarray(x), np.arange(count))


def test_a_loop_that_the_driver_cuts_short_is_never_silent(webgpu):
    @pb.kernel
    def total(i, x, out):
        out[i] = pb.kernel.sum(x[j] for j in pb.kernel.range(x.shape[0]))

    n = 70_000
    try:
        last = total(pb.ones(n, device=webgpu), grid=1, out=pb.Spec(1)).item()
    except RuntimeError as error:
        assert gpu(webgpu).cuts_loops and "65,535" in str(error)
    else:
        assert last == n
    assert pb.ones(3, device=webgpu).sum().item() == 3


@pytest.mark.parametrize("seed", [*range(20), 67])  # that one found a fault in a driver
def test_random_programs(device, seed):
    programs.check(seed, device)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_with_named_sizes(device, seed):
    sized_programs.check(seed, device)


def test_idle_memory_is_bounded(webgpu, monkeypatch):
    monkeypatch.setattr("pullback._support.memory.MAX_IDLE_BYTES", 0)
    device = type(gpu(webgpu))(gpu(webgpu).wgpu)
    for count in range(10_000, 100_000, 1000):
        device.allocate(count, pb.float32)
    assert sum(block.size for block in device._blocks) < 4 * 4 * 100_000
