"""The lowerings, by family. Importing this fills the table."""

from pullback.onnx._operators import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    reductions,
    shapes,
    types,
)
