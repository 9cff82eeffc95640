"""Seatbelt and Docker: what refold asks of them. Their programs here are stand-ins that record."""

import csv
import json
import os
import re
import subprocess
import sys
from contextlib import aclosing

import pytest

from refold.sandbox.exec import SandboxUnavailable
from refold.sandbox.exec.caches.store import caches_of
from support.sandboxed import Project
from support.user import wait_until

pytestmark = pytest.mark.anyio

# It confines nothing. An obedient one takes back the write that it should have refused.
STAND_IN = """#!{python} -S
import json, os, sys
words = sys.argv[1:]
with open({log!r}, "a") as log: print(json.dumps(words), file=log)
if words[0] == "info": sys.exit(print(os.environ.get("ENGINE", "")))
if words[0] == "run":
    os.chdir({workspace!r}); os.execvp("sh", ["sh", *words[-2:]])
if "--workdir" in words: os.chdir(words[words.index("--workdir") + 1])
if words[0] == "exec" and "--env" not in words: sys.exit()  # A stop, meant for a container.
words = words[words.index("sh") if words[0] == "exec" else words.index("--") + 1:]
if {obedient}: words = [word.replace("(: >", "(: ") for word in words]
os.execvp(words[0], words)
"""


@pytest.fixture
async def faked(tmp_path):
    project = Project(tmp_path, None)
    project.workspace = project.workspace.rename(tmp_path / 'odd, "name") (allow default')
    project.make_repository()
    project.user("echo KEY=s3cret > .env; mkdir keys ~/.ssh; touch token")
    project.secrets.append("s3cret")

    def use(backend, obedient=True):
        project.backend, project.image = backend, "image:1"
        script = STAND_IN.format(
            python=os.path.realpath(sys.executable),
            log=str(tmp_path / "calls"),
            workspace=str(project.workspace),
            obedient=obedient,
        )
        project.install({"seatbelt": "sandbox-exec", "docker": "docker"}[backend], script)
        return project

    yield use
    await project.sandbox.aclose()


def calls(project, first_word):
    every = map(json.loads, (project.folder / "calls").read_text().splitlines())
    return [words for words in every if words[0] == first_word]


def values(words, option):
    return [words[at + 1] for at, word in enumerate(words) if word == option]


def profile_of(project):
    words = calls(project, "-p")[-1]
    assert str(project.workspace) not in words[1]
    assert words[1].count("(") == words[1].count(")")
    parameters = dict(each.split("=", 1) for each in values(words, "-D"))
    return re.sub(r'\(param "(\w+)"\)', lambda match: parameters[match[1]], words[1]).splitlines()


def mounts_of(words):
    rows = (
        [field.partition("=")[::2] for field in row] for row in csv.reader(values(words, "--mount"))
    )
    return {mount.pop("target"): mount for mount in map(dict, rows)}


@pytest.mark.parametrize("backend", ["seatbelt", "docker"])
async def test_a_backend_that_lets_the_forbidden_write_through_runs_no_command(faked, backend):
    project = faked(backend, obedient=False)

    for _ in range(2):
        with pytest.raises(SandboxUnavailable, match="allowed a write that it had to refuse"):
            await project.run("touch ran")

    assert not (project.workspace / "ran").exists()


@pytest.mark.parametrize(("backend", "program"), [("seatbelt", "sandbox-exec"), ("docker",) * 2])
async def test_a_backend_that_does_not_start_says_why(faked, backend, program):
    project = faked(backend)
    project.install(program, "#!/bin/sh\necho it is already broken >&2; exit 1")

    with pytest.raises(SandboxUnavailable, match="it is already broken"):
        await project.run("true")


async def test_seatbelts_profile_denies_by_default_and_inner_rules_come_last(faked):
    project = faked("seatbelt")
    workspace, home = project.workspace, project.home

    ran = await project.run("echo hi", hidden=("keys",))

    rules = profile_of(project)
    for ordered in (
        [
            "(deny default)",
            f"(allow file-read* file-write* (subpath {workspace}))",
            f"(deny file-write* (subpath {workspace}/.git))",
            f"(deny file-read* file-write* (subpath {workspace}/keys))",
        ],
        [
            f"(deny file-read* file-write* (subpath {home}))",
            f"(allow file-read* file-write* (subpath {home}/sandbox/session/tmp))",
        ],
    ):
        assert [rule for rule in rules if rule in ordered] == ordered
    assert all("unix-socket" in rule for rule in rules if "network" in rule.partition("/")[0])
    assert (ran.output, ran.prepared.confinement.backend) == ("hi\n", "seatbelt")


