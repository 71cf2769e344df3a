"""L-BFGS. It branches on values at every turn, so it runs in Python, on one float64 vector."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import pullback as pb
from pullback._support.dtypes import KIND, Array, accumulator_type
from pullback._support.pickling import pickles_as
from pullback._tensor.scope import tracing
from pullback._tensor.tensor import Tensor
from pullback.optim._groups import Rate, Settings, master_of, precise
from pullback.optim._line_search import Point, strong_wolfe
from pullback.optim._masters import is_half
from pullback.optim._optimizer import Optimizer
from pullback.optim._saving import convert_saved
from pullback.optim._updates import commit


@pickles_as("pullback.optim.History")
class _History:
    """The latest moves, each with the change of the gradient that it brought."""

    def __init__(self, slots: list[int]) -> None:
        self.slots = slots  # the parameters that the vectors stand for
        self.pairs: list[tuple[Array, Array]] = []
        self.last: tuple[Array, Array] | None = None  # a move, and the gradient before it

    def direction(self, gradient: Array, most: int) -> Array:
        """Learn from the last move, and give Newton's direction by the two-loop recursion."""
        if self.last is not None:
            move, change = self.last[0], gradient - self.last[1]
            if move @ change > 1e-10:  # anything less would make the curvature unreliable
                self.pairs = [*self.pairs, (move, change)][-most:]
        result, weights = -gradient, []
        curvatures = [move @ change for move, change in self.pairs]
        for (move, change), curvature in zip(self.pairs[::-1], curvatures[::-1], strict=True):
            weights.append(move @ result / curvature)
            result -= weights[-1] * change
        if self.pairs:
            result *= curvatures[-1] / (self.pairs[-1][1] @ self.pairs[-1][1])
        for (move, change), curvature in zip(self.pairs, curvatures, strict=True):
            result += (weights.pop() - change @ result / curvature) * move
        return result


class _Objective:
    """The loss as a function of one vector of the parameters that are not frozen."""

    def __init__(self, optimizer: Optimizer, closure: Callable[[], Any], of: Any) -> None:
        self.optimizer, self.closure, self.of = optimizer, closure, of
        self.params = _trained(optimizer)
        (self.group,) = optimizer.param_groups
        self.position = _vector(self.params, {at: precise(self.group, at) for at in self.params})
        self.losses: list[Any] = []

    def __call__(self) -> tuple[float, Array]:
        result = self.closure()
        loss, grads = result if isinstance(result, tuple) else (result, None)
        if loss is None or pb.size(loss) != 1:
            raise TypeError("LBFGS.step: the closure must return the loss, or (loss, gradients)")
        self.losses.append(loss)
        with pb.no_grad():
            found = self.optimizer._gradients(grads, self.of)
            return np.asarray(loss).item(), _vector(self.params, found)

    def place(self, vector: Array) -> None:
        writes, start = [], 0
        for at, x in self.params.items():
            part = vector[start : (start := start + _length(x))].view(_widest(x))
            new = pb.asarray(part.reshape(x.shape), dtype=accumulator_type(x.dtype))
            if is_half(x):
                writes.append((master_of(self.group, at), new))
            writes.append((x, pb.astype(new, x.dtype)))
        commit(writes)

    def probe(self, direction: Array, t: float) -> Point:
        self.place(self.position + t * direction)
        loss, gradient = self()
        return Point(t, loss, float(gradient @ direction), gradient)

    def advance(self, move: Array) -> None:
        self.place(self.position + move)
        self.position = self.position + move


def _trained(optimizer: Optimizer) -> dict[int, Tensor]:
    return {slot: x for slot, x in enumerate(optimizer.params) if not x._frozen}


def _widest(x: Tensor) -> Any:
    return np.complex128 if KIND[x.dtype] == "c" else np.float64


def _length(x: Tensor) -> int:
    return int(x.size) * (2 if KIND[x.dtype] == "c" else 1)


def _vector(params: dict[int, Tensor], values: dict[int, Tensor]) -> Array:
    """The real numbers in `values`, with zeros for the parameters that have none."""
    pb.realize(list(values.values()))
    parts = (
        np.array(values[slot].detach(), _widest(x)).reshape(-1).view(np.float64)
        if slot in values
        else np.zeros(_length(x))
        for slot, x in params.items()
    )
    return np.concatenate([np.zeros(0), *parts])


