"""Seeded generators of awkward states."""

from collections import OrderedDict

import torch

# Few and alike, so that their dotted paths often collide.
NAMES = [
    "a",
    "b",
    "a.b",
    "a.0",
    "0",
    0,
    1,
    "",
    ".",
    "a#2",
    "权重",
    "\0",
    "\udc80",
    None,
    (1, "x"),
    2.5,
]
SCALARS = [None, True, 7, -(2**70), 0.1, float("nan"), "text", b"\xff", 1j, torch.bfloat16]


def random_node(rng, depth):
    choice = rng.randrange(6 if depth else 2)
    if choice == 0:
        return rng.choice(SCALARS)
    if choice == 1:
        return torch.full([rng.randrange(3) for _ in range(rng.randrange(3))], rng.random())
    if choice in (2, 3):
        return rng.choice([dict, OrderedDict])(random_state(rng, depth - 1))
    items = [random_node(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if choice == 4 else tuple(items)


def random_state(rng, depth=3):
    return {name: random_node(rng, depth) for name in rng.sample(NAMES, rng.randrange(6))}
