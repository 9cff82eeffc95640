"""Read a Claude Code session: a tree of lines, with one line for each block of a reply."""

import re

from refold.events.types import Outcome, Stop
from refold.events.values import PatchedFile, Reasoning, Text, Usage
from refold.runtime.providers.wire import Json, count, string
from refold.runtime.sharing.importers.fields import (
    call_with,
    dollars,
    edited_file,
    nested,
    objects,
    strings,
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

ORIGIN = "claude-code"  # Also the provider's name: the file does not say who served the model.

_STOPS: dict[str, Stop] = {"max_tokens": "length", "refusal": "refused"}
_EXIT = re.compile(r"Exit code (-?[0-9]{1,10})(?:\n|$)")
_MARKUP = r"(?>\s*<({})>.*?</\1>)+\s*"
_BOOKKEEPING = re.compile(_MARKUP.format(r"system-reminder|local-command-\w+"), re.S)
_NOT_TYPED = re.compile(_MARKUP.format(r"bash-\w+|task-notification|ide_\w+"), re.S)
_SLASH_COMMAND = re.compile(_MARKUP.format(r"command-\w+"), re.S)


class _SlashCommand(ImportedPrompt, kw_only=True):
    """Counts as a prompt only if the model answered it."""


def recognises(record: Json) -> bool:
    kind = string(record, "type")
    own_id = {"summary": "leafUuid", "file-history-snapshot": "messageId"}.get(kind, "sessionId")
    return bool(kind and string(record, own_id))


def read(source: SourceFile) -> ImportedTranscript:
    return _Reader(source).read()


class _Reader:
    def __init__(self, source: SourceFile) -> None:
        self._source, self._transcript = source, ImportedTranscript(origin=ORIGIN)
        self._tree, self._pairing = RecordTree(source), Pairing()
        # The latest reply, and the ids that its lines share.
        self._reply: tuple[object, ImportedReply] | None = None
        self._compaction: Compaction | None = None  # Until its summary comes.

    def read(self) -> ImportedTranscript:
        source, transcript = self._source, self._transcript
        leaf: RecordNode | None = None
        total = None
        for line in source:
            total = dollars(line.get("totalCostUSD")) or total
            if line.get("isSidechain"):
                source.note("Subagents' own conversations were left out. Their reports are kept.")
            elif uuid := string(line, "uuid"):
                transcript.session = string(line, "sessionId") or transcript.session
                transcript.folder = transcript.folder or string(line, "cwd")
                repeated = self._tree.get(uuid)
                entries = repeated.entries if repeated else self._entries(line)
                parent = string(line, "parentUuid") or string(line, "logicalParentUuid")
                node = self._tree.add(uuid, parent, entries)
                leaf = node if entries else leaf
        if self._pairing.has_strays:
            source.note(STRAY_RESULTS)
        if total:
            source.note(f"Claude Code records no price for each reply. Its total: ${total:.4f}.")
        entries = entries_of(self._tree.branch(leaf))
        transcript.entries = [
            entry
            for entry, after in zip(entries, [*entries[1:], None], strict=False)
            if not isinstance(entry, _SlashCommand)
            or isinstance(after, ImportedReply | ImportedContext)
        ]
        return transcript

    def _entries(self, line: Json) -> list[ImportedEntry]:
        message, attachment = nested(line, "message"), nested(line, "attachment")
        match line.get("type"):
            case "assistant":
                return self._assistant(line, message)
            case "user" if line.get("isCompactSummary"):
                return self._summary(self._source.text(message.get("content")))
            case "user":
                return self._user(line, message.get("content"))
            case "attachment" if attachment.get("type") == "queued_command":  # Typed mid-turn.
                return self._user(attachment, attachment.get("prompt"))
            case "system" if line.get("subtype") == "compact_boundary":
                self._compaction = self._begin_compaction(nested(line, "compactMetadata"))
        return []

    def _assistant(self, line: Json, message: Json) -> list[ImportedEntry]:
        source, content = self._source, message.get("content")
        model = string(message, "model")
        if line.get("isApiErrorMessage"):
            speaker = (
                self._reply[1].speaker if self._reply else ImportedModel(ORIGIN, "", "messages")
            )
            return [
                ImportedReply(ts=source.ts, speaker=speaker, error=source.text(content), cost=0.0)
            ]
        if model == "<synthetic>":
            return []
        ids = string(message, "id") or object(), line.get("requestId"), line.get("requestRef")
        if not self._reply or self._reply[0] != ids:
            speaker = ImportedModel(ORIGIN, model, "messages", string(line, "effort"))
            self._reply = ids, ImportedReply(ts=source.ts, speaker=speaker)
        reply = self._reply[1]
        # Every line repeats the usage, and the last is complete.
        if usage := nested(message, "usage"):
            reply.usage = _usage(usage)
        reply.cost = dollars(line.get("costUSD")) or reply.cost
        reply.stop = _STOPS.get(string(message, "stop_reason"), "end")
        if isinstance(content, str):
            reply.said.append(Text(content))
        for block in objects(content):
            self._add_block(reply, block)
        return [reply]

    def _add_block(self, reply: ImportedReply, block: Json) -> None:
        match block.get("type"):
            case "thinking" if string(block, "thinking"):
                reply.said.append(Reasoning(block["thinking"]))
            case "thinking" | "redacted_thinking":
                self._source.note(ENCRYPTED_REASONING)
            case "tool_use":
                call = call_with(string(block, "id"), string(block, "name"), nested(block, "input"))
                reply.calls.append(self._pairing.add_call(call))
            case _:
                reply.said.append(Text(self._source.text([block])))

    def _user(self, line: Json, content: object) -> list[ImportedEntry]:
        others = []
        for block in objects(content):
            if block.get("type") == "tool_result":
                self._pairing.add_result(string(block, "tool_use_id"), self._result(line, block))
            else:
                others.append(block)
        ts, typed = self._source.ts, []
        entries: list[ImportedEntry] = []
        for text in self._source.texts(content if isinstance(content, str) else others):
            if _BOOKKEEPING.fullmatch(text):
                continue
            if text.startswith("[Request interrupted by user"):
                entries.append(Interruption(ts=ts))
            elif _SLASH_COMMAND.fullmatch(text):
                words = _inside("command-name", text), _inside("command-args", text)
                entries.append(_SlashCommand(ts=ts, text=" ".join(words).strip()))
            elif line.get("isMeta") or _NOT_TYPED.fullmatch(text):
                entries.append(ImportedContext(ts=ts, text=text))
            else:
                typed.append(text)
        if typed and self._reply:
            self._reply = None, self._reply[1]  # Some gateways give every reply the same id.
        return [*entries, ImportedPrompt(ts=ts, text="\n".join(typed))] if typed else entries

    def _result(self, line: Json, block: Json) -> ImportedResult:
        result = ImportedResult(self._source.ts, self._source.text(block.get("content")))
        shown = nested(line, "toolUseResult")
        if block.get("is_error"):
            result.outcome = _failure(line, result.output)
            if found := _EXIT.match(result.output):
                result.exit_code, result.output = int(found[1]), result.output[found.end() :]
        elif shown.get("interrupted"):
            result.outcome = "interrupted"
        elif "stdout" in shown:
            # Claude Code treats some codes, such as grep's 1, as success and does not record them.
            unknown = shown.get("returnCodeInterpretation") or shown.get("backgroundTaskId")
            result.exit_code = None if unknown else 0
        else:
            result.files = _files(shown)
        return result

    def _begin_compaction(self, metadata: Json) -> Compaction:
        self._source.count_rewrite()
        listed = map(self._tree.get, strings(nested(metadata, "preservedMessages").get("uuids")))
        segment = nested(metadata, "preservedSegment")
        ends = string(segment, "headUuid"), string(segment, "tailUuid")
        return Compaction(
            ts=self._source.ts,
            summary="",
            keep=entries_of(list(filter(None, listed)) or self._tree.span(*ends)),
            trigger="manual" if metadata.get("trigger") == "manual" else "threshold",
        )

    def _summary(self, text: str) -> list[ImportedEntry]:
        compaction = self._compaction or self._begin_compaction({})
        compaction.summary, self._compaction = text, None
        return [compaction]


def _usage(usage: Json) -> Usage:
    read = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    total = count(usage, "input_tokens") + read + written
    return Usage(total, read, written, count(usage, "output_tokens"))


def _failure(line: Json, output: str) -> Outcome:
    denial = string(line, "toolDenialKind")
    if line.get("toolCallEnded") == "end_unknown":
        return "unknown"
    if denial == "interrupted" or output.startswith("[Request interrupted by user"):
        return "interrupted"
    if denial or output.startswith("The user doesn't want to"):
        return "refused"
    return "failed"


def _files(shown: Json) -> tuple[PatchedFile, ...]:
    path = string(shown, "filePath")
    if not (path and "structuredPatch" in shown):
        return ()
    if shown.get("type") == "create":
        return (whole_file(path, "added", string(shown, "content")),)
    hunks = objects(shown["structuredPatch"])
    return (edited_file(path, "modified", (s for h in hunks for s in strings(h.get("lines")))),)


def _inside(tag: str, text: str) -> str:
    return text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()
