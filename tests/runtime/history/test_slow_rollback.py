"""The store's lock holds a rollback up here, as thousands of files would."""

import fcntl

import anyio
import pytest

from support.scripted_provider import ScriptedProvider
from support.user import DONE, shell

pytestmark = pytest.mark.anyio


async def test_other_tasks_run_during_an_undo_and_cancelling_its_plan_changes_nothing(user):
    with ScriptedProvider([shell("echo 1 > a"), DONE]) as provider:
        async with user.session(provider) as session:
            await session.run("Go.")
            with (user.home / "blobs" / "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(session.rollback, "undo")
                    await anyio.wait_all_tasks_blocked()
                    tasks.cancel_scope.cancel()
                    lock.close()

            assert user.read("a") == "1\n" and not user.events("rollback_started")
            await session.rollback("undo")
            assert user.files() == {}
