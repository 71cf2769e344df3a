"""The generators of NumPy and Python, whose draws a compiled step cannot repeat."""

import gc
import pickle
import random
from typing import Any

import numpy as np

_KINDS = np.random.BitGenerator, np.random.RandomState, random.Random


class HostGenerators:
    """The state of every such generator in the process, wherever it is kept, at one moment."""

    def __init__(self) -> None:
        kinds = {kind for kind in set(map(type, gc.get_objects())) if issubclass(kind, _KINDS)}
        kinds = {kind for kind in kinds if not issubclass(kind, random.SystemRandom)}  # no state
        self._states = [(x, _state(x)) for x in gc.get_objects() if type(x) in kinds]

    def have_drawn(self) -> bool:
        return any(pickle.dumps(_state(x)) != pickle.dumps(state) for x, state in self._states)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):  # it also keeps half of a normal pair
        return generator.get_state(legacy=False)
    return generator.state
