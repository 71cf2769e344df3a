"""`if`, and the expressions that branch, where the condition is traced."""

import operator
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

from pullback._control.branch import cond
from pullback._ir.local_sizes import find_worst
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Dim, greatest, names_in
from pullback._ir.source import here
from pullback._primitives.arithmetic import bitwise_invert, cast
from pullback._primitives.indexing import Failure
from pullback._primitives.masks import cut
from pullback._primitives.views import blank, reshape, slice_, update, whole, zeros
from pullback._support.dtypes import bool_, int64
from pullback._tensor.data_sizes import known_size
from pullback._tensor.scope import assign, identity, read
from pullback._tensor.tensor import wrap
from pullback._tracing.boundary import trace_closure
from pullback._tracing.debugging import fail_here
from pullback._tracing.script.passing import (
    UNBOUND,
    Contents,
    Location,
    enter_region,
    find_variables,
    is_same,
    list_values,
)
from pullback._tracing.script.state import Site, Untranslatable, get_attempt
from pullback._tracing.script.values import (
    Array,
    Integer,
    Rank,
    Traced,
    as_node,
    from_node,
    join_sites,
    lift,
)


def decide(test: Any) -> bool | Node:
    """Its truth, or the node that will give that."""
    if type(test := lift(test)) is Integer:
        test = operator.ne(test, 0)
    if not isinstance(test, Traced):
        return bool(test)
    if (node := test.read()).size != 1:
        raise ValueError(f"the truth value of an array of shape {node.shape} is ambiguous")
    value = test.find_value()
    return cast(reshape(node, ()), bool_) if value is None else bool(value)


def make_error(make: Callable[[], Any]) -> Any:
    """The exception of a `raise`, which a traced branch raises when the program runs."""
    attempt = get_attempt()
    attempt.is_formatting = True
    try:
        error = make()
    finally:
        attempt.is_formatting = False
    error = error() if isinstance(error, type) else error
    attempt.raised = error, here()
    return error


class _Arm:
    """One side of a branch, traced. `values` are what it leaves in the places, if it ends."""

    def __init__(
        self, block: Callable[[], Any], places: Sequence[Location], scopes: Sequence[FunctionType]
    ) -> None:
        self.values: dict[tuple[int, Any], Any] | None = None

        def run() -> list[Any]:
            with enter_region(None, scopes) as region:
                region.places |= {
                    key: (x, before[key]) for x in places for key in [(id(x.owner), x.key)]
                }
                self.start, self.found = region.start, region.places
                try:
                    block()
                except Exception as error:
                    raised, source = get_attempt().raised
                    if error is not raised:
                        raise
                    message = str(error).replace("{", "{{").replace("}", "}}")
                    fail_here(Failure(type(error), message or "raised"), source)
                    return []
                self.values = {key: place.get() for key, (place, _) in region.places.items()}
                self.new = {
                    key: x
                    for key, x in self.values.items()
                    if not is_same(x, region.places[key][1])
                }
                self.layouts = {key: Contents.of(x) for key, x in self.new.items()}
                return [wrap(as_node(x)) for value in self.new.values() for x in list_values(value)]

        before = {(id(place.owner), place.key): place.get() for place in places}
        self.trace = trace_closure("script", run)
        if self.trace.settings:
            raise Untranslatable("a module's attribute cannot be replaced in a branch on values")
        self.inputs = self.trace.read_captured()
        self.written = {
            identity(x): x for x in map(self.trace.captured.__getitem__, self.trace.written)
        }

    def apply(self, state: dict[int, Node]) -> tuple[dict[Any, list[Node]], dict[int, Node]]:
        """The leaves of the places that it changes, and `state` after its writes."""
        results, writes = cut(self.trace.program.apply(*self.inputs), self.trace.count)
        keys = (identity(self.trace.captured[index]) for index in self.trace.written)
        layouts = self.layouts if self.values is not None else {}
        leaves = cut(results, *(len(layout.leaves) for layout in layouts.values()))
        return dict(zip(layouts, leaves, strict=False)), state | dict(
            zip(keys, writes, strict=True)
        )


