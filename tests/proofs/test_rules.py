"""Every rule of the compiler's tables: proved on integers, and tried on special floats."""

import itertools
import random
from functools import cache

import numpy as np
import pytest
import z3
from graphs import Elements
from integers import INTEGERS, literal
from solver import EFFORT, RefutedError, integer, prove, within
from subjects import NAMES, Draw, UnfitError, all_rules, primitives, rewrites, specials

from pullback._ir import interpreter
from pullback._ir.node import INPUT, Primitive, walk
from pullback._ir.program import Program
from pullback._ir.rewrite import Rule
from pullback._ir.sizes import substitute
from pullback._loops import rules
from pullback._primitives import arithmetic as ops
from pullback._primitives import reductions, views
from pullback._support.dtypes import INEXACT, KIND, complex64, float32, int8, int64, real_of, uint64

FLOATS = [dtype for dtype in KIND if dtype in INEXACT]
NATURAL = [integer(name) >= 0 for name in NAMES]
COUNT = 4 * EFFORT


def program_of(*nodes):
    return Program.of([x for x in walk(nodes) if x.op is INPUT], nodes)


def report(rule, old, new):
    return f"{rule.name!r}, from one result to the other, in {program_of(old, new)}"


def proved(rule, dtypes, count=COUNT):
    """For each graph drawn, at every index, for all sizes and all data. It gives their number."""
    pairs = list(rewrites(rule, dtypes, count))
    for old, new in pairs:
        about = report(rule, old, new)
        assert new.type == old.type, about
        if rule.replace is rules._fold:  # it has no variables, and `pow` has no meaning in Z3
            assert_same(*outcomes(old, new, random.Random(0)), about)
            continue
        elements, index = Elements(), [z3.Int(f"i{axis}") for axis in range(old.ndim)]
        claim = elements.at(old, index) == elements.at(new, index)
        prove(claim, [*NATURAL, within(index, old.shape), *elements.facts], about)
    return len(pairs)


def outcomes(old, new, rng, values=specials):
    """The results of both on the NumPy tier, with special values in every input."""
    sizes = {name.atom: rng.choice([1, 4, 5, 6]) for name in NAMES}
    both = program_of(old, new)
    draws = np.random.default_rng(rng.randrange(2**32))
    inputs = [
        np.asarray(draws.choice(np.array([0, -1] if t is int64 else values(t), t), shape))
        for shape, t in substitute(both.inputs, sizes)
    ]
    for at in range(2):
        alone = Program.build(both.inputs, lambda xs, at=at: both.apply(*xs)[at : at + 1])
        try:
            yield interpreter.run(alone.with_sizes(sizes), [x.copy() for x in inputs])[0]
        except IndexError:  # an empty result need not raise
            shape, dtype = substitute(old.type, sizes)
            yield np.empty(shape, dtype) if 0 in shape else np.array("IndexError")


def assert_same(wanted, found, about, tolerance=0, signs=True):
    assert (wanted.dtype, wanted.shape) == (found.dtype, found.shape), about
    if wanted.dtype not in INEXACT:
        return np.testing.assert_array_equal(found, wanted, about)
    a, b = (np.ravel(x).view(real_of(x.dtype)).astype(float) for x in (found, wanted))
    np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=about)
    signed = (a == b) & signs
    np.testing.assert_array_equal(np.signbit(a[signed]), np.signbit(b[signed]), about)


def sized(*sizes):
    """The special values whose parts are 0, NaN, infinite or between two sizes."""
    return cache(
        lambda dtype: [
            x
            for x in specials(dtype)
            if not any(
                0 < abs(p) < sizes[0] or sizes[1] < abs(p) < np.inf for p in (x.real, x.imag)
            )
        ]
    )


# A rule that rounds differently may overflow differently, but is exact where nothing is rounded.
TRIALS = {
    None: [(specials, 0, True)],
    "signs of zeros": [(specials, 0, False)],
    "rounding": [(sized(0, 4), 1e-6, False), (sized(0.5, 4), 0, True)],
}


def tried(rule, dtypes, count=2 * COUNT):
    rng, pairs = random.Random(0), list(rewrites(rule, dtypes, count))
    for (old, new), (values, *how) in itertools.product(pairs, TRIALS[rule.but]):
        assert_same(*outcomes(old, new, rng, values), report(rule, old, new), *how)
    return len(pairs)


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.name)
def test_a_rule_keeps_every_value(rule):
    counts = proved(rule, INTEGERS), tried(rule, FLOATS)
    assert any(counts), "subjects.py drew no graph that this rule applies to"


