"""`vmap`."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from itertools import repeat
from numbers import Integral
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from pullback._array.arguments import check_choice
from pullback._control.scan import map_in_turn
from pullback._ir.node import Node, describe, placeholder
from pullback._ir.shapes import as_size
from pullback._ir.sizes import Dim
from pullback._ir.source import here
from pullback._primitives.higher_order import Batch, has_jitted_call
from pullback._primitives.masks import present, select_masked
from pullback._primitives.reductions import max_
from pullback._primitives.views import move_axis, with_batch
from pullback._tensor.conversion import SCALAR_KIND, node_of
from pullback._tensor.scope import identity, read
from pullback._tensor.tape import call_on_tape
from pullback._tensor.tensor import Tally, Tensor, wrap
from pullback._tensor.trees import (
    FlatTree,
    TreeDef,
    count_leaves,
    is_array_like,
    is_numeric,
    match_leaves,
    rebuild,
)
from pullback._tracing.boundary import Trace, apart, sources_of
from pullback._tracing.mutations import refuse_lost_items
from pullback._tracing.owners import set_owners
from pullback._tracing.payloads import patterns, take_axes, with_axis, with_patterns
from pullback._tracing.tree_checks import hides_arrays, refuse_hidden
from pullback._transforms.batching import batch_program


def _is_axis(axis: Any) -> bool:
    return axis is None or isinstance(axis, Integral)


def _refuse_lists(args: tuple[Any, ...], in_axes: Any) -> None:
    """Refuse a list of numbers: as a constant, it would go whole to each element of the batch."""
    for arg, axis in zip(
        args, in_axes if type(in_axes) is tuple else repeat(in_axes), strict=False
    ):
        if type(arg) is list and axis is not None and _is_axis(axis):
            leaves = FlatTree(arg).leaves
            if leaves and all(type(leaf) in SCALAR_KIND for leaf in leaves):
                raise TypeError(
                    "vmap: cannot map over a list of numbers; convert it with pb.asarray, "
                    "or give it None in in_axes"
                )


def _refuse_unreachable(args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any) -> None:
    """Refuse arrays in an opaque object, which each element of the batch would get whole."""
    axes = FlatTree(in_axes, is_leaf=lambda axis: axis is None)
    parts = zip(axes.leaves, match_leaves(axes.structure, args, "vmap: in_axes"), strict=True)
    mapped = FlatTree(([part for axis, part in parts if axis is not None], kwargs), is_array_like)
    refuse_hidden("vmap", mapped, ", or pass it by position with None in in_axes")


def _axes(prefix: Any, structure: TreeDef, what: str) -> list[int | None]:
    """One axis for each leaf of `structure`, from a tree of axes that may stop short of them."""
    if _is_axis(prefix):
        return [prefix] * count_leaves(structure)
    flat = FlatTree(prefix, is_leaf=lambda axis: axis is None)
    if not all(map(_is_axis, flat.leaves)):
        raise TypeError(f"vmap: {what} must hold integers and None, not {prefix!r}")
    numbered = rebuild(structure, map(_Numbered, range(count_leaves(structure))))
    parts = zip(flat.leaves, match_leaves(flat.structure, numbered, f"vmap: {what}"), strict=True)
    axes: dict[int, int | None] = {}
    for axis, part in parts:
        for leaf in FlatTree(part, is_leaf=lambda x: isinstance(x, _Numbered)).leaves:
            if isinstance(leaf, _Numbered) and axes.setdefault(leaf.number, axis) != axis:
                raise ValueError(f"vmap: {what} gives one parameter or module two different axes")
    return [axes[number] for number in sorted(axes)]


def _output_axes(structure: TreeDef, out_axes: Any) -> tuple[TreeDef, list[int | None]]:
    """The structure of the whole batch's results, and where each payload gets its new axis."""
    axes, own = _axes(out_axes, structure, "out_axes"), patterns(structure)
    for at, (axis, classes) in enumerate(zip(axes, own, strict=True)):
        if classes and axis is not None:
            axis = normalize_axis_index(axis, len(classes) + 1, "vmap: out_axes")
            own[at] = batched = with_axis(classes, axis)
            axes[at] = batched[axis]
    return with_patterns(structure, iter(own)) if any(own) else structure, axes


class _Numbered:
    def __init__(self, number: int) -> None:
        self.number = number


def _move_to_front(node: Node, axis: int) -> Node:
    return move_axis(node, normalize_axis_index(axis, node.ndim, f"vmap: shape {node.shape}"), 0)


def _batch_size(nodes: list[Node], given: int | None) -> Dim:
    given = None if given is None else as_size("vmap: axis_size", given)
    sizes = {node.shape[0] for node in nodes} | ({given} - {None})
    if len(sizes) != 1:
        shapes = ", ".join(str(node.shape) for node in nodes)
        problem = (
            f"the mapped axes differ in size: {shapes}"
            if sizes
            else "nothing is mapped; give axis_size"
        )
        raise ValueError(f"vmap: {problem}")
    return sizes.pop()


