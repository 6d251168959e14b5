"""Makes and reads model files for tests, without Shardkeep's help."""

import hashlib
import json
import math
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from compare import assert_same

INDEX = "model.safetensors.index.json"


def random_bits(dtype, shape, seed=0):
    """A tensor with any bit pattern in its elements, NaNs included."""
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    limit = 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(limit, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return data.view(dtype).view(shape)


def weights():
    """Four tensors of 840 bytes, which no small number of ranks splits evenly."""
    return {f"layers.{i}.w": torch.arange(210.0).view(7, 30) + 1000 * i for i in range(4)}


def sharded(tensors, mesh_shape=None):
    """Each rank's DTensors: split by rows, and on a mesh of two dimensions by columns too."""
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),))
    placements = [Shard(dim) for dim in range(mesh.ndim)]
    return {
        key: distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        if tensor.ndim >= mesh.ndim
        else tensor
        for key, tensor in tensors.items()
    }


def zeros_like(tensors):
    return {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}


def assert_same_tensors(actual, expected):
    """In any order, and for DTensors in this rank's shards."""

    def local(tensors):
        return {
            key: getattr(tensors[key], "_local_tensor", tensors[key]) for key in sorted(tensors)
        }

    assert_same(local(actual), local(expected))


def raw_safetensors(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def write_model(folder, tensors, save=safetensors.torch.save_file, name="model", ext="safetensors"):
    """A Hugging Face folder with two shards, an index and a configuration."""
    folder.mkdir(parents=True)
    weight_map = {
        key: f"{name}-0000{i % 2 + 1}-of-00002.{ext}" for i, key in enumerate(sorted(tensors))
    }
    for file in set(weight_map.values()):
        save({key: tensors[key] for key in tensors if weight_map[key] == file}, folder / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / f"{name}.{ext}.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text('{"model_type": "toy"}\n')
    return folder


def read_model(folder):
    """The tensors of a Hugging Face folder, each from the file that the index names."""
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    files = {file: safetensors.torch.load_file(folder / file) for file in set(weight_map.values())}
    assert sum(map(len, files.values())) == len(weight_map)
    return {key: files[file][key] for key, file in weight_map.items()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    """The digest of every file at any depth, by its path in the folder."""
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file()
    }


def write_files(folder, files):
    """Makes a folder from bytes or text, and from dicts, which become safetensors or pickles."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, dict):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif name.endswith(".safetensors"):
            safetensors.torch.save_file(content, path)
        else:
            torch.save(content, path)
    return folder


def hub_model(repository, *patterns, **options):
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository,
                allow_patterns=["model.safetensors", "*.json", "*.txt", *patterns],
                **options,
            )
        )
    except OSError as error:
        pytest.skip(f"the hub is unreachable: {error}")
