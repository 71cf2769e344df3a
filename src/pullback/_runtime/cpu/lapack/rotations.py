"""The SVD of a small bidiagonal matrix, by the QR iteration of Golub and Kahan.

The rotations are only noted at first. A panel of the singular vectors then takes all of them while
it is in L1, which is faster than LAPACK's division into halves.
"""

from collections.abc import Callable, Iterator

import numpy as np

from pullback._codegen.language import (
    Value,
    Variable,
    greater,
    lesser,
    load,
    math_op,
    offset,
    patch_lanes,
    select,
    store,
)
from pullback._runtime.cpu.lapack.reflections import PANEL
from pullback._support.dtypes import DType, float64, int32, int64, real_of

MAX_SWEEPS = 5  # for each value. About two are usual
_EXPONENT = 0x7FF << 52

_Rotation = tuple[Value, Value]  # a cosine and a sine
_QRSweep = Iterator[tuple[_Rotation, _Rotation]]  # those of the left and the right, step by step


def _nudge(f: Value, g: Value, least: float) -> Value:
    """`f`, but so that `(f, g)` has a direction. Beside a matrix of size 1, that is no change."""
    return patch_lanes(abs(f) + abs(g) < least, f, lambda: f.like(least))


def _rotation(f: Value, g: Value) -> tuple[_Rotation, Value]:
    """The one that turns `(f, g)` into `(r, 0)`, and `r`."""
    f = _nudge(f, g, 1e-140)
    r = math_op("sqrt", math_op("fmuladd", f, f, g * g))
    return (f / r, g / r), r


def _apply_rotation(rotation: _Rotation, x: Value, y: Value) -> tuple[Value, Value]:
    cos, sin = rotation
    return math_op("fmuladd", cos, x, sin * y), math_op("fmuladd", -sin, x, cos * y)


def _flush_tiny(x: Value) -> Value:
    return select(abs(x) < float(np.finfo(x.dtype).eps) ** 2, 0.0, x)


def _at(diagonal: Value, i: Value) -> Value:
    return load(diagonal, i, float64)


def _sweep_with_shift(d: Value, e: Value, first: Value, last: Value) -> _QRSweep:
    """Chase a bulge down the block, with Wilkinson's shift from its last two rows."""
    a, b, c = _at(d, last - 1), _at(e, last - 1), _at(d, last)
    half, across = ((a - c) * (a + c) + b * b) / 2, b * c
    root = math_op("copysign", math_op("sqrt", half * half + across * across), half)
    shift = c * c - across * across / (half + root)
    x, y = _at(d, first), _at(e, first)
    f, g, on, above = map(Variable, (x * x - shift, x * y, x, y))
    for i in d.kernel.loop(first, last):
        pair = _nudge(f.get(), bulge := g.get(), 1e-60), bulge
        row, below, beyond = (on.get(), above.get()), _at(d, i + 1), _at(e, i + 1)
        right, r = _rotation(*pair)
        # The pair is a multiple of that rotation, so the next need not wait for its square root.
        left, longer = _rotation(_apply_rotation(pair, *row)[0], bulge * below)
        store(e, i - 1, r)
        store(d, i, longer / r)
        x, y = _apply_rotation(left, _apply_rotation(right, *row)[1], right[0] * below)
        for variable, value in ((f, x), (on, y), (g, left[1] * beyond), (above, left[0] * beyond)):
            variable.set(value)
        yield left, right
    store(e, last - 1, f.get())
    store(d, last, on.get())


def _sweep_without_shift(d: Value, e: Value, first: Value, last: Value, noise: Value) -> _QRSweep:
    """A zero on the diagonal would stop the bulge. This sweep, of Demmel and Kahan, moves it to
    the end, where it splits off.
    """

    def on(i: Value) -> Value:
        return select(abs(x := _at(d, i)) <= noise, 0.0, x)

    across, cos, sin = (Variable(noise.like(x)) for x in (1, 1, 0))
    for i in d.kernel.loop(first, last):
        right, r = _rotation(on(i) * across.get(), _at(e, i))
        store(e, i - 1, sin.get() * r)
        left, r = _rotation(cos.get() * r, on(i + 1) * right[1])
        store(d, i, r)
        for variable, value in ((across, right[0]), (cos, left[0]), (sin, left[1])):
            variable.set(value)
        yield left, right
    end = on(last) * across.get()
    store(e, last - 1, end * sin.get())
    store(d, last, end * cos.get())


