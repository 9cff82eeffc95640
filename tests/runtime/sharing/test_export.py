import json
import subprocess
import zipfile

import pytest

from refold.events import types as ev
from refold.events.log.verify import verify
from refold.events.store.home import Home
from refold.runtime.history.archive import opened
from support.approvals import YES, command, turn
from support.approvals import call as calling
from support.exports import TOKEN, events_in, members, unpacked
from support.logs import call, new_journal, open_journal, reply
from support.scripted_provider import Reply, ScriptedProvider
from support.user import DONE, KEY, add_file, shell


def assert_sound(export, user):
    with opened(export, Home(user.home)) as (log, blobs):
        assert verify(log, blobs).faults == ()
    assert user.run("replay", export).code == 0


def test_an_export_is_viewed_replayed_rolled_back_and_continued_elsewhere(user, colleague):
    user.write("app.py", "one\n")
    user.write(".env", "DB_PASSWORD=vermilion-otter\n")
    user.work(f"Use {TOKEN}.", [shell("echo two >> app.py; echo A=1 >> .env; cat .env"), DONE])
    user.work("More.", [add_file("new.py", "three"), DONE], resume="last")
    export = user.root / "s.refold"
    assert ".env" in user.run("export", "last", "-o", export).expect().out

    colleague.run("view", export, "-o", "page.html").expect()
    (colleague.project / "page.html").unlink()
    colleague.run("replay", export).expect()
    colleague.run("verify", export).expect()
    assert not colleague.logs()

    colleague.write("app.py", "one\ntwo\n")
    colleague.write("new.py", "three\n")
    colleague.write(".env", "DB_PASSWORD=their-own\n")
    session = colleague.run("import", export).expect().out.strip()
    assert session == colleague.log.stem
    colleague.run("fork", session, "--into", colleague.root / "built").expect()
    assert sorted(path.name for path in (colleague.root / "built").iterdir()) == [
        "app.py",
        "new.py",
    ]

    _, requests = colleague.work("Go on.", [shell("echo four >> app.py"), DONE], resume=session)
    assert str(colleague.project).encode() in requests[0].body
    colleague.run("rollback", session, "--to", "start").expect()
    assert colleague.read("app.py") == "one\n"
    assert colleague.read(".env") == "DB_PASSWORD=their-own\n"
    assert not (colleague.project / "new.py").exists()
    colleague.run("verify", session).expect()
    colleague.run("replay", session).expect()
    assert user.read("app.py") == "one\ntwo\n"


@pytest.mark.parametrize("transport", ["responses", "chat", "messages"])
def test_a_credential_is_masked_however_it_was_split(user, exported, transport):
    pieces = ["It is " + TOKEN[:7], TOKEN[7:20], TOKEN[20:] + "."]
    head, tail = TOKEN[:15], TOKEN[15:]
    long_output = (
        f"printf '%9990s' ''; printf {head}; echo {tail}; seq 9000; echo {TOKEN}; seq 9000"
    )
    script = [Reply(reasoning=pieces, text=pieces, calls=shell(long_output).calls), DONE]
    user.work("Go.", script, transport=transport)

    export = exported()

    content = unpacked(export)
    assert TOKEN.encode() not in content
    assert f"{TOKEN[10:]}\n1\n2".encode() not in content  # The half in the stored middle.
    events = events_in(members(export)["session.jsonl"])
    assert [e["type"] for e in events] == [e["type"] for e in user.events()] + ["exported"]
    requests = [event for event in events if event["type"] == "model_requested"]
    assert [request.get("redacted", False) for request in requests] == [False, True]
    assert_sound(export, user)


def test_output_that_came_in_several_events_is_masked_as_one(user, exported):

    journal = new_journal(user.home / "sessions" / "a.jsonl")
    journal.append(ev.UserMessage(text="Go."))
    journal.append(reply(call("c")))
    journal.append(ev.ToolStarted(call_id="c", tool="exec_command"))
    journal.append(ev.ToolOutput(text=f"see {TOKEN[:12]}"))
    journal.append(ev.ToolOutput(text=TOKEN[12:24]))
    journal.append(ev.ToolFinished(call_id="c", outcome="ok", output=f"{TOKEN[24:]} there"))
    journal.close()

    content = unpacked(exported())

    assert not [part for part in (TOKEN[:12], TOKEN[12:24], TOKEN[24:]) if part.encode() in content]
    assert b"there" in content


def test_ignored_and_env_files_stay_behind_wherever_the_log_has_them(user, exported):
    user.write(".gitignore", "notes.txt\nprivate/\nmade.cfg\npin\n")
    user.write("pin", "hunter2")
    user.write("notes.txt", 'the "violet" plan is late\nimport collections\n')
    user.write("private/people.csv", "Ada Quartz,1815\n")
    user.write("api/.env.local", "REGION=marzipan\n")
    user.write("app.py", "import collections\n")
    commands = shell(
        "cat -n notes.txt app.py pin",
        "cat private/*.csv; grep -r REGION api",
        "cp notes.txt copy.txt; rm .gitignore",
    )
    user.work("Go.", [add_file("made.cfg", "colour = chartreuse"), commands, DONE])

    export = exported()

    content = unpacked(export)
    for word in (b"violet", b"Quartz", b"marzipan", b"chartreuse", b"hunter2"):
        assert word in user.stored()
        assert word not in content
    assert b"2\\timport collections" in content  # A line that a shared file has too.
    withheld = events_in(members(export)["session.jsonl"])[-1]["withheld"]
    assert withheld == [
        "api/.env.local",
        "copy.txt",
        "made.cfg",
        "notes.txt",
        "pin",
        "private/people.csv",
    ]
    assert_sound(export, user)


