"""The running maximum and minimum."""

from pullback._ir.node import Node, Tangents
from pullback._primitives.arithmetic import maximum, minimum, where
from pullback._primitives.indexing import take_along
from pullback._primitives.reductions import Cumulative, attains
from pullback._primitives.views import iota_along


class RunningExtreme(Cumulative):
    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        """As in PyTorch, the latest element that attains the extreme gives its tangent."""
        (x,), (axis,), (tangent,) = node.inputs, node.params, tangents
        assert tangent is not None
        latest = cummax(where(attains(x, node), iota_along(x.shape, axis), 0), axis)
        return take_along(tangent, latest, axis)


cummax: RunningExtreme = RunningExtreme("cummax", maximum)
cummin = RunningExtreme("cummin", minimum)
