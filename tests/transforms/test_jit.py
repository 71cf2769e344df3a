"""`jit`: its arguments, the state that it follows, and what it freezes."""

import copy
import dataclasses
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numerics import close, line_of, same

import pullback as pb
from pullback import nn

pytestmark = pytest.mark.usefixtures("tier")

# Ways to call `f(*args)` once, through a transformation.
THROUGH = {
    "jit": lambda f, *args: pb.jit(f)(*args),
    "grad": lambda f, *args: pb.grad(lambda s, *xs: (s, f(*xs)), has_aux=True)(1.0, *args)[1],
    "vjp": lambda f, *args: pb.vjp(f, *args)[0],
    "vmap": lambda f, *args: pb.vmap(f, None, None, axis_size=2)(*args),
    "checkpoint": lambda f, *args: pb.checkpoint(f)(*args),
    "scan": lambda f, *args: pb.scan(lambda c, _: (c, f(*args)), None, length=1)[1][0],
    "cond": lambda f, *args: pb.cond(True, f, f, *args),
}
each_transformation = pytest.mark.parametrize("through", THROUGH.values(), ids=THROUGH)


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.total = nn.Parameter(pb.asarray(2.0)), pb.asarray(0.0)

    def forward(self, x):
        if self.training:
            self.total = self.total + x
        return x * self.gain


def test_closed_over_tensors_are_read_afresh_with_no_new_trace():
    tensor = pb.asarray(1.0)
    f = pb.jit(lambda: tensor + 10)
    with pb.profile() as p:
        assert f().item() == 11
        tensor += 1
        assert f().item() == 12
    assert p.traces == 1


@pytest.mark.parametrize("size", [3, 5000])
def test_writes_reach_the_caller_and_no_other_tensor(size):
    closed, passed = pb.realize((pb.zeros(size), pb.zeros(size)))

    @pb.jit
    def f(x):
        closed[0] += 1
        x += closed

    f(passed)
    copied, view, pending, exported = closed.copy(), closed[:], closed * 1, np.asarray(passed)
    f(passed)
    f(passed)
    assert [x[0].item() for x in (closed, passed, copied, view, pending)] == [3, 6, 1, 1, 1]
    assert exported[0] == 1


@pytest.mark.parametrize("size", [3, 5000])
def test_state_may_be_swapped_and_returned(size):
    a, b = pb.zeros(size), pb.ones(size)

    @pb.jit
    def swap():
        old = a.copy()
        a[...] = b
        b[...] = old
        return a, old

    results = [swap() for _ in range(3)]
    assert [(new[-1].item(), old[-1].item()) for new, old in results] == [(1, 0), (0, 1), (1, 0)]
    assert (a[-1].item(), b[-1].item()) == (1, 0)


def test_one_function_follows_changing_aliases():
    def scenario(xp, wrap):
        shared, x, y = (xp.asarray([value], dtype=xp.float64) for value in (1, 2, 3))

        def f(a, b):
            a += 1
            shared[...] *= b
            return a + 10 * b + 100 * shared

        f, pairs = wrap(f), [(x, y), (x, x), (shared, y), (x, shared), (shared, shared), (y, x)]
        return [f(*pair).item() for pair in pairs * 2], shared.item(), x.item(), y.item()

    assert scenario(pb, pb.jit) == scenario(np, lambda f: f)


@each_transformation
def test_a_write_that_changed_nothing_for_one_alias_still_happens_for_others(through):
    def copy_over(a, b):
        a[...] = b
        return b

    x, y, f = pb.zeros(()), pb.ones(()), pb.jit(lambda a, b: through(copy_over, a, b))
    f(x, x)
    f(x, y)
    assert x.item() == 1


@pytest.mark.parametrize("outer", ["jit", "vjp", "vmap"])
@each_transformation
def test_aliases_survive_nesting(outer, through):
    x = pb.asarray(1.0)

    def f(a, b):
        before = b + 0
        a += 1
        x[...] *= 3
        return before + 10 * b + 100 * a

    assert THROUGH[outer](lambda a, b: through(f, a, b), x, x).item() == 661
    assert x.item() == 6


