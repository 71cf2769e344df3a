"""Random Python functions with nested control flow, under `pb.script` and as they are."""

import linecache
import random
from contextlib import ExitStack
from unittest import mock

import numpy as np
from trial import SHRUNK, Mismatch

import pullback as pb
from pullback._control import hoisting, tape
from pullback._loops import tuning

HEAD = "def f(a, b, m, p, n):\n    x, y, k = a[0] * 0.5, 0.25, 1\n"
TAIL = "x + y + k + np.sum(a * a) + np.sum(np.sin(b)) + np.sum(m * m.T)"
WEIGHTS = {"scalar": 4, "element": 6, "slice": 4, "whole": 2, "count": 1, "view": 1, "call": 1}
WEIGHTS |= {"if": 4, "for": 6, "while": 1, "rows": 1, "jump": 2, "rebind": 1}
# Small loops are then suspended, threaded, checkpointed and hoisted from, as large ones are.
SMALL_LIMITS = {
    tuning: SHRUNK | {"FUEL": 200, "SERIAL_STEP": 64, "MIN_ROWS": 2},
    tape: {"BUDGET_BYTES": 300, "STACK_BYTES": 100},
    hoisting: {"MIN_STEPS": 2, "MAX_WASTE": 1000},
}
HELPER = """
def nudge(v, i, by):
    if by > 0.317:
        return by * 0.5
    v[i] += by
    return v[i]
"""


def define(source, name="f"):
    """As a notebook does, this keeps the source where tracebacks look for it."""
    file, names = f"<script {hash(source)}>", {"np": np}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names)
    return names[name]


class Writer:
    """`a`, `b` and `p` have one length, `p` holds indices, and `m` is square."""

    def __init__(self, rng):
        self.rng, self.pick, self.counters, self.loops, self.names = rng, rng.choice, [], 0, 0

    def index(self):
        i, j = (self.pick(self.counters * 3 + ["1"]) for _ in range(2))
        usual = [i, i, i, f"{i} - 1", f"len(a) - 1 - {i}", f"({i} + {j}) % len(a)", f"p[{i}]"]
        return self.pick([*usual, "k % len(a)", "-1", f"min({i} + 1, len(a) - 1)", f"{i} // 2"])

    def span(self):
        i, j = self.index(), self.pick([*self.counters, "2"])
        return self.pick(
            [f":{j}", f"{j}:", f"{j} + 1:", f"{i}:{j}", f"{j}:{j} + 2", f"{j}::-1", "1::2"]
        )

    def element(self):
        i, j = self.index(), self.index()
        return self.pick([f"a[{i}]", f"b[{i}]", f"m[{i}, {j}]", f"m[{i}][{j}]"])

    def part(self, span):
        i = self.index()
        return self.pick([f"a[{span}]", f"b[{span}]", f"m[{i}, {span}]", f"m[{span}, {i}]"])

    def number(self, depth=2):
        if not depth or self.rng.random() < 0.25:
            leaves = ["x", "y", "0.375", f"0.1 * {self.pick([*self.counters, 'k'])}"]
            return self.pick([*leaves, *(self.element() for _ in range(5))])
        u, v, span = self.number(depth - 1), self.number(depth - 1), self.span()
        return self.pick(
            [
                *(f"({u} + {v}) * 0.5", f"({u} - {v})", f"np.sin({u} * {v})", f"np.tanh({u})"),
                *(f"{u} / (2 + ({v}) ** 2)", f"max({u}, {v})", f"({u} if {self.test(0)} else {v})"),
                f"np.cos({self.part(span)} @ {self.part(span)})",
                f"0.1 * {self.part(span)}.sum()",
            ]
        )

    def test(self, depth=1):
        if depth and self.rng.random() < 0.3:
            return f"({self.test(0)} {self.pick(['and', 'or', 'and not'])} {self.test(0)})"
        i, u = self.pick([*self.counters, "k"]), self.number(depth)
        return self.pick([f"{u} > 0.137", f"-0.613 < {u} < 0.411", f"{i} % 2 == 0", f"{i} < n"])

    def block(self, depth, most=3):
        kinds = {
            x: w for x, w in WEIGHTS.items() if depth or x not in ("if", "for", "while", "rows")
        }
        chosen = self.rng.choices(list(kinds), list(kinds.values()), k=self.rng.randint(1, most))
        lines = [line for kind in chosen for line in getattr(self, f"write_{kind}")(depth - 1)]
        return [f"    {line}" for line in lines]

    def assign(self):
        return self.pick(["=", "=", "+=", "-="])

    def write_scalar(self, _):
        return [f"{self.pick('xy')} {self.assign()} {self.number()}"]

    def write_element(self, _):
        u, v = self.element(), self.element()
        return [self.pick([*[f"{u} {self.assign()} {self.number()}"] * 5, f"{u}, {v} = {v}, {u}"])]

    def write_slice(self, _, span=None):
        span = span or self.span()
        value = f"np.sin({self.part(span)} + {self.number(1)})"
        return [f"{self.part(span)} {self.assign()} {self.pick([value, self.part(span), 'y'])}"]

    def write_whole(self, depth):
        others = ["a[1:] = 0.5 * (a[1:] + a[:-1])", "b[b > 0.713] *= 0.5", "m[:] = np.tanh(m.T)"]
        return self.pick(
            [self.write_slice(depth, ":"), [self.pick(others)], ["a[:] = np.sin(m @ b)"]]
        )

    def write_rebind(self, _):
        return [self.pick(["a, b = b, a", "a = np.sin(a + b)", "b = a.copy()", "m = 0.5 * m"])]

    def write_count(self, _):
        return [self.pick(["k += 1", f"k = (3 * k + {self.index()}) % 7"])]

    def write_view(self, _):
        return [f"v = {self.part(':')}", f"v[{self.index()}] {self.assign()} {self.number(1)}"]

    def write_call(self, _):
        return [f"y = nudge({self.part(':')}, {self.index()}, {self.number(1)})"]

    def write_jump(self, _):
        jump = self.pick([f"return {TAIL} + 1", *["break", "continue"] * 2 * bool(self.loops)])
        return [f"if {self.test()}:", f"    {jump}"]

    def write_if(self, depth):
        lines = [f"if {self.test()}:", *self.block(depth)]
        return lines + (["else:", *self.block(depth)] if self.rng.random() < 0.5 else [])

    def _loop(self, depth, head):
        self.counters.append(f"i{self.names}")
        self.names, self.loops = self.names + 1, self.loops + 1
        lines = [*head, *self.block(depth)]
        self.counters.pop()
        self.loops -= 1
        return lines + (["else:", *self.block(0, 1)] if self.rng.random() < 0.05 else [])

    def write_for(self, depth):
        j = self.pick([*self.counters, "n"])
        usual = ["len(a)"] * 3 + ["1, len(a) - 1", "len(a) - 1, -1, -1", "0, len(a), 2"]
        span = self.pick([*usual, j, f"{j} + 1, len(a)", f"p[{j}]"])
        return self._loop(depth, [f"for i{self.names} in range({span}):"])

    def write_rows(self, depth):
        return self._loop(
            depth, [f"for i{self.names}, row in enumerate(m):", "    row[0] += 0.1 * y"]
        )

    def write_while(self, depth):
        i = f"i{self.names}"
        head = [f"{i} = 0", f"while {i} < len(a) - 1 and {self.test()}:", f"    {i} += 1"]
        return self._loop(depth, head)


