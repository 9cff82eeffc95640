"""What the terminal itself goes through: scrollback, escape sequences, signals, odd terminals."""

import re
import shlex
import signal
import subprocess
import time
from contextlib import closing

import pytest

from support.file_keyring import NO_KEYRING
from support.sandboxed import needs
from support.scripted_provider import Patch, Reply, ScriptedProvider, Shell
from support.terminal import ENTER, ESC, Terminal, ctrl, pasted, terminal
from support.user import DONE, KEY, PROGRAM, shell, wait_until

CLEARING = re.compile(rb"\x1b\[[123]J|\x1bc|\x1b\[\?(1049|47|100[0-6])h|\x1b\[[0-9;]*H")
HOSTILE = "A\x1b]0;title\x07\x1b]52;c;aGk=\x07\x1b[2J\x9b2J\x01\x1b[?1049h\x02\u202eZ"


def test_finished_output_is_printed_once_and_again_only_when_the_width_changes(user):
    lines = [f"Line number {number:03}.\n" for number in range(90)]
    with terminal(user, [Reply(lines, pace_s=0.004), DONE]) as t:
        t.ask("Count.")
        printed = len(t.raw)
        t.resize(80, 30)
        t.until(lambda: len(t.raw) > printed)
        t.ask("Again.")
        assert b"Line number" not in t.raw[printed:] and not CLEARING.search(t.raw)
        t.resize(60, 30)
        t.until(lambda: b"Line number" in t.raw[printed:])

    assert re.findall(r"Line number \d+\.\n", t.text) == lines and t.text.count("Ask anything") == 1


def test_nothing_is_written_between_turns_so_a_user_who_scrolls_is_not_pulled_back(user):
    with terminal(user, [DONE]) as t:
        t.ask("Go.")

        def is_quiet_for_a_second():
            printed, until = len(t.raw), time.monotonic() + 1.1
            while time.monotonic() < until and len(t.raw) == printed:
                t.read()
            return len(t.raw) == printed

        t.until(is_quiet_for_a_second)


def test_escape_sequences_from_models_tools_files_and_pastes_are_only_shown(user):
    user.write("hostile.txt", HOSTILE)
    user.write("x\x1b]0;title\x07.txt", "")
    patch = Patch(f"*** Begin Patch\n*** Add File: new.txt\n+{HOSTILE}\n*** End Patch")
    answer = f"{HOSTILE}\n```py\n{HOSTILE}\n```\n|{HOSTILE}|\n[red]markup[/red] {HOSTILE}"
    calls = [Shell(f"cat hostile.txt; rm x* # {HOSTILE}"), patch]
    with terminal(user, [Reply(answer, HOSTILE, calls), DONE], columns=160) as t:
        t.type("@x")
        t.see("title")
        t.press(ctrl("u"), pasted(HOSTILE))
        t.ask(" go")
        assert not CLEARING.search(t.raw)
        t.press(ctrl("o"))
        t.see("q close")
        t.press("ag")
        t.see("Thought: A")
        t.press("q")
        t.idle()
        t.send("/rewind")
        t.see("Type to search")

    for active in ("\x1b]0", "\x1b]52", "\x07", "\x9b", "\u202e", "\x01"):
        assert active.encode() not in t.raw
    assert t.text.count(r"A\x1b]0;title") >= 7 and "[red]markup[/red]" in t.text


def test_a_key_is_masked_in_output_and_diffs(user):
    user.write("notes.txt", f"{KEY}\nold\n")
    patch = Patch("*** Begin Patch\n*** Update File: notes.txt\n@@\n-old\n+new\n*** End Patch")
    with terminal(user, [Reply(calls=[Shell("cat notes.txt"), patch]), DONE]) as t:
        t.ask("Go.")
        t.send("!cat notes.txt; echo $((6 * 7))")
        t.see("42")

    assert "+ new" in t.text and KEY.encode() not in t.raw + user.logged()


@pytest.mark.parametrize("key", [ESC, ctrl("c")])
def test_a_key_stops_the_turn_and_keeps_the_session_and_the_draft(user, key):
    with terminal(user, [shell("echo beg$((1))n; sleep 300"), DONE]) as t:
        t.send("Go.")
        t.see("beg1n")  # Output shows while the command runs.
        t.type("half a thought")
        t.press(key)
        t.see("Stopped.")
        assert t.caret_line == "› half a thought"
        t.press(ENTER)
        t.see("Done.")

    assert user.events("turn_ended")[0]["reason"] == "interrupted"
    assert b"half a thought" in t.requests[-1].body


@pytest.mark.parametrize("how", ["ctrl-d", "ctrl-c", "sigterm"])
def test_leaving_ends_the_turn_and_gives_the_terminal_back(user, how):
    with terminal(user, [shell("echo beg$((1))n; sleep 300")]) as t:
        t.send("Go.")
        t.see("beg1n")
        if how == "ctrl-c":
            t.press(ctrl("c"))
            t.idle()
            t.press(ctrl("c"), ctrl("c"))
        else:
            t.press(ctrl("d")) if how == "ctrl-d" else t.process.terminate()

        assert t.exit_code() == (128 + signal.SIGTERM if how == "sigterm" else 0)
        assert_given_back(t)
    assert f"refold --resume {user.log.stem}" in t.text
    assert user.events("turn_ended")[-1]["reason"] == "interrupted"


def test_a_closed_terminal_ends_the_turn(user):
    with terminal(user, [shell("echo beg$((1))n; sleep 300")]) as t:
        t.send("Go.")
        t.see("beg1n")
        t.hang_up()
        wait_until(lambda: t.process.poll() is not None)

    assert user.events("turn_ended")[-1]["reason"] == "interrupted"


