"""refold's own protocol methods for a session's history, such as rollback, revert and merge."""

import base64
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from refold.cli.actions import history, revert, sessions
from refold.cli.editor.wire import Json
from refold.cli.present.revert_text import file_text
from refold.runtime import Session
from refold.runtime.history.rollback import Rollback


# Unknown fields are refused, because a misspelled `dryRun` must not write files.
class RollbackParams(
    history.RollbackArguments, frozen=True, kw_only=True, forbid_unknown_fields=True
):
    session_id: str


class RevertParams(revert.RevertArguments, frozen=True, kw_only=True, forbid_unknown_fields=True):
    session_id: str


class HunksParams(revert.HunksArguments, frozen=True, kw_only=True, forbid_unknown_fields=True):
    session_id: str


class ShowParams(
    revert.ShowArguments, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="camel"
):
    session_id: str


class MergeParams(sessions.MergeArguments, frozen=True, kw_only=True, forbid_unknown_fields=True):
    session_id: str


class Method(NamedTuple):
    params: type[Any]
    run: Callable[[Session, Any], Awaitable[Json]]
    writes: bool = False  # It cannot run during a turn.


async def _rollback(session: Session, asked: RollbackParams) -> Json:
    return _report(await history.rollback(session, asked), dry_run=asked.dry_run)


async def _revert(session: Session, asked: RevertParams) -> Json:
    return _report(await revert.revert(session, asked), dry_run=asked.dry_run)


async def _merge(session: Session, asked: MergeParams) -> Json:
    merged = await sessions.merge(session, asked)
    return {"done": not (asked.dry_run or merged.conflicts), **msgspec.to_builtins(merged)}


async def _hunks(session: Session, asked: HunksParams) -> Json:
    return {"hunks": msgspec.to_builtins(await revert.hunks(session, asked))}


async def _show(session: Session, asked: ShowParams) -> Json:
    content = await revert.show(session, asked)
    text = file_text(content, session.journal.secrets)
    return {"size": len(content), "text": text, "base64": base64.b64encode(content).decode()}


def _report(planned: Rollback, *, dry_run: bool) -> Json:
    return {"done": planned.can_be_written and not dry_run, **msgspec.to_builtins(planned)}


HISTORY_METHODS = {
    "refold/rollback": Method(RollbackParams, _rollback, writes=True),
    "refold/revert": Method(RevertParams, _revert, writes=True),
    "refold/hunks": Method(HunksParams, _hunks),
    "refold/show": Method(ShowParams, _show),
    "refold/merge": Method(MergeParams, _merge, writes=True),
}
