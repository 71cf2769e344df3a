"""The compiled steps of training and of evaluation."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pullback as pb
from pullback._ir.node import Node
from pullback._primitives.arithmetic import cast, where
from pullback._primitives.masks import select_masked
from pullback._support.dtypes import accumulator_type
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import identity
from pullback._tensor.stateful import attributes
from pullback._tensor.tape import call_on_tape
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import (
    FlatTree,
    count_leaves,
    is_array,
    is_numeric,
    match_leaves,
    rebuild,
    trainable,
)
from pullback._tracing.boundary import Trace, trace_closure
from pullback.data import DataLoader
from pullback.distributed import all_reduce, broadcast, size
from pullback.metrics import Metric
from pullback.nn import Module
from pullback.optim import AveragedModel, Optimizer, clip_grad_norm
from pullback.train._batches import Batches
from pullback.train._loss import Figures, Loss, Objective
from pullback.train._progress import Means, Row
from pullback.train._tally import Tally


def modules(tree: Any) -> list[Module]:
    found = pb.tree.leaves(tree, lambda x: isinstance(x, Module))
    return [x for x in found if isinstance(x, Module)]


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    before = [(part, part.training) for root in modules(model) for part in root.modules()]
    modes = [(root, root.training) for root in modules(model)]
    try:
        for root, _ in modes:
            root.eval()
        yield
    finally:
        for root, training in modes:
            root.train(training)  # a module's own `train` may do more than set the flag
        for part, training in before:
            part.training = training


def _compile(step: Callable[[Any], Any], data: Batches) -> Callable[[Any], Any]:
    """The ranks' shares depend on the number of samples, so each number has its own traces."""
    steps: dict[int, Callable[[Any], Any]] = defaultdict(lambda: pb.jit(step))
    return lambda batch: steps[data.loader.samples if size() > 1 else 0](batch)


def _alike(figures: Figures) -> Figures:
    """Ranks may round differently, and yet must take the same decisions."""
    means = {name: x for name, x in figures.items() if isinstance(x, Tensor)}
    return figures | broadcast(means) if size() > 1 else figures


def _split(figures: Figures) -> tuple[Row, dict[str, Metric]]:
    metrics = {name: x for name, x in figures.items() if isinstance(x, Metric)}
    return {name: x.item() for name, x in figures.items() if name not in metrics}, metrics


class Step:
    """One update. `traced` says whether the last one had to run the loss in Python.

    A call gives the means of the batch, and leaves its `pb.metrics` in `metrics`. If its loss or
    gradient is not finite, it changes nothing, and `check` raises.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer,
        loss: Loss,
        data: Batches,
        clip: float | None,
        average: AveragedModel | None,
    ) -> None:
        self.objective = objective = Objective("fit", loss, data, _trained(model, optimizer))

        def update(batch: Any) -> tuple[Tensor, Figures]:
            self.traced = True
            # The gradients are of the model as it is now, before `forward` keeps any tensor in it.
            flat = FlatTree(model, is_numeric, whole=True)
            given = rebuild(flat.structure, flat.leaves)
            grads, figures = pb.grad(objective, has_aux=True)(model, batch)
            grads, figures = all_reduce(grads, "mean") if size() > 1 else grads, _alike(figures)
            grads = grads if clip is None else clip_grad_norm(grads, clip)
            finite = pb.isfinite(figures["loss"]) & _are_usable(grads, given, optimizer)
            before = pb.copy(optimizer.step_count)
            optimizer.step(grads, of=given)
            if average is not None:  # `Accumulate` does not step at every call
                _update_if(optimizer.step_count != before, average, model)
            return finite, figures

        self._step = _compile(lambda batch: _transaction(lambda: update(batch)), data)
        self.traced, self._finite, self._loss = False, True, 0.0
        self.metrics: dict[str, Metric] = {}

    def __call__(self, batch: Any) -> Row:
        self.traced = False
        finite, figures = self._step(batch)
        row, self.metrics = _split(figures)
        self._finite, self._loss = finite.item(), row["loss"]
        return row

    def check(self, number: int) -> None:
        if not self._finite:
            fault = f"the loss is {self._loss}"
            if math.isfinite(self._loss):
                fault = "the gradient of a parameter is NaN, or too large for its type,"
            raise FloatingPointError(
                f"fit: {fault} at step {number}, which has changed nothing. Try a lower rate, or "
                "pb.config(check_nans=True) to find the line that makes a NaN."
            )


def _update_if(stepped: Tensor, average: AveragedModel, model: Module) -> None:
    def update() -> tuple[Tensor, None]:
        average.update_parameters(model)
        return stepped, None

    _transaction(update)


def _trained(model: Any, optimizer: Optimizer) -> list[Tensor]:
    """The optimiser's tensors that are not frozen, which must all get a gradient in `model`."""
    flat = FlatTree(model, is_numeric)
    leaves = select_masked(flat.leaves, trainable(flat.structure))
    own = {identity(x) for x in leaves if isinstance(x, Tensor)}
    if not (trained := [x for x in optimizer.params if not x._frozen]):
        raise ValueError(
            "fit: all of the optimiser's parameters are frozen, so nothing would train. Call "
            "requires_grad_() on those that should."
        )
    if foreign := [x for x in trained if identity(x) not in own]:
        raise ValueError(
            f"fit: {len(foreign)} of the optimiser's {len(trained)} tensors are not parameters of "
            "the model, and would never train. Make the optimiser after loading, copying or "
            "changing the model; to train further tensors, pass (model, others) as the model."
        )
    return trained


