"""Read a session of pi or DSCode, which is built on pi: a header, then a tree of entries."""

import re

from refold.events.types import Outcome
from refold.events.values import PatchedFile, Reasoning, Text, Usage, Wire
from refold.runtime.providers.wire import Json, count, string
from refold.runtime.sharing.importers.fields import (
    call_with,
    decoded,
    dollars,
    edited_file,
    exit_code,
    nested,
    objects,
    patched_by,
    whole_file,
)
from refold.runtime.sharing.importers.source import (
    ENCRYPTED_REASONING,
    STRAY_RESULTS,
    RecordNode,
    RecordTree,
    SourceFile,
    entries_of,
)
from refold.runtime.sharing.importers.transcript import (
    Compaction,
    ImportedCall,
    ImportedContext,
    ImportedEntry,
    ImportedModel,
    ImportedPrompt,
    ImportedReply,
    ImportedResult,
    ImportedTranscript,
    Interruption,
    Pairing,
)

NEWEST_VERSION = 3

_ENDING_CHARS = 400
_DSCODE_EXIT = re.compile(r"^exit_code: (-?[0-9]{1,10})$", re.M)
_PI_ENDING = re.compile(r"(?:\n\n|^)Command (?:exited with code (-?[0-9]{1,10})|(\w+).{0,60})\Z")
_CUT_SHORT: dict[str, Outcome] = {"timed": "timed_out", "aborted": "interrupted"}


def recognises(record: Json) -> bool:
    return record.get("type") == "session" and bool(string(record, "id")) and "cwd" in record


def read(source: SourceFile) -> ImportedTranscript:
    return _Reader(source).read()


class _Reader:
    def __init__(self, source: SourceFile) -> None:
        self._source, self._transcript = source, ImportedTranscript(origin="pi")
        self._tree, self._pairing = RecordTree(source), Pairing()
        self._effort = ""
        # For each compaction, the first entry that it keeps.
        self._first_kept: dict[RecordNode, str] = {}
        # For each context edit, the entry that it changes.
        self._targets: dict[RecordNode, str] = {}
        self._answered: dict[str, ImportedCall] = {}  # By the id of its result's entry.

    def read(self) -> ImportedTranscript:
        leaf = None
        for position, line in enumerate(self._source):
            if recognises(line):
                self._header(line)
                continue
            # Version 1 has no ids: it is linear, and points at an entry by its position.
            node_id = string(line, "id") or str(position)
            previous = leaf.id if leaf else ""
            parent = string(line, "parentId") if "parentId" in line else previous
            leaf = self._tree.add(node_id, parent, self._entries(line))
            if line.get("type") == "compaction":
                self._source.count_rewrite()
                by_position = str(count(line, "firstKeptEntryIndex"))
                self._first_kept[leaf] = string(line, "firstKeptEntryId") or by_position
            elif line.get("type") == "context_edit":
                self._source.count_rewrite()
                self._targets[leaf] = string(line, "targetId")
        if self._pairing.has_strays:
            self._source.note(STRAY_RESULTS)
        branch = self._tree.branch(leaf)
        self._link(branch)
        self._transcript.entries = entries_of(branch)
        return self._transcript

    def _header(self, line: Json) -> None:
        if (version := count(line, "version")) > NEWEST_VERSION:
            raise self._source.refusal(
                f"it is in version {version} of pi's format, and this refold reads up to "
                f"{NEWEST_VERSION}"
            )
        self._transcript.session, self._transcript.folder = line["id"], string(line, "cwd")

    def _link(self, branch: list[RecordNode]) -> None:
        """Apply the compactions and context edits on this branch to the entries that they name."""
        positions: dict[str, int] = {}
        for position, node in enumerate(branch):
            if node in self._first_kept and isinstance(compaction := node.entries[0], Compaction):
                first = positions.get(self._first_kept[node], position)
                compaction.keep = entries_of(branch[first:position])
            elif (target := self._targets.get(node, "")) in self._answered:
                self._answered[target].hidden = True
            elif target in positions:
                for entry in branch[positions[target]].entries:
                    entry.hidden = True
            positions[node.id] = position

    def _entries(self, line: Json) -> list[ImportedEntry]:
        source, ts = self._source, self._source.ts
        match line.get("type"):
            case "message":
                return self._message(string(line, "id"), nested(line, "message"))
            case "compaction":
                usage, cost = _spent(line)
                return [Compaction(ts=ts, summary=string(line, "summary"), usage=usage, cost=cost)]
            case "branch_summary":
                text = f"A summary of a branch that the user left:\n{string(line, 'summary')}"
                return [ImportedContext(ts=ts, text=text)]
            case "custom_message":
                return [ImportedContext(ts=ts, text=source.text(line.get("content")))]
            case "context_edit" if replacement := line.get("replacement"):
                content = replacement.get("content") if isinstance(replacement, dict) else None
                text = source.text(content or replacement)
                return [
                    ImportedContext(ts=ts, text=f"In place of something removed above:\n{text}")
                ]
            case "thinking_level_change":
                self._effort = string(line, "thinkingLevel")
            case "usage":
                source.note("Usage outside the conversation, such as cache warming, was left out.")
            case "custom" if string(line, "customType").startswith("dscode-"):
                self._transcript.origin = "dscode"
                source.note("DSCode's checkpoints, plan and permissions were left out.")
        return []

    def _message(self, entry_id: str, message: Json) -> list[ImportedEntry]:
        source, ts = self._source, self._source.ts
        match message.get("role"):
            case "user":
                return [ImportedPrompt(ts=ts, text=source.text(message.get("content")))]
            case "assistant":
                return self._assistant(message)
            case "toolResult":
                call_id = string(message, "toolCallId")
                call = self._pairing.calls.get(call_id)
                self._pairing.add_result(call_id, self._result(message, call))
                if call and entry_id:
                    self._answered[entry_id] = call
            case "bashExecution":
                code = exit_code(message.get("exitCode"))
                ending = "" if code is None else f"Exit code: {code}\n"
                text = f"The user ran: {string(message, 'command')}\n{ending}"
                if hidden := bool(message.get("excludeFromContext")):
                    source.count_rewrite()
                return [
                    ImportedContext(ts=ts, text=text + string(message, "output"), hidden=hidden)
                ]
            case "custom" | "hookMessage":
                return [ImportedContext(ts=ts, text=source.text(message.get("content")))]
        return []

    def _assistant(self, message: Json) -> list[ImportedEntry]:
        source, content = self._source, message.get("content")
        effort = string(message, "thinkingLevel") or self._effort
        provider, model = string(message, "provider"), string(message, "model")
        reply = ImportedReply(
            ts=source.ts, speaker=ImportedModel(provider, model, _wire(message), effort)
        )
        reply.usage, reply.cost = _spent(message)
        if isinstance(content, str):
            reply.said.append(Text(content))
        for block in objects(content):
            if block.get("type") == "toolCall":
                arguments = nested(block, "arguments")
                call = call_with(string(block, "id"), string(block, "name"), arguments)
                reply.calls.append(self._pairing.add_call(call))
            elif block.get("type") != "thinking":
                reply.said.append(Text(source.text([block])))
            elif string(block, "thinking") and not block.get("redacted"):
                reply.said.append(Reasoning(block["thinking"]))
            else:
                source.note(ENCRYPTED_REASONING)
        stop = string(message, "stopReason")
        reply.stop = "length" if stop == "length" else "end"
        if stop in ("error", "aborted"):
            reply.error = string(message, "errorMessage") or stop
            reply.cost = 0.0 if reply.usage == Usage() else reply.cost
        return [reply, Interruption(ts=source.ts)] if stop == "aborted" else [reply]

    def _result(self, message: Json, call: ImportedCall | None) -> ImportedResult:
        outcome: Outcome = "failed" if message.get("isError") else "ok"
        result = ImportedResult(self._source.ts, self._source.text(message.get("content")), outcome)
        match message.get("toolName"):
            case "bash" | "powershell":
                _read_pi_ending(result)
            case "exec_command" | "write_stdin":
                _read_dscode_ending(result)
            case _ if call and outcome == "ok":
                result.files = _files(call, nested(message, "details"))
        return result


