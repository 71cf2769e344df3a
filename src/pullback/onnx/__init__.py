"""ONNX models as modules. This needs the `onnx` extra; see [ONNX](onnx.md).

`pb.onnx.backend` is ONNX's backend interface, with `prepare`, `run_model`, `run_node` and
`supports_device`.
"""

from pullback.onnx import backend
from pullback.onnx._loading import load

__all__ = ["backend", "load"]
