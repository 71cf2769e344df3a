"""Checking that a user's function is linear, which transposing it takes for granted."""

from collections.abc import Sequence

from pullback._ir.node import Node, walk
from pullback._primitives.arithmetic import add, complex_, subtract, where
from pullback._primitives.indexing import scatter
from pullback._primitives.views import concat, is_blank, is_zero, update


def check_linear(inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
    """Transposing raises for a product of the inputs, but would drop a constant that is added."""
    linear = set(inputs)

    def refuse_constants(terms: Sequence[Node]) -> None:
        for x in terms:
            if not (x in linear or is_zero(x) or is_blank(x)):
                raise TypeError(
                    "linear_transpose: the function is not linear, since it adds a constant from "
                    f"{x.source.quote()}"
                )

    for node in walk(outputs):
        if not linear.isdisjoint(node.inputs):
            linear.add(node)
            if node.op in (add, subtract, complex_, concat, update, scatter, where):
                refuse_constants(node.inputs[node.op is where : 2 if node.op is scatter else None])
    refuse_constants(outputs)
