"""A stored checkpoint, as a folder that Trainer can resume from."""

import json
import re
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME

from shardkeep._calls.connection import is_url, split_url
from shardkeep._errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    StateMismatchError,
    first_few,
)
from shardkeep._hf.saving import LAYOUT, LAYOUT_VERSION, OPTIMIZER, TRAINER
from shardkeep._hf.weights import ADAPTERS, MODEL, Weights
from shardkeep._results import CheckpointInfo
from shardkeep._store import store_at


class Source:
    """Every rank makes one together, and gets the checkpoint that the URL means to the first.

    Attributes:
        folder: Has the attached files until `close`. For an import it has the weights too.
        is_imported: Whether Trainer wrote it as a folder, and so is the one to read it.
        best_url: The checkpoint that it records as the best, if the server has that.
    """

    def __init__(self, url: str, args: Any) -> None:
        self._store, name = store_at(url)
        info = self._store.info(name)
        self.name, self._version = gather_object([(info.name, info.version)])[0]
        self._server_url = url.rstrip("/").removesuffix(name)
        self._temporary = tempfile.TemporaryDirectory(prefix="shardkeep-")
        self.folder = Path(self._temporary.name, self.name.rpartition("/")[2])
        self.best_url: str | None = None
        try:
            self._fetch_files(args.process_index)
            if self.is_imported:
                self._fetch_folder(args)
            else:
                self._find_best(args)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._temporary.cleanup()

    @property
    def has_weights(self) -> bool:
        """As tensors, and not in attached files."""
        return any(key.partition(".")[0] in (MODEL, ADAPTERS) for key in self._keys)

    @property
    def has_optimizer(self) -> bool:
        return any(key.startswith(f"{TRAINER}.{OPTIMIZER}.") for key in self._keys)

    def load_weights(self, weights: Weights) -> None:
        report = self._store.load(self.name, weights.state(self._keys), cast=True)
        self._check_unchanged(report.checkpoint)
        if keys := [key for key in report.unused if key.partition(".")[0] in (MODEL, ADAPTERS)]:
            raise StateMismatchError(
                f"the model has no place for {first_few(keys)} of {self.name}",
                reason="state_mismatch",
                keys=keys,
            )

    def load_optimizer(self, optimizer: Any, weights: Weights) -> None:
        # The model is there only to give the parameters their names.
        state = weights.state() | {TRAINER: {OPTIMIZER: optimizer}}
        report = self._store.load(self.name, state, keys=f"{TRAINER}.{OPTIMIZER}")
        self._check_unchanged(report.checkpoint)

    def _fetch_files(self, rank: int) -> None:
        with self._store._open(self.name, None, None) as incoming:
            self._check_unchanged(incoming.info)
            files = {it.key: it for it in incoming.entries if it.is_file}
            entries = {it.key: it for it in incoming.entries if not it.is_file}
            if TRAINER_STATE_NAME not in files:
                raise InvalidArgumentError(
                    f"{self.name} is not a checkpoint of Trainer: it has no {TRAINER_STATE_NAME}"
                )
            self._keys = entries.keys()
            layout = entries.get(f"{TRAINER}.{LAYOUT}")
            self.is_imported = layout is None
            if layout is None:
                return
            if incoming.read_values([layout]) != [LAYOUT_VERSION]:
                raise FailedPreconditionError(f"{self.name} needs a newer Shardkeep")
            wanted = [it for name, it in files.items() if not _is_of_another_rank(name, rank)]
            for entry, data in zip(wanted, incoming.read_bytes(wanted), strict=True):
                self._write(entry.key, data)

    def _write(self, name: str, data: bytes) -> None:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InvalidArgumentError(f"{self.name} has a file outside its folder: {name!r}")
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def _fetch_folder(self, args: Any) -> None:
        """It is as large as the checkpoint, so the ranks of a host share one copy."""
        if args.local_process_index == 0:
            self._store.export(self.name, self.folder, "files")
            self._check_unchanged(self._store.info(self.name))
            self._find_best(args)
        fetched = gather_object([(self.folder, self.best_url)])
        self.folder, self.best_url = fetched[args.process_index - args.local_process_index]

    def _find_best(self, args: Any) -> None:
        """Looks only on this server, since a stored URL must not decide who is sent a token."""
        path = self.folder / TRAINER_STATE_NAME
        state = json.loads(path.read_text(encoding="utf-8"))
        if not (recorded := state.get("best_model_checkpoint")):
            return
        # The run may have been imported or copied since. Or the best is of a run that it came from.
        names = [f"{self.name.rpartition('/')[0]}/{PurePosixPath(recorded).name}"]
        names += [split_url(recorded)[1]] if is_url(recorded) else []
        label = f"eval_{args.metric_for_best_model}".replace("eval_eval_", "eval_", 1)
        # Not `best_metric`, which may be of a later step that was evaluated but not saved.
        scores = [
            logs[label]
            for logs in state["log_history"]
            if label in logs and f"checkpoint-{logs.get('step')}" == PurePosixPath(recorded).name
        ]
        if name := next((it for it in names if self._scored(it, label, scores)), None):
            self.best_url = self._server_url + name
            # Otherwise Trainer would look for it on the disk, and warn that it is gone.
            path.write_text(json.dumps(state | {"best_model_checkpoint": None}), encoding="utf-8")

    def _scored(self, name: str, label: str, scores: list[float]) -> bool:
        """Whether it exists, and is not another attempt's. An import has no label to show that."""
        try:
            score = self._store.info(name).labels.get(label)
            return score is None or not scores or float(score) in scores
        except (NotFoundError, ValueError):
            return False

    def _check_unchanged(self, info: CheckpointInfo) -> None:
        if info.version != self._version:
            raise AbortedError(
                f"{self.name} was overwritten while it was being loaded", reason="overwrite_race"
            )


def _is_of_another_rank(name: str, rank: int) -> bool:
    return bool(re.fullmatch(r"rng_state_\d+\.pth", name)) and name != f"rng_state_{rank}.pth"
