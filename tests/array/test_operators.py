"""Operators: their types, their scalars, and their in-place forms."""

import itertools
import operator

import numpy as np
import pytest

import pullback as pb

COMPARISONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"]


def same(got, want):
    assert isinstance(got, pb.Tensor)
    np.testing.assert_array_equal(np.asarray(got), want, strict=True)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_operands_on_either_side(name):
    op, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    a, b = np.array([5, 2, 7], np.int16), np.array([[1], [3]], np.int8)
    for other in (b, 3, True, np.int32(2), [1, 2, 3]):
        same(op(pb.asarray(a), other), op(a, other))
        same(op(other, pb.asarray(a)), op(other, a))
    same(op(pb.asarray(a), pb.asarray(b)), op(a, b))
    x = pb.asarray(a)
    assert in_place(x, np.int64(2)) is x
    same(x, in_place(a, np.int64(2)))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (pb.int8, 0.5, pb.float32),
        (pb.bool, 2, pb.int64),
        (pb.float16, 0.1, pb.float16),
        (pb.float64, 1j, pb.complex128),
        (pb.int64, 1j, pb.complex64),
        (pb.float32, np.float64(2), pb.float64),
        (pb.int64, np.ones(1, np.float16), pb.float16),
        (pb.bfloat16, np.ones(1, np.float16), pb.float32),
    ],
)
def test_promotion(left, right, result):
    x = pb.ones(1, left)
    assert (x * right).dtype == (right * x).dtype == pb.multiply(x, right).dtype == result


def test_python_numbers_keep_their_precision():
    assert (pb.ones((), pb.float64) * 0.1).item() == 0.1
    assert (pb.ones((), pb.uint8) / 256).item() == 1 / 256
    with pytest.raises(OverflowError):
        pb.ones((), pb.uint8) + 256


@pytest.mark.parametrize("op", COMPARISONS)
def test_integer_comparisons_are_exact(op):
    signed = np.array([-1, 0, 2**24 + 1, 2**63 - 1])
    unsigned = np.array([[0], [2**63], [2**64 - 1], [2**63 - 1]], np.uint64)
    arrays = signed, unsigned, signed.astype(np.int8), unsigned.astype(np.uint8)
    for a, b in itertools.product(arrays, (*arrays, -1, 300, 2**64, -(2**70), 2.0**24)):
        same(op(pb.asarray(a), b), op(a, b))
        same(op(b, pb.asarray(a)), op(b, a))


@pytest.mark.parametrize("n", [-2, -1, 0, 1, 2, 3, 4, 0.5])
def test_powers_keep_their_special_cases(n):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-200, -1e200, 1e160, -3.0])
    with np.errstate(all="ignore"):
        want = np.array([base**n for base in x])  # NumPy's scalars call C's pow
    got = np.asarray(pb.asarray(x) ** n)
    np.testing.assert_allclose(got, want, rtol=5e-16, atol=5e-324)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_integer_powers():
    x = np.array([-3, 0, 7], np.int32)
    same(pb.asarray(x) ** 37, x**37)
    with pytest.raises(ValueError, match="power -1"):
        pb.asarray(x) ** -1


def test_in_place_operators_keep_the_type_and_shape():
    x = pb.ones(2, pb.uint8)
    for error, statement in [
        (TypeError, "x += 0.5"),
        (TypeError, "x /= 2"),
        (TypeError, "x -= pb.ones(2, pb.int8)"),
        (ValueError, "x *= pb.ones((3, 2), pb.uint8)"),
    ]:
        with pytest.raises(error, match="in-place"):
            exec(statement, {"x": x, "pb": pb})
    same(x, np.ones(2, np.uint8))


def test_other_objects_get_their_turn():
    class Other:
        def __radd__(self, x):
            return "mine"

    x = pb.ones(2)
    assert x + Other() == "mine"
    assert operator.eq(x, None) is False and x != "text"
    with pytest.raises(TypeError, match="unsupported operand"):
        x - None
    assert {x: 1}[x] == 1 and pb.ones(2) not in {x}


