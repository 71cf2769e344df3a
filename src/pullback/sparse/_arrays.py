"""The sparse array: what its formats share."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

import pullback as pb
from pullback._array.operators import OPERANDS
from pullback._ir.node import Node
from pullback._ir.source import here
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementwise import Elementwise
from pullback._support.dtypes import KIND, RANK, DType
from pullback._support.options import options
from pullback._support.pickling import decode_class, encode_class, pickles_as, reduce_to
from pullback._tensor.conversion import as_tensor
from pullback._tensor.patterned import SparseBase, Sparsity, combine_with_scalar
from pullback._tensor.placement import parse_device
from pullback._tensor.scope import tracing
from pullback._tensor.symint import SymInt
from pullback._tensor.tensor import Binary, Tensor, value_of, wrap
from pullback.sparse import _patterns as patterns
from pullback.sparse import _products as products

FORMATS: dict[str, Any] = {}  # the classes, which `_formats.py` enters by their `format`


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    function = getattr(pb, name)

    def method(self: sparray, other: Any, /) -> Any:
        if not (isinstance(other, OPERANDS) or is_scipy(other)):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _refuse(what: str, remedy: str) -> NoReturn:
    raise TypeError(f"{what} would make a sparse array dense, at {here().quote()}\n{remedy}")


def is_scipy(x: Any) -> bool:
    module = sys.modules.get("scipy.sparse")  # whoever has such an array has imported that
    return module is not None and bool(module.issparse(x))


class sparray(SparseBase):  # noqa: N801 (SciPy's name)
    """What `csr_array`, `csc_array` and `coo_array` have in common.

    `@` takes a tensor or a sparse array on either side. `+` and `-` take sparse arrays. `*` is
    elementwise, and `/` divides by a number or a tensor.

    >>> a = pb.sparse.asarray([[2.0, 0.0], [1.0, 3.0]])
    >>> ((a + a.T) @ pb.ones(2)).tolist()
    [5.0, 7.0]
    """

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves its operators to ours
    format: ClassVar[str]

    def __init__(self, arg1: Any, /, shape: Any = None, dtype: Any = None) -> None:
        if (kind := type(self)) is sparray:
            raise TypeError("make a sparse array with pb.sparse.asarray, csr_array or coo_array")
        name = kind.__name__
        shape = None if shape is None else patterns.parse_shape(name, shape)
        array = _parse(kind, name, arg1, shape, dtype)._convert(kind)
        if shape not in (None, array.shape):
            raise ValueError(f"{name}: shape={shape}, but the matrix has shape {array.shape}")
        if not tracing.scope:
            array = array._on(name, array._payload._get_device() or options.device)
        self._payload, self._pattern = array._payload, array._pattern

    # What a format supplies.

    def _coordinates(self) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _product(self) -> products.Product:
        raise NotImplementedError

    @classmethod
    def _from_entries(cls, data: Tensor, row: Tensor, col: Tensor, shape: Any) -> Self:
        """With duplicates added up, and in order."""
        raise NotImplementedError

    @property
    def T(self) -> sparray:  # noqa: N802
        """The transpose, which shares `data`. That of CSR is CSC, and the other way round."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows and of columns."""
        return self._pattern.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._payload.dtype

    @property
    def device(self) -> str:
        """Where it is kept and computed."""
        return self._payload.device

    @property
    def nnz(self) -> int:
        """The number of stored entries, with any duplicates and zeros among them."""
        return self._pattern.indices[0].shape[-1]  # type: ignore[no-any-return]

    @property
    def data(self) -> Tensor:
        """The values of the entries. Writing to this tensor changes the array."""
        return self._payload

    @data.setter
    def data(self, values: Any) -> None:
        if values is not self._payload:
            self._payload[...] = values

    @property
    def requires_grad(self) -> bool:
        """Whether `backward` can reach its `data`."""
        return self._payload.requires_grad

    @property
    def grad(self) -> Self | None:
        """What `backward` has added up for it, on its pattern."""
        gradient = self._payload.grad
        return None if gradient is None else self._of(gradient, self._pattern)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if isinstance(gradient, sparray):
            gradient = self._pattern.require("grad", gradient._pattern, gradient._payload)
        self._payload.grad = None if gradient is None else self.with_data(gradient)._payload

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Have `backward` collect a gradient for its entries, and return it."""
        self._payload.requires_grad_(requires_grad)
        return self

    def detach(self) -> Self:
        """The same value, with no derivative."""
        return self._map_payload(Tensor.detach)

    def with_data(self, data: Any) -> Self:
        """An array of the same pattern with these values, one for each entry.

        >>> a = pb.sparse.eye_array(2)
        >>> a.with_data(a.data + 4).toarray().tolist()
        [[5.0, 0.0], [0.0, 5.0]]
        """
        array = self._of(as_tensor(data), self._pattern)
        array._entries()
        return array

    def _entries(self) -> Tensor:
        """`data`, if that makes one matrix. Trees and `vmap` can put anything in its place."""
        data, index = self._payload, self._pattern.indices[0]
        if not isinstance(data, Tensor) or data.ndim != 1 or data.shape != index.shape:
            found = f"shape {data.shape}" if isinstance(data, Tensor) else type(data).__name__
            raise ValueError(
                f"a sparse array needs a vector with one value for each entry, but its data has "
                f"{found} and its indices have shape {index.shape}, at {here().quote()}\nA stack "
                "of sparse arrays can only be used through pb.vmap, or by its `data`."
            )
        return data

    def astype(self, dtype: Any) -> Self:
        """With its entries as another type."""
        return self._map_payload(lambda data: data.astype(dtype))

    def copy(self) -> Self:
        """An array of the same value, with `data` of its own."""
        return self._map_payload(pb.copy)

    def conj(self) -> Self:
        """The complex conjugate."""
        return self._map_payload(pb.conj)

    @property
    def real(self) -> Self:
        """The real part."""
        return self._map_payload(pb.real)

    @property
    def imag(self) -> Self:
        """The imaginary part."""
        return self._map_payload(pb.imag)

    def to_device(self, device: Any, /) -> Self:
        """The same value on `device`."""
        return self.copy()._on("to_device", parse_device("to_device", device) or options.device)

    def transpose(self) -> sparray:
        """`a.T`."""
        return self.T

    def toarray(self) -> Tensor:
        """The dense tensor."""
        return patterns.add_at(self._entries(), self._coordinates(), self.shape)

    def tocsr(self) -> Any:
        """By rows. A conversion sorts the entries, and adds up duplicates."""
        return self._convert(FORMATS["csr"])

    def tocsc(self) -> Any:
        """By columns. A conversion sorts the entries, and adds up duplicates."""
        return self._convert(FORMATS["csc"])

    def tocoo(self) -> Any:
        """In coordinates, with the same entries in the same order."""
        return self._convert(FORMATS["coo"])

    def _convert(self, kind: type[sparray]) -> Any:
        if type(self) is kind:
            return self
        if kind.format != "coo":
            return kind._from_entries(self._entries(), *self._coordinates(), self.shape)
        pattern = patterns.make_pattern(self.shape, *self._coordinates(), compressed=False)
        return kind._of(pb.copy(self._entries()), pattern)

    def _merge(self) -> Self:
        return self._from_entries(self._entries(), *self._coordinates(), self.shape)

    def to_scipy(self) -> Any:
        """A copy as SciPy's array of the same format."""
        import scipy.sparse

        parts = (self._entries(), *self._pattern.indices)
        data, *index = (np.array(value_of(x, "to_scipy", drops_derivative=True)) for x in parts)
        given = (data, tuple(index)) if self.format == "coo" else (data, *index)
        return getattr(scipy.sparse, f"{self.format}_array")(given, self.shape)

    def sum(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The sum of all elements, or a dense vector of those along `axis`."""
        return pb.sum(self, axis, dtype, keepdims=keepdims)

    def diagonal(self, k: int = 0) -> Tensor:
        """The elements `a[i, i + k]`, as a dense vector."""
        k = operator.index(k)
        (row, col), (rows, columns) = self._coordinates(), self.shape
        length = max(min(rows + min(k, 0), columns - max(k, 0)), 0)
        places = pb.where(col.astype(pb.int64) - row == k, col if k < 0 else row, length)
        return patterns.add_at(self._entries(), (places,), length + 1)[:length]

    def multiply(self, other: Any) -> sparray:
        """`a * other`, with a number, a sparse array, or a tensor that broadcasts to its shape.

        The result has the pattern of `a`.
        """
        return pb.multiply(self, other)  # type: ignore[return-value]

    def power(self, n: float) -> Self:
        """Each element to the power `n`, which is a positive number."""
        if not n > 0:
            _refuse(f"the power {n}", "For its entries alone, write a.with_data(a.data ** n).")
        return self._merge()._map_payload(lambda data: data**n)

    def dot(self, other: Any) -> Any:
        """`a @ other`."""
        return pb.matmul(self, other)

    # The protocol of `Patterned`.

    def _permute(self, order: tuple[int, ...]) -> Any:
        return self if order == (0, 1) else self.T

    def _sum(self, terms: Node, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        array = self.with_data(data := wrap(terms))
        if not axes:
            _refuse("a sum over no axes", "Write a.toarray() if that is meant.")
        if len(axes) == 2:
            total = pb.sum(data, dtype=data.dtype)
        else:
            total = (array if axes[0] else array.T) @ pb.ones(self.shape[axes[0]], data.dtype)
        kept = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return total.reshape(kept) if keepdims else total

    def _combine(self, op: Elementwise, f: Binary, x1: Any, x2: Any) -> Any:
        if (scaled := combine_with_scalar(self, op, f, x1, x2)) is not None:
            return scaled
        other = _operand(x2 if self is x1 else x1)
        if isinstance(other, sparray) and op in (ops.add, ops.subtract, ops.multiply):
            if other.shape != self.shape:
                raise ValueError(f"{op.name}: the shapes differ: {x1.shape} and {x2.shape}")
            if op is ops.multiply:
                return self.with_data(self._entries() * other._look_up(*self._coordinates()))
            return self._add(other, op, f) if self is x1 else other._add(self, op, f)
        if isinstance(other, Tensor) and (op is ops.multiply or (op is ops.divide and self is x1)):
            if pb.broadcast_shapes(self.shape, other.shape) != self.shape:
                raise ValueError(f"{op.name}: {other.shape} does not broadcast to {self.shape}")
            dense = other.reshape((1, 1, *other.shape)[-2:])  # an axis of 1 needs no indices
            index = (
                x if n != 1 else 0 for x, n in zip(self._coordinates(), dense.shape, strict=True)
            )
            return self.with_data(f(self._entries(), dense[tuple(index)]))
        _refuse(
            op.name,
            "Write a.toarray() in its place if that is meant, or a.with_data(...) to change only "
            "its entries. Sparse arrays add up, as in a + pb.sparse.eye_array(n).",
        )

    def _add(self, other: sparray, op: Elementwise, f: Binary) -> sparray:
        ours, theirs = self._entries(), other._entries()
        if self.format == other.format and self._pattern == other._pattern:
            return self._of(f(ours, theirs), self._pattern)
        dtype = pb.result_type(ours, theirs)
        ours, theirs = ours.astype(dtype), theirs.astype(dtype)
        data = pb.concat([ours, -theirs if op is ops.subtract else theirs])
        row, col = map(pb.concat, zip(self._coordinates(), other._coordinates(), strict=True))
        return self._from_entries(data, row, col, self.shape)

    def _look_up(self, row: Tensor, col: Tensor) -> Tensor:
        """The elements at these places."""
        merged: sparray = self.tocoo()._merge()
        width = self.shape[1]
        places = patterns.number_places(*merged._coordinates(), width)
        slots = pb.searchsorted(places, wanted := patterns.number_places(row, col, width))
        zero = pb.zeros(1, self.dtype)  # for the slot past the end
        is_stored = pb.concat([places, pb.full(1, -1)])[slots] == wanted
        return pb.where(is_stored, pb.concat([merged._payload, zero])[slots], zero[0])

    def _matmul(self, x1: Any, x2: Any) -> Any:
        a, b = _operand(x1), _operand(x2)
        if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
            raise ValueError(f"matmul: the inner sizes differ: {a.shape} @ {b.shape}")
        if isinstance(b, Tensor):
            return products.times_dense(a._product(), a._entries(), b, max(b.ndim - 2, 0))
        if isinstance(a, Tensor):
            return products.times_dense(b.T._product(), b._entries(), a, a.ndim - 1)
        (row, col), b = a._coordinates(), b.tocsr()
        indices, indptr = b._pattern.indices
        left, right = products.pair_entries(col, indptr)
        terms = a._entries()[left] * b._entries()[right]
        shape = patterns.parse_shape("matmul", (a.shape[0], b.shape[1]))
        return FORMATS["csr"]._from_entries(terms, row[left], indices[right], shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __pow__ = power

    def __imul__(self, other: Any) -> Self:
        self._take(self * other)
        return self

    def __itruediv__(self, other: Any) -> Self:
        self._take(self / other)
        return self

    def _take(self, value: Any) -> None:
        if RANK[KIND[value.dtype]] > RANK[KIND[self.dtype]]:
            raise TypeError(f"in-place scaling: {value.dtype} cannot replace {self.dtype}")
        self.data = value._payload

    def __neg__(self) -> Self:
        return self._map_payload(pb.negative)

    def __abs__(self) -> Self:
        return self._merge()._map_payload(pb.abs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(
            "this operation",
            "Write a.toarray() if that is meant. To apply a function to the entries alone, write "
            "a.with_data(f(a.data)); a product is a @ x.",
        )

    __bool__ = __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __array__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        dtype = getattr(self._payload, "dtype", type(self._payload).__name__)
        return f"<{self.format}_array of {dtype}, shape {self.shape}, {self.nnz} entries>"

    def __copy__(self) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        kind = encode_class(type(self))
        return reduce_to(_rebuild_sparse, kind, self._payload, self.shape, *self._pattern.indices)


@pickles_as("pullback.sparse.rebuild")
def _rebuild_sparse(kind: Any, data: Tensor, shape: Any, *indices: Tensor) -> Any:
    return decode_class(kind)._of(data, Sparsity(shape, indices))


def _operand(x: Any) -> Any:
    if is_scipy(x):
        return _parse(FORMATS["coo"], "a sparse operand", x, None, None)
    return x if isinstance(x, sparray) else as_tensor(x)


def _parse(kind: Any, name: str, given: Any, shape: Any, dtype: Any) -> Any:
    """The first argument of a constructor, in whichever format is nearest."""
    if isinstance(given, sparray):
        return given if dtype is None else given.astype(dtype)
    if is_scipy(given):
        shape = patterns.parse_shape(name, given.shape)
        x = given if given.format in FORMATS else given.tocsr()
        kind = FORMATS[x.format]
        if x.format == "coo":
            given = x.data, (x.row, x.col)
        else:  # SciPy allows spare room after the last entry
            given = x.data[: x.indptr[-1]], x.indices[: x.indptr[-1]], x.indptr
    if not isinstance(given, tuple):
        dense = pb.asarray(given, dtype)
        shape = patterns.parse_shape(name, dense.shape)
        row, col = pb.nonzero(dense)
        pattern = patterns.make_pattern(shape, row, col, compressed=False)
        return FORMATS["coo"]._of(dense[row, col], pattern)
    if len(given) == 2 and all(isinstance(size, int | np.integer | SymInt) for size in given):
        given, shape = ([], ([], [])), patterns.parse_shape(name, given)
    if len(given) == 2 and hasattr(given[1], "__len__") and len(given[1]) == 2:
        kind, given = FORMATS["coo"], (given[0], *given[1])
    elif len(given) != 3 or kind.format == "coo":
        forms = "(data, (row, col))" + " or (data, indices, indptr)" * (kind.format != "coo")
        raise TypeError(f"{name}: a tuple must be a shape, or {forms}")
    if (data := pb.asarray(given[0], dtype)).ndim != 1:
        raise ValueError(f"{name}: data must have one axis, but has shape {data.shape}")
    return kind._from_parts(name, data, *given[1:], shape)
