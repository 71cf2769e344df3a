"""Every function gives its results where its arguments are, even if it never reads them."""

import inspect
import itertools
import warnings

import numpy as np

import pullback as pb

TYPES = [pb.bool, pb.int64, pb.float32, pb.complex64]
SHAPES = [(), (0,), (1,), (3,), (0, 0), (2, 0), (0, 2), (1, 1), (3, 3)]
# They take a size or a setting from a tensor's value, or are not functions of tensors.
OTHERS = [
    "arange",
    "diag_indices",
    "empty",
    "eye",
    "fftfreq",
    "full",
    "identity",
    "indices",
    "load",
    "ones",
    "ravel_multi_index",
    "rfftfreq",
    "save",
    "tri",
    "tril_indices",
    "triu_indices",
    "zeros",
]
# These give a result for each argument.
OTHERS += ["atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "meshgrid"]
FUNCTIONS = {
    f"{module.__name__}.{name}": f
    for module in (pb, pb.linalg, pb.fft, pb.nn)
    for name in module.__all__
    if inspect.isfunction(f := getattr(module, name)) and name not in OTHERS
}
FUNCTIONS |= {
    "permutation": pb.random.permutation,
    "choice": pb.random.choice,
    "stack": lambda x, y: pb.stack([x, y]),
    "concat": lambda x: pb.concat([x, np.ones(2, x.dtype)]),
    "index": lambda x, y: x[y],
    "index by a list": lambda x: x[[]],
    "slice": lambda x: x[:0],
    "set": lambda x: x.at[...].set(1),
    "set an array": lambda x: x.at[...].set(np.ones(x.shape, x.dtype)),
    "equal": lambda x: x == 2**70,
}


def attempts(x, y):
    return [(x,), (x, y), (x, y, y), (x, 0), (x, 1), (x, 2)]


def test_results_are_where_the_arguments_are(device):
    given = [
        [pb.ones(shape, dtype, device=device) for _ in range(2)]
        for shape, dtype in itertools.product(SHAPES, TYPES)
    ]
    strays, called = {}, set()
    with pb.config(compile="never"), warnings.catch_warnings(action="ignore"):
        for (name, f), pair in itertools.product(FUNCTIONS.items(), given):
            for args in attempts(*pair):
                try:
                    result = f(*args)
                except Exception:  # most of these arguments do not suit most functions
                    continue
                called.add(name)
                for y in pb.tree.leaves(result):
                    if isinstance(y, pb.Tensor) and y.device != device:
                        strays[name] = pair[0].dtype, pair[0].shape, len(args)
    assert len(called) > 250
    assert not strays
