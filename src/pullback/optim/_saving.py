"""A group's state as PyTorch lays it out: a dict of tensors for each parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

import pullback as pb
from pullback._ir.node import describe
from pullback._support.dtypes import KIND
from pullback._tensor.parts import link
from pullback._tensor.scope import read
from pullback._tensor.tensor import SAME, Tensor, wrap
from pullback.optim._groups import Group, halves, make_state, precise
from pullback.optim._masters import Master

MASTER_KEY = "master_weight"


def saved_state(group: Group) -> list[dict[str, Tensor]]:
    names = group._kind._initial_state(group)
    entries = [
        {"step": group._steps[at]} | {name: _as_part(group._state[name][at]) for name in names}
        for at in range(len(group._params))
    ]
    for at in halves(group):
        entries[at][MASTER_KEY] = wrap(read(precise(group, at).detach()), Master)
    return entries


def _as_part(state: Tensor) -> Tensor:
    return link(pb.copy(state), state, SAME)


def loaded_masters(
    name: str, group: Group, entries: Sequence[Mapping[str, Any]]
) -> dict[int, Tensor]:
    """The master weights in `entries`, checked. One that is missing starts again."""
    found = {}
    for at in halves(group):
        fresh, value = make_state(x := group._params[at], 0.0), entries[at].get(MASTER_KEY)
        found[at] = convert_saved(
            name, MASTER_KEY, fresh if value is None else value, fresh, x._get_device()
        )
    return found


def loaded_state(
    name: str, group: Group, settings: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]
) -> dict[str, list[Tensor]]:
    """The state in `entries` by name, checked. An empty entry is that of an untouched parameter."""
    initial = group._kind._initial_state({**group, **settings})
    found: dict[str, list[Tensor]] = {key: [] for key in ("step", *initial)}
    for x, entry in zip(group._params, entries, strict=True):
        entry = {key: value for key, value in entry.items() if value is not None}
        if entry and (missing := initial.keys() - entry.keys()):
            raise ValueError(f"{name}: the state lacks {sorted(missing)}; it has {sorted(entry)}")
        steps = entry.get("step", int(bool(entry)))  # PyTorch's SGD does not count
        found["step"].append(convert_saved(name, "step", steps, pb.zeros((), dtype=pb.float64)))
        for key, fill in initial.items():
            fresh, device = make_state(x, fill), x._get_device()
            found[key].append(
                convert_saved(name, key, entry[key], fresh, device) if entry else fresh
            )
    return found


def convert_saved(
    name: str, key: str, value: Any, like: Tensor, device: str | None = None
) -> Tensor:
    """`value` in the type of `like`, whose shape it must have. A count has no device."""
    x = pb.asarray(value)
    if x.shape != like.shape or (KIND[x.dtype] == "c") != (KIND[like.dtype] == "c"):
        raise ValueError(
            f"{name}: {key} is {describe(x.shape, x.dtype)} in the state, but "
            f"{describe(like.shape, like.dtype)} here"
        )
    return pb.asarray(value, dtype=like.dtype).detach()._on(name, device)
