"""Putting nodes and new tensors on devices. `_support/devices.py` has the rules."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from pullback._ir.node import ABSTRACT, SMOOTH, Node, data, walk
from pullback._ir.program import inner_programs
from pullback._ir.source import called_by_user
from pullback._primitives.extern import ExternCall
from pullback._runtime.execute import gpu
from pullback._support import devices
from pullback._support.devices import CPU, GPUS
from pullback._support.hints.calls import explain_call
from pullback._support.options import options
from pullback._tensor.evaluation import evaluate
from pullback._tensor.scope import pin_to_device, tracing

F = TypeVar("F", bound=Callable[..., Any])


def parse_device(operation: str, device: Any) -> str | None:
    """Check a user's `device`. A GPU is opened, so that a missing one raises at once."""
    if device is None:
        return None
    if not isinstance(device, str) or device not in devices.NAMES:
        known = ", ".join(map(repr, devices.NAMES))
        raise ValueError(f"{operation}: there is no device {device!r}; the devices are {known}")
    if device in GPUS:
        gpu(device)
    return devices.NAMES[devices.NAMES.index(device)]


def move_node(operation: str, node: Node, device: str | None) -> Node:
    """`node` on `device`. What has no device yet is computed there, if that needs no library.

    None takes its device away, so that it goes wherever it is used. A traced node keeps its own.
    """
    if device is None and node.flags & (ABSTRACT | SMOOTH):
        return node
    if node.device == device or (
        node.device is None and tracing.scope and device == options.device
    ):
        return node  # a trace may later run anywhere
    if node.device is None and (device is CPU or node.flags or _is_plain_recipe(node)):
        return pin_to_device(node, device)
    if node.flags & (ABSTRACT | SMOOTH):
        raise ValueError(
            f"{operation}: a tensor that is being traced or differentiated cannot move from "
            f"{node.device} to {device}. Move the inputs and the model before the "
            "transformation, or before requires_grad_()."
        )
    evaluate([node])
    array = np.asarray(node.value)
    return data(gpu(device).upload(array) if device in GPUS else array, node.dtype, None, device)


def beside(result: Node, *operands: Node) -> Node:
    """Put a result on its operands' device, even if it does not depend on them."""
    device = None if result.device else next((x.device for x in operands if x.device), None)
    return move_node(result.op.name, result, device) if device else result


def _is_plain_recipe(node: Node) -> bool:
    behind = walk([node], lambda x: x.value is not None)
    return node.value is None and not any(
        isinstance(x.op, ExternCall) or inner_programs(x.params) for x in behind
    )


def creates(f: F) -> F:
    """Put the new tensor that `f` gives on its `device=`, which for a user defaults to the option.

    It stays where it is if `f` made it from a tensor.
    """

    @wraps(f)
    def create(*args: Any, **kwargs: Any) -> Any:
        device = parse_device(f.__name__, kwargs.get("device")) if kwargs else None
        try:
            result = f(*args, **kwargs)
        except TypeError as error:
            explain_call(error, f, args, kwargs)
            raise
        if args and result is args[0] and (device is None or device == result.device):
            return result
        if kwargs.get("copy") is False:
            if device and (result._get_device() or CPU) is not device:
                raise ValueError(f"{f.__name__}: copy=False, but it has to be copied to {device}")
            device = device or (result._get_device() or CPU if called_by_user(1) else None)
        elif device is None and not tracing.scope and called_by_user(1):
            device = None if result._get_device() else options.device
        return result if device is None else result._on(f.__name__, device)

    return cast(F, create)