def test_a_failure_to_start_gives_the_terminal_back_and_says_why(user):
    with terminal(user, (), "--model", "nobody", wait=False) as t:
        assert t.exit_code() == 2 and t.modes == t.modes_before

    assert t.text.startswith("refold: there is no provider 'nobody'") and not user.logs()


# Python loads this at start-up. After SIGUSR1, a library fails under refold as a bug would.
_BREAKER = """
import pkgutil, signal

def fail(*arguments, **options):
    raise ZeroDivisionError("broken")

signal.signal(signal.SIGUSR1, lambda *_: setattr(pkgutil.resolve_name({owner!r}), {name!r}, fail))
"""


def assert_given_back(t):
    assert t.modes == t.modes_before and not t.display.cursor.hidden
    for mode in (b"2004", b"2026"):  # Marked pastes, and output that is held for a whole frame.
        assert t.raw.rfind(b"\x1b[?%sl" % mode) > t.raw.rfind(b"\x1b[?%sh" % mode)


def test_a_crash_while_loading_gives_the_terminal_back(user):
    user.write("broken/rich.py", 'raise ZeroDivisionError("broken")')
    with closing(Terminal(user, env={"PYTHONPATH": str(user.project / "broken")})) as t:
        assert t.exit_code() == 1
        assert_given_back(t)

    assert t.text.endswith("ZeroDivisionError: broken")


@pytest.mark.parametrize(
    ("owner", "name"),
    [("prompt_toolkit.layout:HSplit", "write_to_screen"), ("rich.text:Text", "truncate")],
)
def test_a_crash_while_drawing_ends_the_turn_and_gives_back_the_terminal_and_the_draft(
    user, owner, name
):
    user.write("broken/sitecustomize.py", _BREAKER.format(owner=owner, name=name))
    env = {"PYTHONPATH": str(user.project / "broken")}
    with (
        ScriptedProvider([shell("echo beg$((1))n; sleep 300")]) as provider,
        closing(Terminal(user, "--base-url", provider.url, "Go.", env=env)) as t,
    ):
        t.see("beg1n")
        t.type("half a thought")
        t.process.send_signal(signal.SIGUSR1)

        assert t.exit_code() == 1
        assert_given_back(t)

    assert "Not sent:\nhalf a thought" in t.text and "ZeroDivisionError('broken')" in t.text
    assert f"refold --resume {user.log.stem}" in t.text
    assert user.events("turn_ended")[-1]["reason"] == "interrupted"


def test_no_color_means_none_and_a_narrow_terminal_still_fits(user):
    answer = Reply("# Title\nSome **bold** words, enough to wrap.\n```py\nx = 1\n```\n|a|b|\n")
    with terminal(user, [shell("false"), answer], columns=30, rows=8, env={"NO_COLOR": "1"}) as t:
        t.ask("Go.")
        t.send("/permissions")
        t.see("1. auto")

    assert "  Some bold words, enough to\n  wrap." in t.text
    assert {(cell.fg, cell.bg) for row in t.rows for cell in row} == {("default", "default")}


def test_a_dumb_terminal_gets_plain_lines_and_can_still_approve_and_undo(user):
    script, env = [shell("touch made"), DONE], {"TERM": "dumb"}
    with terminal(user, script, "--permission", "ask", env=env, wait=False) as t:
        t.until(lambda: t.caret_line == ">")
        t.press("First line\nsecond line\n")
        t.see("A letter")
        t.press("y\n")
        t.see("Done.")
        t.until(lambda: t.caret_line == ">")
        assert (user.project / "made").exists()
        t.press("/undo\n")
        t.see("A letter", 2)
        t.press("y\n")
        t.see("Changed 1 path")
        t.leave()

    assert b"\x1b" not in t.raw and not (user.project / "made").exists()
    assert [event["text"] for event in user.events("user_message")] == ["First line\nsecond line"]


@needs("tmux")
@pytest.mark.parametrize("paragraphs", [1, 15], ids=["on the screen", "in the scrollback"])
def test_a_new_width_erases_nothing_that_was_printed_before(user, paragraphs):
    """tmux wraps old rows again, as most terminals do."""
    mine = [f"mine{number}" for number in range(8)]
    words = [f"word{number}x" for number in range(30 * paragraphs)]
    answer = "\n\n".join(" ".join(words[at : at + 30]) for at in range(0, len(words), 30))

    def tmux(*arguments):
        command = ["tmux", "-u", "-S", "tmux.socket", "-f", "/dev/null", *arguments]
        environment = user.env | NO_KEYRING
        return subprocess.check_output(command, cwd=user.root, env=environment, text=True)

    with ScriptedProvider([Reply(answer)]) as provider:
        refold = shlex.join([*PROGRAM, "--base-url", provider.url, "Go."])
        script = f"printf '%s\\n' {' '.join(mine)}; cd project; exec {refold}"
        tmux("new-session", "-d", "-x", "100", "-y", "30", script)
        try:
            wait_until(lambda: " out · " in tmux("capture-pane", "-p"))
            for width, per_row in ((50, 4), (120, 12)):
                tmux("resize-window", "-x", str(width))
                row = re.compile(rf"(?m)^  word\d+x( word\d+x){{{per_row},{per_row + 4}}}$")
                wait_until(lambda: len(row.findall(tmux("capture-pane", "-p"))) >= 2)  # noqa: B023
            shown = tmux("capture-pane", "-p", "-J", "-S", "-")
        finally:
            tmux("kill-server")

    assert shown.split()[:8] == mine and set(words) <= set(shown.split())
    assert shown.count(words[0]) == 1 or paragraphs == 1