@pytest.mark.parametrize(
    ("error", "expression", "message"),
    [
        (ValueError, "x + v", "add: the shapes (2, 3) and (2,)"),
        (ValueError, "x > v", "greater: the shapes (2, 3) and (2,)"),
        (ValueError, "x @ x", "matmul: the inner sizes differ: (2, 3) @ (2, 3)"),
        (ValueError, "x @ 2", "matmul: both sides need an axis"),
        (ValueError, "x.sum(2)", "sum: axis 2 is out of bounds for shape (2, 3)"),
        (ValueError, "x.mean((0, -2))", "mean: (0, -2) repeats an axis"),
        (TypeError, "x.max(0.5)", "max: an axis must be an integer"),
        (ValueError, "x[:0].argmax()", "argmax: the shape (0, 3) has no elements"),
        (ValueError, "x.reshape(4, -1)", "reshape: cannot turn the shape (2, 3) into (4, -1)"),
        (ValueError, "x.reshape(-2, -3)", "reshape: the shape (-2, -3) has a negative size"),
        (ValueError, "x.transpose(0)", "transpose: (0,) does not reorder"),
        (ValueError, "pb.stack([x, v])", "stack: the shapes (2, 3) and (2,) differ"),
        (ValueError, "pb.vstack([x, v])", "vstack: cannot join (2, 3) and (1, 2)"),
        (ValueError, "pb.concat([])", "concat: needs at least one tensor"),
        (ValueError, "pb.split(x, 2, 1)", "split: cannot cut axis 1 of (2, 3) into 2"),
        (ValueError, "pb.squeeze(x, 0)", "squeeze: axis 0 of shape (2, 3)"),
        (ValueError, "pb.pad(x, -1)", "pad: a width in -1 is negative"),
        (ValueError, "pb.pad(x, [1, 2, 3])", "pad: pad_width of shape (3,)"),
        (ValueError, "pb.quantile(x, 1.01)", "quantile: q must be from 0 to 1"),
        (ValueError, "pb.repeat(v, [2, -1])", "repeat: a count is negative"),
        (ValueError, "pb.bincount([1, -1])", "bincount: there is a negative value"),
        (ValueError, "pb.topk(v, 3)", "topk: cannot take 3 elements"),
        (ValueError, "pb.zeros((2**40, 2**40))", "zeros: the shape (1099511627776, "),
        (ValueError, "pb.ones(-1)", "ones: the shape (-1,) has a negative size"),
        (ValueError, "pb.eye(2**40)", "eye: the shape"),
        (ValueError, "pb.tile(x, 2**60)", "tile: the shape"),
        (ValueError, "pb.arange(pb.inf)", "arange: cannot count"),
        (ValueError, "pb.zeros(1, device='tpu')", "zeros: there is no device 'tpu'"),
        (TypeError, "pb.zeros(2.0)", "zeros: a size must be an integer"),
        (TypeError, "pb.zeros(2, str)", "tensors cannot hold"),
        (TypeError, "pb.asarray(['a'])", "cannot make a tensor from a list"),
        (TypeError, "x & x", "bitwise_and: not defined for float32"),
        (TypeError, "x * 1j < 0", "less: not defined for complex64"),
        (ValueError, "bool(x)", "bool() needs a tensor with one element"),
        (MemoryError, "np.asarray(pb.zeros(2**50) + 1)", ""),
    ],
)
def test_errors_name_the_operation(error, expression, message):
    with pytest.raises(error) as caught:
        eval(expression, {"pb": pb, "np": np, "x": pb.ones((2, 3)), "v": pb.ones(2)})
    assert str(caught.value).startswith(message)


def test_one_line_meets_many_numbers_and_types():
    """A line remembers the last number that it used."""
    for number in (0.1, 0.1, 0.0, -0.0, 1, 1.0, 0.1):
        for dtype in (np.float32, np.float64, np.float64, np.complex64):
            found = np.asarray(pb.ones(2, dtype=dtype) * number)
            expected = np.ones(2, dtype) * number
            assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize(
    "text",
    [
        "x - tenths",
        "x * [1e300, 1e-300, 0.1j]",
        "x == tenths",
        "xp.greater(tuple(tenths), x)",
        "xp.append(x, tenths)",
        "xp.where(x > 0, tenths, x)",
        "xp.clip(x, tenths, 1)",
        "xp.dot(tenths, x * [1, 0, 0])",
        "xp.isin(x, tenths)",
        "xp.searchsorted(x, tenths)",
        "xp.searchsorted(tenths, x, side='right')",
        "xp.digitize(x, tenths)",
        "xp.setdiff1d([0.1, 0.7], x)",
        "xp.cov(x[:2], tenths[:2])",
    ],
)
def test_a_list_of_floats_keeps_its_precision_beside_float64(text):
    tenths = [0.1, 0.2, 0.3]
    got, want = (
        eval(text, {"xp": xp, "x": xp.asarray(np.array(tenths)), "tenths": tenths})
        for xp in (pb, np)
    )
    np.testing.assert_allclose(np.asarray(got), want, rtol=1e-14, strict=True)
