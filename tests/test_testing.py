import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.testing import assert_close, check_grads

X = np.array([0.3, -1.2, 2.0])
Z = X + 1j * X[::-1]


def test_assert_close_accepts():
    assert_close(pb.asarray(X), X + 1e-9)
    assert_close({"a": [pb.ones(2), None], "b": "x"}, {"b": "x", "a": [[1, 1], None]})
    assert_close(pb.asarray([np.inf, np.nan]), [np.inf, np.nan], equal_nan=True)
    assert_close(pb.asarray(X, dtype=pb.bfloat16), X, check_dtype=False)
    assert_close(pb.asarray(Z), Z * 1.01, rtol=0.02)
    assert_close(pb.zeros((0, 2)), np.zeros((0, 2), np.float32))
    assert_close(pb.asarray(10), 11, atol=1)
    assert_close(pb.asarray([True]), [True])


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (X, X + np.array([1e-5, 1e-3, 0]), r"2 of 3 elements .* at \(1,\), is -1.2 and not -1.199"),
        (Z, Z.conj(), "3 of 3"),
        (np.nan, np.nan, "is nan"),
        (1e300, np.inf, "not inf"),
        (np.int64(2**60), np.int64(2**60 + 1), "1 of 1"),
        (np.uint8(0), np.uint8(1), "1 of 1"),
        (np.ones(2), 1.0, r"shapes differ: \(2,\) and \(\)"),
        (X.astype(np.float32), X, "types differ: float32 and float64"),
        ({"a": [0, 1]}, {"a": [0, 2]}, r"at \['a', 1\]"),
        ({"a": 1}, {"b": 1}, "trees differ"),
        ([None], [1], "expected None"),
        ([1], [None], "1 is not None"),
        ("a", "b", "'a' is not 'b'"),
    ],
)
def test_assert_close_refuses(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)


def test_assert_close_sees_a_missing_parameter_on_either_side():
    layer = nn.Linear(2, 2)
    other = pb.tree.map(lambda x: x + 0, layer)
    assert_close(layer, other)
    other.bias = None
    for pair in [(layer, other), (other, layer)]:
        with pytest.raises(AssertionError, match="bias"):
            assert_close(*pair)


def with_slope(f, slope):
    f = pb.custom_jvp(f)
    f.defjvp(lambda xs, ts: (f(*xs), slope(*xs) * ts[0]))
    return f


@pytest.mark.parametrize("x", [X, Z, X.astype(np.float32), Z.astype(np.complex64), 0.7])
def test_check_grads_accepts_right_derivatives(x):
    check_grads(lambda x: (pb.sin(x), pb.abs(x) * x), (x,), order=2)


def test_check_grads_takes_trees_and_leaves_them_alone():
    layer, x = nn.Linear(3, 2, dtype=pb.float64), pb.asarray(X)
    layer.bias.requires_grad_(False)

    def f(layer, given):
        given["x"] *= given["n"]
        return {"y": pb.tanh(layer(given["x"])), "index": pb.argmax(given["x"])}

    check_grads(f, (layer, {"x": x, "n": 2, "name": "text"}))
    assert x.tolist() == X.tolist()


@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize(
    "slope", [lambda x: 1.001 * pb.cos(x), lambda x: pb.conj(pb.cos(x)), lambda x: x * np.nan]
)
def test_check_grads_finds_a_wrong_slope(slope, mode):
    wrong = with_slope(pb.sin, slope)
    with pytest.raises(AssertionError, match=rf"{mode}\(f\) in args\[1, 'z'\]"):
        check_grads(lambda x, d: x + wrong(d["z"]), (X, {"z": Z}), modes=[mode])


@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_check_grads_finds_a_wrong_second_derivative(mode):
    f = with_slope(pb.sin, lambda x: pb.stop_gradient(pb.cos(x)))
    check_grads(f, (X,), modes=[mode])
    with pytest.raises(AssertionError, match=rf"{mode}\({mode}\(f\)\)"):
        check_grads(f, (X,), order=2, modes=[mode])


def test_check_grads_tells_the_adjoint_from_the_transpose():
    def turn(factor):
        f = pb.custom_vjp(lambda z: 1j * z)
        f.defvjp(lambda z: (1j * z, None), lambda _, g: (factor * g,))
        return f

    check_grads(turn(-1j), (Z,), modes=["rev"])
    with pytest.raises(AssertionError):
        check_grads(turn(1j), (Z,), modes=["rev"])


@pytest.mark.parametrize(
    ("f", "args", "options", "message"),
    [
        (pb.sin, X, {}, "must be a tuple"),
        (pb.sin, (1,), {}, "floating value"),
        (pb.argmax, (X,), {}, "floating value"),
        (pb.sin, (X.astype(np.float16),), {}, "half types"),
        (pb.sin, (X,), {"order": 0}, "at least 1"),
        (pb.sin, (X,), {"modes": ()}, "modes"),
        (pb.sin, (X,), {"modes": "rev"}, "modes"),
    ],
)
def test_check_grads_refuses_to_check_nothing(f, args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_grads(f, args, **options)
