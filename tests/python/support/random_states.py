"""Seeded generators of awkward states."""

import math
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


# Quantized tensors are stored as values, with their scales.
DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "torch.q" not in str(d)},
    key=str,
)


def random_tensor(shape, dtype, seed=0):
    """Random bits, so NaNs with payloads among them."""
    generator = torch.Generator().manual_seed(seed)
    size = [math.prod(shape) + 1, dtype.itemsize]
    raw = torch.randint(2 if dtype is torch.bool else 256, size, generator=generator)
    return raw.to(torch.uint8).view(dtype)[1:].view(shape)


def random_tiling(rng, shape, cuts=4):
    """Boxes that cover a shape exactly, as tuples of slices. Some are empty."""
    boxes = [tuple(slice(0, size) for size in shape)]
    for _ in range(rng.randrange(cuts + 1) if shape else 0):
        box, dim = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
        at = rng.randint(box[dim].start, box[dim].stop)
        for part in slice(box[dim].start, at), slice(at, box[dim].stop):
            boxes.append((*box[:dim], part, *box[dim + 1 :]))
    return boxes
