"""The compiler's own arithmetic of sizes and indices, run on names, and what it returns proved
for all their values.

These are proofs about integers. An address is their sums and products modulo 2^64, and so is
exact whenever it lies within a buffer.
"""

import itertools
import math
import operator
import random

import pytest
import z3
from solver import APPLIED, EFFORT, RefutedError, floor_divided, integer, position, prove, within

from pullback._ir import sizes
from pullback._ir.loop_ops import LOAD, STORE, Access
from pullback._ir.shapes import row_major
from pullback._ir.sizes import Name, none_empty, surely_at_most
from pullback._loops import affine, coalesce
from pullback._loops.affine import (
    Form,
    SplitLoop,
    flatten,
    index_into_window,
    stays_below,
    unflatten,
)
from pullback._loops.ir import Buffer, Nest
from pullback._support.dtypes import float32

N, M, K = NAMES = [Name(text).size for text in "nmk"]
NATURAL = [integer(name) >= 0 for name in NAMES]
POSITIVE = [integer(name) >= 1 for name in NAMES]


def draws(count):
    return map(random.Random, range(count * EFFORT))


def expression(rng, depth):
    """A size, and the same arithmetic done by Z3."""
    if not depth:
        return (size := rng.choice([N, M, N, M, -3, -1, 0, 1, 2, 5])), integer(size)
    (a, x), (b, y) = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    match rng.choice("++--**//%<>"):
        case "/":
            return a // (d := rng.choice([-2, 1, 2, 3, 8, K + 1])), floor_divided(x, integer(d))
        case "%":
            d = rng.choice([-2, 2, 3])
            return a % d, x - floor_divided(x, d) * d
        case "<" if surely_at_most(0, a) and surely_at_most(0, b):
            return sizes.smaller(a, b), APPLIED[min](x, y)
        case ">" if surely_at_most(0, a) or surely_at_most(0, b):
            return sizes.larger(a, b), APPLIED[max](x, y)
        case sign:
            op = {"+": operator.add, "*": operator.mul}.get(sign, operator.sub)
            return op(a, b), op(x, y)


def test_sizes_simplify_to_what_they_stand_for():
    for rng in draws(120):
        size, meaning = expression(rng, 2)
        prove(integer(size) == meaning, NATURAL, f"{meaning} as {size}")


