"""Trains under torchrun, from the latest checkpoint of $SHARDKEEP_SERVER. `train.py RUN STEPS`"""

import sys
from typing import Any

import torch.distributed as dist

import shardkeep
import transformer

SAVE_EVERY = 10

run, last_step = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
model, optimizer = transformer.build(seed=0)
state: dict[str, Any] = {"model": model, "optimizer": optimizer, "step": 0}

with shardkeep.connect() as store:
    if store.latest(run):
        store.load(f"{run}/latest", state)

    for step in range(state["step"] + 1, last_step + 1):
        loss = transformer.train_step(model, optimizer, step)
        state["step"] = step
        if step % SAVE_EVERY == 0 or step == last_step:
            store.async_save(f"{run}/step-{step}", state, labels={"loss": loss})
            if dist.get_rank() == 0:
                print(f"step {step}  loss {loss:.4f}", flush=True)
    store.wait()

dist.destroy_process_group()
