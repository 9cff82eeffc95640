from contextlib import closing

import pytest

from refold.events import types as ev
from refold.events.values import Text, ToolCall
from refold.runtime import RefoldError, search_sessions
from support.logs import add_turn, new_journal, open_journal, reply
from support.user import DONE, add_file, shell


def record(user, name, *turns, folder=None):
    path = user.home / "sessions" / f"{name}.jsonl"
    with closing(new_journal(path, folder or user.project)) as journal:
        for prompt, answer in turns:
            add_turn(journal, prompt, ["only in output"], answer)
    return path


def search(user, text, **options):
    return search_sessions(text, **{"folder": user.project, **options}, environment=user.env)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("RETRIES", (1, "prompt")),
        ("backoff retr", (1, "prompt")),
        ("exponential  backoff", (1, "answer")),
        ('"exponential backoff" upload', (1, "prompt")),
        ('"backoff exponential"', None),
        ("ｕｐｌｏａｄ", (1, "prompt")),
        ("STRASSE", (1, "answer")),
        ("登录", (2, "prompt")),
        ("锁", (2, "answer")),
        ("登录超时", (2, "prompt")),
        ("redis连接", (2, "answer")),
        ("登录失败", None),
        ("upload 登录", None),  # They are in different turns.
        ("only in output", None),
        ("a.*b OR (c", None),
        ('"', None),
        ("\udc80", None),
    ],
)
def test_a_query_finds_the_turn_that_has_all_its_words(user, text, expected):
    record(
        user,
        "a",
        ("Add retries to the upload", "It uses exponential\nbackoff, as in Straße."),
        ("用户登录的时候超时了", "Redis 的连接池有死锁。"),
    )

    for _ in ("from the log", "from the cache"):
        found = [(each.match.turn, each.match.kind) for each in search(user, text)]
        assert found == ([expected] if expected else [])


def test_exact_phrases_come_first_and_other_folders_only_on_request(user):
    record(user, "phrase", ("flaky test", "ok"))
    record(user, "words", ("the test is flaky", "ok"))
    record(user, "elsewhere", ("flaky test", "ok"), folder=user.root)
    (inner := user.project / "src").mkdir()

    def names(**options):
        return [each.session for each in search(user, "flaky test", **options)]

    assert names() == names(folder=inner) == ["phrase", "words"]
    assert names(limit=1) == ["phrase"]
    assert set(names(folder=None)) == {"elsewhere", "phrase", "words"}


def test_the_excerpt_shows_a_match_deep_in_a_long_answer(user):
    record(user, "a", ("Explain", "ß ﬁ " * 5000 + "the needle" + " hay" * 5000))

    [found] = search(user, "needle")

    assert "the needle" in found.match.text and len(found.match.text) < 200
    assert found.match.prompt == "Explain"


def test_the_cache_follows_the_log_and_survives_damage(user):
    log = record(user, "a", ("first", "ok"))
    assert not search(user, "imported.py")
    with closing(open_journal(log)) as journal:
        journal.append(ev.SessionNamed(name="Zebra"))
        journal.append(ev.UserMessage(text="second"))
        patch = "*** Begin Patch\n*** Delete File: imported.py\n*** End Patch"
        journal.append(reply(Text(""), ToolCall("c", "apply_patch", patch, freeform=True)))
    assert search(user, "imported.py")[0].match.kind == "path"
    assert search(user, "zebra")[0].match.kind == "name"

    cached = user.home / "cache/sessions/a"
    for damaged in (b"", b"\xff{", cached.read_bytes()[:-9]):
        cached.write_bytes(damaged)
        assert search(user, "second")[0].match.turn == 2
    log.write_bytes(log.read_bytes().replace(b'"second"', b'"edited"'))
    assert search(user, "first") and not search(user, "second")
    log.unlink()
    assert not search(user, "first")


@pytest.mark.parametrize("text", ["", " \n", "x" * 1001])
def test_a_query_that_is_empty_or_too_long_is_refused(user, text):
    with pytest.raises(RefoldError, match="the search text is"):
        search(user, text)


def test_the_command_finds_commands_and_paths_but_nothing_purged_or_deleted(user):
    script = [shell("touch made-$((6*7)).txt"), add_file("src/parser.py"), DONE]
    user.work("Use the token hunter2-swordfish", script)
    user.work("Another \x1b[2J idea", [shell("touch idea"), DONE], resume="last")
    user.run("undo").expect()

    def found(text):
        return user.run("sessions", "--search", text).expect().out

    assert "turn 1, command: touch made-$((6*7)).txt" in found("touch made")
    assert "turn 1, path: made-42.txt" in found("made-42")
    assert "turn 1, path: src/parser.py" in found("parser.py")
    assert "not on the current branch, prompt: Another \\x1b[2J idea" in found("another")
    [[listed]] = user.run("sessions", "--search", "swordfish", "--all", "--json").lines
    assert (listed["session"], listed["match"]["turn"]) == (user.log.stem, 1)

    user.run("purge", "last", "--secret", "hunter2-swordfish").expect()
    assert b"swordfish" not in user.stored()
    assert not found("swordfish") and found("token")
    user.run("delete", "last").expect()
    assert not list(user.home.glob("cache/sessions/*"))
    assert not found("token")
