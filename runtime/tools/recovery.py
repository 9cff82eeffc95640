"""Finding out what a call left behind when refold died. It is never run again."""

import time
from collections.abc import Sequence

from refold.events.files import some_paths
from refold.events.state import Running
from refold.events.types import PatchStarted, ToolStarted
from refold.runtime.tools.command import MAX_WAIT_MS
from refold.runtime.tools.tool import Bench
from refold.sandbox import commands

_UNKNOWN = (
    "refold was stopped while this call was running, so its outcome is unknown. It was not run "
    "again. Check what it did before you repeat it."
)


async def settle(bench: Bench, running: Running) -> list[str]:
    """Log what it did to files. Returns notes for the model."""
    async with bench.checkpoints.locked():
        if running.patch:
            return [_UNKNOWN, *_settle_patch(bench, running.patch, running.patch_applied)]
        if running.started.may_write:
            return [_UNKNOWN, *await _settle_command(bench, running.started)]
    return [_UNKNOWN]


def _settle_patch(bench: Bench, patch: PatchStarted, applied: bool) -> list[str]:
    from refold.sandbox.checkpoints.restore import settle_and_merge

    if applied:
        bench.checkpoints.log_patch(patch)
        return ["The patch itself was applied."]
    backwards = [change.reversed() for change in patch.changes]
    left = settle_and_merge(bench.workspace, backwards, bench.journal.blobs)
    return ["What the patch had written was taken back.", *_naming("Changed again since", left)]


async def _settle_command(bench: Bench, started: ToolStarted) -> list[str]:
    session = bench.journal.path.stem
    ended_ns = commands.commands_ended_at(bench.home.folder, session)
    if started.command is None:  # An added tool. Nothing tells its writes from the user's since.
        ended_ns = 1
    notes = commands.recover(bench.workspace, bench.home.folder, session)
    ended_ns = ended_ns or _over_by(started, commands.commands_lost_by(bench.home.folder, session))
    changes = await bench.checkpoints.after_crash(started, ended_ns)
    return [*notes, *_naming("Files changed since it began", [c.path for c in changes])]


def _over_by(started: ToolStarted, lost_ns: int | None) -> int:
    """When a call must have ended, if nobody saw it: with its supervisor, or with the machine."""
    started_ns = started.ts * 10**6
    clock = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # On macOS that one counts sleep.
    booted_ns = time.time_ns() - time.clock_gettime_ns(clock)
    limit_ns = started_ns + MAX_WAIT_MS * 10**6
    return min(limit_ns, booted_ns) if booted_ns > started_ns else lost_ns or limit_ns


def _naming(opening: str, paths: Sequence[str]) -> list[str]:
    return [f"{opening}: {some_paths(paths)}"] if paths else []
