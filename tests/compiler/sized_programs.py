"""Random programs on named sizes, whose one plan must be right for all their values."""

import math
import random
from unittest import mock

import numpy as np
from programs import DTYPES, EVERYTHING, MAX_ELEMENTS, SIZES, Maker, agree_on_both_tiers

import pullback as pb
from pullback._ir.sizes import substitute

LARGEST = {"n": 70, "m": 19}


class SizedMaker(Maker):
    def fits(self, x):
        names = getattr(x.size, "names", ())
        return 0 < substitute(x.size, {name: LARGEST[name.text] for name in names}) <= MAX_ELEMENTS

    def size(self):
        return self.rng.choice([*self.rng.choice(self.pool).shape, super().size()])

    def window(self, size):
        if type(size) is int:
            return super().window(size)
        start, stop = self.rng.choice(
            [(None, None), (None, None), (1, None), (None, -1), (-2, None)]
        )
        return slice(start, stop, self.rng.choice((1, 1, 2, 3, -1 if start is stop else 1)))

    def indices(self, size, *shape):
        return super().indices(1000, *shape) % size

    def reshape(self, x):
        sizes, rng = list(x.shape), self.rng
        if rng.random() < 0.3:
            rng.shuffle(sizes)
        at = rng.randrange(len(sizes))
        if type(sizes[at]) is not int or sizes[at] % 2 or rng.random() < 0.5:
            return pb.reshape(x, (*sizes[:at], math.prod(sizes[at : at + 2]), *sizes[at + 2 :]))
        return pb.reshape(x, (*sizes[:at], *rng.sample([2, sizes[at] // 2], 2), *sizes[at + 1 :]))


def check(seed, device="cpu"):
    rng = random.Random(seed)
    sizes = ("n", "n", "n", "m", "m", *SIZES[:10])
    shapes = [
        ("n", rng.choice(sizes)),
        ("m",),
        [rng.choice(sizes) for _ in range(rng.randint(1, 3))],
    ]
    specs = [pb.Spec(shape, rng.choice(DTYPES)) for shape in shapes]

    def program(*inputs):
        maker = SizedMaker(seed, [x + 0 if x is inputs[0] else x for x in inputs])
        maker.grow(8, EVERYTHING)
        inputs[0][...] += maker.fitted(inputs[0].shape, inputs[0].dtype)
        return maker.pool[-1], maker.rng.choice(maker.pool)

    # The maker sees sizes as the library does, so that it need not prove its comparisons.
    with mock.patch("pullback._tensor.symint.called_by_user", lambda _: False):
        compiled = pb.compile(program, *specs)
        for n, m in (LARGEST.values(), (3, 2), (16, 1), (rng.randint(1, 70), 17)):
            numbers = np.random.default_rng(seed)
            given = ([{"n": n, "m": m}.get(size, size) for size in x.shape] for x in specs)
            arrays = [
                numbers.integers(-4, 5, s).astype(x.dtype)
                for s, x in zip(given, specs, strict=True)
            ]
            agree_on_both_tiers(compiled, arrays, f"seed {seed}, n = {n}, m = {m}", device)
