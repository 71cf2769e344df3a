"""An ONNX model as a module."""

from functools import partial
from typing import Any

import pullback as pb
from pullback import nn
from pullback.onnx._reading import Reader
from pullback.onnx._roles import take_weights
from pullback.onnx._signature import Signature
from pullback.onnx._values import tensors


class Model(nn.Module):
    """What `pb.onnx.load` gives. Each weight is an attribute, under its name in the file."""

    def __init__(self, proto: Any, folder: str | None) -> None:
        self._graph = Reader(proto.functions, folder).model(proto)
        self._signature = Signature(proto.graph.input, set(self._graph.constants))
        for name, weight in take_weights(self._graph, set(dir(self))).items():
            setattr(self, name, weight)

    @property
    def input_specs(self) -> dict[str, pb.Spec | None]:
        """Each input that has no default, or None for one that is no tensor of known rank."""
        return self._signature.specs()

    @property
    def output_names(self) -> list[str]:
        return list(self._graph.outputs)

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = self._graph.run(self._signature.bind(args, kwargs), {}, partial(getattr, self))
        # New handles, so that assigning to an output changes no input or weight.
        return tuple(pb.tree.map(pb.copy, tensors(result)) for result in results)

    def extra_repr(self) -> str:
        return f"({', '.join(self.input_specs)}) -> ({', '.join(self.output_names)})"
