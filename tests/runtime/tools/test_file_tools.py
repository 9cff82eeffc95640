import asyncio
import os

import pytest

from refold.events import types as ev
from support.approvals import call, opened, turn
from support.user import KEY

pytestmark = pytest.mark.anyio


def results(user, *steps, **access):
    return turn(user, *steps, harness="safe", **access).results


def read(path, **arguments):
    return call("read_file", path=path, **arguments)


def search(query, **arguments):
    return call("search_files", query=query, **arguments)


def test_a_file_is_read_in_numbered_pages(user):
    user.write("a", "\ufeff" + "".join(f"line {n}\r\n" for n in range(1, 601)))
    first, some, past = results(
        user, read("a"), read("a", line_start=599), read("a", line_start=700)
    )

    assert first.startswith("There is more, from line_start=501.\n1\tline 1\n2\t")
    assert some == "599\tline 599\n600\tline 600\n" and past == "The file has 600 lines."


def test_odd_files_get_a_short_answer_that_says_what_was_left_out(user):
    user.write("binary", b"needle\0" * 10)
    user.write("line", "needle" + "x" * 5_000_000 + "\nend\n")
    user.write("huge", "text\n" * 5000)
    os.truncate(user.project / "huge", 2 * 2**30)
    os.mkfifo(user.project / "fifo")
    steps = [*map(read, ["binary", "fifo", "line", ".", "missing"]), read("huge", line_start=6000)]
    found = results(user, *steps, search("needle"))

    signs = ["is binary", "not a regular", "more bytes left out]\n2\tend", "a folder", "no missing"]
    for text, sign in zip(found, [*signs, "first 64 MB", "line:1:needle"], strict=True):
        assert sign in text and len(text) < 3000
    assert "huge: [only partly searched" in found[-1] and "binary" not in found[-1]


def test_listing_and_searching_leave_out_what_git_ignores(user):
    user.write(".gitignore", "build/\n")
    for name in ("a.py", "src/b.py", "src/c.txt", "build/d.py"):
        user.write(name, "x = f(1)\n")
    assert results(
        user,
        call("list_files", pattern="**/*.py"),
        call("list_files", path="build"),
        search("f(1", literal=True, glob="src/*.py"),
        search(r"(?i)X =", limit=1),
    ) == [
        "a.py\nsrc/b.py\n",
        "build/d.py\n",
        "src/b.py:1:x = f(1)\n",
        "Only the first 1 are shown. Narrow it down for the rest.\na.py:1:x = f(1)\n",
    ]


def test_hidden_and_outside_paths_stay_out_of_reach_through_links_too(user):
    user.write("keys/id", "TOP-SECRET")
    (user.root / "outside").write_text("TOP-SECRET")
    for name, target in (("in", "keys/id"), ("folder", "keys"), ("out", "../outside")):
        (user.project / name).symlink_to(target)
    paths = ["keys/id", "in", "folder/id", "out", "../outside", f"{user.home}/sessions"]
    steps = [*map(read, paths), search("TOP"), search("TOP", path="folder"), call("list_files")]
    found = results(user, *steps, hidden=("keys",))

    assert "TOP-SECRET" not in "".join(found) and found[-1] == "folder\nin\nout\n"
    assert all("hidden" in text or "outside the project" in text for text in found[:6])


def test_a_key_can_be_neither_read_nor_guessed(user):
    user.write("a", f"{'x' * 1990}{KEY}\n")
    shown, guessed = results(user, read("a"), search(f"{KEY[:8]}[0-9]"))
    assert KEY[:6] not in shown and guessed.startswith("Nothing was found")


async def test_a_bad_or_endless_pattern_does_not_hold_up_the_session(user):
    def interrupt_soon(event, line, state):
        if isinstance(event, ev.ToolStarted) and user.events("tool_finished"):
            asyncio.get_running_loop().call_later(0.5, session.interrupt)

    user.write("a", "a" * 100 + "!")
    script = [search("("), search("(a+)+$")]
    async with opened(user, script, listeners=[interrupt_soon], harness="safe") as (session, _):
        await session.run("Go.")

    bad, endless = user.events("tool_finished")
    assert "unterminated subpattern" in bad["note"] and endless["outcome"] == "interrupted"


def test_diagnostics_run_the_projects_own_checker(user):
    user.write("tsconfig.json", "{}")
    user.write("node_modules/.bin/tsc", '#!/bin/sh\necho "a.ts: error with $1"; exit 2\n')
    (user.project / "node_modules/.bin/tsc").chmod(0o755)
    user.env["PATH"] = "/usr/bin:/bin"
    checked, unknown = results(
        user, call("language_diagnostics"), call("language_diagnostics", languages=["cobol"])
    )

    assert checked.startswith("Exit code: 1") and "a.ts: error with --noEmit" in checked
    assert "python, typescript" in unknown
