"""Fit the rates of a stiff reaction to noisy measurements.

Robertson's three rates span nine orders of magnitude, so it takes an implicit integrator. The
least-squares solver differentiates through that, and the whole fit is one native call.
"""

import argparse
import sys

import numpy as np

import pullback as pb

RATES = np.array([0.04, 3e7, 1e4])
TIMES = np.logspace(-4, 4, 40)
UNITS = np.array([[1], [1e-4], [1]])  # the second species is scarce, and is measured more finely


def slope(t, y, k):
    decay, pairing, return_ = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return pb.stack([return_ - decay, decay - pairing - return_, pairing])


def simulate(rates):
    settings = {"method": "Radau", "t_eval": TIMES, "args": (rates,), "rtol": 1e-6, "atol": 1e-10}
    return (
        pb.integrate.solve_ivp(slope, (0, TIMES[-1]), np.array([1.0, 0, 0]), **settings).y / UNITS
    )


def fit(measured, guess):
    """The logarithms of the rates, and their covariance for noise of size 1."""
    found = pb.optimize.least_squares(lambda p: simulate(pb.exp(p)) - measured, pb.log(guess))
    return found.x, pb.linalg.inv(found.jac.T @ found.jac)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.005, help="of each measurement")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    noise = np.random.default_rng(options.seed).normal(0, options.noise, (3, len(TIMES)))
    logs, covariance = map(np.asarray, pb.jit(fit)(simulate(RATES) + noise, RATES * [3, 0.2, 4]))
    errors = options.noise * np.sqrt(np.diag(covariance))
    for true, found, error in zip(RATES, np.exp(logs), errors, strict=True):
        print(f"true {true:9.3g}   fitted {found:9.4g} +- {error:.1%}")
    if not (abs(logs - np.log(RATES)) < 4 * errors + 1e-5).all():
        sys.exit("a rate is more than four standard errors from the truth")
    print("each rate is within four standard errors of the truth")


if __name__ == "__main__":
    main()
