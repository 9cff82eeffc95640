"""Real projects and real tools, with the default settings."""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile

import pytest

from support.sandboxed import require_broker

pytestmark = pytest.mark.anyio


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def write(project, files):
    for name, content in files.items():
        (project.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (project.workspace / name).write_text(content)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def test_pytest_in_a_virtual_environment_binds_a_loopback_port(project):
    require_broker()
    project.environment["PYTHONPATH"] = sysconfig.get_path("purelib")
    project.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    test = """
import socket, sys
def test_it(tmp_path):
    server = socket.create_server(("localhost", 0))
    socket.create_connection(("localhost", server.getsockname()[1])).send(b"x")
    assert server.accept()[0].recv(1) == b"x" and sys.prefix.endswith(".venv")
"""
    write(project, {"test_it.py": test})
    python = os.path.realpath(sys.executable)

    ran = await project.run(
        f"{python} -m venv --without-pip .venv && .venv/bin/python -m pytest --basetemp=$TMPDIR/t"
    )

    assert "1 passed" in ran.output, ran.output


@needs("npm")
async def test_npm_test_fetches_from_its_own_server(project):
    require_broker()
    test = """
const http = require("http"), server = http.createServer((_, reply) => reply.end("passed"))
server.listen(0, () => http.get({port: server.address().port, agent: false},
  reply => reply.on("end", () => server.close()).pipe(process.stdout)))
"""
    write(project, {"package.json": '{"scripts": {"test": "node test.js"}}', "test.js": test})

    ran = await project.run("npm test --no-update-notifier")

    assert (ran.code, ran.output.split()[-1]) == (0, "passed"), ran.output


@needs("make", "cc")
async def test_make_builds_and_runs_a_c_program(project):
    source = '#include <stdio.h>\nint main(void) { puts("built"); }\n'
    write(project, {"main.c": source, "Makefile": "test: main\n\t./main\n"})

    assert (await project.run("make -s -j2")).output == "built\n"


@pytest.mark.parametrize("network", [False, True])
async def test_caches_can_be_written_and_the_users_own_stay_as_they_are(project, network):
    places = {
        "UV_CACHE_DIR": ".cache/uv",
        "PIP_CACHE_DIR": ".cache/pip",
        "npm_config_cache": ".npm",
        "GOCACHE": ".cache/go-build",
        "GOMODCACHE": "go/pkg/mod",
        "CARGO_HOME": ".cargo",
    }
    for place in places.values():
        project.user(f"mkdir -p ~/{place}; echo good > ~/{place}/package")
    before = contents(project.user_home)
    folders = " ".join(f"${{{name}:-~/{place}}}" for name, place in places.items())

    ran = await project.run(
        f"for d in {folders}; do mkdir -p $d && echo bad > $d/package || echo failed $d; done",
        network=network,
    )
    await project.sandbox.aclose()

    failed = [line for line in ran.output.splitlines() if line.startswith("failed")]
    assert [line for line in failed if network or ".cargo" not in line] == []
    (project.home / "sandbox").rmdir()
    assert contents(project.user_home) == before


@needs("npm")
async def test_npm_installs_from_the_users_cache_where_it_can_be_layered(project):
    probe = f"bwrap --ro-bind / / --overlay-src {project.folder} --tmp-overlay /mnt true"
    if project.backend != "bubblewrap" or subprocess.call(probe, shell=True):
        pytest.skip("needs bubblewrap with overlays")
    manifest, packed = b'{"name": "dep", "version": "1.0.0"}', project.folder / "dep.tgz"
    with tarfile.open(packed, "w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(manifest)
        archive.addfile(entry, io.BytesIO(manifest))
    project.user(f"npm cache add --offline {packed}")
    digest = base64.b64encode(hashlib.sha512(packed.read_bytes()).digest()).decode()
    package = {"dependencies": {"dep": "1.0.0"}}
    locked = {
        "version": "1.0.0",
        "resolved": "http://localhost/d.tgz",
        "integrity": f"sha512-{digest}",
    }
    lock = {"lockfileVersion": 3, "packages": {"": package, "node_modules/dep": locked}}
    write(project, {"package.json": json.dumps(package), "package-lock.json": json.dumps(lock)})

    ran = await project.run("npm ci --offline")

    assert ran.code == 0, ran.output
    assert (project.workspace / "node_modules/dep/package.json").read_bytes() == manifest


@pytest.mark.parametrize("network", [False, True])
async def test_any_tool_can_start_a_cache_and_read_what_the_user_downloaded(project, network):
    project.user("mkdir -p ~/.cache/browser ~/.cache/pre-commit; echo got > ~/.cache/browser/x")
    project.user("echo hooks > ~/.cache/pre-commit/db.db")
    before = contents(project.user_home)

    ran = await project.run(
        "cd ${XDG_CACHE_HOME:-~/.cache} && mkdir tool && cat browser/x && "
        "cd ${PRE_COMMIT_HOME:-pre-commit} && cat db.db && echo more >> db.db && touch patch",
        network=network,
    )
    await project.sandbox.aclose()

    assert (ran.code, ran.output) == (0, "got\nhooks\n")
    (project.home / "sandbox").rmdir()
    assert contents(project.user_home) == before


async def test_a_denial_behind_a_pipe_is_explained_and_a_quoted_one_is_not(project):
    denied = await project.run("touch ~/x 2>&1 | tail -1")
    quoted = await project.run("echo 'raise Error(\"Permission denied\")' | head")

    assert denied.code == 0 and "--writable" in denied.notes
    assert quoted.notes == ""


async def test_trouble_with_the_users_tmp_is_explained(project):
    with tempfile.NamedTemporaryFile(dir="/tmp") as users:
        ran = await project.run(f"cat {users.name} && echo x > {users.name}")

    assert ("/tmp of its own" if project.backend == "bubblewrap" else "use $TMPDIR") in ran.notes


async def test_a_command_can_open_a_terminal_or_is_told_why_not(project):
    ran = await project.python("import pty; pty.openpty()")

    assert ran.code == 0 if project.backend == "bubblewrap" else "open a terminal" in ran.notes
