"""Checking what users pass to solvers."""

import operator
from typing import Any

import pullback as pb
from pullback._support.dtypes import HALF
from pullback._tensor.conversion import promote_operands
from pullback._tensor.tensor import Tensor, wrap


def floating(name: str, x: Any) -> Tensor:
    if (node := promote_operands(x, inexact=True)[0]).dtype in HALF:
        raise TypeError(f"{name}: not defined for {node.dtype}; convert it to float32")
    return wrap(node)


def check_tolerance(name: str, what: str, value: Any) -> float:
    if isinstance(value, Tensor) or pb.ndim(value) or not float(value) >= 0:
        raise ValueError(f"{name}: {what} must be a Python number that is 0 or more, not {value!r}")
    return float(value)


def check_count(name: str, what: str, value: Any) -> int | None:
    if value is not None and (not hasattr(value, "__index__") or value < 1):
        raise ValueError(f"{name}: {what} must be an integer above 0, not {value!r}")
    return None if value is None else operator.index(value)
