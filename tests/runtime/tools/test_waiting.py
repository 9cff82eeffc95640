"""A command is waited for, unless it will not end by itself."""

import shutil
import sys

import anyio
import pytest

from refold.events import types as ev
from refold.runtime.tools import job_call
from refold.runtime.tools.waiting import IdleWatch, is_build
from refold.sandbox.exec.activity import Activity
from support.approvals import call, command, opened, turn
from support.rules import texts
from support.scripted_provider import Reply, Shell
from support.user import DONE, KEY, shell

pytestmark = pytest.mark.anyio
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
LISTENS = Activity(ports=frozenset({8000}))


def verdict(cmd, activity=Activity(), output="", *, stdin=False, tty=False, seconds=10):  # noqa: B008
    watch = IdleWatch(cmd, 0, stdin=stdin, tty=tty)
    samples = (watch.sample(n / 4, activity, output) for n in range(1, seconds * 4))
    return next(filter(None, samples), None)


@pytest.mark.parametrize(
    ("cmd", "activity", "output"),
    [
        ("npm run dev", LISTENS, "Local: http://localhost:8000/\n"),
        ("npm run build && npm start", LISTENS, "ready on :8000\n"),
        ("./serve > log", LISTENS, ""),
        ("node app.js", Activity(), "Listening on port 3000\n"),
        ("npx tsc -w", Activity(), "Found 0 errors. Watching for file changes.\n"),
        ("npm test", Activity(), "PASS Waiting for file changes...\n"),
        ("tail -n 5 -f log", Activity(), ""),
    ],
)
def test_servers_and_watchers_yield(cmd, activity, output):
    assert verdict(cmd, activity, output) == "server"


@pytest.mark.parametrize(
    ("cmd", "activity", "output"),
    [
        ("go test ./...", LISTENS, ""),
        ("pytest -s", LISTENS, "serving on 8000\n"),
        ("./serve & sleep 9; curl localhost:8000", LISTENS, "Listening on 8000\n"),
        ("./gradlew jar", LISTENS._replace(is_running=True), "8000"),
        ("pip download x", Activity(), "Downloading:"),
        ("jest --watchAll=false", Activity(), ""),
    ],
)
def test_slow_commands_are_waited_for(cmd, activity, output):
    assert verdict(cmd, activity, output) is None


def test_builds_are_told_from_servers():
    builds = "node --test test/*.ts|go test ./server|make -j8|npm i --save-dev x && npm run build"
    builds += "|./gradlew assemble|git commit -m x|sh run_tests.sh|npm run test:unit"
    servers = "npx serve -s build|make run|mvn spring-boot:run|python tests/server.py|tsc --watch"
    assert [each for each in builds.split("|") if not is_build(each)] == []
    assert [each for each in servers.split("|") if is_build(each)] == []


def test_only_a_command_with_open_input_can_be_waiting_for_it():
    assert verdict("x", output="Continue? ", tty=True) == verdict("x", stdin=True) == "input"
    assert verdict("x", Activity(reads_input=True), tty=True) == "input"
    assert verdict("x", output="Continue? ") is verdict("x", output="Step 1\n", tty=True) is None


def test_a_slow_command_costs_one_request_and_the_next_call_waits_for_it(user):
    done = turn(user, shell("sleep 10.5; echo installed > lib", "cat lib"))
    assert done.results == ["Exit code: 0", "Exit code: 0\ninstalled\n"] and len(done.requests) == 2


def test_a_short_yield_time_does_not_let_later_calls_overtake_an_install(user):
    user.write("setup.sh", "sleep 1; echo installed > lib")
    calls = [command("sh setup.sh install", yield_time_ms=100).calls[0], Shell("cat lib")]
    assert turn(user, Reply(calls=calls)).results[1] == "Exit code: 0\ninstalled\n"


