"""The limit of a derivative, from trials at nearby points.

A nearby point is reached by splitting the spectra, or failing that by moving the inputs. Each
distance is tried along two unrelated paths, and extrapolated to zero. Where the paths agree, that
is the derivative. Where they agree at no distance there is none, and the result is NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import Node, Params, Step, Type
from pullback._ir.program import Program
from pullback._ir.sizes import Name, Sizes
from pullback._primitives.extern import ExternCall
from pullback._primitives.masks import Mask
from pullback._support.dtypes import KIND, Array, float64, real_of
from pullback._tensor.degeneracy import trials
from pullback._tensor.degeneracy.perturbation import Split
from pullback._tensor.degeneracy.trials import Trial
from pullback._tensor.effects import has_effects

EPS = float(np.finfo(float64).eps)
JITTER = 1e3  # roundings: enough to show above the real ones, and little enough to act linearly


@dataclass(frozen=True)
class Fallback:
    """A program that gives only derivatives, from a function's inputs and then seeds."""

    program: Program
    order: int  # how often its rules divide by a gap
    active: Mask  # which of the function's inputs vary
    directional: bool  # whether the seeds are tangents of those, and the order is 1

    def of(self, program: Program) -> "Fallback":
        return replace(self, program=program)

    @property
    def free(self) -> frozenset[Name]:
        return self.program.free

    def with_sizes(self, sizes: Sizes) -> "Fallback":
        """The program finds for itself the sizes that depend on data."""
        return self.of(self.program.with_sizes({n: sizes[n] for n in self.free & sizes.keys()}))


class _Closure(NamedTuple):
    """Hides a `Fallback` from what fills in sizes, since compiled code only fills in tuples."""

    fallback: Fallback
    names: tuple[Name, ...]


class Limit(ExternCall):
    """Parameters: a `_Closure`, the values of its names, and the types of its results."""

    smooth, on_host = False, True
    sized = (1, 2)

    def of(self, fallback: Fallback, inputs: Sequence[Node], types: tuple[Type, ...]) -> list[Node]:
        names = tuple(sorted(fallback.free, key=lambda name: name.serial))
        sizes = tuple(name.size for name in names)
        return self(*inputs, params=(_Closure(fallback, names), sizes, types))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return params[2], None

    def numpy(self, step: Step) -> Callable[..., Any]:
        def limit(*arrays: Array) -> list[Array]:
            (fallback, names), sizes, types = step.params
            if has_effects(fallback.program):
                place = trials.hazards(fallback.program)[0].source
                raise np.linalg.LinAlgError(_COLLECTIVE.format(place.quote()))
            fallback = fallback.with_sizes(dict(zip(names, sizes, strict=True)))
            with np.errstate(all="ignore"):
                found = _Extrapolator(fallback, arrays, [shape for shape, _ in types]).run()
                return [np.asarray(x, dtype) for x, (_, dtype) in zip(found, types, strict=True)]

        return limit


LIMIT = Limit("limit")
_COLLECTIVE = (
    "the derivative of a degenerate decomposition has to be computed several times, which the "
    "collectives in the same function do not allow; move them out of it, at {}"
)


class Distance(NamedTuple):
    size: float
    absolute: bool = False  # see `Split`
    moves_inputs: bool = False
    extrapolates: bool = True


class Estimate(NamedTuple):
    """Arrays of one shape."""

    value: Array
    error: Array  # the spread between the two paths, or the `noise` if that is more
    noise: Array  # what rounding alone may cause
    bound: Array  # the error, or that of other elements if it may be small only by chance

    @staticmethod
    def of(first: Array, second: Array, noise: Array) -> "Estimate":
        error = np.maximum(np.abs(first - second), noise)
        usual = error[np.isfinite(error) & (error > 0)]
        error = np.where(np.isnan(error), np.inf, error)
        bound = np.maximum(error, np.quantile(usual, 0.25) if usual.size else 0)
        return Estimate((first + second) / 2, error, noise, bound)

    def refine(self, new: "Estimate") -> "Estimate":
        """A distant trial may miss a fine feature, so it must not contradict a nearer one."""
        contradicts = np.abs(new.value - self.value) > 100 * (self.bound + new.bound)
        better = (new.bound < self.bound) & ~contradicts
        return Estimate(*(np.where(better, a, b) for a, b in zip(new, self, strict=True)))


