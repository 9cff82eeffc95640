import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("first_seed", [0, 20])
def test_every_session_resumes_nothing_runs_twice_and_each_request_is_valid(first_seed):
    command = [sys.executable, "-m", "support.simulator", str(first_seed), "20"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
