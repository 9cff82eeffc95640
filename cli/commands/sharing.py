"""`export`, `view` and `import`: write a session to a file, or read one from a file."""

import re
from functools import partial
from pathlib import Path

import click

from refold.cli.arguments import home, json_option, log_named, session_argument, workspace
from refold.cli.commands.signing_key import chosen_key, key_option, keygen
from refold.cli.output import say, say_json, tell, waiting, write
from refold.cli.present import formatting
from refold.events.errors import RefoldError, UsageError
from refold.events.files import some_paths

# How a transcript begins, in Markdown or in ATIF.
_TRANSCRIPT = rb'# .*\n\nSession \S+ \xc2\xb7 |\{\s*"schema_version": "ATIF-'


@click.command()
@session_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Default: SESSION.refold, or stdout with --markdown or --atif.",
)
@click.option("--markdown", is_flag=True, help="Write a transcript to read instead.")
@click.option("--atif", is_flag=True, help="Write a trajectory for other tools instead (ATIF).")
@click.option("--touched-only", is_flag=True, help="Leave out the files that never changed.")
@key_option
@json_option
def export(
    session: str,
    output: Path | None,
    markdown: bool,
    atif: bool,
    touched_only: bool,
    key: str | None,
    as_json: bool,
) -> None:
    """Write a session and its files to one file, without secrets.

    Credentials are masked. Ignored, hidden and .env files, and those that hold a credential, are
    left out, and named. The file can be viewed, replayed, verified and imported.
    """
    from refold.runtime.sharing.export import export as export_session

    source = log_named(session)
    given = {"--markdown": markdown, "--atif": atif, "--json": as_json}
    formats = [flag for flag, is_given in given.items() if is_given]
    if len(formats) > 1:
        raise UsageError(f"{' and '.join(formats)} each choose the output. Use one of them")
    if markdown or atif:
        if key is not None:
            raise UsageError(f"a transcript cannot be signed. Leave out --key or {formats[0]}")
        file = workspace() / output if output and output != Path("-") else None
        if file:
            _refuse_unrelated(file)
        _export_transcript(source, file, atif=atif)
        return
    if output == Path("-"):
        raise UsageError("an export cannot go to stdout. Name a file, such as session.refold")
    target = workspace() / (output or f"{source.stem}.refold")
    _refuse_unrelated(target)
    sign = None
    if chosen := chosen_key(key):
        from refold.runtime.history.signing import signature_for

        sign = partial(signature_for, key=chosen, keygen=keygen())
    with waiting("exporting"):
        made = export_session(
            source, target, home(), workspace(), touched_only=touched_only, sign=sign
        )
    size = target.stat().st_size
    if as_json:
        import msgspec

        say_json({"file": formatting.name(str(target)), **msgspec.structs.asdict(made)})
        return
    contents = (
        f"{formatting.counted(made.events, 'event')}, {formatting.counted(made.blobs, 'blob')}"
    )
    if made.subagents:
        contents += f", {formatting.counted(made.subagents, 'subagent')}"
    say(f"Wrote {target}: {contents}, {formatting.size(size)}.")
    say(f"Masked {formatting.counted(made.redactions, 'place')}. Only known formats are masked.")
    if made.withheld:
        say(f"Left out, so not covered by undo there: {some_paths(made.withheld)}", "yellow")
    for task in made.missing:
        say(f"Left out, since its log is missing or damaged: {task}", "yellow")
    if made.signed:
        say(f"Signed with {chosen}.")
    say(f"head {made.head}", "dim")


def _refuse_unrelated(target: Path) -> None:
    """Refuse to replace a file unless it is empty, or an earlier export in any format."""
    from refold.runtime.history.archive import opened_blobs

    try:
        if not target.is_file():
            return
        with target.open("rb") as file:
            start = file.read(2048)
        if start and not re.match(_TRANSCRIPT, start):
            with opened_blobs(target):
                pass
    except (OSError, RefoldError):
        raise UsageError(
            f"{target} exists, and is not an earlier export. Name another file with -o"
        ) from None


def _export_transcript(source: Path, target: Path | None, *, atif: bool) -> None:
    from refold.cli.html.redacted_log import shareable
    from refold.cli.present.atif import trajectory
    from refold.cli.present.markdown import transcript
    from refold.runtime.sharing.export import replacing

    with waiting("exporting"), shareable(source, home(), workspace()) as (log, _):
        content = trajectory(log) if atif else transcript(log).encode()
    if target is None:
        write(content)
        return
    with replacing(target, source, home()) as file:
        file.write(content)
    say(f"Wrote {target}, {formatting.size(len(content))}.")


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
def import_(file: Path) -> None:
    """Make a session in this folder from a file, and print its id.

    FILE is a refold export or log, or a session of Claude Code, Codex, pi or DSCode.
    No file of the project changes, and each import makes a new session.
    """
    from refold.runtime.sharing.import_session import is_ours

    path = (workspace() / file).resolve()
    if not path.is_file():
        raise UsageError(f"there is no file {file}")
    with waiting("importing"):
        session = _import_ours(path) if is_ours(path) else _convert(path)
    tell(f'Continue with: refold --resume {session} -p "..."', "dim")
    say(session)


def _import_ours(path: Path) -> str:
    from refold.runtime.sharing.import_session import import_session

    made = import_session(path, home(), workspace())
    events = formatting.counted(made.events, "event")
    if made.subagents:
        events += f" and {formatting.counted(made.subagents, 'subagent')}"
    tell(f"Imported {events} of session {made.source_session}, to work in {workspace()}.")
    if made.withheld:
        tell(f"Not in the export, so not covered by undo: {some_paths(made.withheld)}", "yellow")
    if made.missing:
        named = "all files" if "." in made.missing else some_paths(made.missing)
        tell(f"The log lacks their contents, so not covered by undo: {named}", "yellow")
    for task in made.missing_tasks:
        tell(f"It came without the log of {task}.", "yellow")
    tell(f"It will use {made.model} at {made.address or 'the address in your settings'}.")
    if "." not in made.missing:
        tell(f"To build its files in a new folder: refold fork {made.session} --into DIR", "dim")
    return made.session


def _convert(path: Path) -> str:
    from refold.runtime.sharing.importers import convert

    converted = convert(path, home(), workspace())
    if converted is None:
        raise RefoldError(
            f"{path} is not a session. `import` takes a refold export or log, "
            "or a session of Claude Code, Codex, pi or DSCode"
        )
    for note in converted.notes:
        tell(note, "yellow")
    return converted.session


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
