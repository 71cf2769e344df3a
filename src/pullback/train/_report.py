"""Showing a run as plain lines, and logging it."""

import csv
import time
from contextlib import suppress
from pathlib import Path

from pullback._files.disk import replacing
from pullback.distributed import rank
from pullback.train._progress import Means, Row

SECONDS_BETWEEN_LINES = 10


def format_row(row: Row) -> str:
    figures = (item for item in row.items() if item[0] not in ("epoch", "step"))
    return "  ".join(f"{name} {value:.4g}" for name, value in figures)


class Report:
    """Shows nothing."""

    def __init__(self, epochs: int, batches: int) -> None:
        self._epochs, self._batches, self._shown_at = epochs, batches, time.monotonic()

    def _is_due(self, seconds: float) -> bool:
        if due := (now := time.monotonic()) - self._shown_at >= seconds:
            self._shown_at = now
        return due

    def say(self, line: str) -> None: ...

    def step(self, epoch: int, batch: int, means: Means) -> None:
        if self._is_due(SECONDS_BETWEEN_LINES):
            place = f"epoch {epoch}/{self._epochs}  batch {batch}/{self._batches or '?'}"
            self.say(f"{place}  {format_row(means.row())}")

    def epoch(self, row: Row) -> None:
        self.say(f"epoch {row['epoch']}/{self._epochs}  {format_row(row)}")

    def close(self) -> None: ...


class Lines(Report):
    def say(self, line: str) -> None:
        print(line, flush=True)


class _TrialError(Exception):
    """Abandons a write that was only a trial."""


def check_writable(path: Path) -> None:
    """Raise now what writing the file would raise after an epoch, and leave it as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(_TrialError), replacing(path):
        raise _TrialError


def write_log(path: Path | None, history: list[Row]) -> None:
    """The whole of it each time, so that a run that is killed and resumed repeats no row."""
    if path is None or rank() or not history:
        return
    names = list(dict.fromkeys(name for row in history for name in row))
    with replacing(path) as fresh, fresh.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names)
        # A spreadsheet would run a name that starts like a formula.
        header = {name: "'" * name.startswith(tuple("=+-@\t\r")) + name for name in names}
        writer.writerows([header, *history])
