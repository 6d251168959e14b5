"""Lightning's checkpoints in Shardkeep.

    trainer = Trainer(
        plugins=[shardkeep.lightning.CheckpointIO()],  # Or one of the sharded strategies below.
        callbacks=[ModelCheckpoint(dirpath="shardkeep://ckpt.internal:7070/llama")],
    )

Paths that are not shardkeep:// URLs are left to Lightning, so a job can resume from an old file.
"""

import contextlib
import time
from pathlib import Path
from typing import Any

import fsspec
from lightning.pytorch import strategies
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from shardkeep._connection import is_url
from shardkeep._errors import InvalidArgumentError, NotFoundError, StateMismatchError, first_few
from shardkeep._fsspec import ListingFileSystem
from shardkeep._listing import Listing, Selection
from shardkeep._load import Loader
from shardkeep._member import Caller
from shardkeep._store import store_at

__all__ = ["CheckpointIO", "FSDPStrategy", "ModelParallelStrategy"]

# ModelCheckpoint looks into its `dirpath` through fsspec.
fsspec.register_implementation("shardkeep", ListingFileSystem)

_MODEL, _OPTIMIZERS = "state_dict", "optimizer_states"


class CheckpointIO(TorchCheckpointIO):
    """For strategies in which one rank holds the whole state, such as DDP."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """`storage_options` is a dict of further arguments to `Store.save`, such as `labels`."""
        if not is_url(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        store, name = store_at(path)
        store.save(name, checkpoint, alone=True, **_save_options(checkpoint, storage_options))

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Gives CPU tensors. Pickled objects need `weights_only=False`."""
        if not is_url(path):
            return super().load_checkpoint(path, map_location or _on_cpu, weights_only)
        store, name = store_at(path)
        return store.read(name, allow_pickle=weights_only is False)

    def remove_checkpoint(self, path: str | Path) -> None:
        if not is_url(path):
            return super().remove_checkpoint(path)
        store, name = store_at(path)
        with contextlib.suppress(NotFoundError):
            store.delete(name)


class _Sharded(strategies.ParallelStrategy):
    """Lightning's sharded strategies bypass CheckpointIO, since every rank takes part."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if not is_url(filepath):
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        # A name may hold a metric on which ranks differ.
        store, name = store_at(self.broadcast(filepath))
        options = _save_options(checkpoint, storage_options)
        if not self.is_global_zero:  # As in Lightning, the rest of the state is rank 0's.
            checkpoint = {k: v for k, v in checkpoint.items() if k in (_MODEL, _OPTIMIZERS)}
        store.save(name, checkpoint, **options)

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Fills the model and its optimizers in place, and returns the rest."""
        if not is_url(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only)
        store, name = store_at(self.broadcast(checkpoint_path))
        assert self.lightning_module is not None
        strict = self.lightning_module.strict_loading
        in_place: dict[str, Any] = {_MODEL: self.model}
        if self.lightning_module.trainer.state.fn == TrainerFn.FITTING and self.optimizers:
            in_place[_OPTIMIZERS] = list(self.optimizers)

        member = Caller().begin("load", name)
        with store._open(name, member, None, allow_pickle=weights_only is False) as incoming:
            listing = Listing(incoming.entries)
            if strict:
                _refuse_unexpected(listing, self.lightning_module_state_dict())
            rest: list[Any] = [n for n in listing.top_names() if n not in (_MODEL, _OPTIMIZERS)]
            state = dict.fromkeys(rest) | in_place
            Loader(
                state,
                incoming,
                Selection(None),
                world_size=member.world_size,
                cast=True,
                allow_missing=not strict,
            ).run(time.monotonic())
        return {name: state[name] for name in rest}

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if not is_url(filepath):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            CheckpointIO().remove_checkpoint(filepath)


class ModelParallelStrategy(_Sharded, strategies.ModelParallelStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism. Each rank saves its own shards."""


class FSDPStrategy(_Sharded, strategies.FSDPStrategy):
    """Lightning's strategy for FSDP1. Each rank saves its own shards."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"state_dict_type": "sharded", **kwargs})


def _save_options(checkpoint: dict[str, Any], storage_options: Any) -> dict[str, Any]:
    if not isinstance(storage_options, dict | None):
        raise InvalidArgumentError("storage_options must be a dict of arguments to Store.save")
    return {"overwrite": True, "step": checkpoint.get("global_step"), **(storage_options or {})}


def _refuse_unexpected(listing: Listing, model_state: dict[str, Any]) -> None:
    """The other half of `load_state_dict(strict=True)`: a load itself finds what is missing."""
    stored = listing.branch((_MODEL,)) or ()
    if keys := [f"{_MODEL}.{name}" for name in stored if name not in model_state]:
        raise StateMismatchError(
            f"the model has no place for {first_few(keys)}; strict_loading=False ignores them",
            reason="state_mismatch",
            keys=keys,
        )


def _on_cpu(storage: Any, _location: str) -> Any:
    return storage
