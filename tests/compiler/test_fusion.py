"""What fuses, what is updated in place, and what `explain` and `profile` say about it."""

import shutil
import subprocess

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim


def tensor(*shape):
    return pb.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def weighted(f):
    return pb.grad(lambda x, w: pb.sum(f(x) * w))


ROW_FUNCTIONS = [
    lambda x: nn.softmax(x, -1),
    lambda x: nn.log_softmax(x, -1),
    lambda x: nn.layer_norm(x, (300,)),
]


@pytest.mark.parametrize("f", ROW_FUNCTIONS)
def test_row_functions_and_their_gradients_are_one_kernel(f):
    x = tensor(512, 300)
    assert len(pb.explain(f, x).kernels) == 1
    assert len(pb.explain(weighted(f), x, x).kernels) == 1


def test_the_gradient_through_columns_is_one_loop():
    f, x = pb.grad(lambda p: pb.sum(p[:, 2] * p[:, 0] * p[:, 1])), tensor(5000, 3)
    assert len(pb.explain(f, x).loops) == 1
    np.testing.assert_allclose(pb.jit(f)(x), np.roll(x, 1, 1) * np.roll(x, 2, 1), 1e-6)


@pytest.mark.parametrize("width", [3, 4, 6, 13])
def test_the_gradient_through_columns_adds_to_a_dense_one(width):
    def loss(p):
        turned = pb.stack([p[:, at - 1] * p[:, 0] for at in range(width)], 1)
        return pb.sum((p + turned) ** 2) / 2

    x = np.asarray(tensor(500, width), float)
    rest = x + np.roll(x, 1, 1) * x[:, :1]
    wanted = rest + np.roll(rest, -1, 1) * x[:, :1]
    wanted[:, 0] += (rest * np.roll(x, 1, 1)).sum(1)
    assert "update" not in str(pb.explain(pb.grad(loss), x).graph)
    np.testing.assert_allclose(pb.jit(pb.grad(loss))(x), wanted, 1e-10, 1e-12)


def test_the_gradient_through_even_and_odd_places_fuses():
    def loss(x):
        return pb.sum(x[..., ::2] * x[..., 1::2]) + pb.sum(x[..., ::2] ** 2 + x[..., 1::2])

    x = np.asarray(tensor(7, 50, 24))
    even, odd = x[..., ::2], x[..., 1::2]
    wanted = np.stack([odd + 2 * even, even + 1], -1).reshape(x.shape)
    assert len(pb.explain(pb.grad(loss), x).loops) == 1
    np.testing.assert_allclose(pb.jit(pb.grad(loss))(x), wanted, 1e-5, 1e-6)


def test_what_the_pieces_of_a_concatenation_share_is_computed_once():
    def f(x):
        shared = pb.exp(x)
        return pb.stack([shared * scale for scale in range(2, 8)], 1)

    x = tensor(5000)
    assert sum(str(loop).count("exp(") for loop in pb.explain(f, x).loops) == 1
    np.testing.assert_allclose(pb.jit(f)(x), np.exp(x)[:, None] * np.arange(2, 8), 1e-6)


def test_views_never_copy():
    report = pb.explain(
        lambda x: pb.sum(pb.reshape(x.T, (6, 5, 40))[::-1, 1:].mT * 2), tensor(40, 30)
    )
    assert len(report.kernels) == 1


def test_a_layer_is_one_kernel():
    layer = nn.Linear(64, 96)
    (kernel,) = pb.explain(lambda x: nn.gelu(layer(x)), tensor(50, 64)).kernels
    assert kernel.startswith("matmul+add")


def test_state_is_updated_in_its_own_memory():
    model = nn.Linear(64, 96)
    optimizer = optim.Adam(model)
    step = pb.jit(lambda x: optimizer.step(pb.grad(lambda m: pb.sum(m(x) ** 2))(model)))
    x, addresses = tensor(50, 64), set()
    for _ in range(4):
        step(x)
        addresses.add(np.asarray(model.weight).ctypes.data)
    assert len(addresses) == 1
    assert not any(kernel.startswith("copy") for kernel in pb.explain(step, x).kernels)


