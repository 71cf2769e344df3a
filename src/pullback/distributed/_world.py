"""The processes of one job, and all that is said to MPI."""

import atexit
import os
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np

from pullback._support import platform
from pullback._support.dtypes import Array
from pullback._support.options import config, options

# Where the launchers of MPICH (and Intel's, Microsoft's and Slurm's) and Open MPI put the size.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_ENDED = "the end of the program"
_NOTE_BYTES = 128
# Without MPI 4's large counts, as in Open MPI, a count is a C int. So larger data goes in pieces.
MAX_MESSAGE_BYTES = 1 << 28

T = TypeVar("T")


class World:
    """One process, or those of an MPI communicator. Its collectives take NumPy arrays."""

    def __init__(self, mpi: Any = None) -> None:
        self.rank, self.size, self.collectives = 0, 1, 0
        if mpi and mpi.COMM_WORLD.size > 1:
            self._mpi, self._ranks = mpi, mpi.COMM_WORLD.Dup()  # the user's own messages stay apart
            self.rank, self.size = self._ranks.rank, self._ranks.size
            self._hook, sys.excepthook = sys.excepthook, self._fail
            atexit.register(self._leave, os.getpid())
            self._share_cores()

    def _share_cores(self) -> None:
        """Threads that spin on a core that another rank needs would slow both."""
        place = self._mpi.Get_processor_name(), platform.core_numbers()
        neighbours = self._ranks.allgather(place).count(place)
        if options.threads == platform.usable_cores() and not os.environ.get("PULLBACK_THREADS"):
            config(threads=max(1, options.threads // neighbours))

    def _fail(self, *error: Any) -> None:
        try:
            print(f"pullback: rank {self.rank} of {self.size} ends the job", file=sys.stderr)
            self._hook(*error)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.2)  # the launcher drops output that is still on its way
        finally:
            self._mpi.COMM_WORLD.Abort(130 if error[0] is KeyboardInterrupt else 1)

    def _leave(self, process: int) -> None:
        """Answer the ranks that still wait for this one, so that they raise instead of hanging."""
        if process == os.getpid() and not self._mpi.Is_finalized():
            while set(self._notes(_ENDED)) != {_note(_ENDED)}:
                pass

    def _notes(self, text: str) -> list[bytes]:
        notes = np.empty(self.size, f"S{_NOTE_BYTES}")
        self._ranks.Allgather(_note(text).ljust(_NOTE_BYTES, b"\0"), notes.view(np.uint8))
        return list(notes.tolist())

    def agree(self, text: str) -> None:
        """Wait for all ranks, and raise unless they are about to do the same. MPI never checks."""
        self.collectives += 1
        for rank, note in enumerate(self._notes(text) if self.size > 1 else ()):
            if note != _note(text):
                raise RuntimeError(
                    f"the ranks are out of step: rank {self.rank} is at {text}, but rank {rank} "
                    f"is at {note[8:].decode(errors='replace')}"
                )

    def sum(self, x: Array) -> Array:
        flat, total = x.reshape(-1), np.empty(x.size, x.dtype)
        for piece in _pieces(x.size, x.itemsize):
            self._ranks.Allreduce(flat[piece], total[piece])
        return total.reshape(x.shape)

    def gather(self, x: Array) -> Array:
        gathered = np.empty((self.size, *x.shape), x.dtype)
        own, rows = _bytes(x), _bytes(gathered).reshape(self.size, x.nbytes)
        for piece in _pieces(x.nbytes, self.size):
            place = rows[:, piece]
            received = place if place.flags.c_contiguous else np.empty(place.shape, np.uint8)
            self._ranks.Allgather(own[piece], received)
            if received is not place:
                place[...] = received
        return gathered

    def broadcast(self, x: Array, root: int) -> Array:
        flat = _bytes(result := x.copy())
        for piece in _pieces(flat.size, 1):
            self._ranks.Bcast(flat[piece], root)
        return result

    def share(self, purpose: str, value: Any = None) -> list[Any]:
        """Each rank's Python value."""
        self.agree(purpose)
        if self.size == 1:
            return [value]
        own = pickle.dumps(value)
        longest = self.gather(np.array(len(own))).max()
        padded = np.frombuffer(own.ljust(longest), np.uint8)  # pickle ignores what follows its end
        return [pickle.loads(row.data) for row in self.gather(padded)]

    def run_on_first(self, purpose: str, f: Callable[[], T]) -> T:
        """Call `f` on rank 0 alone. All ranks get its result, or its complaint about a file."""
        if self.size == 1:
            return f()
        result, failure = None, None
        try:
            result = None if self.rank else f()
        except (OSError, ValueError, FloatingPointError) as error:
            failure = error
        self.agree(purpose)
        own = np.frombuffer(pickle.dumps((result, failure)), np.uint8)
        length = self.broadcast(np.array(own.size), 0)
        message = self.broadcast(np.empty(length, np.uint8) if self.rank else own, 0)
        result, failure = pickle.loads(message.data) if self.rank else (result, failure)
        if failure:
            raise failure
        return cast(T, result)


def _pieces(count: int, item_bytes: int) -> Iterator[slice]:
    step = max(1, MAX_MESSAGE_BYTES // item_bytes)
    return (slice(start, start + step) for start in range(0, count, step))


def _note(text: str) -> bytes:
    return f"{zlib.crc32(text.encode()):08x}{text}".encode()[:_NOTE_BYTES]


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(np.uint8)


@cache
def world() -> World:
    """MPI starts only under a launcher, or if the user has started it."""
    launched = max(int(os.environ.get(name) or 0) for name in _SIZE_VARIABLES)
    if launched < 2 and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules:
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "this process is one of an MPI job, but mpi4py does not load, so each would run "
            f'alone. Run `pip install ".[mpi]"` in a clone of pullback ({error})'
        ) from None
    if MPI.COMM_WORLD.size < launched:
        raise RuntimeError(
            f"mpiexec started {launched} processes, but MPI sees {MPI.COMM_WORLD.size}: that "
            f"mpiexec does not belong to the library that mpi4py loaded ({MPI.get_vendor()[0]})"
        )
    return World(MPI)