def test_constants_are_told_apart_by_type_and_bits():
    seen = []
    f = pb.jit(lambda c: seen.append(c))
    constants = [1, 1.0, True, 0.0, -0.0, np.float32(1), "1", None, (1,), (1.0,), slice(1), np.nan]
    with pytest.warns(UserWarning, match="`c` keeps changing"):
        for constant in constants * 2:
            f(constant)
    assert list(map(repr, seen)) == list(map(repr, constants))


def test_a_changing_constant_is_named_at_the_users_line():
    f = pb.jit(lambda x, options: x * options["rate"])
    with pytest.warns(UserWarning, match=r"`options\['rate'\]` keeps changing") as caught:
        for step in range(12):
            f(pb.ones(()), options={"rate": step})
    assert [warning.filename for warning in caught] == [__file__]


def test_arrays_are_tensors_and_trees_keep_their_form():
    @dataclasses.dataclass
    class Point:
        x: object
        label: str

    f = pb.jit(lambda p, extra: {"z": Point(p.x + extra[0], p.label), "a": [len(p.x), None]})
    with pb.profile() as p:
        for value in (1.0, 2.0):
            array = np.full(2, value)
            result = f(Point(array, "here"), extra=(array,))
            array[...] = -1
            same(result["z"].x, np.full(2, 2 * value))
    assert (p.traces, list(result), result["a"]) == (1, ["z", "a"], [2, None])
    assert result["z"].label == "here"


def test_a_differentiated_python_float_is_float64():
    same(pb.jit(pb.grad(lambda x: x * x))(0.1), np.float64(0.2))


def test_constants_of_an_inner_derivative_are_not_inputs_of_the_jitted_program():
    from pullback._tracing.boundary import trace_closure

    trace = trace_closure("jit", lambda: pb.grad(lambda x: 3 * x + 0.5)(pb.ones(())))
    assert trace.program.inputs == ()


@pytest.mark.parametrize("passed", [False, True])
def test_modules_are_followed_without_endless_tracing(passed):
    model, x = Scaler(), pb.asarray(1.0)
    jitted = pb.jit(lambda m, x: m(x)) if passed else pb.jit(lambda _, x: model(x))

    def epoch():
        for mode in (model.train, model.eval):
            mode()
            assert jitted(model if passed else None, x).item() == 2

    epoch()
    with pb.profile() as p:
        for _ in range(5):
            epoch()
    assert (p.traces, model.total.item()) == (0, 6)
    model.gain = nn.Parameter(pb.asarray(5.0))
    model.total = pb.asarray(100.0)
    model.train()
    assert (jitted(model if passed else None, x).item(), model.total.item()) == (5, 101)


def test_a_new_layer_and_a_nested_attribute_take_effect():
    model = nn.Module()
    model.inner = Scaler().eval()
    f = pb.jit(pb.jit(lambda x: model.inner(x)))
    assert f(pb.asarray(1.0)).item() == 2
    model.inner.gain = pb.asarray(3.0)
    assert f(pb.asarray(1.0)).item() == 3
    model.inner = nn.ReLU()
    assert f(pb.asarray(-1.0)).item() == 0


@each_transformation
@pytest.mark.parametrize("passed", [False, True])
def test_a_replaced_attribute_is_written_back_once(through, passed):
    model, x = Scaler(), pb.asarray(3.0)
    for _ in range(2):
        through(lambda m, x: m(x), model, x) if passed else through(model, x)
    assert model.total.item() == 6