def test_a_tracked_file_is_exported_though_a_rule_matches_it(user, exported):
    user.write(".gitignore", "*.lock\n")
    user.write("deps.lock", "pinned versions\n")
    for arguments in (["init", "-q"], ["add", "-f", "deps.lock"]):
        subprocess.run(["git", *arguments], cwd=user.project, check=True)
    user.work("Go.", [shell("true"), DONE])

    assert b"pinned versions\n" in members(exported()).values()


def test_a_file_with_a_key_is_left_out_and_never_overwritten(user, colleague, exported):
    user.write("settings.py", f"key = '{KEY}'\n")
    user.work("Go.", [shell("echo debug = 1 >> settings.py"), DONE])
    export = exported()
    assert KEY.encode() not in unpacked(export)

    colleague.write("settings.py", real := "key = 'their real one'\ndebug = 1\n")
    colleague.run("import", export).expect()
    undone = colleague.run("undo", "--force")

    assert "settings.py" in undone.out and "not covered" in undone.out
    assert colleague.read("settings.py") == real


def test_a_torn_line_stays_behind(user, exported):
    user.work("Go.")
    with user.log.open("ab") as log:
        log.write(b'{"type":"model_delta","text":["' + TOKEN[:25].encode())
    user.work("Again.", resume="last")
    with user.log.open("ab") as log:
        log.write(b'{"type":"user_message","text":"' + TOKEN[:25].encode())

    assert TOKEN[:25].encode() not in unpacked(exported())


def test_the_arguments_of_programs_do_not_reveal_ignored_files(user, exported):
    user.write(".gitignore", "private/\nnotes.txt\n")
    user.write("private/phrase", "walrus gambit\n")
    user.write("private/job.sh", "/usr/bin/test -n heron\n")
    user.write("notes.txt", "it's the okapi's $door\n")
    user.write("build.sh", '/usr/bin/test -n "$(cat private/phrase)"\nsh private/job.sh\n')
    commands = [
        "sh build.sh",
        'env true "$(cat notes.txt)"',
        "env true \"it's the okapi's $door\"",
        "env true 'a public' argument",
    ]
    user.work("Go.", [shell(*commands), DONE])
    if not user.events("tool_started")[0]["confinement"].get("recorded"):
        pytest.skip("writes cannot be recorded here")
    user.run("view", "-o", user.root / "page.html").expect()

    for shared in (unpacked(exported()), (user.root / "page.html").read_bytes()):
        for word in (b"walrus", b"gambit", b"heron", b"okapi"):
            assert word in user.logged() and word not in shared
        assert b"\"true 'a public' argument\"" in shared and b"/usr/bin/test" in shared


def test_an_export_replaces_only_an_earlier_export_or_an_empty_file(user):
    user.work("Go.")
    kinds = [(), ("--markdown",), ("--atif",)]
    user.write("out", "")
    for kind in (*kinds, ()):
        user.run("export", *kind, "-o", "out").expect()
    with zipfile.ZipFile(user.project / "other.zip", "w") as other:
        other.writestr("notes", "mine")
    user.write("README.md", "# Title\n\nSession handling\n")
    user.write("data.json", '{\n  "schema_version": "1"\n}')
    before = user.files()

    for name, kind in zip(("other.zip", "README.md", "data.json"), kinds, strict=True):
        assert "not an earlier export" in user.run("export", *kind, "-o", name).expect(2).err
    assert user.files() == before


def test_with_nothing_to_hide_the_log_is_exported_as_it_is(user, exported):
    user.write("app.py", "api_key = os.environ['API_KEY']\n")
    user.work("Go.", [shell("cat app.py"), DONE])
    running = open_journal(user.log)

    assert members(exported())["session.jsonl"].startswith(user.log.read_bytes())
    running.close()


def test_a_compacted_and_rolled_back_session_still_replays_once_redacted(user, exported):
    user.work(f"First, pässword {TOKEN}.", [shell(f"echo {TOKEN}; seq 3000"), DONE])
    user.work("Second.", [shell("seq 3000"), DONE], resume="last")

    with ScriptedProvider([Reply(text=f"They use {TOKEN}. " * 20)]) as provider:
        user.run("compact", "--base-url", provider.url).expect()
    user.work("Third.", resume="last")
    user.run("rollback", "--to", "turn:2").expect()
    user.work("Other.", resume="last", transport="chat")

    export = exported()

    assert TOKEN.encode() not in unpacked(export)
    assert_sound(export, user)


