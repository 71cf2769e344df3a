"""The generators of NumPy and Python, whose draws a compiled step cannot repeat."""

import gc
import pickle
import random
from typing import Any

import numpy as np

_KINDS = np.random.BitGenerator, np.random.RandomState, random.Random


class HostGenerators:
    """Every such generator now in the process, wherever it is kept. Finding them is slow."""

    def __init__(self) -> None:
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _KINDS)}
        kinds = {kind for kind in kinds if not issubclass(kind, random.SystemRandom)}  # no state
        self._found = [x for x in objects if type(x) in kinds]

    def snapshot(self) -> list[bytes]:
        return [pickle.dumps(_state(x)) for x in self._found]


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):  # it also keeps half of a normal pair
        return generator.get_state(legacy=False)
    return generator.state
