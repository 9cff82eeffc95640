"""The log reaches the disk before each side effect, so that a power cut cannot hide one.

Killing a process leaves the page cache intact, so no kill can show this. These tests run the
program under strace and check the order of its system calls.
"""

import os
import re
import shutil
import subprocess

import pytest

from support.scripted_provider import Patch, Reply, ScriptedProvider
from support.user import DONE, PROGRAM, TIMEOUT_S, User, shell

CALLS = "write,fsync,fdatasync,sendto,/^(mkdir|rmdir|rename|link|unlink)"
PATCH = Patch("*** Begin Patch\n*** Update File: a.txt\n@@\n-old\n+new\n*** End Patch")
LOG_SYNC = r"^f(data)?sync\(\d+<.*\.jsonl>"
REQUEST = r'^(sendto|write)\(\d+<socket.*"POST '
FILE_SYNC = r"^f(data)?sync\(\d+<.*/project/[^/]+>"
FOLDER_SYNC = r"^f(data)?sync\(\d+<.*/project>"
REPLACE = r'^rename.*[/"]a\.txt"'
PROJECT_WRITE = r'^(write\(\d+<|(mkdir|rmdir|rename|link|unlink).*")[^">]*/traced\d+/project/'


def logged(kind):
    return rf'^write\(\d+<.*\.jsonl>, "{{\\"type\\":\\"{kind}\\"'


class Trace:
    """The system calls of one run and of all its child processes, in order."""

    def __init__(self, user, *args):
        output = user.root / "strace.txt"
        strace = ["strace", "-f", "-y", "-s", "48", "-e", f"trace={CALLS}", "-o", output]
        subprocess.run(
            [*strace, *PROGRAM, *args],
            cwd=user.project,
            env=user.env,
            stdin=subprocess.DEVNULL,
            timeout=TIMEOUT_S,
            check=True,
        )
        self.calls, syncing = [], {}
        for line in output.read_text().splitlines():
            thread, call = line.split(maxsplit=1)
            # A sync counts from when it returns, and any other call from when it starts.
            if re.match(r"f(data)?sync\(.*<unfinished", call):
                syncing[thread] = call
            else:
                self.calls.append(syncing.pop(thread, call))

    def find(self, pattern):
        found = [at for at, call in enumerate(self.calls) if re.search(pattern, call)]
        assert found, f"no system call matches {pattern}"
        return found

    def assert_between(self, start, pattern, end):
        calls = self.calls[start:end]
        assert any(re.search(pattern, call) for call in calls), "\n".join([pattern, *calls])


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """Trace a turn that patches a file and runs a command, and then the undo of that turn."""
    probe = ["strace", "-o", os.devnull, "true"]
    if not shutil.which("strace") or subprocess.run(probe).returncode:
        pytest.skip("strace does not work on this machine")
    user = User(tmp_path_factory.mktemp("traced"))
    user.write("a.txt", "old\n")
    with ScriptedProvider([Reply(calls=[PATCH]), shell("mkdir made"), DONE]) as provider:
        turn = Trace(user, "--base-url", provider.url, "-p", "Go.")
    return {"turn": turn, "undo": Trace(user, "undo")}


def test_each_request_is_synced_before_it_is_sent(traces):
    trace = traces["turn"]
    requests = list(zip(trace.find(logged("model_requested")), trace.find(REQUEST), strict=True))

    assert len(requests) == 3
    for written, sent in requests:
        trace.assert_between(written, LOG_SYNC, sent)


def test_a_command_is_synced_before_it_runs(traces):
    trace = traces["turn"]
    started = trace.find(logged("tool_started"))[-1]

    trace.assert_between(started, LOG_SYNC, trace.find(r'^mkdir.*"made"')[0])


def test_the_contents_that_a_patch_names_are_synced_before_it_is_logged(traces):
    trace = traces["turn"]
    written = trace.find(r'^write\(\d+<.*/blobs/.*, "new\\n"')[0]
    renamed = next(at for at in trace.find(r"^rename.*/blobs/") if at > written)
    started = trace.find(logged("patch_started"))[0]

    trace.assert_between(written, r"^fsync\(\d+<.*/blobs/../[^/]+>", renamed)
    trace.assert_between(renamed, r"^fsync\(\d+<.*/blobs/..>", started)


@pytest.mark.parametrize(
    ("run", "start", "end"),
    [("turn", "patch_started", "patch_applied"), ("undo", "rollback_started", "rolled_back")],
)
def test_a_plan_is_synced_before_its_writes_and_the_writes_before_its_end(traces, run, start, end):
    trace = traces[run]
    first_write, replaced = trace.find(PROJECT_WRITE)[0], trace.find(REPLACE)[0]

    trace.assert_between(trace.find(logged(start))[0], LOG_SYNC, first_write)
    trace.assert_between(first_write, FILE_SYNC, replaced)
    trace.assert_between(replaced, FOLDER_SYNC, trace.find(logged(end))[0])


@pytest.mark.parametrize(("run", "end"), [("turn", "turn_ended"), ("undo", "rolled_back")])
def test_the_end_is_synced_before_the_user_is_told(traces, run, end):
    trace = traces[run]
    told = trace.find(r'^write\(1<.*"(Done\.|M a\.txt)')[0]

    trace.assert_between(trace.find(logged(end))[0], LOG_SYNC, told)
