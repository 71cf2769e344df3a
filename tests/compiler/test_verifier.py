"""The verifier accepts a sound nest, and names each kind of fault that is put into it."""

import pytest

from pullback._ir.loop_ops import (
    APPLY,
    CONST,
    GET,
    IF,
    LOAD,
    REDUCE,
    STORE,
    Access,
    Combiner,
    Function,
)
from pullback._loops.ir import Buffer, Nest, OrderedNest
from pullback._loops.schedule import Directive, Opt
from pullback._loops.verifier import InvalidIRError, verify
from pullback._primitives.elementwise import add
from pullback._support import debug
from pullback._support.dtypes import bool_, float32, float64


def row_sums(at=0, **changes):
    """Of a 4 x 8 matrix, with the fields of one op changed."""
    nest = Nest([4, 8], [False, True])
    x = nest.add(LOAD, float32, (), Access(Buffer(32, float32), 0, (8, 1)))
    twice = nest.add(APPLY, float32, (x, x), Function(add))
    total = nest.add(REDUCE, float32, (twice,), Combiner("add"))
    nest.add(STORE, float32, (total,), Access(Buffer(4, float32), 0, (1, 0)))
    nest.ops[at] = nest.ops[at]._replace(**changes)
    return nest


def test_it_runs_in_the_tests_and_accepts_a_sound_nest():
    assert debug.VERIFY
    verify(row_sums(), (Directive(Opt.PARALLELIZE, 0, 2), Directive(Opt.VECTORIZE, 1, 4)))


@pytest.mark.parametrize(
    ("at", "changes", "fault"),
    [
        (1, {"args": (0, 2)}, "before it is defined"),
        (1, {"attr": None}, "signature"),
        (1, {"opcode": GET, "args": (0,), "attr": None}, "needs an ordered nest"),
        (2, {"dtype": float64}, "has operands of float32"),
        (0, {"attr": Access(Buffer(32, float64), 0, (8, 1))}, "its buffer of float64"),
        (0, {"attr": Access(Buffer(32, float32), 0, (8,))}, "one stride for each loop"),
        (0, {"attr": Access(Buffer(32, float32), 1, (8, 1))}, "from 1 to 32 in a buffer of 32"),
        (0, {"attr": Access(Buffer(32, float32), 0, (8, -1))}, "from -7 to 24"),
    ],
)
def test_faulty_ops(at, changes, fault):
    with pytest.raises(InvalidIRError, match=fault):
        verify(row_sums(at, **changes))


@pytest.mark.parametrize(
    ("directive", "fault"),
    [
        ((Opt.PARALLELIZE, 1, 2), "steps may meet"),
        ((Opt.PRIVATIZE, 0, 2), "needs a reduced loop"),
        ((Opt.VECTORIZE, 2, 4), "not there"),
        ((Opt.REORDER, None, (0, 0)), "does not order all"),
        ((Opt.UNROLL, 0, 3), "other than its extent"),
    ],
)
def test_faulty_schedules(directive, fault):
    with pytest.raises(InvalidIRError, match=fault):
        verify(row_sums(), (Directive(*directive),))


def test_a_value_cannot_leave_its_branch():
    nest = OrderedNest([1], [False])
    nest.add(IF, bool_, (nest.add(CONST, bool_, (), b"\1"),), 3)
    inside = nest.add(CONST, float32, (), bytes(4))
    verify(nest)
    nest.add(STORE, float32, (inside,), Access(Buffer(1, float32), 0, (0,)))
    with pytest.raises(InvalidIRError, match="outside its loop or branch"):
        verify(nest)
