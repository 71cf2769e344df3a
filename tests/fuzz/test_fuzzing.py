"""A short run of random programs, and proof that such a run would notice a fault."""

import operator
import sys

import campaign
import pytest
import rounding
import trial

import pullback as pb
from pullback._codegen import elementwise
from pullback._runtime.cpu import jit
from pullback._support import disk_cache
from pullback._support.cache import Cache


def test_random_programs_agree_with_the_reference(tmp_path):
    records = campaign.run(range(200), tmp_path / "log")
    assert not [record for record in records if record["verdict"] in campaign.FAULTS]
    assert sum(record["verdict"] in campaign.AGREED for record in records) > 190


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
