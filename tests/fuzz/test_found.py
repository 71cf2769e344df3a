"""The faults that random programs have found, each cut down and run between guard pages."""

import sys
from functools import partial

import numpy as np
import pytest
from guards import SIDES, guarded

import pullback as pb
from pullback import nn

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


def check(f, *arrays):
    with pb.config(compile="never"):
        want = np.asarray(f(*map(pb.asarray, arrays)))
    for side in SIDES:
        with guarded(side):
            np.testing.assert_array_equal(pb.jit(f)(*arrays), want, strict=True)


def test_a_prefetch_stays_within_the_table_of_offsets():
    def f(x, w):
        return pb.cumulative_sum(nn.conv1d(x, w.astype(x.dtype), padding=1), axis=1)

    check(f, whole(1, 49, 25), whole(8, 49, 3, dtype=np.uint32))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_a_pad_at_a_size_that_leaves_nothing_to_copy_raises(mode):
    padded = pb.compile(lambda x: pb.pad(x[1:], 1, mode), pb.Spec(("n",), pb.float32))
    np.testing.assert_array_equal(padded(x := whole(4)), np.pad(x[1:], 1, mode))
    with pb.config(compile="always"), pytest.raises(IndexError, match="size 0"):
        np.asarray(padded(whole(1)))


@pytest.mark.parametrize("steps", [(1, 5, 2, 3, 7), (2, -1, 3, -2, -5, 1), (-2, -3, -1, -4)])
def test_programs_that_differ_in_a_step_share_a_plan_safely(steps):
    def slices(x, step):
        return pb.sum(x.at[1:, ::step].set(x[:-1, ::step] * 2)[:, ::step] ** 2)

    for step in steps:
        for width in (1, 11, 12):
            check(partial(pb.grad(slices), step=step), whole(3, width + abs(step) - 1))
            check(partial(pb.grad(slices), step=step), whole(3, width))


def test_a_load_with_no_lane_in_use_reads_nothing():
    """The fault was in code for AVX2, for which test_instruction_sets runs this file."""
    check(lambda x: x.real.astype(pb.bfloat16), whole(6, 2, dtype=np.complex128))


def test_attention_whose_gradient_cancels_is_within_the_rounding_of_its_terms():
    q, ct = np.sign(whole(1645, 8) + 0.5) * 2, whole(1645, 6)
    k, v = whole(2, 8) / 4, whole(2, 6)
    slope = pb.jit(pb.grad(lambda k: pb.sum(nn.scaled_dot_product_attention(q, k, v) * ct)))(k)
    weights = np.exp(q.astype(float) @ k.T / 8**0.5)
    weights /= weights.sum(1, keepdims=True)
    pulled = ct @ v.T
    centre = (weights * pulled).sum(1, keepdims=True)
    want = (weights * (pulled - centre)).T @ q / 8**0.5
    terms = (weights * (abs(pulled) + abs(centre))).T @ abs(q) / 8**0.5
    assert (abs(np.asarray(slope) - want) <= np.finfo(np.float32).eps * terms).all()


def test_a_guess_that_only_the_layouts_refute_is_dropped():
    for channels, length in (7, 8), (6, 2), (5, 9):
        x, weight = whole(17, channels, length), whole(11, 2 * channels, 3)
        check(lambda x, weight: nn.conv1d(pb.concat([x, x], axis=1), weight, padding=1), x, weight)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("columns", [49, 65, 97])
def test_a_last_tile_that_steps_back_is_read_within_its_scratch(columns, dtype):
    check(pb.matmul, whole(12, 24, dtype=dtype), whole(24, columns, dtype=dtype))


def test_an_axis_of_a_named_size_is_rolled_when_it_is_empty():
    f = pb.compile(lambda x: pb.roll(x, 5, 0), pb.Spec(("n",)))
    assert f(pb.zeros(0)).shape == (0,)
    assert f(pb.arange(3.0)).tolist() == [1, 2, 0]


@pytest.mark.parametrize("step", [1, -1, 2])
@pytest.mark.parametrize(("filters", "width"), [(1, 5), (1, 40), (3, 40)])
def test_overlapping_windows_meet_a_filter_that_is_not_contiguous(filters, width, step):
    def f(x, w):
        return nn.conv1d(x, w[:, :, ::step])

    check(f, whole(1, 1, 200_000 // width), whole(filters, 1, width * abs(step)))


def test_a_matmul_is_stored_where_its_views_are_not_surely_affine():
    def f(x, w):
        rows = x.shape[0]
        return nn.conv1d(pb.concat([x, x])[rows : 9 - rows, None], w[:, None, : 4 - rows])

    x, w = whole(1, 50), whole(20, 3)
    compiled = pb.compile(f, pb.Spec(("n", "m")), pb.Spec((20, 3)))
    np.testing.assert_array_equal(compiled(x, w), f(pb.asarray(x), pb.asarray(w)))
