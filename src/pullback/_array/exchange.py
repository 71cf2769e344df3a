"""Tensors from other objects and types, and their copies and pickles."""

from types import MemberDescriptorType
from typing import Any

import numpy as np

from pullback._array.exporting import read_only
from pullback._ir.node import Node, data
from pullback._ir.source import called_by_user, warn
from pullback._primitives.arithmetic import cast, is_complex
from pullback._support.dtypes import KIND, Array, canonical
from pullback._support.pickling import decode_class, encode_class, pickles_as, reduce_to
from pullback._tensor.conversion import SCALAR_KIND, foreign_array, node_of, refuse_masked
from pullback._tensor.patterned import Patterned
from pullback._tensor.placement import creates, move_node, parse_device
from pullback._tensor.scope import detach_node, read
from pullback._tensor.sharing import borrow_cuda_array, is_on_cuda
from pullback._tensor.tape import join_tape
from pullback._tensor.tensor import Tensor, share, value_of, wrap


@creates
def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a number, a nested sequence, a buffer or another library's array.

    Args:
        dtype: By default an array keeps its own, and Python's floats take the default floating
            type.
        copy: By default foreign memory is copied, and a tensor of the right type is returned as it
            is. True always copies. False shares the memory: pullback never writes to it, and each
            operation reads it at once.

    Raises:
        ValueError: If `copy=False`, but a copy is needed.
        TypeError: If `obj` is a masked array in which some element is masked.

    >>> pb.asarray([[1, 2], [3, 4]], dtype=pb.float32).shape
    (2, 2)
    """
    if isinstance(obj, Patterned) and isinstance(obj, Tensor):
        return obj._map_payload(lambda payload: asarray(payload, dtype, copy=copy))
    dtype = None if dtype is None else canonical(dtype)
    if isinstance(obj, Tensor) and not copy and (dtype is None or dtype is obj.dtype):
        return obj
    if copy is None or copy:
        return wrap(node_of(obj, dtype))
    if type(obj) in SCALAR_KIND or isinstance(obj, Tensor | list | tuple | range):
        raise ValueError(f"asarray: copy=False, but this {type(obj).__name__} has to be copied")
    if is_on_cuda(obj):
        return asarray(_keep(borrow_cuda_array(obj, copy)), dtype, copy=False)
    return _keep(_share_array("asarray", foreign_array(obj), dtype))


@creates
def array(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = True
) -> Tensor:
    """`asarray`, which by default gives a new tensor even for a tensor."""
    return asarray(obj, dtype, copy=copy)


def copy(x: Any, /) -> Tensor:
    """A new tensor with the value of `x`. No memory is copied until one of them is changed."""
    if isinstance(x, Patterned):
        return x._map_payload(copy)
    return wrap(node_of(x))


def _can_share(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _share_array(operation: str, array: Array, dtype: Any = None) -> Node:
    if dtype is not None and dtype is not canonical(array.dtype):
        raise ValueError(f"{operation}: copy=False, but {array.dtype} is to become {dtype}")
    if not _can_share(array):
        raise (ValueError if operation == "asarray" else BufferError)(
            f"{operation}: copy=False needs memory that is row-major, contiguous, aligned and in "
            f"this machine's byte order (given shape {array.shape} and strides {array.strides})"
        )
    return data(read_only(array))


def _keep(node: Node) -> Tensor:
    """The memory that the library itself hands over never changes."""
    return share(node) if called_by_user(3) else wrap(node)


@creates
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, which is copied only if it must be.

    pullback never writes to that memory, and each operation reads it at once.
    """
    if isinstance(x, Tensor):
        return wrap(read(x))
    if is_on_cuda(x):
        return wrap(borrow_cuda_array(x, copy)) if copy else _keep(borrow_cuda_array(x, copy))
    refuse_masked(x)
    array = np.from_dlpack(x)
    if copy or (copy is None and not _can_share(array)):
        return wrap(node_of(array))
    return _keep(_share_array("from_dlpack", array))


@creates
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` as another type. Floats become integers by truncating and saturating, and NaN gives 0."""
    if isinstance(x, Patterned):
        return x._map_payload(lambda payload: astype(payload, dtype, copy=copy))
    node, dtype = node_of(x), canonical(dtype)
    if not copy and node.dtype is dtype and isinstance(x, Tensor):
        return x
    if is_complex(node) and KIND[dtype] not in "bc":
        warn(f"astype: {dtype} drops the imaginary part", np.exceptions.ComplexWarning)
    return wrap(cast(node, dtype))


def _state(x: Tensor) -> dict[str, Any]:
    state = {"_frozen": x._frozen, "_taped": x._taped, "grad": x.grad}
    state = {name: value for name, value in state.items() if value is not None}
    return state | getattr(x, "_tags", {}) | getattr(x, "__dict__", {})  # a subclass may have one


def duplicate(x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """A tensor of the same class and value, and the attributes that it is still to get."""
    node = read(x)
    return wrap(detach_node(node) if x._taped else node, type(x)), _state(x)


def set_state(x: Tensor, state: dict[str, Any]) -> None:
    for name, value in state.items():
        is_slot = isinstance(getattr(Tensor, name, None), MemberDescriptorType)
        if is_slot or name == "grad" or hasattr(x, "__dict__"):
            setattr(x, name, value)
        else:
            _restore_tag(x, name, value)
    if x._taped:
        join_tape(x)


def _restore_tag(x: Tensor, name: str, value: Any) -> None:
    """Pickles from when tensors took any attribute may hold some, which stay readable."""

    def get(tensor: Tensor) -> Any:
        if name not in getattr(tensor, "_tags", {}):
            raise AttributeError(f"this tensor has no attribute {name!r}")
        return tensor._tags[name]

    x._tags = getattr(x, "_tags", {}) | {name: value}
    if not hasattr(Tensor, name):
        setattr(Tensor, name, property(get))


def reduce_tensor(x: Tensor) -> tuple[Any, ...]:
    array = value_of(x, "pickling", drops_derivative=True)
    return *reduce_to(rebuild_tensor, encode_class(type(x)), array, x._get_device()), _state(x)


@pickles_as("pullback.rebuild_tensor")
def rebuild_tensor(kind: type[Tensor] | str, array: Array, device: str | None = None) -> Tensor:
    node = move_node("unpickling", node_of(array), parse_device("unpickling", device))
    return wrap(node, decode_class(kind))