@pytest.mark.parametrize("name", ["jit", "vjp", "vmap"])
def test_a_change_inside_a_container_of_a_passed_module_is_not_lost(name):
    model = nn.Module()
    model.history, model.cache = [], {"layers": [pb.asarray(0.0)]}

    def f(model, x):
        model.history.append(x)
        model.cache["layers"][0] = model.cache["layers"][0] + x
        return x

    for value in (1.0, 2.0):
        THROUGH[name](f, model, pb.asarray(value))
    assert ([x.item() for x in model.history], model.cache["layers"][0].item()) == ([1, 2], 3)


def test_attributes_may_appear_and_grow():
    cache = nn.Module()

    @pb.jit
    def remember(x):
        cache.seen = pb.concat([cache.seen, x]) if hasattr(cache, "seen") else x

    for value in range(3):
        remember(pb.asarray([value]))
    assert cache.seen.tolist() == [0, 1, 2]


def test_a_method_may_be_jitted():
    class Fast(Scaler):
        forward = pb.jit(Scaler.forward)

    a, b = Fast(), Fast()
    for model in (a, b, a):
        model(pb.asarray(1.0))
    assert (a.total.item(), b.total.item()) == (2, 1)


@pb.jit
def doubled(x):
    return 2 * x


def test_a_jitted_function_can_be_pickled_and_copied():
    model = Scaler().eval()
    model.fast = pb.jit(model.forward)
    model.fast(pb.ones(()))
    twin = copy.deepcopy(model)
    twin.gain[...] = 7
    assert (model.fast(pb.ones(())).item(), twin.fast(pb.ones(())).item()) == (2, 7)
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(pb.jit(pb.square)))(pb.asarray(3)).item() == 9


def test_the_default_float_is_followed():
    f = pb.jit(lambda: pb.ones(1))
    assert f().dtype == pb.float32
    with pb.config(default_float="float64"):
        assert f().dtype == pb.float64


@pytest.mark.parametrize("name", ["jit", "vmap", "scan", "cond"])
def test_an_escaped_tensor_names_the_line_that_made_it(name):
    kept = []

    def f(x):
        kept.append(x * 2)  # made
        return x

    THROUGH[name](f, pb.ones(2))
    for use in (pb.sin, np.asarray, pb.jit(pb.sin), pb.jit(lambda _: kept[0] + 1)):
        with pytest.raises(RuntimeError, match=f"escaped .*{name}.*{line_of('made')}"):
            use(kept[0])


@pytest.mark.parametrize("transform", [pb.jit, pb.vmap])
@pytest.mark.parametrize("look", [bool, float, np.asarray, lambda x: x.item()])
def test_looking_at_a_traced_value_names_the_line_and_the_remedy(transform, look):
    def f(x):
        return look(pb.sum(x))

    with pytest.raises(TypeError, match=rf"(?s){transform.__name__} .*test_jit.py:\d+.*pb.cond"):
        transform(f)(pb.ones(2))


@each_transformation
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_fails_while_tracing_changes_nothing(through, error):
    closed, passed, model = pb.zeros(()), pb.zeros(()), Scaler()

    def f(x):
        closed[...] = x[...] = model(x + 1)
        model.eval()
        model.extra = x
        raise error

    with pytest.raises(error):
        through(f, passed)
    assert (closed.item(), passed.item(), model.total.item()) == (0, 0, 0)
    assert model.training and not hasattr(model, "extra")


@pytest.mark.parametrize("size", [3, 5000])
def test_state_is_unchanged_or_raises_after_a_call_that_fails_while_running(size):
    a, b = pb.realize((pb.zeros(size), pb.zeros(size)))

    @pb.jit
    def f(i):
        a[...] += 1
        b[i] += a[0]  # write

    f(pb.asarray(0))
    with pytest.raises(IndexError, match=line_of("write")):
        f(pb.asarray(size))
        b.tolist()
    for state in (a, b):
        try:
            assert state[0].item() == 1
        except (RuntimeError, IndexError) as error:
            assert "out of bounds" in str(error)
    a[...] = b[...] = 0
    f(pb.asarray(1))
    assert b[:2].tolist() == [0, 1]


