"""What `export` refuses, what it does with users' names, and what callers may get wrong."""

import ctypes
import json
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from drivers import run
from formats import OPTIONS, assert_agree, call, is_refusal, run_in_python
from hosts import HOSTS, CallError, Context, export, pointer
from shipped import draw, make

import pullback as pb
from pullback import nn, optim
from pullback._command import main

sys.path.insert(0, str(Path(__file__).parents[1] / "models"))
import tiny

VECTOR = pb.Spec(("n",))
each_format = pytest.mark.parametrize("suffix", OPTIONS)


def printing(x):
    pb.debug_print("{}", x)
    return x


def growing(x):
    return pb.while_loop(lambda y: pb.sum(y) < 9, lambda y: pb.concat([y, y]), x)


@pytest.mark.parametrize(
    ("suffixes", "f", "what"),
    [
        ("a wasm onnx", printing, "`debug_print`"),
        ("a wasm onnx", lambda x: pb.callback(np.sum, pb.Spec(()), x), "`callback`"),
        ("a", lambda x: pb.linalg.eigvals(pb.outer(x, x)), "`eig` at a size that varies"),
        (
            "a wasm onnx",
            lambda x: nn.interpolate(x[None, None], scale_factor=np.pi),
            "a size that varies",
        ),
        ("a wasm", lambda x: pb.zeros(pb.astype(x[0], pb.int64)), "has no bound"),
        ("a wasm", growing, "a loop whose carry changes its size"),
        ("wasm onnx", lambda x: pb.linalg.eigvals(x[0] * pb.ones((3, 3))), "`eig`"),
        ("onnx", lambda x: x + pb.random.normal(x.shape), "state"),
    ],
)
def test_refusals_name_the_operation_and_the_line(tmp_path, suffixes, f, what):
    for suffix in suffixes.split():
        with pytest.raises(TypeError, match=f"{what}.*, at .*test_interface.py") as error:
            pb.export(tmp_path / f"f.{suffix}", f, VECTOR)
        assert is_refusal(error.value)
    assert not list(tmp_path.iterdir())


def test_onnx_holds_sizes_without_a_bound(tmp_path):
    assert export(tmp_path / "f.onnx", growing, VECTOR)(np.ones(3, "f4"))[0].shape == (12,)


@pytest.mark.parametrize("start", [(1,), [1, 2], {"calls": 1}, np.float32(1)])
def test_a_python_counter_is_refused_in_any_form(tmp_path, start):
    model = nn.Module()
    model.count = start

    def count(x):
        model.count = pb.tree.map(lambda n: n + 1, model.count)
        return x * pb.tree.leaves(model.count)[0]

    with pytest.raises(TypeError, match="Python value `count`"):
        pb.export(tmp_path / "f.wasm", count, pb.Spec((2,)))


def test_what_only_python_could_change_is_refused(tmp_path):
    model = nn.Linear(2, 1).requires_grad_()
    optimizer, model.calls = optim.SGD(model, lr=0.1), 0

    def accumulate(x):
        model(x).sum().backward()
        optimizer.step()

    def count_in_module(x):
        model.calls += 1
        return x * model.calls

    def add_once(name, done, x):
        is_first = getattr(model, name, None) != done
        setattr(model, name, done)
        return x + is_first

    cases = {accumulate: "zero_grad", count_in_module: "`calls`"}
    cases[lambda x: add_once("is_ready", True, x)] = "`is_ready`"
    cases[lambda x: add_once("phase", "warm", x)] = "`phase`"
    for f, message in cases.items():
        with pytest.raises(TypeError, match=message):
            pb.export(tmp_path / "f.a", f, pb.Spec((2,)))
    with pytest.raises(TypeError, match="a container"):
        pb.export(tmp_path / "f.a", lambda xs: xs.append(xs[0]), [VECTOR])


