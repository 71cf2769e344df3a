"""Contracting with other operations in the place of the sum and the product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback._graph.dtypes import DType
from pullback._graph.node import Node
from pullback._primitives.arithmetic import add, minimum, multiply
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.reductions import Reduce, identity, max_, min_, sum_
from pullback._primitives.views import permute, reshape
from pullback._tensor.einsum.equation import Labels
from pullback._tensor.einsum.planning import Plan


class Semiring(NamedTuple):
    total: Reduce
    times: Elementwise

    def zero(self, dtype: DType) -> Any:
        return identity(self.total.combine, dtype) if self.times is add else 0


ORDINARY, BOOLEAN = Semiring(sum_, multiply), Semiring(max_, minimum)
SEMIRINGS = {
    None: ORDINARY,
    "max_plus": Semiring(max_, add),
    "min_plus": Semiring(min_, add),
    "max_times": Semiring(max_, multiply),
}


def _aligned(x: Node, own: Labels, labels: Labels) -> Node:
    """`x` with an axis for each of `labels`, of size 1 where it has none."""
    ordered = permute(x, (own.index(label) for label in labels if label in own))
    return reshape(ordered, (x.shape[own.index(label)] if label in own else 1 for label in labels))


def contract_in(semiring: Semiring, operands: Sequence[Node], plan: Plan) -> Node:
    """Each step is a reduction of a broadcast product, which compiles to one kernel."""
    tensors = list(zip(operands, plan.terms, strict=True))
    for step, kept in zip(plan.path, plan.products, strict=True):
        b, a = (tensors.pop(at) for at in sorted(step, reverse=True))
        labels = (*kept, *(label for label in a[1] if label not in kept))
        terms = semiring.times(_aligned(*a, labels), _aligned(*b, labels))
        tensors.append((semiring.total(terms, range(len(kept), len(labels))), kept))
    return _aligned(*tensors[0], plan.output)
