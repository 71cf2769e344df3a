"""The methods of a tensor that need array functions or the tape. `binding.py` installs them."""

import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pullback._array import exchange, exporting, indexing, operators, reductions, repeating
from pullback._array.at import At
from pullback._ir.source import is_in_package
from pullback._support.dtypes import KIND, Array
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._support.hints.syntax import is_being_called, is_unpacked_as_pair
from pullback._support.hints.table import explain
from pullback._tensor import backward, hooks, tape
from pullback._tensor.symint import expose_sizes
from pullback._tensor.tensor import Tensor

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Methods:
    """Only a namespace: in each function, `self` is a `Tensor`."""

    def requires_grad_(self: Any, requires_grad: bool = True) -> Any:
        """Put it on the tape, so that `backward` fills in its `grad`, or take it off.

        Returns:
            The tensor itself.

        Raises:
            TypeError: If it holds integers or booleans.
        """
        tape.set_requires_grad(self, requires_grad)
        return self

    def backward(
        self: Any, gradient: Any = None, retain_graph: bool = False, **foreign: Unexpected
    ) -> None:
        """Add its gradient to the `grad` of each tensor on the tape that it depends on.

        Args:
            gradient: The cotangent, in this tensor's shape. A real scalar needs none.
            retain_graph: Keep the tape, for another `backward` through it.

        Raises:
            RuntimeError: If it depends on nothing on the tape, or that tape has been freed.

        >>> w = pb.asarray([1.0, 2.0]).requires_grad_()
        >>> pb.sum(w * w).backward()
        >>> w.grad.tolist()
        [2.0, 4.0]
        """
        if foreign:
            refuse_keywords(Methods.backward, foreign)
        backward.backward(self, gradient, retain_graph)

    def retain_grad(self: Any) -> None:
        """Have `backward` fill in the `grad` of this intermediate value too.

        >>> hidden = pb.asarray(3.0).requires_grad_() * 2
        >>> hidden.retain_grad()
        >>> (hidden * hidden).backward()
        >>> hidden.grad.item()
        12.0
        """
        hooks.retain_grad(self)

    def register_hook(self: Any, hook: Callable[[Tensor], Any]) -> hooks.RemovableHandle:
        """Have `backward` call `hook(gradient)`, and go on with its result unless that is None.

        Returns:
            A handle, whose `remove()` ends the calls.

        Raises:
            RuntimeError: If this tensor is not on the tape.

        >>> x = pb.asarray(3.0).requires_grad_()
        >>> handle = x.register_hook(lambda gradient: pb.clip(gradient, -1, 1))
        >>> (x * x).backward()
        >>> x.grad.item()
        1.0
        """
        return hooks.register_hook(self, hook)

    @property
    def at(self: Any) -> At:
        """Indexed updates that return a new tensor, and leave this one as it is.

        `x.at[index]` has `set(values)`, `add`, `multiply`, `min`, `max` and `get()`. A repeated
        index counts every time, except in `set`, where the last one wins.

        An index out of range raises `IndexError`. With `mode="clip"` it moves to the nearest end.
        With `mode="fill"` or `"drop"`, an update skips it, and `get` gives `fill_value`: by default
        NaN, True, or the integer furthest from 0.
        """
        return At(self)

    @property
    def size(self: Any) -> int:
        """The number of elements."""
        if is_being_called(sys._getframe(1)):  # an int that could be called would not be an `int`
            raise TypeError(explain("x.size is the number of elements, not a method", "size()"))
        count: int = math.prod(self.shape)
        return count if type(count) is int else expose_sizes(count)

    def repeat(self, repeats: Any, axis: int | None = None, *surplus: Unexpected) -> Tensor:
        """`pb.repeat`."""
        if surplus:
            raise TypeError(explain("repeat: too many positional arguments", "repeat()"))
        try:
            return repeating.repeat(self, repeats, axis)
        except ValueError as error:
            if not (isinstance(error, IndexError) or "do not fit" in str(error)):
                raise
            raise type(error)(explain(error, "repeat()")) from None

    def item(self: Any) -> Any:
        """Its one element, as a Python number.

        Raises:
            ValueError: Unless it has exactly one element.
            TypeError: While `jit` or `vmap` traces, when it has no value.
        """
        return exporting.scalar(self, "item()")

    def tolist(self: Any) -> Any:
        """Its elements as nested lists of Python numbers."""
        return exporting.to_list(self)

    def __bool__(self: Any) -> bool:
        return bool(exporting.scalar(self, "bool()"))

    def __int__(self: Any) -> int:
        return int(exporting.scalar(self, "int()"))

    def __float__(self: Any) -> float:
        return float(exporting.scalar(self, "float()", drops_derivative=True))

    def __complex__(self: Any) -> complex:
        return complex(exporting.scalar(self, "complex()", drops_derivative=True))

    def __index__(self: Any) -> int:
        if self.shape or KIND[self.dtype] not in "iu":
            raise TypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer")
        return int(exporting.scalar(self, "use as a Python integer"))

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length, and cannot be iterated over")
        length: int = expose_sizes(self.shape[0])
        return length

    def __iter__(self: Any) -> Iterator[Tensor]:
        caller, length = sys._getframe(1), len(self)
        if length != 2 and is_unpacked_as_pair(caller):
            problem = f"cannot unpack a tensor of shape {self.shape} into 2 values"
            raise ValueError(explain(problem, "unpack()"))
        return indexing.rows(self, range(length), not is_in_package(caller.f_code))

    def __contains__(self, value: Any) -> bool:
        return bool(reductions.any(self == value))

    def __repr__(self: Any) -> str:
        return exporting.representation(self)

    def __str__(self) -> str:
        return format(self)

    def __format__(self: Any, spec: str) -> str:
        return exporting.format_tensor(self, spec)

    def __copy__(self: Any) -> Tensor:
        twin, state = exchange.duplicate(self)
        exchange.set_state(twin, state)
        return twin

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        twin, state = exchange.duplicate(self)
        memo[id(self)] = twin
        exchange.set_state(twin, copy.deepcopy(state, memo))
        return twin

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return exchange.reduce_tensor(self)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        exchange.set_state(self, state)

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Array:
        return exporting.to_numpy(self, dtype, copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return operators.ufunc_on_tensors(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return operators.function_on_tensors(function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"the Array API version {api_version!r} is not one of {API_VERSIONS}")
        return sys.modules["pullback"]

    def __dlpack__(
        self: Any,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return exporting.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return exporting.dlpack_device(self)
