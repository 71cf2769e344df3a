"""`jit(f)` gives what `f` gives, whatever has changed since the last call."""

import collections
import dataclasses
import functools
import sys
import types

import numpy as np
import pytest
from scipy import sparse

import pullback as pb
from pullback import nn

RATE = 1.0
ONE = pb.asarray(1.0)


def rate():
    return RATE


class Settings:
    shared = 1.0

    def __init__(self):
        self.rate, self.step, self.inner = 1.0, 0, types.SimpleNamespace(rates=[1.0])

    @property
    def doubled(self):
        return 2 * self.rate

    def apply(self, x):
        return x * self.rate

    def __call__(self, x):
        return self.apply(x)


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Scaled(nn.Module):
    def __init__(self):
        self.rates, self.settings = [1.0], Settings()

    def forward(self, x):
        return x * sum(self.rates) * self.settings.rate * RATE


def set_rate(x):
    x.rate = 3.0


def set_first(x):
    x[0] = 3.0


def set_global(_):
    globals()["RATE"] = 3.0


CASES = {  # what is read, how, and a change to it
    "global": (int, lambda _, x: x * RATE, set_global),
    "global of a callee": (int, lambda _, x: pb.grad(lambda x: x * rate())(x), set_global),
    "module": (lambda: sys.modules[__name__], lambda m, x: x * m.RATE, set_global),
    "attribute": (Settings, lambda s, x: x * s.rate, set_rate),
    "property": (Settings, lambda s, x: x * s.doubled, set_rate),
    "method": (Settings, lambda s, x: s.apply(x), set_rate),
    "call": (Settings, lambda s, x: pb.vmap(s)(x[None])[0], set_rate),
    "getattr": (Settings, lambda s, x: x * getattr(s, "RATE".lower()), set_rate),
    "nested": (Settings, lambda s, x: x * s.inner.rates[0], lambda s: set_first(s.inner.rates)),
    "shadowed": (Settings, lambda s, x: x * s.shared, lambda s: setattr(s, "shared", 3.0)),
    "set later": (Settings, lambda s, x: x * getattr(s, "k", 1), lambda s: setattr(s, "k", 3)),
    "rebound": (
        Settings,
        lambda s, x: x * (s := s.inner).rates[0],
        lambda s: set_first(s.inner.rates),
    ),
    "of a result": (Settings, lambda s, x: x * (lambda: s)().rate, set_rate),
    "either": (Settings, lambda s, x: x * (max([s]) if x.ndim == 0 else nn).rate, set_rate),
    "beside a side effect": (
        Settings,
        lambda s, x: x * vars(s).setdefault("k", s.rate),
        lambda s: setattr(s, "k", 3),
    ),
    "sparse": (
        lambda: sparse.csr_array([[1.0]]),
        lambda a, x: x * a.toarray()[0, 0],
        lambda a: a.__imul__(3),
    ),
    "slot": (Slotted, lambda s, x: x * s.rate, set_rate),
    "list": (lambda: [1.0], lambda xs, x: x * sum(xs), lambda xs: xs.append(2.0)),
    "length": (lambda: [1.0], lambda xs, x: x * len(xs), lambda xs: xs.append(2.0)),
    "last": (lambda: [1.0], lambda xs, x: x * xs[-1], lambda xs: xs.append(2.0)),
    "new key": (dict, lambda d, x: x * d.get(0, 1.0), set_first),
    "mapping": (lambda: collections.UserDict({0: 1.0}), lambda d, x: x * d[0], set_first),
    "set": (set, lambda s, x: x * (1 + (0 in s)), lambda s: s.add(0)),
    "tensor": (lambda: [pb.ones(())], lambda xs, x: x * xs[0], lambda xs: xs.insert(0, ONE * 3)),
    "array": (lambda: np.ones(2), lambda a, x: (x * a).sum(), set_first),
    "by NumPy": (lambda: np.ones((2, 50_000))[:, 1:].T, lambda a, x: x * a.max(), set_first),
    "in a module": (Scaled, lambda m, x: m(x), lambda m: m.rates.append(2.0)),
    "under a module": (Scaled, lambda m, x: m(x), lambda m: set_rate(m.settings)),
    "in forward": (lambda: nn.Sequential(Scaled()), lambda m, x: m(x), set_global),
    "activation": (lambda: nn.Sequential(lambda x: x * RATE), lambda m, x: m(x), set_global),
}
REACHED = {
    "closure": lambda f, thing: pb.jit(lambda x: f(thing, x)),
    "partial": lambda f, thing: pb.jit(functools.partial(f, thing)),
    "argument": lambda f, thing: functools.partial(pb.jit(f), thing),
    "inner jit": lambda f, thing: pb.jit(lambda x, g=pb.jit(lambda x: f(thing, x)): g(x)),  # noqa: B008
}


