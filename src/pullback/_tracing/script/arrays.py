"""NumPy's functions and methods in a script. Most are pullback's, with NumPy's default types."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pullback._array import creation, shapes
from pullback._array.arguments import axes_of
from pullback._array.numpy_functions import find_function
from pullback._ir.node import Node
from pullback._primitives import arithmetic as ops
from pullback._primitives.reductions import sum_
from pullback._support.dtypes import INEXACT, KIND, bool_, canonical, float64, int64
from pullback._tensor.conversion import numpy_types
from pullback._tensor.scope import read
from pullback._tensor.tensor import wrap
from pullback._tracing.script.operators import apply_ufunc, find_spread, list_operators
from pullback._tracing.script.state import Untranslatable, get_attempt, note_effect
from pullback._tracing.script.subscripts import get_item, set_item, to_stored
from pullback._tracing.script.values import (
    Array,
    Rank,
    Traced,
    adopt,
    as_array,
    as_node,
    find_promoted,
    find_rank,
    from_node,
    from_size,
    lift,
    list_nested,
    map_nested,
    to_tensor,
)

# These give no constants, which would be stored in the program.
_CREATING = {np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.arange, np.linspace}
_CREATING |= {np.zeros_like, np.ones_like, np.empty_like, np.full_like}
# NumPy gives views, which a script follows only so far as to raise if it would matter.
_SHARING = {np.diagonal, np.diag, np.broadcast_to, np.split, np.array_split, np.real, np.imag}
_SHARING |= {np.atleast_1d, np.atleast_2d, np.broadcast_arrays, np.matrix_transpose}
_SHARING |= {np.atleast_3d, np.hsplit, np.vsplit, np.rot90, np.unstack, np.ix_}
_SHARING |= {np.linalg.diagonal, np.linalg.matrix_transpose}
# Their arrays take a common type, which for integers and float32 is not pullback's.
_PROMOTING = {np.dot, np.vdot, np.inner, np.outer, np.kron, np.tensordot, np.cross, np.einsum}
_PROMOTING |= {np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack, np.append}
_PROMOTING |= {np.dstack, np.block, np.convolve, np.correlate, np.polyval, np.polyfit, np.corrcoef}
_COMBINERS = {
    np.add: ops.add,
    np.multiply: ops.multiply,
    np.maximum: ops.maximum,
    np.minimum: ops.minimum,
}


def is_traced(arguments: Any) -> bool:
    return any(isinstance(x, Traced) for x in list_nested(arguments))


def call_with_values(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Call a function that only takes NumPy's own arrays, and may give views of them."""
    taken: list[tuple[Any, Any]] = []

    def take(x: Any) -> Any:
        if not isinstance(x, Traced):
            return x
        remedy = "Write it with other functions, or call it through pb.callback."
        value = x.get_value(f"`{name}`, which pullback lacks,", remedy)
        if x.rank is Rank.ARRAY:
            taken.append((x.storage, value))
        return value

    def give(value: Any) -> Any:
        if type(result := adopt(value)) is Array and isinstance(value, np.ndarray):
            result.storage.join(storage for storage, x in taken if np.may_share_memory(x, value))
        return result

    args, kwargs = map_nested(take, (args, kwargs))
    return map_nested(give, function(*args, **kwargs))


def _take_operand(x: Any) -> Any:
    """A snapshot, since pullback's functions may give an argument back."""
    return wrap(x.read()) if type(x) is Array else to_tensor(x)


