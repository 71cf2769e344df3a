"""PyTorch's and JAX's spellings raise errors that say what to write, and that advice works."""

import importlib
import inspect
import json
import math
import pickle

import numpy as np
import pytest
from hint_cases import ADVISED, HINTS, make_ours, run, run_advice

import pullback as pb
from pullback import nn
from pullback._support.hints.table import find_path, list_attributes

FOREIGN = dict.fromkeys(["torch", "jax", "jnp", "np"], pb)
FOREIGN |= {"F": nn, "nn": nn, "optim": pb.optim, "optax": pb.optim, "key": pb.asarray([0, 1])}
FOREIGN |= {"config": pb.config}


def as_ported(hint):
    """The error of an example, once its library's name has been swapped for ours."""
    with pytest.raises((AttributeError, TypeError, ValueError)) as caught:
        run(hint.example, make_ours(hint.example) | FOREIGN)
    return str(caught.value)


def test_every_example_raises_its_hint():
    wrong = {}
    for hint in HINTS:
        old, _, new = hint.tag.partition("=")
        if (f"Write {new}= instead of {old}=." if new else str(hint)) not in (
            text := as_ported(hint)
        ):
            wrong[hint.example] = text
    assert wrong == {}


def test_every_advice_runs(tmp_path, monkeypatch):
    # Looking for GPUs takes seconds, so the CPU stands in for them.
    monkeypatch.setattr(type(pb.__array_namespace_info__()), "devices", lambda _: ["cpu"])
    pb.save(path := tmp_path / "state.safetensors", {"x": pb.ones(2)})
    wrong = {}
    for hint in ADVISED:
        try:
            pb.realize(run_advice(hint._replace(advice=hint.advice.replace("cuda", "cpu")), path))
        except Exception as error:
            wrong[hint.advice] = repr(error)
    assert wrong == {}


def test_only_an_example_that_detaches_is_advised_to():
    for hint in HINTS:
        for word in ("detach", "stop_gradient"):
            assert word in hint.example or word not in str(hint)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("pb.logsumexp(x, dim=1, keepdim=True)", "axis= instead of dim=.*\n.*keepdims= instead"),
        ("pb.stack([x, y], dim=1)", "axis= instead of dim="),
        ("x.squeeze(dim=0)", "axis= instead of dim="),
        ("nn.Softmax(dim=1)", "axis= instead of dim="),
        ("nn.normalize(x, dim=1)", "axis= instead of dim="),
        ("pb.arange(3.0, requires_grad=True)", r"\.requires_grad_\(\)"),
        ("pb.zeros(2, 3, 4, requires_grad=True)", r"pb.zeros\(\(2, 3\)\).*\n.*requires_grad_"),
        ("pb.random.normal(2, 3)", "one tuple"),
        ("x.size(dim=-1)", r"x.shape\[0\]"),
        ("pb.jit(lambda a: a.size(0))(x)", r"x.shape\[0\]"),
        ("x.repeat(2, 1, 1)", "pb.tile"),
        ("x.repeat((2, 3))", "pb.tile"),
        ("batch.transpose(-2, -1)", "swapaxes"),
        ("x.max(1).values", "leave `.values` out"),
        ("model.weight.requires_grad = False", "requires_grad_"),
        ("model.weight.view(-1)", "'Parameter' object.*reshape"),
        ("x.max(1, True)", "by name: keepdims="),
        ("pb.topk(x, 2, 1, True, True)", "by name: largest="),
        ("pb.compile(model)", "pb.jit"),
        ("x.sum(axes=0)", "Its keywords are axis, dtype, keepdims"),
    ],
)
def test_a_hint_serves_more_than_its_example(code, advice):
    with pytest.raises((AttributeError, TypeError, ValueError), match=advice):
        run(code, make_ours(code) | {"nn": nn})


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("import pullback.nn.functional as F", "from pullback import nn as F"),
        ("from pullback.nn import functional", "from pullback import nn as F"),
        ("from pullback.utils.data import DataLoader", "pb.data.DataLoader"),
        ("from pullback.optim.lr_scheduler import StepLR", "step_lr"),
        ("import pullback.numpy as jnp", "import pullback as jnp"),
        ("from pullback import lax", "pb.scan"),
        ("from pullback import cat", "pb.concat"),
    ],
)
def test_imports(code, advice):
    with pytest.raises(ImportError, match=advice):
        exec(code, {})


def test_other_imports_fail_as_usual():
    assert importlib.util.find_spec("pullback.nothing") is None


