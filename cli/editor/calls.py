"""Builds the updates that show a tool call in the editor, with its output and its diffs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acp import schema

from refold.cli.output import one_line, plain, without_colours
from refold.cli.present import formatting
from refold.cli.present.records import Call
from refold.events.files import FileChange, FileState, shown_path
from refold.events.history import Printed, ToolResult
from refold.events.values import ToolCall
from refold.runtime import Session
from refold.sandbox.checkpoints.unified_diff import is_binary

MAX_DIFFS = 20
MAX_DIFFED_BYTES = 2**20


def fenced(text: str, language: str = "") -> str:
    """Put text in a code block. As Markdown, it could make the editor fetch an image."""
    return formatting.code_block(plain(text).rstrip("\n"), language)


def as_content(markdown: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=markdown))


def announced(call: Call) -> schema.ToolCallStart:
    """Return the update that first tells the editor about a call."""
    return schema.ToolCallStart(
        tool_call_id=call.id,
        title=one_line(plain(call.title[:2000]), 200),
        kind="think" if call.kind == "plan" else "other" if call.kind == "delegate" else call.kind,
        status="pending",
        raw_input=_arguments(call.request),
    )


def output(printed: Printed) -> str:
    return without_colours(formatting.output(printed))


def finished(call: Call, result: ToolResult, session: Session) -> schema.ToolCallProgress:
    """Return the update with a call's output and diffs."""
    event, undiffed = result.finished, []
    diffs: list[schema.FileEditToolCallContent] = []
    for change in (*call.edits, *call.side_effects):
        if len(diffs) < MAX_DIFFS and (diff := _diff(change, session)):
            diffs.append(diff)
        elif change.is_of_a_file:
            undiffed.append(formatting.change(change))
    if rest := undiffed[MAX_DIFFS:]:
        undiffed[MAX_DIFFS:] = [f"… and {formatting.counted(len(rest), 'more file')}"]
    ending = ["" if event.outcome == "ok" else formatting.outcome(event), event.note]
    texts = [output(result.printed), ": ".join(filter(None, ending)), "\n".join(undiffed)]
    return schema.ToolCallProgress(
        tool_call_id=call.id,
        status="completed" if event.outcome in ("ok", "running") else "failed",
        content=[*(as_content(fenced(text)) for text in texts if text.strip()), *diffs],
        locations=[schema.ToolCallLocation(path=diff.path) for diff in diffs],
        raw_output={"outcome": event.outcome, "exitCode": event.exit_code, "seq": event.seq},
    )


def every_diff(
    changes: Sequence[FileChange], session: Session
) -> list[schema.FileEditToolCallContent]:
    """Return diffs of all the changes or of none, so that users never approve more than they see.

    A deletion gives none, because its diff would look as if the file were only emptied.
    """
    files = [change for change in changes if change.is_of_a_file]
    if len(files) > MAX_DIFFS or not all(change.after for change in files):
        return []
    diffs = [diff for change in files if (diff := _diff(change, session))]
    return diffs if len(diffs) == len(files) else []


def _arguments(call: ToolCall) -> dict[str, Any]:
    """Return the scalar arguments. Nested ones can be deeper than an editor can parse."""
    given = {} if call.freeform else call.given
    scalars = {k: v for k, v in given.items() if not isinstance(v, dict | list)}
    return scalars if given else {"input": call.arguments}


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
    return session.project.keys.secrets.mask(content.decode(errors="replace"))
