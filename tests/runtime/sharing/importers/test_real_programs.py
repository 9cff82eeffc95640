"""Opt-in: set REFOLD_TEST_PEERS=1, with `claude`, `codex` or `pi` on the PATH."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import peers

pytestmark = pytest.mark.skipif(
    not os.environ.get("REFOLD_TEST_PEERS"), reason="REFOLD_TEST_PEERS is not set"
)


def session_written_by(name):
    missing = [
        tool for tool in (peers.PEERS[name][0][0], "unshare", "ip") if not shutil.which(tool)
    ]
    if missing:
        pytest.skip(f"{missing[0]} is not installed")
    # Only loopback is in reach, and no process outlives the run.
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "-pf", "--mount-proc"]
    isolated = [*unshare, "--kill-child", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    # Codex will not put its helper programs under the system's temporary folder.
    (cache := Path.home() / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        argv = [*isolated, sys.executable, "-m", "support.peers", name, folder]
        subprocess.run(argv, cwd=Path(peers.__file__).parents[2], check=True, timeout=180)
        return Path(folder, "session.jsonl").read_bytes()


@pytest.mark.parametrize("name", peers.PEERS)
def test_a_session_of_the_real_program_is_imported_and_continues(name, imported):
    session = imported(session_written_by(name))

    assert session.prompts == ["FIRST", "SECOND", "THIRD", "FOURTH"]
    first, second, killed = session.commands
    assert (first, second) == ((peers.COMMANDS[0], "ok", 0), (peers.COMMANDS[1], "failed", 3))
    assert peers.KILLED in killed[0] and killed[1:] == ("unknown", None)
    assert session.files == [("main.py", "modified", 1, 1)]
    reply = session.events("model_replied")[0]
    assert reply["parts"][0] == {"type": "reasoning", "text": "THOUGHT"}
    assert reply["usage"] == {"input": 1000, "cache_read": 400, "cache_write": 0, "output": 20}
    (summary,) = session.values("compacted", "summary")
    assert "SUMMARY" in summary
    for body in session.on_every_wire():
        assert "SUMMARY" in body and "Compacted." in body and "Looking." not in body

    # Before the compaction, the calls themselves are in the request.
    fork = session.user.run("fork", session.session, "--at", "turn:3").expect()
    session.session = fork.out.strip()
    for body in session.on_every_wire():
        assert "Looking." in body and "Exit code: 3" in body and "THOUGHT" not in body