def _read_pi_ending(result: ImportedResult) -> None:
    if result.outcome == "ok":
        result.exit_code = 0
    elif found := _PI_ENDING.search(result.output, max(0, len(result.output) - _ENDING_CHARS)):
        result.outcome = _CUT_SHORT.get(found[2], "failed")
        if found[1]:
            result.exit_code, result.output = int(found[1]), result.output[: found.start()]


def _read_dscode_ending(result: ImportedResult) -> None:
    _, status, ending = result.output[-_ENDING_CHARS:].rpartition("status: ")
    if status and (found := _DSCODE_EXIT.search(ending)):
        result.exit_code = int(found[1])
        result.outcome = "failed" if result.exit_code else result.outcome
    if status and "\ntimed_out: true" in ending:
        result.outcome = "timed_out"


def _wire(message: Json) -> Wire:
    api = string(message, "api")
    if "responses" in api:
        return "responses"
    return "messages" if "messages" in api else "chat"


def _spent(holder: Json) -> tuple[Usage, float | None]:
    usage = nested(holder, "usage")
    read, written = count(usage, "cacheRead"), count(usage, "cacheWrite")
    tokens = Usage(count(usage, "input") + read + written, read, written, count(usage, "output"))
    return tokens, dollars(nested(usage, "cost").get("total"))


def _files(call: ImportedCall, details: Json) -> tuple[PatchedFile, ...]:
    name = call.request.name
    if name not in ("edit", "write"):
        return patched_by(call)
    arguments = decoded(call.request.arguments)
    path = string(arguments, "path")
    if name == "write":  # Nothing says whether the file was there before.
        return (whole_file(path, "modified", string(arguments, "content")),)
    return (edited_file(path, "modified", string(details, "diff").split("\n")),)
