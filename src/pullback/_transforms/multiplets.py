"""Repeated singular values and eigenvalues: finding them, and checking that a loss ignores
which basis they were given. See docs/spectra.md.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from pullback._graph.dtypes import DType, float32, float64, real_of
from pullback._graph.node import Node, Tangents, constant
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    bitwise_invert,
    cast,
    conjugate,
    divide,
    equal,
    imag,
    is_complex,
    less_equal,
    maximum,
    multiply,
    scale,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import sin
from pullback._primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    columns,
    diagonal,
    hermitian_part,
    on_diagonal,
    per_matrix,
)
from pullback._primitives.reductions import max_, sum_
from pullback._primitives.views import broadcast, concat, iota, or_zeros, zeros
from pullback._transforms.watching import magnitude, watch


class Limits(NamedTuple):
    gap: float  # values this close, relative to the largest, are repeated
    zero: float  # `low_rank` discards values this small, relative to the largest
    negligible: float  # a dropped term this small, relative to the rest, does not warn


_LIMITS = {float64: Limits(1e-8, 1e-12, 1e-6), float32: Limits(1e-5, 1e-6, 3e-3)}

REPEATED = (
    "{}: the derivative may be wrong, because it depends on how repeated or vanishing values "
    "split; linalg.low_rank has a derivative that allows for that"
)
_ARBITRARY = (
    "{}: the derivative may be wrong, because the result depends on the phase of a complex vector "
    "or on the basis of a null space, which are arbitrary"
)


def limits(dtype: DType) -> Limits:
    return _LIMITS[real_of(dtype)]


def times(x: Node, factor: Node) -> Node:
    """`x`, which may be complex, times a factor that may be real."""
    return scale(x, cast(factor, x.dtype))


def reciprocal(x: Node, dropped: Node) -> Node:
    return where(dropped, 0, divide(1, where(dropped, 1, x)))


def largest(values: Node) -> Node:
    """The largest magnitude for each matrix, shaped to broadcast against it, as a constant."""
    sizes, last = abs_(stop_gradient(values)), values.ndim - 1
    if type(count := sizes.shape[-1]) is not int or count == 0:  # there may be none
        sizes = concat([sizes, zeros((*sizes.shape[:-1], 1), sizes.dtype)], last)
    return per_matrix(max_(sizes, [last]))


def total(x: Node) -> Node:
    return sum_(magnitude(x), [x.ndim - 2, x.ndim - 1], keepdims=True)


def by_column(x: Node) -> Node:
    return sum_(magnitude(x), [x.ndim - 2], keepdims=True)


def allowance(a: Node, *parts: Node) -> Node:
    """How much is negligible beside `parts`, which are tangents or cotangents for `a`."""
    size, rows = total(a), maximum(*(constant(n, float64) for n in a.shape[-2:]))
    share = cast(divide(limits(a.dtype).negligible, maximum(rows, 1)), size.dtype)
    # This is 1. Its tangent keeps the allowance above rounding error at the next order, even
    # where the tangents of `parts` vanish.
    one = where(equal(size, 0), 1, multiply(size, reciprocal(stop_gradient(size), equal(size, 0))))
    return multiply(multiply(reduce(add, map(total, parts)), share), one)


def differences(values: Node) -> Node:
    return subtract(as_row(values), as_column(values))


def vanishes(x: Node, values: Node) -> Node:
    return less_equal(abs_(x), multiply(largest(values), limits(x.dtype).gap))


def repeated(values: Node) -> Node:
    """Which pairs of different positions hold the same value."""
    apart = bitwise_invert(on_diagonal(values.shape[-1], values.shape[-1]))
    return bitwise_and(vanishes(differences(values), values), apart)


def skew(x: Node) -> Node:
    return subtract(x, adjoint(x))


def dots(x: Node, y: Node) -> Node:
    """The inner product of each pair of columns."""
    return sum_(scale(y, conjugate(x)), [x.ndim - 2])


def _checked(
    name: str,
    cotangents: Tangents,
    a: Node,
    values: tuple[Node, Node | None],
    turn: Node,
    stretch: Node | None = None,
    lost: Sequence[Node] = (),
    arbitrary: Sequence[Node] = (),
) -> Tangents:
    """`cotangents`, which warn unless the loss is blind to the basis of each multiplet.

    `values` are the values and their cotangent. `turn` is the slope of the loss as one vector
    turns towards another, and `stretch` as two lean towards each other. The gradient within a
    multiplet is a matrix of which only the diagonal, the cotangent of the values, is known. The
    rest is taken for 0, as it is if the matrix is a multiple of the identity.
    """
    (w, cw), pairs = values, repeated(values[0])
    slopes = times(or_zeros(cw, w), sum_(largest(w), [a.ndim - 1]))
    vectors = [c for c in cotangents if c and c.ndim == a.ndim]
    allowed, first = allowance(a, as_row(slopes), *vectors), vectors[0]
    lost = [*lost, where(pairs, turn, 0), where(pairs, differences(slopes), 0)]
    if cw and stretch:
        # Even slopes prove nothing in a basis that the loss sees only off the diagonal.
        blind = less_equal(by_column(where(pairs, differences(diagonal(stretch)), 0)), allowed)
        lost.append(where(bitwise_and(pairs, blind), stretch, 0))
    if is_complex(turn):
        arbitrary = [*arbitrary, as_row(imag(diagonal(turn)))]
    watched = first
    for parts, message in (lost, REPEATED), (arbitrary, _ARBITRARY):
        if parts:
            excess = subtract(reduce(add, map(total, parts)), allowed)
            watched = watch(watched, excess, message.format(name))
    at = cotangents.index(first)
    return [*cotangents[:at], watched, *cotangents[at + 1 :]]


def check_svd(cotangents: Tangents, operands: Sequence[Node]) -> Tangents:
    (cu, cs, cv), (a, u, s, v) = cotangents, operands
    if not (cu or cv):
        return cotangents
    k, null = s.shape[-1], vanishes(as_row(s), s)
    insides, lost, arbitrary = [], [], []
    for basis, c in (u, or_zeros(cu, u)), (v, or_zeros(cv, v)):
        (length, count), thin = basis.shape[-2:], columns(basis, 0, k)
        insides.append(matmul(adjoint(thin), columns(c, 0, k)))
        if length == k:
            continue
        leaving = subtract(columns(c, 0, k), matmul(thin, insides[-1]))
        if count != k:
            rest, theirs = columns(basis, k, count), columns(c, k, count)
            leaving = subtract(leaving, matmul(rest, matmul(adjoint(theirs), thin)))
            arbitrary.append(_probed_turn(rest, theirs))
        lost.append(where(null, leaving, 0))
    # Where values vanish, the two sides turn independently, so their slopes must vanish too.
    both = vanishes(add(as_row(s), as_column(s)), s)
    lost.append(where(both, skew(subtract(*insides)), 0))
    if cs:
        alone = a.shape[-2] == a.shape[-1] and not is_complex(a)  # one zero has only its sign
        loose = max_(bitwise_and(both, repeated(s)), [a.ndim - 2], True) if alone else null
        lost.append(where(loose, times(as_row(cs), largest(s)), 0))
    inside = add(*insides)
    turn, stretch = skew(inside), hermitian_part(inside)
    return _checked("svd", cotangents, a, (s, cs), turn, stretch, lost, arbitrary)


def _probed_turn(basis: Node, cotangent: Node) -> Node:
    """The slopes of turns within `basis`, applied to one vector, which costs far less than all."""
    count = basis.shape[-1]
    probe = cast(sin(cast(iota(count, 1), real_of(basis.dtype))), basis.dtype)
    probe = broadcast(as_column(probe), (*basis.shape[:-2], count, 1))
    return subtract(
        matmul(adjoint(basis), matmul(cotangent, probe)),
        matmul(adjoint(cotangent), matmul(basis, probe)),
    )


def check_eigh(cotangents: Tangents, operands: Sequence[Node]) -> Tangents:
    (cw, cv), (a, w, v) = cotangents, operands
    if cv is None:
        return cotangents
    inside = matmul(adjoint(v), cv)
    return _checked("eigh", cotangents, a, (w, cw), skew(inside), hermitian_part(inside))


def check_eig(cotangents: Tangents, operands: Sequence[Node]) -> Tangents:
    (cw, cv), (a, w, v) = cotangents, operands
    if cv is None:
        return cotangents
    along = cast(dots(v, cv), real_of(v.dtype))  # which keeping the length takes away
    turn = matmul(adjoint(v), subtract(cv, times(v, as_row(along))))
    return _checked("eig", cotangents, a, (w, cw), turn)
