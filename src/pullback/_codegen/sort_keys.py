"""Signed integers that are ordered as the numbers that they stand for, with NaN last."""

from pullback._codegen.language import Value, select
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType, bool_, int32, int64


def key_type(dtype: DType) -> DType:
    return int64 if dtype.itemsize == 8 else int32


def _mirror_negatives(bits: Value) -> Value:
    return select(bits < 0, bits ^ dtypes.extremes(bits.dtype)[1], bits)


def key_of(x: Value, descending: bool) -> Value:
    """Both zeros have one key, and so have all NaNs."""
    least, most = dtypes.extremes(signed := key_type(x.dtype))
    if KIND[x.dtype] == "f":
        key = select(x.ne(x), most, _mirror_negatives((x + 0.0).bits(signed)))
    else:
        key = x.to(signed) ^ least if x.dtype is dtypes.unsigned_of(signed) else x.to(signed)
    return ~key if descending else key


def value_of(key: Value, dtype: DType, descending: bool) -> Value:
    key = ~key if descending else key
    if KIND[dtype] == "f":
        return _mirror_negatives(key).bits(dtype)
    if dtype is dtypes.unsigned_of(key.dtype):
        key ^= dtypes.extremes(key.dtype)[0]
    return key.ne(0) if dtype is bool_ else key.to(dtype)
