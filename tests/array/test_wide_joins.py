"""Joining many operands, which skips the graph where it can, against NumPy and a few operands."""

import numpy as np
import pytest

import pullback as pb

COUNT = 100
JOINS = {
    "stack": lambda xp, xs: xp.stack(xs),
    "stack_inside": lambda xp, xs: xp.stack(xs, 1),
    "stack_last": lambda xp, xs: xp.stack(xs, -1),
    "concat": lambda xp, xs: xp.concat(xs),
    "concat_last": lambda xp, xs: xp.concat(xs, axis=-1),
    "concat_flat": lambda xp, xs: xp.concat(xs, axis=None),
    "vstack": lambda xp, xs: xp.vstack(xs),
    "hstack": lambda xp, xs: xp.hstack(xs),
    "column_stack": lambda xp, xs: xp.column_stack(xs),
    "asarray": lambda xp, xs: xp.asarray(xs),
}


def arrays(*shape):
    return list(np.random.default_rng(0).normal(size=(COUNT, *shape)).astype(np.float32))


@pytest.mark.parametrize("shape", [(3,), (2, 3), (0, 2)])
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_computed_lazy_and_foreign_operands(join, shape):
    xs = arrays(*shape)
    want, tensors = join(np, xs), list(map(pb.asarray, xs))
    for operands in (tensors, xs, tensors[:50] + xs[50:], [*tensors[:-1], tensors[-1] * 1]):
        np.testing.assert_array_equal(join(pb, operands), want, strict=True)
    np.testing.assert_array_equal(pb.jit(lambda xs: join(pb, xs))(tensors), want, strict=True)


def test_the_result_is_a_copy():
    xs = arrays(3)
    joined, first = pb.stack(xs), xs[0].copy()
    xs[0][:] = 0
    assert joined[0].tolist() == first.tolist()


def test_operands_of_any_length():
    xs = [np.arange(n % 7) for n in range(COUNT)]
    np.testing.assert_array_equal(pb.concat(xs), np.concatenate(xs), strict=True)


@pytest.mark.parametrize("asked", [None, pb.int8, pb.float16, pb.float64, pb.bool])
@pytest.mark.parametrize("other", [pb.int64, pb.float64, pb.bfloat16, pb.bool])
def test_types_are_as_for_two_operands(other, asked):
    pair = [pb.asarray([300.7, -1.5]), pb.realize(pb.asarray([1e6 + 1, 0]).astype(other))]
    few, many = (pb.stack(pair * n, dtype=asked) for n in (1, COUNT))
    assert (many.dtype, many.tolist()) == (few.dtype, few.tolist() * COUNT)


@pytest.mark.parametrize("odd", [[(3, 3), (1, 3)], [(2, 4)], [(2,)], [(2, 3, 1)], [()]])
def test_shapes_that_differ(odd):
    xs = arrays(2, 3) + [np.zeros(shape, np.float32) for shape in odd]
    for axis in (0, 1, 2):
        with pytest.raises(ValueError, match="stack: the shapes"):
            pb.stack(xs, axis)


def test_derivatives_pass_through():
    tensors = [pb.asarray(x).requires_grad_() for x in arrays(3)]
    pb.sum(pb.stack(tensors) * pb.arange(COUNT)[:, None]).backward()
    assert [x.grad.tolist() for x in tensors] == [[n] * 3 for n in range(COUNT)]
