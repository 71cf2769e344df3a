"""Graphs that a rule applies to, drawn from its own pattern. Their sizes are mostly names."""

import importlib
import itertools
import math
import pkgutil
import random
from functools import cache

import numpy as np
from integers import edges
from ml_dtypes import finfo

from pullback import _loops, _primitives
from pullback._ir.node import Primitive, constant, placeholder
from pullback._ir.rewrite import Rewriter
from pullback._ir.sizes import Name
from pullback._primitives import arithmetic, contraction, elementary, indexing, reductions, views
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.sorting import Sort
from pullback._primitives.windows import windows
from pullback._support.dtypes import INEXACT, KIND, bool_, float32, float64, int64, uint64

NAMES = [Name(text).size for text in "nmk"]
N, M, K = NAMES
SIZES = (0, 1, 1, 1, 2, 3, N, N, M, M, K, N * M, 2 * K, M + 2)
FEW = (0, 1, 1, 2, 3, 4, 5)  # along a reduction, whose terms a proof has to write out
TRIES = 20  # draws for each graph that is wanted


def _defined_in(package, kind):
    listed = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    values = (x for module in listed for x in vars(importlib.import_module(module.name)).values())
    return list(dict.fromkeys(x for x in values if isinstance(x, kind)))


def all_rules():
    return list({id(x): x for each in _defined_in(_loops, Rewriter) for x in each.rules}.values())


@cache
def primitives(wanted):
    """Those that the head of a pattern stands for."""
    if not isinstance(wanted, type):
        return [wanted]
    found = _defined_in(_primitives, wanted)
    return list(filter(_builder, found)) if wanted is Primitive else found


@cache
def specials(dtype):
    if dtype not in INEXACT:
        return edges(dtype)
    info = finfo(dtype)
    tiny, least, most = map(float, (info.tiny, info.smallest_subnormal, info.max))
    sizes = [0.0, least, tiny - least, tiny, 2.0**-14, 0.5, 1.0, 3.0, 2.0**14, most, math.inf]
    reals = [math.nan, *(sign * size for size in sizes for sign in (1, -1))]
    return [complex(a, b) for a in reals for b in reals] if KIND[dtype] == "c" else reals


class UnfitError(Exception):
    """This draw cannot be completed."""