def copy_all(arguments, copy):
    return [copy(x) if isinstance(x, np.ndarray | np.generic) else x for x in arguments]


class ScriptTrial:
    """`run` compares values and writes, and then one transformation."""

    def __init__(self, seed):
        self.rng, draw = random.Random(seed), np.random.default_rng(seed)
        self.log = Writer(self.rng).block(self.rng.choice([1, 2, 2, 3]))
        self.source = f"{HELPER}\n{HEAD}" + "\n".join([*self.log, f"    return {TAIL}\n"])
        size = self.largest = self.rng.choice([3, 5, 9, 20])
        self.reals, self.directions = (
            [draw.uniform(-1, 1, shape) for shape in (size, size, (size, size))] for _ in range(2)
        )
        self.others = [draw.integers(size, size=size), self.rng.choice([0, 2, np.int64(2)])]
        self.tier = self.rng.choice(["always"] * 4 + ["never"] * (size < 9))
        self.kind = self.rng.choice(["grad", "grad", "grad", "jvp", "vmap"])
        self.shrinks = self.rng.random() < 0.3

    def __str__(self):
        return (
            f"{self.source}# {self.kind}, {self.tier}, size {self.largest}, n = {self.others[1]!r}"
        )

    def run_plainly(self, step=0.0):
        moved = [x + step * d for x, d in zip(self.reals, self.directions, strict=True)]
        return [self.f(*moved, *self.others), *moved]

    def compare(self, what, actual, expected, tolerance=1e-8):
        for x, y in zip(actual, expected, strict=True):
            if not np.allclose(np.asarray(x), y, tolerance, tolerance):
                raise Mismatch(f"{what}: {np.asarray(x)} is not {y}")

    def run(self):
        with ExitStack() as stack:
            for module, limits in SMALL_LIMITS.items() if self.shrinks else ():
                stack.enter_context(mock.patch.multiple(module, **limits))
            return self._run()

    def _run(self):
        self.f = define(self.source)
        with np.errstate(all="ignore"):
            expected, near = self.run_plainly(), self.run_plainly(1e-12)
        if not abs(expected[0]) < 1e6 or abs(expected[0] - near[0]) > 1e-8:
            return "chaotic"
        script, reals = pb.script(self.f), copy_all(self.reals, pb.array)
        others = copy_all(self.others, pb.asarray)
        with pb.config(compile=self.tier):
            try:
                actual = [script(*reals, *others), *reals]
            except TypeError as error:
                if "another name" in str(error) or "the same one" in str(error):
                    return "refused"  # arrays that may be aliases
                raise
            self.compare("values", actual, expected)
            check = self.check_vmap if self.kind == "vmap" else self.check_derivative
            return check(lambda *xs: script(*map(pb.copy, xs), *others))

    def check_vmap(self, f):
        pairs = zip(self.reals, self.directions, strict=True)
        batch = [pb.asarray(np.stack([x, x + d])) for x, d in pairs]
        other = self.run_plainly(1.0)[0]
        if not abs(other - self.run_plainly(1 + 1e-12)[0]) < 1e-8:
            return "chaotic"
        self.compare("vmap", pb.jit(pb.vmap(f))(*batch), [self.run_plainly()[0], other])
        return "close"

    def check_derivative(self, f):
        """Differences count where two steps agree, and so have crossed no branch."""
        wide, narrow = (
            (self.run_plainly(h)[0] - self.run_plainly(-h)[0]) / (2 * h) for h in (1e-5, 1e-6)
        )
        if not np.isclose(wide, narrow, 1e-6, 1e-6):
            return "chaotic"
        if self.kind == "jvp":
            slope = pb.jit(lambda *xs: pb.jvp(f, *xs)[1])(tuple(self.reals), tuple(self.directions))
        else:
            grads = pb.jit(pb.grad(f, (0, 1, 2)))(*self.reals)
            slope = sum(np.vdot(g, d) for g, d in zip(grads, self.directions, strict=True))
        self.compare(self.kind, [slope], [narrow], 1e-5)
        return "close"
