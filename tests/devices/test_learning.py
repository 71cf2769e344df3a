"""Layers, optimisers, training and models on a GPU."""

import os
import pathlib
import runpy
import subprocess
import sys

import numpy as np
import pytest
import tiny
from checks import assert_as_on_the_processor, computed, floats, on
from layers import ROWS
from numerics import close, same
from onnx_text import loaded

import pullback as pb
from pullback import nn, optim
from pullback._command import main

ROOT = pathlib.Path(__file__).parents[2]
COMPILED = (
    "Conv2d-2 ConvTranspose1d-1 MaxPool2d-1 AvgPool2d-1 interpolate-1 GroupNorm-0 BatchNorm2d-0 "
    "Embedding-2 GRU-1 MultiheadAttention-2 CrossEntropyLoss-2"
)
OPTIMIZERS = [
    kind
    for kind in map(vars(optim).get, optim.__all__)
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if kind not in (optim.Optimizer, optim.LBFGS, optim.Accumulate)
]


def accumulating(x, lr):
    return optim.Accumulate(optim.Adam(x, lr=lr), every=2)


def layer_and_gradient(row, device):
    def narrow(x):
        return pb.asarray(x, pb.float32 if x.dtype.kind == "f" else None, device=device)

    layer, rng = row.build(nn, narrow), np.random.default_rng(0)
    model = layer.to(device) if isinstance(layer, nn.Module) else None
    values = [narrow(draw(rng)) for draw in row.draws]

    def loss(model, free):
        merged = [x if y is None else y for x, y in zip(values, free, strict=True)]
        results = pb.tree.leaves(row.run(layer if model is None else model, merged))
        return sum(pb.sum(pb.tanh(y * 0.25)) for y in results)

    free = [x if draw.vary else None for x, draw in zip(values, row.draws, strict=True)]
    return pb.value_and_grad(loss, (0, 1))(model, free), model


def test_every_layer_keeps_to_its_device(place):
    """NumPy does the arithmetic here, since compiling them all would take minutes."""
    with pb.config(compile="never"):
        for row in ROWS.values():
            computed(place, pb.tree.leaves(layer_and_gradient(row, place)))


@pytest.mark.parametrize("name", COMPILED.split())
def test_layers(device, name):
    assert_as_on_the_processor(device, lambda device: layer_and_gradient(ROWS[name], device))


def network(device):
    norm = nn.BatchNorm1d(4, device=device)
    layers = nn.Linear(3, 4, False, device), norm, nn.Dropout(0.3), nn.Linear(4, 2, device=device)
    return nn.Sequential(*layers)


def loss(model, x, y):
    return nn.mse_loss(model(x), y)


def test_a_module_moves_with_its_buffers_and_gradients(place):
    model, x, y = network("cpu").requires_grad_(), floats(8, 3), floats(8, 2)
    loss(model, x, y).backward()
    run = pb.jit(lambda: model.eval()(x))
    want, state = np.asarray(run().detach()), model.state_dict()
    model.to(place)
    computed(place, [*model.parameters(), *model.buffers(), model[0].weight.grad])
    model.load_state_dict(state)
    close(computed(place, run().detach()), want, 1e-5, 1e-6)
    assert {x.device for x in pb.tree.leaves(model.to("cpu"))} == {run().device} == {"cpu"}


def test_a_new_module_is_on_the_default_device(device):
    with pb.config(device=device):
        model = network(None)
    computed(device, pb.tree.leaves(model))


@pytest.mark.parametrize("kind", [*OPTIMIZERS, accumulating])
def test_optimizers_go_on_from_a_state_saved_elsewhere(device, kind):
    def trained(device):
        x, y, gradient = on(device, floats(4, 3)), on("cpu", floats(4, 3)), floats(3, 4).T
        first, second = (kind(z, lr=lambda step: 0.1 / (1 + step)) for z in (y, x))
        first.step(gradient)
        second.load_state_dict(first.state_dict())
        step = pb.jit(lambda: second.step(x * gradient))
        step(), step()
        first.load_state_dict(second.state_dict())
        first.step(gradient)
        assert y.device == "cpu"
        assert first.get_last_lr() == pytest.approx([0.1 / (3 if kind is accumulating else 5)])
        return x, y.to_device(device)

    assert_as_on_the_processor(device, trained, 0.01 if kind is optim.Muon else 1e-5)


def test_eager_steps_with_a_schedule_that_makes_tensors(place):
    def trained(device):
        model = nn.Linear(3, 2).to(device).requires_grad_()
        optimizer = optim.SGD(model, lr=lambda step: pb.asarray([0.1, 0.2, 0.3, 0.4])[step])
        pb.jit(lambda: optimizer.step(pb.grad(loss)(model, floats(8, 3), floats(8, 2))))()
        loss(model, floats(8, 3), floats(8, 2)).backward()
        optim.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.lr = pb.asarray(0.5)
        optimizer.step()
        return [x.detach() for x in model.parameters()]

    assert_as_on_the_processor(place, trained)


