"""The checkpoints of Hugging Face's Trainer in Shardkeep.

trainer = Trainer(...)
shardkeep.transformers.attach(trainer, "shardkeep://ckpt.internal:7070/llama")
trainer.train(resume_from_checkpoint=True)
"""

from typing import Any

from transformers import Trainer

from shardkeep._errors import InvalidArgumentError
from shardkeep._hf import setups

__all__ = ["attach"]


def attach(trainer: Trainer, url: str) -> None:
    """Sends the trainer's checkpoints to the run at `url`, as RUN/checkpoint-STEP.

    Call it on every rank, before `train`. Saves go on in the background, and `train` returns once
    they are durable. Its `resume_from_checkpoint` then takes True, a checkpoint's URL or a folder.

    Raises:
        InvalidArgumentError: The trainer's set-up cannot be saved rightly.
        FailedPreconditionError: This release of transformers is not supported.
    """
    setups.check_release()  # Before anything is imported that another release may lack.
    from shardkeep._hf.hooks import Attachment, Outer, hooked
    from shardkeep._hf.run import Run
    from shardkeep._hf.weights import weights_of

    if isinstance(trainer, Outer):
        raise InvalidArgumentError("this trainer is already attached to a run")
    setups.check_trainer(trainer)
    overridden = setups.overridden(trainer)
    weights_of(trainer, overridden)  # For its refusals.
    attachment = Attachment(Run(url), overridden)
    # A wrong address or token should not wait for the first save to show.
    attachment.run.store.latest(attachment.run.name)
    attached: Any = trainer
    attached._shardkeep = attachment
    attached.__class__ = hooked(attached.__class__)