def branch(test: Any, yes: FunctionType, no: FunctionType, names: Sequence[str]) -> None:
    if type(truth := decide(test)) is bool:
        return (yes if truth else no)()  # type: ignore[no-any-return]
    return trace_branch(test, truth, (yes, no), find_variables((yes, no), names), (yes, no))


def trace_branch(
    test: Any,
    truth: Node,
    blocks: Sequence[Callable[[], Any]],
    places: Sequence[Location],
    scopes: Sequence[FunctionType] = (),
) -> None:
    """It passes on the `places`. The other variables of `scopes` are left as they were."""
    try:
        sides = [_Arm(block, places, scopes) for block in blocks]
    except Untranslatable as error:
        if not error.sites and not error.is_final:
            error.sites = join_sites([lift(test)])
        raise
    merges = [
        _Merge(place, key, sides) for key, (place, _) in (sides[0].found | sides[1].found).items()
    ]
    merges = [merge for merge in merges if not merge.settle()]
    written = sides[0].written | sides[1].written
    state = {key: read(handle) for key, handle in written.items()}
    sizes = list(dict.fromkeys(pair for merge in merges for pair in merge.list_differing()))

    def run(at: int) -> list[Node]:
        leaves, written = sides[at].apply(state)
        own = [x for merge in merges for x in merge.give(at, leaves, written)]
        return [*own, *(constant(pair[at], int64) for pair in sizes), *written.values()]

    free = [
        *sides[0].inputs,
        *sides[1].inputs,
        *state.values(),
        *(x for m in merges for x in m.list_free()),
    ]
    outputs = cond(truth, lambda: run(0), lambda: run(1), free)
    *parts, counts, written_out = cut(outputs, *(len(x.layout.leaves) for x in merges), len(sizes))
    found = {
        pair: known_size(count, _find_bound(pair, sides))
        for pair, count in zip(sizes, counts, strict=True)
    }
    for handle, node in zip(written.values(), written_out, strict=True):
        assign(handle, node)
    made: list[tuple[Array, set[Any]]] = []
    for merge, nodes in zip(merges, parts, strict=True):
        merge.finish(nodes, found, join_sites([lift(test)]), made)


def _find_bound(sizes: tuple[Dim, Dim], sides: Sequence[_Arm]) -> Dim:
    inner = frozenset().union(*(side.trace.program.bound for side in sides))
    first, second = (find_worst(size, 0, inner) for size in sizes)
    if float("inf") in (first, second):
        raise Untranslatable("an array that leaves a branch has a size with no bound")
    return greatest(first, second)


