"""Checks for your own tests."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback import tree
from pullback._graph import dtypes
from pullback._graph.dtypes import INEXACT, KIND, Array
from pullback._tensor.autodiff import _primal, jvp, vjp
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, value_of, wrap
from pullback._tensor.trees import Flat, is_array, is_numeric, matching, rebuild, trainable

__all__ = ["assert_close", "check_grads"]

# By the type of the real part: the relative and absolute tolerance, which are PyTorch's.
_CLOSE = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}
# The step of a central difference, and its tolerance.
_DIFFERENCES = {dtypes.float32: (2e-3, 1e-2), dtypes.float64: (1e-6, 1e-5)}

_Function = Callable[..., list[Tensor]]


def _array(x: Any) -> Array:
    return value_of(x, "a test") if isinstance(x, Tensor) else np.asarray(x)


def _wide(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _place(path: tuple[Any, ...]) -> str:
    return f" at {list(path)}" if path else ""


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    Both are tensors, arrays, numbers or trees of them, and a list may stand for an expected
    tensor. Shapes must be equal, and so must the types of two tensors or arrays. The default
    tolerances are PyTorch's for the less precise type; integers must be equal.

    >>> pb.testing.assert_close({"x": pb.ones(2) / 3}, {"x": [0.333333, 0.333333]})
    """
    pairs, treedef = tree.flatten_with_path(actual)
    try:
        wanted = matching(treedef._structure, expected, "assert_close")
    except ValueError as error:
        raise AssertionError(str(error)) from None
    paths = {path for path, _ in pairs}
    for path, _ in tree.leaves_with_path(expected):  # a module's plain attributes match anything
        if not any(path[:length] in paths for length in range(len(path) + 1)):
            raise AssertionError(f"assert_close: only the expected tree has a leaf{_place(path)}")
    for (path, ours), theirs in zip(pairs, wanted, strict=True):
        if problem := _difference(ours, theirs, rtol, atol, equal_nan, check_dtype):
            raise AssertionError(f"assert_close{_place(path)}: {problem}")


