"""CUDA without a GPU, for tests. `install()` makes `device="cuda"` work in this process.

All of the back end runs as it is, on NVIDIA's own bindings, and NVRTC compiles each kernel for
sm_90. The driver is replaced by `driver.cpp`, which runs the kernel's source as g++ compiled it,
and cuBLAS, cuSOLVER and cuFFT by `libraries.py`.

It needs Linux and g++. Call `install()` before anything in the process has asked for CUDA.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-pipe", "-w", "-fcf-protection=none"]
KERNEL_FLAGS = [
    *["-O0", "-ffp-contract=off", "-fno-strict-aliasing", "-ftrivial-auto-var-init=pattern"],
    *["-fno-exceptions", "-fno-asynchronous-unwind-tables", "-nostdlib", "-Wl,-Bsymbolic"],
]


def is_possible():
    return sys.platform == "linux" and shutil.which("g++") is not None


@cache
def install():
    """Gives the stand-in for the driver, or None where there is a real GPU, which is then used."""
    from pullback._runtime.cuda import compiling, libraries

    from . import libraries as stand_ins

    try:
        real = ctypes.CDLL("libcuda.so.1")
    except OSError:
        pass
    else:
        if real.cuInit(0):
            raise RuntimeError("NVIDIA's driver is installed but has no GPU, and is in the way")
        return None
    headers = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    text = "".join((HERE / name).read_text() for name in ("threads.h", "driver.cpp"))
    text = text.replace('#include "threads.h"', "")
    path = _built(text, ["-O1", f"-I{headers}", "-Wl,-soname,libcuda.so.1"])
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    for_gpu, header = compiling.machine_code, (HERE / "kernel.h").read_text()

    def machine_code(source, target):
        assert target == "sm_90"
        assert for_gpu(source, target).startswith(b"\x7fELF")
        return os.fsencode(_built(f"{header}{source}EXPORTS\n", KERNEL_FLAGS)) + b"\0"

    compiling.machine_code, libraries.load = machine_code, stand_ins.load
    return library


def count(what):
    """So far: `kernels` launched or captured, `captures`, `replays`, or `modules` still loaded."""
    return ctypes.c_long.in_dll(install(), f"shim_{what}").value


def _built(source, flags):
    from pullback._support.options import options

    folder = Path(options.cache_dir, "shim")
    path = folder / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            command = [*COMPILER, *flags, "-x", "c++", "-", "-o", f"{drafts}/draft"]
            subprocess.run(command, input=source, text=True, check=True)
            os.replace(f"{drafts}/draft", path)
    return str(path)
