"""Random programs and scripts that are exported, and then run by a host of that format."""

import ctypes
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from scripts import ScriptTrial, define
from trial import Trial

import pullback as pb
from pullback._runtime.cpu.host import host
from pullback._tracing.staleness import Reads

sys.path.insert(0, str(Path(__file__).parents[1] / "export"))
from formats import OPTIONS, call, is_refusal, run_exported, run_in_python
from hosts import CallError, export

TARGETS = "native", "native", "x86-64-v3", None


class Refused(Exception):  # noqa: N818 (it reads as a verdict)
    pass


def judge(run):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return run(Path(folder))
        except TypeError as error:
            if is_refusal(error):
                return f"refused {str(error).partition(' cannot hold ')[2].partition(', at ')[0]}"
            raise


class ExportedTrial(Trial):
    def __init__(self, seed, suffix):
        super().__init__(seed)
        self.suffix, self.host, self.pool = suffix, None, None

    def run(self):
        def run_in(folder):
            self.path = folder / f"program.{self.suffix}"
            try:
                return Trial.run(self)
            except Refused as error:
                return f"refused {error}"
            finally:
                if self.pool is not None:
                    self.host.code.program_stop(self.pool)

        return judge(run_in)

    def _export(self):
        specs, options = (
            [pb.Spec(*x[:2]) for x in self.inputs.wanted.values()],
            OPTIONS[self.suffix],
        )
        if self.suffix == "a":
            is_x86 = host().triple.startswith("x86")
            options = {"target": TARGETS[self.seed % 4 * is_x86], "threads": self.threads}
        with mock.patch.object(Reads, "_search", lambda *_: {}):  # it would find `inputs.given`
            self.host = export(self.path, self.program, *specs, **options)
        if options.get("threads", 1) > 1:
            self.pool = (ctypes.c_int64 * 1024)()
            self.host.context.pool = ctypes.addressof(self.pool)
            assert self.host.code.program_start(self.pool) == self.threads

    def run_compiled(self, f, number, arrays):
        if self.host is None:
            self._export()
        try:
            found = call(self.host, arrays, **self.calls[number])
        except CallError as error:
            if " needs " in str(error) or ", not from 1" in str(error):
                raise Refused("a size") from None
            raise
        with pb.config(compile="never"):
            count = len(f(*map(pb.asarray, arrays))[0])
        return [[*found[:count], found[-len(arrays)]], found[count : -len(arrays)]]


class ExportedScript(ScriptTrial):
    """It compares the value, the writes and the gradient with the NumPy tier's."""

    def __init__(self, seed, suffix):
        super().__init__(seed)
        self.suffix = suffix

    def _run(self):
        script, (indices, count) = pb.script(define(self.source)), self.others

        def f(a, b, m, p):
            loss = lambda *xs: script(*map(pb.copy, xs), p, count)  # noqa: E731
            slopes = pb.grad(loss, (0, 1, 2))(a, b, m) if self.kind == "grad" else ()
            return script(a, b, m, p, count), slopes

        with np.errstate(all="ignore"):
            self.f = define(self.source)
            value, near = self.run_plainly()[0], self.run_plainly(1e-12)[0]
        if not abs(value) < 1e6 or abs(value - near) > 1e-9:
            return "chaotic"
        try:
            with pb.config(compile="never"):
                want = run_in_python(pb.jit(f), arrays := [*self.reals, indices])
        except TypeError:
            return "refused aliases"

        def run_in(folder):
            self.compare("exported", run_exported(folder, self.suffix, f, arrays), want, 1e-7)
            return "close"

        return judge(run_in)
