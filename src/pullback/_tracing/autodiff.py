"""The public derivatives."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from weakref import ref

from pullback._control.custom import guard_replay
from pullback._control.linearity import check_linear
from pullback._control.structural_zeros import with_supports
from pullback._ir.node import Node, describe, placeholder
from pullback._ir.program import Program
from pullback._ir.source import called_by_user
from pullback._primitives.arithmetic import cast, conjugate
from pullback._primitives.higher_order import has_jitted_call, inline_calls, types_of
from pullback._primitives.masks import Mask, cut, present, select_masked, spread
from pullback._primitives.views import full, or_zeros
from pullback._support.dtypes import INEXACT, KIND
from pullback._tensor.conversion import node_like, node_of, primal_of
from pullback._tensor.degeneracy.guard import jvp_program, vjp_program
from pullback._tensor.effects import call_in_order
from pullback._tensor.parts import link
from pullback._tensor.scope import detach_node, read
from pullback._tensor.tape import call_on_tape
from pullback._tensor.tensor import DETACHED, Tensor, wrap
from pullback._tensor.trees import (
    FlatTree,
    count_leaves,
    is_array,
    is_numeric,
    match_leaves,
    rebuild,
    trainable,
)
from pullback._tracing.boundary import Trace, sources_of
from pullback._tracing.payloads import (
    check_sparsities,
    find_covering_classes,
    give_sparsities,
    loosen,
    patterns,
    payloads,
)
from pullback._tracing.tree_checks import refuse_as_primal, refuse_hidden, refuse_hidden_parameters
from pullback._transforms.autodiff import transpose

Function = Callable[..., Any]


class Differentiated:
    """A function traced at some primals, ready for any derivative of it.

    A structured primal is made as dense as its part of `tangents`, if those are known.
    """

    def __init__(
        self,
        name: str,
        f: Function,
        primals: Sequence[Any],
        has_aux: bool = False,
        tangents: Sequence[Any] = (),
    ) -> None:
        self.name, self.has_aux = name, has_aux
        # One by one, so that a parameter that is passed twice has two partial derivatives.
        flats = [FlatTree(primal, is_numeric) for primal in primals]
        for flat in flats:
            refuse_as_primal(name, flat)
        for flat, tree in zip(flats, tangents, strict=False):
            if any(own := patterns(flat.structure)):
                loosen(flat, find_covering_classes(own, match_leaves(flat.structure, tree, name)))
        self.structures = [flat.structure for flat in flats]
        self.sparsities = [x for flat in flats for x in flat.sparsities]
        self.modules = [module for flat in flats for module in flat.modules]
        leaves = [leaf for flat in flats for leaf in flat.leaves]
        self.nodes, self.sources = list(map(primal_of, leaves)), sources_of(leaves)
        self.varied = tuple(flag for structure in self.structures for flag in trainable(structure))
        self.owners = [
            None if x is None else ref(x) for x in select_masked(self.sources, self.varied)
        ]
        for node in select_masked(self.nodes, self.varied):
            if node.dtype not in INEXACT:
                raise TypeError(
                    f"{name}: cannot differentiate with respect to {describe(*node.type)}; "
                    "convert it to a floating type, or close over it"
                )

        def run(*arguments: Any) -> Any:
            result, aux = self._with_aux(f(*arguments))
            refuse_hidden(name, flat := FlatTree(result, is_numeric))
            tensors = [x if is_array(x) else wrap(node_of(x)) for x in flat.leaves]
            return rebuild(flat.structure, tensors), aux

        self.trace = Trace(name, run, self.structures, self.nodes, self.sources, True, self.varied)
        if self.modules:
            refuse_hidden_parameters(name, self.structures, self.trace.closure)
        self.program = self.trace.program
        self.structure = self.trace.structure.children[0]
        self.count = count_leaves(self.structure)
        self.nodes += self.trace.read_captured()
        self.active = (*self.varied, *[False] * len(self.trace.captured))
        self.types = self.program.results[: self.count]

    def _with_aux(self, result: Any) -> Any:
        if not self.has_aux:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{self.name}: with has_aux, the function must return a pair")
        return result

    def pad_mask(self, mask: Sequence[bool]) -> Mask:
        """A mask over the results as one over all the outputs of the program."""
        return (*mask, *[False] * (len(self.program.outputs) - len(mask)))

    def with_supports(self, joint: Program, seeded: bool = True) -> Program:
        """If the user has `seeded` a derivative, the zeros in its last inputs are discarded."""
        seeds = len(joint.inputs) - len(self.program.inputs)
        return with_supports(joint, (False,) * len(self.program.inputs) + (seeded,) * seeds)

    def call(self, program: Program, inputs: Sequence[Node]) -> list[Node]:
        return call_in_order(call_on_tape, program, inputs, has_jitted_call(self.program))

    def finish(self, outputs: Sequence[Node]) -> tuple[Any, Any, list[Node]]:
        """Write state back. Gives the result, the auxiliary data and any further outputs."""
        own, rest = cut(outputs, len(self.program.outputs))
        self.trace.write_back(own, self.sources, self.modules)
        result, aux = self.trace.result(own, self.sources)
        return result, aux, rest

    def like_primals(self, parts: Sequence[Any]) -> tuple[Any, ...]:
        """Trees like the primals, from one leaf for each that varies."""
        leaves = iter(spread(parts, self.varied))
        trees = tuple(rebuild(structure, leaves) for structure in self.structures)
        return give_sparsities(self.sparsities, trees)  # type: ignore[no-any-return]

    def gradients(self, parts: Sequence[Tensor]) -> tuple[Any, ...]:
        """`like_primals`, for new tensors that are to remember whose gradients they are."""
        for part, owner in zip(parts, self.owners, strict=True):
            part._owner = owner
        return self.like_primals(parts)

    def seeds(self, what: str, leaves: Sequence[Any], types: Sequence[Any]) -> list[Node | None]:
        """A user's tangents or cotangents, checked. None stands for zero."""
        nodes: list[Node | None] = []
        for leaf, (shape, dtype) in zip(leaves, types, strict=True):
            if leaf is None or dtype not in INEXACT:
                nodes.append(None)
                continue
            node = node_like(leaf, dtype)
            if node.shape != shape or (KIND[node.dtype] == "c" and KIND[dtype] != "c"):
                raise (ValueError if node.shape != shape else TypeError)(
                    f"{self.name}: a {what} is {describe(*node.type)}, but its primal is "
                    f"{describe(shape, dtype)}"
                )
            nodes.append(cast(node, dtype))
        return nodes

    def tangent_seeds(self, tangents: Sequence[Any]) -> list[Node | None]:
        if len(tangents) != len(self.structures):
            raise TypeError(
                f"{self.name}: {len(self.structures)} primals, but {len(tangents)} tangents"
            )
        tangents = check_sparsities(self.name, self.sparsities, tuple(tangents))
        pairs = zip(self.structures, tangents, strict=True)
        leaves = [
            leaf for structure, tree in pairs for leaf in match_leaves(structure, tree, self.name)
        ]
        types = select_masked(self.program.inputs, self.active)
        own = [pattern for structure in self.structures for pattern in patterns(structure)]
        leaves = payloads(f"{self.name}: a tangent", own, leaves, project=False)
        return self.seeds("tangent", select_masked(leaves, self.varied), types)


