"""What the user's running instruction is about to do with a value.

`x.size(0)` and `a, b = x.max(1)` fail inside Python, on a plain int or iterator, where no hint
could be added. Where the bytecode is not recognised, that plain error is what remains.
"""

import opcode
from types import FrameType

_UNPACK = opcode.opmap["UNPACK_SEQUENCE"]
# Since Python 3.12, a method is loaded by LOAD_ATTR with the low bit of its argument set.
_HAS_LOAD_METHOD = opcode.opmap.get("LOAD_METHOD", 256) < 256
_LOAD_METHOD = opcode.opmap["LOAD_METHOD" if _HAS_LOAD_METHOD else "LOAD_ATTR"]


def is_being_called(frame: FrameType) -> bool:
    """Whether `frame` is loading an attribute in order to call it."""
    code, at = frame.f_code.co_code, frame.f_lasti
    return code[at] == _LOAD_METHOD and (_HAS_LOAD_METHOD or code[at + 1] & 1 == 1)


def is_unpacked_as_pair(frame: FrameType) -> bool:
    """Whether `frame` is unpacking something into two targets."""
    code, at = frame.f_code.co_code, frame.f_lasti
    return code[at] == _UNPACK and code[at + 1] == 2 and code[at - 2] != opcode.EXTENDED_ARG
