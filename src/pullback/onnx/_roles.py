"""Which initializers are trained, which are only stored, and which are constants."""

from collections.abc import Iterator
from typing import Any

import pullback as pb
from pullback import nn
from pullback._support.dtypes import INEXACT
from pullback.onnx._graph import Graph, Node
from pullback.onnx._registry import LOWERINGS
from pullback.onnx._values import SMALL, Narrow, element_type


class _Uses:
    """The names that reach an output as data, and those that some node takes as a setting."""

    def __init__(self, graph: Graph, known: dict[Graph, "_Uses"]) -> None:
        self.data, self.settings, self.statistics = set(graph.outputs), set[str](), set[str]()
        for node in reversed(graph.nodes):
            is_live = not self.data.isdisjoint(node.outputs)
            for name, is_data, is_setting in self._inputs(node, known):
                self.data.update([name] * (is_live and is_data))
                self.settings.update([name] * is_setting)
            if node.operator == "BatchNormalization":
                self.statistics.update(node.inputs[3:])
        known[graph] = self

    def _inputs(self, node: Node, known: dict[Graph, "_Uses"]) -> Iterator[tuple[str, bool, bool]]:
        for graph in () if node.body else node.graphs.values():
            inner = known.get(graph) or _Uses(graph, known)
            yield from ((name, name in inner.data, name in inner.settings) for name in graph.free)
        if isinstance(node.body, Graph):
            inner = known.get(node.body) or _Uses(node.body, known)
            for name, formal in zip(node.inputs, node.body.inputs, strict=False):
                yield name, formal in inner.data, formal in inner.settings
        elif node.body:
            yield from ((name, True, False) for name in node.inputs)
        elif node.operator in ("Identity", "Cast", "CastLike"):  # a setting under another name
            to = node.attributes.get("to")
            is_data = to is None or element_type(to) in INEXACT
            yield node.inputs[0], is_data, node.outputs[0] in self.settings
        else:
            for position, name in enumerate(node.inputs):
                slot = LOWERINGS[node.operator].slot(position)
                yield name, not (slot.is_setting or slot.is_unread), slot.is_setting


def take_weights(graph: Graph, taken: set[str]) -> dict[str, Any]:
    """Move the parameters and buffers out of the graphs, under names that are not `taken`."""
    known: dict[Graph, _Uses] = {}
    _Uses(graph, known)
    weights: dict[str, Any] = {}

    def keep(name: str, value: Any) -> str:
        while name in taken or name in weights:
            name += "_"
        weights[name] = value
        return name

    for each, uses in reversed(known.items()):
        for node in each.nodes:
            if (seed := node.attributes.get("seed")) is not None:
                node.generator = keep("generator", pb.random.Generator(hash(seed) % (1 << 64)))
        for name, value in list(each.constants.items()):
            array, narrow = value if isinstance(value, Narrow) else (value, None)
            is_weight = narrow is None and array.dtype in INEXACT and array.ndim > 0
            is_trained = is_weight and name in uses.data and name not in uses.settings
            if is_trained or array.size > SMALL or name in uses.statistics:
                weight = nn.Parameter(array) if is_trained else pb.asarray(array)
                each.weights[name] = keep(name, weight), narrow
                del each.constants[name]
    return weights
