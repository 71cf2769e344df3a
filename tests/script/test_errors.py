"""What a script cannot do raises, and names the user's line."""

import linecache
import os
import signal
import threading

import numpy as np
import pytest

import pullback as pb

TABLE = np.zeros(3)


def grows_a_list(x):
    found = []
    while x[0] < 10:
        x *= 2
        found.append(x[0])  # here
    return found


def changes_rank(x):
    if x[0] > 0:  # here
        x = x.sum()
    return x


def draws(x):
    for i in range(3):
        x[i] += np.random.normal()  # here


def writes_a_global(x):
    TABLE[0] = x[0]  # here


def needs_a_key(x):
    return {1: 2.0}[x[0]]  # here


def reads_outside(x):
    total = 0.0
    for i in range(len(x)):
        total += x[int(x[i]) + 5]  # here
    return total


def runs_off_the_end(x):
    for i in range(len(x)):
        x[i + 1] = x[i]  # here


def raises(x):
    for value in x:
        if value > 0:
            raise ArithmeticError("it is positive")  # here


def asserts(x):
    assert x.sum() < 0, "the sum"  # here


def overflows(x):
    n = 1
    while x[0] > 0:
        n *= 3  # here
    return n


def divides_by_zero(x):
    return int(x[0]) // 0  # here


def shifts_back(x):
    return int(x[0]) >> -1  # here


def mismatches(x):
    for _ in range(3):
        x = x + np.ones(2)  # here


@pytest.mark.parametrize(
    ("f", "kind", "words"),
    [
        (grows_a_list, TypeError, "list.append"),
        (changes_rank, TypeError, "`x` is both"),
        (draws, TypeError, "pb.random"),
        (writes_a_global, TypeError, "no argument"),
        (needs_a_key, TypeError, "key"),
        (reads_outside, IndexError, "6"),
        (runs_off_the_end, IndexError, "3"),
        (raises, ArithmeticError, "positive"),
        (asserts, AssertionError, "the sum"),
        (overflows, OverflowError, "64 bits"),
        (divides_by_zero, ZeroDivisionError, "by zero"),
        (shifts_back, ValueError, "negative"),
        (mismatches, ValueError, "shape"),
    ],
)
def test_errors_name_the_line(tier, f, kind, words):
    line = f.__code__.co_firstlineno
    while "# here" not in linecache.getline(__file__, line):
        line += 1
    with pytest.raises(kind, match=words) as caught:
        pb.realize(pb.script(f)(x := pb.ones(3)))
    frames = [x.lineno + 1 for x in caught.traceback if str(x.path) == __file__]
    assert f":{line}" in str(caught.value) or line in frames
    assert x.tolist() == [1, 1, 1]


def test_a_function_without_source_says_so():
    with pytest.raises(TypeError, match="has not kept its source"):
        pb.script(eval("lambda x: x"))


def test_a_file_that_has_changed_is_not_believed(tmp_path):
    (file := tmp_path / "model.py").write_text("def f(x):\n    return x + 1\n")
    exec(compile(file.read_text(), str(file), "exec"), names := {})
    file.write_text("def f(x):\n    return x - 1\n")
    with pytest.raises(TypeError, match="has changed"):
        pb.script(names["f"])


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_an_endless_loop_answers_ctrl_c(ctrl_c):
    @pb.script
    def spin(x, limit):
        while x < limit:
            x = np.sin(x)
        return x

    assert spin(pb.ones(()), pb.zeros(())).item() == 1
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        spin(pb.ones(()), 2 * pb.ones(())).item()


def test_a_write_to_either_of_two_arguments_is_refused():
    def f(a, b, n):
        for _ in range(n):
            a, b = b, a
        b[0] = 7

    a, b = pb.zeros(3), pb.ones(3)
    with pytest.raises(TypeError, match="the same one"):
        pb.script(f)(a, b, pb.asarray(3))
    assert (a.tolist(), b.tolist()) == ([0, 0, 0], [1, 1, 1])
