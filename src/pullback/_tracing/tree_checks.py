"""Tree checks: refusing tensors inside opaque objects, which transformations would skip."""

import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from pullback._tensor.parameter import Parameter
from pullback._tensor.scope import identity
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import STATIC, FlatTree, TreeDef, ends, find_contents, is_array

_TREES = "plain tuples, lists, dicts, dataclasses and modules"


def _arrays_in(value: Any) -> list[Any]:
    found = (x for x in find_contents(value) if is_array(x) or isinstance(x, Stateful))
    return FlatTree(list(found), is_array).leaves


def hides_arrays(value: Any) -> bool:
    return not isinstance(value, int | float | str) and bool(_arrays_in(value))


def refuse_hidden(operation: str, flat: FlatTree, remedy: str = "") -> None:
    """Raise if an opaque object hides an array from an operation that has to reach them all."""
    for value in filter(hides_arrays, flat.constants):
        raise TypeError(
            f"{operation}: cannot reach the arrays in a {type(value).__name__}; keep them in "
            f"{_TREES}{remedy}"
        )


def refuse_as_primal(operation: str, flat: FlatTree) -> None:
    """Refuse an opaque object, which would come back unchanged as its own gradient."""
    for value in flat.constants:
        is_container = isinstance(value, Mapping | list | tuple) or hides_arrays(value)
        if is_container or flat.structure.kind is STATIC:
            raise TypeError(
                f"{operation}: cannot differentiate with respect to a {type(value).__name__}; use "
                f"tensors, or {_TREES} of them"
            )


def _modules_behind(value: Any, depth: int = 4) -> list[Stateful]:
    """Those that a function is bound to, wraps or closes over."""
    if isinstance(value, Stateful):
        return [value]
    if not callable(value) or not depth:
        return []
    inner = [getattr(value, name, None) for name in ("__self__", "__wrapped__", "func")]
    if isinstance(value, FunctionType):
        inner += inspect.getclosurevars(value).nonlocals.values()
    return [module for item in inner for module in _modules_behind(item, depth - 1)]


def refuse_hidden_parameters(
    operation: str, structures: Sequence[TreeDef], closure: list[Tensor]
) -> None:
    """A module's attribute would use the original parameters, and their gradient would be 0."""
    used = {identity(x) for x in closure if isinstance(x, Parameter) and not x._frozen}

    def any_used(leaves: list[Any]) -> bool:
        return any(isinstance(x, Tensor) and identity(x) in used for x in leaves)

    for path, end in (pair for structure in structures for pair in ends(structure)) if used else ():
        if end.kind is not STATIC:
            continue
        name, value = path.lstrip("."), end.keys.value
        if any_used(FlatTree(_modules_behind(value)).leaves):
            raise TypeError(
                f"{operation}: the function `{name}` hides a module, whose parameters would get no "
                "gradient. Keep the module itself as the attribute, and wrap it where it is "
                "called; or freeze it."
            )
        if any_used(_arrays_in(value)):
            raise TypeError(
                f"{operation}: the {type(value).__name__} `{name}` hides parameters, which would "
                f"get no gradient. Keep them in {_TREES}, or freeze them."
            )