def _scales(estimates: Sequence[Estimate], share: float) -> list[float]:
    """What the errors in each result count against: its largest element that has settled, or a
    `share` of the largest in any result.
    """
    sizes = [np.abs(x.value) for x in estimates]
    pairs = zip(sizes, estimates, strict=True)
    own = [float(np.max(size, where=x.error < 1e-3 * size, initial=0)) for size, x in pairs]
    return [max(scale, share * max(own)) for scale in own]


def _prefer_plain(plain: Array, x: Estimate, scale: float) -> Array:
    """Where the limit only confirms the plain rule, that keeps its last digits."""
    return np.where(np.abs(plain - x.value) <= 1e-9 * scale, plain, x.value)


class _Extrapolator:
    def __init__(self, fallback: Fallback, arrays: Sequence[Array], shapes: Sequence[Any]) -> None:
        self.fallback, self.arrays, self.shapes = fallback, list(arrays), shapes
        self.notes: dict[Any, Any] = {}
        # Richardson extrapolation, from 1, 2, ... times a distance. At the ideal one its error is
        # about that of rounding.
        self.weights = (2, -1) if fallback.order == 1 else (3, -3, 1)
        self.ideal = EPS ** (1 / (fallback.order + len(self.weights))) / 3
        self.single = any(real_of(s.dtype) != float64 for s in trials.hazards(fallback.program))
        self.wanted = max(30 * EPS / self.ideal**fallback.order, 1e-5 if self.single else 3e-8)
        self.tolerated = min(1e3 * self.wanted, 1e-3)

    def distances(self) -> list[Distance]:
        """In the order to try them. A near trial comes before a far one of its kind, which might
        miss a fine feature of the function. The first is often enough.
        """
        ideal, move = self.ideal, partial(Distance, moves_inputs=True)
        first = Distance(1e-9 if self.single else 1e-12, extrapolates=False)
        splits, moves = [Distance(ideal)], [move(ideal / 3e3, extrapolates=False), move(ideal)]
        # A lone parameter, such as a temperature, often keeps a symmetry that a split would break.
        lone = sum(x.size for x in compress(self.arrays, self.fallback.active)) == 1
        found = [
            first,
            *(moves + splits if lone else splits + moves),
            Distance(ideal / 30),
            Distance(ideal, absolute=True),
            *(kind(ideal * factor) for factor in (1e-3, 3e-5) for kind in (move, Distance)),
            Distance(ideal / 30, absolute=True),
            move(ideal / 30),
            Distance(ideal * 15),
            move(ideal * 15),
        ]
        # A move within the rounding of the inputs would take that rounding for the spectrum.
        return [d for d in found if not (self.single and d.moves_inputs and d.size < 1e-6)]

    def run(self) -> list[Array]:
        plain = self._try(self.arrays, first := Trial(self.notes))
        if self.single and first.least_gap**self.fallback.order > 100 * EPS / self.wanted:
            return plain  # double precision tells the values apart
        found: dict[Distance, list[Estimate]] = {}
        # The least size of each result at the ideal distance and beyond.
        floors = [np.full(shape, np.nan) for shape in self.shapes]
        for distance in self.distances():
            found[distance], seen = self._estimate(distance)
            if distance.size >= self.ideal:
                floors = list(map(np.fmin, floors, map(np.abs, seen)))
            # Splits outrank moves: a move may leave values together, and so lose their terms.
            ranked = sorted(found, key=lambda d: (d.moves_inputs, d.size))
            by_result = list(zip(*(found[d] for d in ranked), strict=True))
            best = [reduce(Estimate.refine, estimates) for estimates in by_result]
            scales = _scales(best, 1e-4)
            checks = map(self._is_done, best, found[distance], scales, floors)
            if (distance.extrapolates or not distance.moves_inputs) and all(checks):
                return list(map(_prefer_plain, plain, best, scales))
        return list(map(self._judge, best, _scales(best, 1e-9), floors, by_result))

    def _is_done(self, x: Estimate, latest: Estimate, scale: float, floor: Array) -> bool:
        """A derivative of 0 has no scale, and has to be far below the `floor` instead."""
        if not scale:
            return bool((x.error <= self.tolerated * np.nan_to_num(floor, posinf=0)).all())
        confirmed = np.abs(latest.value - x.value) <= self.tolerated * scale
        return bool((confirmed & (x.error <= self.wanted * scale)).all())

    def _judge(self, x: Estimate, scale: float, floor: Array, tried: Sequence[Estimate]) -> Array:
        """NaN where the error is neither tolerable nor only the noise of the quietest trial."""
        allowed = self.tolerated * np.maximum(scale, np.nan_to_num(floor, posinf=0))
        noise = np.fmin.reduce([other.noise.max(initial=0) for other in tried])
        return np.where(x.error <= np.fmax(allowed, 100 * noise), x.value, np.nan)

    def _estimate(self, distance: Distance) -> tuple[list[Estimate], list[Array]]:
        """The estimates, and the results of one trial."""
        # A little noise makes the paths differ even where nothing is split.
        first, second = self._at(distance, 0, 1), self._at(distance, 1, 1, 2 * EPS)
        shaken = self._at(distance, 0, 1, JITTER * EPS)
        noises = [np.abs(x - y) / JITTER for x, y in zip(first, shaken, strict=True)]
        paths = [first, second]
        if distance.extrapolates:
            paths = [self._extrapolate(distance, *pair) for pair in enumerate(paths)]
        return list(map(Estimate.of, *paths, noises)), first

    def _extrapolate(self, distance: Distance, path: int, nearest: list[Array]) -> list[Array]:
        others = (self._at(distance, path, steps + 1) for steps in range(1, len(self.weights)))
        return [np.tensordot(self.weights, xs, 1) for xs in zip(nearest, *others, strict=True)]

    def _at(self, distance: Distance, path: int, steps: int, jitter: float = 0) -> list[Array]:
        size = distance.size * steps * (1, 1.4)[path]
        if distance.moves_inputs:
            return self._try(
                self._move_inputs(size, path),
                Trial(self.notes, Split(path, 0, 0, noise=jitter), jitter),
            )
        reach = 4 * distance.size if distance.extrapolates else 0
        split = Split(path, size, reach, distance.absolute)
        return self._try(self.arrays, Trial(self.notes, split, jitter))

    def _move_inputs(self, size: float, path: int) -> list[Array]:
        """The paths leave to opposite sides, so that they disagree at a kink."""
        arrays, active = list(self.arrays), np.flatnonzero(self.fallback.active)
        points, tangents = [arrays[at] for at in active], arrays[len(self.fallback.active) :]
        if self.fallback.directional and [x.shape for x in points] == [t.shape for t in tangents]:
            rates = (
                np.abs(t).max(initial=0) / _estimate_magnitude(x)
                for x, t in zip(points, tangents, strict=True)
            )
            rate = float(max(rates)) or 1
            moves = [t / rate for t in tangents]
        else:
            shared, own = np.random.default_rng(2), np.random.default_rng(path)
            moves = [
                _estimate_magnitude(x) * _signs(shared, x) * own.uniform(0.3, 1, x.shape)
                for x in points
            ]
        for at, move in zip(active, moves, strict=True):
            arrays[at] = arrays[at] + np.float64(-size if path else size) * move
        return arrays

    def _try(self, arrays: list[Array], trial: Trial) -> list[Array]:
        """A nearby point may lie outside the function's domain, which only spoils that trial."""
        try:
            results = trials.run(self.fallback.program, arrays, trial)
        except (np.linalg.LinAlgError, FloatingPointError, IndexError):
            results = []
        if [x.shape for x in results] == self.shapes:
            return results
        return [np.full(shape, np.nan) for shape in self.shapes]


def _estimate_magnitude(x: Array) -> float:
    sizes = np.abs(x[np.isfinite(x) & (x != 0)]).astype(float64)
    return float(np.median(sizes)) if sizes.size else 1.0


def _signs(rng: "np.random.Generator", x: Array) -> Array:
    angles = rng.uniform(0, 2 * np.pi, x.shape)
    return np.asarray(np.exp(1j * angles) if KIND[x.dtype] == "c" else np.sign(np.cos(angles)))
