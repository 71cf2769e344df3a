"""`pb.save` and `pb.load`, with safetensors and NumPy's files. PyTorch's are in tests/peers."""

import argparse
import collections
import dataclasses
import enum
import io
import json
import os
import pickle
import stat
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from damage import check_damage

import pullback as pb
from pullback import nn, optim

TYPES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
    "bfloat16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip


@pytest.fixture
def path(tmp_path):
    return tmp_path / "größe 1.safetensors"


def bits(x):
    array = np.asarray(x)
    return array.dtype, array.shape, array.tobytes()


def random_bits(dtype, shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
    return raw.view(dtype).reshape(shape)


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.count = pb.random.integers(3, low=0, high=1000)
        self.register_buffer("table", pb.random.normal(2), persistent=False)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_and_shape_keeps_its_bits(path, dtype):
    arrays = {str(shape): random_bits(dtype, shape) for shape in [(), (0, 3), (5,), (3, 1, 70)]}
    tensors = {key: pb.asarray(array) for key, array in arrays.items()}
    pb.save(path, tensors | {"turned": tensors["(3, 1, 70)"].mT, "array": arrays["(5,)"][::2]})
    arrays |= {"turned": arrays["(3, 1, 70)"].mT, "array": arrays["(5,)"][::2]}
    loaded, theirs = pb.load(path), safetensors.numpy.load_file(path)
    assert list(loaded) == list(arrays)
    for key, array in arrays.items():
        assert bits(loaded[key]) == bits(array)
        assert theirs[key].tobytes() == array.tobytes()


def test_a_tree_with_plain_leaves_and_structure(path):
    @dataclasses.dataclass
    class Record:
        x: object
        note: str

    def tree(k):
        plain = [k, 2**80 * k, -0.0 * k, float("inf") * k, k > 1, 1j * k, None, 'a "é"\n' * k]
        diagonal = pb.structured(pb.asarray([1j, 2], dtype=pb.complex128) * k, (0, 0))
        arrays = np.full(2, k), np.float32(k)
        return {"plain": plain, 3: Record(diagonal, str(k)), "arrays": arrays, "empty": {}}

    pb.save(path, tree(2))
    assert repr(pb.load(path, like=tree(1))) == repr(tree(2))
    flat = pb.load(path)
    assert (flat["plain.6"], flat["3.note"], flat["3.x"].axis_classes) == (None, "2", (0, 0))
    assert safetensors.numpy.load_file(path)["3.x"].shape == (2, 2)  # the payload, in pairs


def test_a_module_is_its_state_dict_and_keeps_its_ties(path):
    model, other = Tied(), Tied()
    other.first.bias.requires_grad_(False)
    before = bits(other.first.weight)
    pb.save(path, model)
    flat = pb.load(path)
    assert list(flat) == list(model.state_dict())
    assert flat["first.weight"] is flat["second.weight"]
    assert "second.weight" not in safetensors.numpy.load_file(path)
    new = pb.load(path, like=other)
    assert new.first.weight is new.second.weight and type(new.first.weight) is nn.Parameter
    assert not new.first.bias.requires_grad and bits(new.table) == bits(other.table)
    assert all(bits(x) == bits(flat[key]) for key, x in new.state_dict().items())
    assert bits(other.first.weight) == before


def test_either_key_of_a_tie_will_do_but_they_must_agree(path):
    state = {key: np.asarray(x) for key, x in Tied().state_dict().items()}
    weight = state.pop("first.weight")
    safetensors.numpy.save_file(state, path)
    assert bits(pb.load(path, like=Tied()).first.weight) == bits(weight)
    safetensors.numpy.save_file(state | {"first.weight": weight + 1}, path)
    with pytest.raises(ValueError, match="differ, but `like` ties them"):
        pb.load(path, like=Tied())


def test_a_restored_optimiser_and_generator_go_on_alike(path):
    def start(seed):
        model = nn.Linear(3, 1)
        return model, optim.Adam(model, lr=0.1), pb.random.Generator(seed)

    def step(model, optimizer, rng):
        x = pb.vmap(lambda: pb.random.normal(3, rng=rng), axis_size=4)()
        optimizer.step(pb.grad(lambda m: pb.sum(m(x) ** 2))(model))
        return bits(model.weight)

    step(*(run := start(1)))
    pb.save(path, run)
    assert step(*pb.load(path, like=start(2))) == step(*run)


@pytest.mark.parametrize(
    ("like", "error", "message"),
    [
        ({"a": pb.zeros(3)}, ValueError, r"'a' is float32\[2\], but `like` has float32\[3\]"),
        ({"a": np.zeros(2)}, TypeError, r"`like` has float64\[2\]"),
        ({"b": pb.zeros(2)}, ValueError, "missing keys: 'b'; unexpected keys: 'a'"),
        ({"a": None}, ValueError, "unexpected keys: 'a'"),
    ],
)
def test_like_must_fit(path, like, error, message):
    pb.save(path, {"a": pb.ones(2)})
    with pytest.raises(error, match=message):
        pb.load(path, like=like)
    assert pb.load(path, like={"a": pb.Spec((2,))})["a"].tolist() == [1, 1]


def test_a_refused_tree_leaves_the_old_file(path):
    pb.save(path, {"a": 1})
    (loop := []).append(loop)
    for tree, error, message in [
        ({"a.b": 1, "a": {"b": 2}}, ValueError, "two leaves would have the key 'a.b'"),
        ({1: 1, "1": 2}, ValueError, "two leaves"),
        ({"f": print}, TypeError, "'f' is a builtin_function"),
        ({"m": np.ma.array([1, 2], mask=[0, 1])}, TypeError, "'m' has masked elements"),
        ({"__metadata__": pb.ones(1)}, ValueError, "__metadata__"),
        (loop, ValueError, "200 deep"),
        ({"x": pb.ones(2)[pb.asarray([5])]}, IndexError, "5"),
    ]:
        with pytest.raises(error, match=message):
            pb.save(path, tree)
    with pytest.raises(TypeError, match="the path comes first"):
        pb.save({"a": 1}, path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        pb.save(path.parent / "absent" / "x", {})
    with pytest.raises(IsADirectoryError):
        pb.save(path.parent, {})
    assert pb.load(path) == {"a": 1} and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="uses resource limits")
def test_a_full_disk_leaves_the_old_file(path):
    pb.save(path, {"a": 1})
    code = (
        "import resource, sys, pullback as pb; save, x = pb.save, pb.ones(10_000)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); save(sys.argv[1], x)"
    )
    run = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "OSError: cannot write" in run.stderr
    assert pb.load(path) == {"a": 1} and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="uses modes and links")