def test_a_function_may_set_the_mode_of_its_model(tmp_path):
    model, x = nn.Dropout(), np.arange(5, dtype="f4")
    (y,) = export(tmp_path / "f.a", lambda x: model.eval()(x), VECTOR)(x)
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("f.so", {}, "must end in .a, .wasm or .onnx"),
        ("f.a", {"target": "z80"}, "unknown target 'z80'"),
        ("f.a", {"target": ""}, "unknown target ''"),
        ("f.a", {"target": "aarch64-plan9"}, "unknown target"),
        ("f.a", {"target": "cortex-m4-linux"}, "no operating system"),
        ("f.a", {"target": "cortex-m4", "threads": 2}, "pthreads"),
        ("f.a", {"threads": 0}, "threads must be"),
        ("f.wasm", {"threads": 2}, "only a library"),
    ],
)
def test_bad_options(tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        pb.export(tmp_path / name, pb.sin, VECTOR, **options)


def test_a_failed_export_leaves_the_files_as_they_were(tmp_path):
    (tmp_path / "f.a").write_text("old")
    (tmp_path / "f.h").write_text("old")
    (tmp_path / "f.weights").mkdir()
    with pytest.raises(IsADirectoryError):
        pb.export(tmp_path / "f.a", pb.sin, VECTOR, external_weights=True)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["f.a", "f.h", "f.weights"]
    assert (tmp_path / "f.a").read_text() == (tmp_path / "f.h").read_text() == "old"


@each_format
def test_users_names_stay_text(tmp_path, suffix):
    keys = [
        "*/ #error\n",
        '"]);throw 1//',
        "</script>",
        "__proto__",
        "int",
        "größe",
        "EOF",
        "a b",
        "a_b",
    ]

    def f(context, errno, class_):
        return {key: x + context * errno for key, x in class_.items()}

    specs = pb.Spec(("double",)), pb.Spec(()), dict.fromkeys(keys, pb.Spec(("größe", "double")))
    path = tmp_path / f"1 '*\"#%?é.{suffix}"
    host = export(path, f, *specs)
    arrays = [draw(3), np.array(2, "f4"), *(np.full((2, 3), at, "f4") for at in range(len(keys)))]
    assert_agree(host(*arrays), [x + 2 * draw(3) for x in arrays[2:]])
    if suffix == "a":
        (tmp_path / "plain.h").write_text(host.header)
        (source := tmp_path / "use.c").write_text(
            '#include <stdio.h>\n#include <errno.h>\n#include "plain.h"\n'
        )
        for compiler in ("cc", "g++"):
            run(compiler, "-Wall", "-Werror", "-fsyntax-only", source)
    if suffix == "wasm":
        assert "</script>" not in path.with_suffix(".mjs").read_text()


def test_callers_mistakes_get_a_code_and_a_message(tmp_path):
    model, specs, _ = make("mlp")
    host = export(tmp_path / "mlp.a", model, *specs, external_weights=True)
    x, y, other = draw(2, 784), np.zeros((2, 10), "f4"), host.weights.copy()
    other[2] += 1

    def attempt(batch=2, array=x.ctypes.data, **fields):
        context = Context(
            **{"weights": pointer(host.weights), "weights_bytes": other.nbytes} | fields
        )
        arguments = ctypes.c_int64(batch), ctypes.c_void_p(array), pointer(y)
        return host.code.mlp_run(ctypes.byref(context), *arguments), context.message.decode()

    assert attempt(0) == (1, "batch is 0, not from 1 to 1099511627776")
    assert attempt(-5)[1].startswith("batch is -5,")
    assert attempt(2**40) == (1, "the sizes are too large")
    assert (
        attempt(array=None)
        == attempt(array=x.ctypes.data + 1)
        == (2, "x is null, or not aligned to 4 bytes")
    )
    assert attempt(weights=None)[0] == attempt(weights_bytes=8)[0] == 2
    assert attempt(weights=pointer(other)) == (2, "the weights belong to another export")
    assert attempt(workspace=pointer(other), workspace_bytes=9)[1].startswith(
        "workspace_bytes is 9, but"
    )
    assert not y.any()
    assert attempt() == (0, "")
    assert_agree([y], run_in_python(model, [x])[:1])


def test_calls_are_reentrant_and_share_a_pool(tmp_path):
    model, specs, _ = make("mlp")
    code = export(tmp_path / "mlp.a", model, *specs, threads=3).code
    pool = (ctypes.c_int64 * 1024)()

    def work(batch):
        x, y = draw(batch, 784), np.empty((batch, 10), "f4")
        context = Context(pool=ctypes.addressof(pool))
        for _ in range(20):
            assert not code.mlp_run(
                ctypes.byref(context), ctypes.c_int64(batch), pointer(x), pointer(y)
            )
        return y

    for _ in range(2):
        assert code.mlp_start(pool) == 3
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(work, range(60, 68)))
        code.mlp_stop(pool)
        assert_agree(
            [*found, work(60)], [np.asarray(model(draw(n, 784))) for n in (*range(60, 68), 60)]
        )
    x, y = draw(1, 784), np.empty((1, 10), "f4")
    assert code.mlp_run(None, ctypes.c_int64(1), pointer(x), pointer(y)) == 0


