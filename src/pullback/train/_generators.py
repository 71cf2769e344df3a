"""The generators of NumPy and Python, whose draws a compiled step cannot repeat."""

import pickle
import random
from typing import Any

import numpy as np

from pullback._support.heap import find_generators

_KINDS = np.random.BitGenerator, np.random.RandomState, random.Random


class HostGenerators:
    """Every such generator now in the process, wherever it is kept. Finding them is slow."""

    def __init__(self) -> None:
        self._found = find_generators(_KINDS)

    def snapshot(self) -> list[bytes]:
        return [pickle.dumps(_state(x)) for x in self._found]


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):  # it also keeps half of a normal pair
        return generator.get_state(legacy=False)
    return generator.state
