"""One step of each method. A state has a row for the solution, and may have one for a probe."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._ir.program import Program
from pullback._primitives.higher_order import types_of
from pullback._solvers.implicit import DenseInverse, attach, find_jacobian
from pullback._solvers.pure import bind, to_program
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor


class System(NamedTuple):
    """`slope(t, state)`, for a state that is a list of vectors, and what comes with it."""

    slope: Callable[[Tensor, list[Tensor]], list[Tensor]]
    measure: Callable[[list[Tensor], list[Tensor], list[Tensor]], Tensor]  # error, before, after
    program: Program  # of the solution's own slope
    closure: Sequence[Tensor]


class Trial(NamedTuple):
    state: list[Tensor]
    slopes: list[Tensor]
    error: Tensor  # at most 1 if the step is accurate enough
    powers: list[Tensor]  # the solution's change within the step, by powers of its share from 1


def mix(weights: Sequence[Any], vectors: Sequence[Tensor]) -> Any:
    terms = [float(w) * v for w, v in zip(weights, vectors, strict=False) if w]
    return sum(terms[1:], terms[0])


def _mix_states(weights: Sequence[Any], states: Sequence[list[Tensor]]) -> list[Tensor]:
    return [mix(weights, rows) for rows in zip(*states, strict=True)]


# Dormand and Prince's pair of orders 5 and 4. Its last stage is the first of the next step.
STAGES = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
# Shampine's interpolant adds this mix times (s (1 - s))^2 to Hermite's cubic.
BUMP = [-12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072]
BUMP += [701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423]


def step_dormand_prince(
    system: System, t: Tensor, h: Tensor, old: Any, slopes: Any, _: Any
) -> Trial:
    dt, ks = pb.astype(h, old[0].real.dtype), [slopes]
    for weights in STAGES:
        new = [y + dt * k for y, k in zip(old, _mix_states(weights, ks), strict=True)]
        ks.append(system.slope(t + min(round(sum(weights), 15), 1) * h, new))
    error = system.measure([dt * k for k in _mix_states(ERROR, ks)], old, new)
    own = [k[0] for k in ks]
    change, first, last, bump = mix(STAGES[-1], own), own[0], own[-1], mix(BUMP, own)
    powers = first, 3 * change - 2 * first - last + bump, first + last - 2 * (change + bump), bump
    return Trial(new, ks[-1], error, [dt * x for x in powers])


# Radau IIA of order 5 is collocation at these shares of a step.
NODES = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
TO_POWERS = np.linalg.inv(NODES[:, None] ** np.arange(1, 4))  # from the changes at the nodes
TO_SLOPES = (np.arange(1, 4) * NODES[:, None] ** np.arange(3)) @ TO_POWERS
NEWTON_STEPS = 7


def _diagonalize() -> tuple[float, complex, Any]:
    """A real basis in which `TO_SLOPES` is a number and a rotation (Butcher, 1976)."""
    values, vectors = np.linalg.eig(TO_SLOPES)
    real, pair = np.argmin(abs(values.imag)), np.argmin(values.imag)
    turned = vectors[:, pair] / vectors[2, pair]
    basis = np.stack([(vectors[:, real] / vectors[2, real]).real, turned.real, turned.imag], 1)
    return float(values[real].real), complex(values[pair]), basis


REAL, PAIR, BASIS = _diagonalize()
TO_BASIS = np.linalg.inv(BASIS)


def _miss(slope: Callable[..., Tensor], t: Tensor, h: Tensor, y: Tensor, z: Any) -> list[Tensor]:
    """By how much the polynomial through the changes `z` misses the equation, at each node."""
    dt = pb.astype(h, y.dtype)
    triples = zip(NODES.tolist(), z, TO_SLOPES, strict=True)
    return [dt * slope(t + node * h, y + own) - mix(row, z) for node, own, row in triples]


def _collocate(
    program: Program, z: Tensor, t: Tensor, h: Tensor, y: Tensor, *closure: Tensor
) -> Any:
    return pb.stack(_miss(bind(program, closure), t, h, y, pb.unstack(z)))


class _Newton:
    """Simplified Newton iterations, with the Jacobian at the start of the step."""

    def __init__(self, jacobian: Tensor, dt: Tensor) -> None:
        eye = pb.eye(len(jacobian), dtype=jacobian.dtype)
        shifted, turn = PAIR.real * eye - dt * jacobian, PAIR.imag * eye
        paired = pb.concat([pb.concat([shifted, turn], 1), pb.concat([-turn, shifted], 1)])
        matrices = REAL * eye - dt * jacobian, paired
        self.first, self._rest = (pb.linalg.inv(x, check=False) for x in matrices)

    def correct(self, misses: list[Tensor]) -> list[Tensor]:
        first, *rest = (mix(row, misses) for row in TO_BASIS)
        parts = self.first @ first, *pb.unstack((self._rest @ pb.concat(rest)).reshape(2, -1))
        return [mix(row, parts) for row in BASIS]


def step_radau(system: System, t: Tensor, h: Tensor, old: Any, slopes: Any, guess: Any) -> Trial:
    """`guess(share)` extrapolates the solution's change. The stages get implicit derivatives."""
    dt, fixed = pb.astype(h, old[0].dtype), [x.detach() for x in old]
    at, closure = t.detach(), [x.detach() for x in system.closure]
    slope, y = bind(system.program, closure), fixed[0]
    newton = _Newton(find_jacobian(lambda y: slope(at, y), y), dt)

    def iterate(state: Any) -> Any:
        count, z, before, _ = state
        change = newton.correct(_miss(slope, at, h, y, z))
        z = [a + b for a, b in zip(z, change, strict=True)]
        size = pb.sqrt(sum(system.measure([x], [y], [y + z[2]]) ** 2 for x in change) / 3)
        rate = pb.where(count == 0, 0.9, size / before)
        is_done = (size == 0) | ((rate < 1) & (size * rate <= 0.01 * (1 - rate))) | (size < 1e-3)
        return pb.where(rate < 1, count + 1, NEWTON_STEPS), z, size, is_done

    start = 0, [guess(node).detach() for node in NODES.tolist()], pb.ones_like(dt), False
    _, z, _, is_done = pb.while_loop(lambda s: (s[0] < NEWTON_STEPS) & ~s[3], iterate, start)
    inputs = pb.stack([pb.where(is_done, x, 0) for x in z]), t, h, old[0], *system.closure
    equation = to_program(_collocate, (system.program,), types_of(map(read, inputs)))
    inverse = DenseInverse("solve_ivp", check=False)
    stages = [list(pb.unstack(attach("solve_ivp", equation, inverse, inputs[0], inputs[1:])))]
    if len(old) > 1:  # the probe's equation is linear, and only its error matters
        stages.append([pb.zeros_like(y)] * 3)
        for _ in range(2):
            triples = zip(NODES.tolist(), z, stages[1], TO_SLOPES, strict=True)
            misses = [
                dt * system.slope(at + node * h, [y + own, fixed[1] + v])[1] - mix(row, stages[1])
                for node, own, v, row in triples
            ]
            stages[1] = [a + b for a, b in zip(stages[1], newton.correct(misses), strict=True)]
    new = [x + own[2] for x, own in zip(old, stages, strict=True)]
    # The polynomial's slope at the start, against the equation's, with its stiff parts damped.
    pairs = zip(slopes, stages, strict=True)
    errors = [newton.first @ (dt * k - mix(TO_POWERS[0], own)) for k, own in pairs]
    error = pb.where(is_done, system.measure(errors, old, new), 10.0)
    return Trial(new, system.slope(t + h, new), error, [mix(row, stages[0]) for row in TO_POWERS])
