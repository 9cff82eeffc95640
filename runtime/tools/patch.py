"""`apply_patch`: the model's edits, to all files or none."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.files import FileChange
from refold.events.types import PatchApplied, PatchStarted, ToolStarted
from refold.events.values import ToolSpec
from refold.runtime.tools.tool import Bench, Call, Tool, schema


class Arguments(Struct):
    input: str


async def _run(bench: Bench, call: Call, arguments: Arguments) -> None:
    await apply(bench, call, arguments.input, bench.workspace)


async def apply(bench: Bench, call: Call, text: str, folder: Path) -> None:
    from refold.sandbox.files import write_changes
    from refold.sandbox.patches import plan_patch

    journal, checkpoints = bench.journal, bench.checkpoints
    async with checkpoints.locked():
        await checkpoints.before()
        journal.append(ToolStarted(call_id=call.id, tool=APPLY_PATCH.spec.name))
        hidden = [bench.home.folder]
        plan = plan_patch(text, bench.workspace, journal.blobs, folder=folder, hidden=hidden)
        await checkpoints.before(also=[change.path for change in plan.changes])
        _refuse_stale_deletions(text, plan.changes, checkpoints.unseen)
        started = journal.append(PatchStarted(call_id=call.id, changes=plan.changes))
        journal.sync()
        write_changes(bench.workspace, plan.changes, journal.blobs)
        journal.append(PatchApplied(call_id=call.id, files=plan.files))
        checkpoints.after_patch(started)
    call.output = plan.summary


def _refuse_stale_deletions(text: str, changes: Sequence[FileChange], unseen: set[str]) -> None:
    """An edit must match the file as it is now, but deleting or replacing it need not."""
    deleted = {Path(name.strip()).name for name in re.findall(r"\*\*\* Delete File:(.*)", text)}
    stale = [c.path for c in changes if c.path in unseen and Path(c.path).name in deleted]
    if stale:
        unseen.difference_update(stale)
        raise RefoldError(
            f"Someone else has changed {', '.join(stale[:20])} since you looked. Nothing was "
            "written. Read it again first, and keep their work."
        )


APPLY_PATCH = Tool(
    ToolSpec(
        name="apply_patch",
        description="""\
Add, edit, move or delete files. Every file changes or none does. Format:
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
Move to is optional. Start each hunk with @@, and give about three kept lines on each side, enough \
to match in one place only.""",
        parameters=schema(["input"], input={"type": "string"}),
        freeform=True,
    ),
    Arguments,
    _run,
)
