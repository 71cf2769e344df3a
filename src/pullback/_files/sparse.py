"""Sparse arrays in files: each is a dict of its parts, with its format under a key of its own."""

from typing import Any

from pullback._ir.node import describe
from pullback.sparse._arrays import FORMATS, sparray

FORMAT = "__sparse__"


def list_parts(array: sparray) -> list[tuple[str, Any]]:
    tensors = zip(array._parts, (array._payload, *array._pattern.indices), strict=True)
    return [(FORMAT, array.format), *tensors, ("shape", array.shape)]


def _assemble(kind: Any, parts: list[Any], shape: Any) -> Any:
    """Through the constructor, since a file's indices have to be checked."""
    return kind((parts[0], parts[1:]) if kind.format == "coo" else tuple(parts), shape)


def with_sparse_arrays(tree: Any) -> Any:
    """A loaded tree, with an array in the place of each dict of its parts."""
    if type(tree) in (list, tuple):
        return type(tree)(map(with_sparse_arrays, tree))
    if type(tree) is not dict:
        return tree
    kind = FORMATS.get(name) if type(name := tree.get(FORMAT)) is str else None
    if kind and tree.keys() == {FORMAT, *kind._parts, "shape"}:
        return _assemble(kind, [tree[part] for part in kind._parts], tree["shape"])
    return {key: with_sparse_arrays(child) for key, child in tree.items()}


def restore_like(operation: str, prefix: str, given: dict[str, Any], old: sparray) -> Any:
    """The array under `prefix`, with the saved pattern. That of a module has no saved shape."""
    parts = [given[prefix + part] for part in old._parts]
    shape = tuple(given.get(f"{prefix}shape.{axis}", n) for axis, n in enumerate(old.shape))
    saved = (
        given.get(prefix + FORMAT, old.format),
        describe(shape, getattr(parts[0], "dtype", old.dtype)),
    )
    if saved != (ours := (old.format, describe(old.shape, old.dtype))):
        raise ValueError(f"{operation}: {prefix[:-1]!r} is {saved}, but `like` has {ours}")
    return _assemble(type(old), parts, shape)._on("load", old._payload._get_device())
