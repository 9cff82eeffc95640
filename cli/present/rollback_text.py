"""Describes a rollback in words: what it would change, what it left, and where it ended."""

from collections.abc import Iterator

from refold.cli.output import Line, one_line
from refold.cli.present import formatting, git_text, revert_text
from refold.cli.present.fixes import Interface, spell
from refold.events.errors import Command
from refold.events.files import FileChange, some_paths
from refold.runtime import Session
from refold.runtime.history.rollback import UNCERTAIN, Rollback

VERBS = {"added": "Restore", "modified": "Restore", "deleted": "Delete"}
FORCEABLE = "has changed since", "had it open", "has other files in it now"


def changes_of(
    planned: Rollback, interface: Interface = "shell", *, preview: bool
) -> Iterator[Line]:
    """List the changes: in words for a preview, and afterwards with git's letters."""
    observed = set(planned.observed)
    for change in planned.changes:
        text = in_words(change) if preview else formatting.change(change)
        yield text + ("  (observed)" if change.path in observed else ""), None
    yield from backups_of(planned, preview=preview)
    if git := planned.git_to_write:
        yield from git_text.changes_of(git)
    if observed:
        keep = spell(interface, Command("--keep"))
        advice = f"leave it out with {keep}" if preview else "see below for how to get it back"
        yield f"A command probably changed the observed files. If you edited one, {advice}.", "dim"


def in_words(change: FileChange) -> str:
    verb = VERBS["modified" if change.after else "deleted"]
    return f"{verb} {formatting.change(change).partition(' ')[2]}"


def backups_of(planned: Rollback, *, preview: bool) -> Iterator[Line]:
    verb = "Roll back" if preview else "M"
    for path, count in planned.backup.paths.items() if planned.backup else ():
        paths = formatting.counted(count, "path")
        yield f"{verb} {formatting.name(path)}  (ignored or large: {paths})", None


def conflicts_of(planned: Rollback) -> Iterator[Line]:
    for conflict in planned.conflicts:
        yield f"conflict: {formatting.name(conflict.path)}: {conflict.reason}", "red"
    yield from revert_text.dependents_of(planned)


def way_out(planned: Rollback, interface: Interface = "shell") -> str:
    """Say what the user can do about a plan's conflicts."""
    if (git := planned.git_to_write) and git.conflicts:
        option = "With --no-git" if planned.move == "redo" else "Without --git"
        return f"{option}, the files are restored and git stays as it is"
    back = spell(interface, Command("undo" if planned.reverted else "redo"))
    first = "Revert the later work first. Otherwise, " if planned.dependents else ""
    return (
        f"{first}--keep PATH leaves a path as it is; --force overwrites it, and {back} then "
        "brings it back"
    )


def leftovers_of(
    planned: Rollback, interface: Interface = "shell", *, dry_run: bool = False
) -> Iterator[Line]:
    for path in planned.kept:
        yield f"kept: {formatting.name(path)}", "yellow"
    for left in planned.unrestored:
        yield f"not restored: {formatting.name(left.path)} ({left.reason})", "red"
    if any(left.reason == UNCERTAIN for left in planned.unrestored):
        steps = spell(interface, Command("redo"), ", then again with ", Command("--uncertain"))
        steps = "revert again with --uncertain" if planned.reverted else steps
        yield f"To take the uncertain ones too: {steps}.", "dim"
    if any(left.reason.endswith(FORCEABLE) for left in planned.unrestored):
        back = Command("undo" if planned.reverted else "redo")
        steps = spell(interface, back, ", then again with ", Command("--force"))
        steps = spell(interface, "use ", Command("--force")) if dry_run else steps
        if dry_run or planned.move != "redo":
            yield f"To overwrite what has changed since: {steps}.", "dim"
    if planned.uncovered:
        yield (
            "Not restored, if a command changed them: "
            f"{formatting.uncovered_list(planned.uncovered)}",
            "yellow",
        )
    if planned.beyond:
        calls = some_paths((f"`{one_line(call, 60)}`" for call in planned.beyond), 5)
        yield f"Whatever these did outside the project or on the network stays: {calls}", "yellow"
    if planned.commits:
        commits = ", ".join(commit[:10] for commit in planned.commits[:10])
        yield f"These commits of the agent's stay in git: {commits}", "yellow"
    if planned.git:
        commands = " && ".join(planned.git)
        yield f"What the agent did to git stays. To take it back: {commands}", "yellow"
    git = planned.git_plan
    if git and not (planned.with_git or git.conflicts or planned.move == "redo"):
        steps = spell(interface, Command("redo"), ", then again with ", Command("--git"))
        steps = spell(interface, "use ", Command("--git")) if dry_run else steps
        yield f"To take back {git_text.summary_of(git)} too: {steps}.", "yellow"


def outcome_of(
    planned: Rollback, session: Session, interface: Interface = "shell", *, dry_run: bool = False
) -> str:
    ignored = sum(planned.backup.paths.values()) if planned.backup else 0
    paths = formatting.counted(len(planned.changes) + ignored, "path")
    paths += " and git's state" if planned.with_git else ""
    if dry_run:
        return f"This would change {paths}. Nothing was changed."
    if planned.reverted:
        return _outcome_of_revert(planned, paths, interface)
    prompts = session.state.conversation.prompts
    place = f'turn {len(prompts)}, "{one_line(prompts.last.text, 50)}"' if prompts else "its start"
    partly = ", but not all was restored" if planned.unrestored else ""
    back = (
        "" if planned.move == "redo" else f" {spell(interface, Command('redo'))} takes this back."
    )
    if planned.observed and planned.move != "redo" and session.state.redo:
        fork = Command("fork", f"{session.id} --at {session.state.redo.last.seq} --into DIR")
        back += f" At any later time, {spell('shell', fork)} rebuilds what was overwritten."
    return f"Changed {paths}{partly}. The conversation is at {place}.{back}"


def _outcome_of_revert(planned: Rollback, paths: str, interface: Interface) -> str:
    if not (planned.paths and planned.reverted):
        return "Nothing was changed."
    partly = ", but not all was restored" if planned.unrestored else ""
    undo = spell(interface, Command("undo"))
    return f"Reverted {planned.reverted.label}: changed {paths}{partly}. {undo} takes this back."
