"""A hierarchical model, sampled by the No-U-Turn Sampler on many chains at once.

Eight schools each measured the effect of coaching, with a known error (Rubin, 1981). The model
takes their true effects from one normal distribution, whose mean and spread are unknown too. The
sampler is written for one chain; `vmap` runs many, and `jit` makes them all one native call.
The result is checked against the exact posterior, which is an integral over the spread alone.
"""

import argparse
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.distributions import HalfCauchy, Normal, biject_to

EFFECTS = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])
NAMES = ["mean", "spread", *(f"school {letter}" for letter in "ABCDEFGH")]
PRIOR_SCALE = 5.0

MAX_DEPTH = 8  # a path has fewer than 2 ** this many steps
DIVERGENT = 1000.0  # a rise of the energy that shows that the integrator has failed
TARGET = 0.9  # the acceptance rate that the step size is tuned for
TOLERANCE = 5.0  # standard errors

Density = Callable[[pb.Tensor], pb.Tensor]

# The model. Its ten coordinates are unbounded, and of about unit scale.

SPREAD_PRIOR = HalfCauchy(np.float64(PRIOR_SCALE))
TO_SPREAD = biject_to(SPREAD_PRIOR.support)


def unpack(z: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor, pb.Tensor]:
    """The mean, the spread and the true effects. Scaling offsets by the spread avoids a funnel."""
    mean, spread = PRIOR_SCALE * z[0], TO_SPREAD(z[1])
    return mean, spread, mean + spread * z[2:]


def log_posterior(z: pb.Tensor) -> pb.Tensor:
    _, spread, effects = unpack(z)
    standard = Normal(0.0, np.float64(1))
    return (
        standard.log_prob(z[0])
        + SPREAD_PRIOR.log_prob(spread)
        + TO_SPREAD.log_abs_det_jacobian(z[1], spread)
        + standard.log_prob(z[2:]).sum()
        + Normal(effects, ERRORS).log_prob(EFFECTS).sum()
    )


# The sampler: Hoffman and Gelman (2014), with multinomial sampling and without recursion.


class Point(NamedTuple):
    position: pb.Tensor
    momentum: pb.Tensor
    log_density: pb.Tensor
    gradient: pb.Tensor

    @property
    def energy(self) -> pb.Tensor:
        return pb.sum(self.momentum**2) / 2 - self.log_density


class Path(NamedTuple):
    first: Point
    last: Point  # the end at which it grows
    pick: pb.Tensor  # one of its positions, drawn by their weights
    log_weight: pb.Tensor
    momenta: pb.Tensor  # their sum
    acceptance: pb.Tensor  # summed over its steps
    steps: pb.Tensor
    ended: pb.Tensor  # by a U-turn or a divergence


def choose(condition: pb.Tensor, a, b):
    return pb.tree.map(lambda x, y: pb.where(condition, x, y), a, b)


def happens(log_chance: pb.Tensor) -> pb.Tensor:
    return -pb.random.exponential(dtype=pb.float64) < log_chance


def is_u_turn(first: pb.Tensor, last: pb.Tensor, momenta: pb.Tensor) -> pb.Tensor:
    return (pb.sum(first * momenta, axis=-1) <= 0) | (pb.sum(last * momenta, axis=-1) <= 0)


def leapfrog(density: Density, point: Point, step: pb.Tensor) -> Point:
    momentum = point.momentum + step / 2 * point.gradient
    position = point.position + step * momentum
    log_density, gradient = pb.value_and_grad(density)(position)
    return Point(position, momentum + step / 2 * gradient, log_density, gradient)


def extend(density: Density, start: Point, energy: pb.Tensor, step: pb.Tensor, count) -> Path:
    """Up to `count` steps on from `start`, checked for U-turns in every aligned run of 2 ** k."""
    lengths = 2 ** pb.arange(1, MAX_DEPTH)

    def advance(state):
        path, firsts, sums = state  # for the open run of each length: its first momentum, and sum
        point = leapfrog(density, path.last, step)
        gain = pb.nan_to_num(energy - point.energy, nan=-math.inf)
        log_weight = pb.logaddexp(path.log_weight, gain)
        opens, closes = (path.steps % lengths == 0)[:, None], (path.steps + 1) % lengths == 0
        firsts = pb.where(opens, point.momentum, firsts)
        sums = pb.where(opens, 0, sums) + point.momentum
        path = path._replace(
            last=point,
            pick=pb.where(happens(gain - log_weight), point.position, path.pick),
            log_weight=log_weight,
            momenta=path.momenta + point.momentum,
            acceptance=path.acceptance + pb.exp(pb.minimum(gain, 0)),
            steps=path.steps + 1,
            ended=pb.any(closes & is_u_turn(firsts, point.momentum, sums)) | (gain < -DIVERGENT),
        )
        return path, firsts, sums

    empty = Path(start, start, start.position, -math.inf, 0 * start.momentum, 0.0, 0, False)
    runs = pb.zeros((MAX_DEPTH - 1, len(start.position)), dtype=pb.float64)
    return pb.while_loop(
        lambda state: (state[0].steps < count) & ~state[0].ended, advance, (empty, runs, runs)
    )[0]


