"""The product with a quantised matrix, on inputs that its rounding to 16 bits leaves alone."""

import numpy as np
from table import Row, on_nodes

import pullback as pb
from pullback._primitives.quantized import quantized_matmul


def reference(scale, x, codes):
    fields = np.ascontiguousarray(codes[0].transpose(2, 0, 1)).view(np.uint8)
    return x @ ((fields - 128.0) * scale[0].T[..., None]).reshape(16, -1).T


def multiply(scale, x, codes):
    product = on_nodes(lambda *xs: quantized_matmul(*xs, bits=8))
    return product(pb.astype(x, scale.dtype), pb.astype(codes, pb.int32), scale)


ROWS = [
    Row(
        "quantized_matmul",
        multiply,
        reference,
        ["float32", "float64"],
        lambda n: [(1, 3, 16)],
        low=-0.01,
        high=0.01,
        fixed=lambda rng, n: [
            rng.integers(-1, 2, (n, 24)),
            rng.integers(-(2**31), 2**31, (1, 3, 2, 16), np.int32),
        ],
    )
]
