"""The types that the functions of `nn` compute in."""

from typing import Any

from pullback._graph.dtypes import DType, widened
from pullback._primitives.arithmetic import cast
from pullback._tensor.conversion import promoted
from pullback._tensor.functions.arguments import check_kind
from pullback._tensor.tensor import wrap


def floats(operation: str, *operands: Any) -> tuple[list[Any], DType]:
    """The operands as real tensors of at least float32, and the result's type. None stays."""
    nodes = promoted(*(x for x in operands if x is not None), inexact=True)
    dtype = check_kind(operation, nodes[0], "f").dtype
    wide = (wrap(cast(node, widened(dtype))) for node in nodes)
    return [None if x is None else next(wide) for x in operands], dtype
