"""What rollbacks and reverts share in the terminal: plan it, show the diff, write it, report."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio
from msgspec.structs import replace

from refold.cli.actions.history import RollbackArguments
from refold.cli.actions.revert import RevertArguments
from refold.cli.output import Line
from refold.cli.present import formatting, git_text, rollback_text
from refold.cli.terminal import entries
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label
from refold.events.errors import RefoldError
from refold.events.files import decode_path
from refold.runtime import Session
from refold.runtime.history.rollback import UNCERTAIN, Rollback

A = TypeVar("A", RollbackArguments, RevertArguments)

_DIFFED_FILES, _DIFF_ROWS = 10, 12


async def plan_or_write(
    app: TerminalApp,
    action: Callable[[Session, A, Callable[[Rollback], bool]], Awaitable[Rollback]],
    arguments: A,
    shown: Rollback | None,
) -> Rollback | None:
    """Make a plan, or carry out the plan that was `shown`. Return None if Esc cancels it."""
    writing = anyio.CancelScope()

    def is_as_shown(planned: Rollback) -> bool:
        if shown is None:
            return False
        is_same = not planned.conflicts and set(planned.paths) <= set(shown.paths)
        is_same &= not planned.with_git or planned.git_plan == shown.git_plan
        writing.shield = is_same  # Once writing starts, Esc must not hide the result.
        return is_same

    # A dry run logs nothing, and so would miss what a job has changed since the last call.
    state = app.session.state
    dry_run = shown is None and (not state.jobs or state.rollback is not None)
    with app.waiting("Comparing files"), writing:
        planned = await action(app.session, replace(arguments, dry_run=dry_run), is_as_shown)
        states = (state for change in planned.changes for state in (change.before, change.after))
        blobs = (state.blob for state in states if state and state.blob)
        if dry_run and not all(blob in app.session.home.blobs for blob in blobs):
            # The diff needs the user's edits and the merged files, which a dry run does not store.
            planned = await action(app.session, arguments, is_as_shown)
        if shown and not is_as_shown(planned):
            raise RefoldError("the files changed after the preview, so nothing was written")
        return planned
    return None


def show_plan(app: TerminalApp, planned: Rollback, doing: str) -> None:
    transcript, lines = app.transcript, list[Line]()
    if planned.paths or planned.with_git:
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
    if uncertain := uncertain_paths(planned):
        lines.append(
            ("Not restored, because you or a background job may have changed them:", "yellow")
        )
        lines += [(formatting.name(path), None) for path in uncertain]
    if (git := planned.git_plan) and git.conflicts:
        lines += [(f"git stays: {each.path}: {each.reason}", "yellow") for each in git.conflicts]
    elif git:
        lines += [] if planned.with_git else [("If you include git, it would also:", "bold")]
        lines += git_text.changes_of(git)
    transcript.notes(lines)


def show_result(app: TerminalApp, done: Rollback) -> None:
    outcome = rollback_text.outcome_of(done, app.session, "terminal")
    app.transcript.notes([*rollback_text.leftovers_of(done, "terminal"), (outcome, "green")])
    app.files_may_have_changed = True


def uncertain_paths(planned: Rollback) -> list[str]:
    return [left.path for left in planned.unrestored if left.reason == UNCERTAIN]


async def keep_a_path(app: TerminalApp, planned: Rollback, arguments: A) -> A | None:
    options = [Option(label(rollback_text.in_words(change))) for change in planned.changes]
    options += (Option(label(formatting.name(path))) for path in planned.paths[len(options) :])
    if (chosen := await app.screen.choose(Menu("Keep", options, searchable=True))) is None:
        return None
    return replace(arguments, keep=(*arguments.keep, decode_path(planned.paths[chosen])))
