"""Looking after the logs and the store."""

import click

from refold.cli import words
from refold.cli.arguments import home, log_named, session_argument, workspace
from refold.cli.terminal import say, tell
from refold.runtime import salvage as salvaging


@click.command()
@session_argument
def salvage(session: str) -> None:
    """Copy what can be read of a damaged log into a new session, and print its id.

    The damaged log is left as it is.
    """
    new, damaged_line, lost = salvaging.salvage(log_named(session), home(), workspace())
    numbers = f": {', '.join(map(str, lost[:20]))}{', …' * (len(lost) > 20)}" if lost else ""
    tell(f"{words.counted(len(lost), 'event')} could not be saved{numbers}.")
    tell(f"From line {damaged_line} on, the hashes could not vouch for what was copied.")
    tell(f'Carry on with: refold --resume {new} -p "..."')
    say(new)
