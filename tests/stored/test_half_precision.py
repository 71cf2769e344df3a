"""What the first release stored has no master weights, and no `draws` in a loader's state.

The files are never made again. That release wrote them by running this file.
"""

import lzma
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

HERE = Path(__file__).parent
RATE = 2**-10  # a quarter of the gap between 1 and the bfloat16 below it


def learner():
    model = nn.Linear(1, 1, bias=False, dtype=pb.bfloat16)
    model.weight[...] = 1
    return model, optim.Adam(model, RATE)


def loader():
    return pb.data.DataLoader(np.arange(4.0), 1, shuffle=True)


def loss(model, *_):
    return pb.sum(model.weight)


def stepped(model, optimizer, steps):
    for _ in range(steps):
        optimizer.step(pb.grad(loss)(model))
    return model, optimizer


def fitted(path, epochs):
    pair = learner()
    pb.train.fit(*pair, loss, loader(), epochs=epochs, checkpoint=path, progress=False)
    return pair


def check(model, optimizer):
    """The four steps before saving were lost to rounding, and the four after it were not."""
    master = optimizer.state_dict()["state"][0]["master_weight"]
    assert master.item() == pytest.approx(1 - 4 * RATE, abs=1e-6)
    assert (model.weight.item(), optimizer.step_count.item()) == (1 - 4 * RATE, 8)


def test_a_pickle_goes_on():
    check(*stepped(*pickle.loads(lzma.decompress((HERE / "half_v1.pickle.xz").read_bytes())), 4))


def test_saved_states_go_on():
    (model, optimizer), data = stepped(*learner(), 1), loader()
    like = {"whole": stepped(*learner(), 1), "state": optimizer.state_dict()}
    found = pb.load(HERE / "half_v1.safetensors", like=like | {"data": data.state_dict()})
    check(*stepped(*found["whole"], 4))
    optimizer.load_state_dict(found["state"])
    check(*stepped(model, optimizer, 4))
    pb.random.seed(9)
    data.load_state_dict(found["data"])
    _, *rest = pb.data.DataLoader(np.arange(4.0), 1, shuffle=True, seed=0)
    pb.testing.assert_close(list(data), rest)


def test_a_checkpoint_goes_on(tmp_path):
    check(*fitted(shutil.copy(HERE / "half_checkpoint_v1.safetensors", tmp_path), 2))


if __name__ == "__main__" and not (HERE / "half_v1.safetensors").exists():
    pair = stepped(*learner(), 4)
    next(iter(data := loader()))
    tree = {"whole": pair, "state": pair[1].state_dict(), "data": data.state_dict()}
    pb.save(HERE / "half_v1.safetensors", tree)
    (HERE / "half_v1.pickle.xz").write_bytes(lzma.compress(pickle.dumps(pair, 4)))
    fitted(HERE / "half_checkpoint_v1.safetensors", 1)


def test_a_pickle_from_another_release_of_ml_dtypes_leaves_bfloat16_usable():
    """Release 0.5.0 sets the flag NPY_NEEDS_PYAPI, and 0.6.0 does not."""
    ours = pickle.dumps(pb.asarray([1.5, 2], dtype=pb.bfloat16), protocol=2)
    flags, other = (b"K%ct" % x for x in (pb.bfloat16.flags, pb.bfloat16.flags ^ 16))
    assert ours.count(flags) == 1
    x = pickle.loads(ours.replace(flags, other))
    assert (x + pb.ones(2, dtype=pb.bfloat16)).tolist() == [2.5, 3]
