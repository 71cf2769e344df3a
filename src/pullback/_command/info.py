"""`pullback info`: the version, the CPU, the devices and the cache."""

import argparse
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import pullback as pb
from pullback._runtime.execute import gpu, present
from pullback._support.devices import CPU
from pullback._support.options import options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("info", help="show the version, CPU, devices and cache")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from pullback._runtime.cpu.host import host

    vectors = f"{8 * host().machine.vector_bytes}-bit vectors"
    rows = {
        "version": f"pullback {pb.__version__}",
        "python": f"{platform.python_version()} on {platform.system()}",
        "processor": f"{platform.machine()} {host().cpu}, {vectors}, {options.threads} threads",
        "devices": ", ".join(x if x is CPU else f"{x} ({gpu(x).description})" for x in present()),
        "cache": f"{options.cache_dir}: {_describe_cache()}",
    }
    for name, value in rows.items():
        print(f"{name:10} {value}")


def _describe_cache() -> str:
    from pullback._support.disk_cache import MAX_CACHE_BYTES, files, secure

    with suppress(OSError):  # it may not be there yet
        if not secure(Path(options.cache_dir)):
            return "not used, since others can write to it; set PULLBACK_CACHE_DIR to a private one"
    sizes = [size for _, size, _ in files(options.cache_dir)]
    return f"{len(sizes):,} files, {sum(sizes) / 2**20:.1f} of {MAX_CACHE_BYTES >> 20} MB"
