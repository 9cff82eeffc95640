"""`annotate`: write line attribution to git notes."""

import click

from refold.cli.arguments import json_option, workspace
from refold.cli.output import say, say_json, tell, waiting
from refold.cli.present.formatting import counted


@click.command()
@click.argument("revision", default="HEAD")
@click.option("--prompts", is_flag=True, help="Include the prompts, with known secrets masked.")
@click.option("--dry-run", is_flag=True, help="Show the counts, and write nothing.")
@json_option
@waiting("searching sessions")
def annotate(revision: str, prompts: bool, dry_run: bool, as_json: bool) -> int:
    """Record in git notes which lines of a commit the agent wrote.

    REVISION is a commit, or a range such as main..HEAD. The default is HEAD. The notes are in the
    Git AI format, under refs/notes/ai, and `refold blame` reads them in any clone that has them.
    """
    from refold.runtime.history.git_notes import REF
    from refold.runtime.sharing.annotate import annotate as write_notes

    done = write_notes(revision, workspace(), prompts=prompts, dry_run=dry_run)
    failed = any(each.skipped for each in done.commits)
    if as_json:
        say_json(done)
        return int(failed)
    for each in done.commits:
        found = f"{counted(each.lines, 'line')} in {counted(each.files, 'file')}"
        if each.skipped:
            say(f"{each.commit[:10]}  not annotated: it has a note, and {each.skipped}", "red")
        elif not each.lines:
            say(f"{each.commit[:10]}  no new line is the agent's", "dim")
        else:
            outcome = "would write the note" if dry_run else "wrote the note"
            say(
                f"{each.commit[:10]}  {found}: {outcome if each.changed else 'already in its note'}"
            )
    if not done.commits:
        tell("That range has no commits.")
    for problem in done.problems:
        tell(f"The notes may be incomplete: {problem}", "yellow")
    if any(each.changed for each in done.commits) and not dry_run:
        tell(f"To share the notes: git push origin {REF}", "dim")
    return int(failed)
