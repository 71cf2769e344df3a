"""Adding up the `pb.metrics` that a loss returns."""

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.distributed import rank
from pullback.distributed._world import world
from pullback.metrics import Metric
from pullback.train._checkpoint import fill, tensors
from pullback.train._progress import Row


class Tally:
    """The metrics of the epoch under way. Each rank sees whole batches, so rank 0 counts alone."""

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}

    def add(self, batch: dict[str, Metric]) -> None:
        for name, metric in () if rank() else batch.items():
            if (total := self._metrics.setdefault(name, metric)) is not metric:
                total.merge_state(metric)

    def finish(self) -> Row:
        """Their values. The next batch starts afresh."""
        metrics, self._metrics = self._metrics, {}

        def compute() -> Row:
            return {name: x.compute(sync=False).item() for name, x in metrics.items()}

        return world().run_on_first("computing the metrics", compute)

    def tensors(self) -> dict[str, Tensor]:
        return tensors({"metrics": self._metrics})

    def resume(self, source: str, batch: dict[str, Metric], values: dict[str, Tensor]) -> None:
        """Take the state in a checkpoint. Only the loss knows the settings: `batch` has them."""
        self._metrics = pb.tree.map(pb.copy, batch)
        fill(source, {"metrics": self._metrics}, values)
