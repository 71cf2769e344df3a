"""Comparing derivatives with finite differences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback import tree
from pullback._support import dtypes
from pullback._support.dtypes import INEXACT, KIND, Array
from pullback._tensor.conversion import node_of, primal_of
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import FlatTree, is_numeric, rebuild, trainable
from pullback._tracing.autodiff import jvp, vjp
from pullback.testing._closeness import as_array, widest

# The step of a central difference, and its tolerance.
_DIFFERENCES = {dtypes.float32: (2e-3, 1e-2), dtypes.float64: (1e-6, 1e-5)}

_Function = Callable[..., list[Tensor]]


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

    It checks along a fixed random direction for each real or complex leaf of `args`.

    Args:
        f: Must give the same result when it is called again.
        order: It checks every sequence of the `modes` up to this length.
        modes: "fwd", "rev" or both, in a tuple.
        atol, rtol: By default 1e-5 in float64, and 1e-2 in float32. So float64 makes a far sharper
            test.
        eps: The step: by default 1e-6 in float64, and 2e-3 in float32.

    >>> pb.testing.check_grads(lambda x, y: pb.sin(x) * y, (0.5, 2 + 1j), order=2)
    """
    if not isinstance(args, tuple | list):
        raise TypeError("check_grads: args must be a tuple, with one item for each argument")
    if order < 1:
        raise ValueError(f"check_grads: order must be at least 1, not {order}")
    if not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(f"check_grads: modes must be a tuple of 'fwd' and 'rev', not {modes!r}")
    flat = FlatTree(tuple(args), is_numeric)
    names = [f"args{list(path)}" for path, leaf in tree.leaves_with_path(args) if is_numeric(leaf)]
    inputs = {
        at: wrap(node).detach()
        for at, (leaf, trained) in enumerate(
            zip(flat.leaves, trainable(flat.structure), strict=True)
        )
        if trained and (node := primal_of(leaf)).dtype in INEXACT
    }

    def flattened(*xs: Tensor) -> list[Tensor]:
        given = dict(zip(inputs, xs, strict=True))
        leaves = (given.get(at, leaf) for at, leaf in enumerate(flat.leaves))
        copies = (wrap(node_of(x)) if isinstance(x, Tensor) else x for x in leaves)  # f may assign
        results = map(node_of, FlatTree(f(*rebuild(flat.structure, copies)), is_numeric).leaves)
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
    return widest(as_array(x))


def _tensor(values: Any, like: Tensor) -> Tensor:
    return wrap(node_of(np.asarray(values, like.dtype)))._on("check_grads", like._get_device())


def _products(a: Array, b: Array) -> Array:
    return np.ravel(np.real(np.conj(a) * b))
