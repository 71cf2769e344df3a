"""Autotuning: timing other schedules than the heuristics', and keeping those that are faster.

Launches run one after another, so each round tries a new candidate in every costly launch at once,
and the VM's ticks tell which of them gained.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from pullback._runtime.cpu.adapter import time_launches
from pullback._runtime.cpu.execution_plan import ExecutionPlan
from pullback._support import memory
from pullback._support.dtypes import Array

Run = Callable[[list[Array]], Any]
Picks = dict[tuple[int, int], int]  # see `Choices`

SECONDS = 0.1  # for each comparison
MIN_TURNS = 3
MAX_RUN_SECONDS = 2.0  # tuning a slower program would take minutes
MARGIN = 0.97  # a smaller gain is as likely to be noise
MIN_SHARE = 0.01  # of the whole time. A launch that takes less is left as it is


def _time_run(run: Run, arrays: list[Array]) -> float:
    copies = list(map(memory.copy, arrays))  # a plan may write over its inputs
    start = time.perf_counter()
    run(copies)
    return time.perf_counter() - start


def _take_turns(measure: Callable[[], Any]) -> list[Any]:
    """`measure` runs both sides, so that a busy spell of the machine hits both."""
    found, end = list[Any](), time.perf_counter() + SECONDS
    while len(found) < MIN_TURNS or time.perf_counter() < end:
        found.append(measure())
    return found


def _is_gain(pairs: list[tuple[float, float]]) -> bool:
    return sorted(new / max(old, 1e-9) for new, old in pairs)[len(pairs) * 3 // 4] < MARGIN


def _beats(new: Run, old: Run, arrays: list[Array]) -> bool:
    return _is_gain(_take_turns(lambda: (_time_run(new, arrays), _time_run(old, arrays))))


class _TimedPlan:
    """A plan with some picks, which reports the time of each group of launches."""

    def __init__(self, planned: Any, runner: Callable[[ExecutionPlan], Run]) -> None:
        self.offers: dict[tuple[int, int], list[Any]] = planned.choices.offers
        self._sites = [launch.site for launch in planned.calls]
        self.run = runner(planned.assemble(timed=True))

    def time(self, arrays: list[Array]) -> Counter[int]:
        copies, times = list(map(memory.copy, arrays)), Counter[int]()
        for number, nanoseconds in time_launches(lambda: self.run(copies))[1]:
            times[self._sites[number]] += nanoseconds
        return times


def _find_gains(new: _TimedPlan, old: _TimedPlan, arrays: list[Array]) -> set[int]:
    turns = _take_turns(lambda: (new.time(arrays), old.time(arrays)))
    return {site for site in turns[0][1] if _is_gain([(a[site], b[site]) for a, b in turns])}


def search(
    default: ExecutionPlan,
    plan_with: Callable[[Picks], Any],
    runner: Callable[[ExecutionPlan], Run],
    arrays: list[Array],
) -> ExecutionPlan:
    """Each candidate is tried once, with the winners of those before it."""
    if _time_run(runner(default), arrays) > MAX_RUN_SECONDS:
        return default
    picks, tried = Picks(), set[Any]()
    times = (best := _TimedPlan(plan_with(picks), runner)).time(arrays)
    costly = {group for group, spent in times.items() if spent >= MIN_SHARE * times.total()}
    while True:
        untried = (
            (site, number)
            for site, offers in reversed(best.offers.items())
            for number in reversed(range(len(offers)))
            if site[0] in costly and (site, number) not in tried
        )
        if not (candidates := dict({pair[0][0]: pair for pair in untried}.values())):
            break  # that has the first untried candidate of each group
        tried.update(candidates.items())
        gains = _find_gains(_TimedPlan(plan_with(picks | candidates), runner), best, arrays)
        if won := {site: x for site, x in candidates.items() if site[0] in gains}:
            best = _TimedPlan(plan_with(picks := picks | won), runner)
    tuned: ExecutionPlan = plan_with(picks).assemble() if picks else default
    return tuned if picks and _beats(runner(tuned), runner(default), arrays) else default
