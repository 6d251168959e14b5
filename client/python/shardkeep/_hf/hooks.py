"""The methods of Trainer that are overridden.

Trainer has no plug-in for storage. So a trainer's class is put between two others:

    Outer -> the trainer's own class, such as SFTTrainer -> Inner -> Trainer

`Outer` gives a subclass's methods a real folder to add files to, or to read them from. `Inner`
takes the weights and the optimizer out of Trainer's hands.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from shardkeep._calls.connection import is_url
from shardkeep._errors import NotFoundError, StateMismatchError, first_few, warn
from shardkeep._hf.run import Run
from shardkeep._hf.saving import Saving, optimizer_of, tokenizer_files
from shardkeep._hf.setups import refusal
from shardkeep._hf.source import Source
from shardkeep._hf.weights import Weights, weights_of

if TYPE_CHECKING:
    Trainer = Any  # Its annotations do not hold for subclasses, such as TRL's.
    Base = Any
else:
    Trainer, Base = transformers.Trainer, object


class Attachment:
    """What the hooks of one trainer share."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.output_dir: Path | None = None  # What Trainer is told that its output folder is.
        self.saving: Saving | None = None
        self.source: Source | None = None
        # Slow to write, so they are written once in each call of `train`.
        self.tokenizer_files: dict[str, bytes] | None = None
        self._weights: Weights | None = None

    def start_afresh(self) -> None:
        """The model or the tokenizer may have changed since the last call of `train`."""
        self.tokenizer_files = self._weights = None

    def weights(self, trainer: Any) -> Weights:
        """Only for a model that Trainer has prepared, since they are kept."""
        self._weights = self._weights or weights_of(trainer)
        return self._weights

    @contextlib.contextmanager
    def temporary_output(self) -> Iterator[Path]:
        """Also keeps Trainer's rotation away from the folders of earlier, local runs."""
        outer = self.output_dir
        with tempfile.TemporaryDirectory(prefix="shardkeep-") as folder:
            self.output_dir = Path(folder)
            try:
                yield self.output_dir
            finally:
                self.output_dir = outer

    @contextlib.contextmanager
    def reading(self, url: str, args: Any) -> Iterator[Source]:
        outer = self.source
        with contextlib.closing(Source(url, args)) as source:
            self.source = source
            try:
                yield source
            finally:
                self.source = outer

    def source_in(self, folder: str | None) -> Source | None:
        """The source whose tensors have to be loaded, if Trainer is reading `folder`."""
        source = self.source
        return (
            source if source and not source.is_imported and folder == str(source.folder) else None
        )


class Outer(Base):  # type: ignore[misc]
    _shardkeep: Attachment

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        attached, resume = self._shardkeep, resume_from_checkpoint
        attached.run.wait()
        attached.start_afresh()
        if resume is True:
            if not (checkpoints := attached.run.checkpoints()):
                raise NotFoundError(f"{attached.run.url} has no checkpoint-N to resume from")
            resume = f"{attached.run.url}/{checkpoints[-1].name.rpartition('/')[2]}"
        if not is_url(resume):
            return super().train(resume, *args, **kwargs)
        with attached.reading(os.fspath(resume), self.args) as source:
            return super().train(str(source.folder), *args, **kwargs)

    def hyperparameter_search(self, *_args: Any, **_kwargs: Any) -> Any:
        raise refusal("hyperparameter_search, whose trials would overwrite each other")

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._shardkeep.output_dir or super()._get_output_dir(trial))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        attached = self._shardkeep
        if attached.tokenizer_files is None:
            attached.tokenizer_files = tokenizer_files(self)
        with attached.temporary_output() as root:
            attached.saving = saving = Saving(self, attached.weights(self), root)
            try:
                super()._save_checkpoint(*args, **kwargs)
            finally:
                attached.saving = None
            state = saving.state()
            files = attached.tokenizer_files | saving.files(state)
        attached.run.save(
            self.state.global_step,
            state,
            files,
            saving.labels(),
            limit=(self.args.save_total_limit or 0) if self.args.process_index == 0 else 0,
            best_url=self.state.best_model_checkpoint,
        )


class Inner(Trainer):  # type: ignore[misc]
    _shardkeep: Attachment

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        attached, state = self._shardkeep, self.state
        if state.best_global_step and state.best_global_step == state.global_step:
            state.best_model_checkpoint = attached.run.url_of(state.global_step)
        best = state.best_model_checkpoint
        super()._save_checkpoint(model, trial)
        if attached.saving and state.best_model_checkpoint != best:  # To the temporary folder.
            state.best_model_checkpoint = best
            if self.args.should_save:
                state.save_to_json(attached.saving.folder / TRAINER_STATE_NAME)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if saving := self._shardkeep.saving:
            if output_dir == str(saving.folder):
                return saving.add_model()
        elif is_url(output_dir):
            raise refusal("save_model to a URL")
        super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saving = self._shardkeep.saving
        if saving and output_dir == str(saving.folder):
            return saving.add_optimizer_and_scheduler()
        super()._save_optimizer_and_scheduler(output_dir)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        if (source := self._shardkeep.source) and source.best_url:
            self.state.best_model_checkpoint = source.best_url
        return position

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if source := self._shardkeep.source_in(resume_from_checkpoint):
            return source.load_weights(weights_of(self))
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Trainer only warns of an import whose keys `save_pretrained` renamed, and goes on."""
        missing, source = load_result.missing_keys, self._shardkeep.source
        if source and missing and load_result.unexpected_keys:
            raise StateMismatchError(
                f"{source.name} has other keys than the model, and lacks {first_few(missing)}",
                reason="state_mismatch",
                keys=missing,
            )
        super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        attached = self._shardkeep
        if (source := attached.source_in(checkpoint)) and source.has_optimizer:
            source.load_optimizer(optimizer_of(self), attached.weights(self))
            scheduler = torch.load(source.folder / SCHEDULER_NAME, weights_only=True)
            self.lr_scheduler.load_state_dict(scheduler)
            return
        source = attached.source
        if source and not any(source.folder.glob(f"{Path(OPTIMIZER_NAME).stem}*")):
            warn(f"{source.name} holds no optimizer, so that and the scheduler start afresh")
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        attached, url = self._shardkeep, self.state.best_model_checkpoint
        if not is_url(url):
            super()._load_best_model()
            return
        attached.run.wait()
        with attached.reading(url, self.args) as source:
            if not source.is_imported:
                return source.load_weights(attached.weights(self))
            self.state.best_model_checkpoint = str(source.folder)
            try:
                super()._load_best_model()
            finally:
                self.state.best_model_checkpoint = url
            self.accelerator.wait_for_everyone()  # They share the folder.

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        attached = self._shardkeep
        attached.run.wait()
        with attached.temporary_output():
            output = super()._finalize_training(*args, **kwargs)
        best = self.state.best_model_checkpoint
        if best and self.args.save_total_limit == 1 and self.args.process_index == 0:
            attached.run.keep_only(best)
        return output


@functools.cache
def hooked(cls: type) -> type:
    bases = (Outer, Inner) if cls is Trainer else (Outer, cls, Inner)
    return type(cls.__name__, bases, {"__module__": cls.__module__})
