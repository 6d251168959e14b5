"""Lightning's checkpoints in Shardkeep.

    trainer = Trainer(
        plugins=[shardkeep.lightning.CheckpointIO()],  # Or one of the sharded strategies below.
        callbacks=[ModelCheckpoint(dirpath="shardkeep://ckpt.internal:7070/llama")],
    )

Paths that are not shardkeep:// URLs are left to Lightning, so a job can resume from an old file.
"""

import time
from collections import OrderedDict
from pathlib import Path
from typing import Any

import fsspec
from lightning.pytorch import strategies
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from torch.nn import Module

from shardkeep._calls.connection import is_url
from shardkeep._calls.load import load
from shardkeep._calls.member import Caller
from shardkeep._calls.read import read
from shardkeep._errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    StateMismatchError,
    first_few,
    warn,
)
from shardkeep._fsspec import CheckpointFileSystem
from shardkeep._state.keys import Selection
from shardkeep._state.listing import Listing
from shardkeep._state.metadata import is_metadata
from shardkeep._store import store_at
from shardkeep._torch.modules import ModuleState

__all__ = ["CheckpointIO", "FSDPStrategy", "ModelParallelStrategy"]

_MODEL, _OPTIMIZERS = "state_dict", "optimizer_states"
# The `_metadata` of the model's state. Without it, each module loads as its oldest version.
_VERSIONS = "state_dict_metadata"


class _FileSystem(CheckpointFileSystem):
    def as_saved(self, state: dict[Any, Any]) -> dict[Any, Any]:
        return _with_versions(state)


# ModelCheckpoint looks into its `dirpath` through fsspec, and load_from_checkpoint reads there.
fsspec.register_implementation("shardkeep", _FileSystem)


class _Rotation:
    """Deletes old checkpoints, with the care that ModelCheckpoint takes only of local files.

    It would delete the one that it resumed from, and those that an earlier job left in another run.
    """

    def __init__(self) -> None:
        self._folders: set[str] = set()
        self._resumed_from: set[str] = set()

    def note_save(self, path: str | Path) -> None:
        self._folders.add(str(path).rpartition("/")[0])

    def note_load(self, url: str | Path) -> None:
        self._resumed_from.add(str(url))

    def remove(self, url: str) -> None:
        is_elsewhere = self._folders and url.rpartition("/")[0] not in self._folders
        if is_elsewhere or url in self._resumed_from:
            return
        store, name = store_at(url)
        try:
            store.delete(name)
        except (NotFoundError, FailedPreconditionError) as error:
            if not isinstance(error, NotFoundError) and error.reason != "pinned":
                raise


