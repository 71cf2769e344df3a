"""Reading an equation, and matching its labels to the axes of the operands."""

import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.views import MAX_AXES

MAX_OPERANDS = 10_000
MAX_CHARACTERS = 1_000_000

Labels = tuple[int, ...]
Term = tuple[Hashable, ...]  # the labels of one tensor as the user gave them, `...` among them
_BLANKS = str.maketrans("", "", " \t\r\n")  # the other spaces of Unicode are labels like any


class Equation(NamedTuple):
    terms: tuple[Term, ...]
    output: Term | None  # None if it is implicit


class Network(NamedTuple):
    """An equation with one number for each axis. The axes of one number have the same size."""

    terms: tuple[Labels, ...]
    output: Labels
    sizes: tuple[Dim, ...]


def split_arguments(arguments: Sequence[Any]) -> tuple[str | Equation, Sequence[Any]]:
    """The equation and the operands, from either form of the call."""
    if arguments and isinstance(arguments[0], str):
        equation: str | Equation = arguments[0]
        operands = arguments[1:]
    else:
        operands = arguments[:-1:2]
        output = _parse_sublist(arguments[-1]) if operands and len(arguments) % 2 else None
        equation = Equation(tuple(map(_parse_sublist, arguments[1::2])), output)
    if not operands:
        raise ValueError("einsum: needs an equation and at least one operand")
    if len(operands) > MAX_OPERANDS:
        raise ValueError(f"einsum: {len(operands)} operands are over the limit of {MAX_OPERANDS}")
    return equation, operands


def _parse_sublist(labels: Any) -> Term:
    try:
        return _check_label_count(
            x if x is ... or isinstance(x, str) else operator.index(x) for x in labels
        )
    except TypeError:
        raise TypeError(
            "einsum: give an equation first, or follow each operand with a list of its labels, "
            f"which are integers, strings or `...`; got {labels!r:.80}"
        ) from None


def _check_label_count(labels: Iterable[Hashable]) -> Term:
    term = tuple(itertools.islice(labels, 2 * MAX_AXES))
    if len(term) == 2 * MAX_AXES:  # a shorter one gets an error that says more
        raise ValueError(f"einsum: a term has more axes than the limit of {MAX_AXES}")
    return term


def parse(text: str) -> Equation:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"einsum: the equation is over the limit of {MAX_CHARACTERS:,} characters")
    left, arrow, right = text.translate(_BLANKS).partition("->")
    if "," in right:
        raise ValueError(f"einsum: there is one output, but {right!r:.80} has a comma")
    return Equation(tuple(map(_term, left.split(","))), _term(right) if arrow else None)


def _term(text: str) -> Term:
    before, dots, after = text.partition("...")
    if stray := set(before + after) & set(".->"):
        raise ValueError(
            f"einsum: {min(stray)!r} is not a label, in {text!r:.80}; "
            "an equation has at most one '->', and a term at most one '...'"
        )
    return _check_label_count((*before, ..., *after) if dots else text)


def _format_term(term: Term) -> str:
    if all(x is ... or (isinstance(x, str) and len(x) == 1) for x in term):
        return repr("".join("..." if x is ... else str(x) for x in term))
    return str(list(term))


def _find_ellipsis_sizes(term: Term, shape: Shape, position: int) -> Shape:
    """The sizes that the ellipsis of `term` stands for."""
    named = len(term) - term.count(...)
    if named > len(shape) or (named < len(shape) and ... not in term):
        raise ValueError(
            f"einsum: {_format_term(term)} names {named} axes, but operand {position} has "
            f"shape {shape}"
        )
    start = term.index(...) if ... in term else 0
    return shape[start : start + len(shape) - named]


def _expand_ellipsis(term: Term, count: int) -> Term:
    """`term` with `count` labels for its ellipsis, numbered from the right as they broadcast."""
    if ... not in term:
        return term
    if term.count(...) > 1:
        raise ValueError(f"einsum: {_format_term(term)} has more than one ellipsis")
    at = term.index(...)
    return (*term[:at], *((..., n) for n in range(-count, 0)), *term[at + 1 :])


def _implicit(terms: Sequence[Term]) -> Term:
    counts = Counter(label for term in terms for label in term if label is not ...)
    once: list[Any] = [label for label, count in counts.items() if count == 1]
    return (..., *sorted(once, key=lambda label: (isinstance(label, str), label)))


def _sizes(terms: Sequence[Term], shapes: Sequence[Shape]) -> dict[Hashable, Dim]:
    sizes: dict[Hashable, Dim] = {}
    source: dict[Hashable, int] = {}
    for position, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        own: dict[Hashable, Dim] = {}
        for label, size in zip(term, shape, strict=True):
            if own.setdefault(label, size) != size:
                raise ValueError(
                    f"einsum: the label {label!r} is on axes of different sizes in operand "
                    f"{position}, of shape {shape}"
                )
            if sizes.get(label, 1) == 1:
                sizes[label], source[label] = size, position
            elif size not in (1, sizes[label]):
                raise ValueError(
                    f"einsum: the label {label!r} has size {sizes[label]} in operand "
                    f"{source[label]} and {size} in operand {position}: "
                    f"{shapes[source[label]]} and {shape}"
                )
    return sizes


def network_of(equation: Equation, shapes: Sequence[Shape]) -> Network:
    terms, output = equation
    if len(terms) != len(shapes):
        raise ValueError(
            f"einsum: the equation is for {len(terms)} operands, but the call has {len(shapes)}"
        )
    dotted = list(map(_find_ellipsis_sizes, terms, shapes, range(len(terms))))
    stack = broadcast_shapes("einsum", *dict.fromkeys(filter(None, dotted)))
    output = _implicit(terms) if output is None else output
    if stack and ... not in output:
        raise ValueError(
            f"einsum: the output {_format_term(output)} needs '...' for the axes {stack}"
        )
    terms = tuple(_expand_ellipsis(term, len(own)) for term, own in zip(terms, dotted, strict=True))
    output, sizes = _expand_ellipsis(output, len(stack)), _sizes(terms, shapes)
    for label in output:
        if label not in sizes:
            raise ValueError(f"einsum: the label {label!r} is in the output but on no operand")
    # An axis that broadcasts has a number of its own, so that summing over it removes it.
    numbers: dict[tuple[Hashable, Dim], int] = {}
    numbered = tuple(
        tuple(numbers.setdefault(axis, len(numbers)) for axis in zip(term, shape, strict=True))
        for term, shape in zip(terms, shapes, strict=True)
    )
    result = tuple(numbers[label, sizes[label]] for label in output)
    return Network(numbered, result, tuple(size for _, size in numbers))


def on_payloads(network: Network, classes: Sequence[Labels]) -> Network:
    """The network of the operands' payloads: labels whose axes share a class become one."""
    leader = list(range(len(network.sizes)))

    def find(label: int) -> int:
        while leader[label] != label:
            leader[label] = leader[leader[label]]
            label = leader[label]
        return label

    firsts = []
    for term, own in zip(network.terms, classes, strict=True):
        first: dict[int, int] = {}
        for label, number in zip(term, own, strict=True):
            leader[find(label)] = find(first.setdefault(number, label))
        firsts.append(first.values())
    terms = tuple(tuple(map(find, labels)) for labels in firsts)
    return Network(terms, tuple(map(find, network.output)), network.sizes)
