"""The training loop."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pullback._array.arguments import check_choice, whole_number
from pullback._files.trees import named
from pullback._tensor.tensor import Tensor
from pullback.data import DataLoader
from pullback.distributed import rank
from pullback.distributed._world import world
from pullback.optim import LBFGS, AveragedModel, Optimizer
from pullback.train._batches import Batches
from pullback.train._loss import Loss
from pullback.train._progress import Means, Row, infer_mode
from pullback.train._report import Lines, Report, check_writable, write_log
from pullback.train._run import Run
from pullback.train._steps import Step, evaluator, modules
from pullback.train._tensorboard import Board


def fit(
    model: Any,
    optimizer: Optimizer,
    loss: Loss,
    data: DataLoader,
    *,
    epochs: int = 1,
    validation: DataLoader | None = None,
    clip: float | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    state: Any = None,
    log: str | os.PathLike[str] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    average: AveragedModel | None = None,
    progress: bool = True,
) -> list[Row]:
    """Train a model with a compiled step, with validation, early stopping, logs and checkpoints.

    Under `mpiexec`, the ranks divide the work of every batch. See docs/training.md.

    Args:
        model: A module, or a tree of tensors. It is updated in place.
        optimizer: Any but `LBFGS`.
        loss: `loss(model, *batch)` returns the mean loss of a batch, or that and a dict of metrics.
            A tensor there is averaged, and `metric(preds, target)`, for one of `pb.metrics`, is
            added up exactly.
        data: The `DataLoader` to train on.
        epochs: The total, counting those that a checkpoint already has.
        validation: A `DataLoader` to evaluate after each epoch. Its figures start with `val_`.
        clip: A bound on the norm of each batch's gradient.
        patience: Stop after this many epochs with no new best `monitor`. The model ends with its
            best weights.
        monitor: The figure that `patience` watches: by default `val_loss`, or else `loss`.
        mode: "min" or "max". By default it follows from the name: a loss or an error is to fall, an
            accuracy to rise.
        checkpoint: A file that is written after each epoch and on Ctrl-C. If it exists, the run
            resumes from it.
        save_every: Also write the checkpoint after every so many steps.
        state: A tree of further tensors and generators to keep in the checkpoint.
        log: A CSV file for the history.
        tensorboard: A folder for event files.
        average: An `optim.AveragedModel`, which is updated after each optimiser step.
        progress: Whether to print progress.

    Returns:
        The history: a dict of figures for each epoch.

    Raises:
        FloatingPointError: If a loss or gradient is not finite. That step has changed nothing.
        ValueError: If the optimiser has tensors that the model lacks, the loss has no gradient in
            what it trains, or the checkpoint is another experiment's.
        RuntimeError: If the loss draws from `np.random` or `random`, which would happen only once.
        FileExistsError: If another run is using the checkpoint.

    >>> x = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]
    >>> loader = pb.data.DataLoader((x, 3 * x), batch_size=10, shuffle=True)
    >>> model = nn.Linear(1, 1)
    >>> def loss(model, x, y):
    ...     return nn.mse_loss(model(x), y)
    >>> optimizer = optim.SGD(model, lr=0.3)
    >>> history = pb.train.fit(model, optimizer, loss, loader, epochs=10, progress=False)
    >>> list(history[-1]), round(model.weight.item(), 2)
    (['epoch', 'step', 'loss', 'lr', 'seconds'], 3.0)
    """
    checkpoint, log, tensorboard = (
        None if x is None else Path(x).expanduser() for x in (checkpoint, log, tensorboard)
    )
    if not isinstance(average, AveragedModel | None):
        raise TypeError(f"fit: average must be an optim.AveragedModel, not {average!r:.60}")
    _check(optimizer, state, monitor, patience, checkpoint, save_every, log)
    epochs = whole_number("fit", "epochs", epochs, 0)
    monitor = monitor or ("loss" if validation is None else "val_loss")
    mode = infer_mode(monitor) if mode is None else mode
    check_choice("fit", "mode", mode, "min", "max")
    batches = Batches("fit: data", data)
    validate: Callable[[], Row] = dict
    if validation is not None:
        validate = evaluator("fit", model, loss, Batches("fit: validation", validation))
    step = Step(model, optimizer, loss, batches, clip, average)
    board = Board(tensorboard, checkpoint)
    if log:
        world().run_on_first("trying the log", partial(check_writable, log))
    if tensorboard:
        world().run_on_first("trying the log", partial(check_writable, tensorboard / "trial"))
    for root in modules(model):
        if not root.training:  # otherwise, a part that is in eval mode is meant to be
            root.train()
    with (
        Run(model, optimizer, state, average, batches, checkpoint) as run,
        closing(board),
        closing(
            _make_report(progress and not rank(), epochs, data._count_batches() or 0)
        ) as report,
    ):
        if run.start(step, patience, epochs=epochs, validation=validation, clip=clip):
            report.say(f"going on from {checkpoint}, after step {run.progress.step}")
        done = run.progress
        board.start(done)
        if checkpoint and len(done.history) < epochs:
            world().run_on_first("trying the checkpoint", partial(check_writable, checkpoint))

        def note_best() -> None:
            if patience and done.history and done.improved(monitor, mode):
                done.best = len(done.history)
                run.keep_best()

        note_best()  # a resumed run may have kept its best epoch by another measure
        with _interruptions() as interrupted:
            loop = _Loop(run, step, batches, report, board, interrupted, save_every)
            write_log(log, done.history)
            while len(done.history) < epochs:
                if done.has_stalled(patience):
                    report.say(f"stopping early: no better than after epoch {done.best}")
                    break
                done.history.append(loop.epoch(optimizer, validate))
                data.set_epoch(batches.loader.epoch)  # so that a later call gets other orders
                note_best()
                board.epoch(done.history[-1])
                loop.save()
                write_log(log, done.history)
                report.epoch(done.history[-1])
                loop.attend()
        if patience:
            run.return_to_best()
    return done.history


def _check(
    optimizer: Any,
    state: Any,
    monitor: str | None,
    patience: int | None,
    checkpoint: Path | None,
    save_every: int | None,
    log: Path | None,
) -> None:
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LBFGS):
        raise TypeError(f"fit: needs an optimiser that takes gradients, not {optimizer!r:.60}")
    for name, count in (("patience", patience), ("save_every", save_every)):
        if count is not None:
            whole_number("fit", name, count, 1)
    if monitor is not None and patience is None:
        raise ValueError("fit: monitor needs patience")
    if checkpoint is None and save_every is not None:
        raise ValueError("fit: save_every needs a checkpoint to save to")
    if checkpoint and log and checkpoint.resolve() == log.resolve():
        raise ValueError(f"fit: the log would overwrite the checkpoint {checkpoint}")
    for key, leaf in named("fit", {"state": state}).items():
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(f"fit: {key} is a {type(leaf).__name__}; only tensors can be restored")


@dataclass
class _Loop:
    run: Run
    step: Step
    data: Batches
    report: Report
    board: Board
    interrupted: threading.Event
    save_every: int | None

    def epoch(self, optimizer: Optimizer, validate: Callable[[], Row]) -> Row:
        done, loader = self.run.progress, self.data.loader
        start = time.perf_counter() - done.seconds
        for batch in self.data:
            figures = self.step(batch)
            self.step.check(done.step + 1)
            done.step, done.seconds = done.step + 1, time.perf_counter() - start
            done.means.add(figures, loader.samples)
            self.run.tally.add(self.step.metrics)
            self.board.step(done.step, figures)
            self.report.step(len(done.history) + 1, loader.state_dict()["batch"], done.means)
            self.attend(batch, self.step.traced)
            if self.save_every and done.step % self.save_every == 0:
                self.save()
        self.run.align()
        row = {"epoch": len(done.history) + 1, "step": done.step, **done.means.row()}
        row |= self.run.tally.finish()
        row |= {f"val_{name}": value for name, value in validate().items()}
        done.means, done.seconds = Means(), 0.0
        return row | {"lr": optimizer.get_last_lr()[0], "seconds": time.perf_counter() - start}

    def save(self) -> bool:
        self.board.flush()
        return self.run.save()

    def attend(self, batch: Any = None, traced: bool = False) -> None:
        """Act on what has happened on any rank."""
        news = world().share("the end of a step", (traced, self.interrupted.is_set()))
        traced, interrupted = map(any, zip(*news, strict=True))
        if traced:
            self.run.note_trace(self.step, batch)
        if interrupted:
            saved = "saved, and " if self.save() else ""
            self.report.say(f"{saved}stopped after step {self.run.progress.step}")
            raise KeyboardInterrupt


@contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the step ends whole. A second raises."""
    event, usual = threading.Event(), signal.default_int_handler
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not usual:
        yield event
        return

    def handle(*_: Any) -> None:
        signal.signal(signal.SIGINT, usual)
        event.set()

    signal.signal(signal.SIGINT, handle)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, usual)


def _make_report(wanted: bool, epochs: int, batches: int) -> Report:
    if wanted and sys.stdout.isatty() and find_spec("rich"):
        from pullback.train._dashboard import Dashboard

        return Dashboard(epochs, batches)
    return (Lines if wanted else Report)(epochs, batches)
