"""Ray looks for outside addresses, so it only ever runs in a network of nothing but loopback."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.evals import fake_provider, fix_example, lead, leftovers, named, write_tasks
from support.user import KEY, wait_until

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")

ADDRESS = "127.0.0.1:6379"
DIFFERENT = ("session", "seconds", "check_output")


def is_cut_off():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def again_without_a_network(request):
    """Its processes are in a namespace too, so that none of Ray's outlives the test."""
    unshare = ["unshare", "-npf" if os.geteuid() == 0 else "-rnpf", "--mount-proc", "--kill-child"]
    inside = [*unshare, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    test = [sys.executable, "-m", "pytest", "-q", f"{__file__}::{request.node.name}"]
    ran = subprocess.run([*inside, *test], capture_output=True, text=True, timeout=500)
    assert ran.returncode == 0, ran.stdout + ran.stderr


@contextmanager
def cluster(user):
    """A head that runs nothing, and two workers with a home of their own and no key."""
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    start += ["--node-ip-address=127.0.0.1", "--object-store-memory=80000000"]
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    environment = {name: user.env[name] for name in ("PATH", "LANG", "TMPDIR")} | token
    user.env |= token
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment |= {"HOME": folder, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
        head = ["--head", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={folder}"]
        worker = [f"--address={ADDRESS}", "--num-cpus=1"]
        for role in (head, worker, worker):
            node = subprocess.Popen([*start, *role], env=environment, stdout=subprocess.PIPE)
            stack.enter_context(node)
            stack.callback(node.terminate)
            assert any(b"Ray runtime started" in line for line in node.stdout)
        yield


def test_two_workers_give_the_results_of_local_processes(user, request):
    if not is_cut_off():
        return again_without_a_network(request)

    def results(*arguments, code=0):
        runs = user.run("eval", *arguments, "--json", "--fresh").expect(code).lines[0]["runs"]
        return runs, [{k: v for k, v in run.items() if k not in DIFFERENT} for run in runs]

    def is_sleeping():
        return subprocess.run(["pgrep", "-x", "sleep"], capture_output=True).stdout

    examples, on_ray = ("--examples", *named("right", "cheat")), ("--ray", ADDRESS, "--send-keys")
    models = {"right": fix_example, "cheat": "rm test_*.py", "slow": "sleep 600", "lead": lead}
    with fake_provider(user, **models) as lab, cluster(user):
        keyless, _ = results(*examples, "--ray", ADDRESS, code=1)
        assert "LAB_KEY is not set" in keyless[0]["why"] and not lab.requests

        (_, local), (runs, remote) = results(*examples), results(*examples, *on_ray)
        assert remote == local
        assert [run["outcome"] for run in remote] == ["passed", "failed"] * 5
        assert "year % 400" in user.run("diff", runs[0]["session"]).expect().out
        user.run("replay", runs[0]["session"]).expect()
        assert KEY.encode() not in user.stored()

        write_tasks(user, {"name": "one", "check": "! env | grep -e RAY_ -e LAB_KEY"})
        [run], _ = results("tasks.toml", *named("cheat"), *on_ray)
        assert run["outcome"] == "passed", run

        [run], _ = results("tasks.toml", *named("lead"), *on_ray)
        assert run["approvals"] == 1
        assert "by a subagent" in user.run("audit", run["session"]).expect().out
        user.run("replay", run["session"]).expect()

        with user.start("eval", "tasks.toml", *named("slow"), *on_ray) as process:
            wait_until(is_sleeping, 60)
            process.kill()
        wait_until(lambda: not (is_sleeping() or leftovers(user)))
    return None
