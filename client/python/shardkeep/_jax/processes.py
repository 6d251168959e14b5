"""This process's place in a `jax.distributed` job. Uses no collective."""

import contextlib
import functools
import secrets
from typing import Any

import jax

from shardkeep._errors import InvalidArgumentError
from shardkeep._jax import hooks

_JOB_KEY = "shardkeep/job"
_COORDINATOR_TIMEOUT_MS = 60_000


def with_ranks(options: dict[str, Any]) -> dict[str, Any]:
    """A call's options, in which every process takes part unless they say who does."""
    if options.get("alone") or any(
        options.get(name) is not None for name in ("group", "rank", "world_size")
    ):
        return options
    if jax.process_count() == 1:
        return options | {"alone": True}  # Even if PyTorch has a process group.
    return options | {
        "rank": jax.process_index(),
        "world_size": jax.process_count(),
        "job_id": options.get("job_id") or _attempt_id(hooks.coordinator()),
    }


@functools.lru_cache(maxsize=1)
def _attempt_id(coordinator: Any) -> str:
    """The first id that any process proposes. A job that starts again has a new coordinator."""
    if coordinator is None:
        raise InvalidArgumentError(
            "a job of several processes must call jax.distributed.initialize, or give a job_id"
        )
    # The key can be set only once. After any other failure, the second call fails too.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        coordinator.key_value_set(_JOB_KEY, secrets.token_hex(16))
    return str(coordinator.blocking_key_value_get(_JOB_KEY, _COORDINATOR_TIMEOUT_MS))
