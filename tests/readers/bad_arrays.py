"""What `pb.load` reads. Whatever it accepts is compared with another reader's result."""

import collections
import dataclasses
import io
import json
import pickle
import struct
import zipfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy
from mutation import changed, damaged, edited, excessive, refusing, zipped

import pullback as pb
from pullback.train._checkpoint import read as read_checkpoint

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
ARRAYS = {"table": TABLE, "turned": TABLE.T.astype(">i2"), "none": TABLE[:0], "one": np.array(1j)}


def loaded(folder, content, cause=""):
    (path := folder / "input").write_bytes(content)
    with refusing(f"load: cannot read .*input: .*{cause}"):
        return pb.load(path)


def plain(x):
    """A form that `==` compares bit for bit. Only plain data has one."""
    if isinstance(x, pb.Tensor | np.ndarray | np.generic):
        x = np.asarray(x)
        x = x.astype(x.dtype.newbyteorder("=")) if x.dtype != bool else x.view(np.uint8) != 0
        return x.dtype, x.shape, x.tobytes()
    if isinstance(x, dict):
        return {plain(key): plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple | set | frozenset):
        return (frozenset if isinstance(x, set | frozenset) else tuple)(map(plain, x))
    assert x is None or isinstance(x, int | float | complex | str | bytes | bytearray | np.dtype), x
    return repr(x)


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


@damaged
def npy(rng, folder):
    content = changed(rng, saved(np.save, rng.choice(list(ARRAYS.values()))))
    assert plain(loaded(folder, content)) == plain(np.load(stream := io.BytesIO(content)))
    assert stream.read(6) in (b"", b"\x93NUMPY"), "the shape leaves out some of the data"