def _call_ours(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with numpy_types():
        args, kwargs = map_nested(_take_operand, (args, kwargs))
        return map_nested(adopt, function(*args, **kwargs))


def call_numpy(function: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_nested(lift, (args, kwargs))
    if (out := kwargs.pop("out", None)) is not None:
        set_item(out, ..., call_numpy(function, *args, **kwargs))
        return out
    if function is np.ndarray or function in _CREATING:
        return _create(function, *args, **kwargs)
    if not is_traced((args, kwargs)):
        return map_nested(adopt, function(*args, **kwargs))
    if function in _OWN:
        return _OWN[function](*args, **kwargs)
    if (ours := find_function(function)) is None:
        return call_with_values(function, function.__name__, args, kwargs)
    if function in (np.sum, np.mean) and len(args) == 1 and not kwargs and find_spread(args[0]):
        return _reduce_picked(args[0], function is np.mean)
    arrays = [x for x in list_nested(args) if find_rank(x) is Rank.ARRAY]
    if function in _PROMOTING and len({x.dtype for x in arrays}) > 1:
        dtype = find_promoted(arrays)
        args = map_nested(lambda x: _convert(x, dtype) if find_rank(x) is Rank.ARRAY else x, args)
    result = _call_ours(ours, args, kwargs)
    if arrays and (function in _SHARING or (function is np.einsum and _is_einsum_view(*args))):
        for x in list_nested(result):
            x.storage.join(array.storage for array in arrays)
    return result


def _is_einsum_view(subscripts: Any, *operands: Any) -> bool:
    """One operand with no sum gives a view. NumPy says so, on an array of one element."""
    if isinstance(subscripts, str):
        (x, *others), before, after = operands, [subscripts], ()
    else:  # the operand, its labels, and perhaps those of the result
        x, others, before, after = subscripts, list(operands[2:]), [], operands
    if others or is_traced(after) or find_rank(x) is not Rank.ARRAY:
        return False
    sample = np.zeros((1,) * len(x.dims))
    arguments: list[Any] = [*before, sample, *after]
    return np.may_share_memory(sample, np.einsum(*arguments))


def call_ufunc(ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_nested(lift, (args, kwargs))
    if not is_traced((args, kwargs)):
        return map_nested(adopt, getattr(ufunc, method)(*args, **kwargs))
    if method == "__call__" and find_function(ufunc) and kwargs.keys() <= {"out", "dtype"}:
        return apply_ufunc(ufunc, *args, **kwargs)
    if method == "outer":
        a, b = map(as_array, args)
        return apply_ufunc(ufunc, _reshape(a, (*a.dims, *[1] * len(b.dims))), b, **kwargs)
    if method == "at" and (ufunc in _COMBINERS or ufunc is np.subtract):
        x, key, value = args
        return set_item(
            x, key, -value if ufunc is np.subtract else value, _COMBINERS.get(ufunc, ops.add)
        )
    if method != "__call__" and (ours := find_function(ufunc, method)):
        return _call_ours(ours, args, kwargs)
    name = f"{ufunc.__name__}.{method}".removesuffix(".__call__") + "".join(
        f"({x}=)" for x in kwargs
    )
    return call_with_values(getattr(ufunc, method), name, args, kwargs)


def _create(function: Any, *args: Any, **kwargs: Any) -> Array:
    if kwargs.pop("order", "C") not in "CK":
        raise Untranslatable("an array's memory order cannot be chosen")
    function = np.empty if function is np.ndarray else function
    if function is np.linspace and len(args) > 4:
        raise Untranslatable("linspace takes `dtype` only as a keyword here, and has no `retstep`")
    args = map_nested(
        lambda x: x.item() if isinstance(x, np.integer) and function is not np.full else x, args
    )
    result: Array = _call_ours(find_function(function), args, kwargs)  # type: ignore[arg-type]
    result.rank = Rank.ARRAY
    return result


def _reduce_picked(x: Array, is_mean: bool) -> Any:
    dense, mask = (read(tensor) for tensor in x.spread[:2])
    total = call_numpy(np.sum, from_node(ops.where(mask, dense, 0)))
    if not is_mean:
        return total
    count = sum_(ops.cast(mask, int64), range(mask.ndim))
    return _convert(total / from_node(count), x.dtype if x.dtype in INEXACT else float64)


def _convert(x: Any, dtype: Any) -> Array:
    node = as_node(x, None if dtype is None else canonical(dtype))
    return from_node(node, Rank.ARRAY if find_rank(x) is Rank.ARRAY else None)


def _as_array(x: Any, dtype: Any = None, order: Any = None, copy: bool | None = None) -> Array:
    if find_rank(x) is Rank.ARRAY and not copy and (dtype is None or canonical(dtype) is x.dtype):
        return _as_contiguous(x, order) if order in ("C", "c", "F", "f") else x
    return from_node(_convert(x, dtype).read(), Rank.ARRAY)


def _as_contiguous(x: Array, order: str) -> Array:
    """`x` if it is surely contiguous in this order. Otherwise NumPy may copy it."""
    view = (_transpose(x) if order in ("F", "f") else x).get_map()
    long: list[Any] = [axis for axis, size in zip(view.axes, view.shape, strict=True) if size != 1]
    if len(long) == 1:  # it reshapes to a vector whatever its stride
        is_contiguous = view.places[long[0]][1] == 1 and set(view.base[long[0] + 1 :]) <= {1}
    else:
        is_contiguous = view.reshape((math.prod(x.dims),)) is not None
    return x if is_contiguous else _make_twin(x, x.read())


def _make_twin(x: Array, node: Node) -> Array:
    """An array that NumPy may give as a view of `x`, or as a copy."""
    result = from_node(node, Rank.ARRAY)
    result.storage.join([x.storage])
    return result


def _reshape(x: Any, shape: Any, order: str | None = "C") -> Array:
    x = as_array(x)
    if order not in ("C", "c", "F", "f", None):
        raise Untranslatable(f"order={order!r} depends on an array's memory; use 'C' or 'F'")
    if order in ("F", "f"):
        return _transpose(
            _reshape(_transpose(x), tuple(np.atleast_1d(np.array(shape, object)))[::-1])
        )
    copy = read(shapes.reshape(wrap(x.read()), map_nested(to_tensor, shape)))
    if (view := x.get_map().reshape(copy.shape)) is not None:
        return x.viewed(view)  # type: ignore[no-any-return]
    return _make_twin(x, copy)


def _transpose(x: Any, axes: Any = None) -> Array:
    dims = (x := as_array(x)).dims
    order = range(len(dims))[::-1] if axes is None else axes_of("transpose", axes, dims)
    if len(order) != len(dims):
        raise ValueError(f"transpose: {axes} does not reorder the axes of shape {dims}")
    return x.viewed(x.get_map().transpose(order))  # type: ignore[no-any-return]


def _permute_like(function: Callable[..., Any]) -> Callable[..., Array]:
    """For a function that only reorders axes: NumPy says how, on an array with no elements."""

    def permute(x: Any, *args: Any, **kwargs: Any) -> Array:
        return _transpose(
            x, function(np.empty(range(len(as_array(x).dims))), *args, **kwargs).shape
        )

    return permute


def _reshape_like(function: Callable[..., Any]) -> Callable[..., Array]:
    def reshape(x: Any, *args: Any, **kwargs: Any) -> Array:
        return _reshape(x, read(function(wrap(as_node(x)), *args, **kwargs)).shape)

    return reshape


def _flip(x: Any, axis: Any = None) -> Array:
    axes = axes_of("flip", axis, dims := (x := as_array(x)).dims)
    return get_item(
        x, (*(slice(None, None, -1 if at in axes else 1) for at in range(len(dims))), ...)
    )


def _where(test: Any, *choices: Any) -> Any:
    if not choices:
        return call_numpy(np.nonzero, test)
    operands = [x if find_rank(x) is not None else as_array(x) for x in choices]
    dtype = find_promoted(operands)
    return from_node(ops.where(as_node(test, bool_), *(as_node(x, dtype) for x in operands)))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Any:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    x = _convert(x, None, **bounds)
    x = x if low is None else apply_ufunc(np.maximum, x, low)
    return x if high is None else apply_ufunc(np.minimum, x, high)


def _fill_diagonal(x: Array, value: Any) -> None:
    places = call_numpy(np.arange, from_size(x.dims[0]) if len(set(x.dims)) == 1 else min(x.dims))
    set_item(x, (places,) * len(x.dims), value)


_OWN: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.asarray, np.asanyarray), _as_array),
    np.ascontiguousarray: partial(_as_array, order="C"),
    np.astype: lambda x, dtype, copy=True: as_array(x).astype(dtype, copy),
    **{f: _permute_like(f) for f in (np.swapaxes, np.moveaxis, np.rollaxis)},
    np.array: lambda x, dtype=None, copy=True: _as_array(x, dtype, None, copy),
    np.copy: partial(_as_array, copy=True),
    np.reshape: lambda x, shape=None, order="C", newshape=None: _reshape(
        x, newshape if shape is None else shape, order
    ),
    np.ravel: lambda x, order="C": _reshape(_as_array(x, order=order or "C"), -1, order),
    np.squeeze: _reshape_like(shapes.squeeze),
    np.expand_dims: _reshape_like(shapes.expand_dims),
    np.transpose: _transpose,
    np.flip: _flip,
    np.flipud: partial(_flip, axis=0),
    np.fliplr: partial(_flip, axis=1),
    np.where: _where,
    np.clip: _clip,
    np.copyto: lambda x, value: set_item(x, ..., value),
    np.fill_diagonal: _fill_diagonal,
    np.shape: lambda x: as_array(x).shape,
    np.ndim: lambda x: len(as_array(x).dims),
    np.size: lambda x, axis=None: as_array(x).size if axis is None else as_array(x).shape[axis],
    np.isscalar: lambda x: find_rank(x) in (Rank.NUMBER, Rank.SCALAR),
    np.iscomplexobj: lambda x: KIND[as_array(x).dtype] == "c",
    np.result_type: lambda *xs: find_promoted(
        x if find_rank(x) is not None else np.zeros((), x)[()] for x in xs
    ),
}