def test_a_view_that_numpy_holds_never_changes():
    state = tensor(5000)
    double = pb.jit(lambda: state.__imul__(2))
    double()
    view = np.asarray(state)[10:]
    before = view.copy()
    double()
    np.testing.assert_array_equal(view, before)
    np.testing.assert_array_equal(np.asarray(state)[10:], 2 * before)


def test_a_bad_label_leaves_the_model_as_it_was():
    model = nn.Linear(8, 3)
    optimizer = optim.Adam(model)
    step = pb.jit(lambda x, y: optimizer.step(pb.grad(lambda m: nn.cross_entropy(m(x), y))(model)))
    step(tensor(2, 8), pb.asarray([0, 1]))
    before = model.weight.tolist()
    with pytest.raises(IndexError, match=r"index 3 .* size 3, at .*test_fusion.py"):
        step(tensor(2, 8), pb.asarray([0, 3]))
    assert model.weight.tolist() == before


def test_new_sizes_and_numbers_reuse_machine_code():
    f = pb.jit(lambda x: nn.softmax(x / x.shape[1], -1))
    for rows in (500, 501, 502):
        f(tensor(rows, 2 * rows - 600))
    with pb.profile() as p:
        for rows in range(503, 510):
            f(tensor(rows, rows + 40))
    assert (p.traces, p.compilations, p.launches) == (0, 0, 7)


def test_loops_are_not_unrolled():
    def kernels(length):
        return pb.explain(
            lambda x: pb.scan(lambda c, _: (pb.tanh(c), None), x, length=length), tensor(40)
        ).kernels

    assert kernels(3) == kernels(3000)


def test_checkpoint_computes_again_and_saves_memory():
    def chain(x):
        for _ in range(4):
            x = pb.tanh(x @ x)
        return x

    def report(block):
        return pb.explain(
            pb.grad(lambda x: pb.sum(block(block(block(block(x)))))), tensor(300, 300)
        )

    def workspace(found):
        return int(repr(found).split("workspace: ")[1].split()[0].replace(",", ""))

    plain, saving = report(chain), report(pb.checkpoint(chain))
    assert len(saving.kernels) > len(plain.kernels)
    assert workspace(saving) < 0.7 * workspace(plain)


def test_a_scan_keeps_its_products_unless_they_are_large_or_checkpointed():
    def products(hidden, wrap=lambda f: f):
        def loss(h, up, down):
            body = wrap(lambda h, _: (pb.tanh(pb.tanh(h @ up) @ down), None))
            return pb.sum(pb.scan(body, h, length=10)[0])

        with pb.profile() as p:
            pb.jit(pb.grad(loss))(tensor(256, 16), tensor(16, hidden), tensor(hidden, 16))
        return sum(k.launches * k.kernel.count("matmul") for k in p.kernels)

    assert (products(32), products(32, pb.checkpoint), products(320)) == (40, 60, 60)


def test_explain_shows_graph_lines_and_code_and_writes_nothing():
    count = pb.zeros(())

    def f(x):
        count[...] += 1
        return pb.exp(x) * 2  # "quoted" \N &amp;

    text = str(pb.explain(f, tensor(99)))
    for part in ("exp(v0)", "return pb.exp(x) * 2", "test_fusion.py", "define void"):
        assert part in text
    assert count.item() == 0
    dot = pb.explain(f, tensor(99)).dot()
    assert r"\"quoted\" \\N &amp;amp;" in dot
    if shutil.which("dot"):
        assert (
            subprocess.run(["dot", "-Tsvg"], input=dot, text=True, capture_output=True).returncode
            == 0
        )


