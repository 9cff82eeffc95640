"""Performs the effects that touch the workspace. Every call gets exactly one result."""

import time
from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from refold.events.errors import RefoldError, StorageError
from refold.events.files import some_paths
from refold.events.state import Running
from refold.events.types import PatchStarted, RollbackStarted, ToolFinished, ToolStarted
from refold.events.values import ToolCall
from refold.runtime.tools import TOOLS
from refold.runtime.tools.command import MAX_TIMEOUT_MS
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
            arguments = self._arguments(tool, requested)
            if tool.read_only:
                self._journal.append(ToolStarted(call_id=call.id, tool=requested.name))
            await tool.run(self._bench, call, arguments)
        except StorageError:
            raise
        except RefoldError as error:
            call.outcome = "refused" if isinstance(error, commands.SandboxUnavailable) else "failed"
            call.notes.append(f"Error: {error}")
        except anyio.get_cancelled_exc_class():
            if self._journal.state.conversation.running:
                call.outcome = "interrupted"
                call.notes.insert(0, _INTERRUPTED)
                self._finish(call)
            raise
        self._finish(call)

    async def recover(self, running: Running) -> None:
        call = Call(running.started.call_id, "unknown", notes=[_UNKNOWN])
        async with self._bench.checkpoints.locked():
            if running.patch:
                call.notes += self._settle_patch(running.patch, running.patch_applied)
            elif running.started.command:
                call.notes += await self._settle_command(running.started)
        self._finish(call)

    async def finish_rollback(self, plan: RollbackStarted) -> None:
        from refold.runtime import rollback

        async with self._bench.checkpoints.locked():
            rollback.finish(self._journal, self._bench.workspace, plan)

    def _settle_patch(self, patch: PatchStarted, applied: bool) -> list[str]:
        from refold.sandbox.files import settle_changes

        if applied:
            self._bench.checkpoints.log_patch(patch)
            return ["The patch itself was applied."]
        backwards = [change.reversed() for change in patch.changes]
        left = settle_changes(self._bench.workspace, backwards, self._journal.blobs)
        return ["What the patch had written was taken back.", *_naming("Changed again since", left)]

    async def _settle_command(self, started: ToolStarted) -> list[str]:
        bench, session = self._bench, self._journal.path.stem
        ended_ns = commands.commands_ended_at(bench.home.folder, session)
        notes = commands.recover(bench.workspace, bench.home.folder, session)
        changes = await bench.checkpoints.after_crash(
            started.call_id, ended_ns or _over_by(started)
        )
        return [*notes, *_naming("Files changed since it began", [c.path for c in changes])]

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
                note="\n".join(call.notes),
                output=call.output,
            )
        )


def _over_by(started: ToolStarted) -> int:
    """When a command must have ended, if nobody saw it: at its time limit, or with the machine."""
    started_ns = started.ts * 10**6
    booted_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    limit_ns = started_ns + MAX_TIMEOUT_MS * 10**6
    return min(limit_ns, booted_ns) if booted_ns > started_ns else limit_ns


def _naming(opening: str, paths: Sequence[str]) -> list[str]:
    return [f"{opening}: {some_paths(paths)}"] if paths else []