def _are_usable(grads: Any, model: Any, optimizer: Optimizer) -> Tensor:
    """Whether the optimiser's gradients have finite squares, which adaptive ones keep."""
    flat, trained = FlatTree(model, is_numeric), set(map(identity, optimizer.params))
    total = pb.zeros(())
    for x, g in zip(flat.leaves, match_leaves(flat.structure, grads, "fit"), strict=True):
        if g is not None and isinstance(x, Tensor) and identity(x) in trained:
            total = total + pb.sum(pb.abs(pb.astype(g.payload, accumulator_type(g.dtype))) ** 2)
    return pb.isfinite(total)


def _transaction(f: Callable[[], tuple[Tensor, Any]]) -> Any:
    """The results of `f`. Its writes are kept only if the first of those is true."""
    trace = trace_closure("fit", f)
    inputs = trace.read_captured()
    outputs = call_on_tape(trace.program, inputs)
    before = [*(inputs[at] for at in trace.written), *_attributes_before(trace)]
    for at, old in enumerate(before, trace.count):
        if old is not None and old.shape == (new := outputs[at]).shape:
            outputs[at] = where(outputs[0], new, cast(old, new.dtype))
    trace.write_back(outputs, ())
    return trace.result(outputs)


def _attributes_before(trace: Trace) -> Iterator[Node | None]:
    """For each tensor that a traced function put in a module's attribute, the one it replaces."""
    for module, name, structure in trace.settings:
        if structure is not None:
            assert not isinstance(module, int)
            old = FlatTree(attributes(module).get(name), is_array)
            fits = old.structure == structure
            yield from map(node_of, old.leaves) if fits else [None] * count_leaves(structure)


def evaluator(name: str, model: Any, loss: Loss, data: Batches) -> Callable[[], Row]:
    objective = Objective(name, loss, data, [])
    step = _compile(lambda batch: _alike(objective(model, batch)[1]), data)

    def run() -> Row:
        means, tally = Means(), Tally()
        data.loader.set_epoch(0)
        with _in_eval_mode(model), pb.no_grad():
            for batch in data:
                row, metrics = _split(step(batch))
                means.add(row, data.loader.samples)
                tally.add(metrics)
        return means.row() | tally.finish()

    return run


def evaluate(model: Any, loss: Loss, data: DataLoader) -> Row:
    """The loss and its metrics over all samples, in eval mode. The arguments are those of `fit`.

    Returns:
        A dict of numbers: "loss", and each metric that `loss` returns.

    >>> loader = pb.data.DataLoader(np.array([1.0, 2.0, 6.0]), batch_size=2)
    >>> pb.train.evaluate(nn.Identity(), lambda model, x: pb.mean(model(x)), loader)
    {'loss': 3.0}
    """
    return evaluator("evaluate", model, loss, Batches("evaluate: data", data))()
