"""The tensors in a file: dense, sparse, or in external data."""

import math
import os
from pathlib import PurePath
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from pullback._files.limits import GIB, MAX_QUOTED, MIB, Budget
from pullback._primitives.views import MAX_AXES
from pullback._support.dtypes import Array

MAX_DENSE_BYTES = 4 * GIB
WIDEST = 16  # bytes in an element


class Storage:
    """The tensors of one model. `folder` is where its external data is."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder, self._dense_bytes = folder, 0
        self._budgets: dict[str, Budget] = {}

    def array(self, proto: Any) -> Array:
        name = getattr(proto, "values", proto).name
        try:
            return self._array(proto)
        except (ValueError, FileNotFoundError) as error:
            kind = ValueError if isinstance(error, ValueError) else FileNotFoundError
            cause = str(error)[:MAX_QUOTED]
            raise kind(f"onnx.load: cannot read the tensor {name!r:.200}: {cause}") from None

    def _array(self, proto: Any) -> Array:
        if len(proto.dims) > MAX_AXES:
            raise ValueError(f"it has more axes than the limit of {MAX_AXES}")
        if min(proto.dims, default=0) < 0:  # NumPy would work out a size of -1
            raise ValueError(f"it is damaged: its shape is {tuple(proto.dims)}")
        if isinstance(proto, SparseTensorProto):
            values, places = self._array(proto.values), self._array(proto.indices)
            return self._dense(values, places, tuple(proto.dims))
        if proto.data_location == TensorProto.EXTERNAL:
            raw = self._external(proto)
            proto = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=raw)
        try:
            return numpy_helper.to_array(proto)
        except ValueError as error:
            raise ValueError(f"it is damaged: {error}") from None

    def _dense(self, values: Array, places: Array, shape: tuple[int, ...]) -> Array:
        self._dense_bytes += (size := math.prod(shape)) * values.itemsize
        if self._dense_bytes > MAX_DENSE_BYTES:
            raise ValueError(
                f"made dense, sparse tensors pass the limit of {MAX_DENSE_BYTES:,} bytes"
            )
        fits = values.ndim == 1 and places.shape in (values.shape, (values.size, len(shape)))
        ends = shape if places.ndim > 1 else size
        if not fits or places.dtype.kind not in "iu" or ((places < 0) | (places >= ends)).any():
            raise ValueError(f"it is damaged: its indices do not fit its values and shape {shape}")
        flat = np.ravel_multi_index(places.T, shape) if places.ndim > 1 else places
        if np.unique(flat).size < values.size:
            raise ValueError("it is damaged: it gives two values for one index")
        dense = np.zeros(size, values.dtype)
        dense[flat] = values
        return dense.reshape(shape)

    def _external(self, proto: Any) -> bytes:
        """ONNX's own reader refuses symbolic links, of which Hugging Face's cache is made."""
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = PurePath(entries.get("location", ""))
        what = f"it is in the external file {str(location)!r:.200}"
        if self._folder is None:
            raise ValueError(f"{what}. Pass the path of the model, so that it can be found")
        if location.anchor or ".." in location.parts:
            raise ValueError(f"{what}, which is outside the model's folder")
        if not os.path.isfile(path := os.path.join(self._folder, location)):
            raise FileNotFoundError(f"{what}, which is not in {self._folder}")
        size, offset = os.path.getsize(path), int(entries.get("offset", 0))
        count = math.prod(proto.dims)
        length = int(entries.get("length", 0)) or (size - offset if count else 0)
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(f"{what}, which is too short: it has {size} bytes")
        if length > WIDEST * count:
            raise ValueError(f"{what}, with {length:,} bytes for the shape {tuple(proto.dims)}")
        budget = self._budgets.setdefault(path, Budget(f"{what}, whose tensors", size, 256 * MIB))
        budget.spend(length, "reading the same bytes again")
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(length)
