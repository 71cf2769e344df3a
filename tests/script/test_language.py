"""Scripts give what Python gives."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import pullback as pb

CASES = []
WEIGHTS = np.array([0.5, -1.0, 2.0])


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def case(*arguments):
    return lambda f: CASES.append(pytest.param(f, arguments, id=f.__name__)) or f


@case(normal(30), 5)
def relax(u, steps):
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            u[i] = 0.5 * (u[i - 1] + u[i + 1])
        if np.abs(u).max() < 1e-9:
            break
    return np.sum(u * u)


@case(normal(12))
def insertion_sort(a):
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key
    return a[::2]


@case(np.sort(normal(40)), np.float64(0.3))
def bisect(a, x):
    low, high = 0, len(a)
    while True:
        if low >= high:
            return low
        middle = (low + high) // 2
        if a[middle] < x:
            low = middle + 1
        else:
            high = middle


@case(normal(7, 7) + 4 * np.eye(7), normal(7))
def eliminate(a, b):
    n = len(b)
    for k in range(n):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        b[k], b[pivot] = b[pivot], b[k]
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :, k:] -= np.outer(factors, a[k, k:])
        b[k + 1 :] -= factors * b[k]
    for k in reversed(range(n)):
        b[k] = (b[k] - a[k, k + 1 :] @ b[k + 1 :]) / a[k, k]
    return b


@case(np.array([0, 2, 2, 5]), np.array([1, 3, 0, 1, 2]), normal(5), normal(4))
def sparse_product(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        row = slice(starts[i], starts[i + 1])
        y[i] = values[row] @ x[columns[row]]
    return y


@case(np.array([1, 2, 3, 2, 1, 4]), np.array([2, 3, 1, 4]))
def edit_distance(s, t):
    table = np.zeros((len(s) + 1, len(t) + 1), np.int32)
    table[:, 0], table[0] = np.arange(len(s) + 1), np.arange(len(t) + 1)
    for i, a in enumerate(s, 1):
        for j, b in enumerate(t, 1):
            table[i, j] = min(
                table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + (a != b)
            )
    return table[-1, -1]


@case(normal(20), 7)
def swapped_buffers(old, steps):
    new = old.copy()
    for _ in range(steps):
        new[1:-1] = old[1:-1] + 0.2 * np.diff(old, 2)
        old, new = new, old
    return old - 2 * new


@case(normal(6, 4))
def views_share_memory(a):
    flat, column, turned = a.reshape(-1), a[:, 1], a.T
    column *= 2
    flat[5] = 7
    for row in a:
        row -= row.mean()
    turned[0, ::2] += column[1::2]
    return flat, column


@case(normal(9), normal(9))
def zipped_with_else(a, b):
    total = 0
    for x, y in zip(a, b[::-1], strict=True):
        if x < 0:
            continue
        if y > 5:
            break
        total += math.hypot(x, y) if 0 < y < 1 or not x > 1 else math.exp(-x)
    else:
        total = -total
    return total


@dataclass
class Body:
    place: object
    speed: object

    def move(self, dt):
        self.speed = self.speed - dt * np.sin(self.place)
        self.place += dt * self.speed


@case(normal(3))
def objects_and_containers(x):
    body, state = Body(x * WEIGHTS, np.zeros(3)), {"time": 0.0}
    for dt in [0.1, 0.2]:
        for _ in range(20):
            body.move(dt)
            state["time"] += dt
    return body.place, state["time"]


@case(normal(4))
def a_list_unrolls_its_loop(x):
    powers = []
    for i in range(4):
        powers.append(x**i * (1, 2, 3, 4)[i])
    return np.stack(powers), sum(x[i] * i for i in range(4)), [2 * v for v in x][1]


@case(normal(10))
def windows(x):
    total = np.zeros(2)
    for i in range(len(x) - 1):
        total = np.tanh(np.array([[1.0, 2.0], [0.5, -1.0]]) @ x[i : i + 2] + total)
    return total


@case(np.arange(5, dtype=np.float32), np.arange(5, dtype=np.uint8))
def numpys_types(x, small):
    return (
        np.zeros(2),
        x * 0.1,
        x * np.arange(5),
        small + 250,
        small / 2,
        small.sum(),
        np.sqrt(small[3] * 1.0),
    )


@case(normal(50), normal(3, 20))
def numpys_names(x, samples):
    counts, edges = np.histogram(x, 5)
    rows, columns = np.mgrid[0:2, 0:3]
    box = np.ndarray((2, 3))
    box[...] = rows - columns
    np.add.at(x, [0, 0, 1], 1.0)
    return counts, edges, np.cov(samples), box, np.add.outer(x[:2], x[:3]), x[x > 0].mean()


@case(np.int64(10))
def recursion(n):
    def power(x, k):
        return 1 if k == 0 else x * power(x, k - 1)

    return power(n, 3)


@case(normal(8, 8), normal(8, 8))
def triple_loop(a, b):
    c = np.zeros_like(a)
    for i in range(8):
        for j in range(i + 1):
            for k in range(8):
                c[i, j] += a[i, k] * b[k, j]
    return c


@case(normal(4))
def one_side_writes_and_the_other_rebinds(a):
    a = a.copy()
    for sign in (1, -1):
        if sign * a[0] > 0:
            a[1] += 1
        else:
            a = np.sin(a)
    return a


@case(normal(5), np.int64(3))
def a_bound_that_is_loaded(a, n):
    for i in range(n):
        a[i - 1] += a[i]
    return a


@case(normal(40, 6), normal(6, 40))
def triangles_of_products(x, y):
    c = np.zeros((40, 40))
    for i in range(40):
        c[i, i:] = x[i] @ y[:, i:]
        for j in range(i):
            c[i, j] = y[1:, i] @ x[j, 1:]
    return c


@case(normal(40), normal(5, 4))
def comprehensions_and_products(x, m):
    means = np.array([x[i : i + 3].mean() if i else 0 for i in range(30)])
    rows = np.stack([v * m[0] for v in x])
    total = sum(a * b for a, b in zip(x, x[::-1], strict=True) if a > 0 for _ in range(2))
    nested = sum(sum(m[i, j] ** 2 for j in range(i % 4)) for i in range(5))
    for i, j in np.ndindex(m.shape):
        total = 0.5 * total + m[i, j]
    tests = any(v > 1 for v in x), all(v > 1 for v in x)
    return means, rows, total, nested, max(abs(v) for v in x), *tests


@case(normal(40), normal(20, 20), normal(20, 9))
def reads_that_later_steps_overwrite(x, a, b):
    for i in range(len(x) - 2):
        x[i] = x[i + 1] * x[i + 2] - x[i]
    for i in range(len(b)):
        b[i] += a[i + 1 :, i] @ b[i + 1 :]
    for i in range(1, len(x) - 1):  # here the step before does matter
        x[i] = 0.5 * x[i + 1] - 0.5 * x[i - 1]
    return x, b


@case(0.1 * normal(40), normal(24, 20))
def windows_that_are_written_again(r, a):
    y = np.zeros(len(r))
    for k in range(1, len(r)):
        y[:k] += r[k] * y[:k][::-1]
        y[k] = r[k] + y[:k] @ r[:k]
        y[:k][::-1] *= 0.9
    for k in range(a.shape[1] - 1):
        a[:, k + 1 :] -= 0.1 * np.outer(np.sin(a[:, k]), a[k, k + 1 :])
        a[:, k] *= 0.5
        a[:, k + 1 :] += 0.1 * np.cos(a[:, k + 1 :])
    return y, a


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("convert", [np.copy, pb.array])
@pytest.mark.parametrize(("f", "arguments"), CASES)
def test_results_and_writes_are_pythons(tier, f, arguments, convert):
    ours, theirs = (
        [copy(x) if isinstance(x, np.ndarray) else x for x in arguments]
        for copy in (convert, np.copy)
    )
    actual, expected = [*as_tuple(pb.script(f)(*ours)), *ours], [*as_tuple(f(*theirs)), *theirs]
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            np.asarray(x), y, 1e-6 if np.asarray(y).itemsize == 4 else 1e-11, 1e-13, strict=True
        )


def list_reals(arguments):
    return [at for at, x in enumerate(arguments) if np.ndim(x) and x.dtype == np.float64]


@pytest.mark.parametrize(
    ("f", "arguments"), [x for x in CASES if list_reals(x.values[1]) and x.id != "bisect"]
)
def test_derivatives_match_differences(f, arguments):
    places = list_reals(arguments)

    def scripted(*reals):
        given = dict(enumerate(arguments)) | dict(zip(places, reals, strict=True))
        results = pb.script(f)(*(pb.array(x) if np.ndim(x) else x for x in given.values()))
        return sum(pb.sum(pb.sin(x * 1.0)) for x in as_tuple(results))

    pb.testing.check_grads(pb.jit(scripted), tuple(arguments[at] for at in places))


def test_second_derivatives_and_vmap(tier):
    f = pb.script(relax)
    pb.testing.check_grads(lambda u: f(pb.array(u), 2), (normal(20),), order=2)
    rows = normal(3, 12)
    sort = pb.vmap(lambda x: pb.script(insertion_sort)(x.copy()))
    np.testing.assert_array_equal(sort(pb.asarray(rows)), np.sort(rows)[:, ::2])


def test_new_sizes_give_pythons_result():
    f = pb.script(relax)
    for size in (5, 6, 9, 40, 2, 3):
        np.testing.assert_allclose(f(normal(size), 3), relax(normal(size), 3))


def test_a_loop_is_traced_once_whatever_its_length():
    def count_lines(steps):
        return len(pb.explain(lambda u: pb.script(relax)(u, steps), normal(30)).graph.splitlines())

    assert count_lines(10) == count_lines(100_000)


def test_print_runs_at_each_step(tier, capsys):
    def f(x):
        for i in range(len(x)):
            if x[i] > 0:
                print(i, f"{x[i]:.2f}", x[:2])
        return x.sum()

    f(normal(6))
    expected = capsys.readouterr().out
    pb.jit(pb.grad(pb.script(f)))(normal(6))
    assert capsys.readouterr().out == expected != ""


@pytest.mark.parametrize("place", range(3))
def test_max_and_min_treat_nan_as_pythons_do(place):
    def f(x):
        return max(x), min(x)

    x = np.where(np.arange(3) == place, np.nan, [2.0, 1.0, 3.0])
    np.testing.assert_array_equal([y.item() for y in pb.script(f)(x)], f(x))


def test_hypot_takes_any_number_of_sides():
    def f(x):
        return math.hypot(x[0]) + math.hypot(x[0], x[1], x[2])

    assert pb.script(f)(np.array([-2.0, 3.0, 6.0])).item() == pytest.approx(2 + 7)
