"""The one cost model, for materialisation, fusion, scheduling and threads.

The unit is one instruction on one SIMD vector. The work of a nest counts that for each element.
"""

import math
from collections.abc import Collection, Iterable
from itertools import compress

from pullback._ir.loop_ops import (
    APPLY,
    ATTEND,
    CONST,
    EXTERN,
    INDEX,
    LOAD,
    LOOP,
    REDUCE,
    SORT,
    STORE,
    Op,
)
from pullback._ir.node import Params
from pullback._ir.sizes import Dim, size_hint
from pullback._loops import tuning
from pullback._loops.ir import Nest, OrderedNest, memoize
from pullback._loops.piecewise import DIVISIONS
from pullback._loops.schedule import LoopOrder
from pullback._support.dtypes import KIND, DType, part_count

_FUNCTIONS = {
    0: "real imag complex bitcast",
    2: "mul_no_nan chain maximum minimum sign",
    8: "divide sqrt",
    20: "exp exp2 expm1 log log1p log2 log10 logistic tanh exp_nonpositive sech_squared fixed_pow",
    40: "asin acos atan atan2 asinh acosh atanh erfinv",
    70: "pow floor_divide remainder threefry gammaln polygamma",
    60: "erfcx ndtr log_ndtr erfcinv",
    150: "gamma polygamma_gap bessel_i0 bessel_j0 scaled_bessel_i gamma_log_density",
    400: "betaln beta_log_density",
    1000: "gammainc betainc",
    5000: "gammainc_slope betainc_slope",
    1: """add subtract multiply multiply_add negative abs conj copysign floor ceil trunc round where
        equal not_equal less less_equal convert rarely nonpositive barrier check_index bitwise_and
        bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift""",
}
_COSTS = {name: cost for cost, names in _FUNCTIONS.items() for name in names.split()}
ELEMENTARY = 30  # any other function, such as `sin`
CALL = 256  # the work that a kernel's call takes, beside its own
SCALAR = 16  # how many times dearer an element is where it has an instruction to itself


def function_cost(name: str, dtype: DType, params: Params) -> int:
    name = "fixed_pow" if name == "pow" and params else name
    return _COSTS.get(name, ELEMENTARY) * (3 if KIND[dtype] == "c" else 1)


def op_cost(nest: Nest, op: Op) -> int:
    if op.opcode is not APPLY:
        return op.opcode is not CONST
    if all(nest.ops[arg].opcode is INDEX for arg in op.args):  # as a rule, it leaves the loop
        return 1
    return function_cost(op.attr.name, op.dtype, op.attr.params)


@memoize
def _list_costs(nest: Nest) -> list[int]:
    return [op_cost(nest, op) for op in nest.ops]


def body_cost(nest: Nest, numbers: Iterable[int] | None = None) -> int:
    costs = _list_costs(nest)
    return sum(costs if numbers is None else map(costs.__getitem__, numbers))


def _repeats(nest: Nest) -> list[int]:
    """How often each op runs at one point. A sequential loop's length is not known."""
    if not isinstance(nest, OrderedNest):
        return [1] * len(nest.ops)
    depths = (sum(nest.ops[head].opcode is LOOP for head in heads) for heads in nest.regions())
    return [64 ** min(depth, 2) for depth in depths]


@memoize
def work(nest: Nest) -> Dim:
    for op in nest.find(EXTERN):
        return 64 * sum(math.prod(shape) for shape, _ in op.attr.inputs) + tuning.BLOCK_WORK
    if nest.find(ATTEND):
        return math.prod(nest.extents[:-2]) * (sum(nest.extents[-2:]) + 32)
    if isinstance(nest, OrderedNest):
        each = sum(op_cost(nest, op) * n for op, n in zip(nest.ops, _repeats(nest), strict=True))
        read = sum(buffer.size for buffer in nest.reads) if nest.find(LOOP) else 0
        return 2 * nest.size * (each + 1) + SCALAR * read
    inner, outer = (body_cost(nest, phase) for phase in nest.phases())
    if nest.is_contraction:
        # The operands count where little is reused, as in a product with a vector.
        read = sum(math.prod(compress(nest.extents, x.strides)) for x in nest.accesses(LOAD))
        return nest.size + read + nest.parallel_size * 4 * outer
    if nest.guard():
        return nest.parallel_size * (body_cost(nest, nest.guard()) + outer)
    depth = sum(size_hint(op.attr.count).bit_length() * 8 for op in nest.find(SORT))
    return nest.size * (inner + 1 + depth) + nest.parallel_size * outer


