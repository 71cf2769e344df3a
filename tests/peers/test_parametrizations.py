"""Weight norm and spectral norm against PyTorch's parametrizations, from its state dict."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations, parametrize

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

LAYERS = {
    "Linear": ((4, 3), (5, 4), "weight"),
    "Conv1d": ((2, 3, 3), (2, 2, 6), "weight"),
    "ConvTranspose2d": ((2, 3, 2), (2, 2, 3, 3), "weight"),
    "GRUCell": ((4, 3), (5, 4), "weight_ih"),
    "LayerNorm": ((4,), (5, 4), "weight"),
}
WRAPPERS = {
    "weight": [("weight_norm", {})],
    "weight, axis -2": [("weight_norm", {"axis": -2})],
    "weight, axis -1": [("weight_norm", {"axis": -1})],
    "weight, whole": [("weight_norm", {"axis": None})],
    "spectral": [("spectral_norm", {})],
    "spectral, three steps": [("spectral_norm", {"n_power_iterations": 3, "axis": -1})],
    "both": [("weight_norm", {}), ("spectral_norm", {})],
}


def close(ours, theirs):
    theirs = pb.tree.map(lambda x: x.detach().numpy(), theirs)
    assert_close(ours, theirs, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("style", ["tape", "grad", "jit"])
@pytest.mark.parametrize("wrappers", WRAPPERS)
@pytest.mark.parametrize("kind", LAYERS)
def test_training(kind, wrappers, style):
    if kind == "LayerNorm" and "-2" in wrappers:
        pytest.skip("its weight has one axis")
    torch.manual_seed(0)
    sizes, shape, name = LAYERS[kind]
    ours, theirs = (getattr(lib, kind)(*sizes).double() for lib in (nn, torch.nn))
    ours.requires_grad_()
    for wrapper, settings in WRAPPERS[wrappers]:
        getattr(nn, wrapper)(ours, name, **settings)
        renamed = {key.replace("axis", "dim"): value for key, value in settings.items()}
        getattr(parametrizations, wrapper)(theirs, name, **renamed)
    ours.load_state_dict(theirs.state_dict())
    optimizer, reference = optim.SGD(ours, lr=0.05), torch.optim.SGD(theirs.parameters(), lr=0.05)

    def loss(model, x):  # two calls, as a discriminator has
        return pb.mean(pb.sin(model(x)) * model(-x))

    def step(x):
        if style == "tape":
            optimizer.zero_grad()
            loss(ours, x).backward()
            optimizer.step()
        else:
            optimizer.step(pb.grad(loss)(ours, x))

    step, rng = pb.jit(step) if style == "jit" else step, np.random.default_rng(0)
    for training in (True, True, False, True):
        x = torch.tensor(rng.normal(size=shape))
        ours.train(training)
        theirs.train(training).zero_grad()
        (theirs(x).sin() * theirs(-x)).mean().backward()
        reference.step()
        step(pb.asarray(x.numpy()))
        close(ours.state_dict(), dict(theirs.state_dict()))
    nn.remove_parametrizations(ours.eval(), name)
    parametrize.remove_parametrizations(theirs.eval(), name)
    close(ours.state_dict(), dict(theirs.state_dict()))
