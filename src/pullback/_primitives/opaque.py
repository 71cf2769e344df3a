"""Primitives that run a user's own code: a kernel, or a Python function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback._ir.node import Node, Params, Tangents
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.extern import ExternCall


class Use(NamedTuple):
    """The parameters of an `Opaque`.

    Each `vmap` adds an axis in front of the grid and of the results, and a mask in front of
    `stacked`, which says which inputs have that axis.
    """

    code: Any  # it has a `name`, and the `dtypes` of the results
    grid: Shape
    shapes: tuple[Shape, ...]  # of the results
    sizes: Shape = ()  # others that the code refers to, by number
    stacked: tuple[tuple[bool, ...], ...] = ()

    def batch_axes(self, array: int) -> list[int]:
        """The axes of the grid that an array starts with. The results follow the inputs."""
        return [at for at, mask in enumerate(self.stacked) if array >= len(mask) or mask[array]]


class Opaque(ExternCall):
    sized, fallible = (1, 2, 3), True

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        use = Use(*params)
        for shape in (use.grid, *use.shapes):
            if any(type(size) is int and size < 0 for size in shape):
                raise ValueError(f"{self.name}: a size is negative in {shape}")
        return tuple(zip(use.shapes, use.code.dtypes, strict=True)), None

    def callee(self, params: Params) -> Any:
        """The Python function that it calls each time that it runs, if any."""
        return None

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        code, grid, shapes, sizes, stacked = params
        size: Dim = inputs[list(batched).index(True)].shape[0]
        shapes = tuple((size, *shape) for shape in shapes)
        use = Use(code, (size, *grid), shapes, sizes, (tuple(batched), *stacked))
        return self.bind(tuple(inputs), tuple(use))

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        raise TypeError(
            f"the {self.name} {params[0].name} has no derivative, at {outputs[0].source.quote()}\n"
            "Give it one with pb.custom_jvp or pb.custom_vjp. Only if its result is meant to count "
            "as a constant, pass its inputs through pb.stop_gradient."
        )

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        raise TypeError(
            f"reverse mode cannot transpose the {self.name} {node.params[0].name}, which is "
            f"applied to a tangent at {node.source.quote()}\nMultiply the tangent outside it, or "
            "use pb.custom_vjp."
        )
