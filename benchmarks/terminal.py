"""Time the interactive terminal: its start, Enter to request, long answers and a long session."""

import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from refold.cli.terminal.markdown_stream import MarkdownStream
from refold.cli.terminal.styled_text import painted
from support.scripted_provider import Patch, Reply, Shell
from support.terminal import ENTER, ctrl, terminal
from support.user import DONE, User, shell, wait_until

RUNS, IDLE_S, DELTA_CHARS, TURNS = 11, 3, 100, 100
PARAGRAPH = "Some **words** and `code`, 还有一些中文, in a sentence that goes on. "
CODE = "def scaled(values, by=2):  # Each of them.\n    return [v * by for v in values]\n"
NUMBERS = count()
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
    """The CPU time of a process so far, with that of its threads which have ended."""
    return time.clock_gettime(~process.pid << 3 | 2)  # Linux's clock_getcpuclockid.


def deltas(kind, size):
    opening, unit = ANSWERS[kind]
    # No two units are the same, or they would be cached, and the reply dropped as a loop.
    units = (re.sub("[Ss]ome|scaled", f"word{next(NUMBERS)}", unit) for _ in count())
    text = opening + "".join(islice(units, size // len(unit.encode())))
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
        before = cpu_s(t.process)
        t.press(ENTER)
        wait_for(t, " out · ".encode())
        return cpu_s(t.process) - before


def turn_of_ten_steps(turn):
    name, lines = f"src/module_{turn}.py", (f"value_{turn}_{n} = scaled([{n}])" for n in range(12))
    added = "".join(f"+{line}\n" for line in lines)
    edit = f"@@\n-value_{turn}_5 = scaled([5])\n+value_{turn}_5 = scaled([5], by=3)\n"
    calls = [
        *(Shell(f"cat notes.txt | head -n {turn + n}") for n in range(4)),
        Patch(f"*** Begin Patch\n*** Add File: {name}\n{added}*** End Patch"),
        Shell(f"seq {turn} 400 | tac; exit 1"),
        Shell(f"grep -n value {name}"),
        Patch(f"*** Begin Patch\n*** Update File: {name}\n{edit}*** End Patch"),
        Shell(f"seq {turn} 400 | tac"),
    ]
    thought = f"Turn {turn}. {PARAGRAPH * 5}"
    answer = f"{PARAGRAPH * 3}\n\n- one\n- two\n\n```python\n{CODE}```\n\nEnd of turn {turn}."
    return [*(Reply(reasoning=thought, calls=[call]) for call in calls), Reply(answer)]


def wait_for(t, awaited):
    """Return the seconds until some bytes arrive. Modelling the screen would take longer."""
    began, seen = time.perf_counter(), b""
    while awaited not in seen:
        assert select.select([t.master], [], [], 60)[0], awaited
        seen = seen[-100:] + os.read(t.master, 2**16)
    return time.perf_counter() - began


def settle(t):
    while select.select([t.master], [], [], 0.7)[0]:
        os.read(t.master, 2**16)


def typing(t, keys):
    return partial(os.write, t.master, keys.encode())


def timed(t, action, awaited):
    """Return the time from an action until some bytes arrive, and refold's CPU time in it."""
    settle(t)
    before = cpu_s(t.process)
    action()
    return wait_for(t, awaited), cpu_s(t.process) - before


def report(title, times):
    print(f"\n{title:<24}{'time':>8}{'CPU':>8}")
    for name, pairs in times.items():
        medians = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
        print(f"{name:<24}" + "".join(f"{each:>5.0f} ms" for each in medians))


def while_typing(t, awaited):
    """Type until some bytes arrive, and return the longest time that a key took to appear."""
    slowest, seen, letters = 0, b"", cycle("àáâãäåèéêë")
    while awaited not in seen:
        letter = next(letters)
        pressed, echoed = time.perf_counter(), b""
        os.write(t.master, b"\x7f" + letter.encode())
        while letter.encode() not in echoed:
            echoed += os.read(t.master, 2**16)
        slowest = max(slowest, time.perf_counter() - pressed)
        seen = seen[-100:] + echoed
        time.sleep(0.02)
    return slowest


def long_session(user):
    """Print the times of a resume, a redraw and the viewer, in a session of 1,000 steps."""
    user.write("notes.txt", "A line of notes.\n" * 200)
    for turn in range(TURNS):
        user.work(f"Task {turn}.", turn_of_ten_steps(turn), resume="last" if turn else None)
    last, times, slowest_keys = f"End of turn {TURNS - 1}.".encode(), defaultdict(list), []
    for _ in range(5):
        with terminal(user, (), "--continue", columns=120, rows=50, wait=False) as t:
            times["resume, from the start"].append((wait_for(t, last), cpu_s(t.process)))
            settle(t)
            t.resize(80, 50)
            slowest_keys.append(while_typing(t, last))
            times["redraw"].append(timed(t, partial(t.resize, 100, 50), last))
            times["open the viewer"].append(timed(t, typing(t, ctrl("o")), b"q close"))
            search = typing(t, f"/nowhere{ENTER}")
            times["search all of it"].append(timed(t, search, b"No match"))
    report(f"{TURNS * 10:,} steps", times)
    print(f"{'slowest key in a redraw':<24}{1000 * statistics.median(slowest_keys):>5.0f} ms")


def completion(user):
    """Print the times of completing a path among 50,000 files."""
    for number in range(50_000):
        user.write(f"packages/part{number // 100}/src/component_{number}.tsx", "")
    user.write("packages/shop/src/cart/ShoppingCart.tsx", "")
    with terminal(user) as t:
        times = {"first completion": [timed(t, typing(t, "@shcart"), b"ShoppingC")]}
        times["later completions"] = []
        for _ in range(5):
            t.press(ctrl("u"), "@comp1 ")
            times["later completions"].append(timed(t, typing(t, "@cmp49999"), b"49999.tsx"))
    report("50,000 files", times)


for measure in (long_session, completion):
    with tempfile.TemporaryDirectory() as folder:
        measure(User(Path(folder)))

with tempfile.TemporaryDirectory() as folder:
    print()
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
