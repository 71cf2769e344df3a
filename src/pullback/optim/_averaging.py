"""A moving average of a model's weights."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import pullback as pb
from pullback._array.arguments import require
from pullback._support.dtypes import INEXACT
from pullback._tensor.parameter import Parameter
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._kept import find_kept
from pullback.nn._module import Module, check_module, saved_modules, saved_state
from pullback.optim._masters import Master, is_half
from pullback.optim._updates import commit, wide


class AveragedModel(Module):
    """A running average of a model's weights (EMA or SWA), in a frozen copy of it, `module`.

    The first update copies the weights. Half-precision weights are averaged in float32, in
    `masters`.

    Args:
        decay: The share of the average that each update keeps: a number, or a function of
            `n_averaged`, the tensor that counts the updates. By default all updates weigh the same.
        use_buffers: Average the floating-point buffers too. Otherwise all buffers are copied.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> average = optim.AveragedModel(model, decay=0.75)
    >>> for value in (4.0, 8.0):
    ...     model.weight[...] = value
    ...     average.update_parameters(model)
    >>> average(pb.ones(1)).item()
    5.0
    """

    _has_wide_buffers = True
    _shown_settings = ("decay", "use_buffers")

    def __init__(
        self,
        model: Module,
        *,
        decay: float | Callable[[Tensor], Any] | None = None,
        use_buffers: bool = False,
    ) -> None:
        check_module("AveragedModel", model)
        if not (decay is None or callable(decay) or 0 <= decay <= 1):
            raise ValueError(f"AveragedModel: decay must be from 0 to 1, not {decay}")
        self.decay, self.use_buffers = decay, use_buffers
        self.n_averaged = pb.zeros((), dtype=pb.int64)
        self.module = copy.deepcopy(model).requires_grad_(False)
        self.module.zero_grad()
        self.masters: dict[str, Tensor] = {}
        self._add_masters()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the averaged model."""
        return self.module(*args, **kwargs)

    def to(self, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Any:
        """As `Module.to`. Weights that become half-precision go on averaging in float32."""
        super().to(device, dtype)
        self._add_masters()
        return self

    def update_parameters(self, model: Module) -> None:
        """Add the present weights of `model` to the average. It works inside `jit`.

        Raises:
            ValueError: If `model` has other keys or shapes. Nothing is then changed.
        """
        check_module("update_parameters", model)
        own, given = saved_state(self.module), saved_state(model)
        kept = find_kept(saved_modules(self.module), own, given)
        for key in {key for x in kept for key in (*x.own, *x.given)}:
            own.pop(key, None)
        _check_alike(own, given, {key for x in kept for key in x.given})
        self._add_masters()
        with pb.no_grad():
            commit([*self._writes(own, given), (self.n_averaged, self.n_averaged + 1)])
            for attribute in kept:
                attribute.replace(lambda key: pb.copy(given[key]))

    def _is_averaged(self, x: Tensor) -> bool:
        return x.dtype in INEXACT and (self.use_buffers or isinstance(x, Parameter))

    def _add_masters(self) -> None:
        for key, x in _distinct(saved_state(self.module)):
            if is_half(x) and self._is_averaged(x) and key not in self.masters:
                self.masters = self.masters | {key: wrap(read(wide(x.detach())), Master)}

    def _writes(
        self, own: dict[str, Tensor], given: dict[str, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        share = self._share()
        for key, x in _distinct(own):
            if not self._is_averaged(x):
                yield x, pb.astype(given[key], x.dtype)
                continue
            old, master = wide(x), self.masters.get(key) if is_half(x) else None
            if master is not None:  # it counts only where nothing else has written to the weight
                old = pb.where(pb.astype(master, x.dtype) == x, master, old)
            new = pb.astype(given[key], old.dtype)
            mixed = old + pb.astype(share, old.dtype) * (new - old)
            mixed = pb.where((self.n_averaged == 0) | (old == new), new, mixed)  # even if infinite
            if master is not None:
                yield master, mixed
            yield x, pb.astype(mixed, x.dtype)

    def _share(self) -> Tensor:
        """The weight of the new values. In float32, 1 - decay would lose most of its digits."""
        if self.decay is None:
            return 1 / pb.astype(self.n_averaged + 1, pb.float64)
        if not callable(self.decay):
            return 1 - pb.asarray(self.decay, dtype=pb.float64)
        decay = pb.asarray(self.decay(self.n_averaged), dtype=pb.float64)
        problem = "AveragedModel: decay gave a value that is not from 0 to 1"
        return 1 - require((decay >= 0) & (decay <= 1), decay, problem)


def _distinct(state: dict[str, Tensor]) -> list[tuple[str, Tensor]]:
    """A tied tensor under its first key alone."""
    return list({id(x): (key, x) for key, x in reversed(state.items())}.values())[::-1]


def _check_alike(own: dict[str, Tensor], given: dict[str, Tensor], kept: set[str]) -> None:
    for key in own | given:
        ours, theirs = (side[key].shape if key in side else "absent" for side in (own, given))
        if key not in kept and ours != theirs:
            raise ValueError(
                f"update_parameters: {key} is {theirs} in this model, but {ours} in the average"
            )