def transition(density: Density, position: pb.Tensor, step: pb.Tensor):
    """Double a path until it turns back. Gives a position on it, and the acceptance rate."""
    momentum = pb.random.normal(position.shape, dtype=pb.float64)
    start = Point(position, momentum, *pb.value_and_grad(density)(position))

    def double(path: Path) -> Path:
        forward = pb.random.bernoulli(0.5)
        end = choose(forward, path.last, path.first)
        new = extend(density, end, start.energy, pb.where(forward, step, -step), path.steps + 1)
        first, last = choose(forward, (path.first, new.last), (new.last, path.last))
        moves, momenta = happens(new.log_weight - path.log_weight), path.momenta + new.momenta
        return Path(
            first,
            last,
            pick=pb.where(moves & ~new.ended, new.pick, path.pick),
            log_weight=pb.logaddexp(path.log_weight, new.log_weight),
            momenta=momenta,
            acceptance=path.acceptance + new.acceptance,
            steps=path.steps + new.steps,
            ended=new.ended | is_u_turn(first.momentum, last.momentum, momenta),
        )

    path = Path(start, start, position, 0.0, momentum, 0.0, 0, False)
    path = pb.while_loop(lambda path: (path.steps < 2**MAX_DEPTH - 1) & ~path.ended, double, path)
    return path.pick, path.acceptance / path.steps


def run_chain(density: Density, position: pb.Tensor, warmup: int, draws: int) -> pb.Tensor:
    """Tune the step size by dual averaging for `warmup` transitions, and then keep `draws`."""

    def advance(state, n):
        position, shortfall, log_step, log_average = state
        step = pb.exp(pb.where(n <= warmup, log_step, log_average))
        position, acceptance = transition(density, position, step)
        shortfall = shortfall + (TARGET - acceptance - shortfall) / (n + 10)
        log_step = -20 * pb.sqrt(n) * shortfall
        log_average = log_average + pb.where(n <= warmup, n**-0.75, 0) * (log_step - log_average)
        return (position, shortfall, log_step, log_average), position

    numbers = pb.arange(1, warmup + draws + 1, dtype=pb.float64)
    return pb.scan(advance, (position, 0.0, math.log(0.1), 0.0), numbers)[1][warmup:]


def sample(chains: int, warmup: int, draws: int) -> np.ndarray:
    """The quantities in `NAMES`, by chain and draw."""

    def chain(start: pb.Tensor) -> pb.Tensor:
        return pb.column_stack(pb.vmap(unpack)(run_chain(log_posterior, start, warmup, draws)))

    return np.asarray(pb.jit(pb.vmap(chain))(pb.random.normal((chains, 10), dtype=pb.float64)))


def exact_means() -> np.ndarray:
    """Given the spread, all else is normal. What remains is one integral, done by NumPy alone."""
    # The half-Cauchy prior is uniform in this angle.
    spread = PRIOR_SCALE * np.tan((np.arange(4000) + 0.5) / 4000 * np.pi / 2)[:, None]
    variances = ERRORS**2 + spread**2
    precision = np.sum(1 / variances, axis=1, keepdims=True) + PRIOR_SCALE**-2
    mean = np.sum(EFFECTS / variances, axis=1, keepdims=True) / precision
    misfit = np.sum(EFFECTS**2 / variances + np.log(variances), axis=1, keepdims=True)
    evidence = np.exp((precision * mean**2 - misfit) / 2) / np.sqrt(precision)
    effects = mean + spread**2 / variances * (EFFECTS - mean)
    return np.average(np.hstack([mean, spread, effects]), axis=0, weights=evidence[:, 0])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=32, help="their scatter gives the errors")
    parser.add_argument("--warmup", type=int, default=500, help="transitions that tune each chain")
    parser.add_argument("--draws", type=int, default=1000, help="samples from each chain")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    for name, least in {"chains": 16, "warmup": 1, "draws": 1, "seed": 0}.items():
        if not least <= getattr(options, name) <= 100_000:
            parser.error(f"--{name} must be from {least} to 100000")

    pb.random.seed(options.seed)
    by_chain = sample(options.chains, options.warmup, options.draws).mean(axis=1)
    found, exact = by_chain.mean(axis=0), exact_means()
    errors = by_chain.std(axis=0, ddof=1) / math.sqrt(options.chains)
    print("posterior mean   sampled         exact")
    for row in zip(NAMES, found, errors, exact, strict=True):
        print("{:14} {:7.3f} +- {:.3f} {:6.3f}".format(*row))
    if not np.all(np.abs(found - exact) < TOLERANCE * errors):
        sys.exit(f"error: a mean is more than {TOLERANCE:g} standard errors from the exact one")
    print(f"all agree within {TOLERANCE:g} standard errors")


if __name__ == "__main__":
    main()
