"""Commands that go back, with a preview: /rewind, /undo, /redo, /tree and /checkpoints."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import anyio
from msgspec.structs import replace

from refold.cli.actions.history import RollbackArguments, rollback
from refold.cli.output import Line
from refold.cli.present import formatting, rollback_text
from refold.cli.present.event_text import describe
from refold.cli.present.tree import Row, rows_of
from refold.cli.terminal import entries
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label
from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.events.files import decode_path, some_paths
from refold.events.state import State
from refold.events.views.timeline import finish_of
from refold.runtime.history.rollback import UNCERTAIN, Rollback

_DIFFED_FILES, _DIFF_ROWS = 10, 12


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
            label(f"turn {len(each.prompts)}  {formatting.call(each.call)}"),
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
            if each.checkpoint.seq in seen or not each.prompts:
                break
            seen.add(each.checkpoint.seq)
            changed[each.prompts.last.seq].update(each.checkpoint.paths)
    return changed


async def _preview_and_roll_back(app: TerminalApp, to: str, doing: str) -> ev.Scope | None:
    """Preview a rollback, ask the user and carry it out. Return the scope that was restored."""
    arguments = RollbackArguments(to=to)
    while planned := await _rollback(app, arguments, None):
        needs_asking = planned.paths or planned.conflicts or _uncertain(planned)
        chosen = await _ask(app, planned, arguments, doing) if needs_asking else arguments
        if chosen is None:
            break
        if replace(chosen, scope=arguments.scope) != arguments:
            arguments = chosen
        elif done := await _rollback(app, chosen, planned):
            outcome = rollback_text.outcome_of(done, app.session, "terminal")
            app.transcript.notes(
                [*rollback_text.leftovers_of(done, "terminal"), (outcome, "green")]
            )
            app.files_may_have_changed = True
            return chosen.scope
        else:
            break
    app.transcript.note("Nothing was changed.")
    return None


async def _rollback(
    app: TerminalApp, arguments: RollbackArguments, shown: Rollback | None
) -> Rollback | None:
    """Plan a rollback, or carry out the plan that was `shown`. Return None if Esc cancels it."""

    def is_as_shown(planned: Rollback) -> bool:
        if shown is None:
            return False
        is_same = not planned.conflicts and set(planned.paths) <= set(shown.paths)
        writing.shield = is_same  # Once writing starts, Esc must not hide the result.
        return is_same

    # A dry run logs nothing, and so would miss what a job has changed since the last call.
    state = app.session.state
    dry_run = shown is None and (not state.jobs or state.rollback is not None)
    with app.waiting("Comparing files"), anyio.CancelScope() as writing:
        planned = await rollback(app.session, replace(arguments, dry_run=dry_run), is_as_shown)
        states = (state for change in planned.changes for state in (change.before, change.after))
        blobs = (state.blob for state in states if state and state.blob)
        if dry_run and not all(blob in app.session.home.blobs for blob in blobs):
            # The diff needs the user's edits and the merged files, which a dry run does not store.
            planned = await rollback(app.session, arguments, is_as_shown)
        if shown and not is_as_shown(planned):
            raise RefoldError("the files changed after the preview, so nothing was written")
        return planned
    return None


async def _ask(
    app: TerminalApp, planned: Rollback, arguments: RollbackArguments, doing: str
) -> RollbackArguments | None:
    answers: dict[Option, RollbackArguments | None]
    conversation_only = {
        Option("Conversation only", "no file changes", "c"): replace(
            arguments, scope="conversation"
        )
    }
    if planned.move == "redo":
        conversation_only = {}
    if planned.conflicts:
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
        _preview(app, planned, doing)
        title = "No other file would change"
        answers = {Option("Leave them as they are", key="k"): arguments}
        if planned.paths:
            title = _extent(planned, arguments)
            answers = {Option("Files and conversation", key="y"): arguments}
            if conversation_only:
                answers[Option("Files only", "the conversation goes on", "f")] = replace(
                    arguments, scope="files"
                )
            answers |= {
                **conversation_only,
                Option("Keep a path…", "leave it as it is now", "p"): None,
            }
        if _uncertain(planned):
            also = Option("Include the job's changes…", "/redo brings them back", "j")
            answers[also] = replace(arguments, uncertain=True)
    if (chosen := await app.screen.choose(Menu(title, list(answers)))) is None:
        return None
    return list(answers.values())[chosen] or await _keep_a_path(app, planned, arguments)


def _preview(app: TerminalApp, planned: Rollback, doing: str) -> None:
    transcript, lines = app.transcript, list[Line]()
    if planned.paths:
        transcript.note(f"{doing} would do this:", "bold")
    files = [change for change in planned.changes if change.is_of_a_file][:_DIFFED_FILES]
    for change in files:
        load = partial(transcript.diff_of, change)
        transcript.add(entries.edit(load, rollback_text.VERBS, "  ", _DIFF_ROWS))
    lines += [(rollback_text.in_words(each), None) for each in planned.changes if each not in files]
    lines += rollback_text.backups_of(planned, preview=True)
    if planned.observed:
        advice = 'If you edited one yourself, choose "Keep a path".'
        observed = formatting.names(planned.observed)
        lines.append((f"A shell command changed these files: {observed}. {advice}", "yellow"))
    if uncertain := _uncertain(planned):
        lines.append(
            ("Not restored, because you or a background job may have changed them:", "yellow")
        )
        lines += [(formatting.name(path), None) for path in uncertain]
    transcript.notes(lines)


def _extent(planned: Rollback, arguments: RollbackArguments) -> str:
    changes = f"This changes {formatting.counted(len(planned.paths), 'path')}"
    if arguments.force:
        return f"{changes}, over your own edits"
    return changes + (
        ", perhaps with edits of yours" if arguments.uncertain else ". Your own edits stay"
    )


def _uncertain(planned: Rollback) -> list[str]:
    return [left.path for left in planned.unrestored if left.reason == UNCERTAIN]


async def _keep_a_path(
    app: TerminalApp, planned: Rollback, arguments: RollbackArguments
) -> RollbackArguments | None:
    options = [Option(label(rollback_text.in_words(change))) for change in planned.changes]
    options += (Option(label(formatting.name(path))) for path in planned.paths[len(options) :])
    if (chosen := await app.screen.choose(Menu("Keep", options, searchable=True))) is None:
        return None
    return replace(arguments, keep=(*arguments.keep, decode_path(planned.paths[chosen])))
