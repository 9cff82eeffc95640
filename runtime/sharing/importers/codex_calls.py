"""Find the results of Codex's calls, from their output and the events around them.

In code mode the model only calls `exec` with a script. The script's commands and patches appear
only in events, which do not name the call.
"""

import re
from bisect import bisect_left
from collections import defaultdict

from msgspec import Struct

from refold.events.types import Outcome
from refold.events.values import PatchedFile
from refold.runtime.providers.wire import Json, string
from refold.runtime.sharing.importers.fields import (
    Action,
    command_line,
    decoded,
    edited_file,
    exit_code,
    nested,
    patched_by,
    whole_file,
)
from refold.runtime.sharing.importers.source import STRAY_RESULTS, SourceFile
from refold.runtime.sharing.importers.transcript import ImportedCall, ImportedResult, Pairing

_HEADER = re.compile(r"(?:Chunk ID|Exit code|Wall time)\b(?:.{0,200}\n){1,8}?Output:\n?")
_EXIT = re.compile(r"^(?:Exit code:|Process exited with code) (-?[0-9]{1,10})$", re.M)
_FAILED = ("apply_patch verification failed", "Script failed", "execution error", "failed ")
_REFUSED = ("exec command rejected", "patch rejected")
_ENDED_SILENTLY = "Codex stopped before it gave the model this result."


class _Ran(Struct):
    ts: int
    command: str
    exit_code: int | None
    output: str


class Calls:
    def __init__(self, source: SourceFile) -> None:
        self._source, self._pairing = source, Pairing()
        self._all: list[ImportedCall] = []
        self._scripts: list[ImportedCall] = []
        self._script_ends: list[int] = []  # They run one at a time, so these are in order.
        self._ran: dict[ImportedCall, list[_Ran]] = defaultdict(list)
        self._files: dict[ImportedCall, list[PatchedFile]] = defaultdict(list)

    def add(self, call: ImportedCall) -> ImportedCall:
        self._all.append(call)
        if _is_script(call):
            self._scripts.append(call)
        return self._pairing.add_call(call)

    def add_output(self, call_id: str, output: str) -> None:
        self._pairing.add_result(call_id, _result(self._source.ts, output))
        ended = len(self._script_ends)
        if ended < len(self._scripts) and self._scripts[ended].result:
            self._script_ends.append(self._source.ts)

    def end_step(self) -> None:
        """Mark all running scripts as ended, because the model has replied again."""
        self._script_ends += [self._source.ts] * (len(self._scripts) - len(self._script_ends))

    def add_event(self, event: Json) -> None:
        item = nested(event, "item") if event.get("type") == "item_completed" else event
        call = self._pairing.calls.get(string(item, "call_id") or string(item, "id"))
        started = event.get("started_at_ms")
        call = call or self._script_at(started if isinstance(started, int) else self._source.ts)
        if call is None or item.get("status") == "declined" or item.get("source") == "user_shell":
            return
        match item.get("type"):
            case "CommandExecution" | "exec_command_end":
                command, code = command_line(item.get("command")), exit_code(item.get("exit_code"))
                output = "" if call.result else string(item, "aggregated_output")
                self._ran[call].append(_Ran(self._source.ts, command or "", code, output))
            case "FileChange" | "patch_apply_end" if item.get("status") != "failed":
                changes = nested(item, "changes") if item.get("success", True) else {}
                self._files[call] += [_file(path, nested(changes, path)) for path in changes]

    def finish(self) -> None:
        if self._pairing.has_strays:
            self._source.note(STRAY_RESULTS)
        for call in self._all:
            if ran := self._ran.get(call):
                _add_commands(call, ran)
            elif _is_script(call) and "exec_command" in call.request.arguments:
                call.command = call.request.arguments  # All that is known of what it ran.
            if result := call.result:
                named = patched_by(call) if result.outcome == "ok" else ()
                result.files = tuple(self._files.get(call, named))

    def _script_at(self, ts: int) -> ImportedCall | None:
        at = bisect_left(self._script_ends, ts)
        return self._scripts[min(at, len(self._scripts) - 1)] if self._scripts else None


def _is_script(call: ImportedCall) -> bool:
    return call.request.name == "exec" and call.request.freeform


def _result(ts: int, output: str) -> ImportedResult:
    result = ImportedResult(ts, output)
    wrapped = decoded(output) if output.startswith("{") else {}
    if metadata := nested(wrapped, "metadata"):
        if (code := exit_code(metadata.get("exit_code"))) is not None:
            result.exit_code, result.output = code, string(wrapped, "output")
    elif (header := _HEADER.match(output)) and (found := _EXIT.search(header[0])):
        result.exit_code, result.output = int(found[1]), output[header.end() :]
    elif output.startswith(_REFUSED):
        result.outcome = "refused"
    elif output.startswith(_FAILED):
        result.outcome = "failed"
    elif re.match(r"(Wall time.{0,40}\n)?aborted\b", output):
        result.outcome = "interrupted"
    if result.exit_code:
        result.outcome = "failed"
    return result


def _add_commands(call: ImportedCall, ran: list[_Ran]) -> None:
    """Join a script's commands into one, with the first exit code that is not 0."""
    if call.result is None:
        output = "".join(one.output for one in ran)
        outcome: Outcome = "unknown" if _is_script(call) else "ok"
        call.result = ImportedResult(ran[-1].ts, output, outcome, note=_ENDED_SILENTLY)
    result = call.result
    if _is_script(call):
        call.command = "\n".join(one.command for one in ran)
        if len(ran) > 1:
            codes = ", ".join("unknown" if r.exit_code is None else str(r.exit_code) for r in ran)
            result.note = f"{result.note} Its commands' exit codes: {codes}.".strip()
    if result.exit_code is None:
        result.exit_code = next((one.exit_code for one in ran if one.exit_code != 0), 0)
    if result.exit_code and result.outcome == "ok":
        result.outcome = "failed"


def _file(path: str, change: Json) -> PatchedFile:
    if change.get("type") in ("add", "delete"):
        action: Action = "added" if change["type"] == "add" else "deleted"
        return whole_file(path, action, string(change, "content"))
    diff = string(change, "unified_diff").split("\n")
    return edited_file(path, "modified", diff, string(change, "move_path"))
