"""Data-dependent sizes.

A `Measure` node binds a size's name to a value. The nodes that use the name need not have it among
their inputs, as `zeros((count,))` shows, so whatever turns a graph into a program has to look for
it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback._ir.node import INPUT, Node, Params, Primitive, Step, Type, walk
from pullback._ir.sizes import Dim, Name, Size, names_in, serial
from pullback._support.dtypes import bool_


class RaggedError(TypeError):
    """A size differs between the elements of a batch."""


class _Registry:
    in_use = False  # programs skip the search for binders until a first one exists


def register(node: Node) -> Node:
    for name in node.op.binds(node.params):
        name.binders.append((serial(), node))
        _Registry.in_use = True
    return node


class Measure(Primitive):
    """Binds its parameter, a data-dependent size, to an int64 scalar. The result is empty."""

    smooth = False

    def __call__(self, count: Node, size: Dim) -> Node:
        return self.bind((count,), (size,))

    def bind(self, inputs: tuple[Node, ...], params: Params = ()) -> Node:
        return register(super().bind(inputs, params))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return (params[0], 0), bool_

    def binds(self, params: Params) -> frozenset[Name]:
        return names_in(params)

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        raise RaggedError(
            "vmap: a size depends on data that varies over the batch, at "
            f"{inputs[0].source.quote()}\nKeep the size fixed, for example with pb.where."
        )


measure = Measure("measure")


def find_names(step: Node | Step) -> frozenset[Name]:
    """The symbolic sizes whose values it needs."""
    names = names_in((step.shape, step.params))
    for param in step.params:
        names |= getattr(param, "free", frozenset())
    return names and names - step.op.binds(step.params) - step.op.hides(step.params)


def shown_by(types: Iterable[Type]) -> dict[Any, tuple[int, int]]:
    """The names that can be read off these types' shapes, each with its type and axis."""
    return {
        size.atom: (number, axis)
        for number, (shape, _) in enumerate(types)
        for axis, size in enumerate(shape)
        if type(size) is Size and type(size.atom) is Name
    }


def find_needed(
    outputs: Sequence[Node], stop: Callable[[Node], object], since: int = -1
) -> list[Node]:
    """Like `walk`, with the nodes that bind the names which these use.

    A name is left free if it was bound outside: by other inputs, or before the serial `since`.
    """
    order = walk(outputs, stop)
    if not _Registry.in_use:
        return order
    seen, settled, new = set(order), set[Name](), order
    while new:
        inner = [node for node in new if not stop(node)]
        settled.update(*(node.op.binds(node.params) for node in inner))
        settled.update(shown_by(node.type for node in new if stop(node)))
        wanted, new = frozenset().union(*map(find_names, inner)) - settled, []
        settled |= wanted
        for name in sorted(wanted, key=lambda name: name.serial):
            found = _behind_binder(name, lambda node: node in seen or stop(node), stop, since)
            new += [node for node in found if node not in seen]
            seen.update(found)
        order = order + new
    return order


def _behind_binder(
    name: Name, known: Callable[[Node], object], stop: Callable[[Node], object], since: int
) -> list[Node]:
    for born, binder in reversed(name.binders):
        if born > since:
            order = walk([binder], known)
            if all(node.op is not INPUT or stop(node) for node in order):
                return order
    return []
