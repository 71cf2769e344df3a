"""Which arrays may be one and the same, when a loop binds its variables to other arrays.

The loop carries each variable's elements, and not its identity. That gives Python's result unless
an array is written to through one name and read through another, which then raises. A loop that
only rotates its arrays, as `old, new = new, old` does, is followed exactly.
"""

from collections.abc import Sequence
from typing import Any

from pullback._ir.node import constant
from pullback._primitives import arithmetic as ops
from pullback._support.dtypes import int64
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor
from pullback._tracing.script.state import Site, Untranslatable, get_attempt
from pullback._tracing.script.values import Array, Rank, Storage, find_rank


class Aliasing:
    """For one trace of a body that began at the tick `start`. Each leaf of the carry has its value
    before the loop in `firsts`, and within the body in `inner`.
    """

    def __init__(
        self, site: Site, start: int, firsts: Sequence[Any], inner: Sequence[Array]
    ) -> None:
        self._site, self._start, self._firsts, self._inner = site, start, firsts, inner
        self._arrays = [at for at, x in enumerate(inner) if x.rank is Rank.ARRAY]
        site.aliases |= bool(self._arrays)
        self._spoilt = len(get_attempt().storages)
        for at in self._arrays:
            inner[at].storage.join(self._list_first(at))

    def _list_first(self, at: int) -> list[Storage]:
        return [self._firsts[at].storage] if find_rank(self._firsts[at]) is Rank.ARRAY else []

    def check(self, ends: Sequence[Any]) -> None:
        """Given what the body leaves in the carry. A write reaches the next step's reads too."""
        inner = {self._inner[at].storage: at for at in self._arrays}
        self._ends = {at: ends[at].storage for at in self._arrays if type(ends[at]) is Array}
        self._moves = {
            at: inner[x] for at, x in self._ends.items() if x in inner and ends[at].map is None
        }
        self._is_written = any(storage.written_at for storage in inner)
        for at, end in self._ends.items():
            reach = {end, *end.twins} - {
                x for own in inner for x in (own, *own.twins) if end in inner
            }
            outer = [x for x in reach if x.born < self._start]
            shared = [
                other
                for other, x in self._ends.items()
                if other != at and x in {end, *end.twins} - set(inner) | {end}
            ]
            is_written = self._inner[at].storage.written_at > 0
            if (is_written and (outer or shared)) or any(x.written_at > self._start for x in outer):
                raise Untranslatable(
                    "a step leaves a variable as another name for an array that the loop writes to",
                    [self._site],
                ).add_remedy("Assign a copy, as in a = b.copy(), or the elements, as in a[:] = b.")
            if is_written and end in inner:
                for first in self._list_first(inner[end]):
                    first.spoil()
        for storage in get_attempt().storages[self._spoilt :]:
            if storage.born < self._start < storage.read_at and storage.stale:
                raise storage.stale

    def finish(self, values: list[Any], trips: Any, surely_steps: bool) -> None:
        """`values` are the carry after the loop. Some may become the arrays that they began as."""
        rotated = self._undo_rotation(values, trips)
        moved = [first for at in self._arrays for first in self._list_first(at)]
        inner = {self._inner[at].storage for at in self._arrays}
        for at in (at for at in self._arrays if at not in rotated):
            end = self._ends.get(at)
            sources = [] if surely_steps else self._list_first(at)
            if end and (end in inner or end.twins & inner):
                sources += [
                    *moved,
                    *(values[x].storage for x in self._arrays if self._ends.get(x) is end),
                ]
            elif end:
                sources += [x for x in (end, *end.twins) if x.born < self._start]
                sources += [values[x].storage for x in self._arrays if self._ends.get(x) is end]
            values[at].storage.join(sources)

    def _undo_rotation(self, values: list[Any], trips: Any) -> set[int]:
        """Give the arrays that the loop passed round their own elements back."""
        done: set[int] = set()
        for at in self._moves:
            cycle = [at]
            while (following := self._moves.get(cycle[-1])) not in (None, *cycle):
                cycle.append(following)  # type: ignore[arg-type]
            firsts = [self._firsts[x] for x in cycle]
            if following != at or at in done or not all(type(x) is Array for x in firsts):
                continue
            if (
                len({x.storage for x in firsts}) < len(cycle)
                or len({x.dtype for x in (*firsts, values[at])}) > 1
            ):
                continue
            done.update(cycle)
            self._restore(cycle, firsts, values, trips)
        return done

    def _restore(
        self, cycle: list[int], firsts: list[Array], values: list[Any], trips: Any
    ) -> None:
        """After `n` steps, the variable at `i` in the cycle has the array that began at `i + n`."""
        period, nodes = len(cycle), [values[at].read() for at in cycle]
        is_known = type(trips) is int or period == 1
        count = (
            None
            if is_known
            else read(trips)
            if isinstance(trips, Tensor)
            else constant(trips, int64)
        )
        for place, first in enumerate(firsts):
            first.storage.stale = None
            first.storage.twins -= {self._inner[at].storage for at in cycle}
            if not self._is_written:
                continue
            node = nodes[
                (place - trips * (period > 1)) % period if is_known and period > 1 else place
            ]
            for shift in range(1, period) if count else ():
                node = ops.where(
                    ops.equal(ops.remainder(count, period), shift), nodes[place - shift], node
                )
            first.write(node)
        sources = {x for first in firsts for x in (first.storage, *first.storage.twins)}
        for place, at in enumerate(cycle):
            if is_known:
                values[at] = firsts[(place + trips) % period if period > 1 else place]
            else:  # each may be any of those, but they are not each other
                values[at].storage.twins |= sources
                for source in sources:
                    source.twins.add(values[at].storage)
