"""Finding the parameters in a tree, and their gradients in another."""

from collections.abc import Iterator, ValuesView
from typing import Any

from pullback._ir.node import describe
from pullback._support.dtypes import INEXACT
from pullback._support.pickling import pickles_as
from pullback._tensor.parameter import Parameter
from pullback._tensor.patterned import get_storage
from pullback._tensor.scope import identity
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import FlatTree, is_numeric, match_leaves, trainable
from pullback._tracing.payloads import patterns, payloads
from pullback._tracing.tree_checks import refuse_hidden
from pullback.tree import leaves_with_path


def as_tree(params: Any) -> Any:
    """`params` as a tree, even if it is an iterator such as `model.parameters()`."""
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def parameters(name: str, params: Any) -> list[Tensor]:
    """Each tensor in a tree that is trained or may be thawed later, once."""
    refuse_hidden(name, flat := FlatTree(params, is_numeric))
    found: dict[int, Tensor] = {}
    for leaf, trained in zip(flat.leaves, trainable(flat.structure), strict=True):
        if trained and not (isinstance(leaf, Tensor) and leaf.dtype in INEXACT):
            path = next(path for path, x in leaves_with_path(params) if get_storage(x) is leaf)
            shown = describe(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None
            raise TypeError(
                f"{name}: can only update floating tensors, but the parameter at "
                f"{list(path)} is {shown or type(leaf).__name__}"
            )
        if trained or isinstance(leaf, Parameter):
            found[identity(leaf)] = leaf
    return list(found.values())


@pickles_as("pullback.optim.Layout")
class Layout:
    """Where the gradient of each of `params` lies in a tree like `tree`."""

    def __init__(self, tree: Any, params: list[Tensor]) -> None:
        flat = FlatTree(tree, is_numeric)
        self.structure, self.classes = flat.structure, patterns(flat.structure)
        numbers = {identity(x): slot for slot, x in enumerate(params)}
        self.slots = [
            numbers.get(identity(leaf)) if isinstance(leaf, Tensor) else None
            for leaf in flat.leaves
        ]

    def gradients(self, name: str, grads: Any) -> Iterator[tuple[int, Any]]:
        """Each gradient in `grads`, after the number of its parameter."""
        leaves = payloads(name, self.classes, match_leaves(self.structure, grads, name), True)
        for slot, leaf in zip(self.slots, leaves, strict=True):
            if slot is not None and leaf is not None:
                yield slot, leaf
