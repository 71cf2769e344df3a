"""`scan`, `while_loop` and `cond`."""

import tracemalloc

import numpy as np
import pytest
from numerics import close, line_of, normal, numeric_grad, same

import pullback as pb
from pullback import nn, optim

pytestmark = pytest.mark.usefixtures("tier")


class Box(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = pb.asarray(value, dtype=pb.float64)


def scan_times(n, body, init):
    return pb.scan(lambda c, _: (body(c), None), init, length=n)[0]


def while_times(n, body, init):
    return pb.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, body(c[1])), (0, init))[1]


both_loops = pytest.mark.parametrize("times", [scan_times, while_times])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_scan_over_trees_and_its_gradient(length, reverse):
    def step(xp, w, carry, x):
        h = xp.tanh(w @ carry["h"] + x[0]) * x[1]
        return {"n": carry["n"] + 1, "h": h}, h * carry["n"]

    def real(w, h, xs):
        init = {"h": h, "n": 0}
        carry, ys = pb.scan(lambda c, x: step(pb, w, c, x), init, (xs, xs[:, 0]), reverse=reverse)
        return pb.sum(carry["h"]) + pb.sum(ys * xs)

    def plain(w, h, xs):
        carry, total = {"h": h, "n": 0}, 0
        for x in xs[::-1] if reverse else xs:
            carry, y = step(np, w, carry, (x, x[0]))
            total += y @ x
        return carry["h"].sum() + total

    args = [normal(0, 2, 2), normal(1, 2), normal(2, length, 2)]
    value, gradients = pb.value_and_grad(real, (0, 1, 2))(*args)
    close(value, plain(*args))
    for i, gradient in enumerate(gradients):
        want = numeric_grad(lambda x, i=i: plain(*args[:i], x, *args[i + 1 :]), args[i])
        close(gradient, want, atol=1e-8)


@pytest.mark.slow
def test_higher_derivatives_of_a_scan_that_keeps_its_products():
    def step(w, h, x):
        return pb.sin(w @ pb.tanh(w @ h + x)) * (x @ w)

    def scanned(w, h, xs):
        return pb.sum(pb.scan(lambda h, x: (step(w, h, x), None), h, xs)[0])

    def unrolled(w, h, xs):
        for x in xs:
            h = step(w, h, x)
        return pb.sum(h)

    args, every = (normal(0, 3, 3), normal(1, 3), normal(2, 4, 3)), (0, 1, 2)
    for outer in pb.jacfwd, pb.jacrev:
        for inner in every:
            got, want = (outer(pb.grad(f, inner), every)(*args) for f in (scanned, unrolled))
            for pair in zip(got, want, strict=True):
                close(*pair)


def test_a_body_is_not_unrolled():
    calls = []
    total = scan_times(1000, lambda c: calls.append(1) or c + 1, pb.zeros(()))
    assert total.item() == 1000 and len(calls) == 1


@both_loops
@pytest.mark.parametrize("dtype", ["int32", "uint8", "float16", "float64", "complex128"])
def test_a_scalar_carry_takes_the_type_of_the_body(times, dtype):
    x = pb.asarray(np.array(3, dtype))
    start = 1 if x.dtype.kind in "iu" else 0.1

    def in_place(total):
        total += x
        return total

    for body in (lambda total: total + x, in_place):
        same(times(2, body, start), start + np.array(3, dtype) + np.array(3, dtype))


@both_loops
def test_a_scalar_carry_is_a_tensor_to_a_body_that_needs_one(times):
    x = pb.asarray(np.float64(1))
    same(times(2, lambda c: c.sum() + x, 0.1), np.float64(0.1) + 1 + 1)
    same(times(2, lambda c: c + 0.5, 0), np.float32(1))
    same(times(2, lambda c: 7, pb.zeros((), dtype=pb.float16)), np.float16(7))


