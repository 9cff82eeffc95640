"""Restore what a command destroyed in a .git folder, and remove hooks or config that it added.

The user may run git while a command does, and the two cannot be told apart. So a change that loses
nothing is kept: new objects and refs, and a move that the reflog records. Anything that is replaced
is set aside and never deleted. If only background jobs ran, a change is most likely the user's, so
git's own changes to refs are kept, and so are harmless settings.
"""

import filecmp
import hashlib
import os
import re
import shutil
import time
from collections.abc import Collection, Set
from contextlib import suppress
from pathlib import Path

from refold.sandbox.files.remove import remove, unlock
from refold.sandbox.git.repository import CONFIG_ENTRIES, parse_packed_refs

INNER_GITDIR = re.compile(r"((?:modules|worktrees)/(?!.*/(?:logs|refs)/).+/)HEAD")
REFS = re.compile(r"refs/|reftable/|HEAD$|packed-refs$")
GUARDED = (*CONFIG_ENTRIES, "objects/info/alternates", "info/attributes")
ESSENTIAL = ("objects", "refs", "index", "packed-refs", "shallow")
NAMES_SHOWN = 8
REF_VALUE = re.compile(rb"[0-9a-f]{40}|[0-9a-f]{64}|ref: refs/\S+")
_OBJECT = re.compile(r"(^|/)objects/(pack/(pack|loose)-\w+\.\w+|(\w\w/){1,2}[0-9a-f]{38,64})$")
_PACKED_LINE = re.compile(rb"#.*|\^[0-9a-f]+|[0-9a-f]{40,64} refs/\S+")
# By section: the settings that neither run a program nor change where the user's work is sent.
_HARMLESS_SETTINGS = {
    rb'\[branch "[^"\\]+"\]': (
        rb"(push)?remote *= *(\.|[\w-]+)|(merge|rebase|[\w-]+-base) *=[^\\]*"
    ),
    rb'\[submodule( "[^"\\]+")?\]': rb"(url|active) *=[^\\]*",  # The URL is that of .gitmodules.
    rb'\[lfs( "[^"\\]+")?\]': rb"(repositoryformatversion|access|locksverify) *= *\w+",
    rb"\[user\]": rb"(name|email) *=[^\\]*",
    rb"\[(pull|push|fetch)\]": rb"(rebase|ff|default|autosetupremote|prune) *= *\w+",
}


