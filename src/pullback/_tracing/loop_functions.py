"""`fori_loop`, `switch` and `associative_scan`, written on the other loops and branches."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback._array.arguments import axis_of
from pullback._ir.node import Node, describe
from pullback._ir.sizes import larger
from pullback._primitives.views import along, blank, iota, narrow, update
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.symint import SymInt
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import FlatTree, is_numeric, match_strictly, rebuild
from pullback._tracing.control import cond, scan, while_loop
from pullback._tracing.tree_checks import refuse_hidden


def _check_integer(name: str, what: str, node: Node) -> Node:
    if node.shape or node.dtype.kind not in "iu":
        raise TypeError(f"{name}: {what} must be an integer, not {describe(*node.type)}")
    return node


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Tensor, Any], Any], init_val: Any) -> Any:
    """Run `value = body_fun(i, value)` for each `i` in `range(lower, upper)`, as one native loop.

    Both modes of differentiation work through it.

    Args:
        lower, upper: Integers, or integer tensors with no axes.
        body_fun: Gets `i` as a tensor.
        init_val: The first value, a tree. It follows the rules of the carry in `scan`.

    Returns:
        The last value.

    >>> pb.fori_loop(1, 5, lambda i, total: total * i, 1).item()
    24
    """
    first, last = (
        _check_integer("fori_loop", "a bound", x) for x in promote_operands(lower, upper)
    )
    if isinstance(lower, Tensor) or isinstance(upper, Tensor):
        stop = wrap(last)
        return while_loop(
            lambda state: state[0] < stop,
            lambda state: (state[0] + 1, body_fun(state[0].copy(), state[1])),
            (wrap(first), init_val),
        )[1]
    start, end = (x.symbolic if type(x) is SymInt else operator.index(x) for x in (lower, upper))
    indices = wrap(iota(larger(end - start, 0), start))
    return scan(lambda value, i: (body_fun(i, value), None), init_val, indices)[0]


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`. Only that one runs. As in JAX, `index` is clipped to the range.

    Raises:
        TypeError: If `index` is not one integer, or the branches return different shapes or dtypes.
        ValueError: If there are no branches.

    >>> pb.switch(pb.asarray(1), [pb.sin, pb.negative, pb.exp], pb.ones(())).item()
    -1.0
    """
    node = _check_integer("switch", "the index", node_of(index))
    if not (branches := list(branches)):
        raise ValueError("switch: there are no branches")
    position = wrap(node)

    def choose(first: int, stop: int) -> Any:
        if stop - first == 1:
            return branches[first](*operands)
        middle = (first + stop) // 2
        return cond(position < middle, lambda: choose(first, middle), lambda: choose(middle, stop))

    return choose(0, len(branches))


def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """A parallel prefix scan: the running results of an associative function along an axis.

    Args:
        fn: Combines two trees like `elems`, elementwise along `axis`. It is called with whole
            tensors, about twice for each doubling of the length, so threads share the work.
        elems: A tree of tensors that have one length along `axis`.
        reverse: Accumulate from the end.

    Returns:
        A tree like `elems`, holding `a`, `fn(a, b)`, `fn(fn(a, b), c)` and so on.

    Raises:
        TypeError: If `fn` changes a shape or dtype.
        ValueError: If the lengths differ.

    >>> pb.associative_scan(pb.maximum, pb.asarray([1, 3, 2, 5])).tolist()
    [1, 3, 3, 5]
    """
    refuse_hidden("associative_scan", flat := FlatTree(elems, is_numeric, whole=True))
    nodes = list(map(node_of, flat.leaves))
    axes = [axis_of("associative_scan", axis, x.shape) for x in nodes]
    if len(lengths := {x.shape[at] for x, at in zip(nodes, axes, strict=True)}) != 1:
        raise ValueError(f"associative_scan: needs one length, not {sorted(map(str, lengths))}")
    size = lengths.pop()
    length = size if type(size) is int else operator.index(SymInt(size))

    def take(xs: list[Node], start: int, count: int, step: int = 2) -> list[Node]:
        return [narrow(x, at, start, count, step) for x, at in zip(xs, axes, strict=True)]

    def combine(a: list[Node], b: list[Node]) -> list[Node]:
        result = fn(*(rebuild(flat.structure, map(wrap, xs)) for xs in (a, b)))
        made = list(map(node_of, match_strictly(flat.structure, result, "associative_scan")))
        for x, old in zip(made, a, strict=True):
            if x.type != old.type:
                raise TypeError(
                    f"associative_scan: fn turns {describe(*old.type)} into {describe(*x.type)}"
                )
        return made

    def run(xs: list[Node], count: int) -> list[Node]:
        """Neighbours are combined and scanned, which gives the odd places, and those the even."""
        if count < 2:
            return xs
        pairs, rest = count // 2, (count - 1) // 2
        odd = run(combine(take(xs, 0, pairs), take(xs, 1, pairs)), pairs)
        pieces = [(0, take(xs, 0, 1, 1)), (1, odd)]
        pieces += [(2, combine(take(odd, 0, rest, 1), take(xs, 2, rest)))] if rest else []
        results = [blank(*x.type) for x in xs]
        for start, parts in pieces:
            triples = zip(results, parts, axes, strict=True)
            results = [
                update(x, y, along(x.shape, at, start, y.shape[at], 2)) for x, y, at in triples
            ]
        return results

    def turn(xs: list[Node]) -> list[Node]:
        return take(xs, length - 1, length, -1) if reverse and length else xs

    return rebuild(flat.structure, map(wrap, turn(run(turn(nodes), length))))
