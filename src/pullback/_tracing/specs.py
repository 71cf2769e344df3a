"""`Spec`, `eval_shape` and `compile`: tracing with named sizes."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pullback._ir.formulas import solve
from pullback._ir.node import Node, describe, placeholder
from pullback._ir.origins import format_formula
from pullback._ir.shapes import as_size
from pullback._ir.sizes import Dim, Name, Shape, Size, Sizes, names_in, substitute
from pullback._runtime.execute import prepare
from pullback._support.dtypes import DType, canonical
from pullback._support.hints.table import explain
from pullback._support.options import options
from pullback._tensor.conversion import SCALAR_KIND, default_dtype, node_like, node_of
from pullback._tensor.tensor import wrap
from pullback._tensor.trees import (
    LEAF,
    PARAMETER,
    FlatTree,
    TreeDef,
    ends,
    is_array_like,
    rebuild,
)
from pullback._tracing.boundary import Ties, Trace, get_slots, sources_of
from pullback._tracing.dynamic_shapes import MAX_TRACES, DynamicTrace, dims
from pullback._tracing.entry import Entry
from pullback._tracing.jit import Jitted
from pullback._tracing.staleness import name_argument

_OPERATORS: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
LONGEST_SIZE = 200  # characters


class Spec:
    """A shape and a dtype, which stand for a tensor in `compile`, `export` and `eval_shape`.

    Args:
        shape: A size, or a tuple of them. A string is a named size, or a formula of names with `+`,
            `-`, `*` and `//`, such as `"2*n + 1"`.
        dtype: By default, the default floating type.

    >>> pb.Spec(("batch", 784), pb.float32)
    Spec(('batch', 784), float32)
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Any, dtype: Any = None) -> None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        self.shape = tuple(n if isinstance(n, str) else as_size("Spec: a size", n) for n in sizes)
        self.dtype: DType = default_dtype("f") if dtype is None else canonical(dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype})"


class _Names(dict[str, Name]):
    """The names of one trace. `examples` are the values to answer the library's questions for."""

    def __init__(self, examples: dict[str, int] | None = None) -> None:
        self.assumed, self._examples = list[Dim](), examples or {}

    def __missing__(self, text: str) -> Name:
        return self.setdefault(text, Name(text, self.assumed, self._examples.get(text)))

    def shape(self, spec: Spec) -> Shape:
        return tuple(self._parse(n) if isinstance(n, str) else n for n in spec.shape)

    def node(self, leaf: Any) -> Node:
        return placeholder(self.shape(leaf), leaf.dtype) if type(leaf) is Spec else node_of(leaf)

    def _parse(self, text: str) -> Dim:
        if text.isidentifier():
            return self[text].size
        with suppress(SyntaxError, KeyError, ZeroDivisionError):
            if len(text) <= LONGEST_SIZE:
                return self._formula(ast.parse(text, mode="eval").body)
        raise ValueError(f"Spec: the size {text!r} is no name, nor a short formula with + - * //")

    def _formula(self, tree: Any) -> Dim:
        if isinstance(tree, ast.Name):
            return self[tree.id].size
        if isinstance(tree, ast.Constant) and type(tree.value) is int:
            return tree.value
        if isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.USub):
            return -self._formula(tree.operand)
        combine = _OPERATORS[type(getattr(tree, "op", None))]
        return combine(self._formula(tree.left), self._formula(tree.right))


def _is_input(leaf: Any) -> bool:
    return type(leaf) is Spec or is_array_like(leaf)


def eval_shape(f: Callable[..., Any], /, *specs: Any, **named_specs: Any) -> Any:
    """The shapes and dtypes that `f` returns, without computing anything or changing any state.

    Args:
        *specs, **named_specs: The arguments of `f`, with a `Spec` in place of any tensor. Tensors,
            modules and constants may stand among them.

    Returns:
        The result of `f`, with a `Spec` in place of each tensor.

    Raises:
        ValueError: If the shapes do not agree for all values of the named sizes.

    >>> pb.eval_shape(lambda x: pb.concat([x, x]).T, pb.Spec(("n", 3)))
    Spec((3, '2*n'), float32)
    """
    flat = FlatTree((specs, named_specs), _is_input)
    nodes, sources = list(map(_Names().node, flat.leaves)), sources_of(flat.leaves)
    trace = Trace("eval_shape", lambda x: f(*x[0], **x[1]), [flat.structure], nodes, sources)
    results = trace.result([placeholder(*type_) for type_ in trace.program.results])
    whole = FlatTree(results, is_array_like, whole=True)
    shapes = ([format_formula(n) if type(n) is Size else n for n in x.shape] for x in whole.leaves)
    return rebuild(whole.structure, map(Spec, shapes, (x.dtype for x in whole.leaves)))


