import re
import time

import pytest

from support.rules import texts
from support.scripted_provider import Patch, Reply, ToolCall
from support.user import DONE, KEY, shell


def results(user, *steps, **options):
    _, requests = user.work("Go.", [*steps, DONE], **options)
    return texts(requests[-1].body, "result")


def tool(name, **arguments):
    return Reply(calls=[ToolCall(name, arguments)])


def edit(path, old, new):
    return f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch\n"


def test_a_result_starts_with_the_exit_code_and_has_both_streams_in_order(user):
    user.write("sub/here.txt", "")
    step = tool("exec_command", cmd="ls; echo oops >&2; echo last; exit 3", workdir="sub")
    assert results(user, step) == ["Exit code: 3\nhere.txt\noops\nlast\n"]


def test_a_timeout_keeps_the_output_so_far(user):
    [result] = results(user, tool("exec_command", cmd="echo early; sleep 60", timeout_ms=500))
    assert "Stopped after 0.5 s" in result and result.endswith("early\n")


@pytest.mark.parametrize("command", ["seq 100", "seq 100; sleep 0.4; echo more"])
def test_output_is_logged_once(user, command):
    assert "41\n42\n" in results(user, shell(command))[0]
    assert user.stored().count(b"\\n42\\") == 1


def test_long_output_loses_its_middle_and_recall_gets_it_back(user):
    [result] = results(user, shell("seq 100000"))
    seq, offset = map(int, re.search(r"seq=(\d+) and offset=(\d+)", result).groups())
    page, hits, wrong = results(
        user,
        tool("recall", seq=seq, offset=offset),
        tool("recall", seq=seq, query="54321"),
        tool("recall", seq=9999),
        resume="last",
    )[1:]

    whole = "".join(f"{n}\n" for n in range(1, 100_001))
    assert result.startswith("Exit code: 0\n1\n2\n") and result.endswith("99999\n100000\n")
    assert len(result) < 31_000
    assert page.endswith(whole[offset : offset + 20_000])
    assert hits == f"seq={seq} offset={whole.index('54321')}: 54321"
    assert "Nothing in this conversation" in wrong


@pytest.mark.parametrize(
    "command",
    [
        "yes | head -c 60000000",
        "head -c 9000000 /dev/urandom",
        "head -c 5000000 /dev/zero | tr '\\0' x",
        "yes 汉字 | tr -d '\\n' | head -c 5000000",
    ],
)
def test_endless_or_binary_output_is_bounded_and_says_what_was_left_out(user, command):
    [result] = results(user, shell(f"{command}; echo THE-END"))

    assert len(result) < 31_000 and "characters left out" in result
    assert result.startswith("Exit code: 0") and result.endswith("THE-END\n")
    assert len(user.stored()) < 12_000_000


def test_reading_a_fifo_ends_at_the_timeout(user):
    step = tool("exec_command", cmd="mkfifo $TMPDIR/pipe; cat $TMPDIR/pipe", timeout_ms=300)
    assert "Stopped after" in results(user, step)[0]


def test_several_edits_to_one_file_in_one_reply_land_in_order(user):
    user.write("a.txt", "one\r\nend")
    calls = [Patch(edit("a.txt", "one", "two")), Patch(edit("a.txt", "two", "three"))]

    assert all("Success" in result for result in results(user, Reply(calls=calls)))
    assert user.read("a.txt") == "three\r\nend"
    assert user.events("patch_applied")[0]["files"] == [
        {"path": "a.txt", "action": "modified", "added": 1, "removed": 1}
    ]


def test_a_patch_in_a_shell_heredoc_is_a_patch(user):
    user.write("sub/a.txt", "one\n")
    command = f"cd sub && apply_patch <<'EOF'\n{edit('a.txt', 'one', '$HOME `two`')}EOF"

    assert results(user, shell(command))[0].startswith("Exit code: 0\nSuccess")
    assert user.read("sub/a.txt") == "$HOME `two`\n"


def test_the_plan_is_logged_and_survives_a_resume(user):
    plan = [{"step": "Read", "status": "completed"}, {"step": "Fix", "status": "in_progress"}]
    twice = [{"step": step, "status": "in_progress"} for step in "ab"]
    found = results(user, tool("update_plan", plan=plan), tool("update_plan", plan=twice))
    user.work("More.", resume="last")

    assert found[0] == "Plan updated." and "At most one" in found[1]
    assert user.run("status", "--json").lines[0]["plan"] == plan


def test_commands_get_no_key_under_any_name(user):
    user.env |= {"OPENAI_API_KEY": "sk-other-key", "COPY": f"Bearer {KEY}", "MINE": "kept"}
    [result] = results(user, shell("env"))

    assert "MINE=kept" in result
    assert not re.search("API_KEY|COPY|masked", result)


def test_a_key_never_reaches_the_log_or_the_model(user):
    user.write("half", KEY[:9])
    user.write("rest", KEY[9:])
    script = [
        shell("cat half; sleep 0.3; cat rest", "seq 9000; cat half rest; seq 9000"),
        Reply(text=[KEY[:5], KEY[5:12], KEY[12:]], pace_s=0.06),
    ]
    answer, requests = user.work(f"My key is {KEY}", script)

    assert answer.text == "[masked DEEPSEEK_API_KEY]"
    assert texts(requests[1].body, "result")[0] == "Exit code: 0\n[masked DEEPSEEK_API_KEY]"
    assert KEY.encode() not in user.stored() + requests[1].body
    assert KEY[5:12].encode() not in user.log.read_bytes()


def test_a_mask_is_never_written_over_the_real_key(user):
    del user.env["DEEPSEEK_API_KEY"]
    saved = f"\ufeffDEEPSEEK_API_KEY = {KEY} \r\n\r\nnot a setting\r\n"
    user.write(".env", saved)
    rewrite = "echo 'DEEPSEEK_API_KEY=[masked DEEPSEEK_API_KEY]' > .env"
    _, requests = user.work("Go.", [shell("cat .env", rewrite), DONE])

    seen, refused = texts(requests[1].body, "result")
    assert requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in seen and "Nothing was run" in refused
    assert user.read(".env") == saved


def test_a_deep_repository_is_protected_from_a_command_that_runs_in_it(user):
    user.git("init", "-q", "a/b/c/deep")
    before = user.read("a/b/c/deep/.git/config")
    time.sleep(0.05)  # It must be older than the session, by the clock that dates files.
    call = ToolCall("exec_command", {"cmd": "git config core.pager x", "workdir": "a/b/c/deep"})

    user.work("Go.", [Reply(calls=[call]), DONE])

    assert user.read("a/b/c/deep/.git/config") == before
