"""A call that the recorder has let continue may be made by the kernel only much later."""

import os
import sys
import threading

import pytest

from refold.events.store.backups import BackupStore
from refold.sandbox.recording.effects import Caller
from refold.sandbox.recording.recorder import Recorder
from refold.sandbox.recording.syscalls import Operation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="writes are recorded on Linux")


@pytest.mark.parametrize("is_open", [False, True])
def test_a_checkpoint_does_not_take_a_late_rename_for_a_failed_one(tmp_path, is_open):
    (project := tmp_path.resolve() / "project").mkdir()
    (old := project / "old").write_text("the only copy")
    new = project / "new"
    recorder = Recorder(project, BackupStore(tmp_path / "backups"), "s", 1 << 20, lambda _: None)
    caller = Caller(os.getpid(), 1, may_block=True, may_lose=False)

    with recorder.lock:
        if is_open:
            recorder.effects.record(caller, Operation("open", [], os.O_WRONLY), [str(old)])
        recorder.effects.record(caller, Operation("rename", []), [str(old), str(new)])
        (kernel := threading.Timer(0.02, old.rename, [new])).start()
        recorder.confirm_writes(0, split_open_files=False)
        kernel.join()
        last = recorder.pending.last("old")
        recorder.close()

    assert (last.before.size, last.after) == (len("the only copy"), None)
