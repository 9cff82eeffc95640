"""Find the folders that a shell command searches recursively."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from refold.sandbox.shell.analysis import Part, read_script
from refold.sandbox.shell.parser import UNKNOWN

_MAX_EXPANSIONS = 1000
# These programs print all the files below a folder if one of their arguments matches the pattern.
_READS_ALL = {
    "[ef]?grep|diff": r"-[a-zA-Z]*[rR].*|--(dereference-)?recursive|(--directories=)?recurse",
    "rg|ag": r"-[a-zA-Z]*[u.].*|--(no-ignore.*|hidden|unrestricted)",
    "find|ack": r".*",
}


class Search(NamedTuple):
    folder: Path
    reads_ignored: bool  # Whether it also enters folders that git ignores or that start with a dot.


def searches_in(command: str, workdir: Path, home: str) -> Iterator[Search]:
    if not re.search(r"grep|\b(rg|ag|ack|find|diff)\b", command):
        return
    script = read_script(command)
    runs_programs = not script.mentioned.isdisjoint({"-exec", "-execdir", "xargs", "read"})
    for part in script.parts:
        if part.program == "find" and not runs_programs:
            continue  # It prints only names.
        reads_all = any(
            re.fullmatch(programs, part.program) and re.fullmatch(option, word)
            for programs, option in _READS_ALL.items()
            for word in part.words
        )
        if reads_all or part.program in ("rg", "ag"):
            yield from (Search(folder, reads_all) for folder in _folders(part, workdir, home))


def _folders(part: Part, workdir: Path, home: str) -> set[Path]:
    """Return the folders among a program's arguments. Without a path, it searches where it runs."""

    def expanded(word: str) -> str:
        return re.sub(r"^~(?=/|$)", lambda _: home, word)

    start = workdir if UNKNOWN in part.folder else workdir / expanded(part.folder)
    words = [expanded(word) for word in part.words[1:] if word and not word.startswith("-")]
    paths = [
        [start / name for name in islice(glob.iglob(word, root_dir=start), _MAX_EXPANSIONS)]
        for word in words
        if UNKNOWN not in word
    ]
    # The first word is usually the text to find, even if a file has that name.
    has_path = any(paths if part.program == "find" else paths[1:]) and len(paths) == len(words)
    found = [path for each in paths for path in each] + ([] if has_path else [start])
    return {Path(os.path.realpath(path)) for path in found if os.path.isdir(path)}
