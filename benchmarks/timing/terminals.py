"""Subcommands and slash commands, on a real pseudo-terminal."""

import os
import re
import select
import shlex
import shutil
import time
from contextlib import closing

from refold.cli.app import SUBCOMMANDS
from refold.cli.terminal.slash.registry import COMMANDS
from support.terminal import ENTER, TAB, Terminal
from timing.cases import edit_all, shell_step, source_path
from timing.meter import Meter

QUIET_S = 0.7  # A menu takes keys only after the keyboard has rested.
TRIAL = "--model deepseek --base-url {url}"

RUN = "--base-url {url} -p Go"
IN_WORKTREE = f"+git; +edits; --worktree {RUN}"

# What a line can do besides running refold. "+edits" and the like are the model's next call.
PREPARATIONS = {
    "+git": lambda case, model: case.add_repository(),
    "+key": lambda case, model: case.add_key(),
    "+edits": lambda case, model: model.steps.append(shell_step(edit_all(case.size))),
    "+commits": lambda case, model: model.steps.append(shell_step("git commit -qam More")),
    "+greps": lambda case, model: model.steps.append(shell_step("grep -rc absent . | wc -l")),
}
HEADLESS = [
    f"+greps; {RUN}",
    f"+greps; {RUN} --record-reads",
    f"+greps; {RUN} --harness bash",
    f"+greps; {RUN} --until true",
    f"+git; {RUN} --worktree",
]
# Only the last command of a line is timed. One with no line here is run bare.
ARGUMENTS = {
    "sessions": [
        "sessions",
        "sessions --all --subagents",
        "sessions --all --search x; sessions --all --search 'number 3'",
    ],
    "log": ["log", "log --tree", "log --json"],
    "undo": ["undo -y", f"+git; +edits; +commits; --continue {RUN}; undo --git -y"],
    "revert": ["revert --turn 1 --force -y", "revert --path part0 -y"],
    "show": ["show {file} --at turn:2"],
    "merge": [f"{IN_WORKTREE}; merge"],
    "annotate": ["+git; annotate"],
    "sign": ["+key; sign last --key {scratch}/key"],
    "verify": ["verify", "+key; sign last --key {scratch}/key; verify --signers {scratch}/signers"],
    "audit": ["audit", f"+greps; {RUN} --record-reads; audit --path {{file}}"],
    "redo": ["undo -y; redo -y"],
    "rollback": ["rollback --to start -y"],
    "fork": ["fork", "fork --into {scratch}/fork"],
    "diff": ["diff", "diff --stat"],
    "blame": ["blame {file}"],
    "bisect": ["bisect -- grep -q File {file}"],
    "view": ["view -o {scratch}/page.html"],
    "request": ["request", "request --diff"],
    "replay": ["replay", "replay --exec"],
    "compare": [f"compare last {TRIAL} --model deepseek --prompt Go --check true"],
    "eval": [f"eval {{tasks}} --fresh {TRIAL}"],
    "export": [f"export {kind} -o {{scratch}}/s" for kind in ("", "--markdown", "--atif")],
    "import": ["export -o {scratch}/s.refold; import {scratch}/s.refold"],
    "purge": ["purge last --secret-env SECRET -y"],
    "compact": ["compact --base-url {url}"],
    "exclude": ["exclude last {prompt}"],
    "memory": ["memory add 'Tests run with make'", "memory add 'Use make'; memory search make"],
    "search": ["index; search parse a date"],
    "graph": ["index; graph open"],
    "index": ["index; index"],
    "login": ["login deepseek --no-keyring"],
    "logout": ["login deepseek --no-keyring; logout deepseek"],
    "config": ["config", "config set effort low"],
    "acp": [],  # See editor.py.
    "completion": ["completion bash"],
    "salvage": ["salvage {damaged}"],
    "delete": ["delete last -y"],
}

# What is typed, with Enter after each, and what must then be drawn. Timing starts at a ";".
TYPED = {
    "rewind": [("/rewind", "", "", "Changed")],
    "undo": [("/undo", "", "Changed")],
    "redo": [("/undo", "", ";", "/redo", "", "Changed")],
    "revert": [("/revert", "hunk by hunk"), ("/revert", ";", "", "Keep this change")],
    "hunks": [("/hunks", "hunk ")],
    "show": [("/show {file} --at turn:2", "")],
    "sessions": [("/sessions number 3", "turn 3")],
    "until": [("/until true", "check passed")],
    "worktree": [("/worktree", "in a worktree")],
    "merge": [("/worktree", "!echo x >> {file}", ";", "/merge", "Merged 1 path")],
    "transcript": [("/transcript", "passes")],
    "tree": [("/tree", "Go to the end of")],
    "checkpoints": [("/checkpoints", "Go to just after")],
    "search": [("/search parse a date", ".py")],
    "graph": [("/graph open", ".py")],
    "team": [("/team Add a flag", "passes")],
    "compact": [("/compact", " out ")],
    "exclude": [("/exclude {prompt}", "out of the context")],
    "save": [("/save Tests run with make", "aved")],
    "resume": [
        ("/new", ";", "/resume", "Resume a session"),
        ("/new", ";", "/resume {session}", "session"),
    ],
    "fork": [("/fork", "This is a copy")],
    "name": [("/name Timed", "now called")],
    "export": [("/export {scratch}/s.md", "s.md")],
    "init": [("/init", "passes")],
    "review": [("/review", "passes")],
}
OTHER_KEYS = [("Go on.", "passes"), ("!true", ""), (f"Look at @file7{TAB}", "file7")]
_SEQUENCE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")


