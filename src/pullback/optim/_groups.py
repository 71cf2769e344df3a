"""A group of parameters, with the settings and the state that an optimiser keeps for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, Protocol, TypeAlias

import pullback as pb
from pullback._primitives.views import zeros
from pullback._support.dtypes import KIND, accumulator_type, float32
from pullback._support.pickling import decode_class, encode_class, pickles_as
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import assign, tracing
from pullback._tensor.stateful import Stateful, attributes, note_use
from pullback._tensor.tensor import Tensor, peek, wrap
from pullback._tensor.trees import is_numeric
from pullback.optim._coverage import hold
from pullback.optim._masters import Master, is_half

Schedule: TypeAlias = Callable[[Tensor], Any]
Rate: TypeAlias = float | Tensor | Schedule
Settings: TypeAlias = Mapping[str, Any]


class OptimizerKind(Protocol):
    """What a group needs of its optimiser's class."""

    @classmethod
    def _check(cls, settings: Settings) -> None: ...
    @classmethod
    def _check_not_negative(cls, settings: Settings, *names: str) -> None: ...
    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]: ...


@pickles_as("pullback.optim.Group")
class Group(Stateful, Mapping[str, Any]):
    """Reads and writes like PyTorch's dict.

    The rate is a tensor, which jitted functions read afresh. The other settings are attributes,
    so a change to one takes effect through a new trace.
    """

    def __init__(self, kind: type[OptimizerKind], params: list[Tensor], settings: Settings) -> None:
        self._kind, self._params = kind, params
        self._lr = pb.zeros((), dtype=pb.float64)
        self._schedule: Schedule | None = None
        self._steps = pb.zeros(len(params), dtype=pb.float64)  # how often each has been updated
        self._state: dict[str, list[Tensor]] = {}
        self._masters: dict[int, Tensor] = {}  # by the place of each half-precision parameter
        self.update(settings)
        allocate_masters(self)
        hold(params)

    def __getstate__(self) -> dict[str, Any]:
        return attributes(self) | {"_kind": encode_class(self._kind)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes(self).update(state, _kind=decode_class(state["_kind"]))
        attributes(self).setdefault("_masters", {})  # older pickles have none
        allocate_masters(self)
        hold(self._params)

    def _settings(self) -> dict[str, Any]:
        note_use(self)
        return {name[1:]: x for name, x in attributes(self).items() if name.startswith(".")}

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._settings()])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr({**self, "params": f"{len(self._params)} tensors"})

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return tuple(self._params)
        if name == "lr":
            return self._schedule or (self._lr.detach() if tracing.scope else self._lr.item())
        note_use(self)
        return attributes(self)[f".{name}"]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, settings: Any = (), /, **more: Any) -> None:
        """Change several settings, or none if one is refused."""
        settings = dict(settings, **more)
        others = self._checked(settings)
        if "lr" in settings:
            self._set_rate(settings["lr"])
        for name, value in others.items():
            setattr(self, f".{name}", value)
        if others:
            self._allocate()

    def _checked(self, settings: Settings) -> dict[str, Any]:
        """Those other than the rate, as plain Python values."""
        kind = self._kind
        if "params" in settings:
            raise ValueError(f"{kind.__name__}: a group's params are fixed; use add_param_group")
        if isinstance(lr := settings.get("lr"), Real):
            kind._check_not_negative(settings, "lr")
        elif "lr" in settings and not callable(lr):
            self._as_rate(lr)
        if others := {name: _plain(x) for name, x in settings.items() if name != "lr"}:
            kind._check(self._settings() | others)
        return others

    def _set_rate(self, lr: Rate) -> None:
        if not callable(lr):
            assign(self._lr, node_of(self._as_rate(lr)))
        if (schedule := lr if callable(lr) else None) is not self._schedule:
            self._schedule = schedule

    def _as_rate(self, lr: Any) -> Tensor:
        if not is_numeric(lr) or (rate := pb.asarray(lr)).shape or KIND[rate.dtype] == "c":
            raise TypeError(f"{self._kind.__name__}: lr must be one real number, not {lr!r}")
        return _anywhere(pb.asarray(lr, dtype=pb.float64))

    def _rate(self, step_count: Tensor) -> Tensor:
        if self._schedule is None:
            return self._lr.detach()
        return self._as_rate(self._schedule(_anywhere(step_count)))

    def _allocate(self) -> None:
        """Add the state that the settings now call for. It takes no memory until it is used."""
        wanted = self._kind._initial_state(self).items()
        if new := {name: fill for name, fill in wanted if name not in self._state}:
            self._state = self._state | {
                name: [make_state(x, fill) for x in self._params] for name, fill in new.items()
            }


def _anywhere(x: Tensor) -> Tensor:
    """A schedule's own tensors may be on another device than the parameters."""
    return x.detach() if tracing.scope else x.detach()._on("lr", None)


def make_state(x: Tensor, value: float) -> Tensor:
    """State for the parameter `x`, with `value` in every real and imaginary part."""
    fill = complex(value, value) if KIND[x.dtype] == "c" else value
    return pb.full(x.shape, fill, dtype=accumulator_type(x.dtype))


def _plain(value: Any) -> Any:
    """A NumPy scalar would change the type of an update, and a list could change unnoticed."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if getattr(value, "shape", None) == () else value


def halves(group: Group) -> list[int]:
    """The places of the parameters that need a master weight."""
    return [at for at, x in enumerate(group._params) if is_half(x)]


def allocate_masters(group: Group) -> None:
    """They take no memory until they are used."""
    for at in halves(group):
        master_of(group, at)


def master_of(group: Group, at: int) -> Tensor:
    """That of one parameter, which `module.to` may have cast since the group was made."""
    if (master := group._masters.get(at)) is None:
        master = group._masters[at] = wrap(zeros(peek(group._params[at]).shape, float32), Master)
        master._scope = group._lr._scope  # it is as old as its group, even if made in a trace
    return master


def precise(group: Group, at: int) -> Tensor:
    """The value of a parameter in the type that it is updated in."""
    if not is_half(x := group._params[at]):
        return x
    # Where the two disagree, something other than the optimiser has written to the parameter.
    master = master_of(group, at)
    return pb.where(pb.astype(master, x.dtype) == x, master, pb.astype(x, float32))
