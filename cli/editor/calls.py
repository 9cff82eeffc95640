"""How a tool call looks in the editor: its title, its output and its diffs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acp import schema

from refold.cli.output import one_line, plain, without_colours
from refold.cli.present import formatting
from refold.events.files import FileChange, FileState, shown_path
from refold.events.history import Printed, Step, ToolResult
from refold.events.values import ToolCall
from refold.runtime import Session
from refold.runtime.history.unified_diff import is_binary

MAX_DIFFS = 20
MAX_DIFFED_BYTES = 2**20

_KINDS: dict[str, schema.ToolKind] = {
    "exec_command": "execute",
    "write_stdin": "execute",
    "apply_patch": "edit",
    "read_file": "read",
    "list_files": "read",
    "recall": "read",
    "search_files": "search",
    "search_code": "search",
    "web_search": "fetch",
    "web_fetch": "fetch",
    "update_plan": "think",
}
_PATCHED = re.compile(r"^\*\*\* (?:Add|Update|Delete) File:(.*)", re.MULTILINE)


def fenced(text: str, language: str = "") -> str:
    """Editors render Markdown, and would fetch an image that a command's output names."""
    return formatting.code_block(plain(text).rstrip("\n"), language)


def as_content(markdown: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=markdown))


def id_of(step: Step, call_id: str) -> str:
    """Some providers number their calls anew in each reply."""
    return f"{step.seq}:{call_id}"


def announced(step: Step, call: ToolCall) -> schema.ToolCallStart:
    arguments = _arguments(call)
    return schema.ToolCallStart(
        tool_call_id=id_of(step, call.id),
        title=one_line(plain(_title(call, arguments)[:2000]), 200),
        kind=_KINDS.get(call.name, "other"),
        status="pending",
        raw_input=arguments,
    )


def output(printed: Printed) -> str:
    return without_colours(formatting.output(printed))


def finished(
    step: Step, result: ToolResult, changes: Sequence[FileChange], session: Session
) -> schema.ToolCallProgress:
    """`changes` are what the call did to files, whether it was a patch or a command."""
    event, undiffed = result.finished, []
    diffs: list[schema.FileEditToolCallContent] = []
    for change in changes:
        if len(diffs) < MAX_DIFFS and (diff := _diff(change, session)):
            diffs.append(diff)
        elif change.is_of_a_file:
            undiffed.append(formatting.change(change))
    if rest := undiffed[MAX_DIFFS:]:
        undiffed[MAX_DIFFS:] = [f"… and {formatting.counted(len(rest), 'more file')}"]
    verdict = ["" if event.outcome == "ok" else formatting.outcome(event), event.note]
    texts = [output(result.printed), ": ".join(filter(None, verdict)), "\n".join(undiffed)]
    return schema.ToolCallProgress(
        tool_call_id=id_of(step, event.call_id),
        status="completed" if event.outcome in ("ok", "running") else "failed",
        content=[*(as_content(fenced(text)) for text in texts if text.strip()), *diffs],
        locations=[schema.ToolCallLocation(path=diff.path) for diff in diffs],
        raw_output={"outcome": event.outcome, "exitCode": event.exit_code, "seq": event.seq},
    )


def every_diff(
    changes: Sequence[FileChange], session: Session
) -> list[schema.FileEditToolCallContent]:
    """All or none, so that nobody approves more than they see. A deletion looks like emptying."""
    files = [change for change in changes if change.is_of_a_file]
    if len(files) > MAX_DIFFS or not all(change.after for change in files):
        return []
    diffs = [diff for change in files if (diff := _diff(change, session))]
    return diffs if len(diffs) == len(files) else []


def _arguments(call: ToolCall) -> dict[str, Any]:
    """Only the plain ones, since the model can nest deeper than a client reads."""
    given = {} if call.freeform else call.given
    plain_ones = {k: v for k, v in given.items() if not isinstance(v, dict | list)}
    return plain_ones if given else {"input": call.arguments}


def _title(call: ToolCall, arguments: dict[str, Any]) -> str:
    if isinstance(command := arguments.get("cmd"), str) and command.strip():
        return command
    if call.name == "apply_patch":
        return "Edit " + ", ".join(map(str.strip, _PATCHED.findall(str(arguments.get("input")))))
    return " ".join([call.name, *map(str, arguments.values())])


def _diff(change: FileChange, session: Session) -> schema.FileEditToolCallContent | None:
    old, new = (_text(state, session) for state in (change.before, change.after))
    if (change.before and old is None) or (change.after and new is None) or old == new:
        return None
    path = Path(session.workspace, shown_path(change.path))
    return schema.FileEditToolCallContent(path=str(path), old_text=old, new_text=new or "")


def _text(state: FileState | None, session: Session) -> str | None:
    content = session.home.blobs.get(state.blob) if state and state.blob else None
    if content is None or len(content) > MAX_DIFFED_BYTES or is_binary(content):
        return None
    return session.models.keys.secrets.mask(content.decode(errors="replace"))
