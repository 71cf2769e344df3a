"""A gradient remembers its owner: the tensor that it was taken with respect to.

An optimiser refuses a gradient whose owner it does not hold. Arithmetic on single tensors gives
results with no owner, which any optimiser takes; functions of whole trees pass the owners on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias
from weakref import ref

from pullback._tensor.patterned import Patterned, get_storage
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap

# Weak, or a gradient would keep old weights alive, and stop updates in place.
Owner: TypeAlias = Callable[[], Tensor | None]
# How a trace's result gets its owner: the result's number, and then a fixed owner, or else the
# number of the argument that is the owner, or that shares its owner if the flag is set.
Route: TypeAlias = tuple[int, Owner | int, bool]


def owner_of(x: Any) -> Owner | None:
    return x._owner if isinstance(x, Tensor) else None


def origin(x: Tensor) -> Tensor:
    """The tensor outside all traces and loops that `x` stands for."""
    outer = x._carries if x._original is None else x._original
    return x if outer is None else origin(outer)


def inherit_owner(result: Any, operands: Sequence[Any]) -> Any:
    """`result`, which was computed from `operands`, with the owner of the gradients among them.

    It gets none if they have several, or if the first operand is the owner: `p - lr * g` is a new
    weight, and no gradient.
    """
    if isinstance(result, Tensor) and any(isinstance(x, Patterned) for x in operands):
        payload = inherit_owner(get_storage(result), list(map(get_storage, operands)))
        return result._map_payload(lambda _: payload) if isinstance(result, Patterned) else payload
    if type(result) is not Tensor or result._taped:
        return result
    owners = [x._owner for x in operands if isinstance(x, Tensor) and x._owner]
    if not owners or any(x is result for x in operands):
        return result
    owner = owners[0]()
    if owner is operands[0] or any(other() is not owner for other in owners[1:]):
        return result
    twin = wrap(read(result))  # the caller may use `result` for other leaves too
    twin._owner = owners[0]
    return twin


def lend_owner(stand_in: Tensor, source: Tensor) -> None:
    if source._owner:
        stand_in._owner = partial(source._owner)  # a new object, for `find_routes` to recognise


def find_routes(results: Sequence[Any], arguments: Sequence[Tensor]) -> list[Route]:
    """How the gradients among a trace's results find their owners at each call."""
    owners = [(at, owner) for at, x in enumerate(results) if (owner := owner_of(x))]
    if not owners:
        return []
    passed = {id(x): index for index, x in enumerate(arguments)}
    lent = {id(x._owner): index for index, x in enumerate(arguments) if x._owner}
    return [
        (at, lent[id(owner)], True)
        if id(owner) in lent
        else (at, passed.get(id(owner()), owner), False)
        for at, owner in owners
    ]


def sole_primal(routes: list[Route]) -> int | None:
    """The number of the argument that owns the only gradient, if that is all the `routes` say."""
    match routes:
        case [(_, int(index), False)]:
            return index
    return None


def set_owners(results: list[Tensor], routes: list[Route], sources: Sequence[Any]) -> list[Tensor]:
    """Follow the `routes` for one call, whose arguments are the `sources`."""
    for at, way, shared in routes:
        if not isinstance(way, int):
            results[at]._owner = way
        elif sources and (source := sources[way]) is not None:
            results[at]._owner = source._owner if shared else ref(source)
    return results
