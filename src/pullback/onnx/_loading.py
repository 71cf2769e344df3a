"""From a file to a module. The onnx package is imported only when a model is loaded."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pullback.onnx._model import Model

MAX_BYTES = 2**31 - 1  # in a protocol buffer. Larger models have external data


def require_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise ImportError(
            'pb.onnx needs the onnx package: run `pip install ".[onnx]"` in a clone of pullback'
        ) from error
    return onnx


def load(path_or_proto: Any) -> Model:
    """An ONNX model as an `nn.Module`. See docs/onnx.md.

    Args:
        path_or_proto: A path, a `ModelProto` or the bytes of one. External data needs the path.

    Returns:
        A module to call with the graph's inputs, in order or by name, for a tuple of the outputs.
        Its floating weights are parameters, under their names in the file. `input_specs` maps the
        inputs' names to their `pb.Spec`s, and `output_names` lists the outputs.

    Raises:
        NotImplementedError: If the model cannot be run. The message lists all that it lacks.
        ValueError: If it is no ONNX model, is damaged, or exceeds a limit.
        OSError: If the file or its external data cannot be read.
        ImportError: If the `onnx` extra is not installed.

    >>> import onnx.parser
    >>> model = pb.onnx.load(onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 21]>
    ...     scale (float[n, 2] x) => (float[n, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }'''))
    >>> model(pb.ones((1, 2)))[0].tolist(), model.input_specs
    ([[2.0, 3.0]], {'x': Spec(('n', 2), float32)})
    """
    onnx = require_onnx()
    from pullback._files.limits import MAX_QUOTED, check_size
    from pullback.onnx._model import Model

    proto, folder, what = path_or_proto, None, "this"
    try:
        if isinstance(proto, str | os.PathLike):
            what = os.path.expanduser(proto)
            folder = os.path.dirname(os.path.abspath(what))
            check_size(Path(what), MAX_BYTES)
            proto = onnx.load_model(what, load_external_data=False)
        elif isinstance(proto, bytes):
            proto = onnx.load_model_from_string(proto)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # each of ONNX's formats has error types of its own
        cause = str(error)[:MAX_QUOTED]
        raise ValueError(f"onnx.load: {what} is not an ONNX model ({cause})") from None
    if not isinstance(proto, onnx.ModelProto):
        raise TypeError(f"onnx.load: expected a path or a ModelProto, not {type(proto).__name__}")
    if not proto.graph.output:
        raise ValueError(f"onnx.load: {what} is not an ONNX model, or its graph has no outputs")
    try:
        return Model(proto, folder)
    except (AttributeError, LookupError, TypeError) as error:  # such as a name that is not UTF-8
        cause = f"{type(error).__name__}: {str(error)[:MAX_QUOTED]}"
        raise ValueError(f"onnx.load: {what} is damaged ({cause})") from error
