"""Refusing a step that would leave untrained what is meant to train."""

import weakref
from typing import Any

import pullback as pb
from pullback._ir.node import describe
from pullback._support.options import options
from pullback._tensor.parameter import Parameter
from pullback._tensor.scope import identity, original, tracing
from pullback._tensor.stateful import Stateful, attributes
from pullback._tensor.tape import latest, start_generation
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import FlatTree
from pullback._tracing.boundary import list_contents
from pullback._tracing.owners import origin, owner_of
from pullback.tree import leaves_with_path

STALE = (
    "An optimiser keeps the tensors that it was given, and pb.load(like=), copy.deepcopy and a new "
    "layer make others. Make the optimiser afterwards, or load with model.load_state_dict."
)

# By `id`, the tensors that optimisers were given, and the module that each came in. This is kept
# outside the optimisers, which are trees, and are copied and pickled.
_held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_homes: weakref.WeakValueDictionary[int, Stateful] = weakref.WeakValueDictionary()


def hold(params: list[Tensor]) -> None:
    """Note that an optimiser trains these."""
    start_generation()
    for x in params:
        if id(x) not in _held:
            _held[id(x)] = x
            _homes.pop(id(x), None)  # that of a dead tensor with the same id


def note_homes(params: list[Tensor], tree: Any) -> None:
    """Note the outermost modules in `tree`, all of whose parameters are meant to train."""
    for key in (own := set(map(id, params))):
        _homes.pop(key, None)
    for module in FlatTree(tree, is_leaf=lambda x: isinstance(x, Stateful)).leaves:
        if isinstance(module, Stateful):
            inside = {id(x) for x in FlatTree(module).leaves if isinstance(x, Parameter)}
            _homes.update(dict.fromkeys(inside if inside <= own else (), module))


def check_owner(name: str, gradient: Any, x: Tensor) -> None:
    if (owner := owner_of(gradient)) is None:
        return
    if (primal := owner()) is None or origin(primal) is not origin(x):
        raise ValueError(
            f"{name}: the gradient given for a parameter, {describe(x.shape, x.dtype)}, belongs to "
            f"another tensor. {STALE} To apply another tensor's gradient on purpose, pass "
            "pb.stop_gradient(grads)."
        )


class Unchanged:
    """Tells whether these modules may have gained a parameter. It keeps none of them alive."""

    def __init__(self, modules: list[Stateful]) -> None:
        fields = ((m, name, x) for m in modules for name, x in attributes(m).items())
        self._epoch = options.epoch  # which an assignment to any attribute changes
        self._containers = [
            (weakref.ref(module), name, list(map(id, list_contents(x))))
            for module, name, x in fields
            if isinstance(x, list | dict)
        ]

    def hold(self) -> bool:
        return self._epoch is options.epoch and all(
            (module := ref()) is None
            or ids == list(map(id, list_contents(attributes(module)[name])))
            for ref, name, ids in self._containers
        )


def check_homes(name: str, params: list[Tensor]) -> Unchanged:
    """Refuse a parameter that has joined one of the optimiser's modules, and that none trains."""
    own = (key for key in map(identity, params) if key in _held)
    homes = {id(home): home for key in own if (home := _homes.get(key)) is not None}
    # Unseen by a trace, which would otherwise depend on every attribute of these modules.
    scope, tracing.scope = tracing.scope, None
    try:
        flats = [(home, FlatTree(home)) for home in homes.values()]
        for home, flat in flats:
            for x in flat.leaves:
                if isinstance(x, Parameter) and not x._frozen and identity(x) not in _held:
                    path = next(path for path, leaf in leaves_with_path(home) if leaf is x)
                    raise ValueError(
                        f"{name}: the parameter {'.'.join(map(str, path))} joined its "
                        f"{type(home).__name__} after the optimiser was made, and would not be "
                        "trained. Make the optimiser afterwards, use add_param_group, or freeze "
                        "it with requires_grad_(False)."
                    )
    finally:
        tracing.scope = scope
    return Unchanged([module for _, flat in flats for module in flat.modules])


def check_tape(name: str, params: list[Tensor]) -> None:
    """A parameter may lack a `.grad` only because the loss did not use it."""
    hold(params := list(map(original, params)))  # this optimiser may have come from `pb.load`
    if not (trained := [x for x in params if not x._frozen]):
        return
    grads = [g for x in trained if isinstance(g := x.grad, Tensor)]
    if not any(x._taped or x.grad is not None for x in trained):
        raise RuntimeError(
            f"{name}: no parameter has a .grad. Pass gradients, as in step(grads), or call "
            "requires_grad_() on the parameters and backward() on the loss."
        )
    for x in trained:
        if not x._taped and x.grad is None and not _was_taken_off(x):
            raise RuntimeError(
                f"{name}: a parameter, {describe(x.shape, x.dtype)}, is not on the tape, so "
                "backward() gave it no .grad. Call requires_grad_() on it, or on the model once "
                "all its layers are there; or freeze it with requires_grad_(False)."
            )
    _check_reached(name, trained)
    for g in grads:
        g._is_applied = True


def _check_reached(name: str, trained: list[Tensor]) -> None:
    """Refuse the step if `backward` reached tensors that seem to have replaced some of these.

    Leaving a parameter unused is fine, and so is optimising a part of a model. Both at once are
    too, unless the parameters that no optimiser has are younger than the unused ones.
    """
    reached = {id(x): x for leaf in latest.leaves if (x := leaf()) is not None}
    if not (missed := [x for x in trained if x._taped and id(x) not in reached]):
        return
    if not (
        orphans := [x for key, x in reached.items() if key not in _held and x.grad is not None]
    ):
        return
    oldest = min(x._taped or 0 for x in missed)
    younger = [x for x in orphans if isinstance(x, Parameter) and (x._taped or 0) > oldest]
    if (younger or len(orphans) == len(reached)) and not any(map(_has_new_grad, missed)):
        x = (younger or orphans)[0]
        raise RuntimeError(
            f"{name}: backward() missed parameters of this optimiser, and reached a tensor, "
            f"{describe(x.shape, x.dtype)}, that no optimiser has. {STALE} If that tensor is not "
            "meant to train, freeze it with requires_grad_(False)."
        )


def _has_new_grad(x: Tensor) -> bool:
    """One from an earlier `backward`, or set by hand. Zeros are what `zero_grad` leaves."""
    if (grad := x.grad) is None or hasattr(grad, "_is_applied"):
        return False
    return bool(tracing.scope or pb.any(grad != 0))


def _was_taken_off(x: Tensor) -> bool:
    """`requires_grad_(False)` freezes only a `Parameter`, but leaves this mark on any tensor."""
    return not isinstance(x, Parameter) and x._taped is not None
