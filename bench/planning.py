"""The global plan of 1,024 ranks with 1,000 tensors each."""

import gc
from collections.abc import Iterator

import torch
from bench.harness import Row, Sample, Server, interleave, run_program, scratch, timed
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

RANKS, TENSORS = 1024, 1000


def dcp_plan(rank: int) -> SavePlan:
    offsets, whole = torch.Size([4 * rank, 0]), torch.Size([4 * RANKS, 4096])
    data = TensorWriteData(
        chunk=ChunkStorageMetadata(offsets=offsets, sizes=torch.Size([4, 4096])),
        properties=TensorProperties(dtype=torch.bfloat16),
        size=whole,
    )
    indexes = (MetadataIndex(f"model.layers.{i}.weight", offsets) for i in range(TENSORS))
    items = [
        WriteItem(index=index, type=WriteItemType.SHARD, tensor_data=data) for index in indexes
    ]
    return SavePlan(items=items, planner_data={})


def run(rounds: int) -> Iterator[Row]:
    plans = [dcp_plan(rank) for rank in range(RANKS)]
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, is_coordinator=True)
    gc.collect()
    with scratch() as folder, Server(folder / "data") as server:
        first: list[Sample] = []

        def rendezvous() -> Sample:
            whole, cached = run_program("bench-parts", "rendezvous", RANKS, server.address)
            first.append(Sample(whole))
            return Sample(cached)

        results = interleave(
            "Plan 1,024 x 1,000",
            min(rounds, 3),
            {
                "planner": lambda: Sample(*run_program("bench-parts", "planner", RANKS)),
                "cached, with RPCs": rendezvous,
                "DCP": lambda: timed(lambda: planner.create_global_plan(plans)),
            },
        )
    results.samples["first save, with RPCs"] = first[1:]
    yield from results.times()
    yield results.speedup("first save, with RPCs", "DCP")
    yield results.speedup("planner", "DCP", 40)
    yield results.speedup("cached, with RPCs", "DCP", 100)
