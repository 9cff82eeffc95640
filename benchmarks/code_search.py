"""How well and how quickly code search finds things. See docs/search.md and docs/performance.md.

python benchmarks/code_search.py recall tuning|held-out FOLDER [--embeddings]
python benchmarks/code_search.py speed FILES [--embeddings]
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from timing.cases import write_project

from refold.events.store.home import Home
from refold.runtime.features.search.chunks import CHUNK_LINES
from refold.runtime.features.search.embedding_models import DEFAULT_MODEL
from refold.runtime.features.search.store import IndexStore
from refold.runtime.index import CodeIndex, Progress
from refold.runtime.search_terms import query_terms
from refold.sandbox.outline.symbols import symbols_in

SETS = tomllib.loads(Path(__file__).with_name("code_search_queries.toml").read_text())
TOP = 5


def ripgrep(folder, query, size):
    """Windows of `size` lines, ranked by BM25 over ripgrep's matches of the query's words."""
    scores = Counter()
    windows = sum(int(line.rpartition(":")[2]) // size + 1 for line in _rg(folder, "-c", ""))
    for word in query_terms(query):
        # Words match as substrings, so dropping an ending finds the word's other forms too.
        stem = next(
            (word[: -len(e)] for e in ("ing", "ed", "es", "s") if word[4:].endswith(e)), word
        )
        counts = defaultdict(int)
        for line in _rg(folder, "-nio", "-F", "-e", stem):
            path, number, _ = line.split(":", 2)
            counts[path, (int(number) - 1) // size] += 1
        rarity = math.log(1 + (windows - len(counts) + 0.5) / (len(counts) + 0.5))
        for window, count in counts.items():
            scores[window] += rarity * count / (count + 1.2)
    best = sorted(scores, key=lambda window: (-scores[window], window))[:TOP]
    return [(path, at * size + 1, at * size + size) for path, at in best]


def _rg(folder, *arguments):
    command = ["rg", *arguments]
    ran = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    return ran.stdout.decode().splitlines()


def answers(folder, labels):
    for path, name in map(str.split, labels):
        symbols = symbols_in(path, (folder / path).read_text().split("\n"))
        found = [s for s in symbols if s.name == name and s.kind in ("function", "class")]
        assert found, f"{path} does not define {name}: is this the right version?"
        yield from ((path, symbol.start, symbol.end) for symbol in found)


def recall(name, folder, environment):
    with CodeIndex.open(folder, environment=environment) as index:
        began = time.perf_counter()
        print(SETS[name]["package"], index.build(), f"in {time.perf_counter() - began:.1f} s")
        methods = {
            "ripgrep, long windows": lambda query: ripgrep(folder, query, CHUNK_LINES),
            "ripgrep, short windows": lambda query: ripgrep(folder, query, 25),
            "refold": lambda query: [
                (h.path, h.start, h.end) for h in index.search(query, TOP).hits
            ],
        }
        queries = SETS[name]["queries"]
        for method, search in methods.items():
            ranks, lines = [], []
            for query, labels in queries.items():
                wanted, hits = list(answers(folder, labels)), search(query)
                fits = [any(p == q and a <= d and c <= b for q, c, d in wanted) for p, a, b in hits]
                ranks.append(fits.index(True) + 1 if any(fits) else math.inf)
                lines += (end - start + 1 for _, start, end in hits)
            first, top = ranks.count(1), sum(rank <= TOP for rank in ranks)
            print(
                f"{method}: recall at {TOP} {top}/{len(ranks)}, at 1 {first}/{len(ranks)}, "
                f"{statistics.mean(lines):.0f} lines a result"
            )


def add_random_vectors(folder, environment):
    """Real ones would take long to make, and are no slower to search. Queries get real ones."""
    import numpy as np

    from refold.runtime.features.search.vectors import Vectors

    def fill(db):
        vectors, random = Vectors(DEFAULT_MODEL), np.random.default_rng(0)
        db.execute("UPDATE chunks SET key = randomblob(12)")  # Or repeated code would share one.
        for (key,) in db.execute("SELECT key FROM chunks").fetchall():
            vectors.add(db, {key: random.normal(size=384)})
        vectors.advance(db, 0, db.execute("SELECT max(id) FROM chunks").fetchone()[0])

    IndexStore(Home.named_in(environment), folder).use(fill, Progress())


def speed(files, scratch, environment):
    folder = scratch / "project"
    last, queries = write_project(folder, files), list(SETS["tuning"]["queries"])
    plain = environment | {"REFOLD_EMBEDDING_MODEL": "off"}
    with CodeIndex.open(folder, environment=plain) as index:
        timed("first build", [lambda: print(index.build())])
    print(f"index: {sum(p.stat().st_size for p in scratch.rglob('*.sqlite')) / 1e6:.0f} MB")
    subprocess.run(["cp", "-r", folder, scratch / "copy"], check=True)
    with CodeIndex.open(scratch / "copy", environment=plain) as index:
        timed("first build of a copy", [index.build])
    for settings in [plain] + [environment] * (environment != plain):
        if settings is environment:
            add_random_vectors(folder, environment)
        with CodeIndex.open(folder, environment=settings) as index:
            index.build()
            print("with embeddings:", index.search("warm up").embeddings)

            def edit_and_search(query):
                last.write_text(f"{last.read_text()}\n# {query}\n")
                index.search(query)

            timed("warm query", [lambda q=q: index.search(q) for q in queries])
            timed("after an edit", [lambda q=q: edit_and_search(q) for q in queries[:10]])
            timed("graph", [lambda: index.graph("open")] * 5)
        command = [sys.executable, "-m", "refold.cli", "-C", folder, "search", queries[0]]
        options = {"env": settings, "capture_output": True, "check": True}
        timed("refold search", [lambda c=command, o=options: subprocess.run(c, **o)] * 3)


def timed(label, works):
    times = []
    for work in works:
        began = time.perf_counter()
        work()
        times.append((time.perf_counter() - began) * 1000)
    print(f"{label}: median {statistics.median(times):,.0f} ms, worst {max(times):,.0f} ms")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measure", choices=["recall", "speed"])
    parser.add_argument("subject")
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--embeddings", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        environment = {
            **os.environ,
            "REFOLD_HOME": f"{scratch}/home",
            "REFOLD_EMBEDDING_MODEL": DEFAULT_MODEL if given.embeddings else "off",
        }
        if given.measure == "recall":
            recall(given.subject, given.folder, environment)
        else:
            speed(int(given.subject), Path(scratch).resolve(), environment)


if __name__ == "__main__":
    main()