class LBFGS(Optimizer):
    """Limited-memory BFGS, for smooth losses with no noise. It takes one group of parameters.

    `step` cannot be jitted, but its closure can.

    Args:
        lr: The step length, or with a line search, the first that is tried.
        max_iter: The most iterations in one `step`.
        max_eval: About the most evaluations in one `step`. By default, `1.25 * max_iter`.
        tolerance_grad: Stop once no element of the gradient is larger.
        tolerance_change: Stop once the loss or the parameters change by less.
        history_size: How many past moves estimate the curvature.
        line_search_fn: None for fixed steps, or "strong_wolfe", which is far more reliable.

    >>> x = pb.asarray([5.0, -3.0])
    >>> evaluate = pb.jit(pb.value_and_grad(lambda x: pb.sum((x - 1) ** 2)))
    >>> optim.LBFGS(x, line_search_fn="strong_wolfe").step(lambda: evaluate(x)).item()
    32.0
    >>> pb.testing.assert_close(x, [1.0, 1.0])
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            max_iter=max_iter,
            max_eval=max_iter * 5 // 4 if max_eval is None else max_eval,
            tolerance_grad=tolerance_grad,
            tolerance_change=tolerance_change,
            history_size=history_size,
            line_search_fn=line_search_fn,
        )
        self._history = _History([])

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """There can be only one group."""
        if self.param_groups:
            raise ValueError("LBFGS: takes only one group of parameters")
        super().add_param_group(param_group)

    @classmethod
    def _check(cls, settings: Settings) -> None:
        cls._check_not_negative(settings, "tolerance_grad", "tolerance_change")
        for name in ("max_iter", "max_eval", "history_size"):
            if type(value := settings[name]) is not int or value < 1:
                raise ValueError(f"LBFGS: {name} must be an integer above 0, not {value!r}")
        if (search := settings["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: line_search_fn is None or 'strong_wolfe', not {search!r}")

    def step(self, closure: Any = None, *, of: Any = None) -> Any:
        """Minimise what `closure` computes from the parameters, and return its first loss.

        `closure()` returns `(loss, gradients)`, or calls `backward` and returns the loss. If it
        raises, the parameters are left at the last point that was accepted.
        """
        if not callable(closure):
            raise TypeError("LBFGS.step: needs a function that computes the loss and its gradient")
        if scope := tracing.scope:
            raise RuntimeError(f"LBFGS.step: does not work inside {scope.name}; jit the closure")
        objective = _Objective(self, closure, of)
        try:
            self._minimize(objective, self._current_history(), *self.get_last_lr())
        except BaseException:
            objective.place(objective.position)
            raise
        commit([(self.step_count, self.step_count + 1)])
        return objective.losses[0]

    def _current_history(self) -> _History:
        """Freezing or thawing a parameter makes it another problem."""
        if self._history.slots != (slots := list(_trained(self))):
            self._history = _History(slots)
        return self._history

    def _minimize(self, objective: _Objective, history: _History, lr: float) -> None:
        (group,) = self.param_groups
        tolerance = group["tolerance_change"]
        loss, gradient = objective()
        for left in reversed(range(group["max_iter"])):
            if _largest(gradient) <= group["tolerance_grad"]:
                return
            t = lr if history.last else lr / max(1.0, float(np.abs(gradient).sum()))
            direction = history.direction(gradient, group["history_size"])
            history.last = np.zeros_like(direction), gradient  # until a move is made
            start = Point(0.0, loss, float(gradient @ direction), gradient)
            if start.slope > -tolerance:
                return
            if group["line_search_fn"]:
                tries = group["max_eval"] - len(objective.losses)
                probe = partial(objective.probe, direction)
                t, loss, _, gradient = strong_wolfe(
                    probe, start, t, tries, 1e-9 / _largest(direction)
                )
            objective.advance(move := t * direction)
            history.last = move, start.gradient
            if left and not group["line_search_fn"]:
                loss, gradient = objective()
            settled = _largest(move) <= tolerance or abs(loss - start.loss) < tolerance
            if settled or len(objective.losses) >= group["max_eval"]:
                return

    def state_dict(self) -> dict[str, Any]:
        """The settings, and under `"history"` pairs of vectors, padded to a fixed shape."""
        history = self._current_history()
        pairs = [history.last, *history.pairs[-self.history_size :]] if history.last else []
        vectors = np.zeros(self._history_shape(self.history_size))
        for at, pair in enumerate(pairs):
            vectors[at] = pair
        saved = {"count": len(pairs), "vectors": pb.asarray(vectors, copy=False)}
        return super().state_dict() | {"history": saved}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state from `state_dict`. PyTorch's history has another form, and is refused."""
        name = "LBFGS.load_state_dict"
        if (saved := state_dict.get("history")) is None:
            raise ValueError(f"{name}: the state lacks ['history']")
        like = pb.zeros(self._history_shape(len(saved["vectors"]) - 1), dtype=pb.float64)
        vectors = np.asarray(convert_saved(name, "history", saved["vectors"], like))
        pairs = [(a.copy(), b.copy()) for a, b in vectors[: int(saved["count"])]]
        super().load_state_dict(state_dict)
        history = self._current_history()
        history.last, history.pairs = pairs[0] if pairs else None, pairs[1:]

    def _history_shape(self, size: int) -> tuple[int, int, int]:
        return size + 1, 2, sum(map(_length, _trained(self).values()))


def _largest(vector: Array) -> float:
    return float(np.abs(vector).max(initial=0))
