"""What the native version of an extern call gives the plan that holds it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pullback._codegen.language import Value

FIRST, LAST = -1, -2  # the phases around all others


class Address(int):
    """Among constants, where a table or a library's function lies in this process.

    An exported program takes the `target` instead: the array, the function's symbol, or None for
    a function that it does without.
    """

    target: Any

    @staticmethod
    def of(target: Any, address: int | None = None) -> "Address":
        (found := Address(target.ctypes.data if address is None else address)).target = target
        return found


class Native(NamedTuple):
    """An extern call in the kernel language.

    `write(arrays, constants, scratch, phase, block)` gets pointers to the contiguous inputs, which
    it must not change, then to the results, and then to the shared memory. Its code may depend on
    nothing but `key`, whose repr names it on disk: sizes and addresses are `constants`.

    Each phase from 0 on is called for each of its `blocks`. Around a factorisation's phase 0 come
    FIRST and LAST. If it has pairs of phases, it is called after 0 with 1 and 2, perhaps at once on
    two `threads`, then with 3 and 4, and so on, and with one more.
    """

    key: Hashable
    constants: Sequence[int]
    scratch_bytes: int  # for each thread
    write: Callable[[list[Value], Value, Value, Value, Value], None]
    blocks: Sequence[int]
    threads: int = 1
    shared_bytes: int = 0
