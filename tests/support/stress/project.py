"""The project that is worked on, and the oracle, which never reads refold's log.

    board       a line for the user and one for each session
    notes/      the user's own
    sN/         session N's: bulk/ and odd/ for commands, src/ for patches, team/ for subagents
    .stage/     ignored. Commands write here and then rename, so a torn file is never theirs

Each other file is a stamp and then BODY. Each command first adds its stamp to `marks`.
"""

import itertools
import os
import subprocess
from collections import Counter
from pathlib import Path

from support.user import User

LINES = 1100  # More than a page, so that a write can be cut short.
BODY = "".join(f"{number}\n" for number in range(1, LINES + 1))
START = "start"


class Project:
    def __init__(self, folder, backend, *, sessions=1, width=100, prepare=lambda user: None):
        self.user, self.width = User(folder / "disk"), width
        self.path, self.temp = self.user.project, self.user.root / "tmp"
        self.marks = folder / "marks" / "marks"
        self.temp.mkdir()
        prepare(self.user)
        for each in (self.marks.parent, self.user.home, self.temp):
            each.mkdir(parents=True, exist_ok=True)
        self.marks.touch()
        self.user.env |= {"REFOLD_SANDBOX_BACKEND": backend, "TMPDIR": str(self.temp)}
        (self.user.home / "config.toml").write_text(f'writable = ["{self.marks.parent}"]\n')
        self._stamps, self._numbers = {START}, itertools.count()
        self.owners = ["user", *(f"s{number}" for number in range(sessions))]
        self._fill()
        self.expected = self.files()  # The start, and from then on the user's edits.

    def _fill(self):
        names = [f"notes/{number}" for number in range(3)]
        for owner in self.owners[1:]:
            names += [f"{owner}/bulk/{a}/{b}" for a in range(2) for b in range(self.width)]
            names += [f"{owner}/src/{number}" for number in range(self.width // 3)]
            names += [f"{owner}/{name}" for name in ("src/moved", "odd/tool", "odd/d-start/file")]
        for name in names:
            self.user.write(name, f"{START}\n{BODY}")
        self.user.write("board", self._board(dict.fromkeys(self.owners, START)))
        self.user.write(".gitignore", ".stage/\n")
        self.user.write(".stage/keep", "")
        self.git("init", "-q")
        for setting in ("user.name Test", "user.email test@example.com", "maintenance.auto false"):
            self.git("config", *setting.split())
        self.git("add", "-A")
        self.git("commit", "-qm", START)

    def run(self, *arguments):
        """Never forked from the suite's warm process, which would be found to be left running."""
        return self.user.run(*arguments, stdin=subprocess.DEVNULL)

    def git(self, *arguments):
        options = {"cwd": self.path, "env": self.user.env, "capture_output": True, "text": True}
        run = subprocess.run(["git", *arguments], **options)
        assert run.returncode == 0, f"git {arguments[0]}: {run.stdout}{run.stderr}"
        return run.stdout

    def stamp(self, owner):
        self._stamps.add(stamp := f"{owner}-{next(self._numbers)}")
        return stamp

    def stamp_in(self, name):
        return self.user.read(name).partition("\n")[0]

    def board(self):
        lines = self.user.read("board").splitlines()
        return dict(line.split("=") for line in lines if "=" in line)

    def _board(self, stamps):
        return "".join(f"{owner}={stamps.get(owner)}\n1\n2\n3\n" for owner in self.owners)

    def edit_as_user(self, generator, *, board):
        stamp, name = self.stamp("user"), f"notes/{generator.randrange(5)}"
        self.user.write(name, f"{stamp}\n{BODY}")
        self.expected[name] = _entry(self.path / name)
        if board:
            self.user.write("board", self._board(self.board() | {"user": stamp}))
            at_start = self._board(dict.fromkeys(self.owners, START) | {"user": stamp})
            self.expected["board"] = self.expected["board"][0], at_start

    def files(self, top=""):
        found = {}
        for parent, folders, names in os.walk(self.path / top):
            folders[:] = set(folders) - {".git", ".stage"}
            inside = os.path.relpath(parent, self.path)
            for name in (*folders, *names):
                found[os.path.normpath(f"{inside}/{name}")] = _entry(f"{parent}/{name}")
        return found

    def share_of(self, owner):
        return self.files(owner) | {"board": self.board()[owner]}

    def check_whole(self):
        """Check what must always hold, even between a kill and the recovery."""
        files = self.files()
        for name, (_, content) in files.items():
            is_draft = any(part.startswith(".") for part in Path(name).parts)
            if isinstance(content, str) and not is_draft and name != "board":
                stamp, _, body = content.partition("\n")
                assert stamp in self._stamps and body == BODY, f"{name} is torn: {content[:40]!r}"
        board = self.board()
        assert files["board"][1] == self._board(board), "the board is torn"
        assert self.expected["board"][1].startswith(f"user={board['user']}\n"), "an edit is lost"
        for name, entry in self.expected.items():
            if name.startswith("notes/"):
                assert files.get(name) == entry, f"the user's {name} is lost"
            elif Path(name).name.isdigit():  # Nothing moves or deletes these.
                assert name in files, f"{name} is missing"
        ran = Counter(self.marks.read_text().split())
        assert max(ran.values(), default=1) == 1, f"a command ran twice: {ran.most_common(1)}"

    def check_recovered(self, owner):
        """Check what must hold after the session has recovered."""
        names = [f"{owner}/src/{name}" for name in os.listdir(self.path / owner / "src")]
        assert not [name for name in names if "/." in name], f"staging files are left: {names}"
        assert len(set(map(self.stamp_in, names))) == 1, "half a patch"

    def check_nothing_left(self):
        assert not (left := list(self.path.rglob(".refold*"))), f"staging files are left: {left}"
        left = [path for path in self.temp.iterdir() if not _is_pythons_probe(path)]
        assert not left, f"temporary files are left: {left}"
        links = (path for path in Path("/tmp").glob("refold-*") if path.is_symlink())
        left = [link for link in links if link.resolve().is_relative_to(self.user.root)]
        assert not left, f"links are left: {left}"
        assert not (left := list(self.path.glob(".git/**/*.lock"))), f"git is locked: {left}"
        self.git("fsck", "--no-dangling")
        commits = self.git("log", "--format=%s").split()
        assert len(set(commits)) == len(commits) and commits[-1] == START, commits

    def check_git_is_at_the_start(self):
        assert (commits := self.git("log", "--format=%s").split()) == [START], commits
        assert not (staged := self.git("diff", "--cached", "--name-only")), f"staged: {staged}"
        assert not (left := list(self.path.glob(".git/refold*"))), f"drafts are left: {left}"


def check_same(found, expected, claim):
    names = sorted(name for name in found | expected if found.get(name) != expected.get(name))
    shown = {name: (str(found.get(name))[:50], str(expected.get(name))[:50]) for name in names[:5]}
    assert not names, f"{claim}, but {len(names)} paths differ (found, expected): {shown}"


def _entry(path):
    mode = os.lstat(path).st_mode
    if os.path.islink(path):
        return mode, Path(os.readlink(path))
    if os.path.isdir(path):
        return mode, None
    with open(path) as file:
        return mode, file.read()


def _is_pythons_probe(path):
    """`tempfile` tries the folder with a tiny file that has no prefix. A kill can fall there."""
    return len(path.name) == 8 and path.is_file() and path.stat().st_size <= 4
