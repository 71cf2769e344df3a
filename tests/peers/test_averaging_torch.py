"""`optim.AveragedModel` against PyTorch's."""

import pytest
import torch
from torch.optim import swa_utils

from pullback import nn, optim
from pullback.testing import assert_close


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("decay", [None, 0.9])
def test_the_state_is_pytorchs(decay, use_buffers):
    torch.manual_seed(0)
    theirs, ours = (x.Sequential(x.Linear(3, 4), x.BatchNorm1d(4)) for x in (torch.nn, nn))
    rule = decay and swa_utils.get_ema_avg_fn(decay)
    reference = swa_utils.AveragedModel(theirs, avg_fn=rule, use_buffers=use_buffers)
    average = optim.AveragedModel(ours, decay=decay, use_buffers=use_buffers)
    for _ in range(5):
        theirs[0].reset_parameters()
        theirs(torch.randn(8, 3))
        ours.load_state_dict(theirs.state_dict())
        reference.update_parameters(theirs)
        average.update_parameters(ours)
    expected = {key: x.numpy() for key, x in reference.state_dict().items()}
    expected["module.1.num_batches_tracked"] = theirs[1].num_batches_tracked.numpy()  # a copy here
    assert_close(average.state_dict(), expected)
