"""`apply_patch`: the model's edits, to all files or none."""

from pathlib import Path

from msgspec import Struct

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

    journal = bench.journal
    journal.append(ToolStarted(call_id=call.id, tool=APPLY_PATCH.spec.name))
    hidden = [bench.home.folder]
    plan = plan_patch(text, bench.workspace, journal.blobs, folder=folder, hidden=hidden)
    journal.append(PatchStarted(call_id=call.id, changes=plan.changes))
    journal.sync()
    write_changes(bench.workspace, plan.changes, journal.blobs)
    journal.append(PatchApplied(call_id=call.id, files=plan.files))
    call.output = plan.summary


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
