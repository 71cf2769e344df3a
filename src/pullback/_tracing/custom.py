"""`checkpoint`, `custom_jvp` and `custom_vjp`."""

import inspect
from collections.abc import Callable, Sequence
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any

from pullback._control.custom import CHECKPOINT, CUSTOM_JVP, CUSTOM_VJP, Custom
from pullback._ir.node import TAPED
from pullback._ir.program import emit
from pullback._tensor.scope import read, tracing
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import FlatTree, Static
from pullback._tracing.boundary import trace_closure
from pullback._tracing.payloads import check_sparsities, give_sparsities
from pullback._tracing.rules import WithRule, call_with_rule

Function = Callable[..., Any]


def checkpoint(f: Function, /) -> Function:
    """Save memory in reverse mode: recompute `f`'s intermediate values instead of keeping them.

    Returns:
        A function with the results and derivatives of `f`. Its writes to state happen once, and its
        random samples are replayed.

    >>> pb.grad(pb.checkpoint(lambda x: x * x * x))(2.0).item()
    12.0
    """

    @wraps(f, updated=())
    def run_checkpoint(*args: Any, **kwargs: Any) -> Any:
        trace = trace_closure("checkpoint", lambda: f(*args, **kwargs), concrete=True)
        outputs = emit(CHECKPOINT, trace.read_captured(), trace.program)
        trace.write_back(outputs, ())
        return trace.result(outputs)

    return run_checkpoint


def _is_taped(tree: Any) -> bool:
    return any(isinstance(x, Tensor) and read(x).flags & TAPED for x in FlatTree(tree).leaves)


class _CustomFunction:
    _primitive: Custom

    def __init__(self, f: Function, /, nondiff_argnums: Sequence[int] = ()) -> None:
        update_wrapper(self, f, updated=())
        self._f, self._nondiff_argnums = f, tuple(sorted(set(nondiff_argnums)))
        self._name = getattr(f, "__name__", repr(f))
        self._rules: tuple[Function, ...] = ()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not tracing.scope and not _is_taped((args, kwargs)):
            return self._f(*args, **kwargs)
        if not self._rules:
            raise TypeError(f"{self._primitive.name}: {self._name} has not been given its rule")
        args = self._positional(args, kwargs)
        fixed = tuple(args[place] for place in self._nondiff_argnums)
        ruled = WithRule(
            self._primitive,
            self._name,
            getattr(self._f, "__code__", self._f),
            (self, Static(fixed)),
            lambda varied: self._f(*self._merge_arguments(fixed, varied)),
            lambda varied, seeds: self._derivative(fixed, varied, seeds),
        )
        varied = tuple(x for place, x in enumerate(args) if place not in self._nondiff_argnums)
        return call_with_rule(ruled, varied)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        title = f"{self._primitive.name}: {self._name}"
        if kwargs or getattr(self._f, "__defaults__", None):
            bound = inspect.signature(self._f).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{title} cannot take keyword-only arguments")
            args = bound.args
        if not all(0 <= place < len(args) for place in self._nondiff_argnums):
            raise TypeError(
                f"{title} has nondiff_argnums={self._nondiff_argnums}, but {len(args)} arguments"
            )
        return args

    def _merge_arguments(self, fixed: Sequence[Any], varied: Sequence[Any]) -> list[Any]:
        arguments = list(varied)
        for place, value in zip(self._nondiff_argnums, fixed, strict=True):
            arguments.insert(place, value)
        return arguments

    def _derivative(self, fixed: Sequence[Any], primals: Any, seeds: Any) -> Any:
        """The function's result, and the derivative that the rule makes of the seeds."""
        raise NotImplementedError

    def _check_patterns(self, primal: Any, derivative: Any) -> Any:
        return check_sparsities(self._name, FlatTree(primal).sparsities, derivative)

    def _pair(self, result: Any, needed: str) -> Any:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{self._primitive.name}: the rule of {self._name} must return {needed}"
            )
        return result


class custom_jvp(_CustomFunction):  # noqa: N801 (it reads as a function)
    """A function with its own forward derivative, from which reverse mode follows.

    Decorate the function, and then give it its rule with `defjvp`. The rule holds at every order.

    Args:
        nondiff_argnums: The positions of arguments that are not differentiated. The rule gets them
            first.

    Raises:
        TypeError: If it is called in a transformation before it has a rule.

    >>> @pb.custom_jvp
    ... def rounded(x):
    ...     return pb.round(x)
    >>> @rounded.defjvp
    ... def _(primals, tangents):
    ...     return rounded(primals[0]), tangents[0]
    >>> pb.grad(lambda x: rounded(x) ** 2)(2.8).item()
    6.0
    """

    _primitive = CUSTOM_JVP

    def defjvp(self, jvp: Function) -> Function:
        """Set the rule. It can be used as a decorator.

        Args:
            jvp: `jvp(primals, tangents)` gets two tuples with an item for each argument, and
                returns `(result, tangent)`. The tangent must be linear in `tangents`.
        """
        self._rules = (jvp,)
        return jvp

    def _derivative(self, fixed: Sequence[Any], primals: Any, seeds: Any) -> Any:
        give_sparsities(FlatTree(primals).sparsities, seeds)
        result, tangent = self._pair(self._rules[0](*fixed, primals, seeds), "(result, tangent)")
        return result, self._check_patterns(result, tangent)


class custom_vjp(_CustomFunction):  # noqa: N801 (it reads as a function)
    """A function with its own reverse derivative. For complex numbers, that is the adjoint.

    Decorate the function, and then give it its rule with `defvjp`. The rule holds at every order.

    Args:
        nondiff_argnums: The positions of arguments that are not differentiated. `bwd` gets them
            first.

    Raises:
        TypeError: If it is called in a transformation before it has a rule.

    >>> @pb.custom_vjp
    ... def clip_gradient(x):
    ...     return x
    >>> clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (pb.clip(g, -1, 1),))
    >>> pb.grad(lambda x: 5 * clip_gradient(x))(2.0).item()
    1.0
    """

    _primitive = CUSTOM_VJP

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the rule.

        Args:
            fwd: `fwd(*args)` returns `(result, residuals)`. The residuals are any tree.
            bwd: `bwd(residuals, cotangent)` returns a tuple with a cotangent, or None for zero, for
                each differentiated argument.
        """
        self._rules = fwd, bwd

    def _derivative(self, fixed: Sequence[Any], primals: Any, seeds: Any) -> Any:
        forward, backward = self._rules
        result, residuals = self._pair(
            forward(*self._merge_arguments(fixed, primals)), "(result, residuals)"
        )
        cotangents = backward(
            *fixed, residuals, give_sparsities(FlatTree(result).sparsities, seeds)
        )
        if not isinstance(cotangents, tuple | list) or len(cotangents) != len(primals):
            raise TypeError(
                f"custom_vjp: the rule of {self._name} must return a tuple of {len(primals)} "
                "cotangents"
            )
        return result, tuple(map(self._check_patterns, primals, cotangents))
