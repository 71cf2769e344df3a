"""The kernel code of the formulas in `_primitives/portable`, which both tiers share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pullback._codegen.language import Value, Variable, any_lane, fma, load, patch_lanes, select
from pullback._codegen.math import arithmetic, exponential, gamma, logarithm
from pullback._codegen.math.registry import REAL
from pullback._primitives.portable import (  # noqa: F401 (each enters its own formulas)
    bessel,
    incomplete,
    normal,
    sensitivities,
)
from pullback._primitives.portable.arithmetic import FORMULAS, Arithmetic, Mask, State, Table


class KernelArithmetic(Arithmetic):
    exp, expm1 = staticmethod(exponential.exp), staticmethod(exponential.expm1)
    log, log1p = staticmethod(logarithm.log), staticmethod(logarithm.log1p)
    sqrt, rint = staticmethod(arithmetic.sqrt), staticmethod(arithmetic.rint)
    sin, cos = staticmethod(REAL["sin"]), staticmethod(REAL["cos"])
    gammaln, polygamma = staticmethod(gamma.gammaln), staticmethod(gamma.polygamma)
    power = staticmethod(logarithm.power)
    equal, where = staticmethod(Value.eq), staticmethod(select)

    def full(self, like: Value, number: float) -> Value:
        return like.like(number).widen(like.lanes)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        return arithmetic.polynomial(x, coefficients)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return fma(a, b, c)

    def exact_product(self, a: Value, b: Value) -> tuple[Value, Value]:
        return arithmetic.exact_product(a, b)

    def patch(self, rare: Value, usual: Value, compute: Callable[[], Value]) -> Value:
        return patch_lanes(rare, usual, compute)

    def iterate(self, step: Callable[..., tuple[State, Mask]], state: State, active: Mask) -> State:
        places, going = [Variable(x.widen(active.lanes)) for x in state], Variable(active)
        count = Variable(state[0].like(0))
        with active.kernel.forever():
            active, old = going.get(), [place.get() for place in places]
            active.kernel.leave_if(~any_lane(active))
            count.set(now := count.get() + 1)
            new, goes_on = step(now, *old)
            for place, x, before in zip(places, new, old, strict=True):
                place.set(select(active, x, before))
            going.set(active & goes_on)
        return [place.get() for place in places]

    def total(self, term: Callable[..., Value], columns: Table, like: Value) -> Value:
        kernel, total = like.kernel, Variable(self.full(like, 0))
        tables = [kernel.table(column, like.dtype) for column in columns]
        for row in kernel.loop(0, len(columns[0])):
            value = term(*(load(table, row, like.dtype) for table in tables))
            total.set(total.get() + value)
        return total.get()


def _emit(function: Callable[..., Value], *arguments: Any) -> Value:
    lanes = max(x.lanes for x in arguments if isinstance(x, Value))
    widened = (x.widen(lanes) if isinstance(x, Value) else x for x in arguments)
    return function(KernelArithmetic(), *widened)


PORTABLE = {name: partial(_emit, function) for name, function in FORMULAS.items()}
