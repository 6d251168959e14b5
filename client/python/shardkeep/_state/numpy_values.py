"""The parts of the JSON format that are NumPy's: scalars, arrays inside values, and random state.

NumPy is imported when a value needs it.
"""

import base64
import sys
from collections.abc import Callable
from typing import Any

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def describe(value: Any) -> tuple[str, object] | None:
    """A tag and the plain data to store under it, or None if this is none of NumPy's types."""
    if not (np := sys.modules.get("numpy")):
        return None
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return _describe_array("ndarray", value)
    if isinstance(value, np.generic) and kind is value.dtype.type:
        return _describe_array("numpy_scalar", np.asarray(value))
    if not kind.__module__.startswith("numpy.random"):
        return None
    if kind is np.random.RandomState:
        state = value.get_state(legacy=False)
        return ("random_state", state) if state["bit_generator"] in _BIT_GENERATORS else None
    if kind is np.random.Generator:
        return "generator", value.bit_generator
    if kind.__name__ in _BIT_GENERATORS:  # Its seeds say what `spawn` will give next.
        return "bit_generator", [value.state, value._seed_seq]
    return ("seed_sequence", value.state) if kind is np.random.SeedSequence else None


def _describe_array(tag: str, array: Any) -> tuple[str, object] | None:
    import numpy as np

    dtype, shape = array.dtype, list(array.shape)
    if dtype.kind == "O":
        return tag, ["object", shape, list(array.flat)]
    if dtype.type.__module__.startswith("ml_dtypes"):
        name = dtype.name
    elif dtype.itemsize and _fits_a_header(dtype):
        name = np.lib.format.dtype_to_descr(dtype)
    else:
        return None
    return tag, [name, shape, base64.b64encode(array.tobytes()).decode()]


def _fits_a_header(dtype: Any) -> bool:
    """Whether a .npy header can say what a dtype is, down to each field of a record."""
    if dtype.hasobject or dtype.metadata or dtype.isbuiltin == 2:
        return False
    if dtype.subdtype:
        return _fits_a_header(dtype.base)
    end = 0
    for name in dtype.names or ():
        field, offset = dtype.fields[name][:2]
        if offset < end or not _fits_a_header(field):
            return False
        end = offset + field.itemsize
    return True


def dtype_named(name: Any) -> Any:
    import numpy as np

    if isinstance(name, str) and name.isidentifier() and name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  It teaches NumPy its names.
    return np.lib.format.descr_to_dtype(name)


def _array(content: list[Any]) -> Any:
    import numpy as np

    name, shape, elements = content
    if name == "object":
        return np.fromiter(elements, object, len(elements)).reshape(shape)
    return np.frombuffer(bytearray(base64.b64decode(elements)), dtype_named(name)).reshape(shape)


def _new_bit_generator(state: dict[str, Any], seeds: Any = None) -> Any:
    import numpy as np

    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"unknown bit generator {state['bit_generator']!r}")
    return getattr(np.random, state["bit_generator"])(seeds)


def _bit_generator(content: list[Any]) -> Any:
    generator = _new_bit_generator(*content)
    generator.state = content[0]
    return generator


def _random_state(state: dict[str, Any]) -> Any:
    import numpy as np

    generator = np.random.RandomState(_new_bit_generator(state))
    generator.set_state(state)
    return generator


def _generator(bit_generator: Any) -> Any:
    import numpy as np

    return np.random.Generator(bit_generator)


def _seed_sequence(state: dict[str, Any]) -> Any:
    import numpy as np

    return np.random.SeedSequence(**state)


FROM_TAG: dict[str, Callable[[Any], object]] = {
    "ndarray": _array,
    "numpy_scalar": lambda content: _array(content)[()],
    "random_state": _random_state,
    "generator": _generator,
    "bit_generator": _bit_generator,
    "seed_sequence": _seed_sequence,
}


def refill(old: Any, new: Any) -> bool:
    """Gives the caller's own random generator the state of a loaded one, if they are alike."""
    if type(old) is not type(new) or not type(old).__module__.startswith("numpy.random"):
        return False
    try:
        if hasattr(old, "set_state"):
            old.set_state(new.get_state(legacy=False))
        else:
            ours, theirs = (getattr(it, "bit_generator", it) for it in (old, new))
            ours.__setstate__(theirs.__getstate__())
    except (AttributeError, TypeError, ValueError):  # It uses another algorithm.
        return False
    return True
