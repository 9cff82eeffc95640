"""The transcript: what it leaves out, its viewer, reflow, resume and /copy."""

import base64
import re
import signal
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.cli.present.call_text import lookups_of
from refold.cli.present.diffs import FileDiff
from refold.cli.present.records import Call
from refold.cli.terminal import diff_rows, entries, scrollback, theme
from refold.cli.terminal.pager import Pager
from refold.cli.terminal.slash.reading import code_blocks
from refold.events.history import Printed, ToolResult
from refold.events.types import ToolFinished, UserMessage
from refold.events.values import ToolCall
from support.scripted_provider import Patch, Reply, Shell
from support.terminal import ENTER, ESC, ctrl, terminal
from support.user import DONE, shell

pytestmark = pytest.mark.anyio

PROSE = "A sentence that is long enough to be wrapped in a window of sixty columns, twice over."
TABLE = "| Name | What it is for |\n|---|---|\n| parser | It reads settings and reports mistakes |"


def test_twenty_reads_are_a_few_lines_and_a_failure_stands_out(user):
    for number in range(18):
        user.write(f"f{number}.py", "inside\n" * 30)
    reads = [Reply(reasoning="Hmm.", calls=[Shell(f"cat f{n}.py")]) for n in range(18)]
    script = [*reads, shell("grep -r absent .", "ls"), shell("cat gone.py"), DONE]
    with terminal(user, script) as t:
        t.ask("Go.")

    explored = t.text[t.text.index("● Explored · 20 calls") : t.text.index("● $ cat gone.py")]
    assert len(explored.strip().splitlines()) <= 5 and "inside" not in t.text
    assert "f0.py, f1.py" in explored and "absent (no match)" in explored
    assert "No such file" in t.text and "└ exit 1" in t.text


def finished(command, code=0, output=""):
    request = ToolCall(id="1", name="exec_command", arguments=f'{{"cmd": "{command}"}}')
    end = ToolFinished(call_id="1", outcome="failed" if code else "ok", exit_code=code)
    return Call(None, request, None, Printed(output), ToolResult(end, Printed(output)))


@pytest.mark.parametrize(
    ("command", "looks"),
    [
        ("sed -n 1,20p a.py | head -n 5", ["Read a.py"]),
        ("cd src && cat a b; ls", ["Read src/a", "Read src/b", "List src"]),
        ("rg -n -g '*.py' -C 3 'def main' src 2>/dev/null", ["Search def main in src"]),
        ("git log --oneline | wc -l", ["Git log"]),
        ("cat a > b", []),
        ("cat a && make", []),
        ("cat $FILE", []),
        ("cat a; sleep 60", []),
        ("echo hello", []),
    ],
)
def test_only_a_command_that_does_nothing_but_look_is_summarised(command, looks):
    assert [" ".join(look) for look in lookups_of(finished(command))] == looks


def test_the_viewer_finds_and_opens_anything_of_an_earlier_turn_also_after_a_resume(user):
    first = Reply(reasoning="Well. " * 40 + "The last thought.", calls=[Shell("seq 100001 120000")])
    for script, arguments in (([first, DONE, DONE], ()), ((), ("--continue",))):
        with terminal(user, script, *arguments) as t:
            if script:
                t.ask("Go.")
                t.ask("More.")
            assert "The last thought" not in t.text and "120000" in t.text
            before = t.text
            t.press(ctrl("o"))
            t.see("q close")
            t.press("/110000", ENTER)  # The middle of a long output is only in the log.
            t.see("│ 110001")
            t.press("/last THOUGHT", ENTER)
            t.see("No match")
            t.press("/last thought", ENTER)
            t.see("The last thought.")
            t.press("q")
            t.until(lambda: t.text == before)  # noqa: B023


def test_a_turn_goes_on_behind_the_viewer_and_a_signal_there_restores_the_terminal(user):
    script = [shell("echo wait$((1))ng; until [ -e go ]; do sleep 0.02; done"), Reply("Behind.")]
    with terminal(user, script) as t:
        t.send("Go.")
        t.see("wait1ng")
        t.press(ctrl("o"))
        t.see("q close")
        user.write("go", "")
        t.see("Behind.")
        t.process.terminate()
        assert t.exit_code() == 128 + signal.SIGTERM

    assert t.text.count("Behind.") == 1 and "q close" not in t.text
    assert t.raw.rfind(b"\x1b[?1049l") > t.raw.rfind(b"\x1b[?1049h")


