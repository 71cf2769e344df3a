"""Loading a module's tensors from a state dict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pullback as pb
from pullback._support.dtypes import KIND, RANK
from pullback._tensor.conversion import node_of
from pullback._tensor.patterned import LentIndex
from pullback._tensor.scope import assign, detach_node
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._kept import find_kept

MAX_LISTED = 8


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load(
    owner: str, state: dict[str, Tensor], given: Any, strict: bool, modules: Mapping[str, Stateful]
) -> IncompatibleKeys:
    """Assign the `given` values to the tensors of `state`: all of them, or none.

    `modules` are those that hold the tensors, by their dotted names.
    """
    if not isinstance(given, Mapping):
        raise TypeError(f"load_state_dict: expected a dict of tensors, not {type(given).__name__}")
    kept, first = find_kept(modules, state, given), next(iter(state.values()), None)
    new = {key: _tensor(key, given[key], state.get(key, first)) for x in kept for key in x.given}
    replaced = {key for x in kept for key in (*x.own, *x.given)}
    state = {key: x for key, x in state.items() if key not in replaced}
    keys = _assign(owner, state, {key: x for key, x in given.items() if key not in new}, strict)
    for attribute in kept:
        if strict or attribute.given:
            attribute.replace(lambda key: wrap(detach_node(node_of(new[key]))))
    return keys


def _assign(
    owner: str, state: dict[str, Tensor], given: dict[str, Any], strict: bool
) -> IncompatibleKeys:
    if absent := [name for name, x in state.items() if x._optional and name not in given]:
        given = {**given, **{name: pb.zeros_like(state[name]) for name in absent}}
    values = {name: _tensor(name, given[name], x) for name, x in state.items() if name in given}
    sources: dict[int, str] = {}  # one name of a tied tensor is enough
    problems = []
    for name, value in values.items():
        x, first = state[name], sources.setdefault(id(state[name]), name)
        if value.shape != x.shape:
            problems.append(f"{name} has shape {value.shape}, but the module's has {x.shape}")
        elif KIND[value.dtype] == "c" and RANK[KIND[x.dtype]] < RANK["c"]:
            problems.append(f"{name} is {value.dtype}, but the module's is {x.dtype}")
        elif isinstance(x, LentIndex) and not _equal(value, x):
            problems.append(f"{name} differs from the pattern of the module's sparse array")
        elif given[first] is not given[name] and not _equal(value, values[first]):
            problems.append(f"{first} and {name} differ, but are one tensor in the module")
    keys = IncompatibleKeys(
        [name for name, x in state.items() if id(x) not in sources],
        [name for name in given if name not in state],
    )
    problems = _few(problems)
    for kind, names in zip(("missing", "unexpected"), keys, strict=True):
        if strict and names:
            problems.append(f"{kind} keys: {', '.join(_few(list(map(str, names))))}")
    if problems:
        raise ValueError("\n  ".join([f"load_state_dict: this does not fit {owner}:", *problems]))
    for name in sources.values():
        assign(state[name], detach_node(node_of(values[name], state[name].dtype)))
    return keys


def _tensor(name: str, value: Any, like: Tensor | None) -> Tensor:
    if type(value).__module__.partition(".")[0] == "torch":
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # which PyTorch does not hand to NumPy
            value = value.float()
    try:
        return pb.asarray(value, device=None if like is None else like.device)
    except (TypeError, ValueError) as error:
        raise TypeError(f"load_state_dict: {name} is no array: {error}") from None


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(pb.all((a == b) | (pb.isnan(a) & pb.isnan(b))))


def _few(items: list[str]) -> list[str]:
    more = len(items) - MAX_LISTED
    return [*items[:MAX_LISTED], f"and {more} more"] if more > 1 else items
