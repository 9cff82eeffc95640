"""A subagent's changes enter its parent as a patch, so that undo and blame cover them."""

from functools import partial

from refold.events.errors import RefoldError, StorageError
from refold.events.files import shown_path, some_paths
from refold.events.types import TaskOutcome
from refold.runtime.handover import Work, merge_into, patched_files
from refold.runtime.permissions.gate import Denied
from refold.runtime.team.briefs import clipped
from refold.runtime.team.parent import Parent
from refold.runtime.tools import patch
from refold.runtime.tools.tool import Bench
from refold.sandbox.checkpoints.restore import RestorePlan

MAX_DIFF_CHARS = 500_000


async def land(parent: Parent, task: str, work: Work) -> tuple[TaskOutcome, str]:
    """All of it or none. Returns what the parent's model is told."""
    bench, notes = parent.bench, []
    if work.left_out:
        gaps = (f"{gap.path} ({gap.reason})" for gap in work.left_out)
        notes.append(f"Lost with its copy, as checkpoints do not cover them: {some_paths(gaps)}")
    try:
        plan = await _merge(parent, task, work) if work.changes else RestorePlan((), (), ())
    except Denied as denial:
        return "denied", f"Its changes were not merged. {denial}"
    except StorageError:
        raise
    except RefoldError as error:
        return "conflict", unmerged(bench, work, str(error))
    if plan.conflicts:
        clashes = (f"{shown_path(each.path)}: {each.reason}" for each in plan.conflicts[:30])
        return "conflict", unmerged(bench, work, f"{'; '.join(clashes)}. Merge them yourself")
    if not plan.changes:
        return "done", "\n".join(notes)
    merged = f"Merged: {some_paths(change.path for change in plan.changes)}"
    return "applied", "\n".join([merged, *notes])


def unmerged(bench: Bench, work: Work, why: str) -> str:
    diff = clipped(patch.diff_of(bench, work.proper), MAX_DIFF_CHARS)
    return f"None of its changes were merged: {why}. They are:\n{diff}" if diff else ""


async def _merge(parent: Parent, task: str, work: Work) -> RestorePlan:
    bench, call_id = parent.bench, parent.call_id
    blobs, paths = bench.journal.blobs, [change.path for change in work.changes]
    while True:
        approved = None
        async with parent.files:
            is_judged = await bench.gate.judges_patches(call_id)
        if is_judged and not (shown := merge_into(bench.workspace, work, blobs)).conflicts:
            approved = shown.changes
            async with parent.attention:
                await bench.gate.patch(call_id, approved, partial(patch.diff_of, bench, approved))
        async with parent.files, bench.checkpoints.locked():
            await bench.checkpoints.before(also=paths)
            plan = merge_into(bench.workspace, work, blobs)
            if plan.conflicts or not plan.changes:
                return plan
            if not is_judged or plan.changes == approved:  # Else the files have changed meanwhile.
                patch.write(bench, call_id, plan.changes, patched_files(plan.changes, blobs), task)
                return plan