def select_arguments(
    name: str,
    f: Function,
    argnums: int | Sequence[int],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Function, list[Any]]:
    """`f` as a function of the arguments at `argnums` alone, and those arguments."""
    places = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-len(args) <= place < len(args) for place in places):
        raise TypeError(
            f"{name}: argnums={argnums}, but {len(args)} positional arguments were given"
        )
    if len({place % len(args) for place in places}) < len(places):
        raise ValueError(f"{name}: argnums={argnums} names an argument twice")

    def partial(*varied: Any) -> Any:
        arguments = list(args)
        for place, value in zip(places, varied, strict=True):
            arguments[place] = value
        return f(*arguments, **kwargs)

    return partial, [args[place] for place in places]


def _gradient(
    name: str, f: Function, argnums: int | Sequence[int], has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Any, Any]:
    d = Differentiated(name, *select_arguments(name, f, argnums, args, kwargs), has_aux)
    if d.count != 1 or d.structure.children or d.types[0][0] != () or KIND[d.types[0][1]] != "f":
        given = describe(*d.types[0]) if d.count == 1 and not d.structure.children else d.structure
        raise TypeError(
            f"{name}: the function must return one real floating-point number, not {given}. "
            "Reduce it to one, return the rest with has_aux=True, or use pb.vjp or pb.jacrev."
        )
    program = d.with_supports(vjp_program(d.program, d.active, d.pad_mask([True])), seeded=False)
    value, aux, gradients = d.finish(d.call(program, [*d.nodes, full((), 1, d.types[0][1])]))
    trees = d.gradients(list(map(wrap, gradients)))
    return value, aux, trees if isinstance(argnums, Sequence) else trees[0]


