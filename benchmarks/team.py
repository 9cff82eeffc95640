"""Four implementers against one, on a copy of a repository. Each reply takes a second.

Run: python benchmarks/team.py REPOSITORY
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.team import TeamScript, delegate
from support.user import DONE, User, add_file, shell

ROUNDS = 3


def timed(user, count):
    """A whole run, in seconds. One undo must then take all of it back."""
    crew = {
        f"Part {n}": [shell("ls"), add_file(f"part{n}.txt", "x"), shell(f"cat part{n}.txt"), DONE]
        for n in range(count)
    }
    lead = [delegate(*(("implementer", name) for name in crew)), DONE]
    began = time.perf_counter()
    user.ask("Go.", TeamScript(lead, crew, delay_s=1)).expect()
    took = time.perf_counter() - began
    assert len(list(user.project.glob("part?.txt"))) == count
    user.run("undo").expect()
    assert not list(user.project.glob("part?.txt"))
    return took


with tempfile.TemporaryDirectory() as folder:
    user = User(Path(folder))
    shutil.copytree(sys.argv[1], user.project, symlinks=True, dirs_exist_ok=True)
    print(f"first run, which stores the files: {timed(user, 1):.2f} s")
    rounds = [(timed(user, 1), timed(user, 4)) for _ in range(ROUNDS)]
    one, four = map(statistics.median, zip(*rounds, strict=True))
    print(f"one: {one:.2f} s, four: {four:.2f} s, ratio {four / one:.2f}")