@both_loops
def test_a_carry_must_stay_what_it_is(times):
    x = pb.zeros(2)
    for body, error, message in [
        (lambda c: c[0], TypeError, r"float32\[2\] becomes float32\[\]"),
        (lambda c: c > 0, TypeError, r"float32\[2\] becomes bool\[2\]"),
        (lambda c: None, TypeError, "the carry: .* None"),
    ]:
        with pytest.raises(error, match=message):
            times(2, body, x)
    with pytest.raises(ValueError, match="the trees differ"):
        times(2, lambda c: {"b": c["a"]}, {"a": x})
    with pytest.raises(TypeError, match="'left' and then 'right'"):
        times(2, lambda c: (c[0], "right"), (x, "left"))


@both_loops
def test_a_constant_carry_may_shrink(times):
    assert times(2, lambda c: c[1:] + 1, pb.zeros(5)).tolist() == [2, 2, 2]
    assert times(2, lambda c: c[:1], pb.ones(2)).tolist() == [1]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"scan: needs one length.*\(2,\), \(3,\)"):
        pb.scan(lambda c, x: (c, x), 0, (pb.ones(2), pb.ones(3)))
    with pytest.raises(ValueError, match="scan: needs one length"):
        pb.scan(lambda c, x: (c, x), 0)
    with pytest.raises(TypeError, match="scan: length must be an integer"):
        pb.scan(lambda c, x: (c, x), 0, length=2.0)
    with pytest.raises(TypeError, match="scan: the function must return a pair"):
        pb.scan(lambda c, x: c, 0, length=2)
    with pytest.raises(TypeError, match=r"while_loop: the condition .* bool\[2\]"):
        pb.while_loop(lambda c: c > 0, lambda c: c, pb.ones(2))
    with pytest.raises(TypeError, match=r"cond: the branches give float32\[2\] and float32\[3\]"):
        pb.cond(True, lambda: pb.ones(2), lambda: pb.ones(3))
    with pytest.raises(TypeError, match=r"cond: .* 'yes' and then 'no'"):
        pb.cond(False, lambda: "yes", lambda: "no")


@both_loops
@pytest.mark.parametrize("n", [0, 3])
def test_writes_to_the_carry_act_as_in_a_python_loop(times, n):
    def handed_on(c):
        c += 1
        return c

    def dropped(c):
        c += 1
        return c * 2

    for body in (handed_on, dropped):
        start, plain_start = pb.asarray([1.0, 2.0]), np.array([1, 2], "float32")
        plain = plain_start
        for _ in range(n):
            plain = body(plain)
        same(times(n, body, start), plain)
        same(start, plain_start)


@both_loops
def test_a_carry_that_is_also_closed_over_is_one_tensor(times):
    x, seen = pb.asarray(1.0), pb.asarray(0.0)

    def body(c):
        x[...] *= 2
        seen[...] += c
        return c

    assert (times(3, body, x).item(), x.item(), seen.item()) == (8, 8, 14)
    with pytest.raises(ValueError, match="more than one way"):
        times(3, lambda c: body(c) + 1, x)


@pytest.mark.parametrize("style", ["closed", "carried", "passed to jit"])
def test_training_inside_scan_equals_a_python_loop(style):
    batches = normal(3, 4, 5, 2).astype("float32")

    def setup():
        pb.random.seed(0)
        model = nn.Linear(2, 1)
        return model, optim.SGD(model, lr=0.1, momentum=0.5)

    def step(model, x):
        loss, grads = pb.value_and_grad(lambda m: pb.mean((m(x) - 1) ** 2))(model)
        optimizer.step(grads)
        return loss

    def epoch(model):
        if style == "carried":
            return pb.scan(lambda m, x: (m, step(m, x)), model, batches)[1]
        return pb.scan(lambda _, x: (None, step(model, x)), None, batches)[1]

    plain, optimizer = setup()
    losses = [step(plain, pb.asarray(x)).item() for x in (*batches, *batches)]
    model, optimizer = setup()
    run = pb.jit(epoch) if style == "passed to jit" else epoch
    close(np.concatenate([run(model), run(model)]), losses, rtol=1e-5)
    close(model.weight, np.asarray(plain.weight), rtol=1e-5)


