"""The tensors that modules train."""

from typing import Any

from pullback._support.options import options
from pullback._support.pickling import pickles_as
from pullback._tensor.conversion import node_of
from pullback._tensor.placement import moved
from pullback._tensor.scope import detached, tracing
from pullback._tensor.tensor import Tensor


@pickles_as("pullback.nn.Parameter")
class Parameter(Tensor):
    """A tensor that a module trains. One that appears twice in a tree is one leaf."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        node = detached(node_of(data))
        self._node = moved("Parameter", node, node.device or options.device)
        self._scope = tracing.scope
        self._frozen = not requires_grad

    @property
    def requires_grad(self) -> bool:
        """Whether it is trained."""
        return not self._frozen
