"""Checking and converting the matrices that users pass."""

from typing import Any

from numpy.linalg import LinAlgError

from pullback._ir.node import Node
from pullback._support.dtypes import HALF
from pullback._tensor.conversion import promote_operands


def floating(operation: str, *operands: Any) -> list[Node]:
    """The operands in their common type, which is one of LAPACK's four."""
    nodes = promote_operands(*operands, inexact=True)
    if nodes[0].dtype in HALF:
        raise TypeError(f"{operation}: not defined for {nodes[0].dtype}; convert it to float32")
    return nodes


def check_matrices(operation: str, x: Node) -> Node:
    if x.ndim < 2:
        raise LinAlgError(f"{operation}: needs at least 2 axes, but the shape is {x.shape}")
    return x


def check_square(operation: str, x: Node) -> Node:
    if check_matrices(operation, x).shape[-2] != x.shape[-1]:
        raise LinAlgError(f"{operation}: needs square matrices, but the shape is {x.shape}")
    return x


def matrices(operation: str, x: Any) -> Node:
    """`x` as a stack of floating matrices."""
    return check_matrices(operation, *floating(operation, x))


def square_matrices(operation: str, x: Any) -> Node:
    return check_square(operation, *floating(operation, x))
