"""The stall, the save and the load of a state in a GPU's memory.

Without a GPU it runs on CPU tensors, which shows only that it runs, so it then has no targets.
"""

from collections.abc import Iterator

import torch
from bench.contenders import Dcp, Ours
from bench.harness import TCP_ONLY, Row, Server, interleave, scratch, timed, weights


def run(rounds: int) -> Iterator[Row]:
    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    where = torch.cuda.get_device_name() if has_gpu else "no GPU"
    on_host = weights(64, (2048, 4096))
    state = {key: tensor.to(device, copy=True) for key, tensor in on_host.items()}
    size = sum(tensor.nbytes for tensor in state.values())
    whole = torch.zeros(size, dtype=torch.uint8, device=device)
    pinned = torch.zeros(size, dtype=torch.uint8, pin_memory=has_gpu)

    for path, flags in ("TCP", [TCP_ONLY]), ("same host", []):
        with scratch() as folder, Server(folder / "data", *flags) as server:
            ours, theirs = Ours(server, state), Dcp(folder / "dcp", state)
            from_host = Ours(server, on_host)
            stalls = {
                "native": ours.stall,
                "DCP": theirs.stall,
                "one pinned copy": lambda: timed(lambda: pinned.copy_(whole)),
            }
            results = interleave(f"Stall, {where}, {path}", rounds, stalls)
            yield from results.times()
            yield results.speedup("native", "DCP")
            yield results.speedup("native", "one pinned copy", 1 / 1.2 if has_gpu else None)

            saves = {"native": ours.save, "CPU path": from_host.save, "DCP": theirs.save}
            loads = {"native": ours.load, "CPU path": from_host.load, "DCP": theirs.load}
            for work, contenders, target in ("Save", saves, None), ("Load", loads, 0.8):
                results = interleave(f"{work}, {where}, {path}", rounds, contenders)
                yield from results.rates(size)
                yield results.speedup("native", "DCP")
                yield results.speedup("native", "CPU path", target if has_gpu else None)
