"""Read a Codex session: the model's history, mixed with display events that mostly repeat it."""

from collections.abc import Iterator
from itertools import chain, takewhile
from pathlib import Path

from msgspec.structs import replace

from refold.events.values import Reasoning, Text, ToolCall, Usage
from refold.runtime.providers.wire import Json, count, string
from refold.runtime.sharing.importers.codex_calls import Calls
from refold.runtime.sharing.importers.fields import call_with, nested, objects
from refold.runtime.sharing.importers.source import (
    ABANDONED_BRANCHES,
    ENCRYPTED_REASONING,
    SourceFile,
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
)

_INJECTED = (
    "<environment_context>",
    "<user_instructions>",
    "# AGENTS.md instructions",
    "<turn_aborted>",
)
_NOT_TYPED = ("<user_shell_command>", "<subagent_notification>", "<skill>")
_ENCRYPTED_SUMMARY = "Codex's summary is encrypted. Use recall to read what came before."
MAX_ANCESTORS = 100
_MISSING = (
    "This session is a fork, and the file with its earlier history was not found. To get that "
    "too, import it from where Codex keeps it, or put its parent's file beside it."
)


def recognises(record: Json) -> bool:
    if "type" in record:
        return record["type"] == "session_meta" and bool(nested(record, "payload"))
    return {"id", "timestamp", "instructions"} <= record.keys()  # The oldest files.


def read(source: SourceFile) -> ImportedTranscript:
    return _Reader(source).read()


def _payload(line: Json) -> Json:
    return nested(line, "payload") or line  # The oldest files have no envelope.


