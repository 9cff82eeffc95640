"""A few seeds of each stress test in docs/reliability.md."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.sandboxed import require, require_broker

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def survives(stress_test, backend, seed, runs):
    require(backend)
    arguments = [stress_test, str(seed), "1", "--runs", str(runs), "--backend", backend]
    command = [sys.executable, "-m", "support.stress", *arguments]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if "no mount namespace" in run.stderr:
        pytest.skip(run.stderr)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(("backend", "seed"), [("bubblewrap", 0), ("landlock", 1)])
def test_kills_at_random_moments_lose_nothing_and_leave_nothing(backend, seed):
    survives("kills", backend, seed, runs=3)


@pytest.mark.parametrize(("backend", "seed"), [("bubblewrap", 0), ("landlock", 1)])
def test_a_disk_that_fills_at_a_random_moment_loses_nothing(backend, seed):
    survives("disk", backend, seed, runs=3)


@pytest.mark.parametrize(("backend", "seed"), [("bubblewrap", 0), ("landlock", 1)])
def test_a_user_who_races_commands_and_jobs_is_never_mistaken_for_them(backend, seed):
    require_broker()
    survives("authors", backend, seed, runs=8)


def test_eight_sessions_in_one_folder_each_take_back_only_their_own():
    survives("crowd", "landlock", seed=0, runs=1)
