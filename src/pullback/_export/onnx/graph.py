"""Building an ONNX graph. Its values are names.

Runtimes have few operators for narrow types. So a half is carried as a float32 that has been
rounded, and a narrow or unsigned integer as an int64.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper

from pullback._ir.node import Type
from pullback._ir.sizes import Dim, Name, Size, ceiling, greatest, least
from pullback._support.dtypes import HALF, KIND, Array, DType, bool_, float32, int32, int64

LOOP_HEAD: tuple[Type, ...] = ((), int64), ((), bool_)  # the counter, and the condition
Side = Callable[["GraphBuilder"], list[str]]  # writes a branch, and gives its outputs
_EXTREMES: dict[Any, str] = {min: "Min", least: "Min", max: "Max", greatest: "Max"}


class UnknownSizeError(Exception):
    """A size is a function of others that a graph cannot compute."""


def find_carrier(dtype: DType) -> DType:
    return (
        float32 if dtype in HALF else int64 if KIND[dtype] in "iu" and dtype is not int32 else dtype
    )


def get_code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _declare(name: str, type_: Type) -> onnx.ValueInfoProto:
    shape = [size if type(size) is int else None for size in type_[0]]
    return helper.make_tensor_value_info(name, get_code(find_carrier(type_[1])), shape)


class GraphBuilder:
    """The main graph, or with an `outer` one the body of a loop or branch."""

    def __init__(self, outer: "GraphBuilder | None" = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Array] = outer.initializers if outer else {}
        self.sizes: dict[Any, str] = dict(outer.sizes) if outer else {}  # each of one element
        self._made: dict[Any, Any] = dict(outer._made) if outer else {}
        self._constants: dict[Any, str] = outer._constants if outer else {}
        self._serial: Any = outer._serial if outer else itertools.count()

    def make_name(self) -> str:
        """It is no identifier, and so none of the user's."""
        return f"%{next(self._serial)}"

    def add_many(
        self, op: str, inputs: Sequence[str], count: int, name: str = "", **attributes: Any
    ) -> list[str]:
        outputs = [self.make_name() for _ in range(count)]
        self.nodes.append(
            helper.make_node(op, inputs, outputs, f"{name or op} {outputs[0]}", **attributes)
        )
        return outputs

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        if (key := (op, inputs, *attributes.items())) not in self._made:
            (self._made[key],) = self.add_many(op, inputs, 1, **attributes)
        return self._made[key]  # type: ignore[no-any-return]

    def add_weight(self, array: Array) -> str:
        self.initializers[name := self.make_name()] = array
        return name

    def constant(self, value: Any, dtype: DType = int64) -> str:
        array = np.asarray(value, dtype)
        if (key := (array.tobytes(), array.shape, dtype)) not in self._constants:
            self._constants[key] = self.add_weight(array)
        return self._constants[key]

    def cast(self, x: str, dtype: DType) -> str:
        return self.add("Cast", x, to=get_code(dtype))

    def carry(self, x: str, dtype: DType) -> str:
        """From a value of this type to its carrier."""
        return x if find_carrier(dtype) is dtype else self.cast(x, find_carrier(dtype))

    def settle(self, x: str, dtype: DType) -> str:
        """From a carrier to its type."""
        return x if find_carrier(dtype) is dtype else self.cast(x, dtype)

    def round(self, x: str, dtype: DType) -> str:
        """The carrier, once its value is one that the type can hold."""
        if KIND[dtype] in "iu" and dtype.itemsize < find_carrier(dtype).itemsize:
            span, lowest = 1 << 8 * dtype.itemsize, int(np.iinfo(dtype).min)
            kept = self.add(
                "BitwiseAnd", self.add("Sub", x, self.constant(lowest)), self.constant(span - 1)
            )
            return self.add("Add", kept, self.constant(lowest))
        return self.carry(self.settle(x, dtype), dtype) if dtype in HALF else x

    def size(self, size: Dim) -> str:
        """As a vector of one element."""
        if type(size) is not Size:
            return self.constant([min(size, 2**63 - 1)])  # a limit may be beyond any int64
        if size not in self.sizes:
            terms = []
            for term, factor in size.terms.items():
                factors = [
                    *map(self._find_atom, term),
                    *[self.size(factor)] * (factor != 1 or not term),
                ]
                terms.append(self._fold("Mul", factors))
            self.sizes[size] = self._fold("Add", terms)
        return self.sizes[size]

    def _fold(self, op: str, values: Iterable[str]) -> str:
        return reduce(lambda a, b: self.add(op, a, b), values)

    def _find_atom(self, atom: Any) -> str:
        if type(atom) is Name:
            return self.sizes[atom.size]
        if atom.function in _EXTREMES:
            return self._fold(_EXTREMES[atom.function], map(self.size, atom.args))
        if atom.function not in (operator.floordiv, ceiling):
            raise UnknownSizeError
        top, bottom = atom.args
        a = self.size(top + (bottom - 1) * (atom.function is ceiling))
        b = self.size(greatest(bottom, 1))
        return self.add("Div", self.add("Sub", a, self.add("Mod", a, b)), b)

    def scalar(self, size: Dim) -> str:
        return self.add("Squeeze", self.size(size)) if type(size) is Size else self.constant(size)

    def vector(self, given: Iterable[Dim]) -> str:
        sizes = list(given)
        if all(type(size) is not Size for size in sizes):
            return self.constant(sizes)
        return self.add("Concat", *map(self.size, sizes), axis=0)

    def read_size(self, x: str, axis: int) -> str:
        return self.add("Shape", x, start=axis, end=axis + 1)

    def reshape(self, x: str, shape: Sequence[Dim]) -> str:
        if sum(type(size) is Size for size in shape) == 1 and 0 not in shape:
            return self.add("Reshape", x, self.vector(-1 if type(n) is Size else n for n in shape))
        return self.add("Reshape", x, self.vector(shape), allowzero=1)

    def require(self, is_bad: str, message: str) -> str:
        """A scalar 0, which fails to be computed if `is_bad` anywhere. ONNX has no assertion, but
        a runtime refuses an index that is out of bounds, and names the node.
        """
        count = self.add("ReduceSum", self.cast(is_bad, int64), keepdims=0)
        return self.add("Gather", self.constant([0]), count, name=message)

    def make_subgraph(
        self, takes: Sequence[Type], gives: Sequence[Type], body: Callable[..., list[str]]
    ) -> onnx.GraphProto:
        """`body` gets the inner graph and its inputs."""
        inner = GraphBuilder(self)
        inputs = [inner.make_name() for _ in takes]
        outputs = [inner.add_many("Identity", [x], 1)[0] for x in body(inner, inputs)]
        declared = list(map(_declare, inputs, takes)), list(map(_declare, outputs, gives))
        return helper.make_graph(inner.nodes, inner.make_name(), *declared)

    def choose(self, test: str, yes: Side, no: Side, types: Sequence[Type]) -> list[str]:
        def write(side: Side) -> onnx.GraphProto:
            return self.make_subgraph([], types, lambda inner, _: side(inner))

        return self.add_many(
            "If", [test], len(types), then_branch=write(yes), else_branch=write(no)
        )
