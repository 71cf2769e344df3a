"""NumPy's ways to map a function, on `vmap`."""

import re
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import pullback as pb
from pullback._array.arguments import axis_of
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Dim, Shape
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap

_CORE = r"\((?:\w+(?:,\w+)*)?\)"
_SIGNATURE = rf"{_CORE}(,{_CORE})*->{_CORE}(,{_CORE})*"
Cores = list[list[str]]  # for each operand, the names of the axes that the function sees


def _parse(signature: str) -> list[Cores]:
    if not re.fullmatch(_SIGNATURE, text := "".join(signature.split())):
        raise ValueError(f"vectorize: {signature!r} is not a signature such as '(m,n),(n)->(m)'")
    return [[re.findall(r"\w+", x) for x in re.findall(_CORE, side)] for side in text.split("->")]


def _match(what: str, shapes: list[Shape], cores: Cores, sizes: dict[str, Dim]) -> list[Shape]:
    """The axes before the cores. Each name is noted in `sizes`, and must keep its size."""
    if len(shapes) != len(cores):
        raise TypeError(f"vectorize: the signature has {len(cores)} {what}s, not {len(shapes)}")
    for shape, names in zip(shapes, cores, strict=True):
        pairs = zip(names[::-1], shape[::-1], strict=False)
        if len(shape) < len(names) or any(sizes.setdefault(x, n) != n for x, n in pairs):
            raise ValueError(
                f"vectorize: the {what} of shape {shape} does not fit ({','.join(names)}), "
                f"with the sizes {sizes}"
            )
    return [shape[: len(shape) - len(names)] for shape, names in zip(shapes, cores, strict=True)]


def _map_broadcast(f: Callable[..., Any], xs: list[Tensor], stacks: list[Shape]) -> Any:
    """An operand is not mapped along the axes where it broadcasts, so its work is not repeated."""
    shape = broadcast_shapes("vectorize", *stacks)
    for axis in range(-1, -len(shape) - 1, -1):
        mapped = [0 if len(own) >= -axis and own[axis] == shape[axis] else None for own in stacks]
        f = pb.vmap(f, tuple(mapped))
    units = [[i for i, n in enumerate(own) if n != shape[i - len(own)]] for own in stacks]
    return f(*(pb.squeeze(x, tuple(axes)) for x, axes in zip(xs, units, strict=True)))


def vectorize(
    pyfunc: Callable[..., Any],
    /,
    *,
    excluded: Collection[int | str] = (),
    signature: str | None = None,
) -> Callable[..., Any]:
    """`pyfunc`, a function of scalars, made to broadcast over tensors. It is traced, as by `vmap`.

    A `signature` such as "(m,n),(n)->(m)" lets it see the last axes of its arguments. The
    positions and keywords in `excluded`, and None, are passed as they are.

    >>> pb.vectorize(pb.dot, signature="(n),(n)->()")(pb.ones((2, 3)), pb.arange(3.0)).tolist()
    [3.0, 3.0]
    """
    inputs, outputs = (None, None) if signature is None else _parse(signature)

    @wraps(pyfunc, updated=())
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        keys = [key for key, x in given.items() if key not in excluded and x is not None]
        xs, sizes = [wrap(node_of(given[key])) for key in keys], dict[str, Dim]()
        stacks = _match("argument", [x.shape for x in xs], inputs or [[]] * len(xs), sizes)

        def call(*cores: Tensor) -> Any:
            now = given | dict(zip(keys, cores, strict=True))
            result = pyfunc(*[now.pop(at) for at in range(len(args))], **now)
            parts = [wrap(node_of(x)) for x in (result if isinstance(result, tuple) else [result])]
            shapes = [x.shape for x in parts]
            if any(_match("result", shapes, outputs or [[]] * len(parts), sizes)):
                raise ValueError(
                    f"vectorize: results of shapes {shapes} have axes that no signature names"
                )
            return tuple(parts) if isinstance(result, tuple) else parts[0]

        return _map_broadcast(call, xs, stacks)

    return vectorized


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """`func1d(line, *args, **kwargs)` for each line along `axis`, whose place its result takes.

    >>> pb.apply_along_axis(pb.diff, 0, pb.asarray([[1, 2], [4, 8]])).tolist()
    [[3, 6]]
    """
    axis = axis_of("apply_along_axis", axis, pb.shape(arr))
    lines = pb.moveaxis(arr, axis, -1)
    results = _map_broadcast(
        lambda line: wrap(node_of(func1d(line, *args, **kwargs))), [lines], [lines.shape[:-1]]
    )
    added = results.ndim - lines.ndim + 1
    return pb.moveaxis(results, range(-added, 0), range(axis, axis + added))
