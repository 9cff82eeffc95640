import hashlib
import os
import subprocess

import pytest

from support.rules import texts
from support.scripted_provider import HttpError, Reply, ScriptedProvider, Shell, Usage
from support.user import DONE, KEY, shell, wait_until


def test_the_answer_goes_to_stdout_and_progress_to_stderr(user):
    script = [
        Reply(text="Looking.", calls=[Shell("ls")]),
        Reply(text="The answer.", usage=Usage(1900, 40, 1500)),
    ]
    run = user.ask("Go.", script).expect()

    assert run.out == "The answer.\n"
    assert run.err.startswith("Looking.\n$ ls\n2,000 tokens in (75% cached), 50 out · $0.000")
    assert hashlib.sha256(user.log.read_bytes()).hexdigest() in run.err


def test_json_mode_prints_the_logs_own_lines_then_this_runs_result(user):
    user.work("Earlier.")
    before = user.log.read_text()
    script = [shell("echo hi"), Reply(text="Done.", usage=Usage(300, 5, 200))]
    run = user.ask("Go.", script, "--continue", "--mode", "json").expect()

    *events, _ = run.out.splitlines(keepends=True)
    result = run.lines[-1]
    assert before + "".join(events) == user.log.read_text()
    assert (result["type"], result["session"], result["text"]) == ("result", user.log.stem, "Done.")
    assert result["usage"] == {"input": 400, "cache_read": 200, "output": 15}
    assert result["cost"] in (pytest.approx(79.2e-6), pytest.approx(39.6e-6))  # Peak, off-peak.
    assert result["head"] == hashlib.sha256(user.log.read_bytes()).hexdigest()


def test_json_mode_ends_with_a_result_after_a_failure_too(user):
    run = user.ask("Go.", [HttpError(401, f"Bad key {KEY}")], "--mode", "json").expect(1)

    assert (run.lines[-1]["session"], run.lines[-1]["reason"]) == (user.log.stem, "failed")
    assert "Check DEEPSEEK_API_KEY" in run.err and KEY not in run.out + run.err


def test_an_unknown_price_shows_as_unknown(user):
    run = user.ask("Go.", [DONE], "--model", "deepseek/next", "--mode", "json").expect()
    assert run.lines[-1]["cost"] is None and "cost unknown" in run.err


@pytest.mark.parametrize("option", ["--max-steps", "--max-cost"])
def test_a_budget_exits_3_survives_a_resume_and_can_be_raised(user, option):
    step = Reply(calls=[Shell("true")], usage=Usage(1000, 165_000))
    # The price depends on the time of day, so the cost limit is set from the cost of one step.
    answer = Reply(text="Done.", usage=step.usage)
    cost = user.ask("Go.", [answer], "--mode", "json").expect().lines[-1]["cost"]
    limit = option, "2" if option == "--max-steps" else str(1.5 * cost)
    run = user.ask("Go.", [step] * 9, *limit).expect(3)

    assert len(run.requests) == 2 and option in run.err
    assert not user.ask("On.", [DONE], "--continue").expect(3).requests
    assert len(user.ask("On.", [step] * 9, "--continue", *limit).expect(3).requests) == 2
    user.ask("On.", [DONE], "--continue", *limit).expect(0)


@pytest.mark.parametrize(
    ("prompt", "piped", "sent"),
    [
        ("", b"\xef\xbb\xbfFrom the pipe \xff", "From the pipe \ufffd"),
        ("Why?", b"FAILED", "Why?\n\n<stdin>\nFAILED\n</stdin>"),
        ("- one\n- two", b"", "- one\n- two"),
        ("log", b"\n", "log"),
        (os.fsdecode(b"caf\xe9"), b"", "caf\ufffd"),
    ],
)
def test_the_prompt_is_the_argument_and_what_is_piped(user, prompt, piped, sent):
    assert texts(user.ask(prompt, input=piped).expect().last_body, "user") == [sent]


def test_the_prompt_may_come_after_other_flags(user):
    with ScriptedProvider([DONE]) as provider:
        user.run("-p", "--base-url", provider.url, "Late.").expect()
    assert texts(provider.turns[0].body, "user") == ["Late."]


def test_an_open_pipe_that_nobody_writes_to_is_not_waited_for(user):
    with user.asking("Go.", [DONE], stdin=subprocess.PIPE) as process:
        assert process.wait(30) == 0
        assert b"Nothing came on standard input" in process.stderr.read()


