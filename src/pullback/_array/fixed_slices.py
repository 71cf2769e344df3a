"""Slices such as `x[i : i + 2]`, whose length is known unless they run off the end.

As a rule their size depends on data, as NumPy's does. If a loop cannot be traced that way, it is
traced again with their usual length, and then one that runs off the end raises.
"""

import threading
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from pullback._array.arguments import cast_index
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Dim
from pullback._primitives import arithmetic as ops
from pullback._primitives.indexing import Failure, check_index, size_in
from pullback._support.dtypes import KIND, int64
from pullback._tensor.data_sizes import number_node
from pullback._tensor.scope import tracing

T = TypeVar("T")
_CUT_SHORT = Failure(
    IndexError, "a slice runs off an axis of size {size}, but the loop needs its whole length"
)


class _Mode(threading.local):
    is_fixed = False
    met = 0  # the slices so far that could have been fixed


_mode = _Mode()


def retry_with_fixed_slices(trace: Callable[[], T]) -> T:
    before = _mode.met
    try:
        return trace()
    except (TypeError, ValueError) as error:
        if _mode.is_fixed or _mode.met == before:
            raise
        first = error
    try:
        _mode.is_fixed = True
        return trace()
    except (TypeError, ValueError):
        raise first from None
    finally:
        _mode.is_fixed = False


def _add_terms(x: Node, factor: int, terms: Counter[int | None]) -> None:
    """Integer arithmetic as a sum of multiples of other values. Under None is the constant."""
    known = [int(y.value) if y.value is not None and not y.shape else None for y in x.inputs]
    if KIND[x.dtype] in "iu" and x.value is not None:
        terms[None] += factor * int(x.value)
    elif (size := size_in(x)) is not None:
        terms[None] += factor * size
    elif x.op in (ops.add, ops.subtract, ops.convert) and KIND[x.inputs[0].dtype] == "i":
        for y, sign in zip(x.inputs, (1, -1 if x.op is ops.subtract else 1), strict=False):
            _add_terms(y, factor * sign, terms)
    elif x.op is ops.multiply and known.count(None) == 1:
        _add_terms(x.inputs[known.index(None)], factor * (known[0] or known[1] or 0), terms)
    elif tracing.scope:
        terms[number_node(x, tracing.scope)] += factor


def fix_slice(start: Node, stop: Node, size: Dim) -> tuple[Node, int] | None:
    """Its first position and its length, if it has a fixed length and that is wanted."""
    terms = Counter[int | None]()
    _add_terms(stop, 1, terms)
    _add_terms(start, -1, terms)
    if type(length := terms.pop(None, 0)) is not int or length <= 0 or any(terms.values()):
        return None
    _mode.met += 1
    if not _mode.is_fixed:
        return None
    start, end = cast_index(start), constant(size, int64)
    first = ops.where(back := ops.less(start, 0), ops.add(start, end), start)
    fits = ops.less_equal(ops.add(first, length), ops.subtract(end, ops.cast(back, int64)))
    return check_index.bind((ops.where(fits, first, -1),), (size, 0, _CUT_SHORT)), length
