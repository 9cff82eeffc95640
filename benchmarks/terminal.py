"""Time the interactive terminal: its start, Enter to request, idling, and drawing long answers."""

import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from refold.cli.terminal.markdown_stream import MarkdownStream
from refold.cli.terminal.styled_text import painted
from support.scripted_provider import Reply
from support.terminal import ENTER, ctrl, terminal
from support.user import DONE, User, shell, wait_until

RUNS, IDLE_S, DELTA_CHARS = 11, 3, 100
PARAGRAPH = "Some **words** and `code`, 还有一些中文, in a sentence that goes on. "
CODE = "def scaled(values, by=2):  # Each of them.\n    return [v * by for v in values]\n"
ANSWERS = {  # What each opens with, and what it then repeats.
    "mixed": ("", f"## Part\n\n{PARAGRAPH * 3}\n\n- one\n- two\n\n```python\n{CODE}```\n\n"),
    "one paragraph": ("", PARAGRAPH),
    "one code block": ("```python\n", CODE),
    "one table": ("| a | b |\n|---|---|\n", "| some cell | another `cell` here |\n"),
}


def import_s(user):
    began = time.perf_counter()
    code = "import prompt_toolkit, os; os._exit(0)"
    subprocess.run([sys.executable, "-c", code], env=user.env, check=True)
    return time.perf_counter() - began


def start_and_send_s(user):
    """Until a key has been drawn in the draft, and then from Enter to the request's first byte."""
    with terminal(user, [DONE], wait=False) as t:
        for awaited in (b"Ask anything", b"Q"):
            while awaited not in t.raw:
                select.select([t.master], [], [])
                t.raw += os.read(t.master, 2**16)
            os.write(t.master, b"Q")
        start_s = time.perf_counter() - t.began
        time.sleep(1)  # Typing.
        t.read()
        pressed = time.perf_counter()
        os.write(t.master, ENTER.encode())
        time.sleep(0.2)
        wait_until(lambda: t.requests)
        return start_s, t.requests[0].arrived - pressed


def stop_s(user):
    """From Ctrl-C until the turn has ended, in a command that ignores SIGTERM."""
    with terminal(user, [shell("trap '' TERM; echo beg$((1))n; sleep 60")]) as t:
        t.send("Go.")
        t.see("beg1n")
        pressed = time.perf_counter()
        t.press(ctrl("c"))
        t.see("Stopped.")
        return time.perf_counter() - pressed


def cpu_s(process):
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def deltas(kind, size):
    opening, unit = ANSWERS[kind]
    text = opening + unit * (size // len(unit.encode()))
    return [text[start : start + DELTA_CHARS] for start in range(0, len(text), DELTA_CHARS)]


def drawing_s(pieces):
    """With a frame after every tenth delta."""
    prose, began = MarkdownStream(), time.process_time()
    for index, piece in enumerate(pieces):
        painted(prose.feed(piece, 100))
        if index % 10 == 0:
            painted(prose.preview(100))
    painted(prose.finish(100))
    return time.process_time() - began


def whole_program_s(user, size):
    with terminal(user, [Reply(deltas("mixed", size), pace_s=0.001)], columns=100) as t:
        time.sleep(1)
        t.type("Go.")
        before, tail = cpu_s(t.process), b""
        t.press(ENTER)
        while b" out \xc2\xb7 " not in tail:
            tail = tail[-20:] + os.read(t.master, 2**16)
        return cpu_s(t.process) - before


with tempfile.TemporaryDirectory() as folder:
    user = User(Path(folder))
    runs = [(import_s(user), *start_and_send_s(user)) for _ in range(RUNS)]
    floor, start, send = (1000 * statistics.median(column) for column in zip(*runs, strict=True))
    print(f"import prompt_toolkit   {floor:.0f} ms")
    print(f"first key drawn         {start:.0f} ms, {start / floor:.2f} times that")
    print(f"Enter to request        {send:.1f} ms")
    print(f"Ctrl-C to stopped       {1000 * stop_s(user):.0f} ms")

    with terminal(user, [DONE]) as t:
        t.ask("Go.")
        time.sleep(1)
        before = cpu_s(t.process)
        time.sleep(IDLE_S)
        print(f"CPU in {IDLE_S} s of idling    {1000 * (cpu_s(t.process) - before):.1f} ms")

    sizes = (50_000, 100_000, 200_000)
    print(f"\n{'CPU to draw':<24}" + "".join(f"{size // 1000:>5} kB" for size in sizes))
    for kind in ANSWERS:
        drawing_s(deltas(kind, 2000))
        print(f"{kind:<24}" + "".join(f"{drawing_s(deltas(kind, n)):>6.2f} s" for n in sizes))
    print(
        f"{'mixed, whole program':<24}"
        + "".join(f"{whole_program_s(user, n):>6.2f} s" for n in sizes)
    )
