"""The compiled pieces of a model that writes.

Its layers run in groups, which take their weights as arguments. Groups of one kind share a program,
so the time to trace and compile does not grow with the model's depth.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor, nn
from pullback._support.cache import Hashed
from pullback._support.options import options
from pullback._tensor.trees import FlatTree, is_array

GROUP_SIZES = 5, 4, 3, 2, 1  # the first that divides the layers. A call costs what a tiny one does

Argument = tuple[Any, dict[int, str]]  # a tree of tensors, and names for their axes that vary


class Group(NamedTuple):
    span: slice  # of the layers
    kind: Hashed  # their structure
    weights: list[Tensor]


class _Bound:
    """A program with its arguments. A call may replace the first few with others like them."""

    def __init__(self, program: Any, leaves: list[Tensor]) -> None:
        self._program, self._leaves = program, leaves
        self._repeat: Callable[..., Tensor] | None = None
        self._state: Any = None  # for which that holds

    def __call__(self, *first: Tensor) -> Any:
        """After one call, the weights need no more checks, which would take much of a step."""
        state = options.epoch, *[x.shape for x in first]
        if self._repeat and state == self._state:
            return self._repeat(*map(pb.realize, first))
        given = [*first, *self._leaves[len(first) :]]
        with pb.no_grad():
            result, self._repeat = self._program.call_to_repeat(given, len(first))
        self._state = state
        return result


class Programs:
    def __init__(self) -> None:
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._kinds: dict[Hashed, Hashed] = {}

    def bind(
        self, f: Callable[..., Any], model: Any, *arguments: Argument, **fixed: Any
    ) -> Callable[..., Any]:
        """`f(model, *trees, **fixed)`, compiled. It takes the trees' tensors."""
        flats = [FlatTree(tree) for tree, _ in arguments]
        leaves = [x for flat in flats for x in flat.leaves]
        types = [
            (tuple(map(names.get, range(x.ndim), x.shape)) if names else x.shape, x.dtype)
            for flat, (_, names) in zip(flats, arguments, strict=True)
            for x in flat.leaves
        ]
        if (program := self._compiled.get(key := (f, *types, *fixed.items()))) is None:
            structure = pb.tree.structure([tree for tree, _ in arguments])
            program = self._compiled[key] = pb.compile(
                lambda *given: f(model, *pb.tree.unflatten(structure, given), **fixed),
                *(pb.Spec(*type_) for type_ in types),
            )
        return _Bound(program, leaves)

    def group(self, layers: Sequence[Any]) -> Iterator[Group]:
        size = next(size for size in GROUP_SIZES if not len(layers) % size)
        for start in range(0, len(layers), size):
            flat = FlatTree([layers[start + at] for at in range(size)], is_array)
            kind = self._kinds.setdefault(new := Hashed(flat.structure), new)
            weights = [
                x.detach() if isinstance(x, nn.Parameter) else pb.asarray(x) for x in flat.leaves
            ]
            yield Group(slice(start, start + size), kind, weights)
