"""The rows of sliding windows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from table import ANY, INEXACT, Row, on_nodes

from pullback import nn
from pullback._primitives.windows import windows


def convolved(x, kernel):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
    return np.einsum("bilk,oik->bol", sliding_window_view(padded, 3, -1)[:, :, ::2], kernel)


ROWS = [
    Row(
        "windows",
        on_nodes(lambda x: windows(x, 1, (x.shape[1] - 3) // 2, 2, 3, 2)),
        lambda x: sliding_window_view(x, 5, 1)[:, ::2, ::2],
        ANY,
        lambda n: [(2, n + 5)],
        exact=True,
    ),
    Row(
        "convolve",
        lambda x, kernel: nn.conv1d(x, kernel, stride=2, padding=1),
        convolved,
        INEXACT,
        lambda n: [(2, 2, n + 1), (3, 2, 3)],
    ),
    Row(
        "first_max",
        lambda x: nn.max_pool1d(x, 3, 2),
        lambda x: sliding_window_view(x, 3, -1)[:, ::2].max(-1),
        "iuf",
        lambda n: [(2, n + 3)],
        exact=True,
    ),
]
