"""Python's own functions and those of `math`, for traced values."""

import builtins
import cmath
import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from pullback._array import mathematics
from pullback._primitives.views import reshape
from pullback._support.dtypes import KIND, DType, bool_, complex128, float64, int64
from pullback._tensor.tensor import wrap
from pullback._tracing.debugging import print_later
from pullback._tracing.script.arrays import call_numpy, is_traced
from pullback._tracing.script.branches import negate
from pullback._tracing.script.operators import apply_ufunc
from pullback._tracing.script.sequences import (
    Indexed,
    find_extreme,
    make_enumerate,
    make_ndindex,
    make_product,
    make_range,
    make_reversed,
    make_zip,
)
from pullback._tracing.script.state import note_new
from pullback._tracing.script.values import (
    Integer,
    Rank,
    Traced,
    as_node,
    find_rank,
    from_node,
    join_sites,
    lift,
    list_nested,
    map_nested,
)

_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}


def _to_number(dtype: DType, x: Any, *sources: Any) -> Any:
    if type(x) is Integer and dtype is int64:
        return x
    if (node := as_node(x, dtype)).size != 1:
        raise TypeError(f"an array of shape {node.shape} cannot be converted to a Python number")
    return from_node(reshape(node, ()), Rank.NUMBER, join_sites([x, *sources]))


def _to_complex(real: Any, imag: Any = 0) -> Any:
    return _to_number(complex128, real + imag * 1j)


def _round(x: Any, ndigits: Any = None) -> Any:
    rounded = call_numpy(np.round, x, ndigits or 0)
    return (
        _to_number(int64, rounded, x)
        if ndigits is None
        else from_node(rounded.read(), x.rank, x.sites)
    )


def _find_extreme(is_max: bool, *args: Any, **options: Any) -> Any:
    if options:
        return (max if is_max else min)(*args, **options)
    if len(args) == 1 and find_rank(x := args[0]) is Rank.ARRAY and len(x.dims) == 1:
        if KIND[x.dtype] == "f" and x.dims != (0,):  # Python skips a NaN, unless it comes first
            x = call_numpy(np.where, x != x, x[0], x)
        return call_numpy(np.max if is_max else np.min, x)
    items = list(map(lift, args[0] if len(args) == 1 else args))
    return reduce(partial(find_extreme, is_max), items) if items else max(items)


def _sum(items: Any, /, start: Any = 0) -> Any:
    return (
        start + call_numpy(np.sum, items, 0, items.dtype if KIND[items.dtype] != "b" else None)
        if find_rank(items) is Rank.ARRAY
        else sum(items, start)
    )


def _search(wanted: bool, items: Iterable[Any]) -> Any:
    """`any` looks for a true item, and `all` for a false one."""
    if find_rank(items) is Rank.ARRAY and len(items.dims) == 1:  # type: ignore[attr-defined]
        return _to_number(bool_, call_numpy(np.any if wanted else np.all, items))
    found: Any = False
    for item in items:
        if (found := found | (negate(negate(item)) if wanted else negate(item))) is True:
            break
    return found if wanted else negate(found)


def _find_type(x: Any) -> type:
    if not isinstance(x := lift(x), Traced):
        return type(x)
    return (_PYTHON_TYPES.get(KIND[x.dtype]), x.dtype.type, np.ndarray)[x.rank]  # type: ignore[return-value]


def _measure(x: Any) -> Any:
    if type(x) is Indexed:
        return x.count
    return x.shape[0] if find_rank(x) is Rank.ARRAY and x.dims else len(x)


class Formatted:
    """An f-string that is printed. Each field is a value, its conversion and its format."""

    def __init__(self, *fields: tuple[Any, int, str]) -> None:
        self.fields = fields


