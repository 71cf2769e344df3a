"""The collectives, on trees."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from numbers import Integral
from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice
from pullback._support.dtypes import accumulator_type
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import FlatTree, is_numeric, rebuild
from pullback._tracing.owners import inherit_owner
from pullback.distributed._collectives import Exchange, run_collective
from pullback.distributed._world import world


def rank() -> int:
    """The number of this process, from 0 to `size() - 1`.

    >>> pb.distributed.rank(), pb.distributed.size()  # without mpiexec
    (0, 1)
    """
    return world().rank


def size() -> int:
    """How many processes the job has."""
    return world().size


def all_reduce(tree: Any, op: str = "sum") -> Any:
    """Each leaf's "sum", "mean", "max" or "min" over the ranks, on every rank.

    Booleans are summed as integers, and half types in float32.

    >>> pb.distributed.all_reduce({"loss": pb.asarray(0.5)}, "mean")
    {'loss': Tensor(0.5, dtype=float32)}
    """
    check_choice("all_reduce", "op", op, "sum", "mean", "max", "min")
    return _map_fused("all_reduce", tree, partial(_reduce, op))


def _reduce(op: str, x: Tensor) -> Tensor:
    if op in ("max", "min"):  # MPI's own leave open what becomes of NaN
        return (pb.max if op == "max" else pb.min)(_gather(x), axis=0)
    if op == "mean":
        mean_type = (x / 1).dtype
        total = _reduce("sum", pb.astype(x, accumulator_type(mean_type)))
        return pb.astype(total / size(), mean_type)
    return _apply(pb.astype(x, pb.int64) if x.dtype is pb.bool else x, Exchange("all_reduce"))


def all_gather(tree: Any) -> Any:
    """Each leaf of all ranks, stacked along a new first axis, on every rank.

    >>> pb.distributed.all_gather(pb.ones((2, 3))).shape == (pb.distributed.size(), 2, 3)
    True
    """
    flat = FlatTree(tree, is_numeric, whole=True)
    return rebuild(
        flat.structure, _map_fused("all_gather", list(map(_dense, flat.leaves)), _gather)
    )


def _gather(x: Tensor) -> Tensor:
    return _apply(x, Exchange("all_gather", axes=1)) if size() > 1 else x[None]


def broadcast(tree: Any, root: int = 0) -> Any:
    """The tree of rank `root`, on every rank. The others pass one of the same shapes and types.

    >>> pb.distributed.broadcast(pb.arange(2)).tolist()
    [0, 1]
    """
    if not isinstance(root, Integral) or not 0 <= root < size():
        raise ValueError(f"broadcast: root must be a rank from 0 to {size() - 1}, not {root!r}")
    return _map_fused("broadcast", tree, partial(_apply, exchange=Exchange("broadcast", int(root))))


def _dense(leaf: Any) -> Tensor:
    return wrap(node_of(leaf))


def _apply(x: Tensor, exchange: Exchange) -> Tensor:
    return wrap(run_collective(node_of(x), exchange)) if size() > 1 else x


def _map_fused(operation: str, tree: Any, f: Callable[[Tensor], Tensor]) -> Any:
    """`f` of all leaves of each type as one vector: a message costs more than copying it."""
    flat = FlatTree(tree, is_numeric)
    for value in flat.constants:
        raise TypeError(f"{operation}: expected tensors and numbers, not a {type(value).__name__}")
    leaves = list(map(_dense, flat.leaves))
    results = list(leaves)
    for dtype in dict.fromkeys(x.dtype for x in leaves):
        places = [at for at, x in enumerate(leaves) if x.dtype is dtype]
        joined = f(pb.concat([pb.ravel(leaves[at]) for at in places]))
        for at, end in zip(places, accumulate(leaves[at].size for at in places), strict=True):
            part = joined[..., end - leaves[at].size : end]
            results[at] = pb.reshape(part, (*part.shape[:-1], *leaves[at].shape))
    return rebuild(flat.structure, map(inherit_owner, results, zip(flat.leaves)))
