"""Logging a run for TensorBoard."""

import os
import struct
import time
import zlib
from pathlib import Path
from typing import Any

from pullback.distributed import rank
from pullback.train._progress import Progress, Row

SECONDS_BETWEEN_FLUSHES = 10
_HEAD, _TAIL = struct.Struct("<QI"), 4  # of a record: its length and a checksum; another checksum


class Board:
    """Writes event files to `folder`, from rank 0. It touches no file until there is a figure."""

    def __init__(self, folder: Path | None, checkpoint: Path | None) -> None:
        self._folder, self._suffix = None if rank() else folder, ""
        self._writer: Any = None
        self._resumed = 0, 0
        if folder is None:
            return
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise ImportError(
                'fit: tensorboard= needs that package. Run `pip install ".[tensorboard]"` in a '
                f"clone of pullback ({error})"
            ) from None
        self._make_event, self._make_writer = Event, EventFileWriter
        if checkpoint:  # by this a run knows its own files, wherever the two are moved together
            name = os.path.relpath(checkpoint, folder) if _same_drive(checkpoint, folder) else ""
            self._suffix = f".run{zlib.crc32(os.fsencode(name or checkpoint)):08x}"

    def start(self, progress: Progress) -> None:
        self._resumed = progress.step, len(progress.history)

    def step(self, step: int, figures: Row) -> None:
        if self._folder:
            self._write(step, {f"batch/{name}": value for name, value in figures.items()})

    def epoch(self, row: Row) -> None:
        if self._folder:
            self._write(int(row["step"]), {name: x for name, x in row.items() if name != "step"})

    def flush(self) -> None:
        """Call this before each checkpoint, so that the log never lacks a step which that has."""
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write(self, step: int, figures: Row) -> None:
        assert self._folder
        if not self._writer:
            for path in self._folder.glob(f"events.out.*{self._suffix}") if self._suffix else ():
                self._trim(path)
            self._writer = self._make_writer(
                str(self._folder), 1000, SECONDS_BETWEEN_FLUSHES, self._suffix
            )
        event = self._make_event(wall_time=time.time(), step=step)
        for name, value in figures.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)

    def _trim(self, path: Path) -> None:
        """Cut off what was logged after the checkpoint, since the run is about to repeat that."""
        (step, epochs), data, end = self._resumed, path.read_bytes(), 0
        while end + _HEAD.size <= len(data):
            start = end + _HEAD.size
            stop = start + _HEAD.unpack_from(data, end)[0]
            if stop == start or stop + _TAIL > len(data):  # the run was killed while it wrote this
                break
            event = self._make_event.FromString(data[start:stop])
            is_later = (x.tag == "epoch" and x.simple_value > epochs for x in event.summary.value)
            if event.step > step or any(is_later):
                break
            end = stop + _TAIL
        os.truncate(path, end)


def _same_drive(first: Path, second: Path) -> bool:
    return first.absolute().drive == second.absolute().drive