def grad(f: Function, /, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function, by reverse-mode differentiation.

    Args:
        f: Returns one real number. Tensors that it closes over count as constants.
        argnums: The position of the argument to differentiate, or a sequence of positions. An
            argument may be any tree of floating-point or complex tensors, such as a module.
        has_aux: If true, `f` returns `(value, aux)`, and `aux` is not differentiated.

    Returns:
        A function of `f`'s arguments that returns the gradient, or `(gradient, aux)`. The gradient
        has the structure, shapes and dtypes of its argument, and is a tuple if `argnums` is a
        sequence. For a complex argument it is dL/dRe + i dL/dIm.

    Raises:
        TypeError: When called, if the result is not a real scalar, or a differentiated argument
            holds integers or booleans.

    >>> pb.grad(lambda x: pb.sum(x**3))(pb.asarray([1.0, 2.0])).tolist()
    [3.0, 12.0]
    """

    @wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, gradients = _gradient("grad", f, argnums, has_aux, args, kwargs)
        return (gradients, aux) if has_aux else gradients

    return gradient


def value_and_grad(
    f: Function, /, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Like `grad`, but also returns the value of `f`, from the same forward pass.

    Returns:
        A function of `f`'s arguments that returns `(value, gradient)`, or with `has_aux`,
        `((value, aux), gradient)`.

    >>> value, slope = pb.value_and_grad(lambda x: x * x)(3.0)
    >>> value.item(), slope.item()
    (9.0, 6.0)
    """

    @wraps(f, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        value, aux, gradients = _gradient("value_and_grad", f, argnums, has_aux, args, kwargs)
        return ((value, aux) if has_aux else value), gradients

    return both


def jvp(
    f: Function, /, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """The Jacobian-vector product: `f` and its directional derivative, in forward mode.

    Args:
        primals: A tuple or list of the arguments of `f`.
        tangents: The direction: one tree for each primal, with its structure and shapes.
        has_aux: If true, `f` returns `(result, aux)`, and `aux` is not differentiated.

    Returns:
        `(result, tangent)`, where the tangent is a tree like the result. With `has_aux`,
        `(result, tangent, aux)`.

    Raises:
        TypeError: If a primal holds integers, or there is not one tangent for each primal.
        ValueError: If a tangent's shape is not its primal's.

    >>> pb.jvp(lambda x, y: x * y, (2.0, 5.0), (1.0, 0.0))[1].item()
    5.0
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples, with one item for each argument")
    d = Differentiated("jvp", f, primals, has_aux, tangents)
    seeds = d.tangent_seeds(tangents)
    program = jvp_program(d.program, present(spread(seeds, d.active)), d.pad_mask([True] * d.count))
    inputs = [*d.nodes, *filter(None, seeds)]
    result, aux, tangents_out = d.finish(d.call(d.with_supports(program), inputs))
    derivative = rebuild(d.structure, map(wrap, tangents_out))
    return (result, give_sparsities(FlatTree(result).sparsities, derivative), aux)[: 2 + has_aux]


def _run_primal_half(
    d: Differentiated, joint: Program
) -> tuple[Any, Any, Callable[[Sequence[Node | None]], list[Tensor]]]:
    """Run the primal half of a derivative program now, and keep the linear half for later."""
    first, second = guard_replay(d.with_supports(joint), len(d.nodes), len(d.program.outputs))
    result, aux, nodes = d.finish(d.call(first, d.nodes))
    residuals = list(map(wrap, nodes))  # as tensors, so that a later trace captures them
    d.nodes, d.sources, d.modules = [], [], []

    def linear(given: Sequence[Node | None]) -> list[Tensor]:
        types = second.inputs[len(residuals) :]
        nodes = [
            node or full(shape, 0, dtype) for node, (shape, dtype) in zip(given, types, strict=True)
        ]
        return list(map(wrap, d.call(second, [*map(read, residuals), *nodes])))

    return result, aux, linear


def linearize(f: Function, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate `f` once, for any number of Jacobian-vector products at that point.

    Returns:
        `(result, pushforward)`, or with `has_aux`, `(result, pushforward, aux)`.
        `pushforward(*tangents)` returns the tangent that `jvp` would, without running `f` again.

    >>> value, slope = pb.linearize(lambda x: x * x, 3.0)
    >>> slope(0.5).item()
    3.0
    """
    d = Differentiated("linearize", f, primals, has_aux)
    result, aux, linear = _run_primal_half(
        d, jvp_program(d.program, d.active, d.pad_mask([True] * d.count))
    )

    sparsities = FlatTree(result).sparsities

    def pushforward(*tangents: Any) -> Any:
        return give_sparsities(sparsities, rebuild(d.structure, linear(d.tangent_seeds(tangents))))

    return (result, pushforward, aux)[: 2 + has_aux]


def vjp(f: Function, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The vector-Jacobian product: `f(*primals)` and its pullback, in reverse mode.

    Args:
        *primals: The arguments of `f`, all of which are differentiated.
        has_aux: If true, `f` returns `(result, aux)`, and `aux` is not differentiated.

    Returns:
        `(result, pullback)`, or with `has_aux`, `(result, pullback, aux)`. `pullback(cotangent)`
        takes a tree like the result, applies the adjoint (the conjugate transpose) of the Jacobian,
        and returns a tuple with one cotangent for each primal.

    Raises:
        TypeError: If a primal holds integers or booleans.
        ValueError: From `pullback`, if a cotangent's shape is not its result's.

    >>> value, pullback = pb.vjp(lambda x: x * x, pb.asarray([1.0, 2.0]))
    >>> pullback(pb.ones(2))[0].tolist()
    [2.0, 4.0]
    """
    d = Differentiated("vjp", f, primals, has_aux)
    smooth = [dtype in INEXACT for _, dtype in d.types]
    result, aux, linear = _run_primal_half(d, vjp_program(d.program, d.active, d.pad_mask(smooth)))
    sparsities = FlatTree(result).sparsities

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        leaves = match_leaves(d.structure, check_sparsities("vjp", sparsities, cotangent), "vjp")
        leaves = payloads("vjp: a cotangent", patterns(d.structure), leaves, project=True)
        seeds = d.seeds("cotangent", leaves, d.types)
        return d.gradients(linear(select_masked(seeds, smooth)))

    return (result, pullback, aux)[: 2 + has_aux]


def linear_transpose(f: Function, /, *primals: Any) -> Function:
    """The transpose of a linear function. Unlike `vjp`, it does not conjugate.

    Args:
        *primals: Example arguments of `f`. Only their shapes and dtypes are used.

    Returns:
        A function from a tree like the result of `f` to a tuple like `primals`.

    Raises:
        TypeError: If `f` is not linear, takes integers, or assigns to a tensor.

    >>> pb.linear_transpose(lambda x: 2 * pb.sum(x), pb.zeros(2))(1.0)[0].tolist()
    [2.0, 2.0]
    """
    name, flat = "linear_transpose", FlatTree(primals, is_numeric)
    inputs = [placeholder(*primal_of(x).type) for x in flat.leaves]
    trace = Trace(
        name,
        lambda given: f(*given),
        [flat.structure],
        inputs,
        [None] * len(inputs),
        is_result=is_numeric,
    )
    if trace.written or any(x.dtype not in INEXACT for x in inputs):
        raise TypeError(f"{name}: the function must take floating types, and write to nothing")
    check_linear(trace.program, len(inputs))
    captured, types = list(map(wrap, trace.read_captured())), trace.program.results

    def apply(nodes: list[Node]) -> list[Node]:
        given, seeds = cut(nodes, len(captured))
        outputs = inline_calls(trace.program).apply(*inputs, *given)
        parts = transpose(inputs, outputs, list(map(conjugate, seeds)))
        return list(map(conjugate, map(or_zeros, parts, inputs)))

    program = Program.build([*trace.program.inputs[len(inputs) :], *types], apply)
    program = with_supports(program, (False,) * len(captured) + (True,) * len(types))

    def transposed(cotangent: Any) -> Any:
        leaves = match_leaves(trace.structure, cotangent, name)
        seeds = [node_of(x, dtype) for x, (_, dtype) in zip(leaves, types, strict=True)]
        if (given := types_of(seeds)) != list(types):
            actual, wanted = describe(tuple(given), None), describe(types, None)
            raise ValueError(f"{name}: the cotangent is {actual}, not {wanted}")
        return rebuild(
            flat.structure, map(wrap, call_on_tape(program, [*map(read, captured), *seeds]))
        )

    return transposed


def stop_gradient(x: Any) -> Any:
    """The same tensor, or tree of tensors, with no derivative.

    >>> pb.grad(lambda x: x * pb.stop_gradient(x))(3.0).item()
    3.0
    """
    if type(x) is Tensor and called_by_user(1):
        return link(x.detach(), x, DETACHED)
    refuse_hidden("stop_gradient", flat := FlatTree(x, is_numeric))
    return rebuild(flat.structure, [wrap(detach_node(node_of(leaf))) for leaf in flat.leaves])
