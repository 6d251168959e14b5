"""The methods of Trainer that are overridden.

Trainer has no plug-in for storage. So a trainer's class is put between two others:

    Outer -> the trainer's own class, such as SFTTrainer -> Inner -> Trainer

`Outer` gives a subclass's methods a real folder to add files to, or to read them from. `Inner`
takes the weights and the optimizer out of Trainer's hands.
"""

import contextlib
import functools
import inspect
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
from shardkeep._hf.weights import InFiles, Weights, weights_of

if TYPE_CHECKING:
    Trainer = Any  # Its annotations do not hold for subclasses, such as TRL's.
    Base = Any
else:
    Trainer, Base = transformers.Trainer, object


_RESUME = "resume_from_checkpoint"


class Attachment:
    """What the hooks of one trainer share."""

    def __init__(self, run: Run, overridden: frozenset[str]) -> None:
        self.run = run
        self.overridden = overridden
        self.last_saved_step: int | None = None
        self.output_dir: Path | None = None  # What Trainer is told that its output folder is.
        self.saving: Saving | None = None
        self.source: Source | None = None
        # Slow to write, so they are written once in each call of `train`.
        self.tokenizer_files: dict[str, bytes] | None = None
        self._weights: Weights | None = None

    def __deepcopy__(self, _memo: Any) -> "Attachment":
        return Attachment(self.run, self.overridden)

    def start_afresh(self) -> None:
        """The model or the tokenizer may have changed since the last call of `train`."""
        self.tokenizer_files = self._weights = self.last_saved_step = None

    def weights(self, trainer: Any) -> Weights:
        """Only for a model that Trainer has prepared, since they are kept."""
        self._weights = self._weights or weights_of(trainer, self.overridden)
        return self._weights

    def weights_in(self, source: Source, trainer: Any) -> Weights:
        """As `source` holds them, which another class of trainer may have saved."""
        weights = self.weights(trainer)
        if not source.has_weights:
            return InFiles(weights.model)
        return weights_of(trainer, ()) if isinstance(weights, InFiles) else weights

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

    @contextlib.contextmanager
    def resuming(self, resume: Any, args: Any) -> Iterator[Any]:
        """Turns a `resume_from_checkpoint` that means the store into a folder."""
        if resume is True:
            if not (checkpoints := self.run.checkpoints()):
                raise NotFoundError(f"{self.run.url} has no checkpoint-N to resume from")
            resume = f"{self.run.url}/{checkpoints[-1].name.rpartition('/')[2]}"
        if is_url(resume):
            with self.reading(os.fspath(resume), args) as source:
                yield str(source.folder)
        else:
            yield resume

    def source_in(self, folder: str | None) -> Source | None:
        """The source whose tensors have to be loaded, if Trainer is reading `folder`."""
        source = self.source
        return (
            source if source and not source.is_imported and folder == str(source.folder) else None
        )


class Outer(Base):  # type: ignore[misc]
    _shardkeep: Attachment

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """A subclass's `train` may take other arguments. What it passes on is left to `Inner`."""
        attached, train = self._shardkeep, super().train
        attached.run.wait()
        with contextlib.ExitStack() as stack:
            if _RESUME in kwargs:
                kwargs[_RESUME] = stack.enter_context(attached.resuming(kwargs[_RESUME], self.args))
            elif args and next(iter(inspect.signature(train).parameters), None) == _RESUME:
                args = stack.enter_context(attached.resuming(args[0], self.args)), *args[1:]
            attached.start_afresh()
            output = train(*args, **kwargs)
        attached.run.wait()  # A callback may have saved after the last step.
        return output

    def hyperparameter_search(self, *_args: Any, **_kwargs: Any) -> Any:
        raise refusal("hyperparameter_search, whose trials would overwrite each other")

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._shardkeep.output_dir or super()._get_output_dir(trial))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        attached, best_step = self._shardkeep, self.state.best_global_step
        # An evaluation at the end of an epoch comes after the save of its last step.
        if best_step and best_step in (self.state.global_step, attached.last_saved_step):
            self.state.best_model_checkpoint = attached.run.url_of(best_step)
        with attached.temporary_output() as root:
            attached.saving = saving = Saving(self, attached.weights(self), root)
            try:
                super()._save_checkpoint(*args, **kwargs)
            finally:
                attached.saving = None
            if self.state.best_model_checkpoint == str(saving.folder):
                self.state.best_model_checkpoint = attached.run.url_of(self.state.global_step)
                if self.args.should_save:
                    self.state.save_to_json(saving.folder / TRAINER_STATE_NAME)
            if attached.tokenizer_files is None:
                attached.tokenizer_files = (
                    {} if saving.has_model_in_files else tokenizer_files(self)
                )
            state = saving.state()
            may_repeat = bool(attached.overridden or self.args.save_on_each_node)
            files = attached.tokenizer_files | saving.files(state, may_repeat=may_repeat)
        attached.run.save(
            self.state.global_step,
            state,
            files,
            saving.labels(),
            limit=(self.args.save_total_limit or 0) if self.args.process_index == 0 else 0,
            best_url=self.state.best_model_checkpoint,
        )
        attached.last_saved_step = self.state.global_step

    def _load_best_model(self) -> None:
        attached, url = self._shardkeep, self.state.best_model_checkpoint
        if not is_url(url):
            super()._load_best_model()
            return
        attached.run.wait()
        with attached.reading(url, self.args) as source:
            self.state.best_model_checkpoint = str(source.folder)
            try:
                super()._load_best_model()
            finally:
                self.state.best_model_checkpoint = url
            if source.is_imported:
                self.accelerator.wait_for_everyone()  # They share the folder.


class Inner(Trainer):  # type: ignore[misc]
    _shardkeep: Attachment

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._shardkeep.run.wait()
        self._shardkeep.start_afresh()
        with self._shardkeep.resuming(resume_from_checkpoint, self.args) as resume:
            return super().train(resume, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if saving := self._shardkeep.saving:
            if output_dir == str(saving.folder) and not saving.has_model_in_files:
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
        attached = self._shardkeep
        if (source := attached.source_in(resume_from_checkpoint)) and source.has_weights:
            return source.load_weights(weights_of(self, ()))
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
            source.load_optimizer(optimizer_of(self), attached.weights_in(source, self))
            scheduler = torch.load(source.folder / SCHEDULER_NAME, weights_only=True)
            self.lr_scheduler.load_state_dict(scheduler)
            return
        source = attached.source
        if source and not any(source.folder.glob(f"{Path(OPTIMIZER_NAME).stem}*")):
            warn(f"{source.name} holds no optimizer, so that and the scheduler start afresh")
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        attached = self._shardkeep
        if (source := attached.source_in(self.state.best_model_checkpoint)) and source.has_weights:
            return source.load_weights(attached.weights_in(source, self))
        super()._load_best_model()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        attached = self._shardkeep
        attached.run.wait()
        with attached.temporary_output():
            output = super()._finalize_training(*args, **kwargs)
        best = self.state.best_model_checkpoint
        if best and self.args.save_total_limit == 1 and self.args.process_index == 0:
            attached.run.keep_only(best, self.state.global_step)
        return output


@functools.cache
def hooked(cls: type) -> type:
    bases = (Outer, Inner) if cls is Trainer else (Outer, cls, Inner)
    return type(cls.__name__, bases, {"__module__": cls.__module__})
