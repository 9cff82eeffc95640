import os
import signal
import subprocess
import sys
from contextlib import closing

import anyio
import pytest

from refold.events.errors import RefoldError
from refold.sandbox.worker import Worker, WorkerDied, run_in_worker
from support.user import wait_until

JOBS = """
import anyio, os, pathlib, time

def count_then_crash():
    yield from (1, 2)
    os.kill(os.getpid(), 9)

def block(marker):
    pathlib.Path(marker).write_text(str(os.getpid()))
    time.sleep(60)

async def block_then_clean_up(marker):
    try:
        pathlib.Path(marker).write_text(str(os.getpid()))
        await anyio.sleep(60)
    finally:
        pathlib.Path(marker).unlink()
"""


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    (tmp_path / "worker_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return __import__("worker_jobs")


def test_one_process_answers_many_calls_and_survives_errors_and_prints():
    with closing(Worker()) as worker:
        pid = worker.call(os.getpid)
        assert worker.call(os.write, 1, b"stray") == 5
        with pytest.raises(RefoldError, match="No such file"):
            worker.call(os.stat, "/no/such/file")
        assert worker.call(os.getpid) == pid != os.getpid()
        with pytest.raises(WorkerDied, match="ValueError"):
            worker.call(int, "not a number")


def test_items_that_came_before_a_crash_are_kept(jobs):
    items = []
    with closing(Worker()) as worker, pytest.raises(WorkerDied) as died:
        worker.call(jobs.count_then_crash, on_item=items.append)

    assert (items, died.value.returncode) == ([1, 2], -signal.SIGKILL)


@pytest.mark.anyio
@pytest.mark.parametrize("wrapper", [(), ("/bin/sh", "-c", '"$@"; exit $?', "sh")])
async def test_a_cancelled_call_returns_only_after_its_clean_up(jobs, tmp_path, wrapper):
    marker = tmp_path / "running"
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: run_in_worker(jobs.block_then_clean_up, marker, wrapper=wrapper))
        await anyio.to_thread.run_sync(wait_until, marker.exists)
        tasks.cancel_scope.cancel()

    assert not marker.exists()


def test_a_worker_ends_when_its_parent_is_killed(jobs, tmp_path):
    marker = tmp_path / "running"
    code = "import sys, worker_jobs as j, refold.sandbox.worker as w\n"
    code += "w.Worker().call(j.block, sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, marker]) as parent:
        wait_until(lambda: marker.exists() and marker.read_text())
        program = f"/proc/{marker.read_text()}/exe"
        assert os.path.exists(program)
        parent.kill()

    wait_until(lambda: not os.path.exists(program))