def test_modes_and_links_are_those_of_an_ordinary_write(path, tmp_path):
    (ordinary := tmp_path / "ordinary").touch()
    pb.save(path, {})
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    pb.save(link, {"a": 1})
    assert link.is_symlink() and pb.load(path) == {"a": 1}
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("name", ["x.safetensors", "x.npy", "x.npz", "x.pt"])
def test_a_read_only_file_stays(tmp_path, name):
    pb.save(path := tmp_path / name, pb.ones(1))
    before = path.read_bytes()
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=f"{name}: it is read-only"):
        pb.save(path, pb.zeros(1))
    assert path.read_bytes() == before and os.listdir(tmp_path) == [name]


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_not_its_time(path):
    pb.save(path, {})
    os.chown(path, 1234, 5678)
    os.utime(path, (0, 0))
    pb.save(path, {})
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678) and path.stat().st_mtime > 0


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    pb.save("~/x.safetensors", {"a": 1})
    assert pb.load(tmp_path / "x.safetensors") == pb.load("~/x.safetensors") == {"a": 1}


def test_the_suffix_chooses_numpys_formats(tmp_path):
    arrays = {name: random_bits(name, (2, 3)).T for name in TYPES if name != "bfloat16"}
    pb.save(tmp_path / "x.NPZ", arrays | {"half": pb.full(1, 1.5, pb.bfloat16), "run": {"n": 7}})
    with np.load(tmp_path / "x.NPZ") as theirs:
        assert all(bits(theirs[name]) == bits(array) for name, array in arrays.items())
        assert (theirs["half"], theirs["run.n"]) == (1.5, 7)
    pb.save(tmp_path / "x.npy", pb.arange(6).reshape(2, 3).T)
    assert np.load(tmp_path / "x.npy").tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("name", ["x.npz", "x.pt", "x.ckpt"])
def test_every_format_gives_the_tree_back(tmp_path, name):
    def tree(k):
        tensors = [pb.full(shape, k, dtype) for dtype in TYPES for shape in [(), (0, 2), (2,)]]
        return {
            "model": Tied(),
            "é/x": tensors,
            "plain": [k, 0.1 * k, k > 1, 1j * k, None, "é" * k],
        }

    pb.save(tmp_path / name, saved := tree(2))
    found = pb.load(tmp_path / name, like=tree(1))
    assert bits(found.pop("model").second.weight) == bits(saved.pop("model").first.weight)
    assert repr(found) == repr(saved)


