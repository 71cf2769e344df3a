"""The tensors in a file: dense, sparse, or in external data."""

import math
import os
from pathlib import PurePath
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from pullback._graph.dtypes import Array


def stored(proto: Any, folder: str | None) -> Array:
    if isinstance(proto, SparseTensorProto):
        values, places = stored(proto.values, folder), stored(proto.indices, folder)
        dense = np.zeros(math.prod(proto.dims), values.dtype)
        dense[np.ravel_multi_index(places.T, proto.dims) if places.ndim > 1 else places] = values
        return dense.reshape(tuple(proto.dims))
    if proto.data_location == TensorProto.EXTERNAL:
        raw = _external(proto, folder)
        proto = TensorProto(
            name=proto.name, dims=proto.dims, data_type=proto.data_type, raw_data=raw
        )
    try:
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise ValueError(f"onnx.load: the tensor {proto.name!r} is damaged: {error}") from None


def _external(proto: Any, folder: str | None) -> bytes:
    """ONNX's own reader refuses symbolic links, of which Hugging Face's cache is made."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = PurePath(entries.get("location", ""))
    what = f"onnx.load: the tensor {proto.name!r} is in the external file {str(location)!r}"
    if folder is None:
        raise ValueError(f"{what}. Pass the path of the model, so that it can be found")
    if location.anchor or ".." in location.parts:
        raise ValueError(f"{what}, which is outside the model's folder")
    if not os.path.isfile(path := os.path.join(folder, location)):
        raise FileNotFoundError(f"{what}, which is not in {folder}")
    size, offset = os.path.getsize(path), int(entries.get("offset", 0))
    length = int(entries.get("length", 0)) or size - offset
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{what}, which is too short: it has {size} bytes")
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(length)
