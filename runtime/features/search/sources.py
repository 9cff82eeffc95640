"""Decide which of a project's files are searched, and find those that have changed."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from refold.events.errors import UsageError
from refold.events.secrets.patterns import is_env_file
from refold.runtime.features.search.progress import Progress
from refold.sandbox.browse import Bounds, Unreadable, open_text
from refold.sandbox.exec.paths import CREDENTIALS
from refold.sandbox.files.safe_read import is_stable, stamp_of
from refold.sandbox.git.ignores import Ignores

MAX_PATHS = 200_000
MAX_FILE_BYTES = 2**20
UNSTABLE = 0  # The stamp of a file so new that another write might not change its stamp.
_LONG_LINE_CHARS = 1000
_PROSE = (".md", ".markdown", ".mdx", ".rst", ".txt", ".adoc", ".tex")
_SECRET = re.compile(
    rf"(^|/)({'|'.join(map(re.escape, CREDENTIALS))}|\.npmrc|\.htpasswd|\.dev\.vars"
    r"|id_(rsa|dsa|ecdsa|ed25519)|\.?(secrets?|credentials)(\.(json|ya?ml|toml|ini|txt))?"
    r"|[^/]*\.(pem|key|p12|pfx|tfvars|tfstate(\.backup)?))$",
    re.IGNORECASE,
)
_GENERATED = re.compile(r"([.-]min\.(m?js|css)|\.(map|lock|svg)|-lock\.(json|yaml)|go\.sum)$")


class SourceScan(Ignores):
    """One walk over the project's files. Paths are relative to the project.

    Matching ignore rules costs far more than the walk. So a path's stamp covers the rules too, and
    a path whose stamp is `known` from an earlier scan is not matched again.
    """

    def __init__(self, bounds: Bounds, known: Mapping[str, int], progress: Progress) -> None:
        self._root, self._known = bounds.roots[0], known
        super().__init__(self._root)
        self.stamps: dict[str, int] = {}  # For every file and folder that is not left out.
        self.changed: dict[str, bool] = {}  # The changed paths, and whether to read each.
        for _ in bounds.names(self._root, "", self, lambda: progress("listing files")):
            if len(self.stamps) > MAX_PATHS:
                raise UsageError(
                    f"{self._root} has over {MAX_PATHS:,} files and folders, too many to index. "
                    "Work in a folder below it, or add some to .gitignore"
                )

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        try:
            status = os.lstat(f"{self._root}/{path}")
        except OSError:
            return True
        stamp = hash((stamp_of(status), self.fingerprint))
        if self._known.get(path) != stamp:
            if super().ignores(path, is_folder=is_folder) or _is_secret(path, is_folder):
                return True
            is_small = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES
            self.changed[path] = is_small and not _GENERATED.search(path)
            stamp = stamp if is_stable(status) else UNSTABLE
        self.stamps[path] = stamp
        return False


def text_of(path: Path) -> str:
    """Return a file's text, or "" if it is binary, minified or unreadable."""
    with suppress(Unreadable), open_text(path) as text:
        lines = text.lines()
        in_long_lines = sum(len(line) for line in lines if len(line) > _LONG_LINE_CHARS)
        size = sum(map(len, lines))
        is_minified = in_long_lines > size / 2
        if path.suffix in _PROSE or (size <= MAX_FILE_BYTES and not is_minified):
            return "\n".join(lines)
    return ""


def _is_secret(path: str, is_folder: bool) -> bool:
    if is_folder and not path.rpartition("/")[2].startswith("."):
        return False  # A package called `credentials` is code.
    return is_env_file(path) or bool(_SECRET.search(path))
