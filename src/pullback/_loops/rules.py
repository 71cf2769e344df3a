"""The rewrite rules. Each keeps every bit of the result, unless its `but` says otherwise."""

import itertools
import math
from functools import reduce
from typing import Any

import numpy as np

from pullback._ir.node import CONSTANT, INPUT, Node, Primitive, uniform_value
from pullback._ir.rewrite import Rule
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.columns import COLUMNS
from pullback._primitives.arithmetic import (
    Identity,
    barrier,
    cast,
    chain,
    divide,
    isnan,
    mul_no_nan,
    multiply,
    negative,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementwise import Elementwise, add
from pullback._primitives.fallback import sum_if
from pullback._primitives.indexing import check_index, gather, scatter
from pullback._primitives.reductions import Cumulative, Reduce, identity, keep_dims, max_, sum_
from pullback._primitives.sorting import Sort, argsort
from pullback._primitives.views import (
    View,
    are_apart,
    broadcast,
    concat,
    full,
    permute,
    reshape,
    slice_,
    update,
    whole,
    without,
    zeros,
)
from pullback._support.dtypes import HALF, INEXACT, KIND, float32, float64


def _is_filled(x: Node) -> bool:
    return x.op is broadcast and x.inputs[0].op is CONSTANT


def _scalar_behind(x: Node) -> Node:
    while x.inputs:
        x = x.inputs[0]
    return x


def _only_check(n: Node, x: Node) -> Node:
    """No index can be in range. One that the library made, as in `pad`, has no check yet."""
    index = next(i for i, axis in zip(n.inputs[1:], *n.params, strict=True) if x.shape[axis] == 0)
    return broadcast(cast(check_index(max_(index, range(index.ndim)), 0, False), n.dtype), n.shape)


EMPTY = [
    Rule(
        "nothing to compute",
        (Primitive,),
        lambda n: zeros(*n.type),
        lambda n: n.size == 0 and not _is_filled(n),
    ),
    Rule(
        "reduce nothing",
        (Reduce, "x"),
        lambda n, x: full(n.shape, identity(n.op.combine, n.dtype), n.dtype),
        lambda n, x: x.size == 0,
    ),
    Rule("contract nothing", (matmul, "a"), lambda n, a: zeros(*n.type), lambda n, a: a.size == 0),
    Rule(
        "gather from nothing",
        (gather, "x"),
        _only_check,
        lambda n, x: x.size == 0 and n.size != 0,
    ),
    *(
        Rule(
            "write nothing", (op, "x", "new"), lambda n, x, new: x, lambda n, x, new: new.size == 0
        )
        for op in (update, scatter)
    ),
    Rule(
        "join nothing",
        (concat,),
        lambda n: concat([x for x in n.inputs if x.size], *n.params),
        lambda n: n.size != 0 and any(x.size == 0 for x in n.inputs),
    ),
]


def _only_moves_unit_axes(n: Node, x: Node) -> bool:
    order = [axis for axis in n.params[0] if x.shape[axis] != 1]
    return order == sorted(order)


def _skip_updates(n: Node, x: Node) -> Node:
    """`x` before the updates that miss the slice `n`. A long chain is not worth a search."""
    for _ in range(tuning.MAX_PIECES):
        if x.op is update and are_apart(n.params[0], x.params[0]):
            x = x.inputs[0]
    return x


def covers_most(n: Node) -> bool:
    """Whether an update is of a solid window that is at least half of the whole, at any size."""
    (window,), (x, new) = n.params, n.inputs
    pairs = zip(window, x.shape, strict=True)
    solid = all(step == 1 and type(size - count) is int for (_, step, count), size in pairs)
    return solid and 2 * size_hint(new.size) >= size_hint(x.size)


def _add_padded(n: Node, x: Node, old: Node, y: Node) -> Node:
    op = n.inputs[1].op
    if x.op is update and (new := x.inputs[1]).op in (add, subtract):
        parts = x, x.inputs[0], *new.inputs
        x = _add_padded(*parts) if _adds_in_place(*parts) else x
    nothing = -0.0 if op is add and KIND[n.dtype] == "f" else 0  # it keeps the sign of a zero
    return op.bind((x, update(full(x.shape, nothing, n.dtype), y, *n.params)))


def _adds_in_place(n: Node, x: Node, old: Node, y: Node) -> bool:
    is_window = old.op is slice_ and old.inputs[0] is x and old.params == n.params
    return is_window and _is_real(n) and covers_most(n)


def _adds_again(n: Node, x: Node, old: Node, y: Node) -> bool:
    is_carry = x.op is INPUT or (x.op is update and not covers_most(x))
    return not is_carry and _adds_in_place(n, x, old, y)


# The gradient of a stencil then fuses into one pass. One sum into a loop's carry stays in place.
WINDOW_SUMS, WINDOW_SUMS_IN_LOOPS = (
    [
        Rule("add to a large window", (update, "x", (op, "old", "y")), _add_padded, test)
        for op in (add, subtract)
    ]
    for test in (_adds_in_place, _adds_again)
)
VIEWS = [
    Rule(  # as in the gradient of several slices of one tensor
        "slice what no update reached",
        (slice_, "x"),
        lambda n, x: slice_(_skip_updates(n, x), *n.params),
        lambda n, x: x.op is update and _is_filled(_skip_updates(n, x)),
    ),
    *COLUMNS,
    Rule(
        "transformations are done",
        (Identity, "x"),
        lambda n, x: x,
        lambda n, x: n.op is not barrier,
    ),
    Rule(
        "view of a constant",
        (View, "x"),
        lambda n, x: broadcast(_scalar_behind(x), n.shape),
        lambda n, x: uniform_value(x) is not None and not _is_filled(n),
    ),
    Rule("reshape twice", (reshape, (reshape, "x")), lambda n, x: reshape(x, n.shape)),
    Rule("broadcast twice", (broadcast, (broadcast, "x")), lambda n, x: broadcast(x, n.shape)),
    Rule(
        "permute twice",
        (permute, (permute, "x")),
        lambda n, x: permute(x, (n.inputs[0].params[0][axis] for axis in n.params[0])),
    ),
    Rule(
        "permute unit axes", (permute, "x"), lambda n, x: reshape(x, n.shape), _only_moves_unit_axes
    ),
    Rule(
        "broadcast unit axes",
        (broadcast, "x"),
        lambda n, x: reshape(x, n.shape),
        lambda n, x: n.size == x.size and x.op is not CONSTANT,
    ),
]


def _before_broadcasting(n: Node) -> Node:
    narrow = tuple(x.inputs[0] if x.op is broadcast else x for x in n.inputs)
    return broadcast(n.op.bind(narrow, n.params), n.shape)


def _fold(n: Node) -> Node:
    with np.errstate(all="ignore"):
        value = np.asarray(n.op.numpy(n)(*(x.value for x in n.inputs)), n.dtype)  # type: ignore[arg-type]
    return CONSTANT.bind((), (value.tobytes(), n.dtype, n.shape))


def _all_scalar_constants(n: Node) -> bool:
    return n.op is not check_index and all(
        x.op is CONSTANT and not x.shape and x.value is not None for x in n.inputs
    )


def _keep(n: Node, x: Node, *others: Node) -> Node:
    return broadcast(x, n.shape)


def _is_ordinary(x: Node) -> bool:
    value = uniform_value(x)
    return value is not None and value != 0 and bool(np.isfinite(value))


def _has_exact_reciprocal(n: Node, x: Node, y: Node) -> bool:
    value = uniform_value(y) if KIND[n.dtype] == "f" else None
    return (
        value is not None and 2.0**-14 <= abs(value) <= 2.0**14 and abs(math.frexp(value)[0]) == 0.5
    )


def _is_real(n: Node, *_: Node) -> bool:
    return KIND[n.dtype] != "c"  # (inf + 0j) * 1 has a NaN in it


def _is_exact(n: Node, *_: Node) -> bool:
    return n.dtype not in INEXACT


def _both_ways(
    name: str, op: Primitive, other: Any, replace: Any, when: Any, but: Any = None
) -> list[Rule]:
    """A rule for a commutative primitive. Its functions get `x` and then any other name."""
    return [
        Rule(name, (op, "x", other), replace, when, but),
        Rule(
            name,
            (op, other, "x"),
            lambda n, *xs: replace(n, *xs[::-1]),
            lambda n, *xs: when(n, *xs[::-1]),
            but,
        ),
    ]


ARITHMETIC = [
    Rule(
        "compute before broadcasting",
        (Elementwise,),
        _before_broadcasting,
        lambda n: any(x.op is broadcast for x in n.inputs),
    ),
    # NumPy works these out, so an elementary function may differ in its last bits.
    Rule("fold constants", (Elementwise,), _fold, _all_scalar_constants),
    *(
        rule
        for product in (mul_no_nan, chain)
        for rule in _both_ways(
            "no zero to guard",
            product,
            "c",
            lambda n, x, c: multiply(*n.inputs),
            lambda n, x, c: _is_ordinary(c),
        )
    ),
    # The sign of this zero is a derivative's, and means nothing.
    *_both_ways(
        "a zero stays zero",
        mul_no_nan,
        0,
        lambda n, x: zeros(*n.type),
        lambda n, x: True,
        "signs of zeros",
    ),
    Rule("a zero stays zero", (chain, 0, "x"), lambda n, x: zeros(*n.type), but="signs of zeros"),
    *_both_ways("times one", multiply, 1, _keep, _is_real),
    *_both_ways("integer plus zero", add, 0, _keep, _is_exact),
    Rule("integer minus zero", (subtract, "x", 0), _keep, _is_exact),
    Rule(
        "divide by a power of two",
        (divide, "x", "y"),
        lambda n, x, y: multiply(x, divide(1, y)),
        _has_exact_reciprocal,
    ),
    Rule(  # as in the norm of an outer product
        "a square has no sign",
        (multiply, (add, "x", 0), "y"),
        lambda n, x, y: broadcast(multiply(x, x), n.shape),
        lambda n, x, y: y is n.inputs[0] and _is_real(n),
    ),
    Rule("negate twice", (negative, (negative, "x")), _keep),
    Rule("add a negation", (add, "x", (negative, "y")), lambda n, x, y: subtract(x, y)),
    Rule("always true", (where, 1, "x", "y"), _keep),
    Rule("always false", (where, 0, "x", "y"), lambda n, x, y: _keep(n, y)),
]


def _terms(n: Node, x: Node) -> int:
    return size_hint(math.prod(x.shape[axis] for axis in n.params[0]))


def _from_zero(total: Node) -> Node:
    return add(total, 0)  # a sum starts from +0, which shows if every term is -0


def _unroll(n: Node, x: Node) -> Node:
    axes, terms = n.params[0], []
    for place in itertools.product(*(range(x.shape[axis]) for axis in axes)):
        window = list(whole(keep_dims(x.shape, axes)))
        for axis, index in zip(axes, place, strict=True):
            window[axis] = (index, 1, 1)
        terms.append(reshape(slice_(x, window), without(x.shape, axes)))
    assert isinstance(n.op, Reduce)
    if n.op.combine is multiply and not _is_real(n):  # a product starts from 1, which shows too
        terms[0] = multiply(1, terms[0])
    total = reduce(n.op.combine, terms)
    return _from_zero(total) if n.op.combine is add else total


def _is_masked_matmul(n: Node, a: Node, b: Node) -> bool:
    shape, sides = n.inputs[0].shape, [1, 1, 1, 1]  # depth, columns, rows, and a stack
    left, right = ((1,) * (len(shape) - x.ndim) + x.shape for x in (a, b))
    for axis, size in enumerate(shape):
        side = 0 if axis in n.params[0] else 1 if left[axis] == 1 else 2 + (right[axis] != 1)
        sides[side] *= size_hint(size)
    is_large = min(sides[0] // 2, *sides[1:3]) > tuning.SHORT  # the repair passes over the result
    return is_large and math.prod(sides) >= tuning.MIN_GEMM and n.dtype in (float32, float64)


def _sum_then_repair(n: Node, a: Node, b: Node) -> Node:
    (axes,), fast = n.params, sum_(multiply(a, b), n.params[0])
    again = sum_if(reshape(isnan(fast), keep_dims(n.inputs[0].shape, axes)), n.inputs[0], axes)
    return where(isnan(fast), reshape(again, n.shape), fast)


REDUCTIONS = [
    Rule(  # as in the gradient of a matmul that is written as a sum of products
        "a sum of guarded products is a matmul",
        (sum_, (chain, "a", "b")),
        _sum_then_repair,
        _is_masked_matmul,
        but="rounding",
    ),
    Rule(
        "unroll a short reduction",
        (Reduce, "x"),
        _unroll,
        lambda n, x: (
            _terms(n, x) == 1
            or (0 < _terms(n, x) <= tuning.SHORT < size_hint(n.size) and n.dtype not in HALF)
        ),
        but="rounding",
    ),
    Rule("accumulate one", (Cumulative, "x"), _keep, lambda n, x: x.shape[n.params[0]] == 1),
    Rule(
        "sort one",
        (Sort, "x"),
        lambda n, x: zeros(*n.type) if n.op is argsort else _keep(n, x),
        lambda n, x: x.shape[n.params[0]] == 1,
    ),
    Rule(
        "outer product",
        (matmul, "a", "b"),
        lambda n, a, b: _from_zero(multiply(a, b)),
        lambda n, a, b: a.shape[-1] == 1,
        but="rounding",
    ),
    Rule(
        "contract halves in float32",
        (matmul, "a", "b"),
        lambda n, a, b: cast(matmul(cast(a, float32), cast(b, float32)), n.dtype),
        lambda n, a, b: n.dtype in HALF,
    ),
]

RULES = [*EMPTY, *VIEWS, *ARITHMETIC, *REDUCTIONS]
