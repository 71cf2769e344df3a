"""Along which axes each primitive can be computed in independent parts.

A rule labels the axes of the operands and results, as `einsum` does. Axes with one label are
divided alike, and a label that no result has is summed over. An axis labelled None is needed whole.
A primitive without a rule is needed whole along all axes, which is always right.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from pullback._control.attention import FlashAttention
from pullback._ir.node import Step
from pullback._ir.program import Program
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.composite import Composite
from pullback._primitives.contraction import Matmul
from pullback._primitives.convolution import Convolution
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.fourier import Fourier
from pullback._primitives.indexing import Gather, Scatter, check_index
from pullback._primitives.linalg.factorizations import Factorization
from pullback._primitives.linalg.solving import Solver
from pullback._primitives.reductions import AlongAxis, Reduce, Sum
from pullback._primitives.rolling import Roll
from pullback._primitives.views import (
    Broadcast,
    Concat,
    Permute,
    Slice,
    Update,
    iota,
    reshape,
    without,
)
from pullback._primitives.windows import Windows

Labels: TypeAlias = Sequence[Hashable]


class AxisLabels(NamedTuple):
    operands: Sequence[Labels]
    results: Sequence[Labels]
    positions: frozenset[int] = frozenset()  # operands that only count along their labelled axis


def label_axes(program: Program, step: Step) -> AxisLabels | None:
    op, params, shapes = step.op, step.params, [program.types[at][0] for at in step.inputs]
    if not shapes:
        return None
    if (count := _count_leading(step, shapes)) is not None:
        return label_leading_axes(step, shapes, count)
    if step.dtype is None:
        return None
    ndim, first = len(step.shape), len(shapes[0])
    match op:
        case Elementwise() | Broadcast():
            return AxisLabels([_broadcast(shape, step.shape) for shape in shapes], [range(ndim)])
        case Permute():
            return AxisLabels([range(ndim)], [params[0]])
        case Slice() | Update():
            pairs = enumerate(zip(params[0], shapes[0], strict=True))
            labels = _labels_except(
                ndim, *(axis for axis, (cut, size) in pairs if cut != (0, 1, size))
            )
            return AxisLabels([labels] * len(shapes), [labels])
        case Concat() | AlongAxis():
            return AxisLabels(
                [_labels_except(ndim, params[0])] * len(shapes), [_labels_except(ndim, params[0])]
            )
        case Roll():
            return AxisLabels(
                [_labels_except(ndim, params[0]), []], [_labels_except(ndim, params[0])]
            )
        case Reduce():  # a maximum needs all its ties, to share out the derivative
            labels = _labels_except(first, *(() if isinstance(op, Sum) else params[0]))
            return AxisLabels([labels], [without(labels, params[0])])
        case Composite():
            labels = _labels_except(first, *params[0])
            others = (_broadcast(shape, shapes[0]) for shape in shapes[1:])
            sides: list[Sequence[Hashable]] = [
                [None if at in params[0] else at for at in x] for x in others
            ]
            return AxisLabels(
                [labels, *sides], [labels if ndim == first else without(labels, params[0])]
            )
        case Windows():
            labels = _labels_except(first, params[0])
            return AxisLabels([labels], [[*labels[: params[0]], None, *labels[params[0] :]]])
        case Matmul():
            stack = range(ndim - 2)
            return AxisLabels([[*stack, *"mk"], [*stack, *"kn"]], [[*stack, *"mn"]])
        case Convolution():
            stack, rest = range(ndim - len(params[0]) - 2), [None] * (len(params[0]) + 1)
            return AxisLabels([[*stack, "n", *rest], [*stack, None, *rest]], [[*stack, "n", *rest]])
        case Gather() | Scatter():
            return _label_indexing(program, step, shapes)
    return None


def _count_leading(step: Step, shapes: list[Shape]) -> int | None:
    """How many leading axes a function of vectors or matrices maps over."""
    if isinstance(step.op, FlashAttention | Factorization | Solver):
        return len(shapes[0]) - 2
    return (
        len(shapes[0]) - len(step.params[0]) - step.params[2]
        if isinstance(step.op, Fourier)
        else None
    )


def label_leading_axes(step: Step, shapes: Sequence[Shape], count: int) -> AxisLabels:
    """For a step that maps over `count` leading axes, which all operands and results share."""
    results = [shape for shape, _ in step.shape] if step.dtype is None else [step.shape]
    labelled = [
        _labels_except(len(shape), *range(count, len(shape))) for shape in (*shapes, *results)
    ]
    return AxisLabels(labelled[: len(shapes)], labelled[len(shapes) :])


def _labels_except(ndim: int, *whole: int) -> list[Hashable]:
    return [None if axis in whole else axis for axis in range(ndim)]


def _broadcast(shape: Shape, to: Shape) -> list[Hashable]:
    return [at if size == to[at] else None for at, size in enumerate(shape, len(to) - len(shape))]


def _label_indexing(program: Program, step: Step, shapes: list[Shape]) -> AxisLabels:
    """An indexed axis can be divided only if its index is `arange`, as in `take_along_axis`."""
    writes, axes = isinstance(step.op, Scatter), step.params[0]
    selection = shapes[1] if writes else step.shape
    grid = selection[: len(selection) - len(shapes[0]) + len(axes)]
    source: list[Hashable] = [None if at in axes else ~at for at in range(len(shapes[0]))]
    indices, positions = [_broadcast(shape, grid) for shape in shapes[1 + writes :]], set()
    for number, (axis, labels) in enumerate(zip(axes, indices, strict=True), 1 + writes):
        size = shapes[0][axis]
        label = labels[shapes[number].index(size)] if size != 1 and size in shapes[number] else None
        if label not in (None, *source) and _counts_to(program, step.inputs[number], size):
            source[axis] = label
            positions.add(number)
    rest = without(source, axes)
    if not writes:
        return AxisLabels([source, *indices], [[*range(len(grid)), *rest]], frozenset(positions))
    # Writes along any other axis of the indices may meet in one place.
    indices = [[label if label in source else None for label in labels] for labels in indices]
    new = [*(at if at in source else None for at in range(len(grid))), *rest]
    return AxisLabels([source, new, *indices], [source], frozenset(positions))


def _counts_to(program: Program, value: int, size: Dim) -> bool:
    """Whether a value is `arange(size)`, in some shape."""
    while value >= len(program.inputs):
        step = program.steps[value - len(program.inputs)]
        if step.op not in (reshape, check_index):
            return step.op is iota and step.params == (size, 0, 1)
        (value,) = step.inputs
    return False
