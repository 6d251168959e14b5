"""Trains a little more each time that it is run. `python quickstart.py [DIRECTORY or HOST:PORT]`"""

import sys

import torch

import shardkeep

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
state = {"model": model, "optimizer": optimizer, "step": 0}

with shardkeep.connect(sys.argv[1] if len(sys.argv) > 1 else "./checkpoints") as store:
    if store.latest("quickstart"):
        store.load("quickstart/latest", state)

    for _ in range(20):
        inputs = torch.randn(32, 8)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state["step"] += 1
        if state["step"] % 10 == 0:
            store.async_save(
                f"quickstart/step-{state['step']}", state, labels={"loss": loss.item()}
            )

    store.wait()
    for checkpoint in store.list("quickstart"):
        print(checkpoint.name, checkpoint.labels)
