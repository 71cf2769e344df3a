"""Rewriting squares and their roots before they are differentiated.

`sqrt(s) ** 2` is smooth where its steps are not, so it takes the derivative of `s`. And the root of
a sum of squares is a norm, however it was written, so its gradient at the origin is a norm's.
"""

import math
from typing import Any

from pullback._ir.node import CONSTANT, Node, Primitive, Step, walk
from pullback._ir.program import Program, memoize_on_program, replay
from pullback._primitives.arithmetic import (
    abs_,
    add,
    cast,
    conj,
    convert,
    divide,
    equal,
    imag,
    is_complex,
    kink,
    multiply,
    negative,
    real,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import hypot, power, sqrt
from pullback._primitives.indexing import gather
from pullback._primitives.masks import Mask
from pullback._primitives.moments import variance
from pullback._primitives.reductions import sum_
from pullback._primitives.rolling import roll
from pullback._primitives.signs import NONNEGATIVE, find_sign, is_positive
from pullback._primitives.views import View, broadcast, concat, reshape
from pullback._support.dtypes import INEXACT, KIND, DType, promote, real_of, working_type

MAX_DEPTH = 8  # of the products and views that are looked through

# Its inputs are a value, and another node whose tangent it takes. The jvp removes it.
RECALLED = Primitive("recalled")
_LINEAR = add, subtract, negative, multiply, divide, sum_, concat, convert, gather, roll, RECALLED


@memoize_on_program
def smooth_squares(program: Program, active: Mask) -> Program:
    """`program`, which is flat, with the same values and those better derivatives."""
    if not any(step.op in (sqrt, abs_, hypot, power) or step.op.is_root for step in program.steps):
        return program

    def body(inputs: list[Node]) -> Any:
        varying = {x for x, varies in zip(inputs, active, strict=True) if varies}

        sizes: dict[Node, Node | None] = {}

        def rule(step: Step, operands: list[Node]) -> Any:
            if varying.isdisjoint(operands):
                return replay(step, operands)
            is_root = step.op in (sqrt, power) and not is_positive(x := operands[0])
            if is_root and x in varying and (size := _size_of_squares(x, varying, sizes)):
                operands = [kink(x, broadcast(size, x.shape)), *operands[1:]]
            new = replay(step, operands)
            if step.op in (multiply, power) and (smooth := _smooth_form(new)):
                smooth = cast(smooth, new.dtype)
                for node in walk([smooth], varying.__contains__):
                    varying.update([node] * (not varying.isdisjoint(node.inputs)))
                new = RECALLED.bind((new, smooth))
            varying.update(new if step.dtype is None else [new])
            return new

        return program.interpret(inputs, rule)

    return Program.build(program.inputs, body)


def is_root_or_square(node: Node) -> bool:
    """Whether this pass needs to know the exponent of a `power`."""
    return _exponent(node) == 0.5 or _exponent(node) % 2 == 0


def _exponent(node: Node) -> float:
    """That of a `power`, or NaN unless it is one real constant."""
    x = node.inputs[1]
    is_number = x.op is CONSTANT and x.value is not None and not x.shape
    return float(x.value.real) if is_number and not x.value.imag else math.nan


def _is_same(a: Node, b: Node, depth: int = MAX_DEPTH // 2) -> bool:
    if a is b or not depth or (not a.inputs and a.op is not CONSTANT):
        return a is b
    alike = a.op is b.op and a.params == b.params and len(a.inputs) == len(b.inputs)
    return alike and all(_is_same(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs, strict=True))


def _smooth_form(node: Node) -> Node | None:
    """For an even power of a root, or a product such as `0.5 * r * r`. Half types are widened."""
    (a, b), least = node.inputs, working_type(node.dtype)
    if node.op is power:
        square = _exponent(node) % 2 == 0 and _square(a, least)
        return power(square, _exponent(node) / 2) if square else None
    if _is_same(a, b):
        return _square(a, least)
    for product, root in ((a, b), (b, a)):
        for at in {multiply: (0, 1), divide: (0,)}.get(product.op, ()):  # type: ignore[call-overload]
            if _is_same(product.inputs[at], root) and (square := _square(root, least)):
                other = cast(product.inputs[1 - at], square.dtype)
                return product.op.bind((other, square) if at else (square, other))
    return None


def _square(x: Node, least: DType, depth: int = MAX_DEPTH) -> Node | None:
    """`x * x` without the root in `x`. None if there is none.

    Its precision is at `least` that of a real type, since a factor's square may not fit its own.
    """
    if x.dtype not in INEXACT:
        return None
    op, dtype = x.op, promote(x.dtype, least)

    def square_plainly(part: Node) -> Node:
        return multiply(wide := cast(part, dtype), wide)

    if op is sqrt or (op is power and _exponent(x) == 0.5):
        return cast(x.inputs[0].inputs[0] if x.inputs[0].op is kink else x.inputs[0], dtype)
    if op is abs_ or op is hypot:
        parts = [real(*x.inputs), imag(*x.inputs)] if is_complex(x.inputs[0]) else x.inputs
        first, *rest = (_square(part, least, depth - 1) or square_plainly(part) for part in parts)
        return add(first, *rest) if rest else first
    if op.is_root:
        return cast(op.square(x), dtype)  # type: ignore[attr-defined]
    if depth <= 0:
        return None
    if _keeps_magnitudes(op):
        inner = _square(x.inputs[0], real_of(dtype), depth - 1)
        if op is convert and inner:
            return cast(inner, dtype)
        return inner if op is negative or not inner else op.bind((inner, *x.inputs[1:]), x.params)
    if op is multiply or op is divide:
        if (signed := _drop_abs(x, depth)) is not x:  # so that no factor is squared by itself
            return _square(signed, least, depth - 1) or square_plainly(signed)
        squares = [_square(part, least, depth - 2) for part in x.inputs]
        if any(squares):
            pairs = zip(squares, x.inputs, strict=True)
            return op.bind(tuple(square or square_plainly(part) for square, part in pairs))
    return None


def _drop_abs(x: Node, depth: int) -> Node:
    """`x` up to its sign, without the `abs` of any real factor."""
    if x.dtype not in INEXACT:
        return x
    if x.op is abs_ and not is_complex(x.inputs[0]):
        return x.inputs[0]
    if depth <= 0 or not (x.op in (multiply, divide) or _keeps_magnitudes(x.op)):
        return x
    count = 2 if x.op in (multiply, divide) else 1
    factors = [_drop_abs(part, depth - count) for part in x.inputs[:count]]
    is_same = all(new is old for new, old in zip(factors, x.inputs, strict=False))
    return x if is_same else x.op.bind((*factors, *x.inputs[count:]), x.params)


def _keeps_magnitudes(op: Primitive) -> bool:
    return isinstance(op, View) or op is gather or op is convert or op is negative


def _size_of_squares(x: Node, varying: set[Node], sizes: dict[Node, Node | None]) -> Node | None:
    """If `x` is a weighted sum of squares and constants, the same sum with every sign dropped.

    That is zero only where all the terms are, and not where they cancel. `sizes` remembers it.
    """

    def is_term(node: Node) -> bool:
        return node in sizes or node not in varying or _is_square(node) or not _is_linear(node)

    for node in walk([x], is_term):
        if node not in sizes:
            sizes[node] = _size(node, varying, sizes)
    return sizes[x]


def _is_linear(x: Node) -> bool:
    return isinstance(x.op, View) or x.op in _LINEAR


def _is_square(x: Node) -> bool:
    if x.op is variance:
        return True
    return _is_inner_product(x.inputs[0] if x.op is real else x)


def _size(x: Node, varying: set[Node], sizes: dict[Node, Node | None]) -> Node | None:
    if x.dtype is None or KIND[x.dtype] != "f":
        return None
    if x not in varying:
        return x if find_sign(x) >= NONNEGATIVE else abs_(x)
    if _is_square(x) or not _is_linear(x):
        return x if _is_square(x) else None
    parts = [sizes[part] for part in x.inputs]
    if x.op in (RECALLED, negative):
        return parts[-1]
    if x.op in (multiply, divide):
        for at in range(1 + (x.op is multiply)):
            if (size := parts[at]) and x.inputs[at] in varying:
                if x.op is divide:
                    return broadcast(size, x.shape)
                if weight := parts[1 - at]:
                    return multiply(size, weight)
                return where(equal(x.inputs[1 - at], 0), 1, size)  # `x * x * x` is no square
        return None
    if x.op is gather:
        return parts[0] and gather.bind((parts[0], *x.inputs[1:]), x.params)
    known = tuple(filter(None, parts))
    return (add if x.op is subtract else x.op).bind(known, x.params) if all(parts) else None


def _is_inner_product(x: Node) -> bool:
    """Of something with itself."""
    while x.op is reshape or x.op is sum_:
        x = x.inputs[0]
    if not (x.op is multiply or (x.op is matmul and x.shape[-2:] == (1, 1))):
        return False
    (a, a_conjugated), (b, b_conjugated) = (_unwrap(part, x.op is matmul) for part in x.inputs)
    return _is_same(a, b) and (a_conjugated != b_conjugated or not is_complex(x))


def _unwrap(x: Node, reshapes: bool) -> tuple[Node, bool]:
    """What it is a conjugate or a reshape of, and whether it is the conjugate."""
    conjugated = False
    while x.op is conj or (reshapes and x.op is reshape):
        x, conjugated = x.inputs[0], conjugated != (x.op is conj)
    return x, conjugated
