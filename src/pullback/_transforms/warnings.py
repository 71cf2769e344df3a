"""Warnings that depend on data."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pullback._graph.node import Node, Params, Step
from pullback._primitives.arithmetic import equal, where
from pullback._primitives.reductions import max_
from pullback._primitives.routine import Routine
from pullback._transforms.branch import cond

# For each file, what Python's filters remember in order to show a warning once for a line.
_shown: defaultdict[str, dict[Any, Any]] = defaultdict(dict)


class Warn(Routine):
    """Passes flags through, and gives a RuntimeWarning if any is true."""

    smooth, on_host = False, True

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type,), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        def warn(flags: Any) -> list[Any]:
            if flags.any():
                file, line = step.source.code.co_filename, step.source.line
                warnings.warn_explicit(
                    step.params[0], RuntimeWarning, file, line, registry=_shown[file]
                )
            return [flags.copy()]

        return warn


WARN = Warn("warn")


def warn_if(condition: Node, x: Node, message: str) -> Node:
    """`x`, but computing it, or a derivative through it, warns if `condition` holds anywhere.

    Compiled code only returns to Python when it does.
    """
    fires = max_(condition, range(condition.ndim))
    (fired,) = cond(fires, lambda: WARN(fires, params=(message,)), lambda: [fires], [fires])
    return where(equal(fired, fires), x, 0)
