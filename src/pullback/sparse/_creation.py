"""Making sparse arrays."""

import operator
from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import check_choice
from pullback.sparse._arrays import FORMATS, is_scipy, sparray
from pullback.sparse._patterns import parse_shape


def issparse(x: Any, /) -> bool:
    """Whether `x` is one of pullback's sparse arrays.

    >>> pb.sparse.issparse(pb.sparse.eye_array(2)), pb.sparse.issparse(pb.eye(2))
    (True, False)
    """
    return isinstance(x, sparray)


def asarray(m: Any, /, dtype: Any = None, *, format: str | None = None) -> sparray:
    """A sparse array from one of SciPy's, or from the nonzero elements of a dense matrix.

    SciPy's memory is copied.

    Args:
        format: "csr", "csc" or "coo". By default those three are kept, and all else becomes CSR.

    Raises:
        ValueError: Unless `m` has two axes.

    >>> a = pb.sparse.asarray(pb.asarray([[0.0, 2.0], [3.0, 0.0]]))
    >>> a.data.tolist(), a.indices.tolist(), a.indptr.tolist()
    ([2.0, 3.0], [1, 0], [0, 1, 2])
    """
    if not (issparse(m) or is_scipy(m)):
        m = pb.asarray(m, dtype)  # a tuple is a matrix here, and no list of parts
    elif format is None and m.format in FORMATS:
        format = m.format
    return _choose_format("asarray", format)(m, dtype=dtype)  # type: ignore[no-any-return]


def _choose_format(name: str, format: str | None) -> Any:
    check_choice(name, "format", format or "csr", *FORMATS)
    return FORMATS[format or "csr"]


def diags_array(
    diagonals: Any,
    /,
    *,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: Any = None,
) -> sparray:
    """A sparse array with these diagonals, by default CSR.

    Args:
        diagonals: One for each offset, or with a single offset, that one diagonal. A number fills
            its diagonal.
        offsets: How far each lies above the main diagonal.
        shape: By default the matrix is square, and just fits the first diagonal.

    Raises:
        ValueError: If a diagonal has the wrong length.

    >>> pb.sparse.diags_array([-1, 2, -1], offsets=[-1, 0, 1], shape=(3, 3)).toarray().tolist()
    [[2, -1, 0], [-1, 2, -1], [0, -1, 2]]
    """
    if np.ndim(offsets) == 0:
        diagonals, offsets = [diagonals], [offsets]
    values, offsets = list(diagonals), list(map(operator.index, offsets))
    if not values or len(values) != len(offsets):
        raise ValueError(f"diags_array: {len(values)} diagonals, but {len(offsets)} offsets")
    if shape is None:
        shape = (pb.size(values[0]) + abs(offsets[0]),) * 2
    (rows, columns), parts = parse_shape("diags_array", shape), []
    values = [x if np.isscalar(x) else pb.asarray(x, dtype) for x in values]
    dtype = pb.result_type(*values, pb.bool) if dtype is None else dtype
    for given, k in zip(values, offsets, strict=True):
        length, value = min(rows + min(k, 0), columns - max(k, 0)), pb.asarray(given, dtype)
        if length < 0 or value.shape not in ((), (1,), (length,)):
            raise ValueError(
                f"diags_array: a diagonal of shape {value.shape} does not fit offset {k} of a "
                f"matrix of shape {(rows, columns)}"
            )
        steps = np.arange(length)
        parts.append((pb.broadcast_to(value, (length,)), steps - min(k, 0), steps + max(k, 0)))
    data, row, col = map(pb.concat, zip(*parts, strict=True))
    kind = _choose_format("diags_array", format)
    return kind((data, (row, col)), (rows, columns))  # type: ignore[no-any-return]


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: Any = None, format: str | None = None
) -> sparray:
    """An `m` by `n` sparse array with ones on diagonal `k`: by default square, CSR and floating.

    >>> pb.sparse.eye_array(2, 3, k=1).toarray().tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    shape = m, m if n is None else n
    return diags_array(1.0, offsets=k, shape=shape, format=format, dtype=dtype)
