"""WebGPU on an adapter with neither float64 nor 64-bit atomics, as Apple's are.

A process has one adapter, so test_other_adapters.py runs these in another. The device is opened
without those features, and refuses any shader that uses them.
"""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import test_operations as operations
import test_table as table
from checks import computed, on
from table import conversion

import pullback as pb
from pullback._codegen.wgsl.library import find_needed
from pullback._runtime.execute import gpu
from pullback._runtime.webgpu import device as backend

EDGES = [0, 5e-324, 1.5e-323, 2.0**-1022, 2.0**-1023, 2.0**-150, 0.5, 1, 1.5, 2.5, 3, 2**52 - 0.5]
EDGES += [2**53, 1 - 2.0**-53, 1 + 2.0**-52, 2.0**128, np.finfo(float).max, np.inf, np.nan]
EDGES = np.concatenate([EDGES, np.negative(EDGES)])
CHOSEN = "log cumsum sort matmul scatter_add scatter_multiply scatter_max astype_float16"


@pytest.fixture(scope="module", autouse=True)
def _lesser():
    whole = backend._adapter

    def lesser(wgpu):
        real = whole(wgpu)
        kept = {name: getattr(real, name) for name in ("info", "limits", "request_device_sync")}
        return SimpleNamespace(features={"shader-int64"}, **kept)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_adapter", lesser)
        assert (gpu("webgpu").dialect.float64, gpu("webgpu").machine.atomic_bytes) == ("u64", 4)


def operands(count, n=20_000):
    """Every combination of edges; any bits; numbers of like size; and those with few digits."""
    rng = np.random.default_rng(count)
    anything = rng.integers(0, 2**64, (count, n), np.uint64).view(float)
    alike = np.ldexp(rng.normal(size=(count, n)), rng.integers(-30, 60, (count, n)))
    short = (alike.view(np.uint64) & np.uint64(2**64 - 2**26)).view(float)
    edges = np.stack(np.meshgrid(*[EDGES] * count)).reshape(count, -1)
    return np.hstack([edges, anything, alike, short, alike * 2.0**-540, alike * 2.0**-1060])


def assert_same_bits(f, reference, *arrays):
    got = computed("webgpu", f(*on("webgpu", arrays)))
    with np.errstate(all="ignore"):
        want = reference(*arrays)
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(*(np.signbit(x)[want == want] for x in (got, want)))


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "subtract",
        "multiply",
        "divide",
        "remainder",
        "less",
        "less_equal",
        "equal",
        "not_equal",
    ],
)
def test_two_operands(name):
    assert_same_bits(getattr(pb, name), getattr(np, name), *operands(2))


@pytest.mark.parametrize("name", ["sqrt", "floor", "ceil", "trunc", "round"])
def test_one_operand(name):
    assert_same_bits(getattr(pb, name), getattr(np, name), *operands(1))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64", "float32"])
def test_conversions(dtype):
    (x,) = operands(1)
    assert_same_bits(lambda x: pb.astype(x, dtype), conversion(dtype).reference, x)
    other = x.view(dtype)
    assert_same_bits(lambda x: pb.astype(x, pb.float64), lambda x: x.astype(float), other)


def exact_fma(x, y, z):
    if not (math.isfinite(x) and math.isfinite(y)):
        return x * y + z
    if not math.isfinite(z):
        return z
    if not (total := Fraction(x) * Fraction(y) + Fraction(z)):
        return x * y + z  # for the sign of zero
    try:
        return float(total)
    except OverflowError:
        return math.inf if total > 0 else -math.inf


def test_fused_multiply_add():
    x, y, z = operands(3, 4000)
    with np.errstate(all="ignore"):  # sums that cancel leave the product's low half
        x, y, z = np.tile(x, 2), np.tile(y, 2), np.concatenate([z, -(x * y)])
    device = gpu("webgpu")
    main = """
    @group(0) @binding(0) var<storage, read_write> x: array<u64>;
    @compute @workgroup_size(1) fn main(@builtin(workgroup_id) at: vec3<u32>) {
      x[3u * at.x] = fused_f64(x[3u * at.x], x[3u * at.x + 1u], x[3u * at.x + 2u]);
    }"""
    text = "\n".join([*find_needed(device.dialect.library, main), main])
    pipeline, layout = device._pipeline(text, [True])
    for part in np.array_split(np.stack([x, y, z], 1), 3):
        there = device.upload(part)
        group = device._group(layout, [{"buffer": there.memory.block.handle}])
        device._submit([(pipeline, group, len(part))])
        got, want = device.download(there)[:, 0], np.array([exact_fma(*v) for v in part.tolist()])
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(*(np.signbit(x)[want == want] for x in (got, want)))


@table.rows([row for row in table.ROWS if row.name in CHOSEN.split()])
def test_rows(row):
    operations.test_values_and_types("webgpu", row)


def test_functions_of_float32_that_use_float64():
    x = np.random.default_rng(0).uniform(0.1, 9, 500).astype(np.float32)
    there, large = on("webgpu", (x, 1e20 * x))
    np.testing.assert_allclose(there**there, x.astype(float) ** x, 2e-7)
    np.testing.assert_allclose(pb.sin(large), np.sin((1e20 * x).astype(float)), 3e-7)


def test_many_writes_to_few_wide_elements():
    rng = np.random.default_rng(0)
    places, values = rng.integers(0, 7, 100_000), rng.integers(-(2**40), 2**40, 100_000)
    want = np.zeros(7, np.int64)
    np.add.at(want, places, values)
    got = pb.zeros(7, pb.int64, device="webgpu").at[places].add(values)
    assert got.tolist() == want.tolist()
