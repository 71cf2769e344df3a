"""Finding a lazy value's errors before it is assigned, so that a failed write changes nothing."""

from collections.abc import Sequence

from pullback._ir.node import PICK, Node, fallible_nodes, walk
from pullback._tensor.evaluation import evaluate


def raise_errors_of(nodes: Sequence[Node]) -> None:
    """Compute those steps behind `nodes` that may fail. The others stay lazy."""
    if not fallible_nodes:
        return
    order = [node for node in walk(nodes, _is_safe) if not _is_safe(node)]
    if risky := [node for node in order if node.dtype is not None and _may_fail(node)]:
        del order  # a reference from here would have each intermediate value kept
        evaluate(risky)
        order = walk(nodes, _is_safe)
    for node in order:
        node.is_safe = True  # so that a chain of assignments is not searched in quadratic time


def _is_safe(node: Node) -> bool:
    return node.value is not None or hasattr(node, "is_safe")


def _may_fail(node: Node) -> bool:
    whole = node.inputs[0] if node.op is PICK else node
    return whole.op.may_fail(whole.params)
