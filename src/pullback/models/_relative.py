"""A learned bias of the attention scores for each distance, as in T5 and MPNet."""

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.models._layers import Positions
from pullback.models._weights import Weights

MAX_DISTANCE = 1 << 16


class RelativeBias(Positions):
    """Half the buckets are for one distance each. The others grow, up to `farthest`."""

    def __init__(self, w: Weights, buckets: int, heads: int, farthest: int, causal: bool) -> None:
        self._side = buckets if causal else buckets // 2  # buckets for one direction
        if not 0 < self._side // 2 < farthest <= MAX_DISTANCE:
            raise ValueError(
                f"the config's {buckets} buckets do not fit relative distances up to {farthest}"
            )
        super().__init__(w, buckets, heads)
        self._farthest, self._causal = farthest, causal

    def between(self, queries: Tensor, keys: int) -> Tensor:
        """`(1, heads, queries, keys)`, for the queries at these positions."""
        exact, distances = self._side // 2, np.arange(self._farthest + 1)
        share = np.log(np.maximum(distances, 1) / exact) / np.log(self._farthest / exact)
        wide = exact + np.floor(share * (self._side - exact) + 1e-9)  # a power of 2 starts a bucket
        table = np.where(distances < exact, distances, np.minimum(wide, self._side - 1))
        ahead = pb.arange(keys) - queries[:, None]
        distance = pb.maximum(-ahead, 0) if self._causal else pb.abs(ahead)
        bucket = pb.asarray(table, pb.int64)[pb.minimum(distance, self._farthest)]
        bias = self(bucket if self._causal else bucket + (ahead > 0) * self._side)
        return pb.moveaxis(bias, 2, 0)[None]
