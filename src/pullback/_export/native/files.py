"""The files of an export to object code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pullback._export.names import spell
from pullback._export.native.archive import make_archive
from pullback._export.native.header import write_header
from pullback._export.native.interface import Interface
from pullback._export.native.javascript import write_loader
from pullback._export.native.library import build_library
from pullback._export.native.targets import BuildTarget
from pullback._export.variants import Variants


def list_files(
    path: Path, variants: Variants, target: BuildTarget, external: bool | None
) -> dict[str, Sequence[Any]]:
    """The pieces of each, by its name.

    WebAssembly needs no linker. LLVM fills in the addresses of an object as if it stood alone, so
    the loader only has to give it a memory, a stack and a table.
    """
    abi = Interface(spell(path.stem), variants.programs[0], target, external)
    library = build_library(abi, variants)
    weights = {f"{path.stem}.weights": abi.list_weights()} if abi.is_external else {}
    if target.system == "wasm":
        loader = write_loader(abi, library.code, [path.name, *weights])
        return {path.name: [library.code], f"{path.stem}.mjs": [loader.encode()], **weights}
    archive = make_archive(library.code, library.public, target.system == "macos")
    return {path.name: archive, f"{path.stem}.h": [write_header(abi, library).encode()], **weights}
