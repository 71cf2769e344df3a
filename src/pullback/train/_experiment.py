"""Telling a run that goes on from another experiment with the same checkpoint path."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import pullback as pb
from pullback._ir.program import Program
from pullback._support.dtypes import HALF, KIND
from pullback._tensor.scope import identity
from pullback._tensor.tensor import Tensor
from pullback.data import DataLoader
from pullback.optim import Optimizer
from pullback.random._generator import default as generator
from pullback.train._batches import Batches
from pullback.train._generators import HostGenerators
from pullback.train._sketches import Sketch, differences, sketch, sketch_stored

WEIGHT_ELEMENTS = 4096  # how many of each tensor are looked at
MAX_TYPED_SEED = 1 << 32  # a seed from the system has 64 bits


def sketch_weights(weights: dict[str, Tensor]) -> Sketch:
    return [part for key in sorted(weights) for part in sketch(weights[key], WEIGHT_ELEMENTS)]


def _typed_fill(x: Tensor) -> float | None:
    """The short decimal that fills `x`. One random half-precision number too often is one."""
    head = np.asarray(x.detach()).ravel()[:WEIGHT_ELEMENTS]
    if KIND[x.dtype] != "f" or head.size < 1 + (x.dtype in HALF):
        return None
    fill = round(float(head[0]), 3)
    return fill if (head == np.asarray(fill, x.dtype)).all() else None


def describe_start(weights: dict[str, Tensor], optimizer: Optimizer) -> dict[str, Any]:
    """What tells whether a script starts from the same weights each time, and from which."""
    trained = set(map(identity, optimizer.params))
    fills = {key: _typed_fill(x) for key, x in weights.items() if identity(x) in trained}
    return {
        "constants": {key: fill for key, fill in fills.items() if fill is not None},
        "seed": generator.key.item(),
        "draws": generator.count.item(),
        "weights": sketch_weights(weights),
    }


@dataclass
class Experiment:
    """What a call of `fit` is about, as plain data. It is complete after the first step."""

    start: dict[str, Any]
    optimizer: str
    settings: str  # those that may change while the run goes on
    epochs: int
    length: int
    stored: Sketch
    validation: Sketch
    order: list[int]  # what decides the samples of a batch, apart from its position
    position: list[int] = field(default_factory=list)  # of the first batch
    batch: Sketch = field(default_factory=list)
    platform: str = ""  # all else that the loss's program depends on
    operations: int = 0
    constants: int = 0
    closure: Sketch = field(default_factory=list)  # of other arrays that the loss reads

    @staticmethod
    def of(
        start: dict[str, Any],
        optimizer: Optimizer,
        data: Batches,
        epochs: int,
        validation: DataLoader | None,
        **settings: Any,
    ) -> "Experiment":
        loader, inner = data.loader, getattr(optimizer, "optimizer", optimizer)  # in `Accumulate`
        steps = [pb.asarray(step) for step in (0, 10, 100, 1000, 10_000, 100_000)]
        for number, group in enumerate(optimizer.param_groups):
            plain = {key: x for key, x in group.items() if isinstance(x, int | float | str | tuple)}
            rates = [f"{group._rate(step).item():.4g}" for step in steps]
            settings[f"group {number}"] = plain | {"params": len(group["params"]), "lr": rates}
        order = [loader.batch_size, loader.shuffle]
        settings |= {
            "every": getattr(optimizer, "every", 1),
            "order": [*order, loader._count_batches()],
        }
        return Experiment(
            start=start,
            optimizer=type(inner).__name__,
            settings=str(settings),
            epochs=epochs,
            length=loader.state_dict()["length"],
            stored=sketch_stored(loader.dataset),
            validation=[] if validation is None else sketch_stored(validation.dataset),
            order=order,
        )

    def note_first_step(
        self, data: Batches, batch: Any, program: Program, closure: list[Tensor], device: str
    ) -> None:
        position = data.loader.state_dict()
        self.position, self.batch = [position["epoch"], position["batch"] - 1], sketch(batch)
        shapes = [(x.shape, x.dtype) for x in pb.tree.leaves(batch) if isinstance(x, Tensor)]
        self.platform = f"{pb.__version__} {device} {shapes}"
        loss = Program.build(program.inputs, lambda inputs: program.apply(*inputs)[:1])
        steps = list(loss.all_steps())
        # Sorted, because a loop over a set goes in another order in each process.
        self.operations = zlib.crc32(" ".join(sorted(step.op.name for step in steps)).encode())
        values = (part for step in steps for part in step.params if type(part) is bytes)
        self.constants = zlib.crc32(b"".join(sorted(values)))
        self.closure = sorted(sketch(closure, WEIGHT_ELEMENTS))

    def other_subject(self, saved: "Experiment", data: Batches) -> str | None:
        """What the saved run had, if that makes it another experiment however long it trains."""
        if saved.length != self.length or self._other_samples(saved, data):
            return "other data"
        if saved.optimizer != self.optimizer:
            return f"the optimiser {saved.optimizer}"
        if saved.platform == self.platform and saved.operations != self.operations:
            return "another loss or model"
        return None

    def _other_samples(self, saved: "Experiment", data: Batches) -> bool:
        if saved.stored and self.stored and differences(saved.stored, self.stored):
            return True
        if (saved.order, saved.position) != (self.order, self.position):
            return False
        if not (suspects := differences(saved.batch, self.batch)):
            return False
        # Where loading is random, the saved batch may hold a draw that is too rare to see again.
        before = (generators := HostGenerators()).snapshot()
        steady = data.find_steady(self.position[0], self.position[1], self.batch, suspects)
        return bool(steady) and not data.has_drawn and generators.snapshot() == before

    def other_settings(self, saved: "Experiment") -> bool:
        in_loss = saved.constants != self.constants or differences(saved.closure, self.closure)
        if saved.platform == self.platform and in_loss:
            return True
        return saved.settings != self.settings or bool(
            differences(saved.validation, self.validation)
        )

    def other_constants(self, saved: "Experiment") -> bool:
        """Whether a weight starts filled with another number, which no rerun of a script does."""
        ours, theirs = self.start["constants"], saved.start["constants"]
        return any(theirs.get(key, x) != x for key, x in ours.items())

    def other_seeded_start(self, saved: "Experiment") -> bool:
        """Unseeded weights differ at each rerun, as do those drawn later from one seed."""
        ours, theirs = self.start, saved.start
        seeded = max(ours["seed"], theirs["seed"]) < MAX_TYPED_SEED
        later = ours["seed"] == theirs["seed"] and ours["draws"] != theirs["draws"]
        return seeded and not later and bool(differences(ours["weights"], theirs["weights"]))
