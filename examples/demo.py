"""Trains on 4 ranks and saves, kills the server, and resumes on 3. Run it with `make demo`."""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardkeep
import transformer

RUN = "demo"
SAVE_EVERY, CRASH_AFTER, LAST_STEP = 10, 20, 25
PROGRAMS = Path(sysconfig.get_path("scripts"))


def trainer(rank: int, world_size: int, address: str, folder: Path) -> None:
    """One rank of a job that resumes if there is a checkpoint, as any trainer would."""
    torch.set_num_threads(1)
    rendezvous = f"file://{folder}/group-of-{world_size}"
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=world_size)
    model, optimizer = transformer.build(seed=world_size)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "step": 0}
    record: dict[str, Any] = {"losses": {}}
    say = print if rank == 0 else lambda *_: None

    store = shardkeep.connect(address)
    if store.latest(RUN):
        loaded = store.load(f"{RUN}/latest", state).checkpoint
        say(f"  loaded {loaded.name}, which {loaded.world_size} ranks saved")
        record["digests"] = digests(model, optimizer)

    for step in range(state["step"] + 1, LAST_STEP + 1):
        loss = record["losses"][step] = transformer.train_step(model, optimizer, step)
        state["step"] = step
        if step in (1, CRASH_AFTER + 1) or step % 5 == 0:
            say(f"  step {step:2}  loss {loss:.4f}")
        if step % SAVE_EVERY == 0:
            say(f"  saved {store.save(f'{RUN}/step-{step}', state).checkpoint.name}")
            record["digests"] = digests(model, optimizer)

    if rank == 0:
        (folder / f"record-of-{world_size}").write_text(json.dumps(record))
    dist.barrier()
    dist.destroy_process_group()


def digests(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """The SHA-256 of each whole tensor. PyTorch gathers them, so the check is independent."""
    found = {}
    for name, parameter in model.named_parameters():
        for slot, tensor in {"value": parameter, **optimizer.state[parameter]}.items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            found[f"{name}/{slot}"] = hashlib.sha256(whole.detach().numpy().tobytes()).hexdigest()
    return found


def run_job(world_size: int, address: str, folder: Path) -> dict[str, Any]:
    arguments = (world_size, address, folder)
    torch.multiprocessing.start_processes(trainer, arguments, world_size, start_method="forkserver")
    return json.loads((folder / f"record-of-{world_size}").read_text())


class Server:
    def __init__(self, folder: Path) -> None:
        ready, log = folder / "address", folder / "server.log"
        ready.unlink(missing_ok=True)
        command = [PROGRAMS / "shardkeep-server", "--data-dir", folder / "data"]
        command += ["--listen", "127.0.0.1:0", "--address-file", ready]
        with log.open("a") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        while not ready.exists():
            if self._process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.01)
        self.address = ready.read_text().strip()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()


def compare(first: dict[str, Any], second: dict[str, Any]) -> None:
    if first["digests"] != second["digests"]:
        sys.exit("The resumed state differs from the saved one.")
    print(f"All {len(first['digests'])} weight and optimizer tensors came back bit-identical.")
    gap = max(abs(loss - first["losses"][step]) for step, loss in second["losses"].items())
    if not gap < 1e-3:
        sys.exit(f"The resumed loss strays from that of the unbroken job, by {gap}.")
    print(f"The loss carries on, within {gap:.0e} of the job that was never interrupted.")


def main(folder: Path) -> None:
    with Server(folder) as server:
        print(f"Training with FSDP2 and AdamW on 4 ranks, with a server on {server.address}")
        first = run_job(4, server.address, folder)
        print("Killing the server with SIGKILL\n")
    with Server(folder) as server:
        print(f"Resuming on 3 ranks, with the server restarted on {server.address}")
        second = run_job(3, server.address, folder)
        print()
        compare(first, second)
        for arguments in ["ls"], ["ls", RUN]:
            print(f"\n$ shardkeep {' '.join(arguments)}")
            subprocess.run(
                [PROGRAMS / "shardkeep", "--server", server.address, *arguments], check=True
            )


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PYTHONUNBUFFERED="1")
    sys.stdout.reconfigure(line_buffering=True)
    # The ranks then share the seconds that importing PyTorch takes.
    torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory(prefix="shardkeep-demo-") as temporary:
        main(Path(temporary))
