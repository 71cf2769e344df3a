"""`pb.kernel` on the processor. tests/devices runs the same cases on GPUs."""

from types import SimpleNamespace

import numpy as np
import pytest
from kernel_cases import CASES, K, bins, close, documented, like, normal, row_norms, take

import pullback as pb


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(tier, case):
    case(pb.asarray)


def run(f, x=None):
    x = pb.ones(3) if x is None else x
    return pb.kernel(f)(x, grid=x.shape, out=like(x))


def test_the_documented_kernel_has_the_right_gradient(tier):
    f, x, rate = documented(), normal(3, 6, dtype=float), np.array([0.2, 0.5, 0.9])
    want = [
        [sum(r ** (t - s) * row[s] for s in range(t + 1)) for t in range(6)]
        for r, row in zip(rate, x, strict=True)
    ]
    close(f(x, rate), want)
    pb.testing.check_grads(f, (x, rate), order=2, modes=["rev"])
    pb.testing.check_grads(pb.jit(pb.vmap(f, (0, None))), (np.stack([x, -x]), rate), modes=["rev"])


def test_a_forward_rule_gives_both_modes(tier):
    f = pb.custom_jvp(row_norms)
    f.defjvp(lambda xs, ts: (y := f(*xs), pb.sum(xs[0] * ts[0], axis=1) / y))
    pb.testing.check_grads(f, (normal(3, 4, dtype=float),), order=2)


@pb.kernel
def _tangle(i, starts, at, x, y, total, sums):
    state = pb.ones((), x.dtype)
    for k in K.range(starts[i], starts[i + 1]):
        state[...] = pb.sin(state * x[k]) + y[at[k]]
        with K.when(x[k] > 0):
            sums[at[k]] += state * x[k]
    total[i + 1] = total[i] * state + K.max(y[j] * x[i] for j in K.range(y.shape[0]))


def tangle(x, y):
    starts, at = pb.asarray([0, 2, 2, 6]), pb.asarray([0, 2, 2, 1, 0, 2])
    return _tangle(starts, at, x, y, grid=3, out=(pb.Spec(4, x.dtype), like(y)))


@pb.kernel
def _stencil(i, j, u, out):
    out[i, j] = u[i - 1, j] * u[i, (j + 1) % u.shape[1]]


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (row_norms, [(3, 4)]),
        (pb.vmap(row_norms), [(2, 3, 4)]),
        (lambda x: take(x, pb.asarray([1, 1, -1])), [(4,)]),
        (lambda x: bins(pb.asarray([0, 2, 0]), x, 3), [(3,)]),
        (lambda u: _stencil(u, grid=u.shape, out=like(u)), [(3, 4)]),
        (tangle, [(6,), (3,)]),
        (pb.vmap(tangle, (0, None)), [(2, 6), (3,)]),
    ],
)
@pytest.mark.slow
def test_derivatives_need_no_rule(tier, f, shapes):
    pb.testing.check_grads(f, tuple(normal(*shape, dtype=float) for shape in shapes), order=2)


def test_a_kernel_on_a_tangent_names_the_remedy():
    linear, at = pb.custom_jvp(lambda x: take(x, at)), pb.asarray([1])
    linear.defjvp(lambda xs, ts: (linear(*xs), take(*ts, at)))
    with pytest.raises(TypeError, match=r"(?s)cannot transpose the kernel.*custom_vjp"):
        pb.grad(lambda x: pb.sum(linear(x)))(pb.ones(2))


def test_results_do_not_depend_on_the_threads():
    x, at = normal(3, 100_003), np.arange(100_003) % 7
    sums = np.zeros((3, 7), np.float32)
    for row, total in zip(x, sums, strict=True):
        np.add.at(total, at, row)  # in order
    for threads in (1, 3):
        with pb.config(threads=threads):
            close(pb.vmap(lambda x: bins(pb.asarray(at), x, 7))(x), sums, 0)
            close(row_norms(pb.asarray(x.T)), np.linalg.norm(x, axis=0))
            assert f"on {threads} threads" in repr(pb.explain(row_norms, x.T))


def test_blocks_may_end_within_a_row_of_the_grid():
    @pb.kernel
    def count(i, j, k, out):
        out[i, j, k] += 1 + k + 1000 * (j + 1000 * i)

    shape = 7, 61, 307
    i, j, k = np.indices(shape)
    close(count(grid=shape, out=pb.Spec(shape, pb.int64)), 1 + k + 1000 * (j + 1000 * i), 0)


def test_a_grid_of_one_point(tier):
    @pb.kernel
    def running(x, out):
        out[0] = x[0]
        for j in K.range(1, x.shape[0]):
            out[j] = out[j - 1] + x[j]

    close(running(x := normal(9), grid=(), out=like(x)), x.cumsum())


def test_kernels_of_one_name_and_line_do_not_share_code(tier):
    for op in ("add", "subtract"):
        for number in (0.0, -0.0, 2, 2.5):

            def f(i, x, out, op=op, number=number):
                out[i] = 1 / getattr(pb, op)(x[i], number)

            with np.errstate(divide="ignore"):
                want = 1 / getattr(np, op)(x := np.float32([-0.0, 1]), number)
            close(run(f, x), want)


