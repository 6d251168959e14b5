"""A trainer publishes deltas, readers of another sharding follow, and an evaluator tags the best.

It trains the small model of transformer.py. With --smollm2, it downloads SmolLM2-135M instead.
"""

import argparse
import hashlib
import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
import transformer

RUN, STEPS = "policy", 5
RANKS, READERS = 2, 3
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 8 * (transformer.CONTEXT + 1)


class Policy:
    """A whole model in fp32, and the text that it learns. The text's end is for scoring."""

    def __init__(self, smollm2: bool) -> None:
        self._smollm2 = smollm2
        if smollm2:
            from transformers import AutoModelForCausalLM, AutoTokenizer

            self.model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
            self.blocks = self.model.model.layers
            text = bytes(transformer.TEXT.tolist()).decode()
            tokens = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids)
        else:
            torch.manual_seed(0)
            self.model = transformer.Transformer()
            self.blocks, tokens = self.model.blocks, transformer.TEXT
        self.training_rows = tokens[:-HELD_OUT].unfold(0, transformer.CONTEXT + 1, 1)
        self.held_out_rows = tokens[-HELD_OUT:].view(-1, transformer.CONTEXT + 1)

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        if self._smollm2:
            return self.model(input_ids=rows, labels=rows).loss
        return self.model(rows[:, :-1], rows[:, 1:])


def trainer(rank: int, folder: Path, smollm2: bool, ready: Barrier) -> None:
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    policy, mesh = Policy(smollm2), init_device_mesh("cpu", (RANKS,))
    for module in (*policy.blocks, policy.model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(policy.model.parameters(), lr=1e-6)
    torch.manual_seed(rank)
    with shardkeep.connect(folder / "store") as store:
        ready.wait()
        for step in range(1, STEPS + 1):
            rows = policy.training_rows[torch.randint(len(policy.training_rows), (2,))]
            policy.loss(rows).backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = {key: it.detach().bfloat16() for key, it in policy.model.named_parameters()}
            labels = digests_for_readers(weights)
            report = store.save(f"{RUN}/step-{step}", weights, delta=True, labels=labels)
            say(f"rank {rank}", report.checkpoint, f"sent {report.sent_bytes:,} bytes")
    dist.barrier()
    dist.destroy_process_group()


def reader(index: int, folder: Path, ready: Barrier) -> None:
    """Holds a third of each tensor's columns, where the trainer's ranks hold half of its rows."""
    with shardkeep.connect(folder / "store") as store:
        state, held = {}, None
        for info in commits(store, ready):
            state = state or {
                it.key: empty_shard(it.type.shape, index) for it in store.inspect(info.name)
            }
            report = store.load(info.name, state, since=held)
            held = info.name
            if digest({key: it.tensor for key, it in state.items()}) != info.labels[f"sha{index}"]:
                sys.exit(f"Reader {index} differs from the trainer at {info.name}.")
            say(f"reader {index}", info, f"received {report.bytes:,} bytes, bit-identical")


def evaluator(folder: Path, smollm2: bool, ready: Barrier) -> None:
    policy, best = Policy(smollm2), math.inf
    with shardkeep.connect(folder / "store") as store, torch.no_grad():
        for info in commits(store, ready):
            load_weights(policy.model, store.tensors(info.name))
            loss = policy.loss(policy.held_out_rows).item()
            store.label(info.name, {"loss": loss})
            say("evaluator", info, f"loss {loss:.5f}{', the best so far' if loss < best else ''}")
            if loss < best:
                store.tag(info.name, "prod")
                best = loss


def commits(store: shardkeep.Store, ready: Barrier) -> Iterator[shardkeep.CheckpointInfo]:
    """Every step's checkpoint. The trainer begins once all the followers have taken their place."""
    follower = store.follow(RUN)
    ready.wait()
    for info in follower:
        yield info
        if info.step == STEPS:
            return


def load_weights(model: nn.Module, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
    """Stands in for an inference engine's method of this name."""
    for key, tensor in weights:
        model.get_parameter(key).copy_(tensor)


def columns(count: int, index: int) -> slice:
    return slice(count * index // READERS, count * (index + 1) // READERS)


def empty_shard(shape: tuple[int, ...], index: int) -> shardkeep.Shard:
    *rows, count = shape
    own = columns(count, index)
    tensor = torch.empty(*rows, own.stop - own.start, dtype=torch.bfloat16)
    return shardkeep.Shard(tensor, shape, [0] * len(rows) + [own.start])


def digest(tensors: dict[str, torch.Tensor]) -> str:
    sha = hashlib.sha256()
    for key in sorted(tensors):
        sha.update(tensors[key].contiguous().view(torch.uint8).numpy())
    return sha.hexdigest()


def digests_for_readers(weights: dict[str, torch.Tensor]) -> dict[str, str]:
    """Only for this example's own check. PyTorch gathers the tensors, so it is independent."""
    whole = {key: it.full_tensor() for key, it in weights.items()}
    return {
        f"sha{index}": digest({k: it[..., columns(it.shape[-1], index)] for k, it in whole.items()})
        for index in range(READERS)
    }


def say(who: str, info: shardkeep.CheckpointInfo, what: str) -> None:
    sys.stdout.write(f"{info.name}  {who:9}  {what}\n")  # One write, so that lines do not mix.
    sys.stdout.flush()


def process(index: int, folder: Path, smollm2: bool, ready: Barrier) -> None:
    torch.set_num_threads(1)
    if index < RANKS:
        trainer(index, folder, smollm2, ready)
    elif index < RANKS + READERS:
        reader(index - RANKS, folder, ready)
    else:
        evaluator(folder, smollm2, ready)


def main(folder: Path, smollm2: bool) -> None:
    count = RANKS + READERS + 1
    arguments = folder, smollm2, multiprocessing.get_context("forkserver").Barrier(count)
    with shardkeep.connect(folder / "store") as store:
        torch.multiprocessing.start_processes(process, arguments, count, start_method="forkserver")
        prod = store.info(f"{RUN}/prod")
        print(f"Each version has {prod.logical_bytes:,} bytes.")
        print(f"{RUN}/prod is {prod.name}, with loss {float(prod.labels['loss']):.5f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smollm2", action="store_true", help=f"train {SMOLLM2}")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The processes then share the seconds that importing PyTorch takes.
    torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory(prefix="shardkeep-example-") as temporary:
        main(Path(temporary), options.smollm2)
