"""Refuses a git call that could update only some of the files that it has to.

When git cannot write a file during a checkout, it warns, moves the branch anyway and exits 0. So a
wrapper runs this first, inside the sandbox, as `python -I -S git_precheck.py LIMITS GIT ARGUMENTS`.
LIMITS is a JSON file with the `writable` and `protected` paths. This is a program and is never
imported. It prevents accidents, and is no security boundary.
"""

import json
import os
import subprocess
import sys

REFUSED = 3
NAMES_SHOWN = 5
GLOBAL_VALUE_OPTIONS = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")
VALUE_OPTIONS = {
    "checkout": "-b -B --orphan",
    "cherry-pick": "-m --mainline -X --strategy-option --strategy",
    "merge": "-m --message -F --file -s --strategy -X --strategy-option",
    "pull": "-s --strategy -X --strategy-option --depth",
    "rebase": "--onto -x --exec -s --strategy -X --strategy-option",
    "restore": "-s --source",
    "revert": "-m --mainline -X --strategy-option --strategy",
    "stash": "-m --message",
    "switch": "-c -C --create --force-create --orphan",
    "worktree": "-b -B --reason",
}


class Call:
    """One call of git. Each method that returns a list names files, from the repository's top."""

    def __init__(self, words: list[str]) -> None:
        at = 1
        while at < len(words) and words[at].startswith("-"):
            at += 2 if words[at] in GLOBAL_VALUE_OPTIONS else 1
        self.git, self.name = words[:at], "".join(words[at : at + 1])
        self.options: dict[str, str] = {}
        self.operands: list[str] = []
        self.paths: list[str] = []  # Those after "--".
        rest = iter(words[at + 1 :])
        for word in rest:
            if word == "--":
                self.paths = list(rest)
            elif word == "-" or not word.startswith("-"):
                self.operands.append("@{-1}" if word == "-" else word)
            elif word.startswith("--"):
                option, _, value = word.partition("=")
                self.options[option] = next(rest, "") if self.takes_value(word) else value
            else:
                for index, letter in enumerate(word[1:], 2):
                    if self.takes_value(f"-{letter}"):
                        self.options[f"-{letter}"] = word[index:] or next(rest, "")
                        break
                    self.options[f"-{letter}"] = ""

    def takes_value(self, option: str) -> bool:
        return option in VALUE_OPTIONS.get(self.name, "").split()

    def has(self, *options: str) -> bool:
        return any(option in self.options for option in options)

    def ask(self, *arguments: str) -> str:
        """Return what git prints, or nothing if it fails. The real call then reports the error."""
        ran = subprocess.run([*self.git, *arguments], capture_output=True, stdin=subprocess.DEVNULL)
        return "" if ran.returncode else os.fsdecode(ran.stdout).removesuffix("\n")

    def commit(self, name: str) -> str:
        """Return the commit with that name, or that of the remote branch that git would guess."""
        found = self.ask("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")
        guess = ("for-each-ref", "--count=1", "--format=%(objectname)", f"refs/remotes/*/{name}")
        return found or self.ask(*guess)

    def names(self, command: str, *arguments: str) -> list[str]:
        options = ("--name-only", "--no-renames", "--no-relative", "--ignore-submodules", "-z")
        return self.ask(command, *options, *arguments).split("\0")

    def diff(self, *arguments: str) -> list[str]:
        return self.names("diff", *arguments)

    def log(self, *revisions: str) -> list[str]:
        return self.names("log", "--format=", "--no-show-signature", *revisions, "--")

    def listed(self, *arguments: str) -> list[str]:
        return self.ask("ls-files", "--full-name", "-z", *arguments).split("\0")

    def files_to_update(self) -> list[str]:
        operands = self.operands
        if self.has("--abort", "--skip"):
            return self.diff("ORIG_HEAD" if self.name == "rebase" else "--cached", "--")
        if self.has("--continue", "--quit", "--dry-run", "--help", "-h"):
            return []
        stashed = self.diff("HEAD", "--") if self.has("--autostash") else []
        match self.name:
            case "checkout" | "switch":
                return self.checkout()
            case "restore" if self.has("-W", "--worktree") or not self.has("-S", "--staged"):
                source = self.options.get("-s") or self.options.get("--source")
                source = source or ("HEAD" if self.has("-S", "--staged") else "")
                return self.diff(*filter(None, [source]), "--", *operands, *self.paths)
            case "reset" if self.has("--hard"):
                return self.diff(*operands[:1] or ["HEAD"], "--")
            case "reset" if self.has("--merge", "--keep"):
                return self.diff("--cached", *operands[:1], "--")
            case "merge":
                return stashed + self.merge(operands or ["@{upstream}"])
            case "rebase":
                return stashed + self.rebase(*operands[:2] or ["@{upstream}"])
            case "pull":
                return stashed + self.pull()
            case "cherry-pick" | "revert":
                return self.log("--no-walk", "-m", *operands)
            case "stash":
                return self.stash()
            case "bisect" if operands[:1] not in (["log"], ["reset"], ["view"]):
                known = self.ask("for-each-ref", "--format=%(objectname)", "refs/bisect").split()
                ends = ["HEAD", *known, *filter(None, map(self.commit, operands[1:]))]
                return self.log(*ends, "^" + self.ask("merge-base", "--octopus", *ends))
            case "rm" if not self.has("--cached", "-n"):
                return self.listed("--", *operands, *self.paths)
            case "am" if operands:
                top, patches = self.ask("rev-parse", "--show-toplevel"), map(self.place, operands)
                counts = self.ask("-C", top, "apply", "--numstat", "-z", *patches).split("\0")
                return [line.split("\t", 2)[-1] for line in counts]
            case "worktree" if operands[:1] in (["add"], ["move"], ["remove"]):
                return list(map(self.place, operands[1 : 3 if operands[0] == "move" else 2]))
        return []

    def place(self, path: str) -> str:
        top, *prefix = self.ask("rev-parse", "--show-toplevel", "--show-prefix").split("\n")
        return os.path.realpath(os.path.join(top, *prefix, path))

    def checkout(self) -> list[str]:
        target = self.commit(self.operands[0]) if self.operands else ""
        if paths := [*self.operands[bool(target) :], *self.paths]:
            return self.diff(*filter(None, [target]), "--", *paths)
        if self.name == "switch" and self.has("--orphan"):
            return self.listed(":/")
        if self.has("-f", "--force", "--discard-changes"):
            return self.diff(target or "HEAD", "--")
        return self.diff("HEAD", target, "--") if target else []

    def merge(self, others: list[str]) -> list[str]:
        """Return the files that the others changed, and that are not the same here already."""
        return [
            name
            for other in others
            for name in set(self.diff(f"HEAD...{other}", "--"))
            & set(self.diff("HEAD", other, "--"))
        ]

    def rebase(self, upstream: str, branch: str = "HEAD") -> list[str]:
        is_forced = self.has(
            "-i", "--interactive", "-f", "--force-rebase", "--onto", "-x", "--exec"
        )
        if not is_forced and self.ask("merge-base", upstream, branch) == self.commit(upstream):
            return self.diff("HEAD", branch, "--")
        base = self.options.get("--onto", upstream)
        return self.diff("HEAD", base, "--") + self.log(f"{upstream}..{branch}")

    def pull(self) -> list[str]:
        self.ask("fetch", "--quiet", *self.operands)
        branch = self.ask("branch", "--show-current")
        setting = self.ask("config", f"branch.{branch}.rebase") or self.ask("config", "pull.rebase")
        rebases = self.has("-r", "--rebase") or setting not in ("", "false")
        if rebases and not self.has("--no-rebase"):
            return self.rebase("FETCH_HEAD")
        return self.merge(["FETCH_HEAD"])

    def stash(self) -> list[str]:
        verb, *rest = self.operands or ["push"]
        if verb in ("push", "save"):
            paths = [*(rest if verb == "push" else ()), *self.paths] or [":/"]
            found = self.diff("HEAD", "--", *paths)
            if self.has("-u", "--include-untracked", "-a", "--all"):
                found += self.listed("--others", "--exclude-standard", "--", *paths)
            return found
        if verb not in ("pop", "apply", "branch"):
            return []
        stash = "".join(rest[verb == "branch" :]) or "0"
        stash = f"stash@{{{stash}}}" if stash.isdecimal() else stash
        return self.diff(f"{stash}^", stash, "--") + self.log("--no-walk", f"{stash}^3")


def is_inside(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(folder.rstrip("/") + "/") for folder in folders)


def is_on_read_only_mount(path: str) -> bool:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def main(limits_file: str, *words: str) -> int:
    with open(limits_file) as file:
        limits = json.load(file)
    call = Call(list(words))
    top = call.ask("rev-parse", "--show-toplevel")
    paths = {os.path.join(top, name) for name in call.files_to_update() if name} if top else ()
    blocked = sorted(
        path
        for path in paths
        if not is_inside(path, limits["writable"])
        or is_inside(path, limits["protected"])
        or is_on_read_only_mount(path)  # A private /tmp also shows parts of the real one.
    )
    if not blocked:
        return 0
    more = f" and {len(blocked) - NAMES_SHOWN} more" if len(blocked) > NAMES_SHOWN else ""
    message = (
        f"refold's sandbox refused `git {call.name}` before it changed anything: it would have to "
        f"write {', '.join(blocked[:NAMES_SHOWN])}{more}, which commands cannot change."
    )
    if call.name in ("stash", "restore") and call.operands[:1] not in (["pop"], ["apply"]):
        message += " Add `-- .` to limit it to the current folder."
    os.write(2, os.fsencode(message + "\n"))
    return REFUSED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
