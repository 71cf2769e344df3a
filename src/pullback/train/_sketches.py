"""Short summaries of arrays, which tell other data from the same data rounded otherwise."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

import pullback as pb
from pullback._ir.sizes import ceiling
from pullback._support.dtypes import Array
from pullback._tensor.trees import parts_of
from pullback.data._datasets import Columns, Subset, indexable, is_streamed

# For each array: its size, its norm, and its product with a fixed, random vector.
Sketch: TypeAlias = list[list[float]]

TOLERANCE = 1e-5
MAX_ELEMENTS = 1 << 22  # of larger data, only evenly spaced parts are read
MAX_SAMPLES = 4096  # of a list
STRUCTURE = -1  # stands for all arrays, where two sketches have different numbers of them


def sketch(tree: Any, limit: int = MAX_ELEMENTS) -> Sketch:
    """Of the arrays and numbers in a tree, reading about `limit` elements of each."""
    return [_summarize(x, limit) for x in _arrays(tree)]


def differences(ours: Sketch, theirs: Sketch) -> set[int]:
    """The numbers of the arrays that differ."""
    if len(ours) != len(theirs):
        return {STRUCTURE}
    return {
        at
        for at, (a, b) in enumerate(zip(ours, theirs, strict=True))
        if a[0] != b[0] or math.dist(a, b) > TOLERANCE * max(a[1], b[1])
    }


def sketch_stored(dataset: Any) -> Sketch:
    """Of the samples, if they lie in arrays or a list. This runs none of a data set's own code."""
    if is_streamed(dataset):
        return []
    source = indexable("fit", dataset)
    places = np.arange(len(source))
    while type(source).__getitem__ is Subset.__getitem__:
        source, places = source._source, source.indices[places]
    if type(source).__getitem__ is Columns.__getitem__:
        return sketch(source[_subsample(places, source[places[:1]], len(places))])
    if type(source) is not list:
        return []
    arrays = _arrays([source[at] for at in _subsample(places, source[places[0]], MAX_SAMPLES)])
    # Apart, or large integers would hide small differences in the rest.
    kinds = ([x.ravel() for x in arrays if (x.dtype.kind in "biu") == exact] for exact in (0, 1))
    return sketch([np.concatenate(group) for group in kinds if group])


def _subsample(places: Array, sample: Any, limit: int) -> Array:
    size = sum(x.size for x in _arrays(sample))
    return places[:: ceiling(len(places), min(limit, MAX_ELEMENTS // max(size, 1) + 1))]


def _arrays(tree: Any) -> list[Array]:
    """Text is left out: it is often a path, which may differ between machines."""
    if isinstance(tree, pb.Tensor):
        return [np.asarray(tree.detach())]
    if isinstance(tree, list) and tree and set(map(type, tree)) <= {int, float}:
        return [np.asarray(tree, np.float64)]
    if isinstance(tree, np.ndarray | np.generic | int | float | complex):
        return [x] if np.can_cast((x := np.asarray(tree)).dtype, np.complex128) else []
    opened = parts_of(dict(tree) if isinstance(tree, Mapping) else tree)
    return [x for part in opened[1] for x in _arrays(part)] if opened else []


def _summarize(array: Array, limit: int) -> list[float]:
    x = array.ravel()[:: ceiling(array.size, limit) or 1]
    x = x.real + 2 * x.imag if x.dtype.kind == "c" else x
    x = np.clip(np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0), -1e100, 1e100)
    # NumPy never changes what `RandomState` draws, so a saved sketch stays good.
    direction = np.random.RandomState(0).random_sample(x.size) - 0.5
    return [array.size, math.sqrt(x @ x), float(x @ direction)]
