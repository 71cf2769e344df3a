"""Gradient checks: marks on the places where the derivative rule of a decomposition may fail.

A mark changes no value. `_tensor/degeneracy` turns the marks of a whole derivative into one flag,
and where that is set, takes the derivative as a limit from nearby points. Reverse mode never
computes tangents, so a rule that needs to see its cotangents uses `audit`.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from pullback._ir.node import Node, Params, Primitive, Step, Tangents
from pullback._primitives.arithmetic import abs_, stop_gradient
from pullback._primitives.ruled import Ruled, attach_jvp
from pullback._primitives.views import all_batched

# From the cotangents and the operands, to cotangents that are marked.
Check = Callable[[Tangents, Sequence[Node]], Tangents]


class Hazard(Enum):
    """What the level of a mark measures. Unless said otherwise, a true or positive one is bad."""

    GAP = auto()  # the gaps that the rule divides by, relative to the largest value; small is bad
    SPECTRUM = auto()  # another fault of the spectrum: a cut, a rising rank, dependent vectors
    PIVOT = auto()  # a pivot of `qr` or `lu` is only rounding error
    GAUGE = auto()  # the relative slope of the loss along an arbitrary phase or basis
    FLOOR = auto()  # nothing: it marks a tolerance, which is 0 once zeros have been lifted


class Mark(Primitive):
    """The identity on its first input. The second is the level of the `Hazard` in its parameter."""

    def __call__(self, x: Node, level: Node, hazard: Hazard) -> Node:
        return self.bind((x, level), (hazard,))

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda x, _: x

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        return inputs[0]

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        tangent = tangents[0]
        for level in filter(None, (node.inputs[1], tangents[1])):
            tangent = tangent and self.bind((tangent, level), node.params)
        return tangent

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [cotangent if linear[1] else self.bind((cotangent, node.inputs[1]), node.params)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return self.bind(tuple(all_batched(inputs, batched)), params)


def magnitude(x: Node) -> Node:
    """`abs(x)`, whose tangent is the magnitude of that of `x`.

    So the tangent of a level that is made from sums and products of these is the level of the
    next derivative, and one mark serves every order.
    """
    return attach_jvp(_magnitude_of_tangent, [abs_(stop_gradient(x))], [x])[0]


def _magnitude_of_tangent(results: list[Node], operands: list[Node], seeds: Tangents) -> Tangents:
    return [seeds[1] and magnitude(seeds[1])]


class Audit(Ruled):
    """The identity on its first inputs, which are tangents. Its transpose runs a `Check`."""

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        return tangents[: params[1]]

    def transpose(self, node: Node, cotangent: Any, linear: Sequence[bool]) -> Tangents:
        check: Check = node.params[0]
        return check(cotangent, node.inputs[node.params[1] :])


mark, AUDIT = Mark("hazard"), Audit("audit")


def audit(check: Check, tangents: Sequence[Node], operands: Sequence[Node]) -> list[Node]:
    return AUDIT(*tangents, *map(stop_gradient, operands), params=(check, len(tangents)))
