"""From a function to a program, with a role for each input and output."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import numpy as np

import pullback as pb
from pullback._export.names import Identifiers
from pullback._ir.formulas import solve
from pullback._ir.node import Node, Step, Type, constant
from pullback._ir.program import Program
from pullback._ir.sizes import NO_SIZES, Dim, Name, Shape, Size, names_in
from pullback._ir.source import Source
from pullback._support.dtypes import Array, DType, int64
from pullback._tensor.conversion import node_of
from pullback._tensor.effects import Token
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import STATIC, FlatTree, TreeDef, is_array_like, is_numeric, rebuild
from pullback._tracing.boundary import get_slots
from pullback._tracing.debugging import PrintToken
from pullback._tracing.dynamic_shapes import DynamicTrace
from pullback._tracing.mutations import Mutated
from pullback._tracing.specs import Specified, list_paths

Examples = dict[str, int] | None  # the values for which sizes are compared


class Port(NamedTuple):
    """An argument or a result. `text` is what the user calls it, and `name` its identifier."""

    text: str
    name: str
    shape: Shape
    dtype: DType


class Captured(NamedTuple):
    """The program takes the arguments, and then the tensors that it closes over.

    It gives the results, then the new values that `updates` pairs with its inputs, and then
    scalars that are only computed for their checks.
    """

    program: Program
    arguments: list[Port]
    results: list[Port]
    structure: TreeDef  # of the results
    closure: list[Array]  # the weights, and the initial state
    updates: dict[int, int]
    sizes: dict[Name, str]  # each named size, with its text
    assumed: list[Dim]  # it grows while the program is compiled
    pinned: Mapping[Name, int] = NO_SIZES  # the names for which it only takes one value

    @property
    def conditions(self) -> list[Dim]:
        """The program only holds where none of these is negative."""
        own = (x for x in self.assumed if type(x) is Size and x.names <= self.sizes.keys())
        return [*(sign * (x.size - n) for x, n in self.pinned.items() for sign in (1, -1)), *own]

    @property
    def has_state(self) -> bool:
        return any(index >= len(self.arguments) for index in self.updates)

    def solve_sizes(self) -> tuple[dict[Name, Dim], dict[Name, tuple[int, int]]]:
        """Each named size in terms of new names, and the argument and axis that those stand for."""
        axes = {
            Name(f"shapes[{number}][{axis}]"): (number, axis)
            for number, port in enumerate(self.arguments)
            for axis in range(len(port.shape))
        }
        return solve((self.arguments[at].shape[i], x.size) for x, (at, i) in axes.items()), axes


def refuse(format_: str, what: str, place: Step | Node | Source, remedy: str = "") -> NoReturn:
    source = place if isinstance(place, Source) else place.source
    raise TypeError(f"export: {format_} cannot hold {what}, at {source.quote()}\n{remedy}".strip())


def locate(source: Source) -> str:
    """For a file that others get, and so without folders and code."""
    return f"{os.path.basename(source.code.co_filename)}:{source.line}"


class _Exported(Specified):
    _name = "export"

    def __init__(self, f: Callable[..., Any], specs: tuple[Any, ...], examples: Examples) -> None:
        self._examples = examples
        super().__init__(f, specs)

    def _trace_dynamic(self, flat: FlatTree, examples: Examples) -> DynamicTrace:
        return super()._trace_dynamic(flat, self._examples)

    def _prepare(self, dynamic: DynamicTrace) -> None:
        self.dynamic = dynamic

    def list_arguments(self) -> Iterator[str]:
        found: list[inspect.Parameter] = []
        with suppress(ValueError):  # a builtin has no signature
            found += inspect.signature(self._f).parameters.values()
        names = [x.name for x in found if x.kind <= x.POSITIONAL_OR_KEYWORD]
        for at, child in enumerate(self._given.structure.children):
            name = names[at] if at < len(names) else f"input_{at}"
            yield from (name + path for path in list_paths(child))

    def split_slots(self) -> tuple[TreeDef, list[Any]]:
        """The structure of the results, and the tensors in attributes that each call replaces."""
        structure = self.dynamic.entry.trace.structure
        if not self._slots:
            return structure, []
        before = FlatTree(get_slots(self._slots), is_array_like)
        if before.structure != structure.children[1]:
            raise TypeError(
                f"export: a call adds or removes tensors in `{self._slots[0][1]}` or another "
                "attribute of a module, but state keeps its form. Call the function once first."
            )
        return structure.children[0], before.leaves


def _giving_tensors(f: Callable[..., Any]) -> Callable[..., Any]:
    """Numbers among the results, and structured tensors, become plain tensors."""

    @wraps(getattr(f, "forward", f), updated=())
    def run(*args: Any) -> Any:
        flat = FlatTree(f(*args), is_numeric, whole=True)
        return rebuild(flat.structure, (wrap(node_of(x)) for x in flat.leaves))

    return run


def _list_plain_values(structure: TreeDef) -> list[Any]:
    if structure.kind is not STATIC:
        return [x for child in structure.children for x in _list_plain_values(child)]
    is_plain = isinstance(structure.keys.value, int | float | complex | str | np.generic)
    return [structure.keys] * is_plain


def _changes_python_values(old: Any, new: TreeDef) -> bool:
    return _list_plain_values(FlatTree(old, is_array_like).structure) != _list_plain_values(new)


def _refuse_python_effects(traced: _Exported, structure: TreeDef) -> None:
    """Under `jit` Python does these at each call, or traces again. An export has no Python."""
    trace, problem = traced.dynamic.entry.trace, ""
    for module, name, new in trace.settings:
        old = None if isinstance(module, int) else getattr(module, name, None)
        # A function may well start with `model.eval()`, which does the same at every call.
        if new is not None and name != "training" and _changes_python_values(old, new):
            problem = (
                f"changes the Python value `{name}` of a module. Keep it in a tensor, or set it "
                "beforehand"
            )
        elif isinstance(module, int) and (new is None or new.kind is not STATIC):
            problem = f"sets `{name}` of a module among its arguments. Close over the module"
    if structure.kind is Mutated:
        problem = "changes a container among its arguments. Return the new items"
    if (tape := trace.tape) and any(form or x in tape.filled for x, form in tape.reads):
        problem = "adds to a `.grad` from an earlier call. Start with `zero_grad()`"
    if problem:
        raise TypeError(f"export: the function {problem}, at {trace.source.quote()}")


def _make_ports(names: Identifiers, texts: Sequence[str], types: Sequence[Type]) -> list[Port]:
    pairs = zip(texts, types, strict=False)
    return [Port(text, names.make(text, "_shape"), *type_) for text, type_ in pairs]


def _name_results(structure: TreeDef) -> list[str]:
    """A field or a key is a name by itself."""
    is_named = structure.keys is not None or hasattr(structure.kind, "_fields")
    return [
        path.strip(".[]'") if is_named and path[1:].lstrip("'")[:1].isalpha() else f"result{path}"
        for path in list_paths(structure)
    ]


def _is_token(x: Any) -> bool:
    return isinstance(x, PrintToken | Token)


def _read(x: Any) -> Array:
    return np.asarray(x.detach() if isinstance(x, Tensor) else x, order="C")


def capture(f: Callable[..., Any], specs: tuple[Any, ...], examples: Examples = None) -> Captured:
    with pb.config(compile="auto", check_nans=False):
        traced = _Exported(_giving_tensors(f), specs, examples)
    trace, (structure, slots) = traced.dynamic.entry.trace, traced.split_slots()
    _refuse_python_effects(traced, structure)
    whole, names, texts = trace.program, Identifiers(), list(traced.list_arguments())
    handles, count = [*slots, *trace.captured], trace.count - len(slots)
    tokens = {at for at, x in enumerate(handles, len(texts)) if _is_token(x)}
    kept = [at for at in range(len(whole.inputs)) if at not in tokens]
    written = dict(enumerate(range(count, trace.count), len(texts)))
    written |= {index: at for at, index in enumerate(trace.written, trace.count)}
    if any(whole.inputs[index] != whole.results[at] for index, at in written.items()):
        raise TypeError(
            "export: the function gives a tensor that it keeps another shape or type, at "
            f"{trace.source.quote()}"
        )
    order = sorted(written, key=lambda index: (index in tokens, index))

    def run(nodes: list[Node]) -> list[Node]:
        given = dict(zip(kept, nodes, strict=True)) | dict.fromkeys(tokens, constant(0, int64))
        outputs = whole.apply(*(given[at] for at in range(len(given))))
        return [*outputs[:count], *(outputs[written[index]] for index in order)]

    program = Program.build([whole.inputs[at] for at in kept], run)
    sizes = {x: x.text for x in sorted(names_in(program.inputs), key=lambda name: name.serial)}
    for size in sizes:
        size.text = names.make(size.text)
    for at, size in enumerate(sorted(program.bound, key=lambda name: name.serial)):
        size.text = f"found_{at}"
    return Captured(
        program,
        _make_ports(names, texts, program.inputs),
        _make_ports(names, _name_results(structure), program.results),
        structure,
        [_read(x) for x in handles if not _is_token(x)],
        {kept.index(x): at for at, x in enumerate(order, count) if x not in tokens},
        sizes,
        traced.dynamic.assumed,
    )
