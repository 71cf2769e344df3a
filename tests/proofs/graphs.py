"""What an element of a graph of integers is, as a Z3 term in its index, the sizes and the data."""

import itertools
from functools import reduce

import z3
from integers import applied, literal, width
from solver import integer, position, within

from pullback._ir.node import CONSTANT, INPUT
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives.arithmetic import Identity
from pullback._primitives.contraction import Matmul
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.reductions import Cumulative, Reduce
from pullback._support.dtypes import KIND, extremes

WHOLE = z3.IntSort()


def _aligned(index, shape):
    index = index[len(index) - len(shape) :]
    return [0 if size == 1 else i for i, size in zip(index, shape, strict=True)]


def _with(index, axis, i):
    return [*index[:axis], i, *index[axis + 1 :]]


def _combined(name, dtype, terms):
    low, high = extremes(dtype)
    start = literal({"add": 0, "multiply": 1, "maximum": low, "minimum": high}[name], dtype)
    return reduce(lambda *pair: applied(name, dtype, dtype, pair), terms, start)


class Elements:
    """`facts` say what the functions that stand for digits and checked indices are."""

    number = z3.Function("number", z3.BitVecSort(64), WHOLE)

    def __init__(self):
        self.facts, self.made = [], {}

    def at(self, node, index):
        index = [integer(i) if type(i) is int else i for i in _aligned(index, node.shape)]
        if (key := (node, *(i.get_id() for i in index))) not in self.made:
            self.made[key] = self._element(node, index), index  # Z3 reuses the ids of dead terms
        return self.made[key][0]

    def _element(self, node, index):
        op = node.op
        if op is INPUT:
            return self._unknown(node, index)
        if op is CONSTANT and node.value is None:
            return node.params[0].evaluate(lambda name: self._bits(name.size))
        if op.name == "blank":  # any value will do
            return literal(0, node.dtype)
        if op is CONSTANT:
            return literal(node.value, node.dtype)
        if isinstance(op, Elementwise):
            operands = [self.at(x, index) for x in node.inputs]
            if isinstance(op, Identity):
                return operands[0]
            if op.name == "check_index":  # raising is not modelled
                return z3.If(operands[0] < 0, operands[0] + self._bits(node.params[0]), operands[0])
            return applied(op.name, node.inputs[-1].dtype, node.dtype, operands)
        name = (
            "reduce" if isinstance(op, Reduce) else "running" if isinstance(op, Cumulative) else 0
        )
        name = "matmul" if isinstance(op, Matmul) else name  # they differ only on NaN
        return getattr(self, f"_{name or op.name}")(node, index, *node.inputs)

    @staticmethod
    def _unknown(node, index):
        data = z3.Function(f"data {id(node)}", WHOLE, z3.BitVecSort(width(node.dtype)))
        return data(position(index, node.shape))

    @staticmethod
    def _bits(size):
        return z3.Function("bits", WHOLE, z3.BitVecSort(64))(integer(size))

    def _reshape(self, node, index, x):
        if [n for n in node.shape if n != 1] == [n for n in x.shape if n != 1]:
            long = (i for i, n in zip(index, node.shape, strict=True) if n != 1)
            return self.at(x, [0 if n == 1 else next(long) for n in x.shape])
        flat = position(index, node.shape)
        digits = [z3.Function(f"digit {a} of {x.shape}", WHOLE, WHOLE)(flat) for a in range(x.ndim)]
        digits = _aligned(digits, x.shape)
        self.facts.append(
            z3.Implies(
                within(index, node.shape),
                z3.And(within(digits, x.shape), position(digits, x.shape) == flat),
            )
        )
        return self.at(x, digits)

    def _permute(self, node, index, x):
        return self.at(x, [index[node.params[0].index(axis)] for axis in range(x.ndim)])

    def _broadcast(self, node, index, x):
        return self.at(x, index)

    def _slice(self, node, index, x):
        places = zip(index, node.params[0], strict=True)
        return self.at(x, [integer(start) + step * i for i, (start, step, _) in places])

    def _windows(self, node, index, x):
        axis, _, stride, _, gap = node.params
        place = index[axis] * stride + index[axis + 1] * gap
        return self.at(x, [*index[:axis], place, *index[axis + 2 :]])

    def _update(self, node, index, x, new):
        places = list(zip(index, node.params[0], strict=True))
        inner = [(i - integer(start)) / step for i, (start, step, _) in places]
        hit = [(i - integer(start)) % step == 0 for i, (start, step, _) in places]
        written = z3.And(*hit, within(inner, new.shape))
        return z3.If(written, self.at(new, inner), self.at(x, index))

    def _concat(self, node, index, first, *rest):
        (axis,), value = node.params, self.at(first, index)
        if not rest:
            return value
        size = integer(first.shape[axis])
        later = self._concat(node, _with(index, axis, index[axis] - size), *rest)
        return z3.If(index[axis] < size, value, later)

    def _places(self, x, indices, axes, index):
        """Where a gather reads. Its indices have been checked."""
        places = [
            integer(i.params[0])
            if i.op is CONSTANT and i.value is None
            else self.number(self.at(i, index))
            for i in indices
        ]
        self.facts.append(within(places, [x.shape[axis] for axis in axes]))
        return dict(zip(axes, places, strict=True))

    def _gather(self, node, index, x, *indices):
        count = node.ndim - x.ndim + len(indices)
        places, rest = self._places(x, indices, node.params[0], index[:count]), iter(index[count:])
        return self.at(x, [places[a] if a in places else next(rest) for a in range(x.ndim)])

    def _scatter(self, node, index, x, new, *indices):
        (axes, combine), value = node.params, self.at(x, index)
        rest = [i for axis, i in enumerate(index) if axis not in axes]
        for turn in itertools.product(
            *map(range, broadcast_shapes("", *(i.shape for i in indices)))
        ):
            hit = z3.And([index[a] == i for a, i in self._places(x, indices, axes, turn).items()])
            term = self.at(new, [*turn, *rest])
            term = applied(combine.name, x.dtype, x.dtype, [value, term]) if combine else term
            value = z3.If(hit, term, value)
        return value

    def _reduce(self, node, index, x):
        (axes,), rest = node.params, iter(index)
        if any(type(x.shape[axis]) is not int for axis in axes):
            return self._unknown(node, index)
        choices = [range(n) if a in axes else [next(rest)] for a, n in enumerate(x.shape)]
        terms = (self.at(x, place) for place in itertools.product(*choices))
        return _combined(node.op.combine.name, x.dtype, terms)

    def _line(self, node, index, x):
        axis = node.params[0]
        return [self.at(x, _with(index, axis, i)) for i in range(x.shape[axis])]

    def _running(self, node, index, x):
        line, value = self._line(node, index, x), literal(0, x.dtype)
        for i in range(len(line)):
            total = _combined(node.op.combine.name, x.dtype, line[: i + 1])
            value = z3.If(index[node.params[0]] == i, total, value)
        return value

    def _argsort(self, node, index, x):
        line, value = list(enumerate(self._line(node, index, x))), literal(0, node.dtype)
        below = (lambda a, b: a < b) if KIND[x.dtype] == "i" else z3.ULT
        less = (lambda a, b: below(b, a)) if node.params[1] else below
        for i, key in line:
            rank = z3.Sum(
                [z3.If(z3.Or(less(k, key), z3.And(k == key, j < i)), 1, 0) for j, k in line]
            )
            found = literal(i, node.dtype) if node.op.name == "argsort" else key
            value = z3.If(rank == index[node.params[0]], found, value)
        return value

    _sort = _argsort

    def _matmul(self, node, index, a, b):
        *stack, m, n = index
        pairs = (
            (self.at(a, [*stack, m, k]), self.at(b, [*stack, k, n])) for k in range(a.shape[-1])
        )
        return _combined("add", a.dtype, (applied("multiply", a.dtype, a.dtype, p) for p in pairs))
