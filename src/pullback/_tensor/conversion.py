"""From what users pass to nodes, and the promotion of their types."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pullback._ir.node import Node, constant, data
from pullback._ir.sizes import Size
from pullback._primitives.arithmetic import cast
from pullback._primitives.views import MAX_AXES, concat, reshape
from pullback._support import dtypes, memory
from pullback._support.dtypes import INEXACT, KIND, RANK, Array, DType
from pullback._support.options import options
from pullback._tensor.eager_join import join_eagerly
from pullback._tensor.scope import read
from pullback._tensor.sharing import borrow_cuda_array, is_on_cuda
from pullback._tensor.symint import Real, SymInt
from pullback._tensor.tensor import Tensor, wrap

# Python's numbers have a kind but no width. NumPy's scalars are typed, so they are not here.
SCALAR_KIND: dict[type, str] = {bool: "b", int: "i", float: "f", complex: "c"}
SCALAR_KIND |= {Size: "i", SymInt: "i", Real: "f"}


class _AsNumpy(threading.local):
    depth = 0


_as_numpy = _AsNumpy()


@contextmanager
def numpy_types() -> Iterator[None]:
    """In this block and this thread, the default float is NumPy's."""
    _as_numpy.depth += 1
    try:
        yield
    finally:
        _as_numpy.depth -= 1


def default_dtype(kind: str) -> DType:
    if kind in "fc":
        real = dtypes.float64 if _as_numpy.depth else options.default_float
        return real if kind == "f" else dtypes.complex_of(real)
    return dtypes.bool_ if kind == "b" else dtypes.int64


def with_scalar(dtype: DType | None, kind: str) -> DType:
    """The type of an operation on a tensor and a Python number of the given kind."""
    if dtype is not None and RANK[KIND[dtype]] >= RANK[kind]:
        return dtype
    return (
        dtypes.complex_of(dtype)
        if dtype is not None and KIND[dtype] == "f"
        else default_dtype(kind)
    )


def node_of(x: Any, dtype: DType | None = None) -> Node:
    """A tensor, number, array or nested sequence as a node. Foreign memory is copied."""
    if isinstance(x, Tensor):
        node = read(x)
    elif isinstance(x, Node):
        node = x
    elif kind := SCALAR_KIND.get(type(x)):
        own = with_scalar(dtype, kind)
        node = constant(
            x,
            dtypes.promote(own, dtypes.float64)
            if dtype is not None and own is not dtype and kind in "fc"
            else own,
        )
    elif isinstance(x, list | tuple | range):
        node = _from_sequence(x, dtype)
    else:
        node = _from_array(x)
    return node if dtype is None else cast(node, dtype)


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else wrap(node_of(x))


def node_like(x: Any, dtype: DType) -> Node:
    """`node_of`, where a Python number takes `dtype` unless it is of a higher kind."""
    kind = SCALAR_KIND.get(type(x))
    return node_of(x, with_scalar(dtype, kind) if kind else None)


def primal_of(x: Any) -> Node:
    """`node_of`, where a Python number keeps its full precision, to be differentiated."""
    wide = {"f": dtypes.float64, "c": dtypes.complex128}.get(SCALAR_KIND.get(type(x), ""))
    return node_of(x, wide)


def refuse_masked(x: Any, subject: str = "the array") -> None:
    """A tensor has no mask, so it would show the values that a masked array hides."""
    if isinstance(x, list | tuple):
        for item in x:
            refuse_masked(item, subject)
    elif _may_be_masked(type(x)) and np.ma.is_masked(x):
        raise TypeError(
            f"{subject} has masked elements, which a tensor cannot hold. Use its `filled(value)`, "
            "or its `data` and its `mask`."
        )


def _may_be_masked(type_: type) -> bool:
    """It does not name `numpy.ma`, which would import that."""
    return type_ is not np.ndarray and issubclass(type_, np.ndarray)


def foreign_array(x: Any) -> Array:
    """Another library's array or buffer as NumPy's, on the same memory if that is possible."""
    only_dlpack = hasattr(x, "__dlpack__") and not hasattr(x, "__array__")
    array = np.from_dlpack(x) if only_dlpack else np.asarray(x)
    if array is not x and isinstance(x, np.ndarray):
        refuse_masked(x)
    if array.dtype.kind in "OSU":
        raise TypeError(f"cannot make a tensor from a {type(x).__name__} that holds {array.dtype}")
    return array


def _from_array(x: Any) -> Node:
    if type(x) is not np.ndarray and is_on_cuda(x):
        return borrow_cuda_array(x, copy=True)
    array = foreign_array(x)
    return data(memory.copy(array, dtypes.canonical(array.dtype)))


def _from_sequence(items: Sequence[Any], dtype: DType | None) -> Node:
    types = element_types(items)
    if any(issubclass(type_, Tensor | Size | SymInt | Real) for type_ in types):
        if (stacked := join_eagerly(items, 0, dtype, stacks=True)) is not None:
            return stacked
        parts = (
            promote_operands(*items) if dtype is None else [node_of(item, dtype) for item in items]
        )
        return concat([reshape(part, (1, *part.shape)) for part in parts], 0)
    if not types <= SCALAR_KIND.keys():
        if any(map(_may_be_masked, types)):
            refuse_masked(items)
        return _from_array(items)
    kind = max(
        (SCALAR_KIND[t] for t in types), key=RANK.__getitem__, default="f" if dtype is None else "b"
    )
    own = with_scalar(dtype, kind)
    if dtype is not None and own is not dtype and kind in "fc":
        own = dtypes.promote(own, dtypes.float64)  # it is cast from its full precision
    with np.errstate(over="ignore"):
        return data(memory.copy(np.array(items, own)))


def element_types(items: Sequence[Any]) -> set[type]:
    found: set[type] = set()
    level: Sequence[Any] = items[:1] if isinstance(items, range) else items
    for _ in range(MAX_AXES):
        types = set(map(type, level))
        nested = {type_ for type_ in types if issubclass(type_, list | tuple | range)}
        found |= types - nested
        if not nested:
            return found
        rows = {id(item): item for item in level if type(item) in nested}
        level = [item for row in rows.values() for item in row]
    raise ValueError(f"a sequence nested more than {MAX_AXES} deep cannot be a tensor")


def promote_operands(*operands: Any, inexact: bool = False) -> list[Node]:
    """The operands as nodes of their common type; at least a floating one if `inexact`."""
    dtype: DType | None = None
    nodes, kinds, is_mixed = [], "", False
    for x in operands:
        if kind := SCALAR_KIND.get(type(x)):
            kinds += kind
        elif (x := node_of(x)).dtype is not dtype:
            is_mixed = dtype is not None
            dtype = x.dtype if dtype is None else dtypes.promote(dtype, x.dtype)
        nodes.append(x)
    for kind in kinds:
        dtype = with_scalar(dtype, kind)
    if dtype is None or inexact:
        dtype = with_scalar(dtype, "f")
    for at, x in enumerate(operands) if is_mixed else ():
        # Python's floats were rounded to the default type, which is narrower than the result.
        if isinstance(x, list | tuple) and nodes[at].dtype in INEXACT - {dtype}:
            nodes[at] = _from_sequence(x, dtype)
    return [cast(x, dtype) if isinstance(x, Node) else constant(x, dtype) for x in nodes]


def convert_sequence(x: Any, other: Any) -> Any:
    """A sequence as a node, with floats in their common type with `other`. All else stays."""
    if not isinstance(x, list | tuple):
        return x
    node = node_of(x)
    return promote_operands(x, other)[0] if node.dtype in INEXACT else node
