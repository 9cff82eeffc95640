"""Sign logs with SSH keys, and check their signatures. See docs/signing.md.

The signed statement has the head of the log and of each subagent's log. A head is the hash of a
whole log, and a log names its files by their hashes, so the statement covers them all.
"""

import codecs
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import Command, RefoldError, UsageError, last_line
from refold.events.log.journal import Journal
from refold.events.log.reader import LogReader, events_of_type
from refold.events.log.subagent_logs import heads_of, subagents
from refold.events.log.verify import Fault, Verification, verify
from refold.events.store.atomic_write import replace_file
from refold.events.store.disk import read_at_most
from refold.events.store.home import Home, signature_of
from refold.runtime.history import archive
from refold.runtime.project.project import Project
from refold.sandbox.exec.policy import Unusable, trusted_program

NAMESPACE = "refold"  # A signature for git, or for a file, is not valid here, nor the reverse.
_TITLE = "refold session signature 1"
_ARMOUR = "-----BEGIN SSH SIGNATURE-----"
_STATEMENT = re.compile(rf"{_TITLE}\nevents (\d{{1,12}})\nhead (\w{{64}})\n((?:subagent .*\n)*)")
_TIMEOUT_S = 60  # Long enough to touch a security key.
_MAX_MB = 8


class Signed(Struct, frozen=True):
    file: str  # The file that holds the signature.
    events: int
    head: str
    subagents: int


