"""The thread pool's code for Arm, whose weaker ordering no emulator on x86 shows."""

import re

import llvmlite.binding as llvm
import pytest

from pullback._codegen.llvm.render import render
from pullback._runtime.cpu import vm

TRIPLES = "aarch64-unknown-linux-gnu", "arm64-apple-darwin"


def list_instructions(kernel, triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine("neoverse-v1", opt=1)
    text = machine.emit_assembly(llvm.parse_assembly(render(kernel, triple)))
    return re.findall(r"^\t([a-z]\w*)", text, re.MULTILINE)


@pytest.mark.parametrize("triple", TRIPLES)
@pytest.mark.parametrize("write", [vm.worker, vm.interpreter])
def test_every_atomic_both_acquires_and_releases(write, triple):
    """This CPU also has LDAPR, which may pass an earlier store and so would lose a wake-up."""
    found = {x for x in list_instructions(write(), triple) if re.match("lda|swp|cas|ldx|stx", x)}
    assert found == {"ldar", "ldaddal", "swpal"}


@pytest.mark.parametrize("triple", TRIPLES)
def test_a_worker_refetches_between_joining_a_job_and_running_it(triple):
    steps = re.findall(r"atomicrmw add|isb\(i32 15|call void %", render(vm.worker(), triple))
    assert steps[steps.index("atomicrmw add") :][:4] == [
        "atomicrmw add",  # joins
        "isb(i32 15",
        "atomicrmw add",  # claims a block
        "call void %",
    ]
