"""Nodes, and the primitives that make them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback._ir.sizes import Name, Shape, Size, at_most, names_in
from pullback._ir.source import Source, here
from pullback._support.devices import common
from pullback._support.dtypes import INEXACT, KIND, Array, DType, canonical

# What a node depends on. It inherits these flags from its inputs.
ABSTRACT = 1  # an input that has no value, as inside `jit`
TRACED = 2  # an input of a transformation that is being traced
VARIED = 4  # differentiably, an input that is being differentiated
TAPED = 8  # differentiably, a tensor on the tape
SPENT = 16  # differentiably, a tape that `backward` has freed
SMOOTH = VARIED | TAPED | SPENT
SATURATED_COST = 1 << 29  # caps `pending_cost`, which can double at each step of a chain

Params: TypeAlias = tuple[Any, ...]
Type: TypeAlias = tuple[Shape, DType]
Tangents: TypeAlias = Sequence["Node | None"]  # None is a zero that costs nothing


class Node:
    """One operation on earlier nodes. What it stands for never changes.

    Once its value is known it forgets its inputs, unless a derivative still needs them.
    A node with several results has no dtype, and their types as its shape; see `results`.
    """

    __slots__ = (
        "__weakref__",
        "device",
        "dtype",
        "flags",
        "inputs",
        "is_safe",
        "op",
        "params",
        "pending_cost",
        "picks",
        "shape",
        "source",
        "value",
    )
    picks: list[weakref.ref[Node]]
    is_safe: bool  # only set once it is known that no step behind it can fail

    def __init__(
        self, op: Primitive, inputs: tuple[Node, ...], params: Params, shape: Shape, dtype: DType
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        self.shape = shape
        self.dtype = dtype
        self.source: Source = here()
        self.value: Any = None
        flags, cost, device = 0, 1, None
        for node in inputs:
            flags |= node.flags
            cost += node.pending_cost
            if (own := node.device) is not device and own:
                device = common((device, own), op.name) if device else own
        self.device: str | None = device
        if flags & SMOOTH and not (op.smooth and (dtype is None or dtype in INEXACT)):
            # The tape holds its graph in any case, and `backward` is about to compute it.
            cost = min(cost, TAPE_COST) if flags & TAPED else cost
            flags &= ~SMOOTH
        self.flags: int = flags
        # An upper bound on the unevaluated work, and the memory, that this node depends on.
        self.pending_cost: int = cost if cost < SATURATED_COST else SATURATED_COST

    @property
    def type(self) -> Type:
        return self.shape, self.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op.name} {describe(self.shape, self.dtype)}>"


def describe(shape: Shape, dtype: DType | None) -> str:
    if dtype is None:
        return f"({', '.join(describe(*result) for result in shape)})"
    return f"{dtype}[{', '.join(map(str, shape))}]"


class Step(NamedTuple):
    """A node inside a `Program`, where its inputs are positions."""

    op: Primitive
    inputs: tuple[int, ...]
    params: Params
    shape: Shape
    dtype: DType
    source: Source


class Primitive:
    """An operation's type rule, NumPy meaning, derivative and batching rule."""

    smooth = True  # False if no derivative passes through it
    view = False  # True if it only rearranges elements, at no cost
    overwrites = False  # True if its result is its first input with a few elements changed
    is_root = False  # True if it has a method `square`, which gives a node's square smoothly
    may_shrink = True  # False if its result is never smaller than an input
    fallible = False  # True if its data can make it raise
    sized: tuple[int, ...] = ()  # the parameters whose numbers are sizes, and may be symbolic
    takes_over = False  # True if its NumPy function takes one list of arrays, and may empty it

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def bind(self, inputs: tuple[Node, ...], params: Params = ()) -> Node:
        shape, dtype = self.infer(inputs, params)
        node = Node(self, inputs, params, shape, dtype)
        if self.sized and not node.flags & ABSTRACT and names_in(params):
            node.flags |= ABSTRACT
        if self.fallible and not node.flags & ABSTRACT and self.may_fail(params):
            fallible_nodes.add(weakref.ref(node, fallible_nodes.discard))
        return node

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        """The type of the result. Raises if the inputs do not fit."""
        return inputs[0].type

    def numpy(self, step: Step) -> Callable[..., Any]:
        """A function from the inputs' arrays to the result. Only `overwrites` may change one."""
        raise NotImplementedError(self.name)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        """The tangent of `node`, where at least one input has a tangent."""
        raise TypeError(f"{self.name} has no derivative")

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        """Apply the adjoint of `node`, seen as a linear map of the inputs marked `linear`."""
        raise TypeError(
            f"reverse mode needs tangents to be used linearly, but {self.name} is applied to "
            f"one at {node.source.quote()}"
        )

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        """The result with a leading batch axis, which the inputs marked `batched` have."""
        raise TypeError(f"vmap cannot batch {self.name}")

    def expansion(self, inputs: list[Node], params: Params) -> Node | list[Node] | None:
        """Its decomposition into other primitives, if the compiler is to use that."""
        return None

    def may_fail(self, params: Params) -> bool:
        """Whether it is `fallible` with these parameters."""
        return self.fallible

    def binds(self, params: Params) -> frozenset[Name]:
        """The data-dependent sizes whose values it computes."""
        return frozenset()

    def hides(self, params: Params) -> frozenset[Name]:
        """The symbolic sizes that are local to it."""
        return frozenset()

    def influence(self, active: tuple[bool, ...], params: Params) -> tuple[bool, ...] | None:
        """Which of several results may have a tangent when the `active` inputs do; None is all."""
        return None

    def add_into(self, node: Node, total: Node, add: Callable[[Node, Node], Node]) -> Node | None:
        """`total + node`, if `node` is mostly zeros and that makes the sum cheaper."""
        return None

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        """Roughly how many elements it touches."""
        return 0 if self.view else max(map(math.prod, (step.shape, *inputs[:1])))