def test_lbfgs(place):
    x, target = on(place, (floats(5), np.arange(5, dtype="f")))
    optim.LBFGS(x, line_search_fn="strong_wolfe").step(
        lambda: pb.value_and_grad(lambda x: pb.sum((x - target) ** 2))(x)
    )
    close(computed(place, x), np.arange(5), 0, 1e-4)


def test_batches_stay_where_their_data_is(device):
    x = on(device, floats(7, 2))
    want = np.concatenate(list(pb.data.DataLoader(floats(7, 2), 3, shuffle=True)))
    for data in (x, list(x)):
        batches = list(pb.data.DataLoader(data, 3, shuffle=True, prefetch=1))
        same(np.concatenate(computed(device, batches)), want)


def test_augmentations(device):
    def augment(x):
        pb.random.seed(0)
        x = pb.data.random_resized_crop(pb.data.random_crop(pb.data.resize(x, 7), 7, 1), 4)
        x = pb.data.color_jitter(pb.data.random_horizontal_flip(x), 0.3, 0.3, 0.3, 0.1)
        return pb.data.random_erasing(pb.data.normalize(x, [0.5] * 3, 0.25))

    images = np.random.default_rng(0).random((4, 3, 8, 8), np.float32)
    (got,) = computed(device, [augment(on(device, images))])
    np.testing.assert_allclose(got, augment(images), atol=1e-4)


def test_fit_goes_on_from_a_checkpoint_of_another_device(place, tmp_path):
    def fitted(device, epochs, checkpoint=None):
        pb.random.seed(0)
        model, data = network(device), pb.data.DataLoader((floats(16, 3), floats(16, 2)), 8, True)
        options = {"validation": data, "clip": 1, "patience": 9, "checkpoint": checkpoint}
        optimizer = optim.Adam(model, lr=0.02)
        pb.train.fit(model, optimizer, loss, data, epochs=epochs, progress=False, **options)
        return pb.tree.leaves(model)

    path = tmp_path / "run.safetensors"
    fitted(place, 1, path), fitted("cpu", 2, path)
    got = computed(place, fitted(place, 3, path))
    pb.testing.assert_close(got, fitted("cpu", 3), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("model", "size"), [("mlp", "128"), ("cnn", "32")])
def test_the_demo_learns(webgpu, capsys, model, size):
    demo = runpy.run_path(str(ROOT / "examples/classify.py"))["main"]
    accuracy = {}
    for device in ("cpu", webgpu):
        with pb.config(device=device):
            demo(
                ["--model", model, "--epochs", "1" if model == "cnn" else "5", "--batch-size", size]
            )
        accuracy[device] = float(capsys.readouterr().out.split()[-1])
    assert accuracy["cpu"] > 0.85
    assert accuracy[webgpu] == pytest.approx(accuracy["cpu"], abs=0.01)


def test_a_decoder(place, tmp_path):
    weights, prompt = tiny.random_weights(), [5, 80, 31, 200, 7]
    model = pb.models.load(tiny.write(tmp_path, weights), device=place)
    close(
        computed(place, model(on(place, np.array([prompt]))))[0],
        tiny.logits(weights, prompt),
        1e-4,
        1e-4,
    )
    assert model.generate([prompt], 12).tolist() == [tiny.greedy(weights, prompt, 12)]


def test_the_command(device, tmp_path, capsys):
    texts = []
    for where in ("cpu", device):
        options = ["-n", "6", "--seed", "1", "--temperature", "0.8", "--top-p", "0.9"]
        options += ["--quantize", "int8", "--device", where]
        assert main(["generate", str(tiny.write(tmp_path)), "Hello", *options]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != "Hello\n"
    main(["info"])
    assert f"{device} (" in capsys.readouterr().out


def test_onnx(place):
    def run(device):
        model = loaded("""(float[n, 3] x) => (float[m] y, int64[2] s)
            <float[3] w = {2, 3, 4}, int64[1] all = {-1}, int64[2] at = {2, 0}> {
            s = Shape(x)  v = Mul(x, w)  z = Gather<axis = 1>(v, at)
            p = Softmax(z)  y = Reshape(p, all) }""").to(device)
        y, shape = model(x := on(device, floats(2, 3)))
        assert shape.tolist() == [2, 3]
        return y, pb.jit(model)(x), pb.grad(lambda model: model(x)[0][0])(model)

    assert_as_on_the_processor(place, run)


def test_collectives(webgpu):
    code = """if True:
        import pullback as pb
        from pullback.distributed import all_reduce, rank
        x = pb.full(2, rank() + 1.0, device="webgpu")
        square = pb.grad(lambda x: pb.sum(all_reduce(x) ** 2))
        for y, want in (all_reduce(x), 3), (square(x), 12), (pb.jit(square)(x), 12):
            assert (y.device, y.tolist()) == ("webgpu", [want] * 2), y
        assert all_reduce(pb.ones(2)).device == pb.jit(all_reduce)(pb.ones(2)).device == "cpu"
    """
    launcher = os.path.join(os.path.dirname(sys.executable), "mpiexec")
    subprocess.run([launcher, "-n", "2", sys.executable, "-c", code], check=True, timeout=120)
