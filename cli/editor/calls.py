"""How a tool call looks in the editor: its title, its output and its diffs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acp import schema

from refold.cli.output import one_line, plain, without_colours
from refold.cli.present import call_text, formatting
from refold.events.files import FileChange, FileState, shown_path
from refold.events.history import Printed, Step, ToolResult
from refold.events.values import ToolCall
from refold.runtime import Session
from refold.runtime.history.unified_diff import is_binary

MAX_DIFFS = 20
MAX_DIFFED_BYTES = 2**20


def fenced(text: str, language: str = "") -> str:
    """Editors render Markdown, and would fetch an image that a command's output names."""
    return formatting.code_block(plain(text).rstrip("\n"), language)


def as_content(markdown: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=markdown))


def id_of(step: Step, call_id: str) -> str:
    """Some providers number their calls anew in each reply."""
    return f"{step.seq}:{call_id}"


def announced(step: Step, call: ToolCall) -> schema.ToolCallStart:
    kind = call_text.kind(call.name)
    return schema.ToolCallStart(
        tool_call_id=id_of(step, call.id),
        title=one_line(plain(call_text.title(call)[:2000]), 200),
        kind="think" if kind == "plan" else "other" if kind == "delegate" else kind,
        status="pending",
        raw_input=_arguments(call),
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