def some_entries():
    output = "".join(f"line {number}\n" for number in range(250))
    return [
        entries.prompt(UserMessage(text="First needle"), starts_turn=True),
        entries.aside("Thought", "a\n" * 30 + "needle"),
        entries.call(finished("make", 1, output), lambda: output + "needle, needle\nend"),
        entries.prompt(UserMessage(text="word\n" * 40), starts_turn=True),
        entries.answer(f"{PROSE}\n```\n{'x' * 200}\n```"),
    ]


MOVES = [
    *(lambda pager, step=step: pager.scroll(step * 7) for step in (-1, 1, -50, 50)),
    *(lambda pager, step=step: pager.select(step) for step in (-1, 1)),
    *(lambda pager, step=step: pager.go_to_prompt(step) for step in (-1, 1)),
    *(lambda pager, step=step: anyio.run(pager.find, step) for step in (-1, 1)),
    *(lambda pager, width=width: pager.page(width, 12) for width in (20, 90)),
    *(Pager.toggle, Pager.toggle_all, Pager.go_to_start, Pager.go_to_end),
]


@given(st.lists(st.sampled_from(MOVES), max_size=12))
def test_the_viewer_always_fills_the_screen_and_never_overflows_it(moves):
    pager = Pager(some_entries())
    pager.set_query("needle")
    pager.page(40, 12)
    for move in moves:
        move(pager)
        rows = pager.page(pager.width, 12)
        assert len(rows) == 12 and all(row.cell_len <= pager.width for row in rows)


async def test_a_search_visits_each_match_from_the_newest_and_wraps_around():
    pager, visited = Pager(some_entries()), []
    pager.page(60, 12)
    pager.set_query("needle")
    for _ in range(4):
        visited.append((await pager.find(-1), pager.selected))
        assert any("needle" in row.plain for row in pager.page(60, 12))

    assert visited == [("", 2), ("", 1), ("", 0), ("Continued from the end", 2)]


def test_a_narrower_window_gets_prose_tables_and_reports_wrapped_again_at_words(user):
    script = [shell(f"true {PROSE}"), Reply(f"{PROSE}\n\n{TABLE}")]
    with terminal(user, script, columns=100, rows=60) as t:
        t.ask("Go.")
        t.send("/audit")
        t.see("prompt turn 1")
        t.idle()
        t.type("half a thought")
        words = set(re.findall(r"[a-z]{2,}", t.text))
        t.resize(50, 60)
        t.until(lambda: "Redrawn" in t.text and t.caret_line == "› half a thought")

    assert "wrapped in\n  a window" in t.text and t.text.count("Go.") == 2
    # The project's path in the banner is one long word, so it may be broken anywhere.
    redrawn = t.text.partition("new width")[2].partition("Esc Esc rewinds")[2]
    assert "Go." in redrawn and set(re.findall(r"[a-z]{2,}", redrawn)) <= words


def test_a_resume_shows_the_users_own_commands_and_a_rewind_leaves_the_viewer(user):
    with terminal(user, [DONE, Reply("Unwanted.")]) as t:
        t.send("!echo out$((1))")
        t.see("out1")
        t.idle()
        t.ask("First.")
        t.ask("Second.")
        t.press("/undo", ENTER)
        t.see("takes this back")
        t.press(ctrl("o"))
        t.see("turn 1 of 1")
        assert "Unwanted." not in t.text
    with terminal(user, (), "--continue") as t:
        t.see("! echo out$((1)) │ out1 › First. Done.")


def test_a_resume_shows_all_27_turns(user):
    with terminal(user, [Reply(f"Answer {number}.") for number in range(27)]) as t:
        for number in range(27):
            t.press(f"Prompt {number}.", ENTER)
            t.until(lambda: t.raw.count(" out · ".encode()) > number)  # noqa: B023
    with terminal(user, (), "--continue") as t:
        t.see("".join(f"› Prompt {number}. Answer {number}." for number in range(27)))


