"""A seeded generator of random programs.

Values are small whole numbers or halves, and operations are those that are exact on them, so
that the compiled result must equal the reference in any order of summation.
"""

import math
import random

import numpy as np

import pullback as pb
from pullback._ir.sizes import surely_at_most

SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 70, 130, 300)
DTYPES = ("float32", "float32", "float64", "int32", "int64", "complex64", "complex128")
MAX_ELEMENTS = 150_000


def tame(x):
    """Back to a small range, without losing the differences between elements."""
    if x.dtype.kind == "c":
        return tame(pb.real(x)) + 1j * tame(pb.imag(x))
    return x - 7 * (x // 7) - 3 if x.dtype.kind == "i" else x - 8 * pb.floor(x / 8) - 3


def window(rng, size):
    step = rng.choice((1, 1, 1, 2, 3, -1, -2, 5))
    low, high = sorted((rng.randint(0, size), rng.randint(0, size)))
    if rng.random() < 0.5 or low == high:
        return slice(None, None, step)
    return slice(low, high, step) if step > 0 else slice(high - 1, low - 1 if low else None, step)


def factors(rng, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(rng.choice([d for d in range(1, min(size, 400) + 1) if size % d == 0]))
        size //= shape[-1]
    return (*shape, size)


class Maker:
    """Each method makes a new value from `x`. The same seed makes the same program."""

    def __init__(self, seed, pool):
        self.rng, self.pool = random.Random(seed), list(pool)

    def fitted(self, shape, dtype):
        """An earlier value, bent to this shape."""
        rng = self.rng
        same = [y for y in self.pool if y.shape == shape]
        y = rng.choice(same) if same and rng.random() < 0.7 else rng.choice(self.pool)
        if y.shape != shape:
            count = math.prod(shape)
            y = pb.reshape(y, (-1,))
            y = y[:count] if surely_at_most(count, y.size) else y[pb.arange(count) % y.size]
            flipped = rng.random() < 0.4
            y = pb.reshape(y, shape[::-1] if flipped else shape)
            y = pb.permute_dims(y, range(y.ndim)[::-1]) if flipped else y
        return pb.astype(y if np.dtype(dtype).kind == "c" else pb.real(y), dtype)

    def indices(self, size, *shape):
        return pb.asarray(
            np.random.default_rng(self.rng.getrandbits(32)).integers(-size, size, shape)
        )

    def fits(self, x):
        return 0 < x.size <= MAX_ELEMENTS

    def size(self):
        return self.rng.choice(SIZES)

    def window(self, size):
        return window(self.rng, size)

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def combine(self, x):
        shape = tuple(1 if self.rng.random() < 0.25 else n for n in x.shape)
        y = self.fitted(shape[self.rng.randint(0, 1) :], x.dtype)
        pick = lambda x, y: pb.where(pb.real(x) > pb.real(y), x, -y)  # noqa: E731
        return self.rng.choice((pb.add, pb.subtract, pb.multiply, pick))(x, y)

    def convert(self, x):
        return self.fitted(x.shape, self.rng.choice(DTYPES))

    def permute(self, x):
        return pb.permute_dims(x, self.rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        return pb.reshape(x, factors(self.rng, x.size))

    def slice(self, x):
        return x[tuple(map(self.window, x.shape))]

    def stretch(self, x):
        x = pb.expand_dims(x, axis=(axis := self.rng.randint(0, x.ndim)))
        return pb.broadcast_to(x, (*x.shape[:axis], self.size(), *x.shape[axis + 1 :]))

    def reduce(self, x):
        axes = tuple(self.rng.sample(range(x.ndim), self.rng.randint(1, x.ndim)))
        f = pb.sum if x.dtype.kind == "c" else self.rng.choice((pb.sum, pb.sum, pb.max, pb.min))
        y = tame(pb.astype(f(x, axis=axes, keepdims=True), x.dtype))
        return x - y if self.rng.random() < 0.5 else pb.squeeze(y, axis=axes)

    def contract(self, x):
        stack = x.shape[:-2] if self.rng.random() < 0.5 else ()
        y = self.fitted((*stack, x.shape[-1], self.size()), x.dtype)
        return x @ y if self.rng.random() < 0.7 or x.ndim == 1 else y.mT @ x.mT

    def gather(self, x):
        axis = self.axis(x)
        shape = self.rng.choice(((), (self.rng.choice(SIZES),), (2, 3)))
        return x[(slice(None),) * axis + (self.indices(x.shape[axis], *shape),)]

    def scatter(self, x):
        axis = self.axis(x)
        index = self.indices(x.shape[axis], *self.rng.choice(((), (self.rng.choice(SIZES),))))
        index = (slice(None),) * axis + (index,)
        mode = self.rng.choice(("set", "add") if x.dtype.kind == "c" else ("set", "add", "max"))
        return getattr(x.at[index], mode)(self.fitted(x[index].shape, x.dtype))

    def update(self, x):
        index = tuple(map(self.window, x.shape))
        return x.at[index].set(x[index] * 2 + self.fitted(x[index].shape, x.dtype))

    def concat(self, x):
        return pb.concat([x, self.fitted(x.shape, x.dtype), x], axis=self.axis(x))

    def accumulate(self, x):
        return pb.cumulative_sum(x, axis=self.axis(x), dtype=x.dtype)

    def sort(self, x):
        return pb.argsort(pb.real(x), axis=self.axis(x))

    def loop(self, x):
        seed, other = self.rng.random(), self.fitted(x.shape, x.dtype)

        def body(carry, _):
            maker = type(self)(seed, [*carry, other])
            maker.grow(3)
            return (carry[1], tame(carry[0] + maker.fitted(x.shape, x.dtype))), maker.pool[-1]

        carry, stacked = pb.scan(
            body, (x, other), length=self.rng.randint(1, 3), reverse=seed < 0.3
        )
        return self.rng.choice((*carry, stacked))

    def branch(self, x):
        test = pb.real(self.fitted((), x.dtype)) > 0
        return pb.cond(test, lambda: self.combine(x), lambda: self.rng.choice((x, -x)))

    def differentiate(self, x):
        if x.dtype.kind == "i":
            return x
        method = self.rng.choice(("combine", "slice", "gather", "contract", "update", "concat"))
        y, pull = pb.vjp(getattr(self, method), x)
        return pull(self.fitted(y.shape, y.dtype))[0] if self.fits(y) else x

    def grow(self, steps, methods=None):
        for _ in range(steps):
            x = self.pool[-1] if self.rng.random() < 0.6 else self.rng.choice(self.pool)
            method = self.rng.choice(methods or SIMPLE)
            y = getattr(self, method)(x if x.ndim else x[None])
            if self.fits(y) and y.ndim <= 5:
                self.pool.append(y if method in VIEWS else tame(y))


VIEWS = ("permute", "reshape", "slice", "stretch", "gather", "concat", "convert")
SIMPLE = (*VIEWS, *["combine", "reduce"] * 3, "contract", "contract", "scatter", "update")
EVERYTHING = (*SIMPLE, "accumulate", "sort", "loop", "branch", "differentiate")


def random_program(seed):
    """A function that also writes to its first argument, and arrays to call it with."""
    rng, arrays = random.Random(seed), []
    while len(arrays) < 3:
        shape = tuple(rng.choice(SIZES) for _ in range(rng.randint(1, 3)))
        if math.prod(shape) <= MAX_ELEMENTS:
            values = np.random.default_rng(rng.getrandbits(32)).integers(-4, 5, shape)
            arrays.append(values.astype(rng.choice(DTYPES)))

    def program(*inputs):
        maker = Maker(seed, [x + 0 if x is inputs[0] else x for x in inputs])
        maker.grow(8, EVERYTHING)
        inputs[0][...] += maker.fitted(inputs[0].shape, inputs[0].dtype)
        return maker.pool[-1], maker.rng.choice(maker.pool)

    return program, arrays


def agree_on_both_tiers(compiled, arrays, label, device):
    found = []
    for tier, place in (("always", device), ("never", "cpu")):
        inputs = [pb.asarray(array, device=place) for array in arrays]
        with pb.config(compile=tier):
            try:
                found.append([np.asarray(x) for x in (*compiled(*inputs), *inputs)])
            except IndexError as error:  # at some sizes, there is nothing to gather from
                assert "for size 0" in str(error)
                found.append([])
    for got, want in zip(*found, strict=True):
        np.testing.assert_array_equal(got, want, strict=True, err_msg=label)


def check(seed, device="cpu"):
    program, arrays = random_program(seed)
    agree_on_both_tiers(pb.jit(program), arrays, f"seed {seed}", device)
