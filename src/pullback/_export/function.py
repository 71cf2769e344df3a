"""`export`: the choice of format, and the writing of its files."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from pullback._export.variants import find_variants
from pullback._files.disk import expand_path, replacing
from pullback._ir.shapes import as_size
from pullback._support import memory
from pullback._support.options import MAX_THREADS


def export(
    path: str | os.PathLike[str],
    f: Callable[..., Any],
    /,
    *specs: Any,
    target: str | None = None,
    threads: int = 1,
    external_weights: bool | None = None,
) -> None:
    """Write `f` as a program that runs without Python.

    Tensors that `f` closes over go along as weights, and those that it assigns to as state. A
    failed export leaves the files as they were. See docs/export.md.

    Args:
        path: Its suffix decides the format. `name.a` is a static library for C, with `name.h`.
            `name.wasm` is a WebAssembly module, with `name.mjs`. `name.onnx` is an ONNX model.
        *specs: As in `compile`. Named sizes stay variable.
        target: For a library: "native" for this very CPU, or another machine, such as
            "aarch64-linux" or "cortex-m4". By default it runs on any machine of this kind.
        threads: For a library: the most threads that it may use.
        external_weights: Put the weights in a file beside the program. By default that happens past
            64 MB, and for ONNX past 2 GB.

    Raises:
        TypeError: If the format cannot hold an operation. The message names it and its line.
        ValueError: For another suffix, or `target` or `threads` with a format that has none.

    >>> import os, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> pb.export(f"{folder.name}/slope.a", pb.grad(lambda x: pb.sum(x**3)), pb.Spec(("n",)))
    >>> sorted(os.listdir(folder.name))
    ['slope.a', 'slope.h']
    >>> folder.cleanup()
    """
    main = expand_path(path)
    if (suffix := main.suffix.lower()) not in (".a", ".wasm", ".onnx"):
        raise ValueError(f"export: the path {str(path)!r} must end in .a, .wasm or .onnx")
    if not callable(f):
        raise TypeError(f"export: expected a function, not {type(f).__name__}")
    if not 1 <= as_size("export: threads", threads) <= MAX_THREADS:
        raise ValueError(f"export: threads must be from 1 to {MAX_THREADS}, not {threads}")
    if suffix != ".a" and (target is not None or threads != 1):
        raise ValueError(f"export: only a library has a target and threads, not a {suffix} file")
    with ExitStack() as stack, memory.collector_paused():
        places = {main.name: stack.enter_context(replacing(main))}  # this fails soon, if at all
        if suffix == ".onnx":
            from pullback._export.onnx.model import list_files

            files = list_files(
                main, find_variants(f, specs, lambda x: x.conditions).programs, external_weights
            )
        else:
            from pullback._export.native import files as native
            from pullback._export.native.legalize import find_limits
            from pullback._export.native.targets import WASM, find_target

            system = WASM if suffix == ".wasm" else find_target(target, threads)
            variants = find_variants(f, specs, partial(find_limits, system))
            files = native.list_files(main, variants, system, external_weights)
        # Each takes its place only once all are written, and the main one last.
        for name, pieces in files.items():
            with open(
                places.get(name) or stack.enter_context(replacing(main.with_name(name))), "wb"
            ) as file:
                file.writelines(pieces)
