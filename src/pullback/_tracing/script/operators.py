"""Operators and ufuncs on traced values, with Python's rules for its numbers, and else NumPy's."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._array.numpy_functions import find_function
from pullback._ir.local_sizes import find_worst
from pullback._ir.node import Node
from pullback._ir.sizes import Dim, at_most, find_bounded, size_hint
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementary import sqrt
from pullback._primitives.indexing import Failure, ensure
from pullback._support.dtypes import KIND, RANK, DType, bool_, canonical, float64, int64, uint64
from pullback._tensor.patterned import SparseBase
from pullback._tensor.scope import read
from pullback._tensor.symint import SymInt
from pullback._tensor.tensor import Tensor, wrap
from pullback._tracing.script.state import Untranslatable, get_attempt
from pullback._tracing.script.values import (
    Array,
    Integer,
    Rank,
    Traced,
    adopt,
    as_array,
    as_node,
    find_dtype,
    find_rank,
    find_size,
    from_node,
    from_size,
    join_sites,
    lift,
    to_tensor,
)

_ARITHMETIC: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
_COMPARISONS: dict[str, np.ufunc] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_UNARY: dict[str, np.ufunc] = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.abs,
    "invert": np.invert,
}
_WEAK_TYPES = {"b": bool_, "i": int, "f": float, "c": complex}
_OVERFLOW = Failure(OverflowError, "script: a Python int outgrows 64 bits")
_BY_ZERO = Failure(ZeroDivisionError, "script: integer division or modulo by zero")
_NEGATIVE = Failure(ValueError, "script: the exponent or shift of a Python int is negative")
SAFE_ADDEND = 1 << 24  # a sum of such steps cannot overflow in any run that ends


class Unpacked(NamedTuple):
    """What `mask` picked, with the other elements still in their places.

    Arithmetic on that, and a sum or an assignment under the same mask, needs no compaction.
    """

    dense: Tensor
    mask: Tensor
    depth: int  # of the loops and branches in which it was made


def find_spread(x: Any, count: Dim = None) -> Unpacked | None:
    spread = getattr(x, "spread", None)
    is_valid = spread and not x.storage.written_at and spread.depth == len(get_attempt().regions)
    return spread if is_valid and count in (None, x.dims[0]) else None


def _resolve_types(ufunc: np.ufunc, operands: Sequence[Any]) -> list[DType]:
    types: list[Any] = [
        find_dtype(x) if find_rank(x) else _WEAK_TYPES[KIND[find_dtype(x)]] for x in operands
    ]
    if not any(map(find_rank, operands)):
        types = list(map(find_dtype, operands))
    elif ufunc in _COMPARISONS.values():  # a Python int need not fit the other side's type
        is_whole = all(KIND[find_dtype(x)] in "biu" for x in operands)
        types = list(map(find_dtype, operands)) if is_whole else types
    return [canonical(x) for x in ufunc.resolve_dtypes((*types, *[None] * ufunc.nout))]


def _compute(ufunc: np.ufunc, operands: Sequence[Any], types: Sequence[DType]) -> list[Node]:
    if (function := find_function(ufunc)) is None:
        raise Untranslatable(f"pullback has no function `{ufunc.__name__}`")
    nodes = [as_node(x, dtype) for x, dtype in zip(operands, types, strict=False)]
    given: list[Any] = list(map(wrap, nodes))
    if ufunc is np.power and type(exponent := operands[1]) in (int, float):
        if exponent == 0.5:
            return [sqrt(nodes[0])]
        given[1] = exponent
    results = function(*given)
    pairs = zip(results if ufunc.nout > 1 else [results], types[ufunc.nin :], strict=True)
    return [ops.cast(read(x), dtype) for x, dtype in pairs]


def apply_ufunc(ufunc: np.ufunc, *args: Any, out: Any = None, dtype: Any = None) -> Any:
    operands = [as_array(x) if find_rank(x) is None else x for x in args[: ufunc.nin]]
    (out,) = args[ufunc.nin :] or (out if type(out) is tuple else (out,))
    types = _resolve_types(
        ufunc, operands if dtype is None else [np.zeros((), dtype)[()]] * ufunc.nin
    )
    result, *more = map(from_node, _compute(ufunc, operands, types))
    arrays = [x for x in operands if getattr(x, "dims", ())]
    if arrays and ufunc is not np.matmul and all(find_spread(x, arrays[0].dims[0]) for x in arrays):
        dense = [x.spread.dense if getattr(x, "dims", ()) else x for x in operands]
        result.spread = arrays[0].spread._replace(dense=wrap(_compute(ufunc, dense, types)[0]))
    if out is None:
        return (result, *more) if more else result
    _store_result(ufunc.__name__, out := lift(out), result)
    return out


def _store_result(name: str, out: Any, result: Array) -> None:
    if find_rank(out) is not Rank.ARRAY:
        raise TypeError(f"{name}: out must be an array")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"{name}: cannot cast its result from {result.dtype} to {out.dtype}")
    out.write(as_node(result, out.dtype))


def _compute_sizes(name: str, a: Dim, b: Dim) -> Any:
    """None unless the result is a size too, or a comparison is sure."""
    if name in _COMPARISONS:
        return _compare_sizes(name, a - b)
    if name == "lshift" and type(b) is int and 0 <= b < 32:
        name, b = "mul", 1 << b
    if name in ("floordiv", "mod") and at_most(1, b):
        return from_size(getattr(operator, name)(a, b))
    if name == "pow" and b == 2:
        name, b = "mul", a
    if name not in ("add", "sub", "mul"):
        return None
    result = getattr(operator, name)(a, b)
    bounds = (size_hint(find_worst(x, 0, find_bounded(x))) for x in (result, -result))
    return from_size(result) if name != "mul" or max(bounds) < 1 << 48 else None


def _compare_sizes(name: str, gap: Dim) -> bool | None:
    if type(gap) is int or SymInt(gap).pretends:
        return bool(getattr(operator, name)(gap if type(gap) is int else SymInt(gap), 0))
    signs = {-1, 0, 1} - {sign for sign in (-1, 1) if at_most(sign * gap, 0)}
    signs -= {0} if at_most(1, gap) or at_most(gap, -1) else set()
    answers = {getattr(operator, name)(sign, 0) for sign in signs}
    return answers.pop() if len(answers) == 1 else None


def _is_small(x: Any) -> bool:
    return type(x) is Integer or find_dtype(x) is bool_ or (type(x) is int and abs(x) < SAFE_ADDEND)


def _check_whole(name: str, operands: Sequence[Any], result: Node) -> Node:
    """Python's ints never overflow, so one that would here raises."""
    may_fail = isinstance(operands[1], Traced) or operands[1] <= 0
    if name in ("floordiv", "mod") and may_fail:
        return ensure(
            ops.not_equal(as_node(operands[1], int64), 0), result, _BY_ZERO, harmless=True
        )
    if name in ("pow", "lshift", "rshift") and may_fail:
        result = ensure(ops.less_equal(0, as_node(operands[1], int64)), result, _NEGATIVE)
    if name not in ("mul", "pow", "lshift", "add", "sub") or (
        name in ("add", "sub") and any(map(_is_small, operands))
    ):
        return result
    if name == "mul" and int in map(type, operands):
        factor, x = sorted(operands, key=lambda x: type(x) is not int)
        most, x = (2**63 - 1) // max(abs(factor), 1), as_node(x, int64)
        fits = ops.less_equal(ops.cast(ops.add(x, most), uint64), 2 * most)  # one comparison
        return ensure(fits, result, _OVERFLOW, harmless=True)
    a, b = (wrap(as_node(x, float64)) for x in operands)
    rough = a * 2.0**b if name == "lshift" else getattr(operator, name)(a, b)
    return ensure(read(abs(rough) < 2.0**63), result, _OVERFLOW, harmless=True)


