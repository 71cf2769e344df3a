"""The tape style. There is no separate tape: taped nodes just keep their inputs."""

import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from pullback._control.structural_zeros import with_supports
from pullback._ir.node import DATA, PICK, SPENT, TAPED, Node, describe, walk
from pullback._ir.program import Program
from pullback._primitives.arithmetic import add, cast
from pullback._primitives.higher_order import (
    call,
    find_active_inputs,
    find_active_outputs,
    has_jitted_call,
)
from pullback._primitives.masks import select_masked
from pullback._primitives.views import full
from pullback._support.dtypes import HALF, INEXACT, KIND, float32
from pullback._support.options import options
from pullback._tensor.conversion import node_of
from pullback._tensor.data_sizes import resolve_sizes
from pullback._tensor.degeneracy.guard import vjp_program
from pullback._tensor.effects import call_in_order
from pullback._tensor.failures import raise_errors_of
from pullback._tensor.parameter import Parameter
from pullback._tensor.scope import TapeLeaf, detach_node, on_tape, read, tracing
from pullback._tensor.tensor import Tensor, wrap


class _Latest(threading.local):
    leaves: Sequence[weakref.ref[Tensor]] = ()  # those that the latest `backward` reached


latest = _Latest()
_generation = 1


def start_generation() -> None:
    """Tensors that join the tape from now on count as younger than those that are on it."""
    global _generation
    _generation += 1


def join_tape(x: Tensor) -> None:
    x._taped, x._node = _generation, on_tape(x, x._node)


class no_grad:  # noqa: N801 (it reads as a function)
    """Within this block or decorated function, operations pass no derivative on.

    >>> x = pb.ones(2).requires_grad_()
    >>> with pb.no_grad():
    ...     (x * 2).requires_grad
    False
    """

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(tracing.no_grad)
        tracing.no_grad = True

    def __exit__(self, *error: object) -> None:
        tracing.no_grad = self._before.pop()

    def __call__(self, f: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(f)
        def without_derivatives(*args: Any, **kwargs: Any) -> Any:
            with no_grad():
                return f(*args, **kwargs)

        @wraps(f)
        def run_generator(*args: Any, **kwargs: Any) -> Any:
            """A generator's body runs when it is resumed, and its caller's code in between."""
            generator, sent = f(*args, **kwargs), None
            resume = generator.send
            while True:
                try:
                    with no_grad():
                        value = resume(sent)
                except StopIteration as end:
                    return end.value
                try:
                    sent, resume = (yield value), generator.send
                except BaseException as error:
                    sent, resume = error, generator.throw

        return run_generator if inspect.isgeneratorfunction(f) else without_derivatives


def _refuse_in_trace(operation: str) -> None:
    if scope := tracing.scope:
        raise RuntimeError(
            f"{operation}: the tape does not work inside {scope.name}; use pb.grad there"
        )


def set_requires_grad(x: Tensor, wanted: bool) -> None:
    if wanted:
        _refuse_in_trace("requires_grad_")
        if x.dtype not in INEXACT:
            raise TypeError(f"requires_grad_: a tensor of type {x.dtype} has no derivative")
    if isinstance(x, Parameter):
        x._frozen = not wanted
        options.touch()
    if wanted and not x._node.flags & TAPED:
        join_tape(x)
    elif not wanted and x._scope is None:
        x._taped, x._node = 0, detach_node(x._node)


def call_on_tape(program: Program, inputs: Sequence[Node], jitted: bool = False) -> list[Node]:
    """Call `program` as one node, which is compiled if anything in it was jitted."""
    return call(resolve_sizes(program, inputs), inputs, jitted or has_jitted_call(program))


def _seed(root: Node, gradient: Any) -> Node:
    if gradient is not None:
        seed = node_of(gradient, root.dtype)
        if seed.shape != root.shape:
            raise ValueError(f"backward: the gradient has shape {seed.shape}, not {root.shape}")
        return seed
    if root.size != 1 or KIND[root.dtype] != "f":
        raise TypeError(
            f"backward: needs a gradient, since {describe(*root.type)} is not one real number"
        )
    return full(root.shape, 1, root.dtype)


def backward(y: Tensor, gradient: Any, retain_graph: bool) -> None:
    _refuse_in_trace("backward")
    read(y)
    root = y._node
    if not root.flags & (TAPED | SPENT):
        raise RuntimeError("backward: this tensor depends on none that called requires_grad_()")
    seed = _seed(root, gradient)
    order = walk([root], _ends_tape)
    inputs = [node for node in order if _ends_tape(node)]
    inner = [node for node in order if not _ends_tape(node)]
    program = Program.of(inputs, [root], order)
    if find_active_outputs(program, tuple(map(_is_spent, inputs)))[0]:
        raise RuntimeError(
            "backward: this tape has been freed; pass retain_graph=True to go through it twice"
        )
    pairs = zip(inputs, find_active_inputs(program), strict=True)
    active = tuple(isinstance(node, TapeLeaf) and reached for node, reached in pairs)
    operands = [x.inputs[0] if isinstance(x, TapeLeaf) else detach_node(x) for x in (*inputs, seed)]
    seeds = (*[False] * len(inputs), gradient is not None)
    adjoint = with_supports(vjp_program(program, active, (True,)), seeds)
    value, *gradients = call_in_order(call, adjoint, operands, has_jitted_call(program))
    raise_errors_of(gradients)  # or one bad batch would spoil what the others have added up
    for leaf, part in zip(select_masked(inputs, active), gradients, strict=True):
        assert isinstance(leaf, TapeLeaf)
        if (owner := leaf.owner()) is not None:
            owner.grad = wrap(part) if owner.grad is None else _add_to_grad(owner.grad, part)
    latest.leaves = [leaf.owner for leaf in inputs if isinstance(leaf, TapeLeaf)]
    if not retain_graph:
        _free(inner)
        if inner and root.value is None:  # the backward pass computes the value anyway
            value.flags, y._node = SPENT, value


def _add_to_grad(grad: Tensor, part: Node) -> Tensor:
    """A gradient of a half type remembers its float32 sum, for as long as nothing changes it."""
    node = read(grad)
    if part.dtype not in HALF:
        return wrap(add(node, part))
    rounded, exact = getattr(grad, "_total", (None, None))
    total = add(exact if rounded is node else cast(node, float32), cast(part, float32))
    grad = wrap(cast(total, part.dtype))
    grad._total = grad._node, total
    return grad


def _is_spent(node: Node) -> bool:
    """Whether its history has been freed, perhaps on the way back from another result."""
    if node.op is PICK and node.flags & TAPED and not node.inputs[0].flags & TAPED:
        return True
    return bool(node.flags & SPENT and not node.flags & TAPED)


def _ends_tape(node: Node) -> bool:
    return isinstance(node, TapeLeaf) or not node.flags & TAPED or _is_spent(node)


def _free(nodes: list[Node]) -> None:
    for node in nodes:
        node.flags = node.flags & ~TAPED | SPENT
        if node.value is not None:
            node.op, node.inputs, node.params = DATA, (), ()
