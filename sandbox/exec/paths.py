"""Turns the paths that an Access names into real ones, for commands and file tools alike."""

import glob
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from refold.events.access import Access
from refold.sandbox.exec.policy import SandboxUnavailable, innermost

if TYPE_CHECKING:
    from refold.sandbox.exec.hidden_patterns import PatternSearch

CREDENTIALS = (
    ".ssh",
    ".aws",
    ".azure",
    ".oci",
    ".kube",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".docker/config.json",
    ".git-credentials",
    ".gnupg/private-keys-v1.d",
    ".netrc",
    ".pgpass",
    ".vault-token",
    ".claude/.credentials.json",
    ".claude.json",
    ".codex/auth.json",
    ".codex/.credentials.json",
    ".pi/agent/auth.json",
    ".dscode/auth.json",
    ".local/share/opencode/auth.json",
    ".local/share/keyrings",
    ".pypirc",
    "Library/Keychains",
)
CREDENTIAL_VARIABLES = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AZURE_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
_IN_MOVED_FOLDERS = {
    "CLAUDE_CONFIG_DIR": (".credentials.json", ".claude.json"),
    "CODEX_HOME": ("auth.json", ".credentials.json"),
    "DSCODE_HOME": ("auth.json",),
    "PI_CODING_AGENT_DIR": ("auth.json",),
}


class Paths:
    def __init__(self, workspace: Path, home: Path, environment: Mapping[str, str]) -> None:
        self.workspace, self.home = _real(workspace), _real(home)
        self._environment = environment
        self._targets: dict[str, set[Path]] = {}

    def hidden(self, access: Access) -> tuple[Path, ...]:
        """Return every path to hide, whether or not it exists yet."""
        return (*self._credentials, *sorted(self.named(access.hidden) - {*self._credentials}))

    def named(self, names: Sequence[str], *, outside: bool = True) -> set[Path]:
        """Return the real paths that names and patterns mean.

        Without `outside`, patterns are only looked for in the workspace.
        """
        search = self._search(names)
        # A name such as app/[id] may be meant as it is written.
        plain = (n for n in names if not glob.has_magic(n) or os.path.lexists(self.spelled(n)))
        found = {path for name in plain for path in self.targets(name)}
        return found | search.found(outside=outside) if search else found

    def refresh(self, names: Sequence[str], command: str = "", workdir: Path = Path()) -> None:
        """Look for new matches of the patterns: in the workspace, and among a command's words."""
        if search := self._search(names):
            from refold.sandbox.exec.hidden_patterns import paths_in

            search.refresh(paths_in(command, self.workspace / workdir, str(self.spelled("~"))))

    def searched_by(self, names: Sequence[str], command: str, workdir: Path) -> tuple[Path, ...]:
        """Return the matches among dependencies that a command's recursive searches would read."""
        if not (search := self._search(names)):
            return ()
        from refold.sandbox.shell.searches import searches_in

        search.found()
        found: set[Path] = set()
        for each in set(searches_in(command, self.workspace / workdir, str(self.spelled("~")))):
            found |= search.reached_by(each.folder, reads_ignored=each.reads_ignored)
        return tuple(sorted(found))

    def _search(self, names: Sequence[str]) -> "PatternSearch | None":
        if not (patterns := [name for name in names if glob.has_magic(name)]):
            return None
        from refold.sandbox.exec.hidden_patterns import search_for

        return search_for(self.workspace, tuple(map(self._absolute_pattern, patterns)))

    def _absolute_pattern(self, name: str) -> str:
        """A pattern without a folder, such as `*.pem`, matches at any depth of the workspace."""
        first, slash, rest = name.partition("/")
        base = _real(self.spelled("~")) if first == "~" else self.workspace
        rest = rest if first == "~" else name if slash else f"**/{name}"
        return os.path.normpath(os.path.join(glob.escape(str(base)), rest))

    def targets(self, name: str) -> list[Path]:
        """Return all that a name has ever resolved to, so that removing a link reveals nothing."""
        known = self._targets.setdefault(name, set())
        known.add(_real(self.spelled(name)))
        return sorted(known)

    def is_hidden(self, path: Path, access: Access) -> bool:
        real, workspace = _comparable(_real(self.workspace / path)), _comparable(self.workspace)
        search = self._search(access.hidden)
        if search and search.match(_real(self.workspace / path)):
            return True
        hider = innermost(real, map(_comparable, self.hidden(access)))
        # A workspace may itself lie in a hidden folder, as a subagent's does.
        return hider is not None and not (
            real.is_relative_to(workspace) and hider in workspace.parents
        )

    def writable(self, access: Access) -> tuple[Path, ...]:
        """Return the workspace, then the extra writable folders that exist and are not hidden."""
        if access.sandbox == "read-only":
            return ()
        spelled = {path: _real(path) for path in map(self.spelled, access.writable)}
        for path, real in spelled.items():
            others = [self.workspace, *(each for each in spelled.values() if each != real)]
            links = filter(os.path.islink, (path, *path.parents))
            if not innermost(real, others) and any(
                innermost(_real(link.parent), others) for link in links
            ):
                raise SandboxUnavailable(
                    f"commands are refused: {path} cannot be made writable, as it goes through a "
                    f"link that a command could have made. If you mean {real}, name that"
                )
        extra = {
            real
            for real in spelled.values()
            if os.path.exists(real)
            and not real.is_relative_to(self.workspace)
            and not self.is_hidden(real, access)
        }
        return (self.workspace, *sorted(extra))

    @cached_property
    def _credentials(self) -> tuple[Path, ...]:
        user_homes = {os.path.expanduser("~"), self._environment.get("HOME", "")}
        paths = [self.home, *(Path(folder, name) for folder in user_homes for name in CREDENTIALS)]
        paths += [Path(self._environment.get(name, "")) for name in CREDENTIAL_VARIABLES]
        for variable, names in _IN_MOVED_FOLDERS.items():
            if folder := self._environment.get(variable):
                paths += (self.spelled(folder) / name for name in names)
        real = {_real(path) for path in paths if path.is_absolute()}
        return tuple(sorted(path for path in real if not path.is_relative_to("/dev/null")))

    def spelled(self, name: str) -> Path:
        if "\0" in name:
            raise SandboxUnavailable(f"commands are refused: {name!r} is not a path")
        if name.partition("/")[0] == "~" and "HOME" in self._environment:
            name = self._environment["HOME"] + name[1:]
        return self.workspace / os.path.expanduser(name)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _comparable(path: Path) -> Path:
    """Normalise a path for comparison. On a Mac, ~/.SSH is the same as ~/.ssh."""
    return Path(str(path).casefold()) if sys.platform == "darwin" else path
