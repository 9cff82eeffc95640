"""Finds out what a call had done when refold died. The call is never run again."""

from collections.abc import Sequence

from refold.events.files import some_paths
from refold.events.state import Running
from refold.events.types import PatchStarted, ToolStarted
from refold.runtime.tools.job_call import MAX_WAIT_MS
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.exec import commands_ended_at, commands_lost_by, recover
from refold.sandbox.processes import booted_ns

_UNKNOWN = (
    "refold was stopped while this call was running, so its outcome is unknown. It was not run "
    "again. Check what it did before you repeat it."
)


async def recover_call(context: ToolContext, running: Running) -> list[str]:
    """Log what the call did to files, and return notes for the model."""
    async with context.checkpoints.locked():
        if running.patch:
            return [_UNKNOWN, *_recover_patch(context, running.patch, running.patch_applied)]
        if running.started.may_write:
            return [_UNKNOWN, *await _recover_command(context, running.started)]
    return [_UNKNOWN]


def _recover_patch(context: ToolContext, patch: PatchStarted, applied: bool) -> list[str]:
    from refold.sandbox.checkpoints.restore import finish_write_and_merge

    if applied:
        context.checkpoints.log_patch(patch)
        return ["The patch itself was applied."]
    backwards = [change.reversed() for change in patch.changes]
    left = finish_write_and_merge(context.workspace, backwards, context.journal.blobs)
    return ["What the patch had written was taken back.", *_naming("Changed again since", left)]


async def _recover_command(context: ToolContext, started: ToolStarted) -> list[str]:
    session = context.journal.path.stem
    ended_ns = commands_ended_at(context.home.folder, session)
    # This was an external tool. Its writes cannot be told apart from the user's later ones.
    if started.command is None:
        ended_ns = 1
    notes = recover(context.workspace, context.home.folder, session)
    ended_ns = ended_ns or _over_by(started, commands_lost_by(context.home.folder, session))
    has_rebooted = booted_ns() > started.ts * 10**6
    paths = await context.checkpoints.after_crash(started, ended_ns, has_rebooted=has_rebooted)
    return [*notes, *_naming("Files changed since it began", paths)]


def _over_by(started: ToolStarted, lost_ns: int | None) -> int:
    """Return the latest time at which a call can have ended, if its end was not seen.

    It ended when its supervisor did, or when the machine stopped.
    """
    started_ns, boot_ns = started.ts * 10**6, booted_ns()
    limit_ns = started_ns + MAX_WAIT_MS * 10**6
    return min(limit_ns, boot_ns) if boot_ns > started_ns else lost_ns or limit_ns


def _naming(opening: str, paths: Sequence[str]) -> list[str]:
    return [f"{opening}: {some_paths(paths)}"] if paths else []
