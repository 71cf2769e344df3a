"""`pb.script`."""

import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

from pullback._tensor.scope import tracing
from pullback._tensor.trees import FlatTree, rebuild
from pullback._tracing.boundary import Trace, trace_closure
from pullback._tracing.jit import Jitted
from pullback._tracing.script.arrays import bind_methods
from pullback._tracing.script.calls import HOOKS, call_translated, resolve
from pullback._tracing.script.loops import demote
from pullback._tracing.script.reading import SourceError
from pullback._tracing.script.rewriting import is_translated, translate
from pullback._tracing.script.state import Attempt, Retrace, Site, Untranslatable, current
from pullback._tracing.script.values import Traced, to_tensor

F = TypeVar("F", bound=Callable[..., Any])
bind_methods()


class Script:
    def __init__(self, f: Callable[..., Any]) -> None:
        update_wrapper(self, f, updated=())
        self.py_func = f
        self._jitted = Jitted(partial(_run, f))
        if isinstance(f, FunctionType) and not is_translated(f):
            try:
                translate(f, HOOKS)
            except SourceError as error:
                raise TypeError(f"script: cannot read `{f.__qualname__}`: {error}") from None

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (script, (self.py_func,))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.attempt:
            return call_translated(self.py_func, *args, **kwargs)
        is_traced = tracing.scope and tracing.scope.abstract()
        return _run(self.py_func, *args, **kwargs) if is_traced else self._jitted(*args, **kwargs)


def _run(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Trace `f` until each of its loops has a way that works, and add that to the outer trace."""
    sites: dict[Any, Site] = {}
    while True:
        current.attempt = attempt = Attempt(sites)
        try:
            trace, places = _attempt(attempt, f, args, kwargs)
            break
        except Retrace:
            attempt.undo_effects()
        except BaseException as error:
            attempt.undo_effects()
            raise _explain(error) from None
        finally:
            current.attempt = None
    outputs = trace.program.apply(*trace.read_captured())
    trace.write_back(outputs, ())
    result, values = trace.result(outputs)
    for place, value in zip(places, values, strict=True):
        place.set(value)
    return result


def _attempt(attempt: Attempt, f: Any, args: Any, kwargs: Any) -> tuple[Trace, list[Any]]:
    places: list[Any] = []

    def run() -> Any:
        try:
            is_function = isinstance(f, FunctionType) and not is_translated(f)
            result = (translate(f, HOOKS) if is_function else resolve(f))(*args, **kwargs)
            for _, value in attempt.lifted.values():
                if value.storage.born == 0 and value.storage.stale:  # the caller can read it
                    raise value.storage.stale
            places.extend(attempt.list_exported())
            flat = FlatTree(
                (result, [x.get() for x in places]), is_leaf=lambda x: isinstance(x, Traced)
            )
            return rebuild(flat.structure, map(to_tensor, flat.leaves))
        except Untranslatable as error:
            demote(() if error.is_final else error.sites, error, error.can_peel)
            raise

    trace = trace_closure("script", run)
    if attempt.is_abandoned:  # a bare `except` has swallowed the request
        raise Retrace
    return trace, places


def _explain(error: BaseException) -> BaseException:
    """If a loop cannot be unrolled, the cause is what kept it from being native."""
    seen = set()
    while isinstance(error, Untranslatable) and error.unrolls and error.unrolls not in seen:
        seen.add(error.unrolls)
        error = error.unrolls.error or error
    if not isinstance(error, Untranslatable):
        return error
    new = TypeError(*error.args).with_traceback(error.__traceback__)
    for note in getattr(error, "__notes__", ()):
        new.add_note(note)
    return new


def script(f: F, /) -> F:
    """Compile plain Python and NumPy, with its loops and branches.

    It reads the source of `f`, and of your own functions that `f` calls. `for`, `while` and `if`
    become native control flow, which may depend on values. See docs/script.md.

    Returns:
        A jitted function whose result is Python's, to rounding. It takes arrays or tensors, writes
        to them as `f` does, and returns tensors. It works under every transformation.

    Raises:
        TypeError: If the source cannot be read, or at a call, if a construct cannot be translated.
            The message names the line.

    >>> @pb.script
    ... def collatz(n):
    ...     steps = 0
    ...     while n != 1:
    ...         n = n // 2 if n % 2 == 0 else 3 * n + 1
    ...         steps += 1
    ...     return steps
    >>> collatz(pb.asarray(27)).item()
    111
    """
    if not callable(f):
        raise TypeError(f"script: expected a function, not {type(f).__name__}")
    return cast(F, Script(f))
