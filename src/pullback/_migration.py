"""The private paths that pickles of release 0.1.0 name, and the objects that they now stand for.

Those pickles also name private modules of `nn`, `optim` and `random`. One that moves needs a row.
"""

import sys
from types import ModuleType
from typing import Any

from pullback._array.exchange import rebuild_tensor
from pullback._array.structured import wrap_payload
from pullback._tensor.parameter import Parameter
from pullback._tensor.trees import TreeDef
from pullback._tracing.jit import Jitted


def restore_old_paths(public: dict[str, Any]) -> None:
    """`public` is the package's namespace. A layer may hold any function in it, as an attribute."""
    families = (
        "arithmetic calculus closeness creation indexing inspection joining mathematics products "
        "reductions repeating searching sets shapes statistics"
    )
    table: dict[str, dict[str, Any]] = {
        "tensor": {"Parameter": Parameter},
        "trees": {"Structure": TreeDef},
        "structured": {"around": wrap_payload},
        "jit": {"Jitted": Jitted},
        "autodiff": {"stop_gradient": public["stop_gradient"]},
        "functions": {},
        "functions.exchange": public | {"unpickle": rebuild_tensor},
        **{f"functions.{family}": public for family in families.split()},
    }
    for path, objects in table.items():
        name = f"pullback._tensor.{path}"
        # Importing an old path imports the package first, and then finds this entry.
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update(objects)
