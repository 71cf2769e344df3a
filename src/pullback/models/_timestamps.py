"""Whisper's timestamps: tokens that stand in pairs around each segment of the text."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pullback._support.dtypes import Array

TICK = 0.02  # seconds from one timestamp to the next


def keep_time(
    zero: int, end: int, latest_start: int | None, scores: Array, text: Array, written: int
) -> None:
    """A `Constraint`. `zero` is the first timestamp, and `end` follows the tokens of text."""
    scores[:, zero - 1] = -math.inf  # the token that asks for none
    for row, new in zip(scores, text[:, text.shape[1] - written :], strict=True):
        stamps = new[new >= zero]
        is_at_stamp = written > 0 and new[-1] >= zero
        has_closed = is_at_stamp and written > 1 and new[-2] < zero
        if is_at_stamp:  # after a segment comes the next one's start, and after that text
            row[slice(end) if has_closed else slice(zero, None)] = -math.inf
        if len(stamps):  # time goes on, and a segment is not empty
            row[zero : stamps[-1] + (not has_closed)] = -math.inf
        if not written:
            row[:zero] = row[
                len(row) if latest_start is None else zero + latest_start + 1 :
            ] = -math.inf
        if np.logaddexp.reduce(row[zero:]) > row[:zero].max():  # all times together are likeliest
            row[:zero] = -math.inf


def split_segments(
    tokens: Sequence[int], zero: int, end: int, duration: float
) -> Iterator[tuple[float, float, list[int]]]:
    """The start, the end and the tokens of each. One that is left open ends with the sound."""
    start, words = 0.0, list[int]()
    for token in tokens:
        if token < end:
            words.append(token)
        elif token >= zero:
            time = min((token - zero) * TICK, duration)
            if words:
                yield start, time, words
            start, words = time, []
    if words:
        yield start, duration, words
