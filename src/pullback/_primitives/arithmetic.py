"""Elementwise arithmetic, comparisons, bit operations and conversions."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from pullback._ir.node import CONSTANT, Node, Params, Primitive, Step, Tangents, Type, constant
from pullback._primitives.elementwise import Elementwise, Rule, same
from pullback._primitives.elementwise import add as add
from pullback._primitives.signs import is_positive
from pullback._primitives.views import broadcast
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType, complex_of, real_of

ANY, NUMBERS, REALS, FLOATING = "biufc", "iufc", "iuf", "fc"


class Factor(Enum):
    """What a `strict` product multiplies a tangent by."""

    POLE = auto()  # a slope that may be infinite, or may not exist
    # The same, but a NaN only comes from a NaN input, so zero times that is zero everywhere. This
    # covers what the mask cannot see, such as a discarded row behind a matmul.
    REAL_POLE = auto()
    TANGENT = auto()  # a derivative of a lower order
    FINITE_TANGENT = auto()  # the same, in a program with no pole, where any zero may absorb


def slope(derivative: Rule) -> Rule:
    """The tangent rule of a function whose derivative is `derivative(result, *inputs)`."""
    return lambda tangent, *nodes: chain(tangent, derivative(*nodes))


def singular(tangent: Node, factor: Node, pole: Node | None = None) -> Node:
    """A tangent times a slope that may be infinite, but only where `pole`, if given, is zero."""
    if pole is not None and is_positive(pole):
        return chain(tangent, factor)
    return strict(tangent, factor, Factor.POLE if is_complex(factor) else Factor.REAL_POLE)


def is_complex(x: Node) -> bool:
    return KIND[x.dtype] == "c"


def conjugate(x: Node) -> Node:
    return conj(x) if is_complex(x) else x


def isnan(x: Node) -> Node:
    return not_equal(x, x)


class Multiply(Elementwise):
    """Linear in either input, but not in both together.

    Derivatives use three more kinds, which differ in what they make of zero times infinity or NaN:

    | `mul_no_nan(t, m)` | by a constant or a mask          | 0 if either is 0                   |
    | `chain(t, d)`      | by a slope that is finite        | 0 if `t` is 0                      |
    | `strict(t, d)`     | by a slope that may be infinite  | 0 if either is *discarded*         |

    So a zero that was only computed never hides an infinity. See `_control/structural_zeros.py`.
    """

    def __init__(self, name: str, function: Callable[..., Any], kinds: str = ANY) -> None:
        super().__init__(name, function, kinds, [same, same], [same, same])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, y), (dx, dy) = node.inputs[-2:], tangents[-2:]
        if self is multiply:
            times = chain if dx and dy else mul_no_nan
            parts = [dx and times(dx, y), dy and times(dy, x)]
        elif self is mul_no_nan:
            parts = [
                dx and (strict if dy else mul_no_nan)(dx, y),
                dy and (strict if dx else mul_no_nan)(dy, x),
            ]
        else:
            parts = [dx and self(dx, y, *node.params), dy and strict(dy, x)]
        first, *rest = filter(None, parts)
        return broadcast(add(first, *rest) if rest else first, node.shape)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        (x, y), (in_x, in_y) = node.inputs[-2:], linear[-2:]
        if in_x == in_y:
            return Primitive.transpose(self, node, cotangent, linear)
        factor = conjugate(y if in_x else x)
        if self is multiply:  # in a user's rule, so nothing is known of the factor
            part = singular(cotangent, factor)
        else:
            part = (self if in_x or self is mul_no_nan else strict)(cotangent, factor, *node.params)
        return [*[None] * (len(node.inputs) - 2 + in_y), part]


class Strict(Multiply):
    """Its first input is a mask, false where a factor is discarded, which a later pass fills in."""

    def __call__(self, *operands: Any) -> Node:
        tangent, factor, kind, *_ = *operands, Factor.TANGENT
        return self.bind((constant(True, dtypes.bool_), tangent, factor), (kind,))

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        live, tangent, factor = inputs
        product = (mul_no_nan if params[0] is Factor.FINITE_TANGENT else multiply)(tangent, factor)
        if params[0] is Factor.REAL_POLE:
            product = where(bitwise_and(equal(tangent, 0), isnan(factor)), 0, product)
        return broadcast(where(live, product, 0), self.infer(tuple(inputs), params)[0])


def _has_nan(x: Any) -> bool:
    flat = x if x.ndim == 1 else x.ravel()
    return bool((norm := flat.dot(flat)) != norm)  # a dot product is the fastest test for NaN


def _mul_no_nan(x: Any, y: Any) -> Any:
    if not _has_nan(product := x * y):
        return product
    return np.where(np.isnan(product) & ((x == 0) | (y == 0)), 0, product)


def _chain(tangent: Any, factor: Any) -> Any:
    product = tangent * factor
    return (
        np.where(np.isnan(product) & (tangent == 0), 0, product) if _has_nan(product) else product
    )


def _strict(kind: Factor, live: Any, tangent: Any, factor: Any) -> Any:
    product = _mul_no_nan(tangent, factor) if kind is Factor.FINITE_TANGENT else tangent * factor
    if not _has_nan(product) and live.shape in ((), product.shape):
        return product
    absorbs = (kind is Factor.REAL_POLE) & (tangent == 0) & np.isnan(factor)
    return np.where(~live | absorbs, 0, product)


negative: Elementwise = Elementwise(
    "negative", np.negative, NUMBERS, [lambda t, *_: negative(t)], [lambda c, x: negative(c)]
)
subtract: Elementwise = Elementwise(
    "subtract",
    np.subtract,
    NUMBERS,
    [same, lambda t, *_: negative(t)],
    [same, lambda c, *_: negative(c)],
)
multiply: Elementwise = Multiply("multiply", np.multiply)
mul_no_nan: Elementwise = Multiply("mul_no_nan", _mul_no_nan)
chain: Elementwise = Multiply("chain", _chain, FLOATING)
strict: Elementwise = Strict("strict", _strict, FLOATING)


class Divide(Elementwise):
    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (top, bottom), y = tangents, node.inputs[1]
        if bottom is None:
            return broadcast(mul_no_nan(top, divide(1, y)), node.shape)
        if top is None and (x := node.inputs[0]).op is not CONSTANT:  # zeros in `x` act as a mask
            bottom = mul_no_nan(bottom, cast(not_equal(x, 0), x.dtype))
        term = chain(bottom, node)
        top = negative(term) if top is None else subtract(top, term)
        return broadcast(singular(top, divide(1, y), y), node.shape)


divide: Elementwise = Divide(
    "divide",
    np.divide,
    FLOATING,
    [same, same],
    [lambda c, x, y: singular(c, divide(1, conjugate(y)), y)],
)
floor_divide = Elementwise("floor_divide", np.floor_divide, REALS)
remainder = Elementwise(
    "remainder", np.remainder, REALS, [same, slope(lambda _, x, y: negative(floor_divide(x, y)))]
)


def _comparison(name: str, kinds: str) -> Elementwise:
    return Elementwise(name, getattr(np, name), kinds, result=lambda _: dtypes.bool_)


equal, not_equal = _comparison("equal", ANY), _comparison("not_equal", ANY)
less, less_equal = _comparison("less", "biuf"), _comparison("less_equal", "biuf")

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, "biu")
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, "biu")
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, "biu")
bitwise_invert = Elementwise("bitwise_invert", np.invert, "biu")
left_shift = Elementwise("bitwise_left_shift", np.left_shift, "iu")
right_shift = Elementwise("bitwise_right_shift", np.right_shift, "iu")


class Where(Elementwise):
    def __call__(self, *operands: Any) -> Node:
        condition, *choices = operands
        dtype = next(x.dtype for x in choices if isinstance(x, Node))
        return self.bind(
            (condition, *(x if isinstance(x, Node) else constant(x, dtype) for x in choices))
        )

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return broadcast(where(node.inputs[0], tangents[1] or 0, tangents[2] or 0), node.shape)


where: Elementwise = Where(
    "where",
    np.where,
    ANY,
    [None, same, same],
    [same, lambda c, p, x, y: where(p, c, 0), lambda c, p, x, y: where(p, 0, c)],
)


def _credit(tangent: Node, result: Node, mine: Node, other: Node) -> Node:
    """The jvp of a maximum or minimum: the winner's tangent, shared in a tie. A NaN wins."""
    wins = bitwise_or(equal(mine, result), isnan(mine))
    return where(wins, where(equal(mine, other), mul_no_nan(tangent, 0.5), tangent), 0)


