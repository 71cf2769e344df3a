"""Random draws, from counter-based generators whose state is tensors.

A seed gives the same draws with and without `jit`. Each call of a jitted function, each step of
a `scan` and each element of a `vmap` draws afresh, and `checkpoint` replays its draws. Every
function takes `device=`, and `rng=`, a `Generator`; without that they share one, which `seed`
resets. Threads that draw at the same time each need their own.
"""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback as pb
from pullback._graph import dtypes
from pullback._graph.dtypes import KIND, DType
from pullback._graph.node import Node, describe
from pullback._graph.sizes import Shape, Size, broadcast_shapes
from pullback._primitives.arithmetic import add, cast, complex_
from pullback._primitives.indexing import check_index
from pullback._primitives.random import fork, threefry
from pullback._primitives.views import positions
from pullback._tensor.conversion import default_dtype, node_of
from pullback._tensor.functions.arguments import axis_of, check_kind, dtype_or, shape_of, typed
from pullback._tensor.placement import creates
from pullback._tensor.scope import assign, read
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Shared, Tally, Tensor, has_value, wrap

__all__ = [
    "Generator",
    "bernoulli",
    "categorical",
    "choice",
    "exponential",
    "gumbel",
    "integers",
    "normal",
    "permutation",
    "seed",
    "truncated_normal",
    "uniform",
]

_Shape = int | Sequence[int]
_FURTHEST_TAIL = 6  # standard deviations; beyond it, erf leaves too few distinct values


class Generator(Stateful):
    """A stream of draws, fixed by a seed from 0 to 2**64 - 1. None takes one from the system.

    >>> a, b = pb.random.Generator(7), pb.random.Generator(7)
    >>> pb.random.normal(3, rng=a).tolist() == pb.random.normal(3, rng=b).tolist()
    True
    """

    def __init__(self, seed: int | Tensor | None = None) -> None:
        self.key = wrap(_key(0), Shared)
        assign(self.key, _key(seed))
        self.count = wrap(node_of(np.uint64(0)), Tally)

    def seed(self, seed: int | Tensor | None = None) -> None:
        """Start again from a seed. Jitted functions that use this generator follow."""
        assign(self.key, _key(seed))
        assign(self.count, node_of(np.uint64(0)))


def _key(seed: Any) -> Node:
    if isinstance(seed, Tensor) and not seed.shape and KIND[seed.dtype] in "iu":
        return node_of(seed, dtypes.uint64)
    if seed is None:
        seed = int.from_bytes(os.urandom(8))
    if isinstance(seed, Tensor) or not hasattr(seed, "__index__"):
        found = describe(seed.shape, seed.dtype) if isinstance(seed, Tensor) else repr(seed)
        raise TypeError(f"seed: expected one integer, not {found}")
    if not 0 <= seed < 1 << 64:
        raise ValueError(f"seed: {seed} is not from 0 to 2**64 - 1")
    return node_of(np.uint64(seed))


_default = Generator()
_default.key._scope = _default.count._scope = None  # this may be imported inside a trace


def seed(seed: int | Tensor | None = None) -> None:
    """Reset the default generator. Until then, it starts differently in each process."""
    _default.seed(seed)


def _bits(shape: Shape, rng: Generator | None) -> Tensor:
    """64 fresh bits for each element."""
    if not isinstance(rng := _default if rng is None else rng, Generator):
        kind = f"{type(rng).__module__}.{type(rng).__name__}"
        raise TypeError(f"rng must be a pb.random.Generator, not {kind}")
    count = read(rng.count)
    bits = threefry(fork(threefry(read(rng.key), count)), cast(positions(shape), dtypes.uint64))
    assign(rng.count, add(count, 1))
    return wrap(bits)


def _shape(operation: str, shape: Any, *parameters: Shape) -> Shape:
    """The shape of a draw, which its parameters broadcast to. None takes theirs."""
    if shape is None:
        return broadcast_shapes(operation, *parameters)
    sizes = shape_of(operation, shape)
    if any(type(n) is int and n < 0 for n in sizes):
        raise ValueError(f"{operation}: the shape {sizes} has a negative size")
    if broadcast_shapes(operation, sizes, *parameters) != sizes:
        listed = " and ".join(map(str, parameters))
        raise ValueError(f"{operation}: parameters of shape {listed} do not broadcast to {sizes}")
    return sizes