@damaged
def npz(rng, folder):
    """An archive has checksums, so nothing in it may change unnoticed."""
    members = {f"{key}.npy": saved(np.save, x) for key, x in ARRAYS.items()}
    content = zipped(members, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    assert plain(loaded(folder, changed(rng, content))) == plain(ARRAYS)


@damaged
def npz_member(rng, folder):
    member = changed(rng, saved(np.save, rng.choice(list(ARRAYS.values()))))
    found = loaded(folder, zipped({"x.npy": member}))
    assert plain(found) == plain({"x": np.load(io.BytesIO(member))})


def with_header(header, body):
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + body


def header_and_body(content):
    end = 8 + struct.unpack("<Q", content[:8])[0]
    return json.loads(content[8:end]), content[end:]


@damaged
def safetensors_header(rng, folder):
    content = safetensors.numpy.save({"a": TABLE, "b": TABLE > 3, "c": TABLE[:0]})
    header, body = header_and_body(content)
    content = rng.choice([changed(rng, content), with_header(edited(rng, header), body)])
    assert plain(loaded(folder, content)) == plain(safetensors.numpy.load(content))


@damaged
def safetensors_notes(rng, folder):
    """A note may be lost, as another tool might lose it, but none may be misread."""
    notes = {
        "a": {"dtype": "complex128", "axis_classes": [0, 0]},
        "b": {"same_as": "a"},
        "c": {"value": 3},
        "d": {"complex": [1.0, 2.0]},
    }
    ours = {"version": 1, "keys": notes}
    text = rng.choice(
        [changed(rng, json.dumps(ours).encode()), json.dumps(edited(rng, ours)).encode()]
    )
    pairs = np.arange(4.0).reshape(2, 2)
    found = loaded(
        folder, safetensors.numpy.save({"a": pairs}, {"pullback": text.decode("latin-1")})
    )
    notes = json.loads(text.decode("latin-1"))["keys"]
    assert all(key in found for key, note in notes.items() if note.keys() & {"value", "complex"})
    assert (found["a"].dtype == pb.complex128) == ("dtype" in notes.get("a", {}))
    plain(found)


@damaged
def shards(rng, folder):
    homes = {"a": "1.safetensors", "b": "2.safetensors"}
    for key, name in homes.items():
        safetensors.numpy.save_file({key: np.array([ord(key)])}, folder / name)
    index = {"metadata": {"total_size": 16}, "weight_map": homes}
    text = rng.choice(
        [changed(rng, json.dumps(index).encode()), json.dumps(edited(rng, index)).encode()]
    )
    (folder / "m.safetensors.index.json").write_bytes(text)
    with refusing("load: .*index.json", (ValueError, FileNotFoundError)):
        found = pb.load(folder)
    assert plain(found) == plain(
        {key: np.array([ord(key)]) for key in json.loads(text)["weight_map"]}
    )


@damaged
def checkpoint(rng, folder):
    values = pb.load(Path(__file__).parents[1] / "training/checkpoint_v1.safetensors")
    run = json.loads(values["run"])
    pb.save(path := folder / "run", values | {"run": json.dumps(edited(rng, run))})
    with refusing("run is corrupt"):
        progress, position, _ = read_checkpoint(path)
    assert 0 <= progress.best <= len(progress.history) and isinstance(position, dict)
    assert progress.step + progress.means.samples >= 0 <= progress.seconds
    for row in (*progress.history, progress.means.sums):
        assert all(isinstance(x, int | float) for x in row.values())
    assert all(epoch >= 0 <= batch for epoch, batch in dataclasses.asdict(progress)["traced"])


# PyTorch's files, without PyTorch.


def rebuild(storage, offset, shape, strides, *_):
    steps = [storage.itemsize * n for n in strides]
    return np.lib.stride_tricks.as_strided(storage[offset:], tuple(shape), steps)


class View:
    def __init__(self, *place):
        self.place = place

    def __reduce__(self):
        return rebuild, (TABLE, *self.place, False, collections.OrderedDict())


class Writer(pickle.Pickler):
    def persistent_id(self, x):
        return ("storage", np.float32, "0", "cpu", TABLE.size) if x is TABLE else None


NAMES = {
    "torch._utils._rebuild_tensor_v2", "torch.FloatStorage", "collections.OrderedDict",
    "_codecs.encode", "__builtin__.complex", "__builtin__.set",
}  # fmt: skip


class Named(str):
    """A function that is never called is loaded as its name."""

    def __new__(cls, name, function):
        (self := super().__new__(cls, name)).function = function
        return self

    def __call__(self, *arguments):
        return self.function(*arguments)


class Reader(pickle._Unpickler):
    """Only for what `pb.load` has accepted."""

    def find_class(self, module, name):
        if f"{module}.{name}" not in NAMES:  # `pb.load` describes it, and nothing may import it
            raise pickle.UnpicklingError
        ours = {"_rebuild_tensor_v2": rebuild, "FloatStorage": TABLE.dtype}
        function = ours.get(name) or super().find_class(module, name)
        return function if name == "FloatStorage" else Named(f"{module}.{name}", function)

    def persistent_load(self, identifier):
        return TABLE.ravel()


def pickled(tree):
    Writer(stream := io.BytesIO(), 2).dump(tree)
    content = stream.getvalue().replace(b"numpy\nfloat32", b"torch\nFloatStorage")
    return content.replace(f"{__name__}\nrebuild".encode(), b"torch._utils\n_rebuild_tensor_v2")


@cache
def state():
    others = [2**70, -0.5, 1j, "é", b"\xff", None, {2, 3}, (1, "k")]
    views = View(0, (3, 4), (4, 1)), View(1, (2, 3), (1, 4))
    return pickled(collections.OrderedDict(a=views[0], b={(1, 2): views[1]}, c=others, d=views[0]))


def archive(content, method=zipfile.ZIP_STORED):
    return zipped(
        {"x/data.pkl": content, "x/byteorder": b"little", "x/data/0": TABLE.tobytes()}, method
    )


def legacy(content):
    before = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    storage = struct.pack("<Q", TABLE.size) + TABLE.tobytes()
    return b"".join([*map(pickled, before), content, pickled(["0"]), storage])


@damaged
def torch_archive(rng, folder):
    content = archive(state(), rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    assert plain(loaded(folder, changed(rng, content))) == plain(Reader(io.BytesIO(state())).load())


@damaged
def torch_pickle(rng, folder):
    content = changed(rng, state())
    found = loaded(folder, rng.choice([archive, legacy])(content))
    if isinstance(found, dict) and found.pop("__other_tensors__", None):  # cut off from the tree
        found = found.get("__value__", found)
    found = plain(found)
    try:
        wanted = Reader(io.BytesIO(content)).load()
    except (pickle.UnpicklingError, ValueError, AttributeError, TypeError):
        return  # in a part that does not bear on the data, such as the number of the protocol
    assert found == plain(wanted)


@damaged
def torch_legacy(rng, folder):
    plain(loaded(folder, changed(rng, legacy(state()))))


# More than the limits allow.


def npy_header(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


def claiming(content, size):
    """The archive, with its first member said to unpack to `size` bytes."""
    at = content.index(b"PK\1\2") + 24
    return content[:at] + struct.pack("<I", size) + content[at + 4 :]


def bomb(name, start, size=None):
    """An archive of 2 MB that unpacks to 2 GB, in blocks that are packed only once."""
    packer = zlib.compressobj(wbits=-15)
    first, zeros = (
        packer.compress(x) + packer.flush(zlib.Z_FULL_FLUSH) for x in (start, bytes(1 << 20))
    )
    content = bytearray(zipped({name: first + zeros * 2048 + packer.flush()}))
    content[8] = content[content.rindex(b"PK\1\2") + 10] = zipfile.ZIP_DEFLATED
    return claiming(bytes(content), size or len(start) + (2 << 30))


@excessive
def npz_bomb(folder):
    """Three entries share the same packed bytes."""
    content = bomb("x.npy", npy_header((2 << 30,)))
    start, end = content.rindex(b"PK\1\2"), content.rindex(b"PK\5\6")
    last = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 3, 3, 3 * (end - start), start, 0)
    loaded(folder, content[:start] + content[start:end] * 3 + last, "times its size")


@excessive
def npz_bomb_with_a_small_shape(folder):
    loaded(folder, bomb("x.npy", npy_header((2,)), 1 << 30), "for the shape")


@excessive
def torch_bomb(folder):
    loaded(folder, bomb("x/data.pkl", state()), "times its size")


@excessive
def torch_bomb_that_claims_to_be_small(folder):
    loaded(folder, bomb("x/data.pkl", state(), 1000), "CRC")


@excessive
def archive_in_bzip2(folder):
    loaded(folder, zipped({"x.npy": npy_header((0,))}, zipfile.ZIP_BZIP2), "packed")


@excessive
def npy_header_of_gigabytes(folder):
    loaded(folder, b"\x93NUMPY\2\0" + b"\xff" * 4 + b"{}", "header")


@excessive
def npy_header_nested(folder):
    loaded(folder, b"\x93NUMPY\1\0" + struct.pack("<H", 9001) + b"-" * 9000 + b"1", "header")


def repeating(name, argument, rest=b"\x85"):
    """A pickle that calls `name` 100,000 times, on one large argument from its memo."""
    start = b"\x80\x02c" + name + b"\nq\0" + argument + b"q\1("
    return archive(start + (b"h\0h\1" + rest + b"R") * 100_000 + b"t.")


@excessive
def pickle_that_copies_a_list(folder):
    loaded(folder, repeating(b"torch\nSize", b"(" + b"N" * 100_000 + b"t"), "times its size")


@excessive
def pickle_that_copies_a_text(folder):
    text = b"X" + struct.pack("<I", 100_000) + b"a" * 100_000
    loaded(folder, repeating(b"_codecs\nencode", text, b"\x8c\6latin1\x86"), "times its size")


@excessive
def pickle_that_copies_an_array(folder):
    class Copy:
        def __reduce__(self):
            return parts

    parts = np.zeros(1 << 20, np.uint8).__reduce__()
    loaded(folder, archive(pickle.dumps([Copy() for _ in range(10_000)], 3)), "times its size")


@excessive
def pickle_of_millions_of_steps_in_kilobytes(folder):
    loaded(folder, archive(b"\x80\x04" + b"\x8f" * 10**7, zipfile.ZIP_DEFLATED), "times its size")


@excessive
def pickle_whose_keys_collide(folder):
    keys = b"".join(pickle.dumps(i * (2**61 - 1), 2)[2:-1] + b"N" for i in range(100_000))
    loaded(folder, archive(b"\x80\x02}(" + keys + b"u."), "key")


@excessive
def pickle_that_doubles(folder):
    tree = [0]
    for _ in range(100):
        tree = [tree, tree]
    (path := folder / "input").write_bytes(archive(pickled(tree)))
    with refusing("a tree may be"):
        pb.load(path, like=[])


@excessive
def pickle_that_copies_a_state(folder):
    attributes = pickle.dumps(dict.fromkeys(range(5_000)), 2)[2:-1]
    start = b"\x80\x02" + attributes + b"q\1cx\ny\nq\0("
    loaded(folder, archive(start + b"h\0)\x81h\1b" * 10_000 + b"t."), "times its size")


@excessive
def tensor_of_many_axes(folder):
    loaded(folder, archive(pickled(View(0, (2**62,) * 100_000, (0,) * 100_000))), "axes")


@excessive
def tensor_that_repeats_its_storage(folder):
    loaded(folder, archive(pickled(View(0, (10**6, 10**6), (0, 0)))), "times its size")


@excessive
def notes_nested(folder):
    loaded(folder, safetensors.numpy.save({}, {"pullback": "[" * 100_000}), "recursion")


@excessive
def index_of_gigabytes(folder):
    with open(path := folder / "m.json", "wb") as file:
        file.truncate(2 << 30)
    with refusing("m.json.* limit"):
        pb.load(path)


@excessive
def index_with_many_names_for_one_shard(folder):
    safetensors.numpy.save_file({"a": np.zeros(1 << 20)}, folder / "s")
    homes = {str(n): "./" * n + "s" for n in range(1000)}
    (path := folder / "m.json").write_text(json.dumps({"weight_map": homes}))
    with refusing("'0' is in"):
        pb.load(path)
