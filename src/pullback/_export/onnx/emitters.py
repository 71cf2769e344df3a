"""The ONNX nodes for each primitive that decomposition leaves, but for loops and branches."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._export.capture import locate, refuse
from pullback._export.onnx.graph import LOOP_HEAD, GraphBuilder, find_carrier
from pullback._export.rewrites import describe_step
from pullback._ir.node import Node, uniform_value
from pullback._ir.sizes import Size, size_hint
from pullback._primitives.reductions import identity
from pullback._primitives.views import inverse, without
from pullback._support.dtypes import (
    HALF,
    KIND,
    DType,
    bool_,
    extremes,
    float32,
    float64,
    int32,
    int64,
    uint64,
)

Emitter = Callable[..., str]  # from the graph, the node, and the names of its inputs
_SAME = "add abs ceil floor round sign sqrt exp log sin cos tanh pow equal less where"
_SINGLE = "tan sinh cosh asin acos atan asinh acosh atanh erf"  # which onnxruntime lacks in float64
_NAMES = {name: name.capitalize() for name in f"{_SAME} {_SINGLE}".split()}
_NAMES |= {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg"}
_NAMES |= {"less_equal": "LessOrEqual", "maximum": "Max", "minimum": "Min", "logistic": "Sigmoid"}
_NAMES["matmul"] = "MatMul"
_BITWISE = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "bitwise_invert": "Not"}
_EXACT = "Where", "Max", "Min", "Neg", "Abs", "Gather", "Relu"  # they need no rounding
_LOWEST = -(1 << 63)


def _order(g: GraphBuilder, x: str, dtype: DType) -> str:
    """Carriers that compare as their values do. It is its own inverse."""
    return g.add("BitwiseXor", x, g.constant(_LOWEST)) if dtype is uint64 else x


def _restore_nans(g: GraphBuilder, n: Node, x: str, y: str, attributes: dict[str, Any]) -> str:
    """MaxPool may skip a NaN. One quick pass shows whether there is any."""

    def repair(inner: GraphBuilder) -> list[str]:
        marks = inner.add("MaxPool", inner.cast(inner.add("IsNaN", x), float32), **attributes)
        return [inner.add("Where", inner.cast(marks, bool_), inner.constant(math.nan, float32), y)]

    has_nan = g.add("IsNaN", g.add("ReduceSum", x, keepdims=0))
    return g.choose(has_nan, repair, lambda _: [y], [n.type])[0]


def _apply(g: GraphBuilder, n: Node, op: str, *xs: str, **attributes: Any) -> str:
    dtype = n.inputs[-1].dtype
    if op in ("Less", "LessOrEqual"):
        xs = tuple(_order(g, x, dtype) for x in xs)
    if op == "Div" and dtype is uint64:
        return g.carry(g.add(op, *(g.settle(x, dtype) for x in xs)), dtype)
    if op == "Sub" and KIND[dtype] == "f" and size_hint(n.inputs[1].size) < size_hint(n.size):
        op, xs = "Add", (xs[0], g.add("Neg", xs[1]))  # which a runtime folds into a Conv
    if op == "MatMul" and dtype is bool_:
        return g.cast(g.add(op, *(g.cast(x, int64) for x in xs)), bool_)
    y = g.add(op, *xs, **attributes)
    if op == "MaxPool":
        return _restore_nans(g, n, xs[0], y, attributes)
    return y if op in _EXACT else g.round(y, n.dtype)


def _constant(g: GraphBuilder, n: Node) -> str:
    if n.value is not None:
        return g.constant(n.value.astype(carrier := find_carrier(n.dtype)), carrier)
    if type(size := n.params[0]) is not Size or n.dtype is int64:
        return g.scalar(size)
    return g.round(g.cast(g.scalar(size), find_carrier(n.dtype)), n.dtype)


def fill(g: GraphBuilder, n: Node, value: Any = 0) -> str:
    return g.add("Expand", g.constant(value, find_carrier(n.dtype)), g.vector(n.shape))


def _iota(g: GraphBuilder, n: Node) -> str:
    count, start, step = n.params
    steps = g.add("Range", *map(g.scalar, (0, count, 1)))
    steps = steps if step == 1 else g.add("Mul", steps, g.scalar(step))
    return steps if start == 0 else g.add("Add", steps, g.scalar(start))


def flip(g: GraphBuilder, x: str, axes: list[int]) -> str:
    ends = ([number] * len(axes) for number in (-1, _LOWEST))
    return g.add("Slice", x, *map(g.constant, (*ends, axes, [-1] * len(axes)))) if axes else x


def _slice(g: GraphBuilder, n: Node, x: str) -> str:
    """Slice clamps its ends in another way for a negative step, so those axes are flipped after."""
    cuts = [
        (first := start + min(step, 0) * (count - 1), first + abs(step) * count, axis, abs(step))
        for axis, (start, step, count) in enumerate(n.params[0])
        if count != n.inputs[0].shape[axis]
    ]
    x = g.add("Slice", x, *map(g.vector, zip(*cuts, strict=True))) if cuts else x
    return flip(g, x, [axis for axis, (_, step, _) in enumerate(n.params[0]) if step < 0])


def _pad(g: GraphBuilder, n: Node, _: str, new: str) -> str:
    pairs = list(zip(n.params[0], n.shape, strict=True))
    pads = *(start for (start, _, _), _ in pairs), *(size - a - b for (a, _, b), size in pairs)
    carrier = find_carrier(n.dtype)
    value = g.constant(np.asarray(uniform_value(n.inputs[0])).astype(carrier), carrier)
    return g.add("Pad", new, g.vector(pads), value)


def _convert(g: GraphBuilder, n: Node, x: str) -> str:
    source, carrier = n.inputs[0].dtype, find_carrier(n.dtype)
    if KIND[source] != "f" or KIND[n.dtype] == "f":
        x = g.settle(x, source) if source is uint64 and KIND[n.dtype] == "f" else x
        return g.round(g.cast(x, carrier), n.dtype)
    # A float saturates, and NaN gives 0.
    x, (low, high) = g.cast(x, float64), extremes(n.dtype)
    is_low, is_high = (
        g.add(op, x, g.constant(end, float64))
        for op, end in (("LessOrEqual", low), ("GreaterOrEqual", high))
    )
    is_outside = g.add("Or", g.add("IsNaN", x), g.add("Or", is_low, is_high))
    y = g.cast(
        g.add("Where", is_outside, g.constant(0, float64), x),
        uint64 if n.dtype is uint64 else carrier,
    )
    y = g.carry(y, uint64) if n.dtype is uint64 else y
    for is_beyond, end in ((is_low, low), (is_high, high)):
        y = g.add(
            "Where", is_beyond, g.constant(np.array(end, n.dtype).astype(carrier), carrier), y
        )
    return y


def _bitcast(g: GraphBuilder, n: Node, x: str) -> str:
    if "f" in (KIND[n.dtype], KIND[n.inputs[0].dtype]):
        refuse("ONNX", "the bits of a float, which `signbit` and random samples read", n)
    return _convert(g, n, x)


def _shift(g: GraphBuilder, n: Node, x: str, by: str) -> str:
    """BitShift is for unsigned types. A negative number is inverted around a shift to the right."""
    is_left, (x, by) = n.op.name == "bitwise_left_shift", (g.cast(y, int64) for y in (x, by))
    sign = g.constant(0)
    if not is_left and KIND[n.dtype] == "i":
        sign = g.add("Neg", g.cast(g.add("Less", x, sign), int64))
    operands = (
        g.cast(y, uint64)
        for y in (g.add("BitwiseXor", x, sign), g.add("BitwiseAnd", by, g.constant(63)))
    )
    moved = g.cast(g.add("BitShift", *operands, direction="LEFT" if is_left else "RIGHT"), int64)
    fits = g.add("Equal", g.add("BitwiseAnd", by, g.constant(-8 * n.dtype.itemsize)), g.constant(0))
    y = g.add("BitwiseXor", g.add("Where", fits, moved, g.constant(0)), sign)
    return g.round(g.cast(y, find_carrier(n.dtype)), n.dtype)


def _check_index(g: GraphBuilder, n: Node, index: str) -> str:
    size, lowest, failure = n.params
    is_bad = g.add(
        "Or", g.add("Less", index, g.scalar(lowest)), g.add("GreaterOrEqual", index, g.scalar(size))
    )
    zero = g.require(
        is_bad, f"{failure.message.format(index='?', size=size)}, at {locate(n.source)}"
    )
    wrapped = g.add(
        "Where", g.add("Less", index, g.constant(0)), g.add("Add", index, g.scalar(size)), index
    )
    return g.add("Add", wrapped, zero)


def _accumulate(g: GraphBuilder, n: Node, x: str, axis: int, rank: int) -> str:
    """The running results along an axis."""
    combine, carrier = n.op.combine, find_carrier(n.dtype)  # type: ignore[attr-defined]
    if n.dtype is bool_:
        is_any = combine.name in ("add", "maximum")
        counts = g.add("CumSum", g.cast(x if is_any else g.add("Not", x), int64), g.constant(axis))
        return g.add("Greater" if is_any else "Equal", counts, g.constant(0))
    if combine.name == "add":
        wide = float64 if KIND[n.dtype] == "f" else int64
        return g.round(g.cast(g.add("CumSum", g.cast(x, wide), g.constant(axis)), carrier), n.dtype)
    is_product = combine.name == "multiply"
    start = g.constant(np.array(identity(combine, n.dtype), n.dtype).astype(carrier), carrier)
    x, start = (y if is_product else _order(g, y, n.dtype) for y in (x, start))
    x = g.add("Transpose", x, perm=(order := (axis, *without(range(rank), [axis]))))

    def step(inner: GraphBuilder, inputs: list[str]) -> list[str]:
        pair = inputs[2], inner.add("Gather", x, inputs[0], axis=0)
        if is_product or KIND[n.dtype] == "f":
            return [inputs[1], *[inner.add(_NAMES[combine.name], *pair)] * 2]
        stays = inner.add("Less" if combine.name == "minimum" else "Greater", *pair)
        return [inputs[1], *[inner.add("Where", stays, *pair)] * 2]

    row = (None,) * (rank - 1), n.dtype
    body = g.make_subgraph([*LOOP_HEAD, row], [LOOP_HEAD[1], row, row], step)
    count = g.add("Squeeze", g.read_size(x, 0))
    start = g.add("Expand", start, g.add("Shape", x, start=1))
    _, y = g.add_many("Loop", [count, "", start], 2, body=body)
    y = g.add("Transpose", g.add("Reshape", y, g.add("Shape", x), allowzero=1), perm=inverse(order))
    return g.round(y, n.dtype) if is_product else _order(g, y, n.dtype)


def _reduce(g: GraphBuilder, n: Node, x: str) -> str:
    (axes,), name = n.params, n.op.combine.name  # type: ignore[attr-defined]
    op = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}[name]

    def reduce(op: str, y: str) -> str:
        return g.add(f"Reduce{op}", y, g.constant(axes), keepdims=0)

    def is_any(y: str) -> str:
        return g.add("Greater", reduce("Max", g.cast(y, int32)), g.constant(0, int32))

    if n.dtype is bool_:
        return is_any(x) if op in ("Sum", "Max") else g.add("Not", is_any(g.add("Not", x)))
    if KIND[n.dtype] == "f":
        y, nan = reduce(op, x), g.constant(math.nan, find_carrier(n.dtype))
        return (
            g.round(y, n.dtype)
            if op in ("Sum", "Prod")
            else g.add("Where", is_any(g.add("IsNaN", x)), nan, y)
        )
    if op in ("Max", "Min"):
        return _order(g, reduce(op, _order(g, x, n.dtype)), n.dtype)
    # onnxruntime would add and multiply integers as floats.
    for done, axis in enumerate(reversed(axes)):
        pads = g.constant([1, 0]), g.constant(int(op == "Prod"), find_carrier(n.dtype))
        running = _accumulate(
            g, n, g.add("Pad", x, *pads, g.constant([axis])), axis, n.inputs[0].ndim - done
        )
        x = g.add("Gather", running, g.constant(-1), axis=axis)
    return x


def _sort(g: GraphBuilder, n: Node, x: str) -> str:
    """TopK is stable, but leaves the place of NaN open."""
    (axis, descending, count), (shape, dtype) = n.params, n.inputs[0].type

    def find_order(keys: str, count: Any) -> str:
        return g.add_many("TopK", [keys, g.size(count)], 2, axis=axis, largest=int(descending))[1]

    if KIND[dtype] != "f":
        order = find_order(g.cast(x, int32) if dtype is bool_ else _order(g, x, dtype), count)
    elif dtype is not float64:  # in float64, infinity can make room for NaN above it
        keys = g.add("Min", g.cast(x, float64), g.constant(1e300, float64))
        order = find_order(
            g.add("Where", g.add("IsNaN", x), g.constant(math.inf, float64), keys), count
        )
    else:
        is_nan = g.add("IsNaN", x)
        first = find_order(g.add("Where", is_nan, g.constant(0, float64), x), shape[axis])
        second = find_order(g.add("GatherElements", g.cast(is_nan, int32), first, axis=axis), count)
        order = g.add("GatherElements", first, second, axis=axis)
    return order if n.op.name == "argsort" else g.add("GatherElements", x, order, axis=axis)


_EMITTERS: dict[str, Emitter] = {
    "onnx": lambda g, n, *xs: _apply(g, n, n.params[0], *xs, **dict(n.params[1])),
    "constant": _constant,
    "blank": fill,
    "iota": _iota,
    "reshape": lambda g, n, x: g.reshape(x, n.shape),
    "permute": lambda g, n, x: g.add("Transpose", x, perm=n.params[0]),
    "broadcast": lambda g, n, x: g.add("Expand", x, g.vector(n.shape)),
    "concat": lambda g, n, *xs: g.add("Concat", *xs, axis=n.params[0]),
    "slice": _slice,
    "update": _pad,
    "convert": _convert,
    "bitcast": _bitcast,
    "not_equal": lambda g, n, *xs: g.add("Not", g.add("Equal", *xs)),
    "check_index": _check_index,
    **dict.fromkeys(("bitwise_left_shift", "bitwise_right_shift"), _shift),
    **dict.fromkeys(("sum", "prod", "max", "min", "first_max"), _reduce),
    **dict.fromkeys(
        ("cumsum", "cumprod", "cummax", "cummin"),
        lambda g, n, x: _accumulate(g, n, x, n.params[0], n.ndim),
    ),
    **dict.fromkeys(("sort", "argsort"), _sort),
}


def emit_node(g: GraphBuilder, n: Node, inputs: list[str]) -> str:
    if (name := n.op.name) in _EMITTERS:
        return _EMITTERS[name](g, n, *inputs)
    if name in _BITWISE:
        return _apply(g, n, "Bitwise" * (n.dtype is not bool_) + _BITWISE[name], *inputs)
    if name not in _NAMES:
        refuse("ONNX", describe_step(n), n)
    if name in _SINGLE.split() and n.dtype not in (float32, *HALF):
        refuse("ONNX", f"{describe_step(n)} or its relatives in {n.dtype}", n, "Use float32.")
    return _apply(g, n, _NAMES[name], *inputs)
