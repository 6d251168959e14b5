"""Trains with Accelerate, from the run's latest checkpoint if it has one.

    torchrun --nproc-per-node=2 accelerate_train.py shardkeep://HOST:PORT/RUN STEPS

Stop it at any time, and start it again on any number of processes.
"""

import contextlib
import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

import shardkeep.accelerate

SAVE_EVERY = 10


class Progress:
    step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


run, last_step = sys.argv[1], int(sys.argv[2])
accelerator = Accelerator(cpu=True)
shardkeep.accelerate.attach(accelerator)

set_seed(0, device_specific=True)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
progress = Progress()
accelerator.register_for_checkpointing(progress)

with contextlib.suppress(shardkeep.NotFoundError):
    accelerator.load_state(f"{run}/latest")

while progress.step < last_step:
    batch = torch.randn(32, 16)
    loss = (model(batch) - batch.sum(dim=1, keepdim=True)).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    progress.step += 1
    if progress.step % SAVE_EVERY == 0 or progress.step == last_step:
        accelerator.save_state(f"{run}/step-{progress.step}")
        accelerator.print(f"step {progress.step}  loss {loss:.4f}")

accelerator.end_training()
