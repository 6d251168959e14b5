"""What the adapter needs of JAX beyond its stable interface. Checked when this is imported."""

import importlib
import operator
from typing import Any

import jax

from shardkeep._errors import FailedPreconditionError

_OLDEST = (0, 10)


def _hook(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        raise FailedPreconditionError(
            f"shardkeep.jax needs {module}.{name}, which JAX {jax.__version__} does not have"
        ) from None


if jax.__version_info__ < _OLDEST:
    raise FailedPreconditionError(
        f"shardkeep.jax needs JAX {'.'.join(map(str, _OLDEST))} or later, not {jax.__version__}"
    )

_convert = _hook("jax.extend.core.primitives", "convert_element_type_p")
_hook("jax.core", "Tracer")
_hook("jax._src.distributed", "global_state.client")
_hook("jax._src.lib", "_jax.DistributedRuntimeClient.key_value_set")
_hook("jax._src.lib", "_jax.DistributedRuntimeClient.blocking_key_value_get")


def coordinator() -> Any:
    """The client of `jax.distributed`'s key-value store, or None if it was not initialized."""
    return _hook("jax._src.distributed", "global_state.client")


def weakly_typed(array: jax.Array) -> jax.Array:
    """The same elements, yielding to the other operand's dtype as a Python number does."""
    weak: jax.Array = _convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return weak
