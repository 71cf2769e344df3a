"""What scans, loops and branches have in common."""

from pullback._ir.node import Node, Params
from pullback._ir.sizes import Dim
from pullback._primitives.higher_order import HigherOrder, Pullback
from pullback._primitives.masks import Mask
from pullback._transforms.autodiff import Adjoint


class Unsavable(Exception):  # noqa: N818 (another way is then taken)
    """What a backward pass would have to save has no bound."""


class ControlFlow(HigherOrder):
    def count_steps(self, params: Params) -> Dim | None:
        """The most times that it runs a program, if that is known."""
        raise NotImplementedError(self.name)

    def reverse(
        self, inputs: list[Node], active: Mask, restored: Mask, params: Params
    ) -> tuple[list[Node], Adjoint]:
        """`vjp_rule`, whose backward pass also undoes the updates behind the `restored` results."""
        raise NotImplementedError(self.name)

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        return self.reverse(inputs, active, (False,) * len(params[0].outputs), params)

    def predicate(
        self, live: Node, inputs: list[Node], masked: Mask, params: Params, in_batch: bool
    ) -> list[Node]:
        """Its results, with no failure where `live` is false, and the `masked` ones unchanged."""
        raise NotImplementedError(self.name)
