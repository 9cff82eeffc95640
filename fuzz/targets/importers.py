"""Sessions of Claude Code, Codex and pi."""

from pathlib import Path

from refold.events import types as ev
from refold.events.errors import IllegalEvent, RefoldError
from refold.events.log.reader import LogReader
from refold.events.reducer import reduce
from refold.events.store.home import Home
from refold.runtime.importers import convert
from refold.runtime.loop.decide import decide
from support.foreign import SAMPLES, Claude, Codex, Pi, text
from targets import check_requests, json_lines


def importer(data):
    """A file is refused and leaves no session, or gives an idle one that any wire can continue."""
    home, source = Home(Path("home").resolve()), Path("theirs.jsonl").resolve()
    source.write_bytes(data)
    try:
        converted = convert(source, home, Path.cwd(), {})
    except RefoldError as error:
        assert not isinstance(error, IllegalEvent) and not home.logs()
        return
    if converted:
        state = LogReader(home.log_path(converted.session)).state()
        assert decide(state) is None
        check_requests(reduce(state, ev.UserMessage(text="Go on.")))


def importer_seeds():
    return [json_lines(*lines) for lines in (*SAMPLES.values(), *_with_edits_and_compactions())]


def _with_edits_and_compactions():
    hunks = {"filePath": "/old/project/a", "structuredPatch": [{"lines": ["-a", "+b"]}]}
    kept = {"trigger": "manual", "preservedSegment": {"headUuid": "line1", "tailUuid": "line2"}}
    yield Claude.session(
        Claude.user("<command-name>/fix</command-name>"),
        Claude.calls("m1", "a", "ls"),
        Claude.result("a", [text("one"), {"type": "image"}], toolUseResult=hunks),
        {"type": "system", "subtype": "compact_boundary", "compactMetadata": kept},
        Claude.user("Summary", isCompactSummary=True),
        Claude.says("m2", "Overloaded", isApiErrorMessage=True),
        Claude.user("[Request interrupted by user]"),
    )
    patch = "*** Begin Patch\n*** Update File: a\n*** Move to: b\n-a\n+b\n*** End Patch"
    changes = {"a": {"type": "update", "unified_diff": "-a", "move_path": "b"}}
    history = [Codex.user("Go")["payload"], {"call_id": "a"}, {"type": "compaction"}]
    yield Codex.session(
        Codex.user("Go", "<skill>"),
        Codex.item("custom_tool_call", call_id="a", name="exec", input="exec_command()"),
        Codex.event("exec_command_end", command=["sh", "-c", "ls"], exit_code=1, started_at_ms=1),
        Codex.event("patch_apply_end", call_id="a", changes=changes),
        Codex.result("a", '{"output": "one", "metadata": {"exit_code": 0}}'),
        Codex.calls("b", "apply_patch", input=patch),
        Codex.result("b", "Done"),
        Codex.line("compacted", message="Summary", replacement_history=history),
        Codex.user("More"),
        Codex.event("thread_rolled_back", num_turns=1),
        Codex.event("turn_aborted"),
        Codex.line("session_meta", history_base={"thread_id": "a", "end_ordinal_exclusive": 1}),
    )
    yield Pi.session(
        Pi.user("Go"),
        Pi.says(Pi.call("a", "edit", path="a")),
        Pi.result("a", "Done", "edit", details={"diff": "-1 a\n+1 b"}),
        {"type": "context_edit", "targetId": "line2", "replacement": {"content": "Gone"}},
        Pi.message("bashExecution", command="ls", exitCode=0, excludeFromContext=True),
        {"type": "compaction", "summary": "Summary", "firstKeptEntryId": "line1"},
        Pi.says("Half", stopReason="error", errorMessage="Overloaded"),
    )