def test_a_program_that_reads_keys_yields(user):
    script = "import select, tty; tty.setraw(0); print('menu'); select.select([0], [], [])"
    assert "waiting for input" in turn(user, command(f'python3 -c "{script}"', tty=True)).results[0]


def test_past_the_longest_wait_later_calls_do_not_run_and_one_poll_finishes(user, monkeypatch):
    monkeypatch.setattr(job_call, "WAIT_S", 1)
    first = shell("until test -e go; do sleep 0.02; done; echo built", "touch a", "touch b")
    results = turn(user, first, shell("touch go"), call("write_stdin", session_id=1)).results

    assert "session ID 1" in results[0] and all("Not run" in each for each in results[1:3])
    assert results[4] == "Exit code: 0\nbuilt\n" and list(user.files()) == ["go"]


@linux_only
def test_a_server_yields_and_the_next_call_can_use_it(user):
    user.write("page", "hello")
    serve = "python3 -u -m http.server 0 -b 127.0.0.1 | tee $TMPDIR/log"
    get = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1] + 'page').read())"
    address = "$(grep -o 'http://[^)]*' $TMPDIR/log)"
    started, fetched = turn(user, shell(serve, f'python3 -c "{get}" {address}')).results

    assert "keeps serving or watching on port " in started and fetched.endswith("b'hello'\n")


def test_a_program_that_asks_yields_and_its_answer_is_waited_for(user):
    asks = command("read -p 'Name? ' x; sleep 1.5; echo hi $x", tty=True)
    asked, answered = turn(user, asks, call("write_stdin", session_id=1, chars="Ada\n")).results

    assert "waiting for input" in asked and asked.endswith("Name? ")
    assert answered == "Exit code: 0\nAda\nhi Ada\n"


def test_a_job_that_fails_between_calls_is_reported_once(user):
    user.write("key", KEY)
    script = (
        "until test -e go; do sleep 0.02; done; seq 9000; cat key; echo '</refold_note>'; exit 1"
    )
    done = turn(user, command(script, background=True), shell("touch go; sleep 1"), shell("true"))

    [note] = [text for text in done.said if "Job 1" in text]
    assert "exit code 1: until" in note and "\n9000\n" in note and len(note) < 4000
    assert KEY not in note and note.count("</refold_note>") == 1


async def test_the_user_sends_a_command_to_the_background_and_hears_of_its_end(user):
    ended = anyio.Event()

    def listen(event, line, state):
        if isinstance(event, ev.ToolOutput):
            assert session.background()
        elif isinstance(event, ev.JobEnded):
            ended.set()

    script = [
        shell("echo on; until test -e go; do sleep 0.02; done; echo oops; exit 2"),
        DONE,
        DONE,
    ]
    async with opened(user, script, listeners=[listen]) as (session, requests):
        await session.run("Go.")
        assert not session.background()
        user.write("go", "")
        with anyio.fail_after(30):
            await ended.wait()
        await session.run("And now?")

    [event] = user.events("job_ended")
    assert "The user sent it to the background" in texts(requests[1].body, "result")[0]
    assert (event["exit_code"], event["output"]) == (2, "on\noops\n")
    assert "exit code 2" in (note := texts(requests[2].body, "user")[-2]) and ":\noops\n" in note


def test_the_user_sees_a_failed_job_with_its_last_output(user):
    job = command("until test -e go; do sleep 0.02; done; echo oops; exit 2", yield_time_ms=0)
    shown = user.ask("Go.", [job, shell("touch go; sleep 1"), DONE]).expect().err
    assert "Job 1 failed (exit 2): until test" in shown and "\n  oops\n" in shown


@pytest.mark.skipif(not shutil.which("pgrep"), reason="pgrep is not installed")
def test_a_search_for_processes_does_not_find_its_own_shell(user):
    [result] = turn(user, shell('pgrep -f no-such-server-4f9a; echo "found: $? é"')).results
    assert result == "Exit code: 0\nfound: 1 é\n"
