"""The extern calls of linalg and fft, restated as the calls in `calls.py` and ordinary nodes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pullback._codegen import language
from pullback._codegen.gpu.dispatch import Dispatch
from pullback._codegen.spec import Dynamic
from pullback._codegen.workgroups import THREADS, group, thread
from pullback._ir.node import Node, Params, Primitive, Step, Type, constant
from pullback._ir.sizes import ceiling, smaller
from pullback._loops.ir import Nest, extern_of
from pullback._primitives import fourier
from pullback._primitives.arithmetic import (
    add,
    bitwise_and,
    cast,
    complex_,
    divide,
    equal,
    imag,
    less,
    maximum,
    minimum,
    negative,
    not_equal,
    real,
    subtract,
    where,
)
from pullback._primitives.contraction import swap_last
from pullback._primitives.elementary import sqrt
from pullback._primitives.extern import ExternCall
from pullback._primitives.linalg import decompositions, factorizations, solving
from pullback._primitives.linalg.matrices import (
    all_finite,
    as_column,
    identity_like,
    per_matrix,
    rows,
    take_rows,
    tril,
    triu,
)
from pullback._primitives.reductions import sum_
from pullback._primitives.views import broadcast, inverse, iota, permute, reshape, zeros
from pullback._runtime.cuda import calls
from pullback._runtime.gpu.device import DeviceBuffer, LibraryCall
from pullback._support.dtypes import KIND, int32, int64, real_of

MAX_FFT_AXES = 3  # in one plan


class _VendorCall(ExternCall):
    """Its parameters are the shapes of its results, their types, a function and its options."""

    sized = (0,)

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return tuple(zip(*params[:2], strict=True)), None


def _call(
    function: Any, inputs: Sequence[Node], types: Sequence[Type], *options: Any
) -> list[Node]:
    return _VendorCall(function.__name__)(
        *inputs, params=(*zip(*types, strict=True), function, options)
    )


def _status(a: Node) -> Type:
    return a.shape[:-2], int32


def _substitution(step: Step, b: Node, a: Node) -> list[Node]:
    return _call(calls.trsm, [b, a], [b.type], *step.params)


def _cholesky(step: Step, a: Node) -> list[Node]:
    factor, info = _call(calls.potrf, [swap_last(a)], step.shape)
    lower = tril(swap_last(factor))
    # cuSOLVER has been seen to give NaNs for an indefinite matrix, and yet to report success.
    unreported = bitwise_and(equal(info, 0), less(all_finite(lower), all_finite(tril(a))))
    return [lower, where(unreported, 1, info)]


def _lu(step: Step, a: Node) -> list[Node]:
    (*stack, m, n), columns = a.shape, swap_last(a)
    batched = m == n and calls.suits_batching(math.prod(stack), n)
    swaps = (*stack, k := smaller(m, n)), int32 if batched else int64
    packed, pivots, info = _call(calls.getrf, [columns], [columns.type, swaps, _status(a)])
    pivots = minimum(maximum(subtract(cast(pivots, int64), 1), 0), constant(m - 1, int64))
    (order,) = _call(row_order, [pivots], step.shape[1:2])
    return [
        swap_last(packed),
        order,
        sum_(cast(not_equal(pivots, iota(k)), int64), [len(stack)]),
        info,
    ]


def row_order() -> language.Kernel:
    """Each thread follows one row back through the swaps, to where it started."""
    kernel = language.Kernel("row_order", [language.POINTER] * 2)
    pivots, order = (language.load(kernel.parameters[0], at, language.POINTER) for at in range(2))
    total, m, k = (language.load(kernel.parameters[1], at, int64) for at in range(3))
    with kernel.when((number := group(kernel) * THREADS + thread(kernel)) < total):
        row = language.Variable(number % m)
        for back in kernel.loop(0, k):
            turn, here = k - 1 - back, row.get()
            other = language.load(pivots, number // m * k + turn, int64)
            row.set(
                language.select(here.eq(turn), other, language.select(here.eq(other), turn, here))
            )
        language.store(order, number, row.get())
    return kernel


def _qr(step: Step, a: Node) -> list[Node]:
    (*stack, m, n), columns, k = a.shape, swap_last(a), step.shape[-1][0][-2]
    bases = [((*stack, k, m), a.dtype)] * (len(step.shape) - 1)
    types = [columns.type, ((*stack, smaller(m, n)), a.dtype), _status(a), *bases]
    factors, _, _, *q = _call(calls.geqrf, [columns], types)
    return [*map(swap_last, q), triu(rows(swap_last(factors), 0, k))]


def _screen(recipe: Callable[..., list[Node]], step: Step, a: Node) -> list[Node]:
    """cuSOLVER gets zeros in place of a matrix that is not finite, on which it could hang."""
    finite = all_finite(a)
    *results, info = recipe(step, where(per_matrix(finite), a, 0), *step.params)
    return [*results, where(finite, info, decompositions.NOT_FINITE)]


def _svd(step: Step, a: Node, mode: str) -> list[Node]:
    """By rows, a wide matrix is its tall transpose by columns, and its results are too. Which
    side is the longer may not be known yet.
    """
    tall = less(*(constant(side, int64) for side in a.shape[:-3:-1]))
    *types, status = step.shape
    values, job = types.pop(len(types) // 2), {"full": "A", "reduced": "S", "values": "N"}[mode]
    given = where(tall, reshape(swap_last(a), a.shape), a)
    _, s, info, *bases = _call(calls.gesvd, [given], [a.type, values, status, *types], job)
    bases = [where(tall, swap_last(reshape(x, swap_last(x).shape)), x) for x in bases]
    return [*bases[:1], s, *bases[1:], info]


def _eigh(step: Step, a: Node, wanted: bool) -> list[Node]:
    v, w, info = _call(calls.syevd, [swap_last(a)], [a.type, step.shape[0], _status(a)], wanted)
    return [w, *[swap_last(v)] * wanted, info]


def _eig(step: Step, a: Node, option: None) -> list[Node]:
    *_, w, v, info = _call(calls.geev, [swap_last(a)], [a.type, step.shape[0], a.type, _status(a)])
    if KIND[a.dtype] == "f":  # a conjugate pair shares two columns: the parts of its first vector
        first, second, n = less(0, imag(w)), less(imag(w), 0), w.shape[-1]
        x = take_rows(v, maximum(subtract(iota(n), cast(second, int64)), 0))
        y = take_rows(v, minimum(add(iota(n), cast(first, int64)), constant(n - 1, int64)))
        v = complex_(x, where(as_column(first), y, where(as_column(second), negative(y), 0)))
    return [w, swap_last(v), info]


def _along(x: Node, axes: range, backward: bool) -> Node:
    """A complex transform of these axes, with no scaling."""
    for stop in range(axes.stop, axes.start, -MAX_FFT_AXES):
        own = range(max(stop - MAX_FFT_AXES, axes.start), stop)
        moved = permute(x, order := (*(axis for axis in range(x.ndim) if axis not in own), *own))
        (y,) = _call(calls.fft, [moved], [moved.type], len(own), backward)
        x = permute(y, inverse(order))
    return x


def _fourier(step: Step, x: Node) -> list[Node]:
    (lengths, norm, kept), backward = step.params, step.op in (fourier.ifftn, fourier.irfftn)
    axes, reals = range(x.ndim - kept - len(lengths), x.ndim - kept), real_of(x.dtype)
    if step.op is fourier.rfftn:
        rank = min(len(axes), MAX_FFT_AXES)
        y = _along(_call(calls.fft, [x], step.shape, rank, False)[0], axes[:-rank], False)
    elif step.op is fourier.irfftn:
        # NumPy ignores the imaginary parts that no real signal has. cuFFT leaves that undefined.
        x = _along(x, axes[:-1], True)
        x = complex_(real(x), where(fourier.unpaired(x.shape[-1], lengths[-1]), 0, imag(x)))
        (y,) = _call(calls.fft, [x], step.shape, 1, True)
    else:
        y = _along(x, axes, backward)
    if norm == ("forward" if backward else "backward"):
        return [y]
    count = cast(constant(math.prod(lengths), int64), reals)
    count = sqrt(count) if norm == "ortho" else count
    if y.dtype is reals:
        return [divide(y, count)]
    return [complex_(divide(real(y), count), divide(imag(y), count))]


_RECIPES: dict[Primitive, Callable[..., list[Node]]] = {
    solving.SUBSTITUTION: _substitution,
    factorizations.cholesky: _cholesky,
    factorizations.lu: _lu,
    factorizations.qr: _qr,
    decompositions.SVD: partial(_screen, _svd),
    decompositions.EIGH: partial(_screen, _eigh),
    decompositions.EIG: partial(_screen, _eig),
    **dict.fromkeys((fourier.fftn, fourier.ifftn, fourier.rfftn, fourier.irfftn), _fourier),
}


def replacement(step: Step, operands: list[Node]) -> list[Node] | None:
    if (recipe := _RECIPES.get(step.op)) is None:
        return None
    if 0 not in operands[0].shape:
        return recipe(step, *operands)
    results = [zeros(*type_) for type_ in step.shape]
    if step.op is factorizations.lu:
        results[1] = broadcast(iota(results[1].shape[-1]), results[1].shape)
    elif step.op in (factorizations.qr, decompositions.SVD):  # full bases need not be empty
        results = [identity_like(x) if x.ndim == operands[0].ndim else x for x in results]
    return results


def steps(nest: Nest, gpu: Any) -> list[Any] | None:
    step, inputs, buffers = extern_of(nest)
    if type(step.op) is not _VendorCall:
        return None
    shapes, dtypes = zip(*inputs, *step.shape, strict=True)
    function, options = step.params[2:]
    if function is row_order:
        constants = [total := math.prod(shapes[1]), shapes[1][-1], shapes[0][-1]]
        dynamics, groups = list(map(Dynamic, buffers)), ceiling(total, THREADS)
        return [Dispatch(nest, row_order, row_order, dynamics, constants, groups)]

    def run(blocks: list[DeviceBuffer], sizes: Sequence[Any]) -> None:
        addresses = (block.handle for block in blocks)
        with gpu.context:
            function(gpu, *map(calls.Stack, addresses, sizes, dtypes), *options)

    return [LibraryCall(nest, buffers, list(shapes), run, waits=True)]
