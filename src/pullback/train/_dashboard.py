"""Showing a run live, in a terminal."""

from rich import progress
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from pullback._ir.sizes import ceiling
from pullback.train._progress import Means
from pullback.train._report import Report, format_row

SECONDS_BETWEEN_FRAMES = 0.2
BARS, WIDTH = "▁▂▃▄▅▆▇█", 60


class Dashboard(Report):
    """Finished epochs scroll away above a bar, the running means and a chart of the loss."""

    def __init__(self, epochs: int, batches: int) -> None:
        super().__init__(epochs, batches)
        self._losses: list[float] = []
        self._console = Console()
        columns = progress.TextColumn("{task.description}"), progress.BarColumn()
        times = progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        self._bar = progress.Progress(*columns, *times, console=self._console)
        self._task = self._bar.add_task("compiling", total=epochs * batches or None)
        self._live = Live(self._bar, console=self._console, auto_refresh=False, transient=True)
        self._live.start(refresh=True)

    def say(self, line: str) -> None:
        self._console.print(Text(line))

    def step(self, epoch: int, batch: int, means: Means) -> None:
        if self._losses and not self._is_due(SECONDS_BETWEEN_FRAMES):
            return
        done, row = (epoch - 1) * self._batches + batch, means.row()
        place = f"epoch {epoch}/{self._epochs}"
        if not self._losses:  # so that steps before a checkpoint do not count towards the speed
            self._bar.reset(self._task, completed=done)
        self._bar.update(self._task, completed=done, description=place)
        self._losses.append(row["loss"])
        self._live.update(Group(self._bar, Text(format_row(row)), self._chart()), refresh=True)

    def _chart(self) -> Text:
        points = self._losses[:: ceiling(len(self._losses), WIDTH)]
        low, span = min(points), max(points) - min(points) or 1
        bars = (BARS[round((point - low) / span * (len(BARS) - 1))] for point in points)
        return Text("" if self._console.options.ascii_only else "".join(bars), "cyan")

    def close(self) -> None:
        self._live.stop()
