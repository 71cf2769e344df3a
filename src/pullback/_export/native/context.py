"""The native code that reads a caller's context, and leaves messages in it."""

from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Operand,
    Value,
    Variable,
    lesser,
    load,
    offset,
    select,
    store,
)
from pullback._export.native import interface
from pullback._export.native.interface import MESSAGE_BYTES, Interface
from pullback._export.native.module import Label, LLVMModule
from pullback._support.dtypes import int32, int64, uint8, uint32, uint64

FIRST, SECOND = "\x01", "\x02"  # stand for the numbers in a message


def _write_formatter() -> Kernel:
    """`format(message, template, first, second)`, as a microcontroller may lack `snprintf`."""
    kernel = Kernel(NAME, [POINTER, POINTER, int64, int64])
    message, template, first, second = kernel.parameters
    read, written = Variable(kernel.index(0)), Variable(kernel.index(0))

    def put(character: Operand) -> None:
        store(message, written.get(), kernel.index(character).to(uint8))
        written.set(lesser(written.get() + 1, MESSAGE_BYTES - 1))

    with kernel.forever():
        kernel.leave_if((character := load(template, read.get(), uint8).to(int64)).eq(0))
        read.set(read.get() + 1)
        with kernel.when(character > ord(SECOND)):
            put(character)
        with kernel.when(character <= ord(SECOND)):
            number = select(character.eq(ord(FIRST)), first, second)
            with kernel.when(number < 0):
                put(ord("-"))
            size, place = abs(number).bits(uint64), Variable(kernel.constant(10**18, uint64))
            for _ in kernel.loop(0, 19):
                with kernel.when((size >= place.get()) | place.get().eq(1)):
                    put((size // place.get() % 10).bits(int64) + ord("0"))
                place.set(place.get() // 10)
    put(0)
    return kernel


class Support:
    """What the functions of one program share."""

    def __init__(self, module: LLVMModule, abi: Interface) -> None:
        self.module, self.abi = module, abi
        self.formatter = module.add_function(_write_formatter())
        embedded = [] if abi.is_external else abi.list_weights()
        self.weights = module.add_bytes(b"".join(embedded))  # type: ignore[arg-type]

    def add_text(self, text: str) -> Label:
        return self.module.add_bytes(text.encode("ascii", "backslashreplace") + b"\0")


class CallContext:
    """In a function that gives a code. A caller who passes none gets an empty one."""

    def __init__(self, support: Support, given: Value) -> None:
        self._support, self.kernel, self._abi = support, given.kernel, support.abi
        self._width = self._abi.target.pointer_bytes
        empty = self.kernel.local(8 * interface.MESSAGE + MESSAGE_BYTES)
        for at in range(interface.MESSAGE):
            store(empty, at, self.kernel.index(0))
        self._pointer = select(given.to(int64).eq(0), empty, given)
        self._message = offset(self._pointer, interface.MESSAGE * self._width, uint8)
        store(self._message, 0, self.kernel.constant(0, uint8))

    def get(self, field: int) -> Value:
        return load(self._pointer, field, int64 if self._width == 8 else uint32).to(int64)

    def report(self, template: Value, first: Operand = 0, second: Operand = 0) -> None:
        formatter = self.kernel.symbol(self._support.formatter.name)
        self.kernel.call(formatter, None, self._message, template, first, second)

    def finish(self, code: int) -> None:
        self.kernel.give(self.kernel.constant(code, int32))

    def fail_if(self, condition: Value, code: int, text: str, *numbers: Operand) -> None:
        with self.kernel.when(condition, rarely=True):
            self.report(self.kernel.symbol(self._support.add_text(text).name), *numbers)
            self.finish(code)

    def require_memory(self, address: Value, name: str, alignment: int, size: Operand = 1) -> None:
        is_bad = address.eq(0) | (address & alignment - 1).ne(0)
        text = f"{name} is null" + f", or not aligned to {alignment} bytes" * (alignment > 1)
        self.fail_if(is_bad & self.kernel.index(size).ne(0), interface.BAD_MEMORY, text)

    def find_weights(self) -> Value:
        abi, code = self._abi, interface.BAD_MEMORY
        if not abi.is_external:
            return self.kernel.symbol(self._support.weights.name)
        self.require_memory(address := self.get(interface.WEIGHTS), "weights", 8)
        size, weights = self.get(interface.WEIGHTS_BYTES), address.to(POINTER)
        self.fail_if(
            size.ne(abi.weights_bytes),
            code,
            f"weights_bytes is {FIRST}, not {SECOND}",
            size,
            abi.weights_bytes,
        )
        for at in range(0, interface.DIGEST_BYTES, 8):
            wanted = int.from_bytes(abi.digest[at : at + 8], "little", signed=True)
            found = load(weights, (len(interface.MAGIC) + at) // 8, int64)
            self.fail_if(found.ne(wanted), code, "the weights belong to another export")
        return weights

    def find_state(self) -> Value:
        self.require_memory(state := self.get(interface.STATE), "state", 8, self._abi.state_bytes)
        return state.to(POINTER)