class ScriptGrid:
    """`np.mgrid`."""

    def __getitem__(self, key: Any) -> Any:
        return _call_ours(creation.mgrid.__getitem__, (key,), {})


def _set_shape(x: Array, shape: Any) -> None:
    note_effect("setting `shape`", x.storage)
    if (new := _reshape(x, shape)).storage is not x.storage:
        raise AttributeError("this shape cannot be set without a copy; use reshape")
    x.map = new.map


def _iterate(x: Any) -> Iterator[Any]:
    if x.rank is not Rank.ARRAY or not x.dims:
        raise TypeError("a scalar cannot be iterated over")
    return (x[i] for i in range(x.shape[0]))


def _format(x: Traced, spec: str = "") -> str:
    if get_attempt().is_formatting and x.find_value() is None:
        return "?"
    return format(x.get_value("formatting"), spec)


def _take_part(function: Any, x: Any) -> Any:
    if KIND[x.dtype] != "c" and function is np.real:
        return x
    part = call_numpy(function, x)
    return from_node(part.read(), x.rank, x.sites) if x.rank is Rank.NUMBER else part


def _spread_axes(axes: tuple[Any, ...]) -> Any:
    return axes[0] if len(axes) == 1 else axes or None


def _sort(x: Array, *args: Any, **kwargs: Any) -> None:
    x.write(call_numpy(np.sort, x, *args, **kwargs).read())


