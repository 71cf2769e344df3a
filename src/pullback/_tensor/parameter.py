"""The tensors that modules train."""

from typing import Any

from pullback._support.options import options
from pullback._support.pickling import pickles_as
from pullback._tensor.conversion import node_of
from pullback._tensor.placement import move_node
from pullback._tensor.scope import detach_node, tracing
from pullback._tensor.tensor import Tensor


@pickles_as("pullback.nn.Parameter")
class Parameter(Tensor):
    """A tensor that a module trains. One that appears twice in a tree is one leaf.

    Assign it to an attribute of a module. Any other tensor there is a buffer: it is saved, but not
    trained.

    Args:
        data: Its first value.
        requires_grad: False freezes it. To use `backward`, also put it on the tape with
            `requires_grad_()`.

    >>> layer = nn.Identity()
    >>> layer.scale = nn.Parameter(pb.ones(3))
    >>> [name for name, _ in layer.named_parameters()]
    ['scale']
    """

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        node = detach_node(node_of(data))
        self._node = move_node("Parameter", node, node.device or options.device)
        self._scope = tracing.scope
        self._frozen = not requires_grad

    @property
    def requires_grad(self) -> bool:
        """Whether it is trained."""
        return not self._frozen
