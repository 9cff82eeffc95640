"""`sign`, `verify` and `purge`: protect a session's integrity, and remove secrets from it."""

import os
import re
from contextlib import nullcontext
from typing import TYPE_CHECKING

import click

from refold.cli.arguments import (
    home,
    json_option,
    log_named,
    session_argument,
    workspace,
    yes_option,
)
from refold.cli.commands.signing_key import chosen_key, key_option, keygen
from refold.cli.output import agrees, can_ask, say, say_json, waiting
from refold.cli.present import formatting
from refold.events.errors import RefoldError, UsageError
from refold.events.files import some_paths

if TYPE_CHECKING:
    from refold.events.log.verify import Verification
    from refold.runtime.sharing.purge import Purge

_FAULTS_SHOWN = 20
_SECRET_BYTES_MAX = 64 * 1024


@click.command()
@session_argument
@key_option
@json_option
def sign(session: str, key: str | None, as_json: bool) -> None:
    """Sign a session or an export with an SSH key.

    The signature covers the log, its subagents and the files that they name. Check it with
    `refold verify --signers FILE`.
    """
    from refold.runtime.history import signing

    source = log_named(session)
    if not (chosen := chosen_key(key)):
        raise UsageError("there is no key to sign with", "Give --key FILE, or set signing_key")
    # A status line would overwrite the question for a passphrase.
    with nullcontext() if os.isatty(0) else waiting("signing"):
        signed = signing.sign(source, home(), chosen, keygen())
    if as_json:
        say_json(signed)
        return
    team = f" and {formatting.counted(signed.subagents, 'subagent')}" if signed.subagents else ""
    say(f"Signed {formatting.counted(signed.events, 'event')}{team}, in {signed.file}.")
    say(f"head {signed.head}", "dim")


@click.command()
@session_argument
@click.option(
    "--signers", metavar="FILE", help="Require a signature by a key in this allowed-signers file."
)
@click.option("--head", metavar="HASH", help="A head that a run printed, or its first 8 digits.")
@json_option
def verify(session: str, signers: str | None, head: str | None, as_json: bool) -> int:
    """Check that a session has not been changed or damaged.

    Finds an edited, removed or reordered event, and a missing or damaged blob.

    Also rebuilds every request, and checks its subagents. SESSION may be an export. The hashes
    alone cannot detect a truncated or fully rewritten log, but --head and --signers can.
    """
    from refold.events.log import verify as verifying
    from refold.runtime.history.archive import opened

    if head is not None:
        head = head.strip().lower()
        if not re.fullmatch("[0-9a-f]{8,64}", head):
            raise UsageError("--head takes 8 to 64 hexadecimal digits, as a run prints them")
    source = log_named(session)
    with waiting("verifying"), opened(source, home()) as (log, blobs):
        verdict = verifying.verify(log, blobs, head)
        if signers is not None:
            from refold.runtime.history import signing

            allowed = workspace() / os.path.expanduser(signers)
            verdict = signing.check(log, verdict, allowed, keygen())
    if as_json:
        say_json(verdict)
        return int(not verdict.ok)
    _show_verdict(verdict)
    if damage := next((fault for fault in verdict.faults if fault.kind == "line"), None):
        name = (damage.subagent or source.stem) if home().keeps(source) else session
        salvage = f"`refold salvage {name}` copies what can be saved into a new session."
        say(salvage if log == source else "Export the session again.")
    return int(not verdict.ok)


def _show_verdict(verdict: "Verification") -> None:
    counts = {"event": verdict.events, "request": verdict.requests, "blob": verdict.blobs}
    if verdict.subagents:
        counts["subagent"] = verdict.subagents
    checked = ", ".join(formatting.counted(count, noun) for noun, count in counts.items())
    for fault in verdict.faults[:_FAULTS_SHOWN]:
        say(f"{fault.message[0].upper()}{fault.message[1:]}.", "red")
    if more := verdict.faults[_FAULTS_SHOWN:]:
        say(f"And {len(more):,} more. --json lists them all.", "red")
    if not verdict.ok:
        say(f"Not intact. Checked {checked}.")
        return
    say(f"Intact: {checked}.", "green")
    say(f"head {verdict.head}")
    for seq in verdict.rewrites:
        say(f"Event {seq} says that a purge or an export took things out before it.", "yellow")
    for task in verdict.purged_tasks:
        say(f"A purge took things out of {task}, so the head recorded for it is void.", "yellow")
    if verdict.torn_bytes:
        size = formatting.size(verdict.torn_bytes)
        say(
            f"The last {size} are half a line, as a crash leaves. A resume sets it aside.", "yellow"
        )
    if verdict.too_new:
        say(f"Only partly understood: {verdict.too_new}. Upgrade refold.", "yellow")
    if verdict.signer:
        say(f"Signed by {verdict.signer}: nothing was cut, changed or added since.", "green")
        say("That does not prove that the log was true when it was signed.", "dim")
    elif verdict.anchor is None:
        say("The hashes cannot detect a truncated or rewritten log. --head HASH can.", "dim")
        say("So can a signature, but only --signers FILE checks one.", "dim")
    if verdict.anchor is None:
        return
    added = formatting.counted(verdict.events - (verdict.anchor.seq or 0), "event")
    if verdict.anchor.status == "grown":
        say(f"That was the head at event {verdict.anchor.seq}. It has grown since, by {added}.")
        return
    say("That is the head: nothing was cut, changed or added.")


