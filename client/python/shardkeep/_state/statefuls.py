"""Chooses how each Stateful object of a state is saved and loaded."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from shardkeep._errors import InvalidArgumentError
from shardkeep._per_rank import PerRank
from shardkeep._state import frameworks
from shardkeep._state.flatten import SCALAR_TYPES, Leaves, children, flatten, is_stateful


class Statefuls:
    """The Stateful objects of one state."""

    def __init__(self, state: Any, cast: bool = False) -> None:
        if isinstance(state, PerRank) or not (isinstance(state, Mapping) or is_stateful(state)):
            raise InvalidArgumentError(
                f"a state is a dict or has state_dict and load_state_dict; got {type(state)}"
            )
        self._state = state
        self._views = list(filter(None, (it.views(state, cast) for it in frameworks.in_use())))

    def view(self, node: Any) -> Any:
        """The object whose `state_dict` and `load_state_dict` to use for `node`."""
        for views in self._views:
            if (view := views.view(node)) is not None:
                return view
        return node

    def template_of(self, view: Any) -> Any:
        """A state to load into. It has its own containers, since the object may clear its own."""
        for views in self._views:
            if (template := views.template_of(view)) is not None:
                return template
        return copy_containers(view.state_dict())

    def leaves(self, reserved: Mapping[str, object]) -> Leaves:
        top = self._expand(self._state)
        if not isinstance(top, Mapping):
            raise InvalidArgumentError(f"the state's state_dict() gave {type(top)}, not a dict")
        return flatten(top, expand=self._expand, reserved=reserved)

    def _expand(self, node: Any) -> Any:
        while is_stateful(node):
            if isinstance(node, PerRank):
                return node.state_dict()
            node = self.view(node).state_dict()
        return node


def copy_containers(node: Any, copy_leaf: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    if not isinstance(node, dict | list | set):
        return copy_leaf(node)
    result: Any = copy.copy(node)
    for name, item in () if isinstance(node, set) else children(node):
        if type(item) not in SCALAR_TYPES:
            result[name] = copy_containers(item, copy_leaf)
    return result
