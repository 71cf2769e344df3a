"""The formats: compressed rows, compressed columns, and coordinates."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from pullback._tensor.patterned import Sparsity, lend_index
from pullback._tensor.tensor import Tensor
from pullback.sparse import _patterns as patterns
from pullback.sparse import _products as products
from pullback.sparse._arrays import FORMATS, sparray


class _Compressed(sparray):
    """CSR, or for CSC the same parts read as the transpose."""

    __slots__ = ()
    _parts = "data", "indices", "indptr"
    _step: ClassVar[int]  # a slice with it turns (row, column) into (compressed axis, other axis)

    @property
    def indices(self) -> Tensor:
        """The column of each entry, or for CSC its row. It cannot be written to."""
        return lend_index(self._pattern.indices[0])

    @property
    def indptr(self) -> Tensor:
        """Where the entries of each row start, or for CSC each column's, and then `nnz`."""
        return lend_index(self._pattern.indices[1])

    @property
    def T(self) -> sparray:  # noqa: N802
        """The transpose, which shares `data`. That of CSR is CSC, and the other way round."""
        kind = csc_array if self._step == 1 else csr_array
        return kind._of(self._payload, Sparsity(self.shape[::-1], self._pattern.indices))

    def _coordinates(self) -> tuple[Tensor, Tensor]:
        indices, indptr = self._pattern.indices
        row, col = (patterns.expand(indptr, self._entries()), indices)[:: self._step]
        return row, col

    def _product(self) -> products.Product:
        indices, indptr = self._pattern.indices
        return products.by_rows(indices, indptr, self.shape[:: self._step], self._step < 0)

    @classmethod
    def _from_entries(cls, data: Tensor, row: Tensor, col: Tensor, shape: Any) -> Self:
        major, minor = (row, col)[:: cls._step]
        data, indices, indptr = patterns.compress(data, major, minor, shape[:: cls._step])
        return cls._of(data, patterns.make_pattern(shape, indices, indptr, compressed=True))

    @classmethod
    def _from_parts(cls, name: str, data: Tensor, indices: Any, indptr: Any, shape: Any) -> Self:
        indices = patterns.parse_index(name, "indices", indices, data.size)
        indptr = patterns.parse_index(name, "indptr", indptr)
        if shape is None:
            sizes = max(indptr.size - 1, 0), patterns.infer_size(name, indices)
            shape = patterns.parse_shape(name, sizes[:: cls._step])
        (major, minor), (outer, inner) = shape[:: cls._step], ("row", "column")[:: cls._step]
        indptr = patterns.check_indptr(name, outer, indptr, major, data.size)
        indices = patterns.check_range(name, inner, indices, minor)
        return cls._of(data, patterns.make_pattern(shape, indices, indptr, compressed=True))


class csr_array(_Compressed):  # noqa: N801
    """A sparse matrix in compressed rows: the quickest format for `a @ x`.

    Args:
        arg1: `(data, indices, indptr)`, where row `i` has the entries from `indptr[i]` to
            `indptr[i + 1]`, or anything that `coo_array` takes. Coordinates are sorted, and
            duplicates among them are added up.

    Raises:
        IndexError: If an index is out of range.
        TypeError: If an index is not an integer.
        ValueError: If the parts do not fit each other.

    >>> pb.sparse.csr_array(([5, 1, 2], [2, 0, 1], [0, 1, 3]), shape=(2, 3)).toarray().tolist()
    [[0, 0, 5], [1, 2, 0]]
    """

    __slots__ = ()
    format, _step = "csr", 1


class csc_array(_Compressed):  # noqa: N801
    """Like `csr_array`, in compressed columns. It is what the transpose of that gives.

    >>> pb.sparse.csc_array(([5, 1], [1, 0], [0, 1, 2])).toarray().tolist()
    [[0, 1], [5, 0]]
    """

    __slots__ = ()
    format, _step = "csc", -1


class coo_array(sparray):  # noqa: N801
    """A sparse matrix as a list of entries, in any order. Those at one place add up.

    The errors are those of `csr_array`.

    Args:
        arg1: `(data, (row, col))`, a dense matrix, a sparse array of ours or SciPy's, or a shape
            for a matrix of zeros.
        shape: By default, the largest indices decide it.

    >>> pb.sparse.coo_array(([1, 2, 4], ([0, 1, 0], [1, 0, 1]))).toarray().tolist()
    [[0, 5], [2, 0]]
    """

    __slots__ = ()
    format, _parts = "coo", ("data", "row", "col")

    @property
    def row(self) -> Tensor:
        """The row of each entry. It cannot be written to."""
        return lend_index(self._pattern.indices[0])

    @property
    def col(self) -> Tensor:
        """The column of each entry. It cannot be written to."""
        return lend_index(self._pattern.indices[1])

    @property
    def coords(self) -> tuple[Tensor, Tensor]:
        """`(row, col)`."""
        return self.row, self.col

    @property
    def T(self) -> sparray:  # noqa: N802
        """The transpose, which shares `data`."""
        return self._of(self._payload, Sparsity(self.shape[::-1], self._pattern.indices[::-1]))

    def _coordinates(self) -> tuple[Tensor, Tensor]:
        row, col = self._pattern.indices
        return row, col

    def _product(self) -> products.Product:
        return products.by_coordinates(*self._coordinates(), self.shape[0])

    @classmethod
    def _from_entries(cls, data: Tensor, row: Tensor, col: Tensor, shape: Any) -> Self:
        return csr_array._from_entries(data, row, col, shape)._convert(cls)  # type: ignore[no-any-return]

    @classmethod
    def _from_parts(cls, name: str, data: Tensor, row: Any, col: Any, shape: Any) -> Self:
        row = patterns.parse_index(name, "row", row, data.size)
        col = patterns.parse_index(name, "col", col, data.size)
        if shape is None:
            shape = patterns.parse_shape(name, [patterns.infer_size(name, x) for x in (row, col)])
        row = patterns.check_range(name, "row", row, shape[0])
        col = patterns.check_range(name, "column", col, shape[1])
        return cls._of(data, patterns.make_pattern(shape, row, col, compressed=False))


FORMATS.update((kind.format, kind) for kind in (csr_array, csc_array, coo_array))
