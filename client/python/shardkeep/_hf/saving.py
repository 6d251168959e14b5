"""Gathers one rank's share of a checkpoint, while Trainer goes through its own steps of saving."""

import numbers
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from shardkeep._errors import FailedPreconditionError
from shardkeep._hf.export_record import ExportRecord
from shardkeep._hf.weights import InFiles, Weights
from shardkeep._torch.zero import is_zero

# Under TRAINER are the optimizer, and the number of this layout. An imported folder has neither.
TRAINER, OPTIMIZER, LAYOUT = "trainer", "optimizer", "layout"
LAYOUT_VERSION = 1

# A checkpoint takes 64 labels. This leaves some for an evaluator's scores.
_MAX_METRICS = 48
_MAX_METRIC_NAME_CHARACTERS = 200

_LEFT_OUT = (
    "What only training needs, such as the optimizer's state, is not part of this export.\n"
    "It stays in the checkpoint. The formats torch and dcp include it.\n"
)


class Saving:
    """One checkpoint in the making. Trainer writes its small files to `folder`."""

    def __init__(self, trainer: Any, weights: Weights, root: Path) -> None:
        self.folder = root / f"checkpoint-{trainer.state.global_step}"
        self._trainer = trainer
        self._weights = weights
        self._is_first_rank = trainer.args.process_index == 0
        self.has_model_in_files = self._has_model = isinstance(weights, InFiles)
        self._optimizer: Any = None

    def add_model(self) -> None:
        self._has_model = True
        self.folder.mkdir(exist_ok=True)
        if self._is_first_rank:
            self._weights.write_settings(self.folder)
            torch.save(self._trainer.args, self.folder / TRAINING_ARGS_NAME)

    def add_optimizer_and_scheduler(self) -> None:
        self._optimizer = optimizer_of(self._trainer)
        if self._is_first_rank:
            torch.save(self._trainer.lr_scheduler.state_dict(), self.folder / SCHEDULER_NAME)

    def state(self) -> dict[str, Any]:
        """What is not sharded is the first rank's, as in Trainer. The others need not copy it."""
        if not (self._is_first_rank or self._weights.is_sharded() or is_zero(self._optimizer)):
            return {}
        name = type(self._trainer).__name__
        if not self._has_model:
            raise FailedPreconditionError(
                f"{name} made a checkpoint without Trainer.save_model, so Shardkeep cannot save it"
            )
        if self._is_first_rank and not (self.folder / TRAINER_STATE_NAME).is_file():
            raise FailedPreconditionError(
                f"{name} wrote no {TRAINER_STATE_NAME} to the checkpoint's folder under "
                "_get_output_dir, so Shardkeep cannot save it"
            )
        optimizer = {} if self._optimizer is None else {OPTIMIZER: self._optimizer}
        return self._weights.state() | {TRAINER: {LAYOUT: LAYOUT_VERSION} | optimizer}

    def files(self, state: dict[str, Any], *, may_repeat: bool) -> dict[str, bytes]:
        """If ranks `may_repeat` each other's files, the lowest one's copy is kept."""
        names = names_in(self.folder)
        if may_repeat:
            lower = gather_object([names])[: self._trainer.args.process_index]
            names = sorted(set(names).difference(*lower))
        files = read_files(self.folder, names)
        if not self._is_first_rank:
            return files
        record = ExportRecord()
        self._weights.describe(state, record)
        record.leave_out(f"{TRAINER}.", f"{TRAINER}/README.txt", _LEFT_OUT)
        return files | record.files()

    def labels(self) -> dict[str, Any]:
        """The numbers that were logged at this step. If they are too many, the main ones stay."""
        state, metrics = self._trainer.state, dict[str, Any]()
        for logs in reversed(state.log_history if self._is_first_rank else []):
            if logs.get("step") != state.global_step:
                break
            metrics = logs | metrics
        best = self._trainer.args.metric_for_best_model
        main = (best, f"eval_{best}", "loss", "eval_loss")
        names = [
            name
            for name, value in metrics.items()
            if isinstance(value, numbers.Real) and name != "step" and _is_label_name(name)
        ]
        names.sort(key=lambda name: name not in main)
        return {name: metrics[name] for name in names[:_MAX_METRICS]}


def optimizer_of(trainer: Any) -> Any:
    """Without Accelerate's wrappers, behind which its state would be stored by position."""
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def tokenizer_files(trainer: Any) -> dict[str, bytes]:
    tokenizer = trainer.processing_class
    if tokenizer is None:
        tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    if tokenizer is None or trainer.args.process_index != 0:
        return {}
    with tempfile.TemporaryDirectory(prefix="shardkeep-") as folder:
        tokenizer.save_pretrained(folder)
        return read_files(Path(folder), names_in(Path(folder)))


def names_in(folder: Path) -> list[str]:
    return sorted(it.relative_to(folder).as_posix() for it in folder.rglob("*") if it.is_file())


def read_files(folder: Path, names: Collection[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names}


def _is_label_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and 0 < len(name) <= _MAX_METRIC_NAME_CHARACTERS
        and name.isprintable()
    )
