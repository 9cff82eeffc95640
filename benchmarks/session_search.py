"""Time `refold sessions --search` over 1,000 generated sessions.

Usage: python benchmarks/session_search.py FOLDER
"""

import os
import random
import resource
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from refold.events import types as ev
from refold.events.log.journal import Journal
from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.values import Text, Usage
from refold.runtime.history.log import first_event
from refold.runtime.providers.catalog import ModelChoice, choose

SESSIONS, TURNS = 1000, 10
QUERIES = ("needle", "word7", "word7 word8 absent", "登录超时")


def generate(home: Home, workspace: Path) -> None:
    rng, model = random.Random(1), choose(ModelChoice())
    words = [f"word{n}" for n in range(5000)] + ["登录", "超时", "测试"]
    for number in range(SESSIONS):
        path = home.new_log_path()
        with closing(Journal(path, home.blobs, Secrets({}))) as journal:
            journal.append(first_event(path.stem, workspace, model))
            for _ in range(TURNS):
                prompt, answer = (" ".join(rng.choices(words, k=k)) for k in (30, 300))
                journal.append(ev.UserMessage(text=prompt + " needle" * (number == 500)))
                parts = (Text(answer),)
                journal.append(ev.ModelReplied(parts=parts, stop="end", usage=Usage(), cost=0))
                journal.append(ev.TurnEnded(reason="done"))


def timed(home: Home, folder: Path, query: str) -> tuple[float, float]:
    """Return the wall time and the CPU time of one search."""
    command = [sys.executable, "-m", "refold.cli", "sessions", "--search", query]
    environment = {**os.environ, "REFOLD_HOME": str(home.folder)}
    cpu, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    home = Home(folder / "home")
    if not home.sessions.exists():
        generate(home, folder)
        print("first search: {:.2f} s, CPU {:.2f} s".format(*timed(home, folder, "needle")))
    for query in QUERIES:
        runs = [timed(home, folder, query) for _ in range(5)]
        wall, cpu = map(statistics.median, zip(*runs, strict=True))
        print(f"{query}: {wall:.2f} s, CPU {cpu:.2f} s")


if __name__ == "__main__":
    main()
