"""Run many random programs in worker processes, and count how they end.

It adds a line to the log for each seed, and skips those that the log has, so a run can be stopped
and taken up again. A worker that crashes or hangs is replaced, and its seed reported.
"""

import argparse
import faulthandler
import gc
import json
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

AGREED, FAULTS = ("equal", "close"), ("mismatch", "error", "crash", "hang")
LEVELS = [""] * 7 + ["x86-64-v3", "x86-64-v3", "x86-64-v2"]
MAX_SECONDS, MAX_WAITING = 120, 1800  # for one program: of processor time, and by the clock
PROGRAMS_PER_WORKER = 2000
REPORT_EVERY = 1000
EXPORT_VARIABLE = "PULLBACK_TEST_EXPORT"


def level_of(seed):
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return os.environ.get("PULLBACK_TEST_CPU") or LEVELS[seed // 6 % len(LEVELS) * is_x86]


def make_trial(seed):
    """Negative seeds are Python functions, for `pb.script`."""
    from scripts import ScriptTrial
    from trial import Trial

    if suffix := os.environ.get(EXPORT_VARIABLE):
        from exported import ExportedScript, ExportedTrial

        return ExportedScript(-seed, suffix) if seed < 0 else ExportedTrial(seed, suffix)
    return ScriptTrial(-seed) if seed < 0 else Trial(seed)


def _outcome(seed):
    from trial import Mismatch

    trial = None
    try:
        verdict = (trial := make_trial(seed)).run()
    except Exception as error:
        verdict = "mismatch" if isinstance(error, Mismatch) else "error"
        return {"verdict": verdict, "report": f"{trial}\n{traceback.format_exc(-6)}"}
    return {"verdict": verdict, "steps": len(trial.log), "elements": trial.largest}


def serve(outcome=_outcome):
    """A worker: it reads seeds, and writes a line of JSON for each."""
    from pullback._runtime.cpu import jit
    from pullback._support import disk_cache
    from pullback._tracing import staleness

    compiled = []  # few kernels come twice, so they are kept in memory and not on disk
    disk_cache.read, disk_cache.write = lambda path: None, lambda path, code: compiled.append(path)
    jit._loaded.capacity = 4000
    staleness.Reads._search = lambda *_: {}  # guards of this generator would double the time
    faulthandler.enable()
    gc.set_threshold(20_000, 20, 100)
    for line in sys.stdin:
        if hasattr(signal, "setitimer"):  # both signals end the process
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            signal.setitimer(signal.ITIMER_REAL, MAX_WAITING)
        start, compiled[:] = time.process_time(), []
        found = outcome(int(line))
        found |= {"kernels": len(compiled), "seconds": round(time.process_time() - start, 3)}
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(found), flush=True)


class Worker:
    """One process for each instruction set, started when it is needed."""

    command = (sys.executable, "-c", "import campaign; campaign.serve()")

    def __init__(self):
        self.processes, self.served = {}, Counter()

    def run(self, seed):
        if (level := level_of(seed)) not in self.processes:
            self.processes[level] = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=Path(__file__).parent,
                env=os.environ | {"PULLBACK_TEST_CPU": level, "OPENBLAS_NUM_THREADS": "1"},
            )
        process = self.processes[level]
        print(seed, file=process.stdin, flush=True)
        self.served[level] += 1
        if not (line := process.stdout.readline()):
            status = self._stop(level)
            hung = status < 0 and signal.Signals(-status).name in ("SIGPROF", "SIGALRM")
            return {"verdict": "hang" if hung else "crash", "report": f"exit status {status}"}
        if self.served[level] % PROGRAMS_PER_WORKER == 0:
            self._stop(level)
        return json.loads(line)

    def _stop(self, level):
        (process := self.processes.pop(level)).communicate()
        return process.returncode

    def close(self):
        for level in list(self.processes):
            self._stop(level)


def summary(records):
    verdicts = Counter(record["verdict"] for record in records)
    agreed = [record for record in records if record["verdict"] in AGREED]
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    means = (
        f"{sum(record[name] for record in agreed) / max(len(agreed), 1):,.3f} {name}"
        for name in ("steps", "kernels", "elements", "seconds")
    )
    faults = [record["seed"] for record in records if record["verdict"] in FAULTS]
    return f"{len(records):,} programs: {counts}. Means: {', '.join(means)}. Faults: {faults}"


def run(seeds, log, workers=1):
    """Gives all the records of the log."""
    lines = log.read_text().splitlines() if log.exists() else []
    records = [json.loads(line) for line in lines]
    done = {record["seed"] for record in records}
    waiting, lock = [seed for seed in reversed(seeds) if seed not in done], threading.Lock()

    def work(worker):
        try:
            while True:
                with lock:
                    if not waiting:
                        return
                    seed = waiting.pop()
                note({"seed": seed} | worker.run(seed))
        finally:
            worker.close()

    def note(record):
        with lock, log.open("a") as file:
            if stopping.is_set():  # Ctrl-C has ended the worker too, which is no crash
                return
            records.append(record)
            print(json.dumps(record), file=file)
            if record["verdict"] in FAULTS:
                print(f"seed {record['seed']}: {record['verdict']}\n{record['report']}", flush=True)
            if len(records) % REPORT_EVERY == 0:
                print(summary(records), flush=True)

    stopping = threading.Event()
    with ThreadPoolExecutor(workers) as threads:
        try:
            list(threads.map(work, [Worker() for _ in range(workers)]))
        finally:
            stopping.set()
            waiting.clear()
    return records


def show(seed):
    os.environ["PULLBACK_TEST_CPU"] = level_of(seed)
    faulthandler.enable()
    print(trial := make_trial(seed), flush=True)
    print(trial.run())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed; below 0 are scripts")
    parser.add_argument("--count", type=int, default=100_000, help="0 only sums up the log")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--log", type=Path, default=Path("fuzz.jsonl"))
    parser.add_argument("--show", type=int, metavar="SEED", help="print and run one program")
    parser.add_argument("--export", choices=["a", "wasm", "onnx"], help="run them in this format")
    options = parser.parse_args()
    os.environ[EXPORT_VARIABLE] = options.export or ""
    if options.show is not None:
        return show(options.show)
    records = run(range(options.start, options.start + options.count), options.log, options.workers)
    print(summary(records))
    return any(record["verdict"] in FAULTS for record in records)


if __name__ == "__main__":
    sys.exit(main())