def kept(n, x, *others):
    return views.broadcast(x, n.shape)


def as_reshape(n, x):
    return views.reshape(x, n.shape)


def halving(n, x):
    return ops.right_shift(kept(n, x), 1)


def less_than_next(n, x, y):
    return ops.less(x, ops.add(y, 1))


WRONG_FOR_INTEGERS = [
    (Rule("only the highest wraps", (ops.less_equal, "x", "y"), less_than_next), uint64),
    (Rule("double and halve", (ops.floor_divide, (ops.multiply, "x", 2), 2), kept), int64),
    (
        Rule(
            "no magnitude is negative",
            (ops.less, (ops.abs_, "x"), 0),
            lambda n, x: views.zeros(*n.type),
        ),
        int8,
    ),
    (Rule("a transpose is a reshape", (views.permute, "x"), as_reshape), int8),
    (
        Rule(
            "any update misses",
            (views.slice_, (views.update, "x")),
            lambda n, x: views.slice_(x, *n.params),
        ),
        int8,
    ),
    (Rule("a running sum is its terms", (reductions.cumsum, "x"), kept), int8),
]
WRONG_FOR_FLOATS = [
    (Rule("plus zero", (ops.add, "x", 0), kept), float32),
    (
        Rule(
            "times zero",
            (ops.multiply, "x", 0),
            lambda n, x: views.zeros(*n.type),
            but="signs of zeros",
        ),
        float32,
    ),
    (Rule("complex times one", (ops.multiply, "x", 1), kept), complex64),
    (Rule("halve and double", (ops.multiply, (ops.multiply, "x", 0.5), 2), kept), float32),
]


@pytest.mark.parametrize(("rule", "dtype"), WRONG_FOR_INTEGERS, ids=lambda x: x.name)
def test_a_wrong_rule_is_refuted(rule, dtype):
    with pytest.raises(RefutedError):
        proved(rule, [dtype], 20)


@pytest.mark.parametrize(("rule", "dtype"), WRONG_FOR_FLOATS, ids=lambda x: x.name)
def test_a_rule_that_special_floats_break_is_caught(rule, dtype):
    with pytest.raises(AssertionError, match=rule.name):
        tried(rule, [dtype], 20)


def test_a_new_rule_needs_no_new_test():
    rule = Rule("halve by a shift", (ops.floor_divide, "x", 2), halving)
    assert proved(rule, INTEGERS) == 8 * COUNT


def test_the_meaning_of_a_graph_is_numpys():
    """With the sizes and the data given, Z3 must find the element that the NumPy tier finds."""
    rng, sizes, checked = random.Random(0), dict(zip(NAMES, (2, 3, 4), strict=True)), set()
    ops_ = [op for op in primitives(Primitive) if not isinstance(op, ops.Elementwise)]
    for op, _ in itertools.product(ops_, range(12)):
        draw = Draw(rng, int8)
        try:
            node = draw.node((op,), draw.shape())
        except UnfitError:
            continue
        inputs = [x for x in walk([node]) if x.op is INPUT]
        program = Program.of(inputs, [node]).with_sizes({n.atom: v for n, v in sizes.items()})
        arrays = [
            np.random.default_rng(i).integers(0, 2 if t is int64 else 99, shape, t)
            for i, (shape, t) in enumerate(program.inputs)
        ]
        try:
            (wanted,) = interpreter.run(program, [x.copy() for x in arrays])
        except IndexError:
            continue
        if not wanted.size or sum(x.size for x in arrays) > 60:
            continue
        elements, given = Elements(), [integer(n) == value for n, value in sizes.items()]
        for x, array in zip(inputs, arrays, strict=True):
            given += [elements.at(x, i) == literal(v, x.dtype) for i, v in np.ndenumerate(array)]
        given += [elements.number(literal(i, int64)) == i for i in range(2)]
        index = [rng.randrange(n) for n in wanted.shape]
        claim = elements.at(node, index) == literal(wanted[tuple(index)], node.dtype)
        prove(claim, [*given, *elements.facts], str(program))
        with pytest.raises(RefutedError):  # what is given does not contradict itself
            prove(z3.Not(claim), [*given, *elements.facts])
        checked.add(op)
    assert checked == set(ops_)
