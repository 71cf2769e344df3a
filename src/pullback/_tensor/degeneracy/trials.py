"""Rewriting a derivative so that it can be run at points near a degenerate one.

The new program computes in double precision. Its decompositions, hazards and thresholds are hooks,
which ask the current `Trial` what to give.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np

from pullback._ir.node import CONSTANT, Node, Params, Step, Type
from pullback._ir.program import Program, memoize_on_program, replay
from pullback._ir.source import Source
from pullback._primitives.arithmetic import (
    add,
    bitcast,
    cast,
    equal,
    less,
    less_equal,
    nextafter,
    subtract,
)
from pullback._primitives.elementary import cos, cosh, exp, tanh
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import HigherOrder
from pullback._primitives.linalg.hazards import Hazard, mark
from pullback._primitives.linalg.spectral import Decomposition
from pullback._primitives.opaque import Opaque
from pullback._primitives.views import zeros
from pullback._runtime.execute import executable
from pullback._support.dtypes import INEXACT, Array, DType, float64, promote
from pullback._tensor.degeneracy.perturbation import Split, decompose


@dataclass
class Trial:
    """One run. The first is at the point itself, and fills `notes` for the others to follow."""

    notes: dict[Any, Any]
    split: Split | None = None  # None for the first
    jitter: float = 0.0  # relative noise to add, to see how rounding is amplified
    least_gap: float = math.inf  # that the first has met, or 0 if it has met another hazard
    rng: "np.random.Generator" = field(default_factory=lambda: np.random.default_rng(0))
    visits: Counter[Any] = field(default_factory=Counter)
    # Reverse mode repeats those in a loop, a branch or a checkpoint.
    decompositions: dict[Any, list[Array]] = field(default_factory=dict)

    def shake(self, x: Array) -> Array:
        return x * (1 + self.jitter * self.rng.standard_normal(x.shape)) if self.jitter else x

    def recall(self, place: object, note: Any) -> Any:
        """What the first run noted at this visit to `place`, if it came here so often."""
        self.visits[place] += 1
        key = place, self.visits[place]
        return self.notes.get(key) if self.split else self.notes.setdefault(key, note)


# These may round away a small split of the values, as `1 + w` and `exp(w)` do.
_ABSORBING = add, subtract, exp, cos, cosh, tanh
_current: ContextVar[Trial] = ContextVar("trial")


class TrialHook(ExternCall):
    """Parameters: a function of the `Trial` and the inputs, and the types of its results."""

    smooth = False
    sized = (1,)

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return params[1], None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda *arrays: step.params[0](_current.get(), *arrays)


def _decompose_in_trial(
    step: Step, marked: bool, place: object, trial: Trial, a: Array
) -> list[Array]:
    assert isinstance(step.op, Decomposition)
    extern, option, precision = step.op.extern, step.params[1], step.shape[0][1]
    earlier = trial.recall(place, noted := list[Array]())
    key = extern, option, precision, marked, a.shape, a.dtype, blake2b(a.tobytes()).digest()
    if key not in trial.decompositions:
        results = decompose(extern, option, a, precision, marked, trial.split, earlier)
        trial.decompositions[key] = [trial.shake(x) if x.ndim == a.ndim else x for x in results]
    noted += (results := list(trial.decompositions[key]))
    return [results[len(results) // 3]] if len(step.shape) == 1 else results


def _replay_comparison(place: object, trial: Trial, outcome: Array, tie: Array) -> list[Array]:
    """Repeat the first trial's outcome of a comparison, so that all trials take one branch."""
    earlier = trial.recall(place, (outcome, tie))
    if earlier is None or np.shape(earlier[0]) != np.shape(outcome):
        return [outcome]
    return [np.where(earlier[1], outcome, earlier[0])]


def _probe_hazard(hazard: Hazard, trial: Trial, x: Array, level: Array) -> list[Array]:
    if not (split := trial.split):
        gaps = level if hazard is Hazard.GAP else np.where(level <= 0, math.inf, 0)
        trial.least_gap = float(np.min(gaps, initial=trial.least_gap))
        return [x]
    if hazard is Hazard.PIVOT and split.size and level.any():
        raise np.linalg.LinAlgError("splitting a spectrum does not mend a pivot")
    if hazard is Hazard.GAUGE and (level > 0).any():  # so that the trials disagree
        size = np.abs(x).max((-2, -1), keepdims=True, initial=0) * np.maximum(level, 0)
        x = x + size * np.random.default_rng(split.seed).standard_normal(x.shape)
    return [trial.shake(x)]


