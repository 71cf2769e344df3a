"""A short run of random programs, and proof that such a run would notice a fault."""

import contextlib
import operator
import sys

import campaign
import numpy as np
import pytest
import rounding
import trial

import pullback as pb
from pullback._codegen import elementwise
from pullback._codegen.cpu import calls
from pullback._ir.loop_ops import Opcode
from pullback._loops import verifier
from pullback._loops.ir import Nest, OrderedNest
from pullback._loops.routines import Routine
from pullback._loops.schedule import Opt, find_microkernel
from pullback._runtime.cpu import executable, jit
from pullback._support import disk_cache
from pullback._support.cache import Cache


class Planned(BaseException):
    pass


def test_random_programs_agree_with_the_reference(tmp_path):
    records = campaign.run(range(200), tmp_path / "log")
    assert not [record for record in records if record["verdict"] in campaign.FAULTS]
    assert sum(record["verdict"] in campaign.AGREED for record in records) > 190


@pytest.mark.slow
def test_random_scripts_agree_with_python(tmp_path):
    records = campaign.run(range(-80, 0), tmp_path / "log")
    assert not [record for record in records if record["verdict"] in campaign.FAULTS]
    assert sum(record["verdict"] in campaign.AGREED for record in records) > 70


def test_a_miscompile_is_a_mismatch(monkeypatch):
    monkeypatch.setitem(elementwise.TABLES["i"], "add", operator.or_)
    monkeypatch.setitem(elementwise.TABLES["f"], "add", operator.sub)
    monkeypatch.setattr(jit, "_loaded", Cache(100))  # wrong kernels must not be kept
    monkeypatch.setattr(jit, "_by_file", {})
    monkeypatch.setattr(disk_cache, "read", lambda path: None)
    monkeypatch.setattr(disk_cache, "write", lambda path, content: None)
    with pytest.raises(trial.Mismatch, match="differ"):
        for seed in range(10):
            trial.Trial(seed).run()


@pytest.mark.slow
def test_the_generator_reaches_every_construct(monkeypatch):
    """The programs are only planned here, which is quick."""
    seen, verify = set(), verifier.verify

    def note(nest, schedule=()):
        seen.update(op.opcode for op in nest.ops)
        seen.update(x.opt for x in schedule)
        seen.add(type(find_microkernel(schedule)))
        seen.update("predicate" for x in nest.accesses() if x.predicated)
        verify(nest, schedule)

    def plan(program, sizes, request):
        executable.plan_for(program, request)
        raise Planned

    make = Routine.__init__
    monkeypatch.setattr(Routine, "__init__", lambda *args: seen.add(Routine) or make(*args))
    monkeypatch.setattr(verifier, "verify", note)
    monkeypatch.setattr(executable, "for_sizes", plan)
    wanted = {*Opcode, *Opt, *calls.WRITERS, "predicate"} - {Nest, OrderedNest}
    for seed in range(1000):
        with contextlib.suppress(Planned):
            trial.Trial(seed).run()
        if wanted <= seen:
            break
    assert wanted - seen == set()


@pytest.mark.parametrize("planted", [0, 1, 2])
def test_judging_by_the_terms_allows_rounding_and_no_more(planted):
    """One key has nearly all the weight, so the sums cancel."""
    rng = np.random.default_rng(0)
    q, k, v, cotangent = rng.uniform(-2, 2, (4, 40, 16)).astype(np.float32)
    bias = np.float32(8) * (np.arange(40) == 3)
    _, pull = pb.vjp(lambda *xs: pb.nn.scaled_dot_product_attention(*xs, bias), q, k, v)
    got = np.array(pb.jit(pull)(cotangent)[planted])
    judged = list(rounding.judge_attention(q, k, v, cotangent, bias))[planted]
    assert rounding.is_within_terms(got, *judged)
    assert not rounding.is_within_terms(got * np.float32(1.001), *judged)
    cotangent[-1] = 0  # as if a loop had missed its last step
    assert not rounding.is_within_terms(np.array(pb.jit(pull)(cotangent)[planted]), *judged)


@pytest.mark.parametrize(("large", "rounds"), [(2.0**22, False), (2.0**24, True), (0.1, True)])
def test_only_a_sum_that_could_round_is_excused(large, rounds):
    with rounding.audit() as rounded:
        pb.sum(pb.asarray([1, large, 1, -large], pb.float32)).item()
    assert rounded == ["sum"] * rounds


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_run_outlives_its_workers_and_can_be_resumed(tmp_path, monkeypatch):
    script = """if True:
        import campaign, ctypes
        def outcome(seed):
            if seed == 1:
                ctypes.string_at(0)
            while seed == 2:
                pass
            return {"verdict": "equal"}
        campaign.MAX_SECONDS = 0.5
        campaign.serve(outcome)
    """
    monkeypatch.setattr(campaign.Worker, "command", (sys.executable, "-c", script))
    campaign.run(range(2), tmp_path / "log")
    records = campaign.run(range(4), tmp_path / "log")
    assert [record["verdict"] for record in records] == ["equal", "crash", "hang", "equal"]
