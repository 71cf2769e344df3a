"""Runs that are killed, and runs on several ranks."""

import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
needs_mpi = pytest.mark.skipif(sys.platform == "win32", reason="MPICH has no wheel for Windows")


def launch(ranks, *arguments):
    prefix = [shutil.which("mpiexec", path=Path(sys.executable).parent), "-n", ranks]
    command = [*prefix * (ranks > 1), sys.executable, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240)


def train(folder, kind, epochs, ranks=1):
    done = launch(ranks, HERE / "runner.py", folder, kind, epochs)
    assert done.returncode == 0, done.stderr
    return pb.load(folder / "rank0.safetensors")


def bits(weights):
    return {key: np.asarray(x).tobytes() for key, x in weights.items()}


def logged(folder):
    return [line.rpartition(",")[0] for line in (folder / "log.csv").read_text().splitlines()]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, "it ended before it could be killed"
        time.sleep(0.0002)


def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    expected, rng = train(tmp_path / "alone", "ragged", 40), random.Random(0)
    folder, checkpoint = tmp_path / "killed", tmp_path / "killed/run.safetensors"

    def written():
        return checkpoint.exists() and checkpoint.stat().st_mtime_ns

    for turn in range(6):
        command = [sys.executable, HERE / "runner.py", folder, "ragged", "40"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            for _ in range(rng.randrange(2, 12)):
                wait_for(lambda before=written(): written() != before, process)  # noqa: B008
            if turn % 2:  # in the middle of a save
                wait_for(lambda: any(folder.glob(".run*.partial")), process)
            else:
                time.sleep(rng.random() * 0.01)
            process.kill()
    assert bits(train(folder, "ragged", 40)) == bits(expected)
    assert logged(folder) == logged(tmp_path / "alone")
    assert not list(folder.glob(".*"))


@needs_mpi
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_collectives(ranks):
    done = launch(ranks, HERE / "collectives.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("is right") == ranks


@needs_mpi
def test_two_ranks_train_as_one_process_does(tmp_path):
    """The last batch has one sample, so that a rank goes empty."""
    expected, ours = train(tmp_path / "one", "plain", 3), train(tmp_path / "two", "plain", 3, 2)
    assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    assert bits(pb.load(tmp_path / "two/rank1.safetensors")) == bits(ours)
    assert_close(
        train(tmp_path / "two", "plain", 4),
        train(tmp_path / "one", "plain", 4),
        atol=1e-5,
        rtol=1e-4,
    )


@needs_mpi
def test_ranks_match_one_process_for_any_loss():
    done = launch(2, HERE / "ranks.py", "never")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("is right") == 2


@needs_mpi
def test_two_ranks_resume_to_the_same_bits(tmp_path):
    train(tmp_path / "resumed", "ragged", 1, 2)
    resumed, alone = (train(tmp_path / name, "ragged", 3, 2) for name in ("resumed", "alone"))
    assert bits(resumed) == bits(alone)


@needs_mpi
@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", "ZeroDivisionError"), ("exit(0)", "out of step"), ("x = x[1:]", "out of step")],
)
def test_a_rank_that_fails_ends_the_job(fault, message):
    code = (
        f"import pullback as pb\nx = pb.ones(3)\nif pb.distributed.rank(): {fault}\n"
        "print(pb.distributed.all_reduce(x))"
    )
    done = launch(2, "-c", code)
    assert done.returncode != 0 and message in done.stderr
