"""Attention, which stays whole through reverse mode so that no pass stores its scores.

Both primitives start with the same inputs, which share their leading axes:

    queries (m, d), keys (n, d), values (n, e), a scale (), and limits (m,)

A query sees the keys below its limit. The last input, if the parameter is true, is a bias (m, n).

A weight of zero times anything is zero, so that a masked key may hold infinities and NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.interpreter import through_graph
from pullback._ir.node import Node, Params, Step, Tangents
from pullback._ir.program import Program
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    bitwise_invert,
    divide,
    equal,
    isnan,
    less,
    less_equal,
    maximum,
    mul_no_nan,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import swap_last
from pullback._primitives.elementary import exp
from pullback._primitives.extern import ExternCall
from pullback._primitives.fallback import masked_matmul, matmul_no_nan
from pullback._primitives.higher_order import Pullback, types_of
from pullback._primitives.linalg.matrices import as_column, per_matrix
from pullback._primitives.masks import Mask, select_masked
from pullback._primitives.reductions import max_, sum_
from pullback._primitives.views import iota, or_zeros
from pullback._transforms.autodiff import jvp

FEW_QUERIES = 6  # the kernel's SIMD lanes run along the queries; this few leave most idle


def _reciprocal(total: Node) -> Node:
    """A query that sees no key gives zeros."""
    return divide(1, where(equal(total, 0), math.inf, total))


def _apply_weight(weight: Node, x: Node) -> Node:
    """`weight * x`, where a zero weight discards `x`, so that no derivative meets a NaN in it."""
    return where(equal(weight, 0), 0, multiply(weight, x))


def _exponentials(scores: Node, shift: Node) -> Node:
    """A masked score may have an infinite tangent, which is discarded."""
    terms = exp(subtract(scores, shift))
    return where(equal(terms, 0), 0, terms)


def _scores(inputs: Sequence[Node], biased: bool) -> Node:
    q, k, _, factor, limits = inputs[:5]
    scores = masked_matmul(multiply(q, per_matrix(factor)), swap_last(k))
    if biased:
        bias, largest = inputs[-1], float(np.finfo(scores.dtype).max)
        scores = add(scores, bias)
        # A bias near the lowest number swallows any ordinary score, so it masks a NaN too.
        spoilt = bitwise_and(
            less_equal(bias, -largest / 2), bitwise_invert(less_equal(scores, bias))
        )
        scores = where(spoilt, bias, where(less(largest, scores), largest, scores))
    return where(less(iota(k.shape[-2]), as_column(limits)), scores, -math.inf)


def weights(inputs: Sequence[Node], biased: bool) -> list[Node]:
    """The softmax of the scores, with its shift and the sum that it divides by."""
    scores = _scores(inputs, biased)
    lowest = float(np.finfo(scores.dtype).min)
    shift = maximum(max_(stop_gradient(scores), [scores.ndim - 1]), lowest)
    terms = _exponentials(scores, as_column(shift))
    total = sum_(terms, [scores.ndim - 1])
    return [_apply_weight(terms, as_column(_reciprocal(total))), shift, total]


class FlashAttention(ExternCall):
    """A fused attention step. Its other rules come from its definition in plain primitives."""

    def definition(self, inputs: list[Node], biased: bool) -> list[Node]:
        raise NotImplementedError(self.name)

    def axes(self, biased: bool) -> tuple[list[str], list[str]]:
        """The last axes of each input, and of each result."""
        raise NotImplementedError(self.name)

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda *arrays: through_graph(lambda xs: self.definition(xs, *step.params), arrays)

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        program = Program.build(types_of(inputs), lambda xs: self.definition(xs, *params))
        return jvp(program, inputs, tangents)[1]

    def expansion(self, inputs: list[Node], params: Params) -> list[Node] | None:
        queries, empty = inputs[0].shape[-2], any(x.size == 0 for x in inputs)
        few = type(queries) is int and queries <= FEW_QUERIES
        return self.definition(inputs, *params) if few or empty else None

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        work: int = math.prod(inputs[0][:-1]) * inputs[1][-2] * (1 + inputs[0][-1] // 16)
        return work


_SHARED = ["md", "nd", "ne", "", "m"]


class AttentionForward(FlashAttention):
    """Gives the attended values, and the shift and the sum of each query's softmax."""

    def axes(self, biased: bool) -> tuple[list[str], list[str]]:
        return _SHARED + ["mn"] * biased, ["me", "m", "m"]

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        rows, dtype = inputs[4].shape, inputs[0].dtype
        return (((*rows, inputs[2].shape[-1]), dtype), (rows, dtype), (rows, dtype)), None

    def definition(self, inputs: list[Node], biased: bool) -> list[Node]:
        shares, *statistics = weights(inputs, biased)
        return [matmul_no_nan(shares, inputs[2]), *statistics]

    def influence(self, active: Mask, params: Params) -> Mask:
        return any(active), False, any(active)

    def pullback(
        self, inputs: list[Node], outputs: list[Node], active: Mask, params: Params
    ) -> Pullback | None:
        def back(cotangents: Tangents) -> Tangents:
            (out, shift, total), (to_out, _, to_total) = outputs, cotangents
            to_out = or_zeros(to_out, out)
            last = [out.ndim - 1]
            mean = sum_(multiply(to_out, out), last)
            # A query in the padding may give NaN. If nothing uses that, it must reach no key.
            unused = equal(sum_(abs_(to_out), last), 0)
            if to_total:
                mean = subtract(mean, mul_no_nan(to_total, total))
                unused = bitwise_and(unused, equal(to_total, 0))
            dead = bitwise_and(unused, isnan(mean))
            more = to_out, shift, where(dead, 0, _reciprocal(total)), where(dead, 0, mean)
            return select_masked(
                attention_backward(*inputs[:5], *more, *inputs[5:], params=params), active[:3]
            )

        return None if any(active[3:]) else back


class AttentionBackward(FlashAttention):
    """The cotangents of the queries, keys and values. Further inputs: that of the result, and for
    each query its shift, one over its sum, and the weighted mean of the cotangents of its weights.
    """

    def axes(self, biased: bool) -> tuple[list[str], list[str]]:
        return [*_SHARED, "me", "m", "m", "m"] + ["mn"] * biased, _SHARED[:3]

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return tuple(x.type for x in inputs[:3]), None

    def definition(self, inputs: list[Node], biased: bool) -> list[Node]:
        (q, k, v, of_scores), to_out = inputs[:4], inputs[5]
        shift, factor, mean = map(as_column, inputs[6:9])
        shares = _apply_weight(factor, _exponentials(_scores(inputs, biased), shift))
        to_scores = _apply_weight(shares, subtract(masked_matmul(to_out, swap_last(v)), mean))
        scaled = multiply(to_scores, per_matrix(of_scores))
        pairs = (scaled, k), (swap_last(scaled), q), (swap_last(shares), to_out)
        return [matmul_no_nan(*pair) for pair in pairs]


attention_forward, attention_backward = AttentionForward("attend"), AttentionBackward("attend_back")
