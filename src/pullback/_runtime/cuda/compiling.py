"""From CUDA C++ to a GPU's machine code, through NVRTC and the disk cache."""

from functools import cache

from pullback._runtime.cuda.driver import EXTRA, nvrtc
from pullback._support import disk_cache

# IEEE arithmetic, in which only the multiply-adds that are written as such are fused.
FLAGS = "--std=c++17 --fmad=false --ftz=false --prec-div=true --prec-sqrt=true --minimal --no-cache"


@cache
def _version() -> tuple[int, ...]:
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except RuntimeError as error:
        raise ImportError(EXTRA) from error


def architecture(major: int, minor: int) -> str:
    """NVRTC's name for a compute capability."""
    version, known = _version(), nvrtc.nvrtcGetSupportedArchs()[1]
    if 10 * major + minor not in known:
        raise RuntimeError(
            f"cuda: the GPU has compute capability {major}.{minor}, and NVRTC "
            f"{version[0]}.{version[1]} compiles for {', '.join(str(n / 10) for n in known)}"
        )
    return f"sm_{major}{minor}"


def machine_code(source: str, target: str) -> bytes:
    """Threads may call it side by side."""
    path = disk_cache.path_of(repr((_version(), FLAGS, target, source)).encode())
    if (code := disk_cache.read(path)) is None:
        disk_cache.write(path, code := _compile(source, target))
    return code


def _compile(source: str, target: str) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        flags = f"{FLAGS} --gpu-architecture={target}".encode().split()
        if status := nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            nvrtc.nvrtcGetProgramLog(
                program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            )
            raise RuntimeError(f"cuda: NVRTC reports {status.name}\n{log[:-1].decode()}")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
