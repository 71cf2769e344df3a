"""Learning rates as functions of the count of steps taken, which may be traced."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.optim._groups import Schedule


class _Schedule:
    """A formula with its arguments. Unlike a closure, it pickles and prints."""

    def __init__(self, name: str, formula: Callable[..., Any], **arguments: Any) -> None:
        self._name, self._formula, self._arguments = name, formula, arguments
        for key, value in arguments.items():
            for part in value if isinstance(value, tuple) else [value]:
                if callable(part) and key in ("schedule", "schedules"):
                    continue
                if not isinstance(part, Real):
                    raise TypeError(f"{name}: {key} takes numbers, not {part!r}")
                if not 0 <= float(part) < math.inf:
                    raise ValueError(f"{name}: {key} must be finite and 0 or more, not {part}")

    def __call__(self, step: Any) -> Tensor:
        return _wide(self._formula(pb.asarray(step), **self._arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        """A call of the public function that made it, whose arguments it holds in order."""
        return globals()[self._name], tuple(self._arguments.values())

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{k}={x!r}' for k, x in self._arguments.items())})"


def _wide(x: Any) -> Tensor:
    return pb.asarray(x, dtype=pb.float64)


def _progress(step: Tensor, steps: int) -> Tensor:
    return pb.clip(_wide(step) / steps, 0, 1) if steps else pb.ones_like(_wide(step))


def _at(rate: float | Schedule, step: Tensor) -> Tensor:
    return _wide(rate(step) if callable(rate) else rate)


def linear_lr(lr: float, steps: int, end: float = 0.0) -> Schedule:
    """A straight line from `lr` to `end` in `steps` steps, and then `end`.

    >>> optim.linear_lr(1.0, 4, end=0.5)(pb.arange(6)).tolist()
    [1.0, 0.875, 0.75, 0.625, 0.5, 0.5]
    """
    return _Schedule("linear_lr", _linear, lr=lr, steps=steps, end=end)


def _linear(step: Tensor, lr: float, steps: int, end: float) -> Tensor:
    done = _progress(step, steps)
    return lr * (1 - done) + end * done


def cosine_lr(lr: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a period of a cosine from `lr` to `end` in `steps` steps, and then `end`.

    >>> optim.cosine_lr(1.0, 2)(pb.arange(4)).tolist()
    [1.0, 0.5, 0.0, 0.0]
    """
    return _Schedule("cosine_lr", _cosine, lr=lr, steps=steps, end=end)


def _cosine(step: Tensor, lr: float, steps: int, end: float) -> Tensor:
    return end + (lr - end) * (1 + pb.cos(math.pi * _progress(step, steps))) / 2


def exponential_lr(lr: float, gamma: float) -> Schedule:
    """`lr`, multiplied by `gamma` after each step.

    >>> optim.exponential_lr(8.0, 0.5)(pb.arange(4)).tolist()
    [8.0, 4.0, 2.0, 1.0]
    """
    return _Schedule("exponential_lr", _staircase, lr=lr, gamma=gamma)


def step_lr(lr: float, step_size: int | Sequence[int], gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` every `step_size` steps, or at each step in a list.

    >>> optim.step_lr(8.0, [1, 4], gamma=0.5)(pb.arange(6)).tolist()
    [8.0, 4.0, 4.0, 4.0, 2.0, 2.0]
    """
    when = tuple(step_size) if isinstance(step_size, Sequence) else step_size
    schedule = _Schedule("step_lr", _staircase, lr=lr, step_size=when, gamma=gamma)
    if when == 0:
        raise ValueError("step_lr: step_size must be above 0")
    return schedule


def _staircase(step: Tensor, lr: float, gamma: float, step_size: Any = 1) -> Any:
    if isinstance(step_size, tuple):
        return lr * gamma ** sum((_wide(step >= at) for at in step_size), 0 * _wide(step))
    return lr * gamma ** (_wide(step) // step_size)


def warmup_lr(schedule: float | Schedule, steps: int) -> Schedule:
    """A straight line from 0 to the start of `schedule` in `steps` steps, and then `schedule`.

    >>> optim.warmup_lr(optim.linear_lr(1.0, 4), 2)(pb.arange(7)).tolist()
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """
    return _Schedule("warmup_lr", _warmup, schedule=schedule, steps=steps)


def _warmup(step: Tensor, schedule: float | Schedule, steps: int) -> Tensor:
    return _progress(step, steps) * _at(schedule, pb.maximum(step - steps, 0))


def sequential_lr(schedules: Sequence[float | Schedule], milestones: Sequence[int]) -> Schedule:
    """One rate or schedule after another. Each takes over at a milestone, and counts from 0.

    Raises:
        ValueError: Unless the milestones are in order, and one fewer than the schedules.

    >>> optim.sequential_lr([1.0, optim.exponential_lr(8.0, 0.5)], [2])(pb.arange(5)).tolist()
    [1.0, 1.0, 8.0, 4.0, 2.0]
    """
    parts, starts = tuple(schedules), tuple(milestones)
    schedule = _Schedule("sequential_lr", _sequence, schedules=parts, milestones=starts)
    if len(parts) != len(starts) + 1 or any(a > b for a, b in pairwise(starts)):
        raise ValueError(
            f"sequential_lr: {len(parts)} schedules need {len(parts) - 1} milestones in rising "
            f"order, not {list(starts)}"
        )
    return schedule


def _sequence(
    step: Tensor, schedules: Sequence[float | Schedule], milestones: Sequence[int]
) -> Tensor:
    rate = _at(schedules[0], step)
    for schedule, start in zip(schedules[1:], milestones, strict=True):
        rate = pb.where(step >= start, _at(schedule, pb.maximum(step - start, 0)), rate)
    return rate