def test_a_size_that_depends_on_data(tier):
    f = pb.jit(lambda x: row_norms(x[x[:, 0] > 0]))
    for x in (normal(9, 3), -np.ones((9, 3), np.float32)):
        close(f(x), np.linalg.norm(x[x[:, 0] > 0], axis=1))


def test_state_may_be_updated_from_itself():
    x, at = pb.arange(5000.0), pb.arange(4999, -1, -1)

    @pb.jit
    def flip():
        x[...] = take(x, at)

    for _ in range(3):
        flip()
    close(x, np.arange(5000)[::-1], 0)


def test_check_nans_names_the_line_in_the_kernel():
    def f(i, x, out):
        with K.when(x[i] > -2):
            out[i] = pb.sqrt(x[i])

    with pb.config(check_nans=True):
        close(run(f, pb.asarray([4.0, -3.0])), [2, 0])
        with pytest.raises(FloatingPointError, match=r"sqrt made a NaN.*pb.sqrt\(x\[i\]\)"):
            run(f, pb.asarray([4.0, -1.0]))


OUTSIDE, MISTAKES = pb.ones(3), []


def mistake(message, kind=TypeError):
    return lambda f: MISTAKES.append(pytest.param(f, kind, message, id=f.__name__))


@mistake(r"(?s)if x\[i\] > 0.*pb.kernel.when")
def python_if(i, x, out):
    if x[i] > 0:
        out[i] = 1


@mistake("pb.kernel.range")
def python_range(i, x, out):
    range(i)


@mistake("an input cannot be written")
def writing_an_input(i, x, out):
    x[i] += 1


@mistake("total is given a new value")
def carrying_a_number(i, x, out):
    total = 0
    for _ in K.range(3):
        total += 1
    out[i] = total


@mistake(r"counts\[1\] is given a new value")
def carrying_an_item(i, x, out):
    counts = [0, 0]
    for _ in K.range(3):
        counts[1] += 1
    out[i] = counts[1]


@mistake("best.value is given a new value")
def rebinding_an_attribute(i, x, out):
    best, other = SimpleNamespace(value=x[0]), x[i]
    with K.when(other > best.value):
        best.value = other
    out[i] = best.value


@mistake("power is given a new value")
def rebinding(i, x, out):
    power = x[i]
    for j in K.range(3):
        power = power * 2
        out[j] = power


@mistake("y is given a new value")
def rebinding_in_a_branch(i, x, out):
    y = x[i]
    with K.when(y < 0):
        y = 0
    out[i] = y


@mistake("escaped", RuntimeError)
def a_value_after_its_block(i, x, out):
    with K.when(i > 0):
        value = x[i]
    out[i] = value


@mistake("escaped", RuntimeError)
def python_sum(i, x, out):
    out[i] = sum(x[j] for j in K.range(3))


@mistake("did not run to its end")
def breaking(i, x, out):
    for _ in K.range(3):
        break


@mistake("cannot leave the block")
def returning_early(i, x, out):
    with K.when(i > 1):
        return
    out[i] = 1


@mistake("must store its results")
def returning_a_value(i, x, out):
    return x[i]


@mistake("from outside|as arguments")
def closing_over_a_tensor(i, x, out):
    for j in K.range(3):
        out[i] += OUTSIDE[j]


@mistake("from outside")
def writing_outside(i, x, out):
    OUTSIDE[...] = x[i]


@mistake("one element at a time")
def a_whole_array(i, x, out):
    out[i] = pb.sum(x)


@mistake("one integer for each axis", IndexError)
def a_slice(i, x, out):
    out[:] = 1


@mistake("an index must be an integer")
def a_float_index(i, x, out):
    out[i / 2] = 1


@mistake("only elementwise functions")
def a_library_loop(i, x, out):
    out[i] = pb.while_loop(lambda y: y < 9, lambda y: y * 2, x[i])


@mistake("complex")
def dropping_an_imaginary_part(i, x, out):
    out[i] = x[i] * 1j


@pytest.mark.parametrize(("f", "kind", "message"), MISTAKES)
def test_mistakes_raise_and_leave_no_trace_open(f, kind, message):
    with pytest.raises(kind, match=message):
        run(f)
    assert (OUTSIDE + 1).tolist() == [2, 2, 2]


def test_bad_calls():
    f = pb.kernel(lambda i, out: None)
    with pytest.raises(ValueError, match="negative"):
        f(grid=-1, out=pb.Spec(1))
    with pytest.raises(TypeError, match=r"pb\.Spec"):
        f(grid=1, out=pb.ones(1))
    with pytest.raises(ValueError, match="cannot name its sizes"):
        f(grid=1, out=pb.Spec("n"))
    with pytest.raises(TypeError, match="only works in a kernel"):
        K.range(3)


def test_a_write_to_an_element_of_an_element_lands(tier):
    @pb.kernel
    def fill(i, out):
        out[i][...] = i + 1

    assert fill(grid=3, out=pb.Spec(3, pb.int64)).tolist() == [1, 2, 3]
