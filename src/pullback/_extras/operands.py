"""Bringing arguments to the types that a formula needs."""

from typing import Any

from pullback._array.arguments import check_kind, widen_for_formula
from pullback._support.dtypes import DType
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.tensor import Tensor, wrap


def promote(operation: str, *operands: Any, kinds: str = "biufc") -> list[Tensor]:
    """The operands in their common type."""
    return [wrap(check_kind(operation, x, kinds)) for x in promote_operands(*operands)]


def widen(operation: str, *operands: Any, kinds: str = "biufc") -> tuple[list[Tensor], DType]:
    """The operands in a floating type of at least single precision, and the result's type."""
    first, dtype = widen_for_formula(check_kind(operation, promote_operands(*operands)[0], kinds))
    return [wrap(node_of(x, first.dtype)) for x in operands], dtype
