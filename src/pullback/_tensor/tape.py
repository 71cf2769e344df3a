"""The tape style. There is no separate tape: taped nodes just keep their inputs."""

import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from pullback._ir.node import TAPED, Node
from pullback._ir.program import Program
from pullback._primitives.higher_order import call, has_jitted_call
from pullback._support.dtypes import INEXACT
from pullback._support.options import options
from pullback._tensor.data_sizes import resolve_sizes
from pullback._tensor.parameter import Parameter
from pullback._tensor.scope import (
    Scope,
    detach_node,
    find_tape,
    identity,
    on_tape,
    original,
    tracing,
)
from pullback._tensor.tensor import Tensor, peek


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

    It holds in this thread. Use it for inference, and to update a tensor that is on the tape.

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


def set_requires_grad(x: Tensor, wanted: bool) -> None:
    if wanted and x.dtype not in INEXACT:
        raise TypeError(f"requires_grad_: a tensor of type {x.dtype} has no derivative")
    node, scope = peek(x), tracing.scope
    if tape := find_tape("requires_grad_" if wanted else None):
        tape.note_mode(x)
    if isinstance(x, Parameter) and x._frozen == wanted:
        x._frozen = not wanted
        original(x)._frozen = x._frozen if tape else original(x)._frozen
        options.touch()
    if scope and tape is scope.tape is not None:
        if wanted != bool(node.flags & TAPED):
            original(x)._taped = _generation if wanted else 0
            _rename(scope, x, on_tape(x, node) if wanted else detach_node(node))
    elif wanted and not node.flags & TAPED:
        join_tape(x)
    elif not wanted and x._scope is None and not tape:
        x._taped, x._node = 0, detach_node(x._node)


def _rename(scope: Scope, x: Tensor, node: Node) -> None:
    """Give `x` another node of the same value, which is no write."""
    if identity(x) in scope.latest:
        scope.latest[identity(x)] = node
    for alias in scope.aliases.get(identity(x), [x]):
        alias._node = node


def call_on_tape(program: Program, inputs: Sequence[Node], jitted: bool = False) -> list[Node]:
    """Call `program` as one node, which is compiled if anything in it was jitted."""
    return call(resolve_sizes(program, inputs), inputs, jitted or has_jitted_call(program))
