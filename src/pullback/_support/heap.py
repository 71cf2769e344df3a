"""Finding generators wherever a program keeps them."""

import gc
import random
from typing import Any


def find_generators(bases: tuple[type, ...]) -> list[Any]:
    """Every instance of `bases` in the process that has a state. It takes a pass over the heap."""
    gc.unfreeze()  # what `gc.freeze` set aside is not listed, and a generator may be among it
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, bases)}
    kinds = {kind for kind in kinds if not issubclass(kind, random.SystemRandom)}
    return [x for x in objects if type(x) in kinds]