class Leaf(Primitive):
    """Data, or the input of a program."""


class Constant(Primitive):
    """A value that is part of the program. Parameters: its bytes or a size, its type, its shape."""

    def bind(self, inputs: tuple[Node, ...], params: Params = ()) -> Node:
        content, dtype, shape = params
        if type(content) is int:  # a symbolic size that has been filled in
            return constant(np.int64(content).astype(dtype), dtype)
        node = Node(self, (), params, shape, dtype)
        if isinstance(content, Size):
            node.flags = ABSTRACT
        else:
            node.value = np.ndarray(shape, dtype, content)
        return node

    def numpy(self, step: Step) -> Callable[..., Any]:
        value = np.ndarray(step.shape, step.dtype, step.params[0])
        return lambda: value


class Pick(Primitive):
    """One result of a node that has several."""

    view = True

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        picked: Type = inputs[0].shape[params[0]]
        return picked

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda values: values[step.params[0]]


DATA, INPUT, CONSTANT, PICK = Leaf("data"), Leaf("input"), Constant("constant"), Pick("pick")
_new = object.__new__
MAX_PENDING_COST = 4096  # a node with more behind it is computed before it is used again


TAPE_COST = MAX_PENDING_COST // 8  # the most that the tape behind a node counts for
fallible_nodes: set[weakref.ref[Node]] = set()  # if empty, assignments skip their check


class _Allocated:
    bytes = 0  # of the arrays that nodes have taken over lately; small ones are not counted


allocated = _Allocated()


def pending_cost_of(array: Array) -> int:
    """An array's share of `MAX_PENDING_COST`: a lazy graph may hold 256 MB, or eight arrays."""
    weight = array.nbytes >> 16
    allocated.bytes += weight << 16
    return weight if weight < MAX_PENDING_COST // 8 else MAX_PENDING_COST // 8


def data(
    array: Any, dtype: DType | None = None, source: Source | None = None, device: str | None = None
) -> Node:
    """A node that takes over `array`, which is contiguous and aligned."""
    node = _new(Node)  # `jit` makes one for each result, so this skips the general path
    node.op = DATA
    node.inputs = node.params = ()
    node.shape = array.shape
    node.dtype = canonical(array.dtype) if dtype is None else dtype
    node.source = source or here()
    node.value = array
    node.device = device
    node.flags = 0
    node.pending_cost = array.nbytes >> 16 and pending_cost_of(array)
    return node


def placeholder(shape: Shape, dtype: DType, device: str | None = None) -> Node:
    node = Node(INPUT, (), (), shape, dtype)
    node.flags, node.device = ABSTRACT | TRACED, device
    return node


def constant(value: Any, dtype: DType) -> Node:
    """A scalar of type `dtype`. An integer that does not fit raises OverflowError."""
    if type(value) not in (int, float):
        if type(value) is Size:
            if KIND[dtype] == "u" or (KIND[dtype] == "i" and dtype.itemsize < 8):
                _check_range(value, dtype)
            return CONSTANT.bind((), (value, dtype, ()))
        if hasattr(value, "as_constant"):
            return value.as_constant(dtype)  # type: ignore[no-any-return]
    if KIND[dtype] in "fc" and not (-6e4 < value.real < 6e4 and -6e4 < value.imag < 6e4):
        with np.errstate(over="ignore"):
            array = np.array(float(value) if type(value) is int else value, dtype)
    else:
        array = np.array(value, dtype)
    node = Node(CONSTANT, (), (array.tobytes(), dtype, ()), (), dtype)
    node.value = array
    return node


def constant_array(values: Any, dtype: DType) -> Node:
    """An array that is part of the program."""
    array = np.asarray(values, dtype)
    return CONSTANT.bind((), (array.tobytes(), dtype, array.shape))


def _check_range(size: Size, dtype: DType) -> None:
    """A trace with symbolic sizes only holds for those that fit, since any other would raise."""
    limits = np.iinfo(dtype)
    if False in (at_most(limits.min, size, likely=True), at_most(size, limits.max, likely=True)):
        raise OverflowError(f"the integer {size} is out of bounds for {dtype}")


def uniform_value(x: Node) -> Any:
    """The constant that fills `x`, or None."""
    while x.op.view and x.inputs:
        x = x.inputs[0]
    return x.value[()] if x.op is CONSTANT and x.value is not None and not x.shape else None


def results(node: Node) -> list[Node]:
    """The nodes for each result of `node`. Computing one computes all that are still alive."""
    picks = [Node(PICK, (node,), (index,), *result) for index, result in enumerate(node.shape)]
    node.picks = [weakref.ref(pick) for pick in picks]
    for flag in (VARIED, TAPED, SPENT) if node.flags & SMOOTH else ():
        if node.flags & flag:  # a result is only marked as differentiated if it really is
            active = tuple([bool(x.flags & flag) for x in node.inputs])
            for pick, smooth in zip(
                picks, node.op.influence(active, node.params) or (), strict=False
            ):
                if not smooth:
                    pick.flags &= ~flag
    return picks


def walk(outputs: Iterable[Node], stop: Callable[[Node], object] | None = None) -> list[Node]:
    """The nodes behind `outputs`, inputs first. It does not look behind those that `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[Any] = [*outputs][::-1]
    while stack:
        node = stack.pop()
        if node is None:  # all the inputs of the node below are done
            order.append(stack.pop())
        elif node not in seen:
            seen.add(node)
            if (inputs := node.inputs) and not (stop and stop(node)):
                stack += node, None
                stack += inputs[::-1]
            else:
                order.append(node)
    return order