def test_threads_trace_and_run_at_once():
    both_inside, shared = threading.Barrier(2, timeout=30), pb.jit(lambda x: pb.sum(x * x))

    def work(value):
        state = pb.zeros(())

        def loss(x):
            both_inside.wait()
            state[...] += 1
            return shared(x)

        step = pb.jit(pb.grad(loss))
        return [step(pb.full(3, value + i))[0].item() for i in range(20)], state.item()

    with ThreadPoolExecutor(2) as pool:
        for value, got in zip((1.0, 50.0), pool.map(work, (1.0, 50.0)), strict=True):
            assert got == ([2 * (value + i) for i in range(20)], 20)


def test_threads_may_read_one_pending_update():
    x = pb.realize(pb.zeros(200_000))
    with ThreadPoolExecutor(4) as pool:
        for step in range(1, 30):
            x[::2] += 1
            assert list(pool.map(lambda _: np.asarray(x)[0], range(4))) == [step] * 4


def test_another_thread_sees_neither_traced_tensors_nor_unfinished_writes():
    state = pb.zeros(())

    def f(x):
        state[...] = 1
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(state.item).result() == 0
            with pytest.raises(RuntimeError, match="in another thread"):
                pool.submit(pb.sin, x).result()

    pb.jit(f)(pb.ones(2))
    close(state, 1.0)


def test_repeated_calls_follow_their_constants():
    f, x = pb.jit(lambda k, x, mode: 1 / (x * k) if mode else x + k), pb.ones(2)
    with np.errstate(divide="ignore"):
        for k, mode in [(2, "a"), (2.0, "a"), (0.0, 1), (-0.0, 1), (2, None), (True, 0)] * 2:
            wanted = (1 / (np.ones(2) * k) if mode else np.ones(2) + k).tolist()
            assert [f(k, x, mode).tolist() for _ in range(3)] == [wanted] * 3


def test_repeated_calls_with_arrays_and_keywords():
    f = pb.jit(lambda a, b, c=0: a - 2 * b + c)
    x, y = np.float32([1, 2]), np.float32([5, 7])
    for _ in range(3):
        x += 1
        assert f(x, b=y).tolist() == f(b=y, a=x).tolist() == f(x, y).tolist() == list(x - 2 * y)
        assert f(a=y, b=pb.asarray(x)).tolist() == list(y - 2 * x)
        assert f(x, c=x, b=x).tolist() == [0, 0]
        assert f(x, c=y, b=x).tolist() == list(y - x)
        assert f(x.astype(int), b=y.astype(int)[:1]).dtype == pb.int64

    @pb.jit
    def increase(x):
        x[0] += 1

    counts = np.zeros(2)
    for _ in range(3):
        increase(counts), increase(x=counts)
    assert counts.tolist() == [6, 0]


@pytest.mark.parametrize("kind", [tuple, list])
def test_repeated_calls_give_each_result_and_its_owner(kind):
    f = pb.jit(lambda x, y: kind([*pb.value_and_grad(lambda x: pb.sum(x * x * y))(x), y, y > 1]))
    for value in range(1, 5):
        x, y = pb.realize((pb.full(3, float(value)), pb.arange(3.0)))
        total, slope, same, mask = results = f(x, y)
        assert type(results) is kind and total.item() == 3 * value**2
        assert mask.tolist() == [False, False, True]
        same[0] = 9
        with pytest.raises(ValueError, match="step"):
            pb.optim.SGD(y, 1.0).step(slope)
        pb.optim.SGD(x, 1.0).step(slope)
        assert x.tolist() == [value, -value, -3 * value] and y.tolist() == [0, 1, 2]


def test_repeated_calls_may_take_nothing_or_give_nothing():
    nothing, pair = pb.jit(lambda x: []), pb.jit(lambda: (pb.ones(2), pb.zeros(1)))
    for _ in range(3):
        assert nothing(pb.realize(pb.ones(2))) == []
        assert [x.tolist() for x in pair()] == [[1, 1], [0]]
