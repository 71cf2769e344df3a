"""What the form of a graph shows about the signs of its values."""

from pullback._ir.node import CONSTANT, Node
from pullback._support.dtypes import KIND

MAX_DEPTH = 10  # the usual proofs, as for `sqrt(mean(x * x) + eps)`, are shorter
POSITIVE, NONNEGATIVE, UNKNOWN = 2, 1, 0

# By name, since the modules that define these primitives use this one.
_KEEP_SIGN = frozenset(["reshape", "permute", "broadcast", "slice", "gather", "sum", "sqrt", "max"])
_ALWAYS = {"exp": POSITIVE, "cosh": POSITIVE, "logistic": POSITIVE, "abs": NONNEGATIVE}


def is_positive(x: Node) -> bool:
    """Whether it is surely above zero, but for underflow."""
    return find_sign(x) == POSITIVE


def find_sign(x: Node, depth: int = MAX_DEPTH) -> int:
    if x.dtype is None or KIND[x.dtype] == "c" or not depth:
        return UNKNOWN
    if x.op is CONSTANT:
        least = 0 if x.value is None else x.value.min(initial=1)  # a size has no value yet
        return POSITIVE if least > 0 else NONNEGATIVE if least == 0 else UNKNOWN
    if KIND[x.dtype] in "bu":
        return NONNEGATIVE
    if (name := x.op.name) in _ALWAYS:
        return _ALWAYS[name]
    if name in _KEEP_SIGN or name == "convert":
        return find_sign(x.inputs[0], depth - 1)
    if name == "multiply" and x.inputs[0] is x.inputs[1]:
        return max(NONNEGATIVE, find_sign(x.inputs[0], depth - 1))
    if name not in ("add", "multiply", "divide", "maximum"):
        return UNKNOWN
    least, most = sorted(find_sign(operand, depth - 1) for operand in x.inputs)
    return most if name == "maximum" or (name == "add" and least) else least
