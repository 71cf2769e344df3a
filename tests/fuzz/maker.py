"""The state of a random program while it is traced: its sizes, its values and its inputs."""

import math
import random
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback._ir.sizes import substitute

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [*[pb.float32] * 6, *[pb.float64] * 3, pb.float16, pb.bfloat16]
INEXACT = [*FLOATS, pb.complex64, pb.complex128]
DTYPES = [*INEXACT, *INTEGERS, pb.bool]
# Around the widths of vectors and tiles, and the lengths at which sums and products are cut.
EDGES = [n + d for n in (8, 12, 16, 24, 32, 48, 64, 96, 128, 256) for d in (-1, 0, 1)]
EDGES += [300, 511, 513, 1000, 1024, 1025, 1537, 2049, 2400, 4097, 16385, 70001]


class Unfit(Exception):  # noqa: N818 (it is no error)
    """This step does not suit the value at hand, so another is drawn."""


def need(condition):
    if not condition:
        raise Unfit


def kind(x):
    return "f" if x.dtype == pb.bfloat16 else x.dtype.kind


class Input(NamedTuple):
    """Its sizes are ints or formulas. If it has a `bound`, it holds indices into that size."""

    shape: tuple
    dtype: np.dtype
    bound: int | str | None = None


def _spelt(size):
    return size if size is None or type(size) is int else str(size)


class Inputs:
    """A program asks for inputs as it goes. Its first trace finds them, and later ones get them.

    `sizes` are the largest values of the named sizes.
    """

    def __init__(self, sizes):
        self.sizes, self.wanted, self.given = sizes, {}, None

    def take(self, key, shape, dtype, bound):
        wanted = Input(tuple(map(_spelt, shape)), dtype, _spelt(bound))
        need("min" not in str(wanted) and "max" not in str(wanted))  # a `Spec` cannot say those
        if self.given is None:
            self.wanted[key] = wanted
            return pb.zeros(shape, dtype)
        need(self.wanted.get(key) == wanted)
        return self.given[key]


class Maker:
    """The same seed makes the same steps. No value has many more elements than `room`."""

    def __init__(self, seed, inputs, room, pool=(), depth=0, smooth=False):
        self.rng, self.inputs, self.room = random.Random(seed), inputs, max(room, 8)
        self.pool, self.depth, self.smooth = list(pool), depth, smooth
        self.log, self.judging = [], False  # whether a last step gives its operands instead

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def count(self, *shape):
        """The elements of a shape, at the largest values of any named sizes."""
        size = math.prod(shape)
        names = getattr(size, "names", ())
        return substitute(size, {name: self.inputs.sizes[name.text] for name in names})

    def size(self, *beside, most=math.inf):
        """A size for one more axis, beside these."""
        room = max(min(self.room // max(self.count(*beside), 1), most), 2)
        draw, edges = self.rng.random(), [n for n in EDGES if n <= room]
        named = [n for x in self.pool[:1] for n in x.shape if type(n) is not int]
        if named and self.chance(0.25) and self.count(size := self.rng.choice(named)) <= room:
            return size
        if draw < 0.006:
            return 0
        if draw < 0.3 or not edges:
            return self.rng.randint(1, min(room, 9))
        return self.rng.choice(edges) if draw < 0.7 else self.rng.randint(room // 2, room)

    def shape(self, ndim):
        sizes = []
        for left in range(ndim, 0, -1):
            sizes.append(self.size(*sizes, most=int(4 * self.room ** (1 / left))))
        return tuple(self.shuffled(sizes))

    def dtype(self):
        return self.rng.choice(INEXACT if self.smooth else DTYPES)

    def axis(self, x):
        need(x.ndim)
        return self.rng.randrange(x.ndim)

    def axes(self, x):
        need(x.ndim)
        return tuple(self.rng.sample(range(x.ndim), self.one_of(1, self.rng.randint(1, x.ndim))))

    def window(self, size):
        step = self.one_of(1, 1, 1, 1, 2, 3, 4, 8, -1, -1, -2, 5)
        if type(size) is not int:
            ends = self.one_of((None, None), (None, None), (1, None), (None, -1), (-2, None))
            return slice(*ends, step if ends == (None, None) else abs(step))
        low, high = sorted((self.rng.randint(0, size), self.rng.randint(0, size)))
        if self.chance(0.4) or (low == high and self.chance(0.98)):
            return slice(None, None, step if self.chance(0.5) else 1)
        return slice(low, high, step) if step > 0 else slice(high, low or None, step)

    def windows(self, x):
        need(x.ndim)
        return tuple(map(self.window, x.shape))

    def fresh(self, shape, dtype, bound=None):
        return self.inputs.take(self.rng.getrandbits(48), tuple(shape), np.dtype(dtype), bound)

    def stored(self, shape, dtype):
        """A new input, which may be stored in another order, with gaps, or as another type."""
        draw, ndim = self.rng.random(), len(shape)
        if draw < 0.25 and ndim > 1:
            order = self.shuffled(range(ndim))
            x = self.fresh([shape[axis] for axis in order], dtype)
            return pb.permute_dims(x, np.argsort(order).tolist())
        if draw < 0.35 and ndim:
            axis, step = self.rng.randrange(ndim), self.one_of(-1, 2, 3, -2)
            x = self.fresh((*shape[:axis], abs(step) * shape[axis], *shape[axis + 1 :]), dtype)
            return x[(slice(None),) * axis + (slice(None, None, step),)]
        return cast(self.fresh(shape, self.dtype() if draw > 0.88 else dtype), dtype)

    def operand(self, shape, dtype):
        """An earlier value with as many elements, or else a new input."""
        shape = tuple(shape)
        earlier = [x for x in self.pool if x.size == math.prod(shape) and x.size != 1]
        if not earlier or self.chance(0.55):
            return self.stored(shape, dtype)
        x = self.rng.choice(earlier)
        if x.shape[::-1] == shape and (x.shape != shape or self.chance(0.3)):
            x = pb.permute_dims(x, range(x.ndim)[::-1])
        return cast(pb.reshape(x, shape), dtype)

    def partner(self, shape, dtype):
        """An operand that broadcasts to `shape`."""
        if self.chance(0.5):
            shape = [1 if self.chance(0.4) else n for n in shape][self.rng.randint(0, 1) :]
        return self.operand(shape, dtype)

    def indices(self, size, shape):
        """Into an axis of this size: an input, or computed from a value, or from a range."""
        need(size != 0)
        if self.chance(0.7):
            wide = [x for x in INTEGERS if np.iinfo(x).max >= self.count(size)]
            return self.fresh(shape, self.one_of(pb.int64, self.rng.choice(wide)), size)
        if self.chance(0.5):
            return self.operand(shape, pb.int64) % size
        places = pb.reshape(pb.arange(math.prod(shape)), shape)
        return (places * self.one_of(1, 2, 7, -1)) % size


def cast(x, dtype):
    return pb.astype(pb.real(x) if kind(x) == "c" and np.dtype(dtype).kind != "c" else x, dtype)
