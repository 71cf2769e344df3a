"""Symbolic sizes as users see them.

The library's own code is written for every size at once. A user's is written for ints, so it gets
a `SymInt`, which never gives an answer that is wrong for some of its values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._ir.node import Node, constant
from pullback._ir.sizes import Dim, Size, at_most, example, surely_at_most
from pullback._ir.source import called_by_user, here
from pullback._primitives import arithmetic, elementary
from pullback._support.dtypes import DType, float64


class Pinned(BaseException):
    """A size's value was used, so the trace holds for no other. `except Exception` misses it."""


class SizeGuards(list[Dim]):
    """The guards on dynamic shapes in one trace of `jit`: sizes that must not be negative."""

    tracing = True
    pinned = False  # in case the exception is swallowed
    is_inspected = False  # whether code ran that could tell them from ints


def _find_guards(size: Size) -> SizeGuards | None:
    found = [name.assumed for name in size.names]
    return found[0] if all(type(x) is SizeGuards for x in found) else None  # type: ignore[return-value]


def _wrap_size(size: Dim) -> Any:
    return SymInt(size) if type(size) is Size else size


def expose_sizes(sizes: Any) -> Any:
    """A size or shape for the caller's caller. User code gets each symbolic size as a `SymInt`."""
    several = type(sizes) is tuple
    if Size not in map(type, sizes if several else [sizes]) or not called_by_user(2):
        return sizes
    return tuple(map(_wrap_size, sizes)) if several else _wrap_size(sizes)


def unwrap_size(value: Any) -> Any:
    return value.symbolic if type(value) is SymInt else value


def _is_whole(value: Any) -> bool:
    return type(value) in (SymInt, Size, int, bool)


def _arithmetic(f: Callable[[Any, Any], Any], whole: bool = True) -> tuple[Any, Any]:
    def apply(self: SymInt, other: Any, order: int = 1) -> Any:
        if hasattr(other, "__array_namespace__") and not isinstance(other, np.ndarray | np.generic):
            return NotImplemented
        if whole and _is_whole(other):
            return _wrap_size(f(*(self.symbolic, unwrap_size(other))[::order]))
        if self.pretends:
            return f(*(int(self), other)[::order])
        return f(*(Real(self.as_constant(float64)), other)[::order])

    return apply, lambda self, other: apply(self, other, -1)


def _comparison(f: Callable[[Any, Any], bool]) -> Callable[[SymInt, Any], Any]:
    def compare(self: SymInt, other: Any) -> Any:
        if _is_whole(other) or isinstance(other, np.integer):
            gap = self.symbolic - (unwrap_size(other) if _is_whole(other) else int(other))
            return _decide(f, gap, f"{self.symbolic} with {unwrap_size(other)}")
        return f(float(self), other) if isinstance(other, float | np.generic) else NotImplemented

    return compare


def _decide(f: Callable[[Any, Any], bool], gap: Dim, what: str) -> bool:
    """`f(gap, 0)`."""
    signs = [sign for sign in (-1, 0, 1) if _may_have(gap, sign)]
    if len({f(sign, 0) for sign in signs}) == 1:
        return f(signs[0], 0)
    if _find_guards(gap) is None:
        raise ValueError(
            f"cannot compare the size {what} for all values, at {here().quote()}\n"
            "Compare them as tensors, with pb.asarray, and branch with pb.where or pb.cond."
        )
    if f(-1, 0) == f(1, 0):
        at_most(gap * gap, 0)
    else:
        at_most(gap, 0 if f(-1, 0) == f(0, 0) else -1)
    return f(example(gap), 0)


def _may_have(gap: Dim, sign: int) -> bool:
    if sign:
        return not surely_at_most(sign * gap, 0)
    return not (surely_at_most(1, gap) or surely_at_most(gap, -1))


def _by_value(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: f(int(self), *args)


def _both_by_value(f: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _by_value(f), lambda self, other: f(other, int(self))


class SymInt:
    """A symbolic size. Integer arithmetic gives another, and tensors take it as a number.

    Under plain `jit` it acts as the int that it stands in for. What a comparison finds becomes a
    condition of the trace; any other use of its value ends the trace, for one with real ints.
    """

    def __init__(self, size: Size) -> None:
        self._size, self._guards = size, _find_guards(size)

    @property
    def pretends(self) -> bool:
        return self._guards is not None

    @property
    def symbolic(self) -> Dim:
        """One that outlives its trace is the int that it seemed to be."""
        return int(self) if self._guards is not None and not self._guards.tracing else self._size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if self.pretends else SymInt

    def as_constant(self, dtype: DType) -> Node:
        return constant(self.symbolic, dtype)

    def __index__(self) -> int:
        if self._guards is None:
            return self._size.__index__()
        if self._guards.tracing:
            self._guards.pinned = True
            raise Pinned
        return example(self._size)

    def __repr__(self) -> str:
        return repr(int(self) if self.pretends else self._size)

    def __format__(self, spec: str) -> str:
        return format(int(self) if self.pretends else repr(self), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(0, name):
            raise AttributeError(f"a size has no attribute {name!r}")
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(int(self), dtype)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __pow__(self, other: Any) -> Any:
        if type(other) is int and 0 <= other <= 8:
            return _wrap_size(math.prod([self.symbolic] * other))
        return self._power(other)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __deepcopy__(self, *memo: Any) -> SymInt:
        return self

    __pos__ = __copy__ = __deepcopy__
    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, whole=False)
    _power, __rpow__ = _arithmetic(operator.pow, whole=False)
    __and__, __rand__ = _both_by_value(operator.and_)
    __or__, __ror__ = _both_by_value(operator.or_)
    __xor__, __rxor__ = _both_by_value(operator.xor)
    __lshift__, __rlshift__ = _both_by_value(operator.lshift)
    __rshift__, __rrshift__ = _both_by_value(operator.rshift)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__, __invert__ = _by_value(hash), _by_value(operator.invert)
    __round__, __trunc__ = _by_value(round), _by_value(int)
    __reduce_ex__ = _by_value(lambda value, _: (int, (value,)))


def _real(op: Callable[..., Node]) -> tuple[Any, Any]:
    def apply(self: Real, other: Any, order: int = 1) -> Any:
        if not isinstance(other, int | float | SymInt | Real):
            return NotImplemented
        return Real(op(*(self.node, constant(other, float64))[::order]))

    return apply, lambda self, other: apply(self, other, -1)


class Real:
    """A float made from symbolic sizes, such as `n ** -0.5`. It takes a tensor's type."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def as_constant(self, dtype: DType) -> Node:
        return arithmetic.cast(self.node, dtype)

    def __neg__(self) -> Real:
        return Real(arithmetic.negative(self.node))

    def __bool__(self, *other: Any) -> bool:
        raise ValueError(
            f"this number comes from a symbolic size, and has no value yet, at {here().quote()}"
        )

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __float__ = __bool__
    __add__, __radd__ = _real(arithmetic.add)
    __sub__, __rsub__ = _real(arithmetic.subtract)
    __mul__, __rmul__ = _real(arithmetic.multiply)
    __truediv__, __rtruediv__ = _real(arithmetic.divide)
    __pow__, __rpow__ = _real(elementary.power)
