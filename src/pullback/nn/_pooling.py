"""Max, average and adaptive pooling, in one, two and three dimensions."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import pullback as pb
from pullback._array.arguments import check_kind
from pullback._ir.node import Node
from pullback._ir.sizes import Dim, ceiling, defer, larger
from pullback._primitives.arithmetic import barrier, equal, maximum, stop_gradient, where
from pullback._primitives.indexing import gather
from pullback._primitives.reductions import first_max, identity, max_, sum_
from pullback._primitives.views import broadcast, move_axis, permute, positions, reshape
from pullback._primitives.windows import Slide, slide_windows
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._interpolation import interpolate
from pullback.nn._operands import floats
from pullback.nn._sliding import check_counts, per_axis, with_batch
from pullback.nn._wrapper import Wrapper


def _slides(
    name: str, x: Node, d: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> tuple[list[Slide], Sequence[Dim]]:
    with_batch(name, x, d)
    sizes = per_axis(name, "kernel_size", size, d)
    is_default = stride is None or (isinstance(stride, Sequence) and not stride)
    strides = sizes if is_default else per_axis(name, "stride", stride, d)
    widths, gaps = per_axis(name, "padding", padding, d, 0), per_axis(name, "dilation", dilation, d)
    slides = []
    for length, n, step, width, gap in zip(x.shape[-d:], sizes, strides, widths, gaps, strict=True):
        if width and 2 * width > n:
            raise ValueError(f"{name}: padding={padding} is more than half of the kernel {sizes}")
        room = length + 2 * width - (n - 1) * gap - 1
        if ceil:  # a last window may stick out, but starts no later than the input ends
            room = length + min(2 * width - (n - 1) * gap + step - 2, width - 1)
        slides.append(Slide(room // step + 1, step, gap, width))
    check_counts(name, x, sizes, [*x.shape[-d:], *(slide.count for slide in slides)])
    return slides, sizes


def _spatial(x: Node, d: int) -> range:
    return range(x.ndim - d, x.ndim)


def _within(x: Node, d: int) -> range:
    """The axes that run within windows."""
    return range(x.ndim - 2 * d + 1, x.ndim, 2)


def _largest(view: Node, d: int, places: Node | None) -> Any:
    """The maximum of each window, and with `places` also the one of those at which it lies."""
    values = first_max(view, axes := _within(view, d))
    if places is None:
        return wrap(values)
    first = equal(*first_max.places(view, stop_gradient(values), axes))
    return wrap(values), wrap(max_(where(first, broadcast(places, view.shape), 0), axes))


def _max_pool(d: int) -> Any:
    def pool(
        x: Any,
        /,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        x = check_kind(name, node_of(x), "iuf")
        moves = _slides(name, x, d, kernel_size, stride, padding, dilation, ceil_mode)
        view = slide_windows(x, _spatial(x, d), *moves, identity(maximum, x.dtype))
        places = (
            slide_windows(positions(x.shape[-d:]), range(d), *moves) if return_indices else None
        )
        return _largest(view, d, places)

    pool.__name__ = pool.__qualname__ = name = f"max_pool{d}d"
    pool.__doc__ = f"""The maximum of each window over the last {d} of the axes of `x`.

    In a tie, the first takes the gradient.

    Args:
        x: `(batch, channels, ...)`, or one example.
        kernel_size, stride, padding, dilation: As in `conv{d}d`. `stride` is `kernel_size` by
            default. `padding` is at most half of the kernel, and is never the maximum.
        ceil_mode: Let the last window stick out.
        return_indices: Return a pair, with each maximum's place in the flattened axes.
    """
    return pool


def _avg_pool(d: int) -> Any:
    def pool(
        x: Any,
        /,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        (wide,), dtype = floats(name, x)
        x = node_of(wide)
        slides, sizes = _slides(name, x, d, kernel_size, stride, padding, 1, ceil_mode)
        view = slide_windows(x, _spatial(x, d), slides, sizes)

        def covered(at: int) -> Tensor:
            (count, step, _, width), length = slides[at], x.shape[at - d]
            starts, margin = pb.arange(count) * step - width, width * count_include_pad
            cells = pb.minimum(starts + sizes[at], length + margin) - pb.maximum(starts, -margin)
            return pb.reshape(cells, (count, *[1] * (d - 1 - at)))

        divisor = reduce(pb.multiply, map(covered, range(d)))
        if divisor_override is not None:
            divisor = pb.asarray(per_axis(name, "divisor_override", divisor_override, 1)[0])
        return pb.astype(wrap(sum_(view, _within(view, d))) / pb.astype(divisor, x.dtype), dtype)

    pool.__name__ = pool.__qualname__ = name = f"avg_pool{d}d"
    pool.__doc__ = f"""The mean of each window, as in `max_pool{d}d`.

    The zeros of `padding` count among the terms, unless `count_include_pad` is false.
    `divisor_override` replaces the number of terms.
    """
    return pool


def _output_sizes(name: str, x: Node, d: int, given: Any) -> tuple[Dim, ...]:
    """None keeps a size."""
    if isinstance(given, Sequence) and len(given) == d:
        given = [old if new is None else new for old, new in zip(x.shape[-d:], given, strict=True)]
    check_counts(name, x, [1] * d, with_batch(name, x, d).shape[2:])
    return per_axis(name, "output_size", given, d)


def _even_windows(x: Node, sizes: Sequence[Dim]) -> Node | None:
    """The windows, if they are sure to tile the axes."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if any(old // new * new != old for old, new in pairs):
        return None
    slides = [Slide(new, old // new, 1, 0) for old, new in pairs]
    return slide_windows(x, _spatial(x, len(sizes)), slides, [slide.stride for slide in slides])


def _uneven_windows(x: Node, sizes: Sequence[Dim]) -> Node:
    """Short ones repeat their last element."""
    view = wrap(x)
    for axis, new in reversed(list(zip(_spatial(x, len(sizes)), sizes, strict=True))):
        old, at = x.shape[axis], pb.arange(new)[:, None]
        cells = at * old // new + pb.arange(defer(ceiling, old, larger(new, 1)) + 1)
        view = view[(*[slice(None)] * axis, pb.minimum(cells, ((at + 1) * old - 1) // new))]
    return node_of(view)


def _find_largest(x: Node, places: Node) -> tuple[Tensor, Tensor]:
    """For windows with these places. Lanes run across the images, which all have the same."""
    d, shape = places.ndim // 2, (*x.shape[: -places.ndim // 2], *places.shape[::2])
    images = reshape(x, (count := math.prod(x.shape[:-d]), math.prod(x.shape[-d:])))
    pixels = barrier(permute(stop_gradient(images), (1, 0)))
    at = _largest(move_axis(gather(pixels, [places], [0]), 2 * d, 0), d, places)[1]
    flat = pb.reshape(at, (count, math.prod(shape[-d:])))
    return pb.reshape(pb.take_along_axis(wrap(images), flat, 1), shape), pb.reshape(at, shape)


def _adaptive_max_pool(d: int) -> Any:
    def pool(x: Any, /, output_size: Any, return_indices: bool = False) -> Any:
        x = check_kind(name, node_of(x), "iuf")
        sizes = _output_sizes(name, x, d, output_size)

        places = positions(x.shape[-d:])
        if view := _even_windows(x, sizes):
            return _largest(view, d, _even_windows(places, sizes) if return_indices else None)
        found = _find_largest(x, _uneven_windows(places, sizes))
        return found if return_indices else found[0]

    pool.__name__ = pool.__qualname__ = name = f"adaptive_max_pool{d}d"
    pool.__doc__ = f"`max_pool{d}d` with the windows that give `output_size`. None keeps a size."
    return pool


def _adaptive_avg_pool(d: int) -> Any:
    def pool(x: Any, /, output_size: Any) -> Tensor:
        (wide,), dtype = floats(name, x)
        sizes = _output_sizes(name, x := node_of(wide), d, output_size)
        if view := _even_windows(x, sizes):
            return pb.astype(pb.mean(wrap(view), axis=tuple(_within(view, d))), dtype)
        means = interpolate(wrap(with_batch(name, x, d)), sizes, mode="area")
        return pb.astype(pb.reshape(means, (*x.shape[:-d], *sizes)), dtype)

    pool.__name__ = pool.__qualname__ = name = f"adaptive_avg_pool{d}d"
    pool.__doc__ = f"`avg_pool{d}d` with the windows that give `output_size`. None keeps a size."
    return pool


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))

_SWAPPED = "return_indices", "ceil_mode"  # PyTorch's modules have these in the other order


# fmt: off
class MaxPool1d(Wrapper, of=max_pool1d, last=_SWAPPED): ...
class MaxPool2d(Wrapper, of=max_pool2d, last=_SWAPPED): ...
class MaxPool3d(Wrapper, of=max_pool3d, last=_SWAPPED): ...
class AvgPool1d(Wrapper, of=avg_pool1d): ...
class AvgPool2d(Wrapper, of=avg_pool2d): ...
class AvgPool3d(Wrapper, of=avg_pool3d): ...
class AdaptiveMaxPool1d(Wrapper, of=adaptive_max_pool1d): ...
class AdaptiveMaxPool2d(Wrapper, of=adaptive_max_pool2d): ...
class AdaptiveMaxPool3d(Wrapper, of=adaptive_max_pool3d): ...
class AdaptiveAvgPool1d(Wrapper, of=adaptive_avg_pool1d): ...
class AdaptiveAvgPool2d(Wrapper, of=adaptive_avg_pool2d): ...
class AdaptiveAvgPool3d(Wrapper, of=adaptive_avg_pool3d): ...
