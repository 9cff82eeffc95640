"""The `apply_patch` tool, which changes either all the files in a patch or none of them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.files import FileChange, some_paths
from refold.events.format1 import is_stale_refusal
from refold.events.history import Step
from refold.events.state import State
from refold.events.types import PatchApplied, PatchStarted, ToolStarted
from refold.events.values import PatchedFile
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

if TYPE_CHECKING:
    from refold.sandbox.patches import PatchPlan


class PatchArguments(Struct):
    input: str


async def _run(context: ToolContext, call: ActiveCall, arguments: PatchArguments) -> None:
    await apply(context, call, arguments.input, context.workspace)


async def apply(context: ToolContext, call: ActiveCall, text: str, folder: Path) -> None:
    journal, checkpoints = context.journal, context.checkpoints
    approved = await _approved(context, call, text, folder)
    async with checkpoints.locked():
        await checkpoints.before(wait=False)
        journal.append(ToolStarted(call_id=call.id, tool=APPLY_PATCH.name))
        plan = _plan(context, text, folder)
        if approved is not None and (moved := set(plan.changes) ^ set(approved)):
            raise RefoldError(
                f"{some_paths(change.path for change in moved)} changed while approval was "
                "pending. Nothing was written. Read it again first, and keep the new work."
            )
        await checkpoints.before(also=[change.path for change in plan.changes], wait=False)
        if stale := _stale_deletions(context, text, plan.changes):
            call.stale = True
            raise RefoldError(
                f"Someone else has changed {some_paths(stale, 20)} since you looked. Nothing was "
                "written. Read it again first, and keep their work."
            )
        write(context, call.id, plan.changes, plan.files)
    call.output = plan.summary


def write(
    context: ToolContext,
    call_id: str,
    changes: tuple[FileChange, ...],
    files: tuple[PatchedFile, ...],
    task: str = "",
) -> None:
    """Log and write the changes. The caller must hold the lock and have scanned these paths."""
    from refold.sandbox.files.transaction import write_changes

    journal = context.journal
    started = journal.append(PatchStarted(call_id=call_id, changes=changes, task=task))
    journal.sync()
    write_changes(context.workspace, changes, journal.blobs)
    journal.append(PatchApplied(call_id=call_id, files=files))
    context.checkpoints.after_patch(started)


async def _approved(
    context: ToolContext, call: ActiveCall, text: str, folder: Path
) -> Sequence[FileChange] | None:
    """Ask for approval and return the approved changes, or None if patches need no approval."""
    if not await context.gate.judges_patches(call.id):
        return None
    changes = _plan(context, text, folder).changes
    await context.gate.patch(call.id, changes, lambda: diff_of(context, changes))
    return changes


def _plan(context: ToolContext, text: str, folder: Path) -> "PatchPlan":
    from refold.sandbox.patches import PatchError, plan_patch
    from refold.sandbox.patches.errors import OutsideWorkspace

    access = context.gate.access
    try:
        hidden = context.hidden_paths()
        return plan_patch(
            text, context.workspace, context.journal.blobs, folder=folder, hidden=hidden
        )
    except OutsideWorkspace as error:
        if access.writable or access.sandbox == "danger-full-access":
            raise PatchError(f"{error} Use a command for the other writable folders.") from None
        raise


def diff_of(context: ToolContext, changes: Sequence[FileChange]) -> str:
    from refold.sandbox.checkpoints.unified_diff import file_diff

    diff = b"".join(file_diff(change, context.journal.blobs, binary=False) for change in changes)
    return context.journal.masker.mask(diff.decode(errors="replace"))


def _stale_deletions(context: ToolContext, text: str, changes: Sequence[FileChange]) -> set[str]:
    """Return the paths that a patch deletes or replaces, and that changed since the model saw them.

    Edits need no such check, because their context lines must match the current file. The answer
    comes from the log, so it survives a restart and follows a rollback of the conversation.
    """
    from refold.sandbox.patches.parse import parse_patch
    from refold.sandbox.patches.sections import Add, Delete

    deleted = {
        Path(section.path).name
        for section in parse_patch(text)
        if isinstance(section, Delete) or (isinstance(section, Add) and section.overwrite)
    }
    if not (paths := {change.path for change in changes if Path(change.path).name in deleted}):
        return set()
    if (recorded := context.checkpoints.unseen_when_recorded) is not None:
        return paths & recorded
    state = context.journal.state
    changed_at = {
        change.path: checkpoint.seq
        for checkpoint in state.files.checkpoints
        # A rollback's writes have no `ts`, as they were never logged. The model is told of those.
        if checkpoint.cause in ("outside", "uncertain", "shared") and checkpoint.ts
        # What had changed before the manifest had it is logged as newly covered.
        for change in (checkpoint.covered if checkpoint.completes else checkpoint.changes)
        if change.path in paths
    }
    return {path for path, seq in changed_at.items() if not _was_seen_after(state, path, seq)}


def _was_seen_after(state: State, path: str, seq: int) -> bool:
    """Return whether a call after event `seq` named the file, and either ran or was told of it."""
    conversation, name = state.conversation, Path(path).name
    spellings = name, json.dumps(name)[1:-1]
    steps = (item for item in (*conversation.context, conversation.step) if isinstance(item, Step))
    for step in steps:
        for call, result in zip(step.calls, step.results, strict=False):
            finished = result.finished
            has_run = call.name != "apply_patch" and finished.outcome in ("ok", "failed", "running")
            is_shown = finished.seq > seq and (has_run or is_stale_refusal(finished))
            if is_shown and any(spelling in call.arguments for spelling in spellings):
                return True
    return False


def _title(arguments: PatchArguments) -> str:
    from refold.sandbox.patches.parse import parse_patch

    with suppress(RefoldError):
        return "Edit " + ", ".join(dict.fromkeys(s.path for s in parse_patch(arguments.input)))
    return "Edit files"


APPLY_PATCH = Tool(
    "apply_patch",
    """\
Add, edit, move or delete files. Use this for all edits, in place of shell redirection or sed. One \
patch can change many files, and either all of them change or none does. A result of "Success" \
needs no check. Format:
*** Begin Patch
*** Add File: new.py
+each line
*** Update File: old.py
*** Move to: renamed.py
@@ def nearby_line():
 kept
-removed
+added
*** Delete File: gone.py
*** End Patch
Move to is optional. Start each hunk with @@, which may be followed by a line above the hunk, such \
as its function's first. Copy about three unchanged lines from each side, each after one space: \
enough to match in only one place. Paths are relative to the working directory. To rewrite a \
file, delete it and add it in the same patch. A unified diff also works.""",
    PatchArguments,
    _run,
    kind="edit",
    title=_title,
    freeform=True,
)
