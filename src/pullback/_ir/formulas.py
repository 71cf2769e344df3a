"""Working with many sizes at once: finding names from shapes, and evaluating sizes quickly."""

import marshal
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from pullback._ir.sizes import NO_SIZES, Dim, Name, Size, Sizes, divide_sizes, names_in, substitute
from pullback._support.dtypes import Array, int64


def solve(pairs: Iterable[tuple[Dim, Dim]], known: Sizes = NO_SIZES) -> dict[Name, Dim]:
    """Values for the names, from sizes such as `n` or `2*n + 1` and what each should equal.

    It does not check that they all do.
    """
    found, linear = dict(known), []
    for size, value in pairs:
        if type(size) is Size and type(size.atom) is Name:
            found.setdefault(size.atom, value)
        elif type(size) is Size:
            linear.append((size, value))
    for size, value in linear:
        if len(unknown := size.names - found.keys()) == 1:
            (name,) = unknown
            factor, rest = divide_sizes(substitute(size, found), name.size)
            if type(factor) is type(rest) is int and factor:
                found[name] = (value - rest) // factor
    return found


def offsets(loops: Sequence[tuple[int, int]]) -> Array:
    """The offset of each iteration of nested loops, given each loop's stride and extent."""
    steps = (np.arange(extent, dtype=int64) * stride for stride, extent in loops)
    return np.ravel(reduce(np.add.outer, steps))


class Evaluator:
    """`substitute` compiled to Python, for tuples of sizes that are evaluated repeatedly.

    Beside the result it returns all intermediate values, which addresses in the result may point
    into. It pickles as its code and the objects that the code uses.
    """

    def __init__(self, sizes: tuple[Any, ...]) -> None:
        if names_in(sizes):
            source, objects = _generate_source(sizes)
            self.__setstate__((marshal.dumps(compile(source, "<sizes>", "exec")), objects))
        else:
            self.__setstate__((None, sizes))

    def __getstate__(self) -> tuple[bytes | None, Any]:
        return self._state

    def __setstate__(self, state: tuple[bytes | None, Any]) -> None:
        self._state, (code, objects) = state, state
        self._evaluate: Callable[[Sizes], tuple[Any, Any]] = lambda _: (objects, ())
        if code:
            exec(marshal.loads(code), scope := dict(objects))
            self._evaluate = scope["evaluate"]

    def __call__(self, sizes: Sizes) -> tuple[Any, Any]:
        return self._evaluate(sizes)


def _generate_source(sizes: tuple[Any, ...]) -> tuple[str, dict[str, Any]]:
    """The source of a function `evaluate`, and the objects that it mentions."""
    lines: list[str] = []
    objects: dict[str, Any] = {}
    variables: dict[Any, str] = {}

    def spell(value: Any) -> str:
        if type(value) is int:
            return str(value)
        if type(value) is tuple:
            return f"({''.join(f'{spell(item)}, ' for item in value)})"
        if type(value) is Size:
            if atom := value.atom:
                return variable(atom)
            terms = value.terms.items()
            return " + ".join("*".join([str(c), *map(variable, term)]) for term, c in terms)
        objects[label := f"object{len(objects)}"] = value
        return label

    def variable(atom: Any) -> str:
        if atom not in variables:
            named = type(atom) is Name
            formula = f"given[{spell(atom)}]" if named else spell(atom.function) + spell(atom.args)
            variables[atom] = f"atom{len(variables)}"
            lines.append(f"{variables[atom]} = {formula}")
        return variables[atom]

    result = spell(sizes)
    lines.append(f"return {result}, [{', '.join(variables.values())}]")
    return "\n    ".join(["def evaluate(given):", *lines]), objects
