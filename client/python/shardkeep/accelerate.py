"""Accelerate's checkpoints in Shardkeep.

    shardkeep.accelerate.attach(accelerator)
    accelerator.save_state("shardkeep://ckpt.internal:7070/llama/step-900")
    accelerator.load_state("shardkeep://ckpt.internal:7070/llama/latest")

Paths that are not shardkeep:// URLs are left to Accelerate, so a job can resume from an old folder.
"""

import contextlib
import functools
import random
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import torch
from accelerate import Accelerator, DistributedType

from shardkeep._calls.additions import holds_shards
from shardkeep._calls.connection import is_url
from shardkeep._calls.incoming import Incoming
from shardkeep._calls.load import load
from shardkeep._calls.member import Caller
from shardkeep._calls.save import Labels
from shardkeep._core import Member
from shardkeep._errors import (
    AlreadyExistsError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    first_few,
    warn,
)
from shardkeep._per_rank import PerRank
from shardkeep._results import CheckpointInfo
from shardkeep._state.flatten import children, is_container, is_stateful
from shardkeep._state.keys import Selection
from shardkeep._state.listing import Listing
from shardkeep._store import Store, store_at
from shardkeep._torch.modules import ModuleState
from shardkeep._torch.zero import is_zero

__all__ = ["attach"]

_NEEDED = (
    "_models",
    "_optimizers",
    "_schedulers",
    "_dataloaders",
    "_custom_objects",
    "_save_model_state_pre_hook",
    "_load_model_state_pre_hook",
    "project_configuration",
    "scaler",
    "step",
)
# Their state is in engines or on devices that only their own code can read.
_UNSUPPORTED = ("DEEPSPEED", "MEGATRON_LM", "XLA")

# Holds the accelerator's own counters, and so marks a checkpoint that `save_state` made.
_OWN = "accelerator"
_RANDOM = "random_states"


def attach(accelerator: Accelerator) -> None:
    """Lets this accelerator's `save_state` and `load_state` take shardkeep:// URLs."""
    major, minor = map(int, re.findall(r"\d+", accelerate.__version__)[:2])
    if major != 1 or minor < 16:
        raise FailedPreconditionError(
            f"Shardkeep needs Accelerate 1.16 or a later 1.x, not {accelerate.__version__}"
        )
    if gone := [f"Accelerator.{name}" for name in _NEEDED if not hasattr(accelerator, name)]:
        raise FailedPreconditionError(
            f"Accelerate {accelerate.__version__} lacks {first_few(gone)}, which Shardkeep needs"
        )
    if (kind := accelerator.distributed_type.value) in _UNSUPPORTED:
        raise InvalidArgumentError(
            f"Shardkeep cannot save the state of a {kind} accelerator; save it to a folder, and "
            "store that with `shardkeep import --format files`"
        )
    accelerator.save_state = functools.partial(_save_state, accelerator)
    accelerator.load_state = functools.partial(_load_state, accelerator)


# Saving.


def _save_state(
    accelerator: Accelerator, output_dir: Any = None, safe_serialization: bool = True, **kwargs: Any
) -> Any:
    project = accelerator.project_configuration
    if run := _automatic_run(accelerator):
        url = f"{run}/checkpoint_{project.iteration}"
    elif not is_url(output_dir):
        return type(accelerator).save_state(accelerator, output_dir, safe_serialization, **kwargs)
    elif project.automatic_checkpoint_naming:
        raise InvalidArgumentError(
            f"automatic_checkpoint_naming would save to {project.project_dir} and not to "
            f"{output_dir}; make project_dir the URL of a run, or turn it off"
        )
    else:
        url = str(output_dir)
    store, name = store_at(url)
    _save(accelerator, store, name, bool(run), **kwargs)
    project.iteration += 1
    if run and project.total_limit is not None and accelerator.is_main_process:
        _delete_old(store, name.rpartition("/")[0], keep=max(project.total_limit, 1))
    return url


def _save(
    accelerator: Accelerator,
    store: Store,
    name: str,
    is_automatic: bool,
    /,
    *,
    labels: Labels | None = None,
    alone: bool = False,
) -> None:
    try:
        if is_automatic and accelerator.is_main_process:
            _check_number(store, name, accelerator.project_configuration.iteration)
        models, files = _run_save_hooks(accelerator)
        # Replicas may rightly differ, as DDP's buffers do. As in a folder, the main one is kept.
        is_main = alone or accelerator.is_main_process
        state = _registered_state(accelerator, is_main)
        optimizers = [it.optimizer for it in accelerator._optimizers]
        if is_main or _is_spread([accelerator._models, optimizers]):
            state = _training_state(accelerator, models) | state
            state[_OWN] = {"step": accelerator.step, "custom": len(accelerator._custom_objects)}
        state[_RANDOM] = PerRank(_random_states(accelerator.device))
        state |= {key: PerRank(it.state_dict()) for key, it in _loaders(accelerator).items()}
    except BaseException:
        # The other ranks would otherwise wait for this one until their timeout.
        with store._begin_save(name, Caller(alone=alone), None).preparing():
            raise
    store.save(name, state, overwrite=not is_automatic, labels=labels, files=files, alone=alone)