class CheckpointIO(TorchCheckpointIO):
    """For strategies in which one rank holds the whole state, such as DDP."""

    def __init__(self, *, alone: bool = False) -> None:
        """Ranks load together, to agree on "latest". Pass `alone` if only some of them load."""
        super().__init__()
        self._alone = alone
        self._rotation = _Rotation()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """`storage_options` is a dict of further arguments to `Store.save`, such as `labels`."""
        self._rotation.note_save(path)
        if not _is_url_to_save_to(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        if versions := getattr(checkpoint.get(_MODEL), "_metadata", None):
            checkpoint = checkpoint | {_VERSIONS: tuple(versions.items())}  # A tuple is one entry.
        store, name = store_at(path)
        store.save(name, checkpoint, alone=True, **_save_options(checkpoint, storage_options))

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Gives CPU tensors. Pickled objects need `weights_only=False`."""
        if not is_url(path):
            return super().load_checkpoint(path, map_location or _on_cpu, weights_only)
        self._rotation.note_load(path)
        store, name = store_at(path)
        member = Caller(alone=self._alone).begin("load", name)
        with store._open(name, member, None, allow_pickle=weights_only is False) as incoming:
            return _with_versions(read(incoming, Selection(None)))

    def remove_checkpoint(self, path: str | Path) -> None:
        if not is_url(path):
            return super().remove_checkpoint(path)
        self._rotation.remove(str(path))


class _Sharded(strategies.ParallelStrategy):
    """Lightning's sharded strategies bypass CheckpointIO, since every rank takes part."""

    def __init__(self, *args: Any, allow_pickle: bool = False, **kwargs: Any) -> None:
        """`allow_pickle` stands for `weights_only=False`, which Lightning does not pass on here."""
        super().__init__(*args, **kwargs)
        self._allow_pickle = allow_pickle
        self._rotation = _Rotation()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        self._rotation.note_save(filepath)
        if not _is_url_to_save_to(filepath):
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        # A name may hold a metric on which ranks differ.
        store, name = store_at(self.broadcast(filepath))
        options = _save_options(checkpoint, storage_options)
        if not self.is_global_zero:  # As in Lightning, the rest of the state is rank 0's.
            checkpoint = {k: v for k, v in checkpoint.items() if k in (_MODEL, _OPTIMIZERS)}
        assert self.model is not None
        store.save(name, _with_plain_names(checkpoint, self.model), **options)

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Fills the model and its optimizers in place, and returns the rest."""
        if not is_url(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only)
        self._rotation.note_load(checkpoint_path)
        store, name = store_at(self.broadcast(checkpoint_path))
        assert self.model is not None and self.lightning_module is not None
        strict = self.lightning_module.strict_loading
        in_place: dict[str, Any] = {_MODEL: self.model}
        if self.lightning_module.trainer.state.fn == TrainerFn.FITTING and self.optimizers:
            in_place[_OPTIMIZERS] = list(self.optimizers)

        member = Caller().begin("load", name)
        allow_pickle = self._allow_pickle or weights_only is False
        with store._open(name, member, None, allow_pickle) as incoming:
            listing = Listing(incoming.entries)
            if strict:
                _refuse_unexpected(listing, ModuleState(self.model).state_dict())
            rest = [n for n in listing.top_names() if n not in (_MODEL, _OPTIMIZERS, _VERSIONS)]
            state: dict[Any, Any] = dict.fromkeys(rest) | in_place
            report = load(
                state,
                incoming,
                Selection(None),
                member=member,
                cast=True,
                allow_missing=not strict,
                started=time.monotonic(),
            )
        if report.missing:
            warn(f"{report.checkpoint.name} lacks {first_few(report.missing)}")
        return {str(name): state[name] for name in rest}

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if not is_url(filepath):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            self._rotation.remove(str(filepath))


class ModelParallelStrategy(_Sharded, strategies.ModelParallelStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism. Each rank saves its own shards."""


class FSDPStrategy(_Sharded, strategies.FSDPStrategy):
    """Lightning's strategy for FSDP1. Each rank saves its own shards."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"state_dict_type": "sharded", **kwargs})

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if is_url(filepath) and self._state_dict_type == "full" and _OPTIMIZERS in checkpoint:
            raise InvalidArgumentError(
                "state_dict_type='full' numbers the optimizer's parameters, and FSDP1 could not "
                "resume from that; leave it out, and export the checkpoint to get one file"
            )
        super().save_checkpoint(checkpoint, filepath, storage_options)


def _is_url_to_save_to(path: str | Path) -> bool:
    if "shardkeep:" in Path(path).parts[1:]:
        raise InvalidArgumentError(
            f"{path} is a URL that was taken for a local folder, as ModelCheckpoint does with a "
            "pathlib.Path; give it the URL as a string"
        )
    return is_url(path)


def _with_versions(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if versions := checkpoint.pop(_VERSIONS, None):
        checkpoint[_MODEL] = OrderedDict(checkpoint[_MODEL])
        checkpoint[_MODEL]._metadata = OrderedDict(versions)
    return checkpoint


def _with_plain_names(checkpoint: dict[str, Any], model: Module) -> dict[str, Any]:
    """Names the parameters as a load asks for them.

    Lightning leaves torch.compile's wrapper in FSDP1's keys. When it gathers an optimizer's state,
    it numbers the parameters in the model's order, which need not be the optimizer's.
    """
    names = [name for name, _ in model.named_parameters()]

    def plain(name: str | int) -> str:
        text = names[name] if isinstance(name, int) else name
        return text.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")

    def plain_keys(named: dict[Any, Any]) -> dict[Any, Any]:
        return {plain(name): item for name, item in named.items()}

    def plain_optimizer(state: dict[str, Any]) -> dict[str, Any]:
        groups = [it | {"params": list(map(plain, it["params"]))} for it in state["param_groups"]]
        return state | {"state": plain_keys(state["state"]), "param_groups": groups}

    result = checkpoint | {_MODEL: plain_keys(checkpoint[_MODEL])}
    if _OPTIMIZERS in checkpoint:  # Some ranks' are empty if rank 0 gathers the whole state.
        result[_OPTIMIZERS] = [it and plain_optimizer(it) for it in checkpoint[_OPTIMIZERS]]
    return result


def _save_options(checkpoint: dict[str, Any], storage_options: Any) -> dict[str, Any]:
    if not isinstance(storage_options, dict | None):
        raise InvalidArgumentError("storage_options must be a dict of arguments to Store.save")
    return {"overwrite": True, "step": checkpoint.get("global_step"), **(storage_options or {})}


def _refuse_unexpected(listing: Listing, model_state: dict[str, Any]) -> None:
    """The other half of `load_state_dict(strict=True)`: a load itself finds what is missing."""
    stored = listing.branch((_MODEL,)) or ()
    if keys := [
        f"{_MODEL}.{name}" for name in stored if name not in model_state and not is_metadata(name)
    ]:
        raise StateMismatchError(
            f"the model has no place for {first_few(keys)}; strict_loading=False ignores them",
            reason="state_mismatch",
            keys=keys,
        )


def _on_cpu(storage: Any, _location: str) -> Any:
    return storage
