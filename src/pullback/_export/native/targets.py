"""The CPUs and systems that a program can be exported for."""

import re
import sys
from typing import NamedTuple

from pullback._loops.machine import Machine
from pullback._runtime.cpu.host import host

OWN_SIDE = 64  # of a factorisation that is too small to be worth linking LAPACK for


class Cpu(NamedTuple):
    name: str  # in LLVM
    features: str
    machine: Machine


class BuildTarget(NamedTuple):
    """With two `cpus`, the first runs where x86-64's AVX2 and FMA are found."""

    architecture: str
    system: str  # a key of `_TRIPLES`
    cpus: tuple[Cpu, ...]
    threads: int = 1

    @property
    def triple(self) -> str:
        ending = "-eabihf" * self.architecture.startswith("thumb")
        return f"{self.architecture}-{_TRIPLES[self.system]}{ending}"

    @property
    def pointer_bytes(self) -> int:
        return 8 if self.architecture.endswith("64") else 4

    @property
    def is_hosted(self) -> bool:
        """Whether it has a C library with `malloc`, and can link LAPACK."""
        return self.system not in ("none", "wasm")

    @property
    def title(self) -> str:
        return "WebAssembly" if self.system == "wasm" else f"a library for {self.triple}"

    def describe(self, cpu: Cpu) -> Machine:
        return cpu.machine._replace(threads=self.threads, own_side=OWN_SIDE)


def _make_cpu(name: str, vector_bytes: int, registers: int, cache_kb: int, fma_bytes: int) -> Cpu:
    machine = Machine(1, vector_bytes, registers, cache_kb << 10, "", fma_bytes)
    return Cpu(name, "", machine._replace(integer_dots="ssse3" * name.startswith("x86-64-v")))


_TRIPLES = {
    "linux": "unknown-linux-gnu",
    "macos": "apple-macosx11.0",
    "windows": "pc-windows-msvc",
    "mingw": "w64-windows-gnu",
    "none": "unknown-none",
    "wasm": "unknown-unknown",
}
_SYSTEMS = {x: x for x in ("linux", "macos", "windows", "mingw", "none")}
_SYSTEMS |= {"darwin": "macos", "macosx": "macos", "win32": "windows", "mingw32": "mingw"}
_OTHER_WORDS = "unknown", "pc", "w64", "apple", "gnu", "musl", "msvc", "elf", "eabihf"  # of triples

_V1, _V3 = _make_cpu("x86-64", 16, 16, 256, 0), _make_cpu("x86-64-v3", 32, 16, 512, 8)
_ARM = _make_cpu("generic", 16, 32, 512, 8)
# LLVM splits the vectors of a microcontroller, whose "cache" only bounds its scratch memory.
_M4, _M7, _M33 = (_make_cpu(f"cortex-m{n}", 16, 16, 16, 4) for n in (4, 7, 33))
_PROCESSORS: dict[str, tuple[str, tuple[Cpu, ...]]] = {
    "x86-64-v1": ("x86_64", (_V1,)),
    "x86-64-v2": ("x86_64", (_make_cpu("x86-64-v2", 16, 16, 256, 0),)),
    "x86-64-v3": ("x86_64", (_V3,)),
    "x86-64-v4": ("x86_64", (_make_cpu("x86-64-v4", 64, 32, 1024, 8),)),
    "x86-64": ("x86_64", (_V3, _V1)),
    "aarch64": ("aarch64", (_ARM,)),
    "cortex-m4": ("thumbv7em", (_M4,)),
    "cortex-m7": ("thumbv7em", (_M7._replace(features="-fp64"),)),  # some have no float64 unit
    "cortex-m33": ("thumbv8m.main", (_M33,)),
}
_ALIASES = {"amd64": "x86-64", "arm64": "aarch64", "thumbv7em": "cortex-m4"}

# On x86-64, V8 keeps two of the 16 registers for itself.
_SIMD = _make_cpu("generic", 16, 14, 512, 0)._replace(features="+simd128")
WASM = BuildTarget("wasm32", "wasm", (_SIMD,))


def _find_native() -> Cpu:
    """AMX needs the system's permission, which a library should not ask for."""
    machine = host().machine
    return Cpu(host().cpu, host().features, machine._replace(pairs=machine.pairs and "avx512"))


def find_target(text: str | None, threads: int) -> BuildTarget:
    """`text` is a processor and perhaps a system, or a triple as compilers spell it."""
    own = host().triple.partition("-")[0]
    spelling = (own if text in (None, "native") else str(text)).lower().replace("x86_64", "x86-64")
    for alias, name in _ALIASES.items():
        spelling = spelling.replace(alias, name)
    match = re.fullmatch(f"({'|'.join(_PROCESSORS)})((?:-[a-z0-9]+)*)", spelling)
    words = match[2].split("-")[1:] if match else []
    systems = {_SYSTEMS.get(word) for word in words if word not in _OTHER_WORDS}
    if not match or None in systems or len(systems) > 1:
        raise ValueError(
            f"export: unknown target {own if text is None else text!r}. It is 'native', or one of "
            f"{', '.join(_PROCESSORS)}, and then perhaps -linux, -macos, -windows, -mingw or -none"
        )
    architecture, cpus = _PROCESSORS[match[1]]
    is_bare = architecture.startswith("thumb")
    system = next(iter(systems), None) or (
        "none" if is_bare else _SYSTEMS.get(sys.platform, "linux")
    )
    system = "mingw" if system == "windows" and "gnu" in words else system
    if is_bare and system != "none":
        raise ValueError(f"export: {match[1]} runs no operating system, so {text!r} is no target")
    if threads > 1 and system in ("none", "windows"):
        raise ValueError(f"export: threads need pthreads, which the target {text!r} lacks")
    return BuildTarget(
        architecture, system, (_find_native(),) if text == "native" else cpus, threads
    )
