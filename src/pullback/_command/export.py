"""`pullback export`: a pretrained or ONNX model as a program that runs without Python."""

import argparse
import inspect
from collections import OrderedDict
from keyword import iskeyword
from typing import Any

import pullback as pb


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="write a model as a C library, as WebAssembly or as ONNX",
        description="Write a model as a program that runs without Python. Its named sizes stay "
        "variable.",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file, a folder, or a name on the Hugging Face hub")
    add("output", metavar="OUTPUT", help="a path that ends in .a, .wasm or .onnx")
    add("--size", action="append", default=[], metavar="NAME=N", help="fix a named size")
    add("--target", help="native, or another CPU and system, such as aarch64-linux")
    add("--threads", type=int, default=1, metavar="N", help="the most that a library can use")
    add("--external-weights", action="store_true", default=None, help="in a file beside it")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="of a pretrained model")
    add("--quantize", choices=("int8",), help="give a pretrained model 8-bit weights")


def _load_for_export(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any], list[str]]:
    """The model, the spec of each input, and the names of its outputs."""
    if not arguments.model.lower().endswith(".onnx"):
        model = pb.models.load(arguments.model, dtype=arguments.dtype, quantize=arguments.quantize)
        if getattr(getattr(model, "head", None), "is_pair", False):
            return model, model._input_specs(), ["start_logits", "end_logits"]
        return (lambda *xs: [model(*xs)]), model._input_specs(), ["result"]
    if arguments.dtype or arguments.quantize:
        raise ValueError("--dtype and --quantize are for pretrained models, not for ONNX files")
    graph = pb.onnx.load(arguments.model)
    if unknown := [name for name, spec in graph.input_specs.items() if spec is None]:
        raise ValueError(f"the input {unknown[0]!r} is no tensor of a known rank")
    names = list(graph.input_specs)
    call = lambda *xs: graph(**dict(zip(names, xs, strict=True)))  # noqa: E731
    return call, graph.input_specs, graph.output_names


def _run(arguments: argparse.Namespace) -> None:
    from pullback._export.names import Identifiers

    model, specs, outputs = _load_for_export(arguments)
    known, fixed = [n for x in specs.values() for n in x.shape if isinstance(n, str)], {}
    for text in arguments.size:
        name, _, size = text.partition("=")
        if name not in known or not size.isdecimal():
            listed = ", ".join(dict.fromkeys(known)) or "none"
            raise ValueError(f"--size {text}: expected NAME=N, where the names are: {listed}")
        fixed[name] = int(size)

    def run(*inputs: Any) -> Any:
        return OrderedDict(zip(outputs, model(*inputs), strict=True))

    names = map(Identifiers().make, specs)
    parameters = [
        inspect.Parameter(x + "_" * iskeyword(x), inspect.Parameter.POSITIONAL_ONLY) for x in names
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    given = (pb.Spec([fixed.get(n, n) for n in x.shape], x.dtype) for x in specs.values())
    settings = {key: getattr(arguments, key) for key in ("target", "threads", "external_weights")}
    pb.export(arguments.output, run, *given, **settings)