@pytest.mark.parametrize("way", REACHED)
@pytest.mark.parametrize("name", CASES)
def test_a_change_takes_effect_at_the_next_call(name, way, monkeypatch):
    monkeypatch.setitem(globals(), "RATE", 1.0)
    make, f, change = CASES[name]
    jitted = REACHED[way](f, thing := make())
    with pb.config(compile="never"):
        before = [jitted(ONE).item() for _ in range(3)][-1]
        change(thing)
        assert jitted(ONE).item() == f(thing, ONE).item() != before


def test_what_it_does_not_read_or_only_counts_changes_nothing():
    settings, table, log, calls, data = Settings(), {"rate": 1.0}, [], 0, np.ones(9)

    @pb.jit
    def f(x):
        nonlocal calls
        calls += 1
        log.append(x.shape)
        return (
            settings.apply(x)
            * getattr(settings, "gain", 1)
            * table["rate"]
            / len(data)
            * data.shape[0]
        )

    for step in range(3):
        settings.step = table["step"] = data[0] = step
        settings.rate = float("1")
        log.clear()
        f(ONE), f(pb.ones(2))
    assert calls == 2


def test_a_count_that_it_keeps_can_be_set_from_outside():
    settings = Settings()

    @pb.jit
    def f(x):
        settings.step += 1
        return x * settings.step

    assert [f(ONE).item(), f(ONE).item()] == [1, 1]
    settings.step = 10
    assert f(ONE).item() == 11


def test_only_the_item_or_attribute_that_is_read_is_guarded():
    table, key, settings, weight = {"a": 1.0, "epoch": 0}, "a", Settings(), nn.Parameter(ONE)
    optimizer = pb.optim.SGD([weight], lr=1.0)

    def loss(w, settings):
        return w * settings.rate * table[key] * table.get("b", 1) * len(settings.inner.rates)

    f = pb.jit(lambda: optimizer.step([pb.grad(loss)(weight, settings)]))
    with pb.profile() as p:
        for table["epoch"] in range(3):
            settings.step = settings.inner.rates[0] = table["epoch"]
            f()
    assert p.traces == 1 and weight.item() == -2
    table["c"], key = 2.0, "c"
    f()
    assert weight.item() == -4


def test_a_flag_keeps_a_trace_for_each_value():
    f = pb.jit(lambda x: -x if flag else x)
    with pb.profile() as p:
        for flag in (True, False) * 3:
            assert f(ONE).item() == (-1 if flag else 1)
    assert p.traces == 2


def test_a_variable_that_keeps_changing_is_named():
    f = pb.jit(lambda x: x * step)
    with pb.config(compile="never"), pytest.warns(UserWarning, match="`step` keeps changing"):
        for step in range(10):
            assert f(ONE).item() == step


def test_what_only_a_callback_reads_needs_no_new_trace():
    state = {"shift": 0}
    f = pb.jit(lambda x: pb.callback(lambda a: a + state["shift"], pb.Spec(()), x))
    with pb.profile() as p:
        for state["shift"] in range(3):
            assert f(ONE).item() == 1 + state["shift"]
    assert p.traces == 1


@pytest.mark.parametrize("holder", [{"w": ONE}, [ONE], types.SimpleNamespace(w=ONE)])
def test_replacing_a_tensor_that_it_closes_over_raises_and_loses_nothing(holder):
    def step():
        if isinstance(holder, types.SimpleNamespace):
            holder.w = holder.w + 1
        else:
            for key in range(1) if isinstance(holder, list) else list(holder):
                holder[key] = holder[key] + 1

    with pytest.raises(TypeError, match=r"replaces the tensor.*\n.*\[\.\.\.\] = new"):
        pb.jit(step)()
    assert pb.tree.leaves(getattr(holder, "__dict__", holder))[0] is ONE


@dataclasses.dataclass
class State:
    count: pb.Tensor
    recent: list
    notes: dict


def advance(state, x):
    state.count = state.count + 1
    state.recent.append(x * state.count)
    state.recent.pop(0)
    state.notes["seen"] = state.notes.pop("fresh", True)
    return state.recent[-1]


def test_writes_to_containers_come_back():
    states = [State(ONE, [ONE, ONE * 2], {"fresh": False}) for _ in range(2)]
    recent, jitted = states[1].recent, pb.jit(advance)
    for _ in range(3):
        kept = recent[1]
        assert advance(states[0], ONE).item() == (last := jitted(states[1], x=ONE)).item()
        assert repr(states[0]) == repr(states[1])
        assert states[1].recent is recent and recent[0] is kept and recent[1] is last


