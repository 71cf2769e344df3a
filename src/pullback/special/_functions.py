"""The special functions of real arguments."""

import math
from typing import Any

import numpy as np

from pullback._array.arguments import check_kind, require, whole_number
from pullback._array.mathematics import exp, floor, gammaln, logaddexp, sqrt
from pullback._array.searching import where
from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives import elementary
from pullback._primitives.arithmetic import cast
from pullback._primitives.elementwise import Elementwise
from pullback._support.dtypes import DType, float64
from pullback._tensor.conversion import promote_operands
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.special import _primitives as ops


def real_operands(name: str, *operands: Any) -> list[Node]:
    nodes = [check_kind(name, x, "f") for x in promote_operands(*operands, inexact=True)]
    shape = nodes[0].shape
    for x in nodes[1:]:
        shape = broadcast_shapes(name, shape, x.shape)
    return nodes


def widen(name: str, *operands: Any) -> tuple[list[Tensor], DType]:
    """The operands in float64, and the type of the result."""
    nodes = real_operands(name, *operands)
    return [wrap(cast(x, float64)) for x in nodes], nodes[0].dtype


def _narrow(x: Tensor, dtype: DType) -> Tensor:
    return wrap(cast(read(x), dtype))


def _in_float64(name: str, op: Elementwise, *operands: Any, params: tuple[Any, ...] = ()) -> Tensor:
    nodes = real_operands(name, *operands)
    return wrap(cast(op.bind(tuple(cast(x, float64) for x in nodes), params), nodes[0].dtype))


def ndtr(x: Any, /) -> Tensor:
    """The probability that a standard normal variable is below `x`.

    >>> round(pb.special.ndtr(1.96).item(), 3)
    0.975
    """
    return _in_float64("ndtr", ops.NDTR, x)


def log_ndtr(x: Any, /) -> Tensor:
    """`log(ndtr(x))`, accurate in both tails.

    >>> round(pb.special.log_ndtr(-40.0).item(), 1)
    -804.6
    """
    return _in_float64("log_ndtr", ops.LOG_NDTR, x)


def ndtri(p: Any, /) -> Tensor:
    """The inverse of `ndtr`. It is NaN unless `p` is from 0 to 1.

    >>> round(pb.special.ndtri(0.975).item(), 2)
    1.96
    """
    (wide,), dtype = widen("ndtri", p)
    return _narrow(0.0 - math.sqrt(2) * erfcinv(2 * wide), dtype)


def erfcx(x: Any, /) -> Tensor:
    """`exp(x**2) * erfc(x)`, which does not underflow for large `x`.

    >>> round(pb.special.erfcx(100.0).item(), 5)
    0.00564
    """
    return _in_float64("erfcx", ops.ERFCX, x, params=(0,))


def erfcinv(y: Any, /) -> Tensor:
    """The inverse of `erfc`. It is NaN unless `y` is from 0 to 2.

    >>> round(pb.special.erfcinv(1e-30).item(), 3)
    8.149
    """
    return _in_float64("erfcinv", ops.ERFCINV, y)


def expit(x: Any, /) -> Tensor:
    """The logistic function, `1 / (1 + exp(-x))`.

    >>> pb.special.expit(0.0).item()
    0.5
    """
    return wrap(elementary.logistic(*real_operands("expit", x)))


def log_expit(x: Any, /) -> Tensor:
    """`log(expit(x))`, accurate in both tails.

    >>> pb.special.log_expit(-200.0).item()
    -200.0
    """
    return -logaddexp(0, -wrap(real_operands("log_expit", x)[0]))


def logit(p: Any, /) -> Tensor:
    """`log(p / (1 - p))`, the inverse of `expit`. It is NaN unless `p` is from 0 to 1.

    >>> pb.special.logit(0.5).item()
    0.0
    """
    return wrap(ops.LOGIT(*real_operands("logit", p)))


def xlogy(x: Any, y: Any, /) -> Tensor:
    """`x * log(y)`, but 0 where `x` is 0 and `y` is not NaN.

    >>> pb.special.xlogy(0.0, 0.0).item()
    0.0
    """
    return wrap(ops.XLOGY(*real_operands("xlogy", x, y)))


def xlog1py(x: Any, y: Any, /) -> Tensor:
    """`x * log1p(y)`, but 0 where `x` is 0 and `y` is not NaN.

    >>> pb.special.xlog1py(0.0, -1.0).item()
    0.0
    """
    return wrap(ops.XLOG1PY(*real_operands("xlog1py", x, y)))


def entr(x: Any, /) -> Tensor:
    """`-x * log(x)`, a term of an entropy. It is 0 at 0, and `-inf` below.

    >>> round(pb.special.entr(0.5).item(), 4)
    0.3466
    """
    (node,) = real_operands("entr", x)
    return where((p := wrap(node)) < 0, -math.inf, xlogy(-p, p))


def rel_entr(x: Any, y: Any, /) -> Tensor:
    """`x * log(x / y)`, a term of a KL divergence. It is 0 where `x` is, and `inf` for negatives.

    >>> round(pb.special.rel_entr(0.5, 0.25).item(), 4)
    0.3466
    """
    return wrap(ops.REL_ENTR(*real_operands("rel_entr", x, y)))


def gamma(x: Any, /) -> Tensor:
    """The gamma function. It is infinite at 0, and NaN at the negative integers.

    >>> pb.special.gamma(5.0).item()
    24.0
    """
    return _in_float64("gamma", ops.GAMMA, x)