class SshKeygen:
    """Runs `ssh-keygen -Y`, never from `workspace`. Only with `may_ask` can it ask a passphrase."""

    def __init__(
        self, workspace: Path, environment: Mapping[str, str], *, may_ask: bool = False
    ) -> None:
        try:
            self._program = trusted_program("ssh-keygen", [workspace], environment)
        except Unusable:
            raise UsageError("signatures need ssh-keygen", "Install OpenSSH 8.2 or later") from None
        self._environment, self._may_ask = environment, may_ask

    def sign(self, statement: str, key: Path) -> str:
        if not key.is_file():
            raise UsageError(f"there is no key file {key}")
        ended = self._run(statement, "sign", "-n", NAMESPACE, "-f", key)
        if ended.returncode:
            fix = "Name a private SSH key, or the .pub file of a key that is in ssh-agent"
            raise RefoldError(f"cannot sign with {key}: {last_line(ended.stderr)}", fix)
        return ended.stdout

    def signer(self, statement: str, signature: str, allowed: str) -> str:
        """Return who in the allowed-signers text signed the statement, or raise `_Invalid`."""
        with TemporaryDirectory(prefix="refold-") as folder:
            signers, signed = Path(folder, "signers"), Path(folder, "signature")
            signers.write_text(allowed, "utf-8")
            signed.write_text(signature, "utf-8")
            common = ("-s", signed, "-n", NAMESPACE)
            if self._run(statement, "check-novalidate", *common).returncode:
                raise _Invalid("the signature does not fit its statement, so one was changed")
            found = self._run("", "find-principals", "-s", signed, "-f", signers)
            reason = "its key is not among the allowed signers, or has expired"
            for name in found.stdout.splitlines():
                ended = self._run(statement, "verify", *common, "-f", signers, "-I", name)
                if not ended.returncode:
                    return name
                reason = f'{name} may not sign for the namespace "{NAMESPACE}"'
        raise _Invalid(f"the session is signed, but {reason}")

    def _run(self, text: str, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        quiet = {} if self._may_ask else {"SSH_ASKPASS_REQUIRE": "never"}
        try:
            return subprocess.run(
                [self._program, "-Y", *arguments],
                input=text,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env={**self._environment, **quiet},
                start_new_session=not self._may_ask,  # It then has no terminal to ask on.
                timeout=None if self._may_ask else _TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise RefoldError(f"ssh-keygen did not finish within {_TIMEOUT_S} s") from None


class _Invalid(Exception):
    """Says why a signature does not vouch for a log."""


def key_path(name: str, environment: Mapping[str, str]) -> Path:
    if name.startswith("~/") and "HOME" in environment:
        return Path(environment["HOME"], name[2:])
    return Path(os.path.expanduser(name))


def sign(source: Path, home: Home, key: Path, keygen: SshKeygen) -> Signed:
    """Verify a log or an export, and sign it. This replaces any earlier signature."""
    with archive.opened(source, home) as (log, blobs):
        verdict = verify(log, blobs)
        if not verdict.ok:
            cause = f"the session is not intact, so it was not signed: {verdict.faults[0].message}"
            raise RefoldError(cause, Command("verify"), " lists every fault")
        signature = signature_for(log, verdict.events, verdict.head, key, keygen)
        if log == source:
            replace_file(file := signature_of(log), signature)
        else:
            archive.add_signature(file := source, signature)
    return Signed(str(file), verdict.events, verdict.head, verdict.subagents)


def sign_on_close(journal: Journal, project: Project) -> None:
    """Sign an open log with the key in the settings. Nothing is asked, and no blob is read."""
    key = key_path(project.settings.values.signing_key or "", project.environment)
    keygen = SshKeygen(project.workspace, project.environment)
    journal.sync()
    signature = signature_for(journal.path, journal.seq, journal.head, key, keygen)
    replace_file(signature_of(journal.path), signature)


def signature_for(log: Path, events: int, head: str, key: Path, keygen: SshKeygen) -> bytes:
    """Return the content of the signature file for a log with this length and head."""
    statement = f"{_TITLE}\nevents {events}\nhead {head}\n{_subagent_lines(log)}"
    return (statement + keygen.sign(statement, key)).encode()


def check(log: Path, verdict: Verification, signers: Path, keygen: SshKeygen) -> Verification:
    """Add to a log's verdict who signed it, or the fault that no allowed signer did."""
    try:
        allowed = _read_text(signers)
    except OSError as error:
        raise UsageError(
            f"cannot read the allowed signers in {signers}: {error.strerror}"
        ) from None
    if not re.search(r"(?m)^[^#\s]\S*\s.*\b(ssh-|ecdsa-|sk-)\S+\s+AAAA", allowed):
        fix = "Each line needs a name before the key, as in: you@example.com ssh-ed25519 AAAA..."
        raise UsageError(f"{signers} lists no allowed signer", fix)
    if any(fault.kind == "line" for fault in verdict.faults):
        return verdict  # A damaged log has no head to compare.
    try:
        return replace(verdict, signer=_signer(log, verdict, allowed, keygen))
    except _Invalid as invalid:
        fault = Fault("signature", None, str(invalid))
        return replace(verdict, ok=False, faults=(*verdict.faults, fault))


def claimed_events(log: Path) -> int | None:
    """Return how many events the log's signature names, without checking the key.

    That is None if there is no signature, and 0 if it is damaged or is for other contents.
    """
    try:
        said = _STATEMENT.fullmatch(_read_text(signature_of(log)).partition(_ARMOUR)[0])
    except FileNotFoundError:
        return None
    except OSError:
        return 0
    return int(said[1]) if said and said[2] in heads_of(log) else 0


def _signer(log: Path, verdict: Verification, allowed: str, keygen: SshKeygen) -> str:
    try:
        statement, armour, rest = _read_text(signature_of(log)).partition(_ARMOUR)
    except FileNotFoundError:
        raise _Invalid("the session is not signed") from None
    except OSError as error:
        raise _Invalid(f"the signature cannot be read: {error.strerror}") from None
    if not (armour and (said := _STATEMENT.fullmatch(statement))):
        raise _Invalid("the signature is damaged, or a later refold wrote it")
    signer = keygen.signer(statement, armour + rest, allowed)
    events, head = int(said[1]), said[2]
    if head != verdict.head:
        if verdict.events > events and head in heads_of(log):
            raise _Invalid(
                f"only the first {events} of {verdict.events} events are signed by {signer}"
            )
        how = "cut or rewritten" if verdict.events < events else "rewritten"
        if any(events_of_type(log, "purged")):
            how += ", perhaps by the purge that it records,"
        raise _Invalid(f"the log was {how} after {signer} signed its {events} events")
    if said[3] != _subagent_lines(log):
        raise _Invalid(f"the log of a subagent was changed after {signer} signed the session")
    return signer


def _subagent_lines(log: Path) -> str:
    lines = []
    for number, member in enumerate(subagents(log), 1):
        head = "missing"
        if member.log:
            (reader := LogReader(member.log)).fold()
            head = reader.chain.head
        lines.append(f"subagent {number} {head}\n")
    return "".join(lines)


def _read_text(path: Path) -> str:
    """Read a file without what editors and checkouts add: a BOM, CRs, spaces and blank lines."""
    text = read_at_most(path, _MAX_MB).removeprefix(codecs.BOM_UTF8).decode(errors="replace")
    return "".join(f"{line.strip()}\n" for line in text.split("\n") if line.strip())