async def test_seatbelt_opens_only_what_the_access_asks_for(faked):
    project = faked("seatbelt")

    ran = await project.run("echo $https_proxy", sandbox="read-only", allow_hosts=("a.test",))
    rules, port = profile_of(project), int(ran.output.rpartition(":")[2])
    await project.run("true", network=True)

    assert f"(deny file-write* (subpath {project.workspace}))" in rules
    assert f'(allow network-outbound (remote tcp "localhost:{port}"))' in rules
    assert "*:*" not in "".join(rules)
    assert '(remote ip "*:*")' in "".join(profile_of(project))


async def test_seatbelts_mktemp_uses_the_sandboxs_temporary_folder(faked):
    project = faked("seatbelt")

    ran = await project.run('echo $TMPDIR; mktemp; mktemp -dt "a b"; mktemp ./own.XXX; type mktemp')

    temp, file, folder, own, program = ran.output.splitlines()
    assert os.path.isfile(file) and file.startswith(f"{temp}/tmp.")
    assert os.path.isdir(folder) and folder.startswith(f"{temp}/a b.")
    assert own.startswith("./own.") and str(project.home) in program


async def test_rootless_docker_runs_commands_as_the_containers_root(faked, monkeypatch):
    project = faked("docker")
    project.environment["ENGINE"] = '{"SecurityOptions":["name=rootless"]}'
    monkeypatch.setattr(os, "getuid", lambda: 1000)

    await project.run("true")

    assert values(calls(project, "run")[0], "--user") == ["0:0"]


async def test_a_container_gets_the_workspace_and_nothing_else_of_the_host(faked):
    project = faked("docker")
    workspace, scratch = str(project.workspace), project.home / "sandbox/session"

    ran = await project.run("pwd", hidden=("keys", "token"))

    (run,) = calls(project, "run")
    mounts = mounts_of(run)
    assert os.path.getsize(mounts.pop(f"{workspace}/.env")["source"]) == 0
    caches = str(caches_of(project.home, project.workspace) / "moved")
    assert mounts == {
        caches: {"type": "bind", "source": caches},
        "/tmp": {"type": "bind", "source": f"{scratch}/tmp"},
        f"{scratch}/proof": {"type": "bind", "source": f"{scratch}/proof", "readonly": ""},
        workspace: {"type": "bind", "source": workspace},
        f"{workspace}/.git": {"type": "bind", "source": f"{workspace}/.git", "readonly": ""},
        f"{workspace}/keys": {"type": "tmpfs", "readonly": ""},
        f"{workspace}/token": {"type": "bind", "source": "/dev/null", "readonly": ""},
    }
    assert values(run, "--network") + values(run, "--cap-drop") == ["none", "ALL"]
    passed = values(calls(project, "exec")[1], "--env")
    assert ("GIT_PAGER" in passed, "PATH" in passed, "HOME" in passed) == (True, False, False)
    assert ran.output == f"{workspace}\n"


async def test_containers_share_a_loopback_and_end_with_the_sandbox(faked):
    project = faked("docker")

    async with aclosing(project.sandbox):
        await project.run("true")
        await project.run("true", sandbox="read-only")
        await project.run("true", network=True)
        with pytest.raises(SandboxUnavailable, match="cannot keep commands to the allowed hosts"):
            await project.run("true", allow_hosts=("a.test",))

    first, *others = calls(project, "run")
    networks = [values(words, "--network")[0] for words in others]
    assert networks == [f"container:{values(first, '--name')[0]}", "host"]
    wait_until(lambda: not project.processes())


def test_a_system_without_linuxs_interfaces_imports_every_module_and_chooses_seatbelt():
    code = """
import anyio, asyncio, ctypes, importlib, os, pkgutil, select, socket, sys, uuid
sys.platform = "darwin"
del socket.AF_NETLINK, socket.SOCK_NONBLOCK, socket.SO_PEERCRED, socket.SO_BINDTODEVICE
del os.O_PATH, os.pipe2, select.poll
import refold.sandbox.exec
for module in pkgutil.walk_packages(refold.sandbox.exec.__path__, "refold.sandbox.exec."):
    importlib.import_module(module.name)
for name in "files.inotify", "git.repository", "git.repair":
    importlib.import_module(f"refold.sandbox.{name}")
print(*refold.sandbox.exec.backends.registry.candidates(None, None))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "seatbelt\n"
