"""Sums, products, extremes and moments along axes."""

import math
from typing import Any

from pullback._array.arguments import along_or_flat, axes_of, widen_for_formula
from pullback._array.mathematics import finite
from pullback._ir.node import Node, constant
from pullback._ir.sizes import at_most
from pullback._primitives import arithmetic as ops
from pullback._primitives import elementary, moments, reductions, softmax
from pullback._primitives.arithmetic import cast, is_complex
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.reductions import keep_dims, max_, min_, sum_
from pullback._primitives.views import concat, full, narrow, reshape, without
from pullback._support import dtypes
from pullback._support.dtypes import INEXACT, KIND, canonical
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.patterned import Patterned
from pullback._tensor.tensor import Tensor, wrap


def _terms(x: Any, dtype: Any) -> Node:
    """`x` in the type of its sum or product. Narrow integers widen, as in NumPy."""
    if dtype is not None:
        return node_of(x, canonical(dtype))
    node = node_of(x)
    if node.dtype in INEXACT:
        return node
    return cast(node, dtypes.uint64 if KIND[node.dtype] == "u" else dtypes.int64)


def sum(
    x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """The sum along `axis`, which is one axis, several, or None for all.

    >>> pb.sum(pb.asarray([[1, 2], [3, 4]]), axis=0).tolist()
    [4, 6]
    """
    if foreign:
        refuse_keywords(sum, foreign)
    if isinstance(x, Patterned):
        return x._sum(_terms(x._payload, dtype), axes_of("sum", axis, x.shape), keepdims)
    node = _terms(x, dtype)
    return wrap(sum_(node, axes_of("sum", axis, node.shape), keepdims))


def prod(
    x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """The product along `axis`."""
    if foreign:
        refuse_keywords(prod, foreign)
    node = _terms(x, dtype)
    return wrap(reductions.prod(node, axes_of("prod", axis, node.shape), keepdims))


def max(
    x: Any, /, axis: Any = None, *surplus: Unexpected, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """The largest element along `axis`. NaN wins, and ties share the gradient."""
    if surplus or foreign:
        refuse_keywords(max, foreign)
    return wrap(max_(*nonempty("max", axis, node_of(x)), keepdims))


def min(
    x: Any, /, axis: Any = None, *surplus: Unexpected, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """The smallest element along `axis`. NaN wins, and ties share the gradient."""
    if surplus or foreign:
        refuse_keywords(min, foreign)
    return wrap(min_(*nonempty("min", axis, node_of(x)), keepdims))


def nonempty(operation: str, axis: Any, x: Node) -> tuple[Node, tuple[int, ...]]:
    """`x`, checked to have elements along `axis`, and those axes."""
    axes = axes_of(operation, axis, x.shape)
    if some := at_most(1, count := count_along(x, axes), likely=True):
        return x, axes
    message = f"{operation}: the shape {x.shape} has no elements along axes {axes}"
    if some is not None:
        raise ValueError(message)
    # A check on the elements would go unseen when there are none, so it is made on a size.
    size = x.shape[first := next(axis for axis in axes if type(x.shape[axis]) is not int)]
    count, length = (constant(n, dtypes.int64) for n in (count, size))
    checked = ensure(ops.less(0, count), length, Failure(ValueError, message))
    return narrow(x, first, 0, known_size(checked, size)), axes


def count_along(x: Node, axes: tuple[int, ...]) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def any(
    x: Any, /, axis: Any = None, *surplus: Unexpected, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """Whether any element along `axis` is nonzero."""
    if surplus or foreign:
        refuse_keywords(any, foreign)
    node = node_of(x, dtypes.bool_)
    return wrap(max_(node, axes_of("any", axis, node.shape), keepdims))


def all(
    x: Any, /, axis: Any = None, *surplus: Unexpected, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """Whether every element along `axis` is nonzero."""
    if surplus or foreign:
        refuse_keywords(all, foreign)
    node = node_of(x, dtypes.bool_)
    return wrap(min_(node, axes_of("all", axis, node.shape), keepdims))


def count_nonzero(
    x: Any, /, axis: Any = None, *, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """How many elements along `axis` are nonzero."""
    if foreign:
        refuse_keywords(count_nonzero, foreign)
    node = cast(node_of(x, dtypes.bool_), dtypes.int64)
    return wrap(sum_(node, axes_of("count_nonzero", axis, node.shape), keepdims))


def divide_by_count(x: Node, count: Any) -> Node:
    """`x` over a real number. Complex division would spread a NaN from one part to the other."""
    if is_complex(x):
        return ops.complex_(
            divide_by_count(ops.real(x), count), divide_by_count(ops.imag(x), count)
        )
    return ops.divide(x, count)


def square_magnitude(x: Node) -> Node:
    if is_complex(x):
        return ops.add(square_magnitude(ops.real(x)), square_magnitude(ops.imag(x)))
    return ops.multiply(x, x)


def mean(
    x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """The arithmetic mean along `axis`. Integers give the default float."""
    if foreign:
        refuse_keywords(mean, foreign)
    node, result = widen_for_formula(node_of(x, None if dtype is None else canonical(dtype)))
    axes = axes_of("mean", axis, node.shape)
    average = divide_by_count(sum_(node, axes, keepdims), count_along(node, axes))
    return wrap(cast(average, result if dtype is None else canonical(dtype)))


def _dispersion(
    operation: str, x: Any, axis: Any, correction: float, ddof: float, keepdims: bool
) -> Tensor:
    if correction and ddof:
        raise ValueError(f"{operation}: ddof is another name for correction; give only one")
    node, dtype = widen_for_formula(node_of(x))
    axes = axes_of(operation, axis, node.shape)
    freedom = moments.count_of(node, axes)
    if lost := correction or ddof:
        freedom = ops.subtract(freedom, node_of(lost, freedom.dtype))
        freedom = ops.where(ops.less(0, freedom), freedom, math.nan)
    moment = moments.variance if operation == "var" else moments.standard_deviation
    return wrap(cast(moment(node, axes, keepdims, freedom), dtypes.real_of(dtype)))


def var(
    x: Any,
    /,
    axis: Any = None,
    *surplus: Unexpected,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
    **foreign: Unexpected,
) -> Tensor:
    """The variance along `axis`, with divisor `n - correction`. `ddof` is NumPy's name for that."""
    if surplus or foreign:
        refuse_keywords(var, foreign)
    return _dispersion("var", x, axis, correction, ddof, keepdims)


def std(
    x: Any,
    /,
    axis: Any = None,
    *surplus: Unexpected,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
    **foreign: Unexpected,
) -> Tensor:
    """The square root of `var`, even where that overflows. Its gradient at a constant is 0."""
    if surplus or foreign:
        refuse_keywords(std, foreign)
    return _dispersion("std", x, axis, correction, ddof, keepdims)


def logsumexp(
    x: Any, /, axis: Any = None, *surplus: Unexpected, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """`log(sum(exp(x), axis))`, without overflow.

    >>> pb.logsumexp(pb.asarray([1000.0, -pb.inf])).item()
    1000.0
    """
    if surplus or foreign:
        refuse_keywords(logsumexp, foreign)
    node, dtype = widen_for_formula(node_of(x))
    axes = axes_of("logsumexp", axis, node.shape)
    if is_complex(node):
        top = max_(ops.stop_gradient(ops.real(node)), axes, True)
        top = cast(ops.where(finite(top), top, 0), node.dtype)
        terms = elementary.exp(ops.subtract(node, top))
        result = ops.add(elementary.log(sum_(terms, axes, True)), top)
    else:
        result = softmax.logsumexp(node, axes)
    result = cast(result, dtype)
    return wrap(result if keepdims else reshape(result, without(node.shape, axes)))


def _accumulate(
    operation: str, op: reductions.Cumulative, x: Node, axis: Any, include_initial: bool
) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ValueError(f"{operation}: needs an axis for shape {x.shape}")
    x, axis = along_or_flat(operation, x, axis)
    result = op(x, axis)
    if include_initial:
        first = full(keep_dims(x.shape, [axis]), reductions.identity(op.combine, x.dtype), x.dtype)
        result = concat([first, result], axis)
    return wrap(result)


def cumulative_sum(
    x: Any, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`. `include_initial` puts a 0 first."""
    return _accumulate("cumulative_sum", reductions.cumsum, _terms(x, dtype), axis, include_initial)


def cumulative_prod(
    x: Any, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`. `include_initial` puts a 1 first."""
    return _accumulate(
        "cumulative_prod", reductions.cumprod, _terms(x, dtype), axis, include_initial
    )


def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None, **foreign: Unexpected) -> Tensor:
    """The running sum along `axis`. By default `x` is flattened."""
    if foreign:
        refuse_keywords(cumsum, foreign)
    return wrap(reductions.cumsum(*along_or_flat("cumsum", _terms(x, dtype), axis)))


def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None, **foreign: Unexpected) -> Tensor:
    """The running product along `axis`. By default `x` is flattened."""
    if foreign:
        refuse_keywords(cumprod, foreign)
    return wrap(reductions.cumprod(*along_or_flat("cumprod", _terms(x, dtype), axis)))
