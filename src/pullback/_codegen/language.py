"""The kernel language and its builder: SSA over explicit vectors, in structured control flow.

A `Value` is one instruction and its result: a scalar, or a vector of `lanes` elements. Scalars
and Python numbers widen to fit the vectors that they meet. The builder moves pure instructions
out of the loops that they do not depend on, and never makes the same one twice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from pullback._support.dtypes import KIND, DType, bool_, float64, int64

NAME = "kernel"  # of the function that the CPU's VM calls
POINTER: DType = np.dtype("V8")
Operand: TypeAlias = "Value | int | float"


class Block:
    def __init__(self, parent: Block | None, sealed: bool = False) -> None:
        self.instructions: list[Value] = []
        self.depth: int = parent.depth + 1 if parent else 0
        # Nothing moves out of a branch: it may be unsafe or costly where the branch is not taken.
        self.floor: Block = self if sealed or parent is None else parent.floor
        self.open = True


def _binary(name: str, swap: bool = False) -> Callable[[Value, Operand], Value]:
    if swap:
        return lambda a, b: a.kernel.binary(name, b, a)
    return lambda a, b: a.kernel.binary(name, a, b)


class Value:
    """Operators act as NumPy's do on one type, but `//` and `%` truncate and may trap, shifts
    must be less than the width, and equality is `eq` and `ne`.
    """

    __slots__ = ("args", "block", "detail", "dtype", "kernel", "known", "lanes", "op")

    def __init__(
        self,
        kernel: Kernel,
        op: str,
        dtype: Any,
        lanes: int,
        args: Sequence[Value],
        detail: Any,
        block: Block,
    ) -> None:
        self.kernel, self.op, self.args, self.detail, self.block = kernel, op, args, detail, block
        self.dtype: DType = dtype
        self.lanes = lanes
        # Its value if it is a constant that fills every lane.
        self.known: Any = detail if op == "constant" and type(detail) is not tuple else None

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __mod__ = _binary("div"), _binary("rem")
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Value:
        return self.kernel.pure("neg", self.dtype, [self]) if KIND[self.dtype] == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 << 8 * self.dtype.itemsize) - 1 if KIND[self.dtype] == "u" else self ^ -1

    def __abs__(self) -> Value:
        return math_op("fabs", self) if KIND[self.dtype] == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; use select or Kernel.when")

    def to(self, dtype: DType) -> Value:
        """As another type. A float that does not fit an integer type gives some integer."""
        return self if dtype is self.dtype else self.kernel.pure("convert", dtype, [self])

    def bits(self, dtype: DType) -> Value:
        """The same bits as another type of the same width."""
        return self if dtype is self.dtype else self.kernel.pure("bitcast", dtype, [self])

    def view(self, dtype: DType) -> Value:
        """The bits of the whole vector, as lanes of another width. Only for a CPU."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.kernel.pure("bitcast", dtype, [self], lanes=lanes)

    def like(self, number: Operand) -> Value:
        """`number` with this value's type."""
        return number if isinstance(number, Value) else self.kernel.constant(number, self.dtype)

    def widen(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if self.op == "constant":
            return self.kernel.constant(self.detail, self.dtype, lanes)
        return self.kernel.pure("splat", self.dtype, [self], lanes=lanes)

    def lane(self, index: Operand) -> Value:
        if self.lanes == 1:
            return self
        return self.kernel.pure("lane", self.dtype, [self, self.kernel.index(index)], lanes=1)


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, initial: Value) -> None:
        self.kernel, self.dtype, self.lanes = initial.kernel, initial.dtype, initial.lanes
        self.slot = self.kernel.effect("variable", self.dtype, [], lanes=self.lanes)
        self.set(initial)

    def get(self) -> Value:
        return self.kernel.effect("get", self.dtype, [self.slot], lanes=self.lanes)

    def set(self, value: Operand) -> None:
        self.kernel.effect("set", None, [self.slot, self.slot.like(value).widen(self.lanes)])