class Draw:
    """Makes a node of a given shape. What a pattern leaves open is an input, or made at random."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.depth = rng, dtype, 0

    def node(self, pattern, shape, dtype=None):
        dtype, rng = dtype or self.dtype, self.rng
        if isinstance(pattern, str):
            if (chance := rng.random()) < 0.3:
                pattern = specials(dtype)[int(rng.random() * len(specials(dtype)))]
            elif chance < 0.55 and dtype is self.dtype and self.depth < 3:
                pattern = (rng.choice([*MOVES, views.update, views.broadcast, arithmetic.add]),)
            else:
                return placeholder(shape, dtype)
        if not isinstance(pattern, tuple):
            return views.broadcast(constant(np.array(pattern).astype(dtype), dtype), shape)
        op = rng.choice(primitives(pattern[0]))
        assert _builder(op), f"subjects.py cannot make a {op} yet"
        self.depth += 1
        node = op.bind(*_builder(op)(self, op, [*pattern[1:], *"xyz"], shape))
        self.depth -= 1
        return node

    def shape(self):
        return tuple(self.rng.choices(SIZES, k=self.rng.choice([0, 1, 1, 2, 2, 2, 3])))

    def axis(self, shape, fixed=False):
        if not (axes := [a for a, n in enumerate(shape) if type(n) is int or not fixed]):
            raise UnfitError
        return self.rng.choice(axes)

    def narrower(self, shape):
        """A shape that broadcasts to this one."""
        kept = shape[self.rng.choice([0, 0, 1, len(shape)]) :]
        return tuple(self.rng.choice([n, n, 1]) for n in kept)

    def window(self, count, size):
        """The start and step of `count` places within `size`, for every value of the names."""
        return self.rng.choice(options) if (options := _places(count, size)) else None

    def _elementwise(self, op, inner, shape):
        if op is arithmetic.strict:  # it is expanded before any rule sees it
            raise UnfitError
        if KIND[self.dtype] not in op.kinds or self.dtype not in ONLY.get(op.name, KIND):
            raise UnfitError
        count = COUNTS.get(op.name) or getattr(op.function, "nin", 1)
        shapes = [shape, *(self.narrower(shape) for _ in range(count - 1))]
        self.rng.shuffle(shapes)
        types = [bool_ if op.name in ("where", "rarely") else self.dtype, self.dtype, self.dtype]
        params = {indexing.check_index: (3, -3, indexing.OUT_OF_RANGE), elementary.POLYGAMMA: (1,)}
        if isinstance(op, arithmetic.Retype):
            params[op] = (self.rng.choice([t for t in KIND if _retypes(op, self.dtype, t)]),)
        operands = tuple(map(self.node, inner, shapes, types))
        if (
            count == 2
            and types[0] is self.dtype
            and inner[1] == "y"
            and operands[0].shape == shape
            and self.rng.random() < 0.2
        ):
            operands = operands[0], operands[0]
        return operands, params.get(op, ())

    def _reshape(self, op, inner, shape):
        old = [n for n in shape if n != 1]
        self.rng.shuffle(old)
        old[:2] = self.rng.choice([old[:2], [math.prod(old[:2])], [1, *old[:2]]])
        return (self.node(inner[0], tuple(old)),), (shape,)

    def _permute(self, op, inner, shape):
        axes = tuple(self.rng.sample(range(len(shape)), len(shape)))
        return (self.node(inner[0], tuple(shape[a] for a in views.inverse(axes))),), (axes,)

    def _broadcast(self, op, inner, shape):
        return (self.node(inner[0], self.narrower(shape)),), (shape,)

    def _slice(self, op, inner, shape):
        old = tuple(self.rng.choice([n, n + 1, 2 * n + 3, n + M]) for n in shape)
        window = tuple((*self.window(n, size), n) for n, size in zip(shape, old, strict=True))
        return (self.node(inner[0], old),), (window,)

    def _update(self, op, inner, shape):
        window = []
        for size in shape:
            count = self.rng.choice([0, 1, 1, 2, size - 1, size - 2, N, M])
            place = self.window(count, size) if _natural(count) else None
            window.append((*place, count) if place else (0, 1, size))
        new = self.node(inner[1], tuple(count for _, _, count in window))
        old = self.node(inner[0], shape)
        if inner[1][1:2] == ("old",):  # the pattern reads the window that it then writes
            new = new.op.bind((views.slice_(old, tuple(window)), new.inputs[1]))
        return (old, new), (tuple(window),)

    def _windows(self, op, inner, shape):
        axis, stride, gap = self.axis(shape[:-1]), self.rng.randint(1, 2), self.rng.randint(1, 2)
        count, size = shape[axis : axis + 2]
        old = (*shape[:axis], count * stride + size * gap, *shape[axis + 2 :])
        return (self.node(inner[0], old),), (axis, count, stride, size, gap)

    def _concat(self, op, inner, shape):
        size = shape[axis := self.axis(shape)]
        first = self.rng.choice([n for n in (0, 1, M, size) if _natural(size - n)])
        counts = self.rng.sample([first, size - first, self.rng.choice([0, None])], 3)
        shapes = ((*shape[:axis], n, *shape[axis + 1 :]) for n in counts if n is not None)
        return tuple(map(self.node, inner, shapes)), (axis,)

    def _indices(self, shape, size):
        return indexing.check_index(placeholder(shape, int64), size, True)

    def _gather(self, op, inner, shape):
        size, axis = self.rng.choice(SIZES), self.axis(shape)
        old = (*shape[1 : axis + 1], size, *shape[axis + 1 :])
        return (self.node(inner[0], old), self._indices(shape[:1], size)), ((axis,),)

    def _scatter(self, op, inner, shape):
        axis, count = self.axis(shape), self.rng.choice(FEW[:5])
        new = self.node(inner[1], (count, *views.without(shape, [axis])))
        inputs = self.node(inner[0], shape), new, self._indices((count,), shape[axis])
        return inputs, ((axis,), self.rng.choice([None, arithmetic.add]))

    def _reduce(self, op, inner, shape):
        if KIND[self.dtype] not in op.combine.kinds:
            raise UnfitError
        rank = len(shape) + self.rng.choice([1, 1, 2])
        axes, rest = sorted(self.rng.sample(range(rank), rank - len(shape))), iter(shape)
        old = tuple(self.rng.choice(FEW) if a in axes else next(rest) for a in range(rank))
        return (self.node(inner[0], old),), (tuple(axes),)

    def _along_axis(self, op, inner, shape):
        return (self.node(inner[0], shape),), (self.axis(shape, fixed=True),)

    def _sort(self, op, inner, shape):
        if KIND[self.dtype] == "c":
            raise UnfitError
        axis = self.axis(shape, fixed=True)
        return (self.node(inner[0], shape),), (axis, self.rng.random() < 0.5, shape[axis])

    def _matmul(self, op, inner, shape):
        self.axis(shape[1:])
        *stack, m, n = shape
        k = self.rng.choice(FEW)
        return (self.node(inner[0], (*stack, m, k)), self.node(inner[1], (*stack, k, n))), ()


MOVES = (views.reshape, views.permute, views.slice_, views.concat, windows)
COUNTS = {
    "where": 3,
    "multiply_add": 3,
    "rarely": 2,
    "mul_no_nan": 2,
    "chain": 2,
    "kink": 2,
    "pow": 2,
    "complex": 2,
    "threefry": 2,
}
ONLY = {
    "check_index": [int64],
    "threefry": [uint64],
    "complex": [t for t in INEXACT if t.itemsize > 2],
}
FAMILIES = {
    Elementwise: Draw._elementwise,
    reductions.Reduce: Draw._reduce,
    Sort: Draw._sort,
    reductions.AlongAxis: Draw._along_axis,
    contraction.Matmul: Draw._matmul,
}


@cache
def _builder(op):
    found = (builder for family, builder in FAMILIES.items() if isinstance(op, family))
    return next(found, None) or getattr(Draw, f"_{op.name}", None)


@cache
def _places(count, size):
    spans = {step: abs(step) * (count - 1) + 1 for step in (1, 2, -1)}
    return [
        (first if step > 0 else first + span - 1, step)
        for step, span in spans.items()
        for first in (0, 1, 2, size - span)
        if count == 0 or (_natural(first) and _natural(size - span - first))
    ]


def _natural(size):
    return min(getattr(size, "terms", {(): size}).values()) >= 0


def _retypes(op, source, target):
    if target is bool_ or (source in INEXACT) < (target in INEXACT):
        return False
    if op is arithmetic.bitcast:
        return KIND[target] != "c" and target.itemsize == source.itemsize
    return KIND[target] == "c" or KIND[source] != "c"


def _list_loop_graphs(dtype):
    """What is never drawn: mostly what the body of a loop holds. `N` stands for its counter."""
    at, x = constant(N, int64), placeholder((N + M + 1, K + 1), dtype)
    for other in (3, -2, M) if dtype is int64 else ():
        for op in (arithmetic.add, arithmetic.subtract, arithmetic.multiply):
            yield op.bind((at, constant(other, int64)))
    for divisor in (4, 64) if KIND[dtype] in "iu" else ():
        for op in (arithmetic.floor_divide, arithmetic.remainder):
            yield op.bind((placeholder((), dtype), constant(divisor, dtype)))
    for axis, index in enumerate((at, constant(K, int64))):
        row = placeholder((x.shape[1 - axis],), dtype)
        yield indexing.gather(x, [index], [axis])
        yield indexing.scatter(x, row, [index], [axis])
        yield indexing.scatter(
            x, row, [index], [axis], arithmetic.add if dtype is not bool_ else None
        )
        loaded = [indexing.check_index(placeholder((), int64), x.shape[axis], True)]
        yield indexing.gather(indexing.scatter(x, row, loaded, [axis]), loaded, [axis])
    if dtype in (float32, float64):  # a matmul, whose sides are longer than those that are drawn
        left, right = placeholder((15, 10, 1), dtype), placeholder((10, 14), dtype)
        yield reductions.sum_(arithmetic.chain(left, right), [1])
    columns = views.zeros((N, 3), dtype)
    for place in (2, 0, 1):
        columns = views.update(columns, placeholder((N, 1), dtype), ((0, 1, N), (place, 1, 1)))
    yield columns
    for count, step in ((1, 1), (2, 3), (M, 3)):
        windows = [((0, 1, N), (place, step, count)) for place in range(3)]
        columns = arithmetic.add(*(placeholder((N, 3 * count), dtype) for _ in range(2)))
        pieces = [placeholder((N, count, 1), dtype) for _ in windows]
        for base in (columns, views.reshape(views.concat(pieces, 2), columns.shape)):
            for place in (2, 0, 2, 1):
                yield from (views.slice_(base, window) for window in windows)
                yield (base := views.update(base, placeholder((N, count), dtype), windows[place]))
    padded = views.update(views.blank((K + 1,), dtype), placeholder((K,), dtype), ((0, 1, K),))
    row = views.reshape(padded, (1, K + 1))
    yield views.update(views.blank(x.shape, dtype), row, ((N, 1, 1), (0, 1, K + 1)))


def rewrites(rule, dtypes, count):
    """Nodes that the rule applies to, each with its replacement. For each type there are up to
    `count`, which the primitives that the rule may start with share.
    """
    for node in (x for dtype in dtypes for x in _list_loop_graphs(dtype)):
        if node.op is rule.pattern[0] and (replacement := rule.apply(node)) is not None:
            yield node, replacement
    heads = primitives(rule.pattern[0])
    share = -(-count // len(heads))
    for head in heads:
        lucky = []  # the seeds that have fitted, for a rule that few do
        for number, dtype in enumerate(dtypes):
            tries = share * (TRIES if lucky or number or len(heads) > 1 else 20 * TRIES)
            seeds = dict.fromkeys([*range(number * tries, (number + 1) * tries), *lucky])
            pairs = filter(None, (_rewrite(rule, head, dtype, seed, lucky) for seed in seeds))
            yield from itertools.islice(pairs, share)


def _rewrite(rule, head, dtype, seed, lucky):
    draw = Draw(random.Random(seed), dtype)
    try:
        node = draw.node((head, *rule.pattern[1:]), draw.shape())
    except UnfitError:
        return None
    if (node.size == 0 and seed % 2) or (replacement := rule.apply(node)) is None:
        return None
    lucky.append(seed)
    return node, replacement