def test_a_closed_pipe_ends_the_run_cleanly(user):
    script = [shell("while [ ! -e closed ]; do sleep 0.02; done", "touch ran"), DONE]
    with user.asking("Go.", script, "--mode", "json") as process:
        wait_until(lambda: b"tool_started" in user.logged())
        process.stdout.close()
        user.write("closed", "")
        assert process.wait(30) == 130
        assert b"Traceback" not in process.stderr.read()

    assert user.events()[-1]["type"] == "turn_ended" and not (user.project / "ran").exists()


def test_closed_standard_streams_never_become_the_log(user):
    with user.asking("Go.", [shell("ls"), DONE], preexec_fn=lambda: os.closerange(0, 3)) as process:
        assert process.wait(30) == 0
    assert user.events()[-1]["reason"] == "done"


def test_escape_sequences_from_the_model_and_from_commands_stay_text(user):
    attack = "\x1b]0;title\x07\x1b[2J\x9b1m\r"
    script = [
        Reply(text=attack + "a", calls=[Shell(f"echo '{attack}'; false")]),
        Reply(text=attack),
    ]
    runs = [user.ask(attack + "Go.", script), user.run("log"), user.run("sessions")]
    runs += [user.run("log", "--json"), user.run("sessions", "--json")]

    for run in runs:
        assert not set(run.expect().out + run.err) & set("\x1b\x07\x9b\r")


@pytest.mark.parametrize(
    ("arguments", "env", "named"),
    [
        (["-p", "Go."], {"DEEPSEEK_API_KEY": " "}, "DEEPSEEK_API_KEY is not set. Export it"),
        (["-p", "Go."], {"DEEPSEEK_API_KEY": "sk-密钥"}, "DEEPSEEK_API_KEY holds"),
        (["-p", "Go."], {"REFOLD_STALL_TIMEOUT": "soon"}, "REFOLD_STALL_TIMEOUT: stall_timeout"),
        (["-p", "Go.", "--contine"], {}, "--continue"),
        (["-p", "Go.", "--mode", "xml"], {}, "json"),
        (["-p", "Go.", "--max-cost", "nan"], {}, "--max-cost"),
        (["-p", "Go.", "--model", "nobody/x"], {}, "deepseek"),
        (["-p", "Go.", "--base-url", "localhost:8080"], {}, "http://"),
        (["-p", "Go.", "--base-url", "http://me:secret@localhost"], {}, "without a password"),
        (["-p", "Go.", "--writable", "~/cahce"], {}, "~/cahce writable: it does not exist"),
        (["-p", "Go.", "--resume", "f00"], {}, "no session 'f00'. `refold sessions"),
        (["-p", "Go.", "--continue"], {}, "no session in"),
        (["-p", "Go.", "--continue", "--resume", "x"], {}, "one of them"),
        (["-p", "fix", "the", "test"], {}, "in quotes"),
        (["-p"], {}, "prompt is empty"),
        (["--continue"], {}, "goes with a prompt"),
        (["-C", "nowhere", "sessions"], {}, "nowhere"),
        (["sesions"], {}, "Did you mean `sessions`?"),
        (["fix it"], {}, "-p"),
        (["log", "f00"], {}, "no session"),
        (["status", "gone.jsonl"], {}, "no log at"),
    ],
)
def test_bad_usage_exits_2_with_one_line_and_logs_nothing(user, arguments, env, named):
    run = user.run(*arguments, env=user.env | env).expect(2)

    assert named in run.err and run.err.count("\n") == 1
    assert run.out == "" and not user.logs()


def test_a_prompt_past_the_limit_is_refused_without_reading_it_all(user):
    with open("/dev/zero", "rb") as endless:
        assert "over 4 MB" in user.run("-p", stdin=endless).expect(2).err


def test_a_missing_key_logs_no_switch(user):
    user.work("First.")
    before = user.log.read_bytes()
    del user.env["DEEPSEEK_API_KEY"]

    user.ask("Go.", [], "--continue", "--transport", "chat").expect(2)
    assert user.log.read_bytes() == before


def test_a_proxy_variable_does_not_break_a_local_model(user):
    user.env["ALL_PROXY"] = "socks://127.0.0.1:1"
    assert user.ask("Go.").expect().out == "Done.\n"