@both_loops
def test_a_replaced_attribute_is_carried(times):
    closed, carried = Box(1), Box(1)
    read_closed = pb.jit(lambda: closed.value + 0)

    def body(box):
        closed.value = read_closed() * 2
        box.value = box.value + closed.value
        return box

    result = times(3, body, carried)
    assert (closed.value.item(), carried.value.item(), result.value.item()) == (8, 15, 15)
    assert pb.jit(read_closed)().item() == 8


@both_loops
def test_a_python_attribute_cannot_depend_on_a_loop_or_a_branch(times):
    box = Box(0)
    box.position = 0

    def advance(x):
        box.position += 1
        return x

    with pytest.raises(TypeError, match=r"`position` of a Box.*make it a tensor"):
        times(2, advance, pb.ones(()))
    with pytest.raises(TypeError, match=r"cond: .*`position`"):
        pb.cond(False, advance, abs, pb.ones(()))
    assert box.position == 0
    pb.cond(False, advance, advance, pb.ones(()))
    times(2, lambda x: box.eval() and x, pb.ones(()))
    assert (box.position, box.training) == (1, False)


def test_a_parameter_may_be_both_carried_and_stacked():
    p = nn.Parameter(pb.ones(2))
    (a, b), ys = pb.scan(lambda c, _: ((p, p), p), (pb.zeros(2), pb.zeros(2)), length=3)
    same(pb.stack([a, b, *ys]), np.ones((5, 2), "float32"))


def test_the_test_of_a_while_loop_may_write_state():
    tests = pb.asarray(0)

    def going(x):
        tests[...] += 1
        return x < 8

    assert pb.while_loop(going, lambda x: x * 2, 1).item() == 8
    assert tests.item() == 4


def power_by_loop(x, n):
    return while_times(n, lambda c: c * x, pb.ones_like(x))


def forward(f):
    return lambda x: pb.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("outer", [pb.grad, forward])
@pytest.mark.parametrize("inner", [pb.grad, forward])
def test_while_loop_at_second_order(outer, inner):
    close(outer(inner(lambda x: power_by_loop(x, 5)))(1.5), 20 * 1.5**3)


def test_reverse_mode_through_any_number_of_trips():
    def logistic_flow(rate, x, n):
        return while_times(n, lambda c: c + 1e-3 * rate * c * (1 - c), x)

    gradient = pb.jit(pb.grad(logistic_flow, (0, 1)))
    for n in (0, 1, 1023, 1024, 1025, 2500):
        x, by_rate, by_start = 0.1, 0.0, 1.0
        for _ in range(n):
            growth = 1 + 2e-3 * (1 - 2 * x)
            by_rate, by_start = by_rate * growth + 1e-3 * x * (1 - x), by_start * growth
            x += 2e-3 * x * (1 - x)
        close(gradient(2.0, 0.1, pb.asarray(n)), [by_rate, by_start])


def test_reverse_mode_with_a_carry_too_large_to_keep_every_step():
    x = np.linspace(0.1, 1, 20_000)
    value, want = x, 1
    for _ in range(100):
        value, want = np.sin(value), want * np.cos(value)
    close(pb.grad(lambda x: pb.sum(while_times(100, pb.sin, x)))(x), want)


def test_while_loops_of_different_lengths_under_vmap():
    xs, ns = np.array([1.5, -2.0, 0.5, 3.0]), np.array([3, 0, 7, 1])
    close(pb.vmap(power_by_loop)(xs, ns), xs**ns)
    want = ns * xs ** (ns - 1.0)
    close(pb.vmap(pb.grad(power_by_loop))(xs, ns), want)
    close(pb.grad(lambda x: pb.sum(pb.vmap(power_by_loop)(x, ns)))(xs), want)
    close(pb.vmap(power_by_loop, (None, 0))(xs[0, ...], ns), xs[0] ** ns)
    assert pb.vmap(power_by_loop)(xs[:0], ns[:0]).tolist() == []


