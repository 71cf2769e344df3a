"""The table of layers, without PyTorch: `tests/peers` has their values."""

import numpy as np
import pytest
from layers import ROWS, SIZES

import pullback as pb
from pullback import nn
from pullback.testing import assert_close

# One of each family, since each is compiled.
COMPILED = (
    "Conv1d-1 Conv2d-0 Conv2d-2 Conv3d-1 ConvTranspose2d-0 ConvTranspose1d-1 MaxPool2d-1 "
    "AvgPool2d-1 AdaptiveMaxPool1d-0 AdaptiveAvgPool2d-0 interpolate-1 GroupNorm-0 BatchNorm2d-0 "
    "Embedding-0 GRU-1 MultiheadAttention-2 CrossEntropyLoss-2"
)


def gradient(row):
    """A function of the inputs, for the squared results' sum and its gradient."""
    pb.random.seed(0)
    layer = row.build(nn, pb.asarray)
    model = layer.double() if isinstance(layer, nn.Module) else None

    def loss(model, free, values):
        merged = [x if y is None else y for x, y in zip(values, free, strict=True)]
        results = pb.tree.leaves(row.run(layer if model is None else model, merged))
        return sum((pb.sum(pb.sin(y)) for y in results if y.dtype.kind == "f"), pb.zeros(()))

    def f(*values):
        free = [x if draw.vary else None for x, draw in zip(values, row.draws, strict=True)]
        value, grads = pb.value_and_grad(loss, (0, 1))(model, free, values)
        return value, pb.tree.leaves(grads)

    return f


def inputs(row, sizes):
    rng = np.random.default_rng(0)
    return [pb.asarray(draw(rng, sizes)) for draw in row.draws]


@pytest.mark.parametrize("name", COMPILED.split())
def test_one_trace_serves_all_sizes(name):
    row = ROWS[name]
    f, given = gradient(row), inputs(row, SIZES)
    specs = [pb.Spec(draw.shape, x.dtype) for draw, x in zip(row.draws, given, strict=True)]
    compiled = pb.compile(f, *specs)
    for sizes in (SIZES, {"b": 2, "n": 18, "m": 7}, {"b": 5, "n": 3, "m": 21}):
        with pb.profile() as p:
            ours = pb.realize(compiled(*(given := inputs(row, sizes))))
        with pb.config(compile="never"):
            assert_close(ours, pb.realize(f(*given)), rtol=1e-9, atol=1e-9)
        assert p.traces == 0


def test_images_in_a_loop_and_in_a_batch_of_models():
    rng = np.random.default_rng(0)
    x, kernels = rng.normal(size=(2, 4, 6, 5)), rng.normal(size=(3, 4, 2, 3, 3)) / 4

    def layer(x, kernel):
        return pb.tanh(nn.max_pool2d(nn.conv2d(x, kernel, padding=1, groups=2), 3, 1, 1))

    def looped(x, kernels):
        return pb.sum(pb.scan(lambda x, k: (layer(x, k), None), x, kernels)[0])

    pb.testing.check_grads(pb.jit(looped), (x, kernels), order=1)
    expected = pb.stack([layer(x, kernel) for kernel in kernels])
    assert_close(pb.jit(pb.vmap(layer, (None, 0)))(x, kernels), expected)
    assert pb.jit(layer)(x[:0], kernels[0]).tolist() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Conv2d(4, 2, 3)(x), "takes 4 channels"),
        (lambda x: nn.Conv2d(3, 2, 7)(x), "too small for a kernel"),
        (lambda x: nn.Conv2d(3, 2, 3, groups=2), "whole groups"),
        (lambda x: nn.Conv2d(3, 2, 3, 2, "same"), "needs a stride of 1"),
        (lambda x: nn.max_pool2d(x, 2, padding=2), "more than half"),
        (lambda x: nn.avg_pool2d(x, (2, 2, 2)), "one int or 2"),
        (lambda x: nn.max_pool1d(x, 2), "needs 2 or 3 axes"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(pb.ones((1, 3, 5, 5)))