def _iterate(
    d: Value, e: Value, k: Value, noise: Value, sweeps: Value, note: Callable[[_QRSweep], None]
) -> Value:
    """Sweep the last block that is not diagonal. Gives the last row of one that is left, or 0."""
    kernel, end, count = d.kernel, Variable(k - 1), Variable(k.like(0))
    with kernel.forever():
        kernel.leave_if((last := end.get()).eq(0) | count.get().eq(MAX_SWEEPS * k))
        start, least = Variable(last), Variable(abs(_at(d, last)))
        with kernel.forever():
            kernel.leave_if(abs(_at(e, before := start.get() - 1)) <= noise)
            start.set(before)
            least.set(lesser(abs(_at(d, before)), least.get()))
        end.set(last - (first := start.get()).eq(last).to(int64))
        with kernel.when(first < last):
            with kernel.when(least.get() > noise):
                note(_sweep_with_shift(d, e, first, last))
            with kernel.when(least.get() <= noise):
                note(_sweep_without_shift(d, e, first, last, noise))
            store(e, first - 1, noise.like(0))
            count.set(count.get() + 1)
            store(sweeps, 2 * count.get() - 1, first)
            store(sweeps, 2 * count.get(), last)
    store(sweeps, 0, count.get())
    return end.get()


def diagonalise(dtype: DType, lanes: int, *operands: Value) -> None:
    """Turn the diagonal `values` of an upper bidiagonal matrix into its singular values.

    It leaves each side's rotations, the count and the spans of the `sweeps`, and in `d` the last
    diagonal, with the place of each of its elements among the values. The arithmetic is float64.
    """
    values, above, lefts, rights, info, k, sweeps, d, places = operands
    kernel, real, e = d.kernel, real_of(dtype), offset(d, k + 1, float64)
    largest, noted = Variable(zero := kernel.constant(0, float64)), Variable(k.like(0))

    def given(i: Value) -> list[Value]:
        return [x.to(float64) for x in (load(values, i, real), load(above, i, real))]

    def note(sweep: _QRSweep) -> None:
        for pair in sweep:
            for side, (cos, sin) in zip((lefts, rights), pair, strict=True):
                store(side, noted.get(), cos.to(real))
                store(side, noted.get() + 1, _flush_tiny(sin.to(real)))
            noted.set(noted.get() + 2)

    store(above, k - 1, zero.to(real))
    store(e, -1, zero)
    for i in kernel.loop(0, k):
        largest.set(greater(greater(*map(abs, given(i))), largest.get()))
    unit = (largest.get().bits(int64) & _EXPONENT).bits(float64)  # dividing by it is exact
    for i in kernel.loop(0, k):
        for diagonal, x in zip((d, e), given(i), strict=True):
            store(diagonal, i, x / unit)
    noise = largest.get() / unit * float(np.finfo(real).eps)
    store(info, 0, _iterate(d, e, k, noise, sweeps, note).to(int32))
    for i in kernel.loop(0, k):
        size, place = abs(_at(d, i)), Variable(k.like(0))
        for j in kernel.loop(0, k):
            other = abs(_at(d, j))
            place.set(place.get() + ((other > size) | (other.eq(size) & (j < i))).to(int64))
        store(places, i, place.get())
        store(values, place.get(), (size * unit).to(real))


def rotate(dtype: DType, lanes: int, *operands: Value) -> None:
    """One side's singular vectors, as columns of a `length` that is padded to whole panels. Those
    of the `signed` side take the signs of the diagonal.
    """
    result, length, rotations, signed, panel, k, sweeps, d, places = operands
    kernel, real, width = d.kernel, real_of(dtype), PANEL * lanes
    starts = range(0, width, lanes)
    # In place of the identity's zeros, or products of many sines would be slow subnormal numbers.
    haze = kernel.constant(float(np.finfo(real).eps) ** 3, real)

    def column(start: Value) -> list[Value]:
        return [load(offset(panel, start, real), at, real, lanes) for at in starts]

    for top in kernel.loop(0, length, width):
        for j in kernel.loop(0, k):
            for at in starts:
                is_one = (kernel.ramp(lanes) + top + at).eq(j)
                store(panel, j * width + at, select(is_one, 1.0, haze))
        turn = Variable(rotations)
        for sweep in kernel.loop(0, load(sweeps, 0, int64)):
            first, last = (load(sweeps, 2 * sweep + at, int64) * width for at in (1, 2))
            carried = list(map(Variable, column(first)))
            for start in kernel.loop(first, last, width):
                rotation = load(turn.get(), 0, real), load(turn.get(), 1, real)
                turn.set(offset(turn.get(), 2, real))
                for at, x, y in zip(starts, carried, column(start + width), strict=True):
                    done, following = _apply_rotation(rotation, x.get(), y)
                    store(offset(panel, start, real), at, done)
                    x.set(following)
            for at, x in zip(starts, carried, strict=True):
                store(panel, last + at, x.get())
        for j in kernel.loop(0, k):
            flips, place = signed.ne(0) & (_at(d, j) < 0), load(places, j, int64)
            for at, y in zip(starts, column(j * width), strict=True):
                store(result, place * length + top + at, _flush_tiny(select(flips, -y, y)))
