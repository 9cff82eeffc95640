"""Opt in: REFOLD_TEST_NODE_MODULES names a node_modules that has @agentclientprotocol/sdk."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.scripted_provider import Patch, Reply, ScriptedProvider
from support.user import DONE, PROGRAM, shell

MODULES = os.environ.get("REFOLD_TEST_NODE_MODULES")
pytestmark = pytest.mark.skipif(not MODULES, reason="REFOLD_TEST_NODE_MODULES is not set")


def test_the_official_typescript_client_approves_one_turn_and_cancels_the_next(user):
    (user.root / "node_modules").symlink_to(Path(MODULES).resolve())
    client = shutil.copy(Path(__file__).with_name("client.mjs"), user.root)
    patch = Patch("*** Begin Patch\n*** Add File: a.txt\n+new\n*** End Patch")
    script = [Reply(reasoning="Hm.", calls=[patch]), DONE, shell("echo waiting; sleep 60")]
    with ScriptedProvider(script) as provider:
        command = ["node", client, *PROGRAM, "acp", "--base-url", provider.url]
        run = subprocess.run(
            command, cwd=user.project, env=user.env, capture_output=True, text=True, timeout=50
        )

    assert (run.returncode, run.stderr) == (0, ""), "the SDK reports a bad message on stderr"
    seen = json.loads(run.stdout)
    assert seen["asked"] == ["Edit a.txt", "echo waiting; sleep 60"]
    assert (seen["stops"], seen["exitCode"]) == (["end_turn", "cancelled"], 0)
    diff = {"type": "diff", "path": str(user.project / "a.txt"), "newText": "new\n"}
    assert any(diff in update["content"] for update in seen["updates"] if update.get("locations"))
    assert [change["path"] for change in seen["preview"]["changes"]] == ["a.txt"]
    assert user.read("a.txt") == "new\n"
