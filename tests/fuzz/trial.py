"""One seed's program, run as compiled code and on the reference tier, and compared."""

import contextlib
import functools
import math
import random
import sys
from unittest import mock

import numpy as np
import rounding
from guards import SIDES, guarded
from maker import Input, Inputs, Maker, Unfit, kind
from nesting import grow, overwrite

import pullback as pb
from pullback._loops import tuning
from pullback._support import debug, memory

# With their weights.
ROOMS = {200: 22, 2000: 36, 20_000: 22, 150_000: 15, 500_000: 5}
LENGTHS = {2: 52, 3: 28, 4: 11, 5: 5, 7: 3, 12: 1}
THREADS = {1: 4, 2: 3, 3: 2, 4: 1, 7: 1}
ROUTES = {
    "jit": 72,
    "eager": 12,
    "named": 9,  # pb.compile, called at six sizes
    "general": 2,  # jit, which names the sizes when they change
    "template": 5,  # a new trace at each size, which shares the plan of the last
}
MOODS = ("wild", "small", "sparse")  # of the inputs; each rounds less than the one before
STOCK = 1 << 18
# With these, small nests are cut along several loops, and scans, sorts and scatters are shared.
SHRUNK = {
    "SERIAL_WORK": 16, "BLOCK_WORK": 4, "HEAVY_WORK": 1 << 12, "STRIP_BYTES": 16, "SCAN_CHUNK": 5,
    "SUM_CHUNK": 4, "SCATTER_CHUNK": 9, "SHARDED_WIDTH": 3, "MAX_STAGES": 2, "MIN_SEGMENT": 2,
}  # fmt: skip
debug.VERIFY = True


class Mismatch(AssertionError):  # noqa: N818 (it reads as a verdict)
    pass


def _weighted(rng, table):
    return rng.choices(list(table), table.values())[0]


@functools.cache
def _stock(mood, integers):
    """Numbers to cut inputs from, since drawing them would take longer than the kernels do."""
    numbers = np.random.default_rng(MOODS.index(mood))
    if mood == "sparse":
        return numbers.choice(np.array([-1, 0, 0, 0, 0, 0, 0, 1], np.int8), STOCK)
    small = numbers.integers(-4, 5, STOCK, np.int8)
    if mood == "small":
        return small
    if integers:
        edges = [
            sign * 2**bits - less for bits in (7, 15, 31) for sign in (1, -1) for less in (0, 1)
        ]
        rare = numbers.choice([*edges, 2**63 - 1, -(2**63), 64, 33], STOCK)
        usual = numbers.integers(-(2**63), 2**63, STOCK) >> numbers.integers(0, 64, STOCK)
    else:
        rare = numbers.choice(
            [np.nan, np.inf, -np.inf, 1e-40, 6e-8, 1e-310, 7e4, 3e9, -1e19], STOCK
        )
        usual = numbers.normal(0, 3, STOCK)
    return np.choose(numbers.choice(3, STOCK, p=[0.02, 0.58, 0.4]), [rare, usual, small])