def _compute_numbers(name: str, ufunc: np.ufunc, operands: list[Any]) -> Any:
    sizes = [0] * (name == "neg") + list(map(find_size, operands))
    if len(sizes) == 2 and None not in sizes:
        size = _compute_sizes(name.replace("neg", "sub"), *sizes)
        if size is not None:
            return size
    types = list(map(find_dtype, operands))
    dtype = max(types, key=lambda x: RANK[KIND[x]])
    if name == "truediv" or (name == "pow" and type(operands[1]) is int and operands[1] < 0):
        dtype = dtype if KIND[dtype] == "c" else float64
    elif dtype is bool_ and name not in ("and", "or", "xor"):
        dtype = int64
    loop = [canonical(x) for x in ufunc.resolve_dtypes((*[dtype] * len(operands), None))]
    (result,) = _compute(ufunc, operands, loop)
    if result.dtype is int64 and len(operands) == 2:
        result = _check_whole(name, operands, result)
    return from_node(result, Rank.NUMBER, join_sites(operands))


def _apply(name: str, ufunc: np.ufunc, *args: Any) -> Any:
    if any(isinstance(x, SparseBase) for x in args):
        return adopt(getattr(operator, f"__{name}__")(*map(to_tensor, args)))
    operands = list(map(lift, args))
    if any(find_rank(x) is None and not isinstance(x, list | tuple) for x in operands):
        return NotImplemented
    if any(isinstance(x, list | tuple) for x in operands) and Rank.NUMBER in map(
        find_rank, operands
    ):
        return NotImplemented  # Python repeats the sequence
    if all(find_rank(x) is Rank.NUMBER for x in operands):
        return _compute_numbers(name, ufunc, operands)
    return apply_ufunc(ufunc, *operands)


def _make_in_place(name: str, ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def update(self: Any, other: Any) -> Any:
        result = _apply(name, ufunc, self, other)
        if self.rank is not Rank.ARRAY or result is NotImplemented:
            return result
        _store_result(ufunc.__name__, self, result)
        if result.spread:  # it still stands for the same picks
            self.spread, self.storage.written_at = result.spread, 0
        return self

    return update


def list_operators() -> dict[str, Any]:
    methods: dict[str, Any] = {}
    for name, f in (_ARITHMETIC | _COMPARISONS | _UNARY).items():
        methods[f"__{name}__"] = lambda *xs, name=name, f=f: _apply(name, f, *xs)
    for name, f in _ARITHMETIC.items():
        methods[f"__r{name}__"] = lambda a, b, name=name, f=f: _apply(name, f, b, a)
        methods[f"__i{name}__"] = _make_in_place(name, f)
    methods["__divmod__"] = lambda a, b: (a // b, a % b)
    methods["__rdivmod__"] = lambda b, a: (a // b, a % b)
    return methods