_OPERANDS = Value, int, float
_COMPARISONS = ("lt", "le", "eq", "ne")
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_TESTS = {"lt": operator.lt, "and": operator.and_, "xor": operator.xor}  # known, once unrolled


class Kernel:
    """A function that takes `parameters` and returns nothing unless it says `give`."""

    vector_bytes = 0  # of a CPU's SIMD registers, which stand for its generation
    fma_bytes = 8  # the widest float for which `fma` is an instruction

    def __init__(
        self, name: str, parameters: Sequence[DType] = (POINTER,), result: DType | None = None
    ) -> None:
        self.name, self.result = name, result
        self.body = self.block = Block(None)
        self.parameters = [
            Value(self, "parameter", t, 1, (), i, self.body) for i, t in enumerate(parameters)
        ]
        self._made: dict[Any, Value] = {}

    def constant(self, value: Any, dtype: DType, lanes: int = 1) -> Value:
        """A number, or a tuple with one for each lane."""
        if type(value) is tuple:
            lanes = len(value)
        elif KIND.get(dtype) == "f":
            value = float(value)
        else:
            value = bool(value) if dtype is bool_ else operator.index(value)
        key = repr(value), dtype, lanes
        if key not in self._made:
            self._made[key] = Value(self, "constant", dtype, lanes, (), value, self.body)
        return self._made[key]

    def index(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(value, int64)

    def ramp(self, lanes: int, dtype: DType = int64) -> Value:
        """0, 1, 2 and so on."""
        return self.constant(tuple(range(lanes)) if lanes > 1 else 0, dtype)

    def pure(
        self, op: str, dtype: DType, args: Sequence[Value], detail: Any = None, lanes: int = 0
    ) -> Value:
        """An instruction with no effect. Unless `lanes` is given, it works lane by lane."""
        if not lanes:
            lanes = max([x.lanes for x in args])
            args = [x.widen(lanes) for x in args] if lanes > 1 else args
        key = op, dtype, lanes, detail, *args
        if (value := self._made.get(key)) is None or not value.block.open:
            block = self.block.floor
            for x in args:
                if x.block.depth > block.depth:
                    block = x.block
            value = self._made[key] = Value(self, op, dtype, lanes, args, detail, block)
            block.instructions.append(value)
        return value

    def effect(
        self,
        op: str,
        dtype: DType | None,
        args: Sequence[Value],
        detail: Any = None,
        lanes: int = 1,
    ) -> Value:
        """An instruction that stays where it is."""
        self.block.instructions.append(
            value := Value(self, op, dtype, lanes, args, detail, self.block)
        )
        return value

    def binary(self, op: str, a: Any, b: Any) -> Value:
        if not isinstance(a, _OPERANDS) or not isinstance(b, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        x, y = (a, a.like(b)) if isinstance(a, Value) else _unify(a, b)
        assert x.dtype is y.dtype, (op, x.dtype, y.dtype)
        if x.dtype is int64 and op in _FOLDS and (short := self._fold(op, x, y)) is not None:
            return short.widen(max(x.lanes, y.lanes))
        if op in _TESTS and x.dtype in (int64, bool_) and None not in (x.known, y.known):
            dtype = bool_ if op in _COMPARISONS else x.dtype
            return self.constant(_TESTS[op](x.known, y.known), dtype, max(x.lanes, y.lanes))
        return self.pure(op, bool_ if op in _COMPARISONS else x.dtype, [x, y])

    def _fold(self, op: str, x: Value, y: Value) -> Value | None:
        """Index arithmetic is full of zeros and ones, and nothing else would remove them."""
        if x.known is not None and y.known is not None:
            return self.constant((_FOLDS[op](x.known, y.known) + 2**63) % 2**64 - 2**63, int64)
        if op == "mul" and 0 in (x.known, y.known):
            return self.constant(0, int64)
        neutral = int(op == "mul")
        return x if y.known == neutral else y if x.known == neutral and op != "sub" else None

    @contextmanager
    def _open(self, op: str, args: Sequence[Value], sealed: bool) -> Iterator[Value]:
        outer, inner = self.block, Block(self.block, sealed)
        self.block = inner
        yield (counter := Value(self, "counter", int64, 1, (), None, inner))
        inner.open, self.block = False, outer
        self.effect(op, None, args, (inner, counter))

    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """`for i in kernel.loop(...)`, like `range` with a positive step."""
        first, last, stride = map(self.index, (start, stop, step))
        if (
            None not in (first.known, last.known, stride.known)
            and last.known <= first.known + stride.known
        ):
            yield from [first] * (first.known < last.known)
            return
        with self._open("loop", [first, last, stride], False) as counter:
            yield counter

    def when(self, condition: Value, rarely: bool = False) -> Any:
        """`with kernel.when(condition)`, for a scalar condition. Only a CPU knows `rarely`."""
        return self._open("seldom" if rarely else "when", [condition], True)

    def either(self, condition: Value) -> Iterator[None]:
        """It yields twice: where the condition holds, and where it does not. Only for a CPU."""
        outer, arms = self.block, (Block(self.block, True), Block(self.block, True))
        for self.block in arms:
            yield
            self.block.open = False
        self.block = outer
        self.effect("either", None, [condition], arms)

    def forever(self) -> Any:
        """`with kernel.forever()`, which repeats until `leave_if`."""
        return self._open("forever", [], False)

    def leave_if(self, condition: Value) -> None:
        """Leave the innermost `forever`."""
        self.effect("leave", None, [condition])

    def give(self, *value: Value) -> None:
        """Return from the kernel."""
        self.effect("give", None, value)

    def local(self, size: int) -> Value:
        """A pointer to `size` bytes that are this call's own."""
        return self.effect("local", POINTER, [], size)

    def table(self, values: Sequence[Any], dtype: DType) -> Value:
        """A pointer to constants."""
        return self.pure("table", POINTER, [], (np.array(values, dtype).tobytes(),), lanes=1)

    def symbol(self, name: str) -> Value:
        """The address of a function or of data, which a linker fills in."""
        return self.pure("symbol", POINTER, [], name, lanes=1)

    def call(self, address: Value, result: DType | None, *args: Operand) -> Value:
        """Call the C function at `address`."""
        return self.effect("call", result, [address.to(POINTER), *map(self.index, args)])


def offset(pointer: Value, index: Operand, dtype: DType) -> Value:
    """The address of element `index`. A vector of indices gives a vector of addresses."""
    kernel = pointer.kernel
    place = kernel.index(index)
    if place.known == 0 and place.lanes == 1:
        return pointer
    return kernel.pure("offset", POINTER, [pointer, place], dtype, max(pointer.lanes, place.lanes))


def load(
    pointer: Value,
    index: Operand,
    dtype: DType,
    lanes: int = 1,
    mask: Value | None = None,
    fixed: bool = False,
) -> Value:
    """`lanes` elements from `index` on, or one at each of a vector of indices.

    Lanes outside `mask` are not read, and give 0. `fixed` promises that the memory does not
    change while the kernel runs, so the load can move out of loops.
    """
    kernel, address = pointer.kernel, offset(pointer, index, dtype)
    args, lanes = [address] if mask is None else [address, mask], max(lanes, address.lanes)
    return (kernel.pure if fixed else kernel.effect)("load", dtype, args, None, lanes)


def store(pointer: Value, index: Operand, value: Value, mask: Value | None = None) -> None:
    """The reverse of `load`. Where indices repeat, the last lane wins."""
    address = offset(pointer, index, value.dtype)
    args = [address, value.widen(max(value.lanes, address.lanes))]
    pointer.kernel.effect("store", None, args if mask is None else [*args, mask])


def copy(target: Value, source: Value, size: Operand) -> None:
    """Of bytes that do not overlap. Only for a CPU."""
    target.kernel.effect("copy", None, [target, source, target.kernel.index(size)])


def prefetch(
    pointer: Value, index: Operand, dtype: DType, to_write: bool = False, level: int = 1
) -> None:
    """Into the cache of this `level`. `to_write` also takes the line away from other cores, which
    a store would wait for.
    """
    pointer.kernel.effect("prefetch", None, [offset(pointer, index, dtype)], (to_write, level))


def atomic(op: str, pointer: Value, index: Operand, *operand: Operand) -> Value:
    """`load`, `add` or `xchg` on an int64, in one order for all threads. Gives the old value."""
    kernel = pointer.kernel
    return kernel.effect(
        "atomic", int64, [offset(pointer, index, int64), *map(kernel.index, operand)], op
    )


def _unify(*operands: Operand) -> list[Value]:
    model = next(x for x in operands if isinstance(x, Value))
    return [model.like(x) for x in operands]


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    a, b = _unify(yes, no)
    if condition.known is not None or a is b:
        return (a if condition.known else b).widen(max(condition.lanes, a.lanes, b.lanes))
    return condition.kernel.pure("select", a.dtype, [condition, a, b])


def math_op(name: str, *operands: Operand) -> Value:
    """An exact operation on floats: `sqrt`, `floor`, `ceil`, `trunc`, `rint` (ties to even),
    `fabs`, `copysign` or `fma`; or `fmuladd`, which is `fma` where that is fast.
    """
    args = _unify(*operands)
    return args[0].kernel.pure("math", args[0].dtype, args, name)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once. Without that instruction, a near tie may round the other way."""
    x, y, z = _unify(a, b, c)
    if x.dtype.itemsize <= x.kernel.fma_bytes:
        return math_op("fma", x, y, z)
    if x.dtype is not float64:
        return (x.to(float64) * y.to(float64) + z.to(float64)).to(x.dtype)
    # Dekker's product and Knuth's sum give what each of the two roundings lost.
    x1, y1 = (v * (2.0**27 + 1) - (v * (2.0**27 + 1) - v) for v in (x, y))
    x2, y2, product = x - x1, y - y1, x * y
    share = (total := product + z) - product
    lost = (product - (total - share)) + (z - share)
    lost += x1 * y1 - product + x1 * y2 + x2 * y1 + x2 * y2
    return select((abs(lost) > 0) & (abs(lost) < np.inf), total + lost, total)


def dot_pairs(total: Value, a: Value, b: Value) -> Value:
    """Add to `total` the products of both halves of the 32-bit words `a` and `b`. Only for x86.

    The halves are bfloat16 if `total` is float32, and int16 if it is int32.
    """
    return total.kernel.pure("dot_pairs", total.dtype, [total, a, b])


def dot_bytes(total: Value, a: Value, b: Value, in_halves: bool) -> Value:
    """Add to `total` the products of the unsigned bytes of `a` and the signed ones of `b`.

    All are 32-bit words. It needs x86's VNNI, unless each half of `total` sums its own two bytes.
    Then such a pair of products saturates in int16.
    """
    return total.kernel.pure("dot_bytes", total.dtype, [total, a, b], in_halves)


def lesser(a: Operand, b: Operand) -> Value:
    """The smaller one, or `b` if either is NaN. It is one instruction."""
    x, y = _unify(a, b)
    if x.known is not None and y.known is not None:
        return x if x.known < y.known else y
    return select(x < y, x, y)


def greater(a: Operand, b: Operand) -> Value:
    """The larger one, or `b` if either is NaN."""
    x, y = _unify(a, b)
    return select(x > y, x, y)


def shuffle(first: Value, second: Value, order: Sequence[int]) -> Value:
    """The lanes of two vectors, numbered one after the other, in a new order."""
    return first.kernel.pure("shuffle", first.dtype, [first, second], tuple(order), len(order))


def any_lane(mask: Value) -> Value:
    return mask if mask.lanes == 1 else mask.kernel.pure("any", bool_, [mask], lanes=1)


def patch_lanes(rare: Value, usual: Value, compute: Callable[[], Value]) -> Value:
    """`usual`, but `compute()` in the `rare` lanes. That only runs if there are any."""
    result = Variable(usual.widen(max(usual.lanes, rare.lanes)))
    with rare.kernel.when(any_lane(rare)):
        result.set(select(rare, compute(), usual))
    return result.get()
