"""`pb.callback`: Python code as an operation."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import Node, Params, Step, Type, data, describe
from pullback._ir.source import Source, here
from pullback._primitives.opaque import Opaque, Use
from pullback._support import memory
from pullback._support.devices import common
from pullback._support.dtypes import KIND, RANK, Array, DType
from pullback._support.options import options
from pullback._tensor.conversion import SCALAR_KIND, node_of
from pullback._tensor.evaluation import evaluate
from pullback._tensor.placement import move_node
from pullback._tensor.scope import pin_to_device, tracing
from pullback._tensor.symint import Real, SymInt
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import (
    STATIC,
    FlatTree,
    Static,
    TreeDef,
    is_array,
    is_numeric,
    rebuild,
)
from pullback._tracing.specs import Spec


def name_of(f: Any) -> str:
    return str(getattr(f, "__name__", type(f).__name__))


def results_like(operation: str, out: Any) -> tuple[TreeDef, list[Type]]:
    flat = FlatTree(out, lambda x: type(x) is Spec)
    if flat.constants or set(map(type, flat.leaves)) != {Spec}:
        raise TypeError(f"{operation}: out must be a pb.Spec, or a tree of them")
    if any(isinstance(size, str) for spec in flat.leaves for size in spec.shape):
        raise ValueError(f"{operation}: out cannot name its sizes; take them from a tensor's shape")
    return flat.structure, [(spec.shape, spec.dtype) for spec in flat.leaves]


def place_results(results: Sequence[Node], inputs: Sequence[Node]) -> Iterator[Tensor]:
    """Put results that have no inputs to take a device from on the default device."""
    return (
        wrap(x if inputs or tracing.scope else pin_to_device(x, options.device)) for x in results
    )


def _outline(tree: TreeDef) -> Any:
    """A tree's form, in which all sequences are alike."""
    if not isinstance(tree.kind, type):
        return tree.keys if tree.kind is STATIC else None
    return list(zip(tree.names(), map(_outline, tree.children), strict=True))


class HostFunction(NamedTuple):
    f: Static
    name: str
    arguments: TreeDef
    results: TreeDef
    dtypes: tuple[DType, ...]

    @property
    def is_opaque(self) -> bool:
        """To the plan cache, which knows it only by its number."""
        return True

    def run(self, arrays: Sequence[Any], types: Sequence[Type], source: Source) -> list[Array]:
        """The function gets copies of the inputs, and may keep the arrays that it returns."""
        result = self.f.value(*rebuild(self.arguments, map(np.array, arrays)))
        flat, title = FlatTree(result, is_numeric, whole=True), f"callback: {self.name} returned"
        if _outline(flat.structure) != _outline(self.results):
            raise TypeError(
                f"{title} {flat.structure}, but out is {self.results}, at {source.quote()}"
            )
        values = []
        for leaf, (shape, dtype) in zip(flat.leaves, types, strict=True):
            fits = type(leaf) in SCALAR_KIND and RANK[SCALAR_KIND[type(leaf)]] <= RANK[KIND[dtype]]
            values.append(x := np.asarray(leaf, dtype if fits else None))
            if (x.shape, x.dtype) != (shape, dtype):
                raise (ValueError if x.dtype == dtype else TypeError)(
                    f"{title} {describe(x.shape, x.dtype)}, but out says {describe(shape, dtype)}, "
                    f"at {source.quote()}"
                )
        return values


class Callback(Opaque):
    on_host = True

    def callee(self, params: Params) -> Any:
        return params[0].f.value

    def numpy(self, step: Step) -> Callable[..., Any]:
        use = Use(*step.params)
        types = [(shape[len(use.grid) :], dtype) for shape, dtype in step.shape]

        def run(*inputs: Array) -> list[Array]:
            outputs = [np.empty(*type_) for type_ in step.shape]
            for point in np.ndindex(use.grid):
                own = [x[tuple(point[a] for a in use.batch_axes(n))] for n, x in enumerate(inputs)]
                try:
                    values = use.code.run(own, types, step.source)
                except Exception as error:  # compiled code drops the traceback
                    frames = traceback.format_tb(error.__traceback__)[2:]
                    error.add_note(f"In the callback at {step.source.quote()}\n{''.join(frames)}")
                    raise
                for output, value in zip(outputs, values, strict=True):
                    output[point] = value
            return outputs

        return run


CALLBACK = Callback("callback")


def callback(f: Callable[..., Any], out: Any, /, *args: Any) -> Any:
    """Call Python code on NumPy arrays, from inside any transformation.

    It has no derivative until you give it one with `custom_jvp` or `custom_vjp`.

    Args:
        f: Must be pure, since it may be skipped or repeated. Under `vmap`, it is called for each
            element. Its exceptions are passed on.
        out: A `Spec`, or a tree of them, for what `f` returns. Sizes cannot be named.
        *args: The arguments of `f`, which gets a NumPy copy of each tensor in them.

    Returns:
        `f(*args)`, as tensors in the structure of `out`.

    Raises:
        TypeError: If the result has another structure or dtype than `out`.
        ValueError: If it has another shape.

    >>> import scipy.special
    >>> bessel = pb.jit(lambda x: pb.callback(scipy.special.j0, pb.Spec(x.shape, x.dtype), x))
    >>> bessel(pb.zeros(2)).tolist()
    [1.0, 1.0]
    """
    if not callable(f):
        raise TypeError(f"callback: expected a function, not {type(f).__name__}")
    structure, types = results_like("callback", out)
    given = FlatTree(args, lambda x: is_array(x) or type(x) in (SymInt, Real), whole=True)
    inputs, dtypes = list(map(node_of, given.leaves)), tuple(dtype for _, dtype in types)
    code = HostFunction(Static(f), name_of(f), given.structure, structure, dtypes)
    if tracing.scope or any(x.flags for x in inputs):
        use = Use(code, (), tuple(shape for shape, _ in types))
        results = CALLBACK(*inputs, params=tuple(use))
        if not tracing.scope:  # now, while all that `f` closes over is as the caller left it
            evaluate(results)
        return rebuild(structure, place_results(results, inputs))
    device = common([x.device for x in inputs], "callback") if inputs else options.device
    evaluate(inputs)
    results = [data(memory.copy(x)) for x in code.run([x.value for x in inputs], types, here())]
    return rebuild(
        structure, (wrap(move_node("callback", x, device) if device else x) for x in results)
    )
