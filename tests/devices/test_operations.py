"""The table of operations on each GPU, against the references that the processor is held to."""

import functools
import itertools

import numpy as np
import pytest
import table_linalg
import table_spectral
import test_table as table
from checks import computed, on
from numerics import close, slope

import pullback as pb

REFUSAL = r'does not run on \w+, at .*\.py:\d+(?s:.*)\.to_device\("cpu"\)'
FACTORS = {row.name for row in (*table_linalg.ROWS, *table_spectral.ROWS)} - {"ruled"}
LACKING = {"webgpu": FACTORS - {"sqrtm_tangent"}, "cuda": set()}  # sqrtm runs on the host


def rows(selected):
    """A test for each row, whose computing a device must either do or refuse."""

    def decorate(test):
        @table.rows(selected)
        @functools.wraps(test)
        def each(device, row):
            with pb.config(device=device):  # for the tensors that the row makes
                if row.name not in LACKING[device]:
                    return test(device, row)
                with pytest.raises(NotImplementedError, match=REFUSAL):
                    test(device, row)

        return each

    return decorate


@rows(table.ROWS)
def test_values_and_types(device, row):
    cases = [(dtype, 67) for dtype in row.dtypes]
    cases += itertools.product(table.widest(row)[:1], (n for n in (0, 1) if n >= row.smallest))
    results, wanted = [], []
    for dtype, n in cases:
        arrays, fixed = table.sample(row, dtype, n)
        if row.special and n == 67:
            arrays = table.with_specials(arrays)
        results.append(row.f(*on(device, [*arrays, *fixed])))
        wanted.append(table.expected(row, arrays, fixed))
    for (dtype, n), got, want in zip(cases, computed(device, results), wanted, strict=True):
        table.assert_values(row, got, want, f"{dtype}, size {n}")


@rows([row for row in table.ROWS if table.is_differentiable(row) and not row.heavy])
def test_derivatives(device, row):
    p = table.Problem(row, table.widest(row)[0])
    xs, u, c, fixed = on(device, (p.xs, p.u, p.c, p.fixed))

    def f(xs):
        return row.f(*xs, *fixed)

    tangent, (cotangents,) = computed(device, (pb.jvp(f, (xs,), (u,))[1], pb.vjp(f, xs)[1](c)))
    shares = [slope(lambda s, i=i: p.at(s, u=p.only(i)), 1e-4) for i in range(len(xs))]
    close(tangent, sum(shares), 1e-7, 1e-7)
    for direction, cotangent, share in zip(p.u, cotangents, shares, strict=True):
        close(table.inner([cotangent], [direction]), table.inner([p.c], [share]), 1e-7, 1e-7)


@rows([row for row in table.ROWS if row.sizing is None and not row.heavy])
def test_vmap(device, row):
    samples = [table.sample(row, table.widest(row)[0], 5, seed) for seed in range(3)]
    columns = zip(*([*xs, *fixed] for xs, fixed in samples), strict=True)
    got = pb.vmap(row.f, -1)(*on(device, [np.stack(xs, -1) for xs in columns]))
    want = np.stack([table.expected(row, *sample) for sample in samples])
    table.assert_matches(computed(device, got), want, row.exact, "batched")
