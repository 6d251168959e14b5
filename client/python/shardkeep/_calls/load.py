"""Loads a checkpoint into the caller's state.

Usually one walk of the state and one transfer do it. But only a Stateful object can say whether it
copes with a state that is unlike its own. Such an object is backed up and loaded first, on trial,
and is put back as it was if it does not cope. So a load that does not fit changes nothing.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from shardkeep._calls.claims import Claims, Finish
from shardkeep._calls.handover import Handover
from shardkeep._calls.incoming import Incoming
from shardkeep._calls.walk import Outermost, Walk
from shardkeep._core import Member
from shardkeep._errors import Error, InvalidArgumentError, warn
from shardkeep._results import LoadReport
from shardkeep._state.keys import Selection, is_member_list
from shardkeep._state.metadata import is_metadata
from shardkeep._state.statefuls import views_of


def load(
    state: Any,
    incoming: Incoming,
    selection: Selection,
    *,
    member: Member,
    cast: bool,
    allow_missing: bool,
    started: float,
) -> LoadReport:
    views = views_of(state)
    claims = Claims(incoming, selection, member, allow_missing)
    walk = Walk(claims, views, cast)
    try:
        finish = walk.run(state)
    except RecursionError:
        raise InvalidArgumentError("the state contains itself, or is nested too deeply") from None
    doubtful = [it for it in walk.outermost.values() if _problems(it)]
    problems = {key: problem for it in doubtful for key, problem in _problems(it).items()}
    unmatched = (
        []
        if selection.is_everything
        else selection.unmatched([*claims.used, *claims.missing, *problems])
    )
    for glob in unmatched:
        claims.miss(glob, "matches no key of the state")
    incoming.raise_mismatches()

    with contextlib.ExitStack() as trials:
        if doubtful:
            claims.start_afresh()
            for outermost in doubtful:
                trials.enter_context(_backed_up(outermost.handovers))
                _try(outermost, walk, incoming)
                walk.done.add(outermost.path)
            finish = walk.run(state)
            claims.missing += unmatched
        _complete(finish, incoming)
    return _report(claims, walk, started)


def _problems(outermost: Outermost) -> dict[str, str]:
    return {key: text for it in outermost.handovers for key, text in it.problems().items()}


def _complete(finish: Finish, incoming: Incoming) -> None:
    incoming.transfer()
    if finish:
        finish()


def _try(outermost: Outermost, walk: Walk, incoming: Incoming) -> None:
    finish = walk.run(outermost.node, outermost.key, outermost.path)
    try:
        _complete(finish, incoming)
    except Error:
        raise
    except Exception as error:
        said = f". Given what was saved, load_state_dict raised {type(error).__name__}: {error}"
        raise incoming.mismatch_error(_problems(outermost), said) from error
    left = {key: text for it in outermost.handovers for key, text in it.unresolved().items()}
    if left:
        raise incoming.mismatch_error(left)


@contextlib.contextmanager
def _backed_up(handovers: list[Handover]) -> Iterator[None]:
    for handover in handovers:
        handover.back_up()
    try:
        yield
    except BaseException:
        for handover in reversed(handovers):
            try:
                handover.roll_back()
            except Exception as error:
                warn(f"{handover.site.prefix[:-1]!r} could not be put back as it was: {error}")
        raise


def _report(claims: Claims, walk: Walk, started: float) -> LoadReport:
    stored, incoming = claims.listing.entries, claims.incoming
    used = [] if claims.same_world else [key for key in stored if key in claims.used]
    unused = [key for key in stored if key not in claims.used]
    return LoadReport(
        checkpoint=incoming.info,
        missing=claims.missing,
        unused=[key for key in unused if not is_member_list(key) and not is_metadata(key)],
        cast=incoming.differences.cast_keys,
        per_rank_fallbacks=[key for key in used if stored[key].replicas_differ],
        bytes=incoming.received_bytes,
        seconds=time.monotonic() - started,
        left_on_meta=[
            handover.site.prefix + name
            for outermost in walk.outermost.values()
            for handover in outermost.handovers
            for name in handover.receiver.left_on_meta()
        ],
    )