def test_untouched_files_can_be_left_out(user, colleague, exported):
    user.write("vendor/big/data.txt", "never touched\n")
    user.write("src/other.py", "nor this\n")
    user.write("src/app.py", "one\n")
    user.work("Go.", [shell("echo two >> src/app.py"), DONE])

    export = exported(touched_only=True)

    assert b"never touched" not in unpacked(export)
    assert events_in(members(export)["session.jsonl"])[-1]["withheld"] == ["src/other.py", "vendor"]
    colleague.write("vendor/big/data.txt", "never touched\n")
    colleague.write("src/app.py", "one\ntwo\n")
    colleague.run("import", export).expect()
    colleague.work("Go.", [shell("rm -r vendor"), DONE], resume="last")
    colleague.run("rollback", "--to", "start").expect()
    assert colleague.read("src/app.py") == "one\n"
    assert colleague.read("vendor/big/data.txt") == "never touched\n"


def test_the_transcript_is_redacted_and_its_text_stays_text(user):
    answer = "<script>a()</script> ![x](http://e/x)\n```html\n<b>kept</b>\n```\n\x1b[2J```"
    user.work(f"Use {TOKEN}", [shell("echo '```'; echo '</details>'"), Reply(text=answer)])

    text = user.run("export", "--markdown").expect().out

    assert TOKEN not in text and "\x1b" not in text
    assert "\\<script>" in text and "!\\[x]" in text
    assert "```html\n<b>kept</b>\n```" in text
    assert "````\nExit code: 0\n```\n</details>\n````" in text


def test_an_export_never_replaces_its_own_log(user):
    user.work("Go.")
    before = user.log.read_bytes()

    user.run("export", "-o", user.log).expect(2)
    assert "cannot write" in user.run("export", "-o", "no/such/folder/x.refold").expect(1).err
    assert json.loads(user.run("export", "--json").expect().out)["redactions"] == 0
    assert user.log.read_bytes() == before


@pytest.mark.parametrize(
    ("hidden", "settings"),
    [
        ("vault", ""),
        ("{project}/vault/plan.txt", ""),
        ("link", ""),
        (None, 'hidden = ["vault"]'),
        (None, 'rules.deny = ["read(vault/plan.txt)"]'),
    ],
)
def test_what_is_hidden_from_the_model_stays_behind(user, exported, hidden, settings):
    user.write("vault/plan.txt", "the launch word is tangerine\n")
    user.write("vault.txt", "anyone may read this\n")
    (user.project / "link").symlink_to("vault")
    turn(user, command("ls"), hidden=(hidden.format(project=user.project),) if hidden else ())
    user.configure(settings)
    user.write("vault/plan.txt", "the launch word is now clementine\n")
    turn(user, command("ls"), resume="last")

    export = exported()

    for content in (unpacked(export), user.run("view", "-o", "-").expect().out.encode()):
        assert b"tangerine" not in content and b"clementine" not in content
    assert b"anyone may read this" in unpacked(export)
    assert_sound(export, user)


def test_a_hidden_file_stays_behind_also_once_it_and_its_rule_are_gone(user, exported):
    user.write("vault/plan.txt", "the launch word is tangerine\n")
    user.configure('hidden = ["vault"]')
    turn(user, command("ls"))
    user.configure("")
    (user.project / "vault/plan.txt").unlink()

    assert b"tangerine" not in unpacked(exported())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (".refold/config.toml", 'hidden = ["vault"]'),
        (".claude/settings.json", '{"permissions": {"deny": ["Read(./vault/*.txt)"]}}'),
    ],
)
def test_what_the_project_hides_from_the_model_stays_behind(user, exported, name, settings):
    user.write("vault/plan.txt", "the launch word is tangerine\n")
    user.write(name, settings)
    turn(user, command("ls"))

    assert b"tangerine" not in unpacked(exported())


def test_a_credential_that_a_job_printed_across_two_calls_is_masked(user, exported):
    user.write("halves", f"{TOKEN[:20]}\n{TOKEN[20:]}\n")
    user.write("tests/token.txt", TOKEN)  # The session does not mask test data.
    halves = "head -1 halves | tr -d '\\n'; read line; tail -1 halves"
    turn(
        user,
        command(halves, stdin=True, yield_time_ms=1000),
        command("echo meanwhile"),
        calling("write_stdin", session_id=1, chars="\n", yield_time_ms=30_000),
    )
    assert TOKEN[20:].encode() in user.logged()

    log = members(export := exported())["session.jsonl"]

    assert TOKEN[:20].encode() not in log and TOKEN[20:].encode() not in log
    assert b"meanwhile\\n" in log
    assert_sound(export, user)


def test_no_copy_of_a_long_command_holds_the_start_of_a_credential(user, exported):
    long = f": {'x' * 170} {TOKEN}; sleep 60"
    steps = command(long, yield_time_ms=0), calling("write_stdin")
    turn(user, *steps, answers=[YES], permission="ask")

    assert TOKEN[:12].encode() not in unpacked(exported())