_CREDITS: list[Rule] = [_credit, lambda t, z, x, y: _credit(t, z, y, x)]
maximum = Elementwise("maximum", np.maximum, "biuf", _CREDITS)
minimum = Elementwise("minimum", np.minimum, "biuf", _CREDITS)

floor = Elementwise("floor", np.floor, "f")
ceil = Elementwise("ceil", np.ceil, "f")
trunc = Elementwise("trunc", np.trunc, "f")
rint = Elementwise("round", np.rint, "f")


class _Nonzero(Elementwise):
    def expansion(self, inputs: list[Node], params: Params) -> Node:
        return cast(not_equal(inputs[0], 0), inputs[0].dtype)


# 1, or 0 at zero. Unlike a comparison it has no derivative there, and says so with a NaN.
nonzero: Elementwise = _Nonzero(
    "nonzero",
    lambda x: (x != 0).astype(x.dtype),
    "f",
    [lambda t, y, x: strict(t, where(equal(x, 0), constant(math.nan, x.dtype), 0), Factor.POLE)],
)


def _assemble(real: Any, imag: Any) -> Any:
    z = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, np.complex64))
    z.real, z.imag = real, imag
    return z


conj: Elementwise = Elementwise(
    "conj", np.conj, "c", [lambda t, *_: conj(t)], [lambda c, z: conj(c)]
)
real: Elementwise = Elementwise(
    "real", np.real, "c", [lambda t, *_: real(t)], [lambda c, z: complex_(c, 0)], real_of
)
imag: Elementwise = Elementwise(
    "imag", np.imag, "c", [lambda t, *_: imag(t)], [lambda c, z: complex_(0, c)], real_of
)
complex_: Elementwise = Elementwise(
    "complex",
    _assemble,
    "f",
    [lambda t, *_: complex_(t, 0), lambda t, *_: complex_(0, t)],
    [lambda c, *_: real(c), lambda c, *_: imag(c)],
    complex_of,
)


