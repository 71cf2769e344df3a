"""Reading a pickle as data. It imports nothing, and calls only what its caller offers.

`pickle.Unpickler` can be kept to a list of names too, but it allocates whatever a damaged length
or index says, and overflows the C stack on a deeply nested key.
"""

import itertools
import pickletools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from pullback._files.limits import Budget

MAX_OPERATIONS = 20_000_000  # a tensor takes about 25
MAX_KEY_PARTS = 64
MAX_ALIKE = 256  # keys with one hash. Each is compared with all the others

_KEY_PARTS = int | float | complex | str | bytes | np.generic | np.dtype | None
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": bool,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
_LITERALS = {
    op.name
    for op in pickletools.opcodes
    if op.arg and not op.stack_before and op.stack_after not in ([], [pickletools.anyobject])
}
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_MARKED = {"TUPLE", "APPENDS", "SETITEMS", "ADDITEMS", "FROZENSET"}


class Global(str):
    """The dotted name of a class or function."""

    __slots__ = ()


class Instance:
    """What a pickle says of an object that is never made: the call, and what it then adds."""

    __slots__ = ("arguments", "items", "keywords", "maker", "pairs", "state")

    def __init__(self, maker: Any, arguments: tuple[Any, ...], keywords: Any = None) -> None:
        self.maker, self.arguments, self.keywords = maker, arguments, keywords
        self.state: Any = None
        self.items: list[Any] = []
        self.pairs: dict[Any, Any] = {}


class Opaque:
    """A value of the caller's. As a key it counts by its identity, as an `Instance` does."""


def is_plain(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return all(map(is_plain, key))
    return isinstance(key, _KEY_PARTS)


class Unpickler:
    """`names` gives globals a value, or a function to call. Any other call gives an `Instance`."""

    def __init__(
        self, names: Mapping[str, Any], persistent: Callable[[Any], Any], budget: Budget
    ) -> None:
        self._persistent, self._budget, self._names = persistent, budget, dict(names)
        self._alike: dict[int, list[Any]] = defaultdict(list)
        for module in ("builtins", "__builtin__"):
            self._names[f"{module}.set"] = lambda items=(): set(self._keys(items))
            self._names[f"{module}.frozenset"] = lambda items=(): frozenset(self._keys(items))
        self._names["collections.defaultdict"] = lambda factory=None: {}
        self._names["collections.deque"] = lambda items=(), longest=None: list(items)
        self._names["collections.Counter"] = lambda counts: {**counts}
        self._names["collections.OrderedDict"] = lambda pairs=(): {
            self._keys([key])[0]: value for key, value in pairs
        }

    def read(self, stream: Any) -> Any:
        """The next pickle in `stream`, which is in memory."""
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        for op, argument, _ in itertools.islice(pickletools.genops(stream), MAX_OPERATIONS):
            name = op.name
            if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name in _LITERALS:
                stack.append(argument)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name]())
            elif name == "MARK":
                outer.append(stack)
                stack = []
            elif name in _MARKED:
                items, stack = stack, outer.pop()
                self._collect(name, items, stack)
            elif name in _COUNTS:
                self._collect(name, [stack.pop() for _ in range(_COUNTS[name])][::-1], stack)
            elif name == "GLOBAL":
                stack.append(self._named(str(argument).replace(" ", ".")))
            elif name == "STACK_GLOBAL":
                stack[-2:] = [self._named(".".join(self._paid(stack[-2:])))]
            elif name in ("REDUCE", "NEWOBJ"):
                stack[-2:] = [self._call(*stack[-2:])]
            elif name == "NEWOBJ_EX":
                stack[-3:] = [Instance(*stack[-3:])]
            elif name == "BUILD":
                state = stack.pop()
                if type(stack[-1]) is Instance:
                    stack[-1].state = state
                elif not isinstance(stack[-1], dict):  # a state dict has the attribute `_metadata`
                    raise ValueError(f"it sets attributes of a {type(stack[-1]).__name__}")
            elif name == "POP":  # these two follow a tuple that is part of a cycle
                stack.pop()
            elif name == "POP_MARK":
                stack = outer.pop()
            elif name == "BINPERSID":
                stack[-1] = self._persistent(self._paid(stack[-1]))
            elif name == "STOP":
                return stack.pop()
            elif name not in ("PROTO", "FRAME"):
                raise ValueError(
                    f"its pickle has the operation {name}, which plain data does not need"
                )
        raise ValueError(f"its pickle has more than {MAX_OPERATIONS:,} operations")

    def _call(self, maker: Any, arguments: tuple[Any, ...]) -> Any:
        if type(arguments) is not tuple or not isinstance(maker, Global | Instance):
            raise ValueError("it is corrupt: its pickle calls what is no function")
        if type(maker) is Global and (function := self._names.get(maker)):
            return function(*self._paid(arguments))
        return Instance(maker, arguments)

    def _collect(self, name: str, items: list[Any], stack: list[Any]) -> None:
        if name.startswith("TUPLE"):
            stack.append(tuple(items))
        elif name.startswith("APPEND"):
            list.extend(stack[-1].items if type(stack[-1]) is Instance else stack[-1], items)
        elif name.startswith("SETITEM"):
            pairs = stack[-1].pairs if type(stack[-1]) is Instance else stack[-1]
            dict.update(pairs, zip(self._keys(items[::2]), items[1::2], strict=True))
        elif name == "ADDITEMS":
            set.update(stack[-1], self._keys(items))
        else:
            stack.append(frozenset(self._keys(items)))

    def _named(self, name: str) -> Any:
        value = self._names.get(name)
        return Global(name) if value is None or callable(value) else value

    def _paid(self, arguments: Any) -> Any:
        """A call may copy its arguments, and two bytes of a pickle can give them again."""
        sizes = (len(x) for x in arguments if isinstance(x, Sized))
        self._budget.spend(len(arguments) + sum(sizes), "copies of its own parts")
        return arguments

    def _keys(self, items: Iterable[Any]) -> list[Any]:
        """`items`, each of which is quick to hash and to look up."""
        found = list(items)
        for item in found:
            parts = [item]
            for part in parts:
                if type(part) in (tuple, frozenset):
                    parts += part
                elif not isinstance(part, _KEY_PARTS | Instance | Opaque):
                    raise ValueError("it is corrupt: a key in it cannot be hashed")
                if len(parts) > MAX_KEY_PARTS:
                    raise ValueError(f"a key in it has more than {MAX_KEY_PARTS} parts")
            if type(item) is not str and item not in (alike := self._alike[hash(item)]):
                alike.append(item)
                if len(alike) > MAX_ALIKE:
                    raise ValueError(f"more than {MAX_ALIKE} keys in it have one hash")
        return found