def _place_batch_axis(node: Node, batched: bool, axis: int | None, size: Dim) -> Node:
    if axis is None:
        if batched:
            raise ValueError(
                f"vmap: out_axes is None for {describe(*node.type)}, which varies over the batch"
            )
        return node
    node = with_batch(node, batched, size)
    return move_axis(
        node, 0, normalize_axis_index(axis, node.ndim, f"vmap: output shape {node.shape}")
    )


def _state(node: Node, batched: bool, axis: int | None, size: Dim, handle: Any) -> Node:
    if batched and axis is None:
        if isinstance(handle, Tally):
            return read(handle) if size == 0 else max_(node, [0])
        raise ValueError(
            "vmap: a value that varies over the batch is written to "
            f"{describe(node.shape[1:], node.dtype)}, which is not batched, in the call at "
            f"{here().quote()}\nReturn the value, or map that tensor."
        )
    return _place_batch_axis(node, batched, axis, size)


def _list_writes(
    trace: Trace, flat: FlatTree, axes: list[int | None]
) -> list[tuple[int | None, Any]]:
    """The axis and the tensor of each write that the trace makes, in the program's order."""
    handles = [*sources_of(flat.leaves), *trace.captured]
    known = [(identity(x), axis) for x, axis in zip(handles, axes, strict=True) if x is not None]
    names = Counter(key for key, _ in known)
    mapped = {key: axis for key, axis in known if axis is not None}
    targets = [(axes[index], handles[index]) for index in trace.written]
    for _, handle in targets:
        if handle is not None and identity(handle) in mapped and names[identity(handle)] > 1:
            raise ValueError(
                "vmap: a tensor that is mapped and written to is also passed again or closed "
                "over, so the result would depend on the order of the elements; pass a copy"
            )
    for module, name, structure in trace.settings:
        owner = flat.modules[module] if isinstance(module, int) else None
        before = FlatTree(getattr(owner, name, None))
        old = [x for x in before.leaves if isinstance(x, Tensor)]
        axis = mapped.get(identity(old[0])) if old else None
        if axis is not None and structure and any(patterns(structure) + patterns(before.structure)):
            raise TypeError(
                f"vmap: cannot replace the mapped attribute `{name}` when it is or becomes a "
                "structured tensor; assign to it in place, or return the new value"
            )
        targets += [(axis, None)] * (count_leaves(structure) if structure else 0)
    return targets


def vmap(
    f: Callable[..., Any],
    /,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: int | None = None,
    randomness: str = "different",
) -> Callable[..., Any]:
    """Vectorise `f`: map it over an axis of its arguments, as one program.

    Args:
        in_axes: The axis to map over, or None to share an argument. Give one for all arguments, or
            a tuple with an axis or a tree of axes for each. Keyword arguments are mapped over axis
            0.
        out_axes: Where the batch axis goes in the results, in the same form. None is for a result
            that does not vary.
        axis_size: The size of the batch. It is needed only if nothing is mapped.
        randomness: "different" gives each element its own samples, and "same" shares them.

    Returns:
        A function that takes batches, and returns the stacked results of `f`.

    Raises:
        ValueError: When called, if the mapped axes differ in size, or a value that varies over the
            batch is written to a tensor that is not mapped.

    >>> pb.vmap(lambda row, y: pb.sum(row) * y, in_axes=(0, None))(pb.ones((2, 3)), 2).tolist()
    [6.0, 6.0]
    """
    check_choice("vmap", "randomness", randomness, "different", "same")
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @wraps(f, updated=())
    def run_batch(*args: Any, **kwargs: Any) -> Any:
        _refuse_lists(args, prefix)
        flat = FlatTree((args, kwargs), is_array_like)
        if any(map(hides_arrays, flat.constants)):
            _refuse_unreachable(args, kwargs, prefix)
        positional, named = flat.structure.children
        axes = take_axes(flat, _axes(prefix, positional, "in_axes") + [0] * count_leaves(named))
        nodes, sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)
        elements, stood_for = list(nodes), list(sources)
        for index, axis in enumerate(axes):
            if axis is not None:
                nodes[index] = node = _move_to_front(nodes[index], axis)
                elements[index] = placeholder(node.shape[1:], node.dtype)
                stood_for[index] = apart(sources[index])
        size = _batch_size(select_masked(nodes, present(axes)), axis_size)

        def run(given: Any) -> Any:
            return refuse_lost_items("vmap", given, lambda: f(*given[0], **given[1]))

        trace = Trace("vmap", run, [flat.structure], elements, stood_for, is_result=is_numeric)
        axes += [None] * len(trace.captured)
        batch = Batch(size, randomness == "different", map_in_turn)
        program, marks = batch_program(trace.program, present(axes), batch)
        inputs = nodes + trace.read_captured()
        outputs = call_on_tape(program, inputs, has_jitted_call(trace.program))
        structure, places = _output_axes(trace.structure, out_axes)
        placed = [
            _place_batch_axis(*triple, size) for triple in zip(outputs, marks, places, strict=False)
        ]
        for at, (axis, handle) in enumerate(_list_writes(trace, flat, axes), trace.count):
            placed.append(_state(outputs[at], marks[at], axis, size, handle))
        trace.write_back(placed, sources, flat.modules)
        return rebuild(structure, set_owners(list(map(wrap, placed)), trace.routes, sources))

    return run_batch