def proved_orders(at_most=surely_at_most):
    count = 0
    for rng in draws(300):
        (a, _), (b, _) = expression(rng, rng.randint(0, 2)), expression(rng, rng.randint(1, 2))
        filled = rng.sample([N, M - 2, 2 * N - 3, N * M, N * M - 3, N - M, N // 2, 4 - M], 2)
        with none_empty(filled):
            sure = type(b - a) is not int and at_most(a, b)
        if sure:
            given = [*NATURAL, *(integer(size) >= 1 for size in filled)]
            prove(integer(a) <= integer(b), given, f"{a} <= {b} if none of {filled} is 0")
            count += 1
    return count


def test_what_is_surely_so_is_so():
    assert proved_orders() > 30


def test_ratios_and_divisors_are_exact():
    for a, b in itertools.product([1, 4, 6, N, 2 * N, 4 * N + 2, N * M, 6 * N * (M + 1)], repeat=2):
        whole, rest = map(integer, sizes.divide_sizes(a, b))
        prove(integer(a) == whole * integer(b) + rest)
        for size in (a, b):
            divisor = sizes.common_divisor(a, b)
            prove(integer(size) == integer(sizes.exact_ratio(size, divisor)) * integer(divisor))


def counters(extents):
    return [z3.Int(f"i{loop}") for loop in range(len(extents))]


def value(form, at):
    return z3.Sum([integer(form.constant), *(integer(c) * at[loop] for loop, c in form.terms)])


def test_loops_that_stay_below_a_limit_do():
    count = 0
    for rng in draws(400):
        strides, extents = rng.choices([-N, -2, -1, 1, 2, N], k=2), rng.choices([1, 2, N, M], k=2)
        start, limit = rng.choice([0, 1, N - 1, N * M - 1]), rng.choice([N, 2 * N, N * M, N + M])
        with none_empty(NAMES):
            sure = stays_below(start, zip(strides, extents, strict=True), limit)
        if sure:
            place = value(Form(start, tuple(enumerate(strides))), at := counters(extents))
            prove(within([place], [limit]), [*POSITIVE, within(at, extents)])
            count += 1
    assert count > 20


def regrouping(rng, factors):
    """A shape with as many elements as the factors give."""
    shape = [1]
    for factor in factors:
        shape[-1:] = rng.choice([[shape[-1] * factor], [shape[-1], factor]])
    return tuple(shape)


def proved_reshapes():
    """Loops read a permuted slice of a reshape. Where do they read what was reshaped?"""
    count = 0
    for rng in draws(300):
        factors = rng.choices([2, 3, 4, N, M, K + 1], k=rng.randint(2, 3))
        new, old = regrouping(rng, factors), regrouping(rng, factors[:: rng.choice([1, 1, -1])])
        window = [
            rng.choice(
                [(0, 1, n), (0, 1, n), (n - 1, -1, n), (1, 1, n - 1), (0, 2, n // 2), (0, 1, 1)]
            )
            if n != 1
            else (0, 1, 1)
            for n in new
        ]
        extents = [extent for _, _, extent in window]
        loops = [Form(0, ((loop, 1),) * (n != 1)) for loop, n in enumerate(extents)]
        try:
            with none_empty(NAMES):
                found = unflatten(
                    flatten(index_into_window(loops, window), new), old, extents.__getitem__
                )
        except SplitLoop as split:
            loop, period = split.args
            prove(integer(extents[loop] // period) * integer(period) == integer(extents[loop]))
            continue
        if found is not None:
            at = counters(extents)
            read = [
                integer(start) + step * i for i, (start, step, _) in zip(at, window, strict=True)
            ]
            index = [value(form, at) for form in found]
            claim = z3.And(within(index, old), position(index, old) == position(read, new))
            prove(claim, [*POSITIVE, within(at, extents)], f"{window} of {old} as {new}")
            count += 1
    return count


def test_a_reshape_is_read_where_it_should_be():
    assert proved_reshapes() > 60


def strided_copy(rng):
    """A nest that reads through a permutation, with some axes reversed, skipped or broadcast."""
    extents = rng.choices([2, 3, N, M, K], k=rng.randint(2, 5))
    order = rng.choice([sorted, lambda axes: rng.sample(axes, len(axes))])(range(len(extents)))
    dense = dict(zip(order, row_major([extents[axis] for axis in order]), strict=True))
    strides = tuple(dense[a] * rng.choice([1, 1, 1, 1, -1, 2, 0]) for a in range(len(extents)))
    nest, size = Nest(extents, [False] * len(extents)), math.prod(extents)
    loaded = nest.add(LOAD, float32, (), Access(Buffer(size, float32), M, strides))
    nest.add(STORE, float32, [loaded], Access(Buffer(size, float32), 0, row_major(extents)))
    return nest


def prove_same_addresses(old, new, groups):
    """Each loop of `new` counts through a group of the loops of `old`."""
    at = counters(old.extents)
    merged = [position([at[a] for a in group], [old.extents[a] for a in group]) for group in groups]
    assert new.extents == tuple(math.prod(old.extents[a] for a in group) for group in groups)

    def looked_up(table):
        group = groups[table.strides.index(1)]
        strides, extents = zip(*table.buffer.tabulates, strict=True)
        assert list(extents) == [old.extents[a] for a in group]
        return value(Form(0, tuple(zip(group, strides, strict=True))), at)

    def addresses(nest, loops):
        for op in nest.ops:
            if not op.attr.buffer.tabulates:
                _, offset, strides, scales = op.attr[:4]
                tables = [looked_up(nest.table(arg)) for arg in op.args[: len(scales)]]
                yield value(Form(offset, tuple(enumerate(strides + scales))), loops + tables)

    pairs = zip(addresses(old, at), addresses(new, merged), strict=True)
    prove(z3.And([z3.simplify(a - b, som=True) == 0 for a, b in pairs]))


def test_merged_loops_keep_their_addresses():
    merges = 0
    for rng in draws(60):
        old = strided_copy(rng)
        axes = list(range(len(old.extents)))
        new, runs = old.coalesce(), [[]]
        for axis in axes:
            runs[-1].append(axis)
            if math.prod(old.extents[a] for a in runs[-1]) == new.extents[len(runs) - 1]:
                runs.append([])
        prove_same_addresses(old, new, runs[:-1])
        merges += new is not old
        axes, cut = rng.choice([axes, rng.sample(axes, len(axes))]), rng.randrange(1, len(axes))
        groups = [axes[:cut], axes[cut:]]
        prove_same_addresses(old, coalesce.tabulate(old, groups), groups)
    assert merges > 10


def test_wrong_arithmetic_is_refuted(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RefutedError):
        patch.setattr(affine, "stays_below", lambda *_: True)
        proved_reshapes()
    with pytest.raises(RefutedError):
        proved_orders(lambda a, b: surely_at_most(a, b + 1))
