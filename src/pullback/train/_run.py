"""All that a run changes: saving it, resuming it, and keeping it alike on all ranks."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pullback as pb
from pullback._files.disk import remove_unfinished
from pullback._files.trees import named_modules
from pullback._tensor.scope import identity
from pullback._tensor.stateful import attributes
from pullback._tensor.tensor import Tensor
from pullback.distributed import broadcast, rank, size
from pullback.distributed._world import world
from pullback.optim import AveragedModel, Optimizer
from pullback.random._generator import default as generator
from pullback.train._batches import Batches
from pullback.train._checkpoint import Checkpoint, fill, lock, read, replace_prefix, tensors
from pullback.train._experiment import Experiment, describe_start, sketch_weights
from pullback.train._progress import Progress
from pullback.train._sketches import differences
from pullback.train._steps import Step
from pullback.train._tally import Tally

MAX_REPLAYED = 64


class Run(ExitStack):
    """It holds the lock on its checkpoint until it is closed. Only rank 0 needs to see the file."""

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer,
        state: Any,
        average: AveragedModel | None,
        data: Batches,
        path: Path | None,
    ) -> None:
        super().__init__()
        self._model, self._optimizer, self._state = model, optimizer, state
        self._average, self._data, self._path = average, data, path
        self._best: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] | None = None  # the checkpoint's, while it is resumed
        self._metrics: dict[str, Tensor] = {}  # likewise, those of the epoch under way
        self._experiment: Experiment | None = None
        self.progress, self.tally = Progress(), Tally()

    def _weights(self) -> dict[str, Tensor]:
        return tensors({"model": self._model})

    def _tree(self, optimizer: dict[str, Any]) -> dict[str, Any]:
        """The optimiser's settings are left out: those in the program hold."""
        kept = {key: value for key, value in optimizer.items() if key != "param_groups"}
        others = {"optimizer": kept, "random": generator, "state": self._state}
        return {"model": self._model, **others, "average": self._average, **self._best}

    def _take(self, values: dict[str, Tensor] | None) -> None:
        """Rank 0 takes the values, if there are any, and the other ranks take its."""
        own = self._tree(optimizer := self._optimizer.state_dict())

        def take() -> None:
            if values is not None:
                fill(f"the checkpoint {self._path}", own, values)

        world().run_on_first("loading a checkpoint", take)
        _follow_first_rank(own)
        self._optimizer.load_state_dict(optimizer)

    def _open(self) -> tuple[Progress, dict[str, int]] | None:
        """Version 1 was also written before the first step. Such a file holds no work."""
        assert self._path
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.enter_context(lock(self._path))
        remove_unfinished(self._path)
        if not self._path.exists() or not (saved := read(self._path)).progress.step:
            return None
        self._metrics = replace_prefix(saved.values, "metrics", "metrics")
        self._values = {key: x for key, x in saved.values.items() if key not in self._metrics}
        return saved.progress, saved.position

    def start(self, step: Step, patience: int | None, **settings: Any) -> bool:
        """Go on from the checkpoint, if there is one. If that fails, nothing has changed."""
        start = world().run_on_first("the start of fit", self._describe_start)
        self._take(None)
        if not self._path:
            return False
        saved = world().run_on_first("opening a checkpoint", self._open)
        self._experiment = Experiment.of(start, self._optimizer, self._data, **settings)
        if not saved:
            return False
        tree = self._tree(self._optimizer.state_dict())
        before, put_back = pb.tree.map(pb.copy, tensors(tree)), _note_attributes(tree)
        try:
            self._resume(step, *saved, put_back)
            if self.progress.stages:
                world().run_on_first("comparing runs", lambda: self._compare(step, patience))
            world().run_on_first("loading the metrics", lambda: self._resume_metrics(step))
        except BaseException:
            self._best = {}
            put_back()
            self._take(before)
            raise
        self._values, self._metrics = None, {}
        return True

    def _describe_start(self) -> dict[str, Any]:
        return describe_start(self._weights(), self._optimizer) if self._path else {}

    def _resume_metrics(self, step: Step) -> None:
        if self.progress.means.samples:
            self.tally.resume(f"the checkpoint {self._path}", step.metrics, self._metrics)

    def _resume(
        self, step: Step, progress: Progress, position: dict[str, int], put_back: Callable[[], None]
    ) -> None:
        self.progress = progress
        if progress.best:
            self._best = _blanks(replace_prefix(self._values or {}, "best", "best"))
        self._take(self._values)
        put_back()  # the first batch is replayed as it ran, before the model had kept any tensors
        length = self._data.loader.state_dict()["length"]
        if not progress.stages and position.get("length") != length:  # all that version 1 tells
            raise self._refusal("other data")
        self._data.loader.load_state_dict(position)
        self._replay(step)
        self._take(self._values)
        self._data.loader.load_state_dict(position)

    def _replay(self, step: Step) -> None:
        """Repeat the batches that were traced, to be undone.

        The code that `jit` runs for a shape depends on which shapes it traced before, and so does
        its rounding.
        """
        loader = self._data.loader
        for epoch, batch in self.progress.traced:
            loader.load_state_dict(loader.state_dict() | {"epoch": epoch, "batch": batch})
            for first in self._data:
                step(first)
                self._note_first_step(step, first)
                break

    def _compare(self, step: Step, patience: int | None) -> None:
        """Raise if the checkpoint is that of another experiment."""
        assert self._experiment
        # A script may call `fit` several times on one file, with more epochs each time.
        ours, stages = self._experiment, self.progress.stages
        record = next((stage for stage in stages if stage["epochs"] >= ours.epochs), stages[-1])
        try:
            saved = Experiment(**record)
        except TypeError as error:
            raise ValueError(f"{self._path} is corrupt: its experiment has {error!r}") from None
        kept = self._weights(), replace_prefix(self._best, "best", "model")
        matches = (not differences(ours.start["weights"], sketch_weights(x)) for x in kept)
        # A model that already has the run's trained weights says that this run is the one meant.
        meant = any(matches) and differences(ours.start["weights"], saved.start["weights"])
        # With no more epochs than the run has had, a change could only be ignored.
        finished = ours.epochs <= len(self.progress.history)
        finished |= ours.epochs <= saved.epochs and self.progress.has_stalled(patience)
        if (finished or not meant) and (other := ours.other_subject(saved, self._data)):
            step.check(self.progress.step + 1)  # a loss that cannot train is the greater fault
            raise self._refusal(other)
        if finished and ours.other_settings(saved):
            raise self._refusal("other settings, and it has finished")
        reseeded = finished and ours.other_seeded_start(saved)
        if not meant and (reseeded or ours.other_constants(saved)):
            raise self._refusal("other initial weights")
        ours.start = saved.start

    def _refusal(self, other: str) -> ValueError:
        return ValueError(
            f"fit: the checkpoint {self._path} belongs to another experiment: that run had "
            f"{other}. Give this run a path of its own, or delete the file. To go on with that run "
            "all the same, call pb.train.restore(path, model) first, and ask for more epochs."
        )

    def _note_first_step(self, step: Step, batch: Any) -> None:
        if self._experiment and not self._experiment.position:
            assert step.objective.first
            device = self._optimizer.params[0].device
            saved = set(map(identity, tensors([self._model, generator, self._state]).values()))
            closure = [x for x in step.objective.closure if identity(x) not in saved]
            self._experiment.note_first_step(
                self._data, batch, step.objective.first, closure, device
            )

    def note_trace(self, step: Step, batch: Any) -> None:
        self._note_first_step(step, batch)
        position = self._data.loader.state_dict()
        if len(self.progress.traced) < MAX_REPLAYED:
            self.progress.traced.append([position["epoch"], position["batch"] - 1])

    def save(self) -> bool:
        if self._path:
            world().run_on_first("saving a checkpoint", self._write)
        return bool(self._path)

    def _write(self) -> None:
        assert self._path and self._experiment
        if pb.any(pb.stack([pb.any(pb.isnan(x)) for x in self._optimizer.params])):
            raise FloatingPointError(
                f"fit: a parameter is NaN after step {self.progress.step}, so the checkpoint "
                f"{self._path} is left as it was"
            )
        earlier = [x for x in self.progress.stages if x["epochs"] < self._experiment.epochs]
        self.progress.stages = [*earlier, dataclasses.asdict(self._experiment)]
        values = tensors(self._tree(self._optimizer.state_dict())) | self.tally.tensors()
        Checkpoint(self.progress, self._data.loader.state_dict(), values).write(self._path)

    def align(self) -> None:
        """Ranks may round differently what each computes for itself, such as a buffer."""
        _follow_first_rank({"model": self._model, "average": self._average})

    def keep_best(self) -> None:
        kept = replace_prefix(self._weights(), "model", "best")
        self._best = pb.realize({key: x.detach() for key, x in kept.items()})

    def return_to_best(self) -> None:
        if best := replace_prefix(self._best, "best", "model"):
            fill("the best epoch", {"model": self._model}, best)


