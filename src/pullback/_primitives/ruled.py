"""Giving values a derivative other than that of the steps which made them."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._ir.node import Node, Params, Step, Tangents
from pullback._primitives.extern import ExternCall

# From the results, the operands, and the tangents of both, to the tangents of the results.
Rule = Callable[[list[Node], list[Node], Tangents], Tangents]


class Ruled(ExternCall):
    """The identity on its first inputs. Parameters: a jvp `Rule`, and the number of those inputs.

    The rule only runs when a derivative is taken, and must accept any leading axes.
    """

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return tuple(x.type for x in inputs[: params[1]]), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda *arrays: list(arrays[: step.params[1]])

    def expansion(self, inputs: list[Node], params: Params) -> list[Node]:
        return inputs[: params[1]]

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        rule: Rule = params[0]
        return rule(outputs, inputs[params[1] :], tangents)


RULED = Ruled("ruled")


def attach_jvp(rule: Rule, results: Sequence[Node], operands: Sequence[Node] = ()) -> list[Node]:
    return RULED(*results, *operands, params=(rule, len(results)))
