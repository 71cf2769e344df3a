"""The composite rows of the table of operations: the checks too slow for `make test`."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import pullback as pb

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("", "operations")]
import test_table as table
from table_everyday import COMPOSITES


@table.rows(list(filter(table.is_differentiable, COMPOSITES)))
def test_second_derivatives(row):
    with pb.config(compile="never"):
        table.test_second_derivatives("never", row)


@table.rows(COMPOSITES)
def test_values_and_gradients_as_sizes_change(row):
    def both(*xs):
        y = row.f(*xs)
        if y.dtype.kind not in "fc":
            return y, ()
        return y, pb.grad(lambda xs: pb.sum(pb.real(row.f(*xs)) ** 2))(xs)

    rng, compiled = np.random.default_rng(0), pb.jit(both)
    for n in (6, 8, 11):
        xs = [
            rng.uniform(row.low, row.high, shape).astype(row.dtypes[-1]) for shape in row.shapes(n)
        ]
        xs = list(map(pb.asarray, xs))
        with pb.config(compile="never"):
            want = pb.realize(both(*xs))
        with pb.profile() as p:
            got = pb.realize(compiled(*xs))
        pb.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)
    assert p.traces == 0


def test_they_load_on_first_use():
    code = "import sys, pullback; assert not any('._extras' in x for x in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
