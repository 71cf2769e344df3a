"""`einsum` itself."""

from collections.abc import Sequence
from typing import Any

from pullback._array.diagonals import distinct, embed, extract
from pullback._array.einsum.equation import (
    Equation,
    Labels,
    Network,
    network_of,
    on_payloads,
    parse,
    split_arguments,
)
from pullback._array.einsum.network import contract_network
from pullback._array.einsum.planning import ContractionPath, plan_of, strategy_of
from pullback._array.einsum.semirings import BOOLEAN, ORDINARY, SEMIRINGS, Semiring, contract_in
from pullback._array.structured import Structured, renumber, wrap_payload
from pullback._ir.node import Node
from pullback._ir.sizes import Shape
from pullback._primitives.views import full, reshape
from pullback._support.cache import Cache
from pullback._support.dtypes import KIND
from pullback._tensor.autocast import lower_operands, precision
from pullback._tensor.conversion import promote_operands
from pullback._tensor.patterned import get_storage
from pullback._tensor.tensor import Tensor, wrap

_plans: Cache[tuple[ContractionPath, object]] = Cache(50_000)  # weighed by their operands


def einsum(*arguments: Any, optimize: Any = True, semiring: str | None = None) -> Tensor:
    """The sum of products that an equation describes, as in `einsum("ij,jk->ik", a, b)`.

    Any character is a label, and one may repeat in the output, which makes a diagonal. NumPy's
    other form works too: `einsum(a, [0, 1], b, [1, 2], [0, 2])`. See docs/einsum.md.

    Args:
        optimize: The order of the contractions. True searches for one, and False goes from left to
            right. It may also be the name of one of opt_einsum's searches, a path, or an optimiser
            of opt_einsum or cotengra.
        semiring: Replaces the sum and the product: "max_plus", "min_plus" or, for numbers that are
            not negative, "max_times".

    Raises:
        ValueError: If the equation is malformed, or does not fit the shapes.

    >>> pb.einsum("i->ii", pb.asarray([1, 2])).tolist()
    [[1, 0], [0, 2]]
    >>> miles = pb.asarray([[0.0, 1.0, 9.0], [1.0, 0.0, 2.0], [9.0, 2.0, 0.0]])
    >>> pb.einsum("ij,jk->ik", miles, miles, semiring="min_plus")[0].tolist()
    [0.0, 1.0, 3.0]
    """
    equation, operands = split_arguments(arguments)
    # The zeros off a structure are ordinary numbers to the other semirings.
    keeps = semiring is None and Structured in map(type, operands)
    classes = tuple(x.axis_classes if type(x) is Structured else () for x in operands if keeps)
    nodes = promote_operands(*map(get_storage, operands) if keeps else operands)
    if precision.name and semiring is None and len(nodes) > 1:
        nodes = lower_operands(nodes)
    ring = _semiring(semiring, nodes[0])
    plan = _plan(equation, tuple([x.shape for x in nodes]), classes, strategy_of(optimize))
    result = _contract(ring, list(map(ring.check, nodes)), plan)
    if keeps:
        return wrap_payload(wrap(result), renumber(plan.network.output))
    return wrap(embed(result, plan.network.output, ring.zero(result.dtype)))


def _semiring(name: str | None, x: Node) -> Semiring:
    if not isinstance(name, str | None) or name not in SEMIRINGS:
        known = ", ".join(map(repr, SEMIRINGS))
        raise ValueError(f"einsum: there is no semiring {name!r}; the choices are {known}")
    if name and KIND[x.dtype] in "bc":
        raise TypeError(f"einsum: the semiring {name!r} needs real numbers, not {x.dtype}")
    return BOOLEAN if KIND[x.dtype] == "b" else SEMIRINGS[name]


def _network(equation: Equation, shapes: Sequence[Shape], classes: Sequence[Labels]) -> Network:
    """`shapes` are those of the payloads, if there are `classes`."""
    if not classes:
        return network_of(equation, shapes)
    classes = [own or tuple(range(len(shape))) for own, shape in zip(classes, shapes, strict=True)]
    shapes = [tuple(shape[c] for c in own) for own, shape in zip(classes, shapes, strict=True)]
    return on_payloads(network_of(equation, shapes), classes)


def _plan(
    equation: str | Equation, shapes: Sequence[Shape], classes: Sequence[Labels], strategy: Any
) -> ContractionPath:
    key = equation, shapes, classes, id(strategy) if callable(strategy) else strategy
    if (entry := _plans.get(key)) is None:
        parsed = parse(equation) if isinstance(equation, str) else equation
        plan = plan_of(_network(parsed, shapes, classes), strategy, dense=not classes)
        # Keeping the optimiser alive keeps its id from passing to another.
        entry = _plans.put(key, (plan, strategy), len(shapes) + 10)
    return entry[0]


def _prepare_operand(ring: Semiring, x: Node, labels: Labels, wanted: Labels) -> Node:
    """`x` with only the `wanted` labels, each of them once."""
    if labels == wanted:
        return x
    x = extract(x, labels)
    axes = [axis for axis in zip(distinct(labels), x.shape, strict=True) if axis[1] != 1]
    x = reshape(x, (size for _, size in axes))
    return ring.total(x, (at for at, (label, _) in enumerate(axes) if label not in wanted))


def _contract(ring: Semiring, nodes: Sequence[Node], plan: ContractionPath) -> Node:
    """The result, with one axis for each distinct label of the output."""
    terms, output, sizes = plan.network
    shape, dtype = [sizes[label] for label in distinct(output)], nodes[0].dtype
    if ring is not ORDINARY and 0 in sizes:
        return full(shape, ring.zero(dtype), dtype)
    nodes = [
        _prepare_operand(ring, *operand) for operand in zip(nodes, terms, plan.terms, strict=True)
    ]
    if ring is ORDINARY:
        return reshape(contract_network(nodes, plan.terms, plan.output, plan.path), shape)
    return reshape(contract_in(ring, nodes, plan), shape)