def test_vmap_refuses_an_item_that_would_be_lost():
    def count(state):
        state["n"] = state["n"] + 1
        return state["w"].sum()

    def constrain(state):
        state["w"] = pb.exp(state["w"])
        return state["w"].sum()

    state = {"w": pb.zeros(1), "n": pb.zeros(1)}
    with pytest.raises(TypeError, match="which is a copy"):
        pb.vmap(count)(state)
    assert pb.vmap(constrain)(state).tolist() == [1]
    assert not state["w"].any()


def test_a_write_to_a_numpy_argument_comes_back():
    array = np.zeros(2)
    assert pb.jit(lambda x: x.__iadd__(1).sum())(array).item() == 2 and array.tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        pb.jit(lambda x, y: (x.__iadd__(1), y.__iadd__(1)))(np.broadcast_to(0.0, 2), y := ONE * 1)
    assert y.item() == 1


def test_a_write_to_one_of_two_aliases_raises():
    array, table = np.zeros(3), {}
    with pytest.raises(ValueError, match="overlaps another argument"):
        pb.jit(lambda a, b: a.__iadd__(1) + b)(array[:2], array[1:])
    with pytest.raises(ValueError, match="passed twice"):
        pb.jit(lambda a, b: a.update(x=1))(table, table)


@pytest.mark.parametrize("count", [2, 3])
def test_an_argument_that_is_passed_twice_is_one_object(count):
    f = pb.jit(lambda *xs: xs[0] * (1 + (xs[0] is xs[-1])))
    x, y = pb.realize((pb.ones(()), pb.ones(())))
    for last, want in [(y, 1), (y, 1), (x, 2), (x, 2), (y, 1)]:
        assert f(*[x, y][: count - 1], last).item() == want
    assert pb.grad(lambda x: f(x, x))(x).item() == 2


@pytest.mark.parametrize("protocol", ["__array__", "__dlpack__"])
def test_another_librarys_array_is_data(protocol):
    def foreign(values):
        names = {protocol: lambda _, *a, **k: getattr(values, protocol)(*a, **k)}
        return type("Foreign", (), names)()

    total = pb.jit(lambda batch: batch["x"].sum())
    with pb.profile() as p:
        assert [total({"x": foreign(np.full(2, n))}).item() for n in range(3)] == [0, 2, 4]
    assert p.traces == 1
    assert pb.vmap(pb.sum)(foreign(np.ones((2, 3)))).tolist() == [3, 3]
    assert pb.grad(pb.sum)(foreign(np.ones(2))).tolist() == [1, 1]
    assert pb.scan(lambda c, x: (c + x, None), 0.0, foreign(np.ones(2)))[0].item() == 2


def joins(x):
    try:
        return pb.sum(x + pb.ones(6))
    except ValueError:
        return pb.sum(x) * 0


SIZED = {
    "type": lambda x: x.sum() * {int: 2}.get(type(x.shape[0]), 3),
    "type of a large one": lambda x: x.sum() * (x.shape[0] > 6 and type(x.shape[0]) is int),
    "identity": lambda x: x.sum() * (x.shape[0] is x.size),
    "caught": joins,
    "int8": lambda x: x.astype(pb.int8).sum(dtype=pb.int8) + x.shape[0] * 20,
    "negative int8": lambda x: pb.asarray(0, dtype=pb.int8) + -20 * x.shape[0],
    "uint64": lambda x: pb.asarray(9, dtype=pb.uint64) + (6 - x.shape[0]),
    "int32": lambda x: pb.asarray(0, dtype=pb.int32) + x.shape[0] * 350_000_000,
}


def outcome(f, x):
    try:
        return f(x).item()
    except OverflowError:
        return "overflow"


@pytest.mark.parametrize("name", SIZED)
def test_symbolic_sizes_change_no_result(name):
    f, jitted = SIZED[name], pb.jit(SIZED[name])
    with pb.config(compile="never"):
        for x in map(pb.ones, range(3, 10)):
            assert outcome(jitted, x) == outcome(f, x)


def test_a_trace_that_reproduces_the_concrete_one_serves_every_size():
    f = pb.jit(lambda x: x.sum() / x.shape[0] if type(x) is pb.Tensor else None)
    with pb.profile() as p:
        assert [f(pb.ones(n)).item() for n in range(3, 9)] == [1] * 6
    assert p.traces == 2
