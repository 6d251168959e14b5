"""Fuzzes the decoder of Python values with libFuzzer, through Atheris. The first argument is the
corpus directory."""

import sys
from collections import OrderedDict
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["shardkeep._values"]):
    import shardkeep
    from shardkeep import _values

SEEDS = [
    {"a": [1, 2.5, None, True], 3: (b"x", {4}), "big": 1 << 80, "nan": float("nan")},
    OrderedDict(dtype=torch.bfloat16, size=torch.Size([2]), device=torch.device("cpu"), z=1j),
]


def run(data):
    """A value is refused with one of our errors, or else can be saved again."""
    if data[:1] == _values.TORCH_SAVE:
        return  # That parser is PyTorch's.
    try:
        value = _values.decode("key", data)
    except shardkeep.Error:
        return
    _values.encode("key", value)


if __name__ == "__main__":
    for number, seed in enumerate(SEEDS):
        (Path(sys.argv[1]) / f"seed-{number}").write_bytes(_values.encode("key", seed))
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()
