"""The `_metadata` of a module's `state_dict()`, from which its parts learn the version that saved.

It is stored beside the items of that dict, in values whose names end in `SUFFIX`. Each maps the
paths of some of the module's parts to their metadata.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

SUFFIX = "__state_dict_metadata__"

_DEFAULT = {"version": 1}


def is_metadata(name: Hashable) -> bool:
    return isinstance(name, str) and name.endswith(SUFFIX)


def item_for(path: str, metadata: Mapping[str, Any]) -> tuple[str, object]:
    """The name and value that store `metadata` under the part at `path`. A tuple is one entry."""
    return f"{path}.{SUFFIX}" if path else SUFFIX, tuple(metadata.items())


def with_metadata_as_item(node: Any) -> Any:
    """`node`, with an item for its `_metadata` if that says more than its absence would."""
    metadata = vars(node).get("_metadata") if isinstance(node, OrderedDict) else None
    if not isinstance(metadata, dict) or all(it == _DEFAULT for it in metadata.values()):
        return node
    return OrderedDict([*node.items(), item_for("", metadata)])


def with_metadata_as_attribute(items: dict[Hashable, Any]) -> dict[Hashable, Any]:
    """The inverse of `with_metadata_as_item`."""
    stored = [items[name] for name in items if is_metadata(name)]
    if not stored:
        return items
    state: Any = OrderedDict(item for item in items.items() if not is_metadata(item[0]))
    state._metadata = OrderedDict(pair for pairs in stored for pair in pairs)
    return state  # type: ignore[no-any-return]