def polygamma(n: Any, x: Any, /) -> Tensor:
    """The derivative of order `n` of `digamma`.

    `n` is an integer, or a list or NumPy array of them. A negative one raises `ValueError`.

    >>> round(pb.special.polygamma(1, 1.0).item(), 4)
    1.6449
    """
    (node,), orders = real_operands("polygamma", x), np.asarray(n)
    distinct = [whole_number("polygamma", "n", k, 0) for k in np.unique(orders).tolist()]
    first, *rest = distinct or [0]
    result = wrap(elementary.polygamma(first, node))
    for order in rest or [first] * bool(orders.ndim):
        result = where(orders == order, wrap(elementary.polygamma(order, node)), result)
    return result


def multigammaln(a: Any, d: int, /) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `d`.

    It raises `ValueError` where `a` is not above `(d - 1) / 2`.

    >>> round(pb.special.multigammaln(3.0, 2).item(), 4)
    1.5502
    """
    d = whole_number("multigammaln", "d", d, 1)
    (wide,), dtype = widen("multigammaln", a)
    wide = require(~(wide <= (d - 1) / 2), wide, "multigammaln: a must be above (d - 1) / 2")
    terms = gammaln(wide[..., None] - np.arange(d) / 2)
    return _narrow(terms.sum(-1) + d * (d - 1) / 4 * math.log(math.pi), dtype)


def betaln(a: Any, b: Any, /) -> Tensor:
    """`log(abs(beta(a, b)))`, accurate also where one argument is far larger than the other.

    >>> round(pb.special.betaln(1e20, 1.0).item(), 3)
    -46.052
    """
    return _in_float64("betaln", ops.BETALN, a, b)


def _is_odd(x: Tensor) -> Tensor:
    return floor(x / 2) < floor(x) / 2


def beta(a: Any, b: Any, /) -> Tensor:
    """The beta function, `gamma(a) * gamma(b) / gamma(a + b)`.

    >>> round(pb.special.beta(2.0, 3.0).item(), 4)
    0.0833
    """
    (a, b), dtype = widen("beta", a, b)
    size, total, whole = exp(betaln(a, b)), a + b, floor(a + b)
    # At a pole of gamma(a + b), the logarithm would give a slope of 0. This root makes it infinite.
    size = size + where((total <= 0) & (total == whole) & (size == 0), sqrt(total - whole), 0)
    first, second, third = ((x < 0) & _is_odd(x) for x in (a, b, total))  # where gamma is negative
    is_negative = first ^ second ^ third
    return _narrow(where(is_negative, -size, size), dtype)


def gammainc(a: Any, x: Any, /) -> Tensor:
    """The regularised lower incomplete gamma function: the CDF of a gamma variable of shape `a`.

    It is NaN where an argument is negative, and has derivatives in both.

    >>> round(pb.special.gammainc(1.0, 2.0).item(), 4)
    0.8647
    """
    return _in_float64("gammainc", ops.GAMMAINC, a, x, params=(0,))


def gammaincc(a: Any, x: Any, /) -> Tensor:
    """`1 - gammainc(a, x)`, accurate where that is small.

    >>> round(pb.special.gammaincc(1.0, 2.0).item(), 4)
    0.1353
    """
    return _in_float64("gammaincc", ops.GAMMAINC, a, x, params=(1,))


def betainc(a: Any, b: Any, x: Any, /) -> Tensor:
    """The regularised incomplete beta function: the CDF of a beta variable.

    It is NaN where a parameter is negative or `x` is not from 0 to 1, and has derivatives in all
    three arguments.

    >>> round(pb.special.betainc(2.0, 3.0, 0.5).item(), 4)
    0.6875
    """
    return _in_float64("betainc", ops.BETAINC, a, b, x)


def i0(x: Any, /) -> Tensor:
    """The modified Bessel function of the first kind, of order 0.

    >>> round(pb.special.i0(1.0).item(), 4)
    1.2661
    """
    return _in_float64("i0", ops.BESSEL_I0, x, params=(0,))


def i1(x: Any, /) -> Tensor:
    """The modified Bessel function of the first kind, of order 1.

    >>> round(pb.special.i1(1.0).item(), 4)
    0.5652
    """
    return _in_float64("i1", ops.BESSEL_I0, x, params=(1,))


def i0e(x: Any, /) -> Tensor:
    """`exp(-abs(x)) * i0(x)`, which does not overflow.

    >>> round(pb.special.i0e(1000.0).item(), 4)
    0.0126
    """
    return _in_float64("i0e", ops.SCALED_BESSEL_I, x, params=(0, 0))


def i1e(x: Any, /) -> Tensor:
    """`exp(-abs(x)) * i1(x)`, which does not overflow.

    >>> round(pb.special.i1e(1.0).item(), 4)
    0.2079
    """
    return _in_float64("i1e", ops.SCALED_BESSEL_I, x, params=(1, 0))


def j0(x: Any, /) -> Tensor:
    """The Bessel function of the first kind, of order 0.

    >>> round(pb.special.j0(1.0).item(), 4)
    0.7652
    """
    return _in_float64("j0", ops.BESSEL_J0, x, params=(0,))


def j1(x: Any, /) -> Tensor:
    """The Bessel function of the first kind, of order 1.

    >>> round(pb.special.j1(1.0).item(), 4)
    0.4401
    """
    return -_in_float64("j1", ops.BESSEL_J0, x, params=(1,))
