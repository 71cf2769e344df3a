"""What keeps a small file from asking for all memory, and a huge one from being read whole."""

from pathlib import Path

MAX_GROWTH = 16
MAX_TEXT_BYTES = 100_000_000  # as for the header of a safetensors file
MAX_QUOTED = 1000  # characters of an error that may quote a file
MIB, GIB = 1 << 20, 1 << 30


class Budget:
    """The bytes that `what` may take, in a file of `size` bytes."""

    def __init__(self, what: str, size: int, spare: int) -> None:
        self._what, self._spare, self._left = what, spare, MAX_GROWTH * size + spare

    def spend(self, count: int, on: str) -> None:
        self._left -= count
        if self._left < 0:
            raise ValueError(
                f"{self._what} would pass the limit of {MAX_GROWTH} times its size and "
                f"{self._spare // MIB:,} MiB, by {on}"
            )


def check_size(path: Path, most: int = MAX_TEXT_BYTES) -> None:
    if (size := path.stat().st_size) > most:
        raise ValueError(f"{path} has {size:,} bytes, which is over the limit of {most:,}")
