"""Warnings that depend on a tangent or a cotangent, for rules that have to drop a term.

A rule measures what it drops with `magnitude`, subtracts what would be negligible, and hands that
excess to `watch`. Reverse mode never computes tangents, so there `audit` does the measuring.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._graph.node import Node, Params, Primitive, Step, Tangents
from pullback._primitives.arithmetic import abs_, less, stop_gradient
from pullback._primitives.ruled import Ruled, ruled
from pullback._primitives.views import all_batched, broadcast
from pullback._transforms.warnings import WARN, warn_if

# From the cotangents and the operands, to cotangents that are watched.
Check = Callable[[Tangents, Sequence[Node]], Tangents]


def magnitude(x: Node) -> Node:
    """`abs(x)`, whose tangent is the magnitude of that of `x`.

    So the tangent of an excess that is made from sums and products of these is the excess of the
    next derivative, and one check serves every order.
    """
    return ruled(_magnitude_of_tangent, [abs_(stop_gradient(x))], [x])[0]


def _magnitude_of_tangent(results: list[Node], operands: list[Node], seeds: Tangents) -> Tangents:
    return [seeds[1] and magnitude(seeds[1])]


class Watch(Primitive):
    """Its first input, which warns if the excess is positive anywhere."""

    def __call__(self, x: Node, excess: Node, message: str) -> Node:
        return self.bind((x, broadcast(excess, x.shape)), (message,))

    def numpy(self, step: Step) -> Callable[..., Any]:
        warn = WARN.numpy(step)

        def watched(x: Any, excess: Any) -> Any:
            warn(excess > 0)
            return x

        return watched

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        return warn_if(less(0, inputs[1]), inputs[0], params[0])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        tangent = tangents[0]
        for excess in filter(None, (node.inputs[1], tangents[1])):
            tangent = tangent and self.bind((tangent, excess), node.params)
        return tangent

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [cotangent if linear[1] else self.bind((cotangent, node.inputs[1]), node.params)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return self.bind(tuple(all_batched(inputs, batched)), params)


class Audit(Ruled):
    """Its first inputs, which are tangents. Transposing it runs a `Check` on their cotangents."""

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        return tangents[: params[1]]

    def transpose(self, node: Node, cotangent: Any, linear: Sequence[bool]) -> Tangents:
        check: Check = node.params[0]
        return check(cotangent, node.inputs[node.params[1] :])


watch, AUDIT = Watch("watch"), Audit("audit")


def audit(check: Check, tangents: Sequence[Node], operands: Sequence[Node]) -> list[Node]:
    return AUDIT(*tangents, *operands, params=(check, len(tangents)))
