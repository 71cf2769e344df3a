"""Window functions. Each is a formula in a position, which runs from -1 to 1."""

# ruff: noqa: N803 (the arguments have the names that SciPy gives them)

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import pullback as pb
from pullback._array.arguments import check_ndim, dtype_or, require, size_of
from pullback._support.dtypes import KIND
from pullback._tensor.conversion import default_dtype, node_of
from pullback._tensor.placement import creates
from pullback._tensor.tensor import Tensor, wrap
from pullback.special import i0

MAX_BETA = 700  # a little above it, `i0` overflows
# The window at each position, given also the distance between its ends, in samples.
Formula = Callable[[Tensor, Tensor], Tensor]


def _sample(name: str, formula: Formula, count: Any, sym: bool, dtype: Any) -> Tensor:
    """A periodic window is a symmetric one that is a sample longer, without its last."""
    count, dtype = size_of(name, count, "the length"), dtype_or(dtype, default_dtype("f"))
    if type(count) is int and count < 0:
        raise ValueError(f"{name}: the length must not be negative, but is {count}")
    if KIND[dtype] != "f":
        raise TypeError(f"{name}: dtype must be a real floating type, not {dtype}")
    span = pb.maximum(pb.asarray(count - bool(sym), pb.float64), 1)
    values = formula((2 * pb.arange(count, dtype=pb.float64) - span) / span, span)
    return pb.astype(pb.where(pb.equal(count, 1), 1, values), dtype)


def _parameter(name: str, value: Any) -> Tensor:
    return wrap(check_ndim(name, node_of(value, pb.float64), 0, 0))


def _sum_cosines(weights: Sequence[Any]) -> Formula:
    def formula(at: Tensor, span: Tensor) -> Tensor:
        terms = (weight * pb.cos(k * math.pi * at) for k, weight in enumerate(weights))
        return sum(terms, pb.zeros_like(at))

    return formula


def _define(name: str, formula: Formula, doc: str) -> Callable[..., Tensor]:
    def window(M: int, sym: bool = True, *, dtype: Any = None, device: Any = None) -> Tensor:
        return _sample(name, formula, M, sym, dtype)

    window.__name__ = window.__qualname__ = name
    window.__doc__ = doc
    return creates(window)


def _triangle(at: Tensor, span: Tensor) -> Tensor:
    return 1 - pb.abs(at) * span / (span + 2 - span % 2)


boxcar = _define("boxcar", lambda at, _: pb.ones_like(at), "The rectangular window: all ones.")
bartlett = _define("bartlett", lambda at, _: 1 - pb.abs(at), "A triangle whose ends are 0.")
triang = _define("triang", _triangle, "A triangle whose ends are above 0.")
cosine = _define(
    "cosine", lambda at, span: pb.cos(math.pi / 2 * at * span / (span + 1)), "One arch of a sine."
)
hann = _define("hann", _sum_cosines([0.5, 0.5]), "A raised cosine whose ends are 0.")
hamming = _define("hamming", _sum_cosines([0.54, 0.46]), "A raised cosine whose ends are 0.08.")
blackman = _define("blackman", _sum_cosines([0.42, 0.5, 0.08]), "Blackman's sum of three cosines.")
blackmanharris = _define(
    "blackmanharris",
    _sum_cosines([0.35875, 0.48829, 0.14128, 0.01168]),
    "Harris's sum of four cosines, with low side lobes.",
)
nuttall = _define(
    "nuttall",
    _sum_cosines([0.3635819, 0.4891775, 0.1365995, 0.0106411]),
    "Nuttall's sum of four cosines, with the lowest side lobes.",
)
flattop = _define(
    "flattop",
    _sum_cosines([0.21557895, 0.41663158, 0.277263158, 0.083578947, 0.006947368]),
    "A window with a flat main lobe, for measuring amplitudes.",
)


@creates
def general_cosine(
    M: int, a: Any, sym: bool = True, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """The sum of `a[k] * cos(k * t)`, for `t` from -pi to pi."""
    weights = pb.unstack(check_ndim("general_cosine", node_of(a, pb.float64), 1, 1))
    return _sample("general_cosine", _sum_cosines(weights), M, sym, dtype)


@creates
def gaussian(
    M: int, std: Any, sym: bool = True, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """A bell curve with a standard deviation of `std` samples."""
    width = _parameter("gaussian", std)
    width = require(pb.abs(width) > 0, width, "gaussian: std must not be 0 or NaN")
    return _sample(
        "gaussian", lambda at, span: pb.exp(-((at * span / width) ** 2) / 8), M, sym, dtype
    )


@creates
def tukey(
    M: int, alpha: Any = 0.5, sym: bool = True, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """A flat window of which the share `alpha` tapers as a cosine: 0 is `boxcar`, and 1 `hann`."""
    share = _parameter("tukey", alpha)
    share = pb.where(share > 1, 1, share)

    def formula(at: Tensor, span: Tensor) -> Tensor:
        taper = pb.sin(math.pi / 2 * (1 - pb.abs(at)) / share) ** 2
        return pb.where(pb.abs(at) <= 1 - share, 1, taper)

    return _sample("tukey", formula, M, sym, dtype)


@creates
def kaiser(M: int, beta: Any, sym: bool = True, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Kaiser's window. A larger `beta`, up to 700, gives lower side lobes and a wider main one."""
    shape = _parameter("kaiser", beta)
    shape = require(pb.abs(shape) <= MAX_BETA, shape, f"kaiser: beta must be at most {MAX_BETA}")

    def formula(at: Tensor, span: Tensor) -> Tensor:
        return i0(shape * pb.sqrt((1 - at) * (1 + at))) / i0(shape)

    return _sample("kaiser", formula, M, sym, dtype)


_WINDOWS: list[Callable[..., Tensor]] = [
    *(bartlett, blackman, blackmanharris, boxcar, cosine, flattop, gaussian, general_cosine),
    *(hamming, hann, kaiser, nuttall, triang, tukey),
]
_BY_NAME = {window.__name__: window for window in _WINDOWS}
_BY_NAME |= {"rect": boxcar, "rectangular": boxcar, "triangle": triang, "gauss": gaussian}


@creates
def get_window(
    window: Any, Nx: int, fftbins: bool = True, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """One of `pb.signal.windows`, with `Nx` samples. It is periodic unless `fftbins=False`.

    `window` is a name, a tuple of a name and parameters, or the `beta` of Kaiser's window. A name
    may end in "_periodic" or "_symmetric", which overrides `fftbins`.

    >>> pb.signal.get_window("hann", 4).tolist()
    [0.0, 0.5, 1.0, 0.5]
    """
    window = ("kaiser", window) if isinstance(window, numbers.Real) else window
    name, *parameters = window if isinstance(window, tuple) and window else (window,)
    base = (
        name.removesuffix("_periodic").removesuffix("_symmetric") if isinstance(name, str) else None
    )
    if base not in _BY_NAME:
        raise ValueError(f"get_window: there is no window {name!r}; there are {sorted(_BY_NAME)}")
    sym = not fftbins if base == name else name.endswith("_symmetric")
    try:
        inspect.signature(_BY_NAME[base]).bind(Nx, *parameters, sym=sym)
    except TypeError as error:
        raise ValueError(f"get_window: the parameters in {window!r} do not fit: {error}") from None
    return _BY_NAME[base](Nx, *parameters, sym=sym, dtype=dtype)
