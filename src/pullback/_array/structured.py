"""Tensors that are zero unless the axes of one class have equal indices.

One is a pair of an ordinary tensor, its payload, and the class of each axis. Classes are numbered
in the order of their first axes, and the payload has one axis for each. Transformations only ever
see the payload, and an operation that knows nothing of structure reads a dense node.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from pullback._array.diagonals import distinct, embed, extract
from pullback._array.indexing import link_selection
from pullback._ir.node import Node
from pullback._ir.sizes import Shape
from pullback._ir.source import called_by_user, here
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.reductions import sum_
from pullback._primitives.views import MAX_AXES, permute, reshape, without, zeros
from pullback._support.dtypes import DType, bool_
from pullback._support.pickling import pickles_as, reduce_to
from pullback._tensor.conversion import as_tensor
from pullback._tensor.parts import link
from pullback._tensor.patterned import Patterned, combine_with_scalar, get_storage
from pullback._tensor.scope import assign, read, tracing
from pullback._tensor.symint import expose_sizes
from pullback._tensor.tensor import DETACHED, SAME, Binary, Tensor, blank, wrap

Classes = tuple[int, ...]
MAX_PRINTED = 1_000_000  # the elements that `print` will make dense


class Structured(Tensor, Patterned):
    __slots__ = ()  # it can become a `Tensor`, which therefore has its slots
    _intercepts = _is_structured = True

    @property
    def _node(self) -> Node:  # type: ignore[override]
        return embed(read(self._payload), self._classes)

    @property
    def shape(self) -> Shape:
        shape: Shape = expose_sizes(tuple(map(self._payload.shape.__getitem__, self._classes)))
        return shape

    @property
    def dtype(self) -> DType:
        return self._payload.dtype

    @property
    def axis_classes(self) -> Classes:
        return self._classes

    @property
    def payload(self) -> Tensor:
        payload = self._payload.payload
        return link(payload, self._payload, SAME) if called_by_user(1) else payload

    @property
    def requires_grad(self) -> bool:
        return self._payload.requires_grad

    @property
    def grad(self) -> Tensor | None:
        gradient = self._payload.grad
        return None if gradient is None else wrap_payload(gradient, self._classes)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        self._payload.grad = self._project("grad", gradient)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self._payload.requires_grad_(requires_grad)
        return self

    def retain_grad(self) -> None:
        self._payload.retain_grad()

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        def on_payload(gradient: Tensor) -> Tensor | None:
            return self._project("register_hook", hook(wrap_payload(gradient, self._classes)))

        return self._payload.register_hook(on_payload)

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        self._payload.backward(self._project("backward", gradient), retain_graph)

    def detach(self) -> Tensor:
        twin = self._map_payload(Tensor.detach)
        return link(twin, self, DETACHED) if called_by_user(1) else twin

    def _holder(self) -> Tensor:
        return self._payload

    def _get_device(self) -> str | None:
        return self._payload._get_device()

    def _on(self, operation: str, device: str | None) -> Tensor:
        return self._map_payload(lambda payload: payload._on(operation, device))

    def _project(self, operation: str, gradient: Any) -> Tensor | None:
        if gradient is None:
            return None
        if (given := as_tensor(gradient)).shape != self.shape:
            raise ValueError(f"{operation}: the gradient has shape {given.shape}, not {self.shape}")
        return wrap(read(payload_as(given, self._classes)))

    def _map_payload(self, f: Callable[[Tensor], Tensor]) -> Tensor:
        payload = f(self._payload)
        return self if payload is self._payload else wrap_payload(payload, self._classes)

    def _combine(self, op: Elementwise, f: Binary, x1: Any, x2: Any) -> Tensor | None:
        if type(x1) is type(x2):
            if op not in (ops.add, ops.subtract, ops.multiply) or x1.shape != x2.shape:
                return None
            classes = common(x1.axis_classes, x2.axis_classes)
            return wrap_payload(f(payload_as(x1, classes), payload_as(x2, classes)), classes)
        return combine_with_scalar(self, op, f, x1, x2)  # type: ignore[no-any-return]

    def _permute(self, order: tuple[int, ...]) -> Tensor:
        return spread(self, order)

    def _sum(self, terms: Node, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        """A class is summed over if all its axes are. Otherwise it only loses some of them."""
        left = without(self._classes, axes)
        total = sum_(terms, without(range(terms.ndim), left))
        labels = [sorted(set(left)).index(label) for label in left]
        if keepdims:
            for axis in sorted(axes):
                labels.insert(axis, total.ndim)
                total = reshape(total, (*total.shape, 1))
        return spread(wrap(total), labels)

    def _take(self, value: Tensor) -> None:
        if covers(self._classes, value.axis_classes):
            assign(self._payload, read(payload_as(value, self._classes)))
        else:
            self._intercept(read(value))

    def _intercept(self, node: Node) -> None:
        """Be assigned a dense value, and so become an ordinary tensor."""
        payload, scope = self._payload, tracing.scope
        read(payload)  # which settles the scope of one that has outlived its own
        if payload._taped or payload._scope is not scope or payload._original is not None:
            place = f"inside {scope.name}" if scope else "while it collects a gradient"
            raise TypeError(
                f"this assignment would make a tensor with axis classes {self._classes} dense, "
                f"which cannot happen {place}, at {here().quote()}\nCompute a new tensor "
                "instead, as in x = x + y or x = x.at[i].set(y)."
            )
        # A change of type makes the jitted functions that captured the payload trace again.
        assign(payload, zeros((0,), bool_))
        self.__class__ = Tensor  # type: ignore[assignment]
        del self._payload, self._classes
        dense: Tensor = self
        dense._node, dense._scope, dense._timeless, dense._grad = node, scope, False, None

    def _store(self, key: Any, value: Any) -> None:
        if _is_everything(key) and isinstance(value, Structured) and value.shape == self.shape:
            if covers(self._classes, value._classes):
                return self._payload._store(..., payload_as(value, self._classes))
        elif (place := self._place(key)) is not None:
            return self._payload._store(place, value)
        return Tensor._store(self, key, value)

    def __getitem__(self, key: Any, /) -> Tensor:
        if _is_everything(key):
            part = wrap_payload(self.payload, self._classes)
        else:
            place = self._place(key)
            part = Tensor.__getitem__(self, key) if place is None else self._payload[place]
        return link_selection(part, self, key) if called_by_user(1) else part

    def _place(self, key: Any) -> tuple[int, ...] | None:
        """Where the payload holds the one element that `key` names, if it does."""
        if type(key) is not tuple or len(key) != self.ndim or set(map(type, key)) != {int}:
            return None
        key = tuple(i + n if i < 0 else i for i, n in zip(key, self.shape, strict=True))
        place = tuple(key[self._classes.index(c)] for c in distinct(self._classes))
        return place if min(key) >= 0 and key == tuple(place[c] for c in self._classes) else None

    def __repr__(self) -> str:
        payload = repr(self._payload).replace("\n", "\n" + " " * len("structured("))
        return f"structured({payload}, {self._classes})"

    def __format__(self, spec: str) -> str:
        small = type(self.size) is int and self.size <= MAX_PRINTED
        return Tensor.__format__(self, spec) if small else repr(self)

    def __copy__(self) -> Tensor:
        return wrap_payload(self._payload.__copy__(), self._classes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return wrap_payload(self._payload.__deepcopy__(memo), self._classes)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to(wrap_payload, self._payload, self._classes)


def _is_everything(key: Any) -> bool:
    return key is ... or (type(key) is slice and key == slice(None))


def structured(payload: Any, axis_classes: Sequence[int]) -> Tensor:
    """A tensor that is zero unless its axes of one class have equal indices.

    Only the other elements are stored.

    Args:
        payload: The stored elements, with one axis for each class.
        axis_classes: For each axis of the result, the axis of `payload` that it runs along. So
            `(0, 0)` is a diagonal matrix, and `(0, 1, 1)` is a stack of them.

    Raises:
        ValueError: Unless `axis_classes` names each axis of `payload`, and no other.

    >>> d = pb.structured(pb.asarray([1, 2]), (0, 0))
    >>> d.tolist()
    [[1, 0], [0, 2]]
    >>> (d @ d).payload.tolist()
    [1, 4]
    """
    try:
        classes = tuple(map(operator.index, axis_classes))
    except TypeError:
        raise TypeError(
            f"structured: axis_classes must be a sequence of integers, not {axis_classes!r:.80}"
        ) from None
    if len(classes) > MAX_AXES:
        raise ValueError(f"structured: {len(classes)} axes are more than the limit of {MAX_AXES}")
    inner = as_tensor(payload)
    if set(classes) != set(range(inner.ndim)):
        raise ValueError(
            f"structured: the axis classes {classes} must name each axis of the payload, of shape "
            f"{inner.shape}, and no other"
        )
    return spread(inner, classes)


def renumber(labels: Sequence[Hashable]) -> Classes:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


def common(first: Classes, second: Classes) -> Classes:
    """The structure that two tensors share: it ties the axes that both tie."""
    return renumber(list(zip(first, second, strict=True)))


def covers(outer: Classes, inner: Classes) -> bool:
    """Whether every tensor with the classes `inner` also has the structure `outer`."""
    return common(outer, inner) == outer


@pickles_as("pullback.rebuild_structured")
def wrap_payload(payload: Tensor, classes: Classes) -> Tensor:
    """A tensor that takes over the handle `payload`. With no axes tied, it is that handle."""
    if len(set(classes)) == len(classes):
        return payload
    tensor: Any = blank(Tensor)
    tensor._payload, tensor._classes = payload, classes
    tensor._timeless, tensor.__class__ = True, Structured  # traces capture the payload instead
    return cast(Tensor, tensor)


def spread(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A new tensor whose axes run along these `axes` of `x`, which name each at least once."""
    labels = list(map(x.axis_classes.__getitem__, axes))
    return wrap_payload(wrap(permute(read(get_storage(x)), distinct(labels))), renumber(labels))


def payload_as(x: Tensor, classes: Classes) -> Tensor:
    """The elements of `x` that lie on the structure `classes`; its own handle, if that is all."""
    payload: Tensor = get_storage(x)
    if (own := x.axis_classes) == classes:
        return payload
    shared = common(own, classes)
    axes = list(map(shared.index, distinct(shared)))
    node = embed(read(payload), [own[axis] for axis in axes])
    return wrap(extract(node, [classes[axis] for axis in axes]))
