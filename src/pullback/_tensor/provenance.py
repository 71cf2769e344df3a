"""Telling the user's own code from that of installed libraries."""

import os
import sys
import sysconfig
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib")})
_clients: set[str] = set()  # installed packages that are written with pullback
_searched: dict[str, int] = {}  # how many names each module had when it was last looked through


def is_users_module(namespace: dict[str, Any]) -> bool:
    """Whether a module's code is the user's. Other libraries' settings are not followed."""
    package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    if package == "pullback":
        return False
    if not isinstance(file, str):  # a notebook, or a module that is built into Python
        return package not in sys.stdlib_module_names
    if not _is_installed(file):
        return not file.startswith(_STANDARD_LIBRARY)
    if package not in _clients and _searched.get(file) != len(namespace):
        _searched[file] = len(namespace)
        _clients.update([package] * any(map(_is_ours, list(namespace.values()))))
    return package in _clients


def _is_ours(value: Any) -> bool:
    if type(value) is ModuleType:
        return value.__name__.partition(".")[0] == "pullback"
    is_defined = type(value) in (type, FunctionType)
    return is_defined and str(value.__module__).partition(".")[0] == "pullback"


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return is_users_module(vars(module) if module else {"__name__": kind.__module__})


@lru_cache(maxsize=1024)
def is_library_file(file: str) -> bool:
    """Whether it is a module of an installed library that was not written for pullback."""
    if not _is_installed(file):
        return False
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return any(x.get("__file__") == file and not is_users_module(x) for x in namespaces)


def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file
