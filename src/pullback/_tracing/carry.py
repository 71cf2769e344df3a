"""The body of a loop, and all that it carries from one step to the next."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from pullback._ir.node import Node, Type, constant, describe, placeholder
from pullback._ir.origins import locate
from pullback._ir.sizes import Dim, Name, Shape, names_in, set_origin
from pullback._primitives.masks import cut
from pullback._support.dtypes import DType, bool_
from pullback._tensor.conversion import SCALAR_KIND, node_like, node_of, with_scalar
from pullback._tensor.scope import assign, identity
from pullback._tensor.stateful import Stateful, attributes
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import FlatTree, TreeDef, is_numeric, match_strictly, rebuild
from pullback._tracing.boundary import (
    Slot,
    Trace,
    apart,
    get_slots,
    is_read,
    set_slots,
    sources_of,
    with_slots,
)
from pullback._tracing.payloads import Pattern, find_covering_classes, loosen, patterns, payloads

MAX_RETRACES = 64  # each retrace refines a type, so only types that never settle reach this

Body = Callable[[Any, Any], tuple[Any, Any]]


def _carrier(source: Tensor | None) -> Tensor | None:
    """Until the loop learns that it is pinned, an optimiser has to take it for its `source`."""
    if (handle := apart(source)) is not None:
        handle._carries = source
    return handle


class Loop:
    """`step(carry, x)`, traced. It gives the next carry and other results.

    What is really carried is the user's carry, the attributes that the body replaces, and the
    older tensors that it writes. That only shows by tracing, so the body is traced until
    nothing new is learnt.
    """

    def __init__(self, name: str, step: Body, init: Any, x: FlatTree, xs: Sequence[Node]) -> None:
        self.name, self._step, self._x, self._xs = name, step, x.structure, xs
        self._slots: list[Slot] = []
        self._types: dict[int, DType] = {}  # of the leaves that start as Python numbers
        self._pinned: set[int] = set()  # leaves that are the same, written tensor at every step
        self._classes: list[Pattern] = []  # of the leaves, once the body has made some denser
        self._shapes: dict[int, Shape] = {}  # of the leaves whose sizes change, with names
        self._flatten(init)
        if numbers := {i for i, x in enumerate(self._flat.leaves) if type(x) in SCALAR_KIND}:
            # Python's own numbers give way to any type that they meet, which tensors do not.
            # If the body cannot take them, the next trace either works or says why not.
            with suppress(Exception):
                self._trace(numbers)
                self._learn_types()
        for _ in range(MAX_RETRACES):
            self._flatten(init)
            self._trace(self._pinned)
            self._slots += (more := self.trace.slots())
            if not (
                more
                or self._denser
                or self._learn_types()
                or self._learn_pins()
                or self._learn_sizes()
            ):
                break
        if self._denser:
            raise TypeError(f"{name}: the structure of the carry does not settle; start it dense")
        self._check_types()
        self._check_attributes()
        self._check_rows()

    def _flatten(self, init: Any) -> None:
        self._flat = FlatTree((init, get_slots(self._slots)), is_numeric)
        if any(self._classes):
            loosen(self._flat, self._classes + patterns(self._flat.structure)[len(self._classes) :])
        self.init = [
            constant(False, bool_) if i in self._pinned else node_of(leaf, self._types.get(i))
            for i, leaf in enumerate(self._flat.leaves)
        ]

    def _with_own(self, leaves: Sequence[Any], own: set[int]) -> list[Any]:
        """`leaves`, but with the user's own objects at some places."""
        return [self._flat.leaves[i] if i in own else leaf for i, leaf in enumerate(leaves)]

    def _trace(self, own: set[int]) -> None:
        def run(stand_ins: list[Tensor], x: Any) -> list[Tensor]:
            given, modules = self._with_own(stand_ins, own), list[Stateful]()
            carry, values = rebuild(self._flat.structure, given, modules)
            before = [dict(attributes(module)) for module in modules]
            (carry, extra), values = with_slots(self._slots, values, lambda: self._step(carry, x))
            leaves = self._next_leaves(carry, values)
            self._note_handed_on(given, leaves, modules, before, FlatTree((carry, values)).modules)
            for index in self._pinned:
                leaves[index] = stand_ins[index]
            others = FlatTree(extra, is_numeric)
            self.extra: TreeDef = others.structure
            following = map(node_like, leaves, [node.dtype for node in self.init])
            return list(map(wrap, [*following, *map(node_of, others.leaves)]))

        sources = [*map(_carrier, sources_of(self._flat.leaves)), *[None] * len(self._xs)]
        structures = [FlatTree([0] * len(self.init)).structure, self._x]
        inputs = [*(placeholder(*type_) for type_ in self.types(self.init)), *self._xs]
        try:
            self.trace = Trace(self.name, run, structures, inputs, sources)
        except ValueError as error:
            if self._shapes:
                error.add_note(f"The carry of {self.name} changes size, so its sizes have names.")
            raise

    @property
    def grows(self) -> bool:
        return bool(self._shapes)

    def types(self, start: Sequence[Node]) -> list[Type]:
        """Those of a carry at any step."""
        return [(self._shapes.get(index, x.shape), x.dtype) for index, x in enumerate(start)]

    def _learn_sizes(self) -> bool:
        """Axes share a name for as long as they start and end each step with the same sizes."""
        program, names, shapes = self.trace.program, dict[Any, Dim](), dict[int, Shape]()
        for index, x in enumerate(self.init):
            before, after = program.inputs[index][0], program.results[index][0]
            if len(before) == len(after) and not x.shape == before == after:
                shapes[index] = tuple(
                    key[0]
                    if len(set(key)) == 1
                    else names.setdefault(key, Name(f"carried{len(names) or ''}").size)
                    for key in zip(x.shape, before, after, strict=True)
                )
                for axis, size in enumerate(shapes[index]):
                    if size in names.values():
                        set_origin(size, locate(f"axis {axis} of the carry of the loop"))
        if learnt := len(names) > len(self._find_changing_sizes()):
            self._shapes = shapes
        return learnt

    def _find_changing_sizes(self) -> set[Dim]:
        pairs = (zip(shape, self.init[i].shape, strict=True) for i, shape in self._shapes.items())
        return {size for axes in pairs for size, first in axes if size != first}

    def list_stacked_types(self) -> Sequence[Type]:
        """The types of the other results of one step."""
        types = self.trace.program.results[len(self.init) : self.trace.count]
        if names_in(types) & (
            self.trace.program.bound | names_in(tuple(self._find_changing_sizes()))
        ):
            raise TypeError(
                f"{self.name}: results whose size changes from step to step cannot be stacked: "
                f"{', '.join(describe(*type_) for type_ in types)}"
            )
        return types

    def _next_leaves(self, carry: Any, values: list[Any]) -> list[Any]:
        user, slots = self._flat.structure.children
        leaves = match_strictly(user, carry, f"{self.name}: the carry")
        for (_, name), slot, value in zip(self._slots, slots.children, values, strict=True):
            leaves += match_strictly(
                slot, value, f"{self.name}: the attribute `{name}`, which is carried"
            )
        own = patterns(self._flat.structure)
        needed = find_covering_classes(own, leaves)
        self._denser = needed != own  # then this trace, which drops elements, is thrown away
        self._classes = [new or old for new, old in zip_longest(needed, self._classes)]
        return payloads(f"{self.name}: the carry", own, leaves, project=True)

    def _note_handed_on(
        self,
        given: list[Any],
        leaves: list[Any],
        modules: list[Stateful],
        before: list[dict[str, Any]],
        returned: list[Stateful],
    ) -> None:
        """Note the objects that the body returns unchanged, and how it changed modules."""
        self._places = [[at for at, x in enumerate(leaves) if x is leaf] for leaf in given]
        self._replaced = [
            (index, name)
            for index, (module, other) in enumerate(zip(modules, returned, strict=False))
            for name, value in before[index].items()
            if module is other and attributes(module).get(name, value) is not value
        ]

    def _learn_types(self) -> bool:
        """A Python number in the carry takes the type that the body gives it."""
        learnt = False
        for index, leaf in enumerate(self._flat.leaves):
            if kind := SCALAR_KIND.get(type(leaf)):
                self._types[index] = with_scalar(self.trace.program.results[index][1], kind)
                learnt |= self._types[index] is not self.init[index].dtype
        return learnt

    def _learn_pins(self) -> bool:
        """A tensor that the body writes and also returns is state, like one that it closes over."""
        leaves, pinned = sources_of(self._flat.leaves), set(self._pinned)
        carried = [None if index in pinned else x for index, x in enumerate(leaves)]
        handles = [*carried, *[None] * len(self._xs), *self.trace.captured]
        keys = [None if x is None else identity(x) for x in handles]
        names, written = Counter(keys), {keys[index] for index in self.trace.written} - {None}
        for index, places in enumerate(self._places):
            if keys[index] not in written:
                continue
            if index in places:
                self._pinned.add(index)
            elif places or names[keys[index]] > 1:
                raise ValueError(
                    f"{self.name}: the body writes to a tensor that it reaches in more than one "
                    "way, and in other ways at later steps; start the carry from a copy, and "
                    "compute new tensors instead of writing"
                )
        return self._pinned != pinned

    def _check_types(self) -> None:
        program = self.trace.program
        pairs = [(i, i) for i in range(len(self.init))]
        pairs += [(i, at) for at, i in enumerate(self.trace.written, self.trace.count)]
        changing, becomes = self._find_changing_sizes(), dict[Dim, Dim]()
        for before, after in ((program.inputs[i], program.results[at]) for i, at in pairs):
            axes = zip(before[0], after[0], strict=False)
            sized = all(
                new == (becomes.setdefault(n, new) if n in changing else n) for n, new in axes
            )
            if not sized or len(before[0]) != len(after[0]) or before[1] is not after[1]:
                raise TypeError(
                    f"{self.name}: the carry must keep its type and number of axes, but "
                    f"{describe(*before)} becomes {describe(*after)}"
                )

    def _check_attributes(self) -> None:
        for module, name, _ in self.trace.plain_settings().values():
            if type(getattr(module, name, None)) in (int, float, complex):
                raise TypeError(
                    f"{self.name}: the body changes the Python number `{name}` of a "
                    f"{type(module).__name__}, which would happen only once; make it a tensor"
                )

    def _check_rows(self) -> None:
        rows, trace = range(len(self.init), len(self.init) + len(self._xs)), self.trace
        for at, index in enumerate(trace.written, trace.count):
            if index in rows and not is_read(trace.program, at):
                raise TypeError(
                    f"{self.name}: the body writes to its slice of xs and never reads that, which "
                    "changes nothing; return the new slice, and use the stacked result"
                )

    def cast_init(self, init: Any) -> Any:
        """The initial carry, with its numbers as tensors of the types that they take."""
        self._flatten(init)
        own = {i for i, leaf in enumerate(self._flat.leaves) if isinstance(leaf, Tensor)}
        if len(own) == len(self.init):
            return init
        return rebuild(self._flat.structure, self._with_own(list(map(wrap, self.init)), own))[0]

    def begin(self, init: Any) -> list[Node]:
        """All that the loop carries, at its start."""
        self._flatten(init)
        first = len(self.init) + len(self._xs)
        self._state = [index - first for index in self.trace.written if index >= first]
        self.captured = self.trace.read_captured()
        return self.init + [self.captured[index] for index in self._state]

    def _run(self, carry: Sequence[Node], x: Sequence[Node]) -> list[list[Node]]:
        """The user's next carry, the other results, the written arguments, the written state."""
        count, captured = len(self.init), list(self.captured)
        for index, node in zip(self._state, carry[count:], strict=True):
            captured[index] = node
        outputs = self.trace.program.apply(*carry[:count], *x, *captured)
        arguments = len(self.trace.written) - len(self._state)
        return cut(outputs, count, self.trace.count - count, arguments)

    def apply(self, carry: Sequence[Node], x: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """All that is carried after one step, and the other results."""
        following, extra, _, state = self._run(carry, x)
        return following + state, extra

    @property
    def touched(self) -> list[int]:
        """The leaves that the body writes and then drops: only the first step writes the user's."""
        leaves, count = self._flat.leaves, len(self.init)
        return [i for i in self.trace.written if i < count and isinstance(leaves[i], Tensor)]

    def touch(self, start: Sequence[Node], x: Sequence[Node]) -> list[Node]:
        """The values of the `touched` leaves after the first step."""
        values = dict(zip(self.trace.written, self._run(start, x)[2], strict=False))
        return [values[index] for index in self.touched]

    def finish(self, final: Sequence[Node], touched: Sequence[Node]) -> Any:
        """Write state back, and give the user's carry."""
        for index, node in zip(self.touched, touched, strict=False):
            assign(self._flat.leaves[index], node)
        carried, state = cut(final, len(self.init))
        for index, node in zip(self._state, state, strict=True):
            assign(self.trace.captured[index], node)
        leaves, modules = self._with_own(list(map(wrap, carried)), self._pinned), list[Stateful]()
        carry, values = rebuild(self._flat.structure, leaves, modules)
        set_slots(self._slots, values)
        for index, name in self._replaced:
            setattr(self._flat.modules[index], name, attributes(modules[index])[name])
        self.trace.set_plain_attributes()
        return carry
