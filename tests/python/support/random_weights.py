"""States of a given size that share no piece unless they have the same seed."""

import torch

MIB = 1 << 20


def weights(mib, seed=0):
    """One tensor of 2 MiB, and so one piece, for each key."""
    first = torch.randint(1 << 62, [MIB // 4], generator=torch.Generator().manual_seed(seed))
    return {f"w{i}": first + i for i in range(mib // 2)}


def assert_holds(store, name, state):
    found = store.read(name)
    assert list(found) == list(state)
    assert [key for key in state if not torch.equal(found[key], state[key])] == []