def test_explain_says_why_it_cannot_plan_a_size_that_depends_on_data():
    with pytest.raises(ValueError, match="explain: a size depends on data"):
        pb.explain(lambda x: x[x > 0] * 2, tensor(99))


def test_profile_times_kernels_by_line():
    f = pb.jit(lambda x: x @ x)
    with pb.profile() as p:
        f(tensor(64, 64)), f(tensor(64, 64))
    (kernel,) = p.kernels
    assert (kernel.kernel, kernel.launches) == ("matmul[64x64x64]", 2)
    assert kernel.source.endswith(f"test_fusion.py:{f.__wrapped__.__code__.co_firstlineno}")
    assert kernel.seconds > 0
    assert kernel.kernel in repr(p)


def test_profile_tells_a_callbacks_kernels_from_its_callers():
    inner = pb.jit(lambda x: pb.sort(pb.sort(x @ x) @ x))
    outer = pb.jit(lambda x: pb.callback(lambda y: np.asarray(inner(y)), pb.Spec(x.shape), x @ x))
    x = tensor(64, 64)
    with pb.profile() as alone:
        inner(x)
    with pb.profile() as p:
        result = outer(x)
    y = np.asarray(x, float) @ np.asarray(x)
    np.testing.assert_allclose(result, np.sort(np.sort(y @ y) @ y), atol=0.1)
    assert {k[:3] for k in alone.kernels} < {k[:3] for k in p.kernels}
    assert p.launches == alone.launches + 2


def test_small_graphs_outside_jit_never_compile():
    with pb.config(compile="auto"), pb.profile() as p:
        assert pb.sum(pb.ones(10) * 3).item() == 30
        assert p.launches == 0
        assert pb.sum(pb.ones(1_000_000) * 3).item() == 3e6
        assert p.launches > 0


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: sum(xp.roll(x, by, axis) for by in (1, -1) for axis in (0, 1)) - 4 * x,
        lambda xp, x: xp.pad(x, 2, mode="reflect") * 2,
        lambda xp, x: xp.pad(x, 1)[2:] + xp.pad(x, 1, mode="edge")[:-2],
        lambda xp, x: xp.sum(xp.concat([x, x * x], axis=1), axis=1),
        lambda xp, x: xp.stack([x, -x, x + 1], axis=-1) * 2,
    ],
)
def test_rolls_pads_and_joins_fuse_as_views_do(f):
    x = tensor(300, 200)
    assert len(pb.explain(lambda x: f(pb, x), x).kernels) == 1
    np.testing.assert_allclose(pb.jit(lambda x: f(pb, x))(x), f(np, np.asarray(x)), 1e-5, 1e-5)


def test_a_sum_of_products_is_a_contraction():
    a, b = tensor(100, 90), tensor(90, 80)
    report = pb.explain(lambda a, b: pb.sum(a[:, :, None] * b, axis=1), a, b)
    assert len(report.kernels) == 1
    assert "Gemm" in str(report)


def test_a_scatter_along_a_later_axis_stays_within_one_row_at_a_time():
    x, new, places = tensor(64, 3000), tensor(64, 2000), np.arange(2000) ** 2 % 3000
    f = pb.jit(lambda x, places, new: x.at[:, places].add(new))
    assert pb.explain(f, x, places, new).kernels[-1] == "scatter_add[64x2000]"
    want = np.array(x)
    np.add.at(want, (slice(None), places), np.asarray(new))
    np.testing.assert_array_equal(f(x, places, new), want)


@pytest.mark.parametrize("turn", [False, True])
def test_a_large_gram_matrix_is_mirrored(turn):
    x = np.random.default_rng(0).normal(size=(770, 801))
    gram = (lambda x: x.T @ x) if turn else (lambda x: x @ x.T)
    assert pb.explain(gram, x).graph.count("matmul") == 4
    np.testing.assert_allclose(pb.jit(gram)(x), gram(x), atol=1e-10)
