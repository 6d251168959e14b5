"""A DCP trainer with Shardkeep as its storage. It resumes on any number of ranks.

torchrun --nproc-per-node 2 dcp_drop_in.py shardkeep://127.0.0.1:7070/drop-in [--resume]
"""

import sys

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardkeep
import transformer

url = sys.argv[1]
dist.init_process_group("gloo")
model, optimizer = transformer.build(seed=0)


def training_state(step: int) -> dict[str, object]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


step = 0
if "--resume" in sys.argv:
    state = training_state(step)
    dcp.load(state, storage_reader=shardkeep.Reader(f"{url}/latest"))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step = state["step"]

for _ in range(3):
    step += 1
    transformer.train_step(model, optimizer, step)
# The mesh keeps the default group's threads running, and one that is still tidying up after a
# collective aborts Python's exit. So the last collectives get a group that can really be destroyed.
dcp.save(
    training_state(step),
    storage_writer=shardkeep.Writer(f"{url}/step-{step}"),
    process_group=dist.new_group(),
)
dist.destroy_process_group()