def subcommands(case, model):
    yield "index (first)", lambda: _first_index(case, model)
    for line in (
        *HEADLESS,
        *(each for name in SUBCOMMANDS for each in ARGUMENTS.get(name, [name])),
    ):
        timed = f" {line.rpartition('; ')[2]}"
        label = " ".join(re.sub(r" (-y|-o|--base-url|--model \w+|\S*{\w+}\S*)", "", timed).split())
        yield label, lambda line=line: _subcommand(case, model, _filled(line, case, model))


def slash_commands(case, model):
    yield "(start)", lambda: _typed(case, model, ("Ask anything",), resume=False)
    yield "(start with --continue)", lambda: _typed(case, model, ("Ask anything",))
    rows = (row for each in COMMANDS for row in TYPED.get(each.name, [(f"/{each.name}", "")]))
    for row in (*OTHER_KEYS, *rows):
        label = row[row.index(";") + 1 if ";" in row else 0].strip() or f"{row[0]}, then Enter"
        yield label, lambda row=row: _typed(case, model, [_filled(k, case, model) for k in row])


def _filled(text, case, model):
    tasks, damaged = case.scratch / "tasks.toml", case.scratch / "damaged.jsonl"
    if "{tasks}" in text:
        tasks.write_text(f'[[task]]\nname="t"\nfolder="{case.project}"\nprompt="Go"\ncheck="true"')
    if "{damaged}" in text:
        damaged.write_bytes(case.long.read_bytes().replace(b"number 2,", b"number 9,", 1))
    places = {"scratch": case.scratch, "file": source_path(0), "tasks": tasks, "damaged": damaged}
    return text.format(url=model.url, session=case.long.stem, prompt=case.last_prompt, **places)


def _subcommand(case, model, line):
    for command in line.split("; "):
        if command in PREPARATIONS:
            PREPARATIONS[command](case, model)
            continue
        secret = {"SECRET": "failing test number 3,"}
        with closing(Terminal(case, *shlex.split(command), env=secret)) as terminal:
            meter, shown = Meter(terminal.process.pid, from_birth=True), b""
            while not _has_ended(terminal):
                chunk = _read(terminal, meter)
                shown = (shown + chunk)[-1000:]
                if command.startswith("login") and chunk.endswith(b": "):
                    os.write(terminal.master, b"sk-0123456789abcdef0123\r")
            meter.hear()
            cost = meter.cost()
            shown += _read(terminal, Meter(terminal.process.pid))
            assert terminal.process.wait() == 0, shown.decode(errors="replace")
    return cost


def _first_index(case, model):
    indexes = case.home / "cache" / "index"
    shutil.rmtree(indexes, ignore_errors=True)
    cost = _subcommand(case, model, "index")
    shutil.rmtree(indexes)  # `purge` searches it, and its time must not depend on the rows chosen.
    return cost


def _typed(case, model, row, *, resume=True):
    *keys, expected = row
    arguments = ["--base-url", model.url, *["--continue"] * resume]
    with closing(Terminal(case, *arguments)) as terminal:
        meter = Meter(terminal.process.pid, from_birth=True)
        shown = _wait_until_idle(terminal, meter)
        for before, key in zip([";", *keys], keys, strict=False):
            if before == ";":
                meter = Meter(terminal.process.pid)
            if key != ";":
                meter.resume()
                os.write(terminal.master, (key + ENTER * (key[-1:] != TAB)).encode())
                shown = _wait_until_idle(terminal, meter)
        text = _SEQUENCE.sub(b"", shown).decode(errors="replace")
        assert expected in text and "internal error in refold" not in text, text[-1000:]
        return meter.cost()


def _wait_until_idle(terminal, meter):
    """Until nothing has been drawn or computed for a while. Returns what was drawn."""
    chunks, used_s, active_at = [], meter.cpu_s(), time.perf_counter()
    while time.perf_counter() - active_at < QUIET_S:
        chunks.append(_read(terminal, meter))
        if chunks[-1] or meter.is_busy() or used_s != (used_s := meter.cpu_s()):
            active_at = time.perf_counter()
    return b"".join(chunks)


def _read(terminal, meter):
    """What comes within a moment. It is not drawn: that would be slower than the program."""
    chunks, until = [], time.perf_counter() + 0.01
    while (left_s := until - time.perf_counter()) > 0:
        if select.select([terminal.master], [], [], left_s)[0]:
            chunks.append(os.read(terminal.master, 2**16))
            meter.hear()
    meter.look()
    return b"".join(chunks)


def _has_ended(terminal):
    """It is left unreaped, so that /proc still has its times."""
    return os.waitid(os.P_PID, terminal.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
