"""Commands that go back, with a preview: /rewind, /undo, /redo, /tree and /checkpoints."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from refold.cli.actions.history import RollbackArguments, rollback
from refold.cli.present import formatting, git_text, rollback_text
from refold.cli.present.event_text import describe
from refold.cli.present.tree import Row, rows_of
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.slash import preview
from refold.cli.terminal.styled_text import label
from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.files import decode_path, some_paths
from refold.events.state import State
from refold.events.views.timeline import finish_of
from refold.runtime.history.rollback import Rollback

_Answers = dict[Option, RollbackArguments | None]


async def undo(app: TerminalApp, argument: str) -> None:
    await _preview_and_roll_back(app, "undo", "Undoing")


async def redo(app: TerminalApp, argument: str) -> None:
    await _preview_and_roll_back(app, "redo", "Redoing")


async def rewind(app: TerminalApp, argument: str) -> None:
    app.check_idle("a rewind")
    state, prompt = app.session.state, None
    if turn := re.fullmatch(r"(?:turn:)?([0-9]{1,9})", argument):
        to, doing = f"turn:{turn[1]}", f"Rewinding to before turn {turn[1]}"
        prompt = dict(enumerate(state.conversation.prompts, 1)).get(int(turn[1]))
    elif argument:
        to, doing = argument, "Rewinding"
    else:
        rows = [row for row in rows_of(state) if isinstance(row.node.mark, ev.UserMessage)]
        if not (row := await _pick(app, "Rewind to just before", rows)):
            return
        assert isinstance(row.node.mark, ev.UserMessage)
        prompt = row.node.mark
        to, doing = str(prompt.seq - 1), f"Rewinding to before {row.label}"
    if await _preview_and_roll_back(app, to, doing) in ("both", "conversation") and prompt:
        app.screen.offer(prompt.text)


async def tree(app: TerminalApp, argument: str) -> None:
    rows = list(rows_of(app.session.state))
    if row := await _pick(app, "Go to the end of (● is this branch)", rows):
        await _preview_and_roll_back(app, str(row.node.end), f"Going to the end of {row.label}")


async def checkpoints(app: TerminalApp, argument: str) -> None:
    state = app.session.state
    if not (applied := list(state.files.applied)):
        raise UsageError("the agent has changed no file on this branch")
    options = [
        Option(
            label(
                f"revert of {each.reverted.label}"
                if each.reverted
                else f"turn {len(each.prompts)}  {formatting.call(each.call)}"
            ),
            label(some_paths(map(formatting.change, each.checkpoint.changes), 3)),
        )
        for each in applied
    ]
    menu = Menu("Go to just after", options, len(options) - 1, searchable=True)
    if (chosen := await app.screen.choose(menu)) is not None:
        await _preview_and_roll_back(app, str(finish_of(state, applied[chosen])), "Going there")


async def _pick(app: TerminalApp, title: str, rows: Sequence[Row]) -> Row | None:
    if not rows:
        raise UsageError("there is no prompt to go back to yet")
    changed = _changed_by_prompt(app.session.state, rows)
    options = [
        Option(
            f"{row.lines} {row.label}  {label(describe(row.node.mark))}",
            formatting.counted(len(paths), "path") if (paths := changed[row.node.mark.seq]) else "",
        )
        for row in rows
    ]
    now = max((at for at, row in enumerate(rows) if row.node.is_current), default=len(rows) - 1)
    chosen = await app.screen.choose(Menu(title, options, now, searchable=True))
    return None if chosen is None else rows[chosen]


def _changed_by_prompt(state: State, rows: Iterable[Row]) -> dict[int, set[str]]:
    ends, seen = {row.node.end for row in rows}, set()
    changed: dict[int, set[str]] = defaultdict(set)
    for snapshot in state.past:
        for each in reversed(snapshot.applied) if snapshot.seq in ends else ():
            if each.checkpoint.seq in seen:
                break
            seen.add(each.checkpoint.seq)
            if each.prompts:
                changed[each.prompts.last.seq].update(each.checkpoint.paths)
    return changed


async def _preview_and_roll_back(app: TerminalApp, to: str, doing: str) -> ev.Scope | None:
    """Preview a rollback, ask the user and carry it out. Return the scope that was restored."""
    arguments = RollbackArguments(to=to)
    while planned := await preview.plan_or_write(app, rollback, arguments, None):
        has_effect = planned.paths or planned.git_plan
        needs_asking = has_effect or planned.conflicts or preview.uncertain_paths(planned)
        chosen = await _ask(app, planned, arguments, doing) if needs_asking else arguments
        if chosen is None:
            break
        # The preview has already shown what each scope and git would change.
        was_shown = replace(chosen, scope=arguments.scope, git=arguments.git) == arguments
        if (planned.conflicts and chosen.scope != "conversation") or not was_shown:
            arguments = chosen
        elif done := await preview.plan_or_write(app, rollback, chosen, planned):
            preview.show_result(app, done)
            return chosen.scope
        else:
            break
    app.transcript.note("Nothing was changed.")
    return None


async def _ask(
    app: TerminalApp, planned: Rollback, arguments: RollbackArguments, doing: str
) -> RollbackArguments | None:
    answers: _Answers
    conversation_only = {
        Option("Conversation only", "no file changes", "c"): replace(
            arguments, scope="conversation"
        )
    }
    if planned.move == "redo":
        conversation_only = {}
    git = planned.git_plan
    if git and git.conflicts and planned.with_git:
        app.transcript.notes(rollback_text.conflicts_of(planned))
        title = "git has changed since, so it cannot be moved. Nothing is written yet"
        answers = {
            Option("Leave git as it is", "and restore the rest", "k"): replace(arguments, git=False)
        }
    elif planned.conflicts:
        app.transcript.notes(rollback_text.conflicts_of(planned))
        title = "These have changed since. Nothing is written yet"
        paths = tuple(decode_path(conflict.path) for conflict in planned.conflicts)
        answers = {
            Option("Keep them as they are", "and restore the rest", "k"): replace(
                arguments, keep=arguments.keep + paths
            ),
            Option("Overwrite them", "/redo brings them back", "o"): replace(arguments, force=True),
            **conversation_only,
        }
    else:
        preview.show_plan(app, planned, doing)
        title = "No other file would change"
        answers = {Option("Leave them as they are", key="k"): arguments}
        if planned.paths:
            title = _extent(planned, arguments)
            answers = {Option("Files and conversation", key="y"): arguments}
            if conversation_only:
                answers[Option("Files only", "the conversation goes on", "f")] = replace(
                    arguments, scope="files"
                )
            keep = Option("Keep a path…", "leave it as it is now", "p")
            answers |= {**conversation_only, keep: None}
        if git and not git.conflicts:
            if not planned.paths:
                title = "No file would change, but git can"
                answers = {Option("Conversation only", "git stays as it is", "c"): arguments}
            answers = _with_git(answers, arguments, git_text.summary_of(git), planned.with_git)
        if preview.uncertain_paths(planned):
            also = Option("Include the job's changes…", "/redo brings them back", "j")
            answers[also] = replace(arguments, uncertain=True)
    if (chosen := await app.screen.choose(Menu(title, list(answers)))) is None:
        return None
    return list(answers.values())[chosen] or await preview.keep_a_path(app, planned, arguments)


def _with_git(
    answers: _Answers, arguments: RollbackArguments, summary: str, is_default: bool
) -> _Answers:
    """Add the answer that moves git too. It is the default only in a redo of such an answer."""
    others = [(key, replace(each, git=False) if each else None) for key, each in answers.items()]
    everything = Option("Files, conversation and git", summary, "g"), replace(arguments, git=True)
    others.insert(0 if is_default else 1, everything)
    return dict(others)


def _extent(planned: Rollback, arguments: RollbackArguments) -> str:
    changes = f"This changes {formatting.counted(len(planned.paths), 'path')}"
    if arguments.force:
        return f"{changes}, over your own edits"
    return changes + (
        ", perhaps with edits of yours" if arguments.uncertain else ". Your own edits stay"
    )
