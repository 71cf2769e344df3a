"""Complex numbers as pairs of real tensors, since runtimes have no operators for them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback._control.branch import COND
from pullback._control.dynamic_loop import DYNAMIC_WHILE
from pullback._control.loop import WHILE
from pullback._control.scan import SCAN
from pullback._export.capture import refuse
from pullback._export.rewrites import describe_step
from pullback._ir.node import CONSTANT, Node, Step, Type, constant
from pullback._ir.program import Program, emit, replay
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    bitwise_or,
    cast,
    divide,
    equal,
    isnan,
    maximum,
    multiply,
    negative,
    not_equal,
    subtract,
    where,
)
from pullback._primitives.elementary import atan2, cos, cosh, exp, hypot, log, sin, sinh
from pullback._primitives.indexing import scatter
from pullback._primitives.views import Linear, broadcast, zeros
from pullback._support.dtypes import KIND, real_of

Parts = tuple[Node, ...]  # two for a complex tensor, and one for another
_PART_BY_PART = "add", "subtract", "negative", "where", "gather", "roll", "barrier", "stop_gradient"


def _multiply(z: Parts, w: Parts, times: Callable[..., Node] = multiply) -> Parts:
    (a, b), (c, d) = z, w
    return subtract(times(a, c), times(b, d)), add(times(a, d), times(b, c))


def _divide(z: Parts, w: Parts) -> Parts:
    """The divisor is scaled first, so that its square does not overflow."""
    scale = maximum(abs_(w[0]), abs_(w[1]))
    c, d = (
        where(equal(scale, 0), unit, divide(x, scale)) for x, unit in zip(w, (1, 0), strict=True)
    )
    bottom = multiply(add(multiply(c, c), multiply(d, d)), scale)
    return tuple(divide(x, bottom) for x in _multiply(z, (c, negative(d))))


def _absorb(product: Parts, *factors: Parts) -> Parts:
    zeros_ = [bitwise_and(equal(a, 0), equal(b, 0)) for a, b in factors]
    is_lost = bitwise_and(bitwise_or(*map(isnan, product)), bitwise_or(zeros_[0], zeros_[-1]))
    return tuple(where(is_lost, 0, x) for x in product)


def _sign(z: Parts) -> Parts:
    radius = hypot(*z)
    return tuple(where(equal(radius, 0), 0, divide(x, radius)) for x in z)


_FORMULAS: dict[str, Callable[..., Iterable[Node]]] = {
    "real": lambda z: z[:1],
    "imag": lambda z: z[1:],
    "complex": lambda a, b: a + b,
    "conj": lambda z: (z[0], negative(z[1])),
    "abs": lambda z: [hypot(*z)],
    "sign": _sign,
    "equal": lambda z, w: [bitwise_and(*map(equal, z, w))],
    "not_equal": lambda z, w: [bitwise_or(*map(not_equal, z, w))],
    "multiply": _multiply,
    "mul_no_nan": lambda z, w: _absorb(_multiply(z, w), z, w),
    "chain": lambda z, w: _absorb(_multiply(z, w), z),
    "divide": _divide,
    "exp": lambda z: (multiply(exp(z[0]), f(z[1])) for f in (cos, sin)),
    "log": lambda z: (log(hypot(*z)), atan2(z[1], z[0])),
    "sin": lambda z: (multiply(sin(z[0]), cosh(z[1])), multiply(cos(z[0]), sinh(z[1]))),
    "cos": lambda z: (multiply(cos(z[0]), cosh(z[1])), negative(multiply(sin(z[0]), sinh(z[1])))),
}


def _split_types(types: Iterable[Type]) -> list[Type]:
    return [(shape, real_of(t)) for shape, t in types for _ in range(1 + (KIND[t] == "c"))]


def _group(nodes: Sequence[Node], types: Iterable[Type]) -> list[Parts]:
    rest = iter(nodes)
    return [tuple(next(rest) for _ in _split_types([type_])) for type_ in types]


def _split_control(step: Step, operands: list[Parts]) -> list[Parts]:
    params = [split_complex(x) if type(x) is Program else x for x in step.params]
    if step.op is SCAN:
        carried, scanned = step.params[1:3]
        params[1:3] = (sum(map(len, x)) for x in (operands[:carried], operands[carried:][:scanned]))
    return _group(emit(step.op, [x for parts in operands for x in parts], *params), step.shape)


def _split_step(step: Step, operands: list[Parts]) -> Any:
    op, params = step.op, step.params
    if op in (COND, WHILE, DYNAMIC_WHILE, SCAN):
        return _split_control(step, operands)
    if step.dtype is None:
        refuse("ONNX", describe_step(step), step)
    if KIND[step.dtype] != "c" and all(len(parts) == 1 for parts in operands):
        return (replay(step, [x for (x,) in operands]),)
    real = real_of(step.dtype)
    if op is CONSTANT and type(params[0]) is bytes:
        value = op.numpy(step)()
        return tuple(op.bind((), (x.tobytes(), real, step.shape)) for x in (value.real, value.imag))
    if op is CONSTANT or op.name == "blank":
        zero = zeros(step.shape, real)
        return constant(params[0], real) if op is CONSTANT else zero, zero
    if op.name == "convert":
        return (*(cast(x, real) for x in operands[0]), zeros(step.shape, real))[:2]
    if op.name in _FORMULAS:
        return tuple(broadcast(x, step.shape) for x in _FORMULAS[op.name](*operands))
    if op.name in ("matmul", "convolve"):
        return _multiply(operands[0], operands[1], lambda *pair: op.bind(pair, params))
    if (
        isinstance(op, Linear)
        or op.name in _PART_BY_PART
        or (op is scatter and params[1] in (None, add))
    ):
        return tuple(replay(step, [parts[at] for parts in operands]) for at in (0, -1))
    return refuse("ONNX", f"{describe_step(step)} of complex numbers", step)


def split_complex(program: Program) -> Program:
    """Each complex input and output becomes two."""

    def run(inputs: list[Node]) -> list[Node]:
        outputs = program.interpret(_group(inputs, program.inputs), _split_step)
        return [x for parts in outputs for x in parts]

    return Program.build(_split_types(program.inputs), run)