def _print(*args: Any, **options: Any) -> None:
    fields = [x.fields if type(x) is Formatted else ((x, ord("s"), ""),) for x in args]
    traced = [x for x in list_nested(fields) if isinstance(x, Traced)]
    ranks = [x.rank for x in traced]
    template = map_nested(lambda x: _Hole if isinstance(x, Traced) else x, fields)

    def show(*arrays: Any) -> None:
        values = (
            x if rank is Rank.ARRAY else x[()] if rank else x.item()
            for x, rank in zip(arrays, ranks, strict=True)
        )
        filled = map_nested(lambda x: next(values) if x is _Hole else x, template)
        print(*("".join(_format_field(*field) for field in text) for text in filled), **options)

    print_later(show, [wrap(x.read()) for x in traced])


class _Hole:
    """Stands for a traced value in what is to be printed."""


def _format_field(value: Any, conversion: int, spec: str) -> str:
    convert: Any = {ord("s"): str, ord("r"): repr, ord("a"): ascii}.get(conversion)
    return format(convert(value) if convert else value, spec)


def _if_traced(plain: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (ours if is_traced((args, kwargs)) else plain)(*args, **kwargs)


def _make_new(kind: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: note_new(kind(*args, **kwargs))


def _apply_math(dtype: DType, name: str, *args: Any) -> Any:
    operands = [_to_number(dtype, x) for x in args]
    if name == "log" and len(args) == 2:
        return _apply_math(dtype, name, args[0]) / _apply_math(dtype, name, args[1])
    if name == "hypot" and len(args) != 2:
        return reduce(partial(_apply_math, dtype, name), args, 0.0)
    if name in ("erf", "erfc", "lgamma"):
        function = getattr(mathematics, name.replace("lgamma", "gammaln"))
        return _to_number(dtype, function(wrap(operands[0].read())), *args)
    result = apply_ufunc(getattr(np, _NUMPY_NAMES.get(name, name)), *operands)
    is_whole = name in ("floor", "ceil", "trunc")
    return _to_number(int64 if is_whole else result.dtype, result, *args)


_NUMPY_NAMES = {
    f"a{name}": f"arc{name}" for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]
}
_NUMPY_NAMES |= {"pow": "power"}
_ANALYTIC = "exp log log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_REAL = """atan2 ceil copysign degrees erf erfc exp2 expm1 fabs floor hypot lgamma log1p log2
    pow radians trunc"""
_TESTS = "isfinite isinf isnan"

REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    range: make_range,
    enumerate: make_enumerate,
    zip: make_zip,
    itertools.product: make_product,
    np.ndindex: make_ndindex,
    reversed: make_reversed,
    len: _measure,
    max: partial(_find_extreme, True),
    min: partial(_find_extreme, False),
    sum: _sum,
    any: partial(_search, True),
    all: partial(_search, False),
    print: _print,
    isinstance: lambda x, kinds: (
        issubclass(_find_type(x), kinds) if isinstance(x, Traced) else isinstance(x, kinds)
    ),
    type: lambda *args: _find_type(*args) if len(args) == 1 else type(*args),
    bool: _if_traced(bool, lambda x: negate(negate(x))),
    int: _if_traced(int, partial(_to_number, int64)),
    float: _if_traced(float, partial(_to_number, float64)),
    complex: _if_traced(complex, _to_complex),
    round: _if_traced(round, _round),
    math.prod: math.prod,
    **{kind: _make_new(kind) for kind in (list, dict, set, sorted, iter)},
    **{
        function: _if_traced(function, partial(_apply_math, dtype, name))
        for module, dtype, names in (
            (math, float64, f"{_ANALYTIC} {_REAL} {_TESTS}"),
            (cmath, complex128, f"{_ANALYTIC} {_TESTS}"),
        )
        for name in names.split()
        for function in [getattr(module, name)]
    },
}
# They have no effect of their own, and take traced values as they are.
_PURE = """abs callable chr divmod filter format frozenset getattr hasattr id issubclass map ord pow
    repr slice str super tuple"""
PURE = {getattr(builtins, name) for name in _PURE.split()}
