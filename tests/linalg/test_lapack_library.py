"""What compiled code must find out about SciPy's LAPACK before it calls that."""

import ctypes

import numpy as np
import pytest
import threadpoolctl
from spectra import draw

import pullback as pb
from pullback._support import lapack


def find_libraries(ending):
    """The copies of OpenBLAS in the wheels of SciPy and NumPy, whose names end differently."""
    lapack.find_address("dgetrf")  # loads SciPy's
    found = threadpoolctl.ThreadpoolController().lib_controllers
    found = [x for x in found if hasattr(x.dynlib, f"scipy_openblas_get_num_threads{ending}")]
    return found or pytest.skip("this build has another LAPACK")


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def test_the_thread_controls_are_those_of_scipy_s_openblas():
    (library,) = find_libraries("")
    get, set_ = lapack.thread_controls()
    assert get == address_of(library.dynlib.scipy_openblas_get_num_threads)
    assert set_ == address_of(library.dynlib.scipy_openblas_set_num_threads)


def test_a_lapack_with_wide_integers_is_refused(monkeypatch):
    """NumPy's own is such a one."""
    wide = address_of(find_libraries("64_")[0].dynlib.scipy_ilaver_64_)
    narrow = lapack._read_capsule
    monkeypatch.setattr(lapack, "_read_capsule", lambda x: wide if x == "ilaver" else narrow(x))
    lapack.find_address.cache_clear()
    with pytest.raises(RuntimeError, match=r"64-bit integers.*standard build"):
        pb.jit(pb.linalg.eigvalsh)(draw((97, 97))).tolist()
    monkeypatch.undo()
    a = draw((97, 97), "float64")
    np.testing.assert_allclose(pb.jit(pb.linalg.eigvalsh)(a), np.linalg.eigvalsh(a), atol=1e-12)
