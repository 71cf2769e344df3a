"""The plain steps of a random program. Each makes a new value from `x`, with a `Maker`.

All of them are exact on small whole numbers, in any order of summation.
"""

import math
from string import ascii_lowercase

from kernels import kernel
from maker import EDGES, FLOATS, INEXACT, cast, kind, need

import pullback as pb
from pullback import nn

_UNARY = {
    "biufc": [lambda x: x * x, lambda x: x + x],
    "iufc": [pb.negative, pb.conj, lambda x: x * 3 + 1, lambda x: 2 - x],
    "iuf": [pb.abs, pb.sign, lambda x: pb.clip(x, 1, 3), lambda x: pb.maximum(x, 0)],
    "biu": [pb.bitwise_invert],
    "iu": [lambda x: x // 3, lambda x: x % 4, lambda x: x >> 1, lambda x: x << 3, lambda x: x**3],
    "f": [
        lambda x: x / 2,
        lambda x: pb.floor(x * 0.75),
        lambda x: pb.round(x / 2),
        lambda x: pb.ceil(pb.sqrt(pb.abs(x))),
        lambda x: pb.trunc(x / 3),
        pb.nan_to_num,
    ],
    "c": [pb.real, pb.imag, lambda x: x * 1j],
}
_BINARY = {
    "biufc": [pb.add, pb.add, pb.multiply, pb.multiply, lambda x, y: pb.where(x == y, x + x, y)],
    "iufc": [pb.subtract, pb.subtract, lambda x, y: x + -y, lambda x, y: x * y + y],
    "biuf": [pb.maximum, pb.minimum, pb.less, lambda x, y: pb.where(x >= y, x, y + y)],
    "iuf": [pb.floor_divide, pb.remainder],
    "biu": [pb.bitwise_and, pb.bitwise_or, pb.bitwise_xor],
    "iu": [pb.bitwise_left_shift, pb.bitwise_right_shift],
    "f": [lambda x, y: pb.floor(x / (pb.abs(y) + 1))],
}


def _for_kind(m, table, x):
    return m.rng.choice([f for kinds, some in table.items() if kind(x) in kinds for f in some])


def _at(axis, index):
    return (*[slice(None)] * axis, index)


def _replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inexact(m, x, dtypes=INEXACT):
    return x if x.dtype in dtypes else cast(x, m.rng.choice(dtypes))


def _ordered(x):
    return pb.real(x) if kind(x) == "c" else x


def unary(m, x):
    return _for_kind(m, _UNARY, x)(x)


def binary(m, x):
    return _for_kind(m, _BINARY, x)(*m.shuffled([x, m.partner(x.shape, x.dtype)]))


def convert(m, x):
    return cast(x, m.dtype())


def select(m, x):
    if x.ndim > 1 and m.chance(0.3):
        return m.one_of(pb.tril, pb.triu)(x, k=m.one_of(-1, 0, 2))
    return pb.where(m.partner(x.shape, pb.bool), x, m.partner(x.shape, x.dtype))


def permute(m, x):
    need(x.ndim > 1)
    return pb.permute_dims(x, m.shuffled(range(x.ndim)))


def reshape(m, x):
    sizes = m.shuffled(x.shape) if m.chance(0.3) else list(x.shape)
    at = m.axis(x)
    sizes[at : at + 2] = [size := math.prod(sizes[at : at + 2])]
    if type(size) is int and size and m.chance(0.7):
        factor = m.rng.choice([d for d in range(1, min(size, 300) + 1) if size % d == 0])
        sizes[at : at + 1] = m.shuffled([factor, size // factor])
    return pb.reshape(x, sizes)


def cut(m, x):
    if m.chance(0.15) and type(size := x.shape[axis := m.axis(x)]) is int and size:
        return x[_at(axis, m.rng.randrange(-size, size))]
    return x[m.windows(x)]


def diagonal(m, x):
    need(x.ndim > 1)
    return pb.diagonal(x, offset=m.one_of(0, 0, 1, -1), axis1=-2, axis2=-1)


def stretch(m, x):
    if m.chance(0.3):
        return pb.repeat(x, m.one_of(2, 3), axis=m.axis(x))
    x = pb.expand_dims(x, axis=(axis := m.rng.randint(0, x.ndim)))
    return pb.broadcast_to(x, _replaced(x.shape, axis, m.size(x.size)))


def join(m, x):
    if m.chance(0.3):
        others = [m.operand(x.shape, x.dtype) for _ in range(m.one_of(1, 2, 3, 9))]
        need(m.count(x.size, len(others)) <= 4 * m.room)
        return pb.stack(m.shuffled([x, *others]), axis=m.one_of(-1, m.rng.randint(0, x.ndim)))
    axis = m.axis(x)
    if m.chance(0.25):  # pieces of itself
        pieces = [x[_at(axis, m.window(x.shape[axis]))] for _ in range(m.one_of(2, 3))]
        return pb.concat(pieces, axis=axis)
    shape = _replaced(x.shape, axis, m.size(*_replaced(x.shape, axis)))
    return pb.concat(m.shuffled([x, m.operand(shape, x.dtype)]), axis=axis)


def pad(m, x):
    axes = m.axes(x)[:2]
    mode = m.one_of("constant", "constant", "edge", "reflect", "symmetric", "wrap", "roll", "roll")
    if mode == "roll":
        return pb.roll(x, [m.one_of(1, -1, 5, 37, m.fresh((), pb.int32)) for _ in axes], axes)
    need(mode == "constant" or x.size != 0)
    widths = [(m.one_of(0, 1, 2, 3, 20), m.rng.randint(0, 3)) for _ in x.shape]
    return pb.pad(x, [pair if at in axes else (0, 0) for at, pair in enumerate(widths)], mode)


def stencil(m, x):
    """Neighbours by rolling or by slicing, as in a simulation."""
    need(kind(x) != "b" and x.size != 0)
    axes = m.axes(x)[:2]
    if m.chance(0.5):
        return sum((pb.roll(x, by, axis) for axis in axes for by in (1, -1)), -x)
    inner, later = (
        tuple(part if axis in axes else slice(None) for axis in range(x.ndim))
        for part in (slice(1, -1), slice(2, None))
    )
    return getattr(x.at[inner], m.one_of("set", "add"))(x[later] - x[inner])


def _factors(x):
    """Numbers whose products neither overflow nor vanish."""
    if kind(x) in "biu":
        return x if kind(x) == "b" else x | 1
    return pb.where(pb.real(x) > 1, pb.asarray(1j if kind(x) == "c" else -1, x.dtype), 1)


def reduce(m, x):
    axes, draw, keep = m.axes(x), m.rng.random(), m.chance(0.4)
    if draw < 0.55:
        y = pb.sum(x, axis=axes, keepdims=keep, dtype=None if kind(x) == "b" else x.dtype)
    elif draw < 0.8:
        need(x.size != 0)
        y = m.one_of(pb.max, pb.min)(_ordered(x), axis=axes, keepdims=keep)
    elif draw < 0.9:
        short = m.count(*(x.shape[axis] for axis in axes)) < 7
        y = pb.prod(x if short else _factors(x), axis=axes, keepdims=keep)
    else:
        rare = x == m.partner(x.shape, x.dtype)
        y = m.one_of(pb.any, pb.all, pb.count_nonzero)(rare, axis=axes, keepdims=keep)
    return _for_kind(m, _BINARY, x)(x, cast(y, x.dtype)) if keep and m.chance(0.8) else y


def locate(m, x):
    need(x.size != 0)
    return m.one_of(pb.argmax, pb.argmin)(_ordered(x), axis=m.one_of(None, *[m.axis(x)] * 3))


def accumulate(m, x):
    if m.chance(0.25):
        return pb.cumulative_prod(_factors(x), axis=m.axis(x))
    return pb.cumulative_sum(x, axis=m.axis(x), include_initial=m.chance(0.15))


def sort(m, x):
    x, axis = _ordered(x), m.axis(x)
    need(m.count(x.size) < 40_000)
    if m.chance(0.25) and type(size := x.shape[axis]) is int:
        return m.rng.choice(pb.topk(x, min(size, m.one_of(1, 3, 20)), axis))
    return m.one_of(pb.sort, pb.argsort)(x, axis=axis, descending=m.chance(0.3))


def _index(m, x):
    """Tensors for one axis or two, and perhaps slices for the others."""
    axes = m.axes(x)[:2]
    rest = [n for axis, n in enumerate(x.shape) if axis not in axes]
    shape = m.one_of((), (m.size(*rest),), (m.size(*rest),), (m.size(*rest, 3), 3))
    index = list(m.windows(x)) if m.chance(0.3) else [slice(None)] * x.ndim
    for axis in axes:
        index[axis] = m.indices(x.shape[axis], shape)
    return tuple(index)


def gather(m, x):
    if m.chance(0.75):
        return x[_index(m, x)]
    axis = m.axis(x)
    shape = _replaced(x.shape, axis, m.one_of(1, m.size(*_replaced(x.shape, axis))))
    return pb.take_along_axis(x, m.indices(x.shape[axis], shape), axis=axis)


def _written(m, x, index):
    mode = m.one_of("set", "set", "add", "add", "multiply", *["min", "max"] * (kind(x) != "c"))
    old = x[index]
    new = binary(m, old) if m.chance(0.3) else m.partner(old.shape, x.dtype)
    new = cast(new, x.dtype)
    return getattr(x.at[index], mode)(_factors(new) if mode == "multiply" else new)


def scatter(m, x):
    return _written(m, x, _index(m, x))


def update(m, x):
    if m.chance(0.7):
        return _written(m, x, m.windows(x))
    axis, (a, b) = m.axis(x), m.shuffled([slice(1, None), slice(None, -1)])
    return x.at[_at(axis, a)].set(x[_at(axis, b)])  # the two overlap


def columns(m, x):
    """Some places of the last axis, or residues of it, each written from another."""
    need(x.ndim > 0 and type(size := x.shape[-1]) is int and size > 1)
    width = m.rng.choice([n for n in range(2, 10) if size % n == 0] or [None])
    need(width is not None)
    for _ in range(m.rng.randint(1, width + 2)):
        to, of = (slice(m.rng.randrange(width), None, width) for _ in range(2))
        x = x.at[..., to].set(x[..., of] + x[..., to])
    return x


def _factor(m, x):
    """Most products are of floats, which have the most schedules."""
    return inexact(m, x) if m.chance(0.7) else x


def _affordable(m, x, *shape):
    need(m.count(*shape) <= (10**8 if kind(x) in "fc" else 3 * 10**6))


def matmul(m, x):
    need(x.ndim)
    x = _factor(m, x.mT if x.ndim > 1 and m.chance(0.25) else x)
    x = pb.conj(x) if kind(x) == "c" and m.chance(0.3) else x
    stack, k = x.shape[:-2] if m.chance(0.5) else (), x.shape[-1]
    n = m.size(max(m.count(*stack, k), m.count(*x.shape[:-1])) // 2)
    _affordable(m, x, x.size, n)
    if x.ndim > 1 and m.chance(0.35):
        y = m.operand((*stack, n, k), x.dtype) @ x.mT
    else:
        y = x @ m.operand((k,) if not stack and m.chance(0.08) else (*stack, k, n), x.dtype)
    return m.one_of(unary, binary)(m, y) if m.chance(0.25) else y  # its epilogue


def project(m, x):
    """A few rows through a large matrix, as in a language model's decoding."""
    need(x.ndim and type(x.size) is int and x.size >= 32 and m.depth < 2)
    x, rows = inexact(m, x, FLOATS), m.one_of(1, 1, 2, 3, 5, 6, 7, 8, 13, 16, 17)
    k = min(x.size // rows, m.rng.choice(EDGES[-24:-2]))
    need(k >= 16)
    x = pb.reshape(pb.reshape(x, (-1,))[: rows * k], (rows, k))
    n = max(min(m.one_of(3 * m.room, 140_000) // k, 3 * m.room // rows), 7) - m.one_of(0, 1, 2)
    narrow = m.one_of(x.dtype, x.dtype, x.dtype, pb.int8, pb.bfloat16, pb.float16)
    weight = m.fresh((n, k), narrow).mT if m.chance(0.5) else m.fresh((k, n), narrow)
    y = x @ cast(weight, x.dtype)
    return binary(m, y) if m.chance(0.3) else y


def gate(m, x):
    """A tiny matrix along one axis of a state, as in a quantum circuit."""
    need(type(x.size) is int and x.size >= 8)
    x, width, after = _factor(m, x), m.one_of(2, 2, 3, 4), m.one_of(1, 2, 3, 4, 8, 17, 32)
    need(count := x.size // (width * after))
    x = pb.reshape(pb.reshape(x, (-1,))[: count * width * after], (count, width, after))
    matrix = m.operand((m.one_of(width, width, 3), width), x.dtype)
    matrix, x = (pb.conj(y) if kind(y) == "c" and m.chance(0.4) else y for y in (matrix, x))
    return pb.einsum("ij,ajb->aib", matrix, x) if m.chance(0.6) else matrix @ x


def einsum(m, x):
    x, ours = _factor(m, x), ascii_lowercase[: x.ndim]
    sizes = dict(zip(ours, x.shape, strict=True))
    shared = [label for label in ours if m.chance(0.6)]
    kept = [label for label in ours if m.chance(0.3 if label in shared else 0.9)]
    for label in "yz"[: m.one_of(0, 1, 1, 2)]:
        widest = max(m.count(*map(sizes.get, labels)) for labels in (shared, kept))
        sizes[label] = m.size(widest)
        shared, kept = [*shared, label], [*kept, label]
    _affordable(m, x, *sizes.values())
    terms = [ours, "".join(m.shuffled(shared))]
    terms += ["".join(label for label in sizes if m.chance(0.3))[:2]] * m.chance(0.15)
    need(m.count(*map(sizes.get, terms[-1])) <= 2 * m.room)
    operands = [m.operand(map(sizes.get, term), x.dtype) for term in terms[1:]]
    return pb.einsum(f"{','.join(terms)}->{''.join(m.shuffled(kept))}", x, *operands)


def outer_sum(m, x):
    """A matmul that is written as a product and a sum."""
    need(x.ndim > 1 and kind(x) != "b")
    x = _factor(m, x)
    n = m.size(x.size // 16, most=100)
    need(m.count(x.size, n) <= 2 * 10**6)
    if m.chance(0.5):
        return pb.sum(x[..., None] * m.operand((x.shape[-1], n), x.dtype), axis=-2, dtype=x.dtype)
    return pb.sum(m.operand((n, x.shape[-1]), x.dtype) * x[..., None, :], axis=-1, dtype=x.dtype)


def _images(m, x):
    """With a batch, channels and some lengths."""
    need(x.ndim and x.size != 0)
    while x.ndim < 3 or (x.ndim == 3 and m.chance(0.5)):
        x = pb.expand_dims(x, axis=m.one_of(0, 0, 1))
    return pb.moveaxis(x, -1, 1) if m.chance(0.2) else x


def convolve(m, x):
    x = _images(m, inexact(m, x))
    d, channels = x.ndim - 2, x.shape[1]
    sizes = [m.one_of(1, 2, 3, 3, 5) for _ in range(d)]
    stride, dilation = m.one_of(1, 1, 2, 3), m.one_of(1, 1, 1, 2)
    groups = m.one_of(
        1, 1, *(g for g in (2, channels) if type(channels) is int and channels % g == 0)
    )
    each = m.size(x.size // channels, groups, most=70)
    need(type(each) is int and each and m.count(x.size, *sizes) <= 16 * m.room)
    need(m.count(channels, each, *sizes) <= 4 * m.room and m.count(x.size, *sizes) < 2 * 10**6)
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    if m.chance(0.2):
        weight = m.operand((channels, each, *sizes), x.dtype)
        return getattr(nn, f"conv_transpose{d}d")(x, weight, **options)
    spans = [(n - 1) * dilation + 1 for n in sizes]
    options["padding"] = [
        m.one_of(0, span // 2) if type(n) is int and n >= span else span // 2
        for n, span in zip(x.shape[2:], spans, strict=True)
    ]
    weight = m.operand((each * groups, channels // groups, *sizes), x.dtype)
    bias = m.operand((each * groups,), x.dtype) if m.chance(0.3) else None
    return getattr(nn, f"conv{d}d")(x, weight, bias, **options)


def pool(m, x):
    x, size = _images(m, inexact(m, x, FLOATS)), m.one_of(2, 2, 3)
    need(x.ndim < 5)
    roomy = all(type(n) is int and n >= size for n in x.shape[2:])
    padding = m.one_of(0, 1) if roomy else 1
    largest = getattr(nn, f"max_pool{x.ndim - 2}d")
    return largest(x, size, m.one_of(1, 2, size), padding, ceil_mode=m.chance(0.3))


# With their weights. These have derivatives that are not always zero.
SMOOTH = {
    unary: 4, binary: 10, convert: 4, select: 2, permute: 6, reshape: 5, cut: 6, diagonal: 1,
    stretch: 3, join: 4, pad: 4, stencil: 2,
    reduce: 12, accumulate: 2, gather: 5, scatter: 4, update: 4, columns: 2,
    matmul: 10, project: 3,
    einsum: 4, outer_sum: 2, gate: 2, convolve: 3, pool: 1,
}  # fmt: skip
PLAIN = SMOOTH | {locate: 2, sort: 1.5, kernel: 4}
