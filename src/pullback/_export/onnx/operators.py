"""Finding the operators that runtimes optimise, such as Conv and LayerNormalization."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from pullback._control.attention import attention_forward
from pullback._ir.node import Node, Params, Primitive, Step, Type, constant, uniform_value
from pullback._ir.program import replay
from pullback._ir.rewrite import Rule
from pullback._ir.sizes import Dim, Shape, larger
from pullback._primitives import gated
from pullback._primitives.arithmetic import add, equal, less, less_equal, multiply, where
from pullback._primitives.contraction import matmul, swap_last
from pullback._primitives.convolution import as_matmul, convolve, slides_of
from pullback._primitives.indexing import size_in
from pullback._primitives.moments import standardize
from pullback._primitives.reductions import Extreme, max_, sum_
from pullback._primitives.ruled import RULED
from pullback._primitives.softmax import log_softmax, softmax
from pullback._primitives.views import (
    broadcast,
    full,
    iota,
    move_axis,
    narrow,
    permute,
    reshape,
    update,
    whole,
    zeros,
)
from pullback._primitives.windows import Slide, windows
from pullback._support.dtypes import KIND, float32, working_type


class OnnxOperator(Primitive):
    """Parameters: the operator's name, its attributes, and the type of its result."""

    sized = (2,)

    def __call__(
        self, name: str, inputs: Sequence[Node], shape: Shape | None = None, **attributes: Any
    ) -> Node:
        shape = inputs[0].shape if shape is None else shape
        return self.bind(tuple(inputs), (name, tuple(attributes.items()), shape, inputs[0].dtype))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return params[2], params[3]


operator = OnnxOperator("onnx")
_GELUS = {gated.gelu: "none", gated.tanh_gelu: "tanh"}


def _is_single(x: Node) -> bool:
    """Whether it is computed in float32, for which alone onnxruntime has some operators."""
    return KIND[x.dtype] == "f" and working_type(x.dtype) is float32


def _unbroadcast(x: Node) -> Node:
    return _unbroadcast(x.inputs[0]) if x.op is broadcast else x


def _attend(q: Node, k: Node, v: Node, *others: Node) -> Node:
    """A query that sees no key gives zeros, where Softmax would give NaN."""
    (factor, limits, *masks), last = map(_unbroadcast, others), q.ndim - 1
    scores = matmul(
        multiply(q, reshape(factor, (*factor.shape, 1, 1)) if factor.ndim else factor), swap_last(k)
    )
    if size_in(limits) != k.shape[-2]:
        is_seen = less(iota(k.shape[-2]), reshape(limits, (*limits.shape, 1)))
        masks = [where(is_seen, masks[0] if masks else constant(0, q.dtype), -math.inf)]
    if not masks:
        return matmul(operator("Softmax", [scores], axis=last), v)
    mask = masks[0] if masks[0].ndim else reshape(masks[0], (1,))
    is_blind = equal(max_(mask, [mask.ndim - 1], True), -math.inf)
    weights = operator("Softmax", [add(scores, where(is_blind, 0, mask))], axis=last)
    return multiply(matmul(weights, v), where(is_blind, constant(0, q.dtype), 1))


def _normalizes_layer(x: Node, rest: Sequence[Node], axes: Sequence[int]) -> bool:
    count, eps = map(uniform_value, [*rest, x, x][:2])
    is_plain = len(rest) == 2 and count == math.prod(x.shape[axis] for axis in axes)
    return (
        is_plain and _is_single(x) and bool(eps) and eps > 0 and axes[:1] == (x.ndim - len(axes),)
    )


def keep_composites(step: Step, operands: list[Node]) -> Any:
    """Before they are expanded into formulas."""
    op, params = step.op, step.params
    if op in (softmax, log_softmax) and len(params[0]) == 1:
        return operator("Softmax" if op is softmax else "LogSoftmax", operands, axis=params[0][0])
    if op is standardize and _normalizes_layer(x := operands[0], operands[1:], params[0]):
        axis, eps = params[0][0], float(uniform_value(operands[2]))
        return operator(
            "LayerNormalization", [x, full(x.shape[axis:], 1, x.dtype)], axis=axis, epsilon=eps
        )
    if (
        op is RULED
        and type(params[0]) is gated.Gated
        and params[0] in _GELUS
        and _is_single(operands[1])
    ):
        return [operator("Gelu", operands[1:], approximate=_GELUS[params[0]])]
    if op is attention_forward:
        first, *statistics = attention_forward.definition(operands, *params)
        return [_attend(*operands) if all(x.size != 0 for x in operands) else first, *statistics]
    return replay(step, operands)


