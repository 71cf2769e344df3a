"""Rewriting squares and their roots before they are differentiated.

`sqrt(s) ** 2` is smooth where its steps are not, so it takes the derivative of `s`. And the root of
a sum of squares is a norm, however it was written, so its gradient at the origin is a norm's.
"""

import math
from typing import Any

from pullback._graph.node import CONSTANT, Node, Primitive, Step
from pullback._graph.program import Program, derived, replay
from pullback._primitives.arithmetic import (
    abs_,
    add,
    cast,
    conj,
    convert,
    divide,
    imag,
    is_complex,
    kink,
    multiply,
    negative,
    real,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import hypot, power, sqrt
from pullback._primitives.indexing import gather
from pullback._primitives.reductions import sum_
from pullback._primitives.signs import NONNEGATIVE, find_sign
from pullback._primitives.views import View, reshape
from pullback._transforms.masks import Mask

MAX_DEPTH = 8  # of the products and views that are looked through

# Of a value, and another node that gives its tangent. It lasts until it is pushed.
RECALLED = Primitive("recalled")


@derived
def smooth_squares(program: Program, active: Mask) -> Program:
    """`program`, which is flat, with the same values and those better derivatives."""
    if not any(step.op in (sqrt, abs_, hypot, power) or step.op.is_root for step in program.steps):
        return program

    def body(inputs: list[Node]) -> Any:
        varying = {x for x, varies in zip(inputs, active, strict=True) if varies}

        def rule(step: Step, operands: list[Node]) -> Any:
            if varying.isdisjoint(operands):
                return replay(step, operands)
            if step.op in (sqrt, power) and _is_squared_norm(operands[0], varying):
                operands = [kink(operands[0]), *operands[1:]]
            new = replay(step, operands)
            if step.op in (multiply, power) and (smooth := _smooth_form(new)):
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
    """For an even power of a root, or a product such as `0.5 * r * r`."""
    a, b = node.inputs
    if node.op is power:
        square = _exponent(node) % 2 == 0 and _square(a)
        return power(square, _exponent(node) / 2) if square else None
    if _is_same(a, b):
        return _square(a)
    for product, root in ((a, b), (b, a)):
        for at in {multiply: (0, 1), divide: (0,)}.get(product.op, ()):  # type: ignore[call-overload]
            if _is_same(product.inputs[at], root) and (square := _square(root)):
                return product.op.bind((*product.inputs[:at], square, *product.inputs[at + 1 :]))
    return None


def _square(x: Node, depth: int = MAX_DEPTH) -> Node | None:
    """`x * x` without the root in `x`. None if there is none."""
    op = x.op
    if op is sqrt or (op is power and _exponent(x) == 0.5):
        return x.inputs[0].inputs[0] if x.inputs[0].op is kink else x.inputs[0]
    if op is abs_ or op is hypot:
        parts = [real(*x.inputs), imag(*x.inputs)] if is_complex(x.inputs[0]) else x.inputs
        first, *rest = (_square(part, depth - 1) or multiply(part, part) for part in parts)
        return add(first, *rest) if rest else first
    if op.is_root:
        return op.square(x)  # type: ignore[attr-defined, no-any-return]
    if depth <= 0:
        return None
    if isinstance(op, View) or op is gather or op is convert or op is negative:
        inner = _square(x.inputs[0], depth - 1)
        if op is convert and inner:
            return cast(inner, x.dtype) if x.dtype.kind not in "biu" else None
        return inner if op is negative or not inner else op.bind((inner, *x.inputs[1:]), x.params)
    if op is multiply or op is divide:
        squares = [_square(part, depth - 2) for part in x.inputs]
        if any(squares):
            pairs = zip(squares, x.inputs, strict=True)
            return op.bind(tuple(square or multiply(part, part) for square, part in pairs))
    return None


def _is_squared_norm(x: Node, varying: set[Node]) -> bool:
    """Whether it is a sum of squares, perhaps times a constant of any sign."""
    if x.op is divide or (x.op is multiply and x.inputs[1] not in varying):
        return _is_squared_norm(x.inputs[0], varying)
    if x.op is multiply and x.inputs[0] not in varying:
        return _is_squared_norm(x.inputs[1], varying)
    if isinstance(x.op, View) or x.op is convert:
        return _is_squared_norm(x.inputs[0], varying)
    return _is_sum_of_squares(x, varying, 2 * MAX_DEPTH)


def _is_sum_of_squares(x: Node, varying: set[Node], depth: int) -> bool:
    op = x.op
    if is_complex(x) or depth <= 0:
        return False
    if op is RECALLED:
        return _is_sum_of_squares(x.inputs[1], varying, depth - 1)
    if isinstance(op, View) or op in (sum_, convert, gather):
        return _is_sum_of_squares(x.inputs[0], varying, depth - 1)
    if op is add:
        return all(_is_sum_of_squares(part, varying, depth - 2) for part in x.inputs)
    if op is real:
        return _is_inner_product(x.inputs[0])
    if op in (multiply, divide):
        for square, weight in [x.inputs, x.inputs[::-1]][: 1 + (op is multiply)]:
            if weight not in varying and find_sign(weight) >= NONNEGATIVE:
                return _is_sum_of_squares(square, varying, depth - 1)
    return _is_inner_product(x)


def _is_inner_product(x: Node) -> bool:
    """Of something with itself."""
    while x.op is reshape or x.op is sum_:
        x = x.inputs[0]
    if not (x.op is multiply or (x.op is matmul and x.shape[-2:] == (1, 1))):
        return False
    (a, a_turned), (b, b_turned) = (_unwrap(part, x.op is matmul) for part in x.inputs)
    return _is_same(a, b) and (a_turned != b_turned or not is_complex(x))


def _unwrap(x: Node, reshapes: bool) -> tuple[Node, bool]:
    """What it is a conjugate or a reshape of, and whether it is the conjugate."""
    conjugated = False
    while x.op is conj or (reshapes and x.op is reshape):
        x, conjugated = x.inputs[0], conjugated != (x.op is conj)
    return x, conjugated
