"""The process-wide options behind `pb.config`."""

import operator
import os
from collections.abc import Callable
from typing import Any

from pullback._support import devices, dtypes, platform

MAX_THREADS = 256


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"must be {' or '.join(map(repr, choices))}")
        return value

    return parse


def _threads(value: Any) -> int:
    count = int(value) if isinstance(value, str) and value.isdigit() else value
    if not hasattr(count, "__index__") or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"must be a whole number from 1 to {MAX_THREADS}")
    return operator.index(count)


def _default_float(value: Any) -> dtypes.DType:
    name = value.__name__ if isinstance(value, type) else str(value)
    return dtypes.canonical(_one_of("float32", "float64")(name))


def _folder(value: Any) -> str:
    if "\0" in (path := os.fsdecode(value)):
        raise ValueError("a path cannot hold a null character")
    return os.path.abspath(os.path.expanduser(path))


def _switch(value: Any) -> bool:
    return _one_of("1", "true", "0", "false")(str(value).lower()) in ("1", "true")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "threads": _threads,
    # The string in `NAMES` itself, since devices are compared with `is`.
    "device": lambda value: devices.NAMES[devices.NAMES.index(_one_of(*devices.NAMES)(value))],
    "default_float": _default_float,
    "compile": _one_of("auto", "always", "never"),
    "cache_dir": _folder,
    "check_nans": _switch,
    "tf32": _switch,
    "autotune": _switch,
}


def _parse(name: str, value: Any, shown_as: str) -> Any:
    try:
        return _PARSERS[name](value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{shown_as}={value!r}: {error}") from None


class Options:
    def __init__(self) -> None:
        self.threads = min(platform.usable_cores(), MAX_THREADS)
        self.device: str = devices.CPU
        self.default_float = dtypes.float32
        self.compile = "auto"
        self.cache_dir = platform.default_cache_dir()
        self.check_nans = False
        self.tf32 = False
        self.autotune = False
        # Replaced whenever something that a traced function may depend on changes: an option, a
        # module's attribute, a tensor's type. While it is unchanged, `jit` skips those checks.
        self.epoch = object()
        for name in _PARSERS:
            variable = f"PULLBACK_{name.upper()}"
            if text := os.environ.get(variable):
                setattr(self, name, _parse(name, text, variable))

    def touch(self) -> None:
        self.epoch = object()


options = Options()


class config:  # noqa: N801 (it reads as a function)
    """Set options for the whole process: for good, or until the end of a `with` block.

    - `threads`: How many threads compiled code uses, from 1 to 256. By default, one for each core
      that the process may use.
    - `device`: Where new tensors are made: "cpu", the default, "cuda" or "webgpu".
    - `default_float`: The type of new floating tensors: "float32", the default, or "float64".
    - `compile`: "auto", the default, compiles what is jitted or large, and runs the rest on NumPy.
      The others are "always" and "never".
    - `cache_dir`: The folder for compiled code, which is safe to delete. `pullback info` shows it.
    - `check_nans`: True runs everything on NumPy, and raises at the first operation to make a NaN.
    - `tf32`: True lets CUDA round the operands of large float32 matmuls to TF32.
    - `autotune`: True times several schedules at a CPU program's first call, and keeps the fastest.

    Each also has an environment variable, such as `PULLBACK_THREADS`, which is read on import.

    Raises:
        TypeError: For an unknown option.
        ValueError: For a value that its option does not take. No option changes then.

    >>> with pb.config(default_float="float64"):
    ...     pb.ones(2).dtype
    dtype('float64')
    >>> pb.ones(2).dtype
    dtype('float32')
    """

    def __init__(self, **settings: Any) -> None:
        if unknown := sorted(settings.keys() - _PARSERS.keys()):
            known = ", ".join(_PARSERS)
            raise TypeError(f"config: there is no option {unknown[0]!r}; the options are {known}")
        parsed = {name: _parse(name, v, f"config: {name}") for name, v in settings.items()}
        self._before = {name: getattr(options, name) for name in parsed}
        vars(options).update(parsed)
        options.touch()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        vars(options).update(self._before)
        options.touch()
