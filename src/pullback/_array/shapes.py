"""Changing the shape of a tensor, and the order of its axes and elements."""

import math
from collections.abc import Iterable
from typing import Any

from pullback._array.arguments import (
    axes_of,
    axis_of,
    check_ndim,
    peek_type,
    rename_errors,
    shape_of,
)
from pullback._array.lenses import REARRANGED, RESHAPED, gives_part
from pullback._ir import shapes as ir_shapes
from pullback._ir import sizes
from pullback._ir.node import Node
from pullback._ir.sizes import Shape
from pullback._ir.source import called_by_user
from pullback._primitives import views
from pullback._tensor.conversion import node_of
from pullback._tensor.evaluation import view_eagerly
from pullback._tensor.parts import link
from pullback._tensor.patterned import Patterned
from pullback._tensor.scope import tracing
from pullback._tensor.symint import expose_sizes
from pullback._tensor.tensor import Tensor, wrap


def shape(x: Any, /) -> Shape:
    """The size of each axis of anything that could be a tensor."""
    own: Shape = x.shape if isinstance(x, Patterned) else expose_sizes(peek_type(x).shape)
    return own


def ndim(x: Any, /) -> int:
    """The number of axes of anything that could be a tensor."""
    return (x if isinstance(x, Patterned) else peek_type(x)).ndim


def size(x: Any, /, axis: Any = None) -> int:
    """The number of elements, in all or along `axis`."""
    whole = shape(x)
    count: int = expose_sizes(math.prod(whole[one] for one in axes_of("size", axis, whole)))
    return count


@gives_part(RESHAPED)
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in a new shape. One size may be -1.

    `copy` has no effect: the result is always a new tensor, and no memory is copied for it.
    """
    node, wanted = node_of(x), shape_of("reshape", shape)
    found = not tracing.scope and view_eagerly(node, lambda array: array.reshape(wanted))
    if found and min(wanted, default=0) >= -1:  # NumPy takes any negative size for -1
        return wrap(found)
    if -1 in wanted:
        known = math.prod(size for size in wanted if size != -1)
        if wanted.count(-1) > 1 or known == 0 or node.size % known != 0:
            raise ValueError(f"reshape: cannot turn the shape {node.shape} into {wanted}")
        wanted = tuple(node.size // known if size == -1 else size for size in wanted)
    return wrap(views.reshape(node, wanted))


@gives_part(RESHAPED)
def ravel(x: Any, /) -> Tensor:
    """The elements in one line, in row-major order."""
    node = node_of(x)
    return wrap(views.reshape(node, (node.size,)))


@gives_part(RESHAPED)
def expand_dims(x: Any, /, axis: Any = 0) -> Tensor:
    """`x` with new axes of size 1, at the positions `axis` of the result."""
    node, wanted = node_of(x), shape_of("expand_dims", axis)
    expanded = list(node.shape)
    for position in sorted(axes_of("expand_dims", wanted, node.shape, len(wanted))):
        expanded.insert(position, 1)
    return wrap(views.reshape(node, expanded))


@gives_part(RESHAPED)
def squeeze(x: Any, /, axis: Any = None) -> Tensor:
    """`x` without the axes `axis`, which have size 1. By default, without all such axes."""
    node = node_of(x)
    axes = axes_of("squeeze", axis, node.shape)
    units = [one for one in axes if sizes.same(node.shape[one], 1)]
    if axis is not None and len(units) < len(axes):
        raise ValueError(f"squeeze: axis {axis} of shape {node.shape} does not have size 1")
    return wrap(views.reshape(node, views.without(node.shape, units)))


def _at_least(arrays: tuple[Any, ...], ndim: int) -> Any:
    nodes = map(node_of, arrays)
    raised = tuple(wrap(views.reshape(x, (*[1] * (ndim - x.ndim), *x.shape))) for x in nodes)
    for x, part in zip(arrays, raised, strict=True):
        if isinstance(x, Tensor) and called_by_user(2):
            link(part, x, RESHAPED, (reshape, (part.shape,), {}))
    return raised[0] if len(raised) == 1 else raised


def atleast_1d(*arrays: Any) -> Any:
    """Each argument with at least one axis. Several give a tuple."""
    return _at_least(arrays, 1)


def atleast_2d(*arrays: Any) -> Any:
    """Each argument with at least two axes, the new ones first. Several give a tuple."""
    return _at_least(arrays, 2)


def _to_permute(x: Any) -> Node | Patterned:
    return x if isinstance(x, Patterned) else node_of(x)


def _permute(x: Node | Patterned, order: Iterable[int]) -> Tensor:
    order = tuple(order)
    if isinstance(x, Patterned) and len(order) == x.ndim:
        return x._permute(order)
    return wrap(views.permute(node_of(x), order))


@gives_part(REARRANGED)
def permute_dims(x: Any, /, axes: Any) -> Tensor:
    """`x` with its axes in the order `axes`."""
    node = _to_permute(x)
    return _permute(node, axes_of("permute_dims", axes, node.shape))


@gives_part(REARRANGED)
def transpose(x: Any, /, axes: Any = None) -> Tensor:
    """`x` with its axes in the order `axes`; by default, reversed."""
    node = _to_permute(x)
    order = axes_of("transpose", axes, node.shape)
    with rename_errors("permute_dims", "transpose"):
        return _permute(node, order[::-1] if axes is None else order)


@gives_part(REARRANGED)
def matrix_transpose(x: Any, /) -> Tensor:
    """`x` with its last two axes swapped."""
    node = _to_permute(x)
    if isinstance(node, Node):  # an array with a pattern has two axes at least
        check_ndim("matrix_transpose", node, 2)
    return swapaxes(node, -1, -2)


@gives_part(REARRANGED)
def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes swapped."""
    node = _to_permute(x)
    a, b = (axis_of("swapaxes", axis, node.shape) for axis in (axis1, axis2))
    return _permute(node, ({a: b, b: a}.get(i, i) for i in range(node.ndim)))


@gives_part(REARRANGED)
def moveaxis(x: Any, /, source: Any, destination: Any) -> Tensor:
    """`x` with the axes `source` moved to `destination`, and the others in their old order."""
    node = _to_permute(x)
    sources, places = (axes_of("moveaxis", axes, node.shape) for axes in (source, destination))
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: cannot move the axes {source} to {destination}")
    order = list(views.without(range(node.ndim), sources))
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return _permute(node, order)


@gives_part(REARRANGED)
def flip(x: Any, /, axis: Any = None) -> Tensor:
    """`x` reversed along `axis`; by default, along every axis."""
    node = node_of(x)
    for one in axes_of("flip", axis, node.shape):
        node = views.flip(node, one)
    return wrap(node)


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """`x` repeated to fill `shape`, at no cost in memory."""
    return wrap(views.broadcast(node_of(x), shape_of("broadcast_to", shape)))


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    given = [shape_of("broadcast_shapes", one) for one in shapes]
    if any(size < 0 for one in given for size in one):
        raise ValueError(f"broadcast_shapes: there is a negative size in {shapes}")
    common: Shape = expose_sizes(ir_shapes.broadcast_shapes("broadcast_shapes", *given))
    return common


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """The arguments, broadcast to one shape."""
    nodes = [node_of(x) for x in arrays]
    common = ir_shapes.broadcast_shapes("broadcast_arrays", *(x.shape for x in nodes))
    return tuple(wrap(views.broadcast(x, common)) for x in nodes)
