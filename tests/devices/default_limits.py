"""WebGPU at its default limits, which are also Apple's, in a process of its own.

The device is opened with those limits, and refuses any shader that passes them.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from checks import assert_as_on_the_processor, floats, on

import pullback as pb
from pullback import nn, optim
from pullback._runtime.execute import gpu
from pullback._runtime.webgpu import device as backend

# The specification's section 3.6.2, "Limits".
DEFAULTS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-uniform-buffer-binding-size": 64 << 10,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
}


@pytest.fixture(scope="module", autouse=True)
def _limited():
    whole = backend._adapter

    def limited(wgpu):
        real = whole(wgpu)
        kept = {name: getattr(real, name) for name in ("info", "features", "request_device_sync")}
        return SimpleNamespace(limits=real.limits | DEFAULTS, **kept)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_adapter", limited)
        assert DEFAULTS.items() <= gpu("webgpu").device.limits.items()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 128), nn.Linear(128, 10)
        self.layer = nn.TransformerEncoderLayer(128, 2, 64, 0.0, batch_first=True)

    def forward(self, tokens):
        return self.head(pb.mean(self.layer(self.embed(tokens)), axis=1))


def mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), floats(8, 784)


def cnn():
    block = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(128, 10)), floats(8, 3, 8, 8)


def transformer():
    return Transformer(), np.arange(8 * 40).reshape(8, 40) ** 2 % 47


@pytest.mark.parametrize("make", [mlp, cnn, transformer])
def test_training(make):
    def losses(device):
        model, inputs = make()
        optimizer = optim.AdamW(model.to(device), lr=1e-3)

        @pb.jit
        def step(x, y):
            value, grads = pb.value_and_grad(lambda m: nn.cross_entropy(m(x), y))(model)
            optimizer.step(grads)
            return value

        found = [step(*on(device, (inputs, np.arange(8)))) for _ in range(4)]
        assert found[-1] < found[0]
        return found

    assert_as_on_the_processor("webgpu", losses, 1e-3)


@pytest.mark.parametrize(
    "f",
    [
        sum,
        lambda xs: pb.concat(xs[:8]) * pb.concat(xs[8:16]),
        lambda xs: [pb.sum(x * xs[0]) for x in xs],
        lambda xs: sum(xs[2:], xs[0] @ xs[1]),
        lambda xs: pb.cumsum(sum(xs), axis=0),
    ],
)
def test_more_operands_than_bindings(f):
    arrays = list(floats(20, 33, 33))
    assert_as_on_the_processor("webgpu", lambda device: pb.jit(f)(on(device, arrays)))
