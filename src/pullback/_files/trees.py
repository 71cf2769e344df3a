"""`save` and `load`: between trees and dotted keys."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pullback._array.creation import zeros_like
from pullback._array.exchange import asarray, copy
from pullback._files import formats
from pullback._files.disk import expand_path
from pullback._files.nesting import Loaded, Outline, is_flat, outline_entry
from pullback._files.sparse import list_parts, restore_like, with_sparse_arrays
from pullback._ir.node import describe
from pullback._support.hints.calls import with_hints
from pullback._tensor.conversion import refuse_masked
from pullback._tensor.patterned import Patterned
from pullback._tensor.scope import detach_node, read
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Tensor, value_of, wrap
from pullback._tensor.trees import MAX_DEPTH, TreeDef, is_array, parts_of
from pullback._tracing.jit import realize
from pullback._tracing.specs import Spec
from pullback.nn._kept import find_kept
from pullback.nn._module import Module, saved_modules, saved_state
from pullback.sparse import issparse
from pullback.tree import flatten, flatten_with_path, unflatten

MAX_LEAVES = 1_000_000
MAX_LISTED = 8
# Each gives the bare value of a subclass, such as a member of an enum.
_PLAIN: dict[type, Any] = {int: int, float: float, complex: complex, str: str.__str__}


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def named_modules(tree: Any) -> dict[str, Module]:
    """Each module in a tree, by what the keys of its tensors start with."""
    roots = flatten_with_path(tree, lambda x: isinstance(x, Module))[0]
    inner = (saved_modules(x, dotted(path)) for path, x in roots if isinstance(x, Module))
    return {key: x for modules in inner for key, x in modules.items()}


def named(operation: str, tree: Any, outline: Outline | None = None) -> dict[str, Any]:
    """Each leaf by its key, and a tied one by all of its keys. A module gives its state.

    The tree's nesting is appended to `outline`, if there is one.
    """
    found: dict[str, Any] = {}
    stack: list[tuple[tuple[str, ...], Any, bool]] = [((), tree, False)]
    visits = 0
    while stack:
        path, x, inside = stack.pop()
        if len(path) > MAX_DEPTH or (visits := visits + 1) > MAX_LEAVES:
            raise ValueError(
                f"{operation}: a tree may be {MAX_DEPTH} deep, and have {MAX_LEAVES:,} parts"
            )
        children: Any
        if isinstance(x, Module):
            children = saved_state(x).items()
        elif isinstance(x, Loaded):
            children = x.branches().items()
        elif issparse(x):
            children = list_parts(x)
        elif opened := parts_of(x):
            names = TreeDef(type(x), opened[0], tuple(opened[1])).names()
            children = x.items() if isinstance(x, dict) else zip(names, opened[1], strict=True)
        else:
            if outline is not None:
                outline.append(None)
            if is_array(x) or not inside:
                if (key := ".".join(path)) in found:
                    raise ValueError(f"{operation}: two leaves would have the key {key!r}")
                found[key] = x
            continue
        inside, children = inside or isinstance(x, Stateful), list(children)
        if outline is not None:
            outline.append(outline_entry(x, [name for name, _ in children]))
        stack += [((*path, str(name)), child, inside) for name, child in children][::-1]
    return found


def _path(operation: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{operation}: the path comes first, not a {type(path).__name__}")
    return expand_path(path)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a tree to a file, with dotted paths as keys.

    The old file stays whole until the new one is. See docs/files.md.

    Args:
        path: The format is safetensors, unless the name ends in `.npy`, `.npz`, `.pt` or `.pth`.
        tree: Its leaves are tensors, NumPy arrays, numbers, strings and None. A module gives its
            state dict.

    Raises:
        TypeError: For any other leaf.
        ValueError: If the suffix is that of a format that cannot be written, such as `.h5`, or two
            leaves would have the same key.
        OSError: If the folder is missing, or the file cannot be written.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pb.save(f"{folder}/run.safetensors", {"model": nn.Linear(2, 3), "epoch": 7})
    ...     list(pb.load(f"{folder}/run.safetensors"))
    ['model.weight', 'model.bias', 'epoch']
    """
    outline: Outline = []
    target, leaves = _path("save", path), named("save", tree, outline)
    leaves = realize({key: _storable(key, leaf) for key, leaf in leaves.items()})
    formats.write(target, leaves, None if is_flat(outline) else outline)


def _storable(key: str, leaf: Any) -> Any:
    refuse_masked(leaf, f"save: {key or 'the tree'!r}")
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm":
        return asarray(leaf)
    if leaf is None or isinstance(leaf, Tensor | bool):
        return leaf
    for kind, to_plain in _PLAIN.items():
        if isinstance(leaf, kind):
            return to_plain(leaf)
    raise TypeError(
        f"save: {key or 'the tree'!r} is a {type(leaf).__name__}, but a file holds only tensors, "
        "arrays of numbers, numbers, strings and None"
    )


