"""`salvage`, `delete` and `gc`: maintenance of the logs and the blob store."""

import click

from refold.cli.arguments import (
    home,
    json_option,
    log_named,
    session_argument,
    workspace,
    yes_option,
)
from refold.cli.output import agrees, can_ask, one_line, say, say_json, tell, waiting
from refold.cli.present import formatting
from refold.events.errors import RefoldError
from refold.events.store.home import summarise
from refold.runtime.history import fork
from refold.runtime.sharing import gc as store_gc


@click.command()
@session_argument
@waiting("salvaging")
def salvage(session: str) -> None:
    """Save what can be read of a damaged log, as a new session.

    Prints the new id. The damaged log is left as it is.
    """
    new, damaged_line, lost = fork.salvage(log_named(session), home(), workspace())
    numbers = f": {', '.join(map(str, lost[:20]))}{', …' * (len(lost) > 20)}" if lost else ""
    tell(f"{formatting.counted(len(lost), 'event')} could not be saved{numbers}.")
    tell(f"From line {damaged_line} on, the copied events could not be verified.")
    if (summary := summarise(home().log_path(new))) and summary.parent:
        tell(f"It is a subagent's work. To go on from it: refold fork {new} --into DIR")
    else:
        tell(f'Continue with: refold --resume {new} -p "..."')
    say(new)


@click.command()
@click.argument("session")
@click.option("--dry-run", is_flag=True, help="Show what would be deleted. Change nothing.")
@click.option("--discard", is_flag=True, help="Also delete the unmerged work in its worktree.")
@yes_option
@waiting("deleting")
def delete(session: str, dry_run: bool, discard: bool, yes: bool) -> None:
    """Delete a session for good.

    Its subagents and its worktree go with it, but its forks stay.
    """
    path = log_named(session)
    summary = summarise(path)
    named = f'{path.stem} ("{one_line(summary.title, 50)}")' if summary else path.stem
    planned = store_gc.delete(path, home(), dry_run=True, discard=discard)
    if planned.subagents:
        named += f" and its {formatting.counted(planned.subagents, 'subagent')}"
    if planned.worktree:
        named += " and its worktree"
    if not (yes or dry_run) and can_ask() and not agrees(f"Delete {named} for good?"):
        raise RefoldError("nothing was deleted")
    done = store_gc.delete(path, home(), dry_run=dry_run, discard=discard)
    size = formatting.size(done.size)
    say(f"{'Would delete' if dry_run else 'Deleted'} {named}, {size}. `refold gc` frees its blobs.")
    if done.kept:
        say(f"Kept {formatting.counted(done.kept, 'subagent')} that another session still uses.")


@click.command()
@click.option("--dry-run", is_flag=True, help="Show disk use, and delete nothing.")
@click.option(
    "--spare",
    type=click.IntRange(0),
    default=store_gc.SPARE_S // 60,
    show_default=True,
    metavar="MINUTES",
    help="Keep blobs this recent: a running session may be about to use them.",
)
@json_option
@waiting("looking for unused blobs")
def gc(dry_run: bool, spare: int, as_json: bool) -> None:
    """Free the blobs that no session needs, and show disk use."""
    use = store_gc.collect(home(), dry_run=dry_run, spare_s=spare * 60)
    if as_json:
        say_json(use)
        return
    team = f" and {formatting.counted(use.subagents, 'subagent')}" if use.subagents else ""
    say(
        f"logs    {formatting.size(use.log_bytes)} "
        f"in {formatting.counted(use.sessions, 'session')}{team}"
    )
    say(f"store   {formatting.size(use.store_bytes)}")
    budget = formatting.size(use.backup_budget_bytes)
    say(f"backups {formatting.size(use.backup_bytes)} of {budget}, for ignored and large files")
    freed = f"{formatting.size(use.freed_bytes)} in {formatting.counted(use.freed_blobs, 'blob')}"
    if use.freed_backup_bytes:
        freed += f", {formatting.size(use.freed_backup_bytes)} in backups"
    if use.freed_index_bytes:
        freed += (
            f", {formatting.size(use.freed_index_bytes)} in search indexes of folders that are gone"
        )
    if use.freed_trees:
        freed += f", and {formatting.counted(use.freed_trees, 'working tree')} left by a killed run"
    if use.freed_worktrees:
        freed += f", and {formatting.counted(use.freed_worktrees, 'worktree')} with no session"
    say(f"{'Would free' if dry_run else 'Freed'} {freed}.")
    for kept in use.kept_worktrees:
        say(f"Kept {formatting.name(kept.folder)}, which has no session: {kept.reason}.", "yellow")