def test_a_finished_element_does_not_read_past_the_end():
    def total_from(start):
        table = pb.asarray([1, 2, 4, 8])
        body = lambda c: (c[0] + 1, c[1] + table[c[0]])  # noqa: E731
        return pb.while_loop(lambda c: c[0] < 4, body, (start, 0))[1]

    assert pb.vmap(total_from)(pb.asarray([0, 3, 9])).tolist() == [15, 8, 0]


def test_an_untaken_branch_never_raises():
    table = pb.asarray([1.0, 2.0, 3.0])

    def lookup(table, i):
        return pb.cond(i < 3, lambda: table[i], lambda: -1.0)  # read

    assert lookup(table, pb.asarray(7)).item() == pb.jit(lookup)(table, pb.asarray(7)).item() == -1
    each = pb.vmap(lookup, (None, 0))
    assert each(table, pb.asarray([7, 1, 9])).tolist() == [-1, 2, -1]
    assert each(table, pb.asarray([7, 8, 9])).tolist() == [-1, -1, -1]
    assert pb.grad(lambda t: pb.sum(each(t, pb.asarray([7, 1, 9]))))(table).tolist() == [0, 1, 0]
    with pytest.raises(IndexError, match=line_of("read")):
        each(table, pb.asarray([7, -4, 1])).tolist()


def test_an_untaken_branch_neither_hangs_nor_spoils_a_gradient():
    def doublings(x):
        return pb.cond(x > 0, lambda: pb.while_loop(lambda c: c < 9, lambda c: 2 * c, x), lambda: x)

    assert pb.vmap(doublings)(pb.asarray([-1.0, 3.0, 0.0])).tolist() == [-1, 12, 0]

    def loss(w, x):
        return pb.cond(x[0] > 0, lambda: pb.log(x) @ w, lambda: 0.0)

    xs = np.array([[1.0, 2.0], [-1.0, 0.0], [3.0, 4.0]])
    close(pb.grad(lambda w: pb.sum(pb.vmap(loss, (None, 0))(w, xs)))(np.ones(2)), np.log([3, 8]))


@pytest.mark.parametrize("taken", [True, False])
def test_only_the_taken_branch_writes(taken):
    a, b, box = pb.zeros(2), pb.zeros(2), Box(1)

    def yes(x):
        a[0] = 1
        box.value = box.value + 1
        x += 5

    def no(x):
        b[1] = 2

    operand = pb.zeros(())
    pb.cond(taken, yes, no, operand)
    got = a.tolist(), b.tolist(), box.value.item(), operand.item()
    assert got == (([1, 0], [0, 0], 2, 5) if taken else ([0, 0], [0, 2], 1, 0))


def test_branches_that_write_one_tensor_by_different_names():
    x = pb.zeros(())
    step = pb.jit(lambda y, p: pb.cond(p, lambda: y.__iadd__(1), lambda: x.__iadd__(10)))
    step(x, pb.asarray(True))
    step(x, pb.asarray(False))
    assert x.item() == 11


def test_a_number_takes_the_type_of_the_other_branch():
    x = pb.asarray(np.float64(2))
    same(pb.cond(x < 0, lambda: x, lambda: 0.1), np.float64(0.1))
    same(pb.cond(x > 0, lambda: 1, lambda: 0.5), np.float32(1))


def test_the_tape_of_a_while_loop_follows_a_named_size():
    def f(x):
        return pb.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, pb.sin(c[1])), (0, x))[
            1
        ].sum()

    x, slope = np.full(1 << 18, 0.5), pb.compile(pb.grad(f), pb.Spec(("n",), pb.float64))
    tracemalloc.start()
    with pb.config(compile="never"):
        found = np.asarray(slope(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, np.cos([0.5, np.sin(0.5), np.sin(np.sin(0.5))]).prod())
    assert peak < 200 * x.nbytes