def _refuse_attribute(x: Traced, name: str) -> Any:
    if name.startswith("_") or (not hasattr(np.ndarray, name) and name != "at"):
        raise AttributeError(f"an array has no attribute {name!r}")
    if name == "at":
        return to_tensor(x).at
    return lift(getattr(x.get_value(f"`.{name}`, which pullback lacks,"), name))


_AS_FUNCTIONS = """all any argmax argmin argsort clip conj conjugate cumprod cumsum diagonal dot
    max mean min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace
    var"""


def _call_any(function: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, np.ufunc):
        return call_ufunc(function, "__call__", *args, **kwargs)
    return call_numpy(function, *args, **kwargs)


def _make_method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call_any(function, *args, **kwargs)


def _make_conversion(kind: type) -> Callable[[Traced], Any]:
    return lambda x: kind(x.get_value(f"use as a Python {kind.__name__}"))


def bind_methods() -> None:
    methods = {
        **list_operators(),
        **{name: _make_method(getattr(np, name)) for name in _AS_FUNCTIONS.split()},
        **{f"__{kind.__name__}__": _make_conversion(kind) for kind in (bool, int, float, complex)},
        "__index__": lambda x: x.get_value("use as a Python int").__index__(),
        "__hash__": lambda x: hash(x.get_value("use as a key")),
        "__len__": lambda x: int(x.shape[0]),
        "__iter__": _iterate,
        "__getitem__": lambda x, key: get_item(as_array(x), key),
        "__setitem__": set_item,
        "__format__": _format,
        "__str__": _format,
        "__getattr__": _refuse_attribute,
        "__array__": lambda x, dtype=None, copy=None: np.asarray(
            x.get_value("NumPy's own array"), dtype
        ),
        "__array_ufunc__": lambda _, *args, **kwargs: call_ufunc(*args, **kwargs),
        "__array_function__": lambda _, f, types, args, kwargs: call_numpy(f, *args, **kwargs),
        **dict.fromkeys(
            ("copy", "__copy__", "__deepcopy__"), lambda x, *_: from_node(x.read(), x.rank, x.sites)
        ),
        "astype": lambda x, dtype, copy=True: _convert(x, dtype) if copy else _as_array(x, dtype),
        "reshape": lambda x, *shape, order="C": _reshape(x, _spread_axes(shape) or (), order),
        "transpose": lambda x, *axes: _transpose(x, _spread_axes(axes)),
        "flatten": lambda x, order="C": _reshape(x, -1, order).copy(),
        "fill": lambda x, value: x.write(to_stored(lift(value), x)),
        "sort": _sort,
        "view": lambda x, *args, **kwargs: (
            call_with_values(np.ndarray.view, ".view", (x, *args), kwargs)
            if args or kwargs
            else x.viewed(x.get_map())
        ),
        "item": lambda x: from_node(
            as_node(_reshape(x, ()), find_promoted([np.zeros((), x.dtype).item()])), Rank.NUMBER
        ),
        "shape": property(lambda x: tuple(map(from_size, x.dims)), _set_shape),
        "ndim": property(lambda x: len(x.dims)),
        "size": property(lambda x: from_size(math.prod(x.dims))),
        "itemsize": property(lambda x: x.dtype.itemsize),
        "T": property(_transpose, lambda x, value: set_item(_transpose(x), ..., value)),
        "mT": property(lambda x: call_numpy(np.swapaxes, x, -1, -2)),
        "real": property(partial(_take_part, np.real)),
        "imag": property(partial(_take_part, np.imag)),
    }
    for name, method in methods.items():
        setattr(Traced, name, method)
