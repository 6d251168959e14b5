"""Fuzzes the decoder of Python values with libFuzzer, through Atheris. The first argument is the
corpus directory."""

import sys
from collections import OrderedDict
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["shardkeep._state.values"]):
    import shardkeep
    from shardkeep._state import values

SEEDS = [
    {"a": [1, 2.5, None, True], 3: (b"x", {4}), "big": 1 << 80, "nan": float("nan")},
    OrderedDict(dtype=torch.bfloat16, size=torch.Size([2]), device=torch.device("cpu"), z=1j),
]


def run(data):
    """A value is refused with one of our errors, or else can be saved again."""
    if data[:1] == values.TORCH_SAVE:
        return  # That parser is PyTorch's.
    try:
        value = values.decode("key", data)
    except shardkeep.Error:
        return
    values.encode("key", value)


if __name__ == "__main__":
    for number, seed in enumerate(SEEDS):
        (Path(sys.argv[1]) / f"seed-{number}").write_bytes(values.encode("key", seed))
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()
