"""Tells a failure that the sandbox caused from one that the command did, and says what to allow."""

import os
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from refold.events.values import Confinement
from refold.sandbox.exec.backends.registry import UNCONFINED
from refold.sandbox.exec.job import Exit, Process
from refold.sandbox.exec.policy import Policy
from refold.sandbox.shell.analysis import read_script
from refold.sandbox.shell.git_calls import prunes_git
from refold.sandbox.shell.patch_calls import PATCH_ALONE, calls_apply_patch

DENIED = ("read-only file system", "permission denied", "device or resource busy")
REFUSED = "operation not permitted"
OFFLINE = (
    "network is unreachable",
    "could not resolve host",
    "temporary failure in name resolution",
    "nodename nor servname",
    "eai_again",
    "enetunreach",
    "dns error",
    "dial udp",
)
NO_SERVER = ("connection refused", "econnrefused", "connect to server", "cannot connect to")
RETRY = "If the command needs that, call exec_command again with `{}: true` and a reason."
LAST_LINES = 10
TAIL_BYTES = 4096


class Adviser:
    """Writes the notes on one command. `repairs` is the sandbox's list of those not yet told."""

    def __init__(
        self, command: str, confinement: Confinement, policy: Policy, repairs: list[str]
    ) -> None:
        self.refused: list[str] = []  # The proxy adds the hosts that it turns down.
        self._command = command
        self._confinement = confinement
        self._policy = policy
        self._repairs = repairs
        self._tail = b""

    def hear(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]

    def explain(self, job: Process, ended: Exit, *, brokered: bool) -> Exit:
        """Return `ended` with the notes that it does not have yet."""
        blocked = ended.blocked or bool(self.refused)
        notes = [*self._repairs, *_refused_hosts(self.refused)]
        if self._repairs and any(map(prunes_git, read_script(self._command).parts)):
            notes.append(RETRY.format("outside_sandbox"))
            blocked = True
        if calls_apply_patch(self._command):
            notes.append(PATCH_ALONE)
        # After a pipe, as in `npm install | tail`, a failure has the exit code 0.
        if (ended.code or "|" in self._command) and not job.stopped:
            output = self._tail if ended.code else _sure_signs(self._tail)
            if causes := _explain(output, self._confinement, self._policy, brokered):
                notes += causes
                blocked = True
        self._repairs.clear()
        new = (note for note in notes if note not in ended.notes)
        return replace(ended, notes=(*ended.notes, *new), blocked=blocked)


def _sure_signs(output: bytes) -> bytes:
    """What counts in the output of a command that did not fail, and may merely quote an error."""
    signs = "|".join((DENIED[0], f"{DENIED[1]}$", *OFFLINE))
    lines = output.lower().splitlines()[-LAST_LINES:]
    return b"\n".join(line for line in lines if re.search(rf"[:)\]\w] ({signs})".encode(), line))


def _explain(output: bytes, confinement: Confinement, policy: Policy, brokered: bool) -> list[str]:
    """Notes on the end of a failed command's output."""
    if confinement.backend == UNCONFINED:
        return []
    said = output.decode(errors="replace")
    text = said.lower()
    notes = [*_files(text, confinement, policy), *_host_tmp(said, confinement, policy)]
    offline = list(_network(text, confinement, policy, brokered))
    if confinement.backend == "landlock" and re.search("out of pty devices|/dev/ptmx", text):
        notes.append("The sandbox lets no command open a terminal here. bubblewrap would.")
    if REFUSED in text and not (notes or offline):
        notes.append("This may be the sandbox: it refuses root's privileges and some sockets.")
    only_offline = not (notes or policy.network or re.search(r"\.sock\b|unix:", text))
    needed = "network" if only_offline else "outside_sandbox"
    return [" ".join([*notes, *offline, RETRY.format(needed)])] if notes or offline else []


def _refused_hosts(hosts: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(hosts))[:5]
    flags = " ".join(f"--allow-host {name}" for name in names)
    note = f"The sandbox refused a connection to {', '.join(names)}. The user can pass {flags}."
    return [note] if names else []


def _files(text: str, confinement: Confinement, policy: Policy) -> Iterator[str]:
    signs = (*DENIED, REFUSED) if confinement.backend == "seatbelt" else DENIED
    denials = "\n".join(line for line in text.splitlines() if any(sign in line for sign in signs))
    names = set(re.split(r"[\s/:'\"]", denials))
    hidden = [
        path
        for path in policy.hidden
        if path not in policy.temp.parents
        # A hidden folder can look empty, rather than closed.
        and (path.name.lower() in names or f"{path}/".lower() in text)
    ]
    if path := next(filter(os.path.exists, hidden), None):
        yield f"The sandbox hides {path} from commands."
    elif not denials:
        return
    elif confinement.mode == "read-only":
        yield (
            "The sandbox is read-only: commands can write only $TMPDIR. "
            "The user can change that with --sandbox workspace-write."
        )
    elif policy.file_overrides and ".env" in names:
        yield (
            "The sandbox shows .env without the user's provider key, and read-only so that the "
            "key is not lost. Change it with apply_patch."
        )
    elif ".git" in denials:
        yield (
            "The sandbox lets .git change only in a command that itself has a plain git call (add, "
            "commit, switch, stash, merge, rebase, reset, pull), so run git directly. It never "
            "allows pruning or changing git's hooks or config; `git -c user.name=...` works."
        )
    elif confinement.backend != "bubblewrap" and re.search(r"(?<![\w/])/tmp\b", denials):
        yield (
            "The sandbox keeps /tmp read-only here: use $TMPDIR. For a program that insists, the "
            "user can add its folder with --writable DIR."
        )
    else:
        yield (
            "This may be the sandbox: commands can write only the workspace and $TMPDIR, and "
            "cannot read credentials. The user can add a folder with --writable DIR."
        )


def _host_tmp(said: str, confinement: Confinement, policy: Policy) -> Iterator[str]:
    if confinement.backend != "bubblewrap":
        return
    missing = "\n".join(line for line in said.splitlines() if "no such file" in line.lower())
    for name in re.findall(r"(?<![\w/])/tmp/([^\s:'\"\0]+)", missing):
        if os.path.exists(f"/tmp/{name}") and not os.path.lexists(policy.temp / name):
            yield f"The sandbox has a /tmp of its own, and does not show the user's /tmp/{name}."
            return


def _network(text: str, confinement: Confinement, policy: Policy, brokered: bool) -> Iterator[str]:
    no_loopback = not brokered and confinement.backend in ("landlock", "seatbelt")
    if any(sign in text for sign in NO_SERVER):
        if not policy.network:
            yield (
                "If that server runs outside the sandbox, commands cannot reach it: the host's "
                "loopback needs --network, and its Unix sockets are always closed."
            )
        elif "sock" in text:
            yield "The host's Unix sockets are closed to the sandbox, even with --network."
    elif policy.network:
        return
    elif any(sign in text for sign in OFFLINE):
        yield (
            "The sandbox reaches only the allowed hosts, and only through $HTTPS_PROXY."
            if policy.proxy_port
            else "The sandbox has no network. The user can pass --allow-host HOST or --network."
        )
    elif no_loopback and REFUSED in text:
        fix = "bubblewrap or --network" if confinement.backend == "landlock" else "--network"
        yield f"This may be the sandbox: here it refuses loopback too, which needs {fix}."