def gemm_block_cost(depth: int, rows: int, columns: int, packs: bool, reads: int) -> float:
    """In multiplications, for a block that may pack B, and `reads` A so many times."""
    return depth * (rows * columns + 12 * columns * packs + 4 * rows * reads) + SCALAR * CALL


def _memory_cost(op: Op, lanes: int, step: int | None) -> float:
    """Of an access whose lanes lie `step` elements apart, or in no order."""
    parts, loads = part_count(op.dtype), op.opcode is LOAD
    if step is None or abs(step) > tuning.SHORT:
        return lanes * (1.5 if loads else 3) * parts
    return max(1, 2 * abs(step) * parts - 1) * (1 if loads else 1.5)


def _lane_step(nest: Nest, op: Op, loops: LoopOrder) -> int | None:
    if (vector := loops.vector) is None:
        return 0
    varies, step = nest.varies_along(), op.attr.strides[vector]
    for index, scale in zip(op.indices, op.attr.scales, strict=True):
        if (own := loops.steps.get(index)) is None and vector in varies[index]:
            return None
        step += (own or 0) * size_hint(scale)
    masked = op.attr.predicated and vector in varies[op.args[-1]] and op.args[-1] not in loops.steps
    return None if masked and step not in (0, 1) else int(step)


def _suits_scalars(nest: Nest, vector: int) -> bool:
    """An ordered nest does, and so does one whose lanes would be stored far apart."""
    strides = (abs(size_hint(store.strides[vector])) for store in nest.accesses(STORE))
    return isinstance(nest, OrderedNest) or max(strides, default=0) > tuning.SHORT


def schedule_cost(nest: Nest, loops: LoopOrder, fixed: Collection[int]) -> float:
    """Instructions in all, given that what does not change in a loop moves out of it.

    A loop that is `fixed` at one step is no loop.
    """
    vector, across = loops.vector, loops.vector is not None and nest.reduced[loops.vector]
    middle = (*loops.inner, vector) if across else (vector, *loops.rows, *loops.inner)
    order = [axis for axis in (*loops.outer, *middle, loops.tile) if axis is not None]
    segments = 2 * bool(loops.breaks)
    trips = [
        -(-nest.extents[a] // loops.lanes) + segments if a == vector else nest.extents[a]
        for a in order
    ]
    if nest.guard():
        pairs = zip(order, trips, strict=True)
        trips = [-(-n // tuning.RARITY) if nest.reduced[axis] else n for axis, n in pairs]
    varies, steps = nest.varies_along(), loops.steps
    # Where scalar code is a real rival, it does a few instructions in the time of a gather's lane.
    penalty = 4 if vector is not None and _suits_scalars(nest, vector) else 1
    moving = [(at, axis) for at, axis in enumerate(order) if trips[at] > 1 or axis not in fixed]

    def count(axes: Iterable[int]) -> int:
        depth = max((at + 1 for at, axis in moving if axis in axes), default=0)
        copies = (nest.extents[axis] for axis in loops.unrolled if axis in axes)
        return math.prod(trips[:depth]) * math.prod(copies)

    total: float = math.prod(trips) + 4 * math.prod(trips[:-1])  # loops cost something too
    for at, (op, repeats) in enumerate(zip(nest.ops, _repeats(nest), strict=True)):
        times = count(varies[at]) * repeats if repeats == 1 else math.prod(trips) * repeats
        if at in loops.transposed:
            waste = 1 if loops.tile is None else loops.lanes / nest.extents[loops.tile]
            total += times * (4 + math.log2(loops.lanes)) * max(1, waste)
        elif op.opcode in (LOAD, STORE):
            total += times * _memory_cost(op, loops.lanes * penalty, _lane_step(nest, op, loops))
        elif op.opcode is REDUCE:
            total += count(range(len(nest.extents))) + times * across * 3 * math.log2(loops.lanes)
        elif at in loops.breaks:  # once for each segment
            total += (
                count(varies[at] - {vector})
                * (1 + segments)
                * (20 if op.applies(*DIVISIONS) else 4)
            )
        elif at not in steps:  # else it is a scalar, for the first lane
            each = (
                function_cost(op.attr.name, op.dtype, op.attr.params)
                if op.opcode is APPLY
                else op_cost(nest, op)
            )
            is_index = op.opcode is INDEX or (op.args and nest.ops[op.args[-1]].opcode is INDEX)
            is_wide = is_index and vector in varies[at]  # a vector of int64, or a mask from one
            total += times * each * (3 if is_wide else 1)
    return total
