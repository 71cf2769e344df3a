"""Turn what `run.py` printed into the tables and the chart of docs/performance.md.

Run it on the same machine, since it measures the floors. Given the `.json` file of
`operations.py --save`, it draws that chart instead.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

import floors
import matplotlib.pyplot as plt
import numpy as np
from operations import list_cases, rate
from workloads import WORKLOADS

CHART = Path(__file__).parents[1] / "docs" / "performance.svg"
TITLES = {"jax": "JAX", "torch": "PyTorch", "torch.compile": "`torch.compile`", "numpy": "NumPy"}
Run = dict[str, dict[str, float]]  # milliseconds, by workload and library


def read(path: Path) -> Run:
    lines = (line.partition(" ") for line in path.read_text().splitlines())
    return {
        name: {library: float(ms) for library, ms in re.findall(r"(\S+) (\S+) \(\d+\)", cells)}
        for name, _, cells in lines
        if name in WORKLOADS and cells.endswith(")")
    }


def best_peer(times: dict[str, float]) -> str:
    return min(times.keys() - {"pullback"}, key=times.__getitem__)


def ratio(times: dict[str, float]) -> float:
    return times[best_peer(times)] / times["pullback"]


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def workload_table(first: Run, others: list[Run]) -> None:
    for name, times in first.items():
        peer, share = best_peer(times), floors.floor(name) * 1e3 / times["pullback"]
        row(
            f"`{name}`",
            TITLES[peer],
            *(f"{float(f'{times[library]:.3g}'):g}" for library in (peer, "pullback")),
            f"{share:.0%}" if share >= 0.01 else "under 1%",
            *(f"{ratio(run[name]):.2f}" for run in (first, *others)),
        )


def group_table(runs: list[Run]) -> None:
    for group in dict.fromkeys(workload.group for workload in WORKLOADS.values()):
        ratios = ([ratio(run[x]) for x in run if WORKLOADS[x].group == group] for run in runs)
        row(group, *(f"{statistics.geometric_mean(r):.2f} ({min(r):.2f})" for r in ratios if r))


def draw(runs: dict[str, Run]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pullback", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 6), layout="constrained")
    for (label, run), marker in zip(runs.items(), "osD^v", strict=False):
        axes.plot([ratio(times) for times in run.values()], list(run), marker, label=label, ms=5)
    axes.set(xscale="log", xlabel="best peer's time over pullback's; in the shade, pullback loses")
    axes.axvspan(least := min(0.5, axes.get_xlim()[0]), 1, color="#f3d9d9")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32], map(str, ticks))
    axes.set_xlim(left=least)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(color="#e4e4e4")
    if len(runs) > 1:
        axes.legend(title="scale", loc="lower right")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def draw_sweep(path: Path) -> None:
    """From what `operations.py --save` wrote: a point for each case, in a row for its kind."""
    options = argparse.Namespace(sizes=["middling", "large"], only="")
    ratios, rows = rate(json.loads(path.read_text()), "jit", options), dict[str, list[float]]()
    for case, operation, _, _ in list_cases(options):
        if ratios.get(case):
            rows.setdefault(operation.kind, []).append(ratios[case])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pullback", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.6 + 0.3 * len(rows)), layout="constrained")
    for at, own in enumerate(rows.values()):
        heights = at + np.random.default_rng(0).uniform(-0.3, 0.3, len(own))
        axes.plot(np.minimum(own, 64), heights, ".", color="#4878a8", ms=3)
        axes.plot(statistics.geometric_mean(own), at, "|", color="black", ms=16)
    axes.set(xscale="log", xlabel="best peer's time over pullback's; a bar is a geometric mean")
    axes.axvspan(least := axes.get_xlim()[0], 1, color="#f3d9d9", zorder=0)
    axes.set_xticks([0.25, 1, 4, 16, 64], ["0.25", "1", "4", "16", "64 or more"])
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xlim(left=least)
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.savefig(CHART.with_name("operations.svg"), metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="named by their scales; 1.txt is first")
    if (paths := parser.parse_args().runs)[0].suffix == ".json":
        draw_sweep(paths[0])
        return
    runs = {path.stem: read(path) for path in paths}
    first, *others = runs.values()
    group_table([first, *others])
    print()
    workload_table(first, others)
    print(f"\npeak: {floors.operations_a_second() / 1e9:.0f} GFLOP/s in float32")
    print(f"reading 16 MB: {floors.bytes_a_second(1 << 24) / 1e9:.0f} GB/s")
    draw(runs)


if __name__ == "__main__":
    main()