class Specified(Jitted):
    """A jitted function whose arguments have to fit some specs."""

    _name = "compile"

    def __init__(self, f: Callable[..., Any], specs: tuple[Any, ...]) -> None:
        super().__init__(f)
        self._specs, self._names = specs, _Names()
        self._given = FlatTree(specs, _is_input)
        self._shapes = [self._names.node(leaf).shape for leaf in self._given.leaves]
        if hidden := set(self._names.values()) - solve((n, 0) for n in dims(self._shapes)).keys():
            raise ValueError(
                f"{self._name}: no argument's shape gives the size {min(map(str, hidden))}"
            )
        while self._learn_slots(
            (dynamic := self._trace_dynamic(self._flat(specs, _is_input), None)).entry
        ):
            pass
        self._prepare(dynamic)

    def _prepare(self, dynamic: DynamicTrace) -> None:
        trace = dynamic.entry.trace
        prepare(trace.program, dynamic.entry.reuse, trace.device or options.device)

    def __reduce__(self) -> Any:
        return Specified, (self._f, self._specs)

    def _flat(self, args: Sequence[Any], is_data: Callable[[Any], bool]) -> FlatTree:
        return FlatTree((args, {}, get_slots(self._slots)), is_data)

    def _family(self, flat: FlatTree) -> list[DynamicTrace]:
        found: list[DynamicTrace] | None = self._families.get(flat.structure)
        return found or self._families.put(flat.structure, [])

    def _trace_dynamic(self, flat: FlatTree, examples: dict[str, int] | None) -> DynamicTrace:
        names, own = _Names(examples), self._given.leaves
        specs = [
            spec if type(spec) is Spec else x for spec, x in zip(own, flat.leaves, strict=False)
        ]
        nodes = list(map(names.node, [*specs, *flat.leaves[len(specs) :]]))
        entry = self._trace(flat.structure, (), sources_of(flat.leaves), nodes)
        dynamic, family = DynamicTrace(entry, len(nodes), names.assumed, 0), self._family(flat)
        family[:] = [*family[: MAX_TRACES - 1], dynamic]
        return dynamic

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any = None) -> Any:
        if kwargs or len(args) != len(self._specs):
            raise TypeError(f"compile: the function takes {len(self._specs)} positional arguments")
        typed = tuple(
            wrap(node_like(x, spec.dtype)) if type(spec) is Spec and type(x) in SCALAR_KIND else x
            for spec, x in zip(self._specs, args, strict=True)
        )
        # A call that is found by its key skips this conversion, and would lack those inputs.
        return super()._call(typed, kwargs, key if all(map(operator.is_, typed, args)) else None)

    def _entry(self, flat: FlatTree, ties: Ties, nodes: list[Node], sources: list[Any]) -> Entry:
        sizes = self._sizes(flat, nodes)
        for dynamic in self._family(flat):
            if entry := dynamic.at(nodes, sources):
                return entry
        if not names_in(tuple(sizes.values())):
            with suppress(Exception):  # a trace at these very sizes works, or says why not
                examples = {name.text: value for name, value in sizes.items()}
                if entry := self._trace_dynamic(flat, examples).at(nodes, sources):
                    return entry
        try:
            return self._trace(flat.structure, (), sources, nodes)
        except Exception as error:
            values = ", ".join(f"{name} = {value}" for name, value in sizes.items())
            error.args = (f"{error} (where {values})",) if sizes else error.args
            raise

    def _sizes(self, flat: FlatTree, nodes: list[Node]) -> Sizes:
        """The values of the names. It raises unless the arguments fit the specs."""
        structure, count = flat.structure.children[0], len(self._shapes)
        paths, ours = (list_paths(x) for x in (structure, self._given.structure))
        if paths != ours:
            raise TypeError(f"compile: the arguments are {structure}, not {self._given.structure}")
        given = list(zip(paths, self._given.leaves, self._shapes, nodes[:count], strict=True))
        for path, spec, shape, node in given:
            if node.dtype != spec.dtype or node.ndim != len(shape):
                argument = name_argument(self._f, "[0]" + path)
                raise (ValueError if node.dtype == spec.dtype else TypeError)(
                    f"compile: {argument} is {describe(*node.type)}, not "
                    f"{describe(shape, spec.dtype)}"
                )
        sizes = solve(zip(dims(self._shapes), dims([x.shape for x in nodes[:count]]), strict=True))
        for path, _, shape, node in given:
            for axis, (size, actual) in enumerate(zip(shape, node.shape, strict=True)):
                names = sorted(names_in(size), key=str)
                if substitute(size, sizes) != actual or any(_is_negative(sizes[n]) for n in names):
                    argument = name_argument(self._f, "[0]" + path)
                    where = "".join(f", where {name} = {sizes[name]}" for name in names)
                    raise ValueError(
                        f"compile: axis {axis} of {argument} has size {actual}, "
                        f"but its spec {shape} says {size}{where}"
                    )
        return sizes


def _is_negative(size: Dim) -> bool:
    return type(size) is int and size < 0


def list_paths(structure: TreeDef) -> list[str]:
    return [path for path, end in ends(structure) if end.kind in (LEAF, PARAMETER)]


def compile(f: Callable[..., Any], /, *specs: Any) -> Callable[..., Any]:
    """Like `jit`, but it traces and compiles now, for every value of the named sizes.

    Args:
        *specs: One for each argument of `f`: a `Spec` or a tree of them. Tensors, modules and
            constants may stand among them.

    Returns:
        A function that takes one positional argument for each of `specs`. It raises `TypeError` for
        another dtype or structure, and `ValueError`, naming the size, for a shape that does not
        fit.

    Raises:
        ValueError: If the shapes do not agree for all values of the named sizes, or no argument's
            shape determines one of the names.

    >>> mean = pb.compile(lambda x: pb.sum(x) / x.shape[0], pb.Spec(("n",)))
    >>> mean(pb.ones(3)).item(), mean(pb.arange(5.0)).item()
    (1.0, 2.0)
    """
    if not callable(f):
        raise TypeError(f"compile: expected a function, not {type(f).__name__}")
    try:
        return Specified(f, specs)
    except TypeError as error:
        if not specs and "required positional argument" in str(error):
            error.args = (explain(error, "compile()"),)
        raise
