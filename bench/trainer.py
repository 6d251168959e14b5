"""How long a checkpoint holds Hugging Face's Trainer: stock, on the server's disk, and attached."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import huggingface_hub.constants
import peft
import torch
import transformers
from bench.harness import TCP_ONLY, Results, Row, Sample, Server, scratch

import shardkeep
import shardkeep.transformers

# 90 million parameters. With AdamW's state, a checkpoint is 1 GiB.
CONFIG = {
    "vocab_size": 16000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 11,
    "num_attention_heads": 12,
    "tie_word_embeddings": True,
}


class Stopwatch(transformers.TrainerCallback):
    """Times what Trainer does between the end of a step and the news of its checkpoint."""

    def __init__(self, store: shardkeep.Store) -> None:
        self.samples: list[Sample] = []
        self._store = store

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # Real checkpoints are minutes apart, so the last one has long reached the disk.
        self._store.wait()
        os.sync()
        self._start = time.perf_counter()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.samples.append(Sample(time.perf_counter() - self._start))


def holds(folder: Path, server: Server, run: str | None, lora: bool, saves: int) -> list[Sample]:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear"))
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=saves,
        save_steps=1,
        save_total_limit=2,
        per_device_train_batch_size=1,
        logging_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16000, (saves, 8))]
    with shardkeep.connect(server.address) as store:
        stopwatch = Stopwatch(store)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[stopwatch])
        trainer.remove_callback(transformers.PrinterCallback)
        if run:
            shardkeep.transformers.attach(trainer, f"shardkeep://{server.address}/{run}")
        trainer.train()
    return stopwatch.samples


def run(rounds: int) -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    for work, lora in ("Trainer held, 1 GiB", False), ("Trainer held, LoRA", True):
        with (
            # PEFT's imports would look for kernels on the hub. Later suites need the hub.
            mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
            scratch() as folder,
            Server(folder / "data", TCP_ONLY) as server,
        ):
            samples = {
                name: holds(folder / name, server, run, lora, saves=rounds + 2)
                for name, run in (("attached", "run"), ("stock", None))
            }
        # The first save allocates the staging buffer. From the third on, each also rotates.
        results = Results(work, {name: taken[2:] for name, taken in samples.items()})
        yield from results.times()
        yield results.speedup("attached", "stock", None if lora else 5)
        yield from Results(work, {f"{k}, first save": v[:1] for k, v in samples.items()}).times()
