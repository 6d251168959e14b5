"""Refuses the releases and set-ups of Trainer whose checkpoints could not be saved rightly."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from shardkeep._errors import FailedPreconditionError, InvalidArgumentError

_OLDEST, _TOO_NEW = (5, 27), (6, 0)

# The methods that are relied on, with the arguments that their overrides need.
_HOOKS = {
    "train": ["resume_from_checkpoint"],
    "save_model": ["output_dir", "_internal_call"],
    "_save": [],
    "_get_output_dir": ["trial"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_init_training_state": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_issue_warnings_after_load": ["load_result"],
    "_load_best_model": [],
    "_finalize_training": [],
}


def check_release() -> None:
    version = transformers.__version__
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _TOO_NEW:
        raise FailedPreconditionError(
            f"shardkeep.transformers needs transformers 5.27 or a later 5.x, not {version}"
        )
    for name, needed in _HOOKS.items():
        hook = getattr(Trainer, name, None)
        if not hook or list(inspect.signature(hook).parameters)[1 : len(needed) + 1] != needed:
            raise FailedPreconditionError(
                f"transformers {version} has no Trainer.{name}({', '.join(needed)}), "
                "which shardkeep.transformers needs"
            )


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise InvalidArgumentError(f"a {type(trainer).__name__} is not a transformers.Trainer")
    if problem := next(_problems(trainer), None):
        raise refusal(problem)


def overridden(trainer: Any) -> frozenset[str]:
    """Which of the methods that write and read the model's files are not Trainer's own."""
    return frozenset(
        name
        for name in ("save_model", "_save", "_load_from_checkpoint", "_load_best_model")
        if getattr(getattr(trainer, name), "__func__", None) is not getattr(Trainer, name)
        or getattr(Trainer, name).__module__ != Trainer.__module__
    )


def refusal(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"shardkeep.transformers does not support {problem}. Let Trainer write its own folders, "
        "and store them with `shardkeep import --format files`"
    )


def _problems(trainer: Any) -> Iterator[str]:
    args = trainer.args
    if trainer.is_deepspeed_enabled:
        yield "DeepSpeed, whose engine keeps the state in partitions of its own"
    if is_torch_xla_available():
        yield "PyTorch/XLA"
    if is_sagemaker_mp_enabled():
        yield "SageMaker's model parallelism"
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        yield "FSDP1, only FSDP2"
    plans = (
        getattr(trainer.accelerator, "parallelism_config", None),
        getattr(getattr(trainer.model, "config", None), "distributed_config", None),
    )
    for kind, size in ("tensor", "tp_size"), ("expert", "ep_size"), ("pipeline", "pp_size"):
        if any((getattr(plan, size, None) or 1) > 1 for plan in plans):
            yield f"{kind} parallelism"
    places = set(getattr(trainer.model, "hf_device_map", {}).values())
    if "disk" in places or ("cpu" in places and len(places) > 1):
        yield "a device_map that offloads weights"
    if "layerwise" in args.optim:
        yield "layerwise optimizers, whose state Trainer does not hold"
    if args.push_to_hub and args.hub_strategy != "end":
        yield "push_to_hub, unless hub_strategy='end': there is no checkpoint folder to push"
    for name in _HOOKS:
        if name in vars(trainer) and name != "_save":  # It would hide the override.
            yield f"a trainer whose {name} was replaced on the object, and not in a subclass"
