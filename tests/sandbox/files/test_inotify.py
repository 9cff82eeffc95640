import select
import sys
from contextlib import closing

import pytest

from refold.sandbox.files import inotify


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has inotify")
def test_a_watch_reports_changes_until_it_is_removed(tmp_path):
    with closing(inotify.Inotify()) as watches:
        watch = watches.add_watch(tmp_path, inotify.CREATE)
        assert not list(watches.read_events())

        (tmp_path / "a").touch()
        assert select.select([watches], [], [], 0)[0]
        assert list(watches.read_events()) == [(watch, inotify.CREATE, "a")]

        watches.remove_watch(watch)
        (tmp_path / "b").touch()
        assert list(watches.read_events()) == [(watch, inotify.IGNORED, "")]
        with pytest.raises(FileNotFoundError):
            watches.add_watch(tmp_path / "missing", inotify.CREATE)
