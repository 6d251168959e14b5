"""Sizes past 32 bits. `python -m bench memory` shows what they cost in memory."""

import pytest
import torch

import shardkeep


@pytest.mark.slow
def test_a_tensor_over_4_gib_round_trips(own_server, name):
    count = (1 << 29) + (1 << 24) + 1
    store = shardkeep.connect(own_server.address)
    tensor = torch.arange(count).view(torch.uint8)
    assert store.save(name, {"t": tensor}).sent_bytes == 8 * count > 1 << 32
    store.load(name, {"t": tensor.zero_()})
    for number, part in enumerate(tensor.view(torch.int64).split(1 << 24)):
        assert torch.equal(part, torch.arange(len(part)) + (number << 24))
