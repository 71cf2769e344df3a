"""The protocol of arrays that store only the elements on a pattern, and are zero elsewhere.

Structured tensors and sparse arrays implement it. An array function that can keep the zeros out
tests for `Patterned`, and calls one of its methods.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from pullback._ir.node import ABSTRACT, Node
from pullback._ir.sizes import Shape
from pullback._ir.source import here
from pullback._primitives.arithmetic import add, bitwise_invert, cast, divide, multiply, not_equal
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.reductions import max_
from pullback._support.dtypes import int64
from pullback._support.pickling import pickles_as
from pullback._tensor.conversion import SCALAR_KIND
from pullback._tensor.data_sizes import number_node
from pullback._tensor.scope import read, rebind, tracing
from pullback._tensor.tensor import Binary, Tensor, value_of, wrap


class Patterned:
    __slots__ = ()
    _payload: Tensor  # the stored elements

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def _map_payload(self, f: Callable[[Tensor], Tensor]) -> Tensor:
        """`f(self)`, for an elementwise `f` that leaves zero as it is."""
        raise NotImplementedError

    def _combine(self, op: Elementwise, f: Binary, x1: Any, x2: Any) -> Any:
        """`f(x1, x2)`, of which it is one. None leaves that to the dense code."""
        raise NotImplementedError

    def _matmul(self, x1: Any, x2: Any) -> Any:
        """`x1 @ x2`, of which it is one. None leaves that to `einsum`."""
        return None

    def _take(self, value: Any) -> None:
        """Be assigned an array of its own shape and type."""
        raise NotImplementedError

    def _permute(self, order: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def _sum(self, terms: Node, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        """`terms` is its payload, in the type of the sum."""
        raise NotImplementedError


def get_storage(x: Any) -> Any:
    """The handle on the payload of an array with a pattern. Anything else stays as it is."""
    return x._payload if isinstance(x, Patterned) else x


def ask_operands(hook: str, x1: Any, x2: Any, *args: Any) -> Any:
    """The first answer to a binary `hook`. A sparse array goes first, as it has no dense code."""
    first = isinstance(x1, Patterned) and (
        isinstance(x1, SparseBase) or not isinstance(x2, Patterned)
    )
    return getattr(x1 if first else x2, hook)(*args, x1, x2)


def combine_with_scalar(x: Patterned, op: Elementwise, f: Binary, x1: Any, x2: Any) -> Any:
    """`f(x1, x2)`, if the operand other than `x` is a scalar that leaves the zeros as they are."""
    first, other = x is x1, x2 if x is x1 else x1
    if op is multiply or (op is divide and first):
        keeps = type(other) in SCALAR_KIND or getattr(other, "shape", None) == ()
    else:
        keeps = op is add and type(other) is int and other == 0  # how Python's `sum` starts
    return x._map_payload(lambda p: f(p, other) if first else f(other, p)) if keeps else None


@pickles_as("pullback.Sparsity")
class Sparsity:
    """A pattern that index tensors give. No user holds their handles, so it never changes."""

    def __init__(self, shape: tuple[int, ...], indices: Sequence[Tensor]) -> None:
        self.shape, self.indices = shape, tuple(indices)

    def __repr__(self) -> str:
        return f"<a pattern of shape {self.shape}>"

    def __hash__(self) -> int:
        return hash(self.shape)

    def __eq__(self, other: object) -> bool:
        """Whether they are known to be the same. Traced indices must be computed alike."""
        if self is other or not isinstance(other, Sparsity) or self.shape != other.shape:
            return self is other
        return all(map(_are_same, self.indices, other.indices))

    def require(self, operation: str, other: Sparsity, payload: Any) -> Any:
        """`payload`, after a check that its pattern, `other`, is this one."""
        if self == other:
            return payload
        problem = f"{operation}: the sparse arrays have different patterns"
        pairs = [(read(x), read(y)) for x, y in zip(self.indices, other.indices, strict=True)]
        is_traced = any((x.flags | y.flags) & ABSTRACT for x, y in pairs)
        if not is_traced or self.shape != other.shape or any(x.shape != y.shape for x, y in pairs):
            raise ValueError(problem)
        for x, y in pairs if isinstance(payload, Tensor) else ():
            if x.size != 0:
                differs = max_(not_equal(cast(x, int64), cast(y, int64)), range(x.ndim))
                failure = Failure(ValueError, problem)
                payload = wrap(ensure(bitwise_invert(differs), read(payload), failure, True))
        return payload


def _are_same(first: Tensor, second: Tensor) -> bool:
    if first is second or (x := read(first)) is (y := read(second)):
        return True
    if not (x.flags | y.flags) & ABSTRACT:
        return np.array_equal(value_of(first, "a pattern"), value_of(second, "a pattern"))
    scope = tracing.scope and tracing.scope.abstract()
    return scope is not None and number_node(x, scope) == number_node(y, scope)


@pickles_as("pullback.LentIndex")
class LentIndex(Tensor):
    """A user's handle on an index tensor of a pattern. It only takes the values that it has, which
    lets a module move it to a device, or load a state dict of the same pattern.
    """

    __slots__ = ()
    _intercepts = True

    def _intercept(self, node: Node) -> None:
        if not _are_same(self, wrap(node)):
            raise TypeError(
                f"the pattern of a sparse array cannot be changed, at {here().quote()}\nMake a new "
                "array from the new indices."
            )
        for handle in (self, getattr(self, "_payload", self)):
            rebind(handle, node)

    def __repr__(self) -> str:
        return repr(wrap(read(self)))


def lend_index(index: Tensor) -> Tensor:
    lent = wrap(read(index), LentIndex)
    lent._payload = index
    return lent


class SparseBase(Patterned):
    """An array whose pattern is data, and so passes through transformations beside its payload.

    It is no tensor, but a node of a tree: `pb.tree` sees only the payload, and transformations
    also see the indices, which have no derivative.
    """

    __slots__ = ("_pattern", "_payload")
    _pattern: Sparsity
    _parts: ClassVar[tuple[str, ...]]  # the public names of the payload and of the indices

    @classmethod
    def _of(cls, payload: Any, pattern: Sparsity) -> Self:
        """With no checks."""
        array = object.__new__(cls)
        array._payload, array._pattern = payload, pattern
        return array

    def _on(self, operation: str, device: str | None) -> Self:
        payload, *indices = (
            x._on(operation, device) for x in (self._payload, *self._pattern.indices)
        )
        return self._of(payload, Sparsity(self._pattern.shape, indices))

    def _map_payload(self, f: Callable[[Tensor], Tensor]) -> Self:  # type: ignore[override]
        payload = f(self._payload)
        return self if payload is self._payload else self._of(payload, self._pattern)