class Repair:
    """Repairs one .git folder, or a .git file that points to one. Names are paths within it."""

    def __init__(self, root: Path, copy: Path, top: Path, set_aside: Path) -> None:
        self._root, self._copy = root, copy
        self._top = top  # No command could have replaced this folder, or one above it.
        self._label = str(root.relative_to(top)) if root != top else str(root)
        self._set_aside = set_aside / str(time.time_ns())
        self._kept: Collection[str] = ()
        self._spared: Set[str] = set()
        self._shared = self._configures = False
        self.restored: list[str] = []
        self.removed: list[str] = []
        self._moves: list[str] = []

    def reach_root(self) -> None:
        """Recreate the folders above the root, if a command removed or replaced them."""
        self._make_parents(self._root)

    def run(
        self,
        *,
        kept: Collection[str],
        touched: Set[str],
        spared: Set[str],
        plain: bool,
        shared: bool,
        configures: bool,
    ) -> list[str]:
        """Repair the root, and return notes on what was done.

        `kept` are the names in the backup, `touched` those that may differ from it, and `spared`
        those that changed after the command ended. GitAccess explains the other arguments.
        """
        self._kept, self._spared, self._shared = kept, spared, shared
        self._configures = configures
        if "" not in kept:
            return []
        if self._differs("") and "" not in spared:
            self._put_back("")
        if _kind(self._copy) == _kind(self._root) == "folder":
            lost = [n for n in touched if is_object(n) and n in kept and self._damaged(n)]
            for name in lost:
                self._put_back(name)
            inner = [match[1] for name in kept if (match := INNER_GITDIR.fullmatch(name))]
            for gitdir in ("", *inner):
                deeper = tuple(each for each in inner if len(each) > len(gitdir))
                own = (n for n in touched if n.startswith(gitdir) and not n.startswith(deeper))
                names = sorted(name.removeprefix(gitdir) for name in own)
                if names and not self._is_removed_worktree(gitdir):
                    self._repair(gitdir, names, plain=plain, objects_lost=bool(lost))
        return self._notes()

    def _repair(self, gitdir: str, touched: list[str], *, plain: bool, objects_lost: bool) -> None:
        """Repair one git folder: the root (""), or a submodule's or a worktree's inside it."""
        headless = not REF_VALUE.fullmatch(self._live(gitdir + "HEAD").strip())
        refless = gitdir + "refs" in self._kept and self._is_invalid(gitdir, "refs")
        is_broken = headless or refless or objects_lost
        plain = plain and not is_broken  # git alone would not leave such damage.
        by_git = plain or (self._shared and not is_broken)
        for name in touched:
            guarded = any(name == each or name.startswith(each + "/") for each in GUARDED)
            essential = name in ESSENTIAL and gitdir + name in self._kept
            may_change = name == "config" and (self._shared or self._configures)
            if may_change and self._is_harmless(gitdir + name):
                continue
            if name == "gitdir" and self._configures and self._is_linked(gitdir):
                continue
            if (guarded and self._damaged(gitdir + name)) or (
                essential and self._is_invalid(gitdir, name)
            ):
                self._put_back(gitdir + name)

        if gitdir + "reftable/tables.list" in self._kept:
            rewound = self._repair_reftable(gitdir, touched, is_broken)
        else:
            rewound = self._repair_refs(gitdir, plain, by_git, is_broken)
        for name in touched:
            if gitdir + name not in self._kept or name.endswith(".lock"):
                continue
            if name.startswith("logs/") and not by_git and not rewound:
                self._repair_reflog(gitdir + name)
            elif (headless or rewound) and not REFS.match(name) and self._damaged(gitdir + name):
                self._put_back(gitdir + name)  # The index, a rebase under way, and the like.

    def _is_harmless(self, name: str) -> bool:
        before, now = _read(self._copy / name), self._live(name)
        if name.startswith("modules/"):
            before, now = (self._without_work_tree(name, each) for each in (before, now))
        return bool(now) and _unsafe_settings(before) == _unsafe_settings(now)

    def _without_work_tree(self, name: str, content: bytes) -> bytes:
        """Drop the line that says where a submodule is checked out, if that is in the project."""

        def drop(line: re.Match[bytes]) -> bytes:
            place = Path(os.path.realpath((self._root / name).parent / os.fsdecode(line[1])))
            return b"" if self._root.parent in place.parents else line[0]

        return re.sub(rb"(?m)^\tworktree = (\.\./[^\\\n\0;#\"]*)\n", drop, content)

    def _is_linked(self, gitdir: str) -> bool:
        """Return whether a linked worktree points back to its git folder, as after a move."""
        pointer = Path(os.fsdecode(self._live(gitdir + "gitdir").strip().replace(b"\0", b"")))
        return _read(pointer).strip() == b"gitdir: " + bytes(self._root / gitdir)

    def _is_removed_worktree(self, gitdir: str) -> bool:
        """Return whether `git worktree remove` or `prune` took a worktree and its git folder."""
        if not (self._configures and gitdir.startswith("worktrees/")) or self._kind_now(
            gitdir[:-1]
        ):
            return False
        pointer = os.fsdecode(_read(self._copy / gitdir / "gitdir").strip())
        return self._kind_now("HEAD") == "file" and not os.path.lexists(pointer)

    def _is_invalid(self, gitdir: str, name: str) -> bool:
        """Return whether an entry is in a state that git would never leave it in."""
        if self._kind_now(gitdir + name) != _kind(self._copy / gitdir / name):
            return True
        if name == "packed-refs":
            return not is_sound_packed_refs(self._live(gitdir + name))
        return name == "index" and not is_sound_index(self._live(gitdir + name))

    def _repair_refs(self, gitdir: str, plain: bool, by_git: bool, is_broken: bool) -> bool:
        """Restore lost refs. Return whether the checked-out commit had to be set back."""
        before = parse_packed_refs(_read(self._copy / gitdir / "packed-refs"))
        packed_now = parse_packed_refs(self._live(gitdir + "packed-refs"))
        inside = (name.removeprefix(gitdir) for name in self._kept if name.startswith(gitdir))
        loose = [name for name in inside if name.startswith("refs/") and not name.endswith(".lock")]
        for name in ("HEAD", *loose):
            value = _read(self._copy / gitdir / name).strip()
            if REF_VALUE.fullmatch(value):
                before[name] = value
        rewound = False
        for name, old in before.items():
            is_loose = self._kind_now(gitdir + name) in ("file", "link")
            new = self._live(gitdir + name).strip() if is_loose else packed_now.get(name)
            if new == old:
                continue
            log = f"{gitdir}logs/{name}"
            if new is None:
                stays = by_git and not self._kind_now(log)  # git deletes the two together.
            else:
                stays = bool(REF_VALUE.fullmatch(new)) and (
                    by_git
                    or gitdir + (name if is_loose else "packed-refs") in self._spared
                    or self._records_move(log, new)
                    or (log not in self._kept and not is_broken)
                )
            if not stays:
                self._write(gitdir + name, old + b"\n")
                rewound |= name == "HEAD" or os.fsencode(f"ref: {name}") == before.get("HEAD")
            if new and not plain and REF_VALUE.fullmatch(new):
                was, now = os.fsdecode(old), os.fsdecode(new)
                move = f"moved from {was} to {now}" if stays else f"is back at {was}, from {now}"
                self._moves.append(f"{gitdir}{name} {move}")
            elif stays and not plain:
                self._moves.append(f"{gitdir}{name} was deleted, at {os.fsdecode(old)}")
        return rewound

    def _records_move(self, log: str, value: bytes) -> bool:
        """Return whether the reflog leads from a ref's old value to its new one."""
        before = _read(self._copy / log).splitlines()
        known = set(before)
        added = [line.split()[:2] for line in self._live(log).splitlines() if line not in known]
        if not before or not added:
            return False
        left_old = any(entry[:1] == before[-1].split()[1:2] for entry in added)
        return left_old and (value.startswith(b"ref:") or added[-1][1:] == [value])

    def _repair_reflog(self, name: str) -> None:
        before, now = _read(self._copy / name), self._live(name)
        if not now.startswith(before) and name not in self._spared:
            added = [line for line in now.splitlines(True) if re.match(rb"[0-9a-f]{40}", line)]
            self._write(name, b"".join(dict.fromkeys([*before.splitlines(True), *added])))

    def _repair_reftable(self, gitdir: str, touched: list[str], is_broken: bool) -> bool:
        """Restore all the tables if they are damaged. They are binary, so none is edited."""
        index = gitdir + "reftable/tables.list"
        tables = os.fsdecode(self._live(index)).split()
        whole = tables and all(self._kind_now(f"{gitdir}reftable/{name}") for name in tables)
        if whole and (not is_broken or index in self._spared):
            return False
        for name in touched:
            if REFS.match(name) and gitdir + name in self._kept and self._differs(gitdir + name):
                self._put_back(gitdir + name)
        return True

    def _kind_now(self, name: str) -> str | None:
        """Return the kind of an entry. One behind a symbolic link counts as missing."""
        path = self._root / name
        for _ in range(name.count("/")):
            path = path.parent
            if _kind(path) != "folder":
                return None
        return _kind(self._root / name)

    def _live(self, name: str) -> bytes:
        return _read(self._root / name) if self._kind_now(name) else b""

    def _damaged(self, name: str) -> bool:
        return name not in self._spared and self._differs(name)

    def _differs(self, name: str) -> bool:
        live, copy = self._root / name, self._copy / name
        kind = _kind(copy)
        if kind != self._kind_now(name):
            return True
        if kind == "file":
            filecmp.clear_cache()
            same_mode = live.stat().st_mode == copy.stat().st_mode
            is_same = live.samefile(copy) or filecmp.cmp(live, copy, shallow=False)
            return not (same_mode and is_same)
        return kind == "link" and live.readlink() != copy.readlink()

    def _put_back(self, name: str) -> None:
        live, copy = self._clear(name), self._copy / name
        kind = _kind(copy)
        if kind == "folder":
            live.mkdir()
        elif kind:
            shutil.copy(copy, live, follow_symlinks=False)
        (self.restored if kind else self.removed).append(name)

    def _write(self, name: str, content: bytes) -> None:
        self._clear(name).write_bytes(content)
        self.restored.append(name)

    def _clear(self, name: str) -> Path:
        path = self._root / name
        self._make_parents(path)
        self._move_aside(path)
        return path

    def _make_parents(self, path: Path) -> None:
        """Make real parent folders, so that refold never writes through a command's link."""
        for folder in reversed(path.parents):
            if self._top not in folder.parents:
                continue
            if _kind(folder) == "folder":
                unlock(folder)
            else:
                self._move_aside(folder)
                folder.mkdir()

    def _move_aside(self, path: Path) -> None:
        if _kind(path) in ("file", "folder", "link"):
            place = self._set_aside / path.relative_to(self._top)
            with suppress(PermissionError, shutil.Error):  # The command made it unreadable.
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, place)
        remove(path)

    def _notes(self) -> list[str]:
        notes = []
        objects = sum(map(is_object, self.restored))
        restored = [name or self._label for name in self.restored if not is_object(name)]
        restored.sort(key=lambda name: not name.startswith("refs/"))
        if objects:
            restored.insert(0, "1 object file" if objects == 1 else f"{objects} object files")
        changes = [f"restored {_some(restored)}"] if restored else []
        if self.removed:
            changes.append(f"removed {_some(self.removed)}")
        if changes:
            aside = ""
            if self._set_aside.exists():
                aside = f" What it replaced is in {self._set_aside}."
            notes.append(
                "Commands may not destroy git's history or change its hooks or config. "
                f"In {self._label}, refold {' and '.join(changes)}.{aside}"
            )
        if self._moves:
            notes.append(f"In {self._label}, {_some(self._moves)}.")
        return notes


