"""Checking the axes, shapes, types and settings that users pass."""

import operator
from collections.abc import Iterable
from functools import cache
from typing import Any

from pullback._ir.node import ABSTRACT, Node, describe
from pullback._ir.sizes import Dim, Shape, Size
from pullback._primitives.arithmetic import cast, less_equal, minimum
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.reductions import min_
from pullback._primitives.views import reshape
from pullback._support import dtypes
from pullback._support.dtypes import HALF, INEXACT, KIND, DType, canonical, float32, float64
from pullback._support.hints.table import explain
from pullback._tensor.conversion import default_dtype, node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.scope import read
from pullback._tensor.symint import unwrap_size
from pullback._tensor.tensor import Tensor, has_value, peek, wrap


def is_sequence(value: Any) -> bool:
    """Whether `value` holds several numbers, and is not one itself."""
    return isinstance(value, Iterable) and getattr(value, "shape", None) != ()


def size_of(operation: str, value: Any, what: str = "a size") -> Dim:
    if type(value) is int or type(value := unwrap_size(value)) is Size:
        return value
    if isinstance(value, Tensor) and what == "a size" and (node := read(value)).flags & ABSTRACT:
        return tensor_size(operation, node)
    if not hasattr(value, "__index__"):
        raise TypeError(f"{operation}: {what} must be an integer, not {value!r}")
    return operator.index(value)


def tensor_size(operation: str, count: Node) -> Dim:
    """A size that a tensor holds."""
    if KIND[count.dtype] not in "iu" or count.size != 1:
        raise TypeError(f"{operation}: a size must be an integer, not {describe(*count.type)}")
    negative = Failure(ValueError, f"{operation}: a size is negative")
    return known_size(ensure(less_equal(0, count), count, negative))


def shape_of(operation: str, shape: Any) -> Shape:
    sizes = shape if type(shape) is tuple or is_sequence(shape) else (shape,)
    return tuple([size_of(operation, size) for size in sizes])


def valid_shape(operation: str, shape: Any) -> Shape:
    """`shape_of`, for a shape that no primitive will check."""
    sizes = shape_of(operation, shape)
    if any(type(size) is int and size < 0 for size in sizes):
        raise ValueError(f"{operation}: the shape {sizes} has a negative size")
    return sizes


def axis_of(operation: str, axis: Any, shape: Shape, added: int = 0) -> int:
    """`axis` counted from 0, in a tensor that has `added` more axes than `shape`."""
    ndim = len(shape) + added
    number: int = axis if type(axis) is int else size_of(operation, axis, "an axis")
    if not -ndim <= number < ndim:
        from numpy.exceptions import AxisError

        raise AxisError(f"{operation}: axis {number} is out of bounds for shape {shape}")
    return number % ndim


@cache
def _all_axes(ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim))


def axes_of(operation: str, axis: Any, shape: Shape, added: int = 0) -> tuple[int, ...]:
    """One axis or several, counted from 0. None is all of them."""
    if axis is None:
        return _all_axes(len(shape))
    if type(axis) is int:
        return (axis_of(operation, axis, shape, added),)
    if type(axis) is not tuple:
        if isinstance(axis, Tensor) and (axis.ndim > 1 or KIND[axis.dtype] not in "iu"):
            problem = f"{operation}: an axis must be an integer, not {describe(*peek(axis).type)}"
            raise TypeError(explain(problem, f"{operation}()"))
        if type(axis) is bool and operation in ("var", "std"):  # PyTorch's `unbiased`
            raise TypeError(explain(f"{operation}: {axis} is not an axis", f"{operation}()"))
        if not is_sequence(axis):
            return (axis_of(operation, axis, shape, added),)
    axes = tuple([axis_of(operation, one, shape, added) for one in axis])
    if len(set(axes)) < len(axes):
        raise ValueError(f"{operation}: {axis} repeats an axis of shape {shape}")
    return axes


def along_or_flat(operation: str, x: Node, axis: Any) -> tuple[Node, int]:
    """`x` and its axis, where None stands for all the elements in one line."""
    if axis is None:
        return reshape(x, (x.size,)), 0
    return x, axis_of(operation, axis, x.shape)


def dtype_or(dtype: Any, default: DType) -> DType:
    return default if dtype is None else canonical(dtype)


def peek_type(x: Any) -> Node:
    """A node with the shape and type of `x`, whose value is not used."""
    return peek(x) if isinstance(x, Tensor) else node_of(x)


def check_kind(operation: str, x: Node, kinds: str) -> Node:
    if KIND[x.dtype] not in kinds:
        raise TypeError(f"{operation}: not defined for {x.dtype} (given shape {x.shape})")
    return x


def cast_index(index: Node) -> Node:
    """`index` as int64. A huge uint64 saturates, so that it does not count from the end."""
    is_uint64 = index.dtype is dtypes.uint64
    return cast(minimum(index, (1 << 63) - 1) if is_uint64 else index, dtypes.int64)


def check_ndim(operation: str, x: Node, least: int, most: int | None = None) -> Node:
    if x.ndim < least or (most is not None and x.ndim > most):
        count = f"at least {least}" if most is None else f"{least} to {most}"
        wanted = f"{least if least == most else count} {'axis' if (most or least) == 1 else 'axes'}"
        raise ValueError(f"{operation}: needs {wanted}, but the shape is {x.shape}")
    return x


def check_choice(operation: str, what: str, value: Any, *choices: str) -> None:
    if value not in choices:
        listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise ValueError(f"{operation}: {what} must be {listed}, not {value!r}")


def whole_number(operation: str, name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{operation}: {name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{operation}: {name} must be {least} or more, not {value}")
    return operator.index(value)


def require(holds: Tensor, x: Tensor, problem: str) -> Tensor:
    """`x`, which raises `ValueError` when it is computed, unless `holds` everywhere."""
    return wrap(ensure(read(holds), read(x), Failure(ValueError, problem)))


def require_early(holds: Any, x: Tensor, problem: str) -> Tensor:
    """`require`, but it raises at once if `holds` has a value."""
    flags = node_of(holds, dtypes.bool_)
    everywhere = wrap(min_(flags, range(flags.ndim)))
    if not has_value(everywhere):
        return require(everywhere, x, problem)
    if not everywhere.item():
        raise ValueError(problem)
    return x


def widen_for_formula(x: Node) -> tuple[Node, DType]:
    """`x` in a type that is precise enough for a formula of several steps, and the result's."""
    if x.dtype in INEXACT:
        return cast(x, float32) if x.dtype in HALF else x, x.dtype
    dtype = default_dtype("f")
    return cast(x, float64 if x.dtype.itemsize > 2 else dtype), dtype


class rename_errors:  # noqa: N801 (it reads as a function)
    """Errors of the operation `inner` in this block name `outer`, which the user called."""

    def __init__(self, inner: str, outer: str) -> None:
        self.inner, self.outer = inner, outer

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and str(error).startswith(f"{self.inner}:"):
            error.args = (self.outer + str(error).removeprefix(self.inner),)
