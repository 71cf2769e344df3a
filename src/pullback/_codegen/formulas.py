"""The native operations on sizes, in the kernel language."""

import operator

from pullback._codegen.language import Value, greater, lesser, select
from pullback._ir.local_sizes import ADD, DIVIDE, MAXIMUM, MINIMUM, MULTIPLY


def _floor_divide(top: Value, bottom: Value) -> Value:
    if bottom.known is not None and bottom.known.bit_count() == 1:
        return top >> int(bottom.known.bit_length() - 1)
    return select(top < 0, top - bottom + 1, top) // bottom


OPERATIONS = {
    ADD: operator.add,
    MULTIPLY: operator.mul,
    DIVIDE: _floor_divide,
    MINIMUM: lesser,
    MAXIMUM: greater,
}


def apply_operation(operation: int, left: Value, right: Value) -> Value:
    result: Value = OPERATIONS[operation](left, right)
    return result
