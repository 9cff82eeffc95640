"""The backup store is shared, so its folders come and go while another process reads it."""

import subprocess
import sys

import pytest

from refold.events.store.backups import BackupStore, new_id
from support.user import wait_until

# What sessions do between commands: an empty batch is renamed for the next command, or removed.
OTHER_SESSIONS = """
import sys
from pathlib import Path
from refold.events.store.backups import BackupStore, new_id
store = BackupStore(Path(sys.argv[1]))
while True:
    batches = [(new_id(), new_id()) for _ in range(20)]
    for batch, _ in batches:
        Path(store.path(batch)).mkdir()
    for batch, successor in batches:
        store.reuse(batch, successor)
        store.seal(successor)
"""


@pytest.mark.parametrize(
    "clean",
    [
        lambda store: store.sweep(set(), spare_newer_than_s=3600),
        lambda store: store.erase_blobs({"0" * 64}),
    ],
    ids=["gc", "purge"],
)
def test_cleaning_beside_running_sessions_succeeds_and_keeps_their_backups(tmp_path, clean):
    store, key, large = BackupStore(tmp_path / "backups"), f"{new_id()}/1", tmp_path / "data.bin"
    large.write_bytes(content := bytes(range(256)) * 8192)
    store.copy(key, str(large))
    store.compact(key)
    with subprocess.Popen([sys.executable, "-c", OTHER_SESSIONS, store.folder]) as others:
        try:
            wait_until(lambda: len(list((store.folder / "files").iterdir())) > 1)
            for _ in range(300):
                clean(store)
            assert others.poll() is None
        finally:
            others.kill()
    store.copy_out(key, str(tmp_path / "restored"))
    assert (tmp_path / "restored").read_bytes() == content