class _Merge:
    """One place after a branch. Where the sides give different sizes, it is padded on the way."""

    def __init__(self, place: Location, key: Any, sides: Sequence[_Arm]) -> None:
        self._place, self._key, self._sides, self._old = place, key, sides, place.get()
        self._values = [
            UNBOUND if x.values is None else x.values.get(key, self._old) for x in sides
        ]

    def settle(self) -> bool:
        """Whether it is the same either way. Otherwise this finds its layout."""
        known = [x for x in self._values if x is not UNBOUND]
        is_outer = all(
            getattr(x, "storage", None) is None or x.storage.born < self._sides[0].start
            for v in known
            for x in list_values(v)
        )
        if not known or (
            is_outer and is_same(known[0], known[-1]) and self._has_no_inner_size(known[0])
        ):
            self._place.set(known[0] if known else UNBOUND)
            return True
        self._layouts = [
            Contents(UNBOUND)
            if value is UNBOUND
            else side.layouts.get(self._key) or Contents.of(value)
            for side, value in zip(self._sides, self._values, strict=True)
        ]
        title = self._place.title
        self.layout = self._layouts[0].join(
            self._layouts[1],
            lambda why: Untranslatable(f"after a branch on values, {title} {why}", can_peel=True),
        )
        keeps = any(
            x is not UNBOUND and self._key not in side.layouts
            for side, x in zip(self._sides, self._values, strict=True)
        )
        self._kept = [(x, as_node(x)) for x in list_values(self._old)] if keeps else []
        return False

    def list_free(self) -> list[Node]:
        views = filter(None, (getattr(x, "map", None) for x, _ in self._kept))
        return [*(node for _, node in self._kept), *(x for v in views for x in v.list_starts())]

    def _read_kept(self, written: dict[int, Node]) -> list[Node]:
        """A side that keeps an array may still write to it."""
        return [
            x.get_map().select(written[key])
            if type(x) is Array and (key := identity(x.storage.handle)) in written
            else node
            for x, node in self._kept
        ]

    def _has_no_inner_size(self, value: Any) -> bool:
        inner = frozenset().union(*(side.trace.program.bound for side in self._sides))
        views = (getattr(x, "map", None) for x in list_values(value))
        sizes = tuple(vars(x).get("symbol") for x in list_values(value) if isinstance(x, Traced))
        return is_same(value, self._old) or (not any(views) and inner.isdisjoint(names_in(sizes)))

    def _list_shapes(self) -> list[list[tuple[Dim, Dim]]]:
        first, second = (self.layout if x.is_unbound else x for x in self._layouts)
        return [
            list(zip(a.dims, b.dims, strict=True))
            for a, b in zip(first.leaves, second.leaves, strict=True)
        ]

    def _differs(self, pair: tuple[Dim, Dim]) -> bool:
        return pair[0] != pair[1] or any(
            names_in(pair[0]) & x.trace.program.bound for x in self._sides
        )

    def list_differing(self) -> list[tuple[Dim, Dim]]:
        return [pair for shape in self._list_shapes() for pair in shape if self._differs(pair)]

    def give(self, at: int, leaves: dict[Any, list[Node]], written: dict[int, Node]) -> list[Node]:
        given = leaves[self._key] if self._key in leaves else self._read_kept(written)
        is_unbound = self._layouts[at].is_unbound
        nodes = []
        for number, (leaf, pairs) in enumerate(
            zip(self.layout.leaves, self._list_shapes(), strict=True)
        ):
            room = tuple(_find_bound(x, self._sides) if self._differs(x) else x[0] for x in pairs)
            x = zeros(room, leaf.dtype) if is_unbound else cast(given[number], leaf.dtype)
            nodes.append(update(blank(room, x.dtype), x, whole(x.shape)))
        return nodes

    def finish(
        self, nodes: list[Node], sizes: dict[Any, Dim], sites: frozenset[Site], made: list[Any]
    ) -> None:
        known = [list_values(x) for x in self._values if x is not UNBOUND]
        values = []
        for leaf, node, pairs, *sources in zip(
            self.layout.leaves, nodes, self._list_shapes(), *known, strict=True
        ):
            node = slice_(node, whole(tuple(sizes.get(pair, pair[0]) for pair in pairs)))
            values.append(new := from_node(node, leaf.rank, sites | join_sites(sources)))
            if leaf.rank is Rank.ARRAY:
                own = {x.storage for x in sources if type(x) is Array}
                new.storage.join([*own, *(x.storage for x, theirs in made if theirs & own)])
                made.append((new, own))
        self._place.set(self.layout.fill(iter(values)))


def choose(test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    if type(truth := decide(test)) is bool:
        return (yes if truth else no)()
    place = Location("the conditional expression", CellType())
    blocks = [lambda f=f: place.set(f()) for f in (yes, no)]
    trace_branch(test, truth, blocks, [place])
    return place.get()


def combine(is_and: bool, first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    """`and` or `or`."""
    value = first()
    if not rest:
        return value
    sides = (lambda: combine(is_and, *rest), lambda: value)
    return choose(value, *(sides if is_and else sides[::-1]))


def negate(value: Any) -> Any:
    if type(truth := decide(value)) is bool:
        return not truth
    return from_node(bitwise_invert(truth), Rank.NUMBER, join_sites([lift(value)]))


def compare(
    names: Sequence[str], left: Any, right: Callable[[], Any], *rest: Callable[[], Any]
) -> Any:
    """A chain such as `a < b < c`."""
    result = getattr(operator, names[0])(left, middle := right())
    return (
        combine(True, lambda: result, lambda: compare(names[1:], middle, *rest)) if rest else result
    )
