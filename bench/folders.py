"""The command's memory for a folder with a 4 GiB attached file. It needs disk for three copies."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from bench.formats import Command
from bench.harness import GIB, MIB, TCP_ONLY, Row, Server, scratch
from safetensors.torch import save_file

ATTACHED_BYTES = 4 * GIB
ATTACHED = "optimizer.pt"


def write_folder(folder: Path) -> None:
    folder.mkdir()
    save_file({"w": torch.ones(1)}, folder / "model.safetensors")
    block = bytearray(os.urandom(MIB))
    with (folder / ATTACHED).open("wb") as file:
        for number in range(ATTACHED_BYTES // MIB):
            block[:8] = number.to_bytes(8, "little")
            file.write(block)


def run(_rounds: int) -> Iterator[Row]:
    with scratch() as root:
        source, out = root / "checkpoint", root / "out"
        write_folder(source)
        for path, flags in ("TCP", [TCP_ONLY]), ("same host", []):
            with Server(root / "store", *flags) as server:
                command = Command(server)
                command("import", source, "run/1")
                command("export", "run/1", out, "--format=hf")
                server_mib = server.peak_mib()
            if not filecmp.cmp(source / ATTACHED, out / ATTACHED, shallow=False):
                raise RuntimeError("the attached file came back changed")
            shutil.rmtree(out)
            shutil.rmtree(root / "store")

            work, (imported, exported) = f"4 GiB attached, {path}", command.peaks_mib
            yield Row(work, "peak memory of the import", "MiB", [imported], at_most=256)
            yield Row(work, "peak memory of the export", "MiB", [exported], at_most=512)
            yield Row(work, "the server's peak", "MiB", [server_mib], at_most=512)
