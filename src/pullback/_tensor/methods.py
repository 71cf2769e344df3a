"""The operators and NumPy-style methods of a tensor.

The array functions import `Tensor`, so this module cannot import them. It reaches them through
their package when a method is called, by which time `pullback` has loaded them all.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from pullback import _array as functions
from pullback._ir.source import called_by_user
from pullback._support.dtypes import KIND, Array
from pullback._tensor.symint import shown

if TYPE_CHECKING:
    import pullback._array.binding  # noqa: F401 (it tells mypy of the submodules)
    from pullback._array.indexing import At
    from pullback._tensor.tensor import Tensor

Binary: TypeAlias = Callable[[Any, Any], "Tensor"]
Method: TypeAlias = Callable[..., "Tensor"]
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Methods:
    __slots__ = ()

    # These are array functions as they stand, and `functions.binding` puts them here.
    __add__: ClassVar[Binary]
    __radd__: ClassVar[Binary]
    __iadd__: ClassVar[Binary]
    __sub__: ClassVar[Binary]
    __rsub__: ClassVar[Binary]
    __isub__: ClassVar[Binary]
    __mul__: ClassVar[Binary]
    __rmul__: ClassVar[Binary]
    __imul__: ClassVar[Binary]
    __truediv__: ClassVar[Binary]
    __rtruediv__: ClassVar[Binary]
    __itruediv__: ClassVar[Binary]
    __floordiv__: ClassVar[Binary]
    __rfloordiv__: ClassVar[Binary]
    __ifloordiv__: ClassVar[Binary]
    __mod__: ClassVar[Binary]
    __rmod__: ClassVar[Binary]
    __imod__: ClassVar[Binary]
    __pow__: ClassVar[Binary]
    __rpow__: ClassVar[Binary]
    __ipow__: ClassVar[Binary]
    __matmul__: ClassVar[Binary]
    __rmatmul__: ClassVar[Binary]
    __imatmul__: ClassVar[Binary]
    __and__: ClassVar[Binary]
    __rand__: ClassVar[Binary]
    __iand__: ClassVar[Binary]
    __or__: ClassVar[Binary]
    __ror__: ClassVar[Binary]
    __ior__: ClassVar[Binary]
    __xor__: ClassVar[Binary]
    __rxor__: ClassVar[Binary]
    __ixor__: ClassVar[Binary]
    __lshift__: ClassVar[Binary]
    __rlshift__: ClassVar[Binary]
    __ilshift__: ClassVar[Binary]
    __rshift__: ClassVar[Binary]
    __rrshift__: ClassVar[Binary]
    __irshift__: ClassVar[Binary]
    __lt__: ClassVar[Binary]
    __le__: ClassVar[Binary]
    __gt__: ClassVar[Binary]
    __ge__: ClassVar[Binary]
    __getitem__: ClassVar[Binary]
    __eq__: ClassVar[Binary]  # type: ignore[assignment]
    __ne__: ClassVar[Binary]  # type: ignore[assignment]
    __neg__: ClassVar[Callable[[Any], Tensor]]
    __pos__: ClassVar[Callable[[Any], Tensor]]
    __abs__: ClassVar[Callable[[Any], Tensor]]
    __invert__: ClassVar[Callable[[Any], Tensor]]
    __divmod__: ClassVar[Callable[[Any, Any], tuple[Tensor, Tensor]]]
    __rdivmod__: ClassVar[Callable[[Any, Any], tuple[Tensor, Tensor]]]
    __setitem__: ClassVar[Callable[[Any, Any, Any], None]]
    _store: ClassVar[Callable[[Any, Any, Any], None]]
    nonzero: ClassVar[Callable[[Any], tuple[Tensor, ...]]]
    all: ClassVar[Method]
    any: ClassVar[Method]
    argmax: ClassVar[Method]
    argmin: ClassVar[Method]
    argsort: ClassVar[Method]
    astype: ClassVar[Method]
    clip: ClassVar[Method]
    conj: ClassVar[Method]
    conjugate: ClassVar[Method]
    copy: ClassVar[Method]
    cumprod: ClassVar[Method]
    cumsum: ClassVar[Method]
    diagonal: ClassVar[Method]
    dot: ClassVar[Method]
    flatten: ClassVar[Method]
    max: ClassVar[Method]
    mean: ClassVar[Method]
    min: ClassVar[Method]
    prod: ClassVar[Method]
    ravel: ClassVar[Method]
    reshape: ClassVar[Method]
    round: ClassVar[Method]
    searchsorted: ClassVar[Method]
    squeeze: ClassVar[Method]
    std: ClassVar[Method]
    sum: ClassVar[Method]
    swapaxes: ClassVar[Method]
    take: ClassVar[Method]
    trace: ClassVar[Method]
    transpose: ClassVar[Method]
    var: ClassVar[Method]
    T: Tensor
    mT: Tensor  # noqa: N815
    real: Tensor
    imag: Tensor

    __hash__ = object.__hash__

    @property
    def ndim(self: Any) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self: Any) -> int:
        """The number of elements."""
        count: int = shown(math.prod(self.shape))
        return count

    @property
    def itemsize(self: Any) -> int:
        """The size of an element in bytes."""
        return int(self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        """The size of all the elements in bytes."""
        count: int = shown(self.size * self.itemsize)
        return count

    @property
    def at(self: Any) -> At:
        """Updates that give a new tensor: `x.at[i].set(v)`, `add`, `multiply`, `min`, `max`."""
        return functions.indexing.At(self)

    def repeat(self, repeats: Any, axis: int | None = None) -> Tensor:
        """`pb.repeat`."""
        return functions.repeating.repeat(self, repeats, axis)

    def item(self: Any) -> Any:
        """Its one element, as a Python number."""
        return functions.exporting.scalar(self, "item()")

    def tolist(self: Any) -> Any:
        """Its elements as nested lists of Python numbers."""
        return functions.exporting.to_list(self)

    def __bool__(self: Any) -> bool:
        return bool(functions.exporting.scalar(self, "bool()"))

    def __int__(self: Any) -> int:
        return int(functions.exporting.scalar(self, "int()"))

    def __float__(self: Any) -> float:
        return float(functions.exporting.scalar(self, "float()", drops_derivative=True))

    def __complex__(self: Any) -> complex:
        return complex(functions.exporting.scalar(self, "complex()", drops_derivative=True))

    def __index__(self: Any) -> int:
        if self.shape or KIND[self.dtype] not in "iu":
            raise TypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer")
        return int(functions.exporting.scalar(self, "use as a Python integer"))

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length, and cannot be iterated over")
        length: int = shown(self.shape[0])
        return length

    def __iter__(self: Any) -> Iterator[Tensor]:
        return functions.indexing.rows(self, range(len(self)), called_by_user(1))

    def __contains__(self, value: Any) -> bool:
        return bool(functions.reductions.any(self == value))

    def __repr__(self: Any) -> str:
        return functions.exporting.representation(self)

    def __str__(self) -> str:
        return format(self)

    def __format__(self: Any, spec: str) -> str:
        return functions.exporting.formatted(self, spec)

    def __copy__(self: Any) -> Tensor:
        twin, state = functions.exchange.duplicate(self)
        twin.__setstate__(state)
        return twin

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        twin, state = functions.exchange.duplicate(self)
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return functions.exchange.pickled(self)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        functions.exchange.set_state(self, state)

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Array:
        return functions.exporting.to_numpy(self, dtype, copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return functions.operators.ufunc_on_tensors(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return functions.operators.function_on_tensors(function, args, kwargs)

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
        return functions.exporting.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return functions.exporting.dlpack_device(self)
