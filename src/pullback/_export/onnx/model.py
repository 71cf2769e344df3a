"""From a captured program to the files of an ONNX model."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

try:
    import onnx
except ImportError as error:
    raise ImportError("export: ONNX needs the onnx package: pip install '.[onnx]'") from error
from onnx import helper

import pullback as pb
from pullback._control.attention import FlashAttention
from pullback._control.kernel_loops import CUSTOM_KERNEL, as_loops
from pullback._export.capture import Captured, Port, refuse
from pullback._export.factorizations import LOOPS, factorize_in_loops
from pullback._export.fourier import transform_in_loops
from pullback._export.names import spell
from pullback._export.onnx.complexes import split_complex
from pullback._export.onnx.control import write_program
from pullback._export.onnx.decompositions import FORMULAS, MOVEMENTS
from pullback._export.onnx.graph import GraphBuilder, get_code
from pullback._export.onnx.operators import OPERATORS, keep_composites
from pullback._export.rewrites import (
    describe_condition,
    fail_at_limit,
    fold_empty,
    rewrite,
)
from pullback._ir.node import Node, Step
from pullback._ir.origins import format_formula
from pullback._ir.program import Program, replay
from pullback._ir.rewrite import Rewriter
from pullback._ir.sizes import Size, names_in, round_up
from pullback._loops import rules
from pullback._loops.simplify import expand
from pullback._primitives.extern import DecomposableCall
from pullback._primitives.fourier import Fourier
from pullback._primitives.higher_order import types_of
from pullback._support.dtypes import KIND, Array, real_of
from pullback._tensor.degeneracy.extrapolation import LIMIT

OPSET, IR_VERSION = 20, 9  # the first with Gelu. onnxruntime has had it since 1.18
MAX_EMBEDDED = (1 << 31) - (64 << 20)  # bytes of weights: Protocol Buffers stop at 2 GB
MIN_EXTERNAL, PAGE = 1024, 4096  # bytes. Shape inference reads the small tensors

_PLAIN = [*rules.EMPTY, *rules.VIEWS, *rules.ARITHMETIC]
# Operators are found before decomposition takes their patterns apart.
_PASSES = Rewriter([*_PLAIN, *OPERATORS]), Rewriter([*_PLAIN, *FORMULAS, *MOVEMENTS])


def _replace_extern(step: Step, operands: list[Node]) -> Any:
    if isinstance(step.op, Fourier):
        return transform_in_loops(step, *operands)
    if step.op.name in LOOPS:
        is_fixed = not names_in(tuple(x.shape for x in operands))
        is_empty = is_fixed and any(x.size == 0 for x in operands)
        return (fold_empty if is_empty else factorize_in_loops)(step, operands)
    if step.op is CUSTOM_KERNEL:
        return expand(as_loops(operands, step.params)).apply(*operands)
    if isinstance(step.op, FlashAttention):
        definition = partial(step.op.definition, biased=step.params[0])
        return expand(Program.build(types_of(operands), definition)).apply(*operands)
    if isinstance(step.op, DecomposableCall):
        return step.op.decompose(operands, step.params)
    return fail_at_limit(step) if step.op is LIMIT else replay(step, operands)


def _lower(program: Program) -> Program:
    program = rewrite(expand(rewrite(program, keep_composites)), _replace_extern)
    program = split_complex(program)
    for rewriter in _PASSES:
        program = rewrite(program, replay, rewriter)
    return program


def _split(g: GraphBuilder, x: str, dtype: Any) -> list[str]:
    """A complex tensor has its two parts along a last axis."""
    if KIND[dtype] != "c":
        return [g.carry(x, dtype)]
    return [g.add("Gather", x, g.constant(part), axis=-1) for part in range(2)]


def _join(g: GraphBuilder, parts: Iterator[str], dtype: Any) -> str:
    if KIND[dtype] != "c":
        return g.settle(next(parts), dtype)
    return g.add(
        "Concat", *(g.add("Unsqueeze", next(parts), g.constant([-1])) for _ in range(2)), axis=-1
    )


def _as_reals(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def _declare(port: Port, captured: Captured) -> onnx.ValueInfoProto:
    def spell(size: Any) -> Any:
        if type(size) is not Size:
            return size
        return next(
            (x for name, x in captured.sizes.items() if name is size.atom), format_formula(size)
        )

    is_complex = KIND[port.dtype] == "c"
    shape, note = [*map(spell, port.shape), *[2] * is_complex], "complex, as pairs" * is_complex
    return helper.make_tensor_value_info(port.name, get_code(real_of(port.dtype)), shape, note)


def _check_sizes(g: GraphBuilder, captured: Captured) -> Iterator[str]:
    """Runtimes do not compare the axes that share a name. Each check gives a scalar 0."""
    solutions, axes = captured.solve_sizes()
    for name, (at, axis) in axes.items():
        size = captured.arguments[at].shape[axis]
        if type(size) is Size:
            g.sizes[name.size] = g.read_size(captured.arguments[at].name, axis)
    g.sizes |= {name.size: g.size(size) for name, size in solutions.items()}
    for name, (at, axis) in axes.items():
        size = (port := captured.arguments[at]).shape[axis]
        if type(size) is Size and g.size(size) != g.size(name.size):
            differs = g.add("Not", g.add("Equal", g.size(size), g.size(name.size)))
            yield g.require(differs, f"axis {axis} of {port.name} must be {format_formula(size)}")


def _write_variants(
    g: GraphBuilder,
    variants: Sequence[Captured],
    inputs: list[str],
    sizes: list[str],
    zeros: list[str],
) -> list[str]:
    """The first that holds runs, and it is an error if none does. `zeros` are earlier checks."""
    captured, *rest = variants
    program, names = _lower(captured.program), [name.size for name in captured.sizes]
    g.sizes = dict(zip(names, sizes, strict=True))
    broken = {x: g.add("Less", g.size(x), g.constant(0)) for x in captured.conditions}
    if rest and broken:
        return g.choose(
            g.add("Squeeze", reduce(partial(g.add, "Or"), broken.values())),
            lambda inner: _write_variants(inner, rest, inputs, sizes, []),
            lambda inner: write_program(inner, program, inputs),
            program.results,
        )
    zeros += (
        g.require(x, f"the program needs {describe_condition(size)}") for size, x in broken.items()
    )
    # The checks come first, or an operator that meets a bad size would fail in its own words.
    g.sizes = {
        name: reduce(partial(g.add, "Add"), zeros, x) for name, x in zip(names, sizes, strict=True)
    }
    outputs = write_program(g, program, inputs)
    return [_wait_for(g, outputs[0], zeros), *outputs[1:]]


def _wait_for(g: GraphBuilder, x: str, zeros: list[str]) -> str:
    """`x`, so that no runtime can drop the checks."""
    shape = reduce(partial(g.add, "Add"), zeros, g.add("Shape", x)) if zeros else None
    return g.add("Reshape", x, shape, allowzero=1) if shape else x


def _build_graph(
    name: str, variants: Sequence[Captured]
) -> tuple[onnx.GraphProto, dict[str, Array]]:
    g, captured = GraphBuilder(), variants[0]
    written = [captured.arguments[index] for index in captured.updates]
    ports = [*captured.results, *(x._replace(name=f"new_{x.name}") for x in written)]
    names = [x.name for x in (*ports, *captured.arguments)]
    if not ports or len(set(names)) < len(names):
        raise TypeError("export: an ONNX model needs an output, and for each a name of its own")
    zeros = list(_check_sizes(g, captured))
    sizes = [g.size(name.size) for name in captured.sizes]
    inputs = [
        *(x.name for x in captured.arguments),
        *(g.add_weight(_as_reals(x)) for x in captured.closure),
    ]
    types = (dtype for _, dtype in captured.program.inputs)
    parts = [part for x, dtype in zip(inputs, types, strict=True) for part in _split(g, x, dtype)]
    outputs = iter(_write_variants(g, variants, parts, sizes, list(zeros)))
    values = [_join(g, outputs, port.dtype) for port in ports]
    zeros = zeros * (len(variants) > 1) + [g.add("Mul", x, g.constant(0)) for x in outputs]
    values[0] = _wait_for(g, values[0], zeros)
    g.nodes += (
        helper.make_node("Identity", [x], [port.name])
        for x, port in zip(values, ports, strict=True)
    )
    takes, gives = ([_declare(x, captured) for x in side] for side in (captured.arguments, ports))
    return helper.make_graph(g.nodes, name, takes, gives), g.initializers


def _list_inputs(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _list_inputs(attribute.g)


def list_files(
    path: Path, variants: Sequence[Captured], external: bool | None
) -> dict[str, Sequence[Any]]:
    """The pieces of each, by its name."""
    for index, at in (captured := variants[0]).updates.items():
        if index >= len(captured.arguments):
            program = captured.program
            step = program.steps[max(program.outputs[at] - len(program.inputs), 0)]
            remedy = (
                "Pass such tensors in and return them, or call `eval()` on a model with dropout."
            )
            refuse("ONNX", "state, such as a random generator's or an optimiser's", step, remedy)
    graph, arrays = _build_graph(spell(path.stem), variants)
    used, data, end = set(_list_inputs(graph)), list[Any](), 0
    arrays = {name: x for name, x in arrays.items() if name in used}
    is_large = sum(x.nbytes for x in arrays.values()) > MAX_EMBEDDED
    is_external = is_large if external is None else external
    if is_large and not is_external:
        raise ValueError("export: an ONNX file holds at most 2 GB, so the weights must be external")
    for name, x in arrays.items():
        tensor = graph.initializer.add(name=name, dims=x.shape, data_type=get_code(x.dtype))
        if not is_external or x.nbytes < MIN_EXTERNAL:
            tensor.raw_data = x.tobytes()
            continue
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": f"{path.name}.data", "offset": end, "length": x.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        data += x.reshape(-1).view(np.uint8), bytes(-x.nbytes % PAGE)
        end += round_up(x.nbytes, PAGE)
    model = helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="pullback", producer_version=pb.__version__,
    )  # fmt: skip
    return {path.name: [model.SerializeToString()], **({f"{path.name}.data": data} if data else {})}