@with_hints
def load(path: str | os.PathLike[str], *, like: Any = None, nested: bool = False) -> Any:
    """Read safetensors, `.npy`, `.npz` or what `torch.save` wrote. No code from it runs.

    To fill an existing module, use `module.load_state_dict(pb.load(path))`. Other objects in a
    PyTorch file become plain data, such as a dict of their attributes.

    Args:
        path: A file. For shards, their index or their folder.
        like: A tree whose keys, shapes and dtypes the file must have. The result is a new tree of
            that structure. Each tensor goes where that of `like` is, or else to the default device.
        nested: Return only the tree as it was saved, in plain containers.

    Returns:
        By default a dict; for `.npy`, a tensor. The dict lists the dotted keys, and also gives each
        part of a nested tree as it was saved, so `run["model"]["bias"]` is `run["model.bias"]`.

    Raises:
        ValueError: If the file is corrupt or of another format, or its keys or shapes do not fit
            `like`.
        TypeError: If a dtype does not fit `like`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pb.save(f"{folder}/pair.safetensors", (pb.ones(2), {"name": "ones"}))
    ...     pb.load(f"{folder}/pair.safetensors")[1]
    ...     pb.load(f"{folder}/pair.safetensors", like=(pb.zeros(2), {"name": ""}))
    {'name': 'ones'}
    (Tensor([1., 1.], dtype=float32), {'name': 'ones'})
    """
    found, tree = formats.read(_path("load", path))
    if like is not None:
        return _restore(f"load: {path}", found, like)
    if tree is None:
        return found
    tree = with_sparse_arrays(tree)
    return tree if nested or issparse(tree) else Loaded.of(tree)


def _with_kept(like: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A copy of `like` whose modules have the tensors that the saved ones kept while they ran.

    Also the leaves to load: those `given`, and what only the modules of `like` have kept.
    """
    wanted = named("load: like", like)
    if not find_kept(named_modules(like), wanted, given):
        return like, given
    leaves, structure = flatten(like)
    like, unsaved = unflatten(structure, leaves), set[str]()
    for kept in find_kept(named_modules(like), wanted, given):
        kept.replace(lambda key: asarray(given[key]))
        unsaved.update(() if kept.given else kept.own)
    return like, given | {key: x for key, x in named("load: like", like).items() if key in unsaved}


def _restore(operation: str, found: Any, like: Any) -> Any:
    like, given = _with_kept(like, named(operation, found))
    wanted = named("load: like", like)
    pairs, structure = flatten_with_path(like, issparse)
    own = {dotted(path) for path, _ in pairs}
    ties = defaultdict(list)
    for key, leaf in wanted.items():
        if key not in own and isinstance(leaf, Tensor):
            ties[id(leaf)].append(key)
    missing, leaves = [], []
    for path, old in pairs:
        if issparse(old):
            prefix = dotted((*path, ""))
            missing += (absent := [prefix + x for x in old._parts if prefix + x not in given])
            new = old if absent else restore_like(operation, prefix, given, old)
            leaves.append(new.with_data(_in_kind(new.data, old.data)))
            continue
        keys = [key for key in (dotted(path), *ties[id(old)]) if key in wanted]
        if present := [key for key in keys if key in given]:  # one key of a tie is enough
            leaves.append(_restore_leaf(operation, present, given, old))
        elif getattr(old, "_optional", False):
            leaves.append(_in_kind(zeros_like(old), old) if isinstance(old, Tensor) else 0)
        else:
            missing += keys[:1]
            leaves.append(_in_kind(old, old) if isinstance(old, Tensor) else old)
    extra = [key for key, leaf in given.items() if leaf is not None and wanted.get(key) is None]
    if missing or extra:
        problems = (
            f"{kind} keys: {', '.join(map(repr, keys[:MAX_LISTED]))}"
            + f" and {len(keys) - MAX_LISTED} more" * (len(keys) > MAX_LISTED)
            for kind, keys in (("missing", missing), ("unexpected", extra))
            if keys
        )
        raise ValueError(f"{operation} does not fit `like`; {'; '.join(problems)}")
    return unflatten(structure, leaves)


def _restore_leaf(operation: str, keys: list[str], given: dict[str, Any], old: Any) -> Any:
    new = given[keys[0]]
    if not isinstance(old, Tensor | np.ndarray | np.generic | Spec):
        return new
    for key in keys:
        if not isinstance(x := given[key], Tensor | np.ndarray | np.generic):
            raise TypeError(f"{operation}: {key!r} is a {type(x).__name__}, not a tensor")
        if x.shape != old.shape or x.dtype != old.dtype:
            raise (ValueError if x.shape != old.shape else TypeError)(
                f"{operation}: {key!r} is {describe(x.shape, x.dtype)}, but `like` has "
                f"{describe(old.shape, old.dtype)}"
            )
        if x is not new and _bytes(x) != _bytes(new):
            raise ValueError(f"{operation}: {keys[0]!r} and {key!r} differ, but `like` ties them")
    if isinstance(old, np.ndarray | np.generic):
        return np.array(new) if isinstance(old, np.ndarray) else np.array(new)[()]
    return _in_kind(asarray(new), old) if isinstance(old, Tensor) else copy(new)


def _bytes(x: Any) -> bytes:
    return value_of(asarray(x), "load").tobytes()


def _in_kind(x: Tensor, old: Tensor) -> Tensor:
    """A new tensor with the value of `x`, of the class of `old`, and frozen or taped like it."""
    x = x._on("load", old._get_device())
    if isinstance(x, Patterned) and (type(old) is Tensor or isinstance(old, Patterned)):
        return copy(x)
    new = wrap(detach_node(read(x)), Tensor if isinstance(old, Patterned) else type(old))
    new._frozen = old._frozen
    return new.requires_grad_() if old._taped else new