def test_the_names_do_not_exist():
    owners = {"Tensor": pb.ones(2), "Module": nn.ReLU()}
    for owner, thing in owners.items():
        names = {
            path[1] for hint in HINTS if not hint.tag and (path := find_path(hint))[0] == owner
        }
        assert names == list_attributes(owner)
        assert not any(hasattr(thing, name) or hasattr(type(thing), name) for name in names)
        assert names.isdisjoint(dir(thing))
    assert "reshape" in dir(owners["Tensor"]) and "training" in dir(owners["Module"])
    assert not hasattr(pb, "cat") and not hasattr(nn, "functional")


def test_a_module_may_use_the_names():
    class Mixin:
        def cuda(self):
            return self

    class Layer(nn.Module, Mixin):
        def forward(self, x):
            return x * self.type

    layer = Layer()
    assert layer.cuda() is layer and Layer.cuda is Mixin.cuda
    fast = pb.jit(lambda x: layer(x))
    for layer.type in (2, 3):
        assert fast(pb.ones(1)).item() == layer.type
    assert "type" in dir(layer)


def test_size_is_a_plain_int():
    x = pb.ones((2, 3))
    assert type(x.size) is int and json.dumps(x.size) == "6" and x.size.bit_length() == 3
    assert (x / x.size).dtype == pb.float32
    assert pb.eval_shape(lambda a: pb.zeros(a.size), pb.Spec(("n", 3))).shape == ("3*n",)


def test_two_rows_still_unpack():
    a, b = pb.arange(4).reshape(2, 2)
    first, *rest = pb.arange(3)
    assert (a.tolist(), b.tolist(), first.item(), len(rest)) == ([0, 1], [2, 3], 0, 2)


def test_signatures_and_pickles_are_as_without_hints():
    for module in (pb.fft, pb.linalg, nn, pb.Tensor):
        for _, f in inspect.getmembers(module, inspect.isfunction):
            assert {"surplus", "foreign"}.isdisjoint(inspect.signature(f).parameters)
    assert all(pickle.loads(pickle.dumps(f)) is f for f in (pb.jit, pb.sum, pb.load))


def test_an_error_inside_a_call_is_left_alone():
    def step(total, x):
        raise TypeError("the user's own")

    with pytest.raises(TypeError, match=r"^the user's own$"):
        pb.scan(step, 0.0, pb.ones(3))


@pytest.mark.parametrize("drop", [float, math.exp, np.asarray])
def test_an_error_that_guards_a_gradient_does_not_advise_to_drop_it(drop):
    with pytest.raises(TypeError, match="Keep it a tensor") as caught:
        pb.grad(lambda x: x * drop(x))(1.0)
    assert "detach" not in str(caught.value) and "stop_gradient" not in str(caught.value)


def error_of(f, *args):
    with pytest.raises((ValueError, TypeError)) as caught:
        pb.jit(f)(*args)
    return str(caught.value)


def at_line_of(f, offset=0):
    return f"at test_hints.py:{inspect.getsourcelines(f)[1] + offset}>"


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit])
def test_a_size_is_shown_by_the_expression_that_made_it(transform):
    def window(x, i, j):
        return x[i:j]

    def f(x, i, j):
        return transform(window)(x, i, j) + x[x > 0]

    text = error_of(f, pb.ones(5), pb.asarray(1), pb.asarray(3))
    assert f"(<size from x[i:j] {at_line_of(window, 1)},)" in text
    assert f"(<size from x[x > 0] {at_line_of(f, 1)},)" in text
    assert "count" not in text and "same mask" in text


def test_without_source_a_size_is_shown_by_its_operation():
    f = eval("lambda x: pb.concat([pb.unique(x)] * 2) + x[x > 0]", {"pb": pb})
    text = error_of(f, pb.ones(5))
    assert "(2*<size from unique at <string>:1>,) and (<size from indexing at" in text


def test_a_size_that_a_loop_changes():
    def f(x):
        return x + pb.while_loop(lambda a: a.sum() < 9, lambda a: pb.concat([a, a]), x)

    assert f"<axis 0 of the carry of the loop {at_line_of(f, 1)}" in error_of(f, pb.ones(3))


def test_a_size_that_changes_between_calls_is_shown_by_its_argument(capsys):
    f = pb.jit(lambda x, y: print(y))
    for n in (3, 4):
        f(pb.ones(2), pb.ones((2, n)))
    assert "float32[2, <axis 1 of array argument 2>]" in capsys.readouterr().out


def test_specs_and_programs_keep_formulas():
    spec = pb.eval_shape(lambda x: pb.concat([x[x > 0]] * 2), pb.Spec((5,)))
    assert spec.shape == ("2*count",)
