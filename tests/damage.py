"""Cutting files short, and changing their bytes."""

import numpy as np
import pytest

import pullback as pb


def check_damage(path, tries=200):
    """Every cut is refused by the file's name. So is a changed byte, unless it goes unnoticed."""
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in {0, 1, 8, len(whole) - 1, *rng.integers(0, len(whole), tries)}:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=path.name):
            pb.load(path)
    refused = 0
    for at in rng.integers(0, len(whole), tries):
        path.write_bytes(whole[:at] + rng.bytes(1) + whole[at + 1 :])
        try:
            pb.load(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > tries // 4
