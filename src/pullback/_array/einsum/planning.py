"""Choosing the order in which a network is contracted."""

import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback._array.einsum.equation import Labels, Network
from pullback._ir.sizes import Dim
from pullback._primitives.views import MAX_AXES, MAX_ELEMENTS

Path = tuple[tuple[int, int], ...]
SIZE_HINT = 64  # what the search assumes of a symbolic size
# The searches whose time grows factorially, and the most operands that each is given.
MAX_SEARCHED = {"optimal": 10, "branch-all": 12}


class ContractionPath(NamedTuple):
    """How to contract a network once each operand is cut down to the labels that matter."""

    network: Network
    terms: tuple[Labels, ...]  # with no repeats, no label of size 1, and none that is summed alone
    output: Labels  # with no repeats, and no label of size 1
    path: Path
    products: tuple[Labels, ...]  # the labels that each step of the path leaves


def strategy_of(optimize: Any) -> Hashable:
    """`optimize` as False, a name, an optimiser or a tuple of steps."""
    if optimize is True or optimize is None:
        return "auto"
    if optimize is False or isinstance(optimize, str) or callable(optimize):
        strategy: Hashable = optimize
        return strategy
    try:
        steps = list(optimize.get_path() if hasattr(optimize, "get_path") else optimize)  # a tree
        marked = bool(steps) and isinstance(steps[0], str) and steps[0] == "einsum_path"
        return tuple(tuple(map(operator.index, step)) for step in steps[marked:])
    except TypeError:
        raise TypeError(
            "einsum: optimize must be True, False, the name of a search, an optimiser or a list "
            f"of tuples of positions, not {optimize!r:.80}"
        ) from None


def plan_of(network: Network, strategy: Any, dense: bool) -> ContractionPath:
    """If the result is not `dense`, it only stores its diagonal."""
    sizes = network.sizes
    _check_size("the result", network.output, sizes if dense else [1] * len(sizes))
    *terms, output = (
        tuple(label for label in dict.fromkeys(term) if sizes[label] != 1)
        for term in (*network.terms, network.output)
    )
    uses = Counter(label for term in (*terms, output) for label in term)
    terms = [tuple(label for label in term if uses[label] > 1) for term in terms]
    path = tuple(_pairs(_steps(terms, output, sizes, strategy), len(terms)))
    tensors, products = list(terms), []
    for step in path:
        b, a = (tensors.pop(at) for at in sorted(step, reverse=True))
        uses.subtract(a + b)
        products.append(tuple(label for label in dict.fromkeys(a + b) if uses[label]))
        _check_size(f"step {len(products)} of the path", products[-1], sizes)
        uses.update(products[-1])
        tensors.append(products[-1])
    return ContractionPath(network, tuple(terms), output, path, tuple(products))


def _check_size(what: str, labels: Labels, sizes: Sequence[Dim]) -> None:
    if len(labels) > MAX_AXES:
        raise ValueError(f"einsum: {what} has {len(labels)} axes, over the limit of {MAX_AXES}")
    shape = tuple(sizes[label] for label in labels)
    if math.prod(size for size in shape if type(size) is int) > MAX_ELEMENTS:
        raise ValueError(f"einsum: {what} has the shape {shape}, which is too big")


def _steps(terms: Sequence[Labels], output: Labels, sizes: Sequence[Dim], strategy: Any) -> Any:
    if isinstance(strategy, tuple):
        return strategy
    if strategy is False or (len(terms) <= 2 and (callable(strategy) or strategy == "auto")):
        return [range(len(terms))]
    search = _find_search(strategy, len(terms)) if isinstance(strategy, str) else strategy
    if len(terms) <= 2:
        return [range(len(terms))]
    # The labels stay integers: sets of strings would give another path in each process.
    known = {k: sizes[k] if type(sizes[k]) is int else SIZE_HINT for t in terms for k in t}
    return search([frozenset(term) for term in terms], frozenset(output), known)


def _find_search(name: str, count: int) -> Any:
    from opt_einsum.paths import get_path_fn

    if count > MAX_SEARCHED.get(name, count):
        raise ValueError(
            f"einsum: optimize={name!r} takes at most {MAX_SEARCHED[name]} operands, not "
            f"{count}; use 'dp', 'auto-hq' or 'greedy'"
        )
    try:
        return get_path_fn(name)
    except KeyError:
        raise ValueError(
            f"einsum: there is no search {name!r}; use one of opt_einsum's, such as 'auto', "
            "'auto-hq', 'greedy', 'dp' or 'optimal'"
        ) from None


def _pairs(steps: Iterable[Sequence[int]], count: int) -> Iterator[tuple[int, int]]:
    """A path whose steps take any number of tensors, as one whose steps take two."""
    # The two lists differ in order once a step has moved a single tensor to the end.
    theirs, ours = list(range(count)), list(range(count))
    for step in steps:
        if not step or len(set(step)) < len(step) or min(step) < 0 or max(step) >= len(theirs):
            raise ValueError(
                f"einsum: the step {tuple(step)} of the path does not name different tensors "
                f"among the {len(theirs)} that are left"
            )
        first, *others = (theirs[at] for at in step)
        for at in sorted(step, reverse=True):
            del theirs[at]
        theirs.append(first)
        for other in others:
            yield ours.index(first), ours.index(other)
            ours.remove(first)
            ours.remove(other)
            ours.append(first)
    if len(theirs) > 1:
        raise ValueError(f"einsum: the path leaves {len(theirs)} of the {count} operands apart")
