"""A graph's declared inputs, and the checking of a call against them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback as pb
from pullback._ir.sizes import Dim
from pullback._support.dtypes import KIND, RANK, DType
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import tracing
from pullback._tensor.symint import unwrap_size
from pullback.onnx._values import element_type, holder, typed


class Declared:
    """The type of a value. A size is an int, a name, or None if it may be anything."""

    def __init__(self, proto: Any) -> None:
        self.kind = proto.WhichOneof("value")
        self.dtype: DType | None = None
        self.shape: tuple[Any, ...] | None = None
        if self.kind in ("sequence_type", "optional_type"):
            self.inner = Declared(getattr(proto, self.kind).elem_type)
        elif self.kind:
            code, shape = proto.tensor_type.elem_type, proto.tensor_type.shape
            self.dtype = element_type(code) if code else None
            if proto.tensor_type.HasField("shape"):
                self.shape = tuple(map(_size, shape.dim))

    def spec(self, name: str) -> pb.Spec | None:
        if self.dtype is None or self.shape is None:
            return None
        sizes = (f"{name}_{axis}" if n is None else n for axis, n in enumerate(self.shape))
        shape = [re.sub(r"\W+|^(?=\d)", "_", n) if isinstance(n, str) else n for n in sizes]
        return pb.Spec(shape, holder(self.dtype))

    def checked(self, name: str, value: Any, seen: dict[str, tuple[Dim, str]]) -> Any:
        """`value` as the graph takes it. `seen` has the named sizes so far, with their inputs."""
        if self.kind == "optional_type":
            return None if value is None else self.inner.checked(name, value, seen)
        if self.kind == "sequence_type":
            if not isinstance(value, list | tuple):
                raise TypeError(f"onnx: the input {name!r} must be a list, not {_kind(value)}")
            return [self.inner.checked(name, item, {}) for item in value]
        x = self._tensor(name, value)
        if self.shape is not None:
            self._check_shape(name, x.shape, seen)
            self._declare_varying(x)
        return x if self.dtype is None else typed(x, self.dtype)

    def _declare_varying(self, x: pb.Tensor) -> None:
        """A size of 1 is left out, since a batch of one tends to stay so."""
        if scope := tracing.scope:
            node = node_of(x)
            pairs = zip(self.shape or (), node.shape, strict=True)
            free = (n for declared, n in pairs if type(declared) is not int)
            scope.varying += [(node, n) for n in free if type(n) is int and n > 1]

    def _tensor(self, name: str, value: Any) -> pb.Tensor:
        dtype = self.dtype
        if value is None or isinstance(value, str | bytes | dict):
            raise TypeError(f"onnx: the input {name!r} must be an array, not {_kind(value)}")
        if dtype is None:
            return pb.asarray(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype == dtype:
            return pb.asarray(np.asarray(value, holder(dtype)))
        x = pb.asarray(value)
        is_untyped = not hasattr(value, "dtype")  # Python's numbers have only a kind
        if is_untyped and (x.size == 0 or RANK[KIND[x.dtype]] <= RANK[KIND[holder(dtype)]]):
            return pb.asarray(unwrap_size(value), holder(dtype))
        if x.dtype is not holder(dtype):
            raise TypeError(f"onnx: the input {name!r} must be {dtype}, not {x.dtype}")
        return x

    def _check_shape(self, name: str, shape: Any, seen: dict[str, tuple[Dim, str]]) -> None:
        assert self.shape is not None
        problem = (
            f"onnx: the input {name!r} has the shape {shape}, but the model takes {self.shape}"
        )
        if len(shape) != len(self.shape):
            raise ValueError(problem)
        for declared, size in zip(self.shape, shape, strict=True):
            if isinstance(declared, str):
                first, where = seen.setdefault(declared, (size, name))
                if first != size:
                    raise ValueError(f"{problem}, and {declared} is {first} in {where!r}")
            elif declared not in (None, size):
                raise ValueError(problem)


def _size(dimension: Any) -> int | str | None:
    """Exporters also write a free size as -1, "?" or "None"."""
    if dimension.HasField("dim_value"):
        return int(dimension.dim_value) if dimension.dim_value >= 0 else None
    name: str = dimension.dim_param
    return name if name != "None" and any(map(str.isalpha, name)) else None


def _kind(value: Any) -> str:
    return type(value).__name__


class Signature:
    """An input that has an initializer, or an optional type, may be left out."""

    def __init__(self, inputs: Sequence[Any], defaults: set[str]) -> None:
        self._types = {x.name: Declared(x.type) for x in inputs}
        self._usual = [name for name in self._types if name not in defaults]

    def __deepcopy__(self, memo: Any) -> "Signature":
        return self

    def specs(self) -> dict[str, pb.Spec | None]:
        return {name: self._types[name].spec(name) for name in self._usual}

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        order = self._usual if len(args) <= len(self._usual) else list(self._types)
        given = dict(zip(order, args, strict=False))
        needed = {name for name in self._usual if self._types[name].kind != "optional_type"}
        for problem, names in {
            "there are too many inputs": [str(len(args))] * (len(args) > len(order)),
            "the model has no such input": kwargs.keys() - self._types.keys(),
            "an input is given twice": kwargs.keys() & given.keys(),
            "an input is missing": needed - given.keys() - kwargs.keys(),
        }.items():
            if names:
                wanted = ", ".join(self._usual) or "none"
                raise TypeError(f"onnx: {problem}: {', '.join(sorted(names))}. It takes {wanted}")
        seen: dict[str, tuple[Dim, str]] = {}
        return {k: self._types[k].checked(k, x, seen) for k, x in (given | kwargs).items()}
