"""What all elementwise primitives share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import (
    SATURATED_COST,
    Node,
    Params,
    Primitive,
    Step,
    Tangents,
    Type,
    constant,
)
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.source import here
from pullback._primitives.views import broadcast, raise_rank
from pullback._support import dtypes
from pullback._support.dtypes import HALF, KIND, DType

Rule = Callable[..., Node]
_new = object.__new__


class Elementwise(Primitive):
    """Applies one function at each position of its broadcast inputs, which share a type.

    `kinds` are the kinds of type that it takes, and `result` maps that type to the result's.
    `jvp` has one rule for each input, `(tangent, result, *inputs)`, which gives that input's
    share of the result's tangent; with no rules it is piecewise constant. `transpose` has a
    rule `(cotangent, *inputs)` for each input that it is linear in.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        kinds: str,
        jvp: Sequence[Rule | None] = (),
        transpose: Sequence[Rule] = (),
        result: Callable[[DType], DType] | None = None,
    ) -> None:
        super().__init__(name)
        self.function, self.kinds, self.result = function, kinds, result
        self.shares, self.adjoints = jvp, transpose
        self.smooth, self.may_shrink = bool(jvp), result is not None

    def __call__(self, *operands: Any) -> Node:
        """Apply it to nodes, and to Python numbers, which take the nodes' type."""
        dtype = next(x.dtype for x in operands if isinstance(x, Node))
        return self.bind(
            tuple([x if isinstance(x, Node) else constant(x, dtype) for x in operands])
        )

    def on_floats(self, a: Node, b: Any = None, swapped: bool = False) -> Node:
        """A fast `bind` for one or two operands of a type that it takes. `b` may be a number.

        Most eager operations come here, so it builds the node inline. It reads the user's line at a
        fixed stack depth, so only the function that the user called may call it.
        """
        source, shape, dtype = here(3), a.shape, a.dtype
        if b is None:
            inputs: tuple[Node, ...] = (a,)
            flags, cost = a.flags, a.pending_cost + 1
        else:
            if type(b) is float or type(b) is int:
                number, node = source.literal
                if number is not b or node.dtype is not dtype:
                    source.literal = b, (node := constant(b, dtype))
                b = node
            inputs = (b, a) if swapped else (a, b)
            if (b.shape and b.shape != shape) or (b.device and b.device is not a.device):
                return self.bind(inputs)
            flags, cost = a.flags | b.flags, a.pending_cost + b.pending_cost + 1
        if self.result or not self.smooth:
            return self.bind(inputs)
        node = _new(Node)
        node.op, node.inputs, node.params = self, inputs, ()
        node.shape, node.dtype, node.device = shape, dtype, a.device
        node.source, node.value = source, None
        node.flags, node.pending_cost = (
            flags,
            cost if cost < SATURATED_COST else SATURATED_COST,
        )
        return node

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        shape, dtype = inputs[0].shape, inputs[-1].dtype
        for x in inputs:
            if x.shape != shape and x.shape:
                shape = broadcast_shapes(self.name, shape, x.shape) if shape else x.shape
        if KIND[dtype] not in self.kinds:
            shapes = " and ".join(str(x.shape) for x in inputs)
            raise TypeError(f"{self.name}: not defined for {dtype} (given shape {shapes})")
        return shape, self.result(dtype) if self.result else dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        function, dtype, params = self.function, step.dtype, step.params
        if dtype in HALF:
            return lambda *xs: function(*params, *map(_widen, xs)).astype(dtype)
        return (lambda *xs: function(*params, *xs)) if params else function

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        total = None
        for share, tangent in zip(self.shares, tangents, strict=True):
            if share and tangent is not None:
                part = share(tangent, node, *node.inputs)
                total = part if total is None else add(total, part)
        return total and broadcast(total, node.shape)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        if not self.adjoints or any(linear[len(self.adjoints) :]):
            return super().transpose(node, cotangent, linear)
        rules = zip(self.adjoints, linear, strict=False)
        return [adjoint(cotangent, *node.inputs) if wanted else None for adjoint, wanted in rules]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        pairs = list(zip(inputs, batched, strict=True))
        ndim = 1 + max(x.ndim - has for x, has in pairs)
        return self.bind(tuple(raise_rank(x, ndim) if has else x for x, has in pairs), params)


def _widen(x: Any) -> Any:
    return x.astype(dtypes.float32) if x.dtype in HALF else x


def same(tangent: Node, *rest: Node) -> Node:
    """The rule that passes a tangent or cotangent through."""
    return tangent


# Defined here because every jvp rule sums its terms with it.
add: Elementwise = Elementwise("add", np.add, "biufc", [same, same], [same, same])
