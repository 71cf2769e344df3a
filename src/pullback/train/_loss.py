"""The user's loss as a program: traced on a whole batch, checked, and divided among the ranks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

import pullback as pb
from pullback._ir.program import Program
from pullback._ir.sizes import ceiling
from pullback._primitives.higher_order import find_active_outputs, uses
from pullback._support.dtypes import KIND
from pullback._tensor.conversion import node_of
from pullback._tensor.effects import call_in_order
from pullback._tensor.scope import identity, read
from pullback._tensor.tape import call_on_tape
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import FlatTree, is_array
from pullback._tracing.boundary import Trace, sources_of
from pullback.distributed import rank, size
from pullback.distributed._collectives import COLLECTIVE
from pullback.distributed._partition import Share, partition
from pullback.metrics import Metric
from pullback.train._batches import Batches
from pullback.train._generators import HostGenerators

Loss = Callable[..., Any]
Figures = dict[str, Any]  # scalar tensors, and `pb.metrics` that hold one batch
RESERVED = "loss", "epoch", "step", "lr", "seconds"


def _figures(loss: Loss, model: Any, batch: Any) -> tuple[Tensor, Figures]:
    """The loss, and the means of it and of the metrics."""
    result = loss(model, *batch) if isinstance(batch, tuple | list) else loss(model, batch)
    value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(value, Tensor) or not isinstance(metrics, Mapping):
        raise TypeError("the loss function must return a tensor, or one and a dict of metrics")
    if value.shape != () or KIND[value.dtype] != "f":
        raise TypeError(f"the loss must be one real number, not {value.dtype} of {value.shape}")
    for name in metrics:
        if not isinstance(name, str) or name in RESERVED or name.startswith("val_"):
            raise ValueError(f"a metric cannot be called {name!r}")
    every = {"loss": value, **metrics}
    return value, {name: _figure(name, x) for name, x in every.items()}


def _figure(name: str, x: Any) -> Tensor | Metric:
    if x is None or (isinstance(x, Metric) and not x._is_batch):
        raise TypeError(
            f"the loss must give {name!r} for its own batch alone: return metric(preds, target), "
            "and do not call update"
        )
    if not isinstance(x, Metric):
        return pb.mean(pb.astype(pb.asarray(x), pb.float64))
    if not x._is_scalar():
        raise ValueError(f"the metric {name!r} has a value for each class; give it an average")
    return x


class Objective:
    """Calls `loss` inside a trace. `first` is the program of its first call; the loss is output 0.

    `closure` has the other tensors which that call only read. The loss has to depend on one of
    the `trained` tensors, if any are given.
    """

    def __init__(self, name: str, loss: Loss, data: Batches, trained: list[Tensor]) -> None:
        self._name, self._loss, self._data, self._trained = name, loss, data, trained
        self.first: Program | None = None
        self.closure: list[Tensor] = []
        self._generators: HostGenerators | None = None

    def __call__(self, model: Any, batch: Any) -> tuple[Tensor, Figures]:
        flats = FlatTree(model, is_array), FlatTree(batch, is_array)
        leaves = [leaf for flat in flats for leaf in flat.leaves]
        nodes, sources = list(map(node_of, leaves)), sources_of(leaves)
        structures = [flat.structure for flat in flats]

        def run(*arguments: Any) -> Any:
            return _figures(self._loss, *arguments)

        trace = self._checked(lambda: Trace(self._name, run, structures, nodes, sources))
        # Under `grad`, `model` is a stand-in. A loss that closes over the original gets it too.
        own = {identity(x): x for x in flats[0].leaves if isinstance(x, Tensor)}
        nodes += [read(own.get(identity(x), x)) for x in trace.captured]
        if self.first is None:
            self._check_trains(trace.program, [*sources, *trace.captured])
            self.first, written = trace.program, set(trace.written)
            numbered = enumerate(trace.captured, len(leaves))
            self.closure = [x for at, x in numbered if at not in written]
        in_batch = range(len(flats[0].leaves), len(leaves))
        program = self._own_part(trace.program, tuple(at in in_batch for at in range(len(nodes))))
        outputs = call_in_order(call_on_tape, program, nodes, False)
        trace.write_back(outputs, sources, [x for flat in flats for x in flat.modules])
        result: tuple[Tensor, Figures] = trace.result(outputs)
        return result

    def _checked(self, trace: Callable[[], Trace]) -> Trace:
        """The trace, unless the loss draws numbers that would be frozen into it.

        What happens only once, such as filling a cache, does not count.
        """
        generators = self._generators = self._generators or HostGenerators()
        alone = not self._data.prefetching  # or the loader's draws would be blamed on the loss

        def attempt() -> tuple[Trace, bool]:
            before = generators.snapshot()
            return trace(), alone and generators.snapshot() != before

        kept, drew = attempt()
        if self.first is not None and alone and not drew:
            return kept
        with suppress(Exception):  # a tensor that the first call kept may trouble a second
            latest = kept
            for _ in range(2):
                before, (latest, drew) = latest, attempt()
                if not drew and _contents(before) == _contents(latest):
                    return kept
            drew = True
        if not drew:
            return kept
        raise RuntimeError(
            f"{self._name}: the loss is compiled, so its Python runs only once, but it draws from "
            "np.random, random or another library's generator, or changes in some other way from "
            "call to call. Draw with pb.random, which gives new numbers at each step, or in the "
            "data set; keep a count in a tensor."
        )

    def _check_trains(self, program: Program, inputs: list[Tensor | None]) -> None:
        trained = set(map(identity, self._trained))
        active = tuple(x is not None and identity(x) in trained for x in inputs)
        if trained and not find_active_outputs(program, active)[0]:
            raise ValueError(
                f"{self._name}: the loss has no gradient in any tensor that the optimiser trains. "
                "Compute it from its first argument, the model, and not from a copy of the model "
                "or from detached values."
            )

    def _own_part(self, program: Program, batch: tuple[bool, ...]) -> Program:
        if size() > 1 and uses(program, COLLECTIVE):
            raise ValueError(
                f"{self._name}: the loss calls a collective of pb.distributed, but it already sees "
                "the whole batch on every rank. Write it as for one process."
            )
        if not 1 < size() <= (samples := self._data.loader.samples):
            return program
        start, end = (ceiling(at * samples, size()) for at in (rank(), rank() + 1))
        return partition(program, batch, Share(samples, start, end - start))


def _contents(trace: Trace) -> tuple[str, list[bytes]]:
    """Its steps and constants, and the arrays that the function made from Python's values."""
    made = trace.captured[len(trace.closure) :]
    return str(trace.program), [np.asarray(x).tobytes() for x in made]
