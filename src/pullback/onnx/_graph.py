"""A graph that has been read, and the interpreter that turns it into tensor operations."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pullback.onnx._registry import LOWERINGS
from pullback.onnx._symbolic import fold_shapes
from pullback.onnx._values import Narrow, frozen

# Those that may change the element type of a `Narrow` first input. All others only move it.
_CONVERTERS = frozenset(
    [
        "Cast",
        "CastLike",
        "DequantizeLinear",
        "IsInf",
        "IsNaN",
        "OptionalHasElement",
        "QLinearMatMul",
        "Shape",
        "Size",
    ]
)

Weights = Callable[[str], Any]


class Node:
    """An operator with its arguments. If it has no lowering, `body` gives a graph to run."""

    body: Callable[[list[Any]], Graph] | Graph | None = None
    generator: str | None = None  # the module's attribute that stands for its `seed`

    def __init__(self, operator: str, name: str, inputs: list[str], outputs: list[str]) -> None:
        self.operator, self.inputs, self.outputs = operator, inputs, outputs
        self.label = f"the {operator} node {name or next(filter(None, outputs), '')!r}"
        self.attributes: dict[str, Any] = {}
        self.graphs: dict[str, Graph] = {}

    def reads(self) -> set[str]:
        return {*filter(None, self.inputs)}.union(*(g.free for g in self.graphs.values()))

    def run(self, values: Mapping[str, Any], weights: Weights) -> Sequence[Any]:
        inputs = [values[name] if name else None for name in self.inputs]
        if self.body:
            graph = self.body if isinstance(self.body, Graph) else self.body(inputs)
            return graph.run(dict(zip(graph.inputs, inputs, strict=False)), {}, weights)
        closures = {name: Closure(g, values, weights) for name, g in self.graphs.items()}
        if not closures and (results := fold_shapes(self.operator, inputs, self.attributes)):
            return results
        seed = {"seed": weights(self.generator)} if self.generator else {}
        results = LOWERINGS[self.operator](inputs, self.attributes | closures | seed)
        first = inputs[0] if inputs else None
        converts = self.operator.rpartition(".")[2] in _CONVERTERS  # in any domain
        if isinstance(first, Narrow) and not converts and not closures:
            return [x if isinstance(x, Narrow | list) else Narrow(x, first.dtype) for x in results]
        return results


class Graph:
    """Nodes in the order to run them. It never changes, so copies of a model share it."""

    def __init__(self, inputs: list[str], outputs: list[str], nodes: list[Node]) -> None:
        self.inputs, self.outputs, self.nodes = inputs, outputs, nodes
        self.constants: dict[str, Any] = {}
        self.weights: dict[str, tuple[str, Any]] = {}  # the module's attribute, and a narrow type
        self.types: list[Any] = []  # what is declared of the outputs
        self.free: set[str] = set()  # the names that it takes from the graphs around it
        last = {name: at for at, node in enumerate(nodes) for name in node.reads()}
        self._spent: list[list[str]] = [[] for _ in nodes]
        for name in last.keys() - outputs:
            self._spent[last[name]].append(name)

    def __deepcopy__(self, memo: Any) -> Graph:
        return self

    def run(self, given: dict[str, Any], outer: Mapping[str, Any], weights: Weights) -> list[Any]:
        own: dict[str, Any] = dict.fromkeys(self.inputs) | self.constants
        for name, (key, narrow) in self.weights.items():
            own[name] = weights(key) if narrow is None else Narrow(weights(key), narrow)
        own |= given
        values = ChainMap(own, dict(outer)) if outer else own
        for node, spent in zip(self.nodes, self._spent, strict=True):
            try:
                results = node.run(values, weights)
                if any(node.outputs[len(results) :]):
                    raise ValueError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
            except Exception as error:
                _locate(error, node)
                raise
            own.update(zip(node.outputs, results, strict=False))
            for name in spent:  # so that a long graph runs in bounded memory
                own.pop(name, None)
        return [values[name] for name in self.outputs]


def _locate(error: Exception, node: Node) -> None:
    place = f"  in {node.label}"
    if error.args == (str(error),):
        error.args = (f"{error}\n{place}",)
    if not str(error).endswith(place):  # some, such as AxisError, do not show their `args`
        error.add_note(place)


class Closure:
    """The body of a branch or a loop, with the values around it."""

    def __init__(self, graph: Graph, values: Mapping[str, Any], weights: Weights) -> None:
        self.graph, self._weights = graph, weights
        self._outer = {name: frozen(values[name]) for name in graph.free}

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise ValueError(f"its body takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        given = dict(zip(self.graph.inputs, inputs, strict=True))
        return self.graph.run(given, self._outer, self._weights)
