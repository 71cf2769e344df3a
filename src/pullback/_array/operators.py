"""Python's operators on tensors, and what NumPy's functions do when they meet one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._array import arithmetic, products
from pullback._array.exporting import for_numpy
from pullback._array.indexing import assignment
from pullback._array.numpy_functions import find_function
from pullback._ir.node import ABSTRACT, TAPED, VARIED
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementwise import Elementwise
from pullback._support.dtypes import INEXACT, KIND, RANK
from pullback._tensor.conversion import SCALAR_KIND
from pullback._tensor.parts import is_stored_back, pass_on
from pullback._tensor.patterned import Patterned
from pullback._tensor.scope import assign, read
from pullback._tensor.tensor import Tensor, peek, wrap

Operator = Callable[[Any, Any], Any]

# The name of the special method, its function and NumPy's, and the primitive that it is on floats.
_ARITHMETIC: list[tuple[str, Operator, np.ufunc, Elementwise | None]] = [
    ("add", arithmetic.add, np.add, ops.add),
    ("sub", arithmetic.subtract, np.subtract, ops.subtract),
    ("mul", arithmetic.multiply, np.multiply, ops.multiply),
    ("truediv", arithmetic.divide, np.divide, ops.divide),
    ("floordiv", arithmetic.floor_divide, np.floor_divide, None),
    ("mod", arithmetic.remainder, np.remainder, None),
    ("divmod", arithmetic.divmod, np.divmod, None),
    ("pow", arithmetic.pow, np.power, None),
    ("matmul", products.matmul, np.matmul, None),
    ("and", arithmetic.bitwise_and, np.bitwise_and, None),
    ("or", arithmetic.bitwise_or, np.bitwise_or, None),
    ("xor", arithmetic.bitwise_xor, np.bitwise_xor, None),
    ("lshift", arithmetic.bitwise_left_shift, np.left_shift, None),
    ("rshift", arithmetic.bitwise_right_shift, np.right_shift, None),
]
_COMPARISONS: list[tuple[str, Operator, np.ufunc, Elementwise | None]] = [
    ("eq", arithmetic.equal, np.equal, ops.equal),
    ("ne", arithmetic.not_equal, np.not_equal, ops.not_equal),
    ("lt", arithmetic.less, np.less, ops.less),
    ("le", arithmetic.less_equal, np.less_equal, ops.less_equal),
    ("gt", arithmetic.greater, np.greater, ops.less),
    ("ge", arithmetic.greater_equal, np.greater_equal, ops.less_equal),
]
_UFUNCS = {ufunc: function for _, function, ufunc, _ in _ARITHMETIC + _COMPARISONS}
OPERANDS = (Tensor, Patterned, np.ndarray, np.generic, list, tuple, range, *SCALAR_KIND)


def _operator(function: Operator, op: Elementwise | None, reflected: bool = False) -> Operator:
    # These have no primitive of their own, so an error about shapes would name the wrong one.
    mirrored = function in (arithmetic.greater, arithmetic.greater_equal)
    floats = {dtype for dtype in INEXACT if op and KIND[dtype] in op.kinds}

    def method(self: Tensor, other: Any, /) -> Any:
        # Floats of one type need no promotion, and are most of what programs do.
        if op and not self._is_structured and (a := read(self)).dtype in floats:
            if type(other) is float or type(other) is int:
                return wrap(op.on_floats(a, other, reflected or mirrored))
            dense = isinstance(other, Tensor) and not other._is_structured
            if dense and not mirrored and (b := read(other)).dtype is a.dtype:
                return wrap(op.on_floats(a, b, reflected))
        if not isinstance(other, OPERANDS):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _in_place(name: str, operator: Operator) -> Operator:
    def method(self: Tensor, other: Any, /) -> Any:
        if (result := operator(self, other)) is NotImplemented:
            return result
        shape, dtype = self.shape, self.dtype
        if result.shape != shape:
            raise ValueError(f"{name}: a result of shape {result.shape} cannot replace {shape}")
        if result.dtype is not dtype:
            kinds = KIND[result.dtype], KIND[dtype]
            if RANK[kinds[0]] > RANK[kinds[1]] or kinds == ("i", "u"):
                raise TypeError(f"{name}: a result of type {result.dtype} cannot replace {dtype}")
            result = result.astype(dtype)
        if isinstance(self, Patterned):
            self._take(result)
        else:
            assign(self, result._node)
        if self._link and not is_stored_back(self._link[4]):
            pass_on(self, assignment(..., result))
        return self

    return method


def special_methods() -> dict[str, Any]:
    methods = {f"__{name}__": _operator(f, op) for name, f, _, op in _ARITHMETIC + _COMPARISONS}
    for name, function, _, op in _ARITHMETIC:
        methods[f"__r{name}__"] = _operator(function, op, reflected=True)
        if name != "divmod":
            forward = methods[f"__{name}__"]
            methods[f"__i{name}__"] = _in_place(f"in-place {function.__name__}", forward)
    for name, method in methods.items():
        method.__name__, method.__qualname__ = name, f"Tensor.{name}"
    return methods


def _is_traced(value: Any) -> bool:
    """Whether it holds a tensor that has no value yet, or whose derivative NumPy would drop."""
    if isinstance(value, list | tuple | dict):
        return any(map(_is_traced, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and bool(peek(value).flags & (ABSTRACT | VARIED | TAPED))


def ufunc_on_tensors(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    """`ndarray * tensor` gives a tensor. So does a traced tensor. The rest is NumPy's work."""
    if method == "__call__" and not options and ufunc in _UFUNCS:
        return _UFUNCS[ufunc](*inputs)
    if (
        _is_traced((inputs, options))
        and "out" not in options
        and (ours := find_function(ufunc, method))
    ):
        return ours(*inputs, **options)
    # NumPy's `at` writes even to an array that is read-only.
    if any(
        isinstance(x, Tensor) for x in (inputs[:1] if method == "at" else options.get("out", ()))
    ):
        raise TypeError(f"numpy.{ufunc.__name__} cannot write to a tensor; use assignment or .at[]")
    return getattr(ufunc, method)(*for_numpy(inputs), **for_numpy(options))


def function_on_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in (np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type):
        # These look only at the type, so a stand-in of no size in memory will do.
        args = [
            np.broadcast_to(x.dtype.type(0), x.shape) if isinstance(x, Tensor) else x for x in args
        ]
    elif _is_traced((args, kwargs)) and (ours := find_function(function)):
        return ours(*args, **kwargs)
    args, kwargs = for_numpy(tuple(args)), for_numpy(kwargs)
    # NumPy's own implementation, which does not ask a tensor in some other container again.
    return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
