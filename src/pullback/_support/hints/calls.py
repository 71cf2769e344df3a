"""Hints for calls that fail: unknown keywords, and arguments in another library's order.

Python rejects a keyword before the function runs, and so there are three ways to get a say:

- A decorator that is there anyway catches the `TypeError` and calls `explain_call`, at no cost.
- An operation takes `**foreign`, which its public signature hides, and calls `refuse_keywords`.
  That costs half as much as two hidden named parameters, and a tenth as much as a wrapper.
  `*surplus` does the same where PyTorch takes by position what we take by name.
- What is called once to set things up, such as `jit` or a constructor, is wrapped `with_hints`.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from types import FunctionType
from typing import Any, NoReturn, TypeVar, cast

from pullback._support.hints.table import Hint, add_hints, explain, find_hints, find_path

F = TypeVar("F", bound=Callable[..., Any])
Parameters = Mapping[str, inspect.Parameter]
_HIDDEN = frozenset(["surplus", "foreign"])


class Unexpected:
    """The type of `*surplus` and `**foreign`. No value has it, so type checkers flag any."""


def _find_keywords(parameters: Parameters) -> list[str]:
    by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [name for name, x in parameters.items() if x.kind in by_name and name != "self"]


def _advise_keyword(function: str, keyword: str, known: list[str]) -> Iterator[Hint | str]:
    """The best advice comes first: a row for this very function, a new name, any other row."""
    hints = find_hints(f"{keyword}=")
    others = [hint for hint in hints if hint.tag.endswith("=")]
    yield from (hint for hint in others if find_path(hint)[-1] == function)
    for hint in hints:
        if (ours := hint.tag.partition("=")[2]) in known:
            yield f"Write {ours}= instead of {keyword}=."
    yield from others
    yield f"Its keywords are {', '.join(known)}." if known else "It takes no keywords."


def explain_keywords(function: str, parameters: Parameters, given: Iterable[str]) -> str | None:
    """What to write for the keywords that are not among the parameters, if there are any."""
    known = _find_keywords(parameters)
    unknown = [keyword for keyword in given if keyword not in known]
    if not unknown or any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        return None
    problem = f"{function}() got an unexpected keyword argument {unknown[0]!r}"
    return add_hints(problem, (next(_advise_keyword(function, x, known)) for x in unknown))


def refuse_keywords(f: Callable[..., Any], foreign: Iterable[str]) -> NoReturn:
    """Raise for the `**foreign` of `f`, or if that is empty, for its `*surplus`."""
    parameters = inspect.signature(f).parameters
    named = ", ".join(f"{name}=" for name, x in parameters.items() if x.kind is x.KEYWORD_ONLY)
    surplus = f"{f.__name__}: too many positional arguments. Pass these by name: {named}"
    raise TypeError(explain_keywords(f.__name__, parameters, foreign) or surplus)


def explain_call(
    error: TypeError, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Reword the error of `f(*args, **kwargs)`, if the arguments do not suit the signature."""
    signature = inspect.signature(f)
    name = type(args[0]).__name__ if f.__name__ == "__init__" else f.__name__
    try:
        size = signature.bind_partial(*args).arguments.get("dtype")
        problem = f"{name}: {size} is not a data type" if isinstance(size, int) else None
    except TypeError:
        problem = f"{name}: too many positional arguments"
    keywords = explain_keywords(name, signature.parameters, kwargs)
    if problem and find_hints(f"{name}()"):
        error.args = ("\n".join(filter(None, [explain(problem, f"{name}()"), keywords])),)
    elif keywords:
        error.args = (keywords,)


def with_hints(f: F) -> F:
    """`f`, whose calls are explained if they fail. This costs a frame: it is not for operations."""

    @wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return f(*args, **kwargs)
        except TypeError as error:
            explain_call(error, f, args, kwargs)
            raise

    return cast(F, call)


def hide_foreign(f: object) -> None:
    """Take `*surplus` and `**foreign` out of the public signature of a function that has them."""
    if isinstance(f, FunctionType) and not _HIDDEN.isdisjoint(f.__annotations__):
        signature = inspect.signature(f)
        kept = [x for x in signature.parameters.values() if x.name not in _HIDDEN]
        vars(f)["__signature__"] = signature.replace(parameters=kept)
        f.__annotations__ = {k: x for k, x in f.__annotations__.items() if k not in _HIDDEN}
