"""`for` and `while`, as native loops where that is possible, and otherwise unrolled."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from pullback._ir.data_sizes import measure
from pullback._ir.local_sizes import make_bounded
from pullback._ir.node import Node, constant
from pullback._ir.origins import locate
from pullback._ir.sizes import Dim, Size, at_most, greatest, names_in, set_origin
from pullback._ir.source import here
from pullback._primitives import arithmetic as ops
from pullback._support.dtypes import bool_, int64
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback._tracing.control import repeat, while_loop
from pullback._tracing.script.aliasing import Aliasing
from pullback._tracing.script.branches import choose, decide, negate, trace_branch
from pullback._tracing.script.passing import (
    UNBOUND,
    Contents,
    enter_region,
    find_variables,
    is_same,
    list_values,
)
from pullback._tracing.script.sequences import Indexed, as_indexed
from pullback._tracing.script.state import Retrace, Site, Untranslatable, Way, get_attempt
from pullback._tracing.script.values import Integer, Rank, as_node, find_size, from_node, join_sites

MAX_UNROLLED = 10_000  # steps of one loop


class _Relayout(BaseException):
    """The body has shown more of what the loop carries, and has to be traced again."""


def demote(sites: Iterable[Site], error: BaseException, can_peel: bool) -> None:
    """Trace these loops in their next way. This returns only if none has one left."""
    if sites := [site for site in sites if site.way < Way.UNROLLED]:
        for site in sites:
            site.way, site.error = (
                Way(site.way + 1) if can_peel else Way.UNROLLED,
                site.error or error,
            )
        get_attempt().is_abandoned = True
        raise Retrace from None


@contextmanager
def _demoting(site: Site) -> Iterator[None]:
    try:
        yield
    except Untranslatable as error:
        if not error.is_final:
            demote(error.sites or [site], error, error.can_peel)
        raise
    except RecursionError:
        raise
    except Exception as error:
        demote([site], error, True)
        raise


class _LoopStatement:
    """One run of a loop statement. `blocks` are its body, and then its test if it has one."""

    def __init__(
        self, blocks: Sequence[FunctionType], names: Sequence[str], stop: str | None
    ) -> None:
        self.blocks, self.places, self.source = blocks, find_variables(blocks, names), here()
        self.site = get_attempt().sites.setdefault(blocks[0].__code__, Site())
        self.stop = find_variables(blocks, [stop])[0] if stop else None

    def run_unless_stopped(self, step: Callable[[], None], test: Any = True) -> bool:
        """One step by itself. Gives whether a later one may run."""
        for condition in (test, negate(self.stop.get()) if self.stop else True):
            if (truth := decide(condition)) is False:
                return False
            if truth is not True:
                step = self._guard(condition, truth, step)
        step()
        return True

    def _guard(self, test: Any, truth: Node, step: Callable[[], None]) -> Callable[[], None]:
        return partial(trace_branch, test, truth, (step, lambda: None), self.places, self.blocks)

    def unroll(self, steps: Iterable[Callable[[], None]]) -> None:
        for count, step in enumerate(steps):
            if count == MAX_UNROLLED and self.site.error:
                self.site.error.add_note(
                    f"The loop at {self.source} is too long to unroll instead."
                )
                self.site.error.is_final = True  # type: ignore[attr-defined]
                raise self.site.error
            self.run_unless_stopped(step)
            if self.stop and self.stop.get() is True:
                return

    def fail(self, title: str) -> Callable[[str], BaseException]:
        return lambda why: Untranslatable(f"in a loop, {title} {why}", [self.site], can_peel=True)


class _NativeLoop:
    """A loop that is traced once. `trips` is its number of steps, if that is a size."""

    def __init__(self, loop: _LoopStatement, trips: Dim | None) -> None:
        self._loop, self._site, self._trips = loop, loop.site, trips
        self._places = {(id(x.owner), x.key): x for x in loop.places}
        self._first = {key: place.get() for key, place in self._places.items()}
        layouts = {key: Contents.of(value) for key, value in self._first.items()}
        self._signature = tuple(tuple(leaf[:2] for leaf in x.leaves) for x in layouts.values())
        learnt = self._site.layouts.get(self._signature)
        # An array is seldom rebound, and a number as a rule is.
        self._carried = {
            key: x
            for key, x in layouts.items()
            if x.leaves and not any(leaf.dims for leaf in x.leaves)
        }
        if learnt is not None:
            pairs = zip(layouts.items(), learnt, strict=True)
            self._carried = {
                key: x.with_leaves(
                    [a._replace(rank=r, dtype=t) for a, (r, t) in zip(x.leaves, kinds, strict=True)]
                )
                for (key, x), kinds in pairs
                if kinds is not None and not x.is_unbound
            }

    def run(
        self, drive: Callable[[Callable[..., Any], list[Tensor]], tuple[list[Tensor], Any]]
    ) -> None:
        """`drive(step, init)` makes the loop, and gives its last carry and its number of steps."""
        attempt = get_attempt()
        while True:
            mark = len(attempt.undo)
            init = [
                wrap(x)
                for key, layout in self._carried.items()
                for x in layout.to_nodes(self._first[key])
            ]
            try:
                final, trips = drive(self._trace_step, init)
                break
            except _Relayout:
                attempt.roll_back(mark)
        own = list(self._places)[: len(self._signature)]
        kinds = (self._carried.get(key) for key in own)
        self._site.layouts[self._signature] = [x and [leaf[:2] for leaf in x.leaves] for x in kinds]
        values = self._assign(final, self._sites)
        self._aliasing.finish(
            values, trips, self._trips is not None and bool(at_most(1, self._trips))
        )
        self._set_all(values)

    def _assign(self, tensors: Sequence[Tensor], sites: frozenset[Site]) -> list[Any]:
        leaves = [leaf for layout in self._carried.values() for leaf in layout.leaves]
        return [
            from_node(read(x), leaf.rank, sites) for x, leaf in zip(tensors, leaves, strict=True)
        ]

    def _set_all(self, values: Sequence[Any]) -> None:
        rest = iter(values)
        for key, layout in self._carried.items():
            self._places[key].set(layout.fill(rest))

    def _list_leaves(self, values: dict[Any, Any]) -> list[Any]:
        return [
            x
            for key, layout in self._carried.items()
            for x in (
                [None] * len(layout.leaves) if values[key] is UNBOUND else list_values(values[key])
            )
        ]

    def _trace_step(
        self, carry: Sequence[Tensor], body: Callable[[], Any]
    ) -> tuple[list[Tensor], Any]:
        """The next carry, and what `body` gives."""
        with enter_region(self._site, self._loop.blocks) as region:
            region.places |= {key: (place, self._first[key]) for key, place in self._places.items()}
            values = self._assign(carry, frozenset([self._site]))
            self._aliasing = Aliasing(
                self._site, region.start, self._list_leaves(self._first), values
            )
            self._set_all(values)
            result = body()
            for key, (place, old) in region.places.items():
                if key not in self._places:
                    self._places[key], self._first[key] = place, old
            last = {key: place.get() for key, place in self._places.items()}
            self._learn(last)
            self._aliasing.check(ends := self._list_leaves(last))
            self._sites = join_sites(ends) | {self._site}
            nodes = (x for key, layout in self._carried.items() for x in layout.to_nodes(last[key]))
            return list(map(wrap, nodes)), result

    def _learn(self, last: dict[Any, Any]) -> None:
        changed = False
        for key, value in last.items():
            if key not in self._carried and is_same(value, self._first[key]):
                continue
            before, fail = (
                self._carried.get(key) or Contents.of(self._first[key]),
                self._loop.fail(self._places[key].title),
            )
            after = before.join(Contents.of(value), fail)
            inner = (
                names_in(tuple(leaf.dims for leaf in after.leaves)) & get_attempt().counters.keys()
            )
            if before.is_unbound and any(
                get_attempt().counters[name] is self._site for name in inner
            ):
                raise fail("has a size that follows the counter, and is used afterwards")
            changed |= key not in self._carried or after.leaves != before.leaves
            self._carried[key] = after
        if changed:
            raise _Relayout


def _assume_positive(size: Dim) -> Dim:
    """Within a step, the number of steps is not clamped at 0."""
    atom: Any = size.atom if type(size) is Size else None
    is_clamped = getattr(atom, "function", None) is greatest and 0 in atom.args
    return next(x for x in atom.args if x != 0) if is_clamped else size


def _count_natively(loop: _LoopStatement, items: Indexed, first: int) -> None:
    """The steps from `first` on."""
    (body,), size = loop.blocks, find_size(items.count)
    if size is None:  # the count is a tensor, so the counter is one too
        steps = as_node(items.count, int64)
        limit, trips = wrap(ops.subtract(steps, first)), None
    else:
        trips = greatest(size - first, 0)
        most = _assume_positive(size)
        counter = make_bounded("step", most - first - 1)
        set_origin(counter.size, locate("step of the loop"))
        get_attempt().counters[counter], limit = loop.site, None

    def run_body(k: Tensor) -> None:
        if size is None:
            index: Any = from_node(read(k), Rank.NUMBER, frozenset([loop.site]))
        else:
            measure(read(k), counter.size)
            index = Integer(counter.size)
        body(items.item(index + first if first else index))

    def drive(step: Callable[..., Any], init: list[Tensor]) -> tuple[list[Tensor], Any]:
        return repeat(
            lambda carry, k: step(carry, lambda: run_body(k))[0], init, counter, trips
        ), trips

    def goes_on(k: Tensor) -> Node:
        return ops.less(read(k), constant(trips, int64) if limit is None else read(limit))

    if loop.stop is None and size is not None:
        return _NativeLoop(loop, trips).run(drive)
    return _repeat_while(loop, run_body, goes_on)


def _repeat_while(
    loop: _LoopStatement, body: Callable[[Tensor], None], goes_on: Callable[[Tensor], Any]
) -> None:
    """Each takes the number of steps so far."""

    def test(k: Tensor) -> Tensor:
        is_stopped = loop.stop.get() if loop.stop else False
        truth = choose(is_stopped, lambda: False, lambda: _as_value(goes_on(k)))
        return wrap(as_node(truth, bool_))

    def run_and_test(k: Tensor) -> Tensor:
        body(k)
        return test(k + 1)

    def drive(step: Callable[..., Any], init: list[Tensor]) -> tuple[list[Tensor], Any]:
        def run_step(state: Any) -> Any:
            _, k, carry = state
            carry, more = step(carry, partial(run_and_test, k))
            return more, k + 1, carry

        _, trips, final = while_loop(lambda state: state[0], run_step, (first, zero, init))
        return final, trips

    first = test(zero := wrap(constant(0, int64)))
    _NativeLoop(loop, None).run(drive)


def _as_value(truth: Any) -> Any:
    return from_node(truth, Rank.NUMBER) if isinstance(truth, Node) else truth


def loop_over(iterable: Any, body: FunctionType, names: Sequence[str], stop: str | None) -> None:
    loop, items = _LoopStatement([body], names, stop), as_indexed(iterable)
    if items is None or (type(items.count) is int and items.count <= 1):
        return loop.unroll(lambda x=x: body(x) for x in iterable)
    if loop.site.way is Way.UNROLLED:
        try:
            steps = range(items.count)
        except Untranslatable as error:
            error.unrolls = loop.site
            raise
        return loop.unroll(lambda x=x: body(x) for x in (iterable if steps else ()))
    items.consume(is_whole=stop is None)
    with _demoting(loop.site):
        if is_peeled := loop.site.way is Way.PEELED:
            loop.run_unless_stopped(lambda: body(items.item(0)), items.count > 0)
        return _count_natively(loop, items, int(is_peeled))


def loop_while(
    test: FunctionType, body: FunctionType, names: Sequence[str], stop: str | None
) -> None:
    loop = _LoopStatement([body, test], names, stop)

    def list_steps() -> Iterator[Callable[[], None]]:
        while (truth := decide(value := test())) is True:
            yield body
        if truth is not False:
            error = Untranslatable("this loop cannot be unrolled", join_sites([value]))
            error.unrolls = loop.site
            raise error

    if loop.site.way is Way.UNROLLED:
        return loop.unroll(list_steps())
    with _demoting(loop.site):
        if loop.site.way is Way.PEELED:
            return _peel_while(loop, test, body)
        return _repeat_while(loop, lambda _: body(), lambda _: decide(test()))


def _peel_while(loop: _LoopStatement, test: FunctionType, body: FunctionType) -> None:
    def run() -> None:
        body()
        _repeat_while(loop, lambda _: body(), lambda _: decide(test()))

    loop.run_unless_stopped(run, test())
