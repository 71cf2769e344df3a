"""What code generation must know of every operation, of llvmlite and of LLVM."""

import ctypes
import gc

import numpy as np
import pytest
from llvmlite.binding import TargetMachine

import pullback as pb
from pullback._codegen.elementwise import TABLES
from pullback._codegen.language import NAME, POINTER, Kernel, load, store
from pullback._codegen.vectors import first_lanes
from pullback._primitives.arithmetic import Identity
from pullback._primitives.elementwise import Elementwise
from pullback._runtime.cpu import emitting, jit, vm

# These need the types, and so stand in `elementwise.apply`. A check is an opcode.
ELSEWHERE = {"bitcast", "convert", "nextafter", "check_index"}


def is_rewritten(op):
    return isinstance(op, Identity) or type(op).expansion is not Elementwise.expansion


def test_each_elementwise_primitive_has_code_for_each_kind_that_it_takes():
    found = [
        x for x in gc.get_objects() if issubclass(type(x), Elementwise) and not is_rewritten(x)
    ]
    wanted = {(x.name, kind) for x in found for kind in x.kinds if x.name not in ELSEWHERE}
    assert len(wanted) > 100
    assert {(name, kind) for name, kind in wanted if name not in TABLES[kind]} == set()


def test_the_same_code_comes_without_llvmlite_s_private_functions(monkeypatch):
    want, public, calls = emitting.object_code(vm.interpreter()), TargetMachine.emit_object, []
    monkeypatch.setattr(emitting, "_PRIVATE", ["LLVMPY_Gone"] * 4)
    monkeypatch.setattr(TargetMachine, "emit_object", lambda *xs: calls.append(1) or public(*xs))
    assert emitting.object_code(vm.interpreter()) == want
    assert calls


@pytest.mark.parametrize("lanes", [2, 8])
@pytest.mark.parametrize(
    ("wide", "narrow"), [(pb.int64, pb.int32), (pb.int64, pb.int8), (pb.uint32, pb.uint16)]
)
def test_one_truncated_lane_is_stored_at_its_own_width(wide, narrow, lanes):
    """LLVM 22 would store it at the old width, on AVX-512."""

    def write():
        kernel = Kernel(NAME, [POINTER, POINTER])
        source, target = kernel.parameters
        x = load(source, 0, wide, lanes)
        store(target, 0, ((x + x) >> 1).to(narrow), first_lanes(lanes, kernel.index(1)))
        return kernel

    code = jit.code_for(("one lane", wide.name, narrow.name, lanes), write)
    source, target = np.full(lanes, 5, wide), np.full(16, 7, narrow)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(code.address)
    function(source.ctypes.data, target.ctypes.data)
    assert target.tolist() == [5] + [7] * 15