def test_javascript_takes_plain_values_and_checks_them(tmp_path):
    total, pair = pb.zeros(()), namedtuple("Pair", "row total")

    def f(x, index):
        total[...] += x[index].sum()
        return [pair(x[index], pb.copy(total)), None]

    pb.export(tmp_path / "f.wasm", f, pb.Spec(("n", 2)), pb.Spec((), pb.int8))
    script = """
    const model = await (await import(process.argv[1])).default(), before = model.state;
    const attempt = (...args) => {
        try { return model.run(...args)[0].total.data[0] } catch (error) { return error.message }
    };
    const found = [[...model.run([1, 2, 3, 4], 1)[0].row.data], attempt([1, 2], 0n)];
    found.push(attempt([1, 2, 3], 0), attempt([1, 2], 0.5), attempt([1, 2], 300));
    found.push(attempt([1, 2]), attempt(["1", 2], 0));
    found.push(attempt({data: [1, 2, 3, 4], shape: [1, 4]}, 0), attempt([], 0), attempt(null, 0));
    model.state = before;
    console.log(JSON.stringify([...found, attempt(new Float64Array([1, 1]), 0)]));
    """
    row, second, *errors, last = json.loads(
        run("node", "--input-type=module", "-e", script, tmp_path / "f.mjs")
    )
    assert (row, second, last) == ([3, 4], 10, 2)
    wanted = (
        "3 elements",
        "0.5, which is no int8",
        "300, which",
        "takes (x, index)",
        "no float32",
        "[1,4]",
        "n is 0",
        "an array",
    )
    assert [part in error for part, error in zip(wanted, errors, strict=True)] == [True] * 8


@each_format
def test_the_command_exports_an_onnx_file(tmp_path, suffix, capsys):
    model, specs, calls = make("cnn")
    pb.export(source := tmp_path / "source.onnx", model, *specs)
    path = tmp_path / f"cnn.{suffix}"
    assert main(["export", str(source), str(path)]) == 0
    assert_agree(call(HOSTS[suffix](path), calls[1]), run_in_python(model, calls[1]))
    assert main(["export", str(source), str(path), "--size", "rows=3"]) == 1
    assert "the names are: batch" in capsys.readouterr().err


@each_format
def test_the_command_exports_a_pretrained_model(tmp_path, suffix):
    folder, path = str(tiny.write(tmp_path)), tmp_path / f"model.{suffix}"
    assert main(["export", folder, str(path), "--size", "batch=2"]) == 0
    host, tokens = HOSTS[suffix](path), np.arange(22).reshape(2, 11)
    arrays = [tokens, np.int64(tokens > 2)]
    assert_agree(call(host, arrays), run_in_python(pb.models.load(folder), arrays), 1024)
    with pytest.raises(CallError, match="out of"):
        host(tokens + 10**6, arrays[1])
