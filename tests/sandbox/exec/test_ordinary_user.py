"""Root and an ordinary user get their namespaces in different ways, so root checks both."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.sandboxed import require

NOBODY = 65534
SUITE = ["test_confinement.py", "test_network.py", "test_jobs.py"]
SUITE += ["test_caches.py::test_commands_with_any_access_and_sessions_side_by_side_share_a_cache"]
SUITE += [
    f"../../runtime/history/test_recorded_undo.py::test_{name}"
    for name in ("every_kind_of_write_is_undone_and_redone", "a_read_only_folder_is_restored")
]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root's setpriv")
def test_every_guarantee_holds_for_an_ordinary_user():
    require("bubblewrap")
    here = Path(__file__).resolve().parent
    # Python may be in root's home. Show the user that much of it, in a namespace of this test's.
    view = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    needed = sorted(
        {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, here.parents[2])}
    )
    closed = {
        each for path in needed for each in path.parents if not each.stat().st_mode & stat.S_IXOTH
    }
    for folder in sorted(closed):
        view += ["--tmpfs", folder]
    for path in needed:
        if closed.intersection(path.parents):
            view += ["--dir", path, "--ro-bind", path, path]
    as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    as_nobody += ["--inh-caps=-all"]

    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, NOBODY, NOBODY)
        tests = [
            sys.executable,
            "-m",
            "pytest",
            "-qrs",
            f"--basetemp={home}/t",
            "-o",
            f"cache_dir={home}/c",
        ]
        ran = subprocess.run(
            [*view, *as_nobody, *tests, *(here / name for name in SUITE)],
            cwd=home,
            env=os.environ | {"HOME": home},
            capture_output=True,
            text=True,
        )

    assert ran.returncode == 0, ran.stdout + ran.stderr
    if "does not work on this machine" in ran.stdout:
        pytest.skip("an ordinary user has only some of the backends here, and those passed")
