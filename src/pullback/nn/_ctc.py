"""Connectionist temporal classification."""

import math
from typing import Any

import pullback as pb
from pullback._array.arguments import require
from pullback._tensor.tensor import Tensor
from pullback.nn._losses import reduce_losses
from pullback.nn._operands import below, integers, precise_floats
from pullback.nn._wrapper import Wrapper

_NAME = "ctc_loss"


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-probability of the targets, over all their alignments with the input.

    Args:
        log_probs: `(time, batch, classes)`, or without the batch.
        targets: Class indices, padded to `(batch, length)` or joined end to end.
        input_lengths, target_lengths: Integers of shape `(batch,)`.
        blank: The class that stands for no label.
        reduction: The "mean" first divides each loss by its target's length.
        zero_infinity: A target that cannot be aligned costs 0, and not infinity. Its gradient is 0
            either way.

    Raises:
        ValueError: If a length is negative or too long.

    >>> log_probs = pb.log(pb.full((2, 1, 2), 0.5))  # 3 of the 4 paths spell the target
    >>> round(pb.exp(-nn.ctc_loss(log_probs, [[1]], [2], [1])).item(), 4)
    0.75
    """
    (x,), dtype = precise_floats(_NAME, log_probs)
    given = (targets, input_lengths, target_lengths)
    targets, times, lengths = (integers(_NAME, "targets and lengths", one) for one in given)
    if alone := x.ndim == 2:
        x, targets, times, lengths = (
            x[:, None],
            targets.ravel()[None],
            times.ravel(),
            lengths.ravel(),
        )
    rows = targets.shape[:-1] if targets.ndim != 1 else lengths.shape
    if x.ndim != 3 or not x.shape[1:2] == times.shape == lengths.shape == rows:
        raise ValueError(
            f"{_NAME}: log_probs {x.shape}, targets {targets.shape} and the lengths {times.shape} "
            f"and {lengths.shape} are not (time, batch, classes), (batch, length) and (batch,)"
        )
    if not 0 <= blank < x.shape[2]:
        raise ValueError(f"{_NAME}: blank={blank} is none of the {x.shape[2]} classes")
    times, lengths = pb.astype(times, pb.int64), pb.astype(lengths, pb.int64)
    needed = pb.sum(lengths) if targets.ndim == 1 else lengths
    fits = (times >= 0) & (times <= x.shape[0]) & (lengths >= 0) & (needed <= targets.shape[-1])
    lengths = require(fits, lengths, f"{_NAME}: a length is negative or too long")
    if targets.ndim == 1:
        places = (pb.cumsum(lengths) - lengths)[:, None] + pb.arange(pb.max(lengths))
        targets = targets[pb.minimum(places, targets.shape[0] - 1)]
    losses = -_log_likelihood(x, pb.astype(targets, pb.int64), times, lengths, blank)
    losses = pb.where(losses == math.inf, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / pb.maximum(lengths, 1)
    return reduce_losses(_NAME, pb.reshape(losses, ()) if alone else losses, reduction, dtype)


def _log_likelihood(
    x: Tensor, targets: Tensor, times: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The forward recursion, over the states "after i labels, at a blank" and "at label i"."""
    steps, batch, classes = x.shape
    longest = targets.shape[1]
    labels = below(classes, pb.where(pb.arange(longest) < lengths[:, None], targets, blank))
    repeats = labels == _shift(labels, -1)[:, :-1]  # a blank has to part equal labels

    def step(state: tuple[Tensor, Tensor], row: tuple[Tensor, Tensor, Tensor]) -> tuple[Any, None]:
        (at_blank, at_label), (goes_on, blanks, emitted) = state, row
        before = _shift(at_label, -math.inf)
        entering = pb.logaddexp(at_blank[:, :-1], pb.where(repeats, -math.inf, before[:, :-1]))
        new = pb.logaddexp(at_blank, before) + blanks, pb.logaddexp(at_label, entering) + emitted
        return tuple(pb.where(goes_on, a, b) for a, b in zip(new, state, strict=True)), None

    never = pb.full((batch, longest), -math.inf, dtype=x.dtype)
    live = pb.arange(steps)[:, None, None] < times[:, None]
    emissions = x[:, :, blank, None], x[:, pb.arange(batch)[:, None], labels]
    rows = (live, *(pb.where(live, part, 0) for part in emissions))
    (at_blank, at_label), _ = pb.scan(step, (_shift(never, 0), never), rows)
    return pb.logaddexp(at_blank, _shift(at_label, -math.inf))[pb.arange(batch), lengths]


def _shift(x: Tensor, first: float) -> Tensor:
    return pb.pad(x, ((0, 0), (1, 0)), constant_values=first)


class CTCLoss(Wrapper, of=ctc_loss, inputs=4): ...
