"""Loops over a few vectors, whose last may repeat steps, and the convolutions that have them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pullback as pb
from pullback import nn

RNG = np.random.default_rng(0)


def draw(*shape):
    """Small integers, so that every order of a sum gives the same."""
    return RNG.integers(-4, 5, shape).astype("float32")


def convolve(x, weight, stride, padding, groups):
    x = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    view = sliding_window_view(x, weight.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    view = view.reshape(len(x), groups, -1, *view.shape[2:])
    y = np.einsum("bgihwkl,goikl->bgohw", view, weight.reshape(groups, -1, *weight.shape[1:]))
    return y.reshape(len(x), -1, *y.shape[3:])


def test_one_program_serves_rows_of_any_length():
    def f(x):
        return sum(x[:, at : x.shape[1] - 4 + at] * (at + 1) for at in range(4))[:, :-1]

    jitted = pb.jit(f)
    for length in (33, 20, 19, 5, 6, 12, 13, 14, 21, 22, 70):
        np.testing.assert_array_equal(jitted(x := draw(20_000, length)), f(x))


SPILLING = {
    "differences": lambda xp, x: x[:, 1:] - x[:, :-1],
    "turned": lambda xp, x: x[:, ::-1] * xp.roll(x, 1, 1),
    "padded": lambda xp, x: xp.pad(x, ((0, 0), (1, 2))),
    "outer": lambda xp, x: x[:, :3, None] * x[:, None, :],
    "rolled outer": lambda xp, x: x[:, :3, None] * xp.roll(x, 2, 1)[:, None, :],
    "beside another": lambda xp, x: xp.concat([x[:, ::-1] * 2, xp.tile(x, (1, 4))], axis=1),
    "above another": lambda xp, x: xp.concat([x[:, ::-1] * 2, x[:9]]),
}


@pytest.mark.parametrize("name", SPILLING)
@pytest.mark.parametrize("width", [3, 6, 7, 11])
def test_a_short_row_leaves_its_neighbours_whole(name, width):
    f, x = SPILLING[name], draw(90_001, width)
    np.testing.assert_array_equal(pb.jit(lambda x: f(pb, x))(x), f(np, x))


def test_an_update_in_place_repeats_no_step():
    x = pb.asarray(before := draw(30_000, 15))

    @pb.jit
    def step():
        x[:, 1:14] += 1

    step()
    before[:, 1:14] += 1
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "groups"),
    [
        ((8, 48, 14, 14), (48, 1, 7, 7), 1, 48),
        ((6, 32, 27, 29), (32, 1, 3, 3), 2, 32),
        ((6, 16, 19, 19), (48, 1, 3, 3), 1, 16),  # each channel spreads to a few
        ((1, 24, 5, 5), (64, 24, 3, 3), 2, 1),  # so few places that the windows are copied
        ((2, 24, 3, 3), (80, 12, 3, 3), 1, 2),
    ],
)
def test_convolutions_and_their_adjoints(image, kernel, stride, groups):
    settings = stride, kernel[-1] // 2

    @pb.jit
    def run(x, weight, cotangent):
        y, pull = pb.vjp(lambda x, w: nn.conv2d(x, w, None, *settings, 1, groups), x, weight)
        return y, *pull(cotangent)

    x, dx, weight, dweight = draw(*image), draw(*image), draw(*kernel), draw(*kernel)
    cotangent = draw(*(expected := convolve(x, weight, *settings, groups)).shape)
    y, of_x, of_weight = (np.asarray(z, float) for z in run(x, weight, cotangent))
    np.testing.assert_array_equal(y, expected)
    assert np.vdot(of_x, dx) == np.vdot(
        cotangent, convolve(dx.astype(float), weight, *settings, groups)
    )
    moved = convolve(x, dweight, *settings, groups).astype(float)
    assert np.vdot(of_weight, dweight) == np.vdot(cotangent, moved)
