"""Recognising a program as an earlier one at other sizes, so that the two share a plan.

The numbers that differ between them are guessed to be polynomials in a few names. A guess is only
ever used for a program whose every number it gives, so a wrong one costs time and nothing else.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback._ir.formulas import Evaluator
from pullback._ir.node import CONSTANT, Node, Step, constant
from pullback._ir.program import Program, replay
from pullback._ir.sizes import Dim, Name, Sizes
from pullback._loops import tuning
from pullback._loops.simplify import simplify
from pullback._primitives.arithmetic import bitcast, cast, complex_
from pullback._primitives.higher_order import work
from pullback._support import dtypes
from pullback._support.cache import Cache, Hashed
from pullback._support.dtypes import KIND, DType

MAX_SAMPLES = 8  # a family that is still not understood by then is left alone
_Column: TypeAlias = tuple[int, ...]  # one number, in each sample


class _Numbers:
    """A program taken apart into its sizes, the bits of its scalars, and all the rest."""

    def __init__(self, program: Program) -> None:
        self.sizes: list[int] = []
        self.bits: list[int] = []
        self.rest = self._program(program)

    def _program(self, program: Program) -> Hashable:
        inputs = tuple([(self._sizes(shape), dtype) for shape, dtype in program.inputs])
        steps = [(s.op, s.inputs, self._params(s), s.dtype, s.source) for s in program.steps]
        return inputs, tuple(steps), program.outputs

    def _params(self, step: Step) -> Hashable:
        if _is_scalar(step):
            self.bits += np.frombuffer(step.params[0], _words(step.dtype)).tolist()
            return None
        return tuple(
            self._program(x) if type(x) is Program else self._sizes(x) if at in step.op.sized else x
            for at, x in enumerate(step.params)
        )

    def _sizes(self, value: Any) -> Hashable:
        if type(value) is tuple:
            return tuple(map(self._sizes, value))
        self.sizes.append(value)
        return None


def _is_scalar(step: Step) -> bool:
    return step.op is CONSTANT and not step.shape and step.dtype is not dtypes.bool_


def _words(dtype: DType) -> DType:
    return dtypes.signed_of(dtypes.real_of(dtype))


def _rebuild(program: Program, sizes: Iterator[Dim], bits: Iterator[Dim]) -> Program:
    """`program` with other numbers, which come in the order of `_Numbers`."""

    def fill(value: Any) -> Any:
        return tuple(map(fill, value)) if type(value) is tuple else next(sizes)

    def rule(step: Step, operands: list[Node]) -> Any:
        if _is_scalar(step):
            words = list(itertools.islice(bits, 1 + (KIND[step.dtype] == "c")))
            if any(type(word) is not int for word in words):
                return _from_words(words, step.dtype)
        params = (
            _rebuild(x, sizes, bits)
            if type(x) is Program
            else fill(x)
            if at in step.op.sized
            else x
            for at, x in enumerate(step.params)
        )
        return replay(step._replace(params=tuple(params)), operands)

    types = [(fill(shape), dtype) for shape, dtype in program.inputs]
    return Program.build(types, lambda inputs: program.interpret(inputs, rule))


def _from_words(words: Sequence[Dim], dtype: DType) -> Node:
    whole = (cast(constant(word, dtypes.int64), _words(dtype)) for word in words)
    parts: list[Node] = [bitcast(word, dtypes.real_of(dtype)) for word in whole]
    return complex_(*parts) if len(parts) == 2 else parts[0]


def _ratio(top: _Column, bottom: _Column) -> _Column | None:
    if all(b and not a % b for a, b in zip(top, bottom, strict=True)):
        return tuple(a // b for a, b in zip(top, bottom, strict=True))
    return None


def _find_relation(column: _Column, known: dict[_Column, Dim]) -> Dim | None:
    """A multiple of a known size, or a product or sum of two, or one on a line with it."""
    shapes = {tuple(n // math.gcd(*other) for n in other): other for other in reversed(known)}
    for other, size in known.items():
        if ratio := _ratio(column, other):
            if len(set(ratio)) == 1:
                return ratio[0] * size
            factor = shapes.get(tuple(abs(n) // math.gcd(*ratio) for n in ratio))
            if factor and (times := _ratio(ratio, factor)) and len(set(times)) == 1:
                return times[0] * known[factor] * size
    for other, size in known.items():
        if (rest := tuple(a - b for a, b in zip(column, other, strict=True))) in known:
            return size + known[rest]
    lines: list[tuple[int, int, Dim]] = []
    for other, size in known.items():
        at = next(at for at, n in enumerate(other) if n != other[0])
        slope = (column[at] - column[0]) // (other[at] - other[0])
        if len(starts := {a - slope * b for a, b in zip(column, other, strict=True)}) == 1:
            lines.append((abs(start := starts.pop()), len(lines), slope * size + start))
    return min(lines)[-1] if lines else None


class _Template:
    """The sizes in the `independent` columns are not taken to be related to others."""

    def __init__(
        self, program: Program, samples: Sequence[_Numbers], independent: set[_Column]
    ) -> None:
        columns = list(zip(*(sample.sizes for sample in samples), strict=True))
        known: dict[_Column, Dim] = {}
        self._places: dict[Name, int] = {}
        varying = (column for column in set(columns) if len(set(column)) > 1)
        # The inputs' sizes go first, so that a slice's `n - 1` is seen to follow `n`.
        for column in sorted(
            varying, key=lambda x: (x not in independent, sum(map(abs, x)), -min(x), x)
        ):
            if column in independent or (size := _find_relation(column, known)) is None:
                self._places[name := Name("size", example=column[-1])] = columns.index(column)
                size = name.size
            known[column] = size
        numbers = [known.get(column, column[0]) for column in columns]
        self._natural = list(self._places)
        for column in zip(*(sample.bits for sample in samples), strict=True):
            if len(set(column)) > 1:
                self._places[name := Name("bits")] = len(numbers)
                name.natural = False
            numbers.append(name.size if len(set(column)) > 1 else column[0])
        self._numbers = Evaluator(tuple(numbers))
        self.program = _rebuild(program, iter(numbers), iter(numbers[len(columns) :]))

    def sizes_for(self, sample: _Numbers) -> Sizes | None:
        numbers = (*sample.sizes, *sample.bits)
        sizes = {name: numbers[place] for name, place in self._places.items()}
        natural = all(sizes[name] >= 0 for name in self._natural)
        return sizes if natural and self._numbers(sizes)[0] == numbers else None


class _PlanFamily:
    def __init__(self) -> None:
        self.samples: list[_Numbers] = []
        self.templates: list[_Template] = []

    def learn(self, program: Program, sample: _Numbers) -> None:
        self.samples = samples = [*self.samples, sample]
        given = sum(len(shape) for shape, _ in program.inputs)
        of_inputs = set(zip(*(sample.sizes[:given] for sample in samples), strict=True))
        for independent in (of_inputs, set()) if len(samples) > 1 else ():
            try:
                simplify((template := _Template(program, samples, independent)).program)
                return self.templates.insert(0, template)
            except ValueError:  # by this guess, the shapes do not agree for all sizes
                continue

    def match(self, sample: _Numbers) -> tuple[Program, Sizes] | None:
        found = ((t.program, t.sizes_for(sample)) for t in self.templates)
        return next(((program, sizes) for program, sizes in found if sizes), None)


_families: Cache[_PlanFamily] = Cache(capacity=100_000)  # steps


def generalize(program: Program) -> tuple[Program, Sizes] | None:
    """A program with named sizes, and the values that make it this one, which is expanded."""
    sample = _Numbers(program)
    # A short axis calls for other kernels, which repay their compilation if the work is heavy.
    shapes = [shape for shape, _ in program.inputs] if work(program) >= tuning.OWN_PLAN_WORK else []
    short = tuple(min(size, tuning.SHORT + 1) for shape in shapes for size in shape)
    key, sample.rest = Hashed((sample.rest, short)), None
    family = _families.get(key) or _families.put(key, _PlanFamily(), len(program.steps) + 100)
    if not (found := family.match(sample)) and len(family.samples) < MAX_SAMPLES:
        if all((sample.sizes, sample.bits) != (x.sizes, x.bits) for x in family.samples):
            family.learn(program, sample)
        found = family.match(sample)
    return found
