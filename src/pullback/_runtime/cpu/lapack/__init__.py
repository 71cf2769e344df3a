"""The extern calls that compiled code hands to LAPACK and BLAS."""

from collections.abc import Callable

from pullback._ir.loop_ops import Invocation
from pullback._ir.node import Primitive, Step
from pullback._loops.machine import Machine
from pullback._primitives.linalg.decompositions import SVD
from pullback._runtime.cpu.lapack import factorizations, spectral
from pullback._runtime.cpu.lapack.calling import Job
from pullback._runtime.cpu.native import Native

# Each function gets a job and the call's parameters, and lists the steps for one matrix.
RECIPES: dict[Primitive, Callable[..., None]] = factorizations.RECIPES | spectral.RECIPES


def count_phase_pairs(step: Step) -> int:
    return 2 if step.op is SVD and step.params == ("reduced",) else 0


def make_native(invocation: Invocation, machine: Machine) -> Native:
    job = Job(invocation, machine)
    RECIPES[invocation.step.op](job, *invocation.step.params)
    return job.native()
