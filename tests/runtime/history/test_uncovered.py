"""Files that no checkpoint covers, and commands that delete them without saying so."""

import os
import re
import sys
from pathlib import Path

import pytest

from refold.sandbox.checkpoints.lifeline import FILES_MAX, SAVED_BYTES_MAX
from support.approvals import opened
from support.rules import texts
from support.user import DONE, shell

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
CLEAN = [shell("sh clean.sh"), DONE]


@pytest.fixture(autouse=True)
def _project(user):
    user.write(".gitignore", "data/\nbuild/\n")
    user.write("data/2024/survey.csv", "the only copy")
    user.write("build/out", "made by make")


def sparse(user, name, size):
    user.write(name, "start")
    os.truncate(user.project / name, size)


def set_aside(user):
    top = user.home / "set-aside"
    return {"/".join(p.relative_to(top).parts[2:]): p for p in top.rglob("*") if p.is_file()}


def held(user):
    targets = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return [target for target in targets if target.startswith(f"{user.project}/data")]


def test_what_a_script_deletes_is_set_aside_and_named_at_once_and_by_undo(user):
    sparse(user, "model.bin", 21 * 2**20)
    user.write("clean.sh", "rm -r data/2024/* build model.bin")
    run = user.ask("Go.", CLEAN).expect()

    saved = set_aside(user)
    assert saved.keys() == {"data/2024/survey.csv", "model.bin"}
    assert saved["data/2024/survey.csv"].read_text() == "the only copy"
    assert saved["model.bin"].read_bytes() == b"start".ljust(21 * 2**20, b"\0")
    undone = user.run("undo").expect(1).out
    for told in (run.err, texts(run.last_body, "result")[0], undone):
        assert re.search(f"model.bin.*deleted.*{saved['model.bin']}", told)
        assert re.search(f"data.*deleted.*{saved['data/2024/survey.csv'].parents[1]}", told)


def test_past_the_limits_the_loss_is_still_named(user):
    sparse(user, "huge.bin", SAVED_BYTES_MAX + 1)
    for number in range(FILES_MAX):
        user.write(f"data/{number}", "x")
    user.write("clean.sh", "rm -r data huge.bin")
    [result] = texts(user.work("Go.", CLEAN)[1][1].body, "result")

    assert re.search("huge.bin: deleted.*no copy", result) and "data: deleted" in result
    assert len(set_aside(user)) == FILES_MAX - 1


def test_a_move_or_a_clean_build_is_no_loss(user):
    user.write("clean.sh", "mv data/2024 data/old; rm -r build")
    user.work("Go.", CLEAN)

    assert not set_aside(user) and "deleted" not in user.run("undo").expect().out


async def test_what_the_user_deletes_is_not_kept_and_nothing_is_held_between_turns(user):
    user.write("data/other", "x")
    script = [shell("true"), shell("true"), DONE]

    def model(request):
        if len(script) == 2:
            during.extend(held(user))
            (user.project / "data/other").unlink()
        return script.pop(0)

    during = []
    async with opened(user, model) as (session, _):
        await session.run("Go.")
        assert len(during) == 2 and not held(user) and not set_aside(user)
