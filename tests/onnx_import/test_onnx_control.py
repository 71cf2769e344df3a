"""If, Loop and Scan, taken by Python and compiled."""

import numpy as np
import pytest
from onnx_text import loaded

import pullback as pb

X = np.float32([1, 2])


@pytest.fixture(params=[lambda f: f, pb.jit], ids=["eager", "jit"])
def transform(request):
    return request.param


def test_if(transform):
    model = loaded("""(float[2] x) => (y) <float zero = {0}, int64[1] first = {0}> {
        total = ReduceSum(x)
        test = Greater(total, zero)
        axes = Add(first, first)
        y = If(test) <
            then_branch = yes () => (z) <float[2] w = {2, 3}> {
                a = Mul(x, w)
                z = Unsqueeze(a, axes)
            },
            else_branch = no () => (z) <float[1, 2] w = {5, 7}> {z = Sub(x, w)}>
    }""")
    assert [transform(model)(x)[0].tolist() for x in (X, -X)] == [[[2, 6]], [[-6, -9]]]
    assert transform(pb.vmap(model))(np.stack([X, -X]))[0].tolist() == [[[2, 6]], [[-6, -9]]]
    grads = transform(pb.grad(lambda m, x: pb.sum(m(x)[0])))(model, X)
    assert sorted(np.ravel(g).tolist() for g in pb.tree.leaves(grads)) == [[0, 0], [1, 2]]


def doubling(limit, test, again):
    return loaded(f"""(float[2] x, int64 given) => (y, rows)
        <float[2] w = {{2, 2}}, float most = {{20}}, int64 three = {{3}}, bool yes = {{1}},
         int64 endless = {{9223372036854775807}}> {{
            y, rows = Loop({limit}, {test}, x)
            <body = step (i, on, old) => (again, new, float[2] row) {{
                new = Mul(old, w)
                row = Identity(old)
                total = ReduceSum<keepdims = 0>(new)
                again = {again}
            }}>
        }}""")


@pytest.mark.parametrize(
    ("limit", "test", "again", "given", "steps"),
    [
        ("three", "yes", "Identity(on)", 0, 3),
        ("three", '""', "Greater(total, most)", 0, 3),
        ("given", "yes", "Identity(on)", 4, 4),
        ("given", "yes", "Identity(on)", 0, 0),
        ("given", "yes", "Less(total, most)", 2, 2),
        ("endless", "yes", "Less(total, most)", 0, 3),
        ('""', "yes", "Less(i, given)", 4, 5),
    ],
)
def test_loop(transform, limit, test, again, given, steps):
    model, given = doubling(limit, test, again), np.array(given)
    y, rows = transform(model)(X, given)
    np.testing.assert_array_equal(y, X * 2**steps)
    np.testing.assert_array_equal(rows, X * 2.0 ** np.arange(steps)[:, None])
    grads = transform(pb.grad(lambda m, x, n: sum(map(pb.sum, m(x, n)))))(model, X, given)
    np.testing.assert_allclose(grads.w, X * sum(k * 2.0 ** (k - 1) for k in range(steps + 1)))


def test_a_loop_over_an_axis_is_traced_once():
    model = loaded("""(float[n, 2] x) => (y, rows) <float[2] start = {0, 0}, int64 first = {0}> {
        shape = Shape(x)
        n = Gather(shape, first)
        y, rows = Loop(n, "", start) <body = step (i, on, old) => (on, new, new) {
            row = Gather(x, i)
            new = Add(old, row)
        }>
    }""")
    compiled = pb.compile(model, *model.input_specs.values())
    with pb.profile() as profile:
        for n in (3, 500):
            x = np.arange(2 * n, dtype=np.float32).reshape(n, 2)
            np.testing.assert_array_equal(compiled(x)[1], x.cumsum(0))
    assert profile.traces == 0


def test_a_loop_that_fills_a_sequence(transform):
    model = loaded("""(float[2] x) => (y, seq(float[2]) parts) <int64 count = {3}> {
        none = SequenceEmpty()
        parts = Loop(count, "", none) <body = step (i, on, old) => (on, new) {
            factor = Cast<to = 1>(i)
            part = Mul(x, factor)
            new = SequenceInsert(old, part)
        }>
        y = ConcatFromSequence<axis = 0>(parts)
    }""")
    y, parts = transform(model)(X)
    assert y.tolist() == [0, 0, 1, 2, 2, 4]
    assert [part.tolist() for part in parts] == [[0, 0], [1, 2], [2, 4]]


def test_scan(transform):
    model = loaded("""(float[2] start, float[2, n] x) => (total, sums) {
        total, sums = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (old, column) => (new, new) {new = Add(old, column)}>
    }""")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    sums = transform(model)(X, x)[1]
    np.testing.assert_array_equal(sums, X[:, None] + x[:, ::-1].cumsum(1)[:, ::-1])
    slope = transform(pb.grad(lambda x: pb.sum(model(X, x)[1])))(pb.asarray(x))
    assert slope.tolist() == [[1, 2, 3]] * 2


def test_optional_and_sequence_inputs(transform):
    model = loaded("""(seq(float[n]) xs, optional(float[2]) extra) => (y) <int64 at = {0}> {
        first = SequenceAt(xs, at)
        has = OptionalHasElement(extra)
        y = If(has) <then_branch = yes () => (z) {e = OptionalGetElement(extra)  z = Add(first, e)},
                     else_branch = no () => (z) {z = Identity(first)}>
    }""")
    assert transform(model)([X, X[:1]])[0].tolist() == [1, 2]
    assert transform(model)([X], X)[0].tolist() == [2, 4]


def test_branches_of_different_lengths():
    model = loaded(
        """(float[n, 2] x, bool test) => (float[m, 2] y) {
            y = If(test) <
                then_branch = twice () => (float[a, 2] z) { z = Concat <axis = 0> (x, x) },
                else_branch = once () => (float[b, 2] w) { w = Neg(x) }
            >
        }"""
    )
    run = pb.compile(model, pb.Spec(("n", 2), pb.float32), pb.Spec((), pb.bool))
    slope = pb.jit(pb.grad(lambda x, test: pb.sum(model(x, test)[0])))
    for x in (np.float32([[1, 2]]), np.float32([[1, 2], [3, 4], [5, 6]])):
        for test, y, factor in ((True, np.concatenate([x, x]), 2), (False, -x, -1)):
            np.testing.assert_array_equal(run(x, np.array(test))[0], y, strict=True)
            np.testing.assert_array_equal(slope(x, np.array(test)), np.full_like(x, factor))