@pytest.mark.parametrize(
    ("name", "tree", "message"),
    [
        ("x.h5", {}, "writes no .h5 files"),
        ("x.json", {}, "writes no .json files"),
        ("x.npy", {"a": np.ones(1)}, "holds one array"),
        ("x.npy", np.ones(1, ml_dtypes.bfloat16), "bfloat16"),
        ("x.npz", {"a": 2**80}, "cannot hold 'a'"),
        ("x.npz", {"a\0b": 1}, "cannot hold the key"),
        ("x.pt", {"a": pb.structured(np.ones(2), (0, 0))}, "structured"),
    ],
)
def test_what_a_suffix_cannot_hold_is_refused_but_older_files_open(path, name, tree, message):
    pb.save(path, {"a": 1})
    path = path.rename(path.with_name(name))
    with pytest.raises(ValueError, match=f"{message}.*safetensors"):
        pb.save(path, tree)
    assert pb.load(path) == {"a": 1} and os.listdir(path.parent) == [name]


def test_loaded_tensors_outlive_their_file(path):
    pb.save(path, {"x": np.arange(100_000)})
    x = pb.load(path)["x"]
    path.write_bytes(b"")
    pb.save(path, {"x": x + 1})
    assert np.array_equal(x, np.arange(100_000))


def test_float8_widens_and_odd_booleans_are_true(path):
    small = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    safetensors.numpy.save_file({"x": small, "b": np.uint8([0, 2]).view(bool)}, path)
    loaded = pb.load(path)
    assert loaded["x"].dtype == pb.bfloat16 and bits(loaded["b"]) == bits([False, True])
    np.testing.assert_array_equal(np.asarray(loaded["x"], np.float32), small.astype(np.float32))


def test_a_newer_format_is_refused(path):
    safetensors.numpy.save_file({}, path, {"pullback": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match="version 2 of pullback's format"):
        pb.load(path)


def test_shards(tmp_path):
    homes = {"b": "m-1.safetensors", "a": "m-2.safetensors"}
    for value, (key, name) in enumerate(homes.items()):
        safetensors.numpy.save_file({key: np.full(1, value)}, tmp_path / name)
    with pytest.raises(ValueError, match="several files"):
        pb.load(tmp_path)
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}), "utf-8-sig")
    for place in (index, tmp_path):
        assert {key: x.item() for key, x in pb.load(place).items()} == {"b": 0, "a": 1}
    for name, error, message in [
        ("m-1.safetensors", ValueError, "'a' is in m-1.safetensors, but it is not"),
        ("m-3.safetensors", FileNotFoundError, "m-3.safetensors', which is missing"),
        ("../m.safetensors", ValueError, "outside its folder"),
    ]:
        index.write_text(json.dumps({"weight_map": {"a": name}}))
        with pytest.raises(error, match=message):
            pb.load(tmp_path)


def test_a_tensor_that_the_index_lacks_is_kept(tmp_path):
    safetensors.numpy.save_file({"a": np.ones(1), "b": np.ones(1)}, tmp_path / "1.safetensors")
    (index := tmp_path / "index.json").write_text('{"weight_map": {"b": "1.safetensors"}}')
    assert list(pb.load(index)) == ["b", "a"]


def test_numpy_files(tmp_path):
    table = np.arange(6.0).reshape(2, 3)
    arrays = {"c": table, "f": table.T, "big": table.astype(">i4"), "none": table[:0], "one": 2j}
    for key, array in arrays.items():
        np.save(tmp_path / key, array)
        assert np.array_equal(pb.load(tmp_path / f"{key}.npy"), array)
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "all", names=np.array(["x", "yy"]), **arrays)
        loaded = pb.load(tmp_path / "all.npz")
        assert loaded.pop("names").tolist() == ["x", "yy"]
        assert all(isinstance(x, pb.Tensor) for x in loaded.values())
        assert all(np.array_equal(loaded[key], array) for key, array in arrays.items())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def torch_archive(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x/data.pkl", content)
    return path


def test_a_changed_bit_deep_in_an_npz_is_noticed(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.arange(10_000))
    assert pb.load(path)["x"].tolist() == list(range(10_000))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="CRC"):
        pb.load(path)


def test_a_type_that_would_add_axes_is_refused(tmp_path):
    header = {"descr": "8f4", "fortran_order": False, "shape": (0, 4)}
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as file, file.open("x.npy", "w") as x:
        np.lib.format.write_array_header_1_0(x, header)
    with pytest.raises(ValueError, match="has the type"):
        pb.load(path)