class _Reader:
    def __init__(self, source: SourceFile) -> None:
        self._source, self._transcript = source, ImportedTranscript(origin="codex")
        self._entries = self._transcript.entries
        self._calls = Calls(source)
        self._speaker = ImportedModel("openai", "", "responses")
        self._open: ImportedReply | None = None  # The reply that further items would belong to.
        self._unbilled: ImportedReply | None = None
        self._early_usage = Usage()  # Some versions log it before the reply's items.
        self._total: object = None
        self._has_usage_records = False

    def read(self) -> ImportedTranscript:
        source, transcript = self._source, self._transcript
        meta = _payload(next(filter(recognises, source.opening()), {}))
        transcript.session, transcript.folder = string(meta, "id"), string(meta, "cwd")
        for line in chain(inherited_lines(source, meta), source):
            payload = _payload(line)
            match line.get("type"):
                case "session_meta" if provider := string(payload, "model_provider"):
                    self._speaker = replace(self._speaker, provider=provider)
                case "turn_context":
                    model, effort = string(payload, "model"), string(payload, "effort")
                    self._speaker = replace(self._speaker, model=model, effort=effort)
                case "token_usage_record":
                    self._has_usage_records = True
                    self._bill(nested(payload, "usage"))
                case "event_msg":
                    self._event(payload)
                case "compacted":
                    self._compact(payload)
                case kind if kind == "response_item" or payload is line:
                    self._item(payload)
        self._calls.finish()
        return transcript

    def _event(self, event: Json) -> None:
        ts = self._source.ts
        match event.get("type"):
            case "token_count" if info := nested(event, "info"):
                total = info.get("total_token_usage")  # Snapshots repeat.
                if total != self._total and not self._has_usage_records:
                    self._bill(nested(info, "last_token_usage"))
                self._total = total
            case "turn_aborted":
                self._add(Interruption(ts=ts))
            case "task_complete" if error := string(nested(event, "error"), "message"):
                self._add(ImportedReply(ts=ts, speaker=self._speaker, error=error, cost=0.0))
            case "thread_rolled_back":
                self._roll_back(count(event, "num_turns"))
            case _:
                self._calls.add_event(event)

    def _item(self, item: Json) -> None:
        source, call_id, name = self._source, string(item, "call_id"), string(item, "name")
        match item.get("type"):
            case "message" if item.get("role") == "assistant":
                self._reply().said.append(Text(source.text(item.get("content"))))
            case "message" if item.get("role") == "user":
                for entry in self._said_by_user(item):
                    self._add(entry)
            case "reasoning":
                text = source.text(item.get("content")) or source.text(item.get("summary"))
                reply = self._reply()  # Encrypted reasoning starts a reply too.
                if text:
                    reply.said.append(Reasoning(text))
                if item.get("encrypted_content"):
                    source.note(ENCRYPTED_REASONING)
            case "function_call":
                self._call(call_with(call_id, name, string(item, "arguments")))
            case "custom_tool_call":
                self._call(
                    ImportedCall(ToolCall(call_id, name, string(item, "input"), freeform=True))
                )
            case "local_shell_call":
                self._call(call_with(call_id, "local_shell", nested(item, "action")))
            case "web_search_call":
                search = call_with(call_id, "web_search", nested(item, "action"))
                search.result = ImportedResult(source.ts, "", note="The provider kept the results.")
                self._reply().calls.append(search)
                self._open = None
            case "function_call_output" | "custom_tool_call_output":
                self._calls.add_output(call_id, source.text(item.get("output")))
                self._open = None

    def _said_by_user(self, message: Json) -> list[ImportedEntry]:
        ts, typed = self._source.ts, []
        entries: list[ImportedEntry] = []
        for text in self._source.texts(message.get("content")):
            if text.lstrip().startswith(_NOT_TYPED):
                entries.append(ImportedContext(ts=ts, text=text))
            elif not text.lstrip().startswith(_INJECTED):
                typed.append(text)
        return [*entries, ImportedPrompt(ts=ts, text="\n".join(typed))] if typed else entries

    def _add(self, entry: ImportedEntry) -> None:
        self._entries.append(entry)
        self._open = self._unbilled = None

    def _reply(self) -> ImportedReply:
        if self._open is None:
            self._calls.end_step()
            reply = ImportedReply(
                ts=self._source.ts, speaker=self._speaker, usage=self._take_usage()
            )
            self._entries.append(reply)
            self._open = reply
            self._unbilled = reply if reply.usage == Usage() else None
        return self._open

    def _call(self, call: ImportedCall) -> None:
        self._reply().calls.append(self._calls.add(call))

    def _bill(self, tokens: Json) -> None:
        usage = Usage(
            input=count(tokens, "input_tokens"),
            cache_read=count(tokens, "cached_input_tokens"),
            cache_write=count(tokens, "cache_write_input_tokens"),
            output=count(tokens, "output_tokens"),
        )
        if self._unbilled:
            self._unbilled.usage = usage
        else:
            self._early_usage += usage
        self._open = self._unbilled = None

    def _take_usage(self) -> Usage:
        usage, self._early_usage = self._early_usage, Usage()
        return usage

    def _roll_back(self, turns: int) -> None:
        while turns and self._entries:
            if isinstance(self._entries.pop(), ImportedPrompt):
                turns -= 1
            self._source.note(ABANDONED_BRANCHES)
        self._open = self._unbilled = None

    def _compact(self, payload: Json) -> None:
        self._source.count_rewrite()
        summary, usage = string(payload, "message"), self._take_usage()
        last = self._entries[-1] if self._entries else None
        if (
            isinstance(last, ImportedReply)
            and not last.calls
            and last.text
            and summary.endswith(last.text)
        ):
            usage += last.usage  # That reply was the summary, not an answer to the user.
            self._entries.pop()
        keep, texts = self._replacement(objects(payload.get("replacement_history")))
        if not any(summary in text for text in texts):
            texts.append(summary)
        text = "\n\n".join(texts).strip()
        self._add(Compaction(ts=self._source.ts, summary=text, keep=keep, usage=usage))

    def _replacement(self, items: list[Json]) -> tuple[list[ImportedEntry], list[str]]:
        """Return the entries that a compacted history keeps, and its new texts."""
        earlier: dict[str, list[ImportedEntry]] = {}  # By text, and by call id.
        for entry in self._context():
            names = (
                [call.request.id for call in entry.calls]
                if isinstance(entry, ImportedReply)
                else []
            )
            if isinstance(entry, ImportedPrompt | ImportedContext | ImportedReply):
                for name in (*names, entry.text):
                    earlier.setdefault(name, []).append(entry)
        keep, texts = [], []
        for item in reversed(items):
            said = []
            if item.get("role") == "user":
                said = [
                    e.text
                    for e in self._said_by_user(item)
                    if isinstance(e, ImportedPrompt | ImportedContext)
                ]
            elif item.get("role") == "assistant":
                said = [self._source.text(item.get("content"))]
            elif string(item, "type").startswith("compaction"):
                said = [_ENCRYPTED_SUMMARY]
                self._source.note("An encrypted summary was left out. What it replaced is kept.")
            elif call_id := string(item, "call_id"):
                keep += earlier.pop(call_id, [])[-1:]
            for text in filter(None, said):
                if earlier.get(text):
                    keep.append(earlier[text].pop())
                else:
                    texts.append(text)
        return keep[::-1], texts[::-1]

    def _context(self) -> list[ImportedEntry]:
        since: list[ImportedEntry] = []
        for entry in reversed(self._entries):
            if isinstance(entry, Compaction):
                return entry.keep + since[::-1]
            since.append(entry)
        return since[::-1]


def inherited_lines(source: SourceFile, meta: Json) -> Iterator[Json]:
    """Yield the lines that a forked session inherits from its ancestors, oldest first."""
    ancestors: list[tuple[Path, int]] = []
    while base := nested(meta, "history_base"):
        if len(ancestors) == MAX_ANCESTORS:
            raise source.refusal(
                f"it is forked over {MAX_ANCESTORS} times, or its forks form a cycle"
            )
        path = _file_of(string(base, "thread_id"), source.path.absolute())
        if path is None:
            source.note(_MISSING)
            break
        ancestors.append((path, count(base, "end_ordinal_exclusive")))
        meta = nested(next(SourceFile(path).opening(), {}), "payload")
    for path, end in reversed(ancestors):
        yield from _before(end, source.records(path))


def _before(end: int, lines: Iterator[Json]) -> Iterator[Json]:
    return takewhile(lambda line: count(line, "ordinal") < end, lines)


def _file_of(thread_id: str, near: Path) -> Path | None:
    if not thread_id.replace("-", "").isalnum():  # It comes from the file, and goes into a path.
        return None
    name = f"rollout-*-{thread_id}.jsonl"
    found = list(near.parent.glob(name))
    for folder in near.parents[:4]:
        if folder.name in ("sessions", "archived_sessions"):
            found += folder.parent.glob(f"sessions/*/*/*/{name}")
            found += folder.parent.glob(f"archived_sessions/{name}")
    return next(filter(Path.is_file, found), None)