def _abs_jvp(tangent: Node, result: Node, x: Node) -> Node:
    along = mul_no_nan(tangent, conjugate(sign(x)))
    return real(along) if is_complex(x) else along


class Sign(Elementwise):
    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        if not is_complex(node):
            return None
        # Only the part of the tangent that turns z moves z / |z|.
        radius = abs_(node.inputs[0])
        turn = strict(imag(chain(tangents[0], conj(node))), divide(1, radius), Factor.POLE)
        return chain(complex_(0, turn), node)


abs_: Elementwise = Elementwise("abs", np.abs, NUMBERS, [_abs_jvp], result=real_of)
sign: Elementwise = Sign("sign", np.sign, NUMBERS, [same])
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, "f", [slope(lambda _, x, y: multiply(sign(x), copysign(1, y))), None]
)


class NextAfter(Elementwise):
    def numpy(self, step: Step) -> Callable[..., Any]:
        return self.function  # a half type steps by its own spacing, so it is not widened


nextafter = NextAfter("nextafter", np.nextafter, "f", [same, None])


def _convert(dtype: DType, x: Any) -> Any:
    if KIND[dtype] in "iu" and x.dtype in dtypes.INEXACT:
        # NumPy leaves this to the CPU. Here it saturates, and NaN gives 0.
        low, high = dtypes.extremes(dtype)
        x = x.astype(np.float64)
        inside = np.where((x > low) & (x < high), x, 0).astype(dtype)
        return np.where(x >= high, dtype.type(high), np.where(x <= low, dtype.type(low), inside))
    if dtype is dtypes.bfloat16 or x.dtype in dtypes.HALF:
        x = x.astype(np.float32)
    return x.astype(dtype)


class Retype(Elementwise):
    """An elementwise primitive whose parameter is the type of its result."""

    def __init__(self, *definition: Any, **options: Any) -> None:
        super().__init__(*definition, **options)
        self.may_shrink = True

    def __call__(self, *operands: Any) -> Node:
        x, dtype = operands
        return x if x.dtype is dtype else self.bind((x,), (dtype,))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return inputs[0].shape, params[0]

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda x: self.function(step.dtype, x)


convert: Elementwise = Retype(
    "convert", _convert, ANY, [lambda t, y, x: cast(t, y.dtype)], [lambda c, x: cast(c, x.dtype)]
)
# The same bits as another real type of the same width.
bitcast = Retype("bitcast", lambda dtype, x: x.view(dtype), REALS)


def cast(x: Node, dtype: DType) -> Node:
    """`x` as another type. A complex number gives its real part to a real type."""
    if x.dtype is dtype:
        return x
    if dtype is dtypes.bool_:
        return not_equal(x, 0)
    return convert(real(x) if is_complex(x) and KIND[dtype] != "c" else x, dtype)


class Identity(Elementwise):
    """Passes values through unchanged, and means something to a transformation."""

    view = True

    def __init__(self, name: str, smooth: bool = True) -> None:
        super().__init__(name, lambda x: x, ANY, [same] * smooth, [same])

    def numpy(self, step: Step) -> Callable[..., Any]:
        return self.function


stop_gradient = Identity("stop_gradient", smooth=False)
# An optimisation barrier, so that CSE does not merge the work that `checkpoint` repeats.
barrier = Identity("barrier")


class _Kink(Elementwise):
    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and mul_no_nan(tangents[0], nonzero(node.inputs[1]))

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        return inputs[0]


# A sum of squares, unchanged. Where the second input is zero, all the squares are, and so is the
# tangent: this marks that zero as discarded.
kink: Elementwise = _Kink("kink", lambda *xs: np.broadcast_arrays(*xs)[0], "f", [same, same])
