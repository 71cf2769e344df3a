"""Elementary and special functions, rounding, and the parts and classes of numbers."""

import math
from typing import Any

from pullback._array.arguments import check_kind, size_of, widen_for_formula
from pullback._array.arithmetic import Unary, binary, publish
from pullback._array.indexing import to_store
from pullback._array.inspection import finfo
from pullback._array.lenses import COMPONENT, gives_part
from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives import arithmetic as ops
from pullback._primitives import elementary
from pullback._primitives.arithmetic import cast, is_complex, where
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.views import full, zeros
from pullback._support import dtypes
from pullback._support.dtypes import INEXACT, KIND
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.patterned import Patterned
from pullback._tensor.placement import beside
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap

__all__ = [
    "acos",
    "acosh",
    "angle",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "deg2rad",
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "gammaln",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "nan_to_num",
    "nextafter",
    "rad2deg",
    "real",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]  # fmt: skip


def _unary(op: Elementwise, doc: str) -> Unary:
    floats = {dtype for dtype in INEXACT if KIND[dtype] in op.kinds}

    def function(x: Any, /) -> Tensor:
        if isinstance(x, Tensor) and (node := read(x)).dtype in floats:
            return wrap(op.on_floats(node))
        return wrap(op.bind(tuple(promote_operands(x, inexact=True))))

    publish(function, op.name, doc)
    return function


sqrt = _unary(elementary.sqrt, "The square root.")
exp = _unary(elementary.exp, "e to the power of `x`.")
log = _unary(elementary.log, "The natural logarithm.")
log1p = _unary(elementary.log1p, "`log(1 + x)`, accurate near 0.")
log2 = _unary(elementary.log2, "The logarithm to base 2.")
log10 = _unary(elementary.log10, "The logarithm to base 10.")
sin = _unary(elementary.sin, "The sine of an angle in radians.")
cos = _unary(elementary.cos, "The cosine of an angle in radians.")
tan = _unary(elementary.tan, "The tangent of an angle in radians.")
sinh = _unary(elementary.sinh, "The hyperbolic sine.")
cosh = _unary(elementary.cosh, "The hyperbolic cosine.")
asin = _unary(elementary.asin, "The inverse of `sin`.")
acos = _unary(elementary.acos, "The inverse of `cos`.")
atan = _unary(elementary.atan, "The inverse of `tan`.")
asinh = _unary(elementary.asinh, "The inverse of `sinh`.")
acosh = _unary(elementary.acosh, "The inverse of `cosh`.")
atanh = _unary(elementary.atanh, "The inverse of `tanh`.")
erf = _unary(elementary.erf, "The error function.")
erfc = _unary(elementary.erfc, "`1 - erf(x)`, accurate for large `x`.")
erfinv = _unary(elementary.erfinv, "The inverse of `erf`.")
gammaln = _unary(elementary.gammaln, "The logarithm of the magnitude of the gamma function.")
atan2 = binary(elementary.atan2, "The angle of the point with y `x1` and x `x2`.", inexact=True)
hypot = binary(elementary.hypot, "`sqrt(x1**2 + x2**2)`, without overflow.", inexact=True)
copysign = binary(ops.copysign, "The magnitude of `x1` with the sign of `x2`.", inexact=True)
nextafter = binary(ops.nextafter, "The next float after `x1` towards `x2`.", inexact=True)


