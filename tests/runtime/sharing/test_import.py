import codecs
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log.verify import verify
from refold.events.store.home import Home
from refold.events.values import Image
from refold.runtime.loop.render import Renderer
from refold.runtime.sharing.import_session import import_session
from support.exports import TOKEN, blob_name, events_in, members, pack, sealed
from support.logs import new_journal
from support.user import DONE, shell

LOG = "session.jsonl"


@pytest.fixture
def export(user, exported):
    user.write("app.py", "one\n")
    user.work("Go.", [shell("echo two >> app.py"), DONE])
    return exported()


def with_path(path):
    def spoil(contents):
        log = contents[LOG].replace(b'"path":"app.py"', b'"path":"%b"' % path)
        return contents | {LOG: sealed(events_in(log))}

    return spoil


def newer_log(contents):
    first, *rest = events_in(contents[LOG])
    return contents | {LOG: sealed([first | {"format": 99}, *rest])}


def false_request(contents):
    log = contents[LOG].replace(b"Go.", b"No.")
    return contents | {LOG: sealed(events_in(log))}


SPOILED = [
    (with_path(b"../outside"), "leaves the folder"),
    (with_path(b"/tmp/outside"), "leaves the folder"),
    (with_path(b".git/hooks/pre-commit"), "enters .git"),
    (lambda contents: contents | {"../outside": b"x"}, "does not belong"),
    (lambda contents: contents | {"refold-export.json": b'{"format":99}'}, "newer export format"),
    (newer_log, "newer format"),
    (lambda contents: {"readme.txt": b"hello"}, "not a session"),
    (lambda contents: contents | {LOG: b""}, "no whole event"),
    (lambda contents: contents | {LOG: contents[LOG].replace(b"Go.", b"No.")}, "damaged at line"),
    (lambda contents: contents | {blob_name(b"one\n"): b"1\n"}, "damaged.*app.py"),
    (lambda c: {n: b for n, b in c.items() if b != b"one\n"}, "missing.*app.py"),
    (lambda contents: contents | {blob_name(b""): bytes(30 * 2**20)}, "300 times its size"),
    (false_request, "does not rebuild"),
]


def test_a_bad_export_is_refused_and_nothing_is_written(export, colleague):
    for spoil, reason in SPOILED:
        bad = pack(export.with_name("bad.refold"), spoil(members(export)))

        with pytest.raises(RefoldError, match=reason):
            import_session(bad, Home(colleague.home), colleague.project)

        assert not colleague.home.exists() and not list(colleague.project.iterdir())


@pytest.mark.parametrize("touched_only", [False, True])
def test_workers_change_no_result(user, exported, colleague, monkeypatch, touched_only):
    user.write("app.py", "one\n")
    user.write("untouched.py", "same\n")
    user.write("leaky.py", f"TOKEN = '{TOKEN}'\n")
    user.write(".env", "DB_PASSWORD=vermilion-otter\n")
    user.work("Go.", [shell("echo two >> app.py; seq 20000; cat .env"), DONE])
    alone = members(exported(touched_only=touched_only))
    monkeypatch.setattr("refold.runtime.sharing.export.WORKER_ABOVE_FILES", 0)
    monkeypatch.setattr("refold.runtime.sharing.import_blobs.WORKER_ABOVE_BYTES", 0)
    home = Home(colleague.home)

    export = exported(touched_only=touched_only)

    helped = members(export)
    assert next(iter(helped)).startswith("blobs/")  # The worker has written first.
    assert helped | {LOG: b""} == alone | {LOG: b""}
    assert helped[LOG].splitlines()[:-1] == alone[LOG].splitlines()[:-1]
    bad = pack(export.with_name("bad.refold"), helped | {blob_name(b"one\n"): b"1\n"})
    with pytest.raises(RefoldError, match=r"damaged.*app\.py"):
        import_session(bad, home, colleague.project)
    assert not colleague.home.exists()
    pack(export, helped | {blob_name(b"unasked"): b"unasked"})
    session = import_session(export, home, colleague.project).session
    assert verify(home.log_path(session), home.blobs).ok and b"unasked" not in colleague.stored()


