"""The command: which log, redacted or not, and into which file."""

import os
from pathlib import Path

import click

from refold.cli import words
from refold.cli.arguments import home, log_named, session_argument, workspace
from refold.cli.terminal import say, tell, write
from refold.cli.waiting import waiting
from refold.events.errors import UsageError

_OUR_MARK = b'<meta name="generator" content="refold view">'


@click.command()
@session_argument
@click.option(
    "-o", "--output", metavar="FILE", help="Default: refold-SESSION.html. A dash is stdout."
)
@click.option("--no-redact", is_flag=True, help="Mask only provider keys. Do not share it.")
def view(session: str, output: str | None, no_redact: bool) -> None:
    """Write a session as one HTML page, and print its path.

    SESSION is an id, the start of one, `last` (the default), a log or an export.
    The page loads nothing from elsewhere, and is redacted as an export is.
    """
    from refold.runtime.transfer.exporting import replacing

    log = log_named(session)
    if output == "-":
        return write(drawn(log, redact=not no_redact))
    target = workspace() / (output or f"refold-{log.stem}.html")
    if is_someone_elses(target):
        raise UsageError(f"{target} exists, and is not an earlier view. Name another file with -o")
    with replacing(target, log, home()) as file:
        size = words.size(file.write(drawn(log, redact=not no_redact)))
    if no_redact:
        tell(f"{size}, not redacted: do not share it.", "yellow")
    else:
        tell(f"{size}, redacted. Only known shapes are recognised: read it before sharing.", "dim")
    return say(str(target))


def drawn(log: Path, *, redact: bool) -> bytes:
    from refold.cli.view.data import session_data
    from refold.cli.view.page import page
    from refold.cli.view.sharing import shareable
    from refold.events.family import lead_of
    from refold.events.reader import LogReader
    from refold.events.secrets import Secrets
    from refold.events.state import State
    from refold.runtime.accounts.keys import Keys
    from refold.runtime.opening import workspace_of
    from refold.runtime.transfer import opened

    def keys_in(state: State) -> Secrets:
        if (parent := lead_of(log)) != log:
            state = LogReader(parent).state()
        folder = workspace_of(state, workspace()) if home().keeps(log) else workspace()
        return Keys(os.environ, folder, home()).secrets

    source = shareable(log, home(), workspace()) if redact else opened(log, home())
    with waiting("drawing"), source as (path, blobs):
        return page(session_data(path, blobs, keys_in))


def is_someone_elses(target: Path) -> bool:
    if not target.is_file():
        return target.exists()
    with target.open("rb") as file:
        start = file.read(256)
    return bool(start) and _OUR_MARK not in start
