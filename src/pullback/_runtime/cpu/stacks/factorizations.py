"""LAPACK's unblocked algorithms, with selects in place of their branches.

Each gets a group, pointers to the inputs and results, the first input's sides, and the parameters.
"""

from pullback._codegen.language import Value, Variable, greater, lesser, math_op, select
from pullback._runtime.cpu.stacks.matrices import LaneGroup, Stacked
from pullback._support.dtypes import int32, int64


def _note_failure(info: Variable, failed: Value, k: Value) -> None:
    info.set(select(failed & info.get().eq(0), (k + 1).to(int32), info.get()))


def _make_counter(group: LaneGroup) -> Variable:
    return Variable(group.kernel.constant(0, int32, group.lanes))


def substitution(
    group: LaneGroup,
    arrays: list[Value],
    n: Value,
    k: Value,
    adjoined: bool,
    lower: bool,
    unit: bool,
) -> None:
    x, a, kernel = group.load(arrays[0], n, k), group.load(arrays[1], n, n), group.kernel
    for step in kernel.loop(0, n):
        i = step if (downwards := lower != adjoined) else n - 1 - step
        for column in kernel.loop(0, k):
            rest = Variable(x.get(i, column))
            for j in kernel.loop(0, i) if downwards else kernel.loop(i + 1, n):
                rest.set(rest.get() - (a.get(j, i) if adjoined else a.get(i, j)) * x.get(j, column))
            x.set(i, column, rest.get() if unit else rest.get() / a.get(i, i))
    group.store(arrays[2], x)


def cholesky(group: LaneGroup, arrays: list[Value], n: Value, _: Value) -> None:
    a, info, kernel = group.load(arrays[0], n, n), _make_counter(group), group.kernel

    def eliminate(i: Value, j: Value) -> Value:
        rest = Variable(a.get(i, j))
        for k in kernel.loop(0, j):
            rest.set(rest.get() - a.get(i, k) * a.get(j, k))
        return rest.get()

    for j in kernel.loop(0, n):
        _note_failure(info, (square := eliminate(j, j)) <= 0, j)
        a.set(j, j, root := math_op("sqrt", square))
        for i in kernel.loop(j + 1, n):
            a.set(i, j, eliminate(i, j) / root)
            a.set(j, i, 0)
    group.store(arrays[1], a)
    group.store_numbers(arrays[2], info.get())


def lu(group: LaneGroup, arrays: list[Value], m: Value, n: Value) -> None:
    """Products are not fused with their sums, so that dependent rows cancel more often."""
    a, order, kernel = group.load(arrays[0], m, n), group.allocate(m, 1), group.kernel
    swaps, info = _make_counter(group), _make_counter(group)
    for i in kernel.loop(0, m):
        order.set(i, 0, i.to(group.dtype))
    for k in kernel.loop(0, lesser(m, n)):
        largest, row = Variable(abs(a.get(k, k))), Variable(k.to(int32).widen(group.lanes))
        for i in kernel.loop(k + 1, m):
            row.set(select((size := abs(a.get(i, k))) > largest.get(), i.to(int32), row.get()))
            largest.set(greater(size, largest.get()))
        swaps.set(swaps.get() + row.get().ne(k.to(int32)).to(int32))
        for i in kernel.loop(k + 1, m):
            order.swap((k, 0), (i, 0), is_pivot := row.get().eq(i.to(int32)))
            for j in kernel.loop(0, n):
                a.swap((k, j), (i, j), is_pivot)
        _note_failure(info, (pivot := a.get(k, k)).eq(0), k)
        for i in kernel.loop(k + 1, m):
            a.set(i, k, factor := a.get(i, k) / select(pivot.eq(0), 1, pivot))
            for j in kernel.loop(k + 1, n):
                a.set(i, j, a.get(i, j) - factor * a.get(k, j))
    group.store(arrays[1], a)
    group.store(arrays[2], order, int64)
    group.store_numbers(arrays[3], swaps.get().to(int64))
    group.store_numbers(arrays[4], info.get())


def _make_reflector(group: LaneGroup, a: Stacked, k: Value) -> Value:
    """As LAPACK's `larfg`, with its signs. The vector replaces the zeros that it makes."""
    kernel, head = group.kernel, a.get(k, k)
    below, squares = Variable(group.fill(0)), Variable(group.fill(0))
    for i in kernel.loop(k + 1, a.rows):  # a NaN stays
        below.set(select((size := abs(a.get(i, k))).ne(size), size, greater(size, below.get())))
    is_done, scale = below.get().eq(0), greater(abs(head), below.get())
    for i in kernel.loop(k, a.rows):
        squares.set(squares.get() + (x := a.get(i, k) / scale) * x)
    length = math_op("copysign", math_op("sqrt", squares.get()), head)
    for i in kernel.loop(k + 1, a.rows):
        a.set(i, k, select(is_done, 0, a.get(i, k) / scale / (head / scale + length)))
    a.set(k, k, select(is_done, head, -length * scale))
    return select(is_done, 0, 1 + head / scale / length)


def _reflect(x: Stacked, a: Stacked, k: Value, tau: Value, first: Value) -> None:
    """The columns of `x` from the `first` on."""
    for j in k.kernel.loop(first, x.columns):
        dot = Variable(x.get(k, j))
        for i in k.kernel.loop(k + 1, x.rows):
            dot.set(dot.get() + a.get(i, k) * x.get(i, j))
        x.set(k, j, x.get(k, j) - (along := select(tau.eq(0), 0, tau * dot.get())))
        for i in k.kernel.loop(k + 1, x.rows):
            x.set(i, j, x.get(i, j) - along * a.get(i, k))


def qr(group: LaneGroup, arrays: list[Value], m: Value, n: Value, mode: str) -> None:
    a, count, kernel = group.load(arrays[0], m, n), lesser(m, n), group.kernel
    taus, rank = group.allocate(count, 1), m if mode == "complete" else count
    for k in kernel.loop(0, count):
        taus.set(k, 0, tau := _make_reflector(group, a, k))
        _reflect(a, a, k, tau, k + 1)
    if mode != "r":
        (q := group.allocate(m, rank)).set_identity()
        for step in kernel.loop(1, count + 1):
            _reflect(q, a, count - step, taus.get(count - step, 0), count - step)
        group.store(arrays[1], q)
    for i, j in (r := a._replace(rows=rank)).list_places():
        r.set(i, j, select(j < i, 0, r.get(i, j)))
    group.store(arrays[1 if mode == "r" else 2], r)
