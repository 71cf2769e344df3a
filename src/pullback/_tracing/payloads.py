"""Structured tensors and sparse arrays in the trees that transformations take and give.

`FlatTree` takes a payload for the leaf, and keeps its classes in the structure. This is what has to
be done where trees meet whose classes differ, and where an axis is added or taken away. The indices
of a sparse array are leaves too, and a derivative has those of its primal.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pullback._array.structured import (
    Classes,
    common,
    covers,
    payload_as,
    renumber,
    wrap_payload,
)
from pullback._ir.node import Node, Type
from pullback._ir.source import here
from pullback._tensor.conversion import SCALAR_KIND, as_tensor
from pullback._tensor.patterned import SparseBase, Sparsity
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import LEAF, PARAMETER, FlatTree, TreeDef, find_sparse, rebuild

Pattern = Classes | None  # None for a leaf that was never structured


class Loosened(Tensor):
    """A copy of an argument with fewer of its axes tied. A write to it would be lost."""

    __slots__ = ()
    _intercepts = True

    def _intercept(self, node: Node) -> None:
        raise TypeError(
            "this assigns to a structured argument that the transformation had to make denser, "
            f"at {here().quote()}\nCompute a new tensor instead, as in x = x + y."
        )


def patterns(structure: TreeDef) -> list[Pattern]:
    """The classes of each leaf."""
    if structure.kind in (LEAF, PARAMETER):
        return [structure.keys if structure.kind == LEAF else None]
    return [pattern for child in structure.children for pattern in patterns(child)]


def with_patterns(structure: TreeDef, new: Iterator[Pattern]) -> TreeDef:
    if structure.kind in (LEAF, PARAMETER):
        classes = next(new)
        if structure.kind == PARAMETER:
            return structure
        return TreeDef(LEAF, classes if classes and len(set(classes)) < len(classes) else None)
    return structure._replace(children=tuple(with_patterns(c, new) for c in structure.children))


def _has_axes(leaf: Any) -> bool:
    return leaf is not None and type(leaf) not in SCALAR_KIND


def find_covering_classes(own: Sequence[Pattern], leaves: Sequence[Any]) -> list[Pattern]:
    """The tightest classes that fit both `own` and `leaves`. Shapes are checked elsewhere."""
    result = list(own)
    for at, (classes, leaf) in enumerate(zip(own, leaves, strict=True)):
        if classes and _has_axes(leaf) and (x := as_tensor(leaf)).ndim == len(classes):
            result[at] = common(classes, x.axis_classes)
    return result


def payloads(what: str, own: Sequence[Pattern], leaves: Sequence[Any], project: bool) -> list[Any]:
    """`leaves` as payloads for the classes `own`.

    If `project`, what lies off the structure is dropped, which is right for a cotangent.
    """
    result = list(leaves)
    for at, (classes, leaf) in enumerate(zip(own, leaves, strict=True)):
        if classes and _has_axes(leaf):
            x = as_tensor(leaf)
            if x.ndim != len(classes) or not covers(classes, renumber(x.shape)):
                raise ValueError(f"{what}: the shape {x.shape} cannot have axis classes {classes}")
            if not (project or covers(classes, x.axis_classes)):
                raise TypeError(
                    f"{what}: needs a tensor with axis classes {classes}, not {x.axis_classes}; "
                    "make one with pb.structured"
                )
            result[at] = payload_as(x, classes)
    return result


def loosen(flat: FlatTree, wanted: Sequence[Pattern]) -> None:
    """Give the leaves of `flat` the `wanted` classes, which cover their own."""
    if (own := patterns(flat.structure)) != wanted:
        for at, (old, new) in enumerate(zip(own, wanted, strict=True)):
            if old and new and old != new:
                looser = payload_as(wrap_payload(flat.leaves[at], old), new)
                flat.leaves[at] = wrap(read(looser), Loosened)
        flat.structure = with_patterns(flat.structure, iter(wanted))


def take_axes(flat: FlatTree, axes: Sequence[int | None]) -> list[int | None]:
    """Get ready to map over an axis of each leaf, and give the axes of the payloads to map.

    Afterwards `flat` has the structure of one element.
    """
    if not any(own := patterns(flat.structure)):
        return list(axes)
    whole, each, mapped = list(own), list(own), list(axes)
    for at, (classes, axis) in enumerate(zip(own, axes, strict=True)):
        if classes and axis is not None and -len(classes) <= axis < len(classes):
            axis %= len(classes)
            each[at] = rest = renumber(classes[:axis] + classes[axis + 1 :])
            whole[at] = untied = with_axis(rest, axis)
            mapped[at] = untied[axis]
    loosen(flat, whole)
    flat.structure = with_patterns(flat.structure, iter(each))
    return mapped


def with_axis(classes: Classes, axis: int) -> Classes:
    """`classes` with a new axis, in a class of its own."""
    return renumber((*classes[:axis], None, *classes[axis:]))


def add_leading_axis(structure: TreeDef) -> TreeDef:
    """The structure of a tree whose leaves have each gained a leading axis."""
    return with_patterns(structure, (own and with_axis(own, 0) for own in patterns(structure)))


def leaf_classes(structure: TreeDef, types: Sequence[Type]) -> list[Classes]:
    """The classes of each leaf, structured or not, given the types of the payloads."""
    pairs = zip(patterns(structure), types, strict=False)
    return [own or tuple(range(len(shape))) for own, (shape, _) in pairs]


def join_axes(payload: Node, first: Classes, second: Classes) -> Tensor:
    """The tensor with the axes of `first`, and then those of `second`."""
    return wrap_payload(wrap(payload), (*first, *(len(set(first)) + label for label in second)))


def holds_sparse(structure: TreeDef) -> bool:
    kind, _, children = structure
    return bool(children) and (issubclass(kind, SparseBase) or any(map(holds_sparse, children)))


def give_sparsities(sparsities: Sequence[Sparsity], derivative: Any) -> Any:
    """Give the sparse arrays in a new tree of derivatives the patterns of their primals."""
    for sparsity, x in zip(sparsities, find_sparse(derivative) if sparsities else (), strict=True):
        x._pattern = sparsity
    return derivative


def check_sparsities(operation: str, sparsities: Sequence[Sparsity], derivative: Any) -> Any:
    """A user's tree of derivatives, whose sparse arrays must have the patterns of their primals."""
    if not sparsities:
        return derivative
    flat = FlatTree(derivative)
    checked = rebuild(flat.structure, flat.leaves)
    for sparsity, x in zip(sparsities, find_sparse(checked), strict=False):
        x._payload = sparsity.require(operation, x._pattern, x._payload)
    return checked
