"""Find the conductivities inside a plate from the temperatures of a few of its points.

Linear finite elements on triangles give a sparse system, which conjugate gradients solve. The
misfit's gradient costs one more solve, however many conductivities there are.
"""

import argparse
import sys

import numpy as np

import pullback as pb

PATCHES = 4  # along each side; each has one conductivity


def make_mesh(side):
    """The points of the unit square, and its triangles."""
    points = np.stack(np.mgrid[: side + 1, : side + 1], -1).reshape(-1, 2) / side
    a = np.arange(len(points)).reshape(side + 1, -1)[:-1, :-1].ravel()
    b = a + side + 1
    return points, np.concatenate([np.stack([a, b, b + 1], 1), np.stack([a, b + 1, a + 1], 1)])


def make_solver(side):
    """A function from the conductivities to the temperatures inside, for three heatings."""
    points, triangles = make_mesh(side)
    corners, area = points[triangles], 0.5 / side**2
    edges = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
    stiffness = edges @ edges.mT / (4 * area)
    patches = (corners.mean(1) * PATCHES).astype(int) @ [PATCHES, 1]
    is_inside = ((points > 0) & (points < 1)).all(1)  # the edge is held at zero
    numbers = np.where(is_inside, np.cumsum(is_inside) - 1, -1)[triangles]
    rows, columns = np.broadcast_arrays(numbers[:, :, None], numbers[:, None, :])
    kept, (x, y) = (rows >= 0) & (columns >= 0), points[is_inside].T
    heat = 2 * area * np.stack([1 + 0 * x, 10 * (x - 0.5), 10 * (y - 0.5)], 1)
    owners = np.broadcast_to(patches[:, None, None], kept.shape)[kept]

    def solve(conductivities):
        entries = conductivities[owners] * stiffness[kept]  # those at one place add up
        matrix = pb.sparse.coo_array((entries, (rows[kept], columns[kept])), shape=(len(x), len(x)))
        return pb.linalg.cg(matrix.tocsr(), heat, rtol=1e-10)

    return solve


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=24, help="elements along each side")
    options = parser.parse_args(argv)
    solve, rng = make_solver(options.side), np.random.default_rng(0)
    # With a conductivity of 1 throughout, a Fourier series gives the greatest temperature.
    hottest = pb.max(solve(pb.ones(PATCHES**2, pb.float64))[:, 0]).item()
    print(f"a uniform plate reaches {hottest:.5f}; the exact value is 0.07367")
    true = rng.uniform(0.5, 2, PATCHES**2)
    sensors = rng.choice((options.side - 1) ** 2, min(60, (options.side - 1) ** 2), replace=False)
    measured = solve(pb.asarray(true))[sensors]

    def misfit(logs):
        return pb.sum((solve(pb.exp(logs))[sensors] - measured) ** 2) / pb.sum(measured**2)

    found = pb.optimize.minimize(misfit, np.zeros(PATCHES**2), tol=1e-9)
    error = np.max(abs(np.exp(found.x) / true - 1))
    print(f"after {found.nit.item()} steps, each conductivity is within {error:.1e} of the truth")
    if error > 1e-3 or abs(hottest - 0.07367) > 0.5 / options.side**2:
        sys.exit("that is too far")


if __name__ == "__main__":
    main()
