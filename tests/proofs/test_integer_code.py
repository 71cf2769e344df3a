"""The code that the processor is given for each integer operation, proved for all operands."""

import inspect
import itertools
import operator
import random

import numpy as np
import pytest
import z3
from instructions import EVEN, FLOATS, Run
from integers import INTEGERS, MEANINGS, OPAQUE, applied, edges, floored, literal, width
from solver import EFFORT, RefutedError, UndecidedError, prove
from subjects import primitives

import pullback as pb
from pullback._codegen import elementwise
from pullback._codegen.language import Kernel
from pullback._codegen.llvm.render import render
from pullback._codegen.numbers import decode, encode
from pullback._primitives.elementwise import Elementwise
from pullback._support.dtypes import (
    KIND,
    bfloat16,
    bool_,
    extremes,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
    uint8,
    uint16,
)

SORTS = {float32: FLOATS["float"], float64: FLOATS["double"]}
HALVES = {float16: z3.Float16(), bfloat16: z3.FPSort(8, 8)}
PRIMITIVES = {op.name: op for op in primitives(Elementwise)}
each_integer = pytest.mark.parametrize("dtype", INTEGERS, ids=str)


def by_cases():
    """Two multipliers of 64 bits are too much to compare, unless their operands are one term."""
    return z3.Then("simplify", "cofactor-term-ite", "simplify", "smt").solver()


def prove_code(write, types, claim, about="", solver=by_cases):
    """Whatever the operands, no step is undefined, and `claim(result, *operands)` holds."""
    kernel = Kernel("f", types)
    kernel.give(write(*kernel.parameters))
    operands = [
        z3.Const(name, SORTS[t] if t in SORTS else z3.BitVecSort(width(t)))
        for name, t in zip("xyz", types, strict=False)
    ]
    run = Run(render(kernel), operands)
    prove(z3.And(*run.safe, claim(run.result, *operands)), run.facts, about, solver=solver)


def operations(dtype):
    """Each primitive that has code for this type, and the types of its operands."""
    for name in elementwise.TABLES[KIND[dtype]]:
        if KIND[dtype] in (op := PRIMITIVES[name]).kinds and name not in OPAQUE:
            count = getattr(op.function, "nin", None) or len(
                inspect.signature(MEANINGS[dtype][name]).parameters
            )
            yield name, [bool_, dtype, dtype] if name == "where" else [dtype] * count


def prove_primitive(name, types, dtype):
    prove_code(
        lambda *xs: elementwise.apply(name, types[-1], dtype, (), xs),
        types,
        lambda result, *xs: result == applied(name, types[-1], dtype, xs),
        f"{name} of {types[-1]}",
    )


@each_integer
def test_every_operation(dtype):
    for name, types in operations(dtype):
        prove_primitive(name, types, dtype)


@each_integer
def test_every_conversion_between_integers(dtype):
    for target in INTEGERS[1:]:  # `cast` compares with 0 to give a boolean
        prove_primitive("convert", [dtype], target)
        if width(target) == width(dtype):
            prove_primitive("bitcast", [dtype], target)


@pytest.mark.parametrize("source", SORTS, ids=str)
@pytest.mark.parametrize("dtype", INTEGERS[1:], ids=str)
def test_a_float_saturates_as_an_integer(source, dtype):
    low, high = extremes(dtype)

    def claim(result, x):
        whole = (z3.fpToSBV if low else z3.fpToUBV)(z3.RTZ(), x, result.sort())
        cases = (z3.fpIsNaN(x), 0), (z3.fpLEQ(x, float(low)), low), (x >= float(high + 1), high)
        for case, value in cases:
            whole = z3.If(case, literal(value, dtype), whole)
        return result == whole

    prove_code(lambda x: elementwise.apply("convert", source, dtype, (), [x]), [source], claim)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_types_convert_as_ieee_says(dtype):
    sort, solver = HALVES[dtype], z3.Tactic("qffp").solver
    prove_code(
        lambda bits: decode(bits, dtype),
        [uint16],
        lambda x, bits: x == z3.fpFPToFP(EVEN, z3.fpBVToFP(bits, sort), x.sort()),
        solver=solver,
    )
    prove_code(
        lambda x: encode(x, dtype),
        [float32],
        lambda bits, x: z3.fpBVToFP(bits, sort) == z3.fpFPToFP(EVEN, x, sort),
        solver=solver,
    )


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul])
def test_what_the_builder_folds(op):
    """Each operand is a variable or a constant."""
    for pair in itertools.product([None, -(2**63), -1, 0, 1, 2, 2**63 - 1], repeat=2):

        def filled(xs, constant, pair=pair):
            return op(*(x if c is None else constant(c) for x, c in zip(xs, pair, strict=True)))

        prove_code(
            lambda *xs: filled(xs, xs[0].like),
            [int64, int64],
            lambda result, *xs: result == filled(xs, lambda c: literal(c, int64)),
        )


def test_floored_division_is_pythons():
    x, y, quotient, rest = z3.Ints("x y quotient rest")
    truncates = x == quotient * y + rest, z3.Abs(rest) < z3.Abs(y)
    whole, left = floored(quotient, rest, y)
    beside_zero = z3.If(y > 0, z3.And(left >= 0, left < y), z3.And(y < left, left <= 0))
    prove(z3.And(x == whole * y + left, beside_zero), truncates)


@each_integer
def test_the_meanings_are_numpys(dtype):
    for name, types in operations(dtype):
        cases = list(itertools.product(*map(edges, types)))
        cases = random.Random(0).sample(cases, min(len(cases), 30 * EFFORT))
        columns = [np.array(xs, t) for xs, t in zip(zip(*cases, strict=True), types, strict=True)]
        with np.errstate(all="ignore"):
            wanted = PRIMITIVES[name].function(*columns)
        variables = [z3.BitVec(f"x{i}", width(t)) for i, t in enumerate(types)]
        term = applied(name, dtype, dtype, variables)
        for case, value in zip(cases, wanted.tolist(), strict=True):
            given = zip(variables, map(literal, case, types), strict=True)
            found = z3.simplify(z3.substitute(term, *given))
            assert found.as_long() == value % 2 ** found.size(), (name, case)


@pytest.mark.parametrize("dtype", [int8, uint8], ids=str)
def test_every_power_of_eight_bits(dtype):
    """The one operation with a loop in it is tried, not proved."""
    values = range(extremes(dtype)[0], extremes(dtype)[1] + 1)
    wanted = [[pow(x, abs(y), 256) * (y >= 0 or abs(x) == 1) for y in values] for x in values]
    with pb.config(compile="always"):
        x = pb.asarray(np.array(values, dtype))
        assert np.asarray(x[:, None] ** x).view(uint8).tolist() == wanted


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("floor_divide", lambda x, y: x // elementwise.select(y.eq(0), 1, y)),
        ("bitwise_left_shift", lambda x, y: x << y),  # right in Z3, but poison in LLVM
        ("bitwise_right_shift", lambda x, y: x >> (y & 31)),
        ("less", lambda x, y: x - y < 0),
    ],
)
def test_wrong_code_is_refuted(monkeypatch, name, wrong):
    monkeypatch.setitem(elementwise.TABLES["i"], name, wrong)
    with pytest.raises(RefutedError):
        prove_primitive(name, [int32, int32], int32)


def test_giving_up_is_not_a_proof():
    x, y = z3.BitVecs("x y", 64)
    with pytest.raises(UndecidedError):
        prove(z3.URem(x, y) == x - z3.UDiv(x, y) * y, steps=10_000)