def _note_attributes(tree: Any) -> Callable[[], None]:
    """A function that gives the modules in `tree` back the attributes that they have now."""
    noted = [(x, dict(attributes(x))) for x in named_modules(tree).values()]

    def put_back() -> None:
        for module, before in noted:
            for name in attributes(module).keys() - before.keys():
                delattr(module, name)
            for name, value in before.items():
                if attributes(module).get(name) is not value:
                    setattr(module, name, value)

    return put_back


def _blanks(first: dict[str, Tensor]) -> dict[str, Tensor]:
    """On every rank, zeros like the tensors that rank 0 passes."""
    types = world().run_on_first(
        "sharing shapes", lambda: {key: (x.shape, x.dtype.name) for key, x in first.items()}
    )
    return {key: pb.zeros(shape, dtype=getattr(pb, dtype)) for key, (shape, dtype) in types.items()}


def _follow_first_rank(tree: Any) -> None:
    if size() > 1:
        # A module of rank 0 may have loaded tensors that the others have yet to keep.
        own = tensors(tree)
        blanks = _blanks(own)
        if rank():
            alike = (key for key in blanks if key in own and own[key].shape == blanks[key].shape)
            own = blanks | {key: own[key] for key in alike}
        with pb.no_grad():
            fill("the state of rank 0", tree, broadcast(own))
