"""What the tests of all formats share: comparing an export with `jit`."""

import re

import numpy as np
from hosts import export

import pullback as pb

# x86-64's default is two libraries in one. The tests of targets have that.
OPTIONS = {"a": {"target": "native"}, "wasm": {}, "onnx": {}}


def is_refusal(error):
    """Whether it names what the format lacks, and a line."""
    return bool(re.match(r"export: .* cannot hold .*, at .*:\d+", str(error)))


def specify(arrays):
    return [pb.Spec(x.shape, x.dtype) for x in arrays]


def run_exported(folder, suffix, f, arrays, specs=None):
    """The results and then the arguments, which `f` may have written to."""
    run = export(folder / f"program.{suffix}", f, *specs or specify(arrays), **OPTIONS[suffix])
    return call(run, arrays)


def call(run, arrays, **sizes):
    copies = [np.array(x) for x in arrays]
    return [*run(*copies, **sizes), *copies]


def run_in_python(f, arrays):
    tensors = [pb.array(x) for x in arrays]
    return [np.asarray(pb.asarray(x).detach()) for x in (*pb.tree.leaves(f(*tensors)), *tensors)]


def assert_agree(got, want, steps=64, label=""):
    """Within so many roundings of the largest element."""
    for x, y in zip(got, want, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), label
        if y.dtype.kind not in "fcV":
            np.testing.assert_array_equal(x, y, label)
            continue
        error = float(pb.finfo(y.dtype).eps) * (steps if y.itemsize > 2 else 4)
        x, y = (z.astype(complex if z.dtype.kind == "c" else float) for z in (x, y))
        scale = np.abs(y[np.isfinite(y)]).max(initial=1)
        np.testing.assert_allclose(x, y, error, error * scale, err_msg=label)
