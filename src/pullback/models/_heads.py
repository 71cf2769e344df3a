"""What turns hidden states into the answers of a task."""

from collections.abc import Callable
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._layers import Linear, linear
from pullback.models._tasks import SPANS, Task
from pullback.models._weights import Weights

Pool = Callable[[Tensor, Tensor], Tensor]  # of states, and of which of them count


def _pick(x: Tensor, at: Tensor) -> Tensor:
    return x[pb.arange(x.shape[0]), at]


def first(x: Tensor, keep: Tensor) -> Tensor:
    return x[:, 0]


def first_kept(x: Tensor, keep: Tensor) -> Tensor:
    return _pick(x, pb.argmax(keep.astype(pb.int32), axis=1))


def last(x: Tensor, keep: Tensor) -> Tensor:
    return _pick(x, pb.max(pb.where(keep, pb.arange(x.shape[1]), 0), axis=1))


def mean(x: Tensor, keep: Tensor, power: float = 1) -> Tensor:
    """`keep` may have weights. Their sum is raised to `power` before it divides."""
    weights = keep.astype(x.dtype)[..., None]
    return pb.sum(x * weights, axis=1) / pb.maximum(pb.sum(weights, axis=1), 1e-9) ** power


class Head(nn.Module):
    """Layers for each position, or for a whole sequence if there is a `pool`."""

    def __init__(self, task: Task, pool: Pool | None, *layers: Any) -> None:
        self.layers, self._pool, self.is_pair = nn.Sequential(*layers), pool, task.name == SPANS

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Any:
        if self._pool is not None:
            x = self._pool(x, pb.ones(x.shape[:2], pb.bool) if keep is None else keep)
        y = self.layers(x)
        return (y[..., 0], y[..., 1]) if self.is_pair else y


def dense(
    c: Config, task: Task, w: Weights, inputs: int, outputs: int, bias: bool = True
) -> Linear:
    """A layer of a head. Those that a new head finds in the checkpoint are kept."""
    if task.is_new:
        w.skip()
        if w.find_shape("weight") != (outputs, inputs):
            draws = pb.random.normal((outputs, inputs)) * c.fraction("initializer_range", 0.02)
            weight, zeros = np.asarray(draws, np.float32), np.zeros(outputs, np.float32)
            return Linear(w.add("weight", weight), None, w.add("bias", zeros) if bias else None)
    return linear(w, inputs, outputs, bias)


def classifier(c: Config, task: Task, w: Weights, inputs: int, bias: bool = True) -> Linear:
    return dense(c, task, w, inputs, 2 if task.name == SPANS else task.labels, bias)


def tanh_head(c: Config, task: Task, w: Weights, width: int, pool: Pool, rate: float) -> Head:
    """As in RoBERTa, MPNet, BART and T5."""
    inner, final = dense(c, task, w / "dense", width, width), w / "out_proj"
    layers = nn.Dropout(rate), inner, nn.tanh, nn.Dropout(rate), classifier(c, task, final, width)
    return Head(task, pool, *layers)


def name_labels(c: Config, task: Task, final: Any) -> dict[int, str]:
    names = Config() if task.is_new else c.table("id2label")
    return {i: names.get(str(i), f"LABEL_{i}") for i in range(final.out_features)}
