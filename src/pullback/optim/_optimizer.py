"""What all optimisers share: groups, matching gradients to parameters, and saving."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeAlias

import pullback as pb
from pullback._ir.node import describe
from pullback._support.dtypes import KIND, accumulator_type
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import find_tape, identity, tracing
from pullback._tensor.stateful import Stateful, attributes
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._module import Module, Parameters
from pullback.optim._coverage import STALE, check_homes, check_owner, check_tape, note_homes
from pullback.optim._groups import Group, Settings, master_of, precise
from pullback.optim._layout import Layout, as_tree, parameters
from pullback.optim._masters import is_half
from pullback.optim._replay import StepCache
from pullback.optim._saving import convert_saved, loaded_masters, loaded_state, saved_state
from pullback.optim._updates import Writes, as_complex, as_real, commit

State: TypeAlias = dict[str, Tensor]
# Takes a parameter's place in its group, its value, its gradient and its state. Gives the next
# value, and leaves the next state in the dict.
Rule: TypeAlias = Callable[[int, Tensor, Tensor, State], Tensor]


class Optimizer(Stateful):
    """The base of the optimisers. Its state is tensors, so `step` works inside `jit`.

    Settings can be changed later, for one of the `param_groups` or as attributes for all of them.
    Setting `lr` to another number needs no new trace.

    Args:
        params: A module, any tree of tensors, an iterator such as `model.parameters()`, or a list
            of groups: dicts of `"params"` and the settings that differ for them.
        **defaults: The settings. `lr` is a number, or a schedule: a function of the number of steps
            taken so far, which it gets as a tensor. Most take `maximize=True`, to ascend.

    Attributes:
        params: The tensors of all groups.
        param_groups: The groups, which read and write like dicts.
        step_count: The number of steps taken, as a tensor.

    Raises:
        ValueError: If there are no parameters, one is in two groups, or a setting is out of range.

    >>> x = pb.asarray([1.0, 2.0])
    >>> optimizer = optim.SGD(x, lr=0.25)
    >>> optimizer.step(pb.grad(lambda x: pb.sum(x * x))(x))
    >>> x.tolist()
    [0.5, 1.0]
    """

    __slots__ = ("_homes", "_replay")  # caches, which are no part of its tree or of a copy
    _splits_complex = True  # whether the rule sees real and imaginary parts as separate elements
    _fixed_settings: tuple[str, ...] = ()  # those that make it this kind, whatever a state says

    def __init__(self, params: Any, **defaults: Any) -> None:
        self._defaults = defaults
        self.params: list[Tensor] = []
        self.param_groups: tuple[Group, ...] = ()
        self.step_count = pb.zeros((), dtype=pb.int64)
        module = params._module if isinstance(params, Parameters) else None
        params = as_tree(params)
        for group in params if _are_groups(params) else [{"params": params}]:
            self.add_param_group(group)
        if not self.params:
            raise ValueError(
                f"{type(self).__name__}: there are no parameters in this {type(params).__name__}"
            )
        # `model.parameters()` takes gradients in the shape of the model, as well as in a list.
        self._module_layout = None if module is None else Layout(module, self.params)
        if module is not None:
            note_homes(self.params, module)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Train more parameters: `param_group["params"]`, with the other entries as settings."""
        name, settings = type(self).__name__, {**self._defaults, **param_group}
        if "params" not in settings:
            raise ValueError(f'{name}: a group needs "params", but has only {list(param_group)}')
        tree = as_tree(given := settings.pop("params"))
        params = parameters(name, tree)
        if set(map(identity, params)) & set(map(identity, self.params)):
            raise ValueError(f"{name}: a parameter is in more than one group")
        self.param_groups = (*self.param_groups, Group(type(self), params, settings))
        self.params = [*self.params, *params]
        note_homes(params, given._module if isinstance(given, Parameters) else tree)
        self._layout = Layout(tree, params) if len(self.param_groups) == 1 else None

    def __getattr__(self, name: str) -> Any:
        if name not in attributes(self).get("_defaults", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        first, *rest = (group[name] for group in self.param_groups)
        if any(isinstance(other, Tensor) or other != first for other in rest):
            raise ValueError(
                f"{type(self).__name__}: each group has its own {name}; "
                f"use param_groups[i][{name!r}]"
            )
        return first

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in attributes(self).get("_defaults", ()):
            return super().__setattr__(name, value)
        for group in self.param_groups:
            group[name] = value

    def get_last_lr(self) -> list[float]:
        """The rate that the next step will use in each group, as PyTorch's schedulers give it."""
        return [rate.item() for rate in self._find_rates()]

    def step(self, grads: Any = None, *, of: Any = None) -> None:
        """Update the parameters in place.

        Frozen parameters, buffers and those whose gradient is None are left alone.

        Args:
            grads: A tree of gradients like the parameters. By default, each parameter's `.grad`.
            of: The tree that `grads` is the gradient of, if the optimiser was given only a part of
                it, or was given it in groups.

        Raises:
            ValueError: If the gradients do not fit, or were taken of other tensors, such as a copy
                of the model.
            RuntimeError: If a parameter has no `.grad` because it is not on the tape.
        """
        with pb.no_grad():
            if grads is not None or tracing.scope:
                # No name holds the gradients, or they would be stored as values that someone wants.
                commit(self._writes(self._gradients(grads, of), self._find_rates()))
                return
            found = {slot: g._node for slot, g in self._gradients(None, None).items()}
            rates = self._find_rates()
        if (replay := getattr(self, "_replay", None)) is None:
            object.__setattr__(
                self, "_replay", replay := StepCache(sum(x.size for x in self.params))
            )
        replay.step(self, found, rates)

    def __getstate__(self) -> dict[str, Any]:
        return attributes(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the `grad` of each parameter to None, or else to zeros."""
        for x in self.params:
            x.grad = None if set_to_none or x.grad is None else pb.zeros_like(x.grad)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the state and the settings, with PyTorch's keys, and `step_count`."""
        state: dict[int, Any] = {}
        groups = []
        for group, lr in zip(self.param_groups, self.get_last_lr(), strict=True):
            entries = dict(enumerate(saved_state(group), len(state)))
            groups.append({**group, "lr": lr, "params": list(entries)})
            state |= entries
        return {"state": state, "param_groups": groups, "step_count": pb.copy(self.step_count)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state and the settings from `state_dict`, which may be PyTorch's.

        A schedule stays in place, and goes on from the loaded count of steps. Jitted functions see
        the new state.

        Raises:
            ValueError: If the state does not fit. Nothing is then changed.
        """
        name = f"{type(self).__name__}.load_state_dict"
        if missing := {"state", "param_groups"} - state_dict.keys():
            raise ValueError(f"{name}: the state lacks {sorted(missing)}")
        ours = [len(group._params) for group in self.param_groups]
        if (theirs := [len(saved["params"]) for saved in state_dict["param_groups"]]) != ours:
            raise ValueError(f"{name}: the state is for groups of {theirs} parameters, not {ours}")
        entries = {int(key): entry for key, entry in state_dict["state"].items()}
        loaded = []
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            kept = {"params", *self._fixed_settings, *(["lr"] if group._schedule else [])}
            settings = {key: saved[key] for key in group if key in saved and key not in kept}
            rows = [entries.get(int(number), {}) for number in saved["params"]]
            state = loaded_state(name, group, group._checked(settings), rows)
            loaded.append((group, settings, loaded_masters(name, group, rows), state))
        most = pb.max(pb.stack([steps for *_, state in loaded for steps in state["step"]]))
        count = convert_saved(
            name, "step_count", state_dict.get("step_count", most), self.step_count
        )
        writes = [(self.step_count, count)]
        for group, settings, masters, state in loaded:
            group.update(settings)
            writes.append((group._steps, pb.asarray(state.pop("step"), dtype=pb.float64)))
            writes += ((master_of(group, at), x) for at, x in masters.items())
            for key, values in state.items():
                writes += zip(group._state[key], values, strict=True)
        commit(writes)

    @classmethod
    def _check(cls, settings: Settings) -> None:
        """Refuse settings that make no sense."""

    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]:
        """The name of each tensor that is kept for a parameter, and what it starts as."""
        return {}

    def _rule(self, group: Group, lr: Tensor, steps: Tensor) -> Rule:
        """The update for one group. `steps` counts for each parameter, this step included."""
        raise NotImplementedError("Optimizer is only a base; use one such as SGD or Adam")

    @classmethod
    def _check_not_negative(cls, settings: Settings, *names: str) -> None:
        for name in names:
            if not isinstance(value := settings[name], Real):
                raise TypeError(f"{cls.__name__}: {name} must be a number, not {value!r}")
            if not float(value) >= 0:
                raise ValueError(f"{cls.__name__}: {name} must be 0 or more, not {value}")

    def _find_rates(self) -> list[Tensor]:
        return [group._rate(self.step_count) for group in self.param_groups]

    def _writes(self, grads: dict[int, Tensor], rates: list[Tensor]) -> Writes:
        """The writes of one step, given the gradients by their parameters' numbers."""
        writes, start = [(self.step_count, self.step_count + 1)], 0
        for group, rate in zip(self.param_groups, rates, strict=True):
            own = [grads.get(start + at) for at in range(len(group._params))]
            writes += self._group_writes(group, own, rate)
            start += len(own)
        return writes

    def _group_writes(
        self, group: Group, grads: list[Tensor | None], rate: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if not any(stepped := [g is not None for g in grads]):
            return
        steps = group._steps + 1
        yield group._steps, steps if all(stepped) else group._steps + pb.asarray(stepped)
        rule = self._rule(group, rate, steps)
        names, maximize = self._initial_state(group), group.get("maximize")
        for at, (x, g) in enumerate(zip(group._params, grads, strict=True)):
            if g is not None:
                splits = self._splits_complex and KIND[x.dtype] == "c"
                split, join = (as_real, as_complex) if splits else (_same, _same)
                state = {name: split(group._state[name][at]) for name in names}
                new = rule(at, split(precise(group, at)), split(-g if maximize else g), state)
                yield from ((group._state[name][at], join(state[name])) for name in names)
                if is_half(x):
                    yield master_of(group, at), new
                yield x, pb.astype(join(new), x.dtype)

    def _gradients(self, grads: Any, of: Any) -> dict[int, Tensor]:
        """The gradient of each parameter that is to be updated, by its number."""
        found: dict[int, Tensor] = {}
        name = f"{type(self).__name__}.step"
        params, fit = self.params, self._convert_gradient
        for slot, leaf in self._taped() if grads is None else self._given(grads, of):
            if not (x := params[slot])._frozen:
                if grads is not None:  # a `.grad` was put there on purpose
                    check_owner(name, leaf, x)
                part = fit(leaf, x)
                found[slot] = found[slot] + part if slot in found else part
        if not ((checked := getattr(self, "_homes", None)) and checked.hold()):
            object.__setattr__(self, "_homes", check_homes(name, params))
        return found

    def _taped(self) -> Iterator[tuple[int, Any]]:
        name = f"{type(self).__name__}.step"
        if (scope := tracing.scope) and not find_tape():
            raise RuntimeError(f"{name}: .grad does not work inside {scope.name}; pass gradients")
        check_tape(name, self.params)
        return ((slot, g) for slot, x in enumerate(self.params) if (g := x.grad) is not None)

    def _given(self, grads: Any, of: Any) -> Iterator[tuple[int, Any]]:
        name = f"{type(self).__name__}.step"
        if of is not None:
            layout = Layout(as_tree(of), self.params)
            for slot in set(range(len(self.params))).difference(layout.slots):
                if not (x := self.params[slot])._frozen:
                    shown = describe(x.shape, x.dtype)
                    raise ValueError(
                        f"{name}: a parameter, {shown}, is not in the tree `of`. {STALE}"
                    )
            return layout.gradients(f"{name}: the gradients must be a tree like `of`", grads)
        if self._layout is None:
            raise ValueError(
                f"{name}: with several groups, say what the gradients are of: step(grads, of=model)"
            )
        layout = (isinstance(grads, Module) and self._module_layout) or self._layout
        return layout.gradients(
            f"{name}: without of=, the gradients must be a tree like the parameters", grads
        )

    def _convert_gradient(self, gradient: Any, x: Tensor) -> Tensor:
        """A gradient in the type that its parameter is updated in."""
        node = node_of(gradient)
        if node.shape != x.shape or (KIND[node.dtype] == "c" and KIND[x.dtype] != "c"):
            raise (ValueError if node.shape != x.shape else TypeError)(
                f"{type(self).__name__}.step: a gradient is {describe(*node.type)}, but its "
                f"parameter is {describe(x.shape, x.dtype)}"
            )
        return wrap(
            node_of(node if isinstance(gradient, Tensor) else gradient, accumulator_type(x.dtype))
        )


def _are_groups(params: Any) -> bool:
    return isinstance(params, list | tuple) and any(
        isinstance(group, Mapping) and "params" in group for group in params
    )


def _same(x: Tensor) -> Tensor:
    return x