@click.command()
@click.argument("session")
@click.option("--secret-env", metavar="NAME", help="The variable that holds the secret.")
@click.option("--secret", metavar="TEXT", help="The secret. It stays in your shell history.")
@click.option("--all", "everywhere", is_flag=True, help="Purge it from all other sessions too.")
@click.option("--dry-run", is_flag=True, help="Show what would be removed. Change nothing.")
@yes_option
@json_option
def purge(
    session: str,
    secret_env: str | None,
    secret: str | None,
    everywhere: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> int:
    """Remove a secret from a session, its forks, team and store.

    The secret is asked for, or read from stdin, one a line. With none, whatever looks like a
    credential is removed. Files that held it are no longer covered by undo at those points.
    """
    from refold.runtime.sharing.purge import purge as purge_session

    path = log_named(session)
    secrets = _secrets(secret, secret_env)

    def run(dry_run: bool) -> "Purge":
        with waiting("purging"):
            return purge_session(
                path, home(), workspace(), secrets, everywhere=everywhere, dry_run=dry_run
            )

    if not (yes or dry_run or as_json) and can_ask():
        planned = run(dry_run=True)
        _show_purge(planned)
        if not planned.found:
            return 0
        if not agrees("Go ahead? This cannot be undone."):
            raise RefoldError("nothing was changed")
    done = run(dry_run)
    if as_json:
        say_json(done)
    else:
        _show_purge(done)
    return 0


def _secrets(text: str | None, variable: str | None) -> list[str]:
    from refold.cli.stdin import piped_text
    from refold.events.secrets.patterns import SHORTEST_SECRET

    if text is not None and variable is not None:
        raise UsageError("--secret and --secret-env each give the secret. Use one of them")
    if variable is not None and (text := os.environ.get(variable)) is None:
        raise UsageError("the variable that --secret-env names is not set. Export it first")
    if text is None:
        if os.isatty(0):
            from getpass import getpass

            try:
                text = getpass("Secret (hidden; none for whatever looks like a credential): ")
            except EOFError:
                raise RefoldError("nothing was changed") from None
        else:
            text = piped_text(_SECRET_BYTES_MAX, expected=True)
        if not text:
            return []
    if len(text) > _SECRET_BYTES_MAX:
        raise UsageError("the secret is over 64 kB. Give only the secret, one a line")
    given = [line.strip() for line in text.splitlines() if line.strip()]
    if "-----BEGIN" in text:  # These lines are in every key, and its last one may be very short.
        given = [line for line in given if "-----" not in line and len(line) >= SHORTEST_SECRET]
    if min(map(len, given), default=0) < SHORTEST_SECRET:
        raise UsageError(
            f"a secret needs {SHORTEST_SECRET} characters or more, or ordinary text would be "
            "masked too. Add the text beside it, as in pin=1234"
        )
    return given


def _show_purge(done: "Purge") -> None:
    verb = "Would remove" if done.dry_run else "Removed"
    for log in done.sessions:
        say(f"{verb} it from session {log.session}: {formatting.counted(log.redactions, 'place')}.")
        if log.withheld:
            say(f"  No longer covered where they held it: {some_paths(log.withheld)}", "yellow")
        if not done.dry_run:
            say(f"  head {log.head}", "dim")
    if done.blobs:
        say(f"{verb} {formatting.counted(done.blobs, 'blob')} from the store.")
    if done.files:
        say(f"{verb} it from: {some_paths(done.files)}")
    if not done.found:
        say("Found nothing to remove in this session or its forks. Nothing was changed.")
    if done.other_sessions:
        say(f"Still in sessions {', '.join(done.other_sessions)}. --all purges those.", "yellow")
    if done.other_files:
        say(f"Still in, and left alone: {some_paths(done.other_files)}", "yellow")
    if done.found and not done.dry_run:
        say("Project files, exports and the provider may have it too: replace the secret.", "dim")
