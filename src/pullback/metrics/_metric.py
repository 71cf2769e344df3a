"""What all metrics share: a state that adds up, and a value that follows from it."""

from typing import Any, Self

import pullback as pb
from pullback._array.arguments import require
from pullback._tensor.scope import tracing
from pullback._tensor.stateful import attributes
from pullback._tensor.tensor import Tensor
from pullback.distributed import all_reduce
from pullback.nn import Module

NO_SAMPLES = "there are no samples that count; give it some with update(preds, target)"


class Metric(Module):
    """The base of the metrics. Its state is tensors, so `update` works inside `jit`.

    `update` adds a batch, and `compute` gives the value for all batches since `reset`. Calling a
    metric changes nothing, and gives a new one that holds that batch alone. A loss returns those
    to `pb.train.fit`, which adds them up over the epoch.

    >>> accuracy = pb.metrics.Accuracy("binary")
    >>> accuracy.update([0.9, 0.2, 0.4], [1, 0, 1])
    >>> accuracy.update([0.7], [1])
    >>> accuracy.compute().item(), accuracy([0.7], [1]).compute().item()
    (0.75, 1.0)
    """

    _casts_buffers = False
    _is_batch = False  # whether it came from a call, and has had nothing added
    totals: Any  # a tensor of sums, unless a subclass overrides what touches it

    def update(self, preds: Any, target: Any) -> None:
        """Add a batch. Bad input raises, and adds nothing."""
        self._add(self(preds, target))

    def forward(self, preds: Any, target: Any) -> Self:
        """A new metric with the same settings, which holds this batch alone."""
        batch = type(self).__new__(type(self))
        totals = self._measure(preds, target)
        totals = totals if tracing.scope else pb.realize(totals)  # so that errors come now
        attributes(batch).update(attributes(self), totals=totals, _is_batch=True)
        return batch

    def merge_state(self, other: "Metric") -> None:
        """Add all that another metric has seen. It must have the same class and settings."""
        if type(other) is not type(self) or repr(other) != repr(self):
            raise ValueError(f"merge_state: cannot add {other!r:.200} to {self!r}")
        self._add(other)

    def compute(self, sync: bool = True) -> Tensor:
        """The value, in float64, for the batches of all ranks, which must all call this.

        Args:
            sync: False gives the value for this rank's batches alone.

        Raises:
            ValueError: If no sample counts.
        """
        count, value = self._value(all_reduce(self.totals) if sync else self.totals)
        value = require(count > 0, value, f"{type(self).__name__}: {NO_SAMPLES}")
        return value if tracing.scope else pb.realize(value)

    def reset(self) -> None:
        """Forget all batches."""
        self.totals[...] = 0

    def _add(self, other: "Metric") -> None:
        totals = self.totals + other.totals
        self.totals[...] = totals if tracing.scope else pb.realize(totals)
        if self._is_batch:
            self._is_batch = False

    def _is_scalar(self) -> bool:
        return True

    def _measure(self, preds: Any, target: Any) -> Any:
        """The totals of one batch."""
        raise NotImplementedError("Metric is only a base; use one such as Accuracy")

    def _value(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """How many samples count, and the value."""
        raise NotImplementedError("Metric is only a base; use one such as Accuracy")