def _check_number(store: Store, name: str, number: int) -> None:
    """A job that has not resumed would go on to delete an earlier job's checkpoints as old."""
    if number < (free := _next_number(store, name.rpartition("/")[0])):
        raise AlreadyExistsError(
            f"{name} would follow checkpoint_{free - 1}; resume with load_state, use another run, "
            f"or set project_configuration.iteration to {free}"
        )


def _run_save_hooks(accelerator: Accelerator) -> tuple[list[Any], dict[str, bytes]]:
    """Returns the models or weights that the hooks leave to be saved, and the files they wrote."""
    models, hooks = list(accelerator._models), accelerator._save_model_state_pre_hook
    if not hooks:
        return models, {}
    is_offered = _offers_models_to_hooks(accelerator)
    weights = [accelerator.get_state_dict(it, unwrap=False) for it in models if is_offered]
    with tempfile.TemporaryDirectory() as folder:
        for hook in hooks.values():
            hook(list(models), weights, folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return weights if is_offered else models, files


def _registered_state(accelerator: Accelerator, is_main: bool) -> dict[str, Any]:
    """Every process takes each `state_dict()` equally often, since it may be a collective."""
    state = {}
    for key, registered in _numbered("custom", accelerator._custom_objects).items():
        is_known = isinstance(registered, torch.nn.Module | torch.optim.Optimizer)
        held = registered if is_known else registered.state_dict()
        if _is_spread(held):
            state[key] = registered
        elif is_main:
            state[key] = held
    return state


def _is_spread(node: Any) -> bool:
    """Whether each process has a part of it that the main one lacks."""
    if isinstance(node, torch.nn.Module):
        module = ModuleState(node)
        return module.is_fsdp1 or holds_shards(module.state_dict())
    if isinstance(node, torch.optim.Optimizer):
        return is_zero(node) or holds_shards([group["params"] for group in node.param_groups])
    if isinstance(node, PerRank):
        return True
    if is_stateful(node):
        return _is_spread(node.state_dict())
    if is_container(node):
        return any(_is_spread(item) for _, item in children(node))
    return holds_shards(node)


def _delete_old(store: Store, run: str, keep: int) -> None:
    """Only warns of a failure, which would end the main process and leave the others waiting."""
    try:
        for old in list(_automatic_checkpoints(store, run).values())[:-keep]:
            if not old.pinned and not old.tags:
                with contextlib.suppress(NotFoundError):
                    store.delete(old.name)
    except Error as error:
        warn(f"older checkpoints of {run} were not deleted: {error}")


# Loading.


def _load_state(
    accelerator: Accelerator,
    input_dir: Any = None,
    load_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> None:
    run = _automatic_run(accelerator)
    url = _last_automatic(run) if run and input_dir is None else input_dir
    if is_url(url):
        kwargs.pop("map_location", None)  # Tensors are filled where they are.
        allow_pickle = (load_kwargs or {}).get("weights_only") is False
        store, name = store_at(url)
        member = Caller().begin("load", name)
        with store._open(name, member, None, allow_pickle) as incoming:
            _load(accelerator, incoming, member, **kwargs)
    else:
        type(accelerator).load_state(accelerator, input_dir, load_kwargs, **kwargs)
    if run:  # Or the next save would ask for a name that is taken.
        project = accelerator.project_configuration
        project.iteration = max(project.iteration, _next_number(*store_at(run)))


def _load(
    accelerator: Accelerator, incoming: Incoming, member: Member, /, *, strict: bool = True
) -> None:
    _check_origin(incoming, len(accelerator._custom_objects))
    models = _run_load_hooks(accelerator, incoming)
    state = _training_state(accelerator, models) | _numbered("custom", accelerator._custom_objects)
    state[_OWN] = {"step": None}
    loaders = _loaders(accelerator)
    is_same_world = member.world_size == incoming.info.world_size
    stored = {entry.key for entry in incoming.entries}
    per_rank = [_RANDOM, *(key for key in loaders if key in stored)] if is_same_world else []
    state |= {key: PerRank() for key in per_rank}

    model_keys = list(_numbered("model", models))
    fill = functools.partial(
        load, state, incoming, member=member, cast=True, started=time.monotonic()
    )
    if strict or not models:
        unused = fill(Selection(None), allow_missing=False).unused
        if extra := [key for key in unused if key.partition(".")[0] in model_keys]:
            problems = dict.fromkeys(extra, "has no place in the model")
            raise incoming.mismatch_error(problems, ". strict=False ignores such keys")
    else:  # Only the models may lack keys.
        fill(Selection(state.keys() - set(model_keys)), allow_missing=False)
        fill(Selection(model_keys), allow_missing=True)

    accelerator.step = state[_OWN]["step"]
    for key, loader in loaders.items():
        if key in state:
            loader.load_state_dict(state[key].value)
        else:
            warn(
                f"{incoming.info.name} has no position of {key!r} for {member.world_size} "
                "processes, so that loader starts from its beginning"
            )
    if is_same_world:
        _set_random_states(state[_RANDOM].value, accelerator.device)


def _check_origin(incoming: Incoming, registered: int) -> None:
    key = f"{_OWN}.custom"
    entry = Listing(incoming.entries).entries.get(key)
    if entry is None:
        raise incoming.mismatch_error(
            {key: "is missing"},
            ". It was not made by save_state. If it is an imported folder, export it and load that",
        )
    (saved,) = incoming.read_values([entry])
    if saved != registered:
        raise incoming.mismatch_error(
            {key: f"counts {saved} registered objects, but this accelerator has {registered}"}
        )


def _run_load_hooks(accelerator: Accelerator, incoming: Incoming) -> list[Any]:
    """Shows the hooks the attached files, and returns the models that they leave to be loaded."""
    models, hooks = list(accelerator._models), accelerator._load_model_state_pre_hook
    if not hooks:
        return models
    offered = models if _offers_models_to_hooks(accelerator) else []
    with tempfile.TemporaryDirectory() as folder:
        for entry in (it for it in incoming.entries if it.is_file):
            path = Path(folder, entry.key)
            if not path.resolve().is_relative_to(Path(folder).resolve()):
                raise incoming.mismatch_error({entry.key: "is a file outside the hooks' folder"})
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(*incoming.read_bytes([entry]))
        for hook in hooks.values():
            hook(offered, folder)
    return models


# What a checkpoint holds, and what it is called.


def _training_state(accelerator: Accelerator, models: list[Any]) -> dict[str, Any]:
    # Without its wrapper, an optimizer's state is stored by parameter name.
    optimizers = [it.optimizer for it in accelerator._optimizers]
    return {
        **_numbered("model", models),
        **_numbered("optimizer", optimizers),
        **_numbered("scheduler", accelerator._schedulers),
        **({} if accelerator.scaler is None else {"scaler": accelerator.scaler}),
    }


def _loaders(accelerator: Accelerator) -> dict[str, Any]:
    loaders = _numbered("dataloader", accelerator._dataloaders).items()
    return {key: it for key, it in loaders if getattr(it, "use_stateful_dataloader", False)}


def _numbered(kind: str, items: Iterable[Any]) -> dict[str, Any]:
    return {f"{kind}_{i}" if i else kind: item for i, item in enumerate(items)}


def _offers_models_to_hooks(accelerator: Accelerator) -> bool:
    """Under its FSDP plug-in, Accelerate deals with the models itself, whatever the hooks do."""
    return bool(accelerator.distributed_type != DistributedType.FSDP)


def _random_states(device: torch.device) -> dict[str, Any]:
    """As plain data, which loads without pickle."""
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state().numpy(),
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return states


def _set_random_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.tensor(states["cpu"], device="cpu"))
    if device.type != "cpu" and device.type in states:
        state = torch.tensor(states[device.type], device="cpu")
        torch.get_device_module(device).set_rng_state(state, device)


def _automatic_run(accelerator: Accelerator) -> str | None:
    """The URL of the run in which checkpoints are named automatically, if there is one."""
    project = accelerator.project_configuration
    is_automatic = project.automatic_checkpoint_naming and is_url(project.project_dir)
    return str(project.project_dir).rstrip("/") if is_automatic else None


def _automatic_checkpoints(store: Store, run: str) -> dict[int, CheckpointInfo]:
    """By number, lowest first. Other names, such as a copy called "best", are the user's."""
    pattern = re.compile(re.escape(run) + r"/checkpoint_(\d+)")
    found = {int(match[1]): it for it in store.list(run) if (match := pattern.fullmatch(it.name))}
    return dict(sorted(found.items()))


def _next_number(store: Store, run: str) -> int:
    return max(_automatic_checkpoints(store, run), default=-1) + 1


def _last_automatic(run_url: str) -> str:
    if not (free := _next_number(*store_at(run_url))):
        raise NotFoundError(f"{run_url} has no checkpoint_N to load")
    return f"{run_url}/checkpoint_{free - 1}"