def _difference(
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
    check_dtype: bool,
) -> str | None:
    a, b = _array(actual), _array(expected)
    if a.shape != b.shape:
        return f"the shapes differ: {a.shape} and {b.shape}"
    if a.dtype.kind in "OSU" or b.dtype.kind in "OSU":
        return None if np.array_equal(a, b) else f"{actual!r} is not {expected!r}"
    types = dtypes.canonical(a.dtype), dtypes.canonical(b.dtype)
    if check_dtype and types[0] != types[1] and is_array(actual) and is_array(expected):
        return f"the types differ: {a.dtype} and {b.dtype}"
    defaults = max(_CLOSE.get(dtypes.real_of(dtype), (0.0, 0.0)) for dtype in types)
    rtol, atol = defaults[0] if rtol is None else rtol, defaults[1] if atol is None else atol
    if INEXACT.isdisjoint(types):  # in Python's integers, since float64 would round them
        close = np.asarray(abs(a.astype(object) - b.astype(object)) <= atol + rtol * abs(_wide(b)))
    else:
        close = np.asarray(np.isclose(_wide(a), _wide(b), rtol, atol, equal_nan))
    if close.all():
        return None
    with np.errstate(invalid="ignore"):
        worst = np.unravel_index(np.argmax(np.where(close, -1, abs(_wide(a) - _wide(b)))), a.shape)
    return (
        f"{np.sum(~close)} of {a.size} elements differ by more than rtol={rtol}, atol={atol}; "
        f"the worst, at {tuple(map(int, worst))}, is {a[worst]} and not {b[worst]}"
    )


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raise `AssertionError` unless the derivatives of `f(*args)` match finite differences.

    It checks every sequence of the `modes` up to `order`, along a fixed random direction for
    each real or complex leaf of `args`. `f` must give the same result when it is called again.
    The step `eps` and the tolerances default to 1e-6 and 1e-5 in float64, and to 2e-3 and 1e-2
    in float32, so float64 makes a far sharper test.

    >>> pb.testing.check_grads(lambda x, y: pb.sin(x) * y, (0.5, 2 + 1j), order=2)
    """
    if not isinstance(args, tuple | list):
        raise TypeError("check_grads: args must be a tuple, with one item for each argument")
    if order < 1:
        raise ValueError(f"check_grads: order must be at least 1, not {order}")
    if not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(f"check_grads: modes must be a tuple of 'fwd' and 'rev', not {modes!r}")
    flat = Flat(tuple(args), is_numeric)
    names = [f"args{list(path)}" for path, leaf in tree.leaves_with_path(args) if is_numeric(leaf)]
    inputs = {
        at: wrap(node).detach()
        for at, (leaf, trained) in enumerate(
            zip(flat.leaves, trainable(flat.structure), strict=True)
        )
        if trained and (node := _primal(leaf)).dtype in INEXACT
    }

    def flattened(*xs: Tensor) -> list[Tensor]:
        given = dict(zip(inputs, xs, strict=True))
        leaves = (given.get(at, leaf) for at, leaf in enumerate(flat.leaves))
        copies = (wrap(node_of(x)) if isinstance(x, Tensor) else x for x in leaves)  # f may assign
        results = map(node_of, Flat(f(*rebuild(flat.structure, copies)), is_numeric).leaves)
        return [wrap(node) for node in results if node.dtype in INEXACT]

    xs = list(inputs.values())
    if not xs or not (ys := flattened(*xs)):
        raise TypeError("check_grads: f must take and return at least one floating value")
    types = {dtypes.real_of(x.dtype) for x in (*xs, *ys)}
    if types & dtypes.HALF:
        raise TypeError("check_grads: half types are too coarse for finite differences")
    step, tolerance = max(_DIFFERENCES[dtype] for dtype in types)
    atol, rtol = (tolerance if given is None else given for given in (atol, rtol))
    _Check(modes, eps or step, atol, rtol).run(flattened, xs, [names[at] for at in inputs], order)


class _Check:
    def __init__(self, modes: Sequence[str], eps: float, atol: float, rtol: float) -> None:
        self.modes, self.eps, self.atol, self.rtol = modes, eps, atol, rtol
        self.rng = np.random.default_rng(0)

    def direction(self, like: Tensor) -> Tensor:
        """Random, but nowhere near 0, where a wrong derivative would pass."""
        size, angle = self.rng.uniform(0.5, 1.5, like.shape), self.rng.uniform(0, 2, like.shape)
        turn = np.exp(1j * np.pi * angle)
        return _tensor(size * (turn if KIND[like.dtype] == "c" else np.sign(turn.real)), like)

    def run(
        self, f: _Function, xs: list[Tensor], names: list[str], order: int, of: str = "f"
    ) -> None:
        tangents, cotangents = list(map(self.direction, xs)), list(map(self.direction, f(*xs)))
        pulled = vjp(f, *xs)[1](cotangents) if "rev" in self.modes else ()
        for at, (x, tangent, name) in enumerate(zip(xs, tangents, names, strict=True)):
            along = partial(_with_argument, f, xs, at)
            ahead, behind = (
                along(_tensor(_numbers(x) + step * _numbers(tangent), x))
                for step in (self.eps, -self.eps)
            )
            pairs = zip(ahead, behind, strict=True)
            slopes = [(_numbers(a) - _numbers(b)) / (2 * self.eps) for a, b in pairs]
            if "fwd" in self.modes:
                for pushed, slope in zip(jvp(along, (x,), (tangent,))[1], slopes, strict=True):
                    self.compare(f"fwd({of}) in {name}", _numbers(pushed), slope, abs(slope))
            if pulled:  # the adjoint is defined by Re <J* c, t> = Re <c, J t>
                terms = np.concatenate(list(map(_products, map(_numbers, cotangents), slopes)))
                ours = _products(_numbers(pulled[at]), _numbers(tangent)).sum()
                self.compare(f"rev({of}) in {name}", ours, terms.sum(), np.linalg.norm(terms))
        count = len(xs)
        derivatives: dict[str, tuple[_Function, list[Tensor]]] = {
            "fwd": (lambda *given: jvp(f, given[:count], given[count:])[1], tangents),
            "rev": (
                lambda *given: list(vjp(f, *given[:count])[1](list(given[count:]))),
                cotangents,
            ),
        }
        for mode in self.modes if order > 1 else ():
            derivative, seeds = derivatives[mode]
            more = [f"a seed of {mode}({of})"] * len(seeds)
            self.run(derivative, xs + seeds, names + more, order - 1, f"{mode}({of})")

    def compare(self, what: str, ours: Any, numerical: Any, scale: Any) -> None:
        wrong = np.ravel(
            ~(abs(ours - numerical) <= self.atol + self.rtol * scale) | np.isinf(scale)
        )
        if wrong.any():
            raise AssertionError(
                f"check_grads: {what} gives {np.ravel(ours)[wrong][0]:.8g} along a random "
                f"direction, but finite differences give {np.ravel(numerical)[wrong][0]:.8g}"
            )


def _with_argument(f: _Function, xs: list[Tensor], at: int, x: Tensor) -> list[Tensor]:
    return f(*xs[:at], x, *xs[at + 1 :])


def _numbers(x: Tensor) -> Array:
    return _wide(_array(x))


def _tensor(values: Any, like: Tensor) -> Tensor:
    return wrap(node_of(np.asarray(values, like.dtype)))._on("check_grads", like._placed_on())


def _products(a: Array, b: Array) -> Array:
    return np.ravel(np.real(np.conj(a) * b))