def test_pickled_bytes_in_another_encoding_are_refused(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("x/data.pkl", pickle.dumps(b"\xff", 2).replace(b"latin1", b"utf-16"))
    with pytest.raises(ValueError, match="utf-16"):
        pb.load(path)


def test_no_code_runs(tmp_path):
    bait = Touch(tmp_path / "touched")
    np.save(tmp_path / "a.npy", np.array([bait]))
    np.savez(tmp_path / "b.npz", x=np.array([bait]))
    (tmp_path / "c.pt").write_bytes(pickle.dumps(bait))
    for file in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match="runs no code"):
            pb.load(file)
    found = pb.load(torch_archive(tmp_path / "d.pt", pickle.dumps({"x": bait}, 4)))
    assert found["x"] == {"__class__": f"{open.__module__}.open", "__args__": (str(bait.path), "w")}
    assert not bait.path.exists()


class Mode(enum.Enum):
    FAST = 3


class Options(dict):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float


class Branch:
    def __init__(self, parent=None):
        self.parent, self.children = parent, () if parent else (Branch(self),)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_objects_become_plain_data(path, protocol):
    def record(kind, **attributes):
        return {"__class__": f"{__name__}.{kind.__name__}", **attributes}

    def loaded(x):
        return pb.load(torch_archive(path, pickle.dumps(x, protocol)))

    for thing, plain in [
        (argparse.Namespace(lr=0.1, data=PurePosixPath("/a/b")), {"lr": 0.1, "data": "/a/b"}),
        ({PureWindowsPath("C:/a"): Options}, {"C:\\a": f"{__name__}.Options"}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.deque([1, 2], 5), [1, 2]),
        (Options(depth=Options(n=2)), {"depth": {"n": 2}}),
        (Slotted(0.5), record(Slotted, rate=0.5)),
        (np.array([[1, "a"], [None, [2]]], object), [[1, "a"], [None, [2]]]),
        ([np.str_(""), np.float32(2), np.dtype("i2")], ["", 2, np.int16]),
        (
            Branch(),
            record(Branch, parent=None, children=(record(Branch, parent=None, children=()),)),
        ),
    ]:
        assert loaded(thing) == plain
    mode = loaded(Mode.FAST)
    assert loaded({1: 2, Mode.FAST: {Mode.FAST}}) == {1: 2, "__items__": [(mode, [mode])]}
    assert loaded(np.arange(6).reshape(2, 3).T).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert len(loaded([np.datetime64(1, "D"), np.zeros(2, "i2,f4"), np.random.default_rng()])) == 3
    (loop := []).append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        loaded(loop)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_plain_values(path, protocol):
    plain = [1, 300, 2**70, -0.5, 1j, "é" * 300, b"", b"\xff", None, True, (), (1,), (1, 2, 3, 4)]
    tree = collections.OrderedDict(a=plain, b={(1, "k"): {2}, 3: frozenset("x")}, c=plain)
    assert pb.load(torch_archive(path, pickle.dumps(tree, protocol))) == tree


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def test_sizes_that_a_file_only_claims_cost_no_memory(path):
    def npz():
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", npy_header((10**10,)))

    header = b'{"x":{"dtype":"F32","shape":[10000000000],"data_offsets":[0,40000000000]}}'
    pb.save(path, {})
    for write, message in [
        (lambda: path.write_bytes(struct.pack("<Q", 4 * 10**9) + b"{}"), "truncated"),
        (lambda: path.write_bytes(struct.pack("<Q", len(header)) + header), "truncated"),
        (lambda: path.write_bytes(npy_header((10**10,))), "truncated"),
        (npz, "0 bytes for the shape"),
        (lambda: path.write_bytes(b"\x80\x04\x8e" + struct.pack("<Q", 10**10)), "bytes"),
        (lambda: path.write_bytes(b"\x80\x02Nr\xff\xff\xff\x7f."), "not one that torch.save"),
        (lambda: torch_archive(path, b"\x80\x02})" + b"\x85" * 5000 + b"Ns."), "64 parts"),
        (lambda: torch_archive(path, b"\x80\x02)" + b"\x85" * 5000 + b"."), "200 deep"),
        (lambda: path.write_bytes(b"version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda: path.write_bytes(b"<html>Not found</html>"), "starts with b'<html>"),
    ]:
        write()
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match=f"größe 1.safetensors: .*{message}"):
                pb.load(path)
            assert tracemalloc.get_traced_memory()[1] < 10**7
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("kind", ["safetensors", "npy", "npz"])
@pytest.mark.filterwarnings("ignore")  # NumPy warns of damaged headers that look old
def test_damage_gives_an_error_that_names_the_file(tmp_path, kind):
    path, x = tmp_path / f"x.{kind}", np.arange(4.0)
    {"safetensors": pb.save, "npy": np.save, "npz": np.savez_compressed}[kind](path, x + 1j)
    check_damage(path)
