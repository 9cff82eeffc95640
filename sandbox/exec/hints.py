"""Recognises failures that the sandbox caused, and says what to allow to fix them."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from refold.events.lazy_regex import lazy_regex
from refold.events.values import Confinement
from refold.sandbox.exec.backends.registry import UNCONFINED
from refold.sandbox.exec.git_access import GitAccess
from refold.sandbox.exec.job import Exit, Process
from refold.sandbox.exec.policy import TMP, Policy, innermost
from refold.sandbox.shell.analysis import read_script
from refold.sandbox.shell.git_calls import may_destroy_history, prunes_git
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
    "unknownhostexception",
    "unknown host",
    "all attempts to connect to",
    "client error (connect)",
    "network was disabled",
    "network connectivity is disabled",
)
NO_SERVER = ("connection refused", "econnrefused", "connect to server", "cannot connect to")
NO_LOGIN = lazy_regex(
    r"host key verification failed|permission denied \(publickey|could not read (username|password)"
    r"|(gpg|ssh-keygen) failed to sign|couldn't (load public key|get agent socket)"
)
PRECHECK = lazy_regex(
    r"refold's sandbox refused `git .* it would have to write (/.+?)(?:, | and \d)"
)
CALL_AGAIN = "If the command needs that, call exec_command again with"
RETRY = CALL_AGAIN + " `{}: true` and a reason."
LAST_LINES = 10
TAIL_BYTES = 16_384
NAMES_SHOWN = 3
_HOST = lazy_regex(
    r"(?:resolve host(?:name)?:?|eai_again|lookup|unknown host|connect to|host=')\s*"
    r"((?:[a-z\d-]+\.)+[a-z]{2,})\b|https?://(?:[^\s/@]*@)?((?:[a-z\d-]+\.)+[a-z]{2,})\b"
)
_PATH = lazy_regex(r"""(?<![\w./~-])((?:/|\.\./|\.git/)[^\s:'"`‘’,()\0]+)""")
_GIT_SETTINGS = lazy_regex(r"/(hooks(/|$)|config(\.lock)?$)")


class Adviser:
    """Writes the notes on one command.

    `repairs` is the sandbox's list of the repairs that no note has told yet. `denied` returns the
    paths that the command could not write, where the recorder knows them. `allow_git` gives later
    runs of the same command write access to .git.
    """

    def __init__(
        self,
        command: str,
        workdir: Path,
        confinement: Confinement,
        git: GitAccess,
        policy: Policy,
        *,
        repairs: list[str],
        denied: Callable[[], Sequence[str]],
        allow_git: Callable[[], object],
        brokered: bool,
    ) -> None:
        self.refused: list[str] = []  # The proxy adds the hosts that it turns down.
        self.failures: list[str] = []  # It also adds the errors of the user's own proxy.
        self._command, self._workdir = command, workdir
        self._confinement, self._git, self._policy = confinement, git, policy
        self._repairs, self._denied, self._allow_git = repairs, denied, allow_git
        self._brokered = brokered
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]

    def explain(self, job: Process, ended: Exit) -> Exit:
        """Return `ended` with the notes that it does not have yet."""
        blocked = ended.blocked or bool(self.refused)
        notes = [*self._repairs, *self._proxy_notes()]
        if self._repairs and any(map(prunes_git, read_script(self._command).parts)):
            notes.append(RETRY.format("outside_sandbox"))
            blocked = True
        if calls_apply_patch(self._command):
            notes.append(PATCH_ALONE)
        # A failure has the exit code 0 in `npm install | tail` and in `git switch x; git status`.
        may_have_failed = ended.code or re.search(r"[|;\n]|\bgit\b", self._command)
        if may_have_failed and not job.stopped and (causes := self._causes(bool(ended.code))):
            notes += causes
            blocked = True
        self._repairs.clear()
        new = (note for note in notes if note not in ended.notes)
        return replace(ended, notes=(*ended.notes, *new), blocked=blocked)

    def so_far(self) -> list[str]:
        """Return the notes on a command that is still running, such as a server."""
        return [*self._proxy_notes(), *self._causes(has_failed=False)]

    def _proxy_notes(self) -> Iterator[str]:
        if names := list(dict.fromkeys(self.refused))[:5]:
            yield (
                f"The sandbox refused a connection to {', '.join(names)}. The user can pass "
                f"{_host_flags(names)}. {RETRY.format('network')}"
            )
        for failure in list(dict.fromkeys(self.failures))[:NAMES_SHOWN]:
            yield f"{failure}."

    def _causes(self, has_failed: bool) -> list[str]:
        """Return a note on what the sandbox did to the command, judging by its last output."""
        if self._confinement.backend == UNCONFINED:
            return []
        whole = self._tail.decode(errors="replace")
        # Many programs try to write somewhere and do without, so a denial counts if it is reported.
        denied = [Path(path) for path in self._denied() if not path.startswith(("/dev/", "/proc/"))]
        reported = [path for path in denied if "/".join(path.parts[-2:]) in whole]
        said = whole if has_failed else _sure_signs(whole)
        refusal = PRECHECK.search(whole)
        if not (said or reported or refusal):
            return []
        text = said.lower()
        signs = (*DENIED, REFUSED) if self._confinement.backend == "seatbelt" else DENIED
        denials = "\n".join(
            line for line in said.splitlines() if any(sign in line.lower() for sign in signs)
        )
        if login := NO_LOGIN.search(text):
            return [_login_note(login[0], self._policy)]
        if refusal:
            return [self._precheck_note(Path(refusal[1]))]
        paths = reported or self._paths_in(denials) or (denied if denials else [])
        if self._is_git_write(paths):
            self._allow_git()
            return [
                "The sandbox kept .git read-only, because no git call was visible in the command. "
                "Run exactly the same command again, and it can write .git. Its earlier steps have "
                "run, so first take back any that must not happen twice."
            ]
        notes = [*self._files(text, denials.lower(), paths), *self._host_tmp(said)]
        offline = list(self._network(text))
        if self._confinement.backend == "landlock" and re.search("out of pty dev|/dev/ptmx", text):
            notes.append("The sandbox lets no command open a terminal here. bubblewrap would.")
        if REFUSED in text and not (notes or offline):
            notes.append("This may be the sandbox: it refuses root's privileges and some sockets.")
        only_offline = not (notes or self._policy.network or re.search(r"\.sock\b|unix:", text))
        needed = "network" if only_offline else "outside_sandbox"
        note = " ".join([*notes, *offline])
        if note and not any(CALL_AGAIN in each for each in notes):
            note += f" {RETRY.format(needed)}"
        return [note] if note else []

    def _paths_in(self, denials: str) -> list[Path]:
        """Return the paths in error messages that commands cannot write."""
        policy = self._policy
        allowed = (*policy.writable, policy.temp, *policy.caches)
        lines = denials.splitlines()
        if self._confinement.backend == "bubblewrap":  # It never refuses a write in those words.
            lines = [line for line in lines if DENIED[1] not in line.lower()]
        # A line such as "/bin/sh: cannot create /x: ..." starts with the program.
        last = (found[-1] for line in lines if (found := _PATH.findall(line)))
        paths = dict.fromkeys(Path(os.path.normpath(self._workdir / name)) for name in last)
        return [p for p in paths if innermost(p, (*allowed, *policy.read_only)) not in allowed]

    def _is_git_write(self, paths: Sequence[Path]) -> bool:
        """Return whether a script tried an everyday git call, which the command did not show."""
        inside = [str(path) for path in paths if innermost(path, self._git.folders)]
        return (
            self._confinement.mode != "read-only"
            and not self._git.plain
            and any(path.endswith(".lock") for path in inside)
            and not any(map(_GIT_SETTINGS.search, inside))
            and not may_destroy_history(self._command)
        )

    def _precheck_note(self, path: Path) -> str:
        note = f"The sandbox does not let git write {path}."
        if innermost(path, self._policy.writable):
            return f"{note} {RETRY.format('outside_sandbox')}"
        return f"{note} {self._how_to_allow(innermost(path, self._git.tops) or path)}"

    def _how_to_allow(self, path: Path) -> str:
        """Say how the user and the model can make a path outside the workspace writable."""
        # A program that writes one file of a monorepo will soon write another.
        folder = innermost(path, self._git.tops) or path
        folder = next(filter(os.path.isdir, (folder, *folder.parents)))
        if not any(folder in secret.parents for secret in self._policy.hidden):
            retry = f"{CALL_AGAIN} `writable: {json.dumps([str(folder)])}` and a reason."
            return f"The user can allow it with --writable {shlex.quote(str(folder))}. {retry}"
        # That would be too much, as the home folder is.
        folder = folder.joinpath(*path.relative_to(folder).parts[:1])
        create = "" if os.path.exists(folder) else ", once that exists"
        allow = f"The user can allow it with --writable {shlex.quote(str(folder))}{create}."
        return f"{allow} {RETRY.format('outside_sandbox')}"

    def _files(self, text: str, denials: str, paths: Sequence[Path]) -> Iterator[str]:
        policy = self._policy
        names = set(re.split(r"[\s/:'\"]", denials))
        hidden = [
            path
            for path in policy.hidden
            # A hidden folder can look empty, rather than closed.
            if (path.name.lower() in names or f"{path}/".lower() in text)
            and path not in policy.temp.parents
        ]
        listed = ", ".join(map(str, paths[:NAMES_SHOWN]))
        # A pattern may hide files of the same name elsewhere. The model must not learn where.
        hidden.sort(key=lambda path: not path.is_relative_to(policy.workspace))
        if path := next(filter(os.path.exists, hidden), None):
            is_known = path.is_relative_to(policy.workspace) or str(path).lower() in text
            yield f"The sandbox hides {path if is_known else path.name} from commands."
        elif not denials and not paths:
            return
        elif self._confinement.mode == "read-only":
            yield (
                "The sandbox is read-only: commands can write only $TMPDIR. "
                "The user can change that with --sandbox workspace-write."
            )
        elif policy.file_overrides and ".env" in names:
            yield (
                "The sandbox shows .env without the user's provider key, and read-only so that the "
                "key is not lost. Change it with apply_patch."
            )
        elif re.search(r"\.git\b", denials) or any(innermost(p, self._git.folders) for p in paths):
            yield (
                f"The sandbox protects {listed or '.git'}. Everyday git calls work, but it never "
                "allows pruning or changing git's hooks or config; `git -c NAME=VALUE ...` works."
            )
        elif ruled := next((p for p in paths if innermost(p, policy.unwritable)), None):
            yield f"The sandbox keeps {ruled} read-only, because one of the user's rules says so."
        elif self._confinement.backend != "bubblewrap" and any(p.parent == TMP for p in paths):
            yield (
                "The sandbox keeps /tmp read-only here: use $TMPDIR. For a program that insists, "
                "the user can add its folder with --writable DIR."
            )
        elif paths:
            yield (
                f"The sandbox refused a write to {listed}: commands can write only the workspace "
                f"and $TMPDIR. {self._how_to_allow(paths[0])}"
            )
        elif (
            DENIED[0] in denials
            or not self._confinement.recorded
            or self._git.backend == "landlock"
        ):
            yield (
                "This may be the sandbox: commands can write only the workspace and $TMPDIR, and "
                "cannot read credentials. The user can add a folder with --writable DIR."
            )

    def _host_tmp(self, said: str) -> Iterator[str]:
        if self._confinement.backend != "bubblewrap":
            return
        missing = "\n".join(line for line in said.splitlines() if "no such file" in line.lower())
        for name in re.findall(r"(?<![\w/])/tmp/([^\s:'\"\0]+)", missing):
            if os.path.exists(f"/tmp/{name}") and not os.path.lexists(self._policy.temp / name):
                yield f"The sandbox has a /tmp of its own, without the user's /tmp/{name}."
                return

    def _network(self, text: str) -> Iterator[str]:
        policy, backend = self._policy, self._confinement.backend
        lines = "\n".join(line for line in text.splitlines() if any(s in line for s in OFFLINE))
        if lines and not policy.network:
            found = _HOST.findall(lines) or _HOST.findall(text)[-1:]
            hosts = list(dict.fromkeys(map("".join, found)))[:NAMES_SHOWN]
            reach = f", so it could not reach {', '.join(hosts)}" if hosts else ""
            # `format1.needed_network` recognises these two hints by their opening words.
            if not policy.proxy_port:
                flags = _host_flags(hosts or ["HOST"])
                yield f"The sandbox has no network{reach}. The user can pass {flags} or --network."
            elif not self.refused:
                yield f"The sandbox reaches only the allowed hosts, through $HTTPS_PROXY{reach}."
        elif any(sign in text for sign in NO_SERVER):
            if not policy.network:
                yield (
                    "If that server runs outside the sandbox, commands cannot reach it: the host's "
                    "loopback needs --network, and its Unix sockets are always closed."
                )
            elif "sock" in text:
                yield "The host's Unix sockets are closed to the sandbox, even with --network."
        elif REFUSED in text and not (policy.network or self._brokered) and backend in _NO_LOOPBACK:
            fix = _NO_LOOPBACK[backend]
            yield f"This may be the sandbox: here it refuses loopback too, which needs {fix}."


_NO_LOOPBACK = {"landlock": "bubblewrap or --network", "seatbelt": "--network"}


def _sure_signs(output: str) -> str:
    """Return the last lines that report an error, since the command may merely quote one."""
    return "\n".join(filter(_sure_sign().search, output.splitlines()[-LAST_LINES:]))


@cache
def _sure_sign() -> re.Pattern[str]:
    signs = "|".join((DENIED[0], f"{DENIED[1]}$", f"{DENIED[2]}$", *map(re.escape, OFFLINE)))
    return re.compile(rf"[:)\]\w] ({signs})|^({NO_LOGIN.pattern})", re.IGNORECASE)


def _host_flags(hosts: Sequence[str]) -> str:
    return " ".join(f"--allow-host {name}" for name in hosts)


def _login_note(error: str, policy: Policy) -> str:
    if "could not read" in error:
        what = "git's stored credentials and the system's keyring"
    else:
        what = "~/.ssh, the signing keys, and the SSH and GPG agents"
    even = ", even with the network" if policy.network else ""
    return f"The sandbox hides {what} from commands{even}. {RETRY.format('outside_sandbox')}"