def _dtype(operation: str, dtype: Any, kinds: str) -> DType:
    found = dtype_or(dtype, default_dtype(kinds[0]))
    if KIND[found] not in kinds:
        raise TypeError(f"{operation}: cannot draw {found}")
    return found


def _real(operation: str, x: Any, dtype: DType | None = None) -> Tensor:
    """A parameter as a floating tensor of at least 32 bits, after rounding it to `dtype`."""
    own = check_kind(operation, typed(x), "biuf").dtype
    dtype = dtype or (own if KIND[own] == "f" else default_dtype("f"))
    return wrap(cast(node_of(x, dtype), dtypes.widened(dtype)))


def _provided(condition: Any, x: Tensor, problem: str) -> Tensor:
    """`x`, if the condition holds everywhere. In a trace, only an index can raise later."""
    if has_value(holds := pb.all(condition)):
        if not holds.item():
            raise ValueError(problem)
        return x
    return pb.add(x, wrap(cast(check_index(read(pb.where(holds, 0, -1)), 1, False), x.dtype)))


def _grid(bits: Tensor, dtype: DType) -> tuple[Tensor, float]:
    """Whole numbers below 2 ** the precision of a type, and the step that maps them to [0, 1)."""
    digits, whole = np.finfo(dtype).nmant + 1, dtypes.signed_of(dtype)
    return pb.astype(pb.astype(bits >> 64 - digits, whole), dtype), 2.0**-digits


def _inside_unit(bits: Tensor, dtype: DType) -> Tensor:
    """Uniform in (0, 1), with steps of 2**-63 near 0, where rare events are decided."""
    fine = (pb.astype(pb.astype(bits >> 1, pb.int64), dtype) + 0.5) * 2.0**-63
    return pb.minimum(fine, 1 - float(np.finfo(dtype).epsneg))


