"""torchtitan's checkpoints in Shardkeep.

    torchtitan.train.CheckpointManager = shardkeep.torchtitan.CheckpointManager
    torchtitan.train.main(torchtitan.train.Trainer)

Then pass `--checkpoint.folder shardkeep://HOST:PORT/RUN`.
"""

import contextlib
import os
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchtitan.components import checkpoint as titan
from torchtitan.tools.logging import logger
from torchtitan.tools.utils import GarbageCollection

from shardkeep._calls.connection import is_url
from shardkeep._dcp.reader import Reader
from shardkeep._errors import InvalidArgumentError, NotFoundError
from shardkeep._results import CheckpointInfo, SaveReport
from shardkeep._store import store_at

__all__ = ["CheckpointManager"]


class CheckpointManager(titan.CheckpointManager):
    """Takes torchtitan's arguments and options, with a run's URL as `checkpoint.folder`."""

    def __init__(
        self,
        dataloader: Any,
        model_parts: list[torch.nn.Module],
        optimizers: Any,
        lr_schedulers: Any,
        states: dict[str, Any],
        checkpoint_config: Any,
        sd_adapter: Any,
        base_folder: str = "",
        ft_manager: Any = None,
    ) -> None:
        if ft_manager and ft_manager.enabled:
            raise InvalidArgumentError("this checkpoint manager does not support torchft")
        super().__init__(
            dataloader,
            model_parts,
            optimizers,
            lr_schedulers,
            states,
            checkpoint_config,
            sd_adapter,
            base_folder,
        )
        if not self.enable:
            return
        self.folder = checkpoint_config.folder.rstrip("/")
        self._store, self._run = store_at(self.folder)
        self._store.latest(self._run)  # A wrong address should not wait for the first save to show.
        self._hf_folder = os.path.join(base_folder, "checkpoint")
        if self.async_mode != titan.AsyncMode.DISABLED:  # type: ignore[has-type]
            self.async_mode = titan.AsyncMode.ASYNC  # Store.async_save pins memory by itself.

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: Any,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Future[SaveReport] | None:
        leaf, future = os.path.basename(checkpoint_id), None
        if to_hf:
            folder = os.path.join(self._hf_folder, leaf)
            super().dcp_save(state_dict, folder, async_mode, to_hf=True)
        elif async_mode == titan.AsyncMode.DISABLED:
            self._store.save(f"{self._run}/{leaf}", state_dict, overwrite=True)
        else:
            future = self._store.async_save(f"{self._run}/{leaf}", state_dict, overwrite=True)
        if enable_garbage_collection:
            GarbageCollection.collect("GC collection invoked by checkpointer.")
        return future

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Resumes from `step`, or by default from the step that was committed last."""
        last = self._last_step() if self.enable else None
        if last is not None:
            step = last if step == -1 else step
            url, model_only = self._create_checkpoint_id(step), step == 0
        elif self.enable and is_url(self.initial_load_path):
            url, model_only = self.initial_load_path, self.initial_load_model_only
        else:  # It finds no folder, and so makes the initial load if one is configured.
            return bool(super().load(step))
        logger.info(f"Loading the checkpoint from {url}.")
        state = self._states_to_load(model_only)
        # Store.load would give each rank the data loaders of all: they share one plain dict.
        dcp.load(state, storage_reader=Reader(url))
        self.states[titan.MODEL].load_state_dict(state)
        GarbageCollection.collect("GC collection for checkpoint loading.")
        return True

    def _steps(self) -> list[CheckpointInfo]:
        """The run's `step-N` checkpoints. Others, such as a copy named "best", are the user's."""
        return [c for c in self._store.list(self._run) if c.name == f"{self._run}/step-{c.step}"]

    def _last_step(self) -> int | None:
        """Rank 0 decides, since a commit could land between two ranks' looks."""
        steps = self._steps() if dist.get_rank() == 0 else []
        decision = [steps[-1].step if steps else None]
        dist.broadcast_object_list(decision, src=0)
        return decision[0]

    def _purge_stale_checkpoints(self) -> None:
        if self.keep_latest_k > 0 and dist.get_rank() == 0:
            for stale in self._steps()[: -self.keep_latest_k]:
                if not stale.pinned and not stale.tags:
                    with contextlib.suppress(NotFoundError):
                        self._store.delete(stale.name)
