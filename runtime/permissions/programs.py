"""Describes what well-known programs do to files.

This only informs approvals, and the sandbox does the enforcing.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path

from refold.events.lazy_regex import lazy_regex
from refold.sandbox.shell.analysis import APPEND, REPLACE, Part, Script, read_script
from refold.sandbox.shell.git_calls import READS, git_call
from refold.sandbox.shell.parser import UNKNOWN

REMOVERS = ("rm", "unlink", "shred", "mv")
_MOST_MATCHES = 10_000
_READERS = lazy_regex(
    r"cat|head|tail|ls|wc|[ef]?grep|pwd|echo|printf|true|false|test|nl|cut|tr|stat|file|du|df"
    r"|diff|cmp|comm|basename|dirname|realpath|readlink|which|seq|sleep|jq|od|(md5|sha\d+)sum"
)
_PRINTERS = lazy_regex(
    r"cat|bat|tac|head|tail|less|more|nl|sed|[gm]?awk|[ef]?grep|rg|cut|sort|uniq|diff|[jy]q"
    r"|od|xxd|hexdump|strings|base64"
)
# These programs only read, unless one of their arguments matches the pattern.
_READERS_UNLESS = {
    "find": r"-(delete|exec|ok|fls|fprint).*",
    "git": r"-c|-O.*|--(output|ext-diff|open).*",
    "rg": r"--pre.*",
    "sed": r"-(?!n$).*",
    "sort": r"-\w*o.*|--(o|co).*",
    "tree": r"-\w*o.*",
}


def only_reads(command: str) -> bool:
    script = read_script(command)
    return script.clear and all(map(part_only_reads, script.parts))


def stays_local(part: Part) -> bool:
    """Return whether a part cannot use the network, like `tail` in `npm install | tail`."""
    return not part.words[1].startswith("/dev/") if part.is_redirection else part_only_reads(part)


def printed_by(part: Part, script: Script, workdir: Path) -> Iterator[Path]:
    """Yield the real paths of the files that a program such as `cat` or `grep` is given."""
    if _PRINTERS.fullmatch(part.program):
        folder, words = _folder_of(part, script, workdir), part.words[1:]
        if any(UNKNOWN in word for word in words):  # As in `for f in a b; do cat $f; done`.
            words += tuple(islice(sorted(script.mentioned), _MOST_MATCHES))
        paths = (path for word in words for path in _paths(word, folder))
        yield from (Path(os.path.realpath(path)) for path in paths if os.path.isfile(path))


def written_by(part: Part, script: Script, workdir: Path) -> Iterator[Path]:
    """Yield the real paths that a part removes or writes. A folder stands for all its contents."""
    folder = _folder_of(part, script, workdir)

    def meant(word: str) -> list[Path]:
        # The paths for `rm $name` or `xargs rm` are probably named elsewhere in the command.
        guesses = script.mentioned if part.program in REMOVERS else ()
        words = islice(guesses, _MOST_MATCHES) if UNKNOWN in word else [word]
        return [path for each in words for path in _paths(each, folder)]

    for path in _written(part, meant):
        yield path if part.program in REMOVERS else Path(os.path.realpath(path))


def part_only_reads(part: Part) -> bool:
    name, *rest = part.words
    if name not in _READERS_UNLESS:
        return bool(_READERS.fullmatch(name))
    if any(UNKNOWN in word or re.fullmatch(_READERS_UNLESS[name], word) for word in rest):
        return False
    if name == "sed":
        return bool(re.match(r"-n ([\d,$]+p;?)+( |$)", " ".join(rest)))
    return name != "git" or git_call(part)[0] in READS


def _folder_of(part: Part, script: Script, workdir: Path) -> Path:
    folder = workdir if UNKNOWN in part.folder else workdir / os.path.expanduser(part.folder)
    is_there = os.path.isdir(folder) or "mkdir" in script.mentioned
    # Otherwise the `cd` will fail, as in `cd typo; rm -rf *`.
    return folder if is_there or not folder.is_relative_to(workdir) else workdir


def _written(part: Part, meant: Callable[[str], list[Path]]) -> list[Path]:
    program, rest = part.program, part.words[1:]
    operands = [word for word in rest if not word.startswith("-")]
    if program in ("cp", "mv", "install", "rsync") and operands:
        sources = [path for word in operands[:-1] for path in meant(word)]
        targets = meant(operands[-1])
        if all(map(os.path.isdir, targets)) and not any(w.startswith("--del") for w in rest):
            targets = [folder / source.name for folder in targets[:1] for source in sources]
        return targets + sources if program == "mv" else targets
    if program in ("sed", "perl") and any(re.match(r"-[a-zA-Z]*i|--in-", word) for word in rest):
        operands = operands[1:]
    elif program == "dd":
        operands = [word.removeprefix("of=") for word in rest if word.startswith("of=")]
    elif program == "find" and ("-delete" in rest or "rm" in rest):
        operands = list(takewhile(lambda word: word[:1] not in "-(!", rest)) or ["."]
    elif program not in (*REMOVERS, "truncate", "tee", "touch", REPLACE, APPEND):
        return []
    return [path for word in operands for path in meant(word)]


def _paths(word: str, folder: Path) -> list[Path]:
    """Return the paths that a word names, with patterns expanded.

    A symbolic link at the end of a path is not followed.
    """
    if not word or UNKNOWN in word:
        return []
    word = os.path.expanduser(word)
    found = list(islice(glob.iglob(word, root_dir=folder), _MOST_MATCHES)) or [word]
    places = (os.path.split(os.path.join(folder, each)) for each in found)
    return [Path(os.path.normpath(Path(os.path.realpath(above), name))) for above, name in places]