def _array(rng, wanted, sizes, mood):
    *shape, bound = (eval(str(n), {}, sizes) for n in (*wanted.shape, wanted.bound))
    if min(shape, default=0) < 0:
        raise Unfit
    count = math.prod(shape)

    def cut(stock):
        return np.resize(stock[rng.randrange(STOCK // 2) :][: count or 1], shape)

    if bound is not None:
        lowest = -bound * (kind(wanted) == "i")
        return (cut(_stock("wild", True)) % max(bound - lowest, 1) + lowest).astype(wanted.dtype)
    values = cut(stock := _stock(mood, mood == "wild" and kind(wanted) in "biu"))
    values = values > 0 if kind(wanted) == "b" else values
    values = abs(values) if kind(wanted) == "u" and mood != "wild" else values
    with np.errstate(all="ignore"):
        values = np.array(values, wanted.dtype)
        if kind(wanted) == "c":
            values.imag = cut(stock)
    return values


class Trial:
    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.room, self.length = _weighted(rng, ROOMS), _weighted(rng, LENGTHS)
        self.route, self.threads = _weighted(rng, ROUTES), _weighted(rng, THREADS)
        self.last = rng.choice(rounding.ROUNDED) if rng.random() < 0.1 else None
        self.moods = MOODS[self.last is not None or rng.random() < 0.7 :]
        m = Maker(rng.random(), Inputs({}), self.room // rng.choice((1, 1, 1, 30)))
        shape = list(m.shape(rng.choice((1, 2, 2, 2, 2, 3, 3, 4))))
        self.calls = [{}] * (1 + (self.route == "jit"))  # running costs little beside compiling
        if self.route not in ("jit", "eager"):
            axes = dict(zip("nm", m.shuffled(range(len(shape)))[: m.one_of(1, 2)], strict=False))
            largest = {name: max(shape[axis], 3) for name, axis in axes.items()}
            leasts = (2, 0, 1, 1, 1) if self.route == "named" else (2, 0)
            self.calls = [largest, *(self._fewer(m, largest, least) for least in leasts)]
            shape = [{a: name for name, a in axes.items()}.get(a, n) for a, n in enumerate(shape)]
        self.inputs = Inputs(self.calls[0])
        self.inputs.wanted["first"] = first = Input(tuple(shape), m.dtype())
        self.body, self.log, self.largest = rng.random(), [], 0
        with self._plain_sizes():
            pb.eval_shape(self._traced, pb.Spec(*first[:2]))

    @staticmethod
    def _fewer(m, largest, least):
        return {
            name: m.one_of(n - 1, m.rng.randint(least, n), m.rng.randint(least, min(n, 17)))
            for name, n in largest.items()
        }

    @staticmethod
    def _plain_sizes():
        """The steps see sizes as the library does, and need not prove their comparisons."""
        return mock.patch("pullback._tensor.symint.called_by_user", lambda _: False)

    def _traced(self, first, finish=True, judging=False):
        m = Maker(self.body, self.inputs, self.room)
        m.judging = judging
        x = grow(m, first[...], max(self.length - (self.last is not None), 1))
        exact, rounded = [m.rng.choice(m.pool)] * m.chance(0.15), []
        if m.chance(0.08):  # a second chain, from any of the first's values
            exact.append(grow(m, m.rng.choice(m.pool), m.one_of(1, 2)))
        with contextlib.suppress(Unfit):
            if m.chance(0.15):
                overwrite(m, first, x)
                m.log.append((0, "overwrite", first.shape, first.dtype))
            if self.last and finish:
                rounded = self.last(m, x)
                m.log.append((0, self.last.__name__, rounded[0].shape, rounded[0].dtype))
            elif self.route == "jit" and not self.last and x.ndim and m.chance(0.02):
                x = x[m.operand(x.shape[:1], pb.bool)]  # its size depends on data
        if not self.log:
            self.log, self.largest = m.log, max(m.count(y.size) for y in m.pool)
        return (exact if rounded else [x, *exact]), rounded

    def program(self, *args, **options):
        self.inputs.given = dict(zip(self.inputs.wanted, args, strict=True))
        return self._traced(args[0], **options)

    def function(self, **options):
        """The program, to be called by this trial's route."""
        program = functools.partial(self.program, **options)
        if self.route in ("jit", "eager"):
            return pb.jit(program) if self.route == "jit" else program
        with pb.config(compile="never"):
            named = pb.compile(program, *(pb.Spec(*x[:2]) for x in self.inputs.wanted.values()))

        def call(*args):
            return named(*args)

        anew = lambda *args: pb.jit(call)(*args)  # noqa: E731
        return {"named": named, "general": pb.jit(call), "template": anew}[self.route]

    def arrays(self, call, mood):
        rng = random.Random(f"{self.seed} {call}")
        return [_array(rng, x, self.calls[call], mood) for x in self.inputs.wanted.values()]

    def _guarded(self, call):
        if sys.platform == "win32":
            return contextlib.nullcontext()
        return guarded(SIDES[(self.seed + call) % 2], apart=self.seed % 3 > 0)

    def _as_if_large(self):
        """For two seeds in five, since no program here is large enough to get those schedules."""
        stack = contextlib.ExitStack()
        if (turn := self.seed // 60 % 5) == 0:
            stack.enter_context(mock.patch.object(memory, "UNCACHED", 0))
            stack.enter_context(mock.patch.object(tuning, "LATENCY_BOUND", range(1, 1000)))
        elif turn == 1:
            stack.enter_context(mock.patch.multiple(tuning, **SHRUNK))
        return stack

    def run(self):
        """It raises if the tiers differ. Otherwise it tells how well they agreed, at worst."""
        with self._plain_sizes(), self._as_if_large(), pb.config(threads=self.threads):
            f = self.function()
            verdicts = [self._verdict(f, call) for call in range(len(self.calls))]
        return next(v for v in ("undecided", "close", "equal") if v in verdicts)

    def run_compiled(self, f, call, arrays):
        with self._guarded(call):
            return _results(f, arrays, "always")

    def _verdict(self, f, call):
        for mood in self.moods:
            try:
                want = _results(f, arrays := self.arrays(call, mood), "never")
            except (Unfit, IndexError, ValueError):
                if self.calls[call] == self.calls[0]:
                    raise
                return "refused"  # an axis has become too short for some step
            got = self.run_compiled(f, call, arrays)
            if not (found := _differences(got, want)):
                return "close" if want[1] else "equal"
            if self._cancels(got, want, arrays):
                return "close"
            with rounding.audit() as rounded:
                _results(self.function(finish=False), arrays, "never")
            if not rounded:
                raise Mismatch(f"in call {call}, with {mood} inputs: {found}")
        return "undecided"

    def _cancels(self, got, want, arrays):
        """Whether only attention's gradient differs, and by no more than its terms explain."""
        if self.last is not rounding.attention or len(want[1]) != 3:
            return False
        if _differences([got[0], []], [want[0], []]):
            return False
        judged = rounding.judge_attention(
            *_results(self.function(judging=True), arrays, "never")[1]
        )
        return all(rounding.is_within_terms(x, *y) for x, y in zip(got[1], judged, strict=True))

    def __str__(self):
        head = f"seed {self.seed}: {self.route}, {self.threads} threads, sizes {self.calls}"
        inputs = (f"input {x.shape} {x.dtype}" for x in self.inputs.wanted.values())
        steps = (
            f"{'  ' * depth}{name} -> {shape} {dtype}" for depth, name, shape, dtype in self.log
        )
        return "\n  ".join([head, *inputs, *steps])


def _results(f, arrays, tier):
    """What must be equal, with the first argument afterwards, and what must be close."""
    with pb.config(compile=tier):
        inputs = list(map(pb.asarray, arrays))
        exact, rounded = f(*inputs)
        groups = pb.realize([[*exact, inputs[0]], rounded])
        return [list(map(np.asarray, group)) for group in groups]


def _differences(got, want):
    for group, is_exact in enumerate((True, False)):
        for a, b in zip(got[group], want[group], strict=True):
            assert (a.ndim, a.dtype) == (b.ndim, b.dtype)
            if a.shape != b.shape:  # a size may depend on data, and so on its rounding
                return f"the shape is {a.shape} for {b.shape}"
            if a.tobytes() == b.tobytes():
                continue
            with np.errstate(all="ignore"):
                wrong = (a != b) & ((a == a) | (b == b))
                if not is_exact:
                    wrong &= ~(np.abs(a.astype(complex) - b) <= rounding.tolerance(b))
            if wrong.any():
                return (
                    f"{wrong.sum()} of {a.shape} {a.dtype} differ, first at "
                    f"{np.argwhere(wrong)[0]}: {a[wrong][:4]} for {b[wrong][:4]}"
                )
    return None
