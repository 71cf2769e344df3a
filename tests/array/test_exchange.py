"""Tensors to and from NumPy, DLPack, Python numbers, text, pickles and copies."""

import array
import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
from pullback._tensor.parameter import Parameter


def test_asarray_copies_foreign_memory_unless_told_not_to():
    source = np.zeros(2000)
    copied, shared = pb.asarray(source), pb.asarray(source, copy=False)
    assert not np.shares_memory(np.asarray(copied), source)
    assert np.shares_memory(np.asarray(shared), source)
    assert np.shares_memory(np.asarray(pb.from_dlpack(source)), source)
    shared[0] = 1
    assert shared[0] == 1 and source[0] == 0 and source.flags.writeable


def test_memory_that_cannot_be_shared():
    strided, swapped = np.arange(6)[::2], np.arange(3, dtype=">i4")
    for source in (strided, swapped, [1], 1):
        assert pb.asarray(source).tolist() == np.asarray(source).tolist()
        with pytest.raises(ValueError, match="copy=False"):
            pb.asarray(source, copy=False)
    assert pb.from_dlpack(strided).tolist() == [0, 2, 4]
    with pytest.raises(BufferError):
        pb.from_dlpack(strided, copy=False)
    assert pb.asarray(array.array("h", [1, 2]), copy=False).dtype == pb.int16


def test_asarray_of_a_tensor():
    x = pb.ones(2)
    assert pb.asarray(x) is x and pb.asarray(x, pb.float32, copy=False) is x
    assert pb.asarray(x, copy=True) is not x and pb.array(x) is not x
    assert pb.grad(lambda s: pb.asarray([[s, 2], [s * s, 0]]).sum())(3.0) == 7


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
def test_exported_views_are_read_only_and_never_change(export):
    x = pb.asarray(np.zeros(5000))
    view = export(x)
    assert not view.flags.writeable
    x[0] = 1
    assert x[0] == 1 and view[0] == 0
    assert np.array(x).flags.writeable


def test_the_old_dlpack_protocol_shares_only_on_request():
    x = pb.asarray([1.0, 2.0])

    def shares(**options):
        class Old:
            def __dlpack__(self, stream=None):
                return x.__dlpack__(**options)

        taken = np.from_dlpack(Old())
        assert taken.tolist() == [1, 2]
        return np.shares_memory(taken, np.asarray(x))

    assert shares(copy=False) and not shares()


def test_numpy_functions_give_numpy_results():
    x = pb.asarray([[1.0, 2.0]])
    for call in (np.sin, np.sum, np.mean, np.transpose, np.add.reduce, lambda x: np.stack([x, x])):
        got = call(x)
        assert isinstance(got, np.ndarray | np.generic)
        np.testing.assert_array_equal(got, call(np.asarray(x)), strict=True)
    total = alias = np.ones((1, 2))
    total += x
    assert total is alias and total.tolist() == [[2, 3]]
    for write in (lambda: np.sin(x, out=x), lambda: np.add.at(x, 0, 1), lambda: np.copyto(x, 0)):
        with pytest.raises((TypeError, ValueError)):
            write()
    assert x.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "drop", [float, complex, np.asarray, np.spacing, np.sort_complex, np.from_dlpack, pickle.dumps]
)
def test_conversions_do_not_drop_derivatives(drop):
    with pytest.raises(TypeError, match="Keep it a tensor"):
        pb.grad(lambda x: (drop(x), x)[1])(pb.asarray(1.0))


def test_python_may_look_at_values_under_grad():
    def f(x):
        assert (x.item(), x.tolist(), int(x), f"{x:.2f}", bool(x)) == (2.5, 2.5, 2, "2.50", True)
        assert np.shape(x) == () and float(x.detach()) == 2.5
        return (np.ones(2) * x).sum()

    assert pb.grad(f)(pb.asarray(2.5)) == 2


def test_printing():
    x = np.array([[1.5, 2], [3, 4]], np.float32)
    assert str(pb.asarray(x)) == f"{pb.asarray(x)}" == str(x)
    assert repr(pb.asarray(x)) == "Tensor([[1.5, 2. ],\n        [3. , 4. ]], dtype=float32)"
    assert repr(pb.zeros((0, 2), pb.int8)) == "Tensor([], shape=(0, 2), dtype=int8)"
    assert f"{pb.asarray(7):03d} {pb.asarray(0.25, pb.bfloat16):.1%}" == "007 25.0%"
    seen = []
    pb.vmap(lambda row: seen.append(str(row)) or row)(x)
    assert seen == ["Tensor(float32[2])"]


def test_use_as_a_python_integer():
    assert "abc"[pb.asarray(1)] == "b" and round(pb.asarray(2.5)) == 2
    for bad in (pb.asarray(1.0), pb.asarray([1]), pb.asarray(True)):
        with pytest.raises(TypeError):
            range(bad)
    with pytest.raises(TypeError):
        iter(pb.asarray(1))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_and_pickles(clone):
    x = pb.arange(3).astype(pb.bfloat16)[::-1]
    twin = clone(x)
    twin[0] = 9
    assert twin.dtype == x.dtype and (x.tolist(), twin.tolist()) == ([2, 1, 0], [9, 1, 0])
    for trained in (True, False):
        twin = clone(Parameter(x, requires_grad=trained))
        assert type(twin) is Parameter and twin.requires_grad is trained
    leaf = pb.ones(2).requires_grad_()
    twin = clone(leaf)
    (twin * 3).sum().backward()
    assert twin.grad.tolist() == [3, 3] and leaf.grad is None


def test_functions_pickle_by_name():
    assert pickle.loads(pickle.dumps([pb.sin, pb.add, pb.sum])) == [pb.sin, pb.add, pb.sum]


def test_importing_loads_nothing_heavy():
    heavy = {"scipy", "llvmlite", "numpy.random", "pullback.nn"}
    code = f"import sys, pullback; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(name in dir(pb) for name in pb.__all__)


@pytest.mark.parametrize(
    "take",
    [
        pb.asarray,
        pb.from_dlpack,
        lambda x: pb.asarray(x, copy=False),
        lambda x: pb.asarray([[x]])[0, 0],
        lambda x: pb.zeros(2) + x,
        pb.jit(lambda x: x * 1),
        lambda x: pb.data.TensorDataset(x)[:][0],
        lambda x: pb.data.default_collate([x])[0],
    ],
)
def test_a_mask_is_not_dropped(take):
    assert take(np.ma.array([1.0, 2.0], mask=[0, 0])).tolist() == [1, 2]
    with pytest.raises(TypeError, match="has masked elements"):
        take(np.ma.array([1.0, 2.0], mask=[0, 1]))
