"""LAPACK counts in 32 bits, and its workspace queries overflow without saying so."""

import numpy as np
import pytest
from numerics import close
from spectra import draw

import pullback as pb
from pullback import linalg
from pullback._primitives.extern import choose_workspace, lapack
from pullback._primitives.linalg.decompositions import EIG, EIGH, SVD


def reduced(a):
    return linalg.svd(a, full_matrices=False)


def prepare(f, shape, dtype):
    """Compiles, which allocates no matrix."""
    pb.compile(f, pb.Spec(shape, dtype))


TOO_LARGE = [
    (linalg.svd, (26_754, 26_754), "float32"),
    (reduced, (30_000, 30_000), "float64"),
    (reduced, (60_000, 30_000), "float64"),
    (reduced, (23_200, 46_400), "float32"),
    (reduced, (20_724, 20_724), "complex64"),
    (linalg.pinv, (40_000, 40_000), "float32"),
    (linalg.eigh, (32_767, 32_767), "float32"),
    (linalg.eigh, (46_340, 46_340), "complex128"),
]


@pytest.mark.parametrize(("f", "shape", "dtype"), TOO_LARGE)
def test_a_workspace_that_overflows_is_refused(f, shape, dtype):
    with pytest.raises(ValueError, match=r"too large.*LAPACK counts to"):
        prepare(f, shape, dtype)


@pytest.mark.parametrize(
    ("f", "side"), [(linalg.svd, 26_753), (linalg.svdvals, 40_000), (linalg.eigh, 32_766)]
)
def test_the_largest_that_fit_are_accepted(f, side):
    prepare(f, (side, side), "float32")


@pytest.mark.parametrize(
    ("routine", "side", "option"), [(SVD, 26_754, "full"), (EIGH, 32_767, True)]
)
def test_the_numpy_tier_refuses_too(routine, side, option):
    with pytest.raises(ValueError, match="too large"):
        routine.compute(np.broadcast_to(np.float32(1), (side, side)), (), option)


def test_an_answer_that_overflowed_gives_way_to_the_minimum():
    assert [choose_workspace("qr", x, 100) for x in (3200.0, 7.0, -5e8, 2.0**31)] == [
        3200,
        100,
        100,
        100,
    ]


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["float64", "complex128"])))
def test_lapack_accepts_our_minimum(dtype):
    for m, n in (1, 1), (30, 30), (54, 30), (55, 30), (56, 30), (30, 50), (30, 200), (300, 2):
        a = draw((m, n), dtype)
        for mode in "values", "reduced", "full":
            size = SVD.min_workspaces(m, n, dtype, mode)[0]
            _, s, _, info = lapack("gesdd", dtype)(a, mode != "values", mode == "full", size)
            assert info == 0
            close(s, np.linalg.svdvals(a))
    a, evd = draw((30, 30), dtype), lapack("heevd" if dtype.kind == "c" else "syevd", dtype)
    for vectors in False, True:
        assert evd(a, vectors, lwork=EIGH.min_workspaces(30, 30, dtype, vectors)[0])[-1] == 0
    assert lapack("geev", dtype)(a, lwork=EIG.min_workspaces(30, 30, dtype, None)[0])[-1] == 0
