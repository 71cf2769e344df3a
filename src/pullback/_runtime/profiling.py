"""`pb.profile`: counts of traces, compilations and launches, and the time of each kernel."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

active: list[profile] = []

MAX_SHOWN = 60  # kernels, when a profile is printed


class KernelTime(NamedTuple):
    kernel: str
    source: str
    launches: int
    seconds: float


class profile:  # noqa: N801 (it reads as a function)
    """Records what all threads run inside a `with` block. Print it to see the slowest kernels.

    It takes no arguments. Only compiled code is timed, and small graphs outside `jit` run on NumPy.

    Attributes:
        traces: The times that `jit` ran Python.
        compilations: The kernels that were turned into machine code.
        launches: The kernels that ran.

    >>> double, x = pb.jit(lambda x: x * 2), pb.asarray([1.0, 2.0, 3.0])
    >>> with pb.profile() as p:
    ...     _ = double(x).tolist(), double(x).tolist()
    >>> p.traces, p.launches
    (1, 2)
    """

    def __init__(self) -> None:
        self.traces = self.compilations = self.launches = 0
        self._launches: Counter[tuple[str, str]] = Counter()
        self._nanoseconds: Counter[tuple[str, str]] = Counter()

    def __enter__(self) -> profile:
        active.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        active.remove(self)

    @property
    def kernels(self) -> list[KernelTime]:
        """Each kernel's name, source line, launches and total seconds, slowest first."""
        ranked = self._nanoseconds.most_common()
        return [KernelTime(*key, self._launches[key], total / 1e9) for key, total in ranked]

    def __repr__(self) -> str:
        lines = [
            f"{self.traces} traces, {self.compilations} compilations, {self.launches} launches"
        ]
        if kernels := self.kernels:
            lines.append(f"{'ms':>10} {'launches':>9}  kernel")
        lines += [
            f"{k.seconds * 1e3:10.3f} {k.launches:9}  {k.kernel}  {k.source}"
            for k in kernels[:MAX_SHOWN]
        ]
        if rest := kernels[MAX_SHOWN:]:
            seconds, launches = sum(k.seconds for k in rest), sum(k.launches for k in rest)
            lines.append(f"{seconds * 1e3:10.3f} {launches:9}  {len(rest)} more")
        return "\n".join(lines)


def count(what: str) -> None:
    for recorder in active:
        setattr(recorder, what, getattr(recorder, what) + 1)


def record(kernel: str, source: str, nanoseconds: int) -> None:
    count("launches")
    for recorder in active:
        recorder._launches[kernel, source] += 1
        recorder._nanoseconds[kernel, source] += nanoseconds
