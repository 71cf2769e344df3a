"""Arithmetic on shapes that hold symbolic sizes, done while a model is traced.

Exported models compute shapes with ordinary operators. Were those run as tensors, every size that
follows would depend on data. Where no rule here applies, that is what happens: slower, but right.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from pullback._ir.sizes import Dim, Size, at_most, larger, smaller, surely_at_most
from pullback._support.dtypes import KIND, bool_, float32, float64, int32, int64
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor
from pullback.onnx._registry import LOWERINGS
from pullback.onnx._values import (
    Ratio,
    Symbolic,
    assembled,
    element_type,
    is_small,
    is_traced,
    items,
)

_MOVERS = frozenset(
    "Concat Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()  # noqa: SIM905
)
_MAX_TRACED = 8  # elements; a longer tensor is data, and no part of a shape
_FINEST = 1024  # sizes times a multiple of 1 / this are exact as floats


class _UnknownError(Exception):
    """Only the data can tell."""


def _require_known(answer: bool | None) -> bool:
    if answer is None:
        raise _UnknownError
    return answer


def _at_most(a: Dim, b: Dim) -> bool:
    return _require_known(at_most(a, b))


def _equal(a: Dim, b: Dim) -> bool:
    if a == b or surely_at_most(a + 1, b) or surely_at_most(b + 1, a):
        return bool(a == b)
    return _require_known(at_most((a - b) * (a - b), 0))


def _is_natural(a: Dim) -> bool:
    return _require_known(at_most(0, a, likely=True))


def _divide_toward_zero(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise _UnknownError
    up, down = (1 if _is_natural(x) else -1 for x in (a, b))
    return (a * up) // (b * down) * up * down


def _greater(a: Dim, b: Dim) -> Dim:
    return larger(a, b) if at_most(a, b) is None and _is_natural(b) else b if _at_most(a, b) else a


def _lesser(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) is None and _is_natural(a) and _is_natural(b):
        return smaller(a, b)
    return a if _at_most(a, b) else b


_INTEGER: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide_toward_zero,
    "Mod": lambda a, b, fmod: a - b * (_divide_toward_zero(a, b) if fmod or b == 0 else a // b),
    "Neg": operator.neg,
    "Abs": lambda a: a if _is_natural(a) else -a,
    "Max": lambda *xs: reduce(_greater, xs),
    "Min": lambda *xs: reduce(_lesser, xs),
    "Where": lambda test, a, b: a if test else b,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": _equal,
    "Less": lambda a, b: not _at_most(b, a),
    "LessOrEqual": _at_most,
    "Greater": lambda a, b: not _at_most(a, b),
    "GreaterOrEqual": lambda a, b: _at_most(b, a),
}


def _ratio(x: Any) -> Ratio:
    """Only for what floats hold exactly."""
    if isinstance(x, Ratio) or abs(x) < 1 << 20:
        ratio = x if isinstance(x, Ratio) else Ratio(*x.as_integer_ratio())
        if _FINEST % ratio.bottom == 0:
            return ratio
    raise _UnknownError


def _sum(a: Any, b: Any, sign: int = 1) -> Ratio:
    (p, q), (r, s) = _ratio(a), _ratio(b)
    both = max(q, s)
    return Ratio(p * (both // q) + sign * r * (both // s), both)


def _product(a: Any, b: Any) -> Ratio:
    (p, q), (r, s) = _ratio(a), _ratio(b)
    return Ratio(p * r, q * s)


def _quotient(a: Any, b: Any) -> Ratio:
    (p, q), (r, s) = _ratio(a), _ratio(b)
    if type(r) is Size or r <= 0:
        raise _UnknownError
    return Ratio(p * s, q * r)


def _rounding(sign: int) -> Callable[[Any], Any]:
    def rounded(x: Any) -> Any:
        if isinstance(x, Ratio):
            return Ratio(sign * (sign * x.top // x.bottom), 1)
        return sign * np.floor(sign * x).item()

    return rounded


_FLOATING: dict[str, Callable[..., Any]] = {
    "Add": _sum,
    "Sub": lambda a, b: _sum(a, b, -1),
    "Mul": _product,
    "Div": _quotient,
    "Floor": _rounding(1),
    "Ceil": _rounding(-1),
}


def _cast(x: Any, dtype: Any) -> Any:
    if dtype == bool_ and not isinstance(x, Ratio):
        return not _equal(x, 0) if type(x) is Size else bool(x)
    if dtype in (int32, int64):
        return _divide_toward_zero(*x) if isinstance(x, Ratio) else x if type(x) is Size else int(x)
    if dtype in (float32, float64):
        return (
            Ratio(x, 1) if type(x) is Size else x if isinstance(x, Ratio) else dtype.type(x).item()
        )
    raise _UnknownError


def _plain(x: Any) -> Any:
    return x.top / x.bottom if isinstance(x, Ratio) and type(x.top) is int else x


def _each(f: Callable[..., Any], inputs: Sequence[Any], dtype: Any, **settings: Any) -> Any:
    places = np.broadcast_arrays(*map(_places, inputs))
    columns = [_pick(items(x), at) for x, at in zip(inputs, places, strict=True)]
    if any(isinstance(item, Tensor) for column in columns for item in column):
        raise _UnknownError
    results = [_plain(f(*row, **settings)) for row in zip(*columns, strict=True)]
    return assembled(results, places[0].shape, dtype)


def _places(x: Any, start: int = 0) -> Any:
    return np.arange(start, start + math.prod(x.shape)).reshape(x.shape)


def _pick(pool: list[Any], places: Any) -> list[Any]:
    return [pool[at] for at in np.ravel(places).tolist()]


def _move(name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
    """The operator itself shows where each element goes, by moving their numbers."""
    pool: list[Any] = []
    given = list(inputs)
    for at in range(len(inputs) if name == "Concat" else 1):
        given[at] = _places(inputs[at], len(pool))
        pool += items(inputs[at])
    results = LOWERINGS[name](given, attributes)
    if not all(is_small(x) and not is_traced(x) for x in results):
        raise _UnknownError
    return [assembled(_pick(pool, np.asarray(x)), x.shape, inputs[0].dtype) for x in results]


def _applies(name: str, inputs: Sequence[Any]) -> bool:
    data = inputs[:1] if name in _MOVERS and name != "Concat" else inputs
    is_symbolic = any(isinstance(x, Symbolic) for x in data)
    if not (is_symbolic or name == "Concat") or not all(x is None or is_small(x) for x in inputs):
        return False
    traced = [x for x in inputs if is_traced(x)]
    if any(x.ndim > 1 or x.size > _MAX_TRACED for x in traced):
        return False
    # A shape with a traced size in it keeps the others.
    return is_symbolic or (0 < len(traced) < len(inputs) and traced[0].dtype is int64)


def fold_shapes(
    name: str, inputs: Sequence[Any], attributes: dict[str, Any]
) -> Sequence[Any] | None:
    """The results of an operator on shapes, or None if it has to be run on tensors."""
    if not _applies(name, inputs):
        return None
    dtype = next(x.dtype for x in reversed(inputs) if x is not None)
    # A float that is a tensor may be on its way to a gradient.
    if any(isinstance(x, Tensor) and KIND[x.dtype] == "f" and read(x).flags for x in inputs):
        return None
    try:
        if name in _MOVERS:
            return _move(name, inputs, attributes)
        if name in ("Cast", "CastLike"):
            dtype = element_type(attributes["to"]) if name == "Cast" else dtype
            return [_each(lambda x: _cast(x, dtype), inputs[:1], dtype)]
        if name in ("ReduceProd", "ReduceSum") and len(inputs[0].shape) == 1:
            return _reduce(name, inputs, attributes)
        if KIND[dtype] == "f":
            return [_each(_FLOATING[name], inputs, dtype)] if name in _FLOATING else None
        if name in _COMPARISONS:
            return [_each(_COMPARISONS[name], inputs, bool_)]
        return [_each(_INTEGER[name], inputs, dtype, **attributes)] if name in _INTEGER else None
    except _UnknownError:
        return None


def _reduce(name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
    x, terms = inputs[0], items(inputs[0])
    (like,) = LOWERINGS[name]([_places(x), *inputs[1:]], attributes)
    if like.size != 1 or any(type(term) not in (int, Size) for term in terms):
        raise _UnknownError
    total = math.prod(terms) if name == "ReduceProd" else sum(terms)
    return [assembled([total], like.shape, x.dtype)]