def _find_padding(length: Dim, size: Dim, slide: Slide) -> int | None:
    """After an axis, so that Conv has the slide's count at every length."""
    if type(size) is not int or type(slide.before) is not int or slide.before < 0:
        return None
    spare = length + slide.before - (span := (size - 1) * slide.dilation + 1)
    order = slide.before, *range(span + slide.stride + slide.before)
    return next((x for x in order if (spare + x) // slide.stride + 1 == slide.count), None)


def _pad_to_reach(x: Node, axis: int, size: Dim, slide: Slide) -> Node:
    start, reach = larger(slide.before, 0), slide.reach(size)
    length = larger(start - slide.before + reach, start + x.shape[axis])
    shape, place = list(x.shape), list(whole(x.shape))
    shape[axis], place[axis] = length, (start, 1, x.shape[axis])
    return narrow(update(zeros(shape, x.dtype), x, place), axis, start - slide.before, reach)


def _convolve(n: Node, x: Node, kernel: Node) -> Node:
    """Leading axes become groups."""
    slides, first = slides_of(n.params), n.ndim - len(n.params[0])
    groups, pads = math.prod(stack := x.shape[: first - 2]), list[tuple[int, int]]()
    if not _is_single(n) or len(slides) > 3 or type(groups) is not int or x.size == 0:
        return permute(*as_matmul(x, range(x.ndim), kernel, slides, permute))
    for axis, slide in enumerate(slides, first):
        if (after := _find_padding(x.shape[axis], kernel.shape[axis], slide)) is None:
            x = _pad_to_reach(x, axis, kernel.shape[axis], slide)
        pads.append((0, 0) if after is None else (slide.before, after))
    (batch, channels), out, counts = x.shape[first - 2 : first], n.shape[first - 1], n.shape[first:]
    x = reshape(move_axis(x, first - 2, 0), (batch, groups * channels, *x.shape[first:]))
    y = operator(
        "Conv",
        [x, reshape(kernel, (groups * out, channels, *kernel.shape[first:]))],
        (batch, groups * out, *counts),
        group=groups,
        strides=tuple(slide.stride for slide in slides),
        dilations=tuple(slide.dilation for slide in slides),
        pads=tuple(pair[side] for side in range(2) for pair in pads),
    )
    return move_axis(reshape(y, (batch, *stack, out, *counts)), 0, first - 2)


def _find_pool(n: Node) -> tuple[Node, list[Params]] | None:
    """The input of a reduction over windows along all spatial axes, and those windows."""
    x, found = n.inputs[0], list[Params]()
    while x.op is windows and x.params[0] == 2 + len(found):
        found.append(x.params[1:])
        x = x.inputs[0]
    is_plain = all(
        type(number) is int and number > 0 for _, *numbers in found for number in numbers
    )
    fits = 0 < len(found) == x.ndim - 2 <= 3 and n.params[0] == tuple(range(3, 2 * x.ndim - 2, 2))
    is_known = n.op is sum_ or n.op.combine is max_.combine  # type: ignore[attr-defined]
    return (x, found) if fits and is_plain and is_known and _is_single(n) else None


def _pool(n: Node) -> Node:
    x, found = _find_pool(n) or (n, [])
    for axis, (count, stride, size, dilation) in enumerate(found, 2):
        if (x.shape[axis] - (size - 1) * dilation - 1) // stride + 1 != count:
            x = narrow(x, axis, 0, Slide(count, stride, dilation, 0).reach(size))
    _, strides, sizes, dilations = zip(*found, strict=True)
    name = "AveragePool" if n.op is sum_ else "MaxPool"
    y = operator(name, [x], n.shape, kernel_shape=sizes, strides=strides, dilations=dilations)
    return multiply(y, math.prod(sizes)) if n.op is sum_ else y


def _takes_affine(count: int, n: Node, x: Node, y: Node) -> bool:
    """Whether `y` can be the scale of the layer norm `x`, or with a `count` of 1 its bias."""
    if x.op is not operator or x.params[0] != "LayerNormalization" or len(x.inputs) > 2:
        return False
    return y.shape == x.inputs[1].shape and (count == 1 or uniform_value(x.inputs[1]) == 1)


def _add_affine(count: int, n: Node, x: Node, y: Node) -> Node:
    return operator.bind((*x.inputs[: 1 + count], y), x.params)


def _multiplies_rows(n: Node, a: Node, b: Node) -> bool:
    return KIND[n.dtype] == "f" and b.ndim == 2 < n.ndim and n.shape[-1] == b.shape[1]


OPERATORS = [
    Rule("Conv", (convolve, "x", "kernel"), _convolve),
    *(Rule("pool", (op,), _pool, _find_pool) for op in (sum_, Extreme)),
    *(
        Rule("affine", (op, "x", "y"), partial(_add_affine, count), partial(_takes_affine, count))
        for count, op in enumerate((multiply, add))
    ),
    Rule(
        "Relu",
        (where, (less_equal, "x", 0), 0, "y"),
        lambda n, x, y: operator("Relu", [x]),
        lambda n, x, y: x is y and x.shape == n.shape and KIND[n.dtype] == "f",
    ),
    Rule(  # runtimes fuse what follows a MatMul, but not across a Reshape
        "MatMul of any rank",
        (reshape, (matmul, "a", "b")),
        lambda n, a, b: operator("MatMul", [reshape(a, (*n.shape[:-1], b.shape[0])), b], n.shape),
        _multiplies_rows,
    ),
]
