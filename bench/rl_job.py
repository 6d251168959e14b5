"""The two sides of an RL job: FSDP2 ranks that publish bf16 weights, and tensor-parallel readers.

Each way of moving the weights has a run of that name, and its own tensors in each reader.
"""

import hashlib
import inspect
import os
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from bench.file_server import request
from bench.harness import State
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep

RANKS, READERS = 2, 4
DELTAS, FULL, COMPRESSED, HTTP = "deltas", "full", "compressed", "HTTP"
LEARNING_RATE, TOKENS_PER_RANK = 1e-6, 128


@dataclass
class Span:
    """One process's share of an update, on the clock that all processes of a host share."""

    start: float
    end: float
    cpu_seconds: float


def span_of(work: Callable[[], object]) -> Span:
    cpu, start = time.process_time(), time.monotonic()
    work()
    return Span(start, time.monotonic(), time.process_time() - cpu)


def box_of(key: str, shape: torch.Size, reader: int) -> tuple[slice, ...]:
    """What a reader holds: a quarter of each matrix, cut as Megatron cuts it, and every norm."""
    box = [slice(0, size) for size in shape]
    if len(shape) == 2:
        dim = int(key.endswith(("o_proj.weight", "down_proj.weight")))
        box[dim] = slice(shape[dim] * reader // READERS, shape[dim] * (reader + 1) // READERS)
    return tuple(box)


def digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy()).digest()


class Trainer:
    """One rank, with fp32 master weights and the bf16 copy of its shards that it publishes."""

    def __init__(self, rank: int, model: Path, folder: Path, address: str, http: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer, logging

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/group", world_size=RANKS, rank=rank)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        torch.manual_seed(rank)
        self.rank = rank
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=LEARNING_RATE)
        text = AutoTokenizer.from_pretrained(model)(inspect.getsource(textwrap)).input_ids
        self.text = torch.tensor(text)
        self.weights = {key: it.detach().bfloat16() for key, it in self.model.named_parameters()}
        self.store, self.http = shardkeep.connect(address), HTTPConnection(http)

    def train(self) -> int:
        """Takes one step. Returns how many of this rank's bf16 elements changed."""
        start = int(torch.randint(len(self.text) - TOKENS_PER_RANK, ()))
        tokens = self.text[None, start : start + TOKENS_PER_RANK]
        self.model(input_ids=tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        masters = self.model.named_parameters()
        return sum(self._set(key, it.detach().to_local().bfloat16()) for key, it in masters)

    def alter(self, change: Callable[[torch.Tensor], torch.Tensor]) -> int:
        """Like `train`, for a made-up change."""
        return sum(self._set(key, change(it.to_local())) for key, it in self.weights.items())

    def digests(self) -> list[dict[str, bytes]]:
        """What each reader should hold. PyTorch gathers it, so the check is independent."""
        found: list[dict[str, bytes]] = [{} for _ in range(READERS)]
        for key, shards in self.weights.items():
            whole = shards.full_tensor()
            for reader in range(self.rank, READERS, RANKS):
                found[reader][key] = digest(whole[box_of(key, whole.shape, reader)])
        return found

    def publish(self, way: str, version: int) -> Span:
        options = {"delta": way == DELTAS, "compress": way == COMPRESSED}
        dist.barrier()
        if way == HTTP:
            return span_of(lambda: self._put_files(version))
        return span_of(lambda: self.store.save(f"{way}/{version}", self.weights, **options))

    def _set(self, key: str, new: torch.Tensor) -> int:
        held = self.weights[key].to_local()
        changed = int(torch.count_nonzero(held.view(torch.int16) != new.view(torch.int16)))
        held.copy_(new)
        return changed

    def _put_files(self, version: int) -> None:
        """One file for each reader, with just what it needs, so no byte crosses the link twice."""
        for reader in range(READERS):
            file = safetensors.torch.save(self._parts_for(reader))
            request(self.http, "PUT", f"{version}-{self.rank}-{reader}", file)
        dist.barrier()
        if self.rank == 0:
            request(self.http, "PUT", f"{version}-ready", b"\n")

    def _parts_for(self, reader: int) -> State:
        """Named KEY@ROW, by the row of the reader's tensor at which each begins."""
        parts = {}
        for key, shards in self.weights.items():
            first = self.rank * -(-len(shards) // RANKS)
            rows, *columns = box_of(key, shards.shape, reader)
            shared = slice(max(rows.start - first, 0), max(rows.stop - first, 0))
            if len(part := shards.to_local()[(shared, *columns)]):
                parts[f"{key}@{max(first - rows.start, 0)}"] = part.contiguous()
        return parts


class Reader:
    """One of the processes of an inference engine."""

    def __init__(self, rank: int, shapes: dict[str, torch.Size], address: str, http: str) -> None:
        self.rank, self.store, self.http = rank, shardkeep.connect(address), HTTPConnection(http)
        ways = DELTAS, FULL, COMPRESSED, HTTP
        self.states = {way: {key: self._shard(key, shapes[key]) for key in shapes} for way in ways}
        self.followers = {way: self.store.follow(way) for way in ways if way != HTTP}
        self.held: str | None = None

    def update(self, way: str, version: int) -> Span:
        """Waits for the next version, and loads it."""
        return span_of(lambda: self._get_files(version) if way == HTTP else self._load_next(way))

    def digests(self, way: str) -> dict[str, bytes]:
        return {key: digest(shard.tensor) for key, shard in self.states[way].items()}

    def _shard(self, key: str, shape: torch.Size) -> shardkeep.Shard:
        box = box_of(key, shape, self.rank)
        tensor = torch.zeros([it.stop - it.start for it in box], dtype=torch.bfloat16)
        return shardkeep.Shard(tensor, shape, [it.start for it in box])

    def _load_next(self, way: str) -> None:
        name = next(self.followers[way]).name
        if way == DELTAS:
            self.store.load(name, self.states[way], since=self.held)
            self.held = name
        else:
            self.store.load(name, self.states[way])

    def _get_files(self, version: int) -> None:
        request(self.http, "GET", f"{version}-ready")
        for rank in range(RANKS):
            file = request(self.http, "GET", f"{version}-{rank}-{self.rank}")
            for name, part in safetensors.torch.load(file).items():
                key, row = name.split("@")
                self.states[HTTP][key].tensor.narrow(0, int(row), len(part)).copy_(part)
