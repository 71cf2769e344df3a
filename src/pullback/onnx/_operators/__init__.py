"""The lowerings, by family. Importing this fills the table."""

from pullback.onnx._operators import (  # noqa: F401
    attention,
    casts,
    control,
    detection,
    elementwise,
    indexing,
    layers,
    microsoft,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
