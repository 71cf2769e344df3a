"""Contracting with other operations in the place of the sum and the product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback._array.einsum.equation import Labels
from pullback._array.einsum.planning import ContractionPath
from pullback._ir.node import Node
from pullback._primitives.arithmetic import (
    add,
    bitwise_invert,
    bitwise_or,
    equal,
    less,
    maximum,
    minimum,
    multiply,
    subtract,
    where,
)
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.reductions import Reduce, identity, max_, min_, sum_
from pullback._primitives.views import permute, reshape
from pullback._support.dtypes import KIND, DType, extremes

NEGATIVE = Failure(
    ValueError,
    'einsum: the semiring "max_times" needs numbers that are not negative; for logarithms, use '
    '"max_plus"',
)


class Semiring(NamedTuple):
    total: Reduce
    times: Elementwise

    def zero(self, dtype: DType) -> Any:
        return identity(self.total.combine, dtype) if self.times is add else 0

    def check(self, x: Node) -> Node:
        """A negative factor would turn a maximum that was taken earlier into a minimum."""
        if self.times is not multiply or self.total is sum_:
            return x
        return ensure(bitwise_invert(less(x, 0)), x, NEGATIVE, harmless=True)

    def multiply(self, a: Node, b: Node) -> Node:
        """Sums of integers saturate, and the limit that stands for infinity absorbs the other term.

        Unsigned integers have no minus infinity.
        """
        if self.times is not add or KIND[a.dtype] == "f":
            return self.times(a, b)
        (low, high), zero = extremes(a.dtype), self.zero(a.dtype)
        least, most = subtract(low, minimum(b, 0)), subtract(high, maximum(b, 0))
        total = add(minimum(maximum(a, least), most), b)
        return where(bitwise_or(equal(a, zero), equal(b, zero)), zero, total) if zero else total


ORDINARY, BOOLEAN = Semiring(sum_, multiply), Semiring(max_, minimum)
SEMIRINGS = {
    None: ORDINARY,
    "max_plus": Semiring(max_, add),
    "min_plus": Semiring(min_, add),
    "max_times": Semiring(max_, multiply),
}


def _align(x: Node, own: Labels, labels: Labels) -> Node:
    """`x` with an axis for each of `labels`, of size 1 where it has none."""
    ordered = permute(x, (own.index(label) for label in labels if label in own))
    return reshape(ordered, (x.shape[own.index(label)] if label in own else 1 for label in labels))


def contract_in(semiring: Semiring, operands: Sequence[Node], plan: ContractionPath) -> Node:
    """Each step is a reduction of a broadcast product, which compiles to one kernel."""
    tensors = list(zip(operands, plan.terms, strict=True))
    for step, kept in zip(plan.path, plan.products, strict=True):
        b, a = (tensors.pop(at) for at in sorted(step, reverse=True))
        labels = (*kept, *(label for label in a[1] if label not in kept))
        terms = semiring.multiply(_align(*a, labels), _align(*b, labels))
        tensors.append((semiring.total(terms, range(len(kept), len(labels))), kept))
    return _align(*tensors[0], plan.output)
