"""DLPack, and `explain`, for tensors on GPUs."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import pullback as pb

CPU, CUDA = 1, 2
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Relabelled:
    """The shim's GPU memory is the host's, so NumPy can stand for another library on CUDA."""

    def __init__(self, x, code, versioned=True, number=0, **options):
        self.x, self.device, self.versioned, self.options = x, (code, number), versioned, options

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, **given):
        if given and not self.versioned:
            raise TypeError("it only takes a stream")
        self.stream, version = stream, (1, 0) if self.versioned else None
        capsule = self.x.__dlpack__(max_version=version, **self.options)
        name, offset = (b"dltensor_versioned", 40) if self.versioned else (b"dltensor", 8)
        device = (ctypes.c_int32 * 2).from_address(_pointer(capsule, name) + offset)
        assert device[0] == CPU + CUDA - self.device[0]
        device[:] = self.device
        return capsule


def finish(stream):
    """Run what is queued on one stream, and only what that waits for."""
    from pullback._runtime.execute import gpu

    with gpu("cuda").context:
        assert not ctypes.CDLL("libcuda.so.1").cuStreamSynchronize(ctypes.c_void_p(stream))


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "float16", "float64", "complex64"])
def test_an_export_is_ready_on_the_stream_that_asked(shim, dtype, versioned):
    want = np.arange(6).reshape(2, 3).astype(dtype)
    x = pb.asarray(want[::-1], device="cuda")[::-1]
    assert x.__dlpack_device__() == (CUDA, 0)
    got = np.from_dlpack(Relabelled(x, CPU, versioned, stream=1))
    finish(1)
    assert got.dtype == dtype and np.array_equal(got, want)
    assert (got.ctypes.data == x._node.value.memory.block.handle) == versioned
    assert not (versioned and got.flags.writeable)


def test_exported_memory_is_left_alone(shim):
    x = pb.asarray(np.zeros(5, "f4"), device="cuda")
    seen = np.from_dlpack(Relabelled(x, CPU))

    @pb.jit
    def step(x):
        x += 1

    for _ in range(3):
        step(x)
    assert x.tolist() == [3] * 5 and seen.tolist() == [0] * 5


def foreign(values):
    """An array in the GPU's memory that pullback does not know for its own."""
    array = np.from_dlpack(Relabelled(pb.asarray(values, device="cuda"), CPU, copy=True))
    finish(1)
    return array


@pytest.mark.parametrize("versioned", [True, False])
def test_imported_memory_is_shared_never_written_and_returned_when_idle(shim, versioned):
    array = foreign(np.arange(4.0))
    x, alive = pb.from_dlpack(lender := Relabelled(array, CUDA, versioned)), weakref.ref(array)
    assert x.device == "cuda" and x._node.value.memory.block.handle == array.ctypes.data
    assert lender.stream == int(x._node.value.home.stream)
    x[0] = 7
    y = pb.realize(x * 2)
    assert y.tolist() == [14, 2, 4, 6] and array.tolist() == [0, 1, 2, 3]
    z = pb.realize(pb.from_dlpack(lender) + 1)
    del x, array, lender
    gc.collect()
    assert alive() is not None  # a kernel that reads it is still queued
    assert z.tolist() == [1, 2, 3, 4] and alive() is None


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, 1::2],
        lambda a: a[1:2],
        lambda a: a[:0],
        lambda a: a[1, 1, ...],
    ],
)
def test_imports_of_any_layout_are_copied_in_time(shim, view):
    array = foreign(want := np.arange(15, dtype="f4").reshape(3, 5))
    copies = (
        pb.asarray(Relabelled(view(array), CUDA)),
        pb.from_dlpack(Relabelled(view(array), CUDA), copy=True),
    )
    array[...] = -1
    for x in copies:
        assert x.device == "cuda" and np.array_equal(x, view(want))


def test_cufft_takes_memory_that_starts_anywhere(shim):
    x = pb.from_dlpack(Relabelled(foreign(want := np.arange(9, dtype="f4"))[1:], CUDA))
    assert np.allclose(pb.fft.rfft(x), np.fft.rfft(want[1:]))


def test_imports_that_cannot_be_done(shim):
    array = foreign(np.ones((2, 3)))
    with pytest.raises(BufferError, match="contiguous"):
        pb.from_dlpack(Relabelled(array.T, CUDA), copy=False)
    with pytest.raises(BufferError, match="not GPU 1"):
        pb.from_dlpack(Relabelled(array, CUDA, number=1))
    with pytest.raises(ValueError, match="copy=False"):
        pb.asarray(Relabelled(array, CUDA), dtype="float32", copy=False)


def test_bfloat16_goes_there_and_back(cuda):
    class Other:
        x = pb.asarray([1.5, -2], dtype=pb.bfloat16, device=cuda)
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    back = pb.from_dlpack(Other())
    assert back.dtype == pb.bfloat16 and back.tolist() == [1.5, -2]
    with pytest.raises(ValueError, match="not a CUDA stream"):
        back.__dlpack__(stream=0)


def test_the_processor_only_gets_a_copy_that_it_asks_for(device):
    x = pb.asarray([1.0, 2.0], device=device)
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises((BufferError, RuntimeError), match=r"cannot be shared|device"):
        np.from_dlpack(x)


def test_exchange_with_pytorch(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            theirs = torch.ones(4096, 4096, device=cuda)
            x = pb.from_dlpack(theirs @ theirs)
            assert torch.from_dlpack(x @ x).unique().tolist() == [4096**3]
            half = pb.from_dlpack(torch.arange(6, device=cuda).bfloat16().view(2, 3).T)
            assert torch.from_dlpack(half).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_explain_shows_the_kernels_of_the_device(device):
    def f(x):
        return pb.while_loop(lambda x: x.sum() < 9, lambda x: pb.exp(x @ x), x)

    report = pb.explain(f, pb.ones((128, 128), device=device))
    assert any("matmul" in kernel for kernel in report.kernels)
    assert "loop:" in repr(report) and f"groups on {device}" in repr(report)
    assert ("by a library" in repr(report)) == (device == "cuda")
    assert {"cuda": "__global__", "webgpu": "@compute"}[device] in str(report)
    assert "-> output0" in report.dot()
