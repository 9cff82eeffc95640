"""What each release stored must open whole. These fixtures are never recorded again."""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from refold.events import types as ev
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.store.home import Home
from refold.runtime.history.fork import fork
from refold.runtime.history.replay.recording import Recording
from refold.runtime.sharing.gc import collect
from support.user import DONE, shell

RELEASES = sorted((Path(__file__).resolve().parents[2] / "fixtures" / "released").iterdir())


SINCE_FORMAT_2 = pytest.mark.parametrize(
    "release", RELEASES[1:], indirect=True, ids=lambda f: f.name
)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, user):
    """The user has upgraded, and their home is as that release left it."""
    with tarfile.open(request.param / "home.tar.xz") as archive:
        archive.extractall(user.home, filter="tar")
    return request.param


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_every_event_request_and_file_comes_back_also_after_a_cleanup(release, user):
    home, expected = Home(user.home), json.loads((release / "expected.json").read_text())
    collect(home, spare_s=0)

    for session, held in expected.items():
        log, built = home.log_path(session), user.root / session
        events = list(LogReader(log, every_line=True))
        assert len(events) == held["events"]
        assert not [event for event in events if isinstance(event, ev.Unknown)]
        recording = Recording(log, home.blobs)
        bodies = {str(r.seq): rebuild(recording.events, r, home.blobs) for r in recording.requests}
        assert {seq: sha256(body) for seq, body in bodies.items()} == held["requests"]
        if held["files"]:
            fork(log, home, user.project, None, built)
            files = filter(Path.is_file, built.rglob("*"))
            assert {str(f.relative_to(built)): sha256(f.read_bytes()) for f in files} == held[
                "files"
            ]


def test_every_session_goes_on_with_its_history(release, user):
    for summary in list(Home(user.home).summaries()):
        before = LogReader(user.home / "sessions" / f"{summary.session}.jsonl").state()
        answer, requests = user.work("Still there?", [DONE], resume=summary.session)

        assert answer.reason == "done" or before.budget.steps is not None
        if prompts := before.conversation.prompts:  # The session of a merge has none.
            assert (
                json.dumps(prompts.last.text, ensure_ascii=False)[1:-1].encode()
                in requests[-1].body
            )


def test_a_session_rolls_back_across_the_change_of_format(release, user):
    session = user.run("import", release / "session.refold").expect().out.strip()
    copy = user.run("fork", session, "--into", user.root / "copy").expect().out.strip()
    user.project = user.root / "copy"
    user.work("More.", [shell("echo 1 >> stats.py; mkdir .venv; touch .venv/x"), DONE], resume=copy)

    user.run("verify", copy).expect()
    user.run("rollback", copy, "--to", "start").expect()
    assert list(user.files()) == ["stats.py"] and not user.read("stats.py").endswith("1\n")


def test_settings_trust_and_memories_still_hold(release, user):
    assert "git push" in user.run("config").expect().out
    assert "extensions" in user.run("trust", "list").expect().out
    assert "测试用 pytest 运行" in user.run("memory", "list", "--all").expect().out


@pytest.mark.parametrize("export", ["session.refold", "team.refold"])
def test_an_export_is_verified_imported_viewed_and_rolled_back(release, user, export):
    user.run("verify", release / export).expect()
    session = user.run("import", release / export).expect().out.strip()
    assert session in user.run("view", session, "-o", "-").expect().out

    copy = user.run("fork", session, "--into", user.root / "copy").expect().out.strip()
    assert len(list((user.root / "copy").iterdir())) == 2
    user.run("rollback", copy, "--to", "start", cwd=user.root / "copy").expect()
    assert [path.name for path in (user.root / "copy").iterdir()] == ["stats.py"]


def session_of(user, project):
    [found] = (each for each in Home(user.home).summaries() if each.workspace.endswith(project))
    return found.session


@SINCE_FORMAT_2
@pytest.mark.parametrize("project", ["backups", "killed"])
def test_ignored_files_come_back_from_their_backups(release, user, project):
    user.write(".gitignore", "data/\n")
    undone = user.run("undo", session_of(user, project))

    # After a reboot, undo cannot be sure that a killed command's record is whole, and exits 1.
    assert undone.code == 0 or project == "killed"
    assert user.read("data/small.csv") == "1,2\n"
    assert (user.project / "data/large.bin").read_bytes() == bytes(5 << 20)


@SINCE_FORMAT_2
@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_a_signature_still_holds(release, user):
    checked = user.run("verify", session_of(user, "history"), "--signers", release / "signers")
    assert "you@example.com" in checked.expect().out
