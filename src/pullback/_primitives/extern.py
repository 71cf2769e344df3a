"""Extern calls: primitives that a library computes, on whole arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Primitive, Step, Tangents
from pullback._ir.program import emit
from pullback._ir.sizes import Shape
from pullback._primitives.views import all_batched
from pullback._support.dtypes import DType

MAX_LAPACK_COUNT = 2**31 - 1  # SciPy's LAPACK counts in 32-bit integers


class ExternCall(Primitive):
    """Has several results, or one in a list. Its parameters count axes from the end, and it maps
    over any leading axes, which all its inputs and results share.

    Compiled code calls the back end's native version if there is one, and otherwise calls back
    into Python for the NumPy meaning. A linear one also defines `transpose`, which gets a list
    of cotangents.
    """

    on_host = False  # True if it is meant for the CPU, so that a GPU program may run it there
    may_stop = True  # False if the CPU's routine can neither fail nor be interrupted

    def __call__(self, *inputs: Node, params: Params = ()) -> list[Node]:
        return emit(self, inputs, *params)

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        """The tangent of each result."""
        raise TypeError(f"{self.name} has no derivative")

    def pullback(
        self, inputs: list[Node], outputs: list[Node], active: tuple[bool, ...], params: Params
    ) -> Callable[[Tangents], Tangents] | None:
        """From cotangents to those of the active inputs, if that beats transposing `jvp_all`."""
        return None

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return self.bind(tuple(all_batched(inputs, batched)), params)

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return max(map(math.prod, (*inputs, *(shape for shape, _ in step.shape))))


class DecomposableCall(ExternCall):
    """One that only the CPU has a routine for, and only at known sizes."""

    def decompose(self, inputs: Sequence[Node], params: Params) -> list[Node]:
        """The same in primitives that every device and format has."""
        raise NotImplementedError


def check_lapack_count(operation: str, count: int) -> int:
    if count > MAX_LAPACK_COUNT:
        raise ValueError(
            f"{operation}: the matrix is too large: it needs an array of {count} elements, "
            f"and LAPACK counts to {MAX_LAPACK_COUNT}"
        )
    return count


def choose_workspace(operation: str, answer: Any, minimum: int) -> int:
    """The size of a workspace, from LAPACK's `answer` to a query and the `minimum` that it needs.

    The answer is a float that may have been rounded down. Its integer may also have overflowed,
    to any value, so the minimum has to be computed outside LAPACK.
    """
    best = int(np.nextafter(answer, np.inf))
    minimum = max(check_lapack_count(operation, minimum), 1)
    return best if minimum <= best <= MAX_LAPACK_COUNT else minimum


def lapack(name: str, dtype: DType) -> Any:
    """SciPy's wrapper, which is slow to import."""
    from scipy.linalg import get_lapack_funcs

    from pullback._support.lapack import on_one_thread

    return on_one_thread(get_lapack_funcs(name, dtype=dtype))
