"""Differences, integrals and interpolation of sampled functions."""

from typing import Any

from pullback._array.arguments import (
    axis_of,
    check_kind,
    check_ndim,
    peek_type,
    rename_errors,
    size_of,
    widen_for_formula,
)
from pullback._array.indexing import to_store
from pullback._array.mathematics import finite
from pullback._array.reductions import nonempty
from pullback._array.searching import insertion_points
from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import at_most, larger, smaller
from pullback._primitives import arithmetic as ops
from pullback._primitives.arithmetic import cast, where
from pullback._primitives.indexing import gather
from pullback._primitives.reductions import keep_dims, sum_
from pullback._primitives.views import broadcast, concat, narrow, reshape
from pullback._support import dtypes
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.tensor import Tensor, wrap


def _neighbours(x: Node, axis: int) -> tuple[Node, Node]:
    """All but the first element along `axis`, and all but the last."""
    some = at_most(1, size := x.shape[axis], likely=True)
    start = smaller(1, size) if some is None else int(some)
    return narrow(x, axis, start, size - start), narrow(x, axis, 0, size - start)


def diff(
    x: Any,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: Any = None,
    append: Any = None,
    **foreign: Unexpected,
) -> Tensor:
    """The differences of neighbours along `axis`, taken `n` times over.

    >>> pb.diff(pb.asarray([1, 4, 9]), prepend=0).tolist()
    [1, 3, 5]
    """
    if foreign:
        refuse_keywords(diff, foreign)
    node = node_of(x)
    axis = axis_of("diff", axis, node.shape)
    if (n := size_of("diff", n, "n")) < 0:
        raise ValueError(f"diff: n must not be negative, but is {n}")
    if n:
        given = [part for part in (prepend, node, append) if part is not None]
        # As in NumPy, a Python int counts as int64, so unsigned differences can be negative.
        parts = promote_operands(*(node_of(part) if type(part) is int else part for part in given))
        edge = keep_dims(node.shape, [axis])
        with rename_errors("concat", "diff"):
            node = concat([part if part.shape else broadcast(part, edge) for part in parts], axis)
    for _ in range(min(n, size) if type(size := node.shape[axis]) is int else n):
        op = ops.not_equal if node.dtype is dtypes.bool_ else ops.subtract
        node = op(*_neighbours(node, axis))
    return wrap(node)


def trapezoid(
    y: Any, /, x: Any = None, dx: Any = 1.0, axis: int = -1, **foreign: Unexpected
) -> Tensor:
    """The integral along `axis` by the trapezoid rule, for samples at `x` or `dx` apart."""
    if foreign:
        refuse_keywords(trapezoid, foreign)
    (heights, dtype), (steps, _) = map(
        widen_for_formula, promote_operands(y, dx if x is None else x, inexact=True)
    )
    axis = axis_of("trapezoid", axis, heights.shape) - heights.ndim
    if x is not None:
        if check_ndim("trapezoid", steps, 1).ndim == 1:
            steps = reshape(steps, (steps.size, *[1] * (-1 - axis)))
        if steps.ndim < -axis or steps.shape[axis] != heights.shape[axis]:
            raise ValueError(
                f"trapezoid: x of shape {peek_type(x).shape} does not fit {heights.shape}"
            )
        steps = ops.subtract(*_neighbours(steps, steps.ndim + axis))
    sides = ops.add(*_neighbours(heights, heights.ndim + axis))
    last = len(broadcast_shapes("trapezoid", sides.shape, steps.shape)) + axis
    return wrap(cast(ops.multiply(sum_(ops.multiply(sides, steps), [last]), 0.5), dtype))


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    """At `x`, the straight lines through the points `(xp, fp)`. `xp` must increase.

    Beyond the ends it is `left` and `right`, which by default are the end values.

    >>> pb.interp(pb.asarray([0.5, 3.0]), [0, 1], [10, 20]).tolist()
    [15.0, 20.0]
    """
    dtype = promote_operands(x, xp, fp, inexact=True)[0].dtype
    given = [check_kind("interp", peek_type(v), "biuf") for v in (x, xp)]
    # Large integers, such as times, need float64 to stay apart.
    wide = dtypes.accumulator_type(dtypes.real_of(dtype))
    wide = (
        dtypes.float64
        if any(widen_for_formula(v)[0].dtype is dtypes.float64 for v in given)
        else wide
    )
    at, knots, values = (
        node_of(x, wide),
        node_of(xp, wide),
        node_of(fp, dtypes.accumulator_type(dtype)),
    )
    if knots.ndim != 1 or knots.shape != values.shape or knots.size == 0:
        raise ValueError(
            f"interp: xp and fp must be vectors of one length, not {knots.shape} and {values.shape}"
        )
    knots = nonempty("interp", 0, knots)[0]
    last = knots.size - 1
    below = insertion_points(narrow(knots, 0, smaller(last, 1), larger(last - 1, 0)), at, True)
    ends = below, ops.minimum(ops.add(below, 1), last)
    (x0, x1), (y0, y1) = ([gather(v, [i], [0]) for i in ends] for v in (knots, values))
    flat = ops.equal(x0, x1)
    share = ops.divide(ops.subtract(at, x0), where(flat, 1, ops.subtract(x1, x0)))
    result = between(y0, y1, where(flat, 1, share))
    for outside, fill, end in ((ops.less(at, x0), left, y0), (ops.less(x1, at), right, y1)):
        beyond = end if fill is None else to_store("interp", fill, values, truncates=True)
        result = where(outside, beyond, result)
    return wrap(cast(result, dtype))


def between(low: Node, high: Node, share: Node) -> Node:
    """Linear interpolation that is exact at both ends, even next to an infinity."""
    early = ops.less(share, 0.5)
    share = cast(share, low.dtype)
    rest, plain = ops.subtract(1, share), ops.bitwise_and(finite(low), finite(high))
    gap = ops.subtract(where(plain, high, 0), where(plain, low, 0))
    near = where(
        early, ops.add(low, ops.multiply(gap, share)), ops.subtract(high, ops.multiply(gap, rest))
    )
    weighted = ops.add(ops.mul_no_nan(low, rest), ops.mul_no_nan(high, share))
    return where(ops.bitwise_and(plain, finite(gap)), near, weighted)
