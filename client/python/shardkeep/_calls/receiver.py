"""How a Stateful object takes part in a load.

Its fresh `state_dict()` says where its shards go, and which memory can be filled in place. What it
is given has the structure that was saved, and its own `load_state_dict` decides the rest.
"""

import enum
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from shardkeep._calls.claims import Claims
from shardkeep._state.nesting import Branch, Path
from shardkeep._state.statefuls import copy_containers


class Leeway(enum.Enum):
    """What a load does where a part of the state is missing, or unlike what was saved."""

    NONE = "It fails."
    TRIAL = "It takes what was saved, and is undone unless the object then shows that it coped."
    FREE = "It takes what was saved."


class Site(NamedTuple):
    """Where in a checkpoint an object's state was saved."""

    claims: Claims
    prefix: str
    path: Path

    @property
    def stored(self) -> Branch | None:
        """None if nothing was saved here, or only under dotted keys."""
        return self.claims.listing.branch(self.path)


class Receiver:
    """Any Stateful object. Frameworks derive from this for those that they know better."""

    # Whether all that is known of it is its two methods.
    is_opaque = True
    # The names that `template` added on the chance that the object takes them.
    offered: Collection[Hashable] = ()

    def __init__(self, stateful: Any) -> None:
        self._stateful = stateful

    def template(self, site: Site) -> Any:
        """A state to load into, in which None stands for whatever was saved there.

        It has its own containers, since the object may clear its own.
        """
        return copy_containers(self.state_dict())

    def wants(self, site: Site) -> bool:
        """Whether there is any reason to make a template."""
        return True

    def leeway(self, name: Hashable) -> Leeway:
        """For one item of the template and all that is in it. None names the template itself."""
        return Leeway.TRIAL

    def state_dict(self) -> Any:
        return self._stateful.state_dict()

    def load_state_dict(self, state: Any) -> Collection[Hashable]:
        """Takes a filled template, or an earlier `state_dict()`. Returns the names it ignored."""
        self._stateful.load_state_dict(state)
        return ()

    def left_on_meta(self) -> list[str]:
        """The names of its tensors that still have no data after the load."""
        return []
