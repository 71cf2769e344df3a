"""Contracting a network of tensors pair by pair, as matmuls of views.

The compiler reads the left operand of a matmul through any permutation, and copies the right
one if it must. So the larger tensor goes on the left, its labels keep their order in memory,
and each result stays in the order that its matmul gives.
"""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from pullback._array.einsum.equation import Labels
from pullback._ir.node import Node
from pullback._ir.sizes import Shape
from pullback._primitives.contraction import matmul
from pullback._primitives.views import permute, reshape


class _Labelled(NamedTuple):
    node: Node
    labels: Labels

    def sizes(self, labels: Sequence[int]) -> Shape:
        return tuple(self.node.shape[self.labels.index(label)] for label in labels)

    def group(self, *groups: Sequence[int]) -> Node:
        """With one axis for each group of labels."""
        order = (self.labels.index(label) for group in groups for label in group)
        return reshape(permute(self.node, order), (math.prod(self.sizes(g)) for g in groups))


def _pair(a: _Labelled, b: _Labelled, kept: Container[int]) -> _Labelled:
    if all(type(x.node.size) is int for x in (a, b)) and a.node.size < b.node.size:
        a, b = b, a
    stack = [label for label in a.labels if label in b.labels and label in kept]
    summed = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    product = matmul(a.group(stack, rows, summed), b.group(stack, summed, columns))
    shape = (*a.sizes(stack + rows), *b.sizes(columns))
    return _Labelled(reshape(product, shape), (*stack, *rows, *columns))


def contract_network(
    operands: Sequence[Node],
    labels: Sequence[Labels],
    output: Labels,
    path: Sequence[tuple[int, int]],
) -> Node:
    """Each step of `path` takes out two tensors, and puts their product at the end.

    No label repeats within a tensor, and each is on at least two, counting the output.
    """
    tensors = list(map(_Labelled, operands, labels))
    uses = Counter(label for own in (*labels, output) for label in own)
    for step in path:
        b, a = (tensors.pop(at) for at in sorted(step, reverse=True))
        uses.subtract(a.labels + b.labels)
        tensors.append(_pair(a, b, {label for label in a.labels if uses[label]}))
        uses.update(tensors[-1].labels)
    (last,) = tensors
    return permute(last.node, map(last.labels.index, output))
