"""Whole programs, run by processes that have no pullback, beside `jit`."""

import platform
import re

import drivers
import numpy as np
import onnx
import pytest
from drivers import parse, run, write_c
from formats import assert_agree
from hosts import HERE
from shipped import PROGRAMS, make

import pullback as pb

STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs an x86-64 compiler")


def ship(path, options=None, **settings):
    """Gives the specs, the calls, and what `jit` gives for them, with the same state."""
    f, specs, calls = make(path.stem, **options or {})
    pb.export(path, f, *specs, **settings)
    jitted = pb.jit(f)
    return (
        specs,
        calls,
        [[np.asarray(x.detach()) for x in pb.tree.leaves(jitted(*xs))] for xs in calls],
    )


def check(output, wanted):
    assert_agree(*parse(output, wanted), steps=256)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", PROGRAMS)
def test_from_c_under_address_sanitizer(tmp_path, name, threads):
    target = "native" if threads > 1 else None
    specs, calls, wanted = ship(path := tmp_path / f"{name}.a", threads=threads, target=target)
    run(
        "cc",
        "-std=c99",
        *STRICT,
        "-fsanitize=address,undefined",
        *write_c(path, specs, calls, wanted),
    )
    check(run(path.with_suffix("")), wanted)


def test_from_cpp(tmp_path):
    specs, calls, wanted = ship(path := tmp_path / "training.a", threads=2)
    run("g++", "-std=c++20", *STRICT, *write_c(path, specs, calls, wanted))
    check(run(path.with_suffix("")), wanted)


@pytest.mark.parametrize("name", PROGRAMS)
def test_from_node(tmp_path, name):
    _, calls, wanted = ship(path := tmp_path / f"{name}.wasm")
    check(drivers.run_in_node(path, calls), wanted)


@pytest.mark.parametrize(
    ("name", "operators"),
    {
        "mlp": "MatMul Relu",
        "cnn": "Conv Relu MaxPool AveragePool",
        "transformer": "LayerNormalization Gelu Softmax",
        "simulation": "Loop",
    }.items(),
)
def test_on_onnxruntime(tmp_path, name, operators):
    specs, calls, wanted = ship(path := tmp_path / f"{name}.onnx")
    check(drivers.run_on_onnxruntime(path, calls), wanted)
    graph = onnx.load(path).graph
    assert set(operators.split()) <= {node.op_type for node in graph.node}
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == specs[0].shape[0]


@pytest.mark.parametrize("name", ["mlp", "transformer"])
def test_an_imported_model_is_exported_again(tmp_path, name):
    specs, calls, wanted = ship(first := tmp_path / f"{name}.onnx")
    pb.export(second := tmp_path / "again.onnx", pb.onnx.load(first), *specs)
    check(drivers.run_on_onnxruntime(second, calls), wanted)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_aarch64(tmp_path, name):
    specs, calls, wanted = ship(path := tmp_path / f"{name}.a", target="aarch64-linux", threads=2)
    run("aarch64-linux-gnu-gcc", "-static", *write_c(path, specs, calls, wanted))
    check(run("qemu-aarch64", "-cpu", "cortex-a53", path.with_suffix("")), wanted)


@pytest.mark.parametrize(
    ("name", "options"), [("cnn", {"width": 4}), ("simulation", {}), ("training", {})]
)
def test_on_a_cortex_m_with_no_system(tmp_path, name, options):
    specs, calls, wanted = ship(path := tmp_path / f"{name}.a", options, target="cortex-m4")
    cpu = "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"
    layout = "-nostartfiles", "-Wl,--section-start=.vectors=0,-Ttext=0x400,--entry=reset"
    arguments = write_c(path, specs, calls, wanted, drivers.BARE)
    run("arm-none-eabi-gcc", *cpu, *layout, HERE / "cortex_m.c", *arguments)
    board = "qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-nic", "none"
    output = run(*board, "-semihosting", "-kernel", path.with_suffix(""))
    check(re.sub("(?m)^qemu-system-arm: warning.*\n", "", output), wanted)


@on_x86
@pytest.mark.parametrize("cpu", ["qemu64", "SandyBridge", "Haswell"])
def test_the_default_runs_on_older_cpus(tmp_path, cpu):
    specs, calls, wanted = ship(path := tmp_path / "transformer.a", {"depth": 1})
    run("cc", "-static", *write_c(path, specs, calls, wanted))
    output = run("qemu-x86_64", "-cpu", cpu, path.with_suffix(""))
    check(re.sub("(?m)^qemu-x86_64: warning.*\n", "", output), wanted)


MACOS = "lld -flavor darwin -platform_version macos 11 11 -dylib -undefined dynamic_lookup"
WINDOWS = "lld -flavor link /dll /noentry /force:unresolved /machine:x64"


@pytest.mark.parametrize(
    ("target", "command"),
    [
        ("arm64-apple-macos", MACOS + " -arch arm64 -u _mlp_run -o {out}"),
        ("x86-64-macos", MACOS + " -arch x86_64 -u _mlp_run -o {out}"),
        ("x86_64-pc-windows-msvc", WINDOWS + " /export:mlp_run /out:{out}"),
    ],
)
def test_other_systems_linkers_take_the_library(tmp_path, target, command):
    f, specs, _ = make("mlp")
    pb.export(path := tmp_path / "mlp.a", f, *specs, target=target)
    run(*(word.format(out=tmp_path / "linked") for word in command.split()), path)
    assert np.asarray(f[0].weight.detach()).tobytes() in (tmp_path / "linked").read_bytes()


def test_the_code_of_an_mlp_is_small(tmp_path):
    f, specs, _ = make("mlp")
    pb.export(tmp_path / "mlp.a", f, *specs, external_weights=True)
    assert (tmp_path / "mlp.a").stat().st_size < 100_000
