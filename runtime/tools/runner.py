"""Performs `RunTool` and `RecoverTool`: every call gets exactly one result."""

from typing import Any

import anyio
import msgspec

from refold.events.errors import RefoldError, StorageError
from refold.events.state import Running
from refold.events.types import ToolFinished
from refold.events.values import ToolCall
from refold.runtime.tools import TOOLS
from refold.runtime.tools.tool import Bench, Call, Tool
from refold.sandbox import commands

_INTERRUPTED = "The user interrupted this call. It may have done part of its work."
_UNKNOWN = (
    "refold was stopped while this call was running, so its outcome is unknown. It was not run "
    "again. Check what it did before you repeat it."
)


class ToolRunner:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._journal = bench, bench.journal

    async def run(self, requested: ToolCall) -> None:
        call = Call(requested.id)
        try:
            tool = self._tool(requested.name)
            await tool.run(self._bench, call, self._arguments(tool, requested))
        except StorageError:
            raise
        except commands.SandboxUnavailable as error:
            call.outcome, call.note = "refused", f"Error: {error}"
        except RefoldError as error:
            call.outcome, call.note = "failed", f"Error: {error}"
        except anyio.get_cancelled_exc_class():
            if self._journal.state.conversation.running:
                call.outcome, call.note = "interrupted", _INTERRUPTED
                self._finish(call)
            raise
        self._finish(call)

    async def recover(self, running: Running) -> None:
        bench, notes = self._bench, [_UNKNOWN]
        if running.patch:
            from refold.sandbox.files import settle_changes

            backwards = [change.reversed() for change in reversed(running.patch.changes)]
            left = settle_changes(bench.workspace, backwards, self._journal.blobs)
            notes.append("What the patch had written was taken back.")
            if left:
                notes.append(f"Left alone, since they changed again: {', '.join(left)}")
        if running.started.command:
            notes += commands.recover(bench.workspace, bench.home.folder, self._journal.path.stem)
        self._finish(Call(running.started.call_id, "unknown", note="\n".join(notes)))

    def _tool(self, name: str) -> Tool:
        offered = [spec.name for spec in self._journal.state.tools]
        if name not in offered or name not in TOOLS:
            raise RefoldError(f"There is no tool {name[:80]!r}. The tools: {', '.join(offered)}.")
        return TOOLS[name]

    def _arguments(self, tool: Tool, call: ToolCall) -> Any:
        if mask := self._journal.secrets.mask_in(call.arguments):
            raise RefoldError(
                f"{mask} stands for a secret that you cannot see, and writing it would destroy "
                "the real value. Nothing was run. Leave that line out of your call."
            )
        try:
            if call.freeform:
                return msgspec.convert({"input": call.arguments}, tool.arguments)
            return msgspec.json.decode(call.arguments or "{}", type=tool.arguments)
        except msgspec.ValidationError as error:
            problem = f"The arguments do not fit {call.name}: {error}"
        except (ValueError, RecursionError) as error:
            problem = f"The arguments are not valid JSON, and may have been cut off: {error}"
        raise RefoldError(f"{problem[:500]}. Nothing was run.")

    def _finish(self, call: Call) -> None:
        self._journal.append(
            ToolFinished(
                call_id=call.id,
                outcome=call.outcome,
                exit_code=call.exit_code,
                note=call.note,
                output=call.output,
            )
        )