def is_object(name: str) -> bool:
    return _OBJECT.search(name) is not None


def is_sound_index(content: bytes) -> bool:
    """Check that an index ends in its own hash or in zeros. A careless `sed` can break it."""
    return content.startswith(b"DIRC") and any(
        content[-size:] in (bytes(size), hashlib.new(algorithm, content[:-size]).digest())
        for algorithm, size in (("sha1", 20), ("sha256", 32))
    )


def is_sound_packed_refs(content: bytes) -> bool:
    return all(map(_PACKED_LINE.fullmatch, content.splitlines()))


def _unsafe_settings(content: bytes) -> list[tuple[bytes, bytes]]:
    """Return the lines of a config file that may be unsafe, each with its section."""
    found, section = [], b""
    for line in map(bytes.strip, content.split(b"\n")):
        if line.startswith(b"["):
            section = line
        if line and not _is_harmless(section, line):
            found.append((section, line))
    return found


def _is_harmless(section: bytes, line: bytes) -> bool:
    for header, settings in _HARMLESS_SETTINGS.items():
        if re.fullmatch(header, section):
            return line == section or bool(re.fullmatch(settings, line, re.IGNORECASE))
    return False


def _kind(path: Path) -> str | None:
    if os.path.islink(path):
        return "link"
    if os.path.isdir(path):
        return "folder"
    if os.path.isfile(path):
        return "file"
    return "other" if os.path.exists(path) else None


def _read(path: Path) -> bytes:
    with suppress(OSError):
        if _kind(path) == "file":
            return path.read_bytes()
    return b""


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return os.fsencode(", ".join(names[:NAMES_SHOWN])).decode(errors="replace") + more