def test_an_export_that_is_cut_or_garbled_is_refused_or_still_whole(export, colleague):
    whole, refused = export.read_bytes(), 0
    for at in range(4, len(whole), 97):
        for content in (whole[:at], whole[:at] + b"\xff\xff" + whole[at + 2 :]):
            export.write_bytes(content)
            try:
                import_session(export, Home(colleague.home), colleague.project)
            except RefoldError:
                refused += 1
                assert not colleague.home.exists()
            else:
                shutil.rmtree(colleague.home)
    assert refused > len(whole) // 97


@pytest.mark.parametrize("content", [b"", b"hello\n", b'{"a": 1}\n', bytes(range(256))])
def test_a_file_that_is_no_session_is_refused(user, content):
    user.write("file.jsonl", content)

    run = user.run("import", "file.jsonl").expect(1)

    assert "not a session" in run.err and not run.out and not user.logs()


def test_an_imported_address_is_never_used(export, colleague):
    colleague.run("import", export).expect()

    assert colleague.events("model_switched")[-1]["model"]["base_url"].startswith("https://api.")
    assert colleague.events("imported")[0]["workspace"] == str(colleague.project)


def test_a_newer_copy_becomes_a_session_of_its_own(user, export, exported, colleague):
    first = colleague.run("import", export).expect().out
    user.work("A later prompt.", resume="last")

    second = colleague.run("import", exported()).expect().out

    assert first != second == f"{colleague.log.stem}\n"
    assert b"A later prompt." in colleague.logged()


@pytest.mark.usefixtures("export")
def test_a_bare_log_continues_with_its_files_not_covered(user, colleague):
    saved = codecs.BOM_UTF8 + user.log.read_bytes().replace(b"\n", b"\r\n\r\n")
    (bare := colleague.root / "bare.jsonl").write_bytes(saved)
    colleague.write("app.py", "one\ntwo\n")

    assert "not covered" in colleague.run("import", bare).expect().err
    colleague.work("Go on.", [shell("echo three >> app.py"), DONE], resume="last")

    colleague.run("verify").expect()
    colleague.run("gc").expect()
    colleague.run("undo").expect()
    assert "withheld" in colleague.run("undo").out
    assert colleague.read("app.py") == "one\ntwo\n"


@pytest.mark.usefixtures("export")
def test_a_log_in_another_home_brings_its_blobs(user, colleague):
    colleague.write("app.py", "one\ntwo\n")
    colleague.run("import", user.log).expect()

    colleague.run("undo").expect()

    assert colleague.read("app.py") == "one\n"


def test_an_image_travels_in_an_export_and_a_bare_log_does_without(user, exported, colleague):
    journal = new_journal(user.home / "sessions" / "a.jsonl")
    journal.append(ev.ModelSwitched(model=replace(journal.state.model, vision=True)))
    image = Image(journal.blobs.put(picture := bytes(range(256))), "image/png", "a.png")
    journal.append(ev.UserMessage(text="Look.", images=(image,)))
    journal.append(Renderer(journal.blobs).request(journal.state).event)
    journal.close()
    home = Home(colleague.home)

    for file, has_image in ((shutil.copy(user.log, user.root), False), (exported(), True)):
        session = import_session(Path(file), home, colleague.project).session

        assert verify(home.log_path(session), home.blobs).ok
        assert (home.blobs.get(image.blob) == picture) == has_image


def test_a_fork_from_before_the_import_gets_none_of_its_authority(user, colleague, exported):
    user.ask("Go.", [DONE], "--permission", "full", "--sandbox", "danger-full-access").expect()
    session = colleague.run("import", exported()).expect().out.strip()

    fork = colleague.run("fork", session, "--at", "turn:1").expect().out.strip()

    assert "danger-full-access" not in colleague.run("status", fork).expect().out