def _shake(trial: Trial, x: Array) -> list[Array]:
    return [trial.shake(x)]


def _wide(dtype: DType) -> DType:
    return promote(dtype, float64) if dtype in INEXACT else dtype


def _wide_types(types: Any) -> tuple[Type, ...]:
    return tuple((shape, _wide(dtype)) for shape, dtype in types)


def _hook(function: Callable[..., Any], types: Any, *operands: Node) -> list[Node]:
    return TrialHook("hook")(*operands, params=(function, _wide_types(types)))


class _TrialBuilder:
    """`lines` are those of the decompositions that have hazards. The others are not split."""

    def __init__(self, lines: frozenset[Source]) -> None:
        self.lines = lines
        self.of_values, self.of_vectors = set[Node](), set[Node]()  # what depends on those

    def program(self, program: Program) -> Program:
        return Program.build(_wide_types(program.inputs), partial(self._inline, program))

    def _inline(self, program: Program, inputs: list[Node]) -> list[Node]:
        outputs: list[Node] = program.interpret(inputs, partial(self._step, program))
        return outputs

    def _step(self, program: Program, step: Step, operands: list[Node]) -> Any:
        if isinstance(step.op, HigherOrder) and step.op.inlined:
            return self._inline(step.params[0], operands)
        if isinstance(step.op, Decomposition):
            run = partial(_decompose_in_trial, step, step.source in self.lines, object())
            results = _hook(run, step.shape, *operands)
            self.of_values.add(values := results[len(results) // 3])
            self.of_vectors.update(x for x in results if x is not values)
            return results
        new = self._widen(program, step, operands)
        if not self.of_vectors.isdisjoint(operands):
            self.of_vectors.update(new if step.dtype is None else [new])
        elif not self.of_values.isdisjoint(operands):
            if step.op in (less, less_equal):
                (new,) = _hook(
                    partial(_replay_comparison, object()), [new.type], new, equal(*operands)
                )
            elif step.op in _ABSORBING and step.dtype in INEXACT:
                (new,) = _hook(_shake, [new.type], new)
            self.of_values.update(new if step.dtype is None else [new])
        return new

    def _widen(self, program: Program, step: Step, operands: list[Node]) -> Any:
        if step.op is mark and step.params[0] is Hazard.FLOOR:
            return zeros(*operands[0].type) if step.source in self.lines else operands[0]
        if step.op is mark:
            return _hook(partial(_probe_hazard, *step.params), [operands[0].type], *operands)[0]
        if step.op in (CONSTANT, bitcast, nextafter) or isinstance(step.op, Opaque):
            types = (program.types[index][1] for index in step.inputs)
            new = replay(step, list(map(cast, operands, types)))
        else:
            new = replay(step._replace(params=tuple(map(self._param, step.params))), operands)
        if step.dtype is None:
            return [cast(x, _wide(x.dtype)) for x in new]
        return cast(new, _wide(new.dtype))

    def _param(self, param: Any) -> Any:
        if isinstance(param, np.dtype):
            return _wide(param)
        return self.program(param) if type(param) is Program else param


def hazards(program: Program) -> list[Step]:
    return [s for s in program.all_steps() if s.op is mark and s.params[0] is not Hazard.FLOOR]


@memoize_on_program
def _rewrite_for_trials(program: Program) -> Program:
    return _TrialBuilder(frozenset(step.source for step in hazards(program))).program(program)


def run(program: Program, arrays: list[Array], trial: Trial) -> list[Array]:
    """The results of `program` in one trial, in double precision."""
    program, arrays = (
        _rewrite_for_trials(program),
        [np.asarray(x, _wide(x.dtype), "C") for x in arrays],
    )
    token = _current.set(trial)
    try:
        return executable(program)(arrays)
    finally:
        _current.reset(token)