async def test_past_the_limit_a_resume_says_what_it_shows(monkeypatch):
    monkeypatch.setattr(scrollback, "MAX_ROWS", 19)
    printed = []
    screen = SimpleNamespace(width=80, print=printed.extend)
    prompt = entries.prompt(UserMessage(text="Go."), starts_turn=True)
    await scrollback.Scrollback(screen).add_many([prompt, entries.answer("Done.")] * 27)

    assert "Showing the last 5 of 27 turns. Ctrl-O shows everything." in printed[1]
    assert sum("Go." in line for line in printed) == 5


def test_a_diff_has_syntax_colours_and_marks_only_the_changed_words():
    patch = "@@ -1,2 +1,3 @@\n-def total(items):\n+import os\n+def total(items, tax):\n pass\n"
    rows = list(diff_rows.rows("a.py", diff_rows.lines_of(FileDiff.parse("a.py", patch)), 80))
    styled = [{(row.plain[a:b], style) for a, b, style in row.spans} for row in rows]

    assert {("def", "magenta"), (", tax", "bold underline")} <= styled[2]
    assert not any(style == "bold underline" for _, style in styled[1] | styled[3])


@pytest.mark.parametrize(("background", "tint"), [("10/10/10", "15271"), ("ff/ff/ff", "def0e")])
def test_a_diff_is_tinted_to_suit_the_background(user, background, tint):
    patch = Patch("*** Begin Patch\n*** Add File: a.py\n+x = 1\n*** End Patch")
    env = {"COLORTERM": "truecolor"}
    with terminal(user, [Reply(calls=[patch]), DONE], background=background, env=env) as t:
        t.ask("Go.")

    assert any(cell.bg.startswith(tint) for row in t.rows for cell in row)
    assert user.events("user_message")[0]["text"] == "Go."


@pytest.mark.parametrize("cut", range(3, 26, 4))
def test_the_terminals_answer_is_never_typed_however_it_is_split(cut, monkeypatch):
    monkeypatch.setattr(theme, "tints", {})
    sent = "a\x1b]11;rgb:ffff/ffff/ffff\x1b\\b\x1b"
    read = theme.without_answer(iter([sent[:cut], sent[cut:]]).__next__)

    assert read() + read() == "ab\x1b" and theme.tints


def copied(t):
    found = re.findall(rb"\x1b\]52;c;(.*?)\x07", t.raw)
    return [base64.b64decode(each).decode() for each in found]


def test_copy_sends_the_answer_or_a_block_as_written_to_the_users_own_terminal(user):
    answer = f"**{PROSE}**\n```make\nall:\n\tcc 中.c\n```\n```sh\nls \x1b[201~\n```"
    user.write("bin/xclip", "#!/bin/sh\ntouch wrong-computer")
    (user.project / "bin/xclip").chmod(0o755)
    env = {"SSH_TTY": "x", "DISPLAY": "none", "PATH": f"{user.project}/bin:{user.env['PATH']}"}
    with terminal(user, [Reply(answer)], env=env) as t:
        t.ask("Go.")
        t.send("/copy")
        t.send("/copy code")
        t.choose("all:")
        t.idle()
        t.press("/copy 3", ENTER)
        t.see("has 2 code blocks")

    assert copied(t) == [answer.replace("\x1b", r"\x1b"), "all:\n\tcc 中.c"]
    assert "wrong-computer" not in user.files()


def test_a_code_block_in_a_list_or_around_another_is_copied_whole():
    text = "1. Run:\n\n   ```sh\n   make\n     test\n   ```\n\n````md\n```\nx\n```\n````"
    assert code_blocks(text) == [("sh", "make\n  test"), ("md", "```\nx\n```")]


def test_the_preview_of_an_undo_shows_a_merge_with_the_users_edit_and_opens_in_the_viewer(user):
    user.write("a.txt", "".join(f"{number}\n" for number in range(100, 140)))
    with terminal(user, [shell("sed -i '1,30s/^/new/' a.txt"), DONE]) as t:
        t.ask("Go.")
        user.write("a.txt", edited := user.read("a.txt") + "mine\n")
        t.send("/undo")
        t.see("Restore a.txt +30 -30 1 - new100")
        t.see("Enter to confirm")
        t.press(ctrl("o"))
        t.see("A question is waiting")
        t.press("/129", ENTER)
        t.see("30 + 129")
        t.press("q")
        t.see("Enter to confirm")
        t.press(ESC)
        t.see("Nothing was changed")

    assert user.read("a.txt") == edited
