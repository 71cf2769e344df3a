"""What a caller of an exported program sees: its parameters, its context, and its codes."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from pullback._export.capture import Captured, Port
from pullback._export.native.targets import BuildTarget
from pullback._export.rewrites import find_capacity
from pullback._ir.sizes import Dim, Shape, find_bounded
from pullback._loops.memory import align
from pullback._support.dtypes import Array, int64

OK, BAD_SIZE, BAD_MEMORY, FAILED_CHECK = range(4)
# The fields of a context, each as wide as a pointer. The message follows them.
WORKSPACE, WORKSPACE_BYTES, STATE, WEIGHTS, WEIGHTS_BYTES, POOL, MESSAGE = range(7)
MESSAGE_BYTES = 256
MAX_EMBEDDED = 64 << 20  # bytes of weights. Compiling more takes seconds, and linking too
MAGIC, DIGEST_BYTES = b"pullback weights", 16


class CParameter(NamedTuple):
    """An array that the caller passes. `index` is its place among the program's inputs, or its
    outputs. A result whose size depends on data has the shape that it has room for.
    """

    port: Port
    index: int  # type: ignore[assignment]
    is_input: bool
    is_written: bool

    @property
    def nbytes(self) -> Dim:
        return math.prod(self.port.shape) * self.port.dtype.itemsize


class Interface:
    """The weights lie in one block: a header that identifies them, the state, and the rest."""

    def __init__(
        self, name: str, captured: Captured, target: BuildTarget, external: bool | None
    ) -> None:
        self.name, self.captured, self.target = name, captured, target
        self.parameters = [
            CParameter(port, at, True, at in captured.updates)
            for at, port in enumerate(captured.arguments)
        ]
        self.varying: dict[int, int] = {}  # for a result whose size depends on data, its shape's
        for at, port in enumerate(captured.results):
            self._add_result(at, port)
        first, end = len(captured.arguments), align(len(MAGIC) + DIGEST_BYTES)
        self.offsets, self.state_start, self.state_bytes = dict[int, int](), end, 0
        for index in sorted(
            range(first, len(captured.program.inputs)), key=self.is_state, reverse=True
        ):
            self.offsets[index], end = end, end + align(captured.closure[index - first].nbytes)
            self.state_bytes = end - self.state_start if self.is_state(index) else self.state_bytes
        self.weights_bytes, self._pieces = end, self._list_pieces()
        self.is_external = end > MAX_EMBEDDED if external is None else bool(external)
        digest = hashlib.sha256()
        for piece in self._pieces * self.is_external:
            digest.update(piece.data)
        self.digest = digest.digest()[:DIGEST_BYTES]

    def _add_result(self, at: int, port: Port) -> None:
        room = port._replace(shape=tuple(map(find_capacity, port.shape)))
        self.parameters.append(CParameter(room, at, False, True))
        if find_bounded(port.shape):
            shape = Port(port.text, f"{port.name}_shape", (len(port.shape),), int64)
            index = len(self.captured.program.outputs) + len(self.varying)
            self.varying[len(self.parameters) - 1] = len(self.parameters)
            self.parameters.append(CParameter(shape, index, False, True))

    def is_state(self, index: int) -> bool:
        return index in self.captured.updates

    def _list_pieces(self) -> list[Array]:
        arrays = (self.captured.closure[at - len(self.captured.arguments)] for at in self.offsets)
        flat = (x.reshape(-1).view(np.uint8) for x in arrays)
        return [y for x in flat for y in (x, np.zeros(align(x.size) - x.size, np.uint8))]

    def list_weights(self) -> list[bytes | Array]:
        return [(MAGIC + self.digest).ljust(self.state_start, b"\0"), *self._pieces]

    def list_measured(self) -> list[Port]:
        """The arrays whose shapes are in a layout, after the size of the workspace."""
        shapes = set(self.varying.values())
        return [x.port for at, x in enumerate(self.parameters) if x.port.shape and at not in shapes]

    def list_extents(self) -> Shape:
        return tuple(size for port in self.list_measured() for size in port.shape)
