"""/revert: take back one older turn, call or path, or review the changes hunk by hunk."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from refold.cli.actions.revert import REVERT, RevertArguments, hunks, revert
from refold.cli.present import formatting, revert_text, rollback_text
from refold.cli.present.diffs import FileDiff
from refold.cli.terminal import diff_rows
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.slash import preview
from refold.cli.terminal.styled_text import label, painted, safe
from refold.events.errors import UsageError
from refold.events.files import decode_path, some_paths
from refold.events.state import State
from refold.runtime.history.rollback import Rollback

if TYPE_CHECKING:
    from refold.runtime.history.hunks import Hunk

_SHOWN_LINES = 300  # Of one hunk. A whole new file is a single hunk.
_REVIEW = Option("Review its hunks…", "and reject only some", "r")
_KEEP_A_PATH = Option("Keep a path…", "leave it as it is now", "p")
_KEEP, _REJECT = Option("Keep it", key="y"), Option("Reject it", key="n")
_KEEP_FILE = Option("Keep the rest of this file", key="a")
_REJECT_FILE = Option("Reject the rest of this file", key="d")
_BACK = Option("Back to the previous hunk", key="b")
_FINISH = Option("Keep all the rest, and finish", key="q")


async def run(app: TerminalApp, argument: str) -> None:
    app.check_idle("a revert")
    arguments = REVERT.parse(f"--turn {argument}" if argument.isdecimal() else argument)
    is_named = (
        arguments.paths or arguments.hunks or (arguments.turn, arguments.call) != (None, None)
    )
    chosen = arguments if is_named else await _choose(app, arguments)
    if not (chosen and await _preview_and_revert(app, chosen)):
        app.transcript.note("Nothing was changed.")


async def _choose(app: TerminalApp, arguments: RevertArguments) -> RevertArguments | None:
    if not (turns := _changed_by_turn(app.session.state)):
        raise UsageError("the agent has changed no file on this branch")
    prompts = list(app.session.state.conversation.prompts)
    options = [Option("Review all changes, hunk by hunk")]
    options += (
        Option(label(f"turn {turn}  {prompts[turn - 1].text}"), label(some_paths(paths, 3)))
        for turn, paths in turns.items()
    )
    chosen = await app.screen.choose(Menu("Revert, and keep later work", options, searchable=True))
    if chosen is None:
        return None
    if not chosen:
        return await _review(app, arguments)
    return replace(arguments, turn=list(turns)[chosen - 1])


def _changed_by_turn(state: State) -> dict[int, set[str]]:
    """Return the paths that each turn of this branch changed, the latest turn first."""
    numbers = {prompt.seq: turn for turn, prompt in enumerate(state.conversation.prompts, 1)}
    changed: dict[int, set[str]] = {}
    for each in state.files.applied:
        if each.prompts and each.checkpoint.paths and (turn := numbers.get(each.prompts.last.seq)):
            changed.setdefault(turn, set()).update(each.checkpoint.paths)
    return dict(sorted(changed.items(), reverse=True))


async def _review(app: TerminalApp, arguments: RevertArguments) -> RevertArguments | None:
    """Ask about each hunk. Return the arguments that revert the rejected ones."""
    found: list[Hunk] | None = None
    with app.waiting("Comparing files"):
        found = await hunks(app.session, arguments)
    if found == []:
        app.transcript.note(revert_text.NO_HUNKS)
    rejected = await _ask_about_each(app, found or [])
    return replace(arguments, hunks=rejected) if rejected else None


async def _ask_about_each(app: TerminalApp, found: Sequence["Hunk"]) -> tuple[str, ...]:
    answers: list[bool] = []  # Whether each hunk so far is rejected.
    while (at := len(answers)) < len(found):
        hunk = found[at]
        title = f"Keep this change? (hunk {at + 1} of {len(found)})"
        in_file = sum(each.path == hunk.path for each in found[at:])
        options = [_KEEP, _REJECT, *[_KEEP_FILE, _REJECT_FILE] * (in_file > 1)]
        options += [*[_BACK] * (at > 0), _FINISH]
        if (
            chosen := await app.screen.choose(
                Menu(label(title), options, body=partial(_rows, hunk))
            )
        ) is None:
            return ()
        if (answer := options[chosen]) == _FINISH:
            break
        if answer == _BACK:
            answers.pop()
        else:
            count = in_file if answer in (_KEEP_FILE, _REJECT_FILE) else 1
            answers += [answer in (_REJECT, _REJECT_FILE)] * count
    return tuple(hunk.id for hunk, is_rejected in zip(found, answers, strict=False) if is_rejected)


def _rows(hunk: "Hunk", width: int) -> list[str]:
    diff = FileDiff.parse(hunk.path, f"\n{hunk.patch}")
    title = diff_rows.title(diff, diff_rows.DONE[diff.status], "  ", width)
    lines = diff_rows.lines_of(replace(diff, patch=hunk.patch))
    rest = (
        [safe(f"  … and {len(lines) - _SHOWN_LINES:,} more lines", "dim")]
        if lines[_SHOWN_LINES:]
        else []
    )
    return painted([*title, *diff_rows.rows(hunk.path, lines[:_SHOWN_LINES], width), *rest])


async def _preview_and_revert(app: TerminalApp, arguments: RevertArguments) -> bool:
    """Preview a revert, ask the user and carry it out. Return whether it was written."""
    while planned := await preview.plan_or_write(app, revert, arguments, None):
        assert planned.reverted
        what = formatting.counted(len(arguments.hunks), "hunk")
        what = what if arguments.hunks else planned.reverted.label
        if planned.conflicts:
            app.transcript.notes(rollback_text.conflicts_of(planned))
        elif planned.paths:
            preview.show_plan(app, planned, f"Reverting {what}")
        else:
            app.transcript.notes(rollback_text.leftovers_of(planned, "terminal"))
        if arguments.dry_run or not (planned.paths or planned.conflicts):
            break
        if (chosen := await _ask(app, planned, arguments, what)) is None:
            break
        if chosen != arguments:
            arguments = chosen
        elif done := await preview.plan_or_write(app, revert, arguments, planned):
            preview.show_result(app, done)
            return True
        else:
            break
    return False


async def _ask(
    app: TerminalApp, planned: Rollback, arguments: RevertArguments, what: str
) -> RevertArguments | None:
    answers: dict[Option, RevertArguments | None] = {}
    if planned.conflicts:
        title = "These have changed since. Nothing is written yet"
        paths = tuple(decode_path(conflict.path) for conflict in planned.conflicts)
        answers[Option("Cancel", "you can revert the later work first", "n")] = None
        if planned.paths:
            keep = replace(arguments, keep=arguments.keep + paths)
            answers[Option("Keep them as they are", "and revert the rest", "k")] = keep
        if not arguments.force:
            force = replace(arguments, force=True)
            answers[Option("Overwrite them", "/undo brings them back", "o")] = force
    else:
        later = "over later work" if arguments.force else "and keeps all other work"
        title = f"This changes {formatting.counted(len(planned.paths), 'path')}, {later}"
        answers[Option(label(f"Revert {what}"), "/undo takes it back", "y")] = arguments
        answers |= {_KEEP_A_PATH: None} if planned.paths[1:] else {}
    answers |= {} if arguments.hunks else {_REVIEW: None}
    if (chosen := await app.screen.choose(Menu(title, list(answers)))) is None:
        return None
    if (option := list(answers)[chosen]) == _KEEP_A_PATH:
        return await preview.keep_a_path(app, planned, arguments)
    return await _review(app, arguments) if option == _REVIEW else answers[option]
