"""What becomes of a matrix that fails: an error, or with `check=False` NaN for it alone.

The derivative of such a NaN is NaN too, unless it is multiplied by zero, as it is where the result
is discarded. For that to hold, a function puts each operand of a failed matrix through a `where`,
which keeps whatever its rules compute from reaching the operand's gradient.
"""

import math
from collections.abc import Callable

from numpy.linalg import LinAlgError

from pullback._ir.node import Node, Tangents
from pullback._primitives.arithmetic import add, cast, chain, is_complex, where
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.linalg.matrices import all_finite, on_diagonal, per_matrix
from pullback._primitives.reductions import sum_
from pullback._primitives.ruled import attach_jvp
from pullback._primitives.views import broadcast, full, iota
from pullback._support.dtypes import INEXACT, real_of


def require(holds: Node, x: Node, message: str) -> Node:
    """`x`, which raises LinAlgError unless `holds`, one flag for each matrix, is all true."""
    return ensure(per_matrix(holds, x.ndim - holds.ndim), x, Failure(LinAlgError, message))


def nan_unless(holds: Node, x: Node, a: Node, b: Node | None = None) -> Node:
    """`x` where `holds`, whose axes are its first ones. Elsewhere it is NaN, or -1 for a count.

    `x` comes from the matrices `a`, and each of its columns from that of `b`.
    """
    holds = per_matrix(holds, x.ndim - holds.ndim)
    if x.dtype not in INEXACT:
        return where(holds, x, -1)
    real = real_of(x.dtype)
    source = sum_(cast(_nan_of(a), real), [a.ndim - 2, a.ndim - 1])
    if b:
        source = add(per_matrix(source), sum_(cast(_nan_of(b), real), [b.ndim - 2], True))
    source = per_matrix(cast(source, x.dtype), x.ndim - source.ndim)
    return where(holds, x, _nan_of(broadcast(source, x.shape)))


def _nan_of(x: Node) -> Node:
    """NaN as a function of `x`, with NaN for every slope. Only a derivative reads `x`."""
    nan = full(x.shape, complex(math.nan, math.nan) if is_complex(x) else math.nan, x.dtype)
    return attach_jvp(_nan_rule, [nan], [x])[0]


def _nan_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    return [tangents[1] and chain(tangents[1], results[0])]


def screen(a: Node, check: bool) -> tuple[Node, Callable[[Node], Node]]:
    """The matrices to decompose, and what to put each result through.

    Without `check`, one that is not finite gives way to one whose values are well apart, so that no
    derivative takes a limit on its account.
    """
    if check:
        return a, lambda x: x
    finite, (m, n) = all_finite(a), a.shape[-2:]
    substitute = where(on_diagonal(m, n), cast(iota(n, 1), a.dtype), 0)
    return where(per_matrix(finite), a, substitute), lambda x: nan_unless(finite, x, a)
