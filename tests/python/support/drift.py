"""Weights that change a little from one version to the next."""

import torch

from compare import raw_bytes


def first_weights(rows=1500, seed=0):
    torch.manual_seed(seed)
    return {
        "embed": torch.randn(rows, 2048).bfloat16(),
        "mlp": torch.randn(600, 900),
        "norm": torch.randn(576).bfloat16(),
        "count": torch.tensor(3),
    }


def drifted(weights, share=0.005):
    """A copy in which that share of the floating-point elements has moved by its last bit."""
    new = copy_of(weights)
    for tensor in new.values():
        if tensor.is_floating_point():
            bits = tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize]).view(-1)
            bits[torch.randint(len(bits), [int(len(bits) * share) + 1])] += 1
    return new


def copy_of(weights):
    return {key: tensor.clone() for key, tensor in weights.items()}


def bytes_of(weights):
    return sum(tensor.nbytes for tensor in weights.values())


def same_bits(a, b):
    return a.keys() == b.keys() and all(raw_bytes(a[key]) == raw_bytes(b[key]) for key in a)


def publish(store, run, count, **options):
    """Saves versions 0 to `count` - 1 of some weights as deltas, and returns them."""
    versions = [first_weights(**options)]
    while len(versions) < count:
        versions.append(drifted(versions[-1]))
    for step, weights in enumerate(versions):
        store.save(f"{run}/step-{step}", weights, delta=True)
    return versions
