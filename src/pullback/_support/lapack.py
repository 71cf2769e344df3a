"""Finding the functions of the LAPACK and BLAS that SciPy carries."""

import ctypes
import glob
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

ONE_THREAD = 200 * 200  # elements; up to here, OpenBLAS's threads cost more than they save


@cache
def _table(kind: str) -> ModuleType:
    """`scipy.linalg.cython_lapack` or `_blas`, without its package, which is slow to import."""
    import scipy

    name = f"scipy.linalg.cython_{kind}"
    if name in sys.modules:
        return importlib.import_module(name)
    spec = importlib.machinery.PathFinder.find_spec(name, [os.path.join(*scipy.__path__, "linalg")])
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    if "scipy.linalg" not in sys.modules:  # a later import must still bind it in its package
        sys.modules.pop(name, None)
    return module


@cache
def find_address(name: str) -> int:
    """Where SciPy keeps a function, which takes pointers and nothing else. Integers are int32."""
    if (bits := measure_integer_bits(_read_capsule("ilaver"))) != 32:
        raise RuntimeError(
            f"this build of SciPy has a LAPACK with {bits}-bit integers (ILP64), and compiled "
            "code needs one with 32-bit integers. Install SciPy's standard build"
        )
    return _read_capsule(name)


def measure_integer_bits(ilaver: int) -> int:
    """ILAVER writes three small integers. Those of 32 bits leave half of a wider word as it was."""
    words = [ctypes.c_int64(-1) for _ in range(3)]
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(ilaver)(*map(ctypes.addressof, words))
    return 32 if words[0].value < 0 else 64


def _read_capsule(name: str) -> int:
    tables = map(_table, ("lapack", "blas"))
    capsule = next(t.__pyx_capi__[name] for t in tables if name in t.__pyx_capi__)
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    found: int = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return found


@cache
def thread_controls() -> list[int]:
    """The functions that get and set OpenBLAS's thread count, or zeros under another library."""
    import scipy

    # A search of a library covers those that it needs, except on Windows.
    dlls = glob.glob(os.path.join(glob.escape(*scipy.__path__) + ".libs", "*openblas*.dll"))
    library = ctypes.CDLL(dlls[0] if dlls else _table("lapack").__file__)
    names = "scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"
    return [ctypes.cast(getattr(library, x, 0), ctypes.c_void_p).value or 0 for x in names]


@cache
def _bind_thread_controls() -> tuple[Any, Any] | None:
    get, set_ = thread_controls()
    kinds = ctypes.PYFUNCTYPE(ctypes.c_int), ctypes.PYFUNCTYPE(None, ctypes.c_int)
    return (kinds[0](get), kinds[1](set_)) if get else None


def on_one_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of SciPy's, for the NumPy tier, whose matrices are small.

    NumPy has an OpenBLAS of its own. With few cores, the idle threads of that one can keep this
    one's waiting for whole time slices.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        size = max(getattr(x, "size", 0) for x in args)
        if not 16 * 16 < size <= 2 * ONE_THREAD or not (controls := _bind_thread_controls()):
            return function(*args, **kwargs)
        if (before := controls[0]()) == 1:
            return function(*args, **kwargs)
        try:
            controls[1](1)
            return function(*args, **kwargs)
        finally:
            controls[1](before)

    return call
