"""Asking Z3 for a proof. Only `unsat` is one."""

import math
import operator
import os
from functools import cache

import z3

from pullback._ir.sizes import Name, Size

EFFORT = int(os.environ.get("PULLBACK_TEST_EFFORT", "1"))  # how many times more cases to draw
STEPS = 20_000_000  # Z3's own count of work, which unlike a time-out is the same on any machine


class RefutedError(AssertionError):
    pass


class UndecidedError(AssertionError):
    pass


def prove(claim, given=(), about="", steps=STEPS, solver=z3.SimpleSolver):
    search = solver()
    search.set(rlimit=steps)
    search.add(*given, z3.Not(claim))
    if (answer := search.check()) == z3.sat:
        raise RefutedError(f"{about}\nis wrong for {search.model()}")
    if answer != z3.unsat:
        raise UndecidedError(f"{about}\nis not proved: {search.reason_unknown()}")


def floor_divided(a, b):
    """Python's `//`. Z3's own division of integers keeps the remainder positive."""
    a, b = (z3.IntVal(x) if type(x) is int else x for x in (a, b))
    return z3.If(b > 0, a / b, -a / -b)


APPLIED = {
    operator.floordiv: floor_divided,
    max: lambda a, b: z3.If(a > b, a, b),
    min: lambda a, b: z3.If(a < b, a, b),
}


@cache
def integer(size):
    """A size as an integer of Z3's, in which each name is a variable."""
    if type(size) is not Size:
        return z3.IntVal(size)
    return z3.Sum([math.prod(map(_atom, term), start=c) for term, c in size.terms.items()])


def _atom(atom):
    if type(atom) is Name:
        return z3.Int(atom.text)
    return APPLIED[atom.function](*map(integer, atom.args))


def within(index, shape):
    return z3.And([z3.And(i >= 0, i < integer(n)) for i, n in zip(index, shape, strict=True)])


def position(index, shape):
    """Of an element, in row-major order."""
    total = z3.IntVal(0)
    for i, n in zip(index, shape, strict=True):
        total = total * integer(n) + i
    return z3.simplify(total, som=True)
