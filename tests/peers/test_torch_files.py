"""Files that PyTorch wrote, and ours in PyTorch."""

import argparse
import collections
import gc
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from damage import check_damage

import pullback as pb
from pullback import nn

TYPES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "float16", "bfloat16", "float32",
    "float64", "complex64", "complex128",
]  # fmt: skip


@pytest.fixture(params=["zip", "legacy", "protocol 4"])
def saved(request, tmp_path):
    def save(tree):
        torch.save(
            tree,
            path := tmp_path / "x.pt",
            _use_new_zipfile_serialization=request.param != "legacy",
            pickle_protocol=4 if request.param == "protocol 4" else 2,
        )
        return path

    return save


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (f"torch.{ours.dtype}", ours.shape) == (str(theirs.dtype), theirs.shape)
        assert ours.tolist() == theirs.tolist()
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert type(ours) is type(theirs) and np.array_equal(ours, theirs)


def samples(types):
    return {name: (torch.rand(3, 5) * 100).to(getattr(torch, name)) for name in types}


def test_types_and_views(saved):
    x, z = torch.randn(4, 5, 6), torch.randn(3, dtype=torch.complex64)
    views = [x, x.permute(2, 0, 1), x[1:, ::2, 3], x[2, 3, 4], x[:0], x[0, 0].expand(3, 6), x]
    tree = samples(TYPES) | {"views": views, "conjugate": z.conj(), "negated": (z * 2).conj().imag}
    loaded = pb.load(saved(tree))
    assert_same(loaded, tree)
    assert loaded["views"][0] is loaded["views"][-1]


def test_newer_types(tmp_path):
    tree = samples(["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"])
    torch.save(tree, tmp_path / "x.pt")
    wide = {key: x.bfloat16() if "float8" in key else x for key, x in tree.items()}
    assert_same(pb.load(tmp_path / "x.pt"), wide)


def test_a_training_checkpoint(saved):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    tree = {
        "model": model.state_dict(),
        "parameters": dict(model.named_parameters()),
        "optimizer": optimizer.state_dict(),
        "schedule": schedule.state_dict(),
        "random": (torch.get_rng_state(), np.random.RandomState(0).get_state()),
        "plain": [7, "run", None, np.float64(0.5), np.ones((2, 3)).T, torch.Size([2, 3])],
    }
    loaded = pb.load(saved(tree | {"more": [torch.device("cuda:1"), torch.bfloat16]}))
    assert loaded.pop("more") == ["cuda:1", pb.bfloat16]
    assert_same(loaded, tree)


def test_a_state_dict_restores_a_module(saved):
    theirs, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU()), torch.randn(2, 3)
    ours = pb.load(saved(theirs.state_dict()), like=nn.Sequential(nn.Linear(3, 4), nn.ReLU()))
    np.testing.assert_allclose(ours(pb.asarray(x)), theirs(x).detach(), atol=1e-6)


def test_a_checkpoint_with_other_objects(saved):
    x = torch.randn(3)
    args = argparse.Namespace(folder=Path("runs"), mean=x, seen=collections.defaultdict(int, a=x))
    wanted = {"x": x, "args": {"folder": "runs", "mean": x, "seen": {"a": x}}}
    assert_same(pb.load(saved({"x": x, "args": args})), wanted)


class Marked(torch.Tensor):
    pass


def tensors_in(tree):
    if isinstance(tree, dict | list | tuple):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [x for part in parts for x in tensors_in(part)]
    return [tree.tolist()] if isinstance(tree, pb.Tensor) else []


@pytest.mark.filterwarnings("ignore")
def test_no_tensor_is_dropped(saved):
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.tensor([3.0, 4.0])
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    parameter, marked, state = torch.nn.Parameter(-x), (-x).as_subclass(Marked), model.state_dict()
    parameter.scale = marked.scale = state.scale = x
    for thing, wanted in [
        (model, model[0].weight),
        (optimizer, optimizer.state[model[0].bias]["exp_avg"]),
        *((holder, x) for holder in (parameter, marked, state, {x}, {x: 1}, x.to_sparse())),
        (x.storage(), x),
        (torch.quantize_per_tensor(x, 0.5, 0, torch.qint8), torch.tensor([6, 8])),
    ]:
        assert wanted.tolist() in tensors_in(pb.load(saved(thing))), thing
    assert_same(pb.load(saved({"p": parameter})), {"p": -x, "__other_tensors__": [x]})
    assert_same(pb.load(saved([x, marked])), [x, -x])


def test_loaded_tensors_are_freed_at_once(saved):
    path = saved({"x": torch.ones(3)})
    gc.disable()
    try:
        alive = weakref.ref(pb.load(path)["x"])
        assert alive() is None
    finally:
        gc.enable()


def test_a_view_that_would_fill_the_memory_is_refused(saved):
    with pytest.raises(ValueError, match="limit of 16 times its size"):
        pb.load(saved(torch.ones(1).expand(10**6, 10**6)))


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_opens_what_is_saved_under_its_suffix(tmp_path, mmap):
    tree = samples([*TYPES, "uint16", "uint32", "uint64"])
    tree |= {"none": torch.ones(0, 2), "one": torch.tensor(2), "é": "é", "n": 2**70, "z": 1j}
    torch.save(tree | {"tied": tree["int8"], "nothing": None}, tmp_path / "x.pt")
    pb.save(tmp_path / "y.pth", ours := pb.load(tmp_path / "x.pt"))
    theirs = torch.load(tmp_path / "y.pth", weights_only=True, mmap=mmap)
    assert_same(ours, theirs)
    assert theirs["tied"].data_ptr() == theirs["int8"].data_ptr()
    assert theirs["complex128"].data_ptr() % 64 == 0
    pb.save(tmp_path / "z.pt", x := ours["float32"].T)
    assert_same(x, torch.load(tmp_path / "z.pt", mmap=mmap))


@pytest.mark.filterwarnings("ignore")
def test_damage(saved):
    check_damage(saved({"a": torch.arange(6.0).reshape(2, 3).T, "b": [np.ones(2), torch.ones(1)]}))


def test_checksums_and_repacked_archives(tmp_path):
    x, path = torch.arange(100.0), tmp_path / "x.pt"
    torch.save(x, path)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "y.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(pb.load(tmp_path / "y.pt"), x)
    path.write_bytes(path.read_bytes().replace(x.numpy().tobytes(), (x + 1).numpy().tobytes()))
    with pytest.raises(ValueError, match="checksum"):
        pb.load(path)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(x, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(pb.load(path), x)


def test_torch_is_not_imported(tmp_path):
    torch.save({"x": torch.ones(1)}, tmp_path / "x.pt")
    code = "import sys, pullback as pb; pb.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "x.pt"], check=True)


def test_safetensors_both_ways(tmp_path):
    tree, path = samples([*TYPES[:-1], "uint16", "uint32", "uint64"]), tmp_path / "x.safetensors"
    safetensors.torch.save_file(tree, path)
    ours = pb.load(path)
    pb.save(path, ours)
    back = safetensors.torch.load_file(path)
    for key, x in tree.items():
        assert_same(ours[key], x)
        assert_same(ours[key], back[key])


def test_a_tied_module_opens_in_pytorch(tmp_path):
    ours = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    ours[1].weight, theirs[1].weight = ours[0].weight, theirs[0].weight
    pb.save(tmp_path / "x.safetensors", ours)
    safetensors.torch.load_model(theirs, tmp_path / "x.safetensors")
    assert_same(ours.state_dict(), theirs.state_dict())