def expm1(x: Any, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    (node,) = promote_operands(x, inexact=True)
    if not is_complex(node):
        return wrap(elementary.expm1(node))
    # Only `exp` has the special cases of complex zeros and infinities that the standard lists.
    ordinary = ops.bitwise_and(finite(node), ops.not_equal(node, 0))
    near = ops.bitwise_and(ops.less(ops.abs_(ops.real(node)), 1), ordinary)
    careful = elementary.expm1(where(near, node, 0))
    return wrap(where(near, careful, ops.subtract(elementary.exp(node), 1)))


def tanh(x: Any, /) -> Tensor:
    """The hyperbolic tangent."""
    if (node := node_of(x)).dtype not in INEXACT:
        (node,) = promote_operands(node, inexact=True)
    result = elementary.tanh.bind((node,))
    if not is_complex(node):
        return wrap(result)
    # At infinity, C's imaginary zero takes the sign of sin(2 * imag), and the standard's of imag.
    limit = ops.complex_(ops.real(result), ops.copysign(0, ops.imag(node)))
    return wrap(where(infinite(ops.real(node)), limit, result))


def digamma(x: Any, /) -> Tensor:
    """The derivative of `gammaln`."""
    (node,) = promote_operands(x, inexact=True)
    return wrap(elementary.polygamma(0, check_kind("digamma", node, "f")))


def exp2(x: Any, /) -> Tensor:
    """2 to the power of `x`."""
    (node,) = promote_operands(x, inexact=True)
    return wrap(elementary.power(2, node) if ops.is_complex(node) else elementary.exp2(node))


def deg2rad(x: Any, /) -> Tensor:
    """Degrees as radians."""
    return wrap(ops.multiply(*promote_operands(x, math.pi / 180)))


def rad2deg(x: Any, /) -> Tensor:
    """Radians as degrees."""
    return wrap(ops.multiply(*promote_operands(x, 180 / math.pi)))


def logaddexp(x1: Any, x2: Any, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    first, second = promote_operands(x1, x2, inexact=True)
    broadcast_shapes("logaddexp", check_kind("logaddexp", first, "f").shape, second.shape)
    (a, dtype), (b, _) = widen_for_formula(first), widen_for_formula(second)
    # Either order is the same smooth function, so every derivative is right at a tie.
    swap = ops.less(a, b)
    high, low = where(swap, b, a), where(swap, a, b)
    gap = ops.subtract(low, where(infinite(low), 0, high))
    return wrap(cast(ops.add(high, elementary.log1p(elementary.exp(gap))), dtype))


def _define_rounding(op: Elementwise, doc: str) -> Unary:
    def function(x: Any, /) -> Tensor:
        node = node_of(x)
        return wrap(op(node) if node.dtype in INEXACT else node)

    publish(function, op.name, doc)
    return function


floor = _define_rounding(ops.floor, "The nearest whole number that is not above `x`.")
ceil = _define_rounding(ops.ceil, "The nearest whole number that is not below `x`.")
trunc = _define_rounding(ops.trunc, "The nearest whole number that is no further from 0 than `x`.")


def round(x: Any, /, decimals: int = 0) -> Tensor:
    """`x` to the nearest multiple of `10**-decimals`. A tie goes to the even one.

    >>> pb.round(pb.asarray([0.5, 1.5, 2.6])).tolist()
    [0.0, 2.0, 3.0]
    """
    return wrap(_round_to_decimals(node_of(x), size_of("round", decimals, "decimals")))


def _round_to_decimals(x: Node, decimals: int) -> Node:
    if is_complex(x):
        return ops.complex_(
            _round_to_decimals(ops.real(x), decimals), _round_to_decimals(ops.imag(x), decimals)
        )
    if x.dtype not in INEXACT and decimals >= 0:
        return x
    if decimals == 0:
        return ops.rint(x)
    wide, unit = cast(x, dtypes.float64), 10.0 ** min(abs(decimals), 308)
    if decimals < 0:
        return cast(ops.multiply(ops.rint(ops.divide(wide, unit)), unit), x.dtype)
    scaled = ops.multiply(wide, unit)
    kept = ops.stop_gradient(wide)  # too large to have that many decimals
    return cast(where(infinite(scaled), kept, ops.divide(ops.rint(scaled), unit)), x.dtype)


def sign(x: Any, /) -> Tensor:
    """-1, 0 or 1; for a complex number, `x / abs(x)`."""
    return wrap(ops.sign(node_of(x)))


def signbit(x: Any, /) -> Tensor:
    """Where the sign bit is set, as it is for -0.0."""
    node = check_kind("signbit", node_of(x), "biuf")
    if node.dtype in INEXACT:
        node = ops.bitcast(node, dtypes.signed_of(node.dtype))
    return wrap(ops.less(node, 0))


@gives_part(COMPONENT)
def real(x: Any, /) -> Tensor:
    """The real part."""
    if isinstance(x, Patterned):
        return x._map_payload(real)
    node = node_of(x)
    return wrap(ops.real(node) if is_complex(node) else node)


@gives_part(COMPONENT)
def imag(x: Any, /) -> Tensor:
    """The imaginary part."""
    if isinstance(x, Patterned):
        return x._map_payload(imag)
    node = node_of(x)
    return wrap(ops.imag(node) if is_complex(node) else beside(zeros(*node.type), node))


def conj(x: Any, /) -> Tensor:
    """The complex conjugate."""
    if isinstance(x, Patterned):
        return x._map_payload(conj)
    return wrap(ops.conjugate(node_of(x)))


def angle(z: Any, /) -> Tensor:
    """The argument of a complex number, from -pi to pi."""
    return atan2(imag(z), real(z))


def infinite(x: Node) -> Node:
    if is_complex(x):
        return ops.bitwise_or(infinite(ops.real(x)), infinite(ops.imag(x)))
    return ops.equal(ops.abs_(x), math.inf) if x.dtype in INEXACT else zeros(x.shape, dtypes.bool_)


def finite(x: Node) -> Node:
    if is_complex(x):
        return ops.bitwise_and(finite(ops.real(x)), finite(ops.imag(x)))
    return ops.less(ops.abs_(x), math.inf) if x.dtype in INEXACT else full(x.shape, 1, dtypes.bool_)


def isnan(x: Any, /) -> Tensor:
    """Where `x` is NaN."""
    return wrap(ops.isnan(node_of(x)))


def isinf(x: Any, /) -> Tensor:
    """Where `x` is infinite."""
    return wrap(beside(infinite(node := node_of(x)), node))


def isfinite(x: Any, /) -> Tensor:
    """Where `x` is neither infinite nor NaN."""
    return wrap(beside(finite(node := node_of(x)), node))


def nan_to_num(x: Any, /, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """`x` with NaN and the infinities replaced: by default, with 0 and the largest floats."""
    node = node_of(x)
    if KIND[node.dtype] not in "fc":
        return wrap(node)
    largest = finfo(node.dtype).max

    def replace(part: Node) -> Node:
        result = where(ops.isnan(part), to_store("nan_to_num", nan, part, True), part)
        for sign, given in ((1, posinf), (-1, neginf)):
            new = to_store("nan_to_num", sign * largest if given is None else given, part, True)
            result = where(ops.equal(part, sign * math.inf), new, result)
        return result

    if is_complex(node):
        return wrap(ops.complex_(replace(ops.real(node)), replace(ops.imag(node))))
    return wrap(replace(node))
