"""Clipping gradients: those in a tree, or the `.grad` of parameters."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import pullback as pb
from pullback._support.dtypes import KIND, real_of
from pullback._tensor.scope import original
from pullback._tensor.tensor import Tensor
from pullback.optim._layout import as_tree, parameters
from pullback.optim._updates import as_complex, as_real, wide


def get_total_norm(tensors: Any, norm_type: float = 2.0) -> Tensor:
    """The norm of all the elements of a tree as one vector, in at least float32.

    >>> optim.get_total_norm({"a": pb.asarray([3.0]), "b": pb.asarray([4.0])}).item()
    5.0
    """
    if not (order := float(norm_type)) > 0:
        raise ValueError(f"get_total_norm: norm_type must be above 0, not {norm_type}")
    leaves = [wide(pb.asarray(x).payload) for x in pb.tree.leaves(as_tree(tensors))]
    if not (norms := [pb.linalg.vector_norm(x, ord=order) for x in leaves]):
        return pb.zeros(())
    return pb.linalg.vector_norm(pb.stack(norms), ord=order)


def clip_grad_norm(grads: Any, max_norm: Any, norm_type: float = 2.0) -> Any:
    """A tree of gradients, scaled down together if their total norm is above `max_norm`.

    Args:
        norm_type: The order of the norm, above 0. It may be infinite.

    >>> pb.testing.assert_close(optim.clip_grad_norm(pb.asarray([30.0, 40.0]), 5), [3.0, 4.0])
    """
    _check_limit("clip_grad_norm", max_norm)
    grads = as_tree(grads)
    return _scale_to_norm(grads, max_norm, get_total_norm(grads, norm_type))


def _scale_to_norm(grads: Any, max_norm: Any, norm: Tensor) -> Any:
    factor = pb.minimum(max_norm / (norm + 1e-6), 1)  # PyTorch's margin
    return _each(lambda g: wide(g) * pb.astype(factor, real_of(wide(g).dtype)), grads)


def clip_grad_value(grads: Any, clip_value: Any) -> Any:
    """A tree of gradients with each element, or real and imaginary part, within ±`clip_value`.

    >>> optim.clip_grad_value({"w": pb.asarray([-3.0, 0.5])}, 1)["w"].tolist()
    [-1.0, 0.5]
    """
    _check_limit("clip_grad_value", clip_value)

    def clipped(g: Tensor) -> Tensor:
        if KIND[g.dtype] == "c":
            return as_complex(clipped(as_real(g)))
        limit = pb.asarray(clip_value, dtype=g.dtype)
        return pb.clip(g, -limit, limit)

    return _each(clipped, as_tree(grads))


def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """`clip_grad_norm` on the `.grad` of each parameter, in place.

    Returns:
        The total norm before clipping.

    Raises:
        RuntimeError: If no parameter has a `.grad` or is on the tape, as when gradients are passed.

    >>> w = pb.asarray([3.0, 4.0]).requires_grad_()
    >>> pb.sum(w * w).backward()
    >>> optim.clip_grad_norm_([w], 1.0).item()
    10.0
    >>> pb.testing.assert_close(w.grad, [0.6, 0.8])
    """
    _check_limit("clip_grad_norm_", max_norm)
    owners = _with_gradients("clip_grad_norm_", parameters)
    norm = get_total_norm(grads := [x.grad for x in owners], norm_type)
    _replace(owners, _scale_to_norm(grads, max_norm, norm))
    return norm


def clip_grad_value_(parameters: Any, clip_value: float) -> None:
    """`clip_grad_value` on the `.grad` of each parameter, in place. See `clip_grad_norm_`."""
    owners = _with_gradients("clip_grad_value_", parameters)
    _replace(owners, clip_grad_value([x.grad for x in owners], clip_value))


def _each(f: Callable[[Tensor], Tensor], grads: Any) -> Any:
    """`f` of each leaf, in that leaf's type."""
    return pb.tree.map(lambda g: pb.astype(f(x := pb.asarray(g)), x.dtype), grads)


def _with_gradients(name: str, params: Any) -> list[Tensor]:
    """Refusing the gradients themselves keeps them from going unclipped in silence."""
    found = parameters(name, as_tree(params))
    if found and not any(original(x)._taped or x._frozen or x.grad is not None for x in found):
        raise RuntimeError(
            f"{name}: no parameter has a .grad. For a tree of gradients, use {name[:-1]}."
        )
    return [x for x in found if x.grad is not None]


def _replace(owners: list[Tensor], grads: list[Tensor]) -> None:
    for x, g in zip(owners, grads, strict=True):
        x.grad = g


def _check_limit(name: str, limit: Any) -> None:
    if isinstance(limit, Real) and not float(limit) >= 0:
        raise ValueError(f"{name}: the limit must be 0 or more, not {limit}")
