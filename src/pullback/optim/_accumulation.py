"""Gradient accumulation."""

from collections.abc import Callable, Mapping
from typing import Any

import pullback as pb
from pullback._tensor.scope import tracing
from pullback._tensor.stateful import Stateful, attributes
from pullback._tensor.tensor import Tensor
from pullback.optim._groups import make_state
from pullback.optim._optimizer import Optimizer
from pullback.optim._saving import convert_saved
from pullback.optim._updates import Writes, commit


class Accumulate(Optimizer):
    """Gradient accumulation: `optimizer` steps once in `every` calls, with their mean gradient.

    A gradient of None counts as zero. The settings, `param_groups` and `step_count` are those of
    `optimizer`.

    Args:
        optimizer: Any but `LBFGS`.
        transform: A function that is applied to the list of mean gradients. It is the place to
            clip.

    >>> x = pb.zeros(())
    >>> step = pb.jit(optim.Accumulate(optim.SGD(x, lr=1), every=2).step)
    >>> [(step(pb.asarray(g)), x.item())[1] for g in (1.0, 3.0, 5.0, 7.0)]
    [0.0, -2.0, -2.0, -8.0]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        every: int,
        *,
        transform: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or type(optimizer).step is not Optimizer.step:
            raise TypeError(f"Accumulate: cannot gather gradients for a {type(optimizer).__name__}")
        if not hasattr(every, "__index__") or every < 1:
            raise ValueError(f"Accumulate: every must be an integer above 0, not {every!r}")
        self.every, self.transform = int(every), transform
        self._count = pb.zeros((), dtype=pb.int64)
        self._sums = [make_state(x, 0.0) for x in optimizer.params]
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "optimizer" not in attributes(self):
            raise AttributeError(f"'Accumulate' object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "optimizer" in attributes(self) and name not in attributes(self):
            return setattr(self.optimizer, name, value)
        Stateful.__setattr__(self, name, value)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Train more parameters, as `optimizer.add_param_group` does."""
        self.optimizer.add_param_group(param_group)
        self._sums = self._sums + [make_state(x, 0.0) for x in self.params[len(self._sums) :]]

    def step(self, grads: Any = None, *, of: Any = None) -> None:
        """Add `grads`, or else each `.grad`, to the sums, and step if it is time."""
        if len(self._sums) != len(self.params):
            raise RuntimeError("Accumulate: add groups here, not to the optimiser inside")
        with pb.no_grad():
            found = self.optimizer._gradients(grads, of)
            added = [(self._sums[slot], self._sums[slot] + found.pop(slot)) for slot in list(found)]
            commit([*added, (self._count, self._count + 1)])
            if tracing.scope:
                pb.cond(self._count >= self.every, self._apply, lambda: None)
            elif self._count >= self.every:
                self._apply()

    def _apply(self) -> None:
        self.optimizer.step(self._means(), of=self.params)
        commit([(x, pb.zeros_like(x)) for x in (*self._sums, self._count)])

    def _means(self) -> Any:
        pairs = zip(self.params, self._sums, strict=True)
        means = [None if x._frozen else total / self._count for x, total in pairs]
        return means if self.transform is None else self.transform(means)

    def state_dict(self) -> dict[str, Any]:
        """That of `optimizer`, and under `"accumulated"` the sums so far and their count."""
        partial = {"count": pb.copy(self._count), "sums": list(map(pb.copy, self._sums))}
        return self.optimizer.state_dict() | {"accumulated": partial}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state from `state_dict`. That of a plain optimiser has nothing accumulated."""
        name = "Accumulate.load_state_dict"
        own: list[Tensor] = [self._count, *self._sums]
        saved = state_dict.get("accumulated")
        values = [saved["count"], *saved["sums"]] if saved else list(map(pb.zeros_like, own))
        if len(values) != len(own):
            raise ValueError(f"{name}: there are {len(values) - 1} sums, not {len(self._sums)}")
        pairs = zip(own, values, strict=True)
        writes: Writes = [(x, convert_saved(name, "accumulated", value, x)) for x, value in pairs]
        self.optimizer.load_state_dict(state_dict)
        commit(writes)
