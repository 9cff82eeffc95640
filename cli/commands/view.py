"""`view`: which log, redacted or not, and into which file."""

import click

from refold.cli.arguments import home, log_named, session_argument, workspace
from refold.cli.output import say, tell, write
from refold.cli.present import formatting
from refold.events.errors import UsageError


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
    from refold.cli.html.render import is_unrelated_file, session_page
    from refold.runtime.sharing.export import replacing

    log = log_named(session)
    if output == "-":
        write(session_page(log, redact=not no_redact))
        return
    target = workspace() / (output or f"refold-{log.stem}.html")
    if is_unrelated_file(target):
        raise UsageError(f"{target} exists, and is not an earlier view. Name another file with -o")
    with replacing(target, log, home()) as file:
        size = formatting.size(file.write(session_page(log, redact=not no_redact)))
    if no_redact:
        tell(f"{size}, not redacted: do not share it.", "yellow")
    else:
        tell(f"{size}. Known secret formats were removed. Check it before sharing.", "dim")
    say(str(target))