@creates
def uniform(
    shape: _Shape | None = None,
    low: Any = 0.0,
    high: Any = 1.0,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Uniform draws from `low` up to, but never equal to, `high`. The bounds may be tensors."""
    dtype = _dtype("uniform", dtype, "f")
    low, high = _real("uniform", low, dtype), _real("uniform", high, dtype)
    shape, width = _shape("uniform", shape, low.shape, high.shape), high - low
    problem = f"uniform: high - low must be finite in {dtype}, and not negative"
    width = _provided((width >= 0) & (width < math.inf), width, problem)
    whole, step = _grid(_bits(shape, rng), low.dtype)
    x, low, high = (pb.astype(v, dtype) for v in (low + width * (whole * step), low, high))
    return pb.where(x == high, pb.nextafter(high, low), x)  # rounding can reach `high`


@creates
def normal(
    shape: _Shape = (), *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """Normal draws with mean 0 and variance 1. Each part of a complex one has variance 1/2.

    >>> pb.random.normal((2, 3)).shape
    (2, 3)
    """
    dtype, shape = _dtype("normal", dtype, "fc"), _shape("normal", shape)

    def part() -> Tensor:
        whole, step = _grid(_bits(shape, rng), dtypes.widened(dtypes.real_of(dtype)))
        return pb.erfinv(whole * (2 * step) + (step - 1))  # exact, symmetric and inside (-1, 1)

    if KIND[dtype] == "c":
        return wrap(complex_(read(part()), read(part())))
    return pb.astype(part() * math.sqrt(2), dtype)


@creates
def truncated_normal(
    shape: _Shape | None = None,
    low: Any = -2.0,
    high: Any = 2.0,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Standard normal draws that lie from `low` to `high`, a range that must reach within ±6."""
    name = "truncated_normal"
    dtype, low, high = _dtype(name, dtype, "f"), *(_real(name, x, pb.float64) for x in (low, high))
    shape = _shape(name, shape, low.shape, high.shape)
    fits = (low < high) & (low <= _FURTHEST_TAIL) & (high >= -_FURTHEST_TAIL)
    low = _provided(fits, low, f"{name}: needs low < high, reaching within ±{_FURTHEST_TAIL}")
    start, stop = pb.erf(low * math.sqrt(0.5)), pb.erf(high * math.sqrt(0.5))
    level = start + (stop - start) * _inside_unit(_bits(shape, rng), pb.float64)
    edge = math.nextafter(1, 0)  # an infinite bound is never drawn
    x = pb.erfinv(pb.clip(level, -edge, edge)) * math.sqrt(2)
    return pb.astype(pb.clip(x, low, high), dtype)


@creates
def exponential(
    shape: _Shape = (), *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """Exponential draws with mean 1."""
    dtype = _dtype("exponential", dtype, "f")
    unit = _inside_unit(_bits(_shape("exponential", shape), rng), dtypes.widened(dtype))
    return pb.astype(-pb.log(unit), dtype)


@creates
def gumbel(
    shape: _Shape = (), *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """Draws from the standard Gumbel distribution, of maxima."""
    dtype = _dtype("gumbel", dtype, "f")
    unit = _inside_unit(_bits(_shape("gumbel", shape), rng), dtypes.widened(dtype))
    return pb.astype(-pb.log(-pb.log1p(-unit)), dtype)


@creates
def bernoulli(
    p: Any = 0.5,
    shape: _Shape | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """True with probability `p`, a number or a tensor.

    >>> pb.random.bernoulli(pb.asarray([0.0, 1.0])).tolist()
    [False, True]
    """
    if isinstance(p, tuple):
        raise TypeError(f"bernoulli: the probability comes first; did you mean shape={p}?")
    dtype, p = _dtype("bernoulli", dtype, "biuf"), _real("bernoulli", p)
    p = _provided((p >= 0) & (p <= 1), p, "bernoulli: p must be from 0 to 1")
    return pb.astype(
        _inside_unit(_bits(_shape("bernoulli", shape, p.shape), rng), p.dtype) < p, dtype
    )


def _high_half(a: Any, b: Any) -> Tensor:
    """The upper 64 bits of the product of two uint64."""
    mask = (1 << 32) - 1
    a1, a0, b1, b0 = a >> 32, a & mask, b >> 32, b & mask
    middle = a1 * b0 + (a0 * b0 >> 32)
    upper: Tensor = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & mask) >> 32)
    return upper


def _below(count: Any, shape: Shape, rng: Generator | None) -> Tensor:
    """The whole part of `count` times a fraction with at least 32 more bits than it has."""
    bits = _bits(shape, rng)
    if isinstance(count, int) and count == 1 << 64:
        return bits
    whole = _high_half(bits, count)
    if isinstance(count, int) and count <= 1 << 32:
        return whole
    rest = bits * count
    carries = rest + _high_half(_bits(shape, rng), count) < rest
    return pb.add(whole, pb.astype(carries, pb.uint64))


@creates
def integers(
    shape: _Shape | None = None,
    low: Any = 0,
    high: Any = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Uniform integers from `low` to `high - 1`. The bounds may be tensors.

    >>> pb.random.integers(3, low=5, high=6).tolist()
    [5, 5, 5]
    """
    dtype = _dtype("integers", dtype, "iu")
    if high is None:
        raise TypeError("integers: needs an upper bound, as in integers(shape, high=10)")
    least, most = dtypes.extremes(dtype)
    problem = f"integers: needs low < high, with every value between them fitting {dtype}"
    if all(isinstance(x, int | np.integer) for x in (low, high)):
        if not least <= (low := int(low)) < (high := int(high)) <= most + 1:
            raise ValueError(f"{problem}, not {low} and {high}")
        shape, count, start = _shape("integers", shape), high - low, low % (1 << 64)
    else:
        if any(KIND[typed(x).dtype] not in "iu" for x in (low, high)):
            raise TypeError("integers: low and high must be integers")
        low, high = (wrap(node_of(x, pb.int64)) for x in (low, high))
        shape = _shape("integers", shape, low.shape, high.shape)
        fits = (low < high) & (low >= least) & (high - 1 <= min(most, (1 << 63) - 1))
        count, start = (
            pb.astype(x, pb.uint64) for x in (_provided(fits, high - low, problem), low)
        )
    return pb.astype(_below(count, shape, rng) + start, dtype)


def _index_type(operation: str, dtype: Any, count: Any) -> DType:
    found = _dtype(operation, dtype, "iu")
    if type(count) is int and count - 1 > dtypes.extremes(found)[1]:
        raise ValueError(f"{operation}: {found} cannot number {count} items")
    return found


@creates
def categorical(
    logits: Any,
    axis: int = -1,
    shape: _Shape | None = None,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Indices along an axis of `logits`, drawn with the probabilities that its softmax gives.

    The other axes broadcast to `shape`.

    >>> pb.random.categorical(pb.asarray([-np.inf, 0.0]), shape=3).tolist()
    [1, 1, 1]
    """
    x = _real("categorical", logits).detach()
    x = pb.moveaxis(x, axis_of("categorical", axis, x.shape), -1)
    shape, classes = _shape("categorical", shape, x.shape[:-1]), x.shape[-1]
    dtype = _index_type("categorical", dtype, classes)
    if classes == 0:
        raise ValueError(f"categorical: the logits have no classes along axis {axis}")
    top = pb.max(x, axis=-1, keepdims=True)  # without it, large logits would swamp the noise
    top = _provided(pb.isfinite(top), top, "categorical: the largest logit must be finite")
    noise = gumbel((*shape, classes), dtype=x.dtype, rng=rng)
    return pb.astype(pb.argmax(x - top + noise, axis=-1), dtype)


def _population(operation: str, a: Any, axis: int) -> tuple[Tensor | None, Any, int]:
    """The items, or None if they are a range; how many there are; and their axis."""
    if isinstance(a, int | np.integer | Size):
        return None, _shape(operation, a)[0], 0
    items = pb.asarray(a)
    axis = axis_of(operation, axis, items.shape)
    return items, items.shape[axis], axis


def _picked(items: Tensor | None, index: Tensor, axis: int, dtype: Any) -> Tensor:
    picked: Tensor = index if items is None else items[(*[slice(None)] * axis, index)]
    return picked if dtype is None else pb.astype(picked, dtype)


@creates
def permutation(
    x: Any, axis: int = 0, *, dtype: Any = None, rng: Generator | None = None, device: Any = None
) -> Tensor:
    """`x` shuffled along an axis. An integer stands for `arange(x)`.

    >>> sorted(pb.random.permutation(4).tolist())
    [0, 1, 2, 3]
    """
    items, count, axis = _population("permutation", x, axis)
    dtype = _index_type("permutation", dtype, count) if items is None else dtype
    return _picked(items, pb.argsort(_bits((count,), rng)), axis, dtype)


@creates
def choice(
    a: Any,
    shape: _Shape = (),
    replace: bool = True,
    p: Any = None,
    axis: int = 0,
    *,
    dtype: Any = None,
    rng: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """A sample of the items along an axis of `a`. An integer stands for `arange(a)`.

    `p` gives each item a weight; they need not add up to 1.

    >>> pb.random.choice([10, 20, 30], 2, p=[0, 1, 0]).tolist()
    [20, 20]
    """
    items, count, axis = _population("choice", a, axis)
    dtype = _index_type("choice", dtype, count) if items is None else dtype
    shape = _shape("choice", shape)
    wanted = math.prod(shape)
    needed = min(wanted, 1) if replace else wanted
    if count < needed:
        raise ValueError(f"choice: cannot draw {wanted} of {count} items with replace={replace}")
    if p is not None:
        p = _real("choice", p, pb.float64).detach()
        if p.shape != (count,):
            raise ValueError(f"choice: p has shape {p.shape}, but there are {count} items")
        fits = pb.all((p >= 0) & (p < math.inf)) & (pb.sum(p > 0) >= needed)
        p = _provided(fits, p, f"choice: p must be finite and not negative, with {needed} above 0")
    if not replace:  # a race, which each item finishes at a rate of its weight
        times = (
            _bits((count,), rng) if p is None else exponential(count, dtype=p.dtype, rng=rng) / p
        )
        index = pb.reshape(pb.argsort(times)[:wanted], shape)
    elif p is None or not wanted:
        index = integers(shape, high=count if wanted else 1, rng=rng)
    else:
        totals = pb.cumulative_sum(p)
        index = pb.searchsorted(totals, _inside_unit(_bits(shape, rng), p.dtype) * totals[-1])
    return _picked(items, index, axis, dtype)
