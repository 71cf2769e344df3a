"""A plan's formulas as native code.

Under `jit`, Python evaluates them at each new size, and so a formula may call any function. Here
such a function runs on stand-ins for its arguments, once for each of its paths.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from types import FunctionType
from typing import Any

from pullback._codegen.formulas import apply_operation
from pullback._codegen.language import Kernel, Value, greater, lesser, select
from pullback._ir.local_sizes import DIVIDE
from pullback._ir.sizes import Applied, Name, Size, ceiling, greatest, least, round_up, size_hint
from pullback._loops.heuristics.gemm_threads import find_best_cuts
from pullback._loops.memory import align, first_fit
from pullback._support.dtypes import bool_, float32, int64

MAX_BRANCHES = 16  # on one path through a function
MAX_PRODUCT = 2.0**61


class UntraceableError(Exception):
    """A size is a function of others that native code cannot follow. It is the argument."""


class _Undecided(Exception):  # noqa: N818 (it is no error)
    """A function branches on this condition."""


def _apply(f: Callable[[Value, Value], Value], swap: bool = False) -> Callable[..., "_Term"]:
    def method(self: "_Term", other: Any) -> "_Term":
        pair = self.number, self.writer.to_value(other)
        return _Term(self.writer, f(*pair[:: -1 if swap else 1]))

    return method


def _divide(top: Value, bottom: Value) -> Value:
    """Every path is computed, and on one that is not taken the divisor may be 0."""
    is_safe = bottom.known is not None and bottom.known > 0
    return apply_operation(DIVIDE, top, bottom if is_safe else greater(bottom, 1))


class _Term:
    """Acts as an int, or as a bool."""

    def __init__(self, writer: "FormulaWriter", value: Value) -> None:
        self.writer, self.value = writer, value

    @property
    def number(self) -> Value:
        return self.value.to(int64)

    __add__ = __radd__ = _apply(operator.add)
    __mul__ = __rmul__ = _apply(operator.mul)
    __sub__, __rsub__ = _apply(operator.sub), _apply(operator.sub, True)
    __floordiv__, __rfloordiv__ = _apply(_divide), _apply(_divide, True)
    __lt__, __le__ = _apply(operator.lt), _apply(operator.le)
    __gt__, __ge__ = _apply(operator.gt), _apply(operator.ge)
    __eq__, __ne__ = _apply(Value.eq), _apply(Value.ne)  # type: ignore[assignment]
    least, greatest = _apply(lesser), _apply(greater)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        condition = self.value if self.value.dtype is bool_ else self.value.ne(0)
        if condition not in self.writer.path:
            raise _Undecided(condition)
        return self.writer.path[condition]


def _find_extreme(plain: Callable[..., Any], traced: Callable[..., Any], *args: Any) -> Any:
    """`min` or `max`, with no branch."""
    items = list(args[0] if len(args) == 1 else args)
    known = [x for x in items if type(x) is not _Term]
    return reduce(
        traced, [x for x in items if type(x) is _Term] + [plain(known or [0])][: len(known)]
    )


_least = partial(_find_extreme, min, _Term.least)
_greatest = partial(_find_extreme, max, _Term.greatest)


@cache
def _rebind_module(name: str) -> dict[str, Any]:
    """The globals of a module, in whose functions `min` and `max` do not branch."""
    own = vars(sys.modules[name])
    scope = {**own, "min": _least, "max": _greatest}
    for key, f in own.items():
        if type(f) is FunctionType and f.__globals__ is own:
            scope[key] = FunctionType(f.__code__, scope, key, f.__defaults__, f.__closure__)
    return scope


def _stack_buffers(atom: Applied, events: Sequence[int], sizes: Sequence[Any]) -> list[Any]:
    """For `first_fit`. Buffers keep the order in which they lie at the hinted sizes, and each
    starts where those below it end.
    """
    lives: dict[int, list[int]] = {}
    for time, owner in enumerate(events):
        lives.setdefault(owner, []).append(time)
    starts, ends, skyline = dict[int, Any](), {-1: 0}, [-1] * len(events)
    for owner in sorted(lives, key=atom.hint.__getitem__):
        life = slice(*lives[owner])
        starts[owner] = _greatest(ends[below] for below in dict.fromkeys(skyline[life]))
        ends[owner] = starts[owner] + align(sizes[owner])
        skyline[life] = [owner] * len(skyline[life])
    total = _greatest(ends[top] for top in dict.fromkeys([-1, *skyline]))
    return [*(starts[owner] for owner in range(len(sizes))), total]


def _cut_evenly(
    atom: Applied, whole: Any, _: Any, __: Any, axes: Any, tiling: Any, threads: int, *rest: Any
) -> Any:
    """For `find_best_cuts`: as many blocks along each loop as it finds at the hinted sizes."""
    (loops, hinted), units = atom.hint, {axes.m: tiling.rows, axes.n: tiling.columns}
    steps = []
    for axis, step in zip(loops, hinted, strict=True):
        count = max(ceiling(size_hint(atom.args[0][axis]), step), threads * (len(loops) == 1))
        steps.append(_least(round_up(ceiling(whole[axis], count), units.get(axis, 1)), whole[axis]))
    return loops, tuple(steps)


_EXTREMES: dict[Any, Any] = {min: _least, least: _least, max: _greatest, greatest: _greatest}
_SEARCHES: dict[Any, Callable[..., Any]] = {first_fit: _stack_buffers, find_best_cuts: _cut_evenly}


class FormulaWriter:
    """Computes sizes in `kernel`, from the values of their names, in code without branches."""

    def __init__(self, kernel: Kernel, names: dict[Name, Value]) -> None:
        self.kernel, self.path = kernel, dict[Value, bool]()
        self._found: dict[Any, Any] = {x: _Term(self, value) for x, value in names.items()}
        self.overflows = kernel.constant(False, bool_)  # whether a size so far is too large

    def __call__(self, size: Any) -> Value:
        return self.to_value(self._evaluate(size))

    def to_value(self, x: Any) -> Value:
        """A bound may be infinite."""
        if type(x) is float and x != float("inf"):
            raise TypeError
        return x.number if type(x) is _Term else self.kernel.index(int(min(x, 2**63 - 1)))

    def _evaluate(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self._evaluate, x))
        if type(x) is not Size:
            return x
        if x not in self._found:
            for atom in (atom for term in x.terms for atom in term if atom not in self._found):
                self._found[atom] = self._call(atom)  # type: ignore[arg-type]
            self._found[x] = x.evaluate(self._found.__getitem__)
            for term, factor in x.terms.items():
                self._check_product([factor, *map(self._found.__getitem__, term)])
        return self._found[x]

    def _check_product(self, factors: Sequence[Any]) -> None:
        if len(factors) > 2:
            product = reduce(operator.mul, (self.to_value(x).to(float32) for x in factors))
            self.overflows |= abs(product) > MAX_PRODUCT

    def _call(self, atom: Applied) -> Any:
        f, args = atom.function, self._evaluate(atom.args)
        if f in _SEARCHES:
            return _SEARCHES[f](atom, *args)
        if f not in _EXTREMES and type(f) is FunctionType:
            f = _rebind_module(f.__module__).get(f.__name__, f)
        try:
            return self._follow(partial(_EXTREMES.get(f, f), *args), {})
        except TypeError:
            raise UntraceableError(atom) from None

    def _follow(self, call: Callable[[], Any], path: dict[Value, bool]) -> Any:
        """What `call` gives on all paths that start with these decisions."""
        self.path = path
        try:
            return call()
        except MemoryError:
            taken: Iterable[Value] = (x if holds else ~x for x, holds in path.items())
            self.overflows |= reduce(operator.and_, taken)
            return 0
        except _Undecided as undecided:
            (condition,) = undecided.args
        if len(path) == MAX_BRANCHES:
            raise TypeError
        return self._merge(
            condition, *(self._follow(call, path | {condition: x}) for x in (True, False))
        )

    def _merge(self, condition: Value, yes: Any, no: Any) -> Any:
        if isinstance(yes, tuple):
            return tuple(map(partial(self._merge, condition), yes, no))
        return _Term(self, select(condition, self.to_value(yes), self.to_value(no)))
