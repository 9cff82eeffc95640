"""Merge a subagent's changes into its parent as a patch, so that undo and blame cover them."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from refold.events.errors import RefoldError, StorageError
from refold.events.files import shown_path, some_paths
from refold.events.types import TaskOutcome
from refold.events.values import ToolCall
from refold.runtime.features.subagents.parent import Parent
from refold.runtime.features.subagents.prompts import clipped
from refold.runtime.history.merge_back import Work, merge_into, patched_files
from refold.runtime.permissions.gate import Denied
from refold.runtime.tools import patch
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.checkpoints.restore import RestorePlan

MAX_DIFF_CHARS = 500_000


class ChangeSet(NamedTuple):
    """The result of trying to merge a subagent's changes."""

    outcome: TaskOutcome
    warning: str = ""  # Shown before the subagent's report, since users see only the start.
    details: str = ""


async def land(parent: Parent, task: str, work: Work, patches: Iterable[ToolCall]) -> ChangeSet:
    """Merge all of a subagent's changes into the parent's workspace, or none of them."""
    session, context = parent.session, parent.context
    try:
        for call in patches:  # Hooks may check for the project's paths, not the copy's.
            async with parent.question_lock, parent.files_lock:
                await session.features.before_tool(call, session.tools[call.name])
        plan = await _merge(parent, task, work) if work.changes else RestorePlan((), (), ())
    except Denied as denial:
        return ChangeSet("denied", f"Its changes were not merged. {denial}")
    except StorageError:
        raise
    except RefoldError as error:
        return unmerged(context, work, "conflict", str(error))
    if plan.conflicts:
        conflicts = (f"{shown_path(each.path)}: {each.reason}" for each in plan.conflicts[:30])
        return unmerged(context, work, "conflict", f"{'; '.join(conflicts)}. Merge them by hand")
    missing = some_paths(f"{gap.path} ({gap.reason})" for gap in work.left_out)
    lost = f"Not merged, and deleted with the subagent's copy: {missing}." if work.left_out else ""
    if not plan.changes:
        return ChangeSet("done", lost)
    return ChangeSet("applied", lost, f"Merged: {some_paths(each.path for each in plan.changes)}")


def unmerged(context: ToolContext, work: Work, outcome: TaskOutcome, why: str) -> ChangeSet:
    """Report changes that were not merged, with their diff so that the parent can apply them."""
    if not (diff := clipped(patch.diff_of(context, work.proper), MAX_DIFF_CHARS)):
        return ChangeSet(outcome)
    return ChangeSet(outcome, f"None of its changes were merged: {why}.", f"Its changes:\n{diff}")


async def _merge(parent: Parent, task: str, work: Work) -> RestorePlan:
    context, call_id = parent.context, parent.call_id
    blobs, paths = context.journal.blobs, [change.path for change in work.changes]
    while True:
        approved = None
        async with parent.files_lock:
            is_judged = await context.gate.judges_patches(call_id)
        if is_judged and not (shown := merge_into(context.workspace, work, blobs)).conflicts:
            approved = shown.changes
            async with parent.question_lock:
                await context.gate.patch(
                    call_id, approved, partial(patch.diff_of, context, approved)
                )
        async with parent.files_lock, context.checkpoints.locked():
            await context.checkpoints.before(also=paths)
            plan = merge_into(context.workspace, work, blobs)
            if plan.conflicts or not plan.changes:
                return plan
            if not is_judged or plan.changes == approved:  # Otherwise the files changed: ask again.
                patch.write(
                    context, call_id, plan.changes, patched_files(plan.changes, blobs), task
                )
                return plan
