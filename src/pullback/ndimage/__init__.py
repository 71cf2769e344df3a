"""Interpolation in tensors of any number of axes, as in `scipy.ndimage`."""

from pullback._support.hints import names as _hints
from pullback.ndimage._interpolation import map_coordinates

__all__ = ["map_coordinates"]

_hints.hint_module(globals())
