"""The operations of the loop IR. `_loops/ir.py` puts loops around them.

They stand here because a custom kernel is written in them, and is the parameter of a primitive.
"""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, NamedTuple

from pullback._ir.node import Params, Primitive, Step, Type
from pullback._ir.sizes import Dim, Shape
from pullback._ir.source import Source
from pullback._support.dtypes import DType


class Opcode(StrEnum):
    """Each with the type of its `attr`, and its `args`. `_loops/verifier.py` holds ops to this."""

    CONST = auto()  # bytes
    INDEX = auto()  # Access, whose element number is the value; computed indices
    LOAD = auto()  # Access; computed indices, perhaps a predicate
    STORE = auto()  # Access; computed indices, the value
    APPLY = auto()  # Function; its operands
    CHECK = auto()  # Bounds; an index
    REDUCE = auto()  # Combiner; a term, or the two factors of one
    SCAN = auto()  # Combiner; a term
    SORT = auto()  # Ranking; a key
    ATTEND = auto()  # the number of a result; a load of each input
    EXTERN = auto()  # Invocation; a load of each whole input
    # The rest only occur where ops run in their order.
    LOOP = auto()  # the op after its body; the start and the stop. Its value is the counter
    IF = auto()  # the op after its body; a condition
    VARIABLE = auto()  # None; its first value
    GET = auto()  # None; a variable
    SET = auto()  # None; a variable, a value
    ATOMIC = auto()  # the ops from a load to the value of the next store, which act as one step

    __repr__ = str.__repr__  # kernels are cached by the repr of their ops


CONST, INDEX, LOAD, STORE, APPLY, CHECK, REDUCE, SCAN, SORT, ATTEND, EXTERN = list(Opcode)[:11]
LOOP, IF, VARIABLE, GET, SET, ATOMIC = list(Opcode)[11:]
ADDRESSED = INDEX, LOAD, STORE


class Combiner(NamedTuple):
    """How the terms of a reduction, a scan or a scatter are folded together."""

    function: str  # the name of an associative primitive
    fused: bool = False  # whether a term's two factors are multiplied and added in one rounding


DOT = Combiner("add", fused=True)


class Access(NamedTuple):
    """An element number: `offset`, plus a stride for each loop, plus scaled computed indices.

    A load that is `predicated` reads nothing where its predicate is false, and gives any value.
    A store with a `combiner` is a scatter: it folds its value into the element.
    """

    buffer: Any  # a Buffer; None for an INDEX
    offset: Dim
    strides: Shape
    scales: Shape = ()
    predicated: bool = False
    combiner: Combiner | None = None
    span: Dim = 0  # of a store: what the sum of its scaled indices stays below, if that is known


class Function(NamedTuple):
    primitive: Primitive  # an elementwise one
    params: Params = ()
    source: Source | None = None  # only where NumPy may have to name the line

    @property
    def name(self) -> str:
        return self.primitive.name


class Bounds(NamedTuple):
    """An index must lie from `lowest` to below `size`. A negative one counts from the end."""

    size: Dim
    lowest: Dim
    failure: Any
    source: Source


class Ranking(NamedTuple):
    """A sort stores only the first `count` results of each line."""

    descending: bool
    gives_indices: bool
    count: Dim


class Invocation:
    """An extern call as a program makes it."""

    def __init__(self, step: Step, inputs: Sequence[Type]) -> None:
        self.step, self.inputs = step, tuple(inputs)


class Op(NamedTuple):
    """One value in SSA form. `args` are the numbers of earlier ops."""

    opcode: Opcode
    dtype: DType
    args: tuple[int, ...] = ()
    attr: Any = None

    @property
    def indices(self) -> tuple[int, ...]:
        """The computed indices of an access."""
        return self.args[: len(self.attr.scales)]

    def applies(self, *names: str) -> bool:
        return self.opcode is APPLY and self.attr.primitive.name in names
