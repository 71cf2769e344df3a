"""`debug_print`, and errors that a program raises whether or not its results depend on them.

Each assigns to one tensor, a token. So every transformation carries that as state, and can neither
drop nor reorder them. A backward pass needs no token, and so repeats none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, constant, data
from pullback._ir.source import Source, attributed_to
from pullback._primitives.arithmetic import add, stop_gradient
from pullback._primitives.indexing import Failure, check_index
from pullback._primitives.opaque import Use
from pullback._support.dtypes import bool_, int64
from pullback._tensor.conversion import node_of
from pullback._tensor.evaluation import evaluate
from pullback._tensor.scope import assign, read, rebind, tracing
from pullback._tensor.symint import Real, SymInt
from pullback._tensor.tensor import Tally, Tensor, wrap
from pullback._tensor.trees import FlatTree, Static, is_array, rebuild
from pullback._tracing.callback import Callback, HostFunction


class _Print(Callback):
    """Its inputs are the token, whether to print, and the values."""

    gate, smooth = 1, False


class PrintToken(Tally):
    """What is assigned to it outside a trace is computed at once."""

    __slots__ = ()
    _intercepts = True

    def _intercept(self, node: Node) -> None:
        if tracing.scope:
            return rebind(self, node)
        return evaluate([node])


_PRINT = _Print("print")
_token = wrap(data(constant(0, int64).value), PrintToken)
_token._scope = None


def print_later(show: Callable[..., None], values: Sequence[Tensor]) -> None:
    """Call `show` with the arrays of `values`, each time that the program gets here."""
    if not tracing.scope:
        return show(*(np.asarray(x.detach()) for x in values))

    def run(token: Any, is_live: Any, *arrays: Any) -> Any:
        if is_live:
            show(*arrays)
        return token

    inputs = [read(_token), constant(True, bool_), *(stop_gradient(read(x)) for x in values)]
    arguments, result = FlatTree(tuple(range(len(inputs)))).structure, FlatTree(0).structure
    code = HostFunction(Static(run), "print", arguments, result, (int64,))
    return assign(_token, *_PRINT(*inputs, params=tuple(Use(code, (), ((),)))))


def fail_here(failure: Failure, source: Source) -> None:
    """Raise when the program gets here."""
    with attributed_to(source):
        assign(_token, add(read(_token), check_index.bind((constant(1, int64),), (1, 0, failure))))


def debug_print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `fmt.format(*args, **kwargs)` when the program runs, with the values of tensors.

    It prints in the program's order, under every transformation: once for each step of a loop, and
    for each element of a `vmap`, and not again in a backward pass.

    >>> def square(x):
    ...     pb.debug_print("x is {:.1f}", x)
    ...     return x * x
    >>> _ = pb.jit(pb.grad(square))(pb.asarray(3.0))
    x is 3.0
    """
    if not isinstance(fmt, str):
        raise TypeError(f"debug_print: the first argument is a format, not {type(fmt).__name__}")
    flat = FlatTree((args, kwargs), lambda x: is_array(x) or type(x) in (SymInt, Real), whole=True)

    def show(*arrays: Any) -> None:
        positional, named = rebuild(flat.structure, (x[()] for x in arrays))
        print(fmt.format(*positional, **named), flush=True)

    print_later(show, [wrap(node_of(x)) for x in flat.leaves])
